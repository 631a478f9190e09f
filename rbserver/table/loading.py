"""Replacing a mapped table's rows by saved ones, a chunk at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rbserver.errors import FormatError, StorageError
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
        theirs, ours = (own and header.storage(own).columns for own in (saved.schema, schema))
        saved = replace(saved, schema=theirs)
        self._kernel, self._call, self.record_bytes = kernel, call, saved.record_bytes
        counters, self._offers = saved.counters, bool(header.keep or header.tasks)
        self._has_tasks, self._loses_none = bool(header.tasks), header.on_full == "wait"
        saved.check_tasks(header.tasks, header.capacity)
        runs: list[tuple[int, int, int]] = []
        reserved = 0  # A table with `keep` or tasks is offered each row, and chooses its slot.
        if not self._offers:
            runs, reserved = renumber(saved, header.slots, header.capacity, kernel.stuck_slots())
        call(lambda: _native.UNBACKED if kernel.want_room_to_load(reserved) else (0,))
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
            self.runs, saved.offsets_for(ours), *(saved.priorities or (0.0, 0.0))
        )
        self.translation.has_tasks = bool(saved.tasks)

    def add(self, records: memoryview, arena: Any) -> None:
        count = len(records) // self.record_bytes

        def restore() -> tuple[int] | int:
            result = self._kernel.restore(self.translation, records, count, arena)
            if result == _native.MISMATCH:
                raise FormatError("The saved rows refer to values that are missing. Use another.")
            return result

        try:
            head = self._call(restore)
        except StorageError as error:
            raise StorageError(
                "The table ran out of room, and is partly loaded. Free some, and load again."
            ) from error
        if head < 0 and self._has_tasks:
            raise StorageError(
                "The queue has no room for all of these rows, and is partly loaded. Raise mean=, "
                "or stop its writers, and load again."
            )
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
        if self._loses_none and kernel.evicted > self._floor:
            raise StorageError(
                "The queue's heap has no room for all of these rows, and has only the newest. "
                "Raise mean=, and load again."
            )
