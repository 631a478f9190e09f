"""The public buffer. Each method hands over to the eager handle, or to its traced form."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, Literal

from typing_extensions import Self

from rbclient._handle import checkpoints, leasing, opening, updating
from rbclient._handle.handle import Handle
from rbclient._handle.writing import append
from rbclient._rows import arrays, targets
from rbclient._rows.forms import with_masks
from rbclient._torch import recomputing
from rbclient._torch.detect import is_tracing, untraced
from rbclient.options import DEFAULT, Options, Timeout, branch_seed, refuse_setting
from rbclient.samplers import Sampler
from rbclient.windows.base import Window
from rbclient.windows.keys import NestedKey
from rbserver.errors import ArgumentError
from rbserver.table.frames import Frames
from rbserver.table.interface import Counter
from rbserver.table.keeping import Best, Reservoir
from rbserver.values import show

Layout = Literal["time", "env", "env_time"]
Output = Literal["torch", "tensordict", "numpy"]


class ReplayBuffer:
    """A ring of rows. Made directly, it belongs to this process; `connect` gives a shared one.

    With `path`, the table lives in that folder and outlasts the process. With `resident`, it lives
    on `device`. Threads may share a buffer. docs/api.md describes each option.

    >>> rb = ReplayBuffer(1_000_000)
    >>> index = rb.extend({"obs": torch.zeros(64, 4), "reward": torch.ones(64)})
    >>> rb.sample(32)["obs"].shape
    torch.Size([32, 4])
    """

    def __init__(
        self,
        capacity: int | float | str,
        *,
        kind: Literal["replay", "queue"] | None = None,
        on_full: Literal["wait", "drop_oldest"] | None = None,
        tasks: Sequence[str] | None = None,
        attempts: int | None = None,
        keep: Best | Reservoir | None = None,
        frames: Sequence[Frames] | None = None,
        reserve: Literal["full", "lazy"] = "full",
        path: str | os.PathLike[str] | None = None,
        if_exists: Literal["resume", "error", "replace"] = "resume",
        recover: bool = False,
        sampler: Sampler | None = None,
        window: Window | None = None,
        batch_size: int | None = None,
        layout: Layout | None = None,
        schema: Any = None,
        output: Output | None = None,
        seed: int | None = None,
        timeout: Timeout = DEFAULT,
        device: Any = None,
        prefetch: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        resident: bool = False,
    ) -> None:
        options = Options.checked(
            sampler=sampler,
            window=window,
            batch_size=batch_size,
            layout=layout,
            schema=schema,
            output=output,
            seed=seed,
            timeout=timeout,
            device=device,
            prefetch=prefetch,
            transform=transform,
            resident=resident,
        )
        given: dict[str, object] = {
            "capacity": capacity,
            "kind": kind,
            "on_full": on_full,
            "tasks": tasks,
            "attempts": attempts,
            "keep": keep,
            "frames": frames,
            "reserve": reserve,
        }
        settings = opening.settings_of(given, options)
        if options.resident:
            self._start(_resident().open_table(settings, path, options), None)
        else:
            self._start(opening.open_own(settings, path, if_exists, recover, options), None)

    def _start(self, handle: Handle, served_at: tuple[Any, str] | None) -> None:
        self._handle = handle
        self._served_at = served_at
        self._copies = 0

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is ReplayBuffer:  # A subclass may have uses of its own for these names.
            refuse_setting("ReplayBuffer", name, _SETTINGS)
        super().__setattr__(name, value)

    def add(
        self,
        row: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        return_info: bool = False,
        timeout: Timeout = DEFAULT,
    ) -> Any:
        """Write one row, or one step of every env if the layout has envs. Returns as `extend`."""
        handle = self._handle
        if is_tracing():
            write = _traced(handle).write
        else:
            slots = append(handle, handle.adder, row, streams, priority, return_info, timeout)
            if slots is not None:
                return slots
            write = handle.writer.write
        results = write(handle, row, False, streams, priority, bool(return_info), timeout)
        return _with_info(results) if return_info else results[0]

    def extend(
        self,
        rows: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        return_info: bool = False,
        timeout: Timeout = DEFAULT,
    ) -> Any:
        """Write a tree with leading batch axes, or a list of rows, and return their int64 slots.

        With `return_info`, return (slots, {"index": slots, "row_id": ids}). A write that is
        refused or times out stores nothing. A handle with `pipeline=True` returns None.
        """
        handle = self._handle
        if is_tracing():
            write = _traced(handle).write
        else:
            quick = None if isinstance(rows, list) else handle.extender
            slots = append(handle, quick, rows, streams, priority, return_info, timeout)
            if slots is not None:
                return slots
            write = handle.writer.write
        results = write(handle, rows, True, streams, priority, bool(return_info), timeout)
        return _with_info(results) if return_info else results[0]

    async def aadd(self, row: Any, **options: Any) -> Any:
        """As `add`, for asyncio. If it is cancelled, the row is stored whole or not at all."""
        return await self._handle.threads().write(lambda: self.add(row, **options))

    async def aextend(self, rows: Any, **options: Any) -> Any:
        """As `extend`, in the same way."""
        return await self._handle.threads().write(lambda: self.extend(rows, **options))

    def flush(self, *, timeout: Timeout = DEFAULT) -> None:
        """Wait until every pipelined write is stored, or raise the error that one of them met."""
        handle = self._handle
        (_traced(handle).flush if is_tracing() else type(handle).flush)(handle, timeout)

    def sample(
        self,
        batch_size: int | None = None,
        *,
        keys: list[NestedKey] | None = None,
        return_info: bool = False,
        timeout: Timeout = DEFAULT,
        out: Any = None,
        where: Mapping[NestedKey, Any] | None = None,
        packed: bool = False,
    ) -> Any:
        """Draw a batch, which the caller owns. With `return_info`, return (batch, info).

        A served table waits until it can give one; a single-process table raises `Empty`. With
        `keys`, only those fields are read. `out`, a tree like an earlier batch, is filled and
        returned in place of a new one. With `where`, only rows whose fields equal those values, or
        lie in those closed ranges, are drawn. With `packed`, the values of a `Ragged` lie end to
        end, with no padding.

        >>> rb = ReplayBuffer(1000)
        >>> index = rb.extend({"task": torch.arange(9) % 3, "version": torch.arange(9)})
        >>> rb.sample(2, where={"task": 1, "version": (6, None)})["version"]
        tensor([7, 7])
        """
        handle = self._handle
        transform, return_info = handle.transform, bool(return_info)
        if packed and out is not None:
            raise targets.not_for_packed()
        if is_tracing():
            result = _traced(handle).sample(
                handle, batch_size, keys, return_info, timeout, where, packed
            )
            if transform is None and out is None and not return_info:
                return result
            batch, info = result if return_info else (result, None)
            fill = None if out is None else _traced(handle).fill
        else:
            if handle.autograd and handle.autograd.is_bw:
                recomputing.refuse(recomputing.CHECKPOINTS)
            count = handle.batch_size if batch_size is None else batch_size
            reader, form = handle.reader, handle.batch_form
            if keys is not None or form is None or not form.readable or packed is not False:
                form, timeout = reader.form_for(handle, count, keys, timeout, packed)
            fill = targets.fill_from
            if where is not None:
                sampled = reader.sample_where(handle, form, count, return_info, timeout, where)
            elif out is None or transform or form.scales:
                sampled = reader.sample(handle, form, count, return_info, timeout)
                if out is None and transform is None and not return_info:
                    return form.assemble(sampled.fields, sampled.rows)
            else:
                sampled, fill = reader.sample(handle, form, count, return_info, timeout, out), None
            batch, info = fill and form.assemble(sampled.fields, sampled.rows), sampled.info
        if transform is not None:
            batch = transform(batch)
        if out is not None:
            if fill is not None:
                fill(out, batch)
            batch = out
        if not return_info:
            return batch
        return batch, with_masks(info, handle.masks) if handle.masks else info

    @untraced
    def take(
        self,
        batch_size: int | None = None,
        *,
        task: str | None = None,
        keys: list[NestedKey] | None = None,
        group: tuple[NestedKey, int] | None = None,
        where: Mapping[NestedKey, Any] | None = None,
        budget: tuple[NestedKey, int] | None = None,
        packed: bool = False,
        at_least: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        deadline: float | None = 600.0,
        timeout: Timeout = DEFAULT,
    ) -> leasing.Lease:
        """Lease the oldest rows that a task has yet to do, and that have the fields `keys`.

        It waits for `batch_size` rows, or `at_least` so many, or until the next would pass the
        `budget`, which counts real lengths. `group` is a field and how many rows share each of its
        values; they come whole, side by side. `where` and `packed` are as in `sample`. With `rank`,
        this is one share of such a batch. The lease lasts for `deadline` seconds.

        >>> queue = ReplayBuffer(100, tasks=["train"])
        >>> index = queue.extend({"prompt": torch.tensor([7, 8, 9, 8])})
        >>> with queue.take(2, group=("prompt", 2)) as lease:
        ...     lease.batch
        {'prompt': tensor([8, 8])}
        """
        return leasing.take(
            self._handle,
            batch_size,
            task=task,
            keys=keys,
            group=group,
            where=where,
            budget=budget,
            packed=packed,
            at_least=at_least,
            rank=rank,
            world_size=world_size,
            deadline=deadline,
            timeout=timeout,
        )

    def atake(self, batch_size: int | None = None, **options: Any) -> leasing.ComingLease:
        """As `take`, for `await` or `async with`. If it is cancelled, no row stays leased."""
        return leasing.ComingLease(self._handle, lambda: self.take(batch_size, **options))

    def update_priority(
        self, info: Any, priority: Any, *, reduce: Literal["max", "mean"] = "max"
    ) -> None:
        """Set the priorities of sampled rows, skipping any that have been replaced since.

        Bare slots may stand in place of `info`, and get no such check. For slices, `priority` is
        [batch], or [batch, length] to be reduced over each slice's real steps.
        """
        handle, (rows, by_slot, mask) = self._handle, updating.anchors_of(info)
        update = _traced(handle).update_priority if is_tracing() else handle.updater.update_priority
        update(handle, rows, by_slot, mask, priority, reduce)

    def update(self, info: Any, fields: Any) -> None:
        """Rewrite some fields of sampled rows, skipping padding and any row replaced since.

        `fields` is part of a row, with the batch axes of info["row_id"]. Bare slots may stand in
        place of `info`, and get no such check. Links and priorities stay.

        >>> rb = ReplayBuffer(1000)
        >>> index = rb.extend({"obs": torch.ones(64, 4), "latent": torch.zeros(64)})
        >>> batch, info = rb.sample(16, return_info=True)
        >>> rb.update(info, {"latent": batch["obs"].sum(1)})
        """
        handle = self._handle
        update = _traced(handle).update if is_tracing() else type(handle).update
        update(handle, *updating.rows_of(info), fields)

    def remove(self, info: Any = None, *, where: Mapping[NestedKey, Any] | None = None) -> int:
        """Take out sampled rows, or bare slots, or every row that matches. Returns how many.

        >>> rb = ReplayBuffer(1000)
        >>> index = rb.extend({"version": torch.arange(5)})
        >>> rb.remove(where={"version": (None, 2)}), rb[:]
        (3, {'version': tensor([3, 4])})
        """
        handle = self._handle
        if (info is None) == (where is None):
            raise ArgumentError("remove() takes either an info or where=. Give one.")
        if updating.has_keys(info) and "source" in list(info.keys()):
            raise ArgumentError(
                "That info has rows of several tables. Pass it to the Mix's remove()."
            )
        remove = _traced(handle).remove if is_tracing() else type(handle).remove
        return remove(handle, *updating.rows_of(info), where)

    def get(self, row_ids: Any, keys: list[NestedKey] | None = None) -> tuple[Any, Any]:
        """The rows with these ids, and which are valid. A replaced row, or padding, is zeros.

        >>> rb = ReplayBuffer(2)
        >>> index = rb.extend(torch.tensor([7, 8]))
        >>> index = rb.add(9)
        >>> rb.get([2, 0])
        (tensor([9, 0]), tensor([ True, False]))
        """
        if is_tracing():
            return _traced(self._handle).get(self._handle, row_ids, keys)  # type: ignore[no-any-return]
        form, fields, valid = self._handle.get(row_ids, keys)
        return form.build(fields, valid.ndim), valid

    def get_priority(self, info: Any) -> Any:
        """The priorities of sampled rows, or of bare slots; NaN for a row that was replaced."""
        handle, (rows, by_slot, _) = self._handle, updating.anchors_of(info)
        get = _traced(handle).get_priority if is_tracing() else type(handle).get_priority
        return get(handle, rows, by_slot)

    @untraced
    def check(self) -> None:
        """Wait for a resident table's device, and raise for what its calls have found wrong.

        >>> rb = ReplayBuffer(1000, resident=True, schema=Field())
        >>> rb.sample(2)
        tensor([nan, nan])
        >>> rb.check()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        rbserver.errors.Empty: A sample found the table empty. ...
        """
        self._handle.check()

    @untraced
    def view(self, **options: Any) -> "ReplayBuffer":
        """Another handle on this table, with this one's options but for those given.

        It works while this handle is open, and closing it leaves this one so.

        >>> rb = ReplayBuffer(1000, layout="time")
        >>> index = rb.extend({"obs": torch.zeros(64, 4)})
        >>> rb.view(window=Slice(8, end_key=None)).sample(2)["obs"].shape
        torch.Size([2, 8, 4])
        """
        self._copies += 1
        own, seed = (
            self._handle.options,
            branch_seed(self._handle.reader.seed, "view", self._copies),
        )
        view = _on_table_of(self, own.changed(options, None if own.seed is None else seed))
        view._handle.borrowed = True
        return view

    @untraced
    def latest(self, *, newer_than: Any = None, return_info: bool = False) -> Any:
        """The newest row, or None if no row's id is above `newer_than`. It never waits.

        With `return_info`, return (row, info), or (None, None).
        """
        return self._handle.latest(newer_than, return_info)

    @untraced
    def new_stream(self, ids: Any = None) -> None:
        """End this thread's streams for the envs `ids`, or for all. No window crosses the cut."""
        self._handle.new_stream(ids)

    @untraced
    def __getitem__(self, index: Any) -> Any:
        """The rows in a slot, a slice of slots, or an array of them."""
        return self._handle.read(index)

    @untraced
    def batches(
        self,
        batch_size: int | None = None,
        *,
        keys: list[NestedKey] | None = None,
        return_info: bool = False,
        packed: bool = False,
    ) -> Iterator[Any]:
        """Iterate over samples: for one pass with `WithoutReplacement`, and otherwise for ever."""
        handle = self._handle
        batches = handle.reader.batches(
            handle, handle.checked_batch_size(batch_size), keys, bool(return_info), packed
        )
        if return_info and handle.masks:
            batches = ((batch, with_masks(info, handle.masks)) for batch, info in batches)
        if (transform := handle.transform) is None:
            return batches
        return (
            (transform(item[0]), item[1]) if return_info else transform(item) for item in batches
        )

    def __iter__(self) -> Iterator[Any]:
        """As `batches`, with the handle's `batch_size`."""
        return self.batches()

    def _count(self, name: Counter) -> int:
        if is_tracing():
            return _traced(self._handle).count(self._handle, name)  # type: ignore[no-any-return]
        return self._handle.table.counter(name)

    def _counter(self, name: Counter) -> Any:
        handle = self._handle
        return (_traced(handle).counter if is_tracing() else type(handle).counter)(handle, name)

    def __len__(self) -> int:
        """The rows held."""
        return self._count("length")

    @property
    def write_count(self) -> int:
        """Rows ever written, by anybody."""
        return self._count("write_count")

    @property
    def stale_updates(self) -> int:
        """Updates of a priority or a row that were dropped because their row had been replaced."""
        return self._count("stale_updates")

    @property
    def length(self) -> Any:
        """`len` at this moment, as a 0-d int64 tensor."""
        return self._counter("length")

    @property
    def cursor(self) -> Any:
        """The next row id at this moment, as a 0-d int64 tensor."""
        return self._counter("cursor")

    @property
    def capacity(self) -> int:
        """The most rows that the table holds, in all of its shards."""
        return self._handle.table.header.capacity

    @property
    def sampler(self) -> Sampler:
        """This handle's sampler. A prioritized one's `beta` may be set."""
        return self._handle.options.sampler

    @property
    @untraced
    def schema(self) -> Any:
        """A tree of `Field`s, as `schema=` takes it, or None before the first write."""
        form = self._handle.find_form()
        return form.schema.tree() if form else None

    @untraced
    def stats(self) -> dict[str, Any]:
        """The table's figures and its clients', as `rbserver status --json` gives them.

        Rates are for the time since this handle's last call of it, or since it was made.
        """
        return self._handle.stats()

    def unthrottled(self) -> contextlib.AbstractContextManager[None]:
        """Lift `samples_per_insert` for this handle: its calls are neither held back nor counted.

        >>> rb = ReplayBuffer(1000)
        >>> with rb.unthrottled():
        ...     index = rb.extend(torch.zeros(64, 4))
        """
        return _Lift(self._handle)

    @untraced
    def clear(self) -> None:
        """Drop every row, for everybody, and undo `finish`. The schema stays."""
        self._handle.clear()

    @untraced
    def finish(self) -> None:
        """End the run: from now on, everybody's writes and waits raise `Finished`."""
        self._handle.table.finish()

    @untraced
    def dumps(self, path: str | os.PathLike[str], *, metadata: Any = None) -> None:
        """Save a snapshot in the folder `path`, while writers and learners keep running.

        An earlier snapshot there stays good until this one is complete. `metadata` is any JSON
        value, such as the name of the model checkpoint that this goes with.
        """
        checkpoints.dumps(self._handle, path, metadata)

    @untraced
    def loads(self, path: str | os.PathLike[str]) -> Any:
        """Replace the table's rows by a snapshot's, and return its metadata.

        The whole snapshot is checked first. If it does not all fit, its newest rows are kept.
        """
        return checkpoints.loads(self._handle, path)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """A copy of the table, with this handle's sampler and this thread's streams.

        `load_state_dict` resumes a seeded single-process run from it bit for bit.
        """
        return checkpoints.state_dict(self._handle)

    @untraced
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the table's rows, and this handle's place in them, by those of a `state_dict`."""
        checkpoints.load_state_dict(self._handle, state)

    @untraced
    def close(self) -> None:
        """Flush, and let go of the table. A served table and its other clients are untouched."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._served_at is None:
            raise ArgumentError(
                "A single-process ReplayBuffer cannot be pickled or copied. To share a table, "
                "start a server with rbserver.start() and use connect(server.address)."
            )
        options = self._handle.options
        if options.seed is not None and not self._handle.picker.copies_draw_alike:
            self._copies += 1
            options = replace(
                options, seed=branch_seed(self._handle.reader.seed, "copy", self._copies)
            )
        return _connect, (*self._served_at, replace(options, schema=None))

    def __repr__(self) -> str:
        place = "" if self._served_at is None else " at {!r}, table {!r}".format(*self._served_at)
        return f"<ReplayBuffer of capacity {self.capacity:,}{place}>"


