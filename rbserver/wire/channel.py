"""One writer's numbered calls to a table over TCP, sent again until they are answered."""

import collections
import functools
import math
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from rbserver.errors import Closed, ReplayError, Unreachable, WaitTimeout
from rbserver.table import _native, meters, patience
from rbserver.table.receipts import NAME_BYTES
from rbserver.wire import direct, keys, messages, payloads
from rbserver.wire.address import Endpoint
from rbserver.wire.link import GRACE_S, Link, Lost, Redial
from rbserver.wire.messages import WINDOW_BYTES, WINDOW_WRITES, Message

Reply: TypeAlias = tuple[Message, list[memoryview]]

_SLOWEST_BYTES_PER_S = 10e6  # A large message earns its answer this much more time.
_CHECK_EVERY_S = 0.1
# Then the client asks again, so that nothing is done for one that has stopped.
_LONGEST_WAIT_S, _CANCELLABLE_WAIT_S = 2.0, 0.2


class Doubt(NamedTuple):
    """A write that was sent, and given up before its answer came."""

    identity: bytes  # Of its table.
    writer: bytes
    attempts: int
    sequence: int
    rows: int


@dataclass
class Target:
    """The table that a handle's channels share. The first to reach it fills in the rest."""

    endpoint: Endpoint
    key: keys.ClientKey | None
    table: str | None
    description: Message = field(default_factory=dict)
    closed: str | None = None  # Why calls must stop.
    shortage: int | None = None
    doubts: list[Doubt] | None = None  # Where they are listed, for one who will retract them.


@dataclass(slots=True)
class _Call:
    fields: Message
    frames: Sequence[Any]
    size: int  # The bytes that it moves, either way.
    deadline: float | None = None  # Until when the server may wait.
    wait_ends: float = 0.0  # When the wait that it was last asked for does.
    sent: bool = False


def _rows_of(write: Message) -> int:
    return math.prod(write[axis] for axis in ("envs", "steps") if write[axis] is not None)


def _after(error: WaitTimeout, waited: float) -> WaitTimeout:
    """The server knows only of the last part of a wait."""
    text = f" after {waited:g} s" if waited else ""
    return type(error)(re.sub(r" after [\d.e-]+ s", text, str(error), count=1))


