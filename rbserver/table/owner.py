"""Creating, adopting and removing a table's files, which one process does at a time."""

import contextlib
import errno
import os
from collections.abc import Callable
from pathlib import Path

from rbserver.errors import ArgumentError, FormatError, StorageError
from rbserver.table import system
from rbserver.table.header import MAGIC, STOPPING, Header
from rbserver.table.settings import Settings
from rbserver.table.stores import RECEIPTS, TEMPORARY_PREFIX, FileStore, check_room, publish_file

_FILES = (RECEIPTS, "data", "schema", "header")  # In the order of removal.
_UNFILLED = TEMPORARY_PREFIX + "unfilled"  # While this exists, the table does not count as made.


def _kind(on_full: str | None) -> str:
    return f'a queue with on_full = "{on_full}"' if on_full else "a replay table"


class Owner:
    """Holds a table's folder. Constructing one checks the files and changes none of them.

    It reaches them through its lock: if the folder is removed, its path may become another's.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        if_exists: str = "resume",
        *,
        recover: bool = False,
        any_priorities: bool = False,
        same_run: bool = False,
    ) -> None:
        """With `same_run`, a table that was left open stays finished, even with no client."""
        self._same_run = same_run
        self._recover = recover
        self._any_priorities = any_priorities
        self._path = folder
        self._settings = settings
        self._name = repr(str(folder))
        self._created = False
        self._store: FileStore | None = None
        with system.explained(f"keep a table in {self._name}"):
            lock, self._made = system.lock_folder(folder)
            if lock is None:
                raise StorageError(
                    f"The table in {self._name} is already open. Close it there, or, to share a "
                    "table between processes, run `rbserver serve --dir` and use connect()."
                )
            self._lock = lock
            try:
                self._check(if_exists)
            except BaseException:
                self.abandon()
                raise

    @property
    def _folder(self) -> Path:
        return Path(self._lock.path)

    def _open_store(self) -> FileStore:
        return FileStore(self._path, [self._lock.path])

    def _check(self, if_exists: str) -> None:
        names = [name for name in os.listdir(self._folder) if not name.startswith(TEMPORARY_PREFIX)]
        if not names:
            return
        if not self._holds_table():
            raise FormatError(
                f"{self._name} is not an rbserver table, and is not empty. Choose another path."
            )
        if if_exists == "error":
            raise StorageError(
                f'{self._name} already holds a table. Pass if_exists="resume" to go on with it, '
                'or if_exists="replace" to delete it.'
            )
        wanted = self._settings
        if if_exists == "replace" and wanted.schema:
            freed = sum((self._folder / name).stat().st_size for name in names if name in _FILES)
            check_room(self._path, self._lock, Header.of(wanted), wanted.schema, freed)
        if if_exists == "resume" and not (self._folder / _UNFILLED).exists():
            store = self._open_store()
            if not store.words.closed:  # Or else its last owner died while removing it.
                self._check_agreement(store)
                self._store = store

    def _holds_table(self) -> bool:
        path = self._folder / "header"
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return MAGIC.startswith(file.read(len(MAGIC)))

    def _check_agreement(self, store: FileStore) -> None:
        found, wanted = store.header, self._settings
        advice = "Ask for what it has, or delete that folder to start afresh."
        if found.capacity != wanted.capacity:
            raise ArgumentError(
                f"The table in {self._name} has capacity {found.capacity:,}, "
                f"not {wanted.capacity:,}. {advice}"
            )
        if (found.tasks, found.attempts) != (wanted.tasks, wanted.attempts):
            raise ArgumentError(
                f"The table in {self._name} has tasks={list(found.tasks)} and "
                f"attempts={found.attempts}, not {list(wanted.tasks)} and {wanted.attempts}. "
                f"{advice}"
            )
        if found.on_full != wanted.on_full:
            raise ArgumentError(
                f"The table in {self._name} is {_kind(found.on_full)}, "
                f"not {_kind(wanted.on_full)}. {advice}"
            )
        if found.keep != wanted.keep:
            raise ArgumentError(
                f"The table in {self._name} has keep={found.keep}, not {wanted.keep}. {advice}"
            )
        if found.lazy != wanted.lazy:
            raise ArgumentError(
                f'The table in {self._name} has reserve="{"lazy" if found.lazy else "full"}". '
                f"{advice}"
            )
        if found.frames != wanted.frames:
            raise ArgumentError(
                f"The table in {self._name} has frames={list(found.frames)}, "
                f"not {list(wanted.frames)}. {advice}"
            )
        acceptable = self._any_priorities and (found.priorities or not wanted.priorities)
        if found.priorities != wanted.priorities and not acceptable:
            raise ArgumentError(
                f"The table in {self._name} has {found.priorities or 'no priorities'}, "
                f"but the settings ask for {wanted.priorities or 'none'}. {advice}"
            )
        if store.interrupted and not self._recover:
            raise FormatError(
                f"The table in {self._name} was open when its machine went down, so some rows may "
                'be half-written. Delete it (or pass if_exists="replace") and load a snapshot, or '
                "keep it as it is with recover=True (rbserver serve --recover)."
            )
        schema = store.read_schema()
        if schema and wanted.schema:
            schema.require_same(wanted.schema, "the declared schema")
        if schema and store.words.reserved:
            store.open_data(schema)

    def open(self, fill: Callable[[FileStore], None] | None = None) -> FileStore:
        """Adopt the table, or create it and call `fill`. Either way, apply the settings."""
        settings = self._settings
        try:
            with system.explained(f"create a table in {self._name}"):
                if self._store is None:
                    self._remove_files()
                    self._created = True
                    if fill:
                        (self._folder / _UNFILLED).touch()
                    publish_file(self._lock, "header", Header.of(settings).encode())
                    self._store = self._open_store()
                store = self._store
                if store.interrupted:
                    (self._folder / RECEIPTS).unlink(missing_ok=True)  # They may be ahead of it.
                    store.audit(repair=True)
                self._same_run &= bool(store.words.opened)
                store.mark_open()
            if settings.schema and not store.words.reserved:
                store.open_data(store.publish_schema(settings.schema))
            self._apply(store)
            if fill and self._created:
                fill(store)
                (self._folder / _UNFILLED).unlink()
        except BaseException:
            self.abandon()
            raise
        return store

    def _apply(self, store: FileStore) -> None:
        words, settings = store.words, self._settings
        if words.samples_per_insert != settings.samples_per_insert:
            words.balance = 0.0  # It was run up at another ratio.
        words.min_size = settings.min_size
        words.samples_per_insert = settings.samples_per_insert
        words.tolerance = settings.tolerance
        if words.finished == STOPPING or not (self._same_run or store.has_clients()):
            words.finished = 0
        words.wake_everyone()

    @property
    def found(self) -> FileStore | None:
        """The table that is there to adopt, if any."""
        return self._store

    def _remove_files(self) -> None:
        with contextlib.suppress(FormatError, StorageError):
            words = (self._store or self._open_store()).words
            words.closed = 1
            words.wake_everyone()
        temporary = [name for name in os.listdir(self._folder) if name.startswith(TEMPORARY_PREFIX)]
        for name in (*temporary, *_FILES):
            # Clients may still have these mapped, and truncating would give them SIGBUS.
            (self._folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        """Let go, and leave the files."""
        store, self._store = self._store, None
        try:
            if store and self._lock.fd >= 0:  # A forked child has no lock, and no say.
                store.seal()
        finally:
            self._lock.release()

    def remove(self) -> None:
        """Tell the clients that the table is gone, and delete it."""
        for _ in range(10):  # A first writer may be adding files.
            try:
                self._remove_files()
                if self._lock.is_at(self._path):
                    self._path.rmdir()
            except OSError as error:
                if error.errno == errno.ENOTEMPTY:
                    continue
            break
        self.close()

    def abandon(self) -> None:
        """Let go after a failed start, deleting only what this owner made."""
        if self._lock.fd < 0:
            return
        if self._created:
            self._remove_files()
            self._store = None
        if self._lock.is_at(self._path):
            system.remove_if_empty(self._made)
        self.close()
