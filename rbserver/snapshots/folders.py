"""A snapshot's folder. It holds one file, so that one rename replaces it on any file system."""

import contextlib
import io
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from rbserver.errors import FormatError
from rbserver.snapshots.format import MAGIC, Reader
from rbserver.snapshots.numbering import FILE
from rbserver.table import system

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PARTIAL = ".partial-"
_WRITE_BACK_BYTES = 16 << 20


def holds_snapshot(folder: Path) -> bool:
    if not (folder / FILE).is_file():
        return False
    with (folder / FILE).open("rb") as file:
        return MAGIC.startswith(file.read(len(MAGIC)))


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Reader]:
    with system.explained(f"read the snapshot in {str(folder)!r}"):
        folder.stat()
        if not (folder / FILE).is_file():
            raise FormatError(
                f"{str(folder)!r} is not a snapshot: it has no {FILE}. Give the path that "
                "dumps() or `rbserver save` was given."
            )
        with (folder / FILE).open("rb") as file:
            yield Reader(file, repr(str(folder / FILE)))


class _EagerFile(io.FileIO):
    """Starts writing to the disk as it goes, so that little is left for the final sync."""

    _started = 0

    def write(self, data: "ReadableBuffer", /) -> int:
        written = super().write(data)
        if (end := self.tell()) - self._started >= _WRITE_BACK_BYTES:
            system.start_write_back(self.fileno(), self._started, end - self._started)
            self._started = end
        return written


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[BinaryIO]:
    """A stream that becomes the folder's snapshot if the block ends well, and else vanishes."""
    with system.explained(f"save a snapshot in {str(folder)!r}"):
        made = system.make_folder(folder)
        names = os.listdir(folder)
        if not holds_snapshot(folder) and not all(name.startswith(_PARTIAL) for name in names):
            raise FormatError(
                f"{str(folder)!r} is not a snapshot, and is not empty. Choose another path."
            )
        for name in names:
            if name.startswith(_PARTIAL):
                _remove_if_abandoned(folder / name)
        partial = folder / (_PARTIAL + secrets.token_hex(8))
        try:
            with io.BufferedWriter(_EagerFile(partial, "x")) as stream:
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    system.lock_file(stream.fileno(), wait=True)
                yield stream
                stream.flush()
                os.fsync(stream)
                if not system.IS_LINUX:  # Windows renames no open file.
                    stream.close()
                partial.replace(folder / FILE)
        except BaseException:
            partial.unlink(missing_ok=True)
            system.remove_if_empty(made)
            raise
        for changed in (folder, *(path.parent for path in made)):
            system.sync_folder(changed)


def _remove_if_abandoned(partial: Path) -> None:
    """A save in progress holds a lock on its file by the time that has any bytes."""
    with contextlib.suppress(OSError), partial.open("r+b") as file:
        if os.fstat(file.fileno()).st_size:
            system.lock_file(file.fileno(), wait=False)
            file.close()
            partial.unlink()
