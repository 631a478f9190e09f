"""A server's numbered snapshots of one table. The server runs this as a process of its own."""

import contextlib
import re
import sys
from pathlib import Path

from rbserver.errors import FormatError, ReplayError
from rbserver.snapshots import folders, transfer
from rbserver.table import system
from rbserver.table.mapped import MappedTable
from rbserver.table.stores import FileStore


def _complete(series: Path) -> list[Path]:
    """Oldest first."""
    numbered = [path for path in series.glob("*") if re.fullmatch(r"[0-9]{6,}", path.name)]
    complete = [path for path in numbered if (path / folders.FILE).is_file()]
    return sorted(complete, key=lambda path: int(path.name))


def save(table: MappedTable, series: Path, keep: int) -> None:
    """A save that was cut short left its number free, so the next one clears up after it."""
    earlier = _complete(series)
    transfer.save(table, series / f"{int(earlier[-1].name) + 1 if earlier else 1:06}")
    for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
        (old / folders.FILE).unlink(missing_ok=True)
        system.remove_if_empty([old])


def restore(table: MappedTable, series: Path) -> None:
    """Load the newest snapshot that is whole, if there are any."""
    candidates = _complete(series)
    while candidates:
        newest = candidates.pop()
        try:
            transfer.load(table, newest)
        except FormatError as error:
            if not candidates or "Upgrade" in str(error):
                raise
            print(f"rbserver: {error}", file=sys.stderr)
        else:
            print(f"rbserver: restored {str(newest)!r}", file=sys.stderr)
            return


def main(action: str, table_folder: str, series: str, keep: str) -> int:
    try:
        with (
            system.explained(f"use the snapshots in {series!r}"),
            contextlib.closing(MappedTable(FileStore(Path(table_folder)), served=True)) as table,
        ):
            if action == "save":
                save(table, Path(series), int(keep))
            else:
                restore(table, Path(series))
    except ReplayError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
