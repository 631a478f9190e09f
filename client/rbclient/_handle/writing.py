"""A handle's writing.

Each call first offers its arguments to the table as they are. Only if the table declines are they
checked and converted here, which is where every refusal is explained.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rbclient._handle.base import HandleBase
from rbclient._rows import arrays, priorities, varying
from rbclient._rows.forms import Form
from rbclient._rows.rows import RowList, Rows
from rbclient.options import DEFAULT, Timeout
from rbserver import values
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table import _native, masses, storage, system
from rbserver.table.fields import native_columns
from rbserver.table.mapped import MappedTable
from rbserver.table.plans import Arrays, WritePlan, Written
from rbserver.table.schema import Outline, Schema, label

_UNKNOWN = Written(None, None)


def no_info_in_pipeline() -> ArgumentError:
    return ArgumentError(
        "A pipelined write returns before its rows have slots or ids. Leave out return_info, or "
        "connect without pipeline=True."
    )


def describe(handle: HandleBase, tree: Any, batched: bool) -> Rows | RowList:
    axes, form = sum(handle.axes[batched]), handle.form
    kind = RowList if batched and isinstance(tree, list) else Rows
    return kind(tree, axes, form.schema if form else None)


def append(
    handle: HandleBase,
    appender: _native.Appender | None,
    rows: Any,
    streams: Any,
    priority: Any,
    return_info: bool,
    timeout: Timeout,
) -> Any:
    """The slots of a write that one native call can make, or None if it takes `RowWriter.write`."""
    if not (appender and streams is priority is None and not return_info and timeout is DEFAULT):
        return None
    if handle.guard:
        handle.guard()
    return appender.append(rows, handle.tensordict)


class _Usual:
    """Rows of the table's own structure, which the kernels check and convert."""

    def __init__(self, schema: Schema) -> None:
        #: By the number of batch axes.
        self.flatten = [varying.flattener(schema, axes) for axes in range(3)]
        self._codec = _native.Codec(native_columns(schema.fields))

    def conform(
        self, tree: Any, axes: int, listed: bool, tensordict: type | None
    ) -> tuple[tuple[int, ...], Arrays] | None:
        """The batch axes' sizes, and leaves of the fields' own types; or None for other rows."""
        if listed:
            flatten = self.flatten[axes - 1]
            stacked = self._codec.stack([flatten(row, tensordict) for row in tree], axes - 1)
            return (stacked[0].shape[:axes], stacked) if stacked else None
        if (leaves := self.flatten[axes](tree, tensordict)) is None:
            return None
        if (lead := self._codec.lead_of(leaves, axes)) is not None:
            return tuple(lead), leaves
        stacked = self._codec.stack([leaves], axes)
        return (stacked[0].shape[1 : axes + 1], [s[0, ...] for s in stacked]) if stacked else None


