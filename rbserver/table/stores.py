"""Where a table's bytes live: in private memory, or in a folder."""

import contextlib
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rbserver.errors import Closed, FormatError, StorageError
from rbserver.table import _native, meters, system
from rbserver.table.fields import native_columns
from rbserver.table.header import CLIENTS, CONTROL, HEADER_BYTES, PAGE, Header, slot_bytes
from rbserver.table.schema import MAX_FILE_BYTES, Schema
from rbserver.table.settings import ON_FULL
from rbserver.table.system import Descriptor, Lock

TEMPORARY_PREFIX = ".tmp-"
RECEIPTS = "receipts"
_GROWTH_BYTES = 64 << 20
_SPARED_BYTES = 128 << 20  # Of memory, so that a full table leaves its process enough to say so.


class Membership(NamedTuple):
    number: int
    probe_fd: int
    descriptors: object  # Holds the number for as long as it is referenced.


class Store(Protocol):
    header: Header
    header_memory: memoryview

    @property
    def on_disk(self) -> bool: ...

    def identity(self) -> bytes: ...

    def read_schema(self) -> Schema | None: ...

    def publish_schema(self, schema: Schema) -> Schema:
        """Fix the schema unless somebody has, and return whichever is in force."""

    def map_data(self, schema: Schema) -> memoryview: ...

    def data_file(self, schema: Schema) -> Descriptor | None: ...

    def room(self) -> tuple[int, str]:
        """The bytes that a lazy table may yet take, and what has no more."""

    def join(self) -> Membership: ...

    def attached(self, used: int) -> list[int]:
        """Those of the first `used` client numbers whose holders are alive."""

    def seal(self) -> None:
        """If no client is attached, make the table safe across a restart of the machine."""


def new_kernel(store: Store) -> _native.Kernel:
    memory, header = store.header_memory, store.header
    name = "tasks" if header.tasks else "keep" if header.keep else header.on_full
    kind = (None, *ON_FULL, "keep", "tasks").index(name)
    return _native.Kernel(CONTROL.of(memory), CLIENTS.of(memory), header.slots, kind)


def read_meters(store: Store, kernel: _native.Kernel, schema: Schema | None) -> meters.Figures:
    size = store.header.data_bytes(schema) if schema else 0
    if schema and store.header.lazy:
        size = store.header.first_bytes(schema) + kernel.backed_bytes()
    clients = store.attached(min(kernel.clients_used, _native.MAX_CLIENTS))
    return meters.reading(store.header, store.header_memory, kernel, size, clients)


def map_rows(kernel: _native.Kernel, store: Store, schema: Schema) -> None:
    if kernel.is_mapped:
        return
    data, header = store.map_data(schema), store.header
    storage = header.storage(schema)
    starts = header.ring_ends(storage)
    kernel.on_disk = store.on_disk
    if header.lazy:
        file = store.data_file(schema)
        kernel.be_lazy(data, file.fd if file else -1, file)
    if header.tasks:
        kernel.have_tasks(len(header.tasks), header.attempts, schema.late_bits())
    rings: list[Any] = [
        (data[start:], *ring) for start, ring in zip(starts, storage.rings, strict=False)
    ]
    kernel.map(
        header.sections["slots"].of(data),
        header.sections["links"].of(data),
        header.sections["priorities"].of(data) if header.priorities else None,
        header.sections["tasks" if header.tasks else "verdicts"].of(data)
        if header.on_full
        else None,
        slot_bytes(storage.schema),
        native_columns(storage.columns.fields),
        rings[: len(storage.cameras)],
        rings[len(storage.cameras) :],
        *(header.priorities or (0.0, 0.0)),
        header.score_in(schema),
    )


