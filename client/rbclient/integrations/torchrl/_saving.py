"""Writing TorchRL's checkpoints. Its own checkpointers write the rows."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torchrl.data import replay_buffers as theirs
from torchrl.data.replay_buffers import checkpointers

from rbclient._rows.forms import Form, fits_tensordict
from rbclient._rows.trees import is_tensordict
from rbclient.buffer import ReplayBuffer
from rbclient.integrations import _records
from rbclient.integrations.torchrl._exporting import Placement, largest_priority
from rbclient.integrations.torchrl._loading import METADATA, VERSION
from rbclient.integrations.torchrl._versions import RELEASE
from rbserver.errors import ArgumentError, Empty, FormatError
from rbserver.table import system
from rbserver.table.fields import Bytes
from rbserver.table.schema import Schema, label
from rbserver.table.settings import Priorities

_PARTS = (
    "storage",
    "sampler",
    "writer",
    "transform",
    "transform.t",
    "rng_state",
    "queued",
    METADATA,
)


class Original(NamedTuple):
    """The TorchRL buffer that a checkpoint should load into."""

    ndim: int
    envs: int | None
    marks_rows: bool
    tensordict: bool  # Whether its rows are, whatever the first write was.
    write_count: int
    sampler: Any
    dump_the_rest: Callable[[Path], object]


def save(
    buffer: ReplayBuffer, folder: Path, checkpointer: Any, like: Original | None = None
) -> int:
    """An earlier checkpoint in `folder` stays until this one is complete."""
    if not isinstance(checkpointer, checkpointers.TensorStorageCheckpointer):  # A ListStorage's.
        checkpointer = checkpointers.TensorStorageCheckpointer()
    system.require_kernels("Writing a TorchRL checkpoint from a table")
    with system.explained(f"write a TorchRL checkpoint in {str(folder)!r}"):
        made = system.make_folder(folder)
        lock = system.Lock(folder, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.closing(lock):
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                lock.take_whole(wait=True)
            for name in _PARTS if not (folder / METADATA).exists() else ():
                if (folder / name).exists():
                    raise FormatError(
                        f"{str(folder)!r} is no TorchRL checkpoint, but has a {name!r} that this "
                        "would replace. Choose another path."
                    )
            work = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
            try:
                with _records.frozen(buffer, work) as table, _quietly():
                    if table is None and like is None:
                        raise Empty("The table is empty, so there is nothing to export.")
                    rows = _write(table, work, checkpointer, like or _original_for(buffer, table))
                for path in work.rglob("*"):
                    (system.sync_folder if path.is_dir() else system.sync_file)(path)
                _swap(work, folder, [name for name in _PARTS if like or name != "transform.t"])
                for changed in (folder, *(path.parent for path in made)):
                    system.sync_folder(changed)
            finally:
                shutil.rmtree(work, ignore_errors=True)
                system.remove_if_empty(made)
    return rows


def _swap(work: Path, folder: Path, names: list[str]) -> None:
    """Moves the new parts in and the old ones out, or leaves all as they were."""
    moves = [(folder / name, work / f"old-{name}") for name in names if (folder / name).exists()]
    moves += [(work / name, folder / name) for name in names if (work / name).exists()]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.rename(source)
        raise


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """TorchRL announces each storage that it allocates."""
    logger = logging.getLogger("torchrl")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _original_for(buffer: ReplayBuffer, table: _records.Frozen | None) -> Original:
    """A table whose envs always take turns becomes a storage with ndim=2."""
    envs, fits = 1, False
    if table:
        followers = table.followers(np.argsort(table.records["id"]))
        gaps = np.unique((followers - np.arange(len(followers)))[followers >= 0])
        envs = int(gaps[0]) if len(gaps) == 1 and len(followers) % gaps[0] == 0 else 1
        fits = fits_tensordict(table.schema.outline)
    marks_rows = fits and table is not None and ("index",) not in table.schema.entries
    handle = buffer._handle
    return Original(
        1 + (envs > 1),
        envs,
        marks_rows,
        fits,
        buffer.write_count // envs,
        handle.options.sampler,
        lambda work: (work / METADATA).write_text(json.dumps({"batch_size": handle.batch_size})),
    )


def _write(table: _records.Frozen | None, work: Path, checkpointer: Any, like: Original) -> int:
    like.dump_the_rest(work)
    ours: dict[str, Any] = {
        "version": VERSION,
        "ndim": like.ndim,
        "marked": like.marks_rows,
        "jumps": [],
    }
    if isinstance(like.sampler, theirs.Sampler) and not isinstance(
        like.sampler, theirs.PrioritizedSampler
    ):
        like.sampler.dumps(work / "sampler")
    writer: dict[str, Any] = {"cursor": 0, "write_count": like.write_count, "rbserver": ours}
    rows = 0
    if table is None:
        empty = theirs.LazyTensorStorage(1)
        empty._storage, empty.initialized = TensorDict(batch_size=[1]), True
        if RELEASE < (0, 15):  # Its compact layouts have no form for no rows.
            checkpointer = checkpointers.TensorStorageCheckpointer()
        checkpointer.dumps(empty, work / "storage")
        if isinstance(like.sampler, theirs.PrioritizedSampler):
            settings = Priorities(like.sampler._alpha, like.sampler._eps)
            _write_sampler(settings, np.zeros(0), 0, 1, like.sampler, work / "sampler")
    else:
        placed = Placement(table, like.envs)
        rows, capacity, first = len(placed.order), placed.capacity, placed.first
        storage = _storage_of(table, placed.order, first, capacity, like, work / "scratch")
        _dump_storage(storage, first // (like.envs or 1), checkpointer, work / "storage")
        if kept := table.header.priorities:
            largest = table.counters.max_priority
            _write_sampler(kept, placed.masses, largest, capacity, like.sampler, work / "sampler")
        writer["cursor"], ours["jumps"] = placed.next_step, placed.jumps
        ours["linked"] = bool((table.records["stream"] >= 0).all())
    (work / "writer").mkdir()
    (work / "writer/metadata.json").write_text(json.dumps(writer))
    return rows


def _check_keys(schema: Schema, as_tensordict: bool) -> None:
    for path, entry in schema.entries.items():
        if as_tensordict:
            fits = not {"shape", "device", "_type"} & set(path)
        else:
            fits = not (entry.holds_strings or any(c in str(key) for key in path for c in "./"))
        if not fits or isinstance(entry, Bytes):
            raise ArgumentError(
                f"A TorchRL checkpoint would lose {label(path)}. Export it as .npz or HDF5."
            )


def _storage_of(
    table: _records.Frozen,
    order: NDArray[Any],
    first: int,
    capacity: int,
    like: Original,
    scratch: Path,
) -> Any:
    schema, envs = table.schema, like.envs or 1
    _check_keys(schema, like.tensordict or schema.tensordict)
    if any(entry.holds_strings for entry in schema.varying.values()):
        storage = theirs.LazyTensorStorage(capacity, ndim=like.ndim)  # The other keeps one string.
    else:
        storage = theirs.LazyMemmapStorage(capacity, ndim=like.ndim, scratch_dir=scratch)
    form, time = Form(schema, "tensordict" if like.tensordict else None), first // envs
    before_wrap = capacity - first
    for rows in (
        *table.chunks(order[:before_wrap], envs),
        *table.chunks(order[before_wrap:], envs),
    ):
        lead = (len(rows) // envs, envs)[: like.ndim]
        leaves = [
            table.column(n, rows).reshape(lead + field.shape)
            for n, field in enumerate(schema.fields)
        ]
        data = form.build(form.to_tensors(leaves), like.ndim)
        time %= capacity // envs
        times = torch.arange(time, time + lead[0])
        for path, shape in schema.batch_shapes:
            (data.get(path) if path else data).batch_size = (*lead, *shape)
        if like.marks_rows:
            data.set("index", times.reshape(-1, *[1] * (data.ndim - 1)).expand(data.shape))
        storage.set(slice(time, time + lead[0]), data)
        time += lead[0]
        storage._last_cursor = time - 1  # From a slice, older releases count one too many.
    return storage


def _dump_storage(storage: Any, first: int, checkpointer: Any, folder: Path) -> None:
    """The compact layouts keep only one of two observations that should be equal."""
    data, steps = storage._storage, storage._len_along_dim0
    for hook in checkpointer._save_hooks[:1]:
        if not isinstance(hook, theirs.utils.TED2Flat):
            continue
        if not is_tensordict(data) or data.get(hook.done_key, None) is None:
            raise ArgumentError(
                f"{type(checkpointer).__name__} needs TorchRL's keys, such as {hook.done_key}. Use "
                "the default layout."
            )
        times = (first + torch.arange(steps)) % data.shape[0]
        running = ~data.get(hook.done_key)[times[:-1]].reshape(steps - 1, *data.shape[1:])
        for key in set(data["next"].keys(True, True)) - hook.done_keys - hook.reward_keys:
            later, following = data.get(("next", key)), data.get(key, None)
            if following is None or not torch.allclose(
                later[times[:-1]][running], following[times[1:]][running], 0, 0, equal_nan=True
            ):
                raise ArgumentError(
                    f"{type(checkpointer).__name__} would lose data: within an episode, "
                    f"('next', {key!r}) is not always the following row's {key!r}. Use the default "
                    "layout."
                )
    checkpointer.dumps(storage, folder)


def _write_sampler(
    priorities: Priorities,
    masses: NDArray[Any],
    word: int,
    capacity: int,
    sampler: Any,
    folder: Path,
) -> None:
    """Written here, since TorchRL's sampler would take a Python call for each slot.

    `word` is the table's control word for the largest priority.
    """
    stated = getattr(sampler, "_max_capacity", 0) or capacity  # TorchRL loads only its own size.
    folder.mkdir(exist_ok=True)
    for name, unused in (("sumtree", 0.0), ("mintree", np.inf)):
        padding = (0, max(stated, capacity) - len(masses))
        np.pad(masses, padding, constant_values=unused).tofile(folder / f"{name}.memmap")
    metadata = {
        "_alpha": priorities.alpha,
        "_beta": float(getattr(sampler, "beta", 0.4)),
        "_eps": priorities.eps,
        "_max_priority": [
            largest_priority(word),
            float(masses.argmax()) if len(masses) else 0.0,
        ],
        "_max_capacity": float(stated),
        "_schema_version": 1,
    }
    (folder / "sampler_metadata.json").write_text(json.dumps(metadata))
