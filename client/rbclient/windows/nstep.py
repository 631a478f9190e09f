import math
import re
from dataclasses import dataclass
from typing import Any

from rbclient.windows.base import Window
from rbclient.windows.keys import END_NAMES, Fields, NestedKey, reward_place, several
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.schema import Key, Path, Schema, label
from rbserver.table.windows.base import Episodes
from rbserver.table.windows.nstep import NStepPlan
from rbserver.table.windows.slices import MAX_STEPS

_OBSERVATIONS = ("obs", "observation", "observations", "state", "states")
_NEXT_NAME = re.compile("next|next_.*|.*_next")


@dataclass(frozen=True)
class NStep(Window):
    """Each drawn row, with the discounted rewards of up to `n` steps and the last step's outcome.

    `info["discount"]` is what to multiply the bootstrap value by. Keys that are left out are found
    by name: TorchRL's nested ones, or `reward`, `next_obs`, `terminated`, `truncated` and `done`.
    `done_key` names a flag that is set at every end, time limits too.

    For rows with one observation, `next_of="obs"` adds "next_obs" from the row after the last step.
    `discount_key` names each step's own discount, which multiplies `gamma`.

    >>> rb = ReplayBuffer(1000, layout="time", window=NStep(3, gamma=0.99))
    """

    n: int
    gamma: float = 0.99
    reward_key: NestedKey | list[NestedKey] | None = None
    terminated_key: NestedKey | None = None
    truncated_key: NestedKey | None = None
    next_keys: NestedKey | list[NestedKey] | None = None
    done_key: NestedKey | None = None
    next_of: NestedKey | list[NestedKey] | None = None
    discount_key: NestedKey | None = None

    plan_type = NStepPlan

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", values.whole("n", self.n, 1, MAX_STEPS))
        object.__setattr__(self, "gamma", values.real("gamma", self.gamma, 1.0))
        if self.next_of is not None and self.next_keys is not None:
            raise ArgumentError(
                "next_keys is for rows that hold their next observation, and next_of for rows that "
                "do not. Give one."
            )

    def plan_for(self, schema: Schema) -> NStepPlan:
        fields = Fields(schema)
        flags = fields.end_flags()
        for name in END_NAMES:
            if (key := getattr(self, f"{name}_key")) is not None:
                flags[name] = fields.named(f"{name}_key", key)
        if not flags.keys() - {"truncated"}:
            raise fields.missing(
                "NStep finds no 'terminated' or 'done' field. Give it terminated_key= for a flag "
                "that time limits leave unset, or done_key= and truncated_key= for one that every "
                "end sets."
            )
        flags = fields.with_other_names(flags)
        if "truncated" in flags and flags.get("terminated", -1) == flags.get("done"):
            del flags["terminated"]  # It is a `done`, which time limits set too.
        rewards = _rewards(self, fields)
        next_of: set[int] = set()
        if self.next_of is not None:
            next_of = {
                p for key in several(self.next_of) or [None] for p in fields.under("next_of", key)
            }
            outcome = set(range(len(schema.fields), len(schema.fields) + len(next_of)))
        elif self.next_keys is not None:
            outcome = {p for key in several(self.next_keys) for p in fields.under("next_keys", key)}
        else:
            outcome = _next_fields(fields)
            if not outcome - {*rewards, *flags.values()}:
                raise fields.missing(
                    "NStep finds no next observation, under 'next' or named like 'next_obs'. "
                    "Give it next_keys=[...], or next_of= for rows with one observation."
                )
        ends = tuple(map(fields.scalar, flags.values()))
        plan = NStepPlan(
            self.n,
            self.gamma,
            Episodes(ends),
            rewards,
            flags.get("terminated"),
            flags.get("truncated"),
            frozenset((*outcome, *ends)),
            tuple(sorted(next_of)),
            None if self.discount_key is None else _discount(self.discount_key, fields),
        )
        plan.output(schema)  # Which may refuse.
        return plan


def _discount(key: NestedKey, fields: Fields) -> int:
    field = fields.schema.fields[place := fields.named("discount_key", key)]
    if field.dtype not in ("float32", "float64") or math.prod(field.shape) != 1:
        raise ArgumentError(
            f"discount_key must name one float32 or float64 a row, but {values.show(key)} is "
            f"{field}. Name another."
        )
    return place


def _is_next(key: Key) -> bool:
    return bool(_NEXT_NAME.fullmatch(str(key)))


def _is_observed(path: Path, schema: Schema) -> bool:
    """Whether it is part of an observation, which shows in its having a successor."""
    later = [("next", *path)] + [
        (*path[:n], name, *path[n + 1 :])
        for n, key in enumerate(path[:-1])
        for name in (f"next_{key}", f"{key}_next")
    ]
    return any(other in schema.by_prefix for other in later)


def _next_fields(fields: Fields) -> set[int]:
    """Below the top, a name such as "next_piece" may be no successor, so it must have its twin."""

    def is_successor(path: Path, depth: int) -> bool:
        stem = str(path[depth]).removeprefix("next_").removesuffix("_next")
        known = stem in ("next", *_OBSERVATIONS) or (*path[:depth], stem) in fields.schema.by_prefix
        return not depth or (known and not _is_observed(path[: depth + 1], fields.schema))

    return {
        place
        for path, place in fields.places.items()
        if any(_is_next(key) and is_successor(path, depth) for depth, key in enumerate(path))
    }


def _rewards(window: NStep, fields: Fields) -> tuple[int, ...]:
    schema = fields.schema
    if isinstance(window.reward_key, list):
        keys: list[Any] = window.reward_key or [()]
        places = [fields.named("reward_key", key) for key in keys]
    else:
        places = [reward_place(window, schema)]
        own = schema.paths[places[0]]
        if others := [path for path in schema.paths if _is_another_groups(path, own, schema)]:
            raise ArgumentError(
                f"NStep would sum {label(own)} and leave {label(others[0])} at one step. List the "
                f"rewards to sum, as in reward_key={values.show([own, *others])}."
            )
    for place in places:
        if (dtype := schema.fields[place].dtype) not in ("float32", "float64"):
            raise ArgumentError(
                f"NStep sums rewards into {label(schema.paths[place])}, which is {dtype}. "
                "Write or declare it as float32 or float64."
            )
    return tuple(dict.fromkeys(places))


def _is_another_groups(path: Path, reward: Path, schema: Schema) -> bool:
    """Whether this is the reward of other agents, and not a past one within an observation."""
    stem = ("next",) if reward[:1] == ("next",) else ()
    if path == reward or path[-1:] != reward[-1:] or (path[:1] == ("next",)) != bool(stem):
        return False
    group = path[len(stem) : -1]
    if any(map(_is_next, group)) or set(group) & set(_OBSERVATIONS):
        return False
    if _is_observed((*group, "action"), schema) or (not stem and _is_observed(path, schema)):
        return False
    return len(path) == len(reward) or (*group, "action") in schema.by_prefix
