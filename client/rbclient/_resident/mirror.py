"""A copy of a mapped table's rows on a device, which batches are gathered from.

The kernels pick rows on the host as ever, but give references in place of bytes. A row whose stamp
is not the one that the mirror has is staged during the same checked read. So the mirror is a cache,
and nothing that writers do can make it give a wrong row.
"""

import threading
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._rows import arrays
from rbserver.table import _native, coder, system
from rbserver.table.fields import field_bytes
from rbserver.table.filters import Where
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
        self._staging: Any = None
        self._last_use: Any = None  # A CUDA event, since a prefetching thread has its own stream.
        if schema := table.schema():
            self._allocate(schema)
        system.watch_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._columns:  # Another thread may have been filling it.
            self._inherited, self._staging = self._staging, _native.Staging(self._stamps)

    def _allocate(self, schema: Schema) -> None:
        self._schema, slots = schema, self._table.header.capacity
        entries = schema.varying.items()
        self._staged_schema = self._table.header.storage(schema).columns
        heaped = self._table.header.heap_encodings(schema)
        self._unmirrored = {  # These are read from the table, as without a mirror.
            *schema.places_of(
                (*path, part)
                for path, own in entries
                if own.holds_strings or own.in_heap
                for part in own.parts()
            ),
            *heaped,
        }
        specs = [
            memory.column_spec(field, 0 if place in self._unmirrored else slots + 1)
            for place, field in enumerate(schema.fields)
        ]
        columns = memory.zeros(specs, self.device, "The mirror")
        for path, entry in entries:
            for part, bits in () if entry.in_heap else entry.fillers().items():
                column = columns[schema.places_of([(*path, part)])[0]]
                column[0] = torch.frombuffer(bytearray(bits), dtype=column.dtype)[0]
        self._stamps = np.zeros(slots, np.int64)  # Of the rows that it has.
        self._staging = _native.Staging(self._stamps)
        self._columns = columns
        self._note_use()

    def _note_use(self) -> None:
        if self.device.startswith("cuda"):
            stream = torch.cuda.current_stream(self.device)
            for column in self._columns:
                column.record_stream(stream)
            self._last_use = stream.record_event()

    def _staged(self) -> tuple[Any, Any, list[Tensor]]:
        """The slots and stamps of the staged rows, and their fields, now on the device."""
        slots, stamps, rows = self._staging.take()
        fields, schema = [], self._schema
        for place, (field, offset) in enumerate(
            zip(schema.fields, self._staged_schema.offsets, strict=True)
        ):
            column, size = (
                self._columns[place],
                0 if place in self._unmirrored else field_bytes(field),
            )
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
            if place not in self._unmirrored:
                column.index_copy_(0, targets, own)
        self._stamps[slots] = stamps

    def _catch_up(self) -> None:
        """New rows come in order and in bulk, which costs less than as they are drawn."""
        end, most = self._table.counter("cursor"), _CHUNK_BYTES // (self._schema.row_bytes + 16) + 1
        if self._table.header.keep:  # Its later ids are far apart.
            end = min(end, self._table.oldest() + self._table.header.capacity)
        for first in range(
            max(self._next_id, self._table.oldest(), end - len(self._stamps)), end, most
        ):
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
        where: Where | None,
    ) -> _native.Sampled:
        """As the table's, in tensors. What is not mirrored, or a window computes, is on the CPU."""
        with self._lock:
            if not self._columns:
                self._allocate(reader.plan.schema)
        window, output = reader.plan.window, reader.plan.output
        wanted, origins = (
            places or range(len(output.fields)),
            (*range(len(self._columns)), *window.aliases),
        )
        # Fields that come from the same rows share the references of the first of them.
        firsts: dict[int, int] = {}
        through = {
            place: (origins[place], firsts.setdefault(source, place))
            for place in wanted
            if place not in on_host
            and origins[place] not in self._unmirrored
            and (source := window.source_of(place)) is not None
        }
        asked = (*firsts.values(), *(place for place in wanted if place not in through))

        def locked(attempt: Callable[[Places], _native.Sampled | int]) -> _native.Sampled | int:
            """A wait for rows is between attempts, and so holds up no other view."""
            with self._lock:
                if self._last_use:
                    self._last_use.wait(torch.cuda.current_stream(self.device))
                try:
                    self._catch_up()
                    self._staging.references = list(firsts.values())
                    reader.staging = self._staging
                    if isinstance(found := attempt(asked), int):
                        return found
                    if not found.rows:
                        return Sampled([], {}, 0)
                    read = {
                        p: coder.each(own, lambda array: array[: found.rows])
                        for p, own in zip(asked, found.fields, strict=True)
                    }
                    fields = self._gathered(read, through)
                finally:
                    self._note_use()
            for place in set(wanted) - set(through):
                fields[place] = _tensor(read[place], output.fields[place].dtype)
            info = {name: _tensor(own) for name, own in found.info.items()}
            return Sampled([fields[place] for place in wanted], info, found.rows)

        return self._table.sample_through(locked, reader, count, want_info, wait, where)

    def _gathered(
        self, read: dict[int, Any], through: dict[int, tuple[int, int]]
    ) -> dict[int, Tensor]:
        """Staged rows replace the mirror's only afterwards: the batch may have both of one slot."""
        slots, stamps, staged = self._staged()
        sources = {}
        for first in {first for _, first in through.values()}:
            references = np.asarray(read[first]).reshape(-1)
            fresh = np.flatnonzero(references < 0) if len(slots) else ()
            patch = None
            if len(fresh):
                patch = self._sent(torch.from_numpy(np.stack([fresh, ~references[fresh]])))
                references[fresh] = 0
            sources[first] = self._sent(torch.from_numpy(references)), patch
        fields = {}
        for place, (origin, first) in through.items():
            (known, patch), field = sources[first], self._schema.fields[origin]
            own = self._columns[origin].index_select(0, known)
            if patch is not None:
                own.index_copy_(0, patch[0], staged[origin].index_select(0, patch[1]))
            fields[place] = own.view((*read[first].shape, *field.shape)).view(
                memory.dtype_of(field)
            )
        self._keep(slots, stamps, staged)
        return fields


def _tensor(array: Any, dtype: str | None = None) -> Any:
    return arrays.to_tensor(array, dtype) if isinstance(array, np.ndarray) else array
