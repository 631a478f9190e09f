"""When a server saves and restores snapshots. Other processes do the work, so it stays small."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from rbserver.errors import ArgumentError, ReplayError, StorageError
from rbserver.log import log
from rbserver.service import spawning
from rbserver.service.config import Config
from rbserver.service.hosting import Hosted
from rbserver.snapshots import numbering
from rbserver.table import system
from rbserver.table.header import STOPPING
from rbserver.table.stores import FileStore


def _kept(config: Config) -> list[str]:
    """Queues are left out: restoring one would hand out its rows a second time.

    Those with tasks are not, since a lost row costs more there than a repeated one.
    """
    return [name for name, own in config.tables.items() if own.tasks or not own.on_full]


def _run(action: str, config: Config, table: str, store: FileStore) -> None:
    assert config.snapshots
    series, held = os.path.join(config.snapshots.folder, table), store.hold()
    arguments = [action, store.path, series, config.snapshots.keep, *held]
    with system.explained(f"{action} the table {table!r}"):
        done = subprocess.run(
            spawning.command("rbserver.snapshots.series", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
            pass_fds=held,
            start_new_session=True,  # Ctrl-C stops the server, which then wants this finished.
        )
    if done.returncode:
        why = done.stdout.strip() or f"Its process ended with status {done.returncode}."
        raise StorageError(f"Cannot {action} the table {table!r}. {why}")


def _newest(config: Config, table: str) -> tuple[str, float] | None:
    assert config.snapshots
    with contextlib.suppress(OSError, IndexError):
        path = numbering.complete(Path(config.snapshots.folder, table))[-1]
        return str(path), (path / numbering.FILE).stat().st_mtime
    return None


def _save(config: Config, hosted: Hosted, table: str) -> None:
    _run("save", config, table, hosted.stores[table])
    if (newest := _newest(config, table)) and newest != hosted.snapshots.get(table):
        hosted.snapshots[table] = newest
        log.info("saved the table %r in %r", table, newest[0])


@contextlib.contextmanager
def own_folder(config: Config) -> Iterator[None]:
    """Servers that shared a folder would restore and rotate away each other's snapshots."""
    if config.snapshots is None:
        yield
        return
    folder = Path(config.snapshots.folder)
    with system.explained(f"keep snapshots in {str(folder)!r}"):
        system.make_folder(folder)
        lock = system.Lock(folder / ".lock", os.O_RDWR | os.O_CREAT)
    taken = True
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
        taken = lock.take_whole()
    if not taken:
        raise StorageError(
            f"Another server keeps its snapshots in {str(folder)!r}. Give each a dir of its own."
        )
    with contextlib.closing(lock):
        yield


def restorer(
    config: Config, table: str, found: FileStore | None
) -> Callable[[FileStore], None] | None:
    """What fills the table if it has to be made. Refuses one `found` to be out of date."""
    if config.snapshots is None or table not in _kept(config):
        return None
    series = Path(config.snapshots.folder, table)
    with system.explained(f"read {str(series)!r}"):
        newest = numbering.newest_number(series)
    if found and newest > found.words.snapshot_number:
        raise ArgumentError(
            f"{str(series)!r} has snapshots that the table in {str(found.path)!r} did not make, "
            "so that table is probably out of date. Delete it to restore the newest, or move the "
            "snapshots away to keep it."
        )
    return (lambda store: _run("restore", config, table, store)) if newest else None


def save_last(config: Config, hosted: Hosted) -> None:
    """Tables that are about to be deleted stop taking writes first, which would be lost."""
    doomed = [s.words for s in hosted.stores.values() if config.address.name or s.removed]
    before = [words.finished for words in doomed]
    for words in doomed:
        words.finished = STOPPING
    failures = []
    for table in _kept(config):
        try:
            _save(config, hosted, table)
        except StorageError as error:
            failures.append(str(error))
    if failures:
        for words, finished in zip(doomed, before, strict=True):
            words.finished = finished
        fate = f"The tables are kept: serve at {str(config.address)!r} again to adopt them."
        if hosted.removed():
            fate = "Files had been removed, so only an attached client's dumps() can save the rows."
        raise StorageError(" ".join([*failures, fate]))


class _Saver(threading.Thread):
    """Saves the tables that have been used, at each interval and whenever it is woken."""

    def __init__(self, config: Config, hosted: Hosted, every_s: float | None) -> None:
        super().__init__(name="saver")
        self._config, self._hosted, self._every_s = config, hosted, every_s
        self._woken, self._stopping = threading.Event(), False
        self.wake = self._woken.set

    def run(self) -> None:
        saved: dict[str, object] = {}
        while True:
            self._woken.wait(self._every_s)
            self._woken.clear()
            if self._stopping:
                return
            for table in _kept(self._config):
                store = self._hosted.stores[table]
                if saved.get(table) != (activity := store.activity()) and self._save(table):
                    saved[table] = activity

    def _save(self, table: str) -> bool:
        try:
            _save(self._config, self._hosted, table)
        except ReplayError as error:
            self._hosted.failed_saves[table] = str(error)
            log.warning(error)
            return False
        self._hosted.failed_saves.pop(table, None)
        return True

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        self.join()


@contextlib.contextmanager
def saving(config: Config, hosted: Hosted) -> Iterator[Callable[[], None]]:
    """Save at intervals during the block, when the yielded function is called, and at the end."""
    if config.snapshots is None:
        yield lambda: None
        return
    hosted.snapshots = {table: _newest(config, table) for table in _kept(config)}
    saver = _Saver(config, hosted, config.snapshots.every_s or None)
    saver.start()
    try:
        yield saver.wake
    finally:
        saver.stop()
    save_last(config, hosted)
