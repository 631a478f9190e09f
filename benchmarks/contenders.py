"""rbserver, and a plain copy, behind the interface that the peers have too.

A contender is made for one table, which it fills. `call(line)` returns the function to time. One
that lacks a feature raises Unsupported.
"""

import itertools
import random
import tempfile

import numpy as np
import torch
from tensordict import TensorDict

import rbclient
import rbserver
from workloads import EPISODE_STEPS, SLICE_STEPS

ALPHA, BETA = 0.6, 0.4


class Unsupported(Exception):
    pass


def as_dict(rows):
    return {name: torch.from_numpy(column) for name, column in rows.items()}


def as_tensordict(rows):
    return TensorDict(as_dict(rows), [len(rows["obs"])])


def first_row(batch):
    return batch[0] if isinstance(batch, TensorDict) else {k: v[0] for k, v in batch.items()}


def episodes(line, convert):
    """An endless supply of writes that go on with the table's episodes."""
    firsts = range(0, EPISODE_STEPS * 8, SLICE_STEPS)
    return itertools.cycle([convert(line.workload.rows(SLICE_STEPS, first)) for first in firsts])


class TorchLike:
    """rbclient and TorchRL name their calls alike."""

    def call(self, line):
        rb, size = self.rb, line.size
        if line.kind == "slices":
            writes, count = episodes(line, self.convert), size * self.rows_a_slice
            return lambda: (rb.extend(next(writes)), rb.sample(count))
        if line.kind == "prioritized":
            priority = torch.rand(size)
            return lambda: self.update(rb.sample(size, return_info=True)[1], priority)
        if line.kind == "iterate":
            return self.batches(size).__next__
        if line.kind in ("sample", "pass"):
            return lambda: rb.sample(size)
        batch = self.convert(line.workload.rows(size))
        row = first_row(batch)
        return (lambda: rb.add(row)) if line.kind == "add" else (lambda: rb.extend(batch))


class Ours(TorchLike):
    rows_a_slice = 1

    def __init__(self, line, stack, mode, convert=as_dict):
        options = {
            "prioritized": {"sampler": rbclient.Prioritized(ALPHA, BETA)},
            "pass": {"sampler": rbclient.WithoutReplacement()},
            "slices": {"window": rbclient.Slice(SLICE_STEPS), "layout": "time"},
        }.get(line.kind, {})
        options["output"] = "numpy" if convert is dict else None
        capacity = line.workload.capacity
        if mode in ("served", "TCP"):
            settings = {"listen": "tcp://127.0.0.1:0", "insecure": True} if mode == "TCP" else {}
            alpha = ALPHA if line.kind == "prioritized" else None
            server = stack.enter_context(rbserver.start(capacity=capacity, alpha=alpha, **settings))
            rb = rbclient.connect(server.tcp_address or server.address, **options)
        else:
            path = stack.enter_context(tempfile.TemporaryDirectory()) if mode == "file" else None
            rb = rbclient.ReplayBuffer(capacity, path=path, **options)
        self.rb, self.convert = stack.enter_context(rb), convert
        self.update, self.batches = rb.update_priority, rb.batches
        line.workload.fill(lambda rows: rb.extend(convert(rows)), line.filled)


class Copy:
    """One memcpy of a call's bytes, to or from as much memory as the table has."""

    def __init__(self, line, stack, in_file=False):
        shape = line.workload.capacity, line.workload.row_bytes
        self.table = np.zeros(shape, np.uint8)
        if in_file:
            with tempfile.TemporaryFile() as file:
                self.table = np.asarray(np.memmap(file, np.uint8, "w+", shape=shape))
        self.used = int(len(self.table) * line.filled)
        self.table[: self.used] = 1

    def call(self, line):
        table, used = self.table, self.used
        size = line.size * (SLICE_STEPS if line.kind == "slices" else 1)
        batch, written = table[:size].copy(), table[:SLICE_STEPS].copy()
        cursor = itertools.count(used, min(size, SLICE_STEPS))

        def write(rows=batch):
            table[next(cursor) % (len(table) - SLICE_STEPS) :][: len(rows)] = rows

        def read():
            batch[:] = table[random.randrange(used - size) :][:size]

        if line.kind == "slices":
            return lambda: (write(written), read())
        return write if line.kind in ("add", "extend") else read
