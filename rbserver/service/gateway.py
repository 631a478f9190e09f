"""The loop that serves remote clients.

It makes quick calls itself. One that would wait, or take long, goes to a thread of its own while
that client's later calls queue behind it, so no client delays another.
"""

import collections
import contextlib
import os
import random
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import zmq

from rbserver import values
from rbserver.errors import Closed, Finished, FormatError, NotAllowed, ReplayError, WaitTimeout
from rbserver.log import refused
from rbserver.service.calls import Answer, Call, Later
from rbserver.service.config import Config
from rbserver.service.hosting import Hosted
from rbserver.service.listener import Listener
from rbserver.service.sessions import Client, Peer, Sessions
from rbserver.service.takeovers import Takeovers
from rbserver.table import _native, system
from rbserver.table.attachment import GONE
from rbserver.wire import messages, payloads
from rbserver.wire.address import Endpoint
from rbserver.wire.control import pick_table
from rbserver.wire.link import MORE, NOW
from rbserver.wire.messages import Message

_TICK_S = 0.2
_FAREWELL_S = 0.3
_SLOW_S = 0.01  # After a call this long, that client's next one goes to a thread.
_BURST = 64
_OTHER_FILES = 256


class Gateway:
    """Constructing one binds the port."""

    def __init__(self, context: "zmq.Context[Any]", config: Config, hosted: Hosted) -> None:
        assert config.tcp
        self._hosted, self._max_message = hosted, config.tcp.max_message
        self._deletes_tables = bool(config.address.name)
        # A client takes two descriptors: its connection and its lock.
        clients = (system.raise_file_limit() - _OTHER_FILES) // 2
        most = min(_native.MAX_CLIENTS * (len(hosted.stores) + 1), max(clients, 16))
        self._listener = Listener(context, config.tcp, most)
        self.endpoint = self._listener.endpoint
        self._poller = select.epoll()
        self._direct = Takeovers(self._listener.connections, self._poller, config.tcp)
        self._peers: dict[bytes, Peer] = {}
        self._clients = Sessions(hosted.stores, self._max_message)
        self._threads = ThreadPoolExecutor(_native.MAX_CLIENTS * len(hosted.stores) + 1)
        self._results: collections.deque[tuple[Client, Peer, Call, Answer]] = collections.deque()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._pack, self._stopping = messages.packer(), False

    def stop(self) -> None:
        self._stopping = True
        os.eventfd_write(self._wakeup, 1)

    def run(self) -> None:
        """ZeroMQ's descriptors give no sign of what is left, or came during a call on its sockets.
        So after any such call, it is asked until it has nothing."""
        listener, others, direct = self._listener, zmq.Poller(), self._direct
        sources = listener.channel, listener.requests, listener.connections.events, self._wakeup
        for source in sources:
            others.register(source, zmq.POLLIN)
            self._poller.register(source, select.EPOLLIN)
        next_tick, must_ask = 0.0, True
        try:
            while not self._stopping:
                is_idle = not (listener.connections.open or self._clients)
                wait = 0 if must_ask else None if is_idle else _TICK_S
                for fd, events in self._poller.poll(wait, _BURST):
                    peer = direct.peers.get(fd)
                    if not (peer and direct.serve(peer, events, self._handle)):
                        must_ask = True
                if must_ask:
                    must_ask = self._serve_others([source for source, _ in others.poll(0)])
                if (now := time.monotonic()) >= next_tick:
                    next_tick, must_ask = now + _TICK_S, True
                    self._tick(now)
        finally:
            self._wind_up()

    def _serve_others(self, ready: list[Any]) -> bool:
        if self._listener.channel in ready:
            self._receive()
        if self._listener.requests in ready:
            self._listener.admit()
        if self._wakeup in ready:
            self._collect()
        self._forget_closed()
        return bool(ready)

    def _wind_up(self) -> None:
        for remote in self._clients:
            remote.detach()
        self._threads.shutdown()
        for _, peer, call, answer in self._results:
            if "error" not in answer.message:
                self._reply(peer, call, answer)
        for remote in self._clients:
            if remote.session.table:  # Opened meanwhile.
                remote.session.table.detach()
        for peer in list(self._peers.values()) if self._deletes_tables else ():
            self._send(peer, messages.refusal(Closed(GONE)))
        ends = time.monotonic() + _FAREWELL_S
        while self._peers and time.monotonic() < ends:  # At its end, a client drops what is unread.
            for peer in list(self._direct.peers.values()):
                self._direct.serve(peer, select.EPOLLOUT, lambda *_: None)
            time.sleep(0.005)
        self._direct.close()
        self._poller.close()

    def _receive(self) -> None:
        receive = self._listener.channel.recv
        for _ in range(_BURST):
            try:
                route = receive(NOW)
            except zmq.Again:
                return
            header = frame = receive(copy=False)
            frames: list[memoryview] = []
            while frame.more:
                frame = receive(copy=False)
                if len(frames) <= messages.MAX_FRAMES:
                    frames.append(frame.buffer)
            if peer := self._peers.get(route) or self._meet(route, header):
                self._handle(peer, header.buffer, frames)

    def _meet(self, route: bytes, frame: zmq.Frame) -> Peer | None:
        connection = self._listener.connection_of(frame)
        self._forget_closed()
        if connection is None or connection is not self._listener.connections.open.get(
            connection.fd
        ):
            return None
        connection.routes.append(route)
        return self._peers.setdefault(route, Peer(route, connection))

    def _handle(self, peer: Peer, header: bytes | memoryview, frames: list[memoryview]) -> None:
        peer.connection.delivered = True
        try:
            if len(header) > messages.MAX_BYTES or len(frames) > messages.MAX_FRAMES:
                raise FormatError(
                    f"A message may have a header of {messages.MAX_BYTES:,} bytes and "
                    f"{messages.MAX_FRAMES} more frames at most."
                )
            call = Call(messages.decode(header), frames)
            operation, remote = call.message.get("op"), peer.remote
            if peer.connection in self._direct.offers:  # It has a descriptor more than its share.
                self._drop(peer)
            elif operation == "open":
                self._open(peer, call)
            elif operation == "close":
                self._leave(peer, for_good=True)
            elif remote:
                self._queue(remote, peer, call)
            elif operation == "direct" and not peer.messenger:
                self._send(peer, {"secret": self._direct.offer(peer.connection)})
            else:
                self._send(peer, self._hosted.answer(operation))
        except Exception as error:
            self._send(peer, _refusal(error).message)

    def _open(self, peer: Peer, call: Call) -> None:
        name = pick_table(self._hosted.stores, call.message.get("table"), "The server")
        remote = self._clients.find(name, peer, call)
        if earlier := remote.peer:
            self._drop(earlier)
        self._clients.take(remote, peer)
        self._listener.connections.keep(peer.connection)
        remote.backlog.append(call)
        self._advance(remote)

    def _open_session(self, remote: Client, client: str, call: Call) -> Answer:
        name, given = remote.key[0], values.printable(str(call.message.get("name"))[:64])
        remote.session.open(call, f"tcp:{client}:{given}" if client else f"tcp:{given}")
        return Answer(
            {
                "table": name,
                "identity": self._clients.receipts[name].identity,
                "machine": system.machine(),
                "folder": os.fsencode(self._hosted.stores[name].path),
                "max_message": self._max_message,
                **payloads.describe_header(self._hosted.stores[name].header),
            }
        )

    def _queue(self, remote: Client, peer: Peer, call: Call) -> None:
        if remote.backlog and (
            len(remote.backlog) >= messages.WINDOW_WRITES
            or sum(len(frame) for queued in remote.backlog for frame in queued.frames)
            > messages.WINDOW_BYTES
        ):
            self._drop(peer)
            return
        remote.backlog.append(call)
        self._advance(remote)

    def _advance(self, remote: Client) -> None:
        while remote.backlog and not remote.busy and (peer := remote.peer):
            call = remote.backlog.popleft()
            opening = call.message.get("op") == "open"
            if not opening and call.message.get("ticket") != peer.ticket:
                self._drop(peer)
                return
            try:
                if opening or remote.slow:
                    raise Later
                call.at_once = True
                self._reply(peer, call, self._perform(remote, peer, call))
            except Later:
                remote.busy, call.at_once = True, False
                # With no new thread, it waits for an old one.
                with contextlib.suppress(RuntimeError):
                    self._threads.submit(self._perform_apart, remote, peer, call)

    def _perform(self, remote: Client, peer: Peer, call: Call) -> Answer:
        began = time.monotonic()
        try:
            client = self._listener.client(peer.connection)
            if client is None:
                raise NotAllowed("The server no longer lists this client's key. Ask for a new one.")
            if call.message.get("op") == "open":
                return self._open_session(remote, client.name, call)
            return remote.session.run(call, client.rights)
        except Later:
            raise
        except Exception as error:
            return _refusal(error)
        finally:
            remote.slow = time.monotonic() - began > _SLOW_S

    def _perform_apart(self, remote: Client, peer: Peer, call: Call) -> None:
        self._results.append((remote, peer, call, self._perform(remote, peer, call)))
        os.eventfd_write(self._wakeup, 1)

    def _collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        while self._results:
            remote, peer, call, answer = self._results.popleft()
            remote.busy = False
            if remote.peer is peer:
                self._reply(peer, call, answer)
            else:
                remote.detach()
            self._advance(remote)

    def _reply(self, peer: Peer, call: Call, answer: Answer) -> None:
        sequence = call.message.get("seq")
        message = {**answer.message, "seq": sequence if type(sequence) is int else None}
        if not (call.flag("pipelined") and call.message.get("op") == "write"):
            message["ticket"] = peer.ticket = random.getrandbits(62)
        elif "error" not in message and len(answer.frames) > ("envs" in message):
            answer = Answer({})  # It repeats the number of another kind of call.
        self._send(peer, message, answer.frames)

    def _send(self, peer: Peer, message: Message, frames: Sequence[Any] = ()) -> None:
        message["version"] = messages.VERSION
        header = self._pack(message)
        if peer.messenger:
            if not self._direct.send(peer, header, frames):
                self._drop(peer)
            return
        send, last = self._listener.channel.send, len(frames) - 1
        try:
            send(peer.route, NOW | MORE)
        except zmq.ZMQError:  # It is gone, or has stopped reading.
            self._drop(peer)
            return
        send(header, MORE if frames else 0)
        for place, frame in enumerate(frames):
            send(frame, 0 if place == last else MORE, copy=False)

    def _leave(self, peer: Peer, *, for_good: bool) -> None:
        self._clients.leave(peer, for_good=for_good)
        if for_good:
            self._send(peer, {})

    def _drop(self, peer: Peer) -> None:
        self._leave(peer, for_good=False)
        self._listener.connections.cut(peer.connection)

    def _forget_closed(self) -> None:
        for connection in self._listener.connections.closed():
            for route in connection.routes:
                self._leave(self._peers.pop(route), for_good=False)
            if successor := self._direct.begin(connection):
                self._peers[successor.route] = successor

    def _tick(self, now: float) -> None:
        self._listener.patrol()
        for remote in self._clients:
            if remote.busy and remote.peer:
                self._send(remote.peer, {"working": True})
        self._forget_closed()
        self._clients.expire(now)


def _refusal(error: Exception) -> Answer:
    if not isinstance(error, ReplayError):
        traceback.print_exception(error, file=sys.stderr)
        error = ReplayError(
            f"The server failed at this call ({type(error).__name__}). See its log."
        )
    if not isinstance(error, WaitTimeout | Finished | Closed):  # Those are a table's answers.
        refused("a call", error)
    return Answer(messages.refusal(error))


@contextlib.contextmanager
def serving(config: Config, hosted: Hosted, on_failure: Callable[[], None]) -> Iterator[Endpoint]:
    """Serve remote clients during the block, in a thread."""
    context = zmq.Context()
    try:
        gateway = Gateway(context, config, hosted)

        def run() -> None:
            try:
                gateway.run()
            except BaseException:
                on_failure()
                raise

        thread = threading.Thread(target=run, name="gateway")
        thread.start()
        try:
            yield gateway.endpoint
        finally:
            gateway.stop()
            thread.join()
    finally:
        context.destroy(0)
