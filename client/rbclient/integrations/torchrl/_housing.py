"""Where a TorchRL buffer's table is: in this process, in its own server, or in another's."""

import gc
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchrl.data import replay_buffers as theirs

import rbclient
import rbserver
from rbclient.integrations.torchrl._errors import also
from rbserver.errors import StorageError
from rbserver.service.hosting import own_address
from rbserver.table.mapped import MappedTable
from rbserver.table.owner import Owner
from rbserver.table.settings import Settings
from rbserver.table.stores import FileStore
from rbserver.wire.address import Address


def keeps_rows(device: torch.device) -> bool:
    """Whether a storage on that device is a resident table."""
    return device.type == "cuda"


class Housing:
    def __init__(self, served: dict[str, Any] | None) -> None:
        self.served = served  # The arguments of `connect`.
        self.is_anothers = served is not None
        self.folder: Path | None = None
        self._in_files, self._replaces = False, True
        self._path: Path | None = None
        self.stop: Callable[[], object] | None = None  # Its own server.

    def take_settings(self, storage: Any) -> None:
        self._in_files = isinstance(storage, theirs.LazyMemmapStorage) and not self.served
        if self._in_files and storage.scratch_dir:
            self.folder, self._replaces = Path(storage.scratch_dir).absolute(), storage.existsok

    def open(self, capacity: int, keep: Any, options: dict[str, Any]) -> rbclient.ReplayBuffer:
        if self.served:
            if isinstance(options["sampler"], rbclient.Uniform):  # A queue takes no sampler.
                options = options | {"sampler": None}
            options = self.served | options | {"resident": False}
            return rbclient.connect(**options)
        if self._in_files and not self.folder:
            self.folder = Path(tempfile.mkdtemp(prefix="rbclient-"))
            weakref.finalize(self, _remove, self.folder, os.getpid())
        path = None
        if self.folder and not options["resident"]:  # A new table is filled beside the old one.
            path = self.folder / ("table" if self._path != self.folder / "table" else "table-next")
        if path and path.exists():
            gc.collect()  # A buffer that was deleted holds its files until then.
            if not self._replaces:
                raise also(
                    StorageError(
                        f"The scratch_dir {str(self.folder)!r} holds a table. Pass existsok=True "
                        "to replace it, or choose another."
                    )
                )
        buffer = rbclient.ReplayBuffer(
            capacity, keep=keep, path=path, if_exists="replace", **options
        )
        self._replaces, self._path = True, path
        if isinstance(table := buffer._handle.table, MappedTable):
            table.outlives_fork = True
        return buffer

    def discard(self, buffer: rbclient.ReplayBuffer) -> None:
        """Close a table that is done with, and delete any files of its own."""
        table = buffer._handle.table
        if isinstance(table, MappedTable) and not buffer._handle.served:
            table.delete()
        else:
            buffer.close()

    def serve(self, like: rbclient.ReplayBuffer) -> None:
        """From now on, open the table of a server that lives as long as this object does."""
        header = like._handle.table.header
        settings: dict[str, Any] = header.priorities._asdict() if header.priorities else {}
        if self.folder:
            settings["dir"] = self.folder / "served"
            _clear_out(Address.directory(settings["dir"]))
        server = rbserver.start(capacity=header.capacity, keep=header.keep, **settings)
        self.stop = weakref.finalize(self, server.stop)
        self.served = {"address": server.address}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"folder": None, "stop": None}


def _clear_out(address: Address) -> None:
    """Delete the table that an earlier run served here, unless somebody still uses it."""
    taken = StorageError(
        f"Another buffer uses the scratch_dir {str(address.folder.parent)!r}. Give each its own."
    )
    with own_address(address, taken):
        for folder in address.tables.iterdir():
            owner = Owner(folder, Settings(1), "replace")
            try:
                if (folder / "header").exists() and FileStore(folder).has_clients():
                    raise taken
                owner.remove()
            finally:
                owner.close()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
