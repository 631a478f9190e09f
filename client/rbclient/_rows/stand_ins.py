"""Leaves with a kind and a shape but no memory, to check rows whose values are out of reach."""

from typing import Any

import numpy as np

from rbclient._rows import arrays

NUMBERS = {"bool": False, "int": 0, "float": 0.0, "complex": 0j}


def stand_in(kind: Any, detail: Any) -> object:
    """From a dtype and a shape, "str" and its value, or the name of another type."""
    if isinstance(kind, np.dtype):
        return np.broadcast_to(np.zeros((), kind), detail)
    if kind == "str":
        return detail
    if isinstance(kind, str):  # Any other name is of a type that a table refuses.
        return NUMBERS[kind] if kind in NUMBERS else type(kind, (), {})()
    one = arrays.to_tensor(np.zeros(kind.itemsize, np.uint8)).view(kind)
    return one.reshape(()).expand(detail)
