"""How much memory there is."""

import contextlib
import os
from pathlib import Path

from rbserver.table.system.host import IS_LINUX

if not IS_LINUX:
    import psutil

# For cgroup v2 and v1: the controller, the limit's file, and the counts of memory that must stay.
_CGROUPS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def total_memory() -> int:
    if not IS_LINUX:
        return int(psutil.virtual_memory().total)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without the OOM killer, within any cgroup's limit."""
    if not IS_LINUX:
        return int(psutil.virtual_memory().available + psutil.swap_memory().free)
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
