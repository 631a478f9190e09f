"""Floats that are stored as integers. torch.compile traces `restored`."""

from typing import Any

import numpy as np

from rbclient._rows import arrays, casts
from rbserver.table.fields import Field


def stored(leaf: Any, field: Field) -> Any:
    """As `casts.cast`. Floats are rounded to any scale, and integers are taken as stored."""
    if field.scale is None:
        return casts.cast(leaf, field.dtype)
    given = arrays.tensor_values(leaf) if arrays.is_tensor(leaf) else np.asarray(leaf)
    if given.dtype.kind != "f":
        return casts.cast(given, field.dtype)
    wide, limits = np.promote_types(given.dtype, np.float32), np.iinfo(field.dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(np.multiply(given, 1 / field.scale, dtype=wide))
    if steps.size and not limits.min <= steps.min() <= steps.max() <= limits.max:
        raise casts.Lossy(given[~((steps >= limits.min) & (steps <= limits.max))].flat[0].item())
    return np.asarray(steps, field.dtype, order="C")


def restored(leaves: list[Any], scales: tuple[tuple[int, float], ...]) -> list[Any]:
    """Dividing by 255 gives back the very floats of an image, which a product would not."""
    leaves = list(leaves)
    for place, scale in scales:
        own = leaves[place]
        leaves[place] = (own.astype("float32") if isinstance(own, np.ndarray) else own.float()) / (
            1 / scale
        )
    return leaves
