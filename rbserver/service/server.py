"""The server. It owns the tables' files and tells clients where they are; no row passes through."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Iterator

import zmq

from rbserver.errors import ArgumentError, FormatError, StorageError
from rbserver.service import keeper
from rbserver.service.config import Config
from rbserver.table import system
from rbserver.table.owner import Owner
from rbserver.values import show
from rbserver.wire import messages
from rbserver.wire.address import SOCKET, Address
from rbserver.wire.control import socket_path

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(config: Config, on_ready: Callable[[], None], lifeline: int | None = None) -> None:
    """Serve until a stop signal comes, or the descriptor `lifeline` becomes readable."""
    with (
        _stop_signals() as stop,
        _own_address(config.address) as folder,
        keeper.own_folder(config),
        _own_tables(config) as started,
        _listen(config.address, folder) as channel,
    ):
        started()
        on_ready()
        poller = zmq.Poller()
        for source in (channel, stop, lifeline):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        with keeper.saving(config):
            while list(dict(poller.poll())) == [channel]:
                *envelope, request = channel.recv_multipart()
                channel.send_multipart([*envelope[:2], _answer(config, request)])


def _answer(config: Config, frame: bytes) -> bytes:
    try:
        operation = messages.decode(frame).get("op")
    except FormatError as error:
        return messages.encode(error=str(error))
    if operation == "describe":
        return messages.encode(tables=list(config.tables))
    return messages.encode(error=f"The operation {show(operation)} is unknown.")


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

    def started() -> None:
        nonlocal leave
        leave = Owner.close

    try:
        fills = []
        for name, settings in config.tables.items():
            owners.append(Owner(folder / name, settings, recover=config.recover))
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
