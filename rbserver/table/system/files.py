"""Folders and files: making and syncing them, and what holds them."""

import contextlib
import os
from pathlib import Path

from rbserver.table.system.descriptors import Descriptor
from rbserver.table.system.host import IS_LINUX, IS_WINDOWS

if not IS_WINDOWS:
    import fcntl


def make_folder(folder: Path) -> list[Path]:
    """Make a private folder if need be. Returns the folders that were made, innermost first."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return made


def remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def sync_file(path: Path) -> None:
    opened = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(opened)
    finally:
        os.close(opened)


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        sync_file(folder)


def signal_removals(folder: Descriptor, number: int) -> None:
    """Have Linux send this process a signal whenever a file in `folder` is deleted."""
    with contextlib.suppress(OSError):  # Sandboxes may lack it.
        fcntl.fcntl(folder.fd, fcntl.F_SETSIG, number)
        fcntl.fcntl(folder.fd, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)


def start_write_back(fd: int, offset: int, size: int) -> None:
    """Linux begins writing the dirty pages that it is told are no longer needed."""
    if IS_LINUX:
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def file_system(file: Descriptor) -> str:
    """The type of the file system that holds `file`, or "" if that cannot be told."""
    with contextlib.suppress(OSError, IndexError):
        info = Path(f"/proc/self/fdinfo/{file.fd}").read_text()
        mount_id = info.split("mnt_id:")[1].split()[0]
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.startswith(f"{mount_id} "):
                return line.split(" - ")[1].split()[0]
    return ""


def free_space(folder: Descriptor) -> int:
    found = os.fstatvfs(folder.fd)
    return found.f_bavail * found.f_frsize if found.f_blocks else 2**63
