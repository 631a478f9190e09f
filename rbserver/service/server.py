"""The server. It owns the tables' files and tells clients where they are."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zmq

from rbserver.errors import ArgumentError, ReplayError, StorageError
from rbserver.service import keeper
from rbserver.service.config import Config
from rbserver.service.hosting import Hosted
from rbserver.table import system
from rbserver.table.owner import Owner
from rbserver.wire import messages
from rbserver.wire.address import SOCKET, Address, Endpoint
from rbserver.wire.control import socket_path

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RUN_CHECK_MS = 500


class Ports(NamedTuple):
    tcp: Endpoint | None
    metrics: Endpoint | None


def serve(config: Config, on_ready: Callable[[Ports], None], lifeline: int | None = None) -> None:
    """Serve until a stop signal comes, or the descriptor `lifeline` becomes readable."""
    failed = threading.Event()

    def fail() -> None:
        failed.set()
        os.kill(os.getpid(), signal.SIGTERM)

    with (
        _stop_signals() as stop,
        _own_address(config.address) as folder,
        keeper.own_folder(config),
        _own_tables(config) as started,
        _listen(config.address, folder) as channel,
        contextlib.ExitStack() as network,
    ):
        hosted = Hosted(config.address.tables, config.tables)
        ports = _open_ports(config, hosted, network, fail)
        started()
        on_ready(ports)
        poller = zmq.Poller()
        for source in (channel, stop, lifeline):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        timeout_ms = _RUN_CHECK_MS if config.exit_when_finished else None
        with keeper.saving(config), network:  # Remote clients go before the last save.
            while not (config.exit_when_finished and hosted.run_is_over()):
                ready = list(dict(poller.poll(timeout_ms)))
                if ready and ready != [channel]:
                    break
                if ready:
                    *envelope, request = channel.recv_multipart()
                    channel.send_multipart([*envelope[:2], _answer(hosted, request)])
        if failed.is_set():
            raise ReplayError(
                "The TCP service failed; see the error above. Start the server again."
            )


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
def _stop_signals() -> Iterator[int]:
    """A descriptor that becomes readable on a stop signal, so that the loop needs no timer."""
    receiver, sender = socket.socketpair()
    with receiver, sender:
        sender.setblocking(False)
        signal.set_wakeup_fd(sender.fileno())
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: None)
        try:
            yield receiver.fileno()
        finally:
            signal.set_wakeup_fd(-1)


@contextlib.contextmanager
def _own_address(address: Address) -> Iterator[system.Lock]:
    with system.explained(f"serve at {str(address)!r}"):
        lock, made = system.lock_folder(address.folder)
        address.check_private()
    if lock is None:
        raise StorageError(
            f"A server is already running at {str(address)!r}. Stop it, or choose another "
            "--name or --dir."
        )
    try:
        with system.explained(f"serve at {str(address)!r}"):
            address.tables.mkdir(0o700, exist_ok=True)
        yield lock
    finally:
        system.remove_if_empty([address.tables, *([address.folder] if address.name else made)])
        lock.release()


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
            fills.append(keeper.restorer(config, name, owners[-1].found))
        for owner, fill in zip(owners, fills, strict=True):
            owner.open(fill)
        yield started
        if config.address.name:
            leave = Owner.remove
    finally:
        for owner in owners:
            leave(owner)


@contextlib.contextmanager
def _listen(address: Address, folder: system.Lock) -> Iterator["zmq.Socket[bytes]"]:
    path = address.folder / SOCKET
    if os.path.lexists(path) and not path.is_socket():  # Binding would delete it.
        raise StorageError(f"{str(path)!r} is in the control socket's place. Move it away.")
    with zmq.Context() as context, context.socket(zmq.ROUTER) as channel:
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
            yield channel
        finally:
            path.unlink(missing_ok=True)
