"""A snapshot's bytes: a prefix, the records, a manifest and a trailer. See docs/format.md."""

import io
import itertools
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash

from rbserver.errors import ArgumentError, FormatError, NewerFormat
from rbserver.table.header import Header
from rbserver.table.records import Counters, Saved, record_bytes
from rbserver.table.schema import Schema
from rbserver.table.settings import MAX_CAPACITY, Priorities
from rbserver.values import show, whole

MAGIC = b"RBSNAPSH"
VERSION = 1
CHUNK_BYTES = 1 << 20  # Stays in cache between the copy, the checksum and the write.
MAX_METADATA_BYTES = 1 << 20
_MAX_MANIFEST_BYTES = 64 << 20
_PREFIX = struct.Struct("<8sQ")  # Magic and version.
_TRAILER = struct.Struct("<QQ8s")  # The manifest's length and checksum, and the magic again.
RECORDS_OFFSET = _PREFIX.size
_MASS_OFFSET = 40


def check_metadata(metadata: object) -> None:
    try:
        size = len(json.dumps(metadata))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"metadata must be JSON ({error}). Use dicts, lists, strings and Python numbers."
        ) from None
    if size > MAX_METADATA_BYTES:
        raise ArgumentError(
            f"metadata takes {size:,} bytes, and {MAX_METADATA_BYTES:,} is the most. "
            "Save the large part beside the snapshot, and name it here."
        )


def masses_are_valid(records: memoryview, record_size: int) -> bool:
    masses = np.ndarray(len(records) // record_size, "<u4", records, _MASS_OFFSET, (record_size,))
    return int(masses.max()) < 0x7F800000  # Neither negative, inf nor NaN.


class Writer:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._checksum = xxhash.xxh3_64()
        self._bytes = 0
        stream.write(_PREFIX.pack(MAGIC, VERSION))

    def add(self, records: memoryview) -> None:
        self._checksum.update(records)
        self._stream.write(records)
        self._bytes += len(records)

    def finish(
        self, header: Header, schema: Schema | None, counters: Counters, metadata: object
    ) -> None:
        rows = self._bytes // record_bytes(schema)  # A queue may hold more than its capacity.
        manifest = {
            "requires": [],
            "capacity": max(header.capacity, rows),
            "priorities": header.priorities._asdict() if header.priorities else None,
            "schema": json.loads(schema.encode()) if schema else None,
            "rows": rows,
            "checksum": self._checksum.hexdigest(),
            "counters": counters._asdict(),
            "metadata": metadata,
        }
        text = json.dumps(manifest).encode()
        self._stream.write(text + _TRAILER.pack(len(text), xxhash.xxh3_64_intdigest(text), MAGIC))


class Reader:
    """Constructing one checks the manifest; `verify` checks the rest."""

    def __init__(self, stream: BinaryIO, source: str) -> None:
        self._stream = stream
        self._source = source
        self.size = stream.seek(0, io.SEEK_END)
        text = self._manifest_text()
        try:
            self._parse(json.loads(text))
        except FormatError:
            raise
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise self._damaged(f"damaged ({show(error)})") from None
        self.records_size = self.rows * record_bytes(self.schema)
        self._order = [(0, self.rows)]  # Runs of records, by their place in the file.
        if self.size != _PREFIX.size + self.records_size + len(text) + _TRAILER.size:
            raise self._damaged("damaged: its size does not match its rows")

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self._source} is {problem}. Use another snapshot.")

    def _newer(self, what: str) -> FormatError:
        return NewerFormat(
            f"{self._source} has {what}, which this release lacks. Upgrade rbserver."
        )

    def _read(self, offset: int, size: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(size)

    def _manifest_text(self) -> bytes:
        prefix = self._read(0, _PREFIX.size)
        if not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise FormatError(f"{self._source} is not an rbserver snapshot. Check the path.")
        room = self.size - _PREFIX.size - _TRAILER.size
        if room < 0:
            raise self._damaged("truncated")
        if (version := _PREFIX.unpack(prefix)[1]) != VERSION:
            raise self._newer(f"snapshot version {version}")
        trailer = self._read(_PREFIX.size + room, _TRAILER.size)
        length, checksum, magic = _TRAILER.unpack(trailer.ljust(_TRAILER.size))
        if magic != MAGIC or length > min(room, _MAX_MANIFEST_BYTES):
            raise self._damaged("truncated or damaged")
        text = self._read(_PREFIX.size + room - length, length)
        if xxhash.xxh3_64_intdigest(text) != checksum:
            raise self._damaged("damaged: its manifest's checksum is wrong")
        return text

    def _parse(self, manifest: Any) -> None:
        for feature in manifest["requires"]:
            raise self._newer(f"the feature {show(feature)}")
        self.capacity = whole("capacity", manifest["capacity"], 1, MAX_CAPACITY)
        kept, schema, words = manifest["priorities"], manifest["schema"], manifest["counters"]
        self.priorities = None if kept is None else Priorities.checked(kept["alpha"], kept["eps"])
        self.schema = None
        if schema is not None:
            self.schema = Schema.decode(json.dumps(schema).encode(), self._source)
        self.rows = whole("rows", manifest["rows"], 0, self.capacity if self.schema else 0)
        self.counters = Counters.checked(words)
        self.metadata = manifest["metadata"]
        self._checksum = manifest["checksum"]

    def chunks(self, progress: Callable[[int], object]) -> Iterator[memoryview]:
        """Whole records, in a buffer that each chunk reuses.

        After `verify` they come oldest first, since a table drops frames in the order it got them.
        """
        size = record_bytes(self.schema)
        buffer = memoryview(bytearray(min(max(CHUNK_BYTES // size, 1) * size, self.records_size)))
        left, filled = self.records_size, 0
        for first, count in self._order:
            self._stream.seek(_PREFIX.size + first * size)
            wanted = count * size
            while wanted:
                part = buffer[filled:][:wanted]
                if self._stream.readinto(part) != len(part):  # type: ignore[attr-defined]
                    raise self._damaged("truncated")
                filled, wanted, left = filled + len(part), wanted - len(part), left - len(part)
                if filled == len(buffer) or not left:
                    yield buffer[:filled]
                    progress(filled)
                    filled = 0

    def verify(self, progress: Callable[[int], object]) -> Saved:
        checksum, size = xxhash.xxh3_64(), record_bytes(self.schema)
        runs: list[tuple[int, int]] = []
        masses_valid, self._order = True, [(0, self.rows)]
        for chunk in self.chunks(progress):
            checksum.update(chunk)
            count = len(chunk) // size
            masses_valid &= masses_are_valid(chunk, size)
            ids = np.ndarray(count, "<i8", chunk, 0, (size,))
            starts = [0, *(np.flatnonzero(np.diff(ids) != 1) + 1).tolist()]
            for start, end in zip(starts, [*starts[1:], count], strict=True):
                first, length = int(ids[start]), end - start
                if runs and sum(runs[-1]) == first:
                    first, length = runs[-1][0], runs.pop()[1] + length
                runs.append((first, length))
        if checksum.hexdigest() != self._checksum:
            raise self._damaged("damaged: its rows' checksum is wrong")
        saved = Saved(self.schema, self.priorities, self.counters, sorted(runs))
        if not (saved.ids_are_possible() and masses_valid):
            raise self._damaged("damaged: its row ids or priorities are impossible")
        places = itertools.accumulate((count for _, count in runs), initial=0)
        self._order = [(place, run[1]) for run, place in sorted(zip(runs, places, strict=False))]
        return saved
