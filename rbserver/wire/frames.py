"""Between arrays and a message's raw frames, with no copy where that is worth it and safe."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rbserver.errors import FormatError
from rbserver.table import _native
from rbserver.table.dtypes import DTYPES, as_tensor
from rbserver.table.fields import Field, field_bytes, native_columns
from rbserver.table.plans import Arrays
from rbserver.wire import messages
from rbserver.wire.payloads import malformed

_JOINED_BYTES = 256 << 10  # Below this, one frame costs less than several.
_SMALLEST_KEPT = 64 << 10  # ZeroMQ gives a frame this long memory of its own.
_MOST_LENT = (messages.MAX_FRAMES - 3) // 2


def frames_of(arrays: Arrays, size: int) -> list[Any]:
    """For an answer of about `size` bytes: one frame, or one for each array."""
    return [b"".join(arrays)] if size <= _JOINED_BYTES else arrays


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

    def pack(
        self, leaves: Arrays, axes: int, raw_bits: bool, lend: bool
    ) -> tuple[list[int], list[Any]] | None:
        """The batch axes' sizes and the frames, or None. Frames that are not bytes are lent."""
        packed = self._codec.pack(leaves, axes, raw_bits, _MOST_LENT * lend)
        if packed is None:
            return None
        return packed[0], [part if type(part) is bytes else _bytes_of(part) for part in packed[1]]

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

    def __call__(self, frames: list[Any], lead: Sequence[int], as_torch: bool) -> Arrays:
        """An answer's arrays, which the caller owns."""
        if len(frames) == 1 and len(frames[0]) <= _JOINED_BYTES:
            arrays = self._codec.unpack(frames[0], lead, as_torch)
            if arrays is None:
                raise FormatError("The server's answer does not fit the schema. Connect again.")
            return arrays
        arrays = [
            view if _can_keep(view) else view.copy()
            for view in self.views([frame.buffer for frame in frames], tuple(lead))
        ]
        if not as_torch:
            return arrays
        return [as_tensor(a, field.dtype) for a, field in zip(arrays, self._fields, strict=True)]
