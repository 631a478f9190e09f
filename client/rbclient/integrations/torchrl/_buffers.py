"""The plain buffer. torch.compile traces its writes, samples and priority updates."""

import operator
import os
from collections.abc import Iterator
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torchrl.data import replay_buffers as theirs
from torchrl.envs.transforms import Compose
from torchrl.envs.transforms._misc import _InvertTransform

import rbclient
from rbclient._compile.constants import at_trace_time
from rbclient._rows.trees import is_tensordict, leading_shape
from rbclient._torch.detect import is_tracing, untraced
from rbclient.integrations.torchrl import _loading, _parts, _saving
from rbclient.integrations.torchrl._slices import Slicing
from rbclient.integrations.torchrl._storage import Storage
from rbclient.options import DEFAULT, Timeout
from rbclient.windows import keys as window_keys
from rbserver import values
from rbserver.errors import ArgumentError, Empty
from rbserver.values import as_path

SAMPLED_KEYS = ("index", "priority_weight")


@at_trace_time
def _expect_envs(storage: Storage, envs: int) -> bool:
    storage.expect_envs(envs)
    return True


@at_trace_time
def _add_slicer(buffer: "ReplayBuffer", batch_size: int) -> tuple[int, int]:
    return buffer._slice_shape(batch_size, DEFAULT)


