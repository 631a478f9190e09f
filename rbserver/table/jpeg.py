"""Pictures as JPEG, by libjpeg-turbo, which works outside the GIL."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from rbserver.errors import ArgumentError, FormatError
from rbserver.table.encodings import PREFIX_BYTES, Encoding, jpeg_shape
from rbserver.table.fields import Compressed, field_bytes

_CHECKSUM_BYTES = 4


@functools.cache
def _library() -> Any:
    try:
        import simplejpeg
    except ModuleNotFoundError:
        raise ArgumentError(
            'The codec "jpeg" needs simplejpeg. Install rbserver with its "jpeg" extra.'
        ) from None
    return simplejpeg


@functools.cache
def _helpers(pid: int) -> ThreadPoolExecutor:
    """A forked child needs its own."""
    return ThreadPoolExecutor(thread_name_prefix="rbserver-jpeg")


def _each(work: Callable[[int], Any], count: int, threads: int) -> list[Any]:
    size = max(-(-count // threads), 2)
    first, *others = [range(at, min(at + size, count)) for at in range(0, count or 1, size)]
    try:
        begun = [_helpers(os.getpid()).submit(lambda own: [*map(work, own)], own) for own in others]
    except RuntimeError:  # The main thread has ended, and pools take no more work.
        return [*map(work, range(count))]
    return [*map(work, first), *(result for part in begun for result in part.result())]


def compress(own: Encoding, frames: list[bytes], threads: int) -> list[bytes]:
    assert isinstance(own.field, Compressed)
    encode, shape = _library().encode_jpeg, jpeg_shape(own.part)
    options = own.field.quality, *(("RGB", "420") if shape[2] == 3 else ("GRAY", "Gray"))

    def work(number: int) -> bytes:
        picture: bytes = encode(np.frombuffer(frames[number], np.uint8).reshape(shape), *options)
        return xxhash.xxh32_digest(picture) + picture

    return _each(work, len(frames), threads)


def decompress(own: Encoding, values: list[bytes], threads: int) -> tuple[Any, Any]:
    """The references of their pixels, and an arena of them. An empty value stays so."""
    decode, shape, size = _library().decode_jpeg, jpeg_shape(own.part), field_bytes(own.part)
    colours = "RGB" if shape[2] == 3 else "GRAY"
    arena = np.empty((len(values), PREFIX_BYTES + size), np.uint8)
    arena[:, :PREFIX_BYTES].view("<u4")[:] = size

    def work(number: int) -> int:
        if not (value := values[number]):
            return 0
        picture, room = value[_CHECKSUM_BYTES:], arena[number, PREFIX_BYTES:]
        try:  # A picture that would not fit that room is refused from its header.
            if value.startswith(xxhash.xxh32_digest(picture)) and (
                decode(picture, colours, buffer=room).shape == shape
            ):
                return number * (PREFIX_BYTES + size) + PREFIX_BYTES
        except ValueError:
            pass
        raise FormatError("A stored JPEG is damaged. Remove that row, or load a snapshot.")

    return np.array(_each(work, len(values), threads), np.int64), arena.reshape(-1)
