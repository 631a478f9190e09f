"""Which of a buffer's parts a table can stand in for. Each reason ends the words "because ..."."""

import math
from typing import Any

import torch
from torchrl.data import replay_buffers as theirs

from rbclient._rows.trees import leading_shape
from rbclient.integrations.torchrl import _mending, _samplers, _views, _writers
from rbclient.integrations.torchrl._tying import Tied, plain_class
from rbserver.table.settings import MAX_CAPACITY

_STORAGES = (
    theirs.LazyTensorStorage,
    theirs.LazyMemmapStorage,
    theirs.TensorStorage,
    theirs.ListStorage,
)


class Acceleration(int):
    """True if a buffer's calls take the fast path. If not, `reason` says why."""

    reason: str | None

    def __new__(cls, reason: str | None) -> "Acceleration":
        made = super().__new__(cls, reason is None)
        made.reason = reason
        return made

    def __getnewargs__(self) -> tuple[Any]:
        return (self.reason,)

    def __repr__(self) -> str:
        return "True" if self else f"False, because {self.reason}"


def is_immutable(writer: Any) -> bool:
    return type(writer) is theirs.ImmutableDatasetWriter


def why_slow(rb: Any) -> str | None:
    """Why TorchRL's own code must run, whatever the storage."""
    unit = getattr(rb, "_sample_unit", None)
    if unit is not None and type(unit).__name__ != "Transition":
        return f"its sample_unit is a {type(unit).__name__}"
    if not getattr(rb, "_sync", True):
        return "it has sync=False"
    if rb.dim_extend != rb._storage.ndim - 1:
        return f"it has dim_extend={rb.dim_extend}"
    if _writers.keep_for(rb._writer) and isinstance(rb._sampler, theirs.SliceSampler):
        return "it takes slices of rows that are kept by their value"
    writer = None if is_immutable(rb._writer) else _writers.why_slow(rb._writer)
    return _samplers.why_slow(rb._sampler) or writer


def why_unshared(rb: Any) -> str | None:
    """Why other processes could not write its table meanwhile."""
    slow = why_slow(rb)
    is_own_pick = slow == _samplers.why_slow(rb._sampler) and not _writers.why_slow(rb._writer)
    return None if is_own_pick and not _samplers.follows_writes(rb._sampler) else slow


def why_no_table(rb: Any) -> str | None:
    """Why the rows must stay in TorchRL's own storage."""
    storage = rb._storage
    name = type(storage).__name__
    if plain_class(storage) not in _STORAGES:
        return f"its storage is a {name}"
    if isinstance(storage, Tied):
        return "another buffer has its storage"
    if storage.ndim > 2:
        return f"its storage has ndim={storage.ndim}"
    if not 0 < storage.max_size <= MAX_CAPACITY:
        return f"its {name} has no max_size that a table can have"
    is_list = isinstance(storage, theirs.ListStorage)
    if is_list and own_collate(rb) and not rb._table.served:
        return "it has a collate_fn for a ListStorage, whose rows may be anything"
    device: Any = getattr(storage, "device", None)
    is_host = device in (None, "auto") or torch.device(device).type == "cpu"
    if not is_host and torch.device(device).type == "meta":
        return "its storage is on the meta device"
    # TorchRL's own samplers and writers need views.
    return None if (is_host and not is_list) or rb._table.served else why_slow(rb)


def own_collate(rb: Any) -> Any:
    is_default = rb._collate_fn is theirs.storages._get_default_collate(rb._storage)
    return None if is_default else rb._collate_fn


def why_rows_stay(storage: Any) -> str | None:
    """Of a storage that the program has filled, and whose tensors it may still use."""
    if isinstance(storage, theirs.ListStorage) or not storage.initialized:
        return None
    data = storage._storage
    tensors: list[Any] = _views.tensors_in(data)
    if (
        _mending.holds_objects(data)
        or math.prod(leading_shape(data)[: storage.ndim]) != storage.max_size
    ):
        return "its storage came with rows that a table cannot hold"
    if len({tensor.data_ptr() for tensor in tensors}) < len(tensors) or not all(
        _views.can_move(tensor)
        and tensor.is_contiguous()
        and not tensor.is_shared()
        and tensor.untyped_storage().nbytes() == tensor.nbytes
        and tensor.untyped_storage().resizable()  # Or else it is NumPy's, or the like.
        for tensor in tensors
    ):
        return "its storage's tensors are shared, in files, on a device, or views of arrays"
    return None
