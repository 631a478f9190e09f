"""Open files and sockets: closing them, keeping them from children, and having enough."""

import contextlib
import os
import socket
import stat
import struct
from pathlib import Path

from rbserver.table.system.failures import explained
from rbserver.table.system.forks import watch_forks
from rbserver.table.system.host import IS_WINDOWS

if not IS_WINDOWS:
    import resource

_TCP_INFO = struct.Struct("128xQ")  # As far as tcpi_bytes_received.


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


class NotInherited:
    """Somebody else's descriptor, of which a forked child must not keep a copy alive."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._file: os.stat_result | None = None
        with contextlib.suppress(OSError):  # Its owner may close it at any time.
            self._file = os.fstat(fd)
            if stat.S_ISSOCK(self._file.st_mode):
                watch_forks(self)

    def is_open(self) -> bool:
        with contextlib.suppress(OSError):
            return self._file is not None and os.path.samestat(os.fstat(self.fd), self._file)
        return False

    def after_fork(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_open():
                nothing = Descriptor(os.devnull, os.O_RDWR)
                os.dup2(nothing.fd, self.fd, inheritable=False)


def bytes_received(connection: socket.socket) -> int:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return int(_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))[0])


def raise_file_limit() -> int:
    """A server with many clients needs more descriptors than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft := max(soft, min(hard, 65_536)), hard))
    return soft


def require_descriptors(action: str) -> None:
    """For a ZeroMQ context and a connection. Short of any, it aborts, or fails without a word."""
    with explained(action), contextlib.ExitStack() as opened:
        for _ in range(10):
            opened.callback(Descriptor(os.devnull, os.O_PATH).close)
