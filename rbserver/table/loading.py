"""Replacing a mapped table's rows by saved ones, a chunk at a time."""

from collections.abc import Callable

from rbserver.errors import StorageError
from rbserver.table import _native
from rbserver.table.header import Header
from rbserver.table.records import Saved, renumber
from rbserver.table.schema import Schema

_COUNTERS = ("write_count", "sample_count", "stale_updates", "max_priority")


class Load:
    """Constructing one clears the table. `call` repeats a kernel call, or raises its refusal."""

    def __init__(
        self,
        kernel: _native.Kernel,
        call: Callable[[Callable[[], tuple[int] | int]], int],
        header: Header,
        schema: Schema | None,
        saved: Saved,
    ) -> None:
        self._kernel, self._call, self.record_bytes = kernel, call, saved.record_bytes
        counters, self._offers = saved.counters, header.keep is not None
        runs: list[tuple[int, int, int]] = []
        reserved = 0  # A table with `keep` is offered each row, and chooses its slot.
        if not self._offers:
            runs, reserved = renumber(saved, header.slots, header.capacity, kernel.stuck_slots())
        at_least = 0 if header.on_full else counters.floor
        self._floor = call(lambda: kernel.clear(at_least, reserved))
        self._end, self._head = self._floor + reserved, 0
        for name in _COUNTERS:
            setattr(kernel, name, getattr(counters, name))
        if counters.samples_per_insert == kernel.samples_per_insert:
            kernel.balance = counters.balance
        self._stream_count, self.takes_rows = counters.stream_count, bool(runs or self._offers)
        if self._offers:
            kernel.load_end = self._end = self._floor + header.capacity
        else:
            kernel.skip_streams(counters.stream_count)
        #: The first old id, the count and the first new id of each run of rows.
        self.runs = [(old, count, self._floor + new) for old, count, new in runs]
        self.translation = _native.Translation(
            self.runs, saved.offsets_for(schema), *(saved.priorities or (0.0, 0.0))
        )

    def add(self, records: memoryview) -> None:
        count = len(records) // self.record_bytes
        head = self._call(lambda: self._kernel.restore(self.translation, records, count))
        if head < 0:
            raise StorageError("The table's other clients overtook this load. Load again.")
        self._head = max(self._head, head)

    def end(self) -> None:
        kernel = self._kernel
        kernel.raise_head(self._head)
        kernel.skip_streams(self._stream_count)  # A reservoir's count of the rows offered.
        kernel.end_load(self._end)
        kernel.wake_everyone()
        if self._call(lambda: kernel.status() or (kernel.floor,)) != self._floor:
            raise StorageError("A clear or another load overtook this load. Load again if need be.")
