"""Our own .npz and HDF5 exports, and what they share with Parquet's."""

import json
from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations import _records
from rbclient.integrations.datasets.base import Chunk, Columns, Dataset, length, sizes
from rbclient.integrations.datasets.containers import Written
from rbclient.integrations.datasets.flat import D4RL
from rbserver.errors import FormatError, NewerFormat
from rbserver.table.dtypes import DTYPES
from rbserver.table.schema import Path, Schema
from rbserver.values import show

VERSION = 1
MANIFEST = "__rbserver__"


def schema_of(manifest: Any) -> Schema:
    if manifest["version"] != VERSION:
        raise NewerFormat(
            f"The file has version {show(manifest['version'])}, which this release lacks. Upgrade "
            "rbserver."
        )
    return Schema.decode(json.dumps(manifest["schema"]).encode(), "The file's schema")


def read(columns: Columns) -> Dataset:
    manifest = json.loads(columns[MANIFEST].whole().tobytes())
    schema = schema_of(manifest)
    named = {name: columns[name] for name in _array_names(schema)}
    ends = [*manifest["stream_ends"], length(named)]
    if ends != sorted(ends):
        raise ValueError("its streams are out of order")

    def chunks() -> Iterator[Chunk]:
        readers = [column.reader() for column in named.values()]
        for size, ended in sizes(named, ends):
            leaves = _records.leaves_of(schema, [take(size) for take in readers])
            yield schema.structure.build(leaves, None, None), size, ended

    return Dataset(ends[-1], chunks(), schema, manifest["linked"] is True)


def names_of(paths: Collection[Path]) -> list[str]:
    """Keys are escaped to stay apart."""

    def escaped(key: object) -> str:
        text = quote(str(key), safe=" ", errors="surrogatepass")
        return f"%%{text}" if text in ("", ".", "..", MANIFEST) else text

    names = ["/".join(map(escaped, path)) or "row" for path in paths]
    if len(set(names)) < len(names):
        raise FormatError(
            "Two keys, such as 1 and '1', would have the same name in the file. Use dumps()."
        )
    return names


def _array_names(schema: Schema) -> list[str]:
    """A table of plain transitions gets D4RL's names."""
    roots = {path[:1] for path in schema.paths}
    if all((key,) in roots and (name,) not in roots for key, name in D4RL.items()):
        return names_of([(D4RL.get(str(key), key), *rest) for key, *rest in schema.paths])
    return names_of(schema.paths)


def arranged(table: _records.Frozen) -> tuple[NDArray[Any], NDArray[Any], dict[str, Any]]:
    """The rows with one stream after another, the places where one stops, and the manifest."""
    by_id = np.argsort(table.records["id"])
    is_linked = table.records["stream"][by_id] >= 0
    _, first, _ = _records.chains(table.followers(by_id))
    chain = np.where(is_linked, first, -1)
    manifest = {
        "version": VERSION,
        "schema": json.loads(table.schema.encode()),
        "linked": bool(is_linked.all()),
    }
    ends = np.flatnonzero(np.diff(np.sort(chain))) + 1
    return by_id[np.argsort(chain, kind="stable")], ends, manifest


def columns_of(table: _records.Frozen, progress: Callable[[int], object]) -> Iterator[Written]:
    order, ends, manifest = arranged(table)
    text = np.frombuffer(json.dumps(manifest | {"stream_ends": ends.tolist()}).encode(), np.uint8)
    yield MANIFEST, text.shape, text.dtype, [text]

    def chunks(place: int) -> Iterator[Any]:
        for rows in table.chunks(order):
            yield (chunk := table.column(place, rows))
            progress(chunk.nbytes)

    for place, (name, field) in enumerate(
        zip(_array_names(table.schema), table.schema.fields, strict=True)
    ):
        yield name, (len(order), *field.shape), DTYPES[field.dtype].numpy_type, chunks(place)
