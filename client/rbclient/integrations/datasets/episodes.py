"""Datasets that keep each episode's arrays apart, in a file or a group of its own."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbclient.integrations.datasets import base, endings, foreign
from rbclient.integrations.datasets.base import Chunk, Column, Columns, Dataset, root
from rbserver.errors import FormatError
from rbserver.snapshots import transfer
from rbserver.values import show

_SPELLINGS = {
    "obs": ("obs", "observation", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "next_observation", "next_observations"),
}
_OURS = {theirs: ours for ours, spellings in _SPELLINGS.items() for theirs in spellings}
_TERMINATED = {"terminal", "terminals", "terminated", "termination", "terminations", "is_terminal"}
_TRUNCATED = {"timeouts", "time_outs", "truncated", "truncation", "truncations"}
_DONE = {"done", "dones"}
_FLAGS = _TERMINATED | _TRUNCATED | _DONE
_ORDER = {key: place for place, key in enumerate((*_SPELLINGS, "terminated", "truncated"))}
_CHOOSE = "Choose the arrays to import with keys=, or --keys."


class Episode(NamedTuple):
    """Each column has an item for each step, or one more, and then also gives a `next_` key."""

    file: Path
    group: str
    steps: int
    columns: Columns


def place_of(file: Path, group: str) -> str:
    return f"{show(group)} of {str(file)!r}" if group else repr(str(file))


def by_number(name: str) -> list[Any]:
    """A sort key that puts "demo_2" before "demo_10"."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def our_name(name: str) -> str:
    return _OURS.get(root(name), root(name)) + name[len(root(name)) :]


def as_reward(column: Column) -> Column:
    item = () if math.prod(column.shape[1:]) == 1 else column.shape[1:]
    return column.mapped(lambda rows: rows.astype("f4").reshape(len(rows), *item), item, "f4")


def in_key_order(leaves: dict[str, Any]) -> dict[str, Any]:
    """Nested, with the keys that all importers share first."""
    return base.nested(dict(sorted(leaves.items(), key=lambda pair: _ORDER.get(root(pair[0]), 9))))


def of_steps(file: Path, group: str, arrays: Columns, keys: object) -> Episode:
    """An episode in which each action and reward follow the observation at their own place."""
    place = place_of(file, group)
    arrays = {name: column for name, column in arrays.items() if column.shape}
    names = [name for name in base.chosen(arrays, keys) if name not in _FLAGS]
    columns = {our_name(name): arrays[name] for name in names}
    if not names or len(columns) < len(names):
        problem = "two arrays that mean the same, as 'obs' and 'observations' do"
        raise FormatError(f"{place} holds {problem if names else 'no array of steps'}. {_CHOOSE}")
    counted = [n for key in ("action", "reward") for n in arrays if root(our_name(n)) == key]
    steps = arrays[(counted or names)[0]].shape[0]
    roots = set(map(root, columns))
    for name in names:
        key = root(our_name(name))
        has_next = counted and not (key in ("action", "reward") or {f"next_{key}"} & roots)
        if not 0 <= arrays[name].shape[0] - steps <= bool(has_next and key != "next_obs"):
            raise FormatError(
                f"{place} has {steps:,} steps, and {show(name)} has shape {arrays[name].shape}. "
                f"An array needs an item for each step, and observations may have one more. "
                f"{_CHOOSE}"
            )
    if "reward" in columns:
        columns["reward"] = as_reward(columns["reward"])

    def any_of(spellings: set[str]) -> Any:
        flags = np.zeros(steps, bool)
        for name in spellings & arrays.keys():
            if not endings.is_per_row(arrays[name], steps):
                raise FormatError(
                    f"{place} has {steps:,} steps, and {show(name)} has shape "
                    f"{arrays[name].shape}. Save it with one flag for each step."
                )
            flags |= arrays[name].whole().reshape(steps) != 0
        return flags

    terminated, truncated, done = any_of(_TERMINATED), any_of(_TRUNCATED), any_of(_DONE)
    if _TERMINATED & arrays.keys():
        truncated |= done & ~terminated
    else:
        terminated = done & ~truncated
    truncated[-1:] |= ~terminated[-1:]
    # Some recorders go on in a group after a success. In a file, that would be a second episode.
    may_go_on = group or all(column.shape[0] == steps for column in columns.values())
    marks = [n for n in endings.found_in(arrays, steps) if not (may_go_on and n in _FLAGS)]
    require_one(place, arrays, marks, steps)
    flags = {"terminated": Column.of(terminated), "truncated": Column.of(truncated)}
    return Episode(file, group, steps, columns | flags)


