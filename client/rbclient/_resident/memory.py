"""Taking a device's memory."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from rbclient._torch import shortcuts
from rbserver.errors import StorageError
from rbserver.table import HAS_KERNELS, _native, system
from rbserver.table.fields import Field

Spec: TypeAlias = tuple[tuple[int, ...], torch.dtype]

_INDEXED = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_of(field: Field) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, field.dtype)
    return dtype


def column_spec(field: Field, rows: int) -> Spec:
    """Torch cannot index every dtype, so the rarer ones are held as integers of their width."""
    dtype = dtype_of(field)
    return (rows, *field.shape), dtype if field.dtype in _INDEXED else _BITS.get(
        dtype.itemsize, dtype
    )


def static(tensor: Tensor) -> Tensor:
    shortcuts.mark_static(tensor)
    return tensor


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device != "cpu" or size < _native.HUGE_PAGE or not HAS_KERNELS:
        return torch.zeros(shape, dtype=dtype, device=device)
    # Torch's own memory has small pages, and each row that is drawn would miss the TLB.
    return torch.frombuffer(system.map_memory(size), dtype=dtype).view(shape).detach()


def zeros(specs: Sequence[Spec], device: str, what: str) -> list[Tensor]:
    """All of them, or an error that says how much they need."""
    needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)
    if needed < (system.free_memory() if device == "cpu" else 2**63):
        try:
            with torch.inference_mode(False):
                return [static(_zeros(shape, dtype, device)) for shape, dtype in specs]
        except torch.OutOfMemoryError:
            pass
    raise StorageError(
        f"{what} needs {needed:,} bytes on {device!r}, which has less free. Lower the capacity, "
        "store narrower dtypes, or leave out resident=True."
    )


def filled(value: float, dtype: torch.dtype, device: str, shape: tuple[int, ...] = ()) -> Tensor:
    with torch.inference_mode(False):
        return static(torch.full(shape, value, dtype=dtype, device=device))
