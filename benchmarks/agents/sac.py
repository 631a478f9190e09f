"""Prioritized SAC on Pendulum. Four collector processes each take one step for each update.

A buffer's `writer` is sent to the collectors. It is called with a list of rows.
"""

import contextlib
import copy
import functools
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from agents.run import Clock, as_tensors, begin

CAPACITY, UPDATES, BATCH, COLLECTORS, HEAD_START, WRITE = 1_000_000, 3000, 256, 4, 400, 8
ALPHA, BETA = 0.6, 0.4
SHAPES = {"obs": (3,), "action": (1,), "reward": (1,), "next_obs": (3,)}
SPAWN = torch.multiprocessing.get_context("spawn")


def stacked(rows):
    return {name: np.stack([row[name] for row in rows]) for name in SHAPES}


class Ours:
    def __init__(self, seed, stack):
        import rbclient
        import rbserver

        server = stack.enter_context(rbserver.start(capacity=CAPACITY, alpha=ALPHA))
        self.rb = rbclient.connect(
            server.address, sampler=rbclient.Prioritized(beta=BETA), seed=seed
        )
        self.writer, self.update = self.rb.extend, self.rb.update_priority

    def sample(self):
        batch, info = self.rb.sample(BATCH, return_info=True)
        return batch, info["priority_weight"], info


class TorchRL:
    """With `sync=False`, which is how it shares a prioritized buffer."""

    def __init__(self, seed, stack):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

        options = {"alpha": ALPHA, "beta": BETA, "shared": True, "sync": False}
        self.rb = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(CAPACITY), **options)
        self.rb.extend(TensorDict({k: torch.zeros(1, *shape) for k, shape in SHAPES.items()}, [1]))
        self.writer = functools.partial(self.write, self.rb)
        self.update = self.rb.update_priority

    @staticmethod
    def write(rb, rows):
        from tensordict import TensorDict

        rb.extend(TensorDict(as_tensors(stacked(rows)), [len(rows)]))

    def sample(self):
        batch, info = self.rb.sample(BATCH, return_info=True)
        return batch, info["priority_weight"], info["index"]


class Cpprb:
    def __init__(self, seed, stack):
        import cpprb

        fields = {name: {"shape": shape} for name, shape in SHAPES.items()}
        self.rb = cpprb.MPPrioritizedReplayBuffer(CAPACITY, fields, alpha=ALPHA, ctx=SPAWN)
        self.writer = functools.partial(self.write, self.rb)

    @staticmethod
    def write(rb, rows):
        rb.add(**stacked(rows))

    def sample(self):
        batch = self.rb.sample(BATCH, BETA)
        slots = batch.pop("indexes")
        return as_tensors(batch), torch.as_tensor(batch["weights"]).flatten(), slots

    def update(self, slots, priority):
        self.rb.update_priorities(slots, priority.numpy())


class Reverb:
    """Its server runs in the learner's process. It has no largest priority, so new rows get 10."""

    def __init__(self, seed, stack):
        import reverb
        import tensorflow as tf

        selectors = reverb.selectors.Prioritized(ALPHA), reverb.selectors.Fifo()
        specs = {name: tf.TensorSpec(shape, "float32") for name, shape in SHAPES.items()}
        limiter = reverb.rate_limiters.MinSize(BATCH)
        server = reverb.Server([reverb.Table("t", *selectors, CAPACITY, limiter, signature=specs)])
        stack.callback(server.stop)
        address = f"localhost:{server.port}"
        self.client, self.writer = reverb.Client(address), functools.partial(self.write, address)
        dataset = reverb.TrajectoryDataset.from_table_signature(address, "t", 2 * BATCH)
        self.batches = dataset.batch(BATCH).as_numpy_iterator()

    @staticmethod
    @functools.cache
    def writer_to(address):
        import reverb

        return reverb.Client(address).trajectory_writer(num_keep_alive_refs=1)

    @staticmethod
    def write(address, rows):
        writer = Reverb.writer_to(address)
        for row in rows:
            writer.append(row)
            writer.create_item("t", 10.0, {name: writer.history[name][-1] for name in SHAPES})
        writer.flush()

    def sample(self):
        info, batch = next(self.batches)
        weights = (info.probability.min() / info.probability) ** BETA
        return {k: torch.tensor(v) for k, v in batch.items()}, torch.tensor(weights), info.key

    def update(self, keys, priority):
        self.client.mutate_priorities("t", dict(zip(keys.tolist(), priority.tolist(), strict=True)))


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


