"""Remote clients' sessions, which outlast their connections for a while."""

import collections
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rbserver.errors import Closed, Unreachable
from rbserver.service.calls import Call
from rbserver.service.connections import Connection
from rbserver.service.session import Session
from rbserver.table import _native
from rbserver.table.attachment import GONE
from rbserver.table.receipts import NAME_BYTES, Receipts
from rbserver.table.stores import FileStore
from rbserver.wire import payloads

_LINGER_S = 60.0  # How long a session waits for its client to come back.
_MOST_LINGERING = 256


@dataclass(eq=False)
class Peer:
    """A connection that has spoken."""

    route: bytes
    connection: Connection
    messenger: _native.Messenger | None = None  # If it is direct.
    unsent: int = 0  # Messages since the socket last took all that there was.
    remote: "Client | None" = None
    ticket: int = 0  # From the last answer. Asking for it proves that answers are being read.


@dataclass(eq=False)
class Client:
    """A session, and its calls that are under way or waiting."""

    key: tuple[str, str, bytes]  # Table, user and writer.
    session: Session
    peer: Peer | None = None
    attempt: int = 0
    busy: bool = False
    slow: bool = False
    backlog: collections.deque[Call] = field(default_factory=collections.deque)

    def detach(self) -> None:
        """Give up the session's client number, which also ends any wait."""
        if (table := self.session.table) and not table.detached:
            table.detach()


class Sessions:
    def __init__(self, stores: dict[str, FileStore], max_message: int) -> None:
        self.receipts = {name: Receipts(store.path) for name, store in stores.items()}
        self._stores, self._max_message = stores, max_message
        self._clients: dict[tuple[str, str, bytes], Client] = {}
        self._lingering: dict[Client, float] = {}  # Since when, oldest first.

    def __len__(self) -> int:
        return len(self._clients)

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self._clients.values()))

    def find(self, table: str, peer: Peer, call: Call) -> Client:
        """The remote that an "open" call asks for, which is new unless its writer is known."""
        receipts, writer = self.receipts[table], call.message.get("writer")
        if call.message.get("identity") not in (None, receipts.identity):
            raise Closed(GONE)
        if peer.remote or not isinstance(writer, bytes) or len(writer) != NAME_BYTES:
            raise payloads.malformed("'writer'")
        key, attempt = (table, str(peer.connection.user), writer), call.number("attempt", 1)
        if (remote := self._clients.get(key)) is None:
            if call.flag("resuming") and writer not in receipts:
                raise Unreachable("The server has forgotten this client, which was away too long.")
            session = Session(self._stores[table], receipts.take(writer), self._max_message)
            remote = self._clients[key] = Client(key, session)
        if attempt <= remote.attempt:  # From a connection that its client has given up.
            raise payloads.malformed("'attempt'")
        remote.attempt = attempt
        return remote

    def take(self, remote: Client, peer: Peer) -> None:
        self._lingering.pop(remote, None)
        remote.peer, peer.remote = peer, remote

    def leave(self, peer: Peer, *, for_good: bool) -> None:
        remote, peer.remote = peer.remote, None
        if remote:
            remote.peer = None
            remote.backlog.clear()
            remote.detach()
            self._lingering[remote] = time.monotonic()
            if for_good and not remote.busy:
                self._end(remote, forget=True)

    def expire(self, now: float) -> None:
        for remote, since in list(self._lingering.items()):
            crowded = len(self._lingering) > _MOST_LINGERING
            if not remote.busy and (crowded or now - since > _LINGER_S):
                self._end(remote, forget=False)

    def _end(self, remote: Client, *, forget: bool) -> None:
        table, _, writer = remote.key
        del self._clients[remote.key], self._lingering[remote]
        self.receipts[table].put_back(writer, forget=forget)
