"""Messages: a msgpack map that states the protocol's version, then raw frames.

docs/protocol.md describes them.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgpack

from rbserver import errors
from rbserver.errors import ArgumentError, FormatError, ReplayError
from rbserver.values import printable, show

Message: TypeAlias = dict[str, Any]

VERSION = 1
MAX_BYTES = 1 << 20  # Of a request's map.
MAX_FRAMES = 19  # After the map.
FRAMING_BYTES = 2 * MAX_BYTES  # What a request may have beside `max_message`.
MAX_ROWS = 1 << 22  # Of one call, counting each step of a window.
MAX_ENVS = 1 << 16  # Of one write with a layout.
MAX_STREAMS = 1 << 20  # Of one writer.
MAX_SCHEMA_BYTES = 8 << 20
DEFAULT_MAX_MESSAGE = 2**30
# What a pipelining client may have unanswered, apart from its newest write.
WINDOW_WRITES, WINDOW_BYTES = 32, 16 << 20
MOST_UNREAD = 4 * WINDOW_WRITES  # Messages that a server holds for one client.

_ERRORS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, ReplayError)
}


def encode(**fields: object) -> bytes:
    encoded: bytes = msgpack.packb({"version": VERSION, **fields})
    return encoded


def packer() -> Callable[[Message], bytes]:
    """Quicker than `encode`, for one thread at a time and for messages that have their version."""
    pack: Callable[[Message], bytes] = msgpack.Packer().pack
    return pack


def unpack(frame: bytes | memoryview) -> Any:
    """Plain data, or None. No extension type is ever turned into an object."""
    try:
        return msgpack.unpackb(frame)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        return None


def decode(frame: bytes | memoryview) -> Message:
    message = unpack(frame)
    if not isinstance(message, dict) or "version" not in message:
        raise FormatError("The message is not in rbserver's protocol. Check the address.")
    if message["version"] != VERSION:
        raise FormatError(
            f"One side speaks protocol version {show(message['version'])} and the other "
            f"{VERSION}. Install the same rbserver release on both."
        )
    return message


def refusal(error: ReplayError) -> Message:
    return {"error": str(error), "type": type(error).__name__}


def error_in(reply: Message) -> ReplayError:
    return _ERRORS.get(str(reply.get("type")), FormatError)(printable(str(reply["error"])))


def check_size(rows: int, size: int, max_message: int) -> None:
    """The limits on one call, which both sides apply."""
    if rows > MAX_ROWS:
        raise ArgumentError(
            f"One call over TCP moves {MAX_ROWS:,} rows at most, not {rows:,}. Split it."
        )
    if size > max_message:
        raise ArgumentError(
            f"This call would move {size:,} bytes, and the server takes {max_message:,} at most. "
            "Split it, or raise the server's max_message."
        )


def check_schema_size(size: int) -> None:
    if size > MAX_SCHEMA_BYTES:
        raise ArgumentError(
            f"The schema takes {size:,} bytes, and {MAX_SCHEMA_BYTES:,} is the most over TCP. "
            "Shorten its keys, or declare it in the server's config."
        )
