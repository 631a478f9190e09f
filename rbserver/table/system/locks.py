"""File locks, which the kernel releases when their holder dies."""

import contextlib
import os
import struct
from pathlib import Path

from rbserver.errors import StorageError
from rbserver.table.system.descriptors import Descriptor
from rbserver.table.system.files import file_system, make_folder
from rbserver.table.system.forks import no_fork, watch_forks
from rbserver.table.system.host import IS_WINDOWS

if not IS_WINDOWS:
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")
_NETWORK_FILE_SYSTEMS = frozenset(
    [
        "9p",
        "afs",
        "beegfs",
        "blobfuse",
        "blobfuse2",
        "ceph",
        "ceph-fuse",
        "cifs",
        "daos",
        "davfs",
        "fuse",  # With no name of its own, which is how several network ones mount.
        "gcsfuse",
        "gfs2",
        "glusterfs",
        "gpfs",
        "juicefs",
        "lustre",
        "mountpoint-s3",
        "nfs",
        "nfs4",
        "ocfs2",
        "panfs",
        "pvfs2",
        "rclone",
        "s3fs",
        "smb3",
        "smbfs",
        "sshfs",
        "vboxsf",
        "virtiofs",
        "wekafs",
    ]
)


class Lock(Descriptor):
    """A descriptor to hold locks on. The kernel drops them when this process dies.

    A forked child would keep them alive, so it closes its copy.
    """

    def __init__(self, path: str | Path, flags: int) -> None:
        with no_fork:
            super().__init__(path, flags)
            watch_forks(self)

    def after_fork(self) -> None:
        self.close()

    def release(self) -> None:
        """Unlock a folder now. Closing would leave that to a child that has only just forked."""
        if self.fd >= 0:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        self.close()

    def take_whole(self, *, wait: bool = False) -> bool:
        try:
            lock_file(self.fd, wait=wait)
        except BlockingIOError:
            return False
        return True

    def take_byte(self, byte: int) -> bool:
        try:
            fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True


def any_byte_locked(file: Descriptor, first: int = 0, count: int = 0) -> bool:
    """A `count` of 0 reaches to the end."""
    reply = fcntl.fcntl(file.fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, first, count, 0))
    return bool(_FLOCK.unpack(reply)[0] != fcntl.F_UNLCK)


def lock_file(fd: int, *, wait: bool) -> None:
    """Until it is closed. Windows needs none: it lets nobody delete a file that is open."""
    if not IS_WINDOWS:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def lock_folder(folder: Path) -> tuple[Lock | None, list[Path]]:
    """As `make_folder`, and lock it. No lock means that somebody else has it."""
    while True:
        _refuse_network(next(path for path in (folder, *folder.parents) if path.exists()))
        made = make_folder(folder)
        with contextlib.suppress(FileNotFoundError):  # Its last owner may be removing it.
            lock = Lock(folder, os.O_RDONLY | os.O_DIRECTORY)
            if not lock.take_whole():
                return None, []
            if lock.is_at(folder):
                return lock, made


def is_locked(folder: Path) -> bool:
    """As far as this process can see, without taking the lock."""
    with contextlib.suppress(OSError):
        found = folder.stat()
        device = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}"
        return f" {device}:{found.st_ino} " in Path("/proc/locks").read_text()
    return False


def _refuse_network(folder: Path) -> None:
    kind = file_system(Descriptor(folder, os.O_PATH))
    if kind.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS:
        doubt = "an unnamed FUSE mount, so perhaps " * (kind == "fuse")
        raise StorageError(
            f"{str(folder)!r} is on {doubt}a network file system ({kind}), where a live table's "
            "locks and mappings cannot be trusted. Keep the table on a local disk; snapshots may "
            "go there."
        )
