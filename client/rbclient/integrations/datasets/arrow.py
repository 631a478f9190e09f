"""Reading a Parquet file's columns as NumPy arrays, a batch at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations import _records
from rbclient.integrations.datasets import foreign
from rbclient.integrations.datasets.base import TEXT, Column, Columns, library
from rbserver.errors import FormatError
from rbserver.values import show

_LEAVE_OUT = "Choose the columns to import with keys=, or --keys."
# While a batch is decoded, each number of a list takes several times its own room.
_DECODING = 8


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


@contextlib.contextmanager
def opened(path: Path, names: Iterable[str] = ()) -> Iterator[Any]:
    """A file that has the columns `names`."""
    options = {"pre_buffer": False, "buffer_size": 1 << 16, "page_checksum_verification": True}
    with foreign.reading(path):
        try:
            with library("pyarrow.parquet").ParquetFile(path, **options) as file:
                for name in set(names).difference(file.schema_arrow.names):
                    raise FormatError(f"{str(path)!r} has no column {show(name)}. {_LEAVE_OUT}")
                yield file
        except OSError as error:  # Without a number, it is about the file's contents.
            raise error if error.errno else ValueError(str(error)) from None


def batch_rows(row_bytes: int) -> int:
    return _records.rows_per_chunk(row_bytes * _DECODING)


def batches(path: Path, names: list[str], rows: int) -> Iterator[Any]:
    with opened(path, names) as file:
        for group in range(file.num_row_groups):
            yield from file.iter_batches(rows, [group], names, use_threads=False)


def pieces(source: Iterable[Any]) -> Callable[[int], Iterator[Any]]:
    """Each call gives batches that hold the next so many rows."""
    remaining = iter(source)
    held: Any = ()

    def take(count: int) -> Iterator[Any]:
        nonlocal held
        while count:
            if not len(held) and (held := next(remaining, None)) is None:
                raise EOFError("its rows end early")
            piece, held = held[:count], held[count:]
            count -= len(piece)
            if len(piece):
                yield piece

    return take


def to_numpy(array: Any, name: str) -> NDArray[Any]:
    """Lists of one length become an axis, and strings become objects."""
    pa, shape = library("pyarrow"), [len(array)]
    while True:
        if array.null_count:
            raise FormatError(f"The column {show(name)} has missing values. {_LEAVE_OUT}")
        if isinstance(array, pa.FixedShapeTensorArray):
            return np.array(array.to_numpy_ndarray()).reshape(*shape, *array.type.shape)
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        elif isinstance(array, pa.FixedSizeListArray):
            shape.append(array.type.list_size)
            array = array.flatten()
        elif isinstance(array, pa.ListArray | pa.LargeListArray):
            sizes = np.diff(array.offsets.to_numpy())
            if (sizes != sizes[:1]).any():
                raise FormatError(f"The lists of {show(name)} differ in length. {_LEAVE_OUT}")
            shape.append(int(sizes[:1].sum()))
            array = array.flatten()
        else:
            break
    kinds = ("boolean", "integer", "floating", "string", "large_string")
    if not any(getattr(pa.types, f"is_{kind}")(array.type) for kind in kinds):
        raise FormatError(
            f"The column {show(name)} holds {array.type}, not numbers or text. {_LEAVE_OUT}"
        )
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(shape)


def columns_of(path: Path) -> Columns:
    """The fields of a struct become parts of a name. The first row gives the shapes."""
    with opened(path) as file:
        rows = file.metadata.num_rows
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    found: Columns = {}
    if (first := next(batches(path, names, 1), None)) is None:
        raise FormatError(f"{str(path)!r} holds no row. Check the path.")
    for name in names:
        for keys, array in _leaves(first[name]):
            label = "/".join((name, *keys))
            try:
                item = to_numpy(array, label)
            except FormatError:  # Reading it says so again, unless `keys` leaves it out.
                item = np.zeros(1)
            dtype = TEXT if item.dtype == object else item.dtype
            size = batch_rows(math.prod(item.shape) * dtype.itemsize * len(names))
            reader = partial(_reader, path, name, keys, size)
            found[label] = Column((rows, *item.shape[1:]), dtype, reader)
    return found


def _leaves(array: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(array, library("pyarrow").StructArray):
        yield (), array
        return
    for field, part in zip(array.type, array.flatten(), strict=True):
        yield from (((field.name, *keys), leaf) for keys, leaf in _leaves(part))


def _reader(path: Path, name: str, keys: tuple[str, ...], rows: int) -> Callable[[int], Any]:
    label = "/".join((name, *keys))

    def arrays() -> Iterator[NDArray[Any]]:
        for batch in batches(path, [name], rows):
            yield to_numpy(dict(_leaves(batch[name]))[keys], label)

    if len({array.shape[1:] for array in arrays()}) > 1:  # Before any row is written.
        raise FormatError(f"The lists of {show(label)} differ in length. {_LEAVE_OUT}")
    take = pieces(arrays())
    return lambda count: np.concatenate(list(take(count)))
