"""Naming what is not read: other kinds of file, damaged ones, and paths that lead outside."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from rbserver.errors import FormatError, ReplayError
from rbserver.snapshots.format import MAGIC
from rbserver.snapshots.numbering import FILE
from rbserver.table import system
from rbserver.values import show

_CONVERT = "Save its arrays as .npz, HDF5 or Parquet, or read it yourself and call extend()."
_SNAPSHOT = "an rbserver snapshot", "Use loads() or `rbserver load`, on its folder."
_POINTERS = {
    rb"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull`."),
    rb"/annex/objects/": ("a git-annex pointer, not the data", "Run `git annex get`."),
    rb"(?i)\s*<(!doctype html|html)": ("a web page, not the data", "Download it again."),
}
_BY_START = {
    **_POINTERS,
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh|\xfd7zXZ": ("compressed", "Unpack it first."),
    rb"(?s).{257}ustar": ("a tar archive", "Unpack it first."),
    rb"ARROW1|\xff\xff\xff\xff": ("an Arrow file", _CONVERT),
    rb"\x93NUMPY": ("a single .npy array", "Save the arrays together, with numpy.savez."),
    rb"\x80[\x02-\x05]": ("a pickle, which is never read", _CONVERT),
    rb"(?s)PK\x03\x04.{26}[^/]*/data\.pkl": (
        "a pickle of torch.save, which is never read",
        _CONVERT,
    ),
    rb"(?s).{4}\0\0\0\0\{\"": ("a safetensors file", _CONVERT),
    rb"\x89MCAP|#ROSBAG": ("a ROS recording", _CONVERT),
    rb"SQLite format": ("an SQLite database", _CONVERT),
    MAGIC: _SNAPSHOT,
}
_BY_NAME = {
    r".*\.tfrecords?(-.*)?": ("a TFRecord file", _CONVERT),
    r".*\.(csv|tsv|json|jsonl)": ("a text table", _CONVERT),
}
_BY_MEMBER = {
    FILE: _SNAPSHOT,
    "meta_data/info.json": ("a LeRobot dataset of version 1", "Convert it with LeRobot."),
    "dataset_info.json": ("an RLDS or Hugging Face dataset", _CONVERT),
    ".zgroup": ("a Zarr store", _CONVERT),
    "zarr.json": ("a Zarr store", _CONVERT),
}


def _refusal(path: Path, what: str, advice: str) -> FormatError:
    return FormatError(f"{str(path)!r} is {what}. {advice}")


def _refuse_start(path: Path, kinds: dict[bytes, tuple[str, str]]) -> bytes:
    with path.open("rb") as file:
        start = file.read(512)
    for pattern, kind in kinds.items():
        if re.match(pattern, start):
            raise _refusal(path, *kind)
    return start


def refuse_pointer(path: Path) -> None:
    _refuse_start(path, _POINTERS)


def refuse_file(path: Path) -> None:
    start = _refuse_start(path, _BY_START)
    for name, kind in () if start.startswith((b"PK", b"\x89HDF", b"PAR1")) else _BY_NAME.items():
        if re.fullmatch(name, path.name):
            raise _refusal(path, *kind)


def refuse_folder(path: Path) -> None:
    for member, kind in _BY_MEMBER.items():
        if (path / member).exists():
            raise _refusal(path, *kind)


def inside(folder: Path, named: str) -> Path:
    """The file that a dataset names. It may be a symbolic link, as in Hugging Face's cache."""
    top = os.path.abspath(folder)
    path = Path(os.path.normpath(os.path.join(top, named)))
    if not path.is_relative_to(top):
        raise FormatError(
            f"The dataset names {show(named)}, which is outside its folder {top!r}. Move that "
            "file into the folder, and correct the name."
        )
    path = folder / path.relative_to(top)
    if not path.is_file():
        raise FormatError(f"The dataset lacks its file {str(path)!r}. Download the rest of it.")
    refuse_pointer(path)
    return path


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises for a bad file into an error of ours."""
    try:
        with system.explained(f"read {str(path)!r}"):
            yield
    except ReplayError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        EOFError,
        AssertionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(
            f"{str(path)!r} is damaged, or is no .npz, HDF5, Parquet, dataset or TorchRL "
            f"checkpoint ({show(error)}). Check the path, or download it again."
        ) from None
