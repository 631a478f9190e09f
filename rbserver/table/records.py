"""A table's contents apart from any table, and how they fit back into one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rbserver.errors import ArgumentError
from rbserver.table import _native
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities
from rbserver.values import whole

_MAX_ID = 2**60

#: Whole records, and the arena of the values that they refer to.
Chunk: TypeAlias = tuple[memoryview, Any]


class Counters(NamedTuple):
    """The control words that a snapshot keeps."""

    floor: int
    write_count: int
    sample_count: int
    stale_updates: int
    stream_count: int
    max_priority: int
    balance: float
    samples_per_insert: float

    @classmethod
    def checked(cls, words: Any) -> "Counters":
        counts = {name: whole(name, words[name], 0, _MAX_ID) for name in cls._fields[:5]}
        counters = cls(
            **counts,
            max_priority=whole("max_priority", words["max_priority"], 0, 0x7FF0 << 48),
            balance=float(words["balance"]),
            samples_per_insert=float(words["samples_per_insert"]),
        )
        if not math.isfinite(counters.balance):
            raise ValueError("its balance is not finite")
        return counters


def record_bytes(schema: Schema | None) -> int:
    return _native.RECORD_BYTES + (schema.row_bytes if schema else 0)


@dataclass(frozen=True)
class Saved:
    schema: Schema | None
    priorities: Priorities | None
    counters: Counters
    runs: Sequence[tuple[int, int]]  # The row ids, sorted, as (first, count).
    tasks: tuple[str, ...] = ()  # Those whose progress the records hold.

    def check_tasks(self, tasks: tuple[str, ...], capacity: int) -> None:
        """Refuse a table that would lose what is unfinished."""
        if self.tasks and self.tasks != tasks:
            raise ArgumentError(
                f"The snapshot has the tasks {list(self.tasks)}, and the table {list(tasks)}. Load "
                "it into a queue with the same."
            )
        if tasks and (rows := sum(count for _, count in self.runs)) > capacity:
            raise ArgumentError(
                f"The snapshot has {rows:,} rows, and the queue's capacity is {capacity:,}. Raise "
                "it."
            )

    @property
    def record_bytes(self) -> int:
        return record_bytes(self.schema)

    def ids_are_possible(self) -> bool:
        ends = [self.counters.floor, *map(sum, self.runs)]
        pairs = zip(self.runs, ends, strict=False)
        in_order = all(first >= end and count > 0 for (first, count), end in pairs)
        return in_order and ends[-1] <= _MAX_ID and bool(self.schema or not self.runs)

    def offsets_for(self, schema: Schema | None) -> list[int]:
        """Where a table's fields lie in a saved row, which may order them differently."""
        if not (schema and self.schema):
            return []
        offsets = dict(zip(self.schema.paths, self.schema.offsets, strict=True))
        return [offsets[path] for path in schema.paths]


def renumber(
    saved: Saved, slots: int, most_rows: int, stuck: Sequence[int]
) -> tuple[list[tuple[int, int, int]], int]:
    """Give the newest rows that fit rising ids, counted from a table's floor, that avoid `stuck`.

    Returns (first old id, count, first new id) for each run, and the new cursor. Rows that fill
    the table end where they ended before, so in a table of the same capacity each keeps its slot.
    """
    # A queue may hold more than its capacity, for a reader that was starved.
    rows = sum(count for _, count in saved.runs)
    left = min(rows if rows < slots else most_rows, slots - len(stuck))
    end = left
    for slot in sorted(stuck):
        end += slot < end
    if left == slots:
        end = sum(saved.runs[-1]) - saved.counters.floor

    runs, next_id, gaps = [], end, set(stuck)
    for first, count in reversed(saved.runs):
        while count and left:
            while next_id - 1 in gaps:
                next_id -= 1
            room = next_id - 1 - max((gap for gap in gaps if gap < next_id), default=-1)
            taken = min(count, left, room)
            count, left, next_id = count - taken, left - taken, next_id - taken
            runs.append((first + count, taken, next_id))
    return runs[::-1], end
