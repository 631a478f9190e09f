"""Recording a Gymnasium environment's transitions into a table."""

import contextlib
import secrets
import threading
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rbclient.buffer import ReplayBuffer, require_buffer, sibling
from rbserver import values
from rbserver.errors import ArgumentError, Closed, Finished
from rbserver.table import system

__all__ = ["record"]

_ARRAYS = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


def record(env: Any, buffer: ReplayBuffer, *, steps_per_write: int = 32) -> Any:
    """Wrap an `Env` or a `VectorEnv`, so that each of its transitions is written to `buffer`.

    A row has obs, action, reward, next_obs, terminated and truncated. Rows are written every
    `steps_per_write` steps, and on the wrapper's `flush()` and `close()`.

    >>> envs = record(gym.make_vec("CartPole-v1", 4), rb)
    """
    if not isinstance(env, gym.Env | VectorEnv):
        raise ArgumentError(f"env must be a Gymnasium Env or VectorEnv, not {values.show(env)}.")
    steps = values.whole("steps_per_write", steps_per_write, 1, 1 << 20)
    kind = _RecordedVector if isinstance(env, VectorEnv) else _Recorded
    return kind(env, require_buffer("buffer", buffer), steps)


def _empty(space: Any, lead: tuple[int, ...]) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _empty(part, lead) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_empty(part, lead) for part in space)
    if isinstance(space, gym.spaces.Text):
        return np.full(lead, "", object)
    if not isinstance(space, _ARRAYS):
        raise ArgumentError(
            f"A table cannot hold the space {values.show(space)}. Wrap the env to give arrays."
        )
    return np.zeros((*lead, *(space.shape or ())), space.dtype)


def _store(tree: Any, index: Any, value: Any) -> None:
    if not isinstance(tree, np.ndarray):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            _store(tree[key], index, value[key])
    else:
        tree[index] = value.detach().cpu() if hasattr(value, "detach") else value


def _take(tree: Any, index: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _take(part, index) for key, part in tree.items()}
    return tuple(_take(part, index) for part in tree) if isinstance(tree, tuple) else tree[index]


