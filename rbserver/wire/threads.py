"""A channel for each thread that uses a remote table."""

import contextlib
import sys
import threading
import time
import warnings

from rbserver.errors import Closed, ReplayError, Unreachable, WaitTimeout, add_note
from rbserver.table import system
from rbserver.table.attachment import CLOSED
from rbserver.wire.channel import Channel, Target

_inherited: list[object] = []  # A forked child must neither use nor free its parent's sockets.

_HURRIED_S = 0.5


def interruption() -> KeyboardInterrupt | None:
    """The Ctrl-C that this thread is handling, or that has ended the program."""
    error = sys.exc_info()[1]
    if error is None and not threading.main_thread().is_alive():
        error = getattr(sys, "last_value", None)
    return error if isinstance(error, KeyboardInterrupt) else None


class _Owned:
    """A thread's channel. Another thread may take it to flush or close it."""

    def __init__(self, target: Target) -> None:
        self.channel = Channel(target)
        self.thread = threading.current_thread()
        self.lock = threading.RLock()
        self.failure: ReplayError | None = None  # Of a pipelined write, met by another thread.
        self.leases: set[int] = set()  # They last only as long as this channel.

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


class ThreadChannels:
    def __init__(self, target: Target, pipeline: bool) -> None:
        self._target, self._pipeline = target, pipeline
        self._channels: list[_Owned] = []
        self.after_fork()
        system.watch_forks(self)

    def after_fork(self) -> None:
        if self._channels:
            _inherited.append(self._channels)
        self._channels, self._local, self._changing = [], threading.local(), threading.Lock()

    def own(self) -> _Owned:
        """This thread's."""
        if self._target.closed:
            raise Closed(self._target.closed)
        owned: _Owned | None = getattr(self._local, "owned", None)
        if owned is None:
            owned = self._local.owned = self._new_channel()
        if owned.failure:
            owned.report_failure()
        return owned

    def _new_channel(self) -> _Owned:
        """Those of threads that have ended make way, unless `flush` has yet to report on them."""
        with self._changing:
            self._channels = channels = [*self._channels, _Owned(self._target)]
        for old in channels:
            if not old.thread.is_alive():
                with old.lock, contextlib.suppress(ReplayError):
                    old.flush(0)
                if not (old.channel.pipelining or old.failure or old.leases):
                    self._close_one(old)
        return channels[-1]

    def forget_lease(self, lease: int) -> None:
        for owned in self._channels:
            owned.leases.discard(lease)

    def _close_one(self, owned: _Owned) -> None:
        with owned.lock:
            owned.channel.close()
        with self._changing:
            self._channels = [other for other in self._channels if other is not owned]

    def flush(self, timeout: float, ended_only: bool = False) -> None:
        deadline = time.monotonic() + timeout
        for owned in self._channels if self._pipeline else ():
            if not owned.thread.is_alive():
                owned.report_failure()
            elif ended_only:
                continue
            while owned.channel.pipelining:  # Its own thread may be flushing it already.
                left = max(round(deadline - time.monotonic(), 2), 0.0)
                if owned.lock.acquire(timeout=0.05):
                    try:
                        owned.flush(left)
                    finally:
                        owned.lock.release()
                    break
                if not left:
                    raise WaitTimeout(
                        f"Another thread's writes are still on their way after {timeout:g} s. "
                        "Check that a learner is sampling, and flush again."
                    )

    def flush_ended_threads(self, timeout: float) -> None:
        if not all(owned.thread.is_alive() for owned in self._channels):
            self.flush(timeout, ended_only=True)

    def close(self, timeout: float) -> None:
        """Raises if pipelined writes could not be stored, and closes all the same. After Ctrl-C
        it hardly waits, and warns instead."""
        if self._target.closed:
            return
        interrupt = interruption()
        try:
            if own := getattr(self._local, "owned", None):
                own.report_failure()
            self.flush(min(timeout, _HURRIED_S) if interrupt else timeout)
        except KeyboardInterrupt as error:
            interrupt = error
            raise
        except (WaitTimeout, Unreachable) as error:
            if interrupt and any(owned.channel.pipelining for owned in self._channels):
                return
            if isinstance(error, Unreachable):
                raise
            raise Unreachable(
                "The table still held back pipelined writes when the handle was closed, so they "
                "may or may not have been stored. Call flush() first, with a longer timeout."
            ) from None
        finally:
            rows = sum(owned.channel.unconfirmed_rows for owned in self._channels)
            self._target.closed = CLOSED
            for owned in self._channels:
                self._close_one(owned)
            if interrupt and rows:
                news = f"Up to {rows:,} pipelined rows were not stored: Ctrl-C closed their handle."
                add_note(interrupt, news)
                warnings.warn(news, stacklevel=1)
