"""A TorchRL storage's rows with their order, links and priorities, on their way into a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase

from rbclient._rows.rows import Rows
from rbclient._rows.trees import each
from rbclient.buffer import ReplayBuffer
from rbclient.integrations import _records
from rbserver.errors import SchemaError
from rbserver.table.header import Header
from rbserver.table.records import Counters
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities
from rbserver.values import whole


def regular(rows: int, envs: int) -> NDArray[Any]:
    """Each row's follower, where every env's steps follow one another."""
    followers = np.arange(rows) + envs
    return np.where(followers < rows, followers, -1)


def jumps_of(followers: NDArray[Any], envs: int) -> list[list[int]]:
    """Each row that has another follower than the regular one, and that follower."""
    places = np.flatnonzero(followers != regular(len(followers), envs))
    return list(np.stack([places, followers[places]], 1).tolist())


def followers_of(jumps: Any, rows: int, envs: int) -> NDArray[Any]:
    followers = regular(rows, envs)
    for place, follower in jumps:
        followers[whole("place", place)] = whole("follower", follower, -1, rows - 1)
    linked = np.flatnonzero(followers >= 0)
    if (followers[linked] <= linked).any() or len(np.unique(followers[linked])) < len(linked):
        raise ValueError("its links are impossible")
    return followers


@dataclass
class Contents:
    data: Any = None  # [capacity, ...], or with `ndim` 2, [steps, envs, ...].
    rows: int = 0
    ndim: int = 1
    envs: int = 1
    capacity: int = 1
    first: int = 0  # The slot of the oldest row.
    written: int = 0  # Rows ever.
    followers: Any = None  # Of each row from the oldest on; None if they have no links.
    priorities: Priorities | None = None
    masses: Any = ()  # By slot.
    largest: float | None = None  # Of the priorities that were ever given.

    def chunk(self, first: int, count: int) -> Any:
        """Rows from the oldest on, as one batch axis."""
        slots = (self.first + torch.arange(first, first + count, device="cpu")) % self.capacity
        index = slots if self.ndim == 1 else (slots // self.envs, slots % self.envs)
        try:
            return each(self.data, lambda part: part[index])
        except RuntimeError as error:
            raise SchemaError(f"These rows do not stack ({error}).") from None

    def drop_index(self) -> bool:
        """Of the "index" that TorchRL's writer adds, unless it is data. Whether there was one."""
        index = self.data.get("index", None) if isinstance(self.data, TensorDictBase) else None
        if not isinstance(index, torch.Tensor) or not index.numel():
            return False
        times = torch.arange(self.rows // self.envs, device=index.device)
        if is_added := torch.equal(index[times].reshape(len(times), -1)[:, 0], times):
            self.data = self.data.exclude("index")
        return is_added

    def schema(self) -> Schema:
        return Rows(self.chunk(0, 1), 1, None).schema

    def load_into(self, buffer: ReplayBuffer) -> None:
        """They replace its rows, once all of them have passed their checks."""
        schema = buffer._handle.table.schema() or (self.schema() if self.rows else None)
        schema = schema and schema.plain()
        largest = 0 if self.largest is None else int(np.float64(self.largest).view(np.int64)) + 1
        counters = Counters(0, max(self.written, self.rows), 0, 0, self.rows, largest, 0.0, 0.0)
        header = Header(self.capacity, self.priorities)
        records = self._records(schema) if schema and self.rows else ()
        _records.replace_rows(buffer, header, schema, counters, records)

    def _links(self) -> dict[str, NDArray[Any]]:
        ids = self.first + np.arange(self.rows)
        followers = np.full(self.rows, -1) if self.followers is None else self.followers
        previous, streams, steps = _records.chains(followers)
        return {
            "id": ids,
            "stream": np.full(self.rows, -1) if self.followers is None else streams,
            "step": steps + (self.written > self.rows),  # 0 is an episode's start.
            "previous": np.where(previous < 0, -1, ids[previous]),
            "next": np.where(followers < 0, -2 - ids, ids[followers]),
        }

    def tails(self, cursor: int) -> list[list[int]]:
        """The streams that end in the newest step, for a table whose cursor follows that."""
        links, last = self._links(), self.rows - self.envs
        return [
            [
                env,
                links["stream"][last + env],
                links["step"][last + env] + 1,
                cursor - self.envs + env,
            ]
            for env in range(self.envs)
        ]

    def _records(self, schema: Schema) -> Iterator[NDArray[Any]]:
        links = self._links()
        if self.priorities:
            # TorchRL saves none for the slots that rounding up added.
            alpha, eps = self.priorities
            masses = np.full(self.capacity, ((self.largest or 0) + eps) ** alpha)
            masses[: len(self.masses)] = self.masses[: self.capacity]
            links["mass"] = masses[links["id"] % self.capacity]
        size = _records.rows_per_chunk(schema.row_bytes)
        for first in range(0, self.rows, size):
            records = np.zeros(min(size, self.rows - first), _records.record_type(schema))
            for name, column in links.items():
                records[name] = column[first : first + size]
            rows = Rows(self.chunk(first, len(records)), 1, schema)
            for place, column in enumerate(rows.conform(schema)):
                records[str(place)] = column
            yield records
