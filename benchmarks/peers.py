"""The other buffers, each at its best settings. One with no iterator iterates by sampling."""

import itertools
import tempfile

import cpprb
import flashbax
import gymnasium as gym
import jax
import numpy as np
import torchrl.data as torchrl
from flashbax.buffers.prioritised_item_buffer import make_prioritised_item_buffer
from stable_baselines3.common.buffers import ReplayBuffer as BaselinesBuffer

from contenders import ALPHA, BETA, TorchLike, Unsupported, as_dict, episodes, first_row
from workloads import SLICE_STEPS


class TorchRL(TorchLike):
    """Its plain ReplayBuffer, which does less than TensorDictReplayBuffer."""

    rows_a_slice = SLICE_STEPS

    def __init__(self, line, stack, convert, in_file=False):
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
        storage = torchrl.LazyTensorStorage(capacity)
        if in_file:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            storage = torchrl.LazyMemmapStorage(capacity, scratch_dir=folder)
        self.rb = torchrl.ReplayBuffer(storage=storage, sampler=sampler)
        self.convert = convert
        line.workload.fill(lambda rows: self.rb.extend(convert(rows)), line.filled)

    def batches(self, size):
        self.rb._batch_size = size
        return iter(self.rb)

    def update(self, info, priority):
        self.rb.update_priority(info["index"], priority)


class Cpprb:
    def __init__(self, line, stack):
        if line.kind in ("pass", "slices"):
            raise Unsupported
        workload, fields = line.workload, line.workload.for_cpprb
        if line.kind == "prioritized":
            self.rb = cpprb.PrioritizedReplayBuffer(workload.capacity, fields, alpha=ALPHA)
        else:
            self.rb = cpprb.ReplayBuffer(workload.capacity, fields)
        workload.fill(lambda rows: self.rb.add(**rows), line.filled)

    def call(self, line):
        rb, size = self.rb, line.size
        if line.kind == "prioritized":
            priority = np.random.rand(size).astype(np.float32)
            return lambda: rb.update_priorities(rb.sample(size, BETA)["indexes"], priority)
        if line.kind in ("sample", "iterate"):
            return lambda: rb.sample(size)
        rows = line.workload.rows(size)
        rows = first_row(rows) if line.kind == "add" else rows
        return lambda: rb.add(**rows)


class Baselines:
    """It writes one step of each env, so it has as many envs as a write has rows. Pixel rows get an
    action and a reward, which it cannot do without."""

    def __init__(self, line, stack, envs):
        if line.table[1] != "uniform":
            raise Unsupported
        self.envs, self.workload = envs, line.workload
        step = self.step()
        spaces = [gym.spaces.Box(0, 255, step[n].shape[1:], step[n].dtype) for n in (0, 2)]
        self.rb = BaselinesBuffer(
            line.workload.capacity, *spaces, "cpu", envs, handle_timeout_termination=False
        )
        self.rb.pos = int(self.rb.buffer_size * line.filled) - 1
        for column in vars(self.rb).values():  # A million calls would take longer than the rest.
            if isinstance(column, np.ndarray):
                column[: self.rb.pos] = 1
        self.rb.add(*step)

    def step(self):
        rows, one = self.workload.rows(self.envs), np.ones((self.envs, 1), np.float32)
        action, reward = rows.get("action", one), rows.get("reward", one)[:, 0]
        return rows["obs"], rows["next_obs"], action, reward, rows["done"][:, 0], []

    def call(self, line):
        rb, size, step = self.rb, line.size, self.step()
        if line.kind in ("sample", "iterate"):
            return lambda: rb.sample(size)
        if size != self.envs:
            raise Unsupported
        return lambda: rb.add(*step)


class Flashbax:
    """A line is one jitted call that updates the state in place, given arrays that JAX already has.
    Its slices ignore episode ends."""

    def __init__(self, line, stack):
        if line.kind == "pass":
            raise Unsupported
        rb = self.buffer(line)
        self.state = rb.init(first_row(line.workload.rows(1)))
        add = jax.jit(rb.add, donate_argnums=0)

        def extend(rows):
            self.state = add(self.state, self.converter(line)(rows))

        line.workload.fill(extend, line.filled)

    @staticmethod
    def buffer(line):
        capacity = line.workload.capacity
        if line.kind == "slices":
            return flashbax.make_trajectory_buffer(
                add_batch_size=1,
                sample_batch_size=line.size,
                sample_sequence_length=SLICE_STEPS,
                period=1,
                min_length_time_axis=SLICE_STEPS,
                max_length_time_axis=capacity,
            )
        prioritized = line.kind == "prioritized"
        make = make_prioritised_item_buffer if prioritized else flashbax.make_item_buffer
        return make(capacity, line.size, line.size, add_batches=True)

    @staticmethod
    def converter(line):
        axes = None if line.kind == "slices" else ...
        return lambda rows: {name: jax.numpy.asarray(column[axes]) for name, column in rows.items()}

    def call(self, line):
        rb, convert, kind = self.buffer(line), self.converter(line), line.kind
        if kind == "slices":
            given = episodes(line, convert)
        elif kind == "prioritized":
            given = itertools.repeat(jax.numpy.asarray(np.random.rand(line.size), "float32"))
        else:
            writes = kind in ("add", "extend")
            given = itertools.repeat(convert(line.workload.rows(line.size)) if writes else None)

        def step(state, key, given):
            if kind in ("add", "extend", "slices"):
                state = rb.add(state, given)
            if kind in ("add", "extend"):
                return state, key, None
            key, draw = jax.random.split(key)
            batch = rb.sample(state, draw)
            if kind == "prioritized":
                state = rb.set_priorities(state, batch.indices, given)
            return state, key, batch

        step, self.key = jax.jit(step, donate_argnums=0), jax.random.PRNGKey(0)

        def call():
            self.state, self.key, _ = step(self.state, self.key, next(given))
            self.key.block_until_ready()

        call()
        return call
