"""Reading TorchRL's checkpoints. The hooks of its own checkpointers decode the rows.

A checkpointer's `loads` is not called, since it unpickles whatever a checkpoint holds.
"""

import contextlib
import inspect
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import NonTensorStack, PersistentTensorDict, TensorDict, is_leaf_nontensor
from torchrl.data.replay_buffers import checkpointers

from rbclient._rows import arrays
from rbclient._rows.trees import is_tensordict, leading_shape
from rbclient.integrations.torchrl._contents import Contents, followers_of
from rbclient.integrations.torchrl._errors import also
from rbserver.errors import FormatError, NewerFormat, ReplayError
from rbserver.table import system
from rbserver.table.dtypes import DTYPES, dtype_name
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


class Checkpoint:
    """One that has been decoded. What is not given is told from its contents."""

    def __init__(
        self,
        folder: Path,
        checkpointer: Any = None,
        ndim: int | None = None,
        marked: bool | None = None,
    ) -> None:
        with reading(folder), without_spare_pickles(folder) as self._folder:
            self._read(checkpointer, ndim, marked)

    def _read(self, checkpointer: Any, ndim: int | None, marked: bool | None) -> None:
        writer: Any = {"cursor": 0}
        if (file := self._folder / "writer/metadata.json").exists():  # An immutable one saves none.
            writer = _json(file)
        elif any(file.parent.glob("*")):
            raise ValueError("its writer has no metadata.json")
        ours = writer.get("rbserver") or {}
        check_version(ours)
        ndim, marked = ndim or ours.get("ndim"), ours.get("marked", marked)
        cursor = whole("cursor", writer["cursor"])
        data, rows = _read_storage(self._folder / "storage", checkpointer)
        written = whole("write_count", writer.get("write_count", 0), 0, 2**50)
        self.contents = contents = Contents(data, rows, written=written)
        self._read_sampler(bool(ours))
        if not rows:
            return
        shape = leading_shape(data)
        steps, envs = (*shape, 1)[:2]
        in_steps = len(shape) > 1 and rows in (cursor * envs, steps * envs)
        is_flat = rows == cursor or (rows == steps and (written >= steps or not in_steps))
        # With one env, the two leave the same files, and only a TensorDict's batch size differs.
        contents.ndim = ndim or (
            1 if is_flat and not (is_tensordict(data) and shape[1:] == (1,)) else 2
        )
        if ndim == 2 and not (cursor or written):  # The storage was made from its data.
            contents.rows = rows = steps * envs
        contents.envs = envs = envs if contents.ndim == 2 else 1
        contents.capacity, contents.written = steps * envs, written * envs
        if (
            len(shape) < contents.ndim
            or cursor >= steps
            or rows not in (cursor * envs, contents.capacity)
        ):
            raise FormatError(
                f"The checkpoint has {rows:,} rows and a cursor of {cursor:,} in a storage of "
                f"{list(shape)}, which no round-robin buffer with ndim={contents.ndim} has. Pass "
                "its storage's ndim=, or --ndim."
            )
        contents.first = cursor * envs if rows == contents.capacity else 0
        if marked is not False:
            contents.drop_index()
        if ours.get("linked") is not False:
            contents.followers = followers_of(ours.get("jumps", ()), rows, envs)

    def _read_sampler(self, is_ours: bool) -> None:
        self.beta = None
        if (file := self._folder / "sampler/sampler_metadata.json").exists():
            saved, contents = _json(file), self.contents
            contents.priorities = Priorities.checked(saved["_alpha"], saved["_eps"])
            self.beta = real("beta", saved["_beta"])
            contents.largest = real("priority", saved["_max_priority"][0])
            masses = np.fromfile(self._folder / "sampler/sumtree.memmap", np.float64)
            if len(masses) < int(saved["_max_capacity"]):
                raise ValueError("its priorities are truncated")
            contents.masses = masses if is_ours else masses[: int(saved["_max_capacity"])]


