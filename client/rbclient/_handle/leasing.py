"""Taking rows for a task, and the lease that holds them."""

import contextlib
import math
import time
from collections.abc import Coroutine, Generator
from types import TracebackType
from typing import Any, cast

import numpy as np
from typing_extensions import Self

from rbclient._handle import updating
from rbclient._handle.handle import Handle
from rbclient._rows import arrays
from rbclient._rows.forms import Form, entries_under
from rbclient._torch.detect import untraced
from rbclient.options import DEFAULT, Timeout
from rbserver import values
from rbserver.errors import ArgumentError, ReplayError, SchemaError, Unreachable, WaitTimeout
from rbserver.table import _native, kernel_errors, system
from rbserver.table.fields import Ragged
from rbserver.table.interface import Leasing
from rbserver.table.schema import Path, Schema, label
from rbserver.table.taking import NO_BUDGET, NONE, Request


class Lease:
    """Rows that one task has to itself, in `batch`. `info` has their "row_id" and "index".

    Leaving its block finishes them. After an exception they go to another worker, as they do if
    this process dies, loses its connection or misses the deadline.

    >>> schema = {"x": Field(), "y": Field(late=True)}
    >>> queue = ReplayBuffer(100, tasks=["double", "read"], schema=schema)
    >>> index = queue.extend({"x": torch.tensor([1.0, 2.0])})
    >>> with queue.take(2, task="double", keys=["x"]) as lease:
    ...     lease.fill({"y": 2 * lease.batch["x"]})
    >>> with queue.take(2, task="read") as lease:
    ...     lease.batch["y"]
    tensor([2., 4.])
    """

    batch: Any
    info: dict[str, Any]

    def __init__(self, handle: Handle, number: int, row_ids: Any) -> None:
        self._handle, self._number, self._row_ids = handle, number, row_ids
        self._table, self._has_ended = cast(Leasing, handle.table), False
        self._held_back: WaitTimeout | None = None

    def __len__(self) -> int:
        return len(self._row_ids)

    @untraced
    @system.memory_explained()
    def fill(self, fields: Any, *, timeout: Timeout = DEFAULT) -> None:
        """Write late fields, with a value for each row. Other tasks see them after `finish`."""
        if isinstance(fields, dict) and not fields:
            raise SchemaError('fill() was given no field. Name one, as in {"reward": rewards}.')
        fields = _with_arrays(fields, self._handle.reading_form().schema, ())
        schema, rows = updating.described(self._handle, fields, 1)
        for path in rows.schema.entries.keys() - set(schema.late):
            raise SchemaError(
                f"Only late fields are filled, and {label(path)} is not one. Declare it with "
                "late=True."
            )
        if rows.lead != (len(self),):
            raise SchemaError(
                f"The lease has {len(self):,} rows, but the fields have {rows.lead[0]:,}. Give a "
                "value for each row."
            )
        part = schema.only(rows.schema.entries)
        wait = self._handle.write_timeout if timeout is DEFAULT else values.seconds(timeout)
        places, leaves = schema.places_of(part.paths), rows.conform(part)
        try:
            fits = self._table.fill(self._number, self._row_ids, places, leaves, True, wait)
        except WaitTimeout as error:
            self._held_back = error.with_traceback(None)
            raise
        if not fits:
            raise SchemaError("The fields changed while they were being written. Write a copy.")

    async def afill(self, fields: Any, *, timeout: Timeout = DEFAULT) -> None:
        await self._handle.threads().fill(lambda: self.fill(fields, timeout=timeout))

    def finish(self) -> None:
        """Mark the rows as done for this task. Raises `LeaseLost` if they have gone to another."""
        if self._has_ended:
            return
        state = self._table.end_lease(self._number, _native.LEASE_FINISHED)
        self._has_ended = True
        if not state:
            raise Unreachable(
                "The queue no longer knows this lease, which may or may not have been finished. If "
                "it was not, its rows go to another worker."
            )
        if state != _native.LEASE_FINISHED:
            raise kernel_errors.lease_lost()

    def release(self) -> None:
        """Give the rows back, without that counting as a failure."""
        self._give_up(_native.LEASE_RELEASED)

    def _give_up(self, how: int) -> None:
        if not self._has_ended:
            with contextlib.suppress(ReplayError):  # Then the rows go back by themselves.
                self._table.end_lease(self._number, how)
            self._has_ended = True

    def __enter__(self) -> Self:
        return self

    @untraced
    def __exit__(
        self, kind: type[BaseException] | None, error: object, _: TracebackType | None
    ) -> None:
        if kind is None:
            self.finish()
        elif issubclass(kind, Exception) and error is not self._held_back:
            self._give_up(_native.LEASE_FAILED)
        else:  # Ctrl-C, a cancellation or a full heap says nothing against the rows.
            self.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *how: Any) -> None:
        await self._handle.threads().finish(lambda: self.__exit__(*how))


