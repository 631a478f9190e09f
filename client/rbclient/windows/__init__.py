"""Windows say what to read around each row that a sampler picks."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from rbclient.forms import entries_under
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.dtypes import DTYPES
from rbserver.table.fields import parts_of
from rbserver.table.reading import Episodes, HindsightPlan, NStepPlan, Plan, SlicePlan
from rbserver.table.schema import Key, Path, Schema, label

# A tuple is one nested key, as in TensorDict. A list is several keys.
NestedKey: TypeAlias = Key | tuple[Key, ...]

_END_NAMES = ("done", "terminated", "truncated")
_OTHER_NAMES = {
    "truncated": (
        *("truncated", "truncations", "truncation", "TimeLimit.truncated"),
        *("timeouts", "time_outs", "timeout"),
    ),
    "done": ("done", "dones"),
}
_OBSERVATIONS = ("obs", "observation", "observations", "state", "states")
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
    `done_key` names a flag that is set at every end, time limits too.

    >>> rb = ReplayBuffer(1000, layout="time", window=NStep(3, gamma=0.99))
    """

    n: int
    gamma: float = 0.99
    reward_key: NestedKey | list[NestedKey] | None = None
    terminated_key: NestedKey | None = None
    truncated_key: NestedKey | None = None
    next_keys: NestedKey | list[NestedKey] | None = None
    done_key: NestedKey | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", values.whole("n", self.n, 1, _MAX_STEPS))
        object.__setattr__(self, "gamma", values.real("gamma", self.gamma, 1.0))


@dataclass(frozen=True)
class Hindsight:
    """Each drawn row; for `ratio` of the batch, with a goal that its episode went on to achieve.

    `achieved_key` is the goal achieved after a step, and `goal_key` may be a list, for a goal that
    a row holds twice. `reward_fn(achieved, goal)` gets those rows as a batch, and returns their
    rewards. `info["hindsight"]` marks them. Episodes end as for `Slice`.

    >>> her = Hindsight("goal", "next_state", lambda got, goal: -(got - goal).norm(dim=1))
    """

    goal_key: NestedKey | list[NestedKey]
    achieved_key: NestedKey
    reward_fn: Callable[[Any, Any], Any]
    ratio: float = 0.8
    strategy: Literal["future", "final"] = "future"
    reward_key: NestedKey | None = None
    end_key: NestedKey | list[NestedKey] | _Auto | None = _AUTO
    traj_key: NestedKey | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", values.real("ratio", self.ratio, 1.0))
        values.choice("strategy", self.strategy, ("future", "final"))
        if not callable(self.reward_fn):
            raise ArgumentError(
                "reward_fn must be a function of the achieved goals and the new goals, not "
                f"{values.show(self.reward_fn)}."
            )


Window: TypeAlias = Slice | NStep | Hindsight


def plan(window: Window, schema: Schema) -> Plan:
    """Find the fields that a window needs."""
    fields = _Fields(schema)
    if isinstance(window, Slice):
        return SlicePlan(window.length, window.pad, _episodes(window, fields))
    return _plan_steps(window, fields) if isinstance(window, NStep) else _plan_goals(window, fields)


def key_path(key: NestedKey) -> Path:
    return key if isinstance(key, tuple) else (key,)


