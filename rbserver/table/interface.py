"""What callers need of a table.

Rows go in and out as one array for each field, in the schema's order. Any thread may call any
method. Timeouts are seconds, possibly infinite. A method that returns None or False for "declined"
has changed nothing: the caller converts its arrays to exactly the expected types and calls again.

A field that is kept in the heap may go in, and may come out, as an `Indirect` (see coder.py).
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from rbserver.table import _native
from rbserver.table.filters import Where
from rbserver.table.header import Header
from rbserver.table.meters import Figures
from rbserver.table.plans import Arrays, Places, ReadPlan, WritePlan
from rbserver.table.records import Chunk, Counters, Saved
from rbserver.table.samplers.base import Weight
from rbserver.table.schema import Schema
from rbserver.table.taking import Request, Taken

# "extent" is the slots in use. "length" leaves out those whose rows are gone early.
Counter: TypeAlias = Literal[
    "length", "extent", "cursor", "write_count", "sample_count", "stale_updates"
]


class Described(Protocol):
    @property
    def header(self) -> Header: ...

    def schema(self) -> Schema | None: ...

    def fix_schema(self, schema: Schema) -> Schema:
        """Fix the schema unless somebody has, and return whichever is in force."""

    def wait_for_schema(self, timeout: float) -> Schema: ...

    def counter(self, name: Counter) -> int: ...


class Writable(Described, Protocol):
    def check_write(self, schema: Schema, rows: int) -> None:
        """Refuse a write that is too large ever to pass."""

    def write(
        self, plan: WritePlan, leaves: Arrays, env_ids: Any, priority: Any, ids: bool, wait: float
    ) -> _native.Written | None:
        """Store rows, or decline. `row_id` needs `ids`. A table that pipelines gives neither."""

    def cut_streams(self, env_ids: Any) -> None: ...

    def flush(self, timeout: float) -> None:
        """Wait until every write that has returned is stored."""

    def shortage(self) -> int | None:
        """The rows held, if as of the last write some had lost their frames or values early."""


class Sampleable(Described, Protocol):
    def reader(self, plan: ReadPlan) -> Any:
        """The state of one handle's sampler, which has the `plan`, to pass to `sample`."""

    def sample(
        self,
        reader: Any,
        places: Places | None,
        count: int,
        info: bool,
        out: Any,
        wait: float,
        where: Where | None = None,
    ) -> _native.Sampled:
        """The fields at `places`, or all. Only the first `rows` are filled, if the plan is of one
        pass. A field may go into its array of the list `out`, which then stands in the result."""


class Indexable(Described, Protocol):
    def read(self, slots: Any, as_torch: bool) -> Arrays: ...

    def get(self, row_ids: Any, places: Places | None, as_torch: bool) -> _native.Sampled:
        """With the info "valid". A row that is gone is zeros."""

    def masses(self, targets: Any, by_slot: bool) -> Any:
        """Of row ids or slots, in NumPy; NaN for a row that is gone."""

    def latest(self, newer_than: int, as_torch: bool) -> _native.Sampled | None: ...

    def shards(self) -> Sequence["WholeTable | None"]:
        """Itself, or its parts, with None for a lost one. Slot s of part k of n is s * n + k."""


class Updatable(Described, Protocol):
    def update_priority(self, targets: Any, by_slot: bool, priority: Any) -> bool:
        """Set the priorities of row ids or slots, or decline."""

    def update(
        self, targets: Any, by_slot: bool, places: Places, leaves: Arrays, raw_bits: bool
    ) -> bool:
        """Rewrite the fields at `places` of row ids (-1 for none) or slots, or decline."""

    def remove(self, targets: Any, by_slot: bool, where: Where | None) -> int:
        """The rows that match, or else those of NumPy's row ids or slots. Returns how many."""


class Leasing(Described, Protocol):
    """A whole table that is a queue with tasks. Its writes leave out the late fields."""

    def take(self, request: Request, as_torch: bool, wait: float) -> Taken: ...

    def fill(
        self, lease: int, row_ids: Any, places: Places, leaves: Arrays, raw_bits: bool, wait: float
    ) -> bool: ...

    def unfinished(self) -> bytes:
        """The ids of the rows that some task has yet to do, as int64s."""

    def end_lease(self, lease: int, how: int) -> int:
        """Returns how it has ended, which may have been decided before; 0 if it is forgotten."""


class Table(Writable, Sampleable, Indexable, Updatable, Protocol):
    def meters(self) -> Figures:
        """A reading, for `meters.report`."""

    def clear(self) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class WholeTable(Table, Protocol):
    """One ring of rows, which can be saved and loaded."""

    def identity(self) -> bytes:
        """Tells it from any table that has had its address before."""

    def weigh(self, reader: Any = None) -> Weight:
        """With a reader that has just sampled: as of then, and with the least mass that it used."""

    def match_rate(self, where: Where, by_mass: bool, last: int, seed: int) -> float:
        """An estimate of the share of the mass, or of the newest `last` rows, that matches."""

    def raise_max_priority(self, word: int) -> int:
        """To at least that, in the form of `Counters.max_priority`. Returns what it is now."""

    def removed_slots(self) -> bytes:
        """As int64s."""

    def counters(self) -> Counters:
        """For a save. Refuses while the table is partly loaded."""

    def export_slots(self, first: int, count: int, out: memoryview, arena: _native.Arena) -> int:
        """Fill `out` with a record for each whole row in these slots, and return how many.

        Here and in `restore`, records hold the heap's values as references into an arena.
        """

    def restore(self, saved: Saved, chunks: Callable[[], Iterable[Chunk]]) -> _native.Translation:
        """Replace the rows and counters by saved ones. `chunks()` goes through whole records."""

    def streams(self) -> _native.Streams:
        """The calling thread's, to read."""

    def replace_streams(self, streams: _native.Streams) -> None:
        """End the calling thread's streams, and go on from these."""
