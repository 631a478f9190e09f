"""A table that this process reads and writes directly."""

import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from rbserver.errors import NoSuchRow, StorageError, WaitTimeout
from rbserver.table import _native, kernel_errors, meters
from rbserver.table.attachment import AT_ONCE, READ_PATIENCE_S
from rbserver.table.filters import Where
from rbserver.table.interface import Counter
from rbserver.table.loading import Load
from rbserver.table.owner import Owner
from rbserver.table.plans import Arrays, Places, ReadPlan, Sampled, WritePlan, Written
from rbserver.table.records import Chunk, Counters, Saved
from rbserver.table.samplers.base import Weight
from rbserver.table.schema import Schema
from rbserver.table.stores import Store, grow, read_meters
from rbserver.table.tasks import TaskCalls

_COMPUTED = ("length", "extent")


class Writer:
    """Whose streams a write continues, and where its progress is recorded, if anywhere."""

    def __init__(self, receipt: _native.Receipt | None = None) -> None:
        self.streams = _native.Streams()
        self.receipt = receipt


class _EachThread(Writer, threading.local):
    pass


class MappedTable(TaskCalls):
    """Implements `WholeTable`. Unless `served`, it belongs to this process alone.

    Each thread is a writer of its own, unless one `writer` is given. `name` is for the meters.
    """

    def __init__(
        self,
        store: Store,
        *,
        served: bool,
        owner: Owner | None = None,
        writer: Writer | None = None,
        name: str | None = None,
    ) -> None:
        self._writer = writer or _EachThread()
        self._is_queue = bool(store.header.on_full)
        self._links = not (self._is_queue or store.header.keep)
        self._with_blanks: Callable[[Arrays, int], Arrays] | None = None  # If any field is late.
        super().__init__(store, served, owner, name)

    def _mapped(self, schema: Schema) -> None:
        if schema.heaped or schema.late:
            from rbserver.table import coder  # It imports NumPy, which a server does without.

            encodings = self.header.heap_encodings(schema)
            self._with_blanks = coder.blanking(schema, encodings) if schema.late else None
            self._coders = functools.lru_cache(32)(
                lambda places: coder.Coder.of(schema.fields_at(places), encodings, places)
            )

    def after_fork(self) -> None:
        self._writer = _EachThread()
        super().after_fork()

    def check_write(self, schema: Schema, rows: int) -> None:
        kernel_errors.check_batch(self.header, rows)

    def wait_for_schema(self, timeout: float) -> Schema:
        schema = self._persist(lambda: self.schema() or _native.TOO_FEW, timeout)
        assert schema is not None
        return schema

    def write(
        self, plan: WritePlan, leaves: Arrays, env_ids: Any, priority: Any, ids: bool, wait: float
    ) -> _native.Written | None:
        writer = self._writer
        streams, receipt = writer.streams if plan.linked and self._links else None, writer.receipt
        if self._is_queue:
            receipt = receipt or _native.Receipt()
        if self._coders:
            leaves = self._with_blanks(leaves, sum(plan.axes)) if self._with_blanks else leaves
            leaves = self._coders(None).encode(leaves, plan.raw_bits) or []
        has_envs, has_steps = plan.axes
        request = (
            leaves,
            has_envs,
            has_steps,
            plan.raw_bits,
            streams,
            receipt,
            env_ids,
            priority,
            not plan.unthrottled,
            ids,
            plan.as_torch,
        )
        result = self._kernel.write(*request)
        if type(result) is Written:
            return result
        if result == _native.MISMATCH:
            return None
        return self._write_again(request, receipt, wait)

    def appender(self, plan: WritePlan, schema: Schema) -> _native.Appender | None:
        """The first try of `write`, from whole trees, where that needs no Python."""
        if self._is_queue or self._coders:
            return None
        structure, linked = _native.Structure(schema.row_outline), plan.linked and self._links
        return _native.Appender(
            structure, self, plan.unthrottled, *plan.axes, linked, plan.as_torch
        )

    def _write_again(
        self, request: Any, receipt: _native.Receipt | None, timeout: float
    ) -> _native.Written | None:
        try:
            return self._persist(lambda: self._kernel.write(*request), timeout, writing=True)
        except WaitTimeout:
            if not (receipt and receipt.done) or timeout == AT_ONCE:
                raise
        raise StorageError(
            f"Only the first {receipt.done:,} rows were queued: no room came free for the "
            "rest. Check that a learner is taking rows."
        )

    def cut_streams(self, env_ids: Any) -> None:
        if self.schema():
            self._persist(lambda: self._kernel.cut(self._writer.streams, env_ids), 0)

    def reader(self, plan: ReadPlan) -> _native.Reader:
        if self.header.tasks:
            raise kernel_errors.has_tasks()
        schema, sampler, window = plan.schema, plan.sampler, plan.window
        stored, kept = self.header.storage(schema).schema, sampler.kernel_args()
        reader = _native.Reader(
            plan.seed,
            (sampler.kernel_name, kept),
            (window.kernel_name, window.kernel_args(schema, stored, self.header.capacity)),
        )
        reader.plan, reader.kept = plan, kept
        return reader

    def sample(
        self,
        reader: _native.Reader,
        places: Places | None,
        count: int,
        info: bool,
        out: Any,
        wait: float,
        where: Where | None = None,
    ) -> _native.Sampled:
        """`out` may be a tuple that nobody has checked. Unless all of it fits, no row is read."""
        plan = reader.plan
        beta, paced = plan.sampler._beta, not plan.unthrottled
        result = self._kernel.sample(
            reader, places, count, beta, plan.one_pass, paced, info, plan.as_torch, out, where
        )
        if type(result) is Sampled:
            return result
        request = reader, places, count, beta, plan.one_pass, paced, info, plan.as_torch, out
        return self._sample_again((*request, where), wait)

    def _sample_again(self, request: Any, timeout: float) -> _native.Sampled:
        result = self._persist(lambda: self._kernel.sample(*request), timeout, reader=request[0])
        if result is None and type(request[-2]) is tuple:
            return Sampled([], {}, 0)
        assert result is not None, "the kernel declined a request that Python had checked"
        return result

    def sample_through(
        self,
        around: Callable[[Callable[[Places], _native.Sampled | int]], _native.Sampled | int],
        reader: _native.Reader,
        count: int,
        info: bool,
        wait: float,
        where: Where | None,
    ) -> _native.Sampled:
        """For a mirror. `around` makes each attempt, and passes on the status of one that fails."""
        plan = reader.plan

        def attempt(places: Places) -> _native.Sampled | int:
            settings = plan.sampler._beta, plan.one_pass, not plan.unthrottled, info, plan.as_torch
            return self._kernel.sample(reader, places, count, *settings, None, where)

        result = self._persist(lambda: around(attempt), wait, reader=reader)
        assert result is not None, "the kernel declined a request that Python had checked"
        return result

    def match_rate(self, where: Where, by_mass: bool, last: int, seed: int) -> float:
        self.schema()  # Maps the rows.
        rate = self._persist(lambda: self._kernel.match_rate(where, by_mass, last, seed), 0)
        return rate[0] if rate else 0.0

    def remove(self, targets: Any, by_slot: bool, where: Where | None) -> int:
        if self.header.tasks and self.schema():
            named = [] if where else targets.tolist()
            return self._call(lambda: self._kernel.remove_with_groups(named, by_slot, where))
        return (
            self._call(lambda: self._kernel.remove(targets, by_slot, where)) if self.schema() else 0
        )

    def removed_slots(self) -> bytes:
        return self._persist(self._kernel.removed_slots, 0) or b""

    def get(self, row_ids: Any, places: Places | None, as_torch: bool) -> _native.Sampled:
        result = self._persist(lambda: self._kernel.get(row_ids, places, as_torch), 0)
        assert result is not None, "the kernel declined ids that Python had checked"
        return result

    def masses(self, targets: Any, by_slot: bool) -> Any:
        return self._persist(lambda: self._kernel.masses_of(targets, by_slot), 0)

    def slot_memory(self) -> tuple[memoryview, Schema, Schema]:
        """With the schema, and that of the rows as they are stored."""
        schema = self.schema()
        assert schema
        memory = self.header.sections["slots"].of(self._store.map_data(schema))
        return memory, schema, self.header.storage(schema).schema

    def link_memory(self) -> memoryview:
        schema = self.schema()
        assert schema
        return self.header.sections["links"].of(self._store.map_data(schema)).toreadonly()

    def activity(self) -> tuple[int, int]:
        """It changes with every write, update and clear."""
        return self._kernel.cursor + self._kernel.write_count, self._kernel.update_count

    def has_had_others(self) -> bool:
        """Whether any client but the first has ever used it."""
        return self._kernel.clients_used > 1

    def note_changes(self) -> None:
        """Of rows that were changed through `slot_memory`, which needs the table to itself."""
        self._kernel.mark_updates += 1
        self._kernel.rescored += 1

    def stage(self, staging: _native.Staging, first_id: int, end_id: int) -> None:
        self._persist(lambda: self._kernel.stage(staging, first_id, end_id), 0)

    def oldest(self) -> int:
        """Rows with lower ids are dead."""
        kernel = self._kernel
        passed = 0 if self.header.keep else kernel.head - self.header.capacity
        return max(kernel.floor, kernel.evicted, passed)

    def read(self, slots: Any, as_torch: bool) -> Arrays:
        if self._is_queue:
            raise kernel_errors.not_for_queues("index")
        deadline = time.monotonic() + READ_PATIENCE_S
        while True:
            result = self._persist(lambda: self._kernel.read(slots, as_torch), 0)
            if isinstance(result, list):
                return result
            assert result is not None, "the kernel declined slots that Python had checked"
            status, slot = result
            if status == _native.NO_SUCH_ROW:
                raise NoSuchRow(
                    f"Slot {slot:,} holds no row: it was removed, its writer has not finished or "
                    "died first, or its frames are gone. Read another slot; sample() skips such "
                    "holes."
                )
            if time.monotonic() > deadline:
                raise NoSuchRow(f"Slot {slot:,} is being written. Read it again later.")
            time.sleep(0.001)

    def read_at_once(self, slots: Any, as_torch: bool) -> Arrays | None:
        """As `read`, but None in place of any wait or refusal."""
        result = self._kernel.read(slots, as_torch)
        return result if type(result) is list else None

    def latest(self, newer_than: int, as_torch: bool) -> _native.Sampled | None:
        if self._is_queue:
            raise kernel_errors.not_for_queues("latest()")
        result = self._kernel.latest(newer_than, as_torch)
        if isinstance(result, int):
            return self._persist(lambda: self._kernel.latest(newer_than, as_torch), 0)
        return result

    def update_priority(self, targets: Any, by_slot: bool, priority: Any) -> bool:
        while status := self._kernel.update_priority(targets, by_slot, priority):
            if not self._may_retry(status):
                return False
        return True

    def update(
        self, targets: Any, by_slot: bool, places: Places, leaves: Arrays, raw_bits: bool
    ) -> bool:
        if self._coders:
            leaves = self._coders(places).encode(leaves, raw_bits) or []
        while status := self._kernel.update(targets, by_slot, places, leaves, raw_bits):
            if status == _native.HEAP_FULL:
                raise StorageError(
                    "Nothing was updated: new values take new room in the heap, which has none "
                    "unless it drops rows. Raise mean= or lower ratio= to allow for updates, or "
                    "declare the field without them."
                )
            if not self._may_retry(status):
                return False
        return True

    def _may_retry(self, status: int) -> bool:
        if error := kernel_errors.refusal(status, self.header):
            raise error
        self._check()
        if status == _native.UNBACKED:
            grow(self._kernel, self._store)
        if status == _native.CONTENDED:
            raise StorageError(
                "Only some of the rows were updated: other writers hold the heap's room, or its "
                "memory has run out. Resume or end any that are stopped, and update again."
            )
        return status != _native.MISMATCH

    def counter(self, name: Counter) -> int:
        value: int = (
            getattr(self._kernel, name)() if name in _COMPUTED else getattr(self._kernel, name)
        )
        if self._kernel.status():
            self._check()
        return value

    def clear(self) -> None:
        self.schema()  # Maps the priorities, if there are any yet.
        self._persist(lambda: self._kernel.clear(0, 0), 0)

    def _call(self, call: Callable[[], tuple[int] | int]) -> int:
        result = self._persist(call, 0)
        assert result is not None, "the kernel declined a request that Python had checked"
        return result[0]

    def counters(self) -> Counters:
        kernel = self._kernel
        counters = Counters(*(getattr(kernel, name) for name in Counters._fields))
        # A load's holes last until a clear, or until the ring has been written over.
        passed = 0 if self.header.keep or self.header.tasks else kernel.cursor - self.header.slots
        loading = counters.floor < kernel.load_end > passed
        del kernel  # A traceback would keep the table mapped.
        self._check()
        if loading:
            raise StorageError(
                "The table is partly loaded: a load is under way, or was cut short. Let it finish, "
                "load again, or call clear()."
            )
        return counters

    def export_slots(self, first: int, count: int, out: memoryview, arena: _native.Arena) -> int:
        return self._call(lambda: self._kernel.export_slots(first, count, out, arena))

    def begin_load(self, saved: Saved) -> Load:
        schema = self.fix_schema(saved.schema) if saved.schema else self.schema()
        if schema and saved.schema:
            schema.require_same(saved.schema, "the snapshot")
        return Load(self._kernel, self._call, self.header, schema, saved)

    def restore(self, saved: Saved, chunks: Callable[[], Iterable[Chunk]]) -> _native.Translation:
        load = self.begin_load(saved)
        for chunk in chunks():
            load.add(*chunk)
        load.end()
        return load.translation

    def streams(self) -> _native.Streams:
        return self._writer.streams

    def replace_streams(self, streams: _native.Streams) -> None:
        self.cut_streams(None)
        self._writer.streams = streams

    def shards(self) -> list["MappedTable"]:
        return [self]

    def identity(self) -> bytes:
        self._check()
        return self._store.identity()

    def weigh(self, reader: _native.Reader | None = None) -> Weight:
        self.schema()  # Maps the priorities, if there are any yet.
        kernel = self._kernel
        total, least = kernel.masses()
        least = reader.least_mass if reader else least
        return Weight(kernel.length(), kernel.extent(), kernel.floor, total, least)

    def raise_max_priority(self, word: int) -> int:
        self._check()
        self._kernel.raise_max_priority(word)
        return self._kernel.max_priority

    def meters(self) -> meters.Figures:
        schema = self.schema()
        return read_meters(self._store, self._kernel, schema)

    def flush(self, timeout: float) -> None:
        self._check()

    def shortage(self) -> int | None:
        kernel = self._kernel
        is_short = self.header.on_full != "wait" and kernel.evicts_early()
        return kernel.length() if is_short else None

    def finish(self) -> None:
        self._check()
        self._kernel.finished = self._kernel.finished or 1
        self._kernel.wake_everyone()
