"""The header file's fixed part, and where each section lies. See docs/format.md."""

import json
import struct
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress
from typing import NamedTuple

from rbserver.errors import ArgumentError, FormatError, NewerFormat
from rbserver.table import _native
from rbserver.table.encodings import Encoding, encodings_of, in_heap
from rbserver.table.frames import Frames, checked_frames, describe_frames
from rbserver.table.keeping import Keep, checked_keep
from rbserver.table.schema import Schema
from rbserver.table.settings import (
    DEFAULT_ATTEMPTS,
    MAX_ATTEMPTS,
    MAX_CAPACITY,
    ON_FULL,
    Priorities,
    Settings,
    checked_tasks,
)
from rbserver.table.storage import Storage, plan_storage
from rbserver.values import choice, show, whole

MAGIC = b"RBTABLE\0"
VERSION = 2  # The header of a table that is not lazy and has no tasks says 1.
REVISION = 4  # Of what the kernels can do, which a server tells its clients. See docs/protocol.md.
SHARD_REVISION = 4  # From which a write can be retracted, and the largest priority raised.
PAGE = 4096
STOPPING = 2  # The `finished` word, while a server saves a table that it is about to delete.
_PREFIX = struct.Struct("<8sIII")  # Magic, version, the description's length and its CRC-32.
_FEATURES = ("priorities", "queue", "frames", "keep", "channels", "lazy", "tasks")
ID_AT, ROW_AT = 8, 16  # Within a slot.
_LINK_BYTES = 32
_CACHE_LINE = 64


class Section(NamedTuple):
    file: str
    offset: int
    size: int | None  # None: to the end of the file.

    def of(self, memory: memoryview) -> memoryview:
        return memory[self.offset :][: self.size]


CLIENT_BYTES = 128
CONTROL = Section("header", PAGE, PAGE)
CLIENTS = Section("header", 2 * PAGE, _native.MAX_CLIENTS * CLIENT_BYTES)
HEADER_BYTES = CLIENTS.offset + _native.MAX_CLIENTS * CLIENT_BYTES


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def slot_bytes(schema: Schema) -> int:
    """Whole cache lines, where that wastes an eighth at most."""
    tight = _round_up(ROW_AT + schema.row_bytes, 8)
    lined = _round_up(tight, _CACHE_LINE)
    return lined if lined - tight <= tight // 8 else tight


