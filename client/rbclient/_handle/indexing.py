"""The slots that `rb[index]` names."""

from typing import Any

import numpy as np

from rbclient._rows import arrays
from rbserver.errors import ArgumentError, NoSuchRow
from rbserver.table import kernel_errors
from rbserver.table.interface import Indexable, WholeTable


def slots_of(table: Indexable, index: object) -> Any:
    """Of shards, a slice goes through the slots in use, one shard after another."""
    if isinstance(index, tuple):
        raise ArgumentError("A buffer has one axis. Index it with one slot, or a list of them.")
    shards = table.shards()
    extents = np.array([shard.counter("extent") if shard else 0 for shard in shards])
    if isinstance(index, slice):
        try:
            wanted = range(int(extents.sum()))[index]
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"Cannot index with {index}: {error}.") from None
        places = np.arange(len(wanted)) * (wanted.step if wanted[1:] else 1) + sum(wanted[:1])
        numbers = extents.cumsum().searchsorted(places, "right")
        own = places - (extents.cumsum() - extents)[numbers]
        kept = np.ones(len(own), bool)
        for number, shard in enumerate(shards):
            if shard and shard.counter("length") < extents[number]:  # Some rows have gone early.
                kept &= (numbers != number) | _holds(shard, own)
        return (own * len(shards) + numbers)[kept]
    slots = ids_of("The index", index)
    for number, shard in enumerate(shards):
        if shard is None and (slots % len(shards) == number).any():
            raise kernel_errors.lost_shard(number)
    first = -extents[0] if len(shards) == 1 else 0
    outside = (slots < first) | (slots // len(shards) >= extents[slots % len(shards)])
    if outside.any():
        raise NoSuchRow(
            f"Slot {slots[outside].flat[0]:,} is out of range: the table holds {extents.sum():,} "
            "rows."
        )
    slots[slots < 0] += extents[0]
    return slots


def _holds(table: WholeTable, slots: Any) -> Any:
    removed = np.frombuffer(table.removed_slots(), np.int64)
    kept = ~np.isin(slots, removed)
    schema = table.schema()
    if table.header.frames or (schema and schema.heaped):  # The oldest rows may have gone early.
        age = (table.counter("cursor") - 1 - slots) % table.header.capacity
        kept &= age < table.counter("length") + len(removed)
    return kept


def ids_of(name: str, given: object) -> Any:
    ids = arrays.integers(name, given)
    if ids.ndim > 2:
        raise ArgumentError(f"{name} may have 2 axes at most, not {ids.ndim}. Use reshape(-1).")
    return ids
