"""Which arrays of a row are cut into values of their own size, and how."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rbserver.errors import SchemaError
from rbserver.table import _native
from rbserver.table.fields import MAX_VALUE_BYTES, Compressed, Field, field_bytes
from rbserver.table.frames import Frames, cut_into_frames
from rbserver.table.schema import Schema, label

PREFIX_BYTES = 4  # Before each value: its size.
_NARROWEST_JPEG, _LARGEST_JPEG = 8, 65_500


class Encoding(NamedTuple):
    """One array of a row as `stack` values. The row then has an int64 reference to each."""

    field: Field
    part: Field  # What one value holds, at most.
    stack: int = 1
    outer: int = 1  # The parts of a frame, between which the others' lie.
    camera: int | None = None  # Its place in `frames=`, if rows share its values.
    pad: bytes | None = None  # If the next array is a length: an element of what lies beyond that.
    mean_bytes: float | None = None  # Of a value, if the table keeps them in its heap.

    @property
    def codec(self) -> str | None:
        return self.field.codec if isinstance(self.field, Compressed) else None

    @property
    def references(self) -> Field:
        return Field(self.stack, "int64")

    @property
    def most_bytes(self) -> int:
        raw = field_bytes(self.part)
        if self.codec == "jpeg":
            return 2 * raw + 4096
        return _native.compressed_bytes(raw) if self.codec else raw

    def cuts_like(self, other: "Encoding") -> bool:
        return (self.stack, self.outer, self.codec) == (other.stack, other.outer, other.codec)


def jpeg_shape(part: Field) -> tuple[int, int, int]:
    """Height, width and colours. Any further axes make the picture taller."""
    shape = part.shape if part.shape[-1] in (1, 3) else (*part.shape, 1)
    return math.prod(shape[:-2]), math.prod(shape[-2:-1]), shape[-1]


def encodings_of(schema: Schema, cameras: Sequence[Frames]) -> dict[int, Encoding]:
    """By place: all that a snapshot or a message carries at its real size, in the heap or not."""
    found = {}
    for path, entry in schema.varying.items():
        name = next(iter(entry.parts()))
        field = schema.fields[place := schema.places_of([(*path, name)])[0]]
        if 0 < (size := field_bytes(field)) <= MAX_VALUE_BYTES:
            mean = entry.mean and entry.mean * size / field.shape[0]
            found[place] = Encoding(
                field, field, pad=entry.fillers().get(name, b""), mean_bytes=mean
            )
    cut = {
        place: Encoding(schema.fields[place], frame, stack, outer, number)
        for number, camera in enumerate(cameras)
        for frame, members in [cut_into_frames(camera, schema)]
        for place, stack, outer in members
    }
    for place, field in enumerate(schema.fields):
        if place not in cut and not field.in_heap:
            continue
        own, name = cut.get(place, Encoding(field, field)), label(schema.paths[place])
        if place in found and found[place].mean_bytes:
            raise SchemaError(f"frames names {name}, which has a mean=. Leave it out there.")
        if isinstance(field, Compressed):
            found[place] = own._replace(mean_bytes=field_bytes(own.part) / field.ratio)
            if field.codec == "jpeg":
                _check_picture(own.part, name)
        elif field_bytes(own.part) <= MAX_VALUE_BYTES:
            found[place] = own
    return dict(sorted(found.items()))


def _check_picture(part: Field, name: str) -> None:
    height, width, _ = jpeg_shape(part)
    if width < _NARROWEST_JPEG or max(height, width) > _LARGEST_JPEG:
        raise SchemaError(
            f"As a JPEG, {name} would be {height:,} by {width:,} pixels. Give it a shape that "
            "ends in (height, width) or (height, width, 3), or name its stack in frames=."
        )


def in_heap(encodings: dict[int, Encoding]) -> dict[int, Encoding]:
    return {place: own for place, own in encodings.items() if own.mean_bytes}


def with_references(schema: Schema, encodings: dict[int, Encoding]) -> Schema:
    """The same arrays, with references in place of those."""
    if not encodings:
        return schema
    fields = [encodings[n].references if n in encodings else f for n, f in enumerate(schema.fields)]
    return Schema(schema.outline, fields)
