"""A server's address and tables, and the questions about them that any client may ask."""

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rbserver.errors import FormatError, StorageError
from rbserver.table import system
from rbserver.table.meters import Figures
from rbserver.table.schema import Schema
from rbserver.table.stores import FileStore, map_rows, read_meters
from rbserver.values import printable, show
from rbserver.wire.address import Address
from rbserver.wire.messages import Message


@contextlib.contextmanager
def own_address(address: Address, taken: StorageError | None = None) -> Iterator[system.Lock]:
    with system.explained(f"serve at {str(address)!r}"):
        lock, made = system.lock_folder(address.folder)
        address.check_private()
    if lock is None:
        raise taken or StorageError(
            f"A server is already running at {str(address)!r}. Stop it, or choose another "
            "--name or --dir."
        )
    try:
        with system.explained(f"serve at {str(address)!r}"):
            address.tables.mkdir(0o700, exist_ok=True)
        yield lock
    finally:
        if lock.is_at(address.folder):
            system.remove_if_empty([address.tables, *([address.folder] if address.name else made)])
        lock.release()


@functools.cache
def version() -> str:
    from importlib import metadata  # It is slow to import.

    return next((own.version for own in metadata.distributions(name="rbserver")), "unknown")


class Hosted:
    """It holds the tables' files open, so their rows outlast the removal of the folder."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.stores = {name: FileStore(folder / name) for name in names}
        for store in self.stores.values():
            store.hold()
        self._schemas: dict[str, Schema | None] = dict.fromkeys(self.stores)
        #: Why a table's last timed snapshot failed, until one succeeds.
        self.failed_saves: dict[str, str] = {}
        #: For each table that is saved, the path and the time of its newest snapshot.
        self.snapshots: dict[str, tuple[str, float] | None] = {}
        self._began = time.monotonic()

    def _about(self) -> Figures:
        snapshots = {
            name: last and {"path": printable(last[0]), "age_s": max(time.time() - last[1], 0.0)}
            for name, last in self.snapshots.items()
        }
        uptime_s = time.monotonic() - self._began
        return {
            "version": version(),
            "pid": os.getpid(),
            "uptime_s": uptime_s,
            "snapshots": snapshots,
        }

    def readings(self) -> dict[str, Figures]:
        for name, store in self.stores.items():
            self._schemas[name] = self._schemas[name] or store.read_schema()
            if store.header.tasks and store.words.reserved and (schema := self._schemas[name]):
                map_rows(store.words, store, schema)  # Their figures are counted from the rows.
        return {
            name: read_meters(store, store.words, self._schemas[name])
            for name, store in self.stores.items()
        }

    def removed(self) -> dict[str, str]:
        """What to say of each table whose files have been deleted."""
        return {
            name: f"The files of the table {name!r} were removed from {str(store.path)!r}, perhaps "
            "by systemd's RemoveIPC. Attached clients go on, but no more can connect from this "
            "machine, and only snapshots will outlast this server. Restart it."
            for name, store in self.stores.items()
            if store.removed
        }

    def problems(self) -> list[str]:
        return [*self.removed().values(), *self.failed_saves.values()]

    def run_is_over(self) -> bool:
        """Whether a table is finished, and every client has left."""
        stores = self.stores.values()
        return any(s.words.finished for s in stores) and not any(s.has_clients() for s in stores)

    def answer(self, operation: object) -> Message:
        if operation == "describe":
            return {"tables": list(self.stores), "problems": self.problems()}
        if operation == "status":
            return {"tables": self.readings(), "problems": self.problems(), "server": self._about()}
        raise FormatError(f"The operation {show(operation)} is unknown.")
