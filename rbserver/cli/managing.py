"""The commands that find, check and stop servers, and free what dead ones left."""

import argparse
import contextlib
import time
from pathlib import Path

import psutil

from rbserver import values
from rbserver.cli import display
from rbserver.cli.consent import require_consent
from rbserver.errors import ArgumentError, ReplayError, StorageError
from rbserver.service import config as configs
from rbserver.service.hosting import own_address
from rbserver.table.header import Header
from rbserver.table.owner import Owner
from rbserver.table.settings import Settings
from rbserver.table.stores import FileStore, rows_in
from rbserver.wire import address as addresses
from rbserver.wire import control, keys
from rbserver.wire.address import SOCKET, Address

_ANSWER_S = 5


class _Found:
    """What is in a named server's folder, whether or not it runs."""

    def __init__(self, address: Address) -> None:
        self.address, self.pid = address, control.pid_at(address)
        self.rows = self.bytes = 0
        self.has_clients = False
        self.tables = [path for path in address.tables.glob("*") if path.is_dir()]
        for folder in self.tables:
            with contextlib.suppress(ReplayError, OSError):  # Half made, or being removed.
                self.bytes += sum(file.stat().st_blocks * 512 for file in folder.iterdir())
                store = FileStore(folder)
                self.has_clients |= store.has_clients()
                self.rows += rows_in(store)


def list_servers(_: argparse.Namespace) -> None:
    found = [_Found(address) for address in addresses.named_folders()]
    if not found:
        print("No named server is running, and none has left any memory.")
        return
    lines = [("name", "state", "pid", "tables", "rows", "memory")]
    for own in found:
        state = "dead, with clients" if own.has_clients else "dead"
        figures = str(len(own.tables)), f"{own.rows:,}", display.short(own.bytes, "B")
        lines.append(
            (
                str(own.address),
                state if own.pid is None else "running",
                str(own.pid or "-"),
                *figures,
            )
        )
    print("\n".join(display.columns(lines)))
    if any(own.pid is None for own in found):
        print(
            "Serve a dead one's name again to adopt its rows, or free them with `rbserver clean`."
        )


def clean(arguments: argparse.Namespace) -> None:
    there = addresses.named_folders()
    wanted = [Address.named(name) for name in arguments.names]
    for address in set(wanted) - set(there):
        raise ArgumentError(
            f"No server has left anything at {str(address)!r}. See `rbserver list`."
        )
    doomed = []
    for own in map(_Found, wanted or there):
        if own.pid is None and not own.has_clients:
            doomed.append(own)
        elif wanted:
            why = "has clients. End them" if own.pid is None else "runs. Use `rbserver stop`"
            raise ArgumentError(f"The server {str(own.address)!r} still {why}.")
    if not doomed:
        print(f"There is nothing to free{': each server runs, or has clients' * bool(there)}.")
        return
    names = ", ".join(repr(str(own.address)) for own in doomed)
    require_consent(arguments, sum(own.rows for own in doomed), f"left by {names}")
    with contextlib.ExitStack() as held:
        for own in doomed:
            came_back = StorageError(
                f"A server has just started at {str(own.address)!r}. Try again."
            )
            held.enter_context(own_address(own.address, came_back))
        for own in doomed:
            for folder in own.tables:
                Owner(folder, Settings.checked({"capacity": 1}), "replace").remove()
            (own.address.folder / SOCKET).unlink(missing_ok=True)
    print(f"Freed {display.short(sum(own.bytes for own in doomed), 'B')}, of {names}.")


def stop(arguments: argparse.Namespace) -> None:
    address = addresses.parse(arguments.address)
    if not isinstance(address, Address):
        raise ArgumentError("A server is stopped from its own machine. Give its name or directory.")
    status, pid = control.ask(address, _ANSWER_S, op="status"), control.pid_at(address)
    if not pid:
        raise StorageError("That server's process cannot be seen from here. Stop it where it runs.")
    saved = status.get("server", {}).get("snapshots", {})
    lost = [own["rows"] for name, own in status["tables"].items() if name not in saved]
    try:
        process = psutil.Process(pid)  # It notices if the number passes to another meanwhile.
        require_consent(arguments, sum(lost) if address.name else 0, f"of {str(address)!r}")
        process.terminate()
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass
    except psutil.AccessDenied:
        raise StorageError("That server is another user's. Stop it as that user.") from None
    if address.name and any(address.tables.glob("*/header")) and control.pid_at(address) is None:
        raise StorageError("The server has stopped, but has left its tables. Its log says why.")
    print(f"Stopped the server at {str(address)!r}.")


def check(arguments: argparse.Namespace) -> None:
    config = configs.load(arguments.config, {}, "default")
    if config.tcp and config.tcp.keys:
        keys.server_secret(Path(config.tcp.keys))
        keys.listed_clients(Path(config.tcp.keys))
    lines = [f"The config is valid. It serves at {str(config.address)!r}."]
    for name, own in config.tables.items():
        size = own.schema and display.short(Header.of(own).data_bytes(own.schema), "B")
        takes = f"{size} when full" if size else "its first write decides its size"
        lines.append(f"  {name}: {display.summary(own)}; {takes}")
    if config.tcp:
        who = f"the keys in {config.tcp.keys!r}" if config.tcp.keys else "anybody, unencrypted"
        lines.append(f"  It listens at {config.tcp.listen} for {who}.")
    if config.snapshots:
        every_s = config.snapshots.every_s
        when = f"every {display.duration(every_s)}, and " * bool(every_s)
        lines.append(f"  Snapshots go to {config.snapshots.folder!r}, {when}on a stop.")
    lines.append("Free space and permissions are checked where it is served.")
    print("\n".join(map(values.printable, lines)))
