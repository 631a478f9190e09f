"""A connection that has left ZeroMQ, whose threads would cost more than a small call does."""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from rbserver.table import _native, system
from rbserver.wire import keys, messages
from rbserver.wire.link import RECHECK_MS, Link, Lost, handshake_patience
from rbserver.wire.messages import Message

#: A frame of no possible length, at which the server's ZeroMQ lets go of the connection.
LEAVING = b"\x02" + b"\xff" * 8
#: The server's word that it has.
READY = b"\x01"
SECRET_BYTES = 32
_MOST_FRAMES, _MOST_BYTES = 1 << 20, 1 << 48


@functools.cache
def has_tls() -> bool:
    """By a trial, since OpenSSL may be missing, or configured to refuse what is needed."""
    near, far = socket.socketpair()
    with near, far, contextlib.suppress(_native.ConnectionEnded):
        ends = [
            _native.Messenger(end.fileno(), bytes(SECRET_BYTES), end is far, 1, 0)
            for end in (near, far)
        ]
        return any(min([end.shake_hands() for end in ends]) for _ in range(8))
    return False


def is_possible(key: keys.ClientKey | None) -> bool:
    return key is None or has_tls()


class DirectLink:
    """As `Link`. Constructing one takes the connection of a link whose server has agreed to it."""

    def __init__(self, link: Link, secret: bytes, deadline: float) -> None:
        self._lock, self._has_pusher = threading.RLock(), False
        patience = handshake_patience(deadline)
        try:
            with link.release() as connection, contextlib.ExitStack() as on_failure:
                self._messenger = messenger = _native.Messenger(
                    connection.fileno(), secret, False, _MOST_FRAMES, _MOST_BYTES
                )
                on_failure.callback(messenger.close)
                self._own = system.NotInherited(messenger.fileno())
                connection.settimeout(patience)
                connection.sendall(LEAVING)
                if connection.recv(1) != READY:
                    raise ConnectionError
                ends = time.monotonic() + patience
                while not messenger.shake_hands():
                    if time.monotonic() > ends:
                        raise TimeoutError
                    messenger.await_socket(False, RECHECK_MS)
                on_failure.pop_all()
        except TimeoutError:
            raise Lost("it does not answer") from None
        except OSError as error:
            raise Lost(str(error) or "the connection was lost") from None

    def send(self, header: bytes, frames: Sequence[Any] = ()) -> bool:
        """Whether the socket took all of it. Any rest goes while `receive` waits."""
        self.check()  # Or the caller would be left in doubt.
        try:
            with self._lock:
                return self._messenger.send(header, frames)
        except _native.ConnectionEnded as error:
            raise Lost(str(error)) from None

    def keep_sending(self) -> None:
        """For a caller who will not wait. If no thread can start, the rest goes with a flush."""
        with self._lock, contextlib.suppress(RuntimeError):
            if not self._has_pusher:
                threading.Thread(target=self._push, name="rbclient-send", daemon=True).start()
                self._has_pusher = True

    def _push(self) -> None:
        with contextlib.suppress(_native.ConnectionEnded):  # The next call meets that too.
            while True:
                self._messenger.await_socket(True, RECHECK_MS)
                with self._lock:
                    if self._messenger.push():
                        self._has_pusher = False
                        return

    def receive(self, wait: bool = True) -> tuple[Message, list[memoryview]] | None:
        try:
            with self._lock:
                message = self._messenger.receive(RECHECK_MS if wait else 0)
        except _native.ConnectionEnded as error:
            raise Lost(str(error)) from None
        return message and (messages.decode(message[0]), message[1])

    def check(self) -> None:
        if self._messenger.has_ended():
            raise Lost("the connection was lost")

    def close(self) -> None:
        with self._lock:
            self._messenger.close()
