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
    samples_per_insert: float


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


def renumber(
    saved: Saved, capacity: int, stuck: Sequence[int]
) -> tuple[list[tuple[int, int, int]], int]:
    """Give the newest rows that fit rising ids, counted from a table's floor, that avoid `stuck`.

    Returns (first old id, count, first new id) for each run, and the new cursor. Rows that fill
    the table end where they ended before, so in a table of the same capacity each keeps its slot.
    """
    left = min(sum(count for _, count in saved.runs), capacity - len(stuck))
    end = left
    for slot in sorted(stuck):
        end += slot < end
    if left == capacity:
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
