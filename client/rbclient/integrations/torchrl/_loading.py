"""Reading TorchRL's checkpoints. The hooks of its own checkpointers decode the rows.

A checkpointer's `loads` is not called, since it unpickles whatever a checkpoint holds.
"""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import PersistentTensorDict, TensorDict
from torchrl.data.replay_buffers import checkpointers

from rbclient._rows import arrays
from rbclient._rows.rows import Rows
from rbclient._rows.trees import each, is_tensordict, leading_shape
from rbclient.buffer import ReplayBuffer
from rbclient.integrations import _records
from rbserver.errors import FormatError, NewerFormat, ReplayError
from rbserver.table import system
from rbserver.table.dtypes import DTYPES, dtype_name
from rbserver.table.header import Header
from rbserver.table.records import Counters
from rbserver.table.settings import Priorities
from rbserver.values import printable, real, show, whole

VERSION = 1  # Of what is added to the writer's metadata.
LAYOUTS = {
    "torchrl": checkpointers.TensorStorageCheckpointer,
    "torchrl-flat": checkpointers.FlatStorageCheckpointer,
    "torchrl-nested": checkpointers.NestedStorageCheckpointer,
    "torchrl-h5": checkpointers.H5StorageCheckpointer,
}
METADATA = "buffer_metadata.json"


