"""Bringing text and ragged values to the padded arrays that hold them, or to an `Indirect`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient._rows import arrays, casts, scaling
from rbclient._rows.trees import is_non_tensor, is_tensordict
from rbserver.errors import ReplayError, SchemaError
from rbserver.table import _native, coder, text
from rbserver.table.dtypes import DTYPES, dtype_name
from rbserver.table.fields import Bytes, Ragged, Text, pad_bits
from rbserver.table.plans import Arrays
from rbserver.table.schema import Path, Schema, label
from rbserver.values import show

#: The keys of a dict that stands for a nested tensor, which no op can be given.
JAGGED = ("jagged values", "jagged starts", "jagged lengths")

Parts = tuple[Any, NDArray[np.int64]]


def is_text(node: Any, axes: int) -> bool:
    """Whether this is a string for each of `axes` batch axes, or one string."""
    if is_non_tensor(node):
        node = node.tolist()
    if isinstance(node, np.ndarray):
        return node.dtype.kind in "UT" or (node.size > 0 and isinstance(node.flat[0], str))
    while axes and isinstance(node, list | tuple) and node:
        node, axes = node[0], axes - 1
    return isinstance(node, str)


def pack(entry: Text | Ragged, path: Path, node: Any, axes: int) -> Parts:
    """The values and the lengths. Unless for a heap, those are padded, in their NumPy type."""
    try:
        return _PACKERS[type(entry)](entry, node, axes)
    except casts.Lossy as lossy:
        problem = f"Its dtype cannot keep {show(lossy.value)}. Declare a wider one."
    except ReplayError as error:
        problem = str(error)
    raise SchemaError(f"Nothing was written: {label(path)} does not fit {entry}. {problem}")


def flattener(schema: Schema, axes: int) -> Callable[[object, type | None], Arrays | None]:
    """As `Structure.flatten`, for a schema that may have scales, or entries of varying length."""
    flatten = _native.Structure(schema.row_outline).flatten
    if not (schema.varying or schema.scales):
        return flatten
    last_first = [
        (place, path, schema.varying[path])
        for place, path in enumerate(schema.entries)
        if path in schema.varying
    ][::-1]

    def flatten_and_pack(tree: object, tensordict: type | None) -> Arrays | None:
        leaves = flatten(tree, tensordict)
        if leaves is not None:
            for place, path, entry in last_first:
                leaves[place : place + 1] = pack(entry, path, leaves[place], axes)
            for place, _ in schema.scales:  # Or the kernel would take whole floats for stored ones.
                if not (
                    type(leaves[place]) is np.ndarray
                    or (
                        arrays.is_tensor(leaves[place]) and not arrays.tensor_problem(leaves[place])
                    )
                ):
                    return None
                try:
                    leaves[place] = scaling.stored(leaves[place], schema.fields[place])
                except (casts.Lossy, TypeError, ValueError):
                    return None
        return leaves

    return flatten_and_pack


def _keys(node: Any) -> set[Any] | None:
    is_dict = is_tensordict(node) or (isinstance(node, Mapping) and not is_non_tensor(node))
    return set(node.keys()) if is_dict else None


def _pack_text(entry: Text, node: Any, axes: int) -> Parts:
    if (keys := _keys(node)) is None:
        strings = node.tolist() if is_non_tensor(node) else node
    elif keys == {"bytes", "length"}:
        _dtype_of(node["bytes"])
        strings = entry.decode(node)
    else:
        raise SchemaError('Give strings, or a dict of "bytes" and "length".')
    if not entry.in_heap:
        return text.encode(strings, entry.max_bytes, axes, entry.item_type)
    lead, items = text.as_bytes(strings, entry.max_bytes, axes, entry.item_type)
    parts: Parts = coder.of_items(entry, items, lead, False)
    return parts


def _dtype_of(leaf: Any) -> str:
    if arrays.is_tensor(leaf) and (problem := arrays.tensor_problem(leaf)):
        raise SchemaError(f"It is {problem}.")
    return dtype_name(leaf.dtype) if hasattr(leaf, "dtype") else ""


def _cast(leaf: Any, entry: Ragged, axes: int) -> NDArray[Any]:
    """An array of items, with `axes` batch axes and then its own length."""
    if not arrays.is_tensor(leaf):
        try:
            masked, leaf = isinstance(leaf, np.ma.MaskedArray), np.asarray(leaf)
        except (TypeError, ValueError, RuntimeError):
            masked = True
        if masked or leaf.dtype.kind not in "biufc":
            raise SchemaError(f"Expected a tensor or a list of numbers, not {show(leaf)}.")
        if leaf.ndim == axes + 1 and leaf.shape[-1] == 0:  # An empty list has no item shape.
            leaf = leaf.reshape(*leaf.shape, *entry.shape)
    _dtype_of(leaf)
    if len(leaf.shape) <= axes or tuple(leaf.shape[axes + 1 :]) != entry.shape:
        wanted = ", ".join(map(str, ["rows"] * axes + ["length", *entry.shape]))
        raise SchemaError(f"Expected the shape [{wanted}], not {list(leaf.shape)}.")
    return casts.cast(leaf, entry.dtype)


def _check_lengths(entry: Ragged, lengths: NDArray[np.int64]) -> None:
    if (longest := lengths.max(initial=0)) > entry.max_len:
        raise SchemaError(
            f"It has {longest:,} items, and the bound is {entry.max_len:,}. Shorten it, or declare "
            "a larger max_len in schema=."
        )


def _blank(entry: Ragged, lengths: NDArray[np.int64]) -> NDArray[Any]:
    _check_lengths(entry, lengths)
    pad = np.frombuffer(pad_bits(entry), DTYPES[entry.dtype].numpy_type)[0]
    return np.full((*lengths.shape, entry.max_len, *entry.shape), pad)


def _unbind(node: Any, axes: int) -> Any:
    """Lists in place of the batch axes of whatever else has them."""
    if axes == 0:
        return node
    if is_non_tensor(node):
        node = node.tolist()
    elif _keys(node) == set(JAGGED):
        values, starts, lengths = (node[key] for key in JAGGED)
        node = [values[a : a + n] for a, n in zip(starts.tolist(), lengths.tolist(), strict=True)]
    elif arrays.is_tensor(node) and node.is_nested:
        node = node.unbind()
    elif (arrays.is_tensor(node) or isinstance(node, np.ndarray)) and node.ndim:
        node = list(node)
    return [_unbind(item, axes - 1) for item in node] if isinstance(node, list | tuple) else node


def _pack_ragged(entry: Ragged, node: Any, axes: int) -> Parts:
    keys = _keys(node)
    if keys == {"values", "length"}:
        if axes == getattr(node["length"], "ndim", 0) > 0 and getattr(
            node["values"], "ndim", 0
        ) == 1 + len(entry.shape):
            return _unpack(entry, _cast(node["values"], entry, 0), node["length"])
        return _repad(entry, _cast(node["values"], entry, axes), node["length"], axes)
    if keys is not None and keys != set(JAGGED):
        raise SchemaError('Give a list of tensors, or a dict of "values" and "length".')
    is_array = isinstance(node, np.ndarray) and node.dtype.kind != "O"
    if is_array or (arrays.is_tensor(node) and not node.is_nested):
        values = _cast(node, entry, axes)
        return _repad(entry, values, np.full(values.shape[:axes], values.shape[axes]), axes)
    lead, items = text.unnest(_unbind(node, axes), axes)
    return _of_items(entry, items, lead)


def _of_items(entry: Ragged, items: list[Any], lead: tuple[int, ...]) -> Parts:
    if entry.in_heap and bytes not in map(type, items):
        parts: Parts | None = coder.of_items(entry, items, lead, False)
        if parts:
            return parts
    return _of_cast_items(entry, [_cast(item, entry, 0) for item in items], lead)


def _of_cast_items(entry: Ragged, items: list[Any], lead: tuple[int, ...]) -> Parts:
    """They may be the bits of a dtype that NumPy lacks, and so must not be cast again."""
    lengths = np.array(list(map(len, items)), np.int64)
    if entry.in_heap:
        return _for_heap(entry, items, lengths.reshape(lead))
    padded = _blank(entry, lengths)
    for row, item in zip(padded, items, strict=True):
        row[: len(item)] = item
    return padded.reshape(lead + padded.shape[1:]), lengths.reshape(lead)


def _for_heap(entry: Ragged, items: list[Any], lengths: NDArray[np.int64]) -> Parts:
    _check_lengths(entry, lengths)
    parts: Parts = coder.of_items(entry, items, lengths.shape, True)
    return parts


def _unpack(entry: Ragged, values: NDArray[Any], given: Any) -> Parts:
    """From items that lie end to end, as `packed=True` gives them."""
    lengths = arrays.integers('"length"', given)
    if (lengths < 0).any() or lengths.sum() != len(values):
        raise SchemaError(f'Packed lengths must add up to the {len(values):,} items of "values".')
    items = np.split(values, lengths.cumsum()[:-1]) if lengths.size else []
    return _of_cast_items(entry, items, lengths.shape)


def _repad(entry: Ragged, values: NDArray[Any], given: Any, axes: int) -> Parts:
    """Whatever lies beyond a row's length gives way to the pad."""
    lengths, width = arrays.integers('"length"', given), values.shape[axes]
    if lengths.shape != values.shape[:axes] or ((lengths < 0) | (lengths > width)).any():
        raise SchemaError(
            f'"length" must have the shape {list(values.shape[:axes])}, and lie from 0 to the '
            f'{width:,} items of "values".'
        )
    if entry.in_heap:
        rows = values.reshape(lengths.size, *values.shape[axes:])
        return _for_heap(
            entry, [row[:n] for row, n in zip(rows, lengths.flat, strict=True)], lengths
        )
    padded = _blank(entry, lengths)
    kept = (*[slice(None)] * axes, slice(min(width, entry.max_len)))
    real = np.arange(kept[-1].stop) < lengths[..., None]
    np.copyto(padded[kept], values[kept], where=real.reshape(real.shape + (1,) * len(entry.shape)))
    return padded, lengths


_PACKERS: dict[type, Callable[[Any, Any, int], Parts]] = {
    Text: _pack_text,
    Bytes: _pack_text,
    Ragged: _pack_ragged,
}
