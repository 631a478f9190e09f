"""A table's own types as plain data. What comes from the other side is checked here."""

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from rbserver import values
from rbserver.errors import FormatError
from rbserver.table.dtypes import DTYPES
from rbserver.table.fields import Field, field_bytes
from rbserver.table.frames import checked_frames, describe_frames
from rbserver.table.header import Header
from rbserver.table.interface import Places
from rbserver.table.reading import (
    Episodes,
    HindsightPlan,
    NStepPlan,
    Passes,
    Plan,
    Reading,
    SlicePlan,
)
from rbserver.table.records import Counters, Saved
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities
from rbserver.wire import messages
from rbserver.wire.messages import Message

_MAX_ENDS = 64


def malformed(what: str) -> FormatError:
    return FormatError(f"The message's {what} is malformed. Use rbclient, of the same release.")


def pack_integers(rows: Iterable[Sequence[int]]) -> bytes:
    flat = list(itertools.chain.from_iterable(rows))
    return struct.pack(f"<{len(flat)}q", *flat)


def unpack_integers(frame: Any, width: int) -> list[tuple[int, ...]]:
    if len(frame) % (8 * width):
        raise malformed("list of integers")
    return list(struct.iter_unpack(f"<{width}q", frame))


def describe_header(header: Header) -> Message:
    return {
        "capacity": header.capacity,
        "priorities": header.priorities,
        "on_full": header.on_full,
        "frames": describe_frames(header.frames),
    }


def header_of(message: Message) -> Header:
    priorities = message["priorities"] and Priorities(*message["priorities"])
    return Header(
        message["capacity"], priorities, message["on_full"], checked_frames(message["frames"])
    )


def pack_reading(reading: Reading) -> bytes:
    window = reading.window
    plans: list[Any] = [
        window if isinstance(window, kind) else None for kind in (SlicePlan, NStepPlan)
    ]
    if isinstance(window, NStepPlan) and len(window.rewards) == 1:  # As any server takes it.
        plans[1] = [*window[:3], window.rewards[0], *window[4:]]
    if isinstance(window, HindsightPlan):
        plans.append(window)
    items = [reading.seed, reading.prioritized, reading.passes, *plans]
    packed: bytes = msgpack.packb(items, default=sorted)
    return packed


def reading_of(packed: bytes, schema: Schema) -> Reading:
    def place(given: object) -> int:
        return values.whole("A field's place", given, 0, len(schema.fields) - 1)

    def flag(given: object) -> int | None:
        if given is None:
            return None
        field = schema.fields[place(given)]
        if not field_bytes(field) == DTYPES[field.dtype].itemsize <= 8:
            raise malformed("episode field")
        return place(given)

    def episodes(ends: Any, trajectory: object) -> Episodes:
        if len(ends) > _MAX_ENDS:
            raise malformed("list of episode fields")
        return Episodes(tuple(place(flag(end)) for end in ends), flag(trajectory))

    try:
        seed, prioritized, passes, slices, steps, *rest = messages.unpack(packed)
        (hindsight,) = rest or [None]  # What a later release appends is refused, not ignored.
        if [slices, steps, hindsight].count(None) < 2:
            raise malformed("sampler")
        window: Plan | None = None
        if passes is not None:
            shuffle, rank, world_size = passes
            world_size = values.whole("world_size", world_size, 1, 2**31)
            passes = Passes(
                bool(shuffle), values.whole("rank", rank, 0, world_size - 1), world_size
            )
        if slices is not None:
            length, pad, marks = slices
            values.choice("pad", pad, (None, "short", "tail"))
            window = SlicePlan(values.whole("length", length, 1, 2**31), pad, episodes(*marks))
        elif steps is not None:
            count, gamma, marks, reward, terminated, truncated, from_last_step = steps
            window = NStepPlan(
                values.whole("n", count, 1, 2**31),
                values.real("gamma", gamma, 1.0),
                episodes(*marks),
                tuple(set(map(place, reward if isinstance(reward, list) else [reward]))),
                flag(terminated),
                flag(truncated),
                frozenset(map(place, from_last_step)),
            )
        elif hindsight is not None:
            ratio, final, marks, pairs = hindsight
            goals = tuple((place(goal), place(achieved)) for goal, achieved in pairs)
            if any(schema.fields[goal] != schema.fields[achieved] for goal, achieved in goals):
                raise malformed("sampler")
            window = HindsightPlan(
                values.real("ratio", ratio, 1.0), bool(final), episodes(*marks), goals
            )
        return Reading(values.whole("seed", seed, 0, 2**64 - 1), bool(prioritized), passes, window)
    except (TypeError, ValueError):
        raise malformed("sampler") from None


def steps_of(reading: Reading) -> int:
    """The most rows that one draw copies from."""
    if isinstance(reading.window, SlicePlan):
        return reading.window.length
    return reading.window.steps if isinstance(reading.window, NStepPlan) else 1


def places_of(given: object, schema: Schema) -> Places:
    count = len(schema.fields)
    if not (isinstance(given, list) and all(type(n) is int and 0 <= n < count for n in given)):
        raise malformed("list of fields")
    if not 0 < len(set(given)) == len(given):
        raise malformed("list of fields")
    return tuple(given)


def fields_at(places: Places | None, schema: Schema) -> Sequence[Field]:
    return schema.fields if places is None else [schema.fields[place] for place in places]


def sample_fields(reading: Reading, wanted: Sequence[Field], want_info: bool) -> list[Field]:
    """What `Table.sample` returns for each draw."""
    steps = (reading.window.length,) if isinstance(reading.window, SlicePlan) else ()
    fields = [Field((*steps, *field.shape), field.dtype) for field in wanted]
    if want_info:
        fields += [Field(steps, "int64")] * 2 + [Field()] * reading.prioritized
        if steps:
            fields += [Field(steps, "bool"), Field((), "int64")]
        elif reading.window:
            fields.append(Field((), "float32" if isinstance(reading.window, NStepPlan) else "bool"))
    return fields


def describe_saved(saved: Saved) -> tuple[Message, list[bytes]]:
    fields = {"priorities": saved.priorities, "counters": saved.counters._asdict()}
    return fields, [saved.schema.encode() if saved.schema else b"", pack_integers(saved.runs)]


def schema_of(frame: Any) -> Schema:
    messages.check_schema_size(len(frame))
    return Schema.decode(bytes(frame), "The schema that was sent")


def saved_of(message: Message, schema: Any, runs: Any) -> Saved:
    messages.check_size(len(runs) // 16, 0, 0)
    known = schema_of(schema) if len(schema) else None
    try:
        priorities = message["priorities"] and Priorities.checked(*message["priorities"])
        pairs = [(first, count) for first, count in unpack_integers(runs, 2)]
        saved = Saved(known, priorities or None, Counters.checked(message["counters"]), pairs)
        if saved.ids_are_possible():
            return saved
    except (LookupError, TypeError, ValueError, OverflowError):
        pass
    raise malformed("snapshot")