class ReplayBuffer:
    """As `torchrl.data.ReplayBuffer`, for tensors, pytrees and TensorDicts.

    With `address` (and `table` and `key`, as for `connect`) the rows are a served table's. `envs`
    is for a storage with ndim=2 that this process reads but does not write.

    >>> from torchrl.data import LazyTensorStorage
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32)
    """

    _marks_rows = False  # Whether TensorDicts carry their "index".

    def __init__(
        self,
        *,
        storage: Any = None,
        sampler: Any = None,
        writer: Any = None,
        batch_size: int | None = None,
        prefetch: int | None = None,
        transform: Any = None,
        collate_fn: Any = None,
        checkpointer: Any = None,
        generator: torch.Generator | None = None,
        dim_extend: int | None = None,
        shared: bool = False,
        compilable: bool | None = None,
        address: str | os.PathLike[str] | None = None,
        table: str | None = None,
        key: str | os.PathLike[str] | None = None,
        envs: int | None = None,
        **others: Any,
    ) -> None:
        _parts.refuse_others(others)
        _parts.check_writer(writer)
        if address is None and (table or key):
            raise ArgumentError("table and key do nothing without address. Give one.")
        sampler = _parts.checked_sampler(sampler)
        self._slicing = Slicing.of(sampler)
        self._prioritized = isinstance(sampler, theirs.PrioritizedSampler)
        self._in_passes = isinstance(sampler, theirs.SamplerWithoutReplacement)
        self._batch_size = None if batch_size is None else values.whole("batch_size", batch_size, 1)
        self._transform = Compose() if transform is None else _composed(transform)
        self._collate_fn = collate_fn
        self._pass: tuple[Iterator[Any], tuple[int, int]] | None = None
        self._written_before = self._left_in_pass = 0
        device = generator.device if generator else "cpu"
        options = {
            "output": "tensordict" if self._marks_rows else None,
            "prefetch": prefetch,
            "seed": int(torch.randint(2**62, (), generator=generator, device=device)),
        }
        served = None if address is None else {"address": address, "table": table, "key": key}
        envs = None if envs is None else values.whole("envs", envs, 1)
        self._storage = Storage(storage, sampler, envs, served, options)
        if dim_extend not in (None, self._storage.ndim - 1):
            raise _parts.unsupported(f"dim_extend={dim_extend}", "Put time in the last batch axis")
        if collate_fn and self._storage.is_list:
            raise _parts.unsupported("collate_fn with a ListStorage", "Its rows are always stacked")
        if checkpointer is not None:
            self._storage.checkpointer = checkpointer
        if shared:
            self.share()

    @property
    def buffer(self) -> rbclient.ReplayBuffer:
        """The rbclient buffer underneath. `share()` replaces it, as may a first write of envs."""
        return self._storage.buffer

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def sampler(self) -> Any:
        return self._storage.sampler

    @property
    def transform(self) -> Any:
        return self._transform

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def write_count(self) -> int:
        """With ndim=2 it counts steps of all the envs, as TorchRL's does."""
        return (self.buffer.write_count - self._written_before) // (self._storage.envs or 1)

    @property
    def shared(self) -> bool:
        return self._storage.shared

    def share(self, shared: bool = True) -> Self:
        """Move the rows to a server of this buffer's own, so that other processes can have it."""
        if shared and not self.shared:
            self._written_before *= len(self) > 0
            self._pass = None
            self._storage.share()
        return self

    def __len__(self) -> int:
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.buffer!r}, sampler={self.sampler!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None}

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        return self.insert_transform(len(self._transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        transform = _composed(transform) if invert else transform
        self._transform.insert(index, _InvertTransform(transform) if invert else transform)
        return self

    def _transformed(self, data: Any, inverse: bool = False) -> Any:
        if not len(self._transform):
            return data
        with _set_dispatch_td_nn_modules(is_tensordict(data)):
            return self._transform.inv(data) if inverse else self._transform(data)

    def add(self, data: Any) -> Any:
        slots = self._write(self._transformed(data, inverse=True), False)
        return slots if is_tracing() or slots.ndim else int(slots)

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        data = list(data) if isinstance(data, range) else data
        return self._write(
            self._transformed(data, inverse=True), True, update_priority is not False
        )

    def _write(self, data: Any, batched: bool, prioritize: bool = True) -> Any:
        storage = self._storage
        if data is None:  # A transform has kept it back.
            return torch.zeros((0, storage.ndim), dtype=torch.int64)
        if storage.ndim == 2:
            shape = leading_shape(data)
            if len(shape) < 1 + batched:
                raise ArgumentError(
                    "With ndim=2, a write is [env, time], or [env] for add(), unlike "
                    f"{list(shape)}."
                )
            envs = len(data) if batched and isinstance(data, list) else operator.index(shape[0])
            _expect_envs(storage, envs) if is_tracing() else storage.expect_envs(envs)
        return self._store(data, batched, prioritize)

    def _store(self, data: Any, batched: bool, prioritize: bool) -> Any:
        return self._written(self.buffer.extend(data) if batched else self.buffer.add(data))

    def _written(self, slots: Any) -> Any:
        """What a write returns: slots, or (time, env) pairs, step by step."""
        return slots if self._storage.ndim == 1 else self._index(slots.t().flatten())

    def _index(self, slots: Any) -> Any:
        if self._storage.ndim == 1:
            return slots
        envs = self._storage.envs or 1
        return torch.stack([slots // envs, slots % envs], -1)

    def _slots(self, index: Any) -> Any:
        index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
        if self._storage.ndim == 2 and index.ndim > 1:
            index = index[..., 0] * (self._storage.envs or 1) + index[..., 1]
        return index.flatten()

    def update_priority(self, index: Any, priority: Any) -> None:
        """`index` is what a write or a sample gave. Other samplers ignore the call."""
        if self._prioritized:
            priority = torch.as_tensor(priority)
            by_step = self._storage.ndim == 2 and priority.ndim > 1
            self._prioritize(self._slots(index), priority.transpose(0, 1) if by_step else priority)

    def _prioritize(self, slots: Any, priority: Any) -> None:
        priority = priority.detach().flatten().to(slots.device)
        priority = priority.expand(slots.shape) if priority.numel() == 1 else priority
        if not is_tracing() and priority.shape == slots.shape and (slots < 0).any():
            slots, priority = slots[slots >= 0], priority[slots >= 0]
        if slots.numel():
            # In TorchRL, new rows never get less than 1. The table notes this one as given, and
            # then lets the later entry for the same slot win.
            first = priority.new_ones(1)
            self.buffer.update_priority(torch.cat([slots[:1], slots]), torch.cat([first, priority]))

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """A served table is always waited for. `wait` makes a private one wait too."""
        count = self._batch_size if batch_size is None else batch_size
        if count is None:
            raise ArgumentError("No batch size is set. Pass one, or give the buffer batch_size=.")
        if include_info is False:
            raise _parts.unsupported("include_info=False")
        patience: Timeout = timeout if wait else DEFAULT
        if self._slicing is not None:
            result = self._sample_slices(count, patience)
        elif self._in_passes and not is_tracing():
            result = self._delivered(*self._next_of_pass(count, patience))
        else:
            result = self._delivered(*self.buffer.sample(count, return_info=True, timeout=patience))
        return result if return_info else result[0]

    def _next_of_pass(self, count: int, timeout: Timeout) -> Any:
        """As in TorchRL, a pass ends with a short batch, and starts again if the length changes."""
        if not len(self):
            self.buffer.sample(1, timeout=timeout)  # Waits, or raises.
        purpose, sampler = (count, len(self)), self.sampler
        drawn = next(self._pass[0], None) if self._pass and self._pass[1] == purpose else None
        if drawn is None:
            self._pass = self.buffer.batches(count, return_info=True), purpose
            self._left_in_pass = len(self)
            if (drawn := next(self._pass[0], None)) is None:
                raise Empty(
                    f"drop_last leaves no batch of {count:,} in {len(self):,} rows. Write more."
                )
        self._left_in_pass -= len(drawn[1]["index"])
        sampler.ran_out = self._left_in_pass < (count if sampler.drop_last else 1)
        return drawn

    def _slice_shape(self, batch_size: int, timeout: Timeout) -> tuple[int, int]:
        assert self._slicing
        count, length = self._slicing.shape(values.whole("batch_size", batch_size, 1))
        self._storage.add_slicer(self._slicing, length, timeout)
        return count, length

    def _sample_slices(self, batch_size: int, timeout: Timeout) -> Any:
        slicing = self._slicing
        assert slicing is not None
        count, length = (
            _add_slicer(self, operator.index(batch_size))
            if is_tracing()
            else self._slice_shape(batch_size, timeout)
        )
        reader = self._storage.slicers[length]
        batch, drawn = reader.sample(count, return_info=True, timeout=timeout)
        batch, slots, info = slicing.flattened(batch, drawn)
        info["index"] = (slots,) if self._storage.ndim == 1 else self._index(slots).unbind(-1)
        return self._marked(self._shaped(batch, reader), info), info

    def _delivered(self, batch: Any, drawn: dict[str, Any]) -> Any:
        index = self._index(drawn["index"])
        info = {"index": index if self._storage.ndim == 1 else index.unbind(-1)}
        if self._prioritized:
            info["priority_weight"] = drawn["priority_weight"]
        return self._marked(self._shaped(batch, self.buffer), info), info

    def _shaped(self, batch: Any, reader: rbclient.ReplayBuffer) -> Any:
        """Gives back what a table does not keep: TensorDicts' further batch axes, and device."""
        if is_tensordict(batch):
            lead = tuple(batch.shape)
            for path, shape in reader._handle.batch_shapes:
                (batch.get(path) if path else batch).batch_size = (*lead, *shape)
            batch._set_device(self._storage.device)
        return self._transformed(self._collate_fn(batch) if self._collate_fn else batch)

    def _marked(self, batch: Any, info: dict[Any, Any]) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        if not self._in_passes:
            while True:
                yield self.sample()
        self._pass = None
        for drawn in self.buffer.batches(self._batch_size, return_info=True):
            yield self._delivered(*drawn)[0]
        self.sampler.ran_out = True

    @untraced
    def __getitem__(self, index: Any) -> Any:
        if _is_key(index):
            return self[:][index]
        slots = self._storage.slots(index)
        rows = self._shaped(self.buffer[slots], self.buffer)
        if self._marks_rows and isinstance(rows, TensorDictBase):
            times = torch.as_tensor(slots // (self._storage.envs or 1), device=self._storage.device)
            rows.set("index", spread(times, rows, times.ndim))
        return rows

    @untraced
    def __setitem__(self, index: Any, rows: Any) -> None:
        if _is_key(index):
            for key in reversed(window_keys.key_path(index)):
                rows = {key: rows}
            self.buffer.update(self._storage.slots(...), rows)
            return
        rows = self._transformed(rows, inverse=True)
        if self._marks_rows and is_tensordict(rows):
            rows = rows.exclude(*SAMPLED_KEYS)
        self.buffer.update(self._storage.slots(index), rows)

    @untraced
    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every row; of a served table, for everybody."""
        self.buffer.clear()
        self._pass = None
        if empty_write_count:
            self._written_before = self.buffer.write_count

    @untraced
    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint that TorchRL loads, in the layout of `storage.checkpointer`."""
        storage = self._storage
        like = _saving.Original(
            storage.ndim,
            storage.envs,
            self._marks_rows,
            self._marks_rows,
            self._batch_size,
            self.write_count,
            self.sampler,
            self._transform.state_dict(),
        )
        _saving.save(self.buffer, as_path("path", path), storage.checkpointer, like)

    @untraced
    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the rows by those of a checkpoint that TorchRL or `dumps` wrote."""
        storage = self._storage
        saved = _loading.Checkpoint(
            as_path("path", path), storage.checkpointer, storage.ndim, self._marks_rows
        )
        if storage.ndim == 2 and saved.rows:
            storage.expect_envs(saved.envs)
        saved.load_into(self.buffer)
        if saved.transform_state:
            self._transform.load_state_dict(saved.transform_state)
        self._written_before, self._pass = 0, None
        self._batch_size = saved.batch_size or self._batch_size
        if self._prioritized and saved.beta is not None:
            self.sampler._beta = saved.beta

    save = dump = dumps
    load = loads

    @untraced
    def state_dict(self) -> dict[str, Any]:
        return {
            "table": self.buffer.state_dict(),
            "envs": self._storage.envs,
            "written_before": self._written_before,
            "transform": self._transform.state_dict(),
        }

    @untraced
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or "table" not in state:
            raise _parts.unsupported(
                "A state_dict of TorchRL's own", "Move its rows with dumps() and loads()"
            )
        if state["envs"] and self._storage.ndim == 2:
            self._storage.expect_envs(state["envs"])
        self.buffer.load_state_dict(state["table"])
        self._transform.load_state_dict(state["transform"])
        self._written_before, self._pass = state["written_before"], None


def _composed(transform: Any) -> Any:
    if not callable(transform):
        raise ArgumentError(f"A transform must be callable, unlike {values.show(transform)}.")
    return (transform if isinstance(transform, Compose) else Compose(transform)).eval()


def _is_key(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return bool(parts) and all(isinstance(part, str) for part in parts)


def spread(value: Any, batch: Any, axes: int) -> Any:
    """For a TensorDict with more batch axes than the `axes` that a value is for."""
    if batch.ndim <= axes:
        return value
    shape = (*value.shape[:axes], *[1] * (batch.ndim - axes), *value.shape[axes:])
    return value.reshape(shape).expand(*batch.shape, *value.shape[axes:])
