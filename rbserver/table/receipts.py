"""The file in which a server records how far each remote writer has got. See docs/format.md."""

import os
import secrets
import struct
import threading
import time
from pathlib import Path

from rbserver.errors import FormatError, StorageError
from rbserver.table import _native, system
from rbserver.table.stores import RECEIPTS, publish_file

MAGIC = b"RBRECPTS"
VERSION = 1
NAME_BYTES = 16
_PREFIX = struct.Struct("<8sQ16s")  # Magic, version and the table's identity.
_OWNER = struct.Struct("<16sQ")  # The writer's name, and when it last came (0 if free).
_SIZE = _native.RECEIPT_BYTES
_FILE_BYTES = (1 + _native.MAX_RECEIPTS) * _SIZE


class Receipts:
    """Only the table's owner uses it. When it is full, the longest absent writer is forgotten."""

    def __init__(self, folder: Path) -> None:
        name = repr(str(folder / RECEIPTS))
        with system.explained(f"keep receipts in {name}"):
            opened = system.Descriptor(folder, os.O_RDONLY | os.O_DIRECTORY)
            if not (folder / RECEIPTS).exists():
                prefix = _PREFIX.pack(MAGIC, VERSION, secrets.token_bytes(16))
                publish_file(opened, RECEIPTS, prefix.ljust(_FILE_BYTES, b"\0"))
            file = system.Descriptor(RECEIPTS, os.O_RDWR, opened)
            magic, version, self.identity = _PREFIX.unpack(
                os.pread(file.fd, _PREFIX.size, 0).ljust(_PREFIX.size)
            )
            if (magic, version, os.fstat(file.fd).st_size) != (MAGIC, VERSION, _FILE_BYTES):
                raise FormatError(
                    f"{name} is damaged or from a newer release. Upgrade rbserver, or delete that "
                    "file; remote clients must then connect again."
                )
            self._memory = system.map_memory(_FILE_BYTES, file)
        owners = (_OWNER.unpack_from(self._record(n)) for n in range(_native.MAX_RECEIPTS))
        known = sorted((came, writer, n) for n, (writer, came) in enumerate(owners) if came)
        self._numbers = {writer: number for _, writer, number in known}  # Oldest first.
        self._free = sorted(set(range(_native.MAX_RECEIPTS)) - set(self._numbers.values()))[::-1]
        self._in_use: set[bytes] = set()
        self._lock = threading.Lock()

    def _record(self, number: int) -> memoryview:
        return self._memory[(1 + number) * _SIZE :][:_SIZE]

    def __contains__(self, writer: bytes) -> bool:
        return writer in self._numbers

    def take(self, writer: bytes) -> _native.Receipt:
        with self._lock:
            number = self._numbers.pop(writer, None)
            if number is None:
                number = self._free.pop() if self._free else self._forget_oldest()
                self._record(number)[:NAME_BYTES] = bytes(NAME_BYTES)
                self._record(number)[:] = bytes(_SIZE)
            _OWNER.pack_into(self._record(number), 0, writer, time.time_ns())
            self._numbers[writer] = number
            self._in_use.add(writer)
            return _native.Receipt(self._record(number), number)

    def _forget_oldest(self) -> int:
        for writer in self._numbers:
            if writer not in self._in_use:
                return self._numbers.pop(writer)
        raise StorageError("The table has too many remote clients. Close some.")

    def put_back(self, writer: bytes, *, forget: bool) -> None:
        with self._lock:
            self._in_use.discard(writer)
            if (number := self._numbers.pop(writer, None)) is None:
                return
            if forget:
                _OWNER.pack_into(self._record(number), 0, b"", 0)
                self._free.append(number)
            else:
                self._numbers[writer] = number
