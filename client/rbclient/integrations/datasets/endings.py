"""Where the episodes of a file of arrays end, however it spells that."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations.datasets.base import Column, Columns
from rbserver.errors import ArgumentError, FormatError
from rbserver.values import show, suggest

_LAST = {
    *("terminal", "terminals", "terminated", "termination", "terminations", "is_terminal"),
    *("timeouts", "time_outs", "truncated", "truncation", "truncations", "TimeLimit.truncated"),
    *("done", "dones", "is_last", "episode_terminals", "episode_end", "episode_ends"),
}
_FIRST = {"is_first", "is_init", "episode_start", "episode_starts"}
_IDS = {"episode_id", "episode_ids", "episode_idx", "episode_index", "traj_id", "traj_ids"}
_LENGTHS = {"episode_lengths", "traj_lengths", "ep_len"}
_GROUPS = ("", "next", "meta", "data", "collector", "info", "infos")


def _leaf(name: str) -> str:
    return name.rpartition("/")[2].removeprefix("next.")


def is_per_row(column: Column, rows: int) -> bool:
    return column.shape[:1] == (rows,) and math.prod(column.shape) == rows


def _marks_episodes(name: str, column: Column, rows: int) -> bool:
    if name.rpartition("/")[0] not in _GROUPS or column.dtype.kind not in "biuf":
        return False
    leaf = _leaf(name)
    if is_per_row(column, rows):  # A number called "timeout" may be a setting.
        return leaf in _LAST | _FIRST | _IDS or (leaf == "timeout" and column.dtype == bool)
    return leaf in {"episode_ends", "episode_starts", *_LENGTHS} and len(column.shape) == 1


def found_in(columns: Columns, rows: int) -> list[str]:
    """The arrays whose names and shapes say that they mark episodes."""
    return [name for name, column in columns.items() if _marks_episodes(name, column, rows)]


def named(end_key: object, columns: Columns) -> list[str]:
    names: list[Any] = end_key if isinstance(end_key, list) else [end_key]
    for name in names:
        if not isinstance(name, str) or name not in columns:
            raise ArgumentError(f"end_key={show(name)} names no array. {suggest(name, columns)}")
    return names


def last_steps(columns: Columns, names: list[str], rows: int) -> NDArray[np.bool_]:
    ends = np.zeros(rows, bool)
    for name in names:
        column = columns[name]
        if not column.shape or math.prod(column.shape[1:]) != 1 or column.dtype.kind not in "biuf":
            raise FormatError(
                f"To mark episodes, {show(name)} needs one number for each row or each episode, "
                f"but it is {column.dtype}{list(column.shape)}. Name another with end_key=."
            )
        ends |= _ends_by(name, column.whole().reshape(-1), rows)
    return ends


def _ends_by(name: str, marks: NDArray[Any], rows: int) -> NDArray[np.bool_]:
    leaf, ends = _leaf(name), np.zeros(rows, bool)
    flags = len(marks) == rows and bool(np.isin(marks, (0, 1)).all())
    # Two episodes may be numbered 0 and 1, but flags do not stay set.
    flags &= bool(
        leaf in _LAST or marks.dtype == bool or marks.sum() < 2 or (marks[1:] < marks[:-1]).any()
    )
    if leaf in _LENGTHS or len(marks) != rows or (leaf == "episode_ends" and not flags):
        stops = (np.cumsum(marks) if leaf in _LENGTHS else marks).astype(np.int64)
        stops = np.append(stops, rows) if leaf in _FIRST else stops
        if (np.diff(stops, prepend=0) < 0).any() or stops[-1:].sum() != rows:
            raise FormatError(
                f"The episodes that {show(name)} gives do not fit the file's {rows:,} rows. Name "
                "another array with end_key=, or pass end_key=None."
            )
        ends[stops[stops > 0] - 1] = True
    elif leaf in _FIRST:
        ends[:-1] = marks[1:] != 0
    elif leaf in _LAST or (flags and leaf not in _IDS):
        ends[:] = marks != 0
    else:
        ends[:-1] = marks[1:] != marks[:-1]
    return ends
