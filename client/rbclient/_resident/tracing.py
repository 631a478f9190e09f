"""What tensor code must tell a compiler. In eager code, none of it does anything."""

from typing import Any

import torch
from torch import Tensor


def stored(values: Tensor) -> Tensor:
    """Inductor would work a long formula out again wherever it is used. It cannot see past this."""
    if not torch.compiler.is_compiling():
        return values
    places = torch.arange(values.shape[0], device=values.device)
    return torch.empty_like(values).index_put_((places,), values)


def sources(slots: Tensor) -> Tensor:
    """Slots to copy rows by. A CPU overlaps its cache misses only in a loop that does no more."""
    return stored(slots) if slots.is_cpu else slots


def kept(result: Tensor) -> Tensor:
    """A backward pass must not work this out again from the table, which may have changed."""
    if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
        return result
    return stored(result) if result.ndim else stored(result[None])[0]


def surely(condition: Any) -> bool:
    """False if it depends on a dynamic size, where asking would cost a graph for each answer."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
