"""Control messages: one msgpack map each, which always states the protocol's version."""

from typing import Any

import msgpack

from rbserver.errors import FormatError
from rbserver.values import show

VERSION = 1
MAX_BYTES = 1 << 20


def encode(**fields: object) -> bytes:
    encoded: bytes = msgpack.packb({"version": VERSION, **fields})
    return encoded


def decode(frame: bytes) -> dict[str, Any]:
    try:
        message = msgpack.unpackb(frame)
    except (ValueError, TypeError, msgpack.UnpackException):
        message = None
    if not isinstance(message, dict) or "version" not in message:
        raise FormatError("The message is not in rbserver's protocol. Check the address.")
    if message["version"] != VERSION:
        raise FormatError(
            f"One side speaks protocol version {show(message['version'])} and the other "
            f"{VERSION}. Install the same rbserver release on both."
        )
    return message
