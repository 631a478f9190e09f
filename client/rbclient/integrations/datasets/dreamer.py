"""Dreamer's and DrQ's files, which store each reward beside the observation that it came with."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rbclient.integrations.datasets import base, containers, episodes, foreign
from rbclient.integrations.datasets.base import Chunk, Column, Columns, Dataset, root
from rbclient.integrations.datasets.episodes import Episode
from rbserver.errors import FormatError
from rbserver.snapshots import transfer

#: The time, the chunk's id, its successor's, and its length.
CHUNK = re.compile(r"\d{8}T\d{6}\w*-(\w+)-(\w+)-(\d+)\.npz")
_COUNTED = re.compile(r".+[-_].+[-_](\d+)")
_MARKS = ("is_first", "is_last", "is_terminal")
_NOT_SEEN = re.compile(r"log(prob|[_/].*)|(dyn|enc|dec)/.*|deter|stoch|stepid|id|reset")


def holds(columns: Columns) -> bool:
    """Whether it has their names, which RLDS also uses, for steps that are aligned otherwise."""
    lengths = {column.shape[0] for column in columns.values() if column.shape}
    is_marked = bool({"discount", "is_first"} & columns.keys())
    has_next = any(root(episodes.our_name(name)) == "next_obs" for name in columns)
    return (
        is_marked and {"action", "reward"} <= columns.keys() and len(lengths) == 1 and not has_next
    )


def signs(file: Path, columns: Columns) -> tuple[bool, bool, bool]:
    """Whether the name shows a dummy at the start, and whether the start and the end are blank.

    DrQ's and DreamerV2's names end in the number of steps, and others' in that of the items.
    """
    action, reward = (np.nan_to_num(columns[name].whole()) for name in ("action", "reward"))
    starts_blank = not (action[:1].any() or reward[:1].any())
    named = _COUNTED.fullmatch(file.stem)
    is_named = bool(named and len(action) - int(named[1]) in (1, 0 if starts_blank else 1))
    return is_named, starts_blank, not action[-1:].any()


def _seen(columns: Columns, keys: object) -> Columns:
    """The arrays that belong to a state. If none is called the observation, they all are it."""
    names = [
        name
        for name in base.chosen(columns, keys)
        if name not in ("action", "reward", "discount", *_MARKS)
        and columns[name].shape
        and not (keys is None and _NOT_SEEN.fullmatch(name))
    ]
    if any(root(episodes.our_name(name)) == "obs" for name in columns):
        return {episodes.our_name(name): columns[name] for name in names}
    return {f"obs/{name}": columns[name] for name in names}


def episode(file: Path, columns: Columns, keys: object) -> Episode:
    """One whose first action and reward are dummies."""
    size = columns["action"].shape[0]
    marks = [name for name in _MARKS if name in columns]
    episodes.require_one(repr(str(file)), columns, marks, size)
    arrays = _seen(columns, keys)
    asked = [] if keys is None else base.chosen(columns, keys)
    for name in "action", "reward", *{"discount"}.intersection(asked):
        arrays[name] = columns[name].part(min(size, 1), size)
    if "is_terminal" in columns:
        arrays["terminated"] = Column.of(columns["is_terminal"].whole()[1:])
    elif "discount" in columns:
        arrays["terminated"] = Column.of(columns["discount"].whole()[1:] == 0)
    return episodes.of_steps(file, "", arrays, None)


def read_chunks(files: list[Path], keys: object) -> Dataset:
    """DreamerV3's replay folder. An action stands beside the observation that it answers."""
    chains, rows, first = _chains(files), 0, None
    with transfer.progress_bar("Checking", sum(map(len, chains)), " files") as progress:
        for chain in chains:
            marks = []
            for chunk in _opened(chain, keys):
                episodes.require_alike(first := first or chunk, chunk)
                with foreign.reading(chunk.file):
                    marks.append([chunk.columns[name].whole() for name in _MARKS[:2]])
                progress(1)
            rows += int(_joined(*np.concatenate(marks, 1)).sum())
    return Dataset(rows, (chunk for chain in chains for chunk in _steps(chain, keys)))


def _chains(files: list[Path]) -> list[list[tuple[Path, int]]]:
    """Each env's chunks in order, with their lengths. Of one saved twice, the longer counts."""
    found: dict[str, tuple[int, str, Path]] = {}
    for file in files:
        if match := CHUNK.fullmatch(file.name):
            own = int(match[3]), match[2], file
            found[match[1]] = max(own, found.get(match[1], own))
    following = {successor for _, successor, _ in found.values()}
    chains: list[list[tuple[Path, int]]] = []
    for name in sorted(found, key=lambda name: name in following):
        chains += [[]] if name in found else []
        while name in found:
            size, name, file = found.pop(name)
            chains[-1].append((file, size))
    return chains


def _opened(chain: list[tuple[Path, int]], keys: object) -> Iterator[Episode]:
    for file, size in chain:
        with foreign.reading(file):
            foreign.refuse_file(file)
            with containers.opened(file) as columns:
                for name in {"action", "reward", *_MARKS} - columns.keys():
                    raise FormatError(
                        f"{str(file)!r} is named as DreamerV3's chunks are, but has no {name!r}. "
                        "Read it yourself, and call extend()."
                    )
                arrays = _seen(columns, keys) | {"action": columns["action"]}
                arrays["reward"] = episodes.as_reward(columns["reward"])
                arrays |= {name: columns[name].mapped(_as_flags, (), bool) for name in _MARKS}
                if base.length(arrays) < size:  # Older releases save a chunk's unused room too.
                    raise ValueError(f"its name promises {size} steps")
                yield Episode(file, "", size, {n: own.part(0, size) for n, own in arrays.items()})


def _as_flags(rows: Any) -> Any:
    return rows.reshape(len(rows)) != 0


def _joined(is_first: Any, is_last: Any) -> Any:
    """For each item but the last, whether the one after is of its episode."""
    return ~is_last[:-1] & ~is_first[1:]


def _steps(chain: list[tuple[Path, int]], keys: object) -> Iterator[Chunk]:
    held: dict[str, Any] = {}
    for chunk in _opened(chain, keys):
        with foreign.reading(chunk.file):
            readers = {name: column.reader() for name, column in chunk.columns.items()}
            for size, _ in base.sizes(chunk.columns, [chunk.steps]):
                items = {name: take(size) for name, take in readers.items()}
                items |= {name: np.concatenate([last, items[name]]) for name, last in held.items()}
                held = {name: rows[-1:] for name, rows in items.items()}
                joined = _joined(items["is_first"], items["is_last"])
                for gap, stop in pairwise([-1, *np.flatnonzero(~joined).tolist(), len(joined)]):
                    yield _between(items, gap + 1, stop), stop - gap - 1, stop < len(joined)
    yield None, 0, True


def _between(items: dict[str, Any], first: int, stop: int) -> Any:
    now, then = slice(first, stop), slice(first + 1, stop + 1)
    leaves = {name: rows[now] for name, rows in items.items() if name not in _MARKS}
    leaves |= {f"next_{n}": items[n][then] for n in leaves if n not in ("action", "reward")}
    leaves["reward"], leaves["terminated"] = items["reward"][then], items["is_terminal"][then]
    leaves["truncated"] = items["is_last"][then] & ~leaves["terminated"]
    return episodes.in_key_order(leaves)
