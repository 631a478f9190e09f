"""What a ReplayBuffer does, eagerly. Compiled calls come here too, through the ops."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rbclient import arrays, devices, indexing, recomputing, samplers, tracing, windows
from rbclient.drawing import Drawer
from rbclient.forms import Form
from rbclient.options import DEFAULT, WAIT_S, Options, Timeout
from rbclient.recording import Recorder
from rbclient.updating import Updater
from rbserver import values
from rbserver.errors import ArgumentError, NoSuchRow
from rbserver.table import meters, reasons, system
from rbserver.table.interface import Arrays, Counter, Places, Table
from rbserver.table.schema import BatchShapes, Path, Schema


class Handle:
    """A table, and this process's way of writing and reading it.

    Its drawer samples, its recorder writes and its updater changes rows. Their methods take the
    handle, so that they form no cycle with it.
    """

    def __init__(self, table: Table, options: Options, *, served: bool) -> None:
        options.check_kind(table.header)
        samplers.check_table(options.sampler, table.header.priorities)
        self.table = table
        self.options = options
        self.served = served
        self.sharded = not hasattr(table, "identity")  # Only a whole table has one.
        self.lifts: list[object] = []  # One for each `unthrottled` block that is open.
        self.form: Form | None = None

        # The plain attributes that traced code reads.
        self.key = ""  # The form's, once the schema is known.
        self.varying: tuple[Path, ...] = ()  # Its text and ragged entries.
        self.batch_shapes: BatchShapes = ()
        self.token: Any = None  # The tensor that names it to the ops, once torch is loaded.
        self.batch_size = options.batch_size
        self.numpy = options.output == "numpy"
        self.transform = options.transform
        self.pipelined = options.pipeline
        self.axes = (options.axes(False), options.axes(True))
        #: The batch axes of each kind of write, if it returns tensors.
        self.dense_add, self.dense_extend = (
            None if self.numpy or self.pipelined else sum(own) for own in self.axes
        )

        self.linked = options.layout is not None
        self.write_timeout = WAIT_S if options.timeout is DEFAULT else options.timeout
        # Alone in one process, nobody else is likely to bring the rows, or to take them.
        self.read_timeout = self.write_timeout if served or options.timeout is not DEFAULT else 0
        if table.header.on_full:
            self.write_timeout = self.read_timeout

        self.loaded = False  # Whether `load_libraries` has set these.
        self.tensordict: type | None = None
        self.as_torch = False  # Whether the kernels make tensors themselves.
        self.guard: Callable[[], None] | None = None
        self.autograd: Any = None
        self.note_filled: Any = None  # Tells autograd of tensors that a kernel has written.
        self.device = devices.resolved(options.device)
        self.drawer = Drawer(self)
        self.recorder = Recorder(self)
        self.updater = Updater()

        if options.schema:
            table.fix_schema(options.schema).require_same(options.schema, "schema=")
        if self.find_form() and options.window:
            self.drawer.start(self, 0)
        self._reading = table.meters()
        system.watch_forks(self)
        tracing.register(self)

    def after_fork(self) -> None:
        self.drawer.after_fork(self)
        self.lifts.clear()  # The child may never leave the block that it was forked in.

    def find_form(self) -> Form | None:
        if self.form is None and (schema := self.table.schema()):
            self._set_form(schema)
        return self.form

    def _set_form(self, schema: Schema) -> Form:
        options = self.options
        self.form = Form(
            schema, options.output, options.window_shape, options.info_keys, self.device
        )
        self.key, self.varying = self.form.key, tuple(schema.varying)
        self.batch_shapes = schema.batch_shapes
        return self.form

    def fix_form(self, schema: Schema) -> Form:
        if self.form is None and self.options.window:
            windows.plan(self.options.window, schema)  # Refuse while the rows can still change.
        return self.form or self._set_form(self.table.fix_schema(schema))

    def read_wait(self, timeout: Timeout) -> float:
        return self.read_timeout if timeout is DEFAULT else values.seconds(timeout)

    def wait_for_form(self, timeout: Timeout) -> Form:
        wait = self.read_wait(timeout)
        return self.form or self._set_form(self.table.wait_for_schema(wait))

    def load_libraries(self) -> None:
        self.as_torch = not self.numpy and arrays.kernels_use_torch()
        self.guard = devices.capture_guard()
        if not self.numpy:
            self.autograd = recomputing.autograd()
            self.note_filled = arrays.torch().autograd.graph.increment_version
        tracing.register_waiting()
        if library := sys.modules.get("tensordict"):
            self.tensordict = library.TensorDict
        self.loaded = True

    def flush(self, timeout: Timeout) -> None:
        self.table.flush(self.write_timeout if timeout is DEFAULT else values.seconds(timeout))

    def new_stream(self, ids: object) -> None:
        if not self.linked:
            raise ArgumentError(
                'Without a layout there are no streams. Pass layout="time" or another.'
            )
        self.table.cut_streams(None if ids is None else arrays.integers("ids", ids))

    def checked_batch_size(self, batch_size: object) -> int:
        count = self.batch_size if batch_size is None else values.whole("batch_size", batch_size, 1)
        if count is None:
            raise ArgumentError("No batch size is set. Pass one, or give the handle batch_size=.")
        return count

    def on_host(self, results: Arrays, places: Places | None = None) -> Arrays:
        assert self.form
        return results if self.as_torch or self.numpy else self.form.to_tensors(results, places)

    def _reading_form(self) -> Form:
        assert self.form
        self.form.check_readable()
        if not self.loaded:
            self.load_libraries()
        if self.guard:
            self.guard()
        return self.form

    def _delivered(self, form: Form, results: Arrays) -> Arrays:
        results = self.on_host(results)
        if not self.device:
            return results
        return [r if n in form.on_host else r.to(self.device) for n, r in enumerate(results)]

    @system.memory_explained()
    def read(self, index: object) -> Any:
        if self.table.header.on_full:
            raise reasons.not_for_queues("index")
        slots = indexing.slots_of(self.table, index)
        if self.find_form() is None:
            raise NoSuchRow("The index is out of range: the table holds 0 rows.")
        form = self._reading_form()
        return form.build(self._delivered(form, self.table.read(slots, self.as_torch)), slots.ndim)

    def latest(self, newer_than: object, return_info: bool) -> Any:
        seen = -1 if newer_than is None else values.whole("newer_than", newer_than, -1)
        if self.table.header.on_full:
            raise reasons.not_for_queues("latest()")
        results = None
        if self.form or self.find_form():
            form = self._reading_form()
            results = self.table.latest(seen, self.as_torch)
        if results is None:
            return (None, None) if return_info else None
        results = self._delivered(form, results)
        row = form.build(results, 0)
        return (row, {"index": results[-2], "row_id": results[-1]}) if return_info else row

    def counter(self, name: Counter) -> Any:
        """A shared count at this moment, as a 0-d array of the caller's own."""
        if guard := self.guard or devices.capture_guard():
            guard()
        value = np.array(self.table.counter(name), np.int64)
        return value if self.numpy else arrays.to_tensor(value)

    def stats(self) -> meters.Figures:
        before, self._reading = self._reading, self.table.meters()
        return meters.report(before, self._reading)

    def clear(self) -> None:
        self.drawer.drop_prefetched()
        self.table.clear()

    def close(self) -> None:
        self.drawer.drop_prefetched()
        self.table.close()