class _Lift:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @untraced
    def __enter__(self) -> None:
        self._handle.lifts.append(self)

    @untraced
    def __exit__(self, *_: object) -> None:
        if self in self._handle.lifts:  # It is not, in a child that was forked inside the block.
            self._handle.lifts.remove(self)


def _traced(handle: Handle) -> Any:
    """These modules import torch, as does the next function's."""
    if handle.resident:
        from rbclient._compile.resident import CALLS
    else:
        from rbclient._compile.calls import CALLS
    return CALLS


def _resident() -> Any:
    arrays.require("torch", "leave out resident=True")
    from rbclient._compile import joining_resident

    return joining_resident()


def _new_handle(table: Any, options: Options, served: bool, beside: Handle | None = None) -> Handle:
    if options.resident or (beside and beside.resident):
        return _resident().open_handle(table, options, served, beside)  # type: ignore[no-any-return]
    return Handle(table, options, served=served)


def _with_info(results: Any) -> tuple[Any, dict[str, Any]]:
    return results[0], {"index": results[0], "row_id": results[1]}


def sibling(buffer: ReplayBuffer, **changes: Any) -> ReplayBuffer:
    """Another handle on the same attachment, with other `Options`. Closing either closes both."""
    options = replace(buffer._handle.options, schema=None, **changes)
    return _on_table_of(
        buffer, replace(options, resident=options.resident and options.output != "numpy")
    )


