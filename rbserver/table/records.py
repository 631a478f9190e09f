"""A table's contents apart from any table, and how they fit back into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rbserver.table import _native
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities


class Counters(NamedTuple):
    """The control words that a snapshot keeps."""

    floor: int
    write_count: int
    sample_count: int
    stale_updates: int
    stream_count: int
    max_priority: int
    balance: float


def record_bytes(schema: Schema | None) -> int:
    return _native.RECORD_BYTES + (schema.row_bytes if schema else 0)


@dataclass(frozen=True)
class Saved:
    schema: Schema | None
    priorities: Priorities | None
    counters: Counters
    runs: Sequence[tuple[int, int]]  # The row ids, sorted, as (first, count).

    @property
    def record_bytes(self) -> int:
        return record_bytes(self.schema)

    def offsets_for(self, schema: Schema | None) -> list[int]:
        """Where a table's fields lie in a saved row, which may order them differently."""
        if not (schema and self.schema):
            return []
        offsets = dict(zip(self.schema.paths, self.schema.offsets, strict=True))
        return [offsets[path] for path in schema.paths]


def renumber(saved: Saved, capacity: int) -> tuple[list[tuple[int, int, int]], int]:
    """Give the newest rows that fit consecutive ids, counted from a table's floor.

    Returns (first old id, count, first new id) for each run, and the new cursor. Rows that fill
    the table end where they ended before, so in a table of the same capacity each keeps its slot.
    """
    kept = min(sum(count for _, count in saved.runs), capacity)
    end = sum(saved.runs[-1]) - saved.counters.floor if kept == capacity else kept
    runs, next_id = [], end
    for first, count in reversed(saved.runs):
        if taken := min(count, kept - (end - next_id)):
            next_id -= taken
            runs.append((first + count - taken, taken, next_id))
    return runs[::-1], end
