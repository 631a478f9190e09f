"""The plain buffer. torch.compile traces the writes, samples and updates of an accelerated one."""

import contextlib
import threading
import time
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torchrl.data import replay_buffers as theirs

from rbclient._rows.trees import is_tensordict
from rbclient._torch.detect import is_tracing, untraced
from rbclient.integrations.torchrl._building import Building
from rbclient.integrations.torchrl._errors import also, as_ours
from rbclient.integrations.torchrl._indexing import Indexing
from rbclient.integrations.torchrl._samplers import REDUCTIONS
from rbclient.integrations.torchrl._table import spread
from rbclient.integrations.torchrl._tying import Tied
from rbclient.options import DEFAULT, WAIT_S, Timeout
from rbserver.errors import ArgumentError, Empty, NoSuchRow, ReplayError, SchemaError, WaitTimeout

#: What TorchRL's writes and updates call, and the fast path does not.
_WRITE_HOOKS = (
    "_add",
    "_extend",
    "_set_index_in_td",
    "_get_priority_item",
    "_get_priority_vector",
    "mark_update",
    "update_priority",
    "update_tensordict_priority",
)
_HOLES_IN_A_ROW = 100
_POLL_S = 0.1  # A prefetch that waits for rows looks so often for a checkpoint that waits for it.
_SLOW_TO_SCAN = 4096  # Rows. A table keeps each row together, and TorchRL's storage each column.