class RowWriter:
    def __init__(self, handle: HandleBase) -> None:
        self._may_run_short = bool(handle.table.header.frames)
        self._warned = False
        # For `add` and for `extend`, once a write has passed its checks.
        self._flatten: list[Callable[[object, type | None], Arrays | None]] = []
        self._usual: _Usual | None = None
        self.plans: list[WritePlan] = []
        #: From then on, the containers of rows whose leaves may go straight to the table.
        self.direct: tuple[Outline, ...] = ()

    def write(
        self,
        handle: HandleBase,
        rows: Any,
        batched: bool,
        streams: Any,
        priority: Any,
        return_info: bool,
        timeout: Timeout,
    ) -> _native.Written:
        if return_info and handle.pipelined:
            raise no_info_in_pipeline()
        wait = handle.write_timeout if timeout is DEFAULT else values.seconds(timeout)
        if streams is not None and not handle.linked:
            raise ArgumentError('streams= needs a layout. Give the handle layout="env" or another.')
        if handle.guard:
            handle.guard()
        result = None
        if self._flatten and not (batched and isinstance(rows, list)):
            leaves = self._flatten[batched](rows, handle.tensordict)
            if leaves is not None:
                plan = self.plans[batched]
                result = handle.table.write(plan, leaves, streams, priority, return_info, wait)
        if result is None:
            result = self._write_checked(
                handle, rows, batched, streams, priority, return_info, wait
            )
        if self._may_run_short:
            self.warn_if_short(handle)
        if handle.pipelined:
            return _UNKNOWN
        if handle.as_torch or handle.numpy:
            return result
        return Written(*[own if own is None else arrays.to_tensor(own) for own in result])

    def warn_if_short(self, handle: HandleBase) -> None:
        """Once, when rows have gone early."""
        if not self._warned and (held := handle.table.shortage()) is not None:
            assert handle.form
            self._may_run_short, self._warned = False, True
            capacity = handle.table.header.capacity
            warnings.warn(storage.shortage(held, capacity, handle.form.schema), stacklevel=4)

    def _write_checked(
        self,
        handle: HandleBase,
        tree: Any,
        batched: bool,
        streams: Any,
        priority: Any,
        return_info: bool,
        wait: float,
    ) -> _native.Written:
        axes, table = handle.axes[batched], handle.table
        listed, usual = batched and isinstance(tree, list), self._usual
        if found := usual and usual.conform(tree, sum(axes), listed, handle.tensordict):
            lead, leaves = found
            streams, priority = _extras(handle, batched, lead, streams, priority)
        else:
            handle.load_libraries()
            if handle.guard:
                handle.guard()
            if listed and not tree:
                table.counter("length")  # Raises if closed.
                nothing = [np.zeros((0,) * sum(axes), np.int64) for _ in range(2)]
                return Written(*map(arrays.to_tensor, nothing) if handle.as_torch else nothing)
            with system.memory_explained():
                form = handle.find_form()
                rows = describe(handle, tree, batched)
                streams, priority = _extras(handle, batched, rows.lead, streams, priority)
                leaves = self._conform(handle, form, tree, batched, rows)
        plan = WritePlan(axes, handle.linked, True, handle.as_torch, handle.lifts)
        result = table.write(plan, leaves, streams, priority, return_info, wait)
        if result is None:
            raise SchemaError("The rows changed while they were being written. Write a copy.")
        return result

    def _conform(
        self, handle: HandleBase, form: Form | None, tree: Any, batched: bool, rows: Rows | RowList
    ) -> Arrays:
        for path in rows.schema.entries.keys() & form.schema.late if form else ():
            raise SchemaError(
                f"Nothing was written: {label(path)} is late. Leave it out, and fill it under a "
                "lease."
            )
        leaves = rows.conform(form.schema.written if form else rows.schema)
        if form is None:  # Only a write that has passed its checks may fix the schema.
            handle.table.check_write(rows.schema, math.prod(rows.lead))
            form = handle.fix_form(rows.schema)
            if form.schema is not rows.schema:
                leaves = describe(handle, tree, batched).conform(form.schema.written)
        if self._usual is None:
            self.plans = [
                WritePlan(axes, handle.linked, False, handle.as_torch, handle.lifts)
                for axes in handle.axes
            ]
            self._usual = _Usual(form.schema.written)
            self._may_run_short |= bool(form.schema.heaped) and not handle.table.header.tasks
            self._flatten = [self._usual.flatten[sum(own)] for own in handle.axes]
            if not (form.schema.varying or form.schema.scales or self._may_run_short):
                self._open_shortcuts(handle, form.schema.written)
        return leaves

    def _open_shortcuts(self, handle: HandleBase, schema: Schema) -> None:
        if handle.as_torch:
            self.direct = (schema.row_outline,)
        table, results_fit = handle.table, handle.as_torch or handle.numpy
        if isinstance(table, MappedTable) and results_fit and not handle.pipelined:
            handle.adder, handle.extender = (table.appender(plan, schema) for plan in self.plans)


def _extras(
    handle: HandleBase, batched: bool, lead: tuple[int, ...], streams: Any, priority: Any
) -> tuple[Any, Any]:
    if streams is not None:
        streams = _env_ids(streams, lead[0] if handle.axes[batched][0] else 1)
    if priority is not None:
        kept = priorities.required(handle.table.header)
        priority = priorities.fit(priority, lead)
        masses.check(priority, kept)
    return streams, priority


def _env_ids(streams: object, envs: int) -> Any:
    ids = arrays.integers("streams", streams).reshape(-1)
    if len(ids) != envs or len(set(ids.tolist())) != envs:
        raise ArgumentError(
            f"streams must name each of this write's {envs} envs once, "
            f"unlike {values.show(ids.tolist())}."
        )
    return ids
