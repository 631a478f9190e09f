"""Moving rows between a table and other programs' files."""

import argparse
import contextlib
import importlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, get_args

from rbclient._rows import arrays
from rbclient._rows.rows import Rows
from rbclient.buffer import ReplayBuffer, connect, require_buffer, sibling
from rbclient.integrations import _records
from rbclient.integrations.datasets import (
    arrow,
    containers,
    d3rlpy,
    exports,
    flat,
    folders,
    foreign,
    lerobot,
    minari,
    parquet,
    robomimic,
)
from rbclient.integrations.datasets.base import Dataset, map_tree
from rbserver import values
from rbserver.cli.consent import ask_on_a_terminal
from rbserver.errors import ArgumentError, Empty, FormatError, ReplayError, SchemaError
from rbserver.snapshots import transfer
from rbserver.table import system
from rbserver.table.fields import DEFAULT_TEXT_BYTES, Text
from rbserver.table.schema import Schema, label
from rbserver.values import as_path

__all__ = ["export_rows", "import_rows"]

Format = Literal[
    "npz", "hdf5", "parquet", "torchrl", "torchrl-flat", "torchrl-nested", "torchrl-h5"
]
_SUFFIXES: dict[str, Format] = {
    "": "torchrl",
    ".npz": "npz",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".parquet": "parquet",
}
_STREAM = [-(2**62)]  # An env id that the caller's own writes do not use.


def _is_checkpoint(path: Path) -> bool:
    return os.path.exists(path / "buffer_metadata.json")


def _torchrl(module: str) -> Any:
    arrays.require("torchrl", 'install rbserver with its "torchrl" extra')
    return importlib.import_module(f"rbclient.integrations.torchrl.{module}")


def import_rows(
    buffer: ReplayBuffer,
    path: str | os.PathLike[str],
    *,
    keys: list[str] | None = None,
    end_key: str | list[str] | EllipsisType | None = ...,
    ndim: int | None = None,
) -> int:
    """Add the rows of a dataset, and return their number.

    `path` is an HDF5, .npz or Parquet file, a LeRobot or Minari dataset's folder, or a folder with
    a file for each episode. `keys` are the arrays, groups or features to take. Where arrays run
    through all episodes, `end_key` marks their ends: by default it is found by name, and None
    means nowhere. The folder of a TorchRL checkpoint replaces the table's rows instead, as `loads`
    does, and `ndim` is its storage's.

    >>> np.savez("demos.npz", obs=np.zeros((3, 4)), done=[False, False, True])
    >>> import_rows(ReplayBuffer(1000), "demos.npz")
    3
    """
    require_buffer("buffer", buffer)
    source = as_path("path", path)
    options = {"keys": keys is not None, "end_key": end_key is not ..., "ndim": ndim is not None}

    def only(kind: str, *allowed: str) -> None:
        for name in (name for name, given in options.items() if given and name not in allowed):
            raise ArgumentError(f"{name} means nothing for {kind}. Leave it out.")

    with foreign.reading(source), contextlib.ExitStack() as stack:
        if _is_checkpoint(source):
            only("a TorchRL checkpoint", "ndim")
            ndim = None if ndim is None else values.whole("ndim", ndim, 1, 2)
            _torchrl("_loading").Checkpoint(source, ndim=ndim).contents.load_into(buffer)
            return len(buffer)
        if source.is_dir():
            return _append(buffer, _folder(source, only, keys), source)
        return _append(buffer, _file(source, only, keys, end_key, stack), source)


def _folder(source: Path, only: Callable[..., None], keys: object) -> Dataset:
    foreign.refuse_folder(source)
    if (source / lerobot.INFO).exists():
        only("a LeRobot dataset", "keys")
        return lerobot.read(source, keys)
    files = folders.files_in(source)
    for folder in (source / "data", source):
        is_episodes = files and folder == source and not (folder / "main_data.hdf5").exists()
        if (folder / "metadata.json").exists() and not is_episodes:
            only("a Minari dataset")
            return minari.read(folder)
    if not files:
        raise FormatError(
            f"The folder {str(source)!r} is no Minari or LeRobot dataset or TorchRL checkpoint, "
            "and holds no .npz or HDF5 file. Check the path."
        )
    only("a folder of episodes", "keys")
    return folders.read(files, keys)


def _file(
    source: Path,
    only: Callable[..., None],
    keys: object,
    end_key: str | list[str] | EllipsisType | None,
    stack: contextlib.ExitStack,
) -> Dataset:
    foreign.refuse_file(source)
    if arrow.is_parquet(source):
        if manifest := parquet.manifest_of(source):
            only("an export, which knows its fields and ends")
            return parquet.read(source, manifest)
        only("a Parquet file", "keys", "end_key")
        return flat.read(arrow.columns_of(source), keys, end_key)
    columns = stack.enter_context(containers.opened(source))
    if exports.MANIFEST in columns:
        only("an export, which knows its fields and ends")
        return exports.read(columns)
    if d3rlpy.holds(columns):
        only("d3rlpy's file")
        return d3rlpy.read(source, columns)
    if robomimic.holds(columns, keys):
        only("a file with a group for each episode", "keys")
        return robomimic.read(source, columns, keys)
    only("a file of arrays", "keys", "end_key")
    return flat.read(columns, keys, end_key)