class ReplayBuffer(Building, Indexing):
    """`torchrl.data.ReplayBuffer`, with its rows in a table. `accelerated` says if it is fast.

    With `address` (and `table` and `key`, as for `connect`) the rows are a served table's. `envs`
    is for a storage with ndim=2 that this process reads but does not write, and `schema` declares
    the table's fields.

    >>> from torchrl.data import LazyTensorStorage
    >>> ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32).accelerated
    True
    """

    # Older releases of TorchRL lack these.
    _service_shutdown = _warned_batch_size_conflict = False
    _sample_dependency = _readiness_condition = None
    _sample_call_count_value = _sampled_item_count_value = 0

    def __len__(self) -> int:
        if is_tracing():
            return len(self._table.buffer) if self._fast else super().__len__()
        if self._table.views:
            with self._replay_lock:
                self._table.settle()
        return self._table.count("length") if self._fast else super().__len__()

    def add(self, data: Any) -> Any:
        slots = self._write_fast(data, False, True)
        if slots is None:
            with as_ours():
                return super().add(data)
        return slots if is_tracing() or slots.ndim else int(slots)

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        slots = self._write_fast(data, True, update_priority is not False)
        return self._extend_slowly(data, update_priority) if slots is None else slots

    def _extend_slowly(self, data: Any, update_priority: bool | None) -> Any:
        with as_ours():
            return super().extend(data)

    def _write_fast(self, data: Any, batched: bool, prioritize: bool) -> Any:
        """Returns None, having written nothing, if the write needs TorchRL's way to the table."""
        if is_tracing():
            if not (self._fast and isinstance(self._writer, Tied)):
                return None
            if (data := self._transformed(data, inverse=True)) is None:
                return torch.zeros((0, self._table.ndim), dtype=torch.int64)
            return self._store_rows(
                list(data) if isinstance(data, range) else data, batched, prioritize
            )
        with self._replay_lock:
            table = self._table
            table.settle()
            if not (self._writes_fast and table.buffer._handle.key) or self._has_transforms():
                return None
            if len(self._storage._attached_entities_list) > 1 or self._overrides_writes:
                return None
            try:
                index = self._store_rows(data, batched, prioritize)
            except SchemaError:
                return None
            if cache := getattr(self._sampler, "_cache", None):
                cache.clear()
        if self._readiness_condition and self._waiting:
            self._notify_replay_state_change()
        return index

    _waiting = 0  # Threads in `wait_until_sampleable`.
    _overrides_writes = _overrides_samples = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        theirs_or_ours = ("torchrl.", f"{__package__}.")
        own = {
            name
            for base in cls.__mro__
            if not base.__module__.startswith(theirs_or_ours)
            for name in vars(base)
        }
        cls._overrides_samples = "_sample" in own
        cls._overrides_writes = not own.isdisjoint(_WRITE_HOOKS)

    def _store_rows(self, data: Any, batched: bool, prioritize: bool) -> Any:
        table = self._table
        slots = table.write(data, batched)
        if table.marks and isinstance(data, TensorDictBase) and not data.is_locked:
            times = slots if table.ndim == 1 else slots // (table.envs or 1)
            data.set("index", spread(times, data, slots.ndim))
        return self._written(slots)

    def _written(self, slots: Any) -> Any:
        """What a write returns: slots, or (time, env) pairs, step by step."""
        return slots if self._table.ndim == 1 else self._table.index_of(slots.t().flatten())

    def _has_transforms(self) -> bool:
        """As `len(self._transform)`, which would cost a tenth of a small sample."""
        return bool(self._transform._modules["transforms"]._modules)

    def _transformed(self, data: Any, inverse: bool = False) -> Any:
        if not len(self._transform):
            return data
        with _set_dispatch_td_nn_modules(is_tensordict(data)):
            return self._transform.inv(data) if inverse else self._transform(data)

    def update_priority(self, index: Any, priority: Any) -> None:
        """`index` is what a write or a sample gave."""
        fast = self._fast
        if fast is None or not (fast.prioritized or is_tracing()):
            super().update_priority(index, priority)
        elif fast.prioritized:
            table = self._table
            priority = priority if isinstance(priority, torch.Tensor) else torch.as_tensor(priority)
            by_step = table.ndim == 2 and priority.ndim > 1
            self._prioritize(
                table.slots_named(index), priority.transpose(0, 1) if by_step else priority
            )

    def _prioritize(self, slots: Any, priority: Any) -> None:
        priority = self._reduced(priority, slots)
        if is_tracing():
            return self._table.prioritize(slots, priority)
        with self._replay_lock:  # Another thread may have just left the table.
            prioritize = self._table.prioritize if self._fast else self._sampler.update_priority
            prioritize(slots, priority)

    def _reduced(self, priority: Any, slots: Any) -> Any:
        """One for each slot, if each has several."""
        rows, given = slots.numel(), priority.numel()
        if not self._marks_rows or given <= rows or not rows or given % rows:
            return priority
        return REDUCTIONS[self._sampler.reduction](priority.reshape(rows, -1))

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """A served table is always waited for. `wait` makes a private one wait too."""
        count, fast = self._batch_size if batch_size is None else batch_size, self._fast
        if is_tracing() and fast and count is not None:
            batch, info = self._finished(*fast.draw(count, timeout if wait else DEFAULT))
        elif (
            fast is None
            or count is None
            or (self._prefetch and count == self._batch_size)
            or include_info is not None
            or self._service_shutdown
            or self._sample_dependency
            or (wait and (cancel_event or not self._table.served))
            or not (
                self._batch_size in (None, count)
                or self._warned_batch_size_conflict
                or self._prefetch
            )
        ):
            options = {"wait": wait, "timeout": timeout, "cancel_event": cancel_event}
            return self._sample_slowly(
                batch_size, return_info, include_info, options if wait else {}
            )
        else:
            is_bare = not (
                self._has_transforms()
                or self._overrides_samples
                or self._collates
                or self._pin_memory
                or fast.stacked
            )
            if is_bare or wait:
                batch, info = self._draw(count, timeout if wait else DEFAULT)
                batch, info = (batch, info) if is_bare else self._finished(batch, info)
            else:
                batch, info = self._sample(count)
            index = info["index"]
            rows, counts = (index[0] if type(index) is tuple else index).numel(), self.__dict__
            counts["_sample_call_count_value"] = self._sample_call_count_value + 1
            counts["_sampled_item_count_value"] = self._sampled_item_count_value + rows
            if is_bare and self._table.builder and fast is self._fast:
                if self._marks_rows:
                    self._mark_unchecked(batch, info)
                return (batch, info) if return_info else batch
        if self._marks_rows and include_info is not False and isinstance(batch, TensorDictBase):
            self._mark_batch(batch, info)
        return (batch, info) if return_info else batch

    def _mark_batch(self, batch: Any, info: dict[Any, Any]) -> None:
        raise NotImplementedError

    def _mark_unchecked(self, batch: Any, info: dict[Any, Any]) -> None:
        raise NotImplementedError

    def _sample_slowly(
        self, batch_size: Any, return_info: bool, include_info: bool | None, options: dict[str, Any]
    ) -> Any:
        if self._marks_rows and include_info is not None:
            options["include_info"] = include_info
        is_empty = batch_size or self._batch_size, self._table.is_open and not len(self._storage)
        try:
            with as_ours(Empty if all(is_empty) else ArgumentError):
                result = super().sample(batch_size, return_info, **options)
        except TimeoutError as error:
            raise error if isinstance(error, ReplayError) else Empty(*error.args) from None
        if self._fast and batch_size not in (None, self._batch_size) and self._batch_size:
            self._warned_batch_size_conflict = True
        return result

    def _sample(self, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        if self._fast and self._prefetch and self._table.shared:
            deadline = time.monotonic() + WAIT_S
            while time.monotonic() < deadline and not self._is_resting:
                with contextlib.suppress(WaitTimeout):
                    return self._finished(*self._draw(batch_size, _POLL_S))
            return self._finished(*self._draw(batch_size, 0))
        if self._fast:
            return self._finished(*self._draw(batch_size))
        # A writer that died has left a hole, which TorchRL's samplers know nothing of.
        for _ in range(_HOLES_IN_A_ROW * self._table.shared):
            with contextlib.suppress(NoSuchRow):
                return super()._sample(batch_size)  # type: ignore[no-any-return]
        if is_tracing() or not (table := self._table).is_open:
            return super()._sample(batch_size)  # type: ignore[no-any-return]
        with self._replay_lock:
            before = table.lendings
            result: tuple[Any, dict[Any, Any]] = super()._sample(batch_size)
            is_free = not (table.is_asked_for or self._declared is not None)
            if table.lendings > before and is_free and len(self._storage) >= _SLOW_TO_SCAN:
                self._leave(f"{self._reason}, which reads whole columns")
        return result

    def _draw(self, count: int, timeout: Timeout = DEFAULT) -> tuple[Any, dict[Any, Any]]:
        """Without transforms. A shared table may wait, so its lock is not taken."""
        table = self._table
        try:
            if table.shared:
                return self._fast.draw(count, timeout)  # type: ignore[union-attr]
            with self._replay_lock:
                table.settle()
                if self._fast:
                    return self._fast.draw(count, timeout)
                index, info = self._sampler.sample(self._storage, count)  # It has just left.
                return self._storage.get(index), info | {"index": index}
        except (WaitTimeout, ArgumentError) as error:
            raise self._explained(error, count) from None

    def _explained(self, error: ReplayError, count: int) -> Exception:
        """With TorchRL's words for the same fault, which programs may look for."""
        if not (self._table.shared or isinstance(self._sampler, Tied)) or not len(self._storage):
            sampler = theirs.RandomSampler() if not len(self._storage) else self._sampler
            try:
                with as_ours(type(error), str(error)):
                    sampler.sample(self._storage, count)
            except ReplayError as both:
                return also(both)
            except Exception:  # TorchRL has no words for it.
                return also(error)
        return also(error)

    def _finished(self, batch: Any, info: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        is_seen = self._collates or len(self._transform)
        if is_seen and self._table.marks and isinstance(batch, TensorDictBase):  # As it is stored.
            times = info["index"][0] if isinstance(info["index"], tuple) else info["index"]
            batch.set("index", spread(times, batch, times.ndim))
        if self._collates:
            batch = self._collate_fn(batch)
        if self._fast and self._fast.stacked and is_tensordict(batch):
            batch = self._sampler._set_sample_names(batch)
        batch = self._transformed(batch)
        if self._pin_memory and not is_tracing():
            batch = theirs.utils._pin_memory(batch)
        return batch, info

    @untraced
    def can_sample(self, batch_size: int | None = None) -> bool:
        count = batch_size or self._batch_size
        if self._fast and count and self._fast.cuts_slices:
            return bool(self._fast.has_slice(count))
        return bool(super().can_sample(batch_size))

    @untraced
    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        self._waiting += 1
        try:  # Given an event, TorchRL also polls, as other processes' and compiled writes need.
            event = cancel_event or threading.Event()
            return bool(super().wait_until_sampleable(min_items, timeout, event))
        finally:
            self._waiting -= 1

    @untraced
    def empty(self, *args: Any, **options: Any) -> None:
        """Drop every row; of a served table, for everybody."""
        super().empty(*args, **options)
        self._resume_pass(None)
