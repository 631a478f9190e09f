"""A table's rows, links and priorities as they would lie in TorchRL's storage."""

import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations import _records
from rbclient.integrations.torchrl._contents import jumps_of
from rbclient.integrations.torchrl._errors import refusal
from rbclient.integrations.torchrl._table import Table
from rbserver.table.mapped import MappedTable


def largest_priority(word: int) -> float:
    """From the table's control word for it."""
    return float(np.int64(word - 1).view(np.float64)) if word else 1.0


class Placement:
    """Which slot each of a frozen table's rows gets."""

    def __init__(self, table: _records.Frozen, envs: int | None) -> None:
        if envs is None:
            raise refusal("This buffer does not know its number of envs. Pass envs=.")
        self.order = order = _whole_steps(table, envs)
        self.capacity = -(-max(table.header.capacity, len(order)) // envs) * envs
        oldest = int(table.records["id"][order[0]]) % table.header.slots
        self.first = oldest if len(order) == self.capacity and oldest % envs == 0 else 0
        self.next_step = (self.first + len(order)) % self.capacity // envs
        self.by_slot = np.roll(order, self.first)
        self.masses = table.records["mass"][self.by_slot].astype(np.float64)
        self.jumps = jumps_of(table.followers(order), envs)


def _whole_steps(table: _records.Frozen, envs: int) -> NDArray[Any]:
    """The rows by id, less those of any step that lacks one of its envs."""
    ids = table.records["id"]
    if table.header.keep:  # Its ids are in no order.
        return np.arange(len(ids))
    order = np.argsort(ids)
    _, step, sizes = np.unique(
        (ids.max() - ids[order]) // envs, return_inverse=True, return_counts=True
    )
    if not len(kept := order[sizes[step] == envs]):
        raise refusal(f"The table holds no whole step of {envs} envs. Write more.")
    if len(kept) < len(order):
        warnings.warn(
            f"{len(order) - len(kept):,} rows were left out, since TorchRL needs every env's row "
            "of a step.",
            stacklevel=6,
        )
    return np.asarray(kept)


class Moment(NamedTuple):
    """A copy of a table that has no views, which others may have been writing meanwhile."""

    data: Any = None
    rows: int = 0
    next_step: int = 0
    masses: Any = ()
    jumps: Any = None


def moment_of(table: Table) -> Moment:
    """While `table.moments` is a list, all calls give the same one."""
    if table.moments:
        return table.moments[0]  # type: ignore[no-any-return]
    with _records.frozen(table.buffer, Path(tempfile.gettempdir())) as frozen:
        moment = _copied(table, frozen) if frozen else Moment()
    if table.moments is not None:
        table.moments.append(moment)
    return moment


def _copied(table: Table, frozen: _records.Frozen) -> Moment:
    placed, envs = Placement(frozen, table.envs), table.envs or 1
    lead, rows = (placed.capacity // envs, envs)[: table.ndim], len(placed.order)
    columns = []
    for place, field in enumerate(frozen.schema.fields):
        column = np.zeros((placed.capacity, *field.shape), frozen.records[str(place)].dtype)
        column[:rows] = frozen.column(place, placed.by_slot)
        columns.append(column.reshape(lead + field.shape))
    form = table.buffer._handle.find_form()
    assert form
    tensors = [
        tensor if place in form.on_host or table.device is None else tensor.to(table.device)
        for place, tensor in enumerate(form.to_tensors(columns))
    ]
    slots = np.arange(placed.capacity).reshape(lead)
    data = table.shaped(form.build(tensors, table.ndim), lead, slots)
    return Moment(data, rows, placed.next_step, placed.masses, placed.jumps)


def viewed_jumps(table: Table) -> list[list[int]]:
    """Those of a table that has views, and so no holes."""
    mapped, rows = table.buffer._handle.table, table.count("extent")
    assert isinstance(mapped, MappedTable)
    if mapped.header.keep:
        return []
    ids = np.arange(table.count("cursor") - rows, table.count("cursor"))
    nexts = np.frombuffer(mapped.link_memory(), np.int64)[3::4][ids % mapped.header.capacity]
    return jumps_of(np.where(nexts > ids, nexts - ids[:1], -1), table.envs or 1)
