"""Asking a server on this machine a question."""

import os
import socket
import time
from typing import Any

import zmq

from rbserver import values
from rbserver.errors import ArgumentError, FormatError, NoSuchTable, WaitTimeout
from rbserver.table import system
from rbserver.values import show
from rbserver.wire import messages
from rbserver.wire.address import SOCKET, Address

_REPLY_MS = 1000
_RETRY_S = 0.02


def socket_path(folder: system.Descriptor) -> str:
    """A socket's path is limited to 107 bytes, which a folder's own path may exceed."""
    return f"{folder.path}/{SOCKET}"


def _ask_once(address: Address, request: bytes) -> bytes | None:
    try:
        address.check_private()
        folder = system.Descriptor(address.folder, os.O_RDONLY | os.O_DIRECTORY)
        with socket.socket(socket.AF_UNIX) as probe:  # ZeroMQ would hide that nobody listens.
            probe.setblocking(False)
            probe.connect(socket_path(folder))
    except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
        return None
    # A context of its own leaves no thread behind, so the caller may fork.
    with zmq.Context() as context, context.socket(zmq.REQ) as channel:
        channel.linger = 0
        channel.maxmsgsize = messages.MAX_BYTES
        channel.connect(f"ipc://{socket_path(folder)}")
        channel.send(request)
        return channel.recv() if channel.poll(_REPLY_MS) else None


def ask(address: Address, timeout: float, **request: object) -> dict[str, Any]:
    """Send a request that is safe to repeat, waiting for a server that is still starting."""
    deadline = time.monotonic() + timeout
    with system.explained(f"reach the server at {str(address)!r}"):
        while (frame := _ask_once(address, messages.encode(**request))) is None:
            if time.monotonic() >= deadline:
                raise _nobody_there(address, timeout)
            time.sleep(_RETRY_S)
    reply = messages.decode(frame)
    if "error" in reply:
        raise FormatError(f"The server at {str(address)!r} refused: {show(reply['error'])}")
    return reply


def _nobody_there(address: Address, timeout: float) -> WaitTimeout:
    advice = f"Start one with `rbserver serve {'--name NAME' if address.name else '--dir DIR'}`."
    if address.name and os.path.isdir(address.name):
        advice = f"For the directory of that name, write {'./' + address.name!r}."
    return WaitTimeout(f"No server answered at {str(address)!r} within {timeout:g} s. {advice}")


def find_table(address: Address, table: str | None, timeout: float) -> str:
    """The name of one of the server's tables: `table`, or else its only one."""
    names = ask(address, timeout, op="describe")["tables"]
    if table is None and len(names) > 1:
        raise ArgumentError(
            f"The server at {str(address)!r} has the tables {', '.join(map(repr, names))}. "
            "Name one with table= (or --table)."
        )
    if table is not None and table not in names:
        raise NoSuchTable(
            f"The server at {str(address)!r} has no table {show(table)}. "
            f"{values.suggest(table, names)}"
        )
    return values.file_name("a table's name", table or names[0])
