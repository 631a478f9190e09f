"""Running a user's own sampler, whose `pick` the kernels call back."""

import math
import re
from functools import cached_property
from typing import Any

import numpy as np

from rbclient._rows import arrays
from rbserver.errors import ArgumentError, NoSuchRow
from rbserver.table.dtypes import in_numpy
from rbserver.table.header import ID_AT, ROW_AT, slot_bytes
from rbserver.table.interface import Table
from rbserver.table.mapped import MappedTable
from rbserver.table.samplers.base import Picker, Sampler
from rbserver.table.settings import Priorities
from rbserver.values import show

_HOOKS = re.compile(
    r"_*(sample|pick|draw|choose|select|read|gather|(get_)?ind(ex|ices))\w*|__(call|iter|next)__"
)
_REMOVED = 3  # A stamp's state.


def has_pick(sampler: Sampler) -> bool:
    return type(sampler).pick is not Sampler.pick


def refuse_hooks(given: object, advice: str) -> None:
    """A subclass may add presets and helpers, but nothing else calls a method of its own."""
    for kind in type(given).__mro__:
        own = [name for name, v in vars(kind).items() if callable(v) and _HOOKS.fullmatch(name)]
        if own and not kind.__module__.startswith(("rbclient.", "rbserver.")):
            raise ArgumentError(f"{kind.__name__}.{own[0]}() would never be called. {advice}")


class TableView:
    """What `pick` sees: the slots in use, whose rows other processes may be changing."""

    def __init__(self, table: MappedTable) -> None:
        memory, self._schema, self._stored = table.slot_memory()
        self._memory = memory.toreadonly()
        self._length, self._oldest = table.counter("extent"), table.oldest()
        self.capacity = table.header.capacity

    def __len__(self) -> int:
        return self._length

    def _strided(self, offset: int, shape: tuple[int, ...], dtype: str) -> Any:
        size = np.dtype(dtype).itemsize
        within = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = slot_bytes(self._stored), *within
        return np.ndarray((self._length, *shape), dtype, self._memory, offset, strides)

    @cached_property
    def row_ids(self) -> Any:
        """Of each slot, or -1 where there is no row."""
        ids = self._strided(ID_AT, (), "int64") - 1
        removed = self._strided(0, (), "uint64") & 3 == _REMOVED
        return np.where(removed | (ids < self._oldest), -1, ids)

    def column(self, key: Any) -> Any:
        """A read-only view of one field, by slot. A tuple is a nested key, and () a bare row."""
        path = key if isinstance(key, tuple) else (key,)
        if (
            not all(isinstance(part, str | int) for part in path)
            or path not in self._schema.by_path
        ):
            raise ArgumentError(
                f"column({show(key)}) names no one array. The table has {self._schema.known()}; of "
                'text or ragged fields, name a part, such as (key, "length").'
            )
        (place,), field = self._schema.places_of([path]), self._schema.by_path[path]
        if self._stored.fields[place] != field or not in_numpy(field.dtype):
            raise ArgumentError(
                f"column({show(key)}) has no NumPy view: it shares frames, it is in the heap, or "
                "NumPy lacks its dtype. Pick by another field."
            )
        return self._strided(ROW_AT + self._stored.offsets[place], field.shape, field.dtype)


class OwnPicker(Picker):
    kernel_name = "own"
    suits_episodes = False

    def __init__(self, sampler: Sampler, table: Table | None = None) -> None:
        self._sampler, self._name = sampler, f"{type(sampler).__name__}.pick()"
        if table is not None and not isinstance(table, MappedTable):
            raise ArgumentError(
                f"{self._name} reads the table's memory, so it works neither over TCP nor on "
                "shards. Connect to one server by its name or directory, or use a built-in sampler."
            )
        self._table = table

    def kernel_args(self) -> tuple[Any, ...]:
        return (self._pick,)

    def priorities_to_keep(self) -> Priorities | None:
        return self._sampler.priorities_to_keep() if isinstance(self._sampler, Picker) else None

    def why_empty(self) -> str:
        return f"no slot that {self._name} gave in many tries can be read. Have it pick others."

    def _pick(self, count: int, *branch: int) -> Any:
        assert self._table
        view = TableView(self._table)
        if not len(view):  # It has just been cleared.
            return np.zeros(0, np.int64)
        try:
            picked = self._sampler.pick(view, count, np.random.default_rng(branch))
        except Exception as error:
            raise ArgumentError(
                f"{self._name} raised {type(error).__name__}: {error}. Correct it."
            ) from error
        slots = arrays.integers(f"What {self._name} returned", picked)
        if slots.shape != (count,):
            raise ArgumentError(
                f"{self._name} was asked for {count:,} slots, and returned the shape "
                f"{list(slots.shape)}. Return `count` of them."
            )
        if (outside := (slots < 0) | (slots >= len(view))).any():
            raise NoSuchRow(
                f"{self._name} gave slot {slots[outside][0]:,}, and the table has {len(view):,}. "
                "Pick from 0 to len(table) - 1."
            )
        return slots
