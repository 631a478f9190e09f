"""Long waits: saying what they are for, and ending another thread's as if its timeout had come."""

import contextvars
import threading
import time
from collections.abc import Callable

from rbserver.log import log

LONG_S = 10

#: Set in the context of a call that can be cancelled.
CANCELLED: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "cancelled", default=None
)


def is_cancelled() -> bool:
    event = CANCELLED.get()
    return event is not None and event.is_set()


class Notice:
    """Says once what a long wait is for."""

    def __init__(self) -> None:
        self._is_given = False

    def if_long(self, began: float, timeout_after: Callable[[float], object]) -> None:
        """`timeout_after` makes the error of a wait of so many seconds."""
        if not self._is_given and time.monotonic() - began > LONG_S:
            self._is_given = True
            log.warning("Still waiting. %s", timeout_after(LONG_S))
