"""Files whose arrays run through all episodes: D4RL's, and plain ones."""

import warnings
from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import numpy as np

from rbclient.integrations.datasets import endings
from rbclient.integrations.datasets.base import (
    Chunk,
    Columns,
    Dataset,
    chosen,
    length,
    map_tree,
    root,
    text_bytes,
    trees,
)
from rbserver.errors import FormatError
from rbserver.values import show

_ENDS = "/"  # No array has this name.
D4RL = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}
_WINDOWS_FLAGS = {f"{g}{n}" for g in ("", "next/") for n in ("done", "terminated", "truncated")}


def read(
    everything: Columns, keys: object, end_key: str | list[str] | EllipsisType | None
) -> Dataset:
    columns = {name: everything[name] for name in chosen(everything, keys)}
    is_d4rl = {"observations", "actions", "rewards", "terminals"} <= set(map(root, columns))
    if is_d4rl and keys is None:
        columns = {name: own for name, own in columns.items() if root(name) in D4RL.values()}
    elif keys is None:  # Those that have an item for each episode are no field.
        marks = endings.found_in(columns, -1) if end_key is ... else []
        marks += [] if end_key in (..., None) else endings.named(end_key, columns)
        longest = max((own.shape[:1] for own in columns.values()), default=())
        columns = {n: c for n, c in columns.items() if n not in marks or c.shape[:1] == longest}
    rows = length(columns)
    if end_key is ...:
        names = endings.found_in(everything, rows)
    else:
        names = [] if end_key is None else endings.named(end_key, everything)
    ends = endings.last_steps(everything, names, rows)
    jumps_show = is_d4rl and "next_observations" in map(root, columns) and "timeouts" not in columns
    if end_key is ... and rows > 1 and not (ends.any() or jumps_show):
        warnings.warn(
            "The file marks no episode's end, so its rows are taken for one episode. Name the "
            "array that does with end_key=, or pass end_key=None if that is right.",
            stacklevel=4,
        )
    if is_d4rl:
        for name in columns.keys() & {"terminals", "timeouts"}:
            if not endings.is_per_row(columns[name], rows):
                raise FormatError(
                    f"{show(name)} has shape {columns[name].shape}, and a step needs one flag. If "
                    "the arrays have an axis of envs, save one env's steps after another's."
                )
        return Dataset(rows, _transitions(trees(columns, [rows]), ends))
    # Windows find these flags by themselves, or are told to run across them.
    seen = [name for name in names if name in columns and name in _WINDOWS_FLAGS]
    cuts = np.flatnonzero(ends & ~endings.last_steps(columns, seen, rows)) + 1
    return Dataset(rows, trees(columns, [*cuts.tolist(), rows]), text_bytes=text_bytes(columns))


def _transitions(trees: Iterator[Chunk], ends: Any) -> Iterator[Chunk]:
    held = None  # Steps that cannot be completed without those of the next chunk.
    for tree, count, _ in trees:
        steps = {ours: tree.pop(theirs) for ours, theirs in D4RL.items() if theirs in tree}
        for name in tree.keys() & D4RL.keys():
            raise FormatError(f"{show(name)} would stand beside {D4RL[name]!r}. Leave it out.")
        reward = steps["reward"].astype(np.float32)
        steps["reward"] = reward.reshape(count) if reward.size == count else reward
        for flag in steps.keys() & {"terminated", "truncated"}:
            steps[flag] = steps[flag].reshape(count) != 0
        steps, ends = {**steps, **tree, _ENDS: ends[:count]}, ends[count:]
        steps = steps if held is None else _concatenate(held, steps)
        held = map_tree(lambda column: column[-2:], steps)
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
                map_tree(lambda c: c[:-1], steps["next_obs"]),
                map_tree(lambda c: c[1:], steps["obs"]),
            )
            steps["truncated"][:-1] = jumps & ~terminated[:-1]
    steps["truncated"] = steps["truncated"] | (steps.pop(_ENDS) & ~terminated)
    rows = map_tree(lambda c: c[:count], steps) if "next_obs" in steps else _with_next(steps, count)
    return {key: rows[key] for key in (*D4RL, *rows)}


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
    rows = map_tree(lambda column: column[kept], steps)
    rows["next_obs"] = map_tree(lambda column: column[following], steps["obs"])
    rows["truncated"] |= lost[following]
    return dict(rows)
