"""Offline datasets as runs of steps: Minari's, D4RL's, plain arrays, and our own exports."""

import json
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from rbclient._rows import arrays
from rbclient.integrations import _endings, _foreign, _records
from rbclient.integrations._arrays import Column, Written
from rbserver.errors import ArgumentError, FormatError, NewerFormat
from rbserver.table.dtypes import DTYPES
from rbserver.table.schema import Schema
from rbserver.values import show, suggest

VERSION = 1
MANIFEST = "__rbserver__"
_ENDS = "/"  # No array has this name.
_D4RL = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}
_WINDOWS_FLAGS = {f"{g}{n}" for g in ("", "next/") for n in ("done", "terminated", "truncated")}


class Dataset(NamedTuple):
    rows: int  # At most.
    chunks: Iterator[tuple[Any, int, bool]]  # Steps, their number, and whether a stream ends there.
    schema: Schema | None = None
    linked: bool = True  # Whether its rows are steps in time.


def _map(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(change, part) for key, part in tree.items()}
    return tuple(_map(change, part) for part in tree) if isinstance(tree, tuple) else change(tree)


def minari(folder: Path) -> Dataset:
    """`folder` is the dataset's "data"."""
    library = arrays.require("minari", 'install rbserver with its "datasets" extra')
    stated = json.loads((folder / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= set(stated):
        raise FormatError(
            "This Minari dataset does not state its spaces, and Minari would run the code that it "
            "names to find them. Save it again with a newer Minari."
        )
    for file in [*folder.glob("*.hdf5"), *folder.glob("0/part-0.*")]:
        _foreign.refuse_pointer(file)
    try:
        dataset = library.MinariDataset(folder)
    except ImportError as error:
        raise ArgumentError(f"Minari needs another package for this dataset: {error}") from None
    described = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = [int(episode["total_steps"]) for episode in described]
    if sum(lengths) != stated["total_steps"]:
        raise FormatError(
            f"This Minari dataset states {stated['total_steps']:,} steps, but its episodes have "
            f"{sum(lengths):,}. Download it again."
        )

    def check(episode: Any, length: int) -> None:
        if len(episode.rewards) != length:
            raise FormatError(
                f"Minari gives {len(episode.rewards):,} of the {length:,} steps of episode "
                f"{episode.id}. Before 0.6 it splits long Arrow and Parquet episodes: upgrade it. "
                "Otherwise, download the dataset again."
            )

    if lengths:  # Before any row is written.
        check(dataset[int(np.argmax(lengths))], max(lengths))

    def chunks() -> Iterator[tuple[Any, int, bool]]:
        for episode, length in zip(dataset.iterate_episodes(), lengths, strict=True):
            check(episode, length)
            steps = {
                "obs": _map(lambda column: column[:-1], episode.observations),
                "action": episode.actions,
                "reward": np.asarray(episode.rewards, np.float32),
                "next_obs": _map(lambda column: column[1:], episode.observations),
                "terminated": np.asarray(episode.terminations, bool),
                "truncated": np.asarray(episode.truncations, bool),
            }
            yield (
                steps,
                len(steps["reward"]),
                not (steps["terminated"][-1:] | steps["truncated"][-1:]).any(),
            )

    return Dataset(sum(lengths), chunks())


def of_arrays(
    everything: dict[str, Column], keys: object, end_key: str | list[str] | EllipsisType | None
) -> Dataset:
    if MANIFEST in everything:
        if keys is not None or end_key is not ...:
            raise ArgumentError("An export knows its fields and ends. Leave out keys and end_key.")
        return _exported(everything)
    columns = everything if keys is None else _chosen(everything, keys)
    _foreign.refuse_groups(columns)
    is_d4rl = {"observations", "actions", "rewards", "terminals"} <= set(map(_root, columns))
    if is_d4rl and keys is None:
        columns = {name: own for name, own in columns.items() if _root(name) in _D4RL.values()}
    elif keys is None:  # Those that have an item for each episode are no field.
        marks = _endings.found_in(columns, -1) if end_key is ... else []
        marks += [] if end_key in (..., None) else _endings.named(end_key, columns)
        longest = max((own.shape[:1] for own in columns.values()), default=())
        columns = {n: c for n, c in columns.items() if n not in marks or c.shape[:1] == longest}
    rows = _length(columns)
    if end_key is ...:
        names = _endings.found_in(everything, rows)
    else:
        names = [] if end_key is None else _endings.named(end_key, everything)
    ends = _endings.last_steps(everything, names, rows)
    jumps_show = (
        is_d4rl and "next_observations" in map(_root, columns) and "timeouts" not in columns
    )
    if end_key is ... and rows > 1 and not (ends.any() or jumps_show):
        warnings.warn(
            "The file marks no episode's end, so its rows are taken for one episode. Name the "
            "array that does with end_key=, or pass end_key=None if that is right.",
            stacklevel=3,
        )
    if is_d4rl:
        for name in columns.keys() & {"terminals", "timeouts"}:
            if not _endings.is_per_row(columns[name], rows):
                raise FormatError(
                    f"{show(name)} has shape {columns[name].shape}, and a step needs one flag. If "
                    "the arrays have an axis of envs, save one env's steps after another's."
                )
        return Dataset(rows, _transitions(_trees(columns, [rows]), ends))
    # Windows find these flags by themselves, or are told to run across them.
    seen = [name for name in names if name in columns and name in _WINDOWS_FLAGS]
    cuts = np.flatnonzero(ends & ~_endings.last_steps(columns, seen, rows)) + 1
    return Dataset(rows, _trees(columns, [*cuts.tolist(), rows]))


def _root(name: str) -> str:
    return name.split("/")[0]


def _chosen(columns: dict[str, Column], keys: object) -> dict[str, Column]:
    if not isinstance(keys, list) or not keys or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f'keys must be a list such as ["obs", "infos/qpos"], not {show(keys)}.')
    stems = {name: {name, *(name[:n] for n, c in enumerate(name) if c == "/")} for name in columns}
    for key in set(keys).difference(*stems.values()):
        raise ArgumentError(f"keys has {show(key)}, which names no array. {suggest(key, columns)}")
    wanted = set(keys)
    return {name: column for name, column in columns.items() if stems[name] & wanted}


def _length(columns: dict[str, Column]) -> int:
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


def _sizes(columns: dict[str, Column], ends: list[int]) -> Iterator[tuple[int, bool]]:
    """The sizes of chunks that stop at each of `ends`, and whether each does."""
    row_bytes = sum(math.prod(c.shape[1:]) * c.dtype.itemsize for c in columns.values())
    most, first = _records.rows_per_chunk(row_bytes), 0
    for end in ends:
        while first < end:
            size = min(most, end - first)
            first += size
            yield size, first == end


def _trees(columns: dict[str, Column], ends: list[int]) -> Iterator[tuple[Any, int, bool]]:
    readers = {name: column.reader() for name, column in columns.items()}
    for size, ended in _sizes(columns, ends):
        tree: dict[str, Any] = {}
        for name, read in readers.items():
            *groups, key = name.split("/")
            node = tree
            for group in groups:
                node = node.setdefault(group, {})
            node[key] = read(size)
        yield tree, size, ended


def _transitions(
    trees: Iterator[tuple[Any, int, bool]], ends: Any
) -> Iterator[tuple[Any, int, bool]]:
    held = None  # Steps that cannot be completed without those of the next chunk.
    for tree, count, _ in trees:
        steps = {ours: tree.pop(theirs) for ours, theirs in _D4RL.items() if theirs in tree}
        for name in tree.keys() & _D4RL.keys():
            raise FormatError(f"{show(name)} would stand beside {_D4RL[name]!r}. Leave it out.")
        reward = steps["reward"].astype(np.float32)
        steps["reward"] = reward.reshape(count) if reward.size == count else reward
        for flag in steps.keys() & {"terminated", "truncated"}:
            steps[flag] = steps[flag].reshape(count) != 0
        steps, ends = {**steps, **tree, _ENDS: ends[:count]}, ends[count:]
        steps = steps if held is None else _concatenate(held, steps)
        held = _map(lambda column: column[-2:], steps)
        rows = _completed(steps, max(len(steps["reward"]) - 2, 0))
        yield rows, len(rows["reward"]), False
    if held is not None:
        rows = _completed(held, len(held["reward"]))
        yield rows, len(rows["reward"]), False


def _differ(one: Any, two: Any) -> Any:
    """For each row."""
    if isinstance(one, dict):
        return np.any([_differ(one[key], two[key]) for key in one], 0)
    return ((one != two) & (one == one)).any(tuple(range(1, one.ndim)))


def _completed(steps: dict[str, Any], count: int) -> dict[str, Any]:
    """The first `count` steps, with all six keys."""
    steps, terminated = dict(steps), steps["terminated"]
    if "truncated" not in steps:
        steps["truncated"] = np.zeros_like(terminated)
        if "next_obs" in steps:  # An episode that was cut off shows as a jump.
            jumps = _differ(
                _map(lambda c: c[:-1], steps["next_obs"]), _map(lambda c: c[1:], steps["obs"])
            )
            steps["truncated"][:-1] = jumps & ~terminated[:-1]
    steps["truncated"] = steps["truncated"] | (steps.pop(_ENDS) & ~terminated)
    rows = _map(lambda c: c[:count], steps) if "next_obs" in steps else _with_next(steps, count)
    return {key: rows[key] for key in (*_D4RL, *rows)}


def _concatenate(one: Any, two: Any) -> Any:
    if isinstance(one, dict):
        return {key: _concatenate(one[key], two[key]) for key in one}
    return np.concatenate([one, two])


def _with_next(steps: dict[str, Any], count: int) -> dict[str, Any]:
    """The first `count` steps, each with the observation of the one after.

    A step that timed out has none, so it is left out, and the one before is marked as truncated.
    A terminal step repeats its own, which no learner uses.
    """
    terminated = steps["terminated"]
    lost = steps["truncated"] & ~terminated
    lost[-1] |= count == len(lost) and not terminated[-1]
    kept = np.flatnonzero(~lost[:count])
    following = np.where(terminated[kept], kept, kept + 1)
    rows = _map(lambda column: column[kept], steps)
    rows["next_obs"] = _map(lambda column: column[following], steps["obs"])
    rows["truncated"] |= lost[following]
    return dict(rows)


def _exported(columns: dict[str, Column]) -> Dataset:
    manifest = json.loads(columns[MANIFEST].reader()(columns[MANIFEST].shape[0]).tobytes())
    if manifest["version"] != VERSION:
        raise NewerFormat(
            f"The file has version {show(manifest['version'])}, which this release lacks. Upgrade "
            "rbserver."
        )
    schema = Schema.decode(json.dumps(manifest["schema"]).encode(), "The file's schema")
    named = {name: columns[name] for name in _names(schema)}
    ends = [*manifest["stream_ends"], _length(named)]
    if ends != sorted(ends):
        raise ValueError("its streams are out of order")

    def chunks() -> Iterator[tuple[Any, int, bool]]:
        readers = [column.reader() for column in named.values()]
        for size, ended in _sizes(named, ends):
            leaves = _records.leaves_of(schema, [read(size) for read in readers])
            yield schema.structure.build(leaves, None, None), size, ended

    return Dataset(ends[-1], chunks(), schema, manifest["linked"] is True)


def _names(schema: Schema) -> list[str]:
    """A table of plain transitions gets D4RL's names. Other keys are escaped to stay apart."""
    roots = {path[:1] for path in schema.paths}
    is_plain = all((key,) in roots and (name,) not in roots for key, name in _D4RL.items())

    def escaped(key: object) -> str:
        text = quote(str(key), safe=" ", errors="surrogatepass")
        return f"%%{text}" if text in ("", ".", "..", MANIFEST) else text

    names = [
        "/".join(
            escaped(_D4RL.get(str(key), key) if is_plain and not depth else key)
            for depth, key in enumerate(path)
        )
        or "row"
        for path in schema.paths
    ]
    if len(set(names)) < len(names):
        raise FormatError(
            "Two keys, such as 1 and '1', would have the same name in the file. Use dumps()."
        )
    return names


def columns_of(table: _records.Frozen, progress: Callable[[int], object]) -> Iterator[Written]:
    """One stream after another, so that each episode's steps stand together."""
    by_id = np.argsort(table.records["id"])
    is_linked = table.records["stream"][by_id] >= 0
    _, first, _ = _records.chains(table.followers(by_id))
    chain = np.where(is_linked, first, -1)
    order = by_id[np.argsort(chain, kind="stable")]
    manifest = {
        "version": VERSION,
        "schema": json.loads(table.schema.encode()),
        "linked": bool(is_linked.all()),
        "stream_ends": (np.flatnonzero(np.diff(np.sort(chain))) + 1).tolist(),
    }
    text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    yield MANIFEST, text.shape, text.dtype, [text]

    def chunks(place: int) -> Iterator[Any]:
        for rows in table.chunks(order):
            yield (chunk := table.column(place, rows))
            progress(chunk.nbytes)

    for place, (name, field) in enumerate(
        zip(_names(table.schema), table.schema.fields, strict=True)
    ):
        yield name, (len(order), *field.shape), DTYPES[field.dtype].numpy_type, chunks(place)
