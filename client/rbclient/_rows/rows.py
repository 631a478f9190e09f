"""Checking a write against the schema, and converting what the kernel does not take as it is."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient._rows import arrays, casts, scaling, varying
from rbclient._rows.trees import batch_shapes, is_tensordict, take_apart
from rbserver.errors import SchemaError
from rbserver.table import coder
from rbserver.table.dtypes import PYTHON_NUMBERS, dtype_name
from rbserver.table.fields import Entry, Field, Text
from rbserver.table.schema import Path, Schema, label, paths_of
from rbserver.values import show

_LONGEST_SCHEMA_SHOWN = 2000
_RAGGED = " If its length varies from row to row, declare it as Ragged."


class Rows:
    """One tree of leaves that share `axes` batch axes. Constructing it checks that much.

    `known` is the table's schema, if it has one, which says what is text or ragged.
    """

    def __init__(self, tree: object, axes: int, known: Schema | None) -> None:
        declared = known.varying if known else {}
        leaves: list[Any] = []
        outline = take_apart(
            tree, leaves, lambda path, node: path in declared or varying.is_text(node, axes)
        )
        self._leaves = dict(zip(paths_of(outline), leaves, strict=True))
        self.lead: tuple[int, ...] = ()
        entries: list[Entry] = []
        for path, leaf in self._leaves.items():
            entry: Entry
            if path in declared or varying.is_text(leaf, axes):
                entry = kind = declared.get(path) or Text()
                self._leaves[path] = parts = varying.pack(kind, path, leaf, axes)
                lead = parts[1].shape
            else:
                lead, entry = _split(path, leaf, axes)
            if entries and lead != self.lead:
                raise SchemaError(
                    f"The batch sizes differ: {label(next(iter(self._leaves)))} leads with "
                    f"{self.lead} and {label(path)} with {lead}. Give each field as many "
                    f"rows, or use add() for a single step.{_RAGGED * _is_listed(path)}"
                )
            self.lead = lead
            entries.append(entry)
        self.schema = Schema(
            outline, entries, is_tensordict(tree), () if known else batch_shapes(tree, axes)
        )

    def conform(self, schema: Schema) -> list[NDArray[Any]]:
        """One array for each of the schema's fields, in that field's NumPy type."""
        for path in self.schema.entries:
            if path not in schema.entries:
                known = schema.known()
                problem = f"This write has {label(path)}, which the table lacks (it has {known})."
                raise _refusal(problem if path else _bare(known), self.schema, path)
        columns = []
        for path, entry in schema.entries.items():
            own, leaf = self.schema.entries.get(path), self._leaves.get(path)
            if own is None and isinstance(entry, Field) and entry.default is not None:
                columns.append(
                    np.full(self.lead + entry.shape, scaling.stored(entry.default, entry))
                )
                continue
            if own is None:
                raise _refusal(f"This write lacks {label(path)}.", self.schema, path)
            if not (isinstance(own, Field) and isinstance(entry, Field)):
                if own != entry:
                    problem = f"The table holds {label(path)} as {entry}, but this write has {own}."
                    raise _refusal(problem, self.schema, path)
                columns += self._leaves[path]
                continue
            if own.shape != entry.shape:
                problem = (
                    f"The table holds {label(path)} with shape {entry.shape}, but each row of "
                    f"this write has shape {own.shape}."
                )
                only_length = (
                    len(own.shape) == len(entry.shape) and own.shape[1:] == entry.shape[1:]
                )
                problem += _RAGGED * only_length
                raise _refusal(problem, self.schema, path)
            try:
                columns.append(scaling.stored(leaf, entry))
            except casts.Lossy as lossy:
                raise self._lossy(schema, path, lossy.value) from None
        return columns

    def _lossy(self, schema: Schema, path: Path, value: object) -> SchemaError:
        field = schema.by_path[path]
        if field.scale:
            return SchemaError(
                f"The table holds {label(path)} as {field}, whose range does not reach "
                f"{show(value)}. Nothing was written. Clip the values, or give the field another "
                "scale."
            )
        dtype = casts.wider(field.dtype, self.schema.by_path[path].dtype)
        problem = (
            f"The table holds {label(path)} as {field.dtype}, which cannot keep {show(value)}."
        )
        if dtype == field.dtype:
            if field.dtype != "float32":
                return SchemaError(f"{problem} Scale the value down.")
            dtype = "float64"
        entries = {**schema.entries, path: Field(field.shape, dtype)}
        return _refusal(problem, Schema(schema.row_outline, entries.values()), path)


class RowList:
    """A list of trees, stacked along a new first batch axis. It stands in for `Rows`."""

    def __init__(self, trees: list[Any], axes: int, known: Schema | None) -> None:
        self._rows = [Rows(tree, axes - 1, known) for tree in trees]
        first = self._rows[0]
        entries = dict(first.schema.entries)
        for row in self._rows:
            if row.lead != first.lead:
                raise SchemaError(
                    f"The items of this list lead with {first.lead} and {row.lead}. Write them "
                    "separately, naming their envs with streams=."
                )
            for path, own in row.schema.entries.items():
                field = entries.get(path)
                if isinstance(own, Field) and isinstance(field, Field) and own.dtype != field.dtype:
                    entries[path] = Field(field.shape, casts.wider(field.dtype, own.dtype))
        self.lead = (len(trees), *first.lead)
        self.schema = Schema(
            first.schema.row_outline,
            entries.values(),
            first.schema.tensordict,
            first.schema.batch_shapes,
        )

    def conform(self, schema: Schema) -> list[NDArray[Any]]:
        rows = [row.conform(schema) for row in self._rows]
        return [coder.stacked(column) for column in zip(*rows, strict=True)]


def _split(path: Path, leaf: Any, axes: int) -> tuple[tuple[int, ...], Field]:
    """A leaf's batch axes, and what each row has of it."""
    shape, dtype = _describe(path, leaf)
    if len(shape) < axes:
        raise SchemaError(
            f"This write needs {axes} leading batch {'axis' if axes == 1 else 'axes'}, but "
            f"{label(path)} has shape {shape}. Give a value for each row, make lists of numbers "
            "into arrays, and write a single step with add()."
        )
    return shape[:axes], Field(shape[axes:], dtype)