def require_one(place: str, arrays: Columns, marks: list[str], steps: int) -> None:
    for name in marks:
        if endings.last_steps(arrays, [name], steps)[:-1].any():
            raise FormatError(
                f"{place} holds several episodes, by its {show(name)}, where one is expected. "
                "Import such files one at a time."
            )


def require_alike(one: Episode, other: Episode) -> None:
    def described(episode: Episode, name: str) -> str:
        if (column := episode.columns.get(name)) is None:
            return "absent"
        kind = "text" if column.dtype.kind == "U" else "numbers"
        more = ", with one more than its steps" * (column.shape[0] > episode.steps)
        return f"{kind} of shape {column.shape[1:]}{more}"

    for name in one.columns | other.columns:
        if described(one, name) != described(other, name):
            raise FormatError(
                f"{place_of(*one[:2])} has {show(name)} as {described(one, name)}, and "
                f"{place_of(*other[:2])} as {described(other, name)}. {_CHOOSE}"
            )


def read(episodes: Callable[[], Iterator[Episode]], count: int) -> Dataset:
    """`episodes` is gone through twice, so that all are checked before a row is written."""
    rows, first = 0, None
    dtypes: dict[str, Any] = {}
    text_bytes: dict[Any, int] = {}
    with transfer.progress_bar("Checking", count, " episodes") as progress:
        for episode in episodes():
            progress(1)
            if not episode.steps:
                continue
            require_alike(first := first or episode, episode)
            rows += episode.steps
            for name, column in episode.columns.items():
                if column.dtype.kind not in "biufcU":
                    raise FormatError(
                        f"{place_of(*episode[:2])} has {show(name)} as {column.dtype}. Only "
                        f"numbers and text are read, and nothing pickled. {_CHOOSE}"
                    )
                if column.dtype.kind != "U":
                    dtypes[name] = np.promote_types(dtypes.get(name, column.dtype), column.dtype)
            with foreign.reading(episode.file):
                for (key, *rest), size in base.text_bytes(episode.columns).items():
                    for path in (key, *rest), (f"next_{key}", *rest):
                        text_bytes[path] = max(size, text_bytes.get(path, 0))
    chunks = (chunk for episode in episodes() for chunk in _chunks(episode, dtypes))
    return Dataset(rows, chunks, text_bytes=text_bytes)


def _widened(rows: Any, dtype: Any, episode: Episode, name: str) -> Any:
    wide = rows.astype(dtype, copy=False)
    is_rounded = rows.dtype.kind in "iu" and wide.dtype.kind in "fc"
    if is_rounded and (wide.real.astype(object) != rows.astype(object)).any():
        raise FormatError(
            f"{place_of(*episode[:2])} has {show(name)} as {rows.dtype}, and other episodes as a "
            "type that cannot hold its values. Give it one dtype in all of them."
        )
    return wide


def _chunks(episode: Episode, dtypes: dict[str, Any]) -> Iterator[Chunk]:
    if not episode.steps:
        return
    with foreign.reading(episode.file):
        readers = {name: column.reader() for name, column in episode.columns.items()}
        longer = [n for n, column in episode.columns.items() if column.shape[0] > episode.steps]
        held = {name: readers[name](1) for name in longer}
        for size, ended in base.sizes(episode.columns, [episode.steps]):
            leaves = {}
            for name, take in readers.items():
                rows = np.concatenate([held[name], take(size)]) if name in held else take(size)
                rows = _widened(rows, dtypes.get(name, rows.dtype), episode, name)
                leaves[name] = rows[:size]
                if name in held:
                    leaves[f"next_{name}"], held[name] = rows[1:], rows[-1:]
            yield in_key_order(leaves), size, ended