def check_version(ours: dict[str, Any]) -> None:
    if ours and ours["version"] != VERSION:
        raise NewerFormat("A newer release wrote this checkpoint. Upgrade rbserver.")


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        with system.explained(f"read the TorchRL checkpoint in {str(folder)!r}"):
            yield
    except ReplayError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise also(
            FormatError(
                f"The TorchRL checkpoint in {str(folder)!r} is damaged, or needs pickle, which is "
                f"never read ({printable(str(error))[:300]}). Use another."
            )
        ) from None


@contextlib.contextmanager
def without_spare_pickles(folder: Path) -> Iterator[Path]:
    """Older releases of tensordict put one beside each plain value, which is itself in JSON."""
    pickles = folder.rglob("other.pickle")
    if not (spare := {f for f in pickles if "data" in _json(f.with_name("meta.json"))}):
        yield folder
        return
    with tempfile.TemporaryDirectory() as work:
        yield shutil.copytree(
            folder,
            Path(work, "links"),
            ignore=lambda place, names: [name for name in names if Path(place, name) in spare],
            copy_function=lambda source, target: os.symlink(os.path.abspath(source), target),
        )


def refuse_pickles(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.suffix in (".pickle", ".pkl"):
            raise ValueError(f"it holds {file.name}")


def _refuse_short_files(folder: Path) -> None:
    """TensorDict would lengthen them with zeros."""
    for described in folder.rglob("meta.json"):
        for key, entry in _json(described).items():
            file = described.with_name(f"{key}.memmap")
            if isinstance(entry, dict) and "dtype" in entry and not entry.get("is_nested"):
                size = math.prod(entry["shape"]) * DTYPES[dtype_name(entry["dtype"])].itemsize
                if file.exists() and file.stat().st_size < size:
                    raise ValueError(f"{file.name} is truncated")


def restore_text(storage: Any, folder: Path) -> None:
    """After a storage's own `loads`, which in older releases repeats the first row's text."""
    is_plain = type(storage.checkpointer) is checkpointers.TensorStorageCheckpointer
    rows = storage._storage if is_plain and (folder / "meta.json").exists() else None
    if isinstance(rows, TensorDict) and not rows.is_locked:
        for key, value in load_memmap(folder).items(True, True, is_leaf=is_leaf_nontensor):
            if isinstance(value, NonTensorStack) and value.shape == rows.shape:
                rows.set(key, value.clone())


def load_memmap(folder: Path) -> Any:
    if "mode" in inspect.signature(TensorDict.load_memmap).parameters:
        data = TensorDict.load_memmap(folder, allow_pickle=False, mode="r")
    else:
        refuse_pickles(folder)
        _refuse_short_files(folder)
        data = TensorDict.load_memmap(folder)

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
        takes = inspect.signature(PersistentTensorDict.from_h5).parameters
        options = {"auto_batch_size": True} if "auto_batch_size" in takes else {}
        data = PersistentTensorDict.from_h5(str(h5), **options)
        try:
            return _decoded(data, int(data["_len"]), hooks or LAYOUTS["torchrl-h5"]()._load_hooks)
        finally:
            data.close()
    metadata = _json(folder / "storage_metadata.json")
    rows = whole("len", metadata["len"])
    if not rows or metadata["is_pytree"]:
        return rows and _read_pytree(folder, metadata["metadata"]), rows
    data = load_memmap(folder)
    if not hooks and "_storage_shape" in list(data.keys()):
        layout = "torchrl-nested" if data.get("done").is_nested else "torchrl-flat"
        hooks = LAYOUTS[layout]()._load_hooks
    return _decoded(data, rows, hooks)


def _decoded(data: Any, rows: int, hooks: list[Any]) -> tuple[Any, int]:
    for hook in hooks if rows else ():
        data = hook(data, out=None)
    return data.contiguous() if hooks and rows else data, rows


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
