"""Asking a server a question that concerns no one table."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Collection

import zmq

from rbserver import values
from rbserver.errors import ArgumentError, FormatError, NoSuchTable, WaitTimeout
from rbserver.table import patience, system
from rbserver.values import show
from rbserver.wire import keys, messages
from rbserver.wire.address import SOCKET, Address, Endpoint, named_folders
from rbserver.wire.link import GRACE_S, Lost, Redial
from rbserver.wire.messages import Message

_REPLY_MS = 1000
_RETRY_S = 0.02


def socket_path(folder: system.Descriptor) -> str:
    """A socket's path is limited to 107 bytes, which a folder's own path may exceed."""
    return f"{folder.path}/{SOCKET}"


def pid_at(address: Address) -> int | None:
    """Of the server that listens there, if one does; 0 if that cannot be told from here."""
    try:
        address.check_private()
        folder = system.Descriptor(address.folder, os.O_RDONLY | os.O_DIRECTORY)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(socket_path(folder))
            return int.from_bytes(
                probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), sys.byteorder
            )
    except BlockingIOError:  # Its backlog is full.
        return 0
    except (FileNotFoundError, ConnectionRefusedError):
        return None


def _ask_once(address: Address, request: bytes) -> bytes | None:
    if pid_at(address) is None:  # ZeroMQ would hide that nobody listens.
        return None
    try:
        folder = system.Descriptor(address.folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    system.require_descriptors(f"reach the server at {str(address)!r}")
    # A context of its own leaves no thread behind, so the caller may fork.
    with zmq.Context() as context, context.socket(zmq.REQ) as channel:
        channel.linger = 0
        channel.connect(f"ipc://{socket_path(folder)}")
        channel.send(request)
        return channel.recv() if channel.poll(_REPLY_MS) else None


def ask(
    address: Address | Endpoint, timeout: float, key: str | None = None, **request: object
) -> Message:
    """Send a request that is safe to repeat, waiting for a server that is still starting."""
    if isinstance(address, Endpoint):
        reply = _ask_remote(address, timeout, key, messages.encode(**request))
    else:
        reply = _ask_local(address, timeout, messages.encode(**request))
    if "error" in reply:
        raise FormatError(f"The server at {str(address)!r} refused: {messages.error_in(reply)}")
    return reply


def _ask_local(address: Address, timeout: float, request: bytes) -> Message:
    began, notice = time.monotonic(), patience.Notice()
    deadline = began + timeout
    with system.explained(f"reach the server at {str(address)!r}"):
        while (frame := _ask_once(address, request)) is None:
            if time.monotonic() >= deadline:
                raise _nobody_there(address, timeout)
            notice.if_long(began, lambda waited: _nobody_there(address, waited))
            time.sleep(_RETRY_S)
    return messages.decode(frame)


def _ask_remote(endpoint: Endpoint, timeout: float, key: str | None, request: bytes) -> Message:
    deadline = time.monotonic() + timeout
    redial = Redial(endpoint, keys.client_key(key) if key else None, deadline)
    try:
        while True:
            with contextlib.closing(redial.connect()) as link, contextlib.suppress(Lost):
                link.send(request)
                latest = max(deadline, time.monotonic() + GRACE_S)
                while time.monotonic() < latest:
                    if reply := link.receive():
                        return reply[0]
    except Lost as lost:
        raise WaitTimeout(
            f"No server answered at {endpoint} within {timeout:g} s: {lost}. Start one with "
            "`rbserver serve --listen`."
        ) from None


def _running_names(but: Address) -> list[str]:
    """By the locks on their folders, so that a mistyped name disturbs none of them."""
    others = [own for own in named_folders() if own != but]
    return [str(own) for own in others if system.is_locked(own.folder)]


def _nobody_there(address: Address, timeout: float) -> WaitTimeout:
    advice = f"Start one with `rbserver serve {'--name NAME' if address.name else '--dir DIR'}`."
    if address.name and (running := _running_names(but=address)):
        advice = (
            f"These servers run: {', '.join(map(repr, running[:20]))}. Name one, or s{advice[1:]}"
        )
    if (
        address.name
        and any(address.tables.glob("*/header"))
        and not system.is_locked(address.folder)
    ):
        advice = (
            "It has died and left its tables, which `rbserver list` shows. Serve it again to adopt "
            "them, or free them with `rbserver clean`."
        )
    if address.name and os.path.isdir(address.name):
        advice = f"For the directory of that name, write {'./' + address.name!r}."
    return WaitTimeout(f"No server answered at {str(address)!r} within {timeout:g} s. {advice}")


def pick_table(names: Collection[str], table: object, server: str) -> str:
    """The name of one of a server's tables: `table`, or else its only one."""
    if table is None and len(names) > 1:
        raise ArgumentError(
            f"{server} has the tables {', '.join(map(repr, names))}. "
            "Name one with table= (or --table)."
        )
    if table is not None and not (isinstance(table, str) and table in names):
        raise NoSuchTable(f"{server} has no table {show(table)}. {values.suggest(table, names)}")
    return values.file_name("a table's name", table or next(iter(names)))


def find_table(address: Address, table: str | None, timeout: float) -> str:
    names = ask(address, timeout, op="describe")["tables"]
    return pick_table(names, table, f"The server at {str(address)!r}")
