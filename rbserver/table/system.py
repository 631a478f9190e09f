"""What the Python side needs of Linux: locks, forks, mappings and free space."""

import contextlib
import errno
import fcntl
import functools
import os
import resource
import signal
import socket
import stat
import struct
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from rbserver.errors import ReplayError, StorageError, out_of_memory
from rbserver.table import _native

_FLOCK = struct.Struct("hhqqi4x")
_TCP_INFO = struct.Struct("128xQ")  # As far as tcpi_bytes_received.
_HUGE_PAGES_S = 10.0  # Then the rest of a table keeps small pages, so that nobody times out.
_ONE_PAGE_CACHE = ("ext4", "xfs")  # Where writes and mappings are known to share their pages.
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


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Called in the child. It must not raise or wait."""


_fork_aware: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()
_no_fork = threading.RLock()
forks = 0  # How many times this process and its ancestors have forked.


def watch_forks(watcher: ForkAware) -> None:
    with _no_fork:
        _fork_aware[id(watcher)] = watcher


def _before_fork() -> None:
    global forks
    _no_fork.acquire()
    forks += 1


def _in_child() -> None:
    _no_fork.release()
    for watcher in list(_fork_aware.values()):
        watcher.after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_no_fork.release, after_in_child=_in_child)


class Descriptor:
    """An open file that closes when dropped."""

    fd = -1

    def __init__(self, path: str | Path, flags: int, folder: "Descriptor | None" = None) -> None:
        # Without O_NONBLOCK, a pipe in a file's place would hang the open.
        self.fd = os.open(path, flags | os.O_NONBLOCK, 0o600, dir_fd=folder.fd if folder else None)

    @property
    def path(self) -> str:
        """A short path to this very file, wherever it has moved."""
        return f"/proc/self/fd/{self.fd}"

    def is_at(self, path: Path) -> bool:
        """Whether `path` still names this file."""
        try:
            return os.path.samestat(os.fstat(self.fd), path.stat())
        except OSError:
            return False

    def close(self, _close: object = os.close) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0 and callable(_close):  # Bound early: `os` may be gone at interpreter exit.
            _close(fd)

    __del__ = close


class Lock(Descriptor):
    """A descriptor to hold locks on. The kernel drops them when this process dies.

    A forked child would keep them alive, so it closes its copy.
    """

    def __init__(self, path: str | Path, flags: int) -> None:
        with _no_fork:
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
            fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def take_byte(self, byte: int) -> bool:
        try:
            fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True


class NotInherited:
    """Somebody else's descriptor, of which a forked child must not keep a copy alive."""

    def __init__(self, fd: int) -> None:
        with contextlib.suppress(OSError):  # Its owner may close it at any time.
            self._fd, self._file = fd, os.fstat(fd)
            if stat.S_ISSOCK(self._file.st_mode):
                watch_forks(self)

    def after_fork(self) -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self._file):
                nothing = Descriptor(os.devnull, os.O_RDWR)
                os.dup2(nothing.fd, self._fd, inheritable=False)


def any_byte_locked(file: Descriptor, first: int = 0, count: int = 0) -> bool:
    """A `count` of 0 reaches to the end."""
    reply = fcntl.fcntl(file.fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, first, count, 0))
    return bool(_FLOCK.unpack(reply)[0] != fcntl.F_UNLCK)


def make_folder(folder: Path) -> list[Path]:
    """Make a private folder if need be. Returns the folders that were made, innermost first."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return made


def sync_file(path: Path) -> None:
    opened = Descriptor(path, os.O_RDONLY)
    os.fsync(opened.fd)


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
    os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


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


def _refuse_network(folder: Path) -> None:
    kind = file_system(Descriptor(folder, os.O_PATH))
    if kind.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS:
        doubt = "an unnamed FUSE mount, so perhaps " * (kind == "fuse")
        raise StorageError(
            f"{str(folder)!r} is on {doubt}a network file system ({kind}), where a live table's "
            "locks and mappings cannot be trusted. Keep the table on a local disk; snapshots may "
            "go there."
        )


@functools.cache
def boot_tag() -> int:
    """32 bits, never all zero, that change when the machine restarts."""
    return zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes()) or 1


def machine() -> str:
    """Equal for processes that may share a table's files."""
    return f"{boot_tag():08x} {os.uname().nodename}"


def remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def map_memory(size: int, file: Descriptor | None = None) -> memoryview:
    """Map a file, shared, or else private zeros. It is unmapped when the last view is dropped."""
    kind = file_system(file) if file else "tmpfs"
    fd = file.fd if file else -1
    return memoryview(_native.Mapping(size, fd, kind == "tmpfs", kind in _ONE_PAGE_CACHE))


def _take_huge_pages(file: Descriptor, size: int) -> None:
    """They spare every client the faults of its first lap, and most of its TLB misses."""
    deadline = time.monotonic() + _HUGE_PAGES_S
    with contextlib.suppress(OSError):
        mapping = _native.Mapping(size, file.fd, True, False)
        for offset in range(0, size, _native.HUGE_PAGE):
            if not mapping.make_huge(offset) or time.monotonic() > deadline:
                return


def reserve(file: Descriptor, size: int) -> None:
    """Give a file all its blocks now, so that a full disk is an error here and no SIGBUS later."""
    # Older kernels undo all of it at any signal, so a profiler's timer would never let it end.
    others = signal.valid_signals() - {signal.SIGINT, signal.SIGTERM}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, others)
    try:
        while (error := _native.reserve(file.fd, size)) == errno.EINTR:
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if error:
        raise OSError(error, os.strerror(error))
    if file_system(file) == "tmpfs":  # Only now: a failed fallocate would not give these back.
        _take_huge_pages(file, size)


def file_system(file: Descriptor) -> str:
    """The type of the file system that holds `file`, or "" if that cannot be told."""
    with contextlib.suppress(OSError, IndexError):
        info = Path(f"/proc/self/fdinfo/{file.fd}").read_text()
        mount_id = info.split("mnt_id:")[1].split()[0]
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.startswith(f"{mount_id} "):
                return line.split(" - ")[1].split()[0]
    return ""


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def bytes_received(connection: socket.socket) -> int:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return int(_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))[0])


def raise_file_limit() -> int:
    """A server with many clients needs more descriptors than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft := max(soft, min(hard, 65_536)), hard))
    return soft


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


# For cgroup v2 and v1: the controller, the limit's file, and the counts of memory that must stay.
_CGROUPS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without the OOM killer, within any cgroup's limit."""
    info = _figures(root / "proc/meminfo")
    free = (info.get("MemAvailable", info["MemFree"]) + info.get("SwapFree", 0)) * 1024
    groups: dict[str, Path] = {}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), Path(path.lstrip("/")))
    for controller, limit, counts in _CGROUPS:
        own = groups.get(controller)
        for part in (own, *own.parents) if own else ():
            group = root / "sys/fs/cgroup" / controller / part
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit.
                used = _figures(group / "memory.stat")
                taken = sum(used.get(count, 0) for count in counts)
                free = min(free, int((group / limit).read_text()) - taken)
    return max(free, 0)


def require_descriptors(action: str) -> None:
    """For a ZeroMQ context and a connection. Short of any, it aborts, or fails without a word."""
    with explained(action), contextlib.ExitStack() as opened:
        for _ in range(10):
            opened.callback(Descriptor(os.devnull, os.O_PATH).close)


def free_space(folder: Descriptor) -> int:
    found = os.fstatvfs(folder.fd)
    return found.f_bavail * found.f_frsize if found.f_blocks else 2**63


_ADVICE = {
    errno.EACCES: "Check its owner and permissions.",
    errno.EMFILE: "Close some handles, or raise `ulimit -n`.",
    errno.ENOSPC: "Free some space, or choose another place.",
    errno.ENOMEM: "Lower the capacity, or raise `ulimit -v`.",
    errno.EEXIST: "A file is in the way; choose another path.",
}


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise out_of_memory() from None
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # Torch's way of saying it.
            raise
        raise out_of_memory() from None


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn the system's errors into ours. `action` completes "Cannot ..."."""
    try:
        with memory_explained():
            yield
    except ReplayError:
        raise
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the path.")
        raise StorageError(f"Cannot {action}: {error.strerror or error}. {advice}") from error
