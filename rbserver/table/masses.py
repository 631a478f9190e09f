"""The kernel's own check of priorities, for calls that must pass it before they change anything."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbserver.table.kernel_errors import bad_priority
from rbserver.table.settings import Priorities

_LARGEST_MASS = float(np.finfo(np.float32).max)


def are_converted(targets: Any, priority: Any) -> bool:
    """Whether they are NumPy's int64 and float64, of one shape."""
    alike = type(targets) is type(priority) is np.ndarray and targets.shape == priority.shape
    return bool(alike and targets.dtype == np.int64 and priority.dtype == np.float64)


def check(priority: NDArray[np.float64], table: Priorities) -> None:
    most = float(priority.max(initial=0))  # A NaN comes through both, and fails both tests.
    try:
        fits = most < math.inf and (most + table.eps) ** table.alpha <= _LARGEST_MASS
    except OverflowError:
        fits = False
    if priority.size and not (fits and priority.min() >= 0):
        raise bad_priority()
