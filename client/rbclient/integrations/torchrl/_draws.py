"""The kernels' samples, as TorchRL's samplers would give them. torch.compile traces this.

Random numbers come from torch's generator or the buffer's, call by call, as they do in TorchRL.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import samplers as theirs

import rbclient
from rbclient._compile.constants import at_trace_time
from rbclient._handle import indexing
from rbclient._torch.detect import is_tracing
from rbclient.buffer import sibling
from rbclient.integrations.torchrl._errors import refusal
from rbclient.integrations.torchrl._table import Table
from rbclient.integrations.torchrl._versions import WEIGHT_KEY
from rbclient.options import DEFAULT, Timeout
from rbserver.errors import Empty
from rbserver.table.samplers.base import Picker
from rbserver.values import whole

_CPU = torch.device("cpu")
_LARGE_BATCH = 4096  # From which the kernels' threads and checks of memory matter.


def random_number(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    number = torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)
    return int(number.item()) >> 1


class _Scratch(threading.local):
    def __init__(self) -> None:
        array = np.zeros((), np.int64)
        with torch.inference_mode(False):
            self.number = torch.from_numpy(array), array


_scratch = _Scratch()


class _Borrowed(Picker):
    """Takes its slots from a function, in eager and compiled calls alike."""

    kernel_name = "own"

    def __init__(self, pick: Callable[..., Any]) -> None:
        self._pick = pick

    def kernel_args(self) -> tuple[Any, ...]:
        return (self._pick,)


@at_trace_time
def _make_reader(draws: "Draws", length: int) -> bool:
    draws.reader(length, DEFAULT)
    return True


class Draws:
    """Of single rows."""

    def __init__(self, table: Table, sampler: Any) -> None:
        self.table, self.sampler = table, sampler
        self.in_passes = isinstance(sampler, theirs.SamplerWithoutReplacement)
        self.prioritized = isinstance(sampler, theirs.PrioritizedSampler)
        self._is_near = not table.buffer._handle.device and not table.buffer._handle.resident
        self._is_quick = self._is_near and not (self.prioritized or self.in_passes)
        self.stacked = self.cuts_slices = False
        self._position: Any = None  # In a pass that the kernels make: the length, and their state.
        self._pass: Any = None

    @property
    def keeps_pass(self) -> bool:
        """Whether the kernels make eager passes. Otherwise TorchRL's sampler does."""
        return self.in_passes and self.table.shared

    def reader(self, length: int, timeout: Timeout) -> rbclient.ReplayBuffer:
        """The handle for slices of that length, or with 0, for rows."""
        table = self.table
        if (reader := table.readers.get(length)) is None:
            reader = table.readers[length] = self._new_reader(length, timeout)
        return reader

    def _new_reader(self, length: int, timeout: Timeout) -> rbclient.ReplayBuffer:
        table = self.table
        if table.buffer._handle.resident or table.buffer._handle.table.header.on_full:
            return table.buffer
        if not (table.shared or self.prioritized):
            return sibling(table.buffer, sampler=_Borrowed(self._pick))
        return self._numbered(sibling(table.buffer, seed=0))

    def _numbered(self, reader: rbclient.ReplayBuffer) -> rbclient.ReplayBuffer:
        if not self.in_passes:
            reader._handle.reader.numbering = self._number
        return reader

    def _check_views(self) -> None:
        """An eager call has settled them. A compiled one cannot make the table again."""
        if (views := self.table.views) is not None:
            if views.were_restructured():
                raise refusal(
                    "The storage's keys have changed since this was compiled. Call len(rb) first."
                )
            self.table.settle()

    def _number(self) -> int:
        self._check_views()
        if (generator := self.sampler._rng) is not None and generator.device != _CPU:
            return random_number(generator)
        tensor, array = _scratch.number  # As that function, in a third of the time.
        tensor.random_(generator=generator)
        return int(array) >> 1

    def _pick(self, count: int, *_: int) -> Any:
        self._check_views()
        return self._picked(count)[0].numpy()

    def _picked(self, count: int) -> tuple[torch.Tensor, Any]:
        """The very slots that TorchRL draws, and its index of them."""
        table, generator = self.table, self.sampler._rng
        if self.in_passes or table.ndim == 2 or (generator and generator.device.type != "cpu"):
            index, _ = self.sampler.sample(table.owner._storage, count)
            return table.slots_named(index).cpu().contiguous(), index
        slots = torch.randint(table.count("extent"), (count,), generator=generator, device=_CPU)
        return slots, slots

    def _handle_for(self, length: int, timeout: Timeout) -> rbclient.ReplayBuffer:
        if is_tracing():
            _make_reader(self, length)
            return self.table.readers[length]  # type: ignore[no-any-return]
        reader = self.table.readers.get(length)
        return self.reader(length, timeout) if reader is None else reader

    def draw(self, count: int, timeout: Timeout) -> tuple[Any, dict[Any, Any]]:
        table, tracing = self.table, is_tracing()
        if self.in_passes and not (tracing or table.shared):
            slots, index = self._picked(whole("batch_size", count, 1))
            batch = table.gathered(slots) if self._is_near else None
            return (
                self._present(slots.numpy(), index) if batch is None else (batch, {"index": index})
            )
        is_small = not tracing and type(count) is int and 0 < count < _LARGE_BATCH
        if self._is_quick and is_small and not table.shared and table.count("length"):
            slots, index = self._picked(count)
            if (batch := table.gathered(slots)) is not None:
                return batch, {"index": index}
        reader = self._handle_for(0, timeout)
        handle = reader._handle
        if tracing or handle.resident:
            batch, drawn = reader.sample(count, return_info=True, timeout=timeout)
            batch = table.shaped(batch, drawn["index"].shape)
        else:
            fields, drawn = self._read(reader, count, timeout)
            batch = table.assembled(fields, drawn["index"].shape)
        slots = drawn["index"]
        info = {"index": slots if table.ndim == 1 else table.index_of(slots).unbind(-1)}
        if self.prioritized:
            info[WEIGHT_KEY] = drawn["priority_weight"]
        return batch, info

    def _present(self, slots: Any, index: Any) -> tuple[Any, dict[Any, Any]]:
        """Those of the rows that have not been removed."""
        table = self.table
        if table.count("length") < table.count("extent"):
            slots = slots[
                np.isin(slots, indexing.slots_of(table.buffer._handle.table, slice(None)))
            ]
            index = table.index_of(torch.from_numpy(slots))
            index = index.unbind(-1) if table.ndim == 2 else index
        return table.shaped(table.buffer[slots], slots.shape), {"index": index}

    def _read(self, buffer: rbclient.ReplayBuffer, count: int, timeout: Timeout) -> Any:
        """An eager sample's arrays, and its info."""
        if self.keeps_pass:
            return self.next_of_pass(buffer, count, timeout)
        handle = buffer._handle
        if (form := handle.batch_form) is None:
            form, timeout = handle.reader.form_for(handle, count, None, timeout)
        return handle.reader.sample(handle, form, count, True, timeout)[:2]

    def next_of_pass(self, buffer: rbclient.ReplayBuffer, count: int, timeout: Timeout) -> Any:
        """As in TorchRL, a pass ends with a short batch, and starts again if the length changes."""
        handle, sampler = buffer._handle, self.sampler
        count = operator.index(count)
        form, timeout = handle.reader.form_for(handle, count, None, timeout)
        if not len(buffer):
            buffer.sample(1, timeout=timeout)  # Waits, or raises.
        if self._pass is None or self._pass[0] is not buffer:
            self._pass = buffer, handle.reader.one_pass(handle)
        cursor, least = self._pass[1], count if sampler.drop_last else 1
        length = len(buffer)

        def draw(count: int) -> Any:
            return handle.reader.draw_from(handle, cursor, form, count, timeout)

        for is_new in (self._position is None or self._position[0] != length, True):
            cursor.state = (
                (0, random_number(sampler._rng), 0, 0, 0) if is_new else self._position[1]
            )
            fields, info, rows = draw(count)
            if rows >= least:
                break
        else:
            raise Empty(f"drop_last leaves no batch of {count:,} in {length:,} rows. Write more.")
        state = cursor.state
        with buffer.unthrottled():
            sampler.ran_out = state[3] >= state[2] or draw(least).rows < least
        self._position = None if sampler.ran_out else (length, state)
        return fields, info

    def saved_position(self) -> list[int] | None:
        return self._position and [self._position[0], *self._position[1][:4]]

    def resume(self, position: Any) -> None:
        """From what `saved_position` gave, once the rows have been loaded."""
        self._position = None
        if position and self.keeps_pass:
            length, *state = (whole("The pass's position", number) for number in position)
            self._position = length, (*state, self.table.buffer._handle.table.weigh().floor)  # type: ignore[attr-defined]

    def has_slice(self, batch_size: int) -> bool:
        raise NotImplementedError
