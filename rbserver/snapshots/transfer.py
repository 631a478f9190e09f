"""Moving rows between a table and a snapshot, a chunk at a time."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from rbserver.errors import SchemaError, StorageError
from rbserver.snapshots import folders
from rbserver.snapshots.format import CHUNK_BYTES, Reader, Writer, check_metadata, ids_of
from rbserver.table import _native
from rbserver.table.interface import Leasing, WholeTable
from rbserver.table.recoding import Recoder, RecordForm, give_ids
from rbserver.table.records import Chunk, Saved
from rbserver.table.schema import Schema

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


def write(table: WholeTable, stream: BinaryIO, metadata: object, *, plain: bool = False) -> None:
    """One pass over the slots, saving whichever whole row is in each: at its full size if `plain`.

    Writers could outrun a pass that went oldest first. This one holds every row that was present
    throughout.
    """
    for _ in range(_TRIES):
        floor, length, schema = table.counters().floor, table.counter("extent"), table.schema()
        if length and table.header.on_full:
            length = table.header.slots  # A queue's rows may lie anywhere.
        encodings = table.header.encodings(schema) if schema and not plain else {}
        form = RecordForm(schema, encodings) if schema else None
        writer = Writer(stream, form)
        if form:
            _write_slots(table, length, form, writer)
        counters = table.counters()
        if counters.floor == floor:
            writer.finish(table.header, schema, counters, metadata)
            return
        stream.seek(0)  # A clear came midway, and the rows from before it are dead.
        stream.truncate()
    raise StorageError("The table keeps being cleared while it is saved. Save between clears.")


def _own_form(table: WholeTable, schema: Schema) -> RecordForm:
    return RecordForm(schema, table.header.heap_encodings(schema))


def _write_slots(table: WholeTable, length: int, form: RecordForm, writer: Writer) -> None:
    own = _own_form(table, form.schema)
    recode, as_they_are = Recoder(own, form), own.encodings.keys() == form.encodings.keys()
    size, step = recode.source_bytes, max(CHUNK_BYTES // recode.working_bytes, 1)
    buffer = memoryview(bytearray(min(step, length) * size))
    saved: list[int] = []
    with progress_bar("Saving", length, " slots") as progress:
        for first in range(0, length, step):
            count, arena = (
                min(step, length - first),
                writer.arena if form.encodings else _native.Arena(),
            )
            records = buffer[: table.export_slots(first, count, buffer, arena) * size]
            saved += ids_of(records, size).tolist() if table.header.tasks else ()
            writer.add(records if as_they_are else recode(records, arena, arena))
            progress(count)
    if saved:  # Or a group that was finished during the pass would come back in part.
        writer.finished = sorted(
            {*saved} - {*memoryview(cast(Leasing, table).unfinished()).cast("q")}
        )


def verify(reader: Reader) -> Saved:
    with progress_bar("Checking", reader.records_size) as progress:
        return reader.verify(progress)


def read(table: WholeTable, reader: Reader) -> _native.Translation:
    return restore(table, reader, verify(reader))


def restore(table: WholeTable, reader: Reader, saved: Saved) -> _native.Translation:
    """The table may store the same fields otherwise: in the heap or not, or by another codec."""
    recode = None
    saved.check_tasks(table.header.tasks, table.header.capacity)
    if reader.form:
        schema = table.fix_schema(reader.form.schema)
        schema.require_same(reader.form.schema, "the snapshot", stored_alike=False)
        if schema.late != reader.form.schema.late:
            raise SchemaError(
                "The snapshot has its late fields in another order. Declare them alike."
            )
        if reader.form.encodings or reader.form.schema.heaped or schema.heaped:
            recode = Recoder(reader.form, _own_form(table, schema))
            saved = dataclasses.replace(saved, schema=schema)
    # A heap drops rows in the order of their ids, which must so be the order in which it got them.
    renumbers = saved.schema and saved.schema.heaped and not (reader.in_order or saved.tasks)
    if renumbers:
        saved = dataclasses.replace(saved, runs=[(saved.counters.floor, reader.rows)])

    def chunks() -> Iterator[Chunk]:
        next_id = saved.counters.floor
        for records, arena in reader.chunks(progress, recode.working_bytes if recode else 0):
            if not (records := reader.without_finished(records)):
                continue
            if recode:
                into = _native.Arena()
                records, arena = recode(records, arena, into), into
            if recode and renumbers:
                next_id += give_ids(records, recode.target_bytes, next_id)
            yield records, arena

    with progress_bar("Loading", reader.records_size) as progress:
        return table.restore(saved, chunks)


def save(table: WholeTable, folder: Path, metadata: object = None) -> None:
    check_metadata(metadata)
    with folders.replacing(folder) as stream:
        write(table, stream, metadata)


def load(table: WholeTable, folder: Path) -> Any:
    """Returns the snapshot's metadata."""
    with folders.opened(folder) as reader:
        read(table, reader)
        return reader.metadata
