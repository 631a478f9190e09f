"""One ZeroMQ connection to a server. It never reconnects, so its messages arrive with no gaps."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import zmq

from rbserver.errors import ArgumentError, FormatError, NotAllowed, ReplayError
from rbserver.table import system
from rbserver.wire import keys, messages
from rbserver.wire.address import Endpoint
from rbserver.wire.messages import Message

#: How long an answer may take, whatever the timeout.
GRACE_S = 2.0
_HANDSHAKE_S = 5.0
RECHECK_MS = 100
_EVENT = struct.Struct("=HI")
_ENDINGS = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_WATCHED = (
    zmq.EVENT_CONNECTED
    | _ENDINGS
    | _REFUSALS
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# As plain ints, which are much faster than pyzmq's enums.
MORE, NOW = int(zmq.SNDMORE), int(zmq.DONTWAIT)

_contexts: "dict[int, zmq.Context[Any]]" = {}  # By process id: a forked child needs its own.


class Lost(Exception):
    """The connection ended, or was never made."""


def notice_dead_peers(channel: "zmq.Socket[Any]") -> None:
    """Have the kernel end a connection after ten seconds with no sign of the other machine."""
    channel.tcp_keepalive, channel.tcp_keepalive_idle, channel.tcp_keepalive_intvl = 1, 4, 2
    channel.tcp_maxrt = 10_000


def read_event(monitor: "zmq.Socket[Any]") -> tuple[int, int]:
    event, value = _EVENT.unpack(monitor.recv_multipart()[0])
    return event, value


def handshake_patience(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), GRACE_S), _HANDSHAKE_S)


def _context() -> "zmq.Context[Any]":
    if os.getpid() not in _contexts:
        context = zmq.Context()
        context.max_sockets = 16_384
        _contexts.setdefault(os.getpid(), context)
    return _contexts[os.getpid()]


class Link:
    """Constructing one connects, or raises `Lost`."""

    def __init__(self, endpoint: Endpoint, key: keys.ClientKey | None, deadline: float) -> None:
        self._sockets: list[zmq.Socket[Any]] = []
        self._lent: list[Any] = []
        system.require_descriptors(f"connect to {endpoint}")
        try:
            places = [found[4][0] for found in endpoint.resolve()]
        except OSError as error:
            raise Lost(f"its host name cannot be resolved ({error.strerror})") from None
        for place in places:
            try:
                self._connect(Endpoint(str(place), endpoint.port), key, deadline)
            except BaseException as error:
                self.close()
                if place is places[-1] or not isinstance(error, Lost):
                    raise
            else:
                return

    def _connect(self, place: Endpoint, key: keys.ClientKey | None, deadline: float) -> None:
        try:
            self._sockets.append(channel := _context().socket(zmq.DEALER))
            channel.linger, channel.reconnect_ivl, channel.ipv6 = 0, -1, ":" in place.host
            channel.sndhwm, channel.rcvhwm, channel.rcvtimeo = 0, 0, RECHECK_MS
            notice_dead_peers(channel)
            if key:
                channel.curve_serverkey, channel.curve_secretkey = key.server, key.secret
                channel.curve_publickey = zmq.curve_public(key.secret)
            name = f"inproc://monitor-{os.urandom(8).hex()}"
            self._sockets.append(channel.get_monitor_socket(_WATCHED, name))
            channel.connect(str(place))
        except zmq.ZMQError as error:
            with system.explained(f"connect to {place}"):
                raise OSError(error.errno, error.strerror) from None
        self._channel, self._monitor = self._sockets
        patience = handshake_patience(deadline)
        event: int = zmq.EVENT_CONNECTED
        while event == zmq.EVENT_CONNECTED:
            if not self._monitor.poll(int(patience * 1000)):
                raise Lost("it does not answer")
            event, fd = read_event(self._monitor)
            if event == zmq.EVENT_CONNECTED:
                self._connection = system.NotInherited(fd)
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise NotAllowed(
                f"The server at {place} does not list this key. Add the client with `rbserver "
                "keygen DIR NAME`, and use the key that it makes."
            )
        if event == zmq.EVENT_CLOSED:
            raise Lost("nothing listens there")
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Refused(place, key is not None)

    def send(self, header: bytes, frames: Sequence[Any] = ()) -> bool:
        """Large frames are sent from where they lie. Any that is not bytes must stay as it is
        until it is answered, or this link is closed."""
        send, last = self._channel.send, len(frames) - 1
        self._lent = []
        try:
            send(header, NOW | MORE if frames else NOW)
            for place, frame in enumerate(frames):
                lent = type(frame) is not bytes
                tracker = send(frame, NOW if place == last else NOW | MORE, copy=False, track=lent)
                if lent:
                    self._lent.append(tracker)
        except zmq.Again:
            raise Lost("the connection was lost") from None
        return True

    def keep_sending(self) -> None:
        """ZeroMQ's own thread does."""

    def receive(self, wait: bool = True) -> tuple[Message, list[memoryview]] | None:
        """The next message, or None if there is none now or within a moment."""
        try:
            frame = self._channel.recv(0 if wait else NOW, copy=False)
        except zmq.Again:
            if wait:
                self.check()
            return None
        frames, header = [], frame.bytes
        while frame.more:
            frames.append((frame := self._channel.recv(copy=False)).buffer)
        return messages.decode(header), frames

    def check(self) -> None:
        if self._monitor.poll(0):
            raise Lost("the connection was lost")

    @contextlib.contextmanager
    def release(self) -> Iterator[socket.socket]:
        """Close this link, and keep its connection: ZeroMQ closes only its own descriptor.

        It reports an end before it does that, so with no news the duplicate is of that connection.
        """
        duplicate = os.dup(self._connection.fd)
        try:
            self.check()
            own = system.NotInherited(duplicate)
            self.close()
            deadline = time.monotonic() + GRACE_S
            while self._connection.is_open():
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.0002)
            connection = socket.socket(fileno=own.fd)
        except BaseException:
            os.close(duplicate)
            raise
        with connection:
            yield connection

    def close(self) -> None:
        sockets, self._sockets = self._sockets, []
        if len(sockets) > 1:
            with contextlib.suppress(zmq.ZMQError):
                sockets[0].monitor(None, 0)
        for channel in sockets:
            channel.close()
        with contextlib.suppress(zmq.NotDone):
            while self._lent:
                self._lent.pop().wait(GRACE_S)


