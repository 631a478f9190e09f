"""What training.py asks of an agent, and gets back. Each buffer imports only its own library."""

import contextlib
import json
import statistics
import sys
import time

import numpy as np
import torch


def begin(buffers):
    """The buffer's class, the seed, and how many times the usual steps to take."""
    name, seed, scale = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(int(seed))
    np.random.seed(int(seed))
    return buffers[name], int(seed), float(scale)


class Clock:
    def __init__(self):
        self.restart()

    def restart(self):
        """Once the first calls, which may compile, are over."""
        self._began, self._in_buffer = time.perf_counter(), 0.0

    @contextlib.contextmanager
    def in_buffer(self):
        began = time.perf_counter()
        yield
        self._in_buffer += time.perf_counter() - began

    def report(self, steps, returns):
        """With the mean return of the first quarter of the episodes, and of the last."""
        seconds, quarter = time.perf_counter() - self._began, max(len(returns) // 4, 1)
        means = [statistics.fmean(part) for part in (returns[:quarter], returns[-quarter:])]
        figures = {"steps": steps, "seconds": seconds, "in_buffer": self._in_buffer}
        print(json.dumps({**figures, "returns": means}), flush=True)


def as_tensors(rows):
    return {name: torch.as_tensor(column) for name, column in rows.items()}