def grow(kernel: _native.Kernel, store: Store) -> None:
    """Give a lazy table the memory that a call has asked for, and some more."""
    wanted, (free, place) = kernel.wanted_bytes(), store.room()
    error = kernel.grant(min((free - wanted) // 4, _GROWTH_BYTES))
    if error or wanted > free:
        why = os.strerror(error) if error else f"{place} has {free:,} free"
        raise StorageError(
            f"The table needs {wanted:,} more bytes to grow, but cannot have them: {why}. It keeps "
            "its rows. Free some room, or load a snapshot of it into a table of a lower capacity."
        )


def _free_memory() -> tuple[int, str]:
    return max(system.free_memory() - _SPARED_BYTES, 0), "memory"


def _no_room(header: Header, schema: Schema, free: int, place: str, advice: str) -> StorageError:
    may_be_lazy = not (header.lazy or header.on_full or header.keep)
    return StorageError(
        f"A capacity of {header.capacity:,} rows of {schema.row_bytes:,} bytes needs "
        f"{header.first_bytes(schema):,} bytes, but {place} has {free:,} free. "
        f"Lower the capacity, or {advice}."
        + ' With reserve="lazy", a table takes room only as it fills.'
        * may_be_lazy
    )


def _check_memory(header: Header, schema: Schema, freed: int = 0) -> None:
    if header.first_bytes(schema) > (free := system.free_memory() + freed):
        advice = "raise the memory limit, or keep the table on a disk with path= or --dir"
        raise _no_room(header, schema, free, "memory", advice)


def check_room(
    path: Path, folder: Descriptor, header: Header, schema: Schema, freed: int = 0
) -> None:
    """Refuse a table that would not fit in `folder`, even once `freed` bytes are deleted."""
    in_memory = system.file_system(folder) == "tmpfs"
    if header.first_bytes(schema) > (free := system.free_space(folder) + freed):
        advice = "free some space there"
        if in_memory:
            advice = (
                "enlarge that file system (docker run --shm-size, or mount -o remount,size=), "
                "or keep the table on a disk with --dir or path="
            )
        raise _no_room(header, schema, free, repr(str(path)), advice)
    if in_memory:
        _check_memory(header, schema, freed)


class MemoryStore:
    def __init__(self, header: Header) -> None:
        self.header, self.on_disk = header, False
        self.header_memory = system.map_memory(HEADER_BYTES)
        self._contents: tuple[Schema, memoryview] | None = None
        self._first_write = threading.Lock()

    def identity(self) -> bytes:
        return f"{os.getpid()} {id(self)}".encode()

    def read_schema(self) -> Schema | None:
        return self._contents[0] if self._contents else None

    def publish_schema(self, schema: Schema) -> Schema:
        with self._first_write, system.explained("allocate the table"):
            if self._contents is None:
                _check_memory(self.header, schema)
                self._contents = schema, system.map_memory(self.header.data_bytes(schema))
            return self._contents[0]

    def map_data(self, schema: Schema) -> memoryview:
        if self._contents is None:  # It stands in for a store that another thread has let go.
            raise Closed("This table was closed during the call. Connect again.")
        return self._contents[1]

    def data_file(self, schema: Schema) -> None:
        return None

    def room(self) -> tuple[int, str]:
        return _free_memory()

    def join(self) -> Membership:
        return Membership(0, -1, None)

    def attached(self, used: int) -> list[int]:
        return [0]

    def seal(self) -> None:
        """Nothing here outlasts the process."""


def publish_file(folder: Descriptor, name: str, contents: bytes) -> None:
    """Make a file appear whole, unless it exists. Of racing callers, exactly one succeeds."""
    temporary = TEMPORARY_PREFIX + secrets.token_hex(8)
    file = Descriptor(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder)
    try:
        with open(file.fd, "wb", closefd=False) as stream:
            stream.write(contents)
        os.fsync(file.fd)
        with contextlib.suppress(FileExistsError):
            os.link(temporary, name, src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
    finally:
        os.unlink(temporary, dir_fd=folder.fd)


class FileStore:
    """A folder with `header`, and from the first write on, `schema` and `data`."""

    def __init__(self, folder: Path, held: Sequence[str] = ()) -> None:
        """`held` are paths to open in place of the folder, and then of `header` and `data`."""
        self.path = folder
        with system.explained(f"open the table in {str(folder)!r}"):
            self._folder = Descriptor(held[0] if held else folder, os.O_RDONLY | os.O_DIRECTORY)
            self._file = Descriptor(held[1] if held[1:] else "header", os.O_RDWR, self._folder)
            self._held_data = Descriptor(held[2], os.O_RDWR) if held[2:] else None
            size = os.fstat(self._file.fd).st_size
            self.header = Header.decode(
                os.pread(self._file.fd, PAGE, 0), size, self._name("header")
            )
            self.header_memory = system.map_memory(HEADER_BYTES, self._file)
        self.words = new_kernel(self)  # For the control words; it never joins.
        self._data: Callable[[], Any] = lambda: None  # Attachments to one store share a mapping.

    def _name(self, file: str) -> str:
        return repr(str(self.path / file))

    def identity(self) -> bytes:
        """That which a server gives remote clients, if one has; or else that of the files."""
        with contextlib.suppress(OSError):
            file = Descriptor(RECEIPTS, os.O_RDONLY, self._folder)
            return os.pread(file.fd, 16, 16)
        return repr([os.fstat(file.fd).st_ino for file in (self._file, self._folder)]).encode()

    def hold(self) -> list[int]:
        """Keep the rows within reach if the files are removed. Returns descriptors for `held`."""
        if self._held_data is None:
            with system.explained(f"open {self._name('data')}"):
                self._held_data = Descriptor("data", os.O_RDWR | os.O_CREAT, self._folder)
                if schema := self.read_schema():
                    self._copy_schema(schema)
        return [self._folder.fd, self._file.fd, self._held_data.fd]

    def _copy_schema(self, schema: Schema) -> None:
        """To the end of the header, which a server has open before there is any schema file."""
        os.pwrite(self._file.fd, schema.encode(), HEADER_BYTES)

    @property
    def removed(self) -> bool:
        return any(
            file and not os.fstat(file.fd).st_nlink for file in (self._file, self._held_data)
        )

    def signal_removal(self, number: int) -> None:
        system.signal_removals(self._folder, number)

    def activity(self) -> tuple[int, ...]:
        words = self.words
        counts = words.write_count, words.sample_count, words.update_count, words.stale_updates
        return words.cursor, words.floor, *counts

    def has_clients(self) -> bool:
        return system.any_byte_locked(self._file)

    def attached(self, used: int) -> list[int]:
        return [number for number in range(used) if system.any_byte_locked(self._file, number, 1)]

    @functools.cached_property
    def on_disk(self) -> bool:
        return system.file_system(self._file) != "tmpfs"

    @property
    def interrupted(self) -> bool:
        """Whether the table was open when its machine went down, or when it was copied here."""
        return self.words.opened >> 32 not in (0, system.boot_tag())

    def mark_open(self) -> None:
        """Put this boot's tag on the disk, before any row can get there half-written."""
        while True:
            before = self.words.opened
            if self.words.swap_opened(before, system.boot_tag() << 32 | (before + 1) % 2**32):
                break
        os.fdatasync(self._file.fd)

    def seal(self) -> None:
        before = self.words.opened  # A client that joins from now on changes it.
        if not before or self.interrupted or self.words.closed or self.has_clients():
            return
        with system.explained(f"sync the table in {str(self.path)!r}"):
            for name in ("data", "header", "."):
                with contextlib.suppress(FileNotFoundError):
                    file = Descriptor(name, os.O_RDONLY, self._folder)
                    os.fsync(file.fd)
            self.words.swap_opened(before, 0)
            os.fdatasync(self._file.fd)

    def audit(self, *, repair: bool) -> list[int]:
        """How many slots hold a row, are held by a writer, and contradict the rest of the table."""
        kernel, schema = new_kernel(self), self.read_schema()
        if schema and (repair or self.words.reserved):
            map_rows(kernel, self, schema)
        return kernel.audit(repair)

    def read_schema(self) -> Schema | None:
        expected = self.words.reserved
        with system.explained(f"read {self._name('schema')}"):
            try:
                file, start = Descriptor("schema", os.O_RDONLY, self._folder), 0
            except FileNotFoundError:
                if not expected:
                    return None
                file, start = self._file, HEADER_BYTES
                if not self._held_data or os.fstat(file.fd).st_size == start:
                    raise self._lost("schema", "missing") from None
            size = min(os.fstat(file.fd).st_size - start, MAX_FILE_BYTES)
            return Schema.decode(os.pread(file.fd, size, start), self._name("schema"))

    def _lost(self, file: str, problem: str) -> FormatError:
        return FormatError(f"{self._name(file)} is {problem}. Restore it, or start a new table.")

    def publish_schema(self, schema: Schema) -> Schema:
        with system.explained(f"write {self._name('schema')}"):
            try:
                check_room(self.path, self._folder, self.header, schema)
            except StorageError:
                if self.read_schema() is None:  # Or else a racing writer has just taken the room.
                    raise
            else:
                publish_file(self._folder, "schema", schema.encode())
        return self.read_schema() or schema

    def open_data(self, schema: Schema) -> Descriptor:
        """Open the data file, giving it its full size if nobody has yet."""
        needed = self.header.data_bytes(schema)
        with system.explained(f"reserve {needed:,} bytes for {self._name('data')}"):
            if not self.words.reserved:
                self._copy_schema(schema)
                file = Descriptor("data", os.O_RDWR | os.O_CREAT, self._folder)
                if self.header.lazy:
                    system.reserve_parts(file, needed, self.header.first_parts(schema))
                else:
                    system.reserve(file, needed)
                self.words.reserved = 1
                return file
            try:
                file = self._held_data or Descriptor("data", os.O_RDWR, self._folder)
            except FileNotFoundError:
                raise self._lost("data", "missing") from None
        size = os.fstat(file.fd).st_size
        if size != needed:
            problem = "truncated to" if size < needed else "too long for its schema, at"
            raise self._lost("data", f"{problem} {size:,} bytes, not {needed:,}")
        return file

    def data_file(self, schema: Schema) -> Descriptor:
        return self.open_data(schema)

    def room(self) -> tuple[int, str]:
        space = system.free_space(self._folder), repr(str(self.path))
        return space if self.on_disk else min(space, _free_memory())

    def map_data(self, schema: Schema) -> memoryview:
        if (mapping := self._data()) is not None:
            return memoryview(mapping)
        with system.explained(f"map {self._name('data')}"):
            data = system.map_memory(self.header.data_bytes(schema), self.open_data(schema))
        self._data = weakref.ref(data.obj)
        return data

    def join(self) -> Membership:
        with system.explained(f"attach to {str(self.path)!r}"):
            # A mapping would keep a lock alive, so the lock has a description of its own.
            lock = Lock(self._file.path, os.O_RDWR)
            for number in range(_native.MAX_CLIENTS):
                if lock.take_byte(number):
                    self.mark_open()
                    return Membership(number, self._file.fd, (lock, self._file))
        raise StorageError(
            f"The table in {str(self.path)!r} already has {_native.MAX_CLIENTS:,} clients, "
            "the most it can take. Close a handle, or share one between threads."
        )


def rows_in(store: FileStore) -> int:
    """Those of a queue with tasks are counted from its slots, which this maps."""
    if store.header.tasks and store.words.reserved and (schema := store.read_schema()):
        map_rows(store.words, store, schema)
    return store.words.length()
