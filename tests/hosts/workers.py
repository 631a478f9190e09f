"""A collector and a learner, which run until a file appears. `place` says how to find the shards.

Each row can be checked alone, and names its writer and its turn.
"""

import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import rbclient

WRITE, BATCH = 16, 256
PACE_S = 0.004  # Or a collector beside its shard would fill it.
NAMES = 10**9


def rows_of(ids):
    return {"id": ids, "obs": ((ids[:, None] * np.arange(1, 18)) % 9973).astype("float32")}


def count_wrong(batch):
    return int((batch["obs"] != rows_of(batch["id"])["obs"]).any(1).sum())


def connect(place, **options):
    warnings.filterwarnings("ignore", "Shard")
    options |= {"output": "numpy", "sampler": rbclient.Prioritized()}
    if isinstance(place, str):
        from rbclient.integrations.ray import find

        return find(place).connect(**options)
    return rbclient.connect(place["addresses"], key=place["key"], **options)


def _repeat(folder, name, call):
    """Returns the number of calls, and their times."""
    times = []
    while not Path(folder, "stop").exists():
        began = time.perf_counter()
        call(len(times))
        times.append(time.perf_counter() - began)
        time.sleep(max(PACE_S - times[-1], 0))
        if len(times) == 1:
            Path(folder, f"began-{name}").touch()
    median, longest = statistics.median(times), max(times)
    return {
        "calls": len(times),
        "median_ms": round(median * 1000, 2),
        "longest_s": round(longest, 1),
    }


def collect(place, folder, number):
    with connect(place) as rb:
        first = number * NAMES + np.arange(WRITE)
        return _repeat(folder, number, lambda turn: rb.extend(rows_of(first + turn * WRITE)))


def learn(place, folder, number):
    random, wrong = np.random.default_rng(number), []

    def step(turn):
        batch, info = rb.sample(BATCH, return_info=True)
        wrong.append(count_wrong(batch))
        rb.update_priority(info, 1 + random.exponential(size=BATCH))

    with connect(place) as rb:
        return _repeat(folder, number, step) | {"wrong": sum(wrong)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
