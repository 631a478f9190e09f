"""The server. It owns the tables' files and tells clients where they are."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import zmq

from rbserver.errors import ArgumentError, ReplayError, StorageError
from rbserver.log import log
from rbserver.service import autosave
from rbserver.service.config import Config
from rbserver.service.connections import Connections
from rbserver.service.hosting import Hosted, own_address
from rbserver.table import system
from rbserver.table.owner import Owner
from rbserver.table.stores import rows_in
from rbserver.wire import messages
from rbserver.wire.address import SOCKET, Address, Endpoint
from rbserver.wire.control import socket_path

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REMOVAL_SIGNAL = signal.SIGURG  # Where it has no handler, it does nothing.
_TICK_MS = 500


class Ports(NamedTuple):
    tcp: Endpoint | None
    metrics: Endpoint | None


def serve(config: Config, on_ready: Callable[[Ports], None], lifeline: int | None = None) -> None:
    """Serve until a stop signal comes, or the descriptor `lifeline` becomes readable."""
    failed = threading.Event()

    def fail() -> None:
        failed.set()
        os.kill(os.getpid(), signal.SIGTERM)

    descriptors = system.raise_file_limit()
    with (
        _signals() as signals,
        own_address(config.address) as folder,
        autosave.own_folder(config),
        _own_tables(config) as started,
        _listen(config.address, folder, descriptors // 8) as (channel, connections),
        contextlib.ExitStack() as network,
    ):
        hosted = Hosted(config.address.tables, config.tables)
        for store in hosted.stores.values():
            store.signal_removal(_REMOVAL_SIGNAL)
        ports = _open_ports(config, hosted, network, fail)
        started()
        log.info("started at %r, with pid %d", str(config.address), os.getpid())
        on_ready(ports)
        poller, reported = zmq.Poller(), set[str]()
        for source in (channel, connections.events, signals, lifeline):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        with autosave.saving(config, hosted) as save, network:  # Remote clients go before the last.
            while not (config.exit_when_finished and hosted.run_is_over()):
                ticking = config.exit_when_finished or connections.open
                ready = dict(poller.poll(_TICK_MS if ticking else None))
                heard = set(os.read(signals, 4096)) if signals in ready else set()
                for news in set(hosted.removed().values()) - reported:
                    reported.add(news)
                    log.warning(news)
                    save()
                if stops := heard - {_REMOVAL_SIGNAL}:
                    log.info("stopping, on %s", signal.Signals(stops.pop()).name)
                    break
                if lifeline in ready:
                    break
                if channel in ready:
                    *envelope, request = channel.recv_multipart()
                    channel.send_multipart([*envelope[:2], _answer(hosted, request)])
                connections.closed()
                connections.cut_idle()
        if failed.is_set():
            raise ReplayError(
                "The TCP service failed; see the error above. Start the server again."
            )
    log.info("stopped; the tables are %s", "deleted" if config.address.name else "kept")


def _open_ports(
    config: Config, hosted: Hosted, stack: contextlib.ExitStack, fail: Callable[[], None]
) -> Ports:
    """The imports are slow and large, so only a server that is asked for a port makes them."""
    tcp = page = None
    if config.metrics:
        from rbserver.service import metrics

        page = stack.enter_context(metrics.serving(config.metrics, hosted))
    if config.tcp:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy only carries bytes here.
        from rbserver.service import gateway

        tcp = stack.enter_context(gateway.serving(config, hosted, fail))
    return Ports(tcp, page)


def _answer(hosted: Hosted, frame: bytes) -> bytes:
    try:
        return messages.encode(**hosted.answer(messages.decode(frame).get("op")))
    except ReplayError as error:
        return messages.encode(**messages.refusal(error))


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """A descriptor that gives the number of each signal, so that the loop needs no timer."""
    receiver, sender = socket.socketpair()
    with receiver, sender:
        sender.setblocking(False)
        signal.set_wakeup_fd(sender.fileno())
        for number in (*_STOP_SIGNALS, _REMOVAL_SIGNAL):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: None)
        try:
            yield receiver.fileno()
        finally:
            signal.set_wakeup_fd(-1)


@contextlib.contextmanager
def _own_tables(config: Config) -> Iterator[Callable[[], None]]:
    """An error deletes what this start made, until the yielded function is called; then nothing."""
    folder = config.address.tables
    for name in os.listdir(folder):
        if (
            name not in config.tables
            and not name.startswith(".")
            and (folder / name / "header").exists()
        ):
            raise ArgumentError(
                f"{str(folder)!r} holds the table {name!r}, which the settings leave out. "
                "Add it to the config, or delete its folder."
            )
    owners: list[Owner] = []
    leave = Owner.abandon
    same_run = bool(config.tcp or config.exit_when_finished)  # Remote clients hold no lock.

    def started() -> None:
        nonlocal leave
        leave = Owner.close

    try:
        fills = []
        for name, settings in config.tables.items():
            owners.append(Owner(folder / name, settings, recover=config.recover, same_run=same_run))
            fills.append(autosave.restorer(config, name, owners[-1].found))
        for name, owner, fill in zip(config.tables, owners, fills, strict=True):
            is_adopted, store = bool(owner.found), owner.open(fill)
            if is_adopted:
                log.info("adopted the table %r, with %s rows", name, f"{rows_in(store):,}")
        yield started
        if config.address.name:
            leave = Owner.remove
    finally:
        for owner in owners:
            leave(owner)


@contextlib.contextmanager
def _listen(
    address: Address, folder: system.Lock, most: int
) -> Iterator[tuple["zmq.Socket[bytes]", Connections]]:
    path = address.folder / SOCKET
    if os.path.lexists(path) and not path.is_socket():  # Binding would delete it.
        raise StorageError(f"{str(path)!r} is in the control socket's place. Move it away.")
    with (
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as channel,
        contextlib.closing(Connections(channel, most)) as connections,
    ):
        channel.linger = 0
        channel.maxmsgsize = messages.MAX_BYTES
        channel.backlog = 1024
        try:
            channel.bind(f"ipc://{socket_path(folder)}")
        except zmq.ZMQError as error:
            raise StorageError(
                f"Cannot listen at {str(path)!r}: {error.strerror}. Choose a --dir on a local disk."
            ) from None
        try:
            yield channel, connections
        finally:
            Path(socket_path(folder)).unlink(missing_ok=True)
