"""Each buffer behind one interface.

A contender is made for one table, which it fills. `call(line)` returns the function to time. One
that lacks a feature raises Unsupported.
"""

import contextlib
import ctypes
import itertools

import cpprb
import flashbax
import jax
import numpy as np
import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbclient
import rbserver
from workloads import EPISODE_STEPS, SLICE_STEPS

ALPHA, BETA = 0.6, 0.4
_PR_SET_THP_DISABLE = 41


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
        if line.kind in ("sample", "pass"):
            return lambda: rb.sample(size)
        batch = self.convert(line.workload.rows(size))
        row = first_row(batch)
        return (lambda: rb.add(row)) if line.kind == "add" else (lambda: rb.extend(batch))


class Ours(TorchLike):
    rows_a_slice = 1

    def __init__(self, line, stack, convert=as_dict, served=False, huge_pages=True):
        options = {
            "prioritized": {"sampler": rbclient.Prioritized(ALPHA, BETA)},
            "pass": {"sampler": rbclient.WithoutReplacement()},
            "slices": {"window": rbclient.Slice(SLICE_STEPS), "layout": "time"},
        }.get(line.kind, {})
        capacity = line.workload.capacity
        if served:
            alpha = ALPHA if line.kind == "prioritized" else None
            server = stack.enter_context(rbserver.start(capacity=capacity, alpha=alpha))
            self.rb = stack.enter_context(rbclient.connect(server.address, **options))
        else:
            self.rb = stack.enter_context(rbclient.ReplayBuffer(capacity, **options))
        self.convert, self.update = convert, self.rb.update_priority
        with contextlib.nullcontext() if huge_pages else small_pages():
            line.workload.fill(lambda rows: self.rb.extend(convert(rows)))


@contextlib.contextmanager
def small_pages():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


class TorchRL(TorchLike):
    """Its plain ReplayBuffer, which does less than TensorDictReplayBuffer."""

    rows_a_slice = SLICE_STEPS

    def __init__(self, line, stack, convert):
        capacity = line.workload.capacity
        if line.kind == "prioritized":
            sampler = torchrl.PrioritizedSampler(capacity, ALPHA, BETA)
        elif line.kind == "pass":
            sampler = torchrl.SamplerWithoutReplacement()
        elif line.kind == "slices":
            if convert is as_dict:
                raise Unsupported
            sampler = torchrl.SliceSampler(
                slice_len=SLICE_STEPS, end_key="done", truncated_key=None
            )
        else:
            sampler = torchrl.RandomSampler()
        self.rb = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(capacity), sampler=sampler)
        self.convert = convert
        line.workload.fill(lambda rows: self.rb.extend(convert(rows)))

    def update(self, info, priority):
        self.rb.update_priority(info["index"], priority)


class Cpprb:
    def __init__(self, line, stack):
        if line.kind in ("pass", "slices"):
            raise Unsupported
        workload = line.workload
        fields = {n: {"shape": s, "dtype": np.dtype(d)} for n, (s, d) in workload.fields.items()}
        if line.kind == "prioritized":
            self.rb = cpprb.PrioritizedReplayBuffer(workload.capacity, fields, alpha=ALPHA)
        else:
            self.rb = cpprb.ReplayBuffer(workload.capacity, fields)
        workload.fill(lambda rows: self.rb.add(**rows))

    def call(self, line):
        rb, size = self.rb, line.size
        if line.kind == "prioritized":
            priority = np.random.rand(size).astype(np.float32)
            return lambda: rb.update_priorities(rb.sample(size, BETA)["indexes"], priority)
        if line.kind == "sample":
            return lambda: rb.sample(size)
        rows = line.workload.rows(size)
        rows = first_row(rows) if line.kind == "add" else rows
        return lambda: rb.add(**rows)


class Flashbax:
    """The write and the sample are one jitted call that updates the state in place. Its slices
    ignore episode ends."""

    def __init__(self, line, stack):
        if line.kind != "slices":
            raise Unsupported
        self.rb = flashbax.make_trajectory_buffer(
            add_batch_size=1,
            sample_batch_size=line.size,
            sample_sequence_length=SLICE_STEPS,
            period=1,
            min_length_time_axis=SLICE_STEPS,
            max_length_time_axis=line.workload.capacity,
        )
        self.state = self.rb.init(first_row(line.workload.rows(1)))
        add = jax.jit(self.rb.add, donate_argnums=0)

        def extend(rows):
            self.state = add(self.state, self.convert(rows))

        line.workload.fill(extend)

    @staticmethod
    def convert(rows):
        return {name: jax.numpy.asarray(column[None]) for name, column in rows.items()}

    def call(self, line):
        def step(state, rows, key):
            key, draw = jax.random.split(key)
            state = self.rb.add(state, rows)
            return state, key, self.rb.sample(state, draw)

        step, writes = jax.jit(step, donate_argnums=0), episodes(line, self.convert)
        self.key = jax.random.PRNGKey(0)

        def call():
            self.state, self.key, batch = step(self.state, next(writes), self.key)
            batch.experience["obs"].block_until_ready()

        return call


# A column shows the fastest of its variants.
COLUMNS = {
    "single": [Ours],
    "TensorDict": [lambda *args: Ours(*args, convert=as_tensordict)],
    "small pages": [lambda *args: Ours(*args, huge_pages=False)],
    "served": [lambda *args: Ours(*args, served=True)],
    "TorchRL": [lambda *args, c=c: TorchRL(*args, c) for c in (as_dict, as_tensordict)],
    "cpprb": [Cpprb],
    "flashbax": [Flashbax],
}
PEERS = ("TorchRL", "cpprb", "flashbax")
