"""The part of a handle that its reader, writer and updater work on."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rbclient._handle import tokens
from rbclient._rows import arrays, devices
from rbclient._rows.forms import Form
from rbclient._torch import recomputing
from rbclient.options import DEFAULT, WAIT_S, Options, Timeout
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table import _native
from rbserver.table.coder import Coder
from rbserver.table.encodings import Encoding
from rbserver.table.interface import Table
from rbserver.table.plans import Arrays, Places, info_of
from rbserver.table.schema import BatchShapes, Path, Schema
from rbserver.table.windows import WindowPlan


def _coders(
    output: Schema, origins: Places, encodings: dict[int, Encoding]
) -> Callable[[Places | None], Coder]:
    @functools.lru_cache(32)
    def coder_of(places: Places | None) -> Coder:
        own = origins if places is None else [origins[place] for place in places]
        return Coder.of(output.fields_at(places), encodings, own)

    return coder_of


class HandleBase:
    """Their methods take it as an argument, so that they form no cycle with it."""

    resident = False  # Whether its table is on a device. A mirror's is not.

    def __init__(self, table: Table, options: Options, *, served: bool) -> None:
        options.check_kind(table.header)
        options.around.check_capacity(table.header.capacity)
        self.picker = options.picker(table)
        self.picker.check_priorities(table.header.priorities)
        self.table = table
        self.options = options
        self.served = served
        self.sharded = not hasattr(table, "identity")  # Only a whole table has one.
        self.lifts: list[object] = []  # One for each `unthrottled` block that is open.
        self.form: Form | None = None
        self.batch_form: Form | None = None  # The form's `batch`.
        self.batch_key = ""
        #: If the table has a heap: for some places in a batch, or all, what decodes those fields.
        self.coders: Callable[[Places | None], Coder] | None = None

        # The plain attributes that traced code reads.
        self.key = ""  # The form's, once the schema is known.
        self.varying: tuple[Path, ...] = ()  # Its text and ragged entries.
        self.batch_shapes: BatchShapes = ()
        self.token: Any = None  # The tensor that names it to the ops, once torch is loaded.
        self.batch_size = options.batch_size
        self.numpy = options.output == "numpy"
        self.transform = options.transform
        self.masks = options.around.masks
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

        #: For writes with no options, once one has passed its checks.
        self.adder: _native.Appender | None = None
        self.extender: _native.Appender | None = None

        self.loaded = False  # Whether `load_libraries` has set these.
        self.tensordict: type | None = None
        self.as_torch = False  # Whether the kernels make tensors themselves.
        self.guard: Callable[[], None] | None = None
        self.autograd: Any = None
        self.note_filled: Any = None  # Tells autograd of tensors that a kernel has written.
        self.device = devices.resolved(options.device)

    def find_form(self) -> Form | None:
        if self.form is None and (schema := self.table.schema()):
            self._set_form(schema)
        return self.form

    def window_plan(self, schema: Schema) -> WindowPlan:
        return self.options.around.plan_for(schema).for_revision(self.table.header.revision)

    def _set_form(self, schema: Schema) -> Form:
        try:
            plan = self.window_plan(schema)
        except ArgumentError:  # A sample will say so.
            plan = WindowPlan()
        if encodings := self.table.header.heap_encodings(schema):
            self.coders = _coders(
                plan.output(schema), (*range(len(schema.fields)), *plan.aliases), encodings
            )
        output, info = self.options.output, info_of(self.picker, plan)
        batch = self.batch_form = Form(plan.output(schema), output, plan.shape, info, self.device)
        self.form = Form(schema, output, device=self.device, batch=batch)
        self.batch_key = batch.key
        self.key, self.varying = self.form.key, tuple(schema.varying)
        self.batch_shapes = schema.batch_shapes
        return self.form

    def fix_form(self, schema: Schema) -> Form:
        if self.form is None and self.options.window:
            self.options.window.plan_for(schema)  # Refuse while the rows can still change.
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
        tokens.register_waiting()
        if library := sys.modules.get("tensordict"):
            self.tensordict = library.TensorDict
        self.loaded = True

    def checked_batch_size(self, batch_size: object) -> int:
        count = self.batch_size if batch_size is None else values.whole("batch_size", batch_size, 1)
        if count is None:
            raise ArgumentError("No batch size is set. Pass one, or give the handle batch_size=.")
        return count

    def on_host(self, results: Arrays, places: Places | None = None) -> Arrays:
        assert self.batch_form
        if self.as_torch or self.numpy:
            return results
        return self.batch_form.to_tensors(results, places or tuple(range(len(results))))
