"""Stable-Baselines3's plain, dict and n-step buffers, on a table."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers, preprocessing, type_aliases, utils

import rbclient
from rbclient.integrations.sb3._columns import Column
from rbserver import values
from rbserver.errors import ArgumentError

KEYS: list[Any] = ["obs", "action", "reward", "next_obs", "terminated"]
_LEAST_SHARED_BYTES = 64  # A smaller observation takes less room than it does to share it.


def _leaves(obs: Any) -> list[Any]:
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def _shaped(batch: Any, space: Any, shape: tuple[int, ...]) -> Any:
    if batch.shape[1:] not in (space.shape, shape):
        raise rbclient.SchemaError(
            f"The table has observations of shape {batch.shape[1:]}, and the model's are "
            f"{space.shape}. Record them as the model takes them; it puts an image's channels "
            "first."
        )
    return batch.reshape(len(batch), *shape)


def _shared_frames(space: Any) -> list[rbclient.Frames]:
    """So that a step's next observation and the next step's own are stored once."""
    parts = (
        {(key,): part for key, part in space.items()} if hasattr(space, "items") else {(): space}
    )
    return [
        rbclient.Frames([("obs", *path), ("next_obs", *path)], axis=None)
        for path, part in parts.items()
        if math.prod(part.shape) * part.dtype.itemsize >= _LEAST_SHARED_BYTES
    ]


def _array(get: Callable[[Any], Any]) -> property:
    def assign(buffer: Any, given: Any) -> None:
        columns = get(buffer)
        for key, column in columns.items() if isinstance(columns, dict) else [(None, columns)]:
            column[...] = given if key is None else given[key]

    return property(get, assign)


def following_numpy(reader: rbclient.ReplayBuffer) -> rbclient.ReplayBuffer:
    """NumPy's global seed then decides each sample, as it does Stable-Baselines3's."""
    reader._handle.reader.numbering = lambda: int(np.random.randint(2**62))
    return reader


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """For DQN, SAC and TD3, with any observation space that they take.

    With `address` (and `table` and `key`, as for `connect`) the rows go to a served table, whose
    own capacity then holds. `n_steps` and `gamma` are those of its `NStepReplayBuffer`.
    `buffer` is the `rbclient.ReplayBuffer` underneath.

    >>> from stable_baselines3 import SAC
    >>> model = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer)
    """

    # For one that the first release saved.
    optimize_memory_usage, n_steps, gamma = False, 1, 0.99

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        frames: Sequence[rbclient.Frames] | None = None,
        address: str | os.PathLike[str] | None = None,
        table: str | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        if frames and address is not None:
            raise ArgumentError("frames belongs to a served table's config. Move it there.")
        if address is None and (table or key):
            raise ArgumentError("table and key do nothing without address. Give one.")
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.action_dim = preprocessing.get_action_dim(action_space)
        self.device, self.n_envs = utils.get_device(device), n_envs
        self.handle_timeout_termination = handle_timeout_termination
        self.optimize_memory_usage = optimize_memory_usage
        self.n_steps, self.gamma = (
            values.whole("n_steps", n_steps, 1),
            values.real("gamma", gamma, 1),
        )
        self._frames, self._served = frames, address is not None
        self._expected: tuple[list[Any], Any] | None = None
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        # The algorithm's seed reaches its buffer through NumPy's.
        options: Any = {"layout": "env", "output": "numpy", "seed": int(np.random.randint(2**31))}
        if address is None:
            self._frames = frames or (
                _shared_frames(observation_space) if optimize_memory_usage else None
            )
            capacity = max(int(buffer_size) // n_envs, 1) * n_envs
            self.buffer = rbclient.ReplayBuffer(capacity, frames=self._frames, **options)
        else:
            self._connection = {"address": address, "table": table, "key": key, **options}

    @functools.cached_property
    def buffer(self) -> rbclient.ReplayBuffer:
        """A served table is not reached until it is needed, which to evaluate a model it is not."""
        return rbclient.connect(**self._connection)

    @functools.cached_property
    def buffer_size(self) -> int:
        return max(self.buffer.capacity // self.n_envs, 1)

    @property
    def pos(self) -> int:
        return int(self.buffer.cursor) % self.buffer.capacity // self.n_envs

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    def size(self) -> int:
        """In steps of all the envs."""
        return self.buffer._handle.table.counter("extent") // self.n_envs

    def _column(self, path: tuple[str, ...], shape: tuple[int, ...]) -> Column:
        def leaf(rows: Any) -> Any:
            return functools.reduce(dict.__getitem__, path, rows)

        def written(rows: Any, given: Any) -> Any:
            leaf(rows)[...] = given.reshape(leaf(rows).shape)
            return rows

        return Column(self.buffer, (self.buffer_size, self.n_envs, *shape), [path], leaf, written)

    def _observations(self, key: str) -> Any:
        if not isinstance(self.obs_shape, dict):
            return self._column((key,), self.obs_shape)
        return {name: self._column((key, name), shape) for name, shape in self.obs_shape.items()}

    def _flags(self, is_timeout: bool) -> Column:
        def read(rows: Any) -> Any:
            return (rows["truncated"] | (rows["terminated"] & (not is_timeout))).astype(np.float32)

        def written(rows: Any, given: Any) -> Any:
            given, ended = given[:, 0] != 0, rows["truncated"] | rows["terminated"]
            timed_out, ended = (given, ended) if is_timeout else (rows["truncated"] & given, given)
            return {"truncated": timed_out, "terminated": ended & ~timed_out}

        keys = ["terminated", "truncated"]
        return Column(self.buffer, (self.buffer_size, self.n_envs), keys, read, written)

    observations = _array(lambda self: self._observations("obs"))
    next_observations = _array(lambda self: self._observations("next_obs"))
    actions = _array(lambda self: self._column(("action",), (self.action_dim,)))
    rewards = _array(lambda self: self._column(("reward",), ()))
    dones = _array(lambda self: self._flags(False))
    timeouts = _array(lambda self: self._flags(True))

    def reset(self) -> None:
        self.buffer.clear()

    def _each(self, obs: Any, change: Callable[[Any, Any, Any], Any]) -> Any:
        """Calls `change` with each array, its space, and the shape that a policy takes it in."""
        if not isinstance(self.obs_shape, dict):
            return change(obs, self.observation_space, self.obs_shape)
        spaces = self.observation_space
        return {key: change(obs[key], spaces[key], shape) for key, shape in self.obs_shape.items()}

    def _for_each_env(self, given: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
        """Whatever NumPy would assign to one step of Stable-Baselines3's array."""
        array, lead = np.asarray(given, dtype), (self.n_envs, *shape)
        if array.size == math.prod(lead):
            return array.reshape(lead)
        try:
            (step := np.empty(lead, dtype))[...] = array
        except ValueError:
            raise rbclient.SchemaError(
                f"A step of {self.n_envs} envs needs the shape {lead}, unlike {array.shape}. "
                "Nothing was written."
            ) from None
        return step

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        def stored(array: Any, space: Any, _: object) -> Any:
            return self._for_each_env(array, space.dtype, space.shape)

        infos = infos if self.handle_timeout_termination else [{}]
        truncated = self._for_each_env(
            [own.get("TimeLimit.truncated", False) for own in infos], bool, ()
        )
        ended = self._for_each_env(done, bool, ()) | truncated
        row = {
            "obs": self._each(obs, stored),
            "action": self._for_each_env(action, self._action_dtype, self.action_space.shape),
            "reward": self._for_each_env(reward, np.float32, ()),
            "next_obs": self._each(next_obs, stored),
            "terminated": ended & ~truncated,
            "truncated": truncated,
        }
        self._cut_where_reset(row["obs"])
        self.buffer.add(row)
        self._expected = [leaf.copy() for leaf in _leaves(row["next_obs"])], ~ended

    def _cut_where_reset(self, obs: Any) -> None:
        """Each learn() resets the envs unannounced, which no reader's window may span."""
        if self._expected:
            expected, running = self._expected
            pairs = zip(expected, _leaves(obs), strict=True)
            moved = np.any([(one != two).reshape(len(one), -1).any(1) for one, two in pairs], 0)
            if (cut := moved & running).any():
                self.buffer.new_stream(np.flatnonzero(cut))

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """`env` is the VecNormalize whose present statistics apply, if there is one."""
        if type(self)._get_samples is not ReplayBuffer._get_samples:  # A subclass has its own.
            return self._get_samples(np.random.randint(self.size(), size=batch_size), env)
        if self.n_steps == 1:
            return self._samples(self._reader.sample(batch_size, keys=KEYS), env)
        while True:  # Until no row is replaced between the reads.
            steps, info = self._reader.sample(batch_size, keys=["reward"], return_info=True)
            ids, counts = info["row_id"], info["mask"].sum(1)
            first, is_there = self.buffer.get(ids[:, 0], ["obs", "action"])
            last, is_too = self.buffer.get(ids[np.arange(batch_size), counts - 1], KEYS[3:])
            if is_there.all() and is_too.all():
                break
        # Each reward is normalized and clipped by itself, which a sum by the kernels would miss.
        weights = self.gamma ** np.arange(self.n_steps, dtype=np.float32) * info["mask"]
        returns = (self._normalize_reward(steps["reward"], env) * weights).sum(1, keepdims=True)
        discounts = self.gamma ** counts[:, None].astype(np.float32)
        return self._samples(first | last | {"reward": returns}, env)._replace(
            rewards=torch.as_tensor(returns, device=self.device),
            discounts=torch.as_tensor(discounts, device=self.device),
        )

    @functools.cached_property
    def _reader(self) -> rbclient.ReplayBuffer:
        window = rbclient.Slice(self.n_steps, pad="tail") if self.n_steps > 1 else None
        return following_numpy(self.buffer.view(window=window, seed=0))

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        slots = batch_inds * self.n_envs + np.random.randint(self.n_envs, size=len(batch_inds))
        return self._samples(self.buffer[slots], env)

    def _samples(self, batch: Any, env: Any) -> Any:
        def tensor(array: Any, *_: object) -> torch.Tensor:
            return torch.as_tensor(array, device=self.device)

        def observations(stored: Any) -> Any:
            return self._each(self._normalize_obs(self._each(stored, _shaped), env), tensor)

        is_dict = isinstance(self.obs_shape, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=observations(batch["obs"]),
            actions=tensor(batch["action"].reshape(-1, self.action_dim)),
            next_observations=observations(batch["next_obs"]),
            dones=tensor(batch["terminated"].astype(np.float32).reshape(-1, 1)),
            rewards=tensor(self._normalize_reward(batch["reward"].reshape(-1, 1), env)),
        )

    def __getstate__(self) -> dict[str, Any]:
        """For `save_replay_buffer`. A served table is saved as its address."""
        state = {name: value for name, value in vars(self).items() if name != "_reader"}
        if not self._served:
            return state | {"buffer": self.buffer.state_dict(), "buffer_size": self.buffer_size}
        if "_connection" in state:
            state.pop("buffer", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._served:
            capacity = self.buffer_size * self.n_envs
            self.buffer = rbclient.ReplayBuffer(
                capacity, frames=self._frames, layout="env", output="numpy"
            )
            self.buffer.load_state_dict(state["buffer"])
            self.buffer.new_stream()  # The envs have not been saved.
