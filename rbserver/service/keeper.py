"""When a server saves and restores snapshots. Other processes do the work, so it stays small."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from rbserver.errors import ReplayError, StorageError
from rbserver.service.config import Config
from rbserver.table import system
from rbserver.table.stores import FileStore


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


def restorer(config: Config, table: str) -> Callable[[], None] | None:
    """What fills a table that has just been made, if it has been saved before."""
    if config.snapshots is None:
        return None
    with system.explained(f"keep snapshots in {config.snapshots.folder!r}"):
        os.makedirs(config.snapshots.folder, 0o700, exist_ok=True)
    if not os.path.exists(os.path.join(config.snapshots.folder, table)):
        return None
    return lambda: _run("restore", config, table)


def _save_regularly(config: Config, every_s: float, stop: threading.Event) -> None:
    saved: dict[str, object] = {}
    while not stop.wait(every_s):
        for table in config.tables:
            try:
                words = FileStore(config.address.tables / table).words
                activity = words.cursor, words.floor, words.write_count, words.sample_count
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
    try:
        for table in config.tables:
            _run("save", config, table)
    except StorageError as error:
        raise StorageError(f"{error} The tables are kept: serve again to adopt them.") from None
