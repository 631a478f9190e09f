"""Offline datasets as runs of steps: Minari's, D4RL's, plain arrays, and our own exports."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from rbclient import arrays
from rbclient.integrations import _records
from rbclient.integrations._arrays import Column, Written
from rbserver.errors import FormatError, NewerFormat
from rbserver.table.dtypes import DTYPES
from rbserver.table.schema import Schema
from rbserver.values import show

VERSION = 1
MANIFEST = "__rbserver__"
_D4RL = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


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
    if not {"observation_space", "action_space"} <= set(
        json.loads((folder / "metadata.json").read_bytes())
    ):
        raise FormatError(
            "This Minari dataset does not state its spaces, and Minari would run the code that it "
            "names to find them. Save it again with a newer Minari."
        )
    dataset = library.MinariDataset(folder)

    def chunks() -> Iterator[tuple[Any, int, bool]]:
        for episode in dataset.iterate_episodes():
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

    return Dataset(int(dataset.total_steps), chunks())


def of_arrays(columns: dict[str, Column]) -> Dataset:
    if MANIFEST in columns:
        return _exported(columns)
    roots = {name.split("/")[0] for name in columns}
    if not {"observations", "actions", "rewards", "terminals"} <= roots:
        return Dataset(_length(columns), ((*part, False) for part in _trees(columns)))
    wanted = {
        name: column for name, column in columns.items() if name.split("/")[0] in _D4RL.values()
    }
    return Dataset(_length(wanted), _transitions(_trees(wanted)))


def _length(columns: dict[str, Column]) -> int:
    if not columns:
        raise FormatError("The file holds no array. Check the path.")
    (first, column), *_ = columns.items()
    for name, other in columns.items():
        if not other.shape or other.shape[0] != column.shape[0]:
            raise FormatError(
                f"The array {show(name)} has shape {other.shape}, and {show(first)} has "
                f"{column.shape}. Each needs one item for each row."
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


def _trees(columns: dict[str, Column]) -> Iterator[tuple[dict[str, Any], int]]:
    for size, _ in _sizes(columns, [_length(columns)]):
        tree: dict[str, Any] = {}
        for name, column in columns.items():
            *groups, key = name.split("/")
            node = tree
            for group in groups:
                node = node.setdefault(group, {})
            node[key] = column.read(size)
        yield tree, size


def _transitions(trees: Iterator[tuple[dict[str, Any], int]]) -> Iterator[tuple[Any, int, bool]]:
    held = None  # Steps that cannot be completed without those of the next chunk.
    for tree, count in trees:
        steps = {ours: tree[theirs] for ours, theirs in _D4RL.items() if theirs in tree}
        steps["reward"] = steps["reward"].reshape(count).astype(np.float32)
        for flag in steps.keys() & {"terminated", "truncated"}:
            steps[flag] = steps[flag].reshape(count) != 0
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
    if "next_obs" not in steps:
        return _with_next(steps, count)
    return {key: _map(lambda column: column[:count], steps[key]) for key in _D4RL}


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
    return {key: rows[key] for key in _D4RL}


def _exported(columns: dict[str, Column]) -> Dataset:
    manifest = json.loads(columns[MANIFEST].read(columns[MANIFEST].shape[0]).tobytes())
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
        for size, ended in _sizes(named, ends):
            leaves = _records.leaves_of(schema, [column.read(size) for column in named.values()])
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
        yield name, (len(order), *field.shape), DTYPES[field.dtype].carrier, chunks(place)
