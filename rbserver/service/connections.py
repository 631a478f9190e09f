"""The connections at one ZeroMQ socket, and the limits on their number and idle time.

ZeroMQ accepts any number, and aborts the process if a local one finds no descriptor free.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import zmq

from rbserver.wire.link import read_event

IDLE_S = 10.0


@dataclass(eq=False)
class Connection:
    """One connection."""

    fd: int
    heard: float  # When it was made, or last known to have spoken.
    user: str | None = None  # Its public key, or "" on an insecure server, once it has spoken.
    delivered: bool = False  # Whether a whole message has come since the last look.
    mark: int = 0  # The bytes that had come by the last whole message.
    direct: bool = False  # Whether ZeroMQ has let go of it.
    routes: list[bytes] = field(default_factory=list)


class Connections:
    """Until a connection is kept, it is cut when it idles, or to make room for a newer one."""

    def __init__(self, channel: "zmq.Socket[Any]", most: int) -> None:
        self._channel = channel
        place = f"inproc://connections-{id(self)}"
        channel.monitor(place, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self.events = channel.context.socket(zmq.PAIR)
        self.events.rcvhwm = 0  # Or ZeroMQ would stop for good once too many were unread.
        self.events.connect(place)
        self.open: dict[int, Connection] = {}
        self._most = most
        self._on_trial: dict[Connection, None] = {}  # Oldest first.
        self._kept: set[Connection] = set()
        self._closed: list[Connection] = []
        # Cutting takes a descriptor, and is most needed when none is free.
        self._spare = os.open(os.devnull, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._spare)
        self._channel.disable_monitor()  # Or ZeroMQ would wait to deliver its next event.
        self.events.close(0)

    def keep(self, connection: Connection) -> None:
        if connection in self._on_trial:
            del self._on_trial[connection]
            self._kept.add(connection)

    def add(self, fd: int) -> Connection:
        self.open[fd] = connection = Connection(fd, time.monotonic())
        self._on_trial[connection] = None
        return connection

    def end(self, fd: int) -> None:
        if ended := self.open.pop(fd, None):
            self._closed.append(ended)
            self._on_trial.pop(ended, None)
            self._kept.discard(ended)

    def catch_up(self) -> None:
        while self.events.poll(0):
            event, fd = read_event(self.events)
            self.end(fd)
            if event == zmq.EVENT_ACCEPTED:
                self.add(fd)

    def closed(self) -> list[Connection]:
        """The connections that have ended since the last call. This also keeps to the limit."""
        self.catch_up()
        while self._on_trial and len(self._on_trial) + len(self._kept) > self._most:
            self.cut(next(iter(self._on_trial)))
        closed, self._closed = self._closed, []
        return closed

    def cut_idle(self) -> None:
        now = time.monotonic()
        for connection in [
            connection for connection in self._on_trial if now - connection.heard > IDLE_S
        ]:
            self.cut(connection)

    def cut(self, connection: Connection) -> None:
        self._on_trial.pop(connection, None)
        with contextlib.suppress(OSError), self.borrowed(connection) as opened:
            opened.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def borrowed(self, connection: Connection) -> Iterator[socket.socket]:
        """ZeroMQ reports a connection's end before it closes the descriptor. So if there is no
        news after it is duplicated, the duplicate is of that connection."""
        os.dup2(connection.fd, self._spare, inheritable=False)
        try:
            self.catch_up()
            if self.open.get(connection.fd) is not connection:
                raise ConnectionError
            opened = socket.socket(fileno=self._spare)
            try:
                yield opened
            finally:
                opened.detach()
        finally:
            os.dup2(self.events.fileno(), self._spare, inheritable=False)  # Anything else will do.