@dataclass(frozen=True)
class Header:
    capacity: int
    priorities: Priorities | None
    on_full: str | None = None  # None unless it is a queue.
    frames: tuple[Frames, ...] = ()
    keep: Keep | None = None
    lazy: bool = field(default=False, compare=False)
    tasks: tuple[str, ...] = ()
    attempts: int = field(default=DEFAULT_ATTEMPTS, repr=False)
    revision: int = field(default=REVISION, compare=False)  # Lower if an older server has it.

    @classmethod
    def of(cls, settings: Settings) -> "Header":
        return cls(
            settings.capacity,
            settings.priorities,
            settings.on_full,
            settings.frames,
            settings.keep,
            settings.lazy,
            settings.tasks,
            settings.attempts,
        )

    @property
    def kind(self) -> str:
        return "queue" if self.on_full else "replay"

    @property
    def slots(self) -> int:
        return self.capacity * (2 if self.on_full and not self.tasks else 1)

    @cached_property
    def sections(self) -> dict[str, Section]:
        sections = {"control": CONTROL, "clients": CLIENTS}
        sizes = {"links": self.slots * _LINK_BYTES}
        if self.priorities:
            sizes["priorities"] = _native.tree_bytes(self.capacity)
        if self.tasks:
            sizes["tasks"] = _native.board_bytes(self.slots, len(self.tasks))
        elif self.on_full:
            sizes["verdicts"] = _native.queue_bytes(self.slots)
        offset = 0
        for name, size in sizes.items():
            sections[name] = Section("data", offset, size)
            offset = _round_up(offset + size, PAGE)
        return {**sections, "slots": Section("data", offset, None)}

    def score_in(self, schema: Schema) -> int:
        return self.keep.score_in(schema) if self.keep else -1

    def storage(self, schema: Schema) -> Storage:
        self.score_in(schema)
        return plan_storage(self.frames, schema, self.capacity, bool(self.tasks))

    def encodings(self, schema: Schema) -> dict[int, Encoding]:
        """Of the arrays that snapshots and messages carry at their real size."""
        return encodings_of(schema, self.frames)

    def heap_encodings(self, schema: Schema) -> dict[int, Encoding]:
        return in_heap(self.encodings(schema)) if schema.heaped else {}

    def ring_ends(self, storage: Storage) -> list[int]:
        """Where the slots end in the data file, and then each camera's frames and the heap."""
        end = self.sections["slots"].offset + self.slots * slot_bytes(storage.schema)
        first = _round_up(end, PAGE) if storage.rings else end
        sizes = (_round_up(ring.bytes, PAGE if self.tasks else 1) for ring in storage.rings)
        return list(accumulate(sizes, initial=first))

    def data_bytes(self, schema: Schema) -> int:
        return self.ring_ends(self.storage(schema))[-1]

    def first_parts(self, schema: Schema) -> list[tuple[int, int]]:
        """The offset and size of each part of the data file that is reserved before any row."""
        if not self.lazy:
            return [(0, self.data_bytes(schema))]
        storage, tree = self.storage(schema), self.sections.get("priorities")
        starts = zip(self.ring_ends(storage), storage.rings, strict=False)
        parts = [(start, ring.index_bytes) for start, ring in starts]
        return [*parts, (tree.offset, tree.size)] if tree and tree.size else parts

    def first_bytes(self, schema: Schema) -> int:
        return sum(size for _, size in self.first_parts(schema))

    def encode(self) -> bytes:
        """The whole header file of a new table."""
        has = (
            self.priorities,
            self.on_full,
            self.frames,
            self.keep,
            any(own.channels > 1 for own in self.frames),
            self.lazy,
            self.tasks,
        )
        description = json.dumps(
            {
                "capacity": self.capacity,
                "requires": list(compress(_FEATURES, has)),
                "priorities": self.priorities._asdict() if self.priorities else None,
                "on_full": self.on_full,
                "frames": describe_frames(self.frames),
                **({"keep": self.keep.described()} if self.keep else {}),
                **({"tasks": self.tasks, "attempts": self.attempts} if self.tasks else {}),
                "sections": self.sections,
            }
        ).encode()
        if _PREFIX.size + len(description) > PAGE:
            raise ArgumentError(
                "The keys of frames= or keep=, or the tasks' names, are too many or too long. "
                "Shorten them."
            )
        prefix = _PREFIX.pack(
            MAGIC,
            VERSION if self.lazy or self.tasks else 1,
            len(description),
            zlib.crc32(description),
        )
        return (prefix + description).ljust(HEADER_BYTES, b"\0")

    @classmethod
    def decode(cls, page: bytes, file_bytes: int, source: str) -> "Header":
        """From the first page of a header file that is `file_bytes` long."""

        def damaged(problem: str) -> FormatError:
            return FormatError(f"{source} is {problem}. Restore it, or start a new table.")

        if not MAGIC.startswith(page[: len(MAGIC)]):
            raise FormatError(f"{source} is not an rbserver table. Check the path.")
        if len(page) < _PREFIX.size:
            raise damaged(f"truncated to {len(page)} bytes")
        _, version, length, checksum = _PREFIX.unpack_from(page)
        if version > VERSION:
            raise NewerFormat(
                f"{source} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade rbserver."
            )
        if file_bytes < HEADER_BYTES:
            raise damaged(f"truncated to {file_bytes:,} of {HEADER_BYTES:,} bytes")
        text = page[_PREFIX.size :][:length]
        if version == 0 or zlib.crc32(text) != checksum:
            raise damaged("damaged: its checksum is wrong")
        try:
            description = json.loads(text)
            unknown = [name for name in description["requires"] if name not in _FEATURES]
            if not unknown:
                given = description["priorities"]
                header = cls(
                    whole("capacity", description["capacity"], 1, MAX_CAPACITY),
                    None if given is None else Priorities.checked(given["alpha"], given["eps"]),
                    description["on_full"] if "queue" in description["requires"] else None,
                    checked_frames(
                        description["frames"] if "frames" in description["requires"] else ()
                    ),
                    checked_keep(
                        description["keep"] if "keep" in description["requires"] else None
                    ),
                    "lazy" in description["requires"],
                )
                if "tasks" in description["requires"]:
                    attempts = whole("attempts", description["attempts"], 1, MAX_ATTEMPTS)
                    tasks = checked_tasks(description["tasks"])
                    header = replace(header, tasks=tasks, attempts=attempts)
                choice("on_full", header.on_full, (None, *ON_FULL))
                for name, section in header.sections.items():
                    if description["sections"][name] != list(section):
                        raise ValueError(f"section {name} is misplaced")
                return header
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise damaged(f"damaged ({show(error)})") from None
        raise NewerFormat(
            f"{source} needs the feature {show(unknown[0])}, which this release lacks. "
            "Upgrade rbserver."
        )
