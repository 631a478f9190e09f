"""Moving a buffer's rows and state onto a table, and back into TorchRL's own objects.

Whatever a table has no call for is done by leaving it, running TorchRL's code, and joining again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as theirs

from rbclient._rows.trees import each, leading_shape
from rbclient.integrations.torchrl import (
    _containers,
    _fitting,
    _housing,
    _mending,
    _samplers,
    _views,
    _writers,
)
from rbclient.integrations.torchrl._contents import Contents, followers_of
from rbclient.integrations.torchrl._draws import Draws
from rbclient.integrations.torchrl._errors import also, as_ours, refusal
from rbclient.integrations.torchrl._slices import draws_for
from rbclient.integrations.torchrl._storage import TiedList, TiedTensors, stacked
from rbclient.integrations.torchrl._table import Needs, Table
from rbclient.integrations.torchrl._tying import Tied, plain_class, tie, untie
from rbserver.errors import SchemaError, StorageError
from rbserver.table import _native
from rbserver.table.interface import WholeTable

SAMPLED_KEYS = ("index", "priority_weight")


class Moving(theirs.ReplayBuffer):  # type: ignore[misc]
    _table: Table
    _declared: Any  # Its schema=.
    _marks_rows = False  # Whether it is one of the buffers for TensorDicts.
    _fast: Draws | None = None  # Unless TorchRL's own code must run.
    _reason: str | None = "it has not been initialized"  # Why that is.
    _left_for: str | None = None  # Why its rows must stay off a table.
    _writes_fast = False
    _collates = False

    def _join(self, moved_here: bool = False, load: bool = True) -> None:
        """`moved_here` says that the rows come from a table or a checkpoint, not the program."""
        table, storage = self._table, self._storage
        homeless = self._left_for or _fitting.why_no_table(self)
        homeless = homeless or (None if moved_here else _fitting.why_rows_stay(storage))
        if table.served and (why := homeless or _fitting.why_unshared(self)):
            raise refusal(
                f"This buffer cannot use a served table, because {why}. Other processes' writes "
                "would be hidden from it. Change that part, or leave out address=."
            )
        if not homeless:
            try:
                with table.changing():
                    table.is_programs |= bool(len(storage)) and not moved_here
                    return self._move_in(load and bool(len(storage)), load and moved_here)
            except (SchemaError, StorageError) as error:
                if table.shared or self._declared is not None or isinstance(error, RuntimeError):
                    raise also(error) from None
                homeless = f"a table cannot hold its rows ({error})"
        self._reason = homeless
        with table.changing():
            self._move_out()

    def _needs(self, is_fast: bool, writer: Any) -> Needs:
        storage = self._storage
        device = getattr(storage, "device", None)
        device = "cpu" if device == "auto" else device
        keep = _writers.keep_for(writer)
        is_plain = is_fast and not (keep or isinstance(self._sampler, theirs.SliceSampler))
        return Needs(
            rows=storage.max_size,
            ndim=storage.ndim,
            device=device,
            resident=is_plain and device is not None and _housing.keeps_rows(torch.device(device)),
            output="tensordict" if self._marks_rows else None,
            sampler=_samplers.native(self._sampler if is_fast else None),
            keep=keep,
            schema=self._declared,
        )

    def _move_in(self, has_rows: bool, replaces: bool) -> None:
        table, storage, sampler, writer = self._table, self._storage, self._sampler, self._writer
        slow = _fitting.why_slow(self)
        ties_writer = not _writers.why_slow(writer) and getattr(self, "_sync", True)
        notes = storage.__dict__.pop("_rbclient_notes", None) or {}
        contents = _contents_of(storage, notes.get("jumps") or ()) if has_rows else Contents()
        cursor = writer._cursor * contents.envs if ties_writer else _next_slot(storage, contents)
        if not table.shared and cursor != contents.rows and contents.rows < storage.max_size:
            slow, ties_writer = slow or "its writer does not go on from its last row", False
        if slow and isinstance(storage, theirs.ListStorage) and not table.shared:
            raise SchemaError(slow)
        needs, rows = self._needs(not slow, writer if ties_writer else None), contents.data
        marks = ties_writer and plain_class(writer) is theirs.TensorDictRoundRobinWriter
        written = writer._write_count if ties_writer else 0
        if has_rows:
            marks = ties_writer and (marks or bool(needs.keep)) and contents.drop_index()
            is_ring = contents.rows == contents.capacity and not needs.keep
            contents.first, contents.written = cursor * is_ring, written * contents.envs
            if needs.sampler.has_beta:
                _take_priorities(sampler, needs, contents)
            table.envs = contents.envs
        earlier, old = table.views, table.buffer if table.is_open else None
        is_whole = earlier and not earlier.were_restructured() and marks == table.marks
        table.open(needs, contents.schema() if has_rows else None)
        _check_served(table, needs)
        if has_rows:
            contents.load_into(table.buffer)
            table.containers = _containers.of(rows, needs.ndim)
            if notes.get("goes_on", True):
                _go_on_from(contents, table)
        elif replaces or (not table.shared and len(table.buffer)):
            table.buffer.clear()
        table.marks = marks
        optional = (*SAMPLED_KEYS, getattr(self, "priority_key", None))
        table.optional = optional if self._marks_rows else ("index",) * (marks or bool(needs.keep))
        is_list = isinstance(storage, theirs.ListStorage)
        if is_whole and table.is_still(old):
            table.views = earlier
        elif has_rows and not is_list:
            table.lend(earlier.rows if earlier and table.is_programs else rows)
        storage.max_size = table.buffer.capacity
        storage.__dict__.pop("_storage", None)
        table.revision = getattr(storage, "_mutation_revision", 0)
        tie(storage, TiedList if is_list else TiedTensors, table)
        storage._rbclient_changes = table.changes()
        if ties_writer:
            tie(writer, _writers.TiedMaxValueWriter if needs.keep else _writers.TiedWriter, table)
            if has_rows or not table.shared:
                writer._write_count = written
        if needs.sampler.has_beta:
            for name in ("_sum_tree", "_min_tree"):
                sampler.__dict__.pop(name, None)
            tie(sampler, _samplers.TiedPriorities, table)
        elif _samplers.is_prioritized(sampler):
            _samplers.use_own_trees(sampler)
        self._reason = slow
        self._use_table()

    def _use_table(self) -> None:
        """Once its parts are tied."""
        self._fast = None if self._reason else draws_for(self._table, self._sampler)
        is_ring, is_list = (
            plain_class(self._writer) in _writers.RINGS,
            isinstance(self._storage, TiedList),
        )
        self._writes_fast = bool(self._fast) and is_ring and not is_list
        self._collates = _fitting.own_collate(self) is not None

    @contextlib.contextmanager
    def _untied(self, loading: bool = False) -> Iterator[None]:
        """With TorchRL's own objects, which of a shared table are empty ones.

        The storage has views of the table, or for a load, copies. On an error, all is as it was.
        """
        table = self._table
        parts = [
            part
            for part in (self._writer, self._sampler, self._storage)
            if isinstance(part, Tied) and part._table is table
        ]
        saved = [(own, type(own), dict(vars(own))) for own in (*parts, self)]
        try:
            with table.changing():
                with table.one_moment():
                    states = [part._last_state(not table.shared, loading) for part in parts]
                self._fast, self._writes_fast = None, False
                for part, state in zip(parts, states, strict=True):
                    untie(part, state)
                yield
        except BaseException:
            for own, kind, attributes in saved:
                own.__class__, own.__dict__ = kind, attributes
            raise

    def _move_out(self) -> None:
        """For a buffer that is untied and stays so: its rows get memory of their own."""
        table, storage = self._table, self._storage
        storage.__dict__.pop("_rbclient_notes", None)
        if _samplers.is_prioritized(self._sampler):
            _samplers.use_own_trees(self._sampler)
        was_open, table.is_open, table.views = table.is_open, False, None
        if not (was_open and isinstance(storage, theirs.TensorStorage) and storage.initialized):
            return
        rows = storage._storage
        is_text = isinstance(storage, theirs.LazyTensorStorage) and _mending.holds_objects(rows)
        if isinstance(storage, theirs.LazyMemmapStorage) or (is_text and len(storage)):
            steps = slice(0, storage._len_along_dim0)
            if is_text:  # Older releases cannot stack strings that name a device with new ones.
                rows = rows.clear_device_()
            storage._storage, storage.initialized, storage.existsok = None, False, True
            storage._init(each(rows, lambda part: part[0]))
            storage.set(steps, each(rows, lambda part: part[steps]), set_cursor=False)
            return
        copies = _views.changed(rows, _views.contiguous)
        if not (table.is_programs and _views.move(rows, copies)):
            is_kept = isinstance(rows, TensorDictBase) and not rows.is_locked
            storage._storage = rows.update(copies) if is_kept else copies

    def _is_on_table(self) -> bool:
        storage = self.storage
        return isinstance(storage, Tied) and storage._table is self._table

    def _leave(self, reason: str) -> None:
        """For good."""
        with self._replay_lock:
            self._table.note_forks()
            if self._table.shared:
                raise refusal(
                    f"This buffer would have to leave its shared table, because {reason}. Nothing "
                    "was changed. Do that with a buffer that is not shared."
                )
            if self._is_on_table():  # Another thread may have been quicker.
                with self._untied():
                    self._left_for = self._reason = reason
                    self._move_out()

    @contextlib.contextmanager
    def _outside(self, loading: bool = False) -> Iterator[None]:
        with self._replay_lock:
            if not self._is_on_table():
                yield
                return
            self._table.note_forks()
            with self._untied(loading):
                if loading:
                    self._storage.__dict__.pop("_rbclient_notes", None)
                yield
                self._join(True, loading or not self._table.shared)

    @contextlib.contextmanager
    def _handing_over(self, reason: str) -> Iterator[None]:
        """Around a write that TorchRL makes for us. If a first one fails, all is as before."""
        storage, was_new = self._storage, not self._table.schema
        self._leave(reason)
        try:
            with as_ours(SchemaError, f"Nor did rbclient take it, because {reason}"):
                yield
        except Exception:
            if was_new:
                for part in (self._writer, self._sampler, storage):
                    part._empty()
                if isinstance(self._writer, _writers.RINGS):
                    self._writer._write_count = 0
                if isinstance(storage, theirs.LazyTensorStorage):
                    storage._storage, storage.initialized = None, False
                self._left_for = None
                self._join()
            raise


def _contents_of(storage: Any, jumps: Any) -> Contents:
    data, rows, ndim = storage._storage, len(storage), storage.ndim
    if isinstance(storage, theirs.ListStorage):
        data = stacked(data)
        is_lazy = isinstance(data, TensorDictBase) and hasattr(data, "tensordicts")
        if is_lazy or data is storage._storage:
            raise SchemaError("they do not stack")
    envs = leading_shape(data)[1] if ndim == 2 else 1
    contents = Contents(data, rows, ndim, envs, -(-storage.max_size // envs) * envs)
    contents.followers = followers_of(jumps, rows, envs)
    return contents


def _next_slot(storage: Any, contents: Contents) -> int:
    if contents.rows < contents.capacity or getattr(storage, "_last_cursor", None) is None:
        return contents.rows % contents.capacity
    with contextlib.suppress(TypeError, RuntimeError, IndexError):
        last = int(torch.as_tensor(storage._last_cursor).flatten()[-1])
        return (last + 1) * contents.envs % contents.capacity
    return 0


def _take_priorities(sampler: Any, needs: Needs, contents: Contents) -> None:
    slots = torch.arange(min(contents.rows, sampler._max_capacity), device="cpu")
    contents.priorities = needs.sampler.priorities_to_keep()
    contents.masses = np.asarray(torch.as_tensor(sampler._sum_tree[slots.numpy()]).cpu())
    largest = sampler._max_priority[0]
    contents.largest = 1.0 if largest is None else float(largest)


def _go_on_from(contents: Contents, table: Table) -> None:
    """This thread's next write follows the newest step, as in TorchRL."""
    whole: WholeTable = table.buffer._handle.table  # type: ignore[assignment]
    if not (table.shared or table.needs.keep):
        streams = _native.Streams()
        streams.unnamed_envs, streams.tails = contents.envs, contents.tails(table.count("cursor"))
        whole.replace_streams(streams)


def _check_served(table: Table, needs: Needs) -> None:
    if not table.served:
        return
    header = table.buffer._handle.table.header
    if needs.keep and needs.keep != header.keep:
        raise refusal(
            f"A TensorDictMaxValueWriter needs a served table with keep={needs.keep}, and this "
            f"one has keep={header.keep}. Change the server's config."
        )
