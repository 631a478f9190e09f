"""How a handle reads a table, as plain data that any kind of table can act on."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from rbserver.errors import WaitTimeout
from rbserver.table import _native
from rbserver.table.dtypes import DTYPES
from rbserver.table.fields import Ragged, pad_bits
from rbserver.table.schema import Schema


class Passes(NamedTuple):
    shuffle: bool
    rank: int
    world_size: int


class Episodes(NamedTuple):
    """Fields, by their place in the schema, that mark where episodes end."""

    ends: tuple[int, ...]
    trajectory: int | None = None


class SlicePlan(NamedTuple):
    length: int
    pad: str | None
    episodes: Episodes


class NStepPlan(NamedTuple):
    steps: int
    gamma: float
    episodes: Episodes
    rewards: tuple[int, ...]
    terminated: int | None
    truncated: int | None
    from_last_step: frozenset[int]


class HindsightPlan(NamedTuple):
    ratio: float
    final: bool
    episodes: Episodes
    goals: tuple[tuple[int, int], ...]  # A goal's place, and that of the field that replaces it.


Plan: TypeAlias = SlicePlan | NStepPlan | HindsightPlan


class Reading(NamedTuple):
    seed: int
    prioritized: bool = False
    passes: Passes | None = None
    window: Plan | None = None


@contextlib.contextmanager
def turn(lock: "threading.Lock", timeout: float) -> Iterator[float]:
    """Threads take turns at a pass, and wait 2 s for one at least. Yields the timeout's rest."""
    began = time.monotonic()
    if not lock.acquire(timeout=min(max(timeout, 2.0), threading.TIMEOUT_MAX)):
        raise WaitTimeout(f"Another thread's sample is still waiting after {timeout:g} s.")
    try:
        yield max(timeout - (time.monotonic() - began), 0.0)
    finally:
        lock.release()


def native_reader(
    reading: Reading, schema: Schema, stored: Schema, capacity: int
) -> _native.Reader:
    """`stored` is the schema as the slots hold it."""

    def scalar(place: int | None, flag: bool = True) -> tuple[int, int, int]:
        if place is None:
            return 0, 0, 0
        dtype = stored.fields[place].dtype
        size = DTYPES[dtype].itemsize
        signed_zero = flag and "float" in dtype
        return stored.offsets[place], size, (1 << (8 * size - signed_zero)) - 1

    reader = _native.Reader()
    reader.seed = reading.seed
    if reading.prioritized:
        reader.prioritize()
    if reading.passes:
        reader.make_passes(*reading.passes)
    window = reading.window
    if window:
        ends, trajectory = window.episodes
        reader.set_episodes([scalar(place) for place in ends], scalar(trajectory, flag=False))
    if isinstance(window, SlicePlan):
        reader.set_slice(window.length, window.pad or "")
        for path, entry in schema.varying.items():
            if isinstance(entry, Ragged) and any(pad_bits(entry)):
                reader.pad_with(schema.paths.index((*path, "values")), pad_bits(entry))
    elif isinstance(window, HindsightPlan):
        goals = dict(window.goals)
        achieved = [goals.get(place, -1) for place in range(len(schema.fields))]
        reader.set_hindsight(window.ratio, window.final, achieved, capacity)
    elif window:
        reader.set_n_step(
            window.steps,
            window.gamma,
            [(place, schema.fields[place].dtype == "float64") for place in window.rewards],
            scalar(window.terminated),
            scalar(window.truncated),
            [place in window.from_last_step for place in range(len(schema.fields))],
        )
    return reader
