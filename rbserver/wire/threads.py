"""A channel for each thread that uses a remote table."""

import contextlib
import sys
import threading
import time
import warnings

from rbserver.errors import Closed, ReplayError, Unreachable, WaitTimeout
from rbserver.table import system
from rbserver.table.attachment import CLOSED
from rbserver.wire.channel import Channel, Target

_inherited: list[object] = []  # A forked child must neither use nor free its parent's sockets.

_HURRIED_S = 0.5


def interruption() -> KeyboardInterrupt | None:
    """The Ctrl-C that this thread is handling, or that has ended the program."""
    error = sys.exception()
    if error is None and not threading.main_thread().is_alive():
        error = getattr(sys, "last_value", None)
    return error if isinstance(error, KeyboardInterrupt) else None


class _Seat:
    """A thread's channel. Another thread may take it to flush or close it."""

    def __init__(self, target: Target) -> None:
        self.channel = Channel(target)
        self.thread = threading.current_thread()
        self.lock = threading.RLock()
        self.failure: ReplayError | None = None  # Of a pipelined write, met by another thread.

    def flush(self, timeout: float) -> None:
        """The caller holds the lock."""
        try:
            self.channel.flush(timeout)
        except ReplayError as error:
            if not self.channel.pipelining and self.thread is not threading.current_thread():
                self.failure = type(error)(*error.args)
            raise

    def report_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure:
            raise failure


class Seats:
    def __init__(self, target: Target, pipeline: bool) -> None:
        self._target, self._pipeline = target, pipeline
        self._seats: list[_Seat] = []
        self.after_fork()
        system.watch_forks(self)

    def after_fork(self) -> None:
        if self._seats:
            _inherited.append(self._seats)
        self._seats, self._local, self._seating = [], threading.local(), threading.Lock()

    def own(self) -> _Seat:
        """This thread's."""
        if self._target.closed:
            raise Closed(self._target.closed)
        seat: _Seat | None = getattr(self._local, "seat", None)
        if seat is None:
            seat = self._local.seat = self._new_seat()
        if seat.failure:
            seat.report_failure()
        return seat

    def _new_seat(self) -> _Seat:
        """Those of threads that have ended make way, unless `flush` has yet to report on them."""
        with self._seating:
            self._seats = seats = [*self._seats, _Seat(self._target)]
        for old in seats:
            if not old.thread.is_alive():
                with old.lock, contextlib.suppress(ReplayError):
                    old.flush(0)
                if not (old.channel.pipelining or old.failure):
                    self._unseat(old)
        return seats[-1]

    def _unseat(self, seat: _Seat) -> None:
        with seat.lock:
            seat.channel.close()
        with self._seating:
            self._seats = [other for other in self._seats if other is not seat]

    def flush(self, timeout: float, ended_only: bool = False) -> None:
        deadline = time.monotonic() + timeout
        for seat in self._seats if self._pipeline else ():
            if not seat.thread.is_alive():
                seat.report_failure()
            elif ended_only:
                continue
            while seat.channel.pipelining:  # Its own thread may be flushing it already.
                left = max(round(deadline - time.monotonic(), 2), 0.0)
                if seat.lock.acquire(timeout=0.05):
                    try:
                        seat.flush(left)
                    finally:
                        seat.lock.release()
                    break
                if not left:
                    raise WaitTimeout(
                        f"Another thread's writes are still on their way after {timeout:g} s. "
                        "Check that a learner is sampling, and flush again."
                    )

    def flush_ended_threads(self, timeout: float) -> None:
        if not all(seat.thread.is_alive() for seat in self._seats):
            self.flush(timeout, ended_only=True)

    def close(self, timeout: float) -> None:
        """Raises if pipelined writes could not be stored, and closes all the same. After Ctrl-C
        it hardly waits, and warns instead."""
        if self._target.closed:
            return
        interrupt = interruption()
        try:
            if own := getattr(self._local, "seat", None):
                own.report_failure()
            self.flush(min(timeout, _HURRIED_S) if interrupt else timeout)
        except KeyboardInterrupt as error:
            interrupt = error
            raise
        except (WaitTimeout, Unreachable) as error:
            if interrupt and any(seat.channel.pipelining for seat in self._seats):
                return
            if isinstance(error, Unreachable):
                raise
            raise Unreachable(
                "The table still held back pipelined writes when the handle was closed, so they "
                "may or may not have been stored. Call flush() first, with a longer timeout."
            ) from None
        finally:
            rows = sum(seat.channel.unconfirmed_rows for seat in self._seats)
            self._target.closed = CLOSED
            for seat in self._seats:
                self._unseat(seat)
            if interrupt and rows:
                news = f"Up to {rows:,} pipelined rows were not stored: Ctrl-C closed their handle."
                interrupt.add_note(news)
                warnings.warn(news, stacklevel=1)
