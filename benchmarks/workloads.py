"""The rows that every buffer is given."""

from dataclasses import dataclass

import numpy as np

EPISODE_STEPS = 1000


@dataclass(frozen=True)
class Workload:
    name: str
    capacity: int
    fields: dict  # Name to (shape, dtype).

    def rows(self, count, first_step=0):
        """NumPy rows of one env, whose episodes all last EPISODE_STEPS."""
        random = np.random.default_rng(first_step)
        rows = {
            name: random.integers(0, 256, (count, *shape), np.uint8).astype(dtype, copy=False)
            for name, (shape, dtype) in self.fields.items()
        }
        if "done" in rows:
            steps = np.arange(first_step, first_step + count)
            rows["done"] = ((steps + 1) % EPISODE_STEPS == 0)[:, None]
        return rows

    def fill(self, extend):
        for first in range(0, self.capacity, self.capacity // 20):
            extend(self.rows(self.capacity // 20, first))


STATE = Workload(
    "state",
    1_000_000,
    {
        "obs": ((17,), "float32"),
        "action": ((6,), "float32"),
        "reward": ((1,), "float32"),
        "done": ((1,), "bool"),
        "next_obs": ((17,), "float32"),
    },
)
PIXELS = Workload("pixels", 20_000, dict.fromkeys(("obs", "next_obs"), ((4, 84, 84), "uint8")))


@dataclass(frozen=True)
class Line:
    """One thing to time. `kind` is add, extend, sample, prioritized, pass or slices."""

    workload: Workload
    kind: str
    size: int
    title: str

    @property
    def table(self):
        """Lines with the same table share one filled buffer for each contender."""
        return self.workload.name, "uniform" if self.kind in (
            "add",
            "extend",
            "sample",
        ) else self.kind


SLICE_STEPS = 64

LINES = [
    Line(STATE, "add", 1, "state: add 1"),
    Line(STATE, "extend", 64, "state: extend 64"),
    Line(STATE, "sample", 256, "state: sample 256"),
    Line(STATE, "prioritized", 256, "state: prioritized sample 256 and update"),
    Line(STATE, "pass", 256, "state: 256 rows of a pass"),
    Line(STATE, "slices", 16, "state: extend 64, then 16 slices of 64"),
    Line(PIXELS, "add", 1, "pixels: add 1"),
    Line(PIXELS, "extend", 64, "pixels: extend 64"),
    Line(PIXELS, "sample", 32, "pixels: sample 32"),
    Line(PIXELS, "sample", 256, "pixels: sample 256"),
]
