"""The server's side of direct connections, which it takes over from ZeroMQ."""

import contextlib
import os
import secrets
import select
from collections.abc import Callable, Sequence
from typing import Any

from rbserver.errors import ReplayError, StorageError
from rbserver.service.config import Tcp
from rbserver.service.connections import Connection, Connections
from rbserver.service.sessions import Peer
from rbserver.table import _native, system
from rbserver.wire import messages
from rbserver.wire.direct import READY, SECRET_BYTES, has_tls

_ENDINGS = _native.ConnectionEnded, ReplayError, MemoryError, RuntimeError  # Or memory ran out.


class Takeovers:
    def __init__(self, connections: Connections, poller: select.epoll, tcp: Tcp) -> None:
        self._connections, self._poller, self._tcp = connections, poller, tcp
        #: For connections that ZeroMQ has yet to let go of.
        self.offers: dict[Connection, _native.Messenger] = {}
        self.peers: dict[int, Peer] = {}  # By descriptor.

    def offer(self, connection: Connection) -> bytes:
        """Returns the key of its TLS session, which is empty on an insecure server."""
        if self._tcp.keys and not has_tls():
            raise StorageError(
                "It stays on CURVE, which is slower. Install OpenSSL 1.1.1 or newer."
            )
        secret = secrets.token_bytes(SECRET_BYTES) if self._tcp.keys else b""
        limits = 1 + messages.MAX_FRAMES, self._tcp.max_message + messages.FRAMING_BYTES
        with (
            system.explained("take a connection over"),
            self._connections.borrowed(connection) as own,
        ):
            self.offers[connection] = _native.Messenger(own.fileno(), secret, True, *limits)
        return secret

    def begin(self, ended: Connection) -> Peer | None:
        """If it has really ended, its successor soon does too."""
        if (messenger := self.offers.pop(ended, None)) is None:
            return None
        fd, route = messenger.fileno(), secrets.token_bytes(16)
        connection = self._connections.add(fd)
        connection.user, connection.routes, connection.direct = ended.user, [route], True
        self.peers[fd] = Peer(route, connection, messenger)
        self._poller.register(fd, select.EPOLLIN)
        with contextlib.suppress(OSError):
            os.write(fd, READY)
        return self.peers[fd]

    def serve(
        self, peer: Peer, events: int, handle: Callable[[Peer, bytes, list[memoryview]], None]
    ) -> bool:
        """False once its connection has ended."""
        messenger = peer.messenger
        assert messenger
        try:
            if events & select.EPOLLOUT and messenger.push():
                peer.unsent = 0
                self._poller.modify(peer.connection.fd, select.EPOLLIN)
            message = messenger.receive(0)
            while message:  # The socket's next bytes wait for the other clients' turns.
                handle(peer, *message)
                message = messenger.receive_buffered()
        except _ENDINGS:
            self._poller.unregister(peer.connection.fd)
            del self.peers[peer.connection.fd]
            self._connections.end(peer.connection.fd)
            messenger.close()
            return False
        return True

    def send(self, peer: Peer, header: bytes, frames: Sequence[Any]) -> bool:
        """False if it is gone, or has stopped reading."""
        assert peer.messenger
        try:
            if peer.messenger.send(header, frames):
                return True
        except _ENDINGS:
            return False
        peer.unsent += 1
        self._poller.modify(peer.connection.fd, select.EPOLLIN | select.EPOLLOUT)
        return peer.unsent <= messages.MOST_UNREAD

    def close(self) -> None:
        for messenger in (*self.offers.values(), *(p.messenger for p in self.peers.values())):
            assert messenger
            messenger.close()
