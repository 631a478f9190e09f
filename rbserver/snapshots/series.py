"""A server's numbered snapshots of one table. The server runs this as a process of its own."""

import contextlib
import sys
from pathlib import Path

from rbserver.errors import FormatError, NewerFormat, ReplayError
from rbserver.snapshots import numbering, transfer
from rbserver.table import system
from rbserver.table.mapped import MappedTable
from rbserver.table.stores import FileStore


def save(store: FileStore, table: MappedTable, series: Path, keep: int) -> None:
    """A save that was cut short left its number free, so the next one clears up after it."""
    earlier = numbering.complete(series)
    store.words.snapshot_number = number = numbering.newest_number(series) + 1
    transfer.save(table, series / f"{number:06}")
    for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
        (old / numbering.FILE).unlink(missing_ok=True)
        system.remove_if_empty([old])


def restore(store: FileStore, table: MappedTable, series: Path) -> None:
    """Load the newest snapshot that is whole, if there are any."""
    candidates = numbering.complete(series)
    store.words.snapshot_number = numbering.newest_number(series)
    while candidates:
        newest = candidates.pop()
        try:
            transfer.load(table, newest)
        except FormatError as error:
            if not candidates or isinstance(error, NewerFormat):
                raise
            print(f"rbserver: {error}", file=sys.stderr)
        else:
            print(f"rbserver: restored {str(newest)!r}", file=sys.stderr)
            return


def main(action: str, table_folder: str, series: str, keep: str) -> int:
    try:
        store = FileStore(Path(table_folder))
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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
