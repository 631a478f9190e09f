"""Letting handles that are still open finish their writes as the process ends."""

import atexit
import functools
import os
import sys
import weakref
from typing import Protocol


class Leaver(Protocol):
    def leave(self) -> None:
        """Close, where nobody could catch an error."""


leavers: "weakref.WeakSet[Leaver]" = weakref.WeakSet()


@atexit.register
def _leave_all() -> None:
    for leaver in list(leavers):
        leaver.leave()


@functools.cache
def _register_in(pid: int) -> None:
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _leave_all, exitpriority=0)


def even_in_a_child() -> None:
    """A child of multiprocessing skips exit handlers, and runs only those that it adds."""
    _register_in(os.getpid())
