"""The element types that a field can have."""

import sys
from typing import Any, NamedTuple

from rbserver.errors import SchemaError
from rbserver.values import show, suggest


class DType(NamedTuple):
    dlpack: tuple[int, int, int]  # Type code, bits and lanes.
    numpy_type: str  # The NumPy type that holds its bits: itself, unless NumPy lacks it.

    @property
    def itemsize(self) -> int:
        return self.dlpack[1] * self.dlpack[2] // 8


def _family(prefix: str, code: int, *widths: int) -> dict[str, DType]:
    return {f"{prefix}{bits}": DType((code, bits, 1), f"{prefix}{bits}") for bits in widths}


DTYPES = {
    "bool": DType((6, 8, 1), "bool"),
    **_family("int", 0, 8, 16, 32, 64),
    **_family("uint", 1, 8, 16, 32, 64),
    **_family("float", 2, 16, 32, 64),
    **_family("complex", 5, 64, 128),
    "bfloat16": DType((4, 16, 1), "uint16"),
    "complex32": DType((5, 32, 1), "uint32"),
    "float8_e4m3fn": DType((10, 8, 1), "uint8"),
    "float8_e4m3fnuz": DType((11, 8, 1), "uint8"),
    "float8_e5m2": DType((12, 8, 1), "uint8"),
    "float8_e5m2fnuz": DType((13, 8, 1), "uint8"),
    "float8_e8m0fnu": DType((14, 8, 1), "uint8"),
    "float4_e2m1fn_x2": DType((17, 4, 2), "uint8"),
}

PYTHON_NUMBERS: dict[type, str] = {
    bool: "bool",
    int: "int64",
    float: "float32",
    complex: "complex64",
}


def in_numpy(name: str) -> bool:
    return DTYPES[name].numpy_type == name


def as_tensor(bits: Any, name: str | None = None) -> Any:
    """A NumPy array as a tensor, of the dtype `name` if it carries that. Torch must be loaded."""
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(bits)
    return tensor if name is None or in_numpy(name) else tensor.view(getattr(torch, name))


def dtype_name(dtype: Any) -> str:
    """The name of a dtype given as a string, a torch or NumPy dtype, or a Python number type."""
    numpy = sys.modules.get("numpy")
    if isinstance(dtype, type) and dtype in PYTHON_NUMBERS:
        return PYTHON_NUMBERS[dtype]
    if numpy and isinstance(dtype, type) and issubclass(dtype, numpy.generic):
        dtype = numpy.dtype(dtype)
    name = str(dtype.name if numpy and isinstance(dtype, numpy.dtype) else dtype)
    name = name.removeprefix("torch.")
    if name in ("float", "int"):
        raise SchemaError(
            f"The dtype {name!r} has no width. Did you mean '{name}32' or '{name}64'?"
        )
    if name not in DTYPES:
        raise SchemaError(f"A field cannot have dtype {show(name)}. {suggest(name, DTYPES)}")
    return name
