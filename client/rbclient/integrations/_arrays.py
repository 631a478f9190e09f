"""Files of named arrays, .npz and HDF5, read and written a chunk at a time."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbclient._rows import arrays
from rbserver.errors import FormatError
from rbserver.values import show


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    reader: Callable[[], Callable[[int], NDArray[Any]]]  # Each call of one gives the next rows.


#: A name, a shape, a dtype, and the array's rows in chunks.
Written = tuple[str, tuple[int, ...], Any, Iterable[NDArray[Any]]]


def _h5py() -> Any:
    return arrays.require("h5py", 'install rbserver with its "datasets" extra')


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF" or path.suffix in (".h5", ".hdf5")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[dict[str, Column]]:
    """Groups become parts of a name, as in "infos/qpos"."""
    if is_hdf5(path):
        with _h5py().File(path, "r") as file:
            yield dict(_datasets_in(file, "", []))
        return
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        if archive.namelist() and not names:
            raise FormatError(
                f"{str(path)!r} is a zip archive with no .npy in it. Unpack it first."
            )
        yield {name.removesuffix(".npy"): _member(archive, name) for name in names}


def _sliced(source: Any) -> Callable[[int], NDArray[Any]]:
    position = 0

    def read(count: int) -> Any:
        nonlocal position
        position += count
        return source[position - count : position]

    return read


def _datasets_in(group: Any, prefix: str, above: list[Any]) -> Iterator[tuple[str, Column]]:
    """Under every name that links give them."""
    for name, node in group.items():
        if isinstance(node, _h5py().Group) and node not in (*above, group):
            yield from _datasets_in(node, f"{prefix}{name}/", [*above, group])
        elif isinstance(node, _h5py().Dataset) and node.shape is not None:
            source = node.asstr() if _h5py().check_string_dtype(node.dtype) else node
            yield prefix + name, Column(node.shape, node.dtype, partial(_sliced, source))


def _member(archive: zipfile.ZipFile, name: str) -> Column:
    head, npy = archive.open(name), np.lib.format
    read_header: Any = (
        npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    )
    shape, by_column, dtype = read_header(head)
    start = head.tell()

    def take(stream: Any, count: int, rest: tuple[int, ...]) -> Any:
        if dtype.hasobject:
            raise FormatError(
                f"The array {show(name)} holds pickled objects, which are never read. Save it with "
                "a numeric or string dtype."
            )
        raw = bytearray(stream.read(count * math.prod(rest) * dtype.itemsize))
        return np.frombuffer(raw, dtype).reshape(count, *rest)

    def reader() -> Callable[[int], NDArray[Any]]:
        stream = archive.open(name)
        stream.read(start)
        if by_column and len(shape) > 1:  # Its rows are scattered, so it has to be read whole.
            return _sliced(take(stream, shape[-1], shape[-2::-1]).T)
        return lambda count: take(stream, count, shape[1:])

    return Column(shape, dtype, reader)


def write_npz(path: Path, columns: Iterable[Written]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, shape, dtype, chunks in columns:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_2_0(stream, header)
                for chunk in chunks:
                    stream.write(chunk.tobytes())


def write_hdf5(path: Path, columns: Iterable[Written]) -> None:
    with _h5py().File(path, "w") as file:
        for name, shape, dtype, chunks in columns:
            dataset, first = file.create_dataset(name, shape, dtype), 0
            for chunk in chunks:
                if chunk.size:
                    dataset[first : first + len(chunk)] = chunk
                first += len(chunk)
