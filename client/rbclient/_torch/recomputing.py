"""Refusing a call that a backward pass repeats. It would get other rows than the forward pass."""

import functools
import sys
from types import FrameType
from typing import Any

from rbserver.errors import ArgumentError

CHECKPOINTS = ("torch.utils.checkpoint",)
#: A compiled backward pass is an autograd function. A user's own may call the buffer eagerly.
CHECKPOINTS_AND_GRAPHS = (*CHECKPOINTS, "torch.autograd.function")


@functools.cache
def autograd() -> Any:
    """Its `is_bw` says whether this thread is in a backward pass."""
    from torch.utils.module_tracker import ModuleTracker

    return ModuleTracker()


def refuse(modules: tuple[str, ...]) -> None:
    """In a backward pass, raise if one of these modules made the call. A hook may make it."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__")) != "torch.autograd":
        if module in modules:
            raise refusal()
        frame = frame.f_back


def refusal() -> ArgumentError:
    return ArgumentError(
        "The backward pass is repeating a ReplayBuffer call, as an activation checkpoint or an "
        "activation memory budget does, and would get other rows. Call the buffer outside "
        "torch.utils.checkpoint, or outside a function that is compiled with such a budget, and "
        "pass the batch in."
    )