class ComingLease(Coroutine[Any, Any, Lease]):
    """A coroutine that `async with` takes too."""

    def __init__(self, handle: Handle, take: Any) -> None:
        self._taking = handle.threads().take(take, Lease.release)

    def __await__(self) -> Generator[Any, None, Lease]:
        return self._taking.__await__()

    def send(self, value: Any) -> Any:
        return self._taking.send(value)

    def throw(self, *error: Any) -> Any:
        return self._taking.throw(*error)

    def close(self) -> None:
        self._taking.close()

    async def __aenter__(self) -> Lease:
        self._lease = await self
        return self._lease

    async def __aexit__(self, *how: Any) -> None:
        await self._lease.__aexit__(*how)


def _with_arrays(node: Any, schema: Schema, path: Path) -> Any:
    """A list of numbers, as a scorer makes one, is one field's column and not so many fields."""
    if isinstance(node, dict) and path not in schema.entries:
        return {key: _with_arrays(own, schema, (*path, key)) for key, own in node.items()}
    if path not in schema.by_prefix:
        raise SchemaError(f"The fill has {label(path)}, but the queue has {schema.known()}.")
    if isinstance(node, list | tuple) and path in schema.entries and path not in schema.varying:
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # The write says why.
            is_torch = node and arrays.is_tensor(node[0])
            return arrays.torch().stack(node) if is_torch else np.asarray(node)
    return node


def _pair(name: str, given: object, example: str) -> tuple[Any, Any]:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise ArgumentError(
            f"{name} must be a key and a number, such as {example}, not {values.show(given)}."
        )
    return given[0], given[1]


def _place_of(schema: Schema, argument: str, key: object, *, of_length: bool) -> int:
    (path, *others) = entries_under(schema, argument, key)
    if others or (path in schema.varying and not of_length):
        raise ArgumentError(
            f"{argument} needs one number a row, which {values.show(key)} is not. Store an integer "
            "beside it."
        )
    return schema.places_of([(*path, "length") if path in schema.varying else path])[0]


def _counted(schema: Schema, form: Form, budget: object) -> tuple[int, int]:
    """With no budget, ranks even out the first ragged field that they read."""
    if budget is not None:
        key, most = _pair("budget", budget, '("tokens", 65_536)')
        return _place_of(schema, "budget=", key, of_length=True), values.whole(
            "A budget", most, 1, NO_BUDGET - 1
        )
    ragged = [
        (*path, "length") for path, own in form.schema.varying.items() if isinstance(own, Ragged)
    ]
    return schema.places_of(ragged[:1])[0] if ragged else NONE, NO_BUDGET


def take(
    handle: Handle,
    batch_size: object,
    *,
    task: Any,
    keys: Any,
    group: Any,
    where: Any,
    budget: Any,
    packed: object,
    at_least: Any,
    rank: Any,
    world_size: Any,
    deadline: Any,
    timeout: Timeout,
) -> Lease:
    header, count = handle.table.header, handle.checked_batch_size(batch_size)
    if not header.tasks:
        raise ArgumentError(
            'take() is for a queue with tasks. Give it some, as in tasks=["train"], or use '
            "sample()."
        )
    if task is None and len(header.tasks) > 1:
        raise ArgumentError(f"Name the task, with task=. {values.suggest('', header.tasks)}")
    values.choice("task", task, (None, *header.tasks))
    if (rank is None) != (world_size is None):
        raise ArgumentError("rank and world_size go together. Give both or neither.")
    number, lease_s = header.tasks.index(task) if task else 0, values.seconds(deadline, "deadline")
    if not lease_s:
        raise ArgumentError(
            "deadline is the seconds that a lease lasts, and so above 0. For no limit, pass None."
        )
    began, wait = time.monotonic(), handle.read_wait(timeout)
    whole = handle.wait_for_form(timeout)
    schema, form = whole.schema, handle.reading_form(keys)
    form = form.packing if values.flag("packed", packed) else form
    key, size = (None, 1) if group is None else _pair("group", group, '("prompt", 8)')
    ranks = (
        (0, 0)
        if rank is None
        else (values.whole("rank", rank), values.whole("world_size", world_size, 1))
    )
    request = Request(
        number,
        count,
        count if at_least is None else values.whole("at_least", at_least, 1, count),
        form.places or tuple(range(form.field_count)),
        None if where is None else whole.filters.checked(where) or None,
        NONE if group is None else _place_of(schema, "group=", key, of_length=False),
        values.whole("A group's size", size, 1),
        *_counted(schema, form, budget),
        *ranks,
        handle.last_leases.get((number, *ranks), 0),
        math.ceil(min(lease_s, 2**40) * 1000),
    ).checked(header, schema)
    left = max(round(wait - (time.monotonic() - began), 2), 0.0)
    taken = cast(Leasing, handle.table).take(request, handle.as_torch, left)
    if rank is not None:
        handle.last_leases[(number, *ranks)] = taken.lease
    with contextlib.ExitStack() as on_error:
        lease = on_error.enter_context(Lease(handle, taken.lease, taken.row_ids))
        batch = form.build(handle.delivered(form, taken.fields), 1)
        lease.batch = handle.transform(batch) if handle.transform else batch
        ids = taken.row_ids
        lease.info = {"index": handle.own(ids % header.slots), "row_id": handle.own(ids.copy())}
        on_error.pop_all()
    return lease