def _is_listed(path: Path) -> bool:
    return len(path) > 1 and type(path[-1]) is int


def _bare(known: str) -> str:
    return f"This write is a bare array, but the table's rows have the fields {known}."


def _refusal(problem: str, fitting: Schema, path: Path) -> SchemaError:
    problem += _RAGGED * (_is_listed(path) and _RAGGED not in problem)
    declaration = f"schema={fitting.tree()!r}"
    if len(declaration) > _LONGEST_SCHEMA_SHOWN:
        declaration = f"a schema= that has {label(path)} as {fitting.entries.get(path, 'absent')}"
    return SchemaError(f"{problem} Nothing was written. To take it, a table needs {declaration}")


def _describe(path: Path, leaf: Any) -> tuple[tuple[int, ...], str]:
    problem = None
    if arrays.is_tensor(leaf):
        problem = arrays.tensor_problem(leaf)
    elif isinstance(leaf, np.ma.MaskedArray):
        problem = "a masked array. Store its filled() values and its mask as two fields"
    elif not isinstance(leaf, np.ndarray | np.generic):
        for kind, dtype in PYTHON_NUMBERS.items():
            if isinstance(leaf, kind):
                return (), dtype
        problem = (
            f"a {type(leaf).__name__}. Fields are tensors, NumPy arrays, numbers or text, so "
            "encode it as one or leave it out"
        )
        if isinstance(leaf, bytes):
            problem = "bytes. Declare it as Bytes in schema="
    if problem is None:
        with contextlib.suppress(SchemaError):
            return tuple(leaf.shape), dtype_name(leaf.dtype)
        problem = f"of dtype {leaf.dtype}, which a table cannot hold. Convert it to a numeric one"
    raise SchemaError(f"Nothing was written: {label(path)} is {problem}.")
