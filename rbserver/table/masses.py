"""The kernel's own check of priorities, for calls that must pass it before they change anything."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbserver.table.reasons import bad_priority
from rbserver.table.settings import Priorities


def are_converted(targets: Any, priority: Any) -> bool:
    """Whether they are NumPy's int64 and float64, of one shape."""
    alike = type(targets) is type(priority) is np.ndarray and targets.shape == priority.shape
    return bool(alike and targets.dtype == np.int64 and priority.dtype == np.float64)


def check(priority: NDArray[np.float64], table: Priorities) -> None:
    with np.errstate(all="ignore"):
        fits = (priority + table.eps) ** table.alpha <= np.finfo(np.float32).max
    if not (np.isfinite(priority) & (priority >= 0) & fits).all():
        raise bad_priority()
