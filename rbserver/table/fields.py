"""The kinds of value that a row can hold. Those of varying length are stored as two arrays."""

import contextlib
import dataclasses
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rbserver.errors import SchemaError
from rbserver.table.dtypes import DTYPES, dtype_name
from rbserver.values import real, show, whole

MAX_DIMS = 30
DEFAULT_TEXT_BYTES = 256
_MAX_ELEMENTS = 2**48
_SCALED = "uint8", "int8", "int16"
_LETTERS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d", "bfloat16": "f"}
_LETTERS |= {f"int{8 << n}": letter for n, letter in enumerate("bhiq")}
_LETTERS |= {f"uint{8 << n}": letter for n, letter in enumerate("BHIQ")}


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One array of a row: its shape, without batch axes, and its dtype.

    A write that lacks the field stores its `default`, if it has one. With a `scale`, it is written
    and read as floats, and stored as whole multiples of that.

    >>> Field((4,), "float32")
    Field((4,), 'float32')
    """

    shape: tuple[int, ...]
    dtype: str
    default: float | None = dataclasses.field(default=None, compare=False)
    scale: float | None = None

    holds_strings = False  # Whether users write and read it as `str`, which stays on the host.

    def __init__(
        self,
        shape: Sequence[int] | int = (),
        dtype: Any = "float32",
        *,
        default: Any = None,
        scale: float | None = None,
    ) -> None:
        dims = shape if isinstance(shape, list | tuple) else (shape,)
        sizes = tuple(whole("Each size in a field's shape", dim) for dim in dims)
        if len(sizes) > MAX_DIMS or math.prod(filter(None, sizes)) > _MAX_ELEMENTS:
            raise SchemaError(f"A field of shape {show(sizes)} is too large. Split it up.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", name := dtype_name(dtype))
        if scale is not None:
            if name not in _SCALED or (scale := real("scale", scale, 1e30)) < 1e-30:
                raise SchemaError(
                    f"A scale must be above 0, and of a field of {', '.join(_SCALED)}; not "
                    f"{show(scale)} of {name}."
                )
            object.__setattr__(self, "scale", scale)
        if default is not None:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                default = round(float(default) / scale) if scale else default
            kept = number_of(_bits_of(default, name, "The default of a Field"), name)
            object.__setattr__(self, "default", kept * scale if scale else kept)

    def __repr__(self) -> str:
        more = [f", {k}={_shown(v)}" for k, v in self._options().items()]
        return f"Field({self.shape}, {self.dtype!r}{''.join(more)})"

    def _options(self) -> dict[str, float]:
        given = {"default": self.default, "scale": self.scale}
        return {name: value for name, value in given.items() if value is not None}

    def described(self) -> dict[str, object]:
        """A release that knows no scale must refuse one, so that is a kind of its own."""
        numbers = {
            name: repr(float(v)) if isinstance(v, float) else v
            for name, v in self._options().items()
        }
        kind = "scaled" if self.scale else "array"
        return {"kind": kind, "dtype": self.dtype, "shape": self.shape, **numbers}

    @classmethod
    def from_description(cls, node: Any) -> "Field":
        given = {name: node[name] for name in ("default", "scale") if name in node}
        numbers = {name: float(v) if isinstance(v, str) else v for name, v in given.items()}
        return cls(node["shape"], node["dtype"], **numbers)

    def parts(self) -> dict[str, "Field"]:
        """The arrays that hold it, unless it is one."""
        return {}


@dataclass(frozen=True, init=False, repr=False)
class Text:
    """A `str` of up to `max_bytes` bytes of UTF-8. A batch has a list of them.

    Compiled code gets {"bytes": uint8 [..., max_bytes], "length": int64 [...]} instead.

    >>> rb = ReplayBuffer(1000, schema={"task": Text(64)})
    >>> index = rb.extend({"task": ["open the door", "close it"]})
    """

    max_bytes: int

    holds_strings = True

    def __init__(self, max_bytes: int = DEFAULT_TEXT_BYTES) -> None:
        object.__setattr__(self, "max_bytes", whole("max_bytes", max_bytes, 1, _MAX_ELEMENTS))

    def __repr__(self) -> str:
        return f"Text({self.max_bytes})"

    def described(self) -> dict[str, object]:
        return {"kind": "text", "max_bytes": self.max_bytes}

    @classmethod
    def from_description(cls, node: Any) -> "Text":
        return cls(node["max_bytes"])

    def parts(self) -> dict[str, Field]:
        return {"bytes": Field(self.max_bytes, "uint8"), "length": Field((), "int64")}

    def fillers(self) -> dict[str, bytes]:
        """The parts that are not padded with zeros, each with one element of its padding."""
        return {}

    def encode(self, strings: Any) -> dict[str, Any]:
        """A string, or nested lists of them, as the NumPy arrays that compiled code can write."""
        from rbserver.table import text  # It imports NumPy, which a server does without.

        return dict(zip(("bytes", "length"), text.encode(strings, self.max_bytes), strict=True))

    @staticmethod
    def decode(encoded: Any) -> Any:
        """The string, or nested lists of them, that compiled code sampled as bytes and a length."""
        from rbserver.table import text

        return text.decode(*text.arrays_of(encoded))


@dataclass(frozen=True, init=False, repr=False)
class Ragged:
    """Up to `max_len` items of one `shape`. A batch has {"values": padded, "length": int64}.

    >>> rb = ReplayBuffer(1000, schema={"tokens": Ragged(512, "int64", pad=-100)})
    >>> index = rb.extend({"tokens": [torch.arange(3), torch.arange(5)]})
    >>> rb.sample(4)["tokens"]["values"].shape
    torch.Size([4, 512])
    """

    max_len: int
    dtype: str
    shape: tuple[int, ...]
    _pad_bits: bytes

    holds_strings = False

    def __init__(
        self, max_len: int, dtype: Any = "float32", shape: Sequence[int] | int = (), pad: Any = 0
    ) -> None:
        max_len, item = whole("max_len", max_len, 1), Field(shape, dtype)
        Field((max_len, *item.shape))  # Refuses one that is too large.
        object.__setattr__(self, "max_len", max_len)
        object.__setattr__(self, "dtype", item.dtype)
        object.__setattr__(self, "shape", item.shape)
        object.__setattr__(self, "_pad_bits", _bits_of(pad, item.dtype, "The pad of a Ragged"))

    @property
    def pad(self) -> float:
        return number_of(self._pad_bits, self.dtype)

    def __repr__(self) -> str:
        return f"Ragged({self.max_len}, {self.dtype!r}, {self.shape}, pad={_shown(self.pad)})"

    def described(self) -> dict[str, object]:
        item = Field(self.shape, self.dtype).described()
        return {**item, "kind": "ragged", "max_len": self.max_len, "pad": self._pad_bits.hex()}

    @classmethod
    def from_description(cls, node: Any) -> "Ragged":
        item, bits = Field.from_description(node), bytes.fromhex(node["pad"])
        if len(bits) != DTYPES[item.dtype].itemsize:
            raise ValueError("a pad has the wrong size")
        return cls(node["max_len"], item.dtype, item.shape, number_of(bits, item.dtype))

    def parts(self) -> dict[str, Field]:
        values = Field((self.max_len, *self.shape), self.dtype)
        return {"values": values, "length": Field((), "int64")}

    def fillers(self) -> dict[str, bytes]:
        return {"values": self._pad_bits} if any(self._pad_bits) else {}


Entry: TypeAlias = Field | Text | Ragged
KINDS: dict[str, type[Entry]] = {"array": Field, "scaled": Field, "text": Text, "ragged": Ragged}


def _shown(number: float) -> str:
    return repr(number) if math.isfinite(number) else f"float('{number}')"


def _bits_of(pad: Any, dtype: str, what: str) -> bytes:
    size, letter = DTYPES[dtype].itemsize, _LETTERS.get(dtype)
    try:
        if letter is None and float(pad) == 0 and not isinstance(pad, str):
            return bytes(size)
        if letter and letter in "efd":  # A bfloat16 is the top of a float32.
            return struct.pack(f"<{letter}", pad)[-size:]
        if letter and int(pad) == pad and (letter != "?" or pad in (0, 1)):
            return struct.pack(f"<{letter}", int(pad))
    except (struct.error, TypeError, ValueError, OverflowError, RuntimeError):
        pass
    advice = "Give a number that it can hold" if letter else "That dtype takes only 0"
    raise SchemaError(f"{what} of {dtype} cannot be {show(pad)}. {advice}.")


def number_of(bits: bytes, dtype: str) -> float:
    if (letter := _LETTERS.get(dtype)) is None:
        return 0
    number: float = struct.unpack(f"<{letter}", bits.rjust(struct.calcsize(letter), b"\0"))[0]
    return number


def pad_bits(ragged: Ragged) -> bytes:
    return ragged._pad_bits


def field_bytes(field: Field) -> int:
    return math.prod(field.shape) * DTYPES[field.dtype].itemsize


def native_columns(
    fields: Iterable[Field],
) -> list[tuple[tuple[int, int, int], str, tuple[int, ...]]]:
    return [(*DTYPES[field.dtype], field.shape) for field in fields]
