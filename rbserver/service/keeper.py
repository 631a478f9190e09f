"""When a server saves and restores snapshots. Other processes do the work, so it stays small."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from rbserver.errors import ArgumentError, ReplayError, StorageError
from rbserver.service.config import Config
from rbserver.snapshots import numbering
from rbserver.table import system
from rbserver.table.header import STOPPING
from rbserver.table.stores import FileStore


def _kept(config: Config) -> list[str]:
    """Queues are left out: restoring one would hand out its rows a second time."""
    return [name for name, settings in config.tables.items() if not settings.on_full]


def _run(action: str, config: Config, table: str) -> None:
    assert config.snapshots
    series = os.path.join(config.snapshots.folder, table)
    arguments = [action, str(config.address.tables / table), series, str(config.snapshots.keep)]
    with system.explained(f"{action} the table {table!r}"):
        done = subprocess.run(
            [sys.executable, "-P", "-m", "rbserver.snapshots.series", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C stops the server, which then wants this finished.
        )
    if done.returncode:
        why = done.stdout.strip() or f"Its process ended with status {done.returncode}."
        raise StorageError(f"Cannot {action} the table {table!r}. {why}")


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


def restorer(config: Config, table: str, found: FileStore | None) -> Callable[[], None] | None:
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
    return (lambda: _run("restore", config, table)) if newest else None


def save_last(config: Config) -> None:
    """Tables that are about to be deleted stop taking writes first, which would be lost."""
    doomed = [FileStore(config.address.tables / name).words for name in config.tables]
    before = [words.finished for words in doomed]
    for words in doomed if config.address.name else ():
        words.finished = STOPPING
    try:
        for table in _kept(config):
            _run("save", config, table)
    except StorageError as error:
        for words, finished in zip(doomed, before, strict=True):
            words.finished = finished
        raise StorageError(
            f"{error} The tables are kept: serve at {str(config.address)!r} again to adopt them."
        ) from None


def _save_regularly(config: Config, every_s: float, stop: threading.Event) -> None:
    saved: dict[str, object] = {}
    while not stop.wait(every_s):
        for table in _kept(config):
            try:
                words = FileStore(config.address.tables / table).words
                activity = (
                    words.cursor,
                    words.floor,
                    words.write_count,
                    words.sample_count,
                    words.update_count,
                )
                if saved.get(table) != activity:
                    _run("save", config, table)
                    saved[table] = activity
            except ReplayError as error:
                print(f"rbserver: {error}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def saving(config: Config) -> Iterator[None]:
    """Save at intervals during the block, and once more at its end."""
    if config.snapshots is None:
        yield
        return
    stop = threading.Event()
    timer = threading.Thread(target=_save_regularly, args=(config, config.snapshots.every_s, stop))
    if config.snapshots.every_s:
        timer.start()
    try:
        yield
    finally:
        stop.set()
        if timer.ident:
            timer.join()
    save_last(config)