def _on_table_of(buffer: ReplayBuffer, options: Options) -> ReplayBuffer:
    handle, other = buffer._handle, ReplayBuffer.__new__(ReplayBuffer)
    handle.table.schema()  # Raises if it is closed.
    other._start(_new_handle(handle.table, options, handle.served, handle), buffer._served_at)
    return other


def require_buffer(name: str, given: object) -> ReplayBuffer:
    if not isinstance(given, ReplayBuffer):
        raise ArgumentError(
            f"{name} must be an rbclient.ReplayBuffer, not {show(given)}. Make one, call "
            "connect(), or take a TorchRL adapter's `buffer`."
        )
    return given


def _connect(address: object, table: str | None, options: Options) -> ReplayBuffer:
    buffer = ReplayBuffer.__new__(ReplayBuffer)
    buffer._start(*opening.open_served(address, table, options, _new_handle))
    return buffer


def connect(
    address: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    table: str | None = None,
    *,
    sampler: Sampler | None = None,
    window: Window | None = None,
    batch_size: int | None = None,
    layout: Layout | None = None,
    schema: Any = None,
    output: Output | None = None,
    seed: int | None = None,
    timeout: Timeout = DEFAULT,
    device: Any = None,
    prefetch: int | None = None,
    transform: Callable[[Any], Any] | None = None,
    key: str | os.PathLike[str] | None = None,
    pipeline: bool = False,
    local: bool = False,
    resident: bool = False,
) -> ReplayBuffer:
    """Attach to a served table, waiting for a server that is still starting.

    `address` is a server's name, its directory (a path object, or a string with a slash in it), or
    tcp://host:port. `table` may be left out if the server has only one. Over TCP, `key` is a file
    from `rbserver keygen` (by default $RBSERVER_KEY), and with `pipeline` a write returns None
    without waiting for the server: it is known to be stored only after `flush()`.

    A list of addresses is one table in shards, of which `local` reads only this machine's. With
    `resident`, batches come from a mirror of the table on `device`.

    >>> with rbserver.start(capacity=1000) as server:
    ...     rb = connect(server.address)
    """
    options = Options.checked(
        sampler=sampler,
        window=window,
        batch_size=batch_size,
        layout=layout,
        schema=schema,
        output=output,
        seed=seed,
        timeout=timeout,
        device=device,
        prefetch=prefetch,
        transform=transform,
        key=key,
        pipeline=pipeline,
        local=local,
        resident=resident,
    )
    return _connect(address, table, options)


_SETTINGS = {*signature(ReplayBuffer).parameters, *signature(connect).parameters, "alpha", "beta"}
