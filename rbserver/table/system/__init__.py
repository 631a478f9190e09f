"""What the Python side needs of the system.

It imports anywhere. What resident tables and their snapshots call also runs anywhere.
"""

from rbserver.table.system.descriptors import (
    Descriptor,
    NotInherited,
    bytes_received,
    raise_file_limit,
    require_descriptors,
)
from rbserver.table.system.failures import explained, memory_explained
from rbserver.table.system.files import (
    file_system,
    free_space,
    make_folder,
    remove_if_empty,
    signal_removals,
    start_write_back,
    sync_file,
    sync_folder,
)
from rbserver.table.system.forks import fork_count, watch_forks
from rbserver.table.system.host import IS_LINUX, boot_tag, machine, require_kernels
from rbserver.table.system.locks import Lock, any_byte_locked, is_locked, lock_file, lock_folder
from rbserver.table.system.mappings import map_memory, reserve, reserve_parts
from rbserver.table.system.memory import free_memory, total_memory

__all__ = [
    "IS_LINUX",
    "Descriptor",
    "Lock",
    "NotInherited",
    "any_byte_locked",
    "boot_tag",
    "bytes_received",
    "explained",
    "file_system",
    "fork_count",
    "free_memory",
    "free_space",
    "is_locked",
    "lock_file",
    "lock_folder",
    "machine",
    "make_folder",
    "map_memory",
    "memory_explained",
    "raise_file_limit",
    "remove_if_empty",
    "require_descriptors",
    "require_kernels",
    "reserve",
    "reserve_parts",
    "signal_removals",
    "start_write_back",
    "sync_file",
    "sync_folder",
    "total_memory",
    "watch_forks",
]
