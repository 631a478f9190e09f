"""Casting a leaf to its field's dtype. Floats may change width; all else must lose nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient._rows import arrays
from rbserver.table.dtypes import DTYPES, dtype_name, in_numpy

_PACKED = "float4_e2m1fn_x2"  # Two numbers to an element: no cast keeps the shape.


class Lossy(Exception):
    """A cast would change `value`."""

    def __init__(self, value: object) -> None:
        self.value = value


def cast(leaf: Any, dtype: str) -> NDArray[Any]:
    """The bits of `leaf` as `dtype`, contiguous, in that type's NumPy type."""
    if arrays.is_tensor(leaf):
        given = dtype_name(leaf.dtype)
        if given == dtype:
            return _dense(arrays.tensor_bits(leaf), dtype)
        if given == _PACKED:
            raise Lossy(given)
        source = arrays.tensor_values(leaf)
    else:
        source = np.asarray(leaf)
    if dtype == _PACKED or source.dtype.kind == "O":  # An object is an integer beyond 64 bits.
        raise Lossy(source.flat[0] if source.size else source.dtype)
    if source.dtype.name != dtype:
        source = _convert(source, dtype)
    return _dense(source, dtype)


def _dense(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    plain = np.asarray(bits, DTYPES[dtype].numpy_type, order="C")
    return plain if plain.flags.aligned else plain.copy()


def _convert(source: NDArray[Any], dtype: str) -> NDArray[Any]:
    if source.dtype.kind == "c" and not dtype.startswith("complex"):
        _refuse(source, source.imag != 0)
        source = source.real
    if in_numpy(dtype):
        with np.errstate(all="ignore"):
            bits = result = source.astype(dtype)
    else:
        wide = source.astype(np.complex128 if dtype.startswith("complex") else np.float64)
        tensor = arrays.to_tensor(wide).to(getattr(arrays.torch(), dtype))
        bits, result = arrays.tensor_bits(tensor), arrays.tensor_values(tensor)
        # Some narrow floats saturate, or have no sign or infinity, where others overflow.
        limits = arrays.torch().finfo(tensor.dtype)
        outside = (wide.real > limits.max) | (wide.real < limits.min)
        _refuse(source, outside & (result != source))

    if source.dtype.kind in "fc" and result.dtype.kind in "fc":
        _refuse(source, np.isfinite(source) != np.isfinite(result))
    else:
        _refuse(source, _differ(result.real, source))
    return bits


def _differ(one: NDArray[Any], other: NDArray[Any]) -> Any:
    """Exactly. NumPy compares a 64-bit integer with a float by rounding it."""
    for integer, real in (one, other), (other, one):
        if integer.dtype.kind in "iu" and real.dtype.kind == "f":
            with np.errstate(all="ignore"):
                too_large = real.astype(np.float64) >= float(np.iinfo(integer.dtype).max + 1)
                return (real != integer) | too_large | (real.astype(integer.dtype) != integer)
    return one != other


def _refuse(source: NDArray[Any], changed: NDArray[np.bool_]) -> None:
    if changed.any():
        raise Lossy(source[changed].flat[0].item())


def wider(field_dtype: str, given: str) -> str:
    """A dtype that would take the values of both."""
    if not (in_numpy(field_dtype) and in_numpy(given)):
        return given
    if np.dtype(field_dtype).kind in "biu" and np.dtype(given).kind in "fc":
        return given
    return np.promote_types(field_dtype, given).name
