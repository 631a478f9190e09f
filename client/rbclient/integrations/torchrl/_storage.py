"""Where a TorchRL buffer's rows are: a table of its own, one that it serves, or another's."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchrl.data import replay_buffers as theirs

import rbclient
import rbserver
from rbclient._rows import arrays
from rbclient.buffer import sibling
from rbclient.integrations.torchrl import _parts
from rbclient.integrations.torchrl._slices import Slicing
from rbclient.options import branch_seed
from rbserver.errors import ArgumentError, StorageError
from rbserver.service.hosting import own_address
from rbserver.table.owner import Owner
from rbserver.table.settings import Settings
from rbserver.table.stores import FileStore
from rbserver.values import show
from rbserver.wire.address import Address

_owners: "weakref.WeakValueDictionary[int, Storage]" = weakref.WeakValueDictionary()


class Storage:
    """What a buffer gives as `storage`. With `ndim` 2, step t of env e is in slot t * envs + e."""

    def __init__(
        self,
        given: Any,
        sampler: Any,
        envs: int | None,
        served: dict[str, Any] | None,
        options: dict[str, Any],
    ) -> None:
        storage = _parts.checked_storage(given)
        if (
            served is None
            and (owner := _owners.get(id(storage))) is not None
            and owner._original is storage
        ):
            raise _parts.unsupported(
                "A storage that another buffer has",
                "Give each its own, or the address of one served table",
            )
        _owners[id(storage)] = self
        self._original: Any = storage  # It keeps the checkpointer, which people set on either.
        self.ndim: int = storage.ndim
        self.device = torch.device("cpu" if storage.device in (None, "auto") else storage.device)
        self.is_list = isinstance(storage, theirs.ListStorage)
        self.sampler = sampler
        self.envs = envs if self.ndim == 2 else 1
        self._wanted_rows: int = storage.max_size
        self._served = served
        self._options = {
            **options,
            "layout": ("time", "env_time")[self.ndim - 1],
            "device": self.device,
        }
        self._copies = 0
        self._folder: Path | None = None
        if served is not None:
            self._connect()
            spare = self.buffer.capacity - storage.max_size
            if given is not None and (spare < 0 or (spare and self.ndim == 1)):
                raise ArgumentError(
                    f"The storage has max_size={storage.max_size:,}, but the served table holds "
                    f"{self.buffer.capacity:,} rows. Make them agree, or leave out storage=."
                )
            return
        self._replaces = getattr(storage, "existsok", True)
        if scratch := getattr(storage, "scratch_dir", None):
            self._folder = Path(scratch).absolute()
        elif isinstance(storage, theirs.LazyMemmapStorage):
            self._folder = Path(tempfile.mkdtemp(prefix="rbclient-"))
            weakref.finalize(self, _remove, self._folder, os.getpid())
        self._make_table()

    def _capacity(self) -> int:
        envs = self.envs or 1
        return -(-self._wanted_rows // envs) * envs

    def _use(self, buffer: rbclient.ReplayBuffer) -> None:
        self.buffer = buffer
        self.slicers: dict[int, rbclient.ReplayBuffer] = {}  # By their length.

    def _make_table(self) -> None:
        self._use(
            rbclient.ReplayBuffer(
                self._capacity(),
                path=self._folder and self._folder / "table",
                if_exists="replace" if self._replaces else "error",
                sampler=_parts.native_sampler(self.sampler),
                **self._options,
            )
        )
        self._replaces = True

    def _connect(self) -> None:
        assert self._served is not None
        sampler = _parts.native_sampler(self.sampler)
        options = (
            self._options
            if isinstance(sampler, rbclient.Uniform)
            else {**self._options, "sampler": sampler}
        )
        self._use(rbclient.connect(**self._served, **options))

    def expect_envs(self, envs: int) -> None:
        """The first write of two axes says how many envs there are, and so the capacity."""
        if self.envs is None:
            self.envs = envs
            if self._served is None and self.buffer.capacity != self._capacity():
                self.buffer.close()
                self._make_table()
        if envs != self.envs:
            raise ArgumentError(
                f"This write has {envs} envs, and the storage has {self.envs}. Write all of them."
            )

    def add_slicer(self, slicing: Slicing, length: int, timeout: Any) -> None:
        if length not in self.slicers:
            schema = self.buffer._handle.wait_for_form(timeout).schema
            seed = branch_seed(self._options["seed"], length)
            self.slicers[length] = sibling(
                self.buffer, window=slicing.window(length, schema), seed=seed
            )

    @property
    def shared(self) -> bool:
        return self._served is not None

    def share(self) -> None:
        """Move the rows to a server that lives as long as this object does."""
        if self.shared:
            return
        own, priorities = self.buffer, self.buffer._handle.table.header.priorities
        settings: dict[str, Any] = priorities._asdict() if priorities else {}
        if self._folder:
            settings["dir"] = self._folder / "served"
            _clear_out(Address.directory(settings["dir"]))
        server = rbserver.start(capacity=own.capacity, **settings)
        self._stop = weakref.finalize(self, server.stop)
        self._served = {"address": server.address}
        self._connect()
        if len(own):  # Or else the schema may be that of a collector's fake batch.
            self.buffer.load_state_dict(own.state_dict())
        own.close()

    @property
    def initialized(self) -> bool:
        """While it is false, a multi-process collector writes a fake batch and then empties the
        buffer. That is how a private table learns its envs, and must never befall a shared one."""
        return self.shared or self.envs is not None

    @property
    def checkpointer(self) -> Any:
        return self._original.checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: Any) -> None:
        self._original.checkpointer = checkpointer

    @property
    def max_size(self) -> int:
        return self.buffer.capacity

    @property
    def shape(self) -> torch.Size:
        """Of the filled part: [rows], or [time, envs]."""
        return torch.Size([len(self) // (self.envs or 1), self.envs or 1][: self.ndim])

    def __len__(self) -> int:
        return len(self.buffer)

    def __getitem__(self, index: Any) -> Any:
        """The rows as they are stored. With `ndim` 2, the index is of [time, env]."""
        return self.buffer[self.slots(index) if self.ndim == 1 else self.slots(...).T[index]]

    def slots(self, index: Any) -> Any:
        """The slots that an index of the buffer names. With `ndim` 2, it indexes [env, time]."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(part.cpu().numpy() if arrays.is_tensor(part) else part for part in parts)
        if self.envs is None or self.max_size % self.envs:
            raise ArgumentError(
                f"To index {self.max_size:,} rows as [env, time], this buffer needs a number of "
                f"envs that divides them, and it has {self.envs}. Pass envs=."
            )
        shape = (self.envs, len(self) // self.envs)[2 - self.ndim :]
        is_plain = (
            self.ndim == 1 and len(parts) == 1 and not isinstance(parts[0], slice | type(...))
        )
        if is_plain and (slots := np.asarray(parts[0])).dtype.kind in "iu":
            if ((slots < -shape[0]) | (slots >= shape[0])).any():
                raise rbclient.NoSuchRow(
                    f"{show(index)} is out of range: the buffer holds {shape[0]:,} rows."
                )
            return np.where(slots < 0, slots + shape[0], slots)
        times = np.broadcast_to(np.arange(shape[-1]) * self.envs, shape)
        envs = np.broadcast_to(np.arange(self.envs).reshape(-1, *[1] * (self.ndim - 1)), shape)
        try:
            return np.asarray(times[parts] + envs[parts])
        except IndexError as error:
            raise rbclient.NoSuchRow(f"The buffer has the shape {list(shape)}: {error}.") from None

    def __getstate__(self) -> dict[str, Any]:
        if not self.shared:
            raise ArgumentError("A private buffer cannot be pickled or copied. Call share() first.")
        self._copies += 1
        seed = branch_seed(self._options["seed"], "copy", self._copies)
        return {
            **{
                name: vars(self)[name]
                for name in ("ndim", "device", "is_list", "envs", "_served", "_copies")
            },
            "_original": SimpleNamespace(checkpointer=self.checkpointer),
            "_options": {**self._options, "seed": seed},
            "sampler": _parts.portable(self.sampler),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()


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
