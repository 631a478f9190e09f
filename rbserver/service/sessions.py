"""Remote clients' sessions, which outlast their connections for a while."""

import collections
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rbserver.errors import Closed, Unreachable
from rbserver.service.connections import Connection
from rbserver.service.session import Call, Session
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
    wire: Connection
    seat: "Seat | None" = None
    ticket: int = 0  # From the last answer. Asking for it proves that answers are being read.


@dataclass(eq=False)
class Seat:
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


class Seats:
    def __init__(self, stores: dict[str, FileStore], max_message: int) -> None:
        self.receipts = {name: Receipts(store.path) for name, store in stores.items()}
        self._stores, self._max_message = stores, max_message
        self._seats: dict[tuple[str, str, bytes], Seat] = {}
        self._lingering: dict[Seat, float] = {}  # Since when, oldest first.

    def __len__(self) -> int:
        return len(self._seats)

    def __iter__(self) -> Iterator[Seat]:
        return iter(list(self._seats.values()))

    def find(self, table: str, peer: Peer, call: Call) -> Seat:
        """The seat that an "open" call asks for, which is new unless its writer is known."""
        receipts, writer = self.receipts[table], call.message.get("writer")
        if call.message.get("identity") not in (None, receipts.identity):
            raise Closed(GONE)
        if peer.seat or not isinstance(writer, bytes) or len(writer) != NAME_BYTES:
            raise payloads.malformed("'writer'")
        key, attempt = (table, str(peer.wire.user), writer), call.number("attempt", 1)
        if (seat := self._seats.get(key)) is None:
            if call.flag("resuming") and writer not in receipts:
                raise Unreachable("The server has forgotten this client, which was away too long.")
            session = Session(self._stores[table], receipts.take(writer), self._max_message)
            seat = self._seats[key] = Seat(key, session)
        if attempt <= seat.attempt:  # From a connection that its client has given up.
            raise payloads.malformed("'attempt'")
        seat.attempt = attempt
        return seat

    def take(self, seat: Seat, peer: Peer) -> None:
        self._lingering.pop(seat, None)
        seat.peer, peer.seat = peer, seat

    def leave(self, peer: Peer, *, for_good: bool) -> None:
        seat, peer.seat = peer.seat, None
        if seat:
            seat.peer = None
            seat.backlog.clear()
            seat.detach()
            self._lingering[seat] = time.monotonic()
            if for_good and not seat.busy:
                self._end(seat, forget=True)

    def expire(self, now: float) -> None:
        for seat, since in list(self._lingering.items()):
            crowded = len(self._lingering) > _MOST_LINGERING
            if not seat.busy and (crowded or now - since > _LINGER_S):
                self._end(seat, forget=False)

    def _end(self, seat: Seat, *, forget: bool) -> None:
        table, _, writer = seat.key
        del self._seats[seat.key], self._lingering[seat]
        self.receipts[table].put_back(writer, forget=forget)
