"""A table's rows, links and priorities as one NumPy array, in a temporary snapshot."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient._handle import checkpoints
from rbclient._rows import arrays
from rbclient.buffer import ReplayBuffer
from rbserver.errors import ArgumentError
from rbserver.snapshots import sharded, transfer
from rbserver.snapshots.format import RECORDS_OFFSET, Reader, Writer
from rbserver.table import system
from rbserver.table.dtypes import DTYPES, in_numpy
from rbserver.table.header import Header
from rbserver.table.records import Counters
from rbserver.table.schema import Schema

_CHUNK_BYTES = 16 << 20
_LINKS = ("id", "stream", "step", "previous", "next")


def record_type(schema: Schema) -> Any:
    """As docs/format.md lays a record out. Each array of the row is named by its place."""
    columns = [(str(n), DTYPES[f.dtype].numpy_type, f.shape) for n, f in enumerate(schema.fields)]
    return np.dtype([*[(name, "<i8") for name in _LINKS], ("mass", "<f4"), *columns])


def rows_per_chunk(row_bytes: int) -> int:
    return max(_CHUNK_BYTES // (row_bytes + 64), 1)


def leaves_of(schema: Schema, raw_bits: Iterable[NDArray[Any]]) -> list[Any]:
    """Arrays, or tensors for the dtypes that NumPy lacks."""
    return [
        bits if in_numpy(field.dtype) else arrays.to_tensor(bits.copy(), field.dtype)
        for bits, field in zip(raw_bits, schema.fields, strict=True)
    ]


@dataclass
class Frozen:
    header: Header
    schema: Schema
    counters: Counters
    records: NDArray[Any]  # In the order of their slots.

    def chunks(self, order: NDArray[Any], step: int = 1) -> Iterator[NDArray[Any]]:
        """`order` in parts, each a multiple of `step` long."""
        size = -(-rows_per_chunk(self.schema.row_bytes) // step) * step
        return (order[first : first + size] for first in range(0, len(order), size))

    def column(self, place: int, rows: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(self.records[str(place)][rows])

    def followers(self, order: NDArray[Any]) -> NDArray[Any]:
        """For each row of `order`, the place there of the next in its stream, or -1."""
        ids, wanted = self.records["id"][order], self.records["next"][order]
        by_id = np.argsort(ids)
        found = by_id[np.searchsorted(ids, wanted, sorter=by_id).clip(max=len(ids) - 1)]
        return np.where(ids[found] == wanted, found, -1)


@contextlib.contextmanager
def frozen(buffer: ReplayBuffer, folder: Path) -> Iterator[Frozen | None]:
    """The table as it is now, or None if it is empty. The copy takes room in `folder`."""
    table = sharded.whole(buffer._handle.table, "An export")
    if (schema := table.schema()) and schema.late:
        raise ArgumentError("An export cannot tell a late field that is missing. Use dumps().")
    with system.explained(f"write in {str(folder)!r}"), tempfile.TemporaryFile(dir=folder) as file:
        transfer.write(table, file, None, plain=True)
        reader = Reader(file, "The table's copy")
        if not (reader.schema and reader.rows):
            yield None
            return
        records = np.memmap(file, record_type(reader.schema), "r", RECORDS_OFFSET, reader.rows)
        yield Frozen(table.header, reader.schema, reader.counters, records)


def replace_rows(
    buffer: ReplayBuffer,
    header: Header,
    schema: Schema | None,
    counters: Counters,
    chunks: Iterable[NDArray[Any]],
) -> None:
    """Load records as a snapshot's, so that the table changes only once all of them are made."""
    with system.explained("write a temporary file"), tempfile.TemporaryFile() as file:
        writer = Writer(file)
        for chunk in chunks:
            writer.add(chunk.view(np.uint8).data)
        writer.finish(header, schema, counters, None)
        checkpoints.read(buffer._handle, Reader(file, "The converted rows"))


def chains(followers: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Each row's predecessor (or -1), the first row of its chain, and its steps from that."""
    places, linked = np.arange(len(followers)), followers >= 0
    previous = np.full(len(followers), -1)
    previous[followers[linked]] = places[linked]
    first, steps = np.where(previous < 0, places, previous), (previous >= 0).astype(np.int64)
    while (first[first] != first).any():
        first, steps = first[first], steps + steps[first]
    return previous, first, steps
