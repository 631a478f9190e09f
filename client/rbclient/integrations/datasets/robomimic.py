"""Files with a group for each episode, such as robomimic's `data/demo_N`."""

import re
from collections.abc import Iterator
from pathlib import Path

from rbclient.integrations.datasets import base, episodes
from rbclient.integrations.datasets.base import Columns, Dataset
from rbserver.errors import ArgumentError, FormatError
from rbserver.values import show, suggest

_GROUP = re.compile(
    r"(?is)((?:data/)?\d+|(?:.*?/)??(?:demo|ep|episode|traj|trajectory|rollout)[_-]?\d+)/(.+)"
)


def groups(columns: Columns) -> dict[str, Columns]:
    """Each episode's arrays, in the order of their numbers; or none, for another layout."""
    found: dict[str, Columns] = {}
    for name, column in columns.items():
        if match := _GROUP.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = column
    if len(found) == 1 and not min(found).startswith("data/demo_"):
        return {}
    return {group: found[group] for group in sorted(found, key=episodes.by_number)}


def holds(columns: Columns, keys: object) -> bool:
    """Keys that start at the top of the file take its arrays as those of any other."""
    found = groups(columns)
    if not found or keys is None:
        return bool(found)
    stems = tuple(f"{key}/" for key in base.checked_keys(keys) if not key.startswith("mask/"))
    named = {name: column for name, column in columns.items() if f"{name}/".startswith(stems)}
    if len(entered := groups(named)) > 1:
        raise ArgumentError(
            f"The file keeps each episode in a group, such as {show(min(entered))}. In keys, name "
            'the arrays as they are within one, as in ["obs", "actions"].'
        )
    return not named


def episodes_of(file: Path, columns: Columns, keys: object) -> Iterator[episodes.Episode]:
    """A key such as "mask/train" names a list of the episodes to take."""
    found = groups(columns)
    wanted = [] if keys is None else base.checked_keys(keys)
    masks = [key for key in wanted if key.startswith("mask/")]
    listed: set[str] = set()
    for mask in masks:
        if mask not in columns:
            known = [name for name in columns if name.startswith("mask/")]
            raise ArgumentError(f"{str(file)!r} has no {show(mask)}. {suggest(mask, known)}")
        listed |= {f"data/{name}" for name in columns[mask].whole().astype(str)}
    for group in listed - found.keys():
        raise FormatError(f"A mask of {str(file)!r} lists {show(group)}, which it lacks. Mend it.")
    for group, arrays in found.items():
        if group in listed or not masks:
            yield episodes.of_steps(
                file, group, arrays, [k for k in wanted if k not in masks] or None
            )


def read(file: Path, columns: Columns, keys: object) -> Dataset:
    return episodes.read(lambda: episodes_of(file, columns, keys), len(groups(columns)))
