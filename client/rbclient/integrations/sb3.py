"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers, preprocessing, type_aliases, utils

import rbclient
from rbserver.errors import ArgumentError

__all__ = ["ReplayBuffer"]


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


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """For DQN, SAC and TD3, with any observation space that they take.

    With `address` (and `table` and `key`, as for `connect`) the rows go to a served table, whose
    own capacity then holds. `buffer` is the `rbclient.ReplayBuffer` underneath.

    >>> from stable_baselines3 import SAC
    >>> model = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer)
    """

    optimize_memory_usage = False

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
        frames: Sequence[rbclient.Frames] | None = None,
        address: str | os.PathLike[str] | None = None,
        table: str | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ArgumentError(
                "optimize_memory_usage is not supported. To store each image once, pass "
                'replay_buffer_kwargs={"frames": [Frames(["obs", "next_obs"])]}.'
            )
        if frames and address is not None:
            raise ArgumentError("frames belongs to a served table's config. Move it there.")
        if address is None and (table or key):
            raise ArgumentError("table and key do nothing without address. Give one.")
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.action_dim = preprocessing.get_action_dim(action_space)
        self.device, self.n_envs = utils.get_device(device), n_envs
        self.handle_timeout_termination = handle_timeout_termination
        self._frames, self._served = frames, address is not None
        self._expected: tuple[list[Any], Any] | None = None
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        # The algorithm's seed reaches its buffer through NumPy's.
        options: Any = {"layout": "env", "output": "numpy", "seed": int(np.random.randint(2**31))}
        if address is None:
            capacity = max(buffer_size // n_envs, 1) * n_envs
            self.buffer = rbclient.ReplayBuffer(capacity, frames=frames, **options)
        else:
            self.buffer = rbclient.connect(address, table, key=key, **options)
        self.buffer_size = max(self.buffer.capacity // n_envs, 1)

    @property
    def pos(self) -> int:
        return int(self.buffer.cursor) % self.buffer.capacity // self.n_envs

    @property
    def full(self) -> bool:
        return len(self.buffer) == self.buffer.capacity

    def size(self) -> int:
        """In steps of all the envs."""
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.buffer.clear()

    def _each(self, obs: Any, change: Callable[[Any, Any, Any], Any]) -> Any:
        """Calls `change` with each array, its space, and the shape that a policy takes it in."""
        if not isinstance(self.obs_shape, dict):
            return change(obs, self.observation_space, self.obs_shape)
        spaces = self.observation_space
        return {key: change(obs[key], spaces[key], shape) for key, shape in self.obs_shape.items()}

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any]
    ) -> None:
        def stored(array: Any, space: Any, _: object) -> Any:
            return np.asarray(array, space.dtype).reshape(-1, *space.shape)

        ended = np.asarray(done, bool)
        timed_out = [info.get("TimeLimit.truncated", False) for info in infos]
        truncated = ended & np.asarray(timed_out, bool) & self.handle_timeout_termination
        row = {
            "obs": self._each(obs, stored),
            "action": np.asarray(action, self._action_dtype).reshape(-1, *self.action_space.shape),
            "reward": np.asarray(reward, np.float32),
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
        keys: Any = ["obs", "action", "reward", "next_obs", "terminated"]
        batch = self.buffer.sample(batch_size, keys=keys)

        def tensor(array: Any, *_: object) -> torch.Tensor:
            return torch.as_tensor(array, device=self.device)

        def observations(stored: Any) -> Any:
            return self._each(self._normalize_obs(self._each(stored, _shaped), env), tensor)

        is_dict = isinstance(self.obs_shape, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=observations(batch["obs"]),
            actions=tensor(batch["action"].reshape(batch_size, self.action_dim)),
            next_observations=observations(batch["next_obs"]),
            dones=tensor(batch["terminated"].astype(np.float32).reshape(-1, 1)),
            rewards=tensor(self._normalize_reward(batch["reward"].reshape(-1, 1), env)),
        )

    def __getstate__(self) -> dict[str, Any]:
        """For `save_replay_buffer`. A served table is saved as its address."""
        if self._served:
            return dict(vars(self))
        return {**vars(self), "buffer": self.buffer.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._served:
            capacity = self.buffer_size * self.n_envs
            self.buffer = rbclient.ReplayBuffer(
                capacity, frames=self._frames, layout="env", output="numpy"
            )
            self.buffer.load_state_dict(state["buffer"])
            self.buffer.new_stream()  # The envs have not been saved.
