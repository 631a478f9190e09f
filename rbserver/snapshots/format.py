"""A snapshot's bytes: a prefix, the records, a manifest and a trailer. See docs/format.md."""

import bisect
import io
import itertools
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from rbserver.errors import ArgumentError, FormatError, NewerFormat
from rbserver.table import _native
from rbserver.table.encodings import encodings_of, with_references
from rbserver.table.frames import checked_frames, describe_frames
from rbserver.table.header import Header
from rbserver.table.recoding import RecordForm
from rbserver.table.records import Chunk, Counters, Saved, record_bytes
from rbserver.table.schema import Schema
from rbserver.table.settings import MAX_CAPACITY, Priorities, checked_tasks
from rbserver.values import show, whole

MAGIC = b"RBSNAPSH"
VERSION = 2  # A snapshot that has no arena says 1, which earlier releases open.
CHUNK_BYTES = 1 << 20  # Stays in cache between the copy, the checksum and the write.
MAX_METADATA_BYTES = 1 << 20
_SEGMENT_BYTES, _SHARING_SEGMENT_BYTES = 4 << 20, 64 << 20  # A frame is stored once a segment.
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


def ids_of(records: memoryview, record_size: int) -> Any:
    return np.ndarray(len(records) // record_size, "<i8", records, 0, (record_size,))


def masses_are_valid(records: memoryview, record_size: int) -> bool:
    masses = np.ndarray(len(records) // record_size, "<u4", records, _MASS_OFFSET, (record_size,))
    return int(masses.max()) < 0x7F800000  # Neither negative, inf nor NaN.


class Writer:
    """The records are plain, unless their `form` has encodings. Those refer to `arena`."""

    def __init__(self, stream: BinaryIO, form: RecordForm | None = None) -> None:
        self._stream, self._form = stream, form if form and form.encodings else None
        self._checksum = xxhash.xxh3_64()
        self._bytes = 0  # Of records.
        self.finished: list[int] = []  # The ids of those that every task was done with by the end.
        self.arena = _native.Arena()
        self._held = bytearray()  # The records of the segment that has that arena.
        self._segments: list[tuple[int, int]] = []
        shares = self._form and any(own.camera is not None for own in self._form.encodings.values())
        self._segment_bytes = _SHARING_SEGMENT_BYTES if shares else _SEGMENT_BYTES
        stream.write(_PREFIX.pack(MAGIC, VERSION if self._form else 1))

    def add(self, records: memoryview) -> None:
        self._bytes += len(records)
        if not self._form:
            self._write(records)
            return
        self._held += records
        if len(self._held) + len(self.arena) >= self._segment_bytes:
            self._end_segment()

    def _write(self, data: Any) -> None:
        self._checksum.update(data)
        self._stream.write(data)

    def _end_segment(self) -> None:
        if self._form and self._held:
            rows = len(self._held) // record_bytes(with_references(*self._form))
            self._segments.append((rows, len(self.arena)))
            self._write(self._held)
            self._write(memoryview(self.arena))
        self.arena, self._held = _native.Arena(), bytearray()

    def finish(
        self, header: Header, schema: Schema | None, counters: Counters, metadata: object
    ) -> None:
        self._end_segment()
        size = record_bytes(with_references(*self._form) if self._form else schema)
        rows = self._bytes // size  # A queue may hold more than its capacity.
        manifest: dict[str, object] = {
            "requires": ["tasks"] * bool(header.tasks),
            "capacity": max(header.capacity, rows),
            "priorities": header.priorities._asdict() if header.priorities else None,
            "schema": json.loads(schema.encode()) if schema else None,
            "rows": rows,
            "checksum": self._checksum.hexdigest(),
            "counters": counters._asdict(),
            "metadata": metadata,
        }
        if header.tasks:
            manifest |= {"tasks": header.tasks, "finished": self.finished}
        if self._form:
            manifest |= {"frames": describe_frames(header.frames), "segments": self._segments}
        text = json.dumps(manifest).encode()
        self._stream.write(text + _TRAILER.pack(len(text), xxhash.xxh3_64_intdigest(text), MAGIC))


class _Segment(NamedTuple):
    first: int  # The place in the file of its first record.
    rows: int
    offset: int
    arena_bytes: int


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
        self._order = [(0, self.rows)]  # Runs of records, by their place in the file.
        self.in_order = True  # Whether that is the order of their ids.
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
        self._version = _PREFIX.unpack(prefix)[1]
        if not 1 <= self._version <= VERSION:
            raise self._newer(f"snapshot version {self._version}")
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
            if feature != "tasks":
                raise self._newer(f"the feature {show(feature)}")
        self.tasks = checked_tasks(manifest["tasks"]) if manifest["requires"] else ()
        self.finished = np.array(manifest["finished"] if self.tasks else [], np.int64)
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
        self.form = self.schema and RecordForm(self.schema, {})
        sizes = [(self.rows, 0)]
        if self._version > 1 and self.schema:
            encodings = encodings_of(self.schema, checked_frames(manifest["frames"]))
            self.form, sizes = RecordForm(self.schema, encodings), manifest["segments"]
        self._record_bytes = record_bytes(self.form and with_references(*self.form))
        self._segments, first, self.records_size = [], 0, 0
        for rows, arena_bytes in sizes:
            rows, arena_bytes = whole("rows", rows), whole("An arena's size", arena_bytes)
            self._segments.append(
                _Segment(first, rows, _PREFIX.size + self.records_size, arena_bytes)
            )
            first += rows
            self.records_size += rows * self._record_bytes + arena_bytes  # With the arenas.
        if first != self.rows:
            raise ValueError("its segments do not hold its rows")

    def _fill(self, offset: int, part: memoryview) -> None:
        self._stream.seek(offset)
        if self._stream.readinto(part) != len(part):  # type: ignore[attr-defined]
            raise self._damaged("truncated")

    def _arena_of(self, segment: _Segment) -> memoryview:
        arena = np.empty(segment.arena_bytes, np.uint8).data
        self._fill(segment.offset + segment.rows * self._record_bytes, arena)
        return arena

    def _runs(self) -> Iterator[tuple[_Segment, int, int]]:
        """Each run's parts: a segment, the place there of its first record, and how many."""
        for first, count in self._order:
            number = bisect.bisect_right(self._segments, first, key=lambda own: own.first) - 1
            while count:
                segment, number = self._segments[number], number + 1
                taken = min(count, segment.first + segment.rows - first)
                yield segment, first - segment.first, taken
                first, count = first + taken, count - taken

    def chunks(self, progress: Callable[[int], object], weight: int = 0) -> Iterator[Chunk]:
        """Whole records, in a buffer that each chunk reuses. Each counts for `weight` at least.

        After `verify` they come oldest first, since a table drops frames in the order it got them.
        """
        size = self._record_bytes
        most = min(max(CHUNK_BYTES // max(size, weight), 1), self.rows)
        buffer = memoryview(bytearray(most * size))
        for segment, runs in itertools.groupby(self._runs(), lambda run: run[0]):
            arena, filled = self._arena_of(segment), 0
            each = size + segment.arena_bytes // max(segment.rows, 1)
            for _, first, count in runs:
                while count:
                    if filled == most:
                        yield buffer, arena
                        progress(filled * each)
                        filled = 0
                    taken = min(count, most - filled)
                    self._fill(
                        segment.offset + first * size, buffer[filled * size :][: taken * size]
                    )
                    first, count, filled = first + taken, count - taken, filled + taken
            if filled:
                yield buffer[: filled * size], arena
                progress(filled * each)

    def without_finished(self, records: memoryview) -> memoryview:
        if not self.finished.size:
            return records
        rows = np.frombuffer(records, np.uint8).reshape(-1, self._record_bytes)
        return rows[~np.isin(ids_of(records, self._record_bytes), self.finished)].reshape(-1).data

    def verify(self, progress: Callable[[int], object]) -> Saved:
        checksum, size = xxhash.xxh3_64(), self._record_bytes
        runs: list[tuple[int, int]] = []
        masses_valid, self._order, last_arena = True, [(0, self.rows)], b""
        for chunk, arena in self.chunks(progress):
            if arena is not last_arena:  # Which follows its records.
                checksum.update(last_arena)
            checksum.update(chunk)
            last_arena = arena
            count = len(chunk) // size
            masses_valid &= masses_are_valid(chunk, size)
            ids = ids_of(chunk, size)
            starts = [0, *(np.flatnonzero(np.diff(ids) != 1) + 1).tolist()]
            for start, end in zip(starts, [*starts[1:], count], strict=True):
                first, length = int(ids[start]), end - start
                if runs and sum(runs[-1]) == first:
                    first, length = runs[-1][0], runs.pop()[1] + length
                runs.append((first, length))
        checksum.update(last_arena)
        if checksum.hexdigest() != self._checksum:
            raise self._damaged("damaged: its rows' checksum is wrong")
        saved = Saved(self.schema, self.priorities, self.counters, sorted(runs), self.tasks)
        if not (saved.ids_are_possible() and masses_valid):
            raise self._damaged("damaged: its row ids or priorities are impossible")
        places = itertools.accumulate((count for _, count in runs), initial=0)
        self._order = [(place, run[1]) for run, place in sorted(zip(runs, places, strict=False))]
        visits = sum(1 for _ in itertools.groupby(self._runs(), lambda run: run[0]))
        if visits > 4 * len(self._segments):  # Its rows were kept in no order, and share nothing.
            self._order, self.in_order = [(0, self.rows)], False
        return saved
