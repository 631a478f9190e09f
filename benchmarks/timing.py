"""Taking turns, so that a busy machine slows the contenders alike."""

import statistics
import time
from pathlib import Path
from typing import NamedTuple


class Figure(NamedTuple):
    """The quartiles of some turns."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, turns):
        return cls(*statistics.quantiles(turns, n=4))

    @property
    def spread(self):
        return (self.high - self.low) / 2 / self.median


def timed(call, seconds=0.1, most=float("inf")):
    """A turn: it calls for so long, or `most` times, and returns the microseconds a call."""

    def turn():
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds and count < most:
            call()
            count += 1
        return elapsed / count * 1e6

    return turn


def take_turns(turns, rounds=15):
    """Each turn's results, after a round that warms up."""
    results = [[turn() for turn in turns] for _ in range(rounds + 1)][1:]
    return list(zip(*results, strict=True))


def ratio(these, those):
    """Round by round, so that a slow spell of the machine cancels."""
    return Figure.of([a / b for a, b in zip(these, those, strict=True)])


def medians(calls, turns=15, turn_s=0.1):
    """The microseconds of each call in its median turn."""
    return list(map(statistics.median, take_turns([timed(c, turn_s) for c in calls], turns)))


def cpu_s(pid):
    """Of all its threads."""
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9
