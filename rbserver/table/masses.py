"""The kernel's own check of priorities, for calls that must pass it before they change anything."""

import numpy as np
from numpy.typing import NDArray

from rbserver.table.reasons import bad_priority
from rbserver.table.settings import Priorities


def check(priority: NDArray[np.float64], table: Priorities) -> None:
    with np.errstate(all="ignore"):
        fits = (priority + table.eps) ** table.alpha <= np.finfo(np.float32).max
    if not (np.isfinite(priority) & (priority >= 0) & fits).all():
        raise bad_priority()
