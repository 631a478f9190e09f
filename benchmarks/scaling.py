"""Time a write and 256 slices of 4 in a small table and in one a thousand times larger."""

import statistics
import timeit

import numpy as np

from rbclient import Prioritized, ReplayBuffer, Slice, Uniform, WithoutReplacement


def rows(count):
    return {"obs": np.zeros((count, 4), np.float32), "done": np.arange(count) % 50 == 49}


def microseconds(sampler, capacity):
    rb = ReplayBuffer(capacity, layout="time", sampler=sampler, window=Slice(4), output="numpy")
    rb.extend(rows(capacity))
    more = rows(50)
    times = timeit.repeat(lambda: (rb.extend(more), rb.sample(256)), number=500, repeat=9)
    return statistics.median(times) / 500 * 1e6


print("| Microseconds | 10,000 rows | 10,000,000 rows |\n| --- | ---: | ---: |")
for kind in (Uniform, Prioritized, WithoutReplacement):
    small, large = (microseconds(kind(), capacity) for capacity in (10_000, 10_000_000))
    print(f"| `{kind.__name__}` | {small:.0f} | {large:.0f} |")
