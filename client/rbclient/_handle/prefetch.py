"""Drawing batches ahead of time, in a thread."""

import atexit
import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rbserver.errors import ArgumentError

T = TypeVar("T")

_IDLE_S = 1.0  # Then the thread ends, so that its handle can be collected.
_EXIT_S = 5.0

_running: "weakref.WeakSet[Prefetcher[Any]]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside torch while the interpreter ends would abort the process."""
    for prefetcher in list(_running):
        prefetcher.stop(_EXIT_S)


class Prefetcher(Generic[T]):
    """Keeps up to `depth` results ready, in the order in which they were drawn.

    `draw_now` neither waits nor raises. When it gives None, the caller makes the next draw itself,
    with its own timeout.
    """

    def __init__(self, draw_now: Callable[[], T | None], depth: int) -> None:
        self._draw_now: Callable[[], T | None] | None = draw_now
        self._depth = depth
        self._ready: collections.deque[T] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._wanted = self._drawing = False
        self._callers = 0  # That are drawing for themselves.
        self._thread: threading.Thread | None = None
        _running.add(self)

    def take(self, draw: Callable[[], T]) -> T:
        with self._changed:
            while self._drawing and not self._ready:
                self._wait()
            if self._ready:
                self._want_more()
                return self._ready.popleft()
            self._callers += 1
        try:
            result = draw()
        except BaseException:
            with self._changed:
                self._callers -= 1
                self._wanted = False
            raise
        with self._changed:
            self._callers -= 1
            self._want_more()
        return result

    def pause(self) -> list[T]:
        """Draw no more until the next `take`, and return what is ready."""
        with self._changed:
            self._wanted = False
            while self._drawing:
                self._wait()
            return list(self._ready)

    def stop(self, timeout: float | None = None) -> list[T]:
        """End the thread, and return what nobody has taken."""
        with self._changed:
            self._draw_now, thread = None, self._thread
            self._changed.notify_all()
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)
        with self._changed:
            left = list(self._ready)
            self._ready.clear()
        return left

    def after_fork(self) -> None:
        """The thread is missing, and the lock may be held."""
        self._changed, self._thread, self._drawing = threading.Condition(), None, False

    def _wait(self) -> None:
        if self._thread is threading.current_thread():
            raise ArgumentError(
                "A sampler's pick() cannot wait for the handle that is prefetching with it. Use "
                "the table that pick() is given, or a view."
            )
        self._changed.wait()

    def _want_more(self) -> None:
        self._wanted = True
        if self._thread and self._thread.is_alive():
            self._changed.notify_all()
        elif self._draw_now:
            self._thread = threading.Thread(target=self._run, name="rbclient-prefetch", daemon=True)
            self._thread.start()

    def _may_go_on(self) -> bool:
        room = len(self._ready) < self._depth
        return not self._draw_now or (self._wanted and room and not self._callers)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not (
                    self._changed.wait_for(self._may_go_on, _IDLE_S) and (draw := self._draw_now)
                ):
                    self._thread = None
                    return
                self._drawing = True
            result = draw()
            with self._changed:
                self._ready += [] if result is None else [result]
                self._wanted &= result is not None
                self._drawing = False
                self._changed.notify_all()
            del result
