"""Awaitable calls. Each runs in a thread, and a cancellation ends its wait as a timeout would."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rbserver.errors import Unreachable, add_note
from rbserver.table import patience

T = TypeVar("T")

_MOST_THREADS = 256  # Each may wait for rows, and over TCP has a connection.
_OUTCOME_S = 5.0  # How long a cancellation waits to learn what its call has done.


class Threads:
    """One for writes, which so keep their order. Takes that wait cannot use up a lease's."""

    def __init__(self) -> None:
        self._writer = ThreadPoolExecutor(1, "rbclient-write")
        self._takers = ThreadPoolExecutor(_MOST_THREADS, "rbclient-take")
        self._holders = ThreadPoolExecutor(_MOST_THREADS, "rbclient-lease")

    async def write(self, call: Callable[[], T]) -> T:
        """If it is cancelled, a note on the CancelledError says whether the rows were stored."""
        future, cancelled = _begin(self._writer, call)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError as error:
            await _cancel(future, cancelled)
            failure = future.cancelled() or (future.done() and future.exception())
            if not future.done() or isinstance(failure, Unreachable):
                add_note(error, "The rows may or may not be stored.")
            else:
                add_note(error, "The rows were not stored." if failure else "The rows were stored.")
            raise

    async def take(self, call: Callable[[], T], undo: Callable[[T], object]) -> T:
        """`undo` gets the result of a call that succeeded after it was cancelled."""
        future, cancelled = _begin(self._takers, call)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            undone = self._holders.submit(lambda: future.cancel() or undo(future.result()))
            await _cancel(undone, cancelled, must_run=True)
            raise

    async def fill(self, call: Callable[[], T]) -> T:
        future, cancelled = _begin(self._holders, call)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            await _cancel(future, cancelled)
            raise

    async def finish(self, call: Callable[[], T]) -> T:
        """It runs to its end even if its caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._holders.submit(call)))

    def close(self) -> None:
        for pool in (self._writer, self._takers, self._holders):
            pool.shutdown(wait=False, cancel_futures=True)


def _begin(pool: ThreadPoolExecutor, call: Callable[[], T]) -> tuple[Future[T], threading.Event]:
    context, cancelled = contextvars.copy_context(), threading.Event()
    context.run(patience.CANCELLED.set, cancelled)
    return pool.submit(context.run, call), cancelled


async def _cancel(future: Future[Any], cancelled: threading.Event, must_run: bool = False) -> None:
    cancelled.set()
    if must_run or not future.cancel():
        ended = asyncio.wrap_future(future)
        ended.add_done_callback(lambda own: own.cancelled() or own.exception())  # Or it is logged.
        with contextlib.suppress(asyncio.CancelledError):  # A second one; the first goes on.
            await asyncio.wait([ended], timeout=_OUTCOME_S)
