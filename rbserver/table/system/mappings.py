"""Mapping files, and giving them their blocks."""

import contextlib
import errno
import os
import signal
import time

from rbserver.table import _native
from rbserver.table.system.descriptors import Descriptor
from rbserver.table.system.files import file_system

_HUGE_PAGES_S = 10.0  # Then the rest of a table keeps small pages, so that nobody times out.
_ONE_PAGE_CACHE = ("ext4", "xfs")  # Where writes and mappings are known to share their pages.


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


def reserve_parts(file: Descriptor, size: int, parts: list[tuple[int, int]]) -> None:
    """Give a file its size, and blocks for those offsets and sizes alone."""
    os.ftruncate(file.fd, size)
    for part in parts:
        if error := _native.back(file.fd, *part):
            raise OSError(error, os.strerror(error))
