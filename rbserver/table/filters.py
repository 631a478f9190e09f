"""`where=`, as ranges of keys that order as the values do. See native/core/filter.h."""

import math
import struct
from collections.abc import Mapping
from typing import Any, TypeAlias

from rbserver.errors import ArgumentError
from rbserver.table.schema import Path, Schema, label
from rbserver.values import show

#: For each condition: a field's place, and the lowest and the highest key that match.
Where: TypeAlias = tuple[tuple[int, int, int], ...]

MAX_CONDITIONS = 64
_TOP, _ALL = 2**63, 2**64 - 1
_NOTHING = 1, 0
_FLOATS = {"float32": struct.Struct("f"), "float64": struct.Struct("d")}
_BITS = struct.Struct("Q")


def comparable(schema: Schema, path: Path, argument: str) -> int:
    """The place of that field, if it is one number that the kernels can compare."""
    field = schema.by_path.get(path) if all(type(part) in (str, int) for part in path) else None
    if field is None:
        raise ArgumentError(
            f"{argument} names {label(path)}, which is no one array. The table has "
            f"{schema.known()}."
        )
    is_number = field.dtype in _FLOATS or field.dtype == "bool" or "int" in field.dtype
    if not is_number or field.scale or math.prod(field.shape) != 1:
        raise ArgumentError(
            f"{argument} compares one bool, integer, float32 or float64 a row, but {label(path)} "
            f"is {field}. Store such a field beside it."
        )
    return schema.places_of([path])[0]


def _number(given: Any, missing: float) -> float:
    if given is None:
        return missing
    if type(given) is not int:
        is_one = hasattr(given, "item") and math.prod(given.shape) == 1
        given = given.item() if is_one else given
        if not isinstance(given, int | float) or given != given:
            raise ArgumentError(
                "Each value of where= must be a number, or a tuple (lowest, highest) in which None "
                f"means no bound; not {show(given)}."
            )
    return given  # type: ignore[no-any-return]


def _float_key(value: float, dtype: str) -> int:
    """Rounded as the field is, so that 0.1 finds the rows that were written with it."""
    try:
        (value,) = _FLOATS[dtype].unpack(_FLOATS[dtype].pack(float(value)))
    except OverflowError:
        value = math.inf if value > 0 else -math.inf
    (bits,) = _BITS.unpack(_FLOATS["float64"].pack(value + 0.0))
    return int(bits ^ _ALL if bits & _TOP else bits | _TOP)


def _keys(lowest: float, highest: float, dtype: str) -> tuple[int, int]:
    if dtype in _FLOATS:
        return _float_key(lowest, dtype), _float_key(highest, dtype)
    zero = _TOP if dtype[0] == "i" else 0
    lowest, highest = max(lowest, -zero), min(highest, _ALL - zero)
    return _NOTHING if lowest > highest else (math.ceil(lowest) + zero, math.floor(highest) + zero)


class Filters:
    """Remembers the fields that have been named, which most calls name again."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._known: dict[Any, tuple[int, str]] = {}

    def checked(self, where: object) -> Where:
        if not (type(where) is dict or isinstance(where, Mapping)) or len(where) > MAX_CONDITIONS:
            raise ArgumentError(
                f'where must be a dict of up to {MAX_CONDITIONS} fields, such as {{"task": 3, '
                f'"version": (7, None)}}, not {show(where)}.'
            )
        ranges = []
        for key, value in where.items():
            if key not in self._known:
                place = comparable(
                    self._schema, key if isinstance(key, tuple) else (key,), "where="
                )
                self._known[key] = place, self._schema.fields[place].dtype
            place, dtype = self._known[key]
            if isinstance(value, tuple) and len(value) == 2:
                lowest, highest = _number(value[0], -math.inf), _number(value[1], math.inf)
            else:
                lowest = highest = _number("None" if value is None else value, 0)
            ranges.append((place, *_keys(lowest, highest, dtype)))
        return tuple(ranges)


def from_wire(data: Any, schema: Schema) -> Where:
    """Raises a TypeError or a ValueError for data that is malformed."""
    where = tuple((place, lowest, highest) for place, lowest, highest in data)
    numbers = [number for condition in where for number in condition]
    if not 0 < len(where) <= MAX_CONDITIONS or any(type(n) is not int or n < 0 for n in numbers):
        raise ValueError("a condition is malformed")
    for place, _, _ in where:
        if place >= len(schema.paths):
            raise ValueError("a condition names no field")
        comparable(schema, schema.paths[place], "where=")
    return where
