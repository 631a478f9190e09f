"""Telling an env's transitions from its resets. docs/datasets.md lists the ways they reset."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from rbclient._rows.trees import take_apart
from rbclient.integrations._staging import Staging, conformed, store, take
from rbserver.errors import ArgumentError

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_ASK = 'Pass record() autoreset="next_step", "same_step", "same_step_no_final" or "disabled".'


class Manner(NamedTuple):
    """How an env steps."""

    mode: str | None  # None if nobody has said.
    is_given: bool  # By the caller, and not by the env.
    batch: int | None  # The envs that a step takes actions for; None if it has no env axis.


class Stepper:
    def __init__(self, staging: Staging, manner: Manner) -> None:
        self.staging, self._manner, self._mode = staging, manner, manner.mode
        envs = len(staging.counts)
        self._everyone = np.arange(envs)
        self._acting = self._everyone[: manner.batch]  # Whom the next actions are for.
        self._known = np.zeros(envs, bool)  # Whether its next step starts from the staged obs.
        self._ended = np.zeros(envs, bool)  # Whether its last step had a flag.
        self._began = np.full(envs, -1)  # ALE's frame at which its game began.
        self._was_reset = False  # Until then, no episode's first reward has been seen.
        self._pays_nothing = False  # Whether a real step has had no reward.

    def before_reset(self, envs: Any) -> None:
        """An episode that is cut off has no flag, so its stream ends instead."""
        staging = self.staging
        staging.held &= ~envs  # Nobody resets an env that has reset itself.
        staging.cut |= self._known & ~self._ended & envs
        self._known &= ~envs
        self._ended &= ~envs
        staging.flush() if staging.cut.any() else staging.write_if_due()

    def after_reset(self, envs: Any, obs: Any, info: Any) -> None:
        ids = self._ids(info)
        obs = conformed(self.staging.fields["obs"], obs, len(ids), ("obs",))
        chosen = np.broadcast_to(envs, self._known.shape)[ids]
        for place in np.flatnonzero(~chosen & self._known[ids]).tolist():
            here = [ids[place]], [self.staging.counts[ids[place]]]
            if not _equal(take(obs, [place]), take(self.staging.rows["obs"], here)):
                self.before_reset(self._everyone == ids[place])  # It ignored the choice of envs.
                chosen[place] = True
        self._was_reset = True
        self.staging.put("obs", ids[chosen], take(obs, chosen))
        self._known[ids[chosen]] = True
        self._new_games(ids, info)

    def before_step(self, action: Any) -> None:
        staging = self.staging
        staging.write_if_due()  # Only if the last try failed, or the last step was refused.
        fields, count = staging.fields["action"], len(self._acting)
        staging.put("action", self._acting, conformed(fields, action, count, ("action",)))

    def after_step(self, result: Any) -> None:
        try:
            self._note(*result)
        except BaseException:
            staging = self.staging
            staging.counts -= staging.held
            staging.held[:] = self._known[:] = self._ended[:] = False
            staging.cut[:] = True
            raise
        self.staging.write_if_due()

    def close(self) -> None:
        if self.staging.held.any():
            warnings.warn(
                f"The last step was not recorded: it may be a reset. {_ASK}", stacklevel=3
            )
        self.staging.close()

    def _ids(self, info: Any) -> Any:
        """The envs that a result is of. ALE and EnvPool may give only some, in any order."""
        ids = info.get("env_id") if self._manner.batch and isinstance(info, dict) else None
        if not (isinstance(ids, np.ndarray) and ids.dtype.kind in "iu") or "_env_id" in info:
            return self._everyone
        if ids.ndim != 1 or len(np.intersect1d(ids, self._everyone)) < len(ids):
            return self._everyone
        ids = ids.copy()
        self._acting = ids if len(ids) == self._manner.batch else self._acting
        return ids

    def _new_games(self, ids: Any, info: Any) -> Any:
        """Whether each has just reset, if it is ALE's vector env, whose flags do not tell."""
        if not (self._manner.batch and isinstance(info, dict)) or "_frame_number" in info:
            return None
        if "frame_number" not in info or "episode_frame_number" not in info:
            return None
        began = info["frame_number"] - info["episode_frame_number"]
        before, self._began[ids] = self._began[ids], began
        return began != before

    def _note(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        staging, ids = self.staging, self._ids(info)
        fields, count = staging.fields, len(ids)
        obs = conformed(fields["obs"], obs, count, ("next_obs",))
        step = {
            "next_obs": obs,
            "reward": staging.rewards(reward, count),
            "terminated": conformed(fields["terminated"], terminated, count, ("terminated",)),
            "truncated": conformed(fields["truncated"], truncated, count, ("truncated",)),
        }
        ends, new_games = step["terminated"] | step["truncated"], self._new_games(ids, info)
        real = self._known[ids]
        if self._manner.mode is None:
            self._guess_mode(ids, step, ends, info)
        if self._mode == "next_step":
            real &= ~(self._ended[ids] if new_games is None else new_games)
        for key, value in step.items():
            staging.put(key, ids, value)
        for place in np.flatnonzero(
            real & (ends if new_games is None else ends & new_games)
        ).tolist():
            real[place] = self._finish(ids[place], place, step, info)
        if self._mode is None and self._manner.batch:
            staging.held[ids] = real & ends
        staging.counts[ids] += real
        staging.put("obs", ids, obs)
        self._known[ids], self._ended[ids] = True, ends

    def _finish(self, env: int, place: int, step: Any, info: Any) -> bool:
        """Correct the step that ends an episode, and say whether it can be recorded."""
        staging = self.staging
        here = slice(env, env + 1), staging.counts[env]
        if self._mode == "same_step_no_final":  # As an import does.
            store(staging.rows["next_obs"], here, take(staging.rows["obs"], here))
            staging.cut[env] = not step["terminated"][place]
            return bool(step["terminated"][place])
        if self._mode != "same_step" and self._manner.is_given:
            return True
        final = self._final(place, info)
        if self._mode == "same_step":
            if final is None:
                raise ArgumentError(
                    "This step was not recorded: the env reset itself, and its info has no final "
                    'observation ("final_obs"). Have the env give it (Isaac Lab: '
                    'compute_final_obs), or pass record() autoreset="same_step_no_final" to do '
                    "without."
                )
            store(staging.rows["next_obs"], here, final)
        elif final is not None and not _equal(final, take(step["next_obs"], [place])):
            raise ArgumentError(
                f"This step was not recorded: the env's mode seems to be {self._mode}, but its "
                f"info has a final observation that differs from the one that it returned. {_ASK}"
            )
        return True

    def _final(self, place: int, info: Any) -> Any:
        fields, is_batched = self.staging.fields["obs"], bool(self._manner.batch)
        if isinstance(info, list | tuple):
            info, is_batched = info[place], False
        for key in _FINAL_KEYS:
            final = info.get(key)
            if final is not None and is_batched:
                is_there = f"_{key}" not in info or info[f"_{key}"][place]
                final = _pick(fields, final, place) if is_there else None
            if final is not None:
                return conformed(fields, final, 1, ("next_obs",))
        return None

    def _guess_mode(self, ids: Any, step: Any, ends: Any, info: Any) -> None:
        """A step that only resets has no reward and no flag. That shows only where others do."""
        after_end = self._ended[ids]
        unpaid = ~step["reward"].reshape(len(ids), -1).any(1)
        if self._mode != "same_step" and after_end.any():
            looks_like_reset = (unpaid & ~ends)[after_end].all()
            if not looks_like_reset or (
                self._mode is None and (self._pays_nothing or not self._was_reset)
            ):
                raise ArgumentError(
                    "This step was not recorded: it follows an episode's end with no reset(), and "
                    f"the env does not say how it resets itself. {_ASK}"
                )
            self._mode, self.staging.held[:] = "next_step", False
        if self._mode is None:
            self._pays_nothing |= bool((unpaid & self._known[ids]).any())
            if any(self._final(place, info) is not None for place in np.flatnonzero(ends).tolist()):
                self._mode = "same_step"


def _pick(fields: Any, value: Any, place: int) -> Any:
    """One env's part of a batched tree, or of a list or object array with a tree for each env."""
    if isinstance(fields, dict) and hasattr(value, "keys"):
        present = [key for key in fields if key in list(value.keys())]
        return {key: _pick(fields[key], value[key], place) for key in present}
    if isinstance(fields, tuple) and isinstance(value, tuple):
        return tuple(_pick(*pair, place) for pair in zip(fields, value, strict=False))
    return value[place]


def _equal(one: Any, two: Any) -> bool:
    leaves: tuple[list[Any], list[Any]] = [], []
    take_apart(one, leaves[0])
    take_apart(two, leaves[1])
    return all(np.array_equal(a, b, a.dtype.kind == "f") for a, b in zip(*leaves, strict=True))
