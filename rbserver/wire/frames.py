"""Between arrays and a message's raw frames, with no copy where that is worth it and safe."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rbserver.errors import FormatError
from rbserver.table import _native
from rbserver.table.coder import Coder, Indirect, damaged, merged
from rbserver.table.dtypes import DTYPES, as_tensor
from rbserver.table.fields import Field, field_bytes, native_columns
from rbserver.table.header import Header
from rbserver.table.plans import Arrays, Places, ReadPlan
from rbserver.table.recoding import Recoder, RecordForm
from rbserver.table.schema import Schema
from rbserver.wire import messages
from rbserver.wire.payloads import malformed

_JOINED_BYTES = 256 << 10  # Below this, one frame costs less than several.
_SMALLEST_KEPT = 64 << 10  # ZeroMQ gives a frame this long memory of its own.
_MOST_LENT = (messages.MAX_FRAMES - 4) // 2  # The rest are for an arena, env ids and priorities.
_KEPT = 32


def _can_keep(view: Any) -> bool:
    """A frame lies at a multiple of 8, and torch needs 16 to treat doubles as complex."""
    return bool(view.nbytes >= _SMALLEST_KEPT and view.itemsize <= 4 and view.flags.behaved)


def _bytes_of(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.reshape(-1).view(np.uint8)
    flat = leaf.detach().as_strided((leaf.numel(),), (1,))
    return flat.view(sys.modules["torch"].uint8).numpy()


class Framing:
    """For arrays of these fields, which lie one after another, none split between two frames."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._codec = _native.Codec(native_columns(fields))
        self._fields = fields
        self._columns = [
            (field.shape, np.dtype(DTYPES[field.dtype].numpy_type), field_bytes(field))
            for field in fields
        ]
        self.row_bytes = sum(size for _, _, size in self._columns)

    def bytes_of(self, count: int, frames: Sequence[memoryview]) -> int:
        """The memory that so many rows take once they are read from those frames."""
        return count * self.row_bytes

    def pack(
        self, leaves: Arrays, axes: int, raw_bits: bool, lend: bool
    ) -> tuple[list[int], list[Any]] | None:
        """The batch axes' sizes and the frames, or None. Frames that are not bytes are lent."""
        packed = self._codec.pack(leaves, axes, raw_bits, _MOST_LENT * lend)
        if packed is None or (len(packed[1]) == 1 and type(packed[1][0]) is bytes):
            return packed
        return packed[0], [part if type(part) is bytes else _bytes_of(part) for part in packed[1]]

    def answer(self, arrays: Arrays, size: int) -> list[Any]:
        """For NumPy arrays of about `size` bytes: one frame, or one for each."""
        return [b"".join(arrays)] if size <= _JOINED_BYTES else arrays

    def views(self, frames: Sequence[memoryview], lead: tuple[int, ...]) -> Arrays:
        """NumPy arrays over the frames' own memory, in the fields' NumPy types."""
        count, arrays = math.prod(lead), []
        rest, frame, used = iter(frames), memoryview(b""), 0
        try:
            for shape, dtype, size in self._columns:
                while count * size and used == len(frame):
                    frame, used = next(rest), 0
                arrays.append(np.ndarray(lead + shape, dtype, frame, used))
                used += count * size
        except (StopIteration, TypeError, ValueError):
            raise malformed("size") from None
        if used < len(frame) or any(rest):
            raise malformed("size")
        return arrays

    def __call__(self, frames: list[memoryview], lead: Sequence[int], as_torch: bool) -> Arrays:
        """An answer's arrays, which the caller owns."""
        if len(frames) == 1 and len(frames[0]) <= _JOINED_BYTES:
            arrays = self._codec.unpack(frames[0], lead, as_torch)
            if arrays is None:
                raise FormatError("The server's answer does not fit the schema. Connect again.")
            return arrays
        arrays = [
            view if _can_keep(view) else view.copy() for view in self.views(frames, tuple(lead))
        ]
        if not as_torch:
            return arrays
        return [as_tensor(a, field.dtype) for a, field in zip(arrays, self._fields, strict=True)]


