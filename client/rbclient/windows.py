"""Windows say what to read around each row that a sampler picks."""

import math
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.dtypes import DTYPES
from rbserver.table.reading import Episodes, NStepPlan, SlicePlan
from rbserver.table.schema import Key, Path, Schema, label

# A tuple is one nested key, as in TensorDict. A list is several keys.
NestedKey: TypeAlias = Key | tuple[Key, ...]

_END_NAMES = ("done", "terminated", "truncated")
_NEXT_NAME = re.compile("next|next_.*|.*_next")
_MAX_STEPS = 2**31 - 1


class _Auto:
    def __repr__(self) -> str:
        return "<found by name>"

    def __reduce__(self) -> str:
        return "_AUTO"


_AUTO = _Auto()


@dataclass(frozen=True)
class Slice:
    """`length` consecutive steps of one episode of one stream; samples are [batch, length].

    Episodes end by `done`, `terminated` or `truncated` (under `next` if there, else at the root),
    or by the keys given. With `end_key=None`, slices run across episodes. `pad="short"` also gives
    whole episodes that are shorter than `length`, and `pad="tail"` lets any step start a slice.

    >>> rb = ReplayBuffer(1000, layout="time", window=Slice(64))
    """

    length: int
    end_key: NestedKey | list[NestedKey] | _Auto | None = _AUTO
    traj_key: NestedKey | None = None
    pad: Literal["short", "tail"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", values.whole("length", self.length, 1, _MAX_STEPS))
        values.choice("pad", self.pad, (None, "short", "tail"))


@dataclass(frozen=True)
class NStep:
    """Each drawn row, with the discounted rewards of up to `n` steps and the last step's outcome.

    `info["discount"]` is what to multiply the bootstrap value by. Keys that are left out are found
    by name: TorchRL's nested ones, or `reward`, `next_obs`, `terminated`, `truncated` and `done`.

    >>> rb = ReplayBuffer(1000, layout="time", window=NStep(3, gamma=0.99))
    """

    n: int
    gamma: float = 0.99
    reward_key: NestedKey | None = None
    terminated_key: NestedKey | None = None
    truncated_key: NestedKey | None = None
    next_keys: NestedKey | list[NestedKey] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", values.whole("n", self.n, 1, _MAX_STEPS))
        object.__setattr__(self, "gamma", values.real("gamma", self.gamma, 1.0))


Window: TypeAlias = Slice | NStep


def plan(window: Window, schema: Schema) -> SlicePlan | NStepPlan:
    """Find the fields that a window needs."""
    fields = _Fields(schema)
    return _plan_slice(window, fields) if isinstance(window, Slice) else _plan_steps(window, fields)


class _Fields:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.places = {path: place for place, path in enumerate(schema.paths)}

    def missing(self, problem: str) -> ArgumentError:
        known = ", ".join(label(path).removeprefix("field ") for path in self.schema.paths[:20])
        return ArgumentError(f"{problem} The table has {known}.")

    def under(self, argument: str, key: object) -> list[int]:
        """The field of that key, or every field nested under it."""
        prefix = key if isinstance(key, tuple) else (key,)
        found = [place for path, place in self.places.items() if path[: len(prefix)] == prefix]
        if not found:
            raise self.missing(f"{argument}={values.show(key)} names no field. Correct it.")
        return found

    def named(self, argument: str, key: object) -> int:
        found = self.under(argument, key)
        if len(found) > 1:
            raise self.missing(f"{argument}={values.show(key)} names several fields. Name one.")
        return found[0]

    def scalar(self, place: int) -> int:
        field = self.schema.fields[place]
        if math.prod(field.shape) != 1 or DTYPES[field.dtype].itemsize > 8:
            raise ArgumentError(
                f"To mark episodes, {label(self.schema.paths[place])} must be one number a row, "
                f"but it is {field}. Name another key."
            )
        return place

    def end_flags(self) -> dict[str, int]:
        roots: tuple[Path, ...] = (("next",), ())
        for root in roots:
            found = {n: self.places[*root, n] for n in _END_NAMES if (*root, n) in self.places}
            if found:
                return found
        return {}


def _several(keys: object) -> list[object]:
    return list(keys) if isinstance(keys, list) else [keys]


def _plan_slice(window: Slice, fields: _Fields) -> SlicePlan:
    trajectory = None
    if window.traj_key is not None:
        trajectory = fields.scalar(fields.named("traj_key", window.traj_key))
    ends: list[int] = []
    if isinstance(window.end_key, _Auto):
        if trajectory is None and not (ends := list(fields.end_flags().values())):
            raise fields.missing(
                "Slice finds no 'done', 'terminated' or 'truncated' field to end episodes by. Give "
                "it end_key= or traj_key=, or end_key=None to run across episodes."
            )
    elif window.end_key is not None:
        ends = [fields.named("end_key", key) for key in _several(window.end_key)]
    return SlicePlan(
        window.length, window.pad, Episodes(tuple(map(fields.scalar, ends)), trajectory)
    )


def _plan_steps(window: NStep, fields: _Fields) -> NStepPlan:
    flags = fields.end_flags()
    for name, key in (("terminated", window.terminated_key), ("truncated", window.truncated_key)):
        if key is not None:
            flags[name] = fields.named(f"{name}_key", key)
    if not flags.keys() - {"truncated"}:
        raise fields.missing(
            "NStep finds no 'terminated' or 'done' field. Give it terminated_key=."
        )
    reward = _reward(window, fields)
    if window.next_keys is not None:
        outcome = {p for key in _several(window.next_keys) for p in fields.under("next_keys", key)}
    else:
        outcome = {
            place
            for path, place in fields.places.items()
            if path and _NEXT_NAME.fullmatch(str(path[0]))
        }
        if not outcome - {reward, *flags.values()}:
            raise fields.missing(
                "NStep finds no next observation, under 'next' or named like 'next_obs'. Give it "
                "next_keys=[...]."
            )
    ends = tuple(map(fields.scalar, flags.values()))
    return NStepPlan(
        window.n,
        window.gamma,
        Episodes(ends),
        reward,
        flags.get("terminated"),
        flags.get("truncated"),
        frozenset((*outcome, *ends)),
    )


def _reward(window: NStep, fields: _Fields) -> int:
    if window.reward_key is not None:
        reward: int | None = fields.named("reward_key", window.reward_key)
    else:
        reward = fields.places.get(("next", "reward"), fields.places.get(("reward",)))
    if reward is None:
        raise fields.missing("NStep finds no 'reward' field. Give it reward_key=.")
    dtype = fields.schema.fields[reward].dtype
    if dtype not in ("float32", "float64"):
        raise ArgumentError(
            f"NStep sums rewards into {label(fields.schema.paths[reward])}, which is {dtype}. "
            "Write or declare it as float32 or float64."
        )
    return reward