class _Recorder:
    """Keeps each env's steps until they are written. Place `counts[env]` is its step under way."""

    def __init__(
        self, buffer: ReplayBuffer, spaces: tuple[Any, Any], envs: int, steps: int
    ) -> None:
        self._buffer = sibling(buffer, layout="env_time", output="numpy", window=None, device=None)
        steps = max(min(steps, buffer.capacity // envs), 1)  # A queue takes no more at once.
        lead, self._steps, self._everyone = (envs, steps + 1), steps, np.arange(envs)
        self._rows = {
            "obs": _empty(spaces[0], lead),
            "action": _empty(spaces[1], lead),
            "reward": np.zeros(lead, np.float32),
            "next_obs": _empty(spaces[0], lead),
            "terminated": np.zeros(lead, bool),
            "truncated": np.zeros(lead, bool),
        }
        self._counts = np.zeros(envs, np.int64)
        self._playing = np.zeros(envs, bool)  # Or else its next step is a reset, or a mistake.
        self._thread: int | None = None
        self._buffer._handle.lifts = buffer._handle.lifts  # So that its unthrottled() applies.
        system.watch_forks(self)

    def after_fork(self) -> None:
        """The parent will write the steps that wait."""
        self._forget(self._everyone)

    def _forget(self, envs: Any) -> None:
        _store(self._rows["obs"], (envs, 0), _take(self._rows["obs"], (envs, self._counts[envs])))
        self._counts[envs] = 0

    def _here(self) -> tuple[Any, Any]:
        return self._everyone, self._counts

    def before_reset(self, envs: Any) -> None:
        """An episode that is cut off has no flag, so its stream ends instead."""
        if (cut := self._playing & envs).any():
            self.flush()
            self._buffer.new_stream(self._streams()[cut])
        self._playing &= ~envs

    def after_reset(self, envs: Any, obs: Any) -> None:
        _store(self._rows["obs"], self._here(), obs)
        self._playing |= envs

    def before_step(self, action: Any) -> None:
        self._flush_if_due()  # Only if the last try failed.
        _store(self._rows["action"], self._here(), action)

    def after_step(self, result: Any, finals: Any = None, resets_next: bool = True) -> None:
        """`finals` are the last observations of envs that this very step has reset."""
        obs, reward, terminated, truncated, _ = result
        rows, here = self._rows, self._here()
        step = {"next_obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated}
        for key, value in step.items():
            _store(rows[key], here, value)
        ended = (rows["terminated"][here] | rows["truncated"][here]) & self._playing
        for env in () if finals is None else np.flatnonzero(ended):
            _store(rows["next_obs"], (env, self._counts[env]), finals[env])
        self._counts += self._playing
        _store(rows["obs"], here, obs)
        if finals is None:
            self._playing = ~ended if resets_next else self._playing & ~ended
        self._flush_if_due()

    def _flush_if_due(self) -> None:
        if self._counts.max() >= self._steps:
            self._write()

    def _streams(self) -> Any:
        """Each thread has streams of its own, and would join its rows across another's."""
        if self._thread != threading.get_ident():
            self._thread = threading.get_ident()
            # Random, since a state_dict brings back the streams of an earlier run.
            self._ids = self._everyone - secrets.randbits(61) - 2**32
        return self._ids

    def _write(self) -> None:
        for count in np.unique(self._counts[self._counts > 0]):
            envs = np.flatnonzero(self._counts == count)
            self._buffer.extend(
                _take(self._rows, (envs, slice(count))), streams=self._streams()[envs]
            )
            self._forget(envs)

    def flush(self) -> None:
        self._write()
        self._buffer.flush()

    def close(self) -> None:
        """Rows that come after the run's end are not wanted."""
        with contextlib.suppress(Finished):
            if self._counts.any():
                self._write()
            with contextlib.suppress(Closed):  # Closing the buffer flushed it.
                self._buffer.flush()


class _Recorded(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, buffer: ReplayBuffer, steps: int) -> None:
        super().__init__(env)
        self._recorder = _Recorder(buffer, (env.observation_space, env.action_space), 1, steps)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._recorder.before_reset(np.True_)
        result = self.env.reset(seed=seed, options=options)
        self._recorder.after_reset(np.True_, result[0])
        return result

    def step(self, action: Any) -> Any:
        self._recorder.before_step(action)
        result = self.env.step(action)
        self._recorder.after_step(result)
        return result

    def flush(self) -> None:
        self._recorder.flush()

    def close(self) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close()


class _RecordedVector(VectorWrapper):
    def __init__(self, env: Any, buffer: ReplayBuffer, steps: int) -> None:
        super().__init__(env)
        spaces = env.single_observation_space, env.single_action_space
        self._recorder = _Recorder(buffer, spaces, env.num_envs, steps)
        # Vector envs of one class may share their metadata, and so overwrite each other's mode.
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        envs = np.array((options or {}).get("reset_mask", True), bool)
        self._recorder.before_reset(envs)
        result = self.env.reset(seed=seed, options=options)
        self._recorder.after_reset(envs, result[0])
        return result

    def step(self, actions: Any) -> Any:
        self._recorder.before_step(actions)
        result = self.env.step(actions)
        infos: Any = result[4]
        finals = None
        if self._mode is AutoresetMode.SAME_STEP:
            listed = isinstance(infos, list)
            finals = (
                [info.get("final_obs") for info in infos] if listed else infos.get("final_obs", ())
            )
        self._recorder.after_step(result, finals, self._mode is AutoresetMode.NEXT_STEP)
        return result

    def flush(self) -> None:
        self._recorder.flush()

    def close(self, **kwargs: Any) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close(**kwargs)
