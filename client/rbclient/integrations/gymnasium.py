"""Recording a Gymnasium environment's transitions into a table."""

from typing import Any, Literal, get_args

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rbclient._rows import arrays
from rbclient.buffer import ReplayBuffer, require_buffer
from rbclient.integrations._staging import Staging
from rbclient.integrations._stepping import Manner, Stepper
from rbserver import values
from rbserver.errors import ArgumentError

__all__ = ["record"]

Autoreset = Literal["next_step", "same_step", "same_step_no_final", "disabled"]


def record(
    env: Any,
    buffer: ReplayBuffer,
    *,
    steps_per_write: int = 32,
    autoreset: Autoreset | AutoresetMode | None = None,
) -> Any:
    """Wrap an `Env` or a `VectorEnv`, so that each of its transitions is written to `buffer`.

    A row has obs, action, reward, next_obs, terminated and truncated. Rows are written every
    `steps_per_write` steps, and on the wrapper's `flush()` and `close()`. `autoreset` is for an
    env that does not say how it resets itself, or says it wrongly.

    >>> envs = record(gym.make_vec("CartPole-v1", 4), ReplayBuffer(1000))
    """
    if not isinstance(env, gym.Env | VectorEnv):
        raise ArgumentError(f"env must be a Gymnasium Env or VectorEnv, not {values.show(env)}.")
    steps = values.whole("steps_per_write", steps_per_write, 1, 1 << 20)
    given = autoreset.name.lower() if isinstance(autoreset, AutoresetMode) else autoreset
    values.choice("autoreset", given, (None, *get_args(Autoreset)))
    envs, batch = _own(env, "num_envs"), None
    spaces = _own(env, "single_observation_space"), _own(env, "single_action_space")
    # Isaac Lab's and ManiSkill's are Envs with an env axis.
    if isinstance(env, VectorEnv) or (isinstance(envs, int) and envs > 1 and None not in spaces):
        batch = getattr(env.unwrapped, "batch_size", None)  # ALE's may step only so many at once.
        batch = batch if isinstance(batch, int) and 0 < batch < envs else envs
    else:
        envs, spaces = 1, (env.observation_space, env.action_space)
    staging = Staging(require_buffer("buffer", buffer), spaces, envs, steps)
    stepper = Stepper(staging, Manner(given or _declared(env, batch), given is not None, batch))
    return (_RecordedVector if isinstance(env, VectorEnv) else _Recorded)(env, stepper)


def _layers(env: Any) -> list[Any]:
    """From the outermost wrapper in."""
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def _own(env: Any, name: str) -> Any:
    return next((getattr(layer, name) for layer in _layers(env) if hasattr(layer, name)), None)


def _declared(env: Any, batch: int | None) -> str | None:
    if any(isinstance(layer, gym.wrappers.Autoreset) for layer in _layers(env)):
        return "next_step"
    if not (batch or _own(env, "is_vector_env")):
        return None
    if _own(env, "auto_reset") is False:  # ManiSkill's declares the same step even then.
        return "disabled"
    # Vector envs of one class may share their metadata, and so overwrite each other's mode.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return None if mode is None else AutoresetMode(mode).name.lower()
    except ValueError:
        raise ArgumentError(
            f"The env's autoreset_mode, {values.show(mode)}, is unknown. Pass autoreset=."
        ) from None


class _Recording:
    env: Any

    def __init__(self, env: Any, stepper: Stepper) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._stepper = stepper

    @property
    def spec(self) -> Any:
        """That of the env alone: no spec can name a buffer."""
        return self.env.spec

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        envs = np.ones(len(self._stepper.staging.counts), bool)
        if len(envs) > 1 and options and options.get("reset_mask") is not None:
            envs = arrays.numbers("reset_mask", options["reset_mask"]).astype(bool)
        elif len(envs) > 1 and options and "env_idx" in options:  # ManiSkill's.
            envs = np.isin(np.arange(len(envs)), arrays.integers("env_idx", options["env_idx"]))
        self._stepper.before_reset(envs)
        result = self.env.reset(seed=seed, options=options)
        self._stepper.after_reset(envs, *result)
        return result

    def step(self, action: Any) -> Any:
        self._stepper.before_step(action)
        result = self.env.step(action)
        self._stepper.after_step(result)
        return result

    def flush(self) -> None:
        self._stepper.staging.flush()

    def close(self, **kwargs: Any) -> None:
        try:
            self._stepper.close()
        finally:
            self.env.close(**kwargs)


class _Recorded(_Recording, gym.Wrapper[Any, Any, Any, Any]):  # type: ignore[override]
    pass


class _RecordedVector(_Recording, VectorWrapper):  # type: ignore[override]
    def step(self, actions: Any) -> Any:
        return super().step(actions)