class CodedFraming:
    """The same, where some fields travel as references, and a last frame is their arena.

    Those of the heap are left as `Indirect`s. The others are arrays at both ends.
    """

    def __init__(self, coder: Coder) -> None:
        self._coder, self._references = coder, Framing(coder.fields)
        self._inline = {place for place, own in coder.encodings.items() if not own.mean_bytes}
        self.row_bytes = coder.usual_bytes

    def bytes_of(self, count: int, frames: Sequence[memoryview]) -> int:
        widened = sum(field_bytes(self._coder.encodings[place].field) for place in self._inline)
        return count * widened + sum(map(len, frames))

    def _apart(self, leaves: Arrays) -> tuple[Arrays, Any]:
        references, arena = merged(leaves[place] for place in self._coder.encodings)
        for place, own in zip(self._coder.encodings, references, strict=True):
            leaves[place] = own
        return leaves, arena

    def _together(self, arrays: Arrays, arena: Any, as_torch: bool) -> Arrays:
        for place in self._coder.encodings:
            arrays[place] = Indirect(np.asarray(arrays[place]), arena)
        return self._coder.decode(arrays, as_torch, only=self._inline)

    def pack(
        self, leaves: Arrays, axes: int, raw_bits: bool, lend: bool
    ) -> tuple[list[int], list[Any]] | None:
        if (encoded := self._coder.encode(leaves, raw_bits)) is None:
            return None
        arrays, arena = self._apart(encoded)
        packed = self._references.pack(arrays, axes, raw_bits, lend)
        return packed and (packed[0], [*packed[1], memoryview(arena) if lend else bytes(arena)])

    def answer(self, arrays: Arrays, size: int) -> list[Any]:
        if (encoded := self._coder.encode(arrays, True)) is None:
            raise damaged()
        arrays, arena = self._apart(encoded)
        return [
            *self._references.answer(arrays, sum(own.nbytes for own in arrays)),
            memoryview(arena),
        ]

    def views(self, frames: Sequence[memoryview], lead: tuple[int, ...]) -> Arrays:
        if not frames:
            raise malformed("number of frames")
        return self._together(self._references.views(frames[:-1], lead), frames[-1], False)

    def __call__(self, frames: list[memoryview], lead: Sequence[int], as_torch: bool) -> Arrays:
        arrays = self._references(frames[:-1], lead, as_torch)
        return self._together(arrays, frames[-1], as_torch)


AnyFraming: TypeAlias = Framing | CodedFraming


class Framings:
    """For the calls on one table. Unless `coded`, the other side knows of no arenas."""

    def __init__(self, header: Header, schema: Schema, coded: bool) -> None:
        self._schema = schema
        self.encodings = header.encodings(schema) if coded else {}
        #: A message says so where its arrays may be.
        self.flags = {"coded": True} if self.encodings else {}
        self.rows = self._of(schema.fields, None)
        self.written = (
            self._rows_with(schema.places_of(schema.written.paths), (), ())
            if schema.late
            else self.rows
        )
        self.rows_with = functools.lru_cache(_KEPT)(self._rows_with)
        self._forms = [
            RecordForm(schema, own) for own in (header.heap_encodings(schema), self.encodings)
        ]

    @functools.cached_property
    def sending(self) -> Recoder:
        """From a table's records to a message's."""
        return Recoder(*self._forms)

    @functools.cached_property
    def receiving(self) -> Recoder:
        return Recoder(*reversed(self._forms))

    def _of(self, fields: Sequence[Field], origins: Sequence[int] | None) -> AnyFraming:
        coder = Coder.of(fields, self.encodings, origins)
        return CodedFraming(coder) if coder.encodings else Framing(fields)

    def _rows_with(
        self, places: Places | None, before: tuple[Field, ...], after: tuple[Field, ...]
    ) -> AnyFraming:
        origins = (*[-1] * len(before), *(places or range(len(self._schema.fields))))
        return self._of([*before, *self._schema.fields_at(places), *after], origins)

    def results(self, plan: ReadPlan, places: Places | None, info: bool) -> AnyFraming:
        return self._of(plan.results(places, info), plan.origins(places))