def _json(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _at(data: Any, index: Any) -> Any:
    return each(data, lambda part: part[index])


class Checkpoint:
    """One that has been decoded. What is not given is told from its contents."""

    def __init__(
        self,
        folder: Path,
        checkpointer: Any = None,
        ndim: int | None = None,
        marked: bool | None = None,
    ) -> None:
        self._folder = folder
        try:
            with system.explained(f"read the TorchRL checkpoint in {str(folder)!r}"):
                self._read(checkpointer, ndim, marked)
        except ReplayError:
            raise
        except (ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
            raise FormatError(
                f"The TorchRL checkpoint in {str(folder)!r} is damaged, or needs pickle, which is "
                f"never read ({printable(str(error))[:300]}). Use another."
            ) from None

    def _read(self, checkpointer: Any, ndim: int | None, marked: bool | None) -> None:
        batch_size = _json(self._folder / METADATA)["batch_size"]
        writer: Any = {"cursor": 0}
        if (file := self._folder / "writer/metadata.json").exists():  # An immutable one saves none.
            writer = _json(file)
        elif any(file.parent.glob("*")):
            raise ValueError("its writer has no metadata.json")
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size, 1)
        self._ours = writer.get("rbserver")
        if self._ours and self._ours["version"] != VERSION:
            raise NewerFormat("A newer release wrote this checkpoint. Upgrade rbserver.")
        self.transform_state = None
        if self._ours:
            ndim, marked = ndim or self._ours.get("ndim"), self._ours.get("marked", marked)
            if self._ours.get("transform"):
                self.transform_state = dict(_load_memmap(self._folder / "transform").items())
        cursor = whole("cursor", writer["cursor"])
        self._data, self.rows = _read_storage(self._folder / "storage", checkpointer)
        self._written = whole("write_count", writer.get("write_count", 0), 0, 2**50)
        self.envs, self._capacity, self._first = 1, 1, 0
        self._read_sampler()
        if not self.rows:
            return
        shape = leading_shape(self._data)
        steps, envs = (*shape, 1)[:2]
        in_steps = len(shape) > 1 and self.rows in (cursor * envs, steps * envs)
        is_flat = self.rows == cursor or (
            self.rows == steps and (self._written >= steps or not in_steps)
        )
        # With one env, the two leave the same files, and only a TensorDict's batch size differs.
        self._ndim = ndim or (
            1 if is_flat and not (is_tensordict(self._data) and shape[1:] == (1,)) else 2
        )
        if ndim == 2 and not (cursor or self._written):  # The storage was made from its data.
            self.rows = steps * envs
        self.envs = envs if self._ndim == 2 else 1
        self._capacity = steps * self.envs
        if (
            len(shape) < self._ndim
            or cursor >= steps
            or self.rows not in (cursor * self.envs, self._capacity)
        ):
            raise FormatError(
                f"The checkpoint has {self.rows:,} rows and a cursor of {cursor:,} in a storage of "
                f"{list(shape)}, which no round-robin buffer with ndim={self._ndim} has. Pass "
                "its storage's ndim=, or --ndim."
            )
        self._first = cursor * self.envs if self.rows == self._capacity else 0
        if (
            marked is not False
            and is_tensordict(self._data)
            and (index := self._data.get("index", None)) is not None
        ):
            times = torch.arange(self.rows // self.envs)
            if torch.equal(
                index[times].reshape(len(times), -1)[:, 0], times
            ):  # Or else it is data.
                self._data = self._data.exclude("index")
        self._followers = self._read_links()

    def _read_links(self) -> NDArray[Any]:
        followers = regular(self.rows, self.envs)
        for place, follower in self._ours["jumps"] if self._ours else ():
            followers[whole("place", place)] = whole("follower", follower, -1, self.rows - 1)
        linked = np.flatnonzero(followers >= 0)
        if (followers[linked] <= linked).any() or len(np.unique(followers[linked])) < len(linked):
            raise ValueError("its links are impossible")
        return followers

    def _read_sampler(self) -> None:
        self._priorities, self.beta, self._largest = None, None, None
        if (file := self._folder / "sampler/sampler_metadata.json").exists():
            saved = _json(file)
            self._priorities = Priorities.checked(saved["_alpha"], saved["_eps"])
            self.beta = real("beta", saved["_beta"])
            self._largest = real("priority", saved["_max_priority"][0])
            masses = np.fromfile(self._folder / "sampler/sumtree.memmap", np.float64)
            if len(masses) < int(saved["_max_capacity"]):
                raise ValueError("its priorities are truncated")
            self._masses = masses if self._ours else masses[: int(saved["_max_capacity"])]

    def _chunk(self, first: int, count: int) -> Any:
        """Rows from the oldest on, as one batch axis."""
        slots = (self._first + torch.arange(first, first + count)) % self._capacity
        return _at(
            self._data, slots if self._ndim == 1 else (slots // self.envs, slots % self.envs)
        )

    def load_into(self, buffer: ReplayBuffer) -> None:
        known = schema = buffer._handle.table.schema()
        if self.rows and known is None:
            schema = Rows(self._chunk(0, 1), 1, None).schema
        largest = 0 if self._largest is None else int(np.float64(self._largest).view(np.int64)) + 1
        written = max(self._written * self.envs, self.rows)
        counters = Counters(0, written, 0, 0, self.rows, largest, 0.0, 0.0)
        header = Header(self._capacity, self._priorities)
        _records.replace_rows(
            buffer, header, schema, counters, self._records(schema) if self.rows else ()
        )
        if self.transform_state is None and (self._folder / "transform.t").exists():
            warnings.warn(
                "The transforms' state was not loaded, since transform.t is a pickle. If you trust "
                "it, pass torch.load() of it to rb.transform.load_state_dict().",
                stacklevel=4,
            )

    def _records(self, schema: Any) -> Iterator[NDArray[Any]]:
        ids = self._first + np.arange(self.rows)
        previous, streams, steps = _records.chains(self._followers)
        links = {
            "id": ids,
            "stream": streams,
            "step": steps + (self._written * self.envs > self.rows),  # 0 is an episode's start.
            "previous": np.where(previous < 0, -1, ids[previous]),
            "next": np.where(self._followers < 0, -2 - ids, ids[self._followers]),
        }
        if self._ours and self._ours.get("linked") is False:
            links["stream"] = np.full(self.rows, -1)
        if self._priorities:
            # TorchRL saves none for the slots that rounding up added.
            alpha, eps = self._priorities
            masses = np.full(self._capacity, ((self._largest or 0) + eps) ** alpha)
            masses[: len(self._masses)] = self._masses[: self._capacity]
            links["mass"] = masses[ids % self._capacity]
        size = _records.rows_per_chunk(schema.row_bytes)
        for first in range(0, self.rows, size):
            records = np.zeros(min(size, self.rows - first), _records.record_type(schema))
            for name, column in links.items():
                records[name] = column[first : first + size]
            rows = Rows(self._chunk(first, len(records)), 1, schema)
            for place, column in enumerate(rows.conform(schema)):
                records[str(place)] = column
            yield records


def regular(rows: int, envs: int) -> NDArray[Any]:
    """Each row's follower, where every env's steps follow one another."""
    followers = np.arange(rows) + envs
    return np.where(followers < rows, followers, -1)


def _load_memmap(folder: Path) -> Any:
    data = TensorDict.load_memmap(folder, allow_pickle=False, mode="r")

    def check(node: Any, place: Path) -> None:
        """TensorDict passes over a file that is missing."""
        for key, entry in _json(place / "meta.json").items():
            if (
                isinstance(entry, dict)
                and entry.keys() & {"type", "dtype"}
                and 0 not in entry.get("shape", ())
            ):
                if key not in list(node.keys()):
                    raise ValueError(f"the files of {show(key)} are missing")
                if entry.get("type") == "TensorDict" and (place / key).is_dir():
                    check(node.get(key), place / key)

    check(data, folder)
    return data


def _read_storage(folder: Path, checkpointer: Any) -> tuple[Any, int]:
    """A checkpointer with no hooks is the default, and leaves the layout to be found."""
    hooks = list(getattr(checkpointer, "_load_hooks", ()))
    h5 = folder / getattr(checkpointer, "checkpoint_file", "checkpoint.h5")
    if h5.exists() and (
        hasattr(checkpointer, "checkpoint_file") or not (folder / "storage_metadata.json").exists()
    ):
        data = PersistentTensorDict.from_h5(str(h5), auto_batch_size=True)
        rows, layout = int(data["_len"]), "torchrl-h5"
    else:
        metadata = _json(folder / "storage_metadata.json")
        rows = whole("len", metadata["len"])
        if not rows or metadata["is_pytree"]:
            return rows and _read_pytree(folder, metadata["metadata"]), rows
        data = _load_memmap(folder)
        layout = "torchrl"
        if "_storage_shape" in list(data.keys()):
            layout = "torchrl-nested" if data.get("done").is_nested else "torchrl-flat"
    for hook in (hooks or LAYOUTS[layout]()._load_hooks) if rows else ():
        data = hook(data, out=None)
    return data.contiguous() if layout != "torchrl" and rows else data, rows


def _read_pytree(folder: Path, leaves: dict[str, Any]) -> Any:
    """Its containers are not saved. Keys that count from 0 are taken for a tuple's."""

    def contained(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        items = {int(key) if key.isdigit() else key: contained(part) for key, part in node.items()}
        return tuple(items.values()) if list(items) == list(range(len(items))) else items

    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        *groups, key = parts = name.split(".")
        file = folder.joinpath(*groups, f"{key}.memmap")
        if any("/" in part for part in parts):
            raise ValueError(f"{show(name)} is no key")
        dtype, node = dtype_name(leaf["dtype"]), tree
        for group in groups:
            node = node.setdefault(group, {})
        node[key] = arrays.to_tensor(
            np.memmap(file, DTYPES[dtype].numpy_type, "c", 0, tuple(leaf["shape"])), dtype
        )
    return tree.get("_-single-tensor-_", contained(tree))
