"""A table, and this process's way of writing and reading it."""

import contextlib
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rbclient._handle import indexing, tokens, updating
from rbclient._handle.base import HandleBase
from rbclient._handle.reading import BatchReader
from rbclient._handle.updating import Updater
from rbclient._handle.writing import RowWriter
from rbclient._rows import arrays, devices, priorities
from rbclient._rows.forms import Form, end_to_end
from rbclient.options import DEFAULT, Options, Timeout
from rbserver import values
from rbserver.errors import ArgumentError, Closed, NoSuchRow
from rbserver.table import kernel_errors, meters, system
from rbserver.table.interface import Counter, Table
from rbserver.table.keeping import not_when_keeping
from rbserver.table.plans import Arrays

if TYPE_CHECKING:
    from rbclient._handle.awaiting import Threads


class _GivenBack:
    """A closed view's table, which stays open for others. It refuses every call."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __getattr__(self, name: str) -> Any:
        if callable(found := getattr(self._table, name)):
            raise Closed("This view is closed. Make a new one.")
        return found

    def close(self) -> None:
        pass


class Handle(HandleBase):
    def __init__(self, table: Table, options: Options, *, served: bool, mirror: Any = None) -> None:
        super().__init__(table, options, served=served)
        self.borrowed = False  # Whether the table is another handle's to close.
        #: By task, rank and world size.
        self.last_leases: dict[tuple[int, ...], int] = {}
        self._threads: Threads | None = None
        self._make_parts(mirror)
        if options.schema:
            table.fix_schema(options.schema).require_same(options.schema, "schema=")
        if self.find_form() and options.window:
            self.reader.check(self)
        self._reading = table.meters()
        system.watch_forks(self)
        tokens.register(self)

    def _make_parts(self, mirror: Any) -> None:
        self.reader = BatchReader(self, mirror)
        self.writer = RowWriter(self)
        self.updater = Updater()

    def after_fork(self) -> None:
        self.reader.after_fork(self)
        self._threads = None
        self.lifts.clear()  # The child may never leave the block that it was forked in.

    def threads(self) -> "Threads":
        from rbclient._handle.awaiting import Threads  # Importing asyncio is slow.

        self._threads = self._threads or Threads()
        return self._threads

    def flush(self, timeout: Timeout) -> None:
        self.table.flush(self.write_timeout if timeout is DEFAULT else values.seconds(timeout))

    def new_stream(self, ids: object) -> None:
        if not self.linked:
            raise ArgumentError(
                'Without a layout there are no streams. Pass layout="time" or another.'
            )
        self.table.cut_streams(None if ids is None else arrays.integers("ids", ids))

    def reading_form(self, keys: Any = None) -> Form:
        assert self.form
        form = self.form if keys is None else self.form.select(keys)
        form.check_readable()
        if not self.loaded:
            self.load_libraries()
        if self.guard:
            self.guard()
        return form

    def delivered(self, form: Form, fields: Arrays) -> Arrays:
        if self.coders:
            coder = self.coders(form.places or tuple(range(form.field_count)))
            fields = coder.decode(fields, self.as_torch, narrow=form.texts, packed=form.packed)
        fields = self.on_host(fields, form.places)
        for place in form.packed:
            if not form.ragged_at(place).in_heap:
                fields[place] = end_to_end(fields[place], fields[place + 1])
        if not self.device:
            return fields
        return [r if n in form.on_host else r.to(self.device) for n, r in enumerate(fields)]

    def own(self, array: Any) -> Any:
        """An array of info, as the caller gets it."""
        array = array if self.numpy or arrays.is_tensor(array) else arrays.to_tensor(array)
        return array.to(self.device) if self.device else array

    @system.memory_explained()
    def get(self, row_ids: object, keys: Any) -> tuple[Form, Arrays, Any]:
        """The form and its fields, and which rows are valid."""
        if self.table.header.on_full:
            raise kernel_errors.not_for_queues("get()")
        ids = indexing.ids_of("row_ids", row_ids)
        if self.find_form() is None:
            raise NoSuchRow("The table is empty and has no schema, so there is no row to get.")
        form = self.reading_form(keys)
        found = self.table.get(ids, form.places, self.as_torch)
        return form, self.delivered(form, found.fields), self.own(found.info["valid"])

    def update(self, targets: Any, by_slot: bool, fields: Any) -> None:
        self.updater.update(self, targets, by_slot, fields)

    def get_priority(self, targets: Any, by_slot: bool) -> Any:
        kept = priorities.required(self.table.header)
        ids = indexing.ids_of("The rows", updating.checked_targets(targets, by_slot))
        if self.find_form() is None:
            raise NoSuchRow("The table is empty, so there is no priority to get.")
        if guard := self.guard or devices.capture_guard():
            guard()
        return self.own(priorities.of_masses(self.table.masses(ids, by_slot), kept))

    def remove(self, targets: Any, by_slot: bool, where: Any) -> int:
        if guard := self.guard or devices.capture_guard():
            guard()
        self.reader.pause()
        if where is None:
            ids = updating.checked_targets(targets, by_slot).reshape(-1)
            count = self.table.remove(ids, by_slot, None) if self.find_form() else 0
        elif form := self.find_form():
            if not (conditions := form.filters.checked(where)):
                raise ArgumentError("where= names no field. To remove every row, call clear().")
            count = self.table.remove(None, False, conditions)
        else:
            count = 0
        if count:
            self.reader.put_back()
        return count

    @system.memory_explained()
    def read(self, index: object) -> Any:
        if self.table.header.on_full:
            raise kernel_errors.not_for_queues("index")
        slots = indexing.slots_of(self.table, index)
        if self.find_form() is None:
            raise NoSuchRow("The index is out of range: the table holds 0 rows.")
        form = self.reading_form()
        return form.build(self.delivered(form, self.table.read(slots, self.as_torch)), slots.ndim)

    def latest(self, newer_than: object, return_info: bool) -> Any:
        seen = -1 if newer_than is None else values.whole("newer_than", newer_than, -1)
        if self.table.header.on_full:
            raise kernel_errors.not_for_queues("latest()")
        if keep := self.table.header.keep:
            raise not_when_keeping(keep, "latest()")
        results = None
        if self.form or self.find_form():
            form = self.reading_form()
            results = self.table.latest(seen, self.as_torch)
        if results is None:
            return (None, None) if return_info else None
        row = form.build(self.delivered(form, results.fields), 0)
        return (row, {k: self.own(v) for k, v in results.info.items()}) if return_info else row

    def counter(self, name: Counter) -> Any:
        """A shared count at this moment, as a 0-d array of the caller's own."""
        if guard := self.guard or devices.capture_guard():
            guard()
        value = np.array(self.table.counter(name), np.int64)
        return value if self.numpy else arrays.to_tensor(value)

    def stats(self) -> meters.Figures:
        before, self._reading = self._reading, self.table.meters()
        mirror = self.reader.mirror
        copied = {"mirrored_bytes": mirror.copied_bytes} if mirror else {}
        return meters.report(before, self._reading) | copied

    def check(self) -> None:
        self.table.counter("length")

    def exclusively(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps this process's other threads out, if a save or a load needs that."""
        return contextlib.nullcontext()

    def clear(self) -> None:
        self.reader.drop_prefetched()
        self.table.clear()

    def close(self) -> None:
        self.reader.drop_prefetched()
        if self.borrowed:
            with contextlib.suppress(Closed):
                self.table.flush(self.write_timeout)
            self.table, self.borrowed = cast(Table, _GivenBack(self.table)), False
        self.adder = self.extender = None
        self.table.close()
        if threads := self._threads:
            self._threads = None
            threads.close()
        self.reader.mirror = None  # Only now: a read without it would give references.
