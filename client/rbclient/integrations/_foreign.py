"""Naming the sound files that are not read, so that none is called damaged."""

import re
from collections.abc import Iterable
from pathlib import Path

from rbserver.errors import FormatError
from rbserver.snapshots.format import MAGIC
from rbserver.snapshots.numbering import FILE
from rbserver.values import show

_CONVERT = "Save its arrays as .npz or HDF5, or read it yourself and call extend()."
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
    rb"PAR1": ("a Parquet file", _CONVERT),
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
    "meta/info.json": ("a LeRobot dataset", _CONVERT),
    "dataset_info.json": ("an RLDS or Hugging Face dataset", _CONVERT),
    ".zgroup": ("a Zarr store", _CONVERT),
    "zarr.json": ("a Zarr store", _CONVERT),
}
_EPISODE = re.compile(r"(?i)(demo|ep|episode|traj|trajectory|rollout)[_-]?\d+")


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
    for name, kind in () if start.startswith((b"PK", b"\x89HDF")) else _BY_NAME.items():
        if re.fullmatch(name, path.name):
            raise _refusal(path, *kind)


def refuse_folder(path: Path) -> None:
    for member, kind in _BY_MEMBER.items():
        if (path / member).exists():
            raise _refusal(path, *kind)


def refuse_groups(names: Iterable[str]) -> None:
    """As columns, such episodes would stand side by side in each row."""
    groups = set()
    for parts in (name.split("/") for name in names):
        depths = [depth for depth, part in enumerate(parts[:-1]) if _EPISODE.fullmatch(part)]
        top = int(parts[0] == "data")
        depths += [top] if parts[top:-1] and parts[top].isdigit() else []
        groups |= {"/".join(parts[: depth + 1]) for depth in depths[:1]}
    if len(groups) > 1:
        first, second, *_ = sorted(groups)
        raise FormatError(
            f"The file keeps each episode in a group of its own ({show(first)}, {show(second)}), "
            "as robomimic's do, and that layout is not read. Extend the table by each group "
            "yourself. If it is Minari's, give the dataset's folder."
        )
