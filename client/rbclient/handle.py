"""What a ReplayBuffer does, eagerly. Compiled calls come here too, through the ops."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rbclient import arrays, devices, priorities, samplers, tracing, windows
from rbclient.drawing import Drawer
from rbclient.forms import Form
from rbclient.options import DEFAULT, WAIT_S, Options, Timeout
from rbclient.rows import RowList, Rows
from rbserver import values
from rbserver.errors import ArgumentError, NoSuchRow, SchemaError
from rbserver.table import frames, meters, reasons, system
from rbserver.table.interface import Arrays, Counter, Table
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities


def no_info_in_pipeline() -> ArgumentError:
    return ArgumentError(
        "A pipelined write returns before its rows have slots or ids. Leave out return_info, or "
        "connect without pipeline=True."
    )


class Handle:
    """A table, and this process's way of writing and reading it.

    Each call first offers its arguments to the table as they are. Only if the table declines are
    they checked and converted here, which is where every refusal is explained.
    """

    def __init__(self, table: Table, options: Options, *, served: bool) -> None:
        options.check_kind(table.header)
        samplers.check_table(options.sampler, table.header.priorities)
        self.table = table
        self.options = options
        self.lifts: list[object] = []  # One for each `unthrottled` block that is open.
        self.form: Form | None = None

        # The plain attributes that traced code reads.
        self.key = ""  # The form's, once the schema is known.
        self.token: Any = None  # The control words as a tensor, once torch is loaded.
        self.batch_size = options.batch_size
        self.numpy = options.output == "numpy"
        self.transform = options.transform
        self.pipelined = options.pipeline
        self.axes = (options.axes(False), options.axes(True))

        self._linked = options.layout is not None
        self._write_timeout = WAIT_S if options.timeout is DEFAULT else options.timeout
        # Alone in one process, nobody else is likely to bring the rows, or to take them.
        self.read_timeout = self._write_timeout if served or options.timeout is not DEFAULT else 0
        if table.header.on_full:
            self._write_timeout = self.read_timeout
        self._may_run_short = bool(table.header.frames)
        self._flatten: Callable[[object, type | None], Arrays | None] | None = None
        self._tensordict: type | None = None
        self.build: Callable[[Arrays, int], Any] | None = None
        self.as_torch = False  # Whether the kernels make tensors themselves.
        self.guard: Callable[[], None] | None = None
        self.device = devices.resolved(options.device)
        self.drawer = Drawer(self)

        if options.schema:
            table.fix_schema(options.schema).require_same(options.schema, "schema=")
        if self.find_form() and options.window:
            self.drawer.start(self, 0)
        self._reading = table.meters()
        system.watch_forks(self)
        tracing.register(self)

    def after_fork(self) -> None:
        self.drawer.after_fork(self)
        self.lifts = []  # The child may never leave the block that it was forked in.

    def find_form(self) -> Form | None:
        if self.form is None and (schema := self.table.schema()):
            self._set_form(schema)
        return self.form

    def _set_form(self, schema: Schema) -> Form:
        options = self.options
        self.form = Form(
            schema, options.output, options.window_shape, options.info_keys, self.device
        )
        self.key = self.form.key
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

    def _load_libraries(self) -> None:
        self.as_torch = not self.numpy and arrays.kernels_use_torch()
        self.guard = devices.capture_guard()
        tracing.register_waiting()
        if library := sys.modules.get("tensordict"):
            self._tensordict = library.TensorDict

    def write(
        self,
        rows: Any,
        batched: bool,
        streams: Any,
        priority: Any,
        return_info: bool,
        timeout: Timeout,
    ) -> Arrays:
        """Returns [slots] or [slots, row ids]; or [None], if the handle is pipelined."""
        if return_info and self.pipelined:
            raise no_info_in_pipeline()
        wait = self._write_timeout if timeout is DEFAULT else values.seconds(timeout)
        if streams is not None and not self._linked:
            raise ArgumentError('streams= needs a layout. Give the handle layout="env" or another.')
        if self.guard:
            self.guard()
        result = None
        if self._flatten and not (batched and isinstance(rows, list)):
            leaves = self._flatten(rows, self._tensordict)
            if leaves is not None:
                result = self.table.write(
                    leaves,
                    self.axes[batched],
                    False,
                    self._linked,
                    streams,
                    priority,
                    not self.lifts,
                    return_info,
                    self.as_torch,
                    wait,
                )
        if result is None:
            result = self._write_checked(rows, batched, streams, priority, return_info, wait)
        if self._may_run_short and (held := self.table.shortage()) is not None:
            self._may_run_short = False
            warnings.warn(frames.shortage(held, self.table.header.capacity), stacklevel=3)
        if self.pipelined:
            return [None]
        return result if self.as_torch or self.numpy else list(map(arrays.to_tensor, result))

    def flush(self, timeout: Timeout) -> None:
        self.table.flush(self._write_timeout if timeout is DEFAULT else values.seconds(timeout))

    def _write_checked(
        self, tree: Any, batched: bool, streams: Any, priority: Any, return_info: bool, wait: float
    ) -> Arrays:
        self._load_libraries()
        if self.guard:
            self.guard()
        axes = self.axes[batched]
        if batched and isinstance(tree, list) and not tree:
            self.table.counter("length")  # Raises if closed.
            nothing = [np.zeros((0,) * sum(axes), np.int64) for _ in range(1 + return_info)]
            return list(map(arrays.to_tensor, nothing)) if self.as_torch else nothing
        rows = self.describe(tree, batched)
        if streams is not None:
            streams = self._env_ids(streams, rows.lead[0] if axes[0] else 1)
        if priority is not None:
            kept = self._require_priorities()
            priority = priorities.fit(priority, rows.lead)
            priorities.check(priority, kept)
        form = self.find_form()
        leaves = rows.conform(form.schema if form else rows.schema)
        if form is None:  # Only a write that has passed its checks may fix the schema.
            self.table.check_write(rows.schema, math.prod(rows.lead))
            form = self.fix_form(rows.schema)
            if form.schema is not rows.schema:
                leaves = rows.conform(form.schema)
        self._flatten = form.schema.structure.flatten
        paced = not self.lifts
        result = self.table.write(
            leaves,
            axes,
            True,
            self._linked,
            streams,
            priority,
            paced,
            return_info,
            self.as_torch,
            wait,
        )
        if result is None:
            raise SchemaError("The rows changed while they were being written. Write a copy.")
        return result

    def describe(self, tree: Any, batched: bool) -> Rows | RowList:
        axes = sum(self.axes[batched])
        return RowList(tree, axes) if batched and isinstance(tree, list) else Rows(tree, axes)

    @staticmethod
    def _env_ids(streams: object, envs: int) -> Any:
        ids = arrays.integers("streams", streams).reshape(-1)
        if len(ids) != envs or len(np.unique(ids)) != envs:
            raise ArgumentError(
                f"streams must name each of this write's {envs} envs once, "
                f"unlike {values.show(ids.tolist())}."
            )
        return ids

    def new_stream(self, ids: object) -> None:
        if not self._linked:
            raise ArgumentError(
                'Without a layout there are no streams. Pass layout="time" or another.'
            )
        self.table.cut_streams(None if ids is None else arrays.integers("ids", ids))

    def builder(self) -> Callable[[Arrays, int], Any]:
        if self.build is None:
            assert self.form
            self._load_libraries()
            self.build = self.form.builder()
        return self.build

    def checked_batch_size(self, batch_size: object) -> int:
        count = self.batch_size if batch_size is None else values.whole("batch_size", batch_size, 1)
        if count is None:
            raise ArgumentError("No batch size is set. Pass one, or give the handle batch_size=.")
        return count

    def sample(self, count: Any, return_info: bool, timeout: Timeout) -> Arrays:
        """The fields, then any info arrays."""
        return self.drawer.sample(self, count, return_info, timeout)

    def on_host(self, results: Arrays) -> Arrays:
        assert self.form
        return results if self.as_torch or self.numpy else self.form.to_tensors(results)

    def _delivered(self, results: Arrays) -> Arrays:
        results = self.on_host(results)
        return [result.to(self.device) for result in results] if self.device else results

    def assemble(self, results: Arrays, return_info: bool) -> Any:
        """A sample's arrays, as the caller gets them."""
        form, build = self.form, self.build
        assert form and build
        batch = build(results, 2 if form.window_shape else 1)
        if not return_info:
            return batch
        return batch, dict(zip(form.info_keys, results[form.field_count :], strict=True))

    def batches(self, count: int, return_info: bool) -> Iterator[Any]:
        for results in self.drawer.batches(self, count, return_info):
            yield self.assemble(results, return_info)

    def read(self, index: object) -> Any:
        if self.table.header.on_full:
            raise reasons.not_for_queues("index")
        length = self.table.counter("extent")
        if isinstance(index, slice):
            try:
                index = self._live_slots(np.arange(*index.indices(length)))
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"Cannot index with {index}: {error}.") from None
        elif isinstance(index, tuple):
            raise ArgumentError("A buffer has one axis. Index it with one slot, or a list of them.")
        slots = arrays.integers("The index", index)
        if slots.ndim > 2:
            raise ArgumentError(f"The index has {slots.ndim} axes, and 2 is the most. Flatten it.")
        outside = (slots < -length) | (slots >= length)
        if outside.any() or self.find_form() is None:
            named = f"Slot {slots[outside].flat[0]:,}" if outside.any() else "The index"
            raise NoSuchRow(f"{named} is out of range: the table holds {length:,} rows.")
        build = self.builder()
        if self.guard:
            self.guard()
        slots[slots < 0] += length
        return build(self._delivered(self.table.read(slots, self.as_torch)), slots.ndim)

    def _live_slots(self, slots: Any) -> Any:
        """Leaves out those whose rows have lost their frames."""
        if not self.table.header.frames:
            return slots
        cursor, rows = self.table.counter("cursor"), self.table.counter("length")
        return slots[(cursor - 1 - slots) % self.table.header.capacity < rows]

    def latest(self, newer_than: object, return_info: bool) -> Any:
        seen = -1 if newer_than is None else values.whole("newer_than", newer_than, -1)
        if self.table.header.on_full:
            raise reasons.not_for_queues("latest()")
        results = None
        if self.form or self.find_form():
            build = self.builder()
            if self.guard:
                self.guard()
            results = self.table.latest(seen, self.as_torch)
        if results is None:
            return (None, None) if return_info else None
        results = self._delivered(results)
        row = build(results, 0)
        return (row, {"index": results[-2], "row_id": results[-1]}) if return_info else row

    def _require_priorities(self) -> Priorities:
        if self.table.header.on_full:
            raise reasons.not_for_queues("priorities")
        if self.table.header.priorities is None:
            raise samplers.no_priorities()
        return self.table.header.priorities

    def update_priority(
        self, targets: Any, by_slot: bool, mask: Any, priority: Any, reduce: str
    ) -> None:
        if self.guard:
            self.guard()
        if reduce != "max":
            values.choice("reduce", reduce, ("max", "mean"))
        if self.table.update_priority(targets, by_slot, priority):
            return
        self._require_priorities()
        if targets is None:
            raise ArgumentError(
                "The info has no 'row_id'. Pass the info that sample(return_info=True) returned, "
                "or an array of slots."
            )
        targets = arrays.integers("The slots" if by_slot else "The row ids", targets)
        priority = priorities.fit(priority, targets.shape, mask, reduce).reshape(-1)
        if targets.size and not (
            self.find_form() and self.table.update_priority(targets.reshape(-1), by_slot, priority)
        ):
            raise NoSuchRow("The table is empty, so there is no priority to update.")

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
        try:
            self.table.close()
        finally:
            tracing.register(self)  # Its old token would keep the header mapped.