class Refused(Lost):
    """The handshake failed: for good, or because the server was just coming or going."""

    def __init__(self, place: Endpoint, has_key: bool) -> None:
        super().__init__("it closes the connection at once")
        self._place, self._has_key = place, has_key

    def cause(self) -> ReplayError | None:
        """The lasting reason, if the server's greeting shows one."""
        place, greeting = self._place, b""
        with (
            contextlib.suppress(OSError),
            socket.create_connection((place.host, place.port), GRACE_S) as probe,
        ):
            probe.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
            while len(greeting) < 32 and (part := probe.recv(32 - len(greeting))):
                greeting += part
        if greeting[:1] not in (b"", b"\xff"):
            return FormatError(f"What listens at {place} is not an rbserver. Check the port.")
        mechanism = greeting[12:32].rstrip(b"\0")
        if mechanism == b"CURVE" and self._has_key:
            return NotAllowed(
                f"The server at {place} is not the one that this key was made for. Use a key "
                "from that server's `rbserver keygen`."
            )
        if mechanism == b"CURVE":
            return NotAllowed(
                f"The server at {place} needs a key. Pass key= (or --key), or set {keys.VARIABLE}, "
                "to a file that `rbserver keygen` made."
            )
        if mechanism == b"NULL" and self._has_key:
            return ArgumentError(
                f"The server at {place} runs --insecure, so it cannot prove itself to a client "
                f"with a key. Give it keys, or leave out key= and {keys.VARIABLE}."
            )
        return None


class Redial:
    """The pauses between attempts to reach a server, and when to stop making them."""

    def __init__(self, endpoint: Endpoint, key: keys.ClientKey | None, deadline: float) -> None:
        self._endpoint, self._key, self._deadline = endpoint, key, deadline
        self._attempts = self._refusals = 0

    def connect(self) -> Link:
        """Raises `Lost` once the deadline has passed, after one attempt at least."""
        lost = Lost("the connection keeps being lost")
        while not self._attempts or (left := self._deadline - time.monotonic()) > 0:
            if self._attempts:
                time.sleep(min(0.01 * self._attempts, 0.25, left))
            self._attempts += 1
            try:
                return Link(self._endpoint, self._key, self._deadline)
            except Lost as error:
                lost = error
            self._refusals = self._refusals + 1 if isinstance(lost, Refused) else 0
            last_try = self._refusals >= 3 or time.monotonic() >= self._deadline
            if isinstance(lost, Refused) and last_try and (cause := lost.cause()):
                raise cause
        raise lost
