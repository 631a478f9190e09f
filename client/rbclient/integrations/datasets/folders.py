"""A folder with an .npz or HDF5 file for each episode."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rbclient.integrations.datasets import (
    base,
    containers,
    d3rlpy,
    dreamer,
    endings,
    episodes,
    exports,
    foreign,
    pictures,
    robomimic,
)
from rbclient.integrations.datasets.base import Column, Columns, Dataset
from rbclient.integrations.datasets.episodes import Episode
from rbserver.errors import FormatError


def files_in(folder: Path) -> list[Path]:
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in (".npz", ".h5", ".hdf5") and not file.name.startswith(".")
    ]
    return sorted(files, key=lambda file: episodes.by_number(file.name))


def read(files: list[Path], keys: object) -> Dataset:
    chunks = [file for file in files if dreamer.CHUNK.fullmatch(file.name)]
    if chunks == files:
        return dreamer.read_chunks(files, keys)
    if chunks:
        raise FormatError(
            f"The folder holds DreamerV3's chunks, and also {str(min({*files} - {*chunks}))!r}. "
            "Move that out."
        )
    with _opened(files[0]) as columns:
        is_dreamers = dreamer.holds(columns)
    if not is_dreamers:
        arrange = _episodes
    elif _start_with_dummies(files):
        arrange = _shifted
    else:
        arrange = _unchanged
        warnings.warn(
            "These files have Dreamer's or RLDS's arrays, and nothing shows whether an action came "
            "before or after the observation beside it. They are imported as they are.",
            stacklevel=4,
        )

    def each() -> Iterator[Episode]:
        for file in files:
            with _opened(file) as columns:
                yield from arrange(file, columns, keys)

    return episodes.read(each, len(files))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Columns]:
    with foreign.reading(file):
        foreign.refuse_file(file)
        with containers.opened(file) as columns:
            if exports.MANIFEST in columns or d3rlpy.holds(columns):
                raise FormatError(
                    f"{str(file)!r} is a whole dataset, not an episode. Import it by its own path."
                )
            yield columns


def _start_with_dummies(files: list[Path]) -> bool:
    signs = []
    for file in files:
        with _opened(file) as columns:
            if not dreamer.holds(columns):
                raise FormatError(
                    f"{str(file)!r} does not have the arrays of {str(files[0])!r}, each with an "
                    "item for each observation. Move it out of the folder."
                )
            signs.append(dreamer.signs(file, columns))
    is_named, starts_blank, ends_blank = np.all(signs, 0)
    return bool(is_named or (starts_blank and not ends_blank))


def _episodes(file: Path, columns: Columns, keys: object) -> Iterator[Episode]:
    if robomimic.groups(columns):
        yield from robomimic.episodes_of(file, columns, keys)
        return
    arrays = {name: _decoded(name, own) for name, own in columns.items() if name != "compress_len"}
    yield episodes.of_steps(file, "", arrays, keys)


def _shifted(file: Path, columns: Columns, keys: object) -> Iterator[Episode]:
    yield dreamer.episode(file, columns, keys)


def _unchanged(file: Path, columns: Columns, keys: object) -> Iterator[Episode]:
    arrays = {name: columns[name] for name in base.chosen(columns, keys) if columns[name].shape}
    steps = base.length(arrays)
    episodes.require_one(repr(str(file)), columns, endings.found_in(columns, steps), steps)
    yield Episode(file, "", steps, arrays)


def _decoded(name: str, column: Column) -> Column:
    """ALOHA may store a camera as padded JPEGs. OpenCV wrote them, so their channels are turned."""
    is_bytes = (len(column.shape), column.dtype) in ((2, np.uint8), (1, object))
    if not (name.startswith("observations/images/") and is_bytes and column.shape[0]):
        return column
    if not (first := bytes(column.reader()(1)[0])).startswith(b"\xff\xd8\xff"):
        return column
    return column.mapped(
        lambda rows: np.stack([pictures.decode(bytes(row), name)[..., ::-1] for row in rows]),
        pictures.decode(first, name).shape,
        np.uint8,
    )
