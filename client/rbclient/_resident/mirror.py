"""A copy of a mapped table's rows on a device, which batches are gathered from.

The kernels pick rows on the host as ever, but give references in place of bytes. A row whose stamp
is not the one that the mirror has is staged during the same checked read. So the mirror is a cache,
and nothing that writers do can make it give a wrong row.
"""

import threading
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._rows import arrays
from rbserver.table import _native, plans, system
from rbserver.table.fields import field_bytes
from rbserver.table.mapped import MappedTable
from rbserver.table.plans import Places, Sampled
from rbserver.table.schema import Schema

_CHUNK_BYTES = 16 << 20  # Of new rows, in one copy.


class Mirror:
    def __init__(self, table: MappedTable, device: str) -> None:
        self._table, self.device, self.copied_bytes = table, device, 0
        self._lock = threading.Lock()
        self._columns: list[Tensor] = []  # Row 0 is padding, and row 1 + n is slot n.
        self._next_id = 0
        self._last_use: Any = None  # A CUDA event, since a prefetching thread has its own stream.
        if schema := table.schema():
            self._allocate(schema)
        system.watch_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _allocate(self, schema: Schema) -> None:
        self._schema, slots = schema, self._table.header.capacity
        entries = schema.varying.items()
        self._texts = schema.places_of(
            (*path, part) for path, own in entries if own.holds_strings for part in own.parts()
        )
        specs = [
            memory.column_spec(field, 0 if place in self._texts else slots + 1)
            for place, field in enumerate(schema.fields)
        ]
        columns = memory.zeros(specs, self.device, "The mirror")
        for path, entry in entries:
            for part, bits in entry.fillers().items():
                column = columns[schema.places_of([(*path, part)])[0]]
                column[0] = torch.frombuffer(bytearray(bits), dtype=column.dtype)[0]
        self._stamps = np.zeros(slots, np.int64)  # Of the rows that it has.
        self._staging = _native.Staging(self._stamps)
        self._columns = columns

    def _staged(self) -> tuple[Any, Any, list[Tensor]]:
        """The slots and stamps of the staged rows, and their fields, now on the device."""
        slots, stamps, rows = self._staging.take()
        fields, schema = [], self._schema
        for place, (field, offset) in enumerate(zip(schema.fields, schema.offsets, strict=True)):
            column, size = self._columns[place], 0 if place in self._texts else field_bytes(field)
            if not (size and len(slots)):
                fields.append(column.new_empty((len(slots), *column.shape[1:])))
                continue
            bits = torch.from_numpy(rows[:, offset : offset + size].flatten())
            fields.append(self._sent(bits).view(column.dtype).view(-1, *column.shape[1:]))
            self.copied_bytes += bits.numel()
        return slots, stamps, fields

    def _sent(self, tensor: Tensor) -> Tensor:
        """From pageable memory, CUDA has read the source by the time that the call returns."""
        return tensor.to(self.device, non_blocking=self.device.startswith("cuda"))

    def _keep(self, slots: Any, stamps: Any, fields: list[Tensor]) -> None:
        if not len(slots):
            return
        unique, from_end = np.unique(slots[::-1], return_index=True)
        if len(unique) < len(slots):  # A row changed during the call.
            newest = len(slots) - 1 - from_end
            chosen = self._sent(torch.from_numpy(newest))
            slots, stamps, fields = unique, stamps[newest], [own[chosen] for own in fields]
        self._stamps[slots] = 0  # In case the copies are cut short.
        targets = self._sent(torch.from_numpy(slots + 1))
        for place, (column, own) in enumerate(zip(self._columns, fields, strict=True)):
            if place not in self._texts:
                column.index_copy_(0, targets, own)
        self._stamps[slots] = stamps

    def _catch_up(self) -> None:
        """New rows come in order and in bulk, which costs less than as they are drawn."""
        end, most = self._table.counter("cursor"), _CHUNK_BYTES // (self._schema.row_bytes + 16) + 1
        for first in range(max(self._next_id, self._table.oldest()), end, most):
            self._table.stage(self._staging, first, min(first + most, end))
            self._keep(*self._staged())
        self._next_id = end

    def sample(
        self,
        reader: _native.Reader,
        places: Places | None,
        count: int,
        want_info: bool,
        on_host: Container[int],
        wait: float,
    ) -> _native.Sampled:
        """As the table's, in tensors. Text, and fields that a window computes, are on the CPU."""
        with plans.turn(self._lock, wait) as left:
            if not self._columns:
                self._allocate(reader.plan.schema)
            wanted = places or range(len(self._columns))
            window = reader.plan.window
            # Fields that come from the same row share the references of the first of them.
            firsts: dict[int, int] = {}
            through = {
                place: firsts.setdefault(source, place)
                for place in wanted
                if place not in on_host
                and place not in self._texts
                and (source := window.source_of(place)) is not None
            }
            asked = (*firsts.values(), *(place for place in wanted if place not in through))
            if self._last_use:
                self._last_use.wait(torch.cuda.current_stream(self.device))
            try:
                self._catch_up()
                self._staging.references = list(firsts.values())
                reader.staging = self._staging
                found, info, rows = self._table.sample(reader, asked, count, want_info, None, left)
                if not rows:
                    return Sampled([], {}, 0)
                read = {place: own[:rows] for place, own in zip(asked, found, strict=True)}
                fields = self._gathered(read, through)
            finally:
                if self.device.startswith("cuda"):
                    self._last_use = torch.cuda.current_stream(self.device).record_event()
        for place in set(wanted) - set(through):
            fields[place] = _tensor(read[place], self._schema.fields[place].dtype)
        return Sampled([fields[p] for p in wanted], {k: _tensor(v) for k, v in info.items()}, rows)

    def _gathered(self, read: dict[int, Any], through: dict[int, int]) -> dict[int, Tensor]:
        """Staged rows replace the mirror's only afterwards: the batch may have both of one slot."""
        slots, stamps, staged = self._staged()
        sources = {}
        for first in set(through.values()):
            references = np.asarray(read[first]).reshape(-1)
            fresh = np.flatnonzero(references < 0) if len(slots) else ()
            patch = None
            if len(fresh):
                patch = self._sent(torch.from_numpy(np.stack([fresh, ~references[fresh]])))
                references[fresh] = 0
            sources[first] = self._sent(torch.from_numpy(references)), patch
        fields = {}
        for place, first in through.items():
            (known, patch), field = sources[first], self._schema.fields[place]
            own = self._columns[place].index_select(0, known)
            if patch is not None:
                own.index_copy_(0, patch[0], staged[place].index_select(0, patch[1]))
            fields[place] = own.view((*read[first].shape, *field.shape)).view(
                memory.dtype_of(field)
            )
        self._keep(slots, stamps, staged)
        return fields


def _tensor(array: Any, dtype: str | None = None) -> Any:
    return array if isinstance(array, Tensor) else arrays.to_tensor(array, dtype)
