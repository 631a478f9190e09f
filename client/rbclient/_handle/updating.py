"""Changing rows that are in the table: their priorities, or some of their fields.

As with writes, arguments are checked and converted only if the table declines them as they are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rbclient._handle.base import HandleBase
from rbclient._rows import arrays, priorities, varying
from rbclient._rows.rows import Rows
from rbserver import values
from rbserver.errors import ArgumentError, NoSuchRow, SchemaError
from rbserver.table import kernel_errors, system
from rbserver.table.plans import Arrays, Places
from rbserver.table.schema import Schema, label

_SHAPES_KEPT = 8


def has_keys(info: Any) -> bool:
    # torch 2.16 cannot guard a `hasattr` of a dict that is an input of the graph.
    return isinstance(info, dict) or hasattr(info, "keys")


def rows_of(info: Any) -> tuple[Any, bool]:
    """The rows that an info is about (None if it does not say), and whether those are slots."""
    if not has_keys(info):
        return info, True
    return (info["row_id"] if "row_id" in list(info.keys()) else None), False


def anchors_of(info: Any) -> tuple[Any, bool, Any]:
    """As `rows_of`, for the rows that were drawn; and any mask."""
    if type(info) is dict and "anchor_id" not in info:
        return info.get("row_id"), False, None
    if has_keys(info) and "anchor_id" in list(info.keys()):
        return info["anchor_id"], False, info.get("mask")
    return *rows_of(info), None


def checked_targets(targets: Any, by_slot: bool) -> Any:
    if targets is None:
        raise ArgumentError(
            "The info has no 'row_id'. Pass the info that sample(return_info=True) returned, "
            "or an array of slots."
        )
    return arrays.integers("The slots" if by_slot else "The row ids", targets)


def described(handle: HandleBase, fields: Any, axes: int) -> tuple[Schema, Rows]:
    """The table's schema, and the fields of an update, if it has them."""
    if (form := handle.find_form()) is None:
        raise NoSuchRow("The table is empty, so there is no row to update.")
    if isinstance(fields, dict) and not fields:
        raise SchemaError('update() was given no field. Name one, as in {"latent": z}.')
    rows = Rows(fields, axes, form.schema)
    for path in rows.schema.entries.keys() - form.schema.entries.keys():
        raise SchemaError(f"The update has {label(path)}, but the table has {form.schema.known()}.")
    return form.schema, rows


def check_lead(named: tuple[int, ...], given: tuple[int, ...]) -> None:
    if named != given:
        raise SchemaError(
            f"The info names {list(named)} rows, but the fields lead with {list(given)}. Give a "
            "value for each row, or slice info['row_id'] alike."
        )


def _is_padding(handle: HandleBase, targets: Any, by_slot: bool) -> bool:
    """As a Mix gives a member that has never been written."""
    return not by_slot and targets.size and (targets == -1).all() and not handle.find_form()


class _Shape(NamedTuple):
    """Of an update that has passed its checks."""

    axes: int
    places: Places
    flatten: Callable[[object, type | None], Arrays | None]


class Updater:
    def __init__(self) -> None:
        self._shapes: list[_Shape] = []

    def update_priority(
        self, handle: HandleBase, targets: Any, by_slot: bool, mask: Any, priority: Any, reduce: str
    ) -> None:
        if handle.guard:
            handle.guard()
        if reduce != "max":
            values.choice("reduce", reduce, ("max", "mean"))
        table = handle.table
        if table.update_priority(targets, by_slot, priority):
            return
        priorities.required(table.header)
        targets = checked_targets(targets, by_slot)
        priority = priorities.fit(priority, targets.shape, mask, reduce).reshape(-1)
        if _is_padding(handle, targets, by_slot) or not targets.size:
            return
        if not (
            handle.find_form() and table.update_priority(targets.reshape(-1), by_slot, priority)
        ):
            raise NoSuchRow("The table is empty, so there is no priority to update.")

    def update(self, handle: HandleBase, targets: Any, by_slot: bool, fields: Any) -> None:
        if handle.guard:
            handle.guard()
        for axes, places, flatten in self._shapes:
            if axes == getattr(targets, "ndim", None) and (
                leaves := flatten(fields, handle.tensordict)
            ):
                if handle.table.update(targets, by_slot, places, leaves, False):
                    return
                break
        self._update_checked(handle, targets, by_slot, fields)

    @system.memory_explained()
    def _update_checked(self, handle: HandleBase, targets: Any, by_slot: bool, fields: Any) -> None:
        handle.load_libraries()
        if handle.guard:
            handle.guard()
        kernel_errors.check_update(handle.table.header, ())
        targets = checked_targets(targets, by_slot)
        if targets.ndim > 2:
            raise ArgumentError(
                f"The rows have {targets.ndim} axes, and 2 is the most. Flatten them."
            )
        if _is_padding(handle, targets, by_slot):
            return
        schema, rows = described(handle, fields, targets.ndim)
        check_lead(targets.shape, rows.lead)
        part = schema.only(rows.schema.entries)
        kernel_errors.check_update(handle.table.header, part.paths)
        places, leaves = schema.places_of(part.paths), rows.conform(part)
        if not handle.table.update(targets, by_slot, places, leaves, True):
            raise SchemaError("The fields changed while they were being written. Write a copy.")
        if all(shape[:2] != (targets.ndim, places) for shape in self._shapes):
            shape = _Shape(targets.ndim, places, varying.flattener(part, targets.ndim))
            self._shapes = [shape, *self._shapes[: _SHAPES_KEPT - 1]]
