"""The TCP socket, who is let in at it, and which connections are cut."""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from rbserver.errors import ReplayError, StorageError
from rbserver.log import log, refused
from rbserver.service.config import Tcp
from rbserver.service.connections import Connection, Connections
from rbserver.table import system
from rbserver.wire import keys, messages
from rbserver.wire.address import Endpoint
from rbserver.wire.link import notice_dead_peers

_HANDSHAKE_MS = 5000
_FIRST_MESSAGE_BYTES = 40 << 20  # An `open` with the most streams.


class Listener:
    def __init__(self, context: "zmq.Context[Any]", tcp: Tcp, most: int) -> None:
        self._tcp = tcp
        self._listed: dict[str, keys.Listed] = {"": keys.Listed("", frozenset(tcp.rights))}
        self._list_stamp: object = None
        self.channel = channel = context.socket(zmq.ROUTER)
        self.requests = context.socket(zmq.REP)  # ZeroMQ asks here whether to let a key in.
        if tcp.keys:
            channel.curve_server, channel.curve_secretkey = True, keys.server_secret(Path(tcp.keys))
            self._list_stamp, self._listed = self._stamp(), keys.listed_clients(Path(tcp.keys))
            self.requests.bind("inproc://zeromq.zap.01")
        channel.maxmsgsize = tcp.max_message + messages.MAX_BYTES
        channel.rcvhwm, channel.sndhwm = 4, messages.MOST_UNREAD
        channel.router_mandatory, channel.handshake_ivl, channel.backlog = 1, _HANDSHAKE_MS, 1024
        notice_dead_peers(channel)
        self.connections = Connections(channel, most)
        wanted = Endpoint.parse(tcp.listen, listening=True)
        try:
            host = wanted.resolve()[0][4][0]
            channel.ipv6 = ":" in host
            channel.bind(str(Endpoint(host, wanted.port)))
        except (OSError, zmq.ZMQError) as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise StorageError(
                f"Cannot listen at {wanted}: {why}. Choose a free port, on one of this machine's "
                "addresses."
            ) from None
        port = int(channel.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.endpoint = Endpoint(
            socket.gethostname() if host in ("0.0.0.0", "::") else wanted.host, port
        )

    def _stamp(self) -> object:
        with contextlib.suppress(OSError):
            found = Path(str(self._tcp.keys), keys.LIST_FILE).stat()
            return found.st_ino, found.st_ctime_ns, found.st_size
        return None

    def _reread_list(self) -> None:
        if not self._tcp.keys or (stamp := self._stamp()) == self._list_stamp:
            return
        self._list_stamp = stamp
        try:
            self._listed = keys.listed_clients(Path(self._tcp.keys))
        except ReplayError as error:
            log.warning("%s The last good list stays in force.", error)

    def client(self, connection: Connection) -> keys.Listed | None:
        return None if connection.user is None else self._listed.get(connection.user)

    def admit(self) -> None:
        """Answer one of ZeroMQ's requests (RFC 27)."""
        version, number, _, peer, _, mechanism, *credentials = self.requests.recv_multipart()
        self._reread_list()
        user = z85.encode(credentials[0]) if mechanism == b"CURVE" else b"?"
        status = b"200" if user.decode() in self._listed else b"400"
        if status != b"200":
            refused(f"a client at {peer.decode()}", f"Its key is not in {keys.LIST_FILE}.")
        self.requests.send_multipart([version, number, status, b"", user, b""])

    def connection_of(self, frame: zmq.Frame) -> Connection | None:
        """The connection that a frame came by, unless it has ended."""
        self.connections.catch_up()
        connection = self.connections.open.get(int(frame.get(zmq.SRCFD)))
        user = str(frame.get("User-Id")) if self._tcp.keys else ""
        if not connection or connection.direct or (connection.routes and connection.user != user):
            return None
        connection.user = user
        return connection

    def patrol(self) -> None:
        """Cut clients that idle with no session, are no longer listed, or send too much at once.

        ZeroMQ limits each frame, but would buffer any number of them.
        """
        self._reread_list()
        for connection in list(self.connections.open.values()):
            most = _FIRST_MESSAGE_BYTES if connection.user is None else self._tcp.max_message
            with contextlib.suppress(OSError), self.connections.borrowed(connection) as opened:
                received = system.bytes_received(opened)
                if connection.delivered:
                    connection.delivered, connection.mark = False, received
                    connection.heard = time.monotonic()
                struck_off = connection.user is not None and self.client(connection) is None
                overlong = received - connection.mark > most + messages.FRAMING_BYTES
                if struck_off or (overlong and not connection.direct):
                    opened.shutdown(socket.SHUT_RDWR)
        self.connections.cut_idle()
