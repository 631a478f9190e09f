"""Telling objects that their process has forked."""

import os
import threading
import weakref
from typing import Protocol

from rbserver.table.system.host import IS_WINDOWS


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Called in the child. It must not raise or wait."""


_fork_aware: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()
no_fork = threading.RLock()  # No thread forks while another holds it.
_count = 0


def fork_count() -> int:
    """How many times this process and its ancestors have forked."""
    return _count


def watch_forks(watcher: ForkAware) -> None:
    with no_fork:
        _fork_aware[id(watcher)] = watcher


def _before_fork() -> None:
    global _count
    no_fork.acquire()
    _count += 1


def _in_child() -> None:
    no_fork.release()
    for watcher in list(_fork_aware.values()):
        watcher.after_fork()


if not IS_WINDOWS:
    os.register_at_fork(
        before=_before_fork, after_in_parent=no_fork.release, after_in_child=_in_child
    )
