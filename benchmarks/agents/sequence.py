"""A GRU that is not shown Pendulum's velocity learns to copy a controller that is, on the states
that it visits itself (DAgger). Each step of 16 envs is followed by an update on 16 slices of 64."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from agents.run import Clock, as_tensors, begin

CAPACITY, ENVS, FILL, UPDATES, SLICES, LENGTH = 1_000_000, 16, 6000, 1600, 16, 64


class Ours:
    def __init__(self, seed):
        import rbclient

        options = {"layout": "env", "window": rbclient.Slice(LENGTH), "batch_size": SLICES}
        rb = rbclient.ReplayBuffer(CAPACITY, seed=seed, **options)
        self.add, self.sample = rb.add, rb.sample


class TorchRL:
    def __init__(self, seed):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

        sampler = SliceSampler(slice_len=LENGTH, end_key="done", truncated_key=None)
        rb = ReplayBuffer(storage=LazyTensorStorage(CAPACITY, ndim=2), sampler=sampler)
        self.add = lambda step: rb.extend(TensorDict(as_tensors(step), [ENVS])[:, None])
        self.sample = lambda: rb.sample(SLICES * LENGTH).reshape(SLICES, LENGTH)


class Flashbax:
    """Its slices may cross an episode's end, so the loss leaves out what follows one."""

    def __init__(self, seed):
        import flashbax
        import jax

        rb = flashbax.make_trajectory_buffer(
            ENVS, SLICES, LENGTH, 1, LENGTH, max_length_time_axis=CAPACITY // ENVS
        )
        row = {"obs": np.zeros(2, "f4"), "label": np.zeros(1, "f4"), "done": np.zeros(1, bool)}
        self.state, self.key = rb.init(row), jax.random.PRNGKey(seed)

        def add(state, step):
            return rb.add(state, {name: column[:, None] for name, column in step.items()})

        def sample(state, key):
            key, own = jax.random.split(key)
            return rb.sample(state, own).experience, key

        self._add, self._sample = jax.jit(add, donate_argnums=0), jax.jit(sample)

    def add(self, step):
        self.state = self._add(self.state, step)

    def sample(self):
        batch, self.key = self._sample(self.state, self.key)
        return {name: torch.from_dlpack(column) for name, column in batch.items()}


def controller(state):
    """It pumps energy in, and balances near the top."""
    cos, sin, speed = state.T
    pumping = -speed * (speed**2 / 2 + 15 * (cos - 1))
    torque = np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, pumping)
    return torque.clip(-2, 2).astype("f4")[:, None]


def main():
    kind, seed, scale = begin({"rbserver": Ours, "TorchRL": TorchRL, "flashbax": Flashbax})
    gru, head = nn.GRU(2, 128, batch_first=True), nn.Linear(128, 1)
    optimizer = torch.optim.Adam([*gru.parameters(), *head.parameters()], 3e-3, fused=True)
    mode = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs, random = gym.make_vec("Pendulum-v1", ENVS, "sync", mode), np.random.default_rng(seed)
    buffer, clock, updates = kind(seed), Clock(), int(UPDATES * scale)
    state, hidden, totals, returns = envs.reset(seed=seed)[0], None, np.zeros(ENVS), []
    for step in range(-FILL, updates):
        if step == 0:
            buffer.sample(), clock.restart(), returns.clear()
        obs, label = state[:, :2].copy(), controller(state)
        action = label + random.normal(0, 2, label.shape)
        if step >= 0:
            with torch.no_grad():
                features, hidden = gru(torch.as_tensor(obs)[:, None], hidden)
                action = head(features[:, 0]).numpy()
        state, reward, _, done, _ = envs.step(action)
        with clock.in_buffer():
            buffer.add({"obs": obs, "label": label, "done": done[:, None]})
        totals += reward
        if done.all():
            returns += totals.tolist()
            hidden, totals = None, np.zeros(ENVS)
        if step < 0:
            continue
        with clock.in_buffer():
            batch = buffer.sample()
        ends = batch["done"].int()
        errors = (head(gru(batch["obs"])[0]) - batch["label"]).square()
        optimizer.zero_grad()
        errors[ends.cumsum(1) == ends].mean().backward()
        optimizer.step()
    clock.report(updates * ENVS, returns)


if __name__ == "__main__":
    main()
