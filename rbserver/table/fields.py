"""The kinds of value that a row can hold. Those of varying length are two arrays each."""

import contextlib
import dataclasses
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from rbserver.errors import SchemaError
from rbserver.table.dtypes import DTYPES, dtype_name
from rbserver.values import choice, flag, real, show, whole

MAX_DIMS = 30
DEFAULT_TEXT_BYTES = 256
MAX_VALUE_BYTES = 2**28  # Of one value in the heap, before it is compressed.
CODECS = ("lz4", "zstd", "jpeg")
_SMALLEST_COMPRESSED = 32
_MAX_ELEMENTS = 2**48
_SCALED = "uint8", "int8", "int16"
_LETTERS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d", "bfloat16": "f"}
_LETTERS |= {f"int{8 << n}": letter for n, letter in enumerate("bhiq")}
_LETTERS |= {f"uint{8 << n}": letter for n, letter in enumerate("BHIQ")}


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One array of a row: its shape, without batch axes, and its dtype.

    A write that lacks the field stores its `default`, if it has one. With a `scale`, it is written
    and read as floats, and stored as whole multiples of that. In a queue with tasks, a `late`
    field of any kind is left out of writes, and filled afterwards.

    >>> Field((4,), "float32")
    Field((4,), 'float32')
    """

    shape: tuple[int, ...]
    dtype: str
    default: float | None = dataclasses.field(default=None, compare=False)
    scale: float | None = None
    late: bool = False

    holds_strings = False  # Whether users write and read it as `str`, which stays on the host.
    in_heap = False

    def __init__(
        self,
        shape: Sequence[int] | int = (),
        dtype: Any = "float32",
        *,
        default: Any = None,
        scale: float | None = None,
        late: bool = False,
    ) -> None:
        object.__setattr__(self, "late", flag("late", late))
        if late and default is not None:
            raise SchemaError("A late field is in no write, so it takes no default. Leave one out.")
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
        return f"Field({self.shape}, {self.dtype!r}{''.join(more)}{_shown_late(self)})"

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
        return {
            "kind": kind,
            "dtype": self.dtype,
            "shape": self.shape,
            **numbers,
            **_described_late(self),
        }

    @classmethod
    def from_description(cls, node: Any) -> "Field":
        given = {name: node[name] for name in ("default", "scale") if name in node}
        numbers = {name: float(v) if isinstance(v, str) else v for name, v in given.items()}
        return cls(node["shape"], node["dtype"], **numbers, late=node.get("late", False))

    def parts(self) -> dict[str, "Field"]:
        """The arrays that hold it, unless it is one."""
        return {}

    def plain(self) -> "Field":
        """The same values, however they are stored."""
        return self

    def shaped(self, shape: Sequence[int]) -> "Field":
        """Of one of its frames."""
        return Field(shape, self.dtype)


@dataclass(frozen=True, init=False, repr=False)
class Compressed(Field):
    """An array that writers compress and readers decompress. With `frames=`, each frame is.

    "lz4" and "zstd" give back every bit. "jpeg" is lossy, and takes uint8 pictures. The table has
    room for rows that shrink to 1 / `ratio` of their size; if they do not, the oldest go early.

    >>> rb = ReplayBuffer(1000, schema={"obs": Compressed((84, 84), "uint8", "lz4", ratio=10)})
    >>> index = rb.extend({"obs": torch.zeros(64, 84, 84, dtype=torch.uint8)})
    >>> rb.sample(4)["obs"].shape
    torch.Size([4, 84, 84])
    """

    codec: str = "lz4"
    ratio: float = 2.0
    quality: int | None = None

    in_heap = True

    def __init__(
        self,
        shape: Sequence[int] | int,
        dtype: Any = "uint8",
        codec: str = "lz4",
        ratio: float = 2.0,
        *,
        quality: int | None = None,
        late: bool = False,
    ) -> None:
        super().__init__(shape, dtype, late=late)
        choice("codec", codec, CODECS)
        if not _SMALLEST_COMPRESSED <= field_bytes(self) <= MAX_VALUE_BYTES:
            raise SchemaError(
                f"A Compressed field has from {_SMALLEST_COMPRESSED} to {MAX_VALUE_BYTES:,} bytes, "
                f"not {field_bytes(self):,}. Make it a Field."
            )
        if (ratio := real("ratio", ratio, 1e9)) < 0.5:
            raise SchemaError(
                f"ratio is the raw size over the compressed size, such as 10, not {ratio:g}."
            )
        if codec == "jpeg":
            if self.dtype != "uint8" or len(self.shape) < 2:
                raise SchemaError(
                    f'"jpeg" takes pictures of uint8, not {self.plain()}. Choose "lz4" or "zstd".'
                )
            quality = whole("quality", 90 if quality is None else quality, 1, 100)
        elif quality is not None:
            raise SchemaError(f'quality is for "jpeg", and {codec!r} loses nothing. Leave it out.')
        for name, value in (("codec", codec), ("ratio", ratio), ("quality", quality)):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        more = f", quality={self.quality}" * bool(self.quality) + _shown_late(self)
        return (
            f"Compressed({self.shape}, {self.dtype!r}, {self.codec!r}, ratio={self.ratio:g}{more})"
        )

    def described(self) -> dict[str, object]:
        own = {"codec": self.codec, "ratio": self.ratio, "quality": self.quality}
        return {**self.plain().described(), "kind": "compressed", **own}

    @classmethod
    def from_description(cls, node: Any) -> "Compressed":
        given = (node[name] for name in ("shape", "dtype", "codec", "ratio"))
        return cls(*given, quality=node["quality"], late=node.get("late", False))

    def plain(self) -> Field:
        return Field(self.shape, self.dtype, late=self.late)

    def shaped(self, shape: Sequence[int]) -> Field:
        return Compressed(shape, self.dtype, self.codec, self.ratio, quality=self.quality)


@dataclass(frozen=True, init=False, repr=False)
class Text:
    """A `str` of up to `max_bytes` bytes of UTF-8. A batch has a list of them.

    Compiled code gets {"bytes": uint8 [..., max_bytes], "length": int64 [...]} instead. With a
    `mean` size, each takes its own size, from a heap that has room for so much a row.

    >>> rb = ReplayBuffer(1000, schema={"task": Text(64)})
    >>> index = rb.extend({"task": ["open the door", "close it"]})
    """

    max_bytes: int
    mean: float | None = None
    late: bool = False

    holds_strings = True
    item_type: ClassVar[type] = str

    def __init__(
        self, max_bytes: int = DEFAULT_TEXT_BYTES, mean: float | None = None, *, late: bool = False
    ) -> None:
        object.__setattr__(self, "late", flag("late", late))
        object.__setattr__(self, "max_bytes", whole("max_bytes", max_bytes, 1, _MAX_ELEMENTS))
        object.__setattr__(self, "mean", _checked_mean(mean, self.parts()["bytes"]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.max_bytes}{_shown_mean(self.mean)}{_shown_late(self)})"

    @property
    def in_heap(self) -> bool:
        return self.mean is not None

    def plain(self) -> "Text":
        return type(self)(self.max_bytes, late=self.late)

    def described(self) -> dict[str, object]:
        kind = "text" if self.item_type is str else "bytes"
        return {
            "kind": kind,
            "max_bytes": self.max_bytes,
            **_described_mean(self.mean),
            **_described_late(self),
        }

    @classmethod
    def from_description(cls, node: Any) -> "Text":
        return cls(node["max_bytes"], node.get("mean"), late=node.get("late", False))

    def parts(self) -> dict[str, Field]:
        return {"bytes": Field(self.max_bytes, "uint8"), "length": Field((), "int64")}

    def fillers(self) -> dict[str, bytes]:
        """The parts that are not padded with zeros, each with one element of its padding."""
        return {}

    def encode(self, strings: Any) -> dict[str, Any]:
        """A string, or nested lists of them, as the NumPy arrays that compiled code can write."""
        from rbserver.table import text  # It imports NumPy, which a server does without.

        padded = text.encode(strings, self.max_bytes, None, self.item_type)
        return dict(zip(("bytes", "length"), padded, strict=True))

    @classmethod
    def decode(cls, encoded: Any) -> Any:
        """The string, or nested lists of them, that compiled code sampled as bytes and a length."""
        from rbserver.table import text

        return text.decode(*text.arrays_of(encoded), cls.item_type)


class Bytes(Text):
    """As `Text`, for a `bytes` of up to `max_bytes`.

    >>> rb = ReplayBuffer(1000, schema={"png": Bytes(1_000_000, mean=20_000)})
    >>> index = rb.extend({"png": [b"one", b"another"]})
    >>> rb[1]
    {'png': b'another'}
    """

    item_type = bytes


@dataclass(frozen=True, init=False, repr=False)
class Ragged:
    """Up to `max_len` items of one `shape`. A batch has {"values": padded, "length": int64}.

    With a `mean` length, each row takes its own length, from a heap that has room for so many.

    >>> rb = ReplayBuffer(1000, schema={"tokens": Ragged(512, "int64", pad=-100)})
    >>> index = rb.extend({"tokens": [torch.arange(3), torch.arange(5)]})
    >>> rb.sample(4)["tokens"]["values"].shape
    torch.Size([4, 512])
    """

    max_len: int
    dtype: str
    shape: tuple[int, ...]
    _pad_bits: bytes
    mean: float | None = None
    late: bool = False

    holds_strings = False

    def __init__(
        self,
        max_len: int,
        dtype: Any = "float32",
        shape: Sequence[int] | int = (),
        pad: Any = 0,
        *,
        mean: float | None = None,
        late: bool = False,
    ) -> None:
        object.__setattr__(self, "late", flag("late", late))
        max_len, item = whole("max_len", max_len, 1), Field(shape, dtype)
        Field((max_len, *item.shape))  # Refuses one that is too large.
        object.__setattr__(self, "max_len", max_len)
        object.__setattr__(self, "dtype", item.dtype)
        object.__setattr__(self, "shape", item.shape)
        object.__setattr__(self, "_pad_bits", _bits_of(pad, item.dtype, "The pad of a Ragged"))
        object.__setattr__(self, "mean", _checked_mean(mean, self.parts()["values"]))

    @property
    def in_heap(self) -> bool:
        return self.mean is not None

    def plain(self) -> "Ragged":
        return (
            Ragged(self.max_len, self.dtype, self.shape, self.pad, late=self.late)
            if self.mean
            else self
        )

    @property
    def pad(self) -> float:
        return number_of(self._pad_bits, self.dtype)

    def __repr__(self) -> str:
        more = f"pad={_shown(self.pad)}{_shown_mean(self.mean)}{_shown_late(self)}"
        return f"Ragged({self.max_len}, {self.dtype!r}, {self.shape}, {more})"

    def described(self) -> dict[str, object]:
        item = Field(self.shape, self.dtype).described()
        return {
            **item,
            "kind": "ragged",
            "max_len": self.max_len,
            "pad": self._pad_bits.hex(),
            **_described_mean(self.mean),
            **_described_late(self),
        }

    @classmethod
    def from_description(cls, node: Any) -> "Ragged":
        item, bits = Field.from_description(node), bytes.fromhex(node["pad"])
        if len(bits) != DTYPES[item.dtype].itemsize:
            raise ValueError("a pad has the wrong size")
        return cls(
            node["max_len"],
            item.dtype,
            item.shape,
            number_of(bits, item.dtype),
            mean=node.get("mean"),
            late=item.late,
        )

    def parts(self) -> dict[str, Field]:
        values = Field((self.max_len, *self.shape), self.dtype)
        return {"values": values, "length": Field((), "int64")}

    def fillers(self) -> dict[str, bytes]:
        return {"values": self._pad_bits} if any(self._pad_bits) else {}


Entry: TypeAlias = Field | Text | Ragged
KINDS: dict[str, type[Entry]] = {
    "array": Field,
    "scaled": Field,
    "compressed": Compressed,
    "text": Text,
    "bytes": Bytes,
    "ragged": Ragged,
}


def _checked_mean(mean: object, values: Field) -> float | None:
    if mean is None:
        return None
    if not 0 < (number := real("mean", mean)) <= values.shape[0]:
        raise SchemaError(
            f"mean is the average length, so it lies above 0 and up to the bound of "
            f"{values.shape[0]:,}, unlike {show(mean)}."
        )
    if not 0 < field_bytes(values) <= MAX_VALUE_BYTES:
        raise SchemaError(
            f"With mean=, the bound is from 1 to {MAX_VALUE_BYTES:,} bytes, not "
            f"{field_bytes(values):,}. Change it."
        )
    return number


def _shown_mean(mean: float | None) -> str:
    return f", mean={mean:.12g}" if mean else ""


def _shown_late(entry: "Entry") -> str:
    return ", late=True" * entry.late


def _described_late(entry: "Entry") -> dict[str, bool]:
    return {"late": True} if entry.late else {}


def _described_mean(mean: float | None) -> dict[str, float]:
    return {"mean": mean} if mean else {}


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
