"""The rows that every buffer is given."""

from dataclasses import dataclass, replace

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

    def fill(self, extend, share=1):
        for first in range(0, int(self.capacity * share), self.capacity // 20):
            extend(self.rows(self.capacity // 20, first))

    @property
    def for_cpprb(self):
        return {name: {"shape": s, "dtype": np.dtype(d)} for name, (s, d) in self.fields.items()}

    @property
    def row_bytes(self):
        return sum(column.nbytes for column in self.rows(1).values())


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
DONE = {"done": STATE.fields["done"]}
PIXELS = Workload("pixels", 20_000, dict.fromkeys(("obs", "next_obs"), ((4, 84, 84), "uint8")))


SLICE_STEPS = 64


@dataclass(frozen=True)
class Line:
    """One thing to time. `kind` is add, extend, sample, iterate, prioritized, pass or slices."""

    workload: Workload
    kind: str
    size: int
    name: str
    filled: float = 1  # The share of the table that is written first.

    @property
    def title(self):
        return f"{self.workload.name}: {self.name}"

    @property
    def table(self):
        """Lines with the same table share one buffer for each contender."""
        plain = self.kind in ("add", "extend", "sample", "iterate")
        return self.workload.name, "uniform" if plain else self.kind, self.filled


def lines_of(workload, batch, slices):
    return [
        Line(workload, "add", 1, "add 1"),
        Line(workload, "extend", 64, "extend 64"),
        Line(workload, "sample", batch, f"sample {batch}"),
        Line(workload, "iterate", batch, f"iterate {batch}"),
        Line(workload, "prioritized", batch, f"prioritized {batch}, and update"),
        Line(workload, "pass", batch, f"{batch} of a pass"),
        Line(workload, "slices", slices, f"extend 64, slices {slices}x64"),
        Line(workload, "sample", batch, f"sample {batch}, filling", 0.25),
        Line(workload, "extend", 64, "extend 64, filling", 0.25),
    ]


LINES = lines_of(STATE, 256, 16) + lines_of(replace(PIXELS, fields=PIXELS.fields | DONE), 32, 2)