def act(actor, obs):
    """An action, and the log of its density."""
    mean, log_std = actor(obs).chunk(2, -1)
    noise, log_std = torch.randn_like(mean), log_std.clamp(-5, 2)
    action = torch.tanh(mean + noise * log_std.exp())
    return action, -(noise**2) / 2 - log_std - torch.log1p(1e-6 - action**2)


def collect(write, actor, allowed, done, returns, seed):
    """It keeps to `allowed` steps, counts its own in `done`, and fills `returns`."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env = gym.make("Pendulum-v1")
    obs, total, episode = env.reset(seed=seed)[0], 0.0, 0
    while True:
        while done + WRITE > allowed:
            time.sleep(0.02)
        rows = []
        for _ in range(WRITE):
            with torch.no_grad():
                action = act(actor, torch.as_tensor(obs))[0].numpy()
            next_obs, reward, _, truncated, _ = env.step(2 * action)
            values = obs, action, np.array([reward], "f4"), next_obs
            rows.append(dict(zip(SHAPES, values, strict=True)))
            obs, total = next_obs, total + reward
            if truncated:
                returns[episode] = total
                obs, total, episode = env.reset()[0], 0.0, episode + 1
        write(rows)
        done += WRITE


def learner(actor):
    """Makes one update, and returns the new priorities."""
    critics = nn.ModuleList(network(4, 1) for _ in range(2))
    targets = copy.deepcopy(critics)
    optimizers = [torch.optim.Adam(own.parameters(), 1e-3, fused=True) for own in (critics, actor)]

    def values(networks, obs, action):
        return torch.cat([own(torch.cat([obs, action], 1)) for own in networks], 1)

    def soft_value(networks, obs):
        action, log_density = act(actor, obs)
        return values(networks, obs, action).amin(1, keepdim=True) - 0.1 * log_density

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()

    def learn(batch, weights):
        with torch.no_grad():
            wanted = batch["reward"] + 0.98 * soft_value(targets, batch["next_obs"])
        errors = values(critics, batch["obs"], batch["action"]) - wanted
        descend(optimizers[0], (weights * errors.square().sum(1)).mean())
        descend(optimizers[1], -soft_value(critics, batch["obs"]).mean())
        for target, own in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.lerp_(own.data, 0.02)
        return errors.detach().abs().mean(1) + 1e-3

    return learn


def main(stack):
    buffers = {"rbserver": Ours, "TorchRL": TorchRL, "cpprb": Cpprb, "Reverb": Reverb}
    kind, seed, scale = begin(buffers)
    actor, updates = network(3, 2).share_memory(), int(UPDATES * scale)
    learn, buffer, clock = learner(actor), kind(seed, stack), Clock()
    allowed, done = torch.tensor(HEAD_START), torch.zeros(COLLECTORS, dtype=torch.int64)
    returns = torch.full((COLLECTORS, (HEAD_START + updates) // 200 + 1), torch.nan)
    for n in range(COLLECTORS):
        given = buffer.writer, actor, allowed, done[n], returns[n], seed * COLLECTORS + n
        (collector := SPAWN.Process(target=collect, args=given)).start()
        stack.callback(collector.kill)
    while done.min() < HEAD_START:
        assert len(SPAWN.active_children()) >= COLLECTORS, "a collector has failed"
        time.sleep(0.1)
    for update in range(-10, updates):
        if update == 0:
            clock.restart()
        with clock.in_buffer():
            batch, weights, rows = buffer.sample()
        priority = learn(batch, weights)
        with clock.in_buffer():
            buffer.update(rows, priority)
        allowed += 1
    in_order = returns.T.flatten()
    clock.report(done.sum().item() - COLLECTORS * HEAD_START, in_order[~in_order.isnan()].tolist())


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(stack)
