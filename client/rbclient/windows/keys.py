"""Finding the fields that a window names, or that have the usual names."""

import math
from typing import Any, TypeAlias

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.dtypes import DTYPES
from rbserver.table.schema import Key, Path, Schema, label
from rbserver.table.windows.base import Episodes

# A tuple is one nested key, as in TensorDict. A list is several keys.
NestedKey: TypeAlias = Key | tuple[Key, ...]

END_NAMES = ("done", "terminated", "truncated")
_OTHER_NAMES = {
    "truncated": (
        *("truncated", "truncations", "truncation", "TimeLimit.truncated"),
        *("timeouts", "time_outs", "timeout"),
    ),
    "done": ("done", "dones"),
}


class _Auto:
    def __repr__(self) -> str:
        return "<found by name>"

    def __reduce__(self) -> str:
        return "_AUTO"


_AUTO = _Auto()


def key_path(key: NestedKey) -> Path:
    return key if isinstance(key, tuple) else (key,)


class Fields:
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
        return [(part,) for part in self.schema.entries[path].parts()] or [()]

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
            found = {n: self.places[(*root, n)] for n in END_NAMES if (*root, n) in self.places}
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


def episodes(window: Any, fields: Fields) -> Episodes:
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


def reward_place(window: Any, schema: Schema) -> int:
    fields = Fields(schema)
    if window.reward_key is not None:
        return fields.named("reward_key", window.reward_key)
    reward = fields.places.get(("next", "reward"), fields.places.get(("reward",)))
    if reward is None:
        raise fields.missing(
            f"{type(window).__name__} finds no 'reward' field of plain numbers. Give it "
            "reward_key=."
        )
    return reward
