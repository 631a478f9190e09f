"""Between strings and their padded UTF-8, or bytes and theirs. Lone surrogates and NULs survive."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbserver.errors import FormatError, SchemaError
from rbserver.values import show

_ERRORS = "surrogatepass"


def unnest(nested: Any, axes: int | None = None) -> tuple[tuple[int, ...], list[Any]]:
    """The sizes of `axes` levels of lists (or of all there are), and the items below them."""
    shape: list[int] = []
    items = [nested]
    while len(shape) != axes and len(shape) < 32:
        lists = [isinstance(item, list | tuple) for item in items]
        if axes is None and not (items and all(lists)):
            break
        if not all(lists):
            raise SchemaError(
                "Expected a list with one item for each row, not "
                f"{show(items[lists.index(False)])}."
            )
        sizes = sorted(set(map(len, items))) or [0]
        if len(sizes) > 1:
            raise SchemaError(f"The lists hold {sizes[0]} and {sizes[1]} rows. Make them equal.")
        shape.append(sizes[0])
        items = [inner for item in items for inner in item]
    return tuple(shape), items


def as_bytes(
    strings: Any, max_bytes: int, axes: int | None, kind: type
) -> tuple[tuple[int, ...], list[bytes]]:
    """The sizes of the batch axes, and each item, which is of `kind`: str or bytes."""
    shape, items = unnest(strings.tolist() if isinstance(strings, np.ndarray) else strings, axes)
    encoded = []
    for item in items:
        if not isinstance(item, str if kind is str else bytes | bytearray | memoryview):
            raise SchemaError(f"Expected a {kind.__name__}, not {show(item)}.")
        raw = str.encode(item, "utf-8", _ERRORS) if isinstance(item, str) else bytes(item)
        if len(raw) > max_bytes:
            unit, entry = (" of UTF-8", "Text") if kind is str else ("", "Bytes")
            raise SchemaError(
                f"{show(item)} takes {len(raw):,} bytes{unit}, and the bound is {max_bytes:,}. "
                f"Shorten it, or declare the field as {entry}({len(raw)}) or more in schema=."
            )
        encoded.append(raw)
    return shape, encoded


def encode(
    strings: Any, max_bytes: int, axes: int | None = None, kind: type = str
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    shape, encoded = as_bytes(strings, max_bytes, axes, kind)
    padded = bytearray().join([raw.ljust(max_bytes, b"\0") for raw in encoded])
    lengths = np.array(list(map(len, encoded)), np.int64)
    return np.frombuffer(padded, np.uint8).reshape(*shape, max_bytes), lengths.reshape(shape)


def arrays_of(encoded: Any) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """From tensors on any device, or from arrays."""
    try:
        parts = encoded["bytes"], encoded["length"]
        padded, lengths = (np.asarray(p.cpu() if hasattr(p, "cpu") else p) for p in parts)
        if padded.dtype == np.uint8 and lengths.dtype.kind in "iu":
            fits = padded.ndim and padded.shape[:-1] == lengths.shape
            if fits and ((lengths >= 0) & (lengths <= padded.shape[-1])).all():
                return padded, lengths
    except (LookupError, TypeError, ValueError, RuntimeError):
        pass
    raise SchemaError(
        'Encoded text is {"bytes": uint8 [..., n], "length": integers [...] from 0 to n}, unlike '
        f"{show(encoded)}."
    )


def decode(padded: NDArray[np.uint8], lengths: NDArray[np.int64], kind: type = str) -> Any:
    raw, width = padded.tobytes(), padded.shape[-1]
    strings: list[Any] = [
        raw[place * width : place * width + length]
        for place, length in enumerate(lengths.clip(0, width).reshape(-1).tolist())
    ]
    try:
        strings = [own.decode("utf-8", _ERRORS) for own in strings] if kind is str else strings
    except UnicodeDecodeError as error:
        raise FormatError(f"The text is not UTF-8: {error.reason}. Write it as a str.") from None
    if lengths.ndim == 1:
        return strings
    return np.array(strings, object).reshape(lengths.shape).tolist()
