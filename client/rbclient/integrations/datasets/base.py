"""What every reader gives: chunks of steps, made from columns that are read in order."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbclient._rows import arrays
from rbclient.integrations import _records
from rbserver.errors import ArgumentError, FormatError
from rbserver.table.schema import Path, Schema
from rbserver.values import show, suggest

#: Steps, their number, and whether a stream ends there.
Chunk = tuple[Any, int, bool]
TEXT = np.dtype("U64")  # Stands for strings of any length.


class Dataset(NamedTuple):
    rows: int  # At most.
    chunks: Iterator[Chunk]
    schema: Schema | None = None
    linked: bool = True  # Whether its rows are steps in time.
    text_bytes: Mapping[Path, int] = {}  # The longest string of each field, where that is known.


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    reader: Callable[[], Callable[[int], NDArray[Any]]]  # Each call of one gives the next rows.

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Column":
        return cls(array.shape, array.dtype, partial(in_order, array))

    def whole(self) -> NDArray[Any]:
        return self.reader()(self.shape[0])

    def part(self, first: int, stop: int) -> "Column":
        def reader() -> Callable[[int], NDArray[Any]]:
            read = self.reader()
            if first:
                read(first)
            return read

        return Column((stop - first, *self.shape[1:]), self.dtype, reader)

    def mapped(self, change: Callable[[Any], Any], item: tuple[int, ...], dtype: Any) -> "Column":
        def reader() -> Callable[[int], NDArray[Any]]:
            read = self.reader()
            return lambda count: change(read(count))

        return Column((self.shape[0], *item), np.dtype(dtype), reader)


Columns = dict[str, Column]


def library(module: str) -> Any:
    """A module of a package in the extra."""
    advice = 'install rbserver with its "datasets" extra'
    arrays.require(module.partition(".")[0], advice)
    return arrays.require(module, advice)


def in_order(source: Any) -> Callable[[int], NDArray[Any]]:
    position = 0

    def read(count: int) -> Any:
        nonlocal position
        position += count
        return source[position - count : position]

    return read


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_tree(change, part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(change, part) for part in tree)
    return change(tree)


def root(name: str) -> str:
    return name.partition("/")[0]


def nested(leaves: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        *groups, key = name.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[key] = leaf
    return tree


def checked_keys(keys: object) -> list[str]:
    if not isinstance(keys, list) or not keys or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f'keys must be a list such as ["obs", "infos/qpos"], not {show(keys)}.')
    return keys


def chosen(names: Collection[str], keys: object) -> list[str]:
    """The names that `keys` gives, or gives a group of."""
    if keys is None:
        return list(names)
    wanted = set(checked_keys(keys))
    stems = {name: {name, *(name[:n] for n, c in enumerate(name) if c == "/")} for name in names}
    for key in wanted.difference(*stems.values()):
        raise ArgumentError(f"keys has {show(key)}, which names no array. {suggest(key, names)}")
    return [name for name in names if stems[name] & wanted]


def length(columns: Columns) -> int:
    if not columns:
        raise FormatError("The file holds no array. Check the path.")
    (first, column), *_ = columns.items()
    for name, other in columns.items():
        if not other.shape or other.shape[0] != column.shape[0]:
            raise FormatError(
                f"The array {show(name)} has shape {other.shape}, and {show(first)} has "
                f"{column.shape}. Each needs one item for each row. Choose the arrays to import "
                "with keys=, or --keys."
            )
    return column.shape[0]


def sizes(columns: Columns, ends: Iterable[int]) -> Iterator[tuple[int, bool]]:
    """The sizes of chunks that stop at each of `ends`, and whether each does."""
    row_bytes = sum(math.prod(c.shape[1:]) * c.dtype.itemsize for c in columns.values())
    most, first = _records.rows_per_chunk(row_bytes), 0
    for end in ends:
        while first < end:
            size = min(most, end - first)
            first += size
            yield size, first == end


def trees(columns: Columns, ends: Iterable[int]) -> Iterator[Chunk]:
    readers = {name: column.reader() for name, column in columns.items()}
    for size, ended in sizes(columns, ends):
        yield nested({name: read(size) for name, read in readers.items()}), size, ended


def longest(strings: Iterable[str]) -> int:
    return max((len(text.encode(errors="surrogatepass")) for text in strings), default=0)


def text_bytes(columns: Columns) -> dict[Path, int]:
    return {
        tuple(name.split("/")): longest(
            text for tree, _, _ in trees({"": column}, column.shape[:1]) for text in tree[""].flat
        )
        for name, column in columns.items()
        if column.dtype.kind == "U"
    }
