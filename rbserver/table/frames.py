"""Which fields share their frames."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rbserver import values
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table.fields import MAX_DIMS, Field, field_bytes
from rbserver.table.schema import Key, Path, Schema, label

_SMALLEST_FRAME = 16  # Bytes. An id takes 8.


@dataclass(frozen=True, init=False)
class Frames:
    """One camera: fields whose frames are stored once, however many rows hold them.

    `axis` is the one that frames are stacked along, without batch axes, or None if each field is
    one frame. `channels` is the size of one frame along that axis, for frames that are joined and
    not stacked. A tuple is one nested key. Rows are written and read whole, as ever.

    >>> rb = ReplayBuffer(1_000_000, frames=[Frames(["obs", ("next", "obs")], axis=0)])
    """

    keys: tuple[Path, ...]
    axis: int | None
    channels: int = 1

    def __init__(
        self, keys: Sequence[Key | Sequence[Key]] | Key, axis: int | None = 0, channels: int = 1
    ) -> None:
        listed = keys if isinstance(keys, list) else [keys]
        paths = tuple(tuple(key) if isinstance(key, list | tuple) else (key,) for key in listed)
        if not paths or any(type(part) not in (str, int) for path in paths for part in path):
            raise ArgumentError(
                f'Frames needs keys, such as ["obs", ("next", "obs")], not {values.show(keys)}.'
            )
        if axis is not None:
            axis = values.whole("axis", axis, -MAX_DIMS, MAX_DIMS)
        object.__setattr__(self, "keys", paths)
        object.__setattr__(self, "axis", axis)
        object.__setattr__(self, "channels", values.whole("channels", channels, 1))
        if axis is None and self.channels > 1:
            raise ArgumentError("channels= needs the axis that frames are joined along. Give one.")

    def __repr__(self) -> str:
        keys = [key[0] if len(key) == 1 else key for key in self.keys]
        channels = f", channels={self.channels}" * (self.channels > 1)
        return f"Frames({keys}, axis={self.axis}{channels})"


def checked_frames(given: object) -> tuple[Frames, ...]:
    """From Frames, or from mappings of their arguments. In TOML, "none" stands for None."""
    cameras = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        if (
            isinstance(entry, Mapping)
            and "keys" in entry
            and entry.keys() <= {"keys", "axis", "channels"}
        ):
            axis = entry.get("axis", 0)
            entry = Frames(
                entry["keys"], None if axis == "none" else axis, entry.get("channels", 1)
            )
        if not isinstance(entry, Frames):
            raise ArgumentError(
                'frames must be a list like [Frames(["obs", "next_obs"], axis=0)], or in a config '
                f'[{{ keys = ["obs", "next_obs"], axis = 0 }}], not {values.show(given)}.'
            )
        cameras.append(entry)
    paths = [path for camera in cameras for path in camera.keys]
    for path in (path for path in paths if paths.count(path) > 1):
        raise ArgumentError(f"frames names {label(path)} twice. Name it once.")
    return tuple(cameras)


def describe_frames(cameras: Sequence[Frames]) -> list[dict[str, Any]]:
    return [
        {"keys": list(own.keys), "axis": own.axis}
        | ({"channels": own.channels} if own.channels > 1 else {})
        for own in cameras
    ]


def cut_into_frames(camera: Frames, schema: Schema) -> tuple[Field, list[tuple[int, int, int]]]:
    """One frame; and for each field its place, its frames, and the parts of each."""
    members, frames = [], {}
    for path in camera.keys:
        if path not in schema.by_path:
            raise SchemaError(
                f"{camera} names {label(path)}, but the rows have {schema.known()}. Correct it."
            )
        field, axis = schema.by_path[path], camera.axis
        shape = field.shape
        if axis is not None and not -len(shape) <= axis < len(shape):
            raise SchemaError(f"{label(path)} has shape {shape}, with no axis {axis}. Correct it.")
        if axis is None:
            shape, axis = (1, *shape), 0
        axis %= len(shape)
        stack, rest = divmod(shape[axis], camera.channels)
        if rest:
            raise SchemaError(
                f"{label(path)} has {shape[axis]} channels on axis {camera.axis}, which are no "
                f"whole number of frames of {camera.channels}. Correct {camera}."
            )
        own = (camera.channels,) * (camera.channels > 1)
        frame = Field(shape[:axis] + own + shape[axis + 1 :], field.dtype)
        frames[path] = field.shaped(frame.shape) if field_bytes(frame) >= _SMALLEST_FRAME else frame
        members.append((schema.paths.index(path), stack, math.prod(shape[:axis])))
    (first, frame), *others = frames.items()
    for path, other in others:
        if other != frame:
            raise SchemaError(
                f"The frames of {label(first)} are {frame}, and those of {label(path)} are "
                f"{other}. Give each camera a Frames of its own."
            )
    if field_bytes(frame) < _SMALLEST_FRAME or not all(stack for _, stack, _ in members):
        raise SchemaError(
            f"The frames of {label(first)} are {frame}: too small to share. Check `axis`, or leave "
            "it out of frames=."
        )
    return frame, members
