"""Where a table keeps each array of a row: in the slot, in a ring of frames, or in the heap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rbserver.errors import SchemaError
from rbserver.table import _native
from rbserver.table.encodings import PREFIX_BYTES, Encoding, encodings_of, in_heap, with_references
from rbserver.table.fields import Compressed, Field, field_bytes
from rbserver.table.frames import Frames, cut_into_frames
from rbserver.table.schema import Schema, label

_HEADROOM = 17 / 16
_MOST_HEAPS = 64


class Camera(NamedTuple):
    slots: int
    frame_bytes: int
    members: list[tuple[int, int, int]]  # A field's place, its frames, and the parts of each.

    @property
    def bytes(self) -> int:
        return _native.frames_bytes(self.slots, self.frame_bytes)

    @property
    def index_bytes(self) -> int:
        return _native.frames_index_bytes(self.slots)


class Heap(NamedTuple):
    room: int
    shared: int  # The values that rows share, as expected.
    block: int  # In a queue with tasks, the unit in which rows take room; or else 0.
    members: list[tuple[int, int, int]]  # A field's place, a value's most bytes, and if it shares.

    @property
    def bytes(self) -> int:
        return sum(_native.heap_bytes(self.room, self.shared, self.block))

    @property
    def index_bytes(self) -> int:
        return _native.heap_bytes(self.room, self.shared, self.block)[0]


class Storage(NamedTuple):
    schema: Schema  # As the slots hold it, with frames' ids and values' positions.
    columns: Schema  # As the kernels take and give it, with references to the heap's values.
    cameras: list[Camera]
    heaps: list[Heap]

    @property
    def rings(self) -> list[Camera | Heap]:
        """In the order of the data file."""
        return [*self.cameras, *self.heaps]


def plan_storage(
    frames: Sequence[Frames], schema: Schema, capacity: int, has_tasks: bool
) -> Storage:
    """Refuses a schema that does not suit such a table."""
    _check_late(schema, has_tasks)
    if not (frames or schema.heaped):
        return Storage(schema, schema, [], [])
    heaped = in_heap(encodings_of(schema, frames))
    cameras, frame_counts = [], {}
    columns = with_references(schema, heaped)
    stored = list(columns.fields)
    for number, camera in enumerate(frames):
        frame, members = cut_into_frames(camera, schema)
        slots = _frames_for(capacity, sum(stack for _, stack, _ in members))
        if slots * field_bytes(frame) >> 60:
            raise SchemaError(f"{capacity:,} frames of {frame} are too large. Lower the capacity.")
        if isinstance(frame, Compressed):
            frame_counts[number] = slots
            continue
        cameras.append(Camera(slots, field_bytes(frame), members))
        for place, stack, _ in members:
            stored[place] = Field((stack,), "int64")
    heaps = [_heap(heaped, frame_counts, capacity)] if heaped else []
    if has_tasks:  # One each, or writers could take the room that a late field is waiting for.
        heaps = [_in_blocks(place, own, capacity) for place, own in heaped.items()]
    return Storage(Schema(schema.outline, stored), columns, cameras, heaps)


def _frames_for(capacity: int, each_row: int) -> int:
    """A new frame a row, a sixteenth more for resets, and those that the oldest rows share."""
    expected = capacity * 17 // 16 + min(capacity // 4, 2560) + 256
    return min(capacity * each_row, expected) + 2 * each_row + 128


def _heap(heaped: dict[int, Encoding], frame_counts: dict[int, int], capacity: int) -> Heap:
    room, cameras = 0, dict(frame_counts)
    for own in heaped.values():
        assert own.mean_bytes
        if own.camera is None:
            count, each = capacity, min(own.mean_bytes * _HEADROOM, own.most_bytes)
        else:
            count, each = cameras.pop(own.camera, 0), own.mean_bytes
        room += count * (PREFIX_BYTES + math.ceil(each))
        room += 2 * own.stack * (PREFIX_BYTES + own.most_bytes)  # Any two rows fit.
    if room >> 56:
        raise SchemaError(f"{capacity:,} rows would take {room:,} bytes. Lower the capacity.")
    members = [(n, own.most_bytes, int(own.camera is not None)) for n, own in heaped.items()]
    return Heap(room, sum(frame_counts.values()), 0, members)


def _in_blocks(place: int, own: Encoding, capacity: int) -> Heap:
    heap = _heap({place: own}, {}, capacity)
    block = 1 << min(max(int(own.mean_bytes or 0).bit_length() - 5, 5), 16)
    return heap._replace(room=heap.room + capacity * block, block=block)


def _check_late(schema: Schema, has_tasks: bool) -> None:
    if schema.late and not has_tasks:
        raise SchemaError(
            f"{label(schema.late[0])} is late, and only a task can fill it. Give the queue tasks=."
        )
    if len(schema.late) > min(_native.MAX_LATE_FIELDS, len(schema.entries) - 1):
        raise SchemaError(
            f"Up to {_native.MAX_LATE_FIELDS} fields may be late, and not all. Declare fewer so."
        )
    if has_tasks and len(schema.heaped) > _MOST_HEAPS:
        raise SchemaError(
            f"With tasks, up to {_MOST_HEAPS} fields may be compressed or have a mean=. Join some."
        )


def shortage(rows: int, capacity: int, schema: Schema) -> str:
    held = f"the table holds {rows:,} rows and not its capacity of {capacity:,}"
    if not schema.heaped:
        return (
            f"These rows share fewer frames than expected, so {held}. It has room for about one "
            "new frame a row; very short episodes, very many envs or a wrong axis in frames= bring "
            "more. Raise the capacity."
        )
    return (
        f"These rows take more room than their schema expects, so the oldest go early: {held}. To "
        "keep them all, multiply each mean= or divide each ratio= by "
        f"{1.1 * capacity / max(rows, 1):,.1f}."
    )
