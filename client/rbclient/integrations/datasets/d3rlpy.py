"""What d3rlpy 2's `ReplayBuffer.dump` writes."""

from collections.abc import Callable, Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rbclient.integrations.datasets import episodes
from rbclient.integrations.datasets.base import Chunk, Column, Columns, Dataset, library
from rbserver.errors import FormatError
from rbserver.values import show

_VERSION = b"2.1"


def holds(columns: Columns) -> bool:
    return {"columns", "num_episodes", "version"} <= columns.keys()


def read(file: Path, columns: Columns) -> Dataset:
    with library("h5py").File(file, "r") as opened:
        if (version := opened["version"][()]) != _VERSION:
            raise FormatError(
                f"{str(file)!r} is d3rlpy's, of version {show(version)}, and only 2.1 is read. "
                "Dump it again with d3rlpy 2."
            )
        ends = [bool(opened[f"terminated_{n}"][()]) for n in range(opened["num_episodes"][()])]
    dataset = episodes.read(
        lambda: (_episode(file, columns, n, end) for n, end in enumerate(ends)), len(ends)
    )
    return dataset if "observations_0" in columns else dataset._replace(chunks=_tuples(dataset))


def _episode(file: Path, columns: Columns, number: int, terminated: bool) -> episodes.Episode:
    """No observation follows the last step, so that is left out unless it is terminal."""
    name = f"observations_{number}"
    parts = takewhile(lambda n: f"{name}_{n}" in columns, count())
    seen = {f"obs/{n}": columns[f"{name}_{n}"] for n in parts} or {"obs": columns[name]}
    taken = {key: columns[f"{key}s_{number}"] for key in ("action", "reward")}
    if len({column.shape[0] for column in (seen | taken).values()}) > 1:
        raise ValueError(f"the arrays of episode {number} differ in length")
    steps = max(taken["action"].shape[0] - (not terminated), 0)
    arrays = {key: _last_twice(own) if terminated else own for key, own in seen.items()}
    arrays |= {key: column.part(0, steps) for key, column in taken.items()}
    arrays["terminated"] = Column.of((np.arange(steps) == steps - 1) & terminated)
    return episodes.of_steps(file, f"episode {number}", arrays, None)


def _last_twice(column: Column) -> Column:
    def reader() -> Callable[[int], Any]:
        take, left, last = column.reader(), column.shape[0], np.empty(0)

        def padded(size: int) -> Any:
            nonlocal left, last
            rows = take(min(size, left))
            left, last = left - len(rows), rows[-1:] if len(rows) else last
            return rows if len(rows) == size else np.concatenate([rows, last])

        return padded

    return Column((column.shape[0] + 1, *column.shape[1:]), column.dtype, reader)


def _tuples(dataset: Dataset) -> Iterator[Chunk]:
    for steps, size, ended in dataset.chunks:
        yield steps | {key: tuple(steps[key].values()) for key in ("obs", "next_obs")}, size, ended
