"""Moving rows between a table and other programs' files."""

import argparse
import contextlib
import importlib
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, get_args

from rbclient._rows import arrays
from rbclient.buffer import ReplayBuffer, connect, require_buffer, sibling
from rbclient.integrations import _arrays, _datasets, _foreign, _records
from rbserver import values
from rbserver.errors import ArgumentError, Empty, FormatError, ReplayError, SchemaError
from rbserver.snapshots import transfer
from rbserver.table import system
from rbserver.table.schema import label
from rbserver.values import as_path

__all__ = ["export_rows", "import_rows"]

Format = Literal["npz", "hdf5", "torchrl", "torchrl-flat", "torchrl-nested", "torchrl-h5"]
_SUFFIXES: dict[str, Format] = {"": "torchrl", ".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5"}
_STREAM = [-(2**62)]  # An env id that the caller's own writes do not use.


def _torchrl(module: str) -> Any:
    arrays.require("torchrl", 'install rbserver with its "torchrl" extra')
    return importlib.import_module(f"rbclient.integrations.torchrl.{module}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with system.explained(f"read {str(path)!r}"):
            yield
    except ReplayError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        AssertionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(
            f"{str(path)!r} is damaged, or is no .npz, HDF5, Minari dataset or TorchRL checkpoint "
            f"({values.show(error)}). Check the path."
        ) from None


def import_rows(
    buffer: ReplayBuffer,
    path: str | os.PathLike[str],
    *,
    keys: list[str] | None = None,
    end_key: str | list[str] | EllipsisType | None = ...,
    ndim: int | None = None,
) -> int:
    """Add the rows of a Minari dataset's folder, an HDF5 file or an .npz; return their number.

    The folder of a TorchRL checkpoint replaces the table's rows instead, as `loads` does, and
    `ndim` is its storage's. Of HDF5 or .npz, `keys` are the arrays or groups to take, and `end_key`
    marks where episodes end: by default it is found by name, and None means nowhere.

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

    with _reading(source):
        if (source / "buffer_metadata.json").exists():
            only("a TorchRL checkpoint", "ndim")
            ndim = None if ndim is None else values.whole("ndim", ndim, 1, 2)
            _torchrl("_loading").Checkpoint(source, ndim=ndim).load_into(buffer)
            return len(buffer)
        if not source.is_dir():
            _foreign.refuse_file(source)
            only("a file of arrays", "keys", "end_key")
            with _arrays.opened(source) as columns:
                return _append(buffer, _datasets.of_arrays(columns, keys, end_key), source)
        _foreign.refuse_folder(source)
        for folder in (source / "data", source):
            if (folder / "metadata.json").exists():
                only("a Minari dataset")
                return _append(buffer, _datasets.minari(folder), source)
    raise FormatError(
        f"The folder {str(source)!r} is no Minari dataset or TorchRL checkpoint. Check the path."
    )


def _append(buffer: ReplayBuffer, dataset: _datasets.Dataset, source: Path) -> int:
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
            with _reading(source):
                for steps, count, ends in dataset.chunks:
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

    By default, the suffix .npz, .h5 or .hdf5 chooses the format, and a path with none is the folder
    of a TorchRL checkpoint.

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
            write = _arrays.write_npz if format == "npz" else _arrays.write_hdf5
            size = len(table.records) * table.schema.row_bytes
            try:
                with transfer.progress_bar("Exporting", size) as progress:
                    write(partial, _datasets.columns_of(table, progress))
                system.sync_file(partial)
                partial.replace(target)
                for changed in (target, *made):
                    system.sync_folder(changed.parent)
            finally:
                partial.unlink(missing_ok=True)
            return len(table.records)


def _is_export(path: Path) -> bool:
    with contextlib.suppress(FormatError, OSError), _reading(path), _arrays.opened(path) as columns:
        return _datasets.MANIFEST in columns
    return False


def _command(arguments: argparse.Namespace) -> None:
    """`rbserver import` and `export`, which find this through an entry point."""
    with connect(
        arguments.address, arguments.table, key=arguments.key, output="numpy", timeout=10
    ) as buffer:
        if arguments.action == "import":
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
