"""Between torch and NumPy. Torch is imported only when somebody asks for a tensor."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbserver.errors import ArgumentError
from rbserver.table import _native
from rbserver.table.dtypes import DTYPES, as_tensor, dtype_name, in_numpy
from rbserver.values import show


def require(module: str, advice: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ArgumentError(f"{module} is not installed. Install it, or {advice}.") from None


def torch() -> Any:
    return require("torch", 'pass output="numpy"')


@functools.cache
def kernels_use_torch() -> bool:
    """Let the kernels take and make tensors themselves, if this torch is new enough."""
    return _native.use_torch(torch().Tensor, torch().nn.Parameter, torch().UntypedStorage)


def is_tensor(value: object) -> bool:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(value, loaded.Tensor)


def tensor_problem(tensor: Any) -> str | None:
    """Why a tensor's values cannot be read, if they cannot."""
    if tensor.is_nested:
        return "a nested tensor. Pad it to one shape, or declare the field as Ragged in schema="
    if tensor.layout != torch().strided:
        return "a sparse tensor. Call to_dense() on it"
    if tensor.is_meta:
        return "a meta tensor, which has no values. Make it on a real device"
    try:
        storage = tensor.untyped_storage()
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        extent = (tensor.storage_offset() + last + 1) * tensor.element_size()
        if tensor.numel() and (extent > storage.nbytes() or not storage.data_ptr()):
            return "a tensor whose storage is freed or missing. Write one that holds its values"
    except RuntimeError:
        return "a tensor with no memory of its own, as inside vmap. Write it from outside"
    return None


def tensor_bits(tensor: Any) -> NDArray[Any]:
    """A tensor's elements in host memory, in the NumPy type that carries its dtype."""
    kernels_use_torch()
    name = dtype_name(tensor.dtype)
    if not in_numpy(name):
        plain = tensor.detach().resolve_conj().resolve_neg()
        tensor = plain.view(getattr(torch(), DTYPES[name].numpy_type))
    bits: NDArray[Any] = tensor.numpy(force=True)
    return bits


def tensor_values(tensor: Any) -> NDArray[Any]:
    """A tensor's values, widened exactly if NumPy lacks their dtype."""
    if not in_numpy(dtype_name(tensor.dtype)):
        tensor = tensor.to(torch().complex64 if tensor.is_complex() else torch().float32)
    return tensor_bits(tensor)


def to_tensor(bits: NDArray[Any], dtype: str | None = None) -> Any:
    torch()
    return as_tensor(bits, dtype)


def _numbers(name: str, value: object, kinds: str, wanted: str) -> NDArray[Any]:
    if is_tensor(value) and (problem := tensor_problem(value)):
        raise ArgumentError(f"{name} is {problem}.")
    try:
        array = tensor_values(value) if is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.size and array.dtype.kind not in kinds:
        raise ArgumentError(f"{name} must be {wanted}, not {show(value)}.")
    return array


def integers(name: str, value: object) -> NDArray[np.int64]:
    array = _numbers(name, value, "iu", "an integer or an array of integers")
    if array.dtype == np.uint64 and (array >> 63).any():
        raise ArgumentError(f"{name} must fit in an int64, unlike {show(value)}.")
    return array.astype(np.int64, order="C")


def numbers(name: str, value: object) -> NDArray[Any]:
    return _numbers(name, value, "biuf", "a number or an array of numbers")


def reals(name: str, value: object) -> NDArray[np.float64]:
    return numbers(name, value).astype(np.float64, order="C")
