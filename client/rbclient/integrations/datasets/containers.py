"""Files of named arrays, .npz and HDF5, read and written a chunk at a time."""

import contextlib
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations.datasets import foreign
from rbclient.integrations.datasets.base import TEXT, Column, Columns, in_order, library
from rbserver.errors import FormatError
from rbserver.values import show

#: A name, a shape, a dtype, and the array's rows in chunks.
Written = tuple[str, tuple[int, ...], Any, Iterable[NDArray[Any]]]


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF" or path.suffix in (".h5", ".hdf5")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Columns]:
    """Groups become parts of a name, as in "infos/qpos"."""
    if is_hdf5(path):
        with library("h5py").File(path, "r") as file:
            yield dict(_datasets_in(file, "", [], path.parent))
        return
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        if archive.namelist() and not names:
            raise FormatError(
                f"{str(path)!r} is a zip archive with no .npy in it. Unpack it first."
            )
        yield {name.removesuffix(".npy"): _member(archive, name) for name in names}


def _datasets_in(
    group: Any, prefix: str, above: list[Any], folder: Path
) -> Iterator[tuple[str, Column]]:
    """Under every name that links give them."""
    h5py = library("h5py")
    for name in group:
        if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
            foreign.inside(folder, link.filename)
        node = group.get(name)
        if isinstance(node, h5py.Group) and node not in (*above, group):
            yield from _datasets_in(node, f"{prefix}{name}/", [*above, group], folder)
        elif isinstance(node, h5py.Dataset) and node.shape is not None:
            for file, *_ in node.external or ():  # HDF5 looks for these in the working directory.
                foreign.inside(folder, os.path.abspath(file))
            for source in node.virtual_sources() if node.is_virtual else ():
                if source.file_name != ".":
                    foreign.inside(folder, source.file_name)
            dtype = TEXT if h5py.check_string_dtype(node.dtype) else node.dtype
            top = above[0] if above else group
            yield prefix + name, Column(node.shape, dtype, partial(_rows_of, top, prefix + name))


def _rows_of(file: Any, name: str) -> Callable[[int], NDArray[Any]]:
    """An array is open only while it is read, because each open one has a cache."""
    node = file[name]
    return in_order(node.asstr() if library("h5py").check_string_dtype(node.dtype) else node)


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
            return in_order(take(stream, shape[-1], shape[-2::-1]).T)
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
    with library("h5py").File(path, "w") as file:
        for name, shape, dtype, chunks in columns:
            dataset, first = file.create_dataset(name, shape, dtype), 0
            for chunk in chunks:
                if chunk.size:
                    dataset[first : first + len(chunk)] = chunk
                first += len(chunk)
