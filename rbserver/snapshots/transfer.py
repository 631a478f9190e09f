"""Moving rows between a table and a snapshot, a chunk at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rbserver.errors import StorageError
from rbserver.snapshots import folders
from rbserver.snapshots.format import CHUNK_BYTES, Reader, Writer, check_metadata
from rbserver.table import _native
from rbserver.table.interface import WholeTable
from rbserver.table.records import Saved, record_bytes

_TRIES = 3


@contextlib.contextmanager
def progress_bar(action: str, total: int, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """A bar on a terminal, once the work has taken a moment."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=action, total=total, unit=unit, unit_scale=True, delay=0.2) as bar:
        yield bar.update


def write(table: WholeTable, stream: BinaryIO, metadata: object) -> None:
    """One pass over the slots, saving whichever whole row is in each.

    Writers could outrun a pass that went oldest first. This one holds every row that was present
    throughout.
    """
    for _ in range(_TRIES):
        floor, length, schema = table.counters().floor, table.counter("extent"), table.schema()
        if length and table.header.on_full:
            length = table.header.slots  # A queue's rows may lie anywhere.
        size = record_bytes(schema)
        step = max(CHUNK_BYTES // size, 1)
        buffer = memoryview(bytearray(min(step, length) * size))
        writer = Writer(stream)
        with progress_bar("Saving", length * size) as progress:
            for first in range(0, length, step):
                count = min(step, length - first)
                writer.add(buffer[: table.export_slots(first, count, buffer) * size])
                progress(count * size)
        counters = table.counters()
        if counters.floor == floor:
            writer.finish(table.header, schema, counters, metadata)
            return
        stream.seek(0)  # A clear came midway, and the rows from before it are dead.
        stream.truncate()
    raise StorageError("The table keeps being cleared while it is saved. Save between clears.")


def verify(reader: Reader) -> Saved:
    with progress_bar("Checking", reader.records_size) as progress:
        return reader.verify(progress)


def read(table: WholeTable, reader: Reader) -> _native.Translation:
    return restore(table, reader, verify(reader))


def restore(table: WholeTable, reader: Reader, saved: Saved) -> _native.Translation:
    with progress_bar("Loading", reader.records_size) as progress:
        return table.restore(saved, lambda: reader.chunks(progress))


def save(table: WholeTable, folder: Path, metadata: object = None) -> None:
    check_metadata(metadata)
    with folders.replacing(folder) as stream:
        write(table, stream, metadata)


def load(table: WholeTable, folder: Path) -> Any:
    """Returns the snapshot's metadata."""
    with folders.opened(folder) as reader:
        read(table, reader)
        return reader.metadata
