"""Our own Parquet exports, as docs/format.md lays them out."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations import _records
from rbclient.integrations.datasets import arrow, exports
from rbclient.integrations.datasets.base import Chunk, Dataset, library
from rbserver.table.dtypes import DTYPES
from rbserver.table.fields import Entry, Field, Ragged, Text, pad_bits
from rbserver.table.schema import Schema

_KEY = exports.MANIFEST.encode()
_LINKS = [f"{exports.MANIFEST}/stream", f"{exports.MANIFEST}/step"]


def manifest_of(path: Path) -> Any:
    """None for another program's file."""
    with arrow.opened(path) as file:
        return json.loads((file.schema_arrow.metadata or {}).get(_KEY, "null"))


def _entries(schema: Schema) -> Iterator[tuple[str, Entry, range]]:
    """Each column's name and entry, and the places of its arrays."""
    place = 0
    for name, entry in zip(exports.names_of(schema.entries), schema.entries.values(), strict=True):
        places = range(place, place + (1 if isinstance(entry, Field) else len(entry.parts())))
        yield name, entry, places
        place = places.stop


def write(path: Path, table: _records.Frozen, progress: Callable[[int], object]) -> None:
    pa = library("pyarrow")
    order, ends, manifest = exports.arranged(table)
    entries, starts = list(_entries(table.schema)), np.append(0, ends)

    def encoded(entry: Entry, places: range, rows: NDArray[Any]) -> Any:
        return _encoded(entry, *(table.column(place, rows) for place in places))

    strings = {
        name
        for name, entry, places in entries
        if type(entry) is Text
        and all(_is_utf8(encoded(entry, places, rows)) for rows in table.chunks(order))
    }

    def batch(first: int, rows: NDArray[Any]) -> Any:
        columns = {name: encoded(entry, places, rows) for name, entry, places in entries}
        columns |= {name: columns[name].cast(pa.string()) for name in strings}
        if manifest["linked"]:
            places = first + np.arange(len(rows))
            streams = np.searchsorted(ends, places, "right")
            columns |= dict(zip(_LINKS, (streams, places - starts[streams]), strict=True))
        return pa.table(columns, metadata={_KEY: json.dumps(manifest)})

    options = {"compression": "zstd", "use_dictionary": sorted(strings), "write_batch_size": 64}
    layout, first = batch(0, order[:1]).schema, 0
    with library("pyarrow.parquet").ParquetWriter(
        path, layout, write_page_checksum=True, **options
    ) as writer:
        for rows in table.chunks(order):
            writer.write_table(batch(first, rows))
            first += len(rows)
            progress(len(rows) * table.schema.row_bytes)


def _is_utf8(array: Any) -> bool:
    """A `str` with a lone surrogate is not."""
    try:
        array.cast(library("pyarrow").string())
    except ValueError:
        return False
    return True


def _encoded(entry: Entry, values: NDArray[Any], lengths: NDArray[Any] | None = None) -> Any:
    pa = library("pyarrow")
    if lengths is None:
        if values.dtype == np.uint8 and values.ndim > 2:  # As lists, images would be far slower.
            return _binary(values, np.full(len(values), values[0].size))
        return _lists(values)
    items = values[np.arange(values.shape[1]) < lengths[:, None]]
    if isinstance(entry, Text):
        return _binary(items, lengths)
    return pa.ListArray.from_arrays(_offsets(lengths), _lists(items))


def _offsets(lengths: NDArray[Any]) -> Any:
    return library("pyarrow").array(np.append(0, np.cumsum(lengths)), "int32")


def _binary(values: NDArray[Any], lengths: NDArray[Any]) -> Any:
    pa = library("pyarrow")
    buffers = [None, _offsets(lengths).buffers()[1], pa.py_buffer(values.reshape(-1))]
    return pa.Array.from_buffers(pa.binary(), len(lengths), buffers)


def _lists(values: NDArray[Any]) -> Any:
    pa = library("pyarrow")
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        if size := values.shape[axis]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            empty = np.zeros(math.prod(values.shape[:axis]), int)
            array = pa.ListArray.from_arrays(_offsets(empty), array)
    return array


def read(path: Path, manifest: Any) -> Dataset:
    schema, linked = exports.schema_of(manifest), manifest["linked"] is True
    entries = list(_entries(schema))
    names = [name for name, _, _ in entries] + _LINKS * linked

    def chunks() -> Iterator[Chunk]:
        last = None
        for batch in arrow.batches(path, names, arrow.batch_rows(schema.row_bytes)):
            parts = [
                part for name, entry, _ in entries for part in _decoded(entry, batch[name], name)
            ]
            leaves, cuts = _records.leaves_of(schema, parts), []
            if linked:  # Rows that somebody has filtered out leave a gap in the steps.
                links = np.stack([arrow.to_numpy(batch[name], name) for name in _LINKS], 1)
                moves = np.diff(links, axis=0, prepend=links[:1] if last is None else last)
                cuts, last = np.flatnonzero((moves != (0, 1)).any(1)).tolist(), links[-1:]
            for first, stop in pairwise([0, *cuts, len(batch)]):
                steps = schema.structure.build([leaf[first:stop] for leaf in leaves], None, None)
                yield steps, stop - first, stop < len(batch)

    with arrow.opened(path) as file:
        return Dataset(file.metadata.num_rows, chunks(), schema, linked)


def _decoded(entry: Entry, array: Any, name: str) -> list[NDArray[Any]]:
    if array.null_count:
        raise ValueError(f"{name} has missing values")
    if isinstance(entry, Field):
        return [_items(array, entry.shape, entry.dtype, name)]
    if isinstance(entry, Ragged):
        lengths = array.value_lengths().to_numpy()
        items = _items(array.flatten(), entry.shape, entry.dtype, name)
        pad = np.frombuffer(pad_bits(entry), items.dtype)[0]
        padded = np.full((len(array), entry.max_len, *entry.shape), pad)
    else:
        items, lengths = _bytes_of(array)
        padded = np.zeros((len(array), entry.max_bytes), np.uint8)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = items
    return [padded, lengths.astype(np.int64)]


def _items(array: Any, shape: tuple[int, ...], dtype: str, name: str) -> NDArray[Any]:
    kind = np.dtype(DTYPES[dtype].numpy_type)
    if array.type == library("pyarrow").binary():
        values = _bytes_of(array)[0].copy()
    else:
        values = arrow.to_numpy(array, name)
    if values.dtype != np.empty(0, kind).real.dtype:
        raise ValueError(f"{name} is {values.dtype}, and its schema says {dtype}")
    return values.reshape(-1).view(kind).reshape(len(array), *shape)


def _bytes_of(array: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """All of its bytes, and how many each row has."""
    array = array.cast(library("pyarrow").large_binary())
    _, offsets, data = array.buffers()
    places = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    return np.frombuffer(data or b"", np.uint8)[places[0] : places[-1]], np.diff(places)