class _Fields:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.places = {path: place for place, path in enumerate(schema.paths)}

    def missing(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{problem} The table has {self.schema.known()}.")

    def under(self, argument: str, key: object) -> list[int]:
        """The field of that key, or every field nested under it."""
        prefix = key if isinstance(key, tuple) else (key,)
        plain = all(isinstance(part, str | int) for part in prefix)
        if not plain or prefix not in self.schema.by_prefix:
            raise self.missing(f"{argument}={values.show(key)} names no field. Correct it.")
        return [
            self.places[(*path, *part)]
            for path in self.schema.by_prefix[prefix]
            for part in self._parts(path)
        ]

    def _parts(self, path: Path) -> list[Path]:
        entry = self.schema.varying.get(path)
        return [(part,) for part in parts_of(entry)] if entry else [()]

    def named(self, argument: str, key: object) -> int:
        found = self.under(argument, key)
        if self.schema.paths[found[0]][:-1] in self.schema.varying:
            raise ArgumentError(
                f"{argument}={values.show(key)} is text or ragged. Name a field of plain numbers."
            )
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
                return self.with_other_names(found)
        return {}

    def with_other_names(self, flags: dict[str, int]) -> dict[str, int]:
        """Adds the flags that stand beside these under another of their names."""
        roots = dict.fromkeys(self.schema.paths[place][:-1] for place in flags.values())
        flags = dict(flags)
        for kind, names in _OTHER_NAMES.items():
            for path in ((*root, name) for root in roots for name in names):
                field = self.schema.by_path.get(path)
                is_setting = field and path[-1] == "timeout" and field.dtype != "bool"
                if field and math.prod(field.shape) == 1 and not is_setting:
                    flags.setdefault(kind, self.places[path])
        return flags


def several(keys: Any) -> list[Any]:
    return list(keys) if isinstance(keys, list) else [keys]


def _episodes(window: Slice | Hindsight, fields: _Fields) -> Episodes:
    trajectory = None
    if window.traj_key is not None:
        trajectory = fields.scalar(fields.named("traj_key", window.traj_key))
    ends: list[int] = []
    if isinstance(window.end_key, _Auto):
        if trajectory is None and not (ends := list(fields.end_flags().values())):
            raise fields.missing(
                f"{type(window).__name__} finds no 'done', 'terminated' or 'truncated' field to "
                "end episodes by. Give it end_key= or traj_key=, or end_key=None to run across "
                "episodes."
            )
    elif window.end_key is not None:
        ends = [fields.named("end_key", key) for key in several(window.end_key)]
    return Episodes(tuple(map(fields.scalar, ends)), trajectory)


def _plan_goals(window: Hindsight, fields: _Fields) -> HindsightPlan:
    schema, reward = fields.schema, reward_place(window, fields.schema)

    def part(argument: str, key: Any) -> Schema:
        entries_under(schema, argument, key)
        return schema.under(key_path(key))

    def places(key: Any) -> tuple[int, ...]:
        return schema.places_of(key_path(key) + path for path in achieved.paths)

    achieved = part("achieved_key", window.achieved_key)
    sources = places(window.achieved_key)
    goals: dict[int, int] = {}
    for key in several(window.goal_key) or [[]]:
        if (goal := part("goal_key", key)).entries != achieved.entries:
            raise ArgumentError(
                f"The goal {values.show(key)} is {goal.tree()}, but the achieved goal "
                f"{values.show(window.achieved_key)} is {achieved.tree()}. Store them alike."
            )
        goals.update(zip(places(key), sources, strict=True))
    if reward in (*goals, *sources) or goals.keys() & set(sources):
        raise ArgumentError("The goal, the achieved goal and the reward must be different fields.")
    final = window.strategy == "final"
    return HindsightPlan(window.ratio, final, _episodes(window, fields), tuple(goals.items()))


def _plan_steps(window: NStep, fields: _Fields) -> NStepPlan:
    flags = fields.end_flags()
    for name in _END_NAMES:
        if (key := getattr(window, f"{name}_key")) is not None:
            flags[name] = fields.named(f"{name}_key", key)
    if not flags.keys() - {"truncated"}:
        raise fields.missing(
            "NStep finds no 'terminated' or 'done' field. Give it terminated_key= for a flag that "
            "time limits leave unset, or done_key= and truncated_key= for one that every end sets."
        )
    flags = fields.with_other_names(flags)
    if "truncated" in flags and flags.get("terminated", -1) == flags.get("done"):
        del flags["terminated"]  # It is a `done`, which time limits set too.
    rewards = _rewards(window, fields)
    if window.next_keys is not None:
        outcome = {p for key in several(window.next_keys) for p in fields.under("next_keys", key)}
    else:
        outcome = _next_fields(fields)
        if not outcome - {*rewards, *flags.values()}:
            raise fields.missing(
                "NStep finds no next observation, under 'next' or named like 'next_obs'. Give it "
                "next_keys=[...]."
            )
    ends = tuple(map(fields.scalar, flags.values()))
    return NStepPlan(
        window.n,
        window.gamma,
        Episodes(ends),
        rewards,
        flags.get("terminated"),
        flags.get("truncated"),
        frozenset((*outcome, *ends)),
    )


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


def _next_fields(fields: _Fields) -> set[int]:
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


def _rewards(window: NStep, fields: _Fields) -> tuple[int, ...]:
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


def reward_place(window: NStep | Hindsight, schema: Schema) -> int:
    fields = _Fields(schema)
    if window.reward_key is not None:
        return fields.named("reward_key", window.reward_key)
    reward = fields.places.get(("next", "reward"), fields.places.get(("reward",)))
    if reward is None:
        raise fields.missing(
            f"{type(window).__name__} finds no 'reward' field of plain numbers. Give it "
            "reward_key=."
        )
    return reward
