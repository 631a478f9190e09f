"""Bringing priorities to the shape of the rows that they are for."""

import numpy as np
from numpy.typing import NDArray

from rbclient._rows import arrays
from rbserver.errors import ArgumentError
from rbserver.table.header import Header
from rbserver.table.kernel_errors import not_for_queues
from rbserver.table.samplers.prioritized import no_priorities
from rbserver.table.settings import Priorities


def required(header: Header) -> Priorities:
    if header.on_full:
        raise not_for_queues("priorities")
    if header.priorities is None:
        raise no_priorities()
    return header.priorities


def fit(
    priority: object, shape: tuple[int, ...], mask: object = None, reduce: str = "max"
) -> NDArray[np.float64]:
    """One priority for each of `shape`. With a mask, one for each step is reduced to that."""
    given = arrays.reals("priority", priority)
    if given.ndim == 0:
        return np.full(shape, given)
    if given.shape in (shape, (*shape, 1)):
        return given.reshape(shape)
    wanted = str(shape)
    if mask is not None:
        real = arrays.reals("info['mask']", mask) != 0
        if real.shape[:-1] == shape and given.shape in (real.shape, (*real.shape, 1)):
            return _reduce(np.where(real, given.reshape(real.shape), 0), real, reduce)
        wanted += f" or {real.shape}"
    raise ArgumentError(f"priority has shape {given.shape}, but these rows need {wanted}.")


def _reduce(steps: NDArray[np.float64], real: NDArray[np.bool_], how: str) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        reduced = steps.max(-1, initial=0) if how == "max" else steps.sum(-1) / real.sum(-1)
    return np.where((steps < 0).any(-1), np.nan, reduced)  # The kernel refuses NaN.


def of_masses(masses: NDArray[np.float32], table: Priorities) -> NDArray[np.float32]:
    if table.alpha == 0:
        raise ArgumentError("With alpha=0 every mass is 1, and no priority is kept. Raise alpha.")
    priorities = masses.astype(np.float64) ** (1 / table.alpha) - table.eps
    return np.asarray(np.maximum(priorities, 0), np.float32)
