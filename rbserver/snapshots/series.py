"""A server's numbered snapshots of one table. The server runs this as a process of its own."""

import contextlib
from pathlib import Path

import xxhash

from rbserver.errors import FormatError, NewerFormat, ReplayError
from rbserver.log import log, to_standard_error
from rbserver.snapshots import folders, numbering, transfer
from rbserver.snapshots.numbering import DAMAGED
from rbserver.table import system
from rbserver.table.mapped import MappedTable
from rbserver.table.stores import FileStore

# Notes, in files beside a snapshot.
_KEEP = "keep"  # It is never rotated away.
_STATE = "state"  # Of the table that last saved or restored it.


def _state(store: FileStore) -> bytes:
    """It changes with anything that a snapshot holds. No word counts updates of priorities."""
    digest = xxhash.xxh3_128(repr((store.header, store.activity())).encode())
    if store.header.priorities and (schema := store.read_schema()):
        digest.update(store.header.sections["priorities"].of(store.map_data(schema)))
    return f"1 {digest.hexdigest()}\n".encode()


def _is_sound(snapshot: Path, *, every_byte: bool) -> bool:
    if (snapshot / DAMAGED).exists():
        return False
    try:
        with folders.opened(snapshot) as reader:
            if every_byte:
                transfer.verify(reader)
    except FormatError as error:
        _mark_damaged(snapshot, error)
        return False
    return True


def _mark_damaged(snapshot: Path, error: FormatError) -> None:
    log.warning("%s It stays until you delete it.", error)
    if not isinstance(error, NewerFormat):
        with contextlib.suppress(OSError):
            (snapshot / DAMAGED).touch()


def _note_state(snapshot: Path, state: bytes) -> None:
    with contextlib.suppress(OSError):  # At worst, the same rows are saved again.
        (snapshot / _STATE).write_bytes(state)


def _holds(snapshot: Path, state: bytes) -> bool:
    noted = (snapshot / _STATE).is_file() and (snapshot / _STATE).read_bytes() == state
    return noted and _is_sound(snapshot, every_byte=True)


def _remove_notes(snapshot: Path) -> None:
    for note in (_KEEP, DAMAGED, _STATE) if snapshot.is_dir() else ():
        (snapshot / note).unlink(missing_ok=True)


def save(store: FileStore, table: MappedTable, series: Path, keep: int) -> None:
    """A save that was cut short left its number free, so the next one clears up after it."""
    earlier = [old for old in numbering.complete(series) if _is_sound(old, every_byte=False)]
    state = _state(store)
    if earlier and _holds(earlier[-1], state):
        return
    store.words.snapshot_number = number = numbering.newest_number(series) + 1
    _remove_notes(newest := series / f"{number:06}")
    transfer.save(table, newest)
    if _state(store) == state:
        _note_state(newest, state)
    rotating = [old for old in earlier if not any((old / n).exists() for n in (_KEEP, DAMAGED))]
    for old in rotating[: max(len(rotating) + 1 - keep, 0)]:
        (old / numbering.FILE).unlink(missing_ok=True)
        _remove_notes(old)
        system.remove_if_empty([old])


def restore(store: FileStore, table: MappedTable, series: Path) -> None:
    """Load the newest snapshot that is whole, if there are any."""
    candidates = numbering.complete(series)
    store.words.snapshot_number = numbering.newest_number(series)
    while candidates:
        newest = candidates.pop()
        try:
            with folders.opened(newest) as reader:
                transfer.read(table, reader)
        except FormatError as error:
            if not candidates or isinstance(error, NewerFormat):
                raise
            _mark_damaged(newest, error)
            continue
        news = f"restored {str(newest)!r}, with {reader.rows:,} rows"
        if (held := table.counter("length")) < reader.rows:
            (newest / _KEEP).touch()
            system.sync_folder(newest)
            news = (
                f"restored only the newest {held:,} of the {reader.rows:,} rows in "
                f"{str(newest)!r}, since no more fit. That snapshot stays until you delete it; "
                "for all of its rows, serve with its settings and use `rbserver load`."
            )
        (newest / DAMAGED).unlink(missing_ok=True)
        _note_state(newest, _state(store))
        log.warning(news)
        return


def main(action: str, table_folder: str, series: str, keep: str, *held: str) -> int:
    to_standard_error(routine=False)
    try:
        store = FileStore(Path(table_folder), [f"/proc/self/fd/{fd}" for fd in held])
        with (
            system.explained(f"use the snapshots in {series!r}"),
            contextlib.closing(MappedTable(store, served=True)) as table,
        ):
            if action == "save":
                save(store, table, Path(series), int(keep))
            else:
                restore(store, table, Path(series))
    except ReplayError as error:
        print(error)
        return 1
    return 0