class Channel:
    """For one thread at a time."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._link: Link | direct.DirectLink | None = None
        self._outbox: collections.deque[_Call] = collections.deque()  # Not yet answered.
        self.meanwhile: Callable[[], None] | None = None
        self._pack = messages.packer()
        self._notice, self._called = patience.Notice(), 0.0
        self.renew(_native.Streams())

    def renew(self, streams: _native.Streams) -> None:
        """Become a new writer, of which the server has no record, that goes on from `streams`."""
        self._hang_up()
        #: A copy of the server's, for one that has restarted.
        self.streams = streams
        self._writer = secrets.token_bytes(NAME_BYTES)
        self._outbox.clear()
        self._sequence = self._attempts = 0

    @property
    def pipelining(self) -> bool:
        """Whether pipelined writes are unanswered. Any thread may ask."""
        try:
            return "pipelined" in self._outbox[0].fields
        except IndexError:
            return False

    @property
    def unconfirmed_rows(self) -> int:
        """Of pipelined writes."""
        calls = list(self._outbox)
        return sum(_rows_of(call.fields) for call in calls if "pipelined" in call.fields)

    @property
    def _bytes(self) -> int:
        return sum([call.size for call in self._outbox])

    def _hang_up(self) -> None:
        link, self._link, self._on_link = self._link, None, 0
        if link:
            link.close()

    def call(
        self, fields: Message, frames: Sequence[Any], size: int, timeout: float, waits: bool = False
    ) -> Reply:
        """Make a call after all earlier ones. If it `waits`, the server does so for `timeout`."""
        deadline = time.monotonic() + timeout
        if self._outbox:
            self._run(self._drained, timeout, deadline)
        self._add(call := _Call(fields, frames, size, deadline if waits else None))
        try:
            reply = self._run(self._drained, timeout, deadline)
        except BaseException as error:
            if not self._outbox:
                raise
            self._hang_up()  # Which ends any wait on the server.
            self._outbox.clear()
            operation = fields["op"]
            if call.sent and operation == "write" and isinstance(error, Unreachable | Closed):
                self._note_doubt(fields)
            if call.sent and operation in ("write", "cut"):
                self.renew(_native.Streams())
            if isinstance(error, Unreachable) and operation in ("write", "update"):
                outcome = "may or may not have been" if call.sent else "was not"
                raise Unreachable(f"{error} This {operation} {outcome} stored.") from None
            raise
        assert reply
        return reply

    def _note_doubt(self, write: Message) -> None:
        target = self._target
        if target.doubts is not None:
            identity, rows = target.description["identity"], _rows_of(write)
            target.doubts.append(Doubt(identity, self._writer, self._attempts, write["seq"], rows))

    def retract(self, doubt: Doubt, timeout: float) -> bool:
        """As that write's own writer, whose next connection cuts any that could still bring it."""
        self._writer, self._sequence = doubt.writer, doubt.sequence
        self._attempts = max(doubt.attempts, time.monotonic_ns())  # Above an earlier try's too.
        try:
            return bool(
                self.call({"op": "retract", "of": doubt.sequence}, (), 0, timeout)[0]["all"]
            )
        finally:
            self.close()

    def post(self, fields: Message, frames: Sequence[Any], size: int, timeout: float) -> None:
        """Send a write without waiting for its answer. If this raises, it was not sent."""
        now = time.monotonic()
        try:
            while self._link and self._outbox and (reply := self._link.receive(wait=False)):
                self._take(reply, math.inf, timeout)
            if self._link and now - self._heard > _CHECK_EVERY_S:
                self._link.check()
        except BaseException as error:
            self._hang_up()
            if not isinstance(error, Lost):
                raise
        if not self._has_room():
            self._run(self._has_room, timeout, now + timeout)
        self._add(_Call(fields, frames, size))
        try:
            self._send()
        except BaseException as error:
            self._hang_up()  # The next call sends it again.
            if not isinstance(error, Lost):
                raise

    def flush(self, timeout: float) -> None:
        self._run(self._drained, timeout, time.monotonic() + timeout)

    def open(self, timeout: float) -> None:
        self._run(self._has_room, timeout, time.monotonic() + timeout)

    def close(self) -> None:
        """Tell the server that this writer will not be back."""
        try:
            if self._link and not self._outbox:
                self._link.send(messages.encode(op="close"))
                deadline = time.monotonic() + GRACE_S / 4
                while not self._link.receive() and time.monotonic() < deadline:
                    pass
        except (Lost, ReplayError):
            pass
        finally:
            self._hang_up()

    def _drained(self) -> bool:
        return not self._outbox

    def _has_room(self) -> bool:
        return bool(self._link) and len(self._outbox) < WINDOW_WRITES and self._bytes < WINDOW_BYTES

    def _add(self, call: _Call) -> None:
        self._sequence += 1
        call.fields["version"], call.fields["seq"] = messages.VERSION, self._sequence
        self._outbox.append(call)

    def _run(self, done: Callable[[], bool], timeout: float, deadline: float) -> Reply | None:
        """Send and receive until `done`, and return the last answer."""
        redial, answer, opening = None, None, False
        self._heard = self._called = time.monotonic()
        try:
            while not done():
                if self._link is None:
                    redial = redial or Redial(self._target.endpoint, self._target.key, deadline)
                    self._link = redial.connect()
                    opening = True
                try:
                    if opening:
                        self._open_session(deadline)
                        opening = False
                    self._send()
                    if work := self.meanwhile:
                        self.meanwhile = None
                        work()
                        self._heard = time.monotonic()  # Nobody was reading.
                    if not done():
                        answer = self._take(self._receive(deadline), deadline, timeout)
                except Lost:
                    self._hang_up()
                except BaseException as error:
                    if opening or not isinstance(error, ReplayError):
                        self._hang_up()  # A message may be half sent, or half read.
                    raise
        except Lost as lost:
            raise self._unreachable(str(lost), timeout) from None
        except _Silence:
            raise self._unreachable("it has fallen silent", timeout) from None
        return answer

    def _unreachable(self, why: str, timeout: float) -> Unreachable:
        return Unreachable(
            f"The server at {self._target.endpoint} could not be reached within {timeout:g} s: "
            f"{why}. Check that it runs, and the network."
        )

    def _go_direct(self, deadline: float) -> None:
        """A server of the first release refuses."""
        link, key = self._link, self._target.key
        if isinstance(link, Link) and direct.is_possible(key):
            link.send(messages.encode(op="direct"))
            self._heard = time.monotonic()
            secret = self._receive(deadline)[0].get("secret")
            if isinstance(secret, bytes) and bool(secret) == bool(key):
                self._link = direct.DirectLink(link, secret, deadline)

    def _open_session(self, deadline: float) -> None:
        self._go_direct(deadline)
        assert self._link
        target = self._target
        self._attempts += 1
        doubtful = sum(call.sent and call.fields["op"] == "write" for call in self._outbox)
        header = messages.encode(
            op="open",
            table=target.table,
            identity=target.description.get("identity"),
            writer=self._writer,
            attempt=self._attempts,
            resuming=doubtful > 0,
            name=meters.process_name(),
            envs=self.streams.unnamed_envs,
        )
        self._link.send(header, [payloads.pack_integers(self.streams.tails)])
        self._heard = time.monotonic()
        while (reply := self._receive(deadline)[0]).get("working"):
            pass
        if "error" in reply:
            error = messages.error_in(reply)
            if isinstance(error, Unreachable):
                self.renew(_native.Streams())
                error = Unreachable(
                    f"{error} Its last {doubtful:,} writes may or may not be stored."
                )
            raise error
        self._ticket = reply["ticket"]
        target.table, target.description = reply["table"], reply

    def _send(self) -> None:
        assert self._link
        while self._on_link < len(self._outbox):
            call = self._outbox[self._on_link]
            fields = call.fields
            if call.deadline is not None:
                now = time.monotonic()
                most = _CANCELLABLE_WAIT_S if patience.CANCELLED.get() else _LONGEST_WAIT_S
                fields["timeout"] = wait = min(max(call.deadline - now, 0.0), most)
                call.wait_ends = now + wait * 0.99  # Clocks differ.
            fields["ticket"], was_sent, call.sent = self._ticket, call.sent, True
            try:
                if not self._link.send(self._pack(fields), call.frames) and "pipelined" in fields:
                    self._link.keep_sending()
            except Lost:
                call.sent = was_sent
                raise
            self._on_link += 1

    def _receive(self, deadline: float) -> Reply:
        assert self._link
        while (reply := self._link.receive()) is None:
            if self._target.closed:
                raise Closed(self._target.closed)
            now = time.monotonic()
            if now >= deadline and now - self._heard > GRACE_S + self._bytes / _SLOWEST_BYTES_PER_S:
                raise _Silence
        self._heard = time.monotonic()
        return reply

    def _take(self, reply: Reply, deadline: float, timeout: float) -> Reply | None:
        """Act on a message, and return it if it is an answer."""
        message, frames = reply
        pipelined = self._outbox[0].fields.get("pipelined")
        if message.get("working"):
            if self._target.closed:
                raise Closed(self._target.closed)
            if pipelined and time.monotonic() >= deadline:
                raise WaitTimeout(
                    f"The table still holds back {len(self._outbox):,} pipelined writes after "
                    f"{timeout:g} s. They stay on their way, and this call did nothing. Check "
                    "that a learner is sampling, through another handle."
                )
            return None
        if message.get("seq") != self._outbox[0].fields["seq"]:
            if "error" in message:
                raise messages.error_in(message)
            raise Lost("its answers are out of order")
        if message.get("repeat"):  # The streams have moved on in ways that it does not say.
            self.streams = _native.Streams()
        elif "envs" in message:
            self.streams.unnamed_envs = message["envs"]
            self.streams.merge(frames.pop())
        self._target.shortage = message.get("shortage", self._target.shortage)
        self._ticket = message.get("ticket", self._ticket)
        self._on_link -= 1
        if "error" not in message:
            self._outbox.popleft()
            return reply
        error = messages.error_in(message)
        if isinstance(error, WaitTimeout) and self._outbox[0].deadline is not None:
            if (
                self._outbox[0].wait_ends <= time.monotonic() < deadline
                and not patience.is_cancelled()
            ):
                self._notice.if_long(self._called, functools.partial(_after, error))
                return None
            error = _after(error, timeout)
        self._outbox.popleft()
        if pipelined:
            count = len(self._outbox) + 1
            self.renew(_native.Streams())
            error = type(error)(f"{error} The last {count:,} pipelined writes were not stored.")
        raise error


class _Silence(Exception):
    """The connection stands, but the deadline has passed with no word from the server."""
