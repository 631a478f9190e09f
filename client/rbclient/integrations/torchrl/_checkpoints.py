"""A buffer's `state_dict` and `dumps`, in TorchRL's forms. No pickle is read from a folder."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
from tensordict import MemoryMappedTensor, TensorDict, is_tensorclass
from torchrl.data import replay_buffers as theirs

from rbclient._torch.detect import untraced
from rbclient.integrations.torchrl import (
    _containers,
    _loading,
    _queued,
    _samplers,
    _saving,
    _writers,
)
from rbclient.integrations.torchrl._errors import as_ours, refusal
from rbclient.integrations.torchrl._moving import Moving
from rbclient.integrations.torchrl._tying import Tied, plain_class
from rbserver.errors import FormatError, SchemaError, WaitTimeout
from rbserver.values import as_path, whole

_PARTS = ("storage", "sampler", "writer")
#: Their names in a checkpoint, and in a buffer of a release that has them.
_COUNTS = {"sample_calls": "_sample_call_count_value", "sampled_items": "_sampled_item_count_value"}


class Checkpointing(Moving):
    _batch_size: int | None
    _is_resting = False

    def _pass_position(self) -> list[int] | None:
        return self._fast.saved_position() if self._fast else None

    def _resume_pass(self, position: Any) -> None:
        if self._fast:
            self._fast.resume(position)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """TorchRL's, which its own buffers load; or ours, for rows that it has no form for."""
        if not self._is_on_table():
            return super().state_dict()  # type: ignore[no-any-return]
        with self._at_rest():
            return self._state_dict()

    def _state_dict(self) -> dict[str, Any]:
        table = self._table
        table.settle()
        if not self._is_on_table():
            return super().state_dict()  # type: ignore[no-any-return]
        if (schema := table.schema) and not _has_state_dict(table, schema):
            return {
                "table": table.buffer.state_dict(),
                "envs": table.envs,
                "written_before": table.written_before,
                "transform": self._transform.state_dict(),
            }
        with table.one_moment():
            state: dict[str, Any] = super().state_dict()
            ours = {**self._storage.notes(), "pass": self._pass_position()}
        return state | {"rbserver": {"version": _loading.VERSION, **ours}}

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not isinstance(state_dict, dict) or not state_dict.keys() & {"table", "_storage"}:
            raise refusal("This is no replay buffer's state_dict. Pass what state_dict() returned.")
        if "table" in state_dict:
            return self._load_table_state(state_dict)
        _loading.check_version(ours := state_dict.get("rbserver", {}))
        with self._at_rest(), self._outside(loading=True), as_ours(FormatError):
            super().load_state_dict(state_dict)
            if self._table.is_open:
                self._storage._rbclient_notes = ours
        self._resume_pass(ours.get("pass"))

    @contextlib.contextmanager
    def _at_rest(self) -> Iterator[None]:
        """With no batch being prefetched, and the locks taken in TorchRL's order."""
        with self._futures_lock:
            self._is_resting = True  # Those that wait for a shared table's rows give up.
            try:
                futures.wait([*self._prefetch_queue, *getattr(self, "_pending_update_futures", ())])
            finally:
                self._is_resting = False
            for batch in list(self._prefetch_queue):
                if isinstance(batch.exception(), WaitTimeout):
                    self._prefetch_queue.remove(batch)
            with self._replay_lock:
                yield

    def _load_table_state(self, state: dict[str, Any]) -> None:
        table = self._table
        self.buffer  # noqa: B018  It raises if there is no table.
        if state["envs"] and table.ndim == 2:
            table.expect(state["envs"], table.containers)
        table.settle()
        table.buffer.load_state_dict(state["table"])
        self._transform.load_state_dict(state["transform"])
        table.written_before = state["written_before"]
        if self._fast and self._fast.prioritized:
            self._sampler._beta = table.buffer.sampler._beta  # type: ignore[attr-defined]
        self._after_load()

    def _after_load(self) -> None:
        self._table.has_priority_one = False
        self._storage._bump_mutation_revision()
        getattr(self._sampler, "_cache", {}).clear()
        self._resume_pass(None)

    def _converts_itself(self) -> bool:
        """Whether `_saving` and `_loading` know its files. They are safe while others write."""
        if not (self._is_on_table() and isinstance(self._writer, Tied)):
            return False
        checkpointer, containers = type(self._storage.checkpointer), self._table.containers or ()
        return (
            plain_class(self._writer) in _writers.RINGS
            and checkpointer in (*_loading.LAYOUTS.values(), theirs.ListStorageCheckpointer)
            and not any(is_tensorclass(kind) for _, kind, _ in containers if kind)
            and isinstance(self._sampler, Tied) == _samplers.is_prioritized(self._sampler)
        )

    @untraced
    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint that TorchRL loads, in the layout of `storage.checkpointer`."""
        with self._at_rest():
            self._dump_folder(as_path("path", path).absolute())

    def _dump_folder(self, folder: Path) -> None:
        table = self._table
        table.settle()
        if self._converts_itself():
            like = _saving.Original(
                table.ndim,
                table.envs,
                table.marks,
                self._marks_rows,
                self._writer._write_count,
                self._sampler,
                self._dump_the_rest,
            )
            _saving.save(table.buffer, folder, self._storage.checkpointer, like)
            return
        folder.mkdir(parents=True, exist_ok=True)
        with table.one_moment():
            for name in _PARTS:
                getattr(self, name).dumps(folder / name)
        self._dump_the_rest(folder)

    def _dump_the_rest(self, folder: Path) -> None:
        ours: dict[str, Any] = {"version": _loading.VERSION, "pass": self._pass_position()}
        if state := self._transform.state_dict():
            torch.save(state, folder / "transform.t")  # For TorchRL.
            if all(map(torch.is_tensor, state.values())):
                TensorDict(dict(state)).detach().cpu().memmap(folder / "transform")
                ours["transform"] = True
        if self._rng is not None:
            generator = TensorDict(rng_state=self._rng.get_state(), device=self._rng.device)
            generator.memmap(folder / "rng_state")
        ours["queued"] = _queued.dump(self._prefetch_queue, folder / "queued")
        metadata = {
            "batch_size": self._batch_size,
            "consume_after_n_samples": getattr(self, "_consume_after_n_samples", None),
            **{name: _count(getattr(self, own, 0)) for name, own in _COUNTS.items()},
            "rbserver": ours,
        }
        (folder / _loading.METADATA).write_text(json.dumps(metadata))

    @untraced
    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the rows by those of a checkpoint that TorchRL or `dumps` wrote."""
        with self._at_rest():
            self._load_folder(as_path("path", path).absolute())

    def _load_folder(self, folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            with _loading.reading(folder):
                clean = stack.enter_context(_loading.without_spare_pickles(folder))
                rest, converts = _Rest(clean), self._converts_itself()
                for name in ("sampler",) if converts else _PARTS:
                    _loading.refuse_pickles(clean / name)
            if converts:
                try:
                    self._load_rows(folder, clean / "sampler")
                except SchemaError:  # TorchRL's own storage may hold them.
                    if self._table.shared or self._declared is not None:
                        raise
                    with _loading.reading(folder):
                        _loading.refuse_pickles(clean / "storage")
                    converts = False
            if not converts:
                with self._outside(loading=True), as_ours(FormatError):
                    for name in _PARTS:
                        getattr(self, name).loads(clean / name)
                    _loading.restore_text(self._storage, clean / "storage")
        rest.give_to(self)

    def _load_rows(self, folder: Path, samplers: Path) -> None:
        table, sampler = self._table, self._sampler
        table.settle()
        saved = _loading.Checkpoint(folder, self._storage.checkpointer, table.ndim, table.marks)
        contents = saved.contents
        if contents.rows:
            table.expect(
                contents.envs, table.containers or _containers.of(contents.data, table.ndim)
            )
        if isinstance(sampler, Tied) and contents.priorities:
            if contents.priorities != (sampler._alpha, sampler._eps) and not table.shared:  # type: ignore[attr-defined]
                if table.schema and contents.rows:
                    table.schema.require_same(contents.schema(), "the checkpoint")
                with self._outside():
                    sampler._alpha, sampler._eps = contents.priorities  # type: ignore[attr-defined]
            sampler._beta = saved.beta  # type: ignore[attr-defined]
        contents.load_into(table.buffer)
        table.written_before = table.buffer.write_count - contents.written
        self._after_load()
        if isinstance(sampler, Tied) or (self._fast and self._fast.keeps_pass):
            return
        if samplers.exists() or _samplers.why_slow(sampler):  # A user's own may write any file.
            with _loading.reading(folder):
                sampler.loads(samplers)
            for name, value in list(vars(sampler).items()):
                if isinstance(value, MemoryMappedTensor):  # It would go on reading the file.
                    setattr(sampler, name, value.clone())


def _count(counter: Any) -> int:
    return int(getattr(counter, "value", counter))


def _has_state_dict(table: Any, schema: Any) -> bool:
    is_keyed = schema.tensordict or table.needs.output == "tensordict"
    return (is_keyed or schema.outline is None) and not (
        schema.varying or schema.scales or schema.heaped
    )


class _Rest:
    """What a checkpoint holds beside the state of the storage, the sampler and the writer."""

    def __init__(self, folder: Path) -> None:
        self._metadata = json.loads((folder / _loading.METADATA).read_bytes())
        size = self._metadata["batch_size"]
        self._batch_size = None if size is None else whole("batch_size", size, 1)
        writer = folder / "writer/metadata.json"
        self._ours = ours = self._metadata.get("rbserver") or (  # Once it was all the writer's.
            json.loads(writer.read_bytes()).get("rbserver", {}) if writer.exists() else {}
        )
        _loading.check_version(ours)
        self._has_transform = (folder / "transform.t").exists()
        self._transform = (
            _loading.load_memmap(folder / "transform") if ours.get("transform") else None
        )
        self._generator = None
        if (folder / "rng_state").exists():
            saved = _loading.load_memmap(folder / "rng_state")
            self._generator = torch.Generator(saved.device or "cpu")
            self._generator.set_state(saved["rng_state"].cpu().clone())
        self._queued = _queued.load(ours.get("queued"), folder / "queued")

    def give_to(self, rb: Any) -> None:
        if self._transform is not None:
            rb._transform.load_state_dict({key: v.clone() for key, v in self._transform.items()})
        elif self._has_transform:
            warnings.warn(
                "The transforms' state was not loaded, since transform.t is a pickle. If you trust "
                "it, pass torch.load() of it to rb.transform.load_state_dict().",
                stacklevel=5,
            )
        if self._generator is not None:
            rb.set_rng(self._generator)
        rb._batch_size = self._batch_size or rb._batch_size
        if hasattr(rb, "_set_counter"):
            rb._consume_after_n_samples = self._metadata.get("consume_after_n_samples")
            for name, own in _COUNTS.items():
                rb._set_counter(own, whole(name, self._metadata.get(name, 0)))
        rb._prefetch_queue.clear()
        rb._prefetch_queue.extend(self._queued if rb._prefetch else ())
        rb._resume_pass(self._ours.get("pass"))
