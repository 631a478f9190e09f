"""Writes that a table refuses and TorchRL takes: other keys than the first's, or any object."""

import contextlib
import warnings
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import replay_buffers as theirs

from rbclient._rows.rows import Rows
from rbclient._rows.trees import build, take_apart
from rbclient.integrations.torchrl._errors import Unfit, also
from rbclient.integrations.torchrl._table import Table
from rbserver.errors import ReplayError, SchemaError, StorageError
from rbserver.table.schema import Path, Schema, label, paths_of


def holds_objects(data: Any) -> bool:
    """Anything but plain tensors, in containers that can be taken apart."""
    leaves: list[Any] = []
    try:
        take_apart(data, leaves)
    except (SchemaError, RuntimeError):
        return True
    return not all(isinstance(leaf, torch.Tensor) and not leaf.is_nested for leaf in leaves)


def write(table: Table, data: Any, batched: bool) -> Any:
    """As `Table.write`. It raises `Unfit` if TorchRL must take over."""
    table.settle()
    is_free = not table.shared and table.needs.schema is None
    if is_free and not (table.schema or table.owner._fast) and holds_objects(data):
        raise Unfit("its rows hold more than tensors")  # TorchRL's samplers need views.
    is_list = isinstance(table.owner._storage, theirs.ListStorage)
    if is_free and is_list and _has_other_dtypes(table.schema, data, batched):
        raise Unfit("its rows differ in their dtypes")
    if table.layout is not None and not table.schema and isinstance(data, TensorDictBase):
        data = _filled(data, table.layout, table.ndim - (not batched))
    try:
        return table.write(data, batched)
    except (SchemaError, StorageError) as error:
        is_full = isinstance(error, StorageError) and (table.schema or table.housing.folder)
        if table.housing.is_anothers or table.needs.schema is not None or is_full:
            raise also(error) from None
        if is_free and (is_list or not table.schema or holds_objects(data)):
            if table.schema and not is_list:
                _check_shapes(table.schema, data, table.ndim - (not batched))
            raise Unfit(f"a table cannot hold its rows ({error})") from None
        try:
            completed = _completed(table, data, batched)
            return table.write(completed, batched)
        except ReplayError as again:
            raise also(again) from None


def _has_other_dtypes(schema: Schema | None, data: Any, batched: bool) -> bool:
    """A table would cast them, and a list does not."""
    with contextlib.suppress(SchemaError, RuntimeError):
        for tree in (data if batched and isinstance(data, list) else [data]) if schema else ():
            leaves: list[Any] = []
            for path, leaf in zip(paths_of(take_apart(tree, leaves)), leaves, strict=True):
                field = schema and schema.by_path.get(path)
                if field and torch.is_tensor(leaf) and leaf.dtype != getattr(torch, field.dtype):
                    return True
    return False


def _completed(table: Table, data: Any, batched: bool) -> Any:
    """With the table's keys. A new one gets a column, or in files or when shared, is dropped."""
    schema, axes = table.schema, table.ndim - (not batched)
    if not (schema and isinstance(data, TensorDictBase)) or data.ndim < axes:
        return data
    data = table.stored_part(data)
    given = set(paths_of(take_apart(data, [])))
    extra, missing = given - schema.entries.keys(), schema.entries.keys() - given
    if not (extra or missing):
        return data
    if (stored := table.viewed()) is None and not table.shared:
        raise Unfit("its rows differ in their keys")
    if common := given - extra:
        Rows(data.select(*common), axes, schema).conform(schema.only(common))
    if missing:
        warnings.warn(
            f"This write lacks {label(min(missing))}, which is zero in its rows. Give every write "
            "the same keys.",
            stacklevel=2,
        )
        data = _filled(data, _zeros(schema.only(missing)), axes)
    if extra and (table.shared or isinstance(table.owner._storage, theirs.LazyMemmapStorage)):
        return data.exclude(*extra)
    if extra and stored is not None:
        add_columns(table, data.select(*extra)[(0,) * axes] if axes else data.select(*extra))
    return data


def _zeros(schema: Schema) -> Any:
    """One row."""
    fields = schema.by_path.items()
    return TensorDict({p: torch.zeros(f.shape, dtype=getattr(torch, f.dtype)) for p, f in fields})


def _filled(data: Any, row: Any, axes: int) -> Any:
    """With that row's values for the keys that it lacks."""
    data = data.copy()
    for key, value in row.items(True, True):
        if data.get(key, None) is None:
            data.set(key, value.expand(*data.shape[:axes], *value.shape))
    return data


def for_slots(table: Table, data: Any, lead: tuple[int, ...]) -> Any:
    """Rows for an update of slots of that shape: broadcast as torch would, and with known keys."""
    schema, leaves = table.schema, list[Any]()
    assert schema
    data = table.stored_part(data) if isinstance(data, TensorDictBase) else data
    outline = take_apart(data, leaves)
    given = dict(zip(paths_of(outline), leaves, strict=True))
    for path, leaf in given.items():
        if field := schema.by_path.get(path):
            given[path] = _broadcast(leaf, (*lead, *field.shape), path)
    extra = given.keys() - schema.by_path.keys()
    if not (extra and isinstance(data, TensorDictBase)) or table.housing.is_anothers:
        return build(outline, list(given.values()), None)
    if not (table.shared or isinstance(table.owner._storage, theirs.LazyMemmapStorage)):
        if not table.can_view():
            raise Unfit("its rows differ in their keys")
        add_columns(table, data.select(*extra)[(0,) * len(lead)] if lead else data.select(*extra))
        extra = set()
    return TensorDict({path: leaf for path, leaf in given.items() if path not in extra}, lead)


def _broadcast(leaf: torch.Tensor, shape: tuple[int, ...], path: Path) -> torch.Tensor:
    while leaf.ndim > len(shape) and len(leaf) == 1:
        leaf = leaf[0]
    try:
        return leaf.expand(shape)
    except RuntimeError:
        problem = f"These rows need {label(path)} with shape {shape}, not {tuple(leaf.shape)}."
        raise also(SchemaError(f"{problem} Nothing was written.")) from None


def _check_shapes(schema: Schema, data: Any, axes: int) -> None:
    """Before TorchRL takes over, since its write would stop halfway through a row."""
    for path, field in schema.by_path.items() if isinstance(data, TensorDictBase) else ():
        if isinstance(leaf := data.get(path, None), torch.Tensor) and not leaf.is_nested:
            _broadcast(leaf, (*data.shape[:axes], *field.shape), path)


def add_columns(table: Table, row: Any) -> None:
    """Of zeros, for the keys of one row. The table is made again."""
    stored = table.viewed()
    lead = stored.shape[: table.ndim]
    known = set(stored.keys(True))
    stored.update(torch.zeros_like(row.detach().to("cpu")).expand(*lead, *row.shape).clone())
    try:
        table.settle()
    except BaseException:
        stored.exclude(*set(stored.keys(True)) - known, inplace=True)
        raise
    if not table.is_open:
        raise Unfit("a table cannot hold its rows")