def _fit_text(writer: ReplayBuffer, dataset: Dataset, steps: Any) -> None:
    """Give a new table room for the longest strings, or refuse one that has too little."""
    form = writer._handle.find_form()
    if form is None and max(dataset.text_bytes.values(), default=0) > DEFAULT_TEXT_BYTES:
        rows = Rows(
            map_tree(lambda leaf: [""] * len(leaf) if leaf.dtype.kind in "OU" else leaf, steps),
            1,
            None,
        )
        entries = [
            Text(max(entry.max_bytes, dataset.text_bytes.get(path, 0)))
            if isinstance(entry, Text)
            else entry
            for path, entry in rows.schema.entries.items()
        ]
        form = writer._handle.fix_form(Schema(rows.schema.row_outline, entries))
    for path, size in dataset.text_bytes.items():
        held = form.schema.entries.get(path) if form else None
        if isinstance(held, Text) and held.max_bytes < size:
            raise SchemaError(
                f"The table holds {label(path)} as {held}, and the dataset has one of {size:,} "
                f"bytes. Nothing was written. Declare it as Text({size}), or leave it out with "
                "keys=."
            )


def _append(buffer: ReplayBuffer, dataset: Dataset, source: Path) -> int:
    if dataset.rows > buffer.capacity and not buffer._handle.table.header.keep:
        raise ArgumentError(
            f"The dataset has {dataset.rows:,} rows, and the table's capacity is "
            f"{buffer.capacity:,}. Raise the capacity."
        )
    layout = "time" if dataset.linked else None
    writer = sibling(buffer, layout=layout, output="numpy", window=None, device=None)
    if dataset.schema:
        held = buffer._handle.fix_form(dataset.schema).schema.by_path
        for path, own in dataset.schema.by_path.items():
            if path in held and held[path].scale != own.scale and "float" not in own.dtype:
                raise SchemaError(
                    f"The file has {label(path)} as {own}, and the table as {held[path]}, which "
                    "would misread its numbers. Give them the same scale."
                )
    done = 0
    with (
        writer.unthrottled(),
        transfer.progress_bar("Importing", dataset.rows, " rows") as progress,
    ):
        try:
            with foreign.reading(source):
                for steps, count, ends in dataset.chunks:
                    if count and not done:
                        _fit_text(writer, dataset, steps)
                    if count or (steps and not done):  # Even no rows give a table its schema.
                        writer.extend(steps, streams=_STREAM if layout else None)
                    done += count
                    progress(count)
                    if ends and layout:
                        writer.new_stream(_STREAM)
                writer.flush()
        except ReplayError as error:
            raise (
                type(error)(f"{error} The first {done:,} rows were imported.") if done else error
            ) from None
        finally:
            if layout:
                with contextlib.suppress(ReplayError):  # The error above says more.
                    writer.new_stream(_STREAM)
    return done


def export_rows(
    buffer: ReplayBuffer, path: str | os.PathLike[str], format: Format | None = None
) -> int:
    """Write the table's rows as they are at this moment, and return their number.

    By default, the suffix .npz, .h5, .hdf5 or .parquet chooses the format, and a path with none is
    the folder of a TorchRL checkpoint.

    >>> rb = ReplayBuffer(1000)
    >>> index = rb.extend({"obs": torch.zeros(3, 4)})
    >>> export_rows(rb, "replay.npz")
    3
    """
    require_buffer("buffer", buffer)
    target = as_path("path", path)
    values.choice("format", format, (None, *get_args(Format)))
    format = format or _SUFFIXES.get(target.suffix.lower())
    if format is None:
        raise ArgumentError(
            f"The suffix of {str(target)!r} names no format. Pass format=, or --format."
        )
    if format.startswith("torchrl"):
        return int(_torchrl("_saving").save(buffer, target, _torchrl("_loading").LAYOUTS[format]()))
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    with system.explained(f"write {str(target)!r}"):
        if os.path.lexists(target) and not _is_export(target):
            raise FormatError(
                f"{str(target)!r} exists, and is no earlier export. Delete it, or choose another "
                "path."
            )
        made = system.make_folder(target.parent)
        with _records.frozen(buffer, target.parent) as table:
            if table is None:
                raise Empty("The table is empty, so there is nothing to export.")
            size = len(table.records) * table.schema.row_bytes
            try:
                with transfer.progress_bar("Exporting", size) as progress:
                    if format == "parquet":
                        parquet.write(partial, table, progress)
                    else:
                        write = containers.write_npz if format == "npz" else containers.write_hdf5
                        write(partial, exports.columns_of(table, progress))
                system.sync_file(partial)
                partial.replace(target)
                for changed in (target, *made):
                    system.sync_folder(changed.parent)
            finally:
                partial.unlink(missing_ok=True)
            return len(table.records)


def _is_export(path: Path) -> bool:
    with contextlib.suppress(FormatError, OSError), foreign.reading(path):
        if arrow.is_parquet(path):
            return bool(parquet.manifest_of(path))
        with containers.opened(path) as columns:
            return exports.MANIFEST in columns
    return False


def _command(arguments: argparse.Namespace) -> None:
    """`rbserver import` and `export`, which find this through an entry point."""
    with connect(
        arguments.address, arguments.table, key=arguments.key, output="numpy", timeout=10
    ) as buffer:
        if arguments.action == "import":
            if _is_checkpoint(values.as_path("PATH", arguments.path)):
                ask_on_a_terminal(arguments, len(buffer))
            ends = [] if arguments.no_ends else arguments.end_key or ...
            count = import_rows(
                buffer,
                arguments.path,
                keys=arguments.keys,
                end_key=ends or None,
                ndim=arguments.ndim,
            )
            print(f"Imported {count:,} rows. The table holds {len(buffer):,}.")
        else:
            count = export_rows(buffer, arguments.path, arguments.format)
            print(f"Exported {count:,} rows to {arguments.path!r}.")
