"""What a ReplayBuffer needs of a table."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from rbserver.table import _native
from rbserver.table.header import Header
from rbserver.table.meters import Figures
from rbserver.table.reading import Reading
from rbserver.table.records import Counters, Saved
from rbserver.table.schema import Schema

Arrays: TypeAlias = list[Any]
Places: TypeAlias = tuple[int, ...]  # Of fields, in the schema.
# "extent" is the slots in use. "length" leaves out those whose rows have lost their frames.
Counter: TypeAlias = Literal[
    "length", "extent", "cursor", "write_count", "sample_count", "stale_updates"
]


class Weight(NamedTuple):
    """What it takes to split a batch among shards."""

    length: int
    extent: int
    floor: int
    total_mass: float
    least_mass: float  # The smallest that is positive, or 0.


class Table(Protocol):
    """Rows go in and out as one array for each field, in the schema's order.

    Any thread may call any method. Results are torch tensors if `as_torch`, or else NumPy arrays.
    Timeouts are seconds, possibly infinite. `paced` puts a call under flow control. A method that
    returns None or False for "declined" has changed nothing: the caller converts its arrays to
    exactly the expected types and calls again.
    """

    @property
    def header(self) -> Header: ...

    def schema(self) -> Schema | None: ...

    def fix_schema(self, schema: Schema) -> Schema:
        """Fix the schema unless somebody has, and return whichever is in force."""

    def check_write(self, schema: Schema, rows: int) -> None:
        """Refuse a write that is too large ever to pass."""

    def wait_for_schema(self, timeout: float) -> Schema: ...

    def write(
        self,
        leaves: Arrays,
        axes: tuple[bool, bool],
        carriers: bool,
        linked: bool,
        env_ids: Any,
        priority: Any,
        paced: bool,
        want_ids: bool,
        as_torch: bool,
        timeout: float,
    ) -> Arrays | None:
        """Store rows and return [slots] or [slots, row ids], or decline.

        `axes` says whether the leaves lead with an env axis, and then with a step axis. With
        `carriers`, unsigned integers stand for the bits of types that NumPy lacks. `linked` rows
        continue the calling thread's streams. A table that pipelines returns an empty list.
        """

    def cut_streams(self, env_ids: Any) -> None: ...

    def reader(self, reading: Reading, schema: Schema) -> Any:
        """The state of one handle's sampler, to pass to `sample`."""

    def sample(
        self,
        reader: Any,
        places: Places | None,
        count: int,
        beta: float,
        one_pass: bool,
        paced: bool,
        want_info: bool,
        as_torch: bool,
        out: Arrays | None,
        timeout: float,
    ) -> Arrays:
        """The fields at `places`, or all; then any info; then, with `one_pass`, the rows filled.

        The info is slots, row ids, weights if prioritized, and then a slice's mask and anchor ids,
        an n-step window's discounts, or which rows have hindsight goals. A pass that was already
        over gives an empty list. A field may go into its array of `out`, which then stands in the
        result.
        """

    def read(self, slots: Any, as_torch: bool) -> Arrays: ...

    def latest(self, newer_than: int, as_torch: bool) -> Arrays | None:
        """The newest row's fields, slot and row id."""

    def update_priority(self, targets: Any, by_slot: bool, priority: Any) -> bool:
        """Set the priorities of row ids or slots, or decline."""

    def update(
        self, targets: Any, by_slot: bool, places: Places, leaves: Arrays, carriers: bool
    ) -> bool:
        """Rewrite the fields at `places` of row ids (-1 for none) or slots, or decline."""

    def counter(self, name: Counter) -> int: ...

    def clear(self) -> None: ...

    def shards(self) -> Sequence["WholeTable | None"]:
        """Itself, or its parts, with None for a lost one. Slot s of part k of n is s * n + k."""

    def meters(self) -> Figures:
        """A reading, for `meters.report`."""

    def flush(self, timeout: float) -> None:
        """Wait until every write that has returned is stored."""

    def shortage(self) -> int | None:
        """The rows held, if as of the last write some had lost their frames early."""

    def finish(self) -> None: ...

    def close(self) -> None: ...


class WholeTable(Table, Protocol):
    """One ring of rows, which can be saved and loaded."""

    def identity(self) -> bytes:
        """Tells it from any table that has had its address before."""

    def weigh(self, reader: Any = None) -> Weight:
        """With a reader that has just sampled: as of then, and with the least mass that it used."""

    def counters(self) -> Counters:
        """For a save. Refuses while the table is partly loaded."""

    def export_slots(self, first: int, count: int, out: memoryview) -> int:
        """Fill `out` with a record for each whole row in these slots, and return how many."""

    def restore(self, saved: Saved, chunks: Iterable[memoryview]) -> _native.Translation:
        """Replace the rows and counters by saved ones. `chunks` are whole records."""

    def streams(self) -> _native.Streams:
        """The calling thread's, to read."""

    def replace_streams(self, streams: _native.Streams) -> None:
        """End the calling thread's streams, and go on from these."""
