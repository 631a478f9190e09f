"""TorchRL's slices, which lie end to end in one flat batch unless the sampler says otherwise."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tensordict import unravel_key
from torchrl.data.replay_buffers import samplers as theirs

import rbclient
from rbclient._rows.trees import each, is_tensordict
from rbclient._torch.detect import is_tracing
from rbclient.buffer import sibling
from rbclient.integrations.torchrl._draws import Draws
from rbclient.integrations.torchrl._errors import refusal
from rbclient.integrations.torchrl._table import Table
from rbclient.integrations.torchrl._versions import WEIGHT_KEY
from rbclient.options import Timeout
from rbclient.windows.keys import key_path
from rbserver.errors import WaitTimeout
from rbserver.table.mapped import MappedTable
from rbserver.table.schema import Schema
from rbserver.table.windows.slices import NO_CUTS, Cuts, SlicePlan


@dataclass(frozen=True)
class _CutSlice(rbclient.Slice):
    cuts: Cuts = NO_CUTS

    def check_capacity(self, capacity: int) -> None:
        """A sample finds no run that is long enough, and says so."""

    def plan_for(self, schema: Schema) -> SlicePlan:
        return replace(super().plan_for(schema), cuts=self.cuts)


def _settings_of(sampler: Any) -> tuple[Any, ...]:
    """Those that a program may change, and that a window is made from."""
    return sampler.traj_key, sampler.end_key, sampler.strict_length, sampler.span


class Slices(Draws):
    def __init__(self, table: Table, sampler: Any) -> None:
        super().__init__(table, sampler)
        self.stacked = getattr(sampler, "output_layout", "flat") == "batch_time"
        self.cuts_slices = True
        self._padded = self.stacked or getattr(sampler, "pad_output", False)
        self._init_key = getattr(sampler, "init_key", None)
        self._flags: Any = None
        self._settings = _settings_of(sampler)
        is_mapped = isinstance(table.buffer._handle.table, MappedTable)
        self._joins = is_mapped and self._is_near and not (self.stacked or self.in_passes)
        if sampler.truncated_key is not None and not self.stacked:
            *group, _ = path = key_path(unravel_key(sampler.truncated_key))
            self._flags = [
                unravel_key(key) for key in (path, (*group, "done"), (*group, "terminated"))
            ]

    @property
    def keeps_pass(self) -> bool:
        return self.in_passes

    def shape(self, batch_size: int) -> tuple[int, int]:
        """The number of slices, and their length."""
        sampler = self.sampler
        batch_size *= getattr(sampler, "_batch_size_multiplier", None) or 1  # CatFrames sets it.
        known = sampler.num_slices or sampler.slice_len
        if batch_size % known or batch_size < 1:
            what = "number of slices" if sampler.num_slices else "slice length"
            raise refusal(
                f"The batch-size must be divisible by the {what}, and {batch_size} does not divide "
                f"by {known}. Change either."
            )
        return (known, batch_size // known) if sampler.num_slices else (batch_size // known, known)

    def _cuts(self, length: int) -> Cuts:
        left, right = self.sampler.span
        if any(type(side) is not bool and side >= length for side in (left, right)):
            raise refusal("A span must be strictly lower than the sequence length. Lower it.")
        if self.prioritized:
            least_left = min(2, length) if right is True else length - right
        else:
            least_left = 1 if right is True else right + 1 if right else length
        overhang = length - 1 if left is True else int(left)
        return Cuts(length if self.sampler.strict_length else 1, overhang, least_left)

    def _marks(self, schema: Schema) -> tuple[Any, Any]:
        """The keys of episodes' ends, or else the key of their ids."""
        sampler = self.sampler
        names = [sampler.traj_key] if sampler.traj_key else []
        if getattr(sampler, "_traj_key_auto", False) or not (names or sampler._fetch_traj):
            names = [("collector", "traj_ids"), "episode"]
        ends = getattr(sampler, "end_keys", None) or [sampler.end_key]
        names, found = (
            [k for k in keys if key_path(unravel_key(k)) in schema.by_path]
            for keys in (names, ends)
        )
        if names and (sampler._fetch_traj or not found):
            return None, unravel_key(names[0])
        return [unravel_key(key) for key in found or ends], None

    def _window(self, length: int, timeout: Timeout, weight: Any) -> rbclient.Slice:
        ends, trajectory = self._marks(self.table.buffer._handle.wait_for_form(timeout).schema)
        return _CutSlice(length, ends, trajectory, None, 0, "edge", weight, self._cuts(length))

    def _new_reader(self, length: int, timeout: Timeout) -> rbclient.ReplayBuffer:
        window = self._window(length, timeout, "slice" if self.prioritized else "episode")
        return self._numbered(sibling(self.table.buffer, window=window, seed=0))

    def draw(self, count: int, timeout: Timeout) -> tuple[Any, dict[Any, Any]]:
        table, sampler, tracing = self.table, self.sampler, is_tracing()
        count, length = self.shape(operator.index(count))
        if not tracing and self._settings != (settings := _settings_of(sampler)):
            self._settings, table.readers = settings, {}
        is_whole = sampler.strict_length and not (sampler.span[0] or sampler.span[1])
        if is_whole and not tracing and self._joins:
            return self._draw_joined(count, length, timeout)
        reader = self._handle_for(length, timeout)
        if tracing:
            fields, drawn = reader.sample(count, return_info=True, timeout=timeout)
        else:
            fields, drawn = self._read(reader, count, timeout)
        slots, real = drawn["index"], drawn["mask"]

        def laid_out(part: Any) -> Any:
            if self.stacked:
                return part
            return part.flatten(0, 1) if is_whole or self._padded else part[real]

        steps, place = real.sum(1, keepdim=True), torch.arange(length, device=real.device)
        first, last = (laid_out(place == edge).unsqueeze(-1) for edge in (steps * 0, steps - 1))
        slots = slots if is_whole else torch.where(real, slots, slots.gather(1, steps - 1))
        slots = laid_out(slots)
        if tracing:
            batch = table.shaped(each(fields, laid_out), slots.shape)
        else:
            batch = table.assembled([laid_out(field) for field in fields], slots.shape)
        info: dict[Any, Any] = {}
        if self.prioritized:
            info[WEIGHT_KEY] = laid_out(drawn["priority_weight"][:, None].expand(real.shape))
        if self._padded and not is_whole:
            info["collector", "mask"] = laid_out(real)
        if is_tensordict(batch):
            self._mark(info, batch, first, last)
        info["index"] = (slots,) if table.ndim == 1 else table.index_of(slots).unbind(-1)
        return batch, info

    def _draw_joined(self, count: int, length: int, timeout: Timeout) -> tuple[Any, dict[Any, Any]]:
        """As `draw`, for whole slices that the kernels lay end to end. Flags are made in NumPy,
        since each call of torch costs as much as a slice."""
        table = self.table
        if (reader := table.readers.get(("joined", length))) is None:
            reader = self._new_reader(length, timeout)
            reader._handle.reader.start(reader._handle, timeout)
            reader._handle.reader.cursor.joins_steps = True
            table.readers["joined", length] = reader
        fields, drawn = self._read(reader, count, timeout)
        slots = drawn["index"]
        batch, info = table.assembled(fields, slots.shape), dict[Any, Any]()
        if self.prioritized:
            info[WEIGHT_KEY] = torch.from_numpy(drawn["priority_weight"].numpy().repeat(length))
        if self._is_keyed(batch):
            first, last = edges = np.zeros((2, count * length, 1), bool)
            edges[0, ::length] = edges[1, length - 1 :: length] = True
            self._mark(info, batch, first, last)
        info["index"] = (slots,) if table.ndim == 1 else table.index_of(slots).unbind(-1)
        return batch, info

    def _is_keyed(self, batch: Any) -> bool:
        builder = self.table.builder
        return builder[1] is not None if builder else is_tensordict(batch)

    def has_slice(self, batch_size: int) -> bool:
        """It leaves torch's generator and any pass alone."""
        length = self.shape(batch_size)[1]
        if not len(self.table.buffer):
            return False
        probe = sibling(
            self.table.buffer, sampler=rbclient.Uniform(), window=self._window(length, 0, "episode")
        )
        try:
            with probe.unthrottled():
                probe.sample(1, timeout=0)
        except WaitTimeout:
            return False
        return True

    def _stored(self, batch: Any, key: Any) -> Any:
        if is_tracing() or not self.table.builder:
            return batch.get(key, None)
        for part in key if type(key) is tuple else (key,):  # As `get`, in a tenth of the time.
            batch = None if batch is None else batch._tensordict.get(part)
        return batch

    def _mark(self, info: dict[Any, Any], batch: Any, first: Any, last: Any) -> None:
        """Adds the flags that say where slices meet. `first` and `last` may be NumPy's."""

        def raised(key: Any, flags: Any, stored: Any) -> None:
            if isinstance(flags, torch.Tensor):
                info[key] = flags.clone() if stored is None else stored | _like(flags, stored)
            elif stored is None or stored.dtype is not torch.bool:
                own = torch.from_numpy(flags.copy())
                info[key] = own if stored is None else stored | _like(own, stored)
            else:
                info[key] = torch.from_numpy(stored.numpy() | _like(flags, stored))

        if self.stacked:
            raised(self.sampler.slice_end_key, last, None)
        elif self._flags:
            truncated, done, terminated = self._flags
            raised(truncated, last, None)
            raised(done, last, self._stored(batch, done))
            info[terminated] = self._stored(batch, terminated)
            if info[terminated] is None:
                raised(terminated, last ^ last, None)
        if (
            self._init_key is not None
            and (begun := self._stored(batch, self._init_key)) is not None
        ):
            raised(self._init_key, first, begun)


def _like(flags: Any, stored: Any) -> Any:
    """Flags with a last axis of 1, for stored ones that have more axes or fewer."""
    if flags.ndim == stored.ndim:
        return flags
    return flags.reshape(*flags.shape[:-1], *[1] * (stored.ndim - flags.ndim + 1))


def draws_for(table: Table, sampler: Any) -> Draws:
    return (Slices if isinstance(sampler, theirs.SliceSampler) else Draws)(table, sampler)
