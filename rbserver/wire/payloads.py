"""A table's own types as plain data. What comes from the other side is checked here."""

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from rbserver import values
from rbserver.errors import FormatError
from rbserver.table import filters, samplers, windows
from rbserver.table.frames import checked_frames, describe_frames
from rbserver.table.header import Header
from rbserver.table.keeping import checked_keep
from rbserver.table.plans import Places, ReadPlan
from rbserver.table.records import Counters, Saved
from rbserver.table.schema import Schema
from rbserver.table.settings import DEFAULT_ATTEMPTS, Priorities, checked_tasks
from rbserver.table.taking import Request
from rbserver.wire import messages
from rbserver.wire.messages import Message

_FIRST_ITEMS, _NAMED_ITEM, _ITEMS = 5, 6, 8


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
        "keep": header.keep and header.keep.described(),
        "tasks": header.tasks,
        "attempts": header.attempts,
        "revision": header.revision,
    }


def header_of(message: Message) -> Header:
    priorities = message["priorities"] and Priorities(*message["priorities"])
    return Header(
        message["capacity"],
        priorities,
        message["on_full"],
        checked_frames(message["frames"]),
        checked_keep(message.get("keep")),
        tasks=checked_tasks(message.get("tasks", ())),
        attempts=message.get("attempts", DEFAULT_ATTEMPTS),
        revision=message.get("revision", 0),
    )


def pack_reading(plan: ReadPlan) -> bytes:
    """No longer than it needs to be, so that an older server takes what it knows."""
    items: dict[int, Any] = {0: plan.seed, 1: False}
    for kind in (plan.sampler, plan.window):
        if kind.wire_item is not None:
            data = kind.to_wire()
            items[kind.wire_item] = (
                [kind.kernel_name, data] if kind.wire_item == _NAMED_ITEM else data
            )
    listed = [items.get(number) for number in range(max(_FIRST_ITEMS, max(items) + 1))]
    packed: bytes = msgpack.packb(listed, default=sorted)
    return packed


def reading_of(packed: bytes, schema: Schema) -> ReadPlan:
    """What a later release adds is refused, not ignored."""

    def take(kind: Any) -> Any:
        data = items.get(kind.wire_item)
        if kind.wire_item == _NAMED_ITEM and data is not None:
            name, data = data
            if name != kind.kernel_name:
                return None
        items.pop(kind.wire_item, None)
        return data

    try:
        listed = messages.unpack(packed)
        items = {n: item for n, item in enumerate(listed) if n == 0 or item not in (None, False)}
        seed = values.whole("seed", items.pop(0, None), 0, 2**64 - 1)
        (sampler,) = [
            kind.from_wire(data) for kind in samplers.KINDS if (data := take(kind)) is not None
        ] or [samplers.Uniform()]
        (window,) = [
            kind.from_wire(data, schema)
            for kind in windows.KINDS
            if (data := take(kind)) is not None
        ] or [windows.WindowPlan()]
        if not items and _FIRST_ITEMS <= len(listed) <= _ITEMS:
            return ReadPlan(schema, sampler, window, seed)
    except (TypeError, ValueError):
        pass
    raise malformed("sampler")


def places_of(given: object, schema: Schema) -> Places:
    count = len(schema.fields)
    if not (isinstance(given, list) and all(type(n) is int and 0 <= n < count for n in given)):
        raise malformed("list of fields")
    if not 0 < len(set(given)) == len(given):
        raise malformed("list of fields")
    return tuple(given)


def where_of(given: object, schema: Schema) -> filters.Where:
    try:
        return filters.from_wire(given, schema)
    except (TypeError, ValueError):
        raise malformed("list of conditions") from None


def request_of(given: Any, header: Header, schema: Schema) -> Request:
    try:
        request = Request(**given)
    except TypeError:
        raise malformed("take") from None
    where = None if request.where is None else where_of(request.where, schema)
    return request._replace(places=places_of(request.places, schema), where=where).checked(
        header, schema
    )


def describe_saved(saved: Saved) -> tuple[Message, list[bytes]]:
    fields = {
        "priorities": saved.priorities,
        "counters": saved.counters._asdict(),
        "tasks": saved.tasks,
    }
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
        saved = Saved(
            known,
            priorities or None,
            Counters.checked(message["counters"]),
            pairs,
            checked_tasks(message.get("tasks", ())),
        )
        if saved.ids_are_possible():
            return saved
    except (LookupError, TypeError, ValueError, OverflowError):
        pass
    raise malformed("snapshot")
