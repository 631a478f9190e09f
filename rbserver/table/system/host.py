"""Which system and which machine this is."""

import functools
import os
import sys
import zlib
from pathlib import Path

from rbserver.errors import needs_linux
from rbserver.table import HAS_KERNELS

IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"


def require_kernels(what: str) -> None:
    if not HAS_KERNELS:
        raise needs_linux(what)


@functools.cache
def boot_tag() -> int:
    """32 bits, never all zero, that change when the machine restarts."""
    return zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes()) or 1


def machine() -> str:
    """Equal for processes that may share a table's files."""
    return f"{boot_tag():08x} {os.uname().nodename}"
