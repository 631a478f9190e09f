"""DQN with one env and the network of Mnih et al. Random play fills the buffer first.

The game is the start of Road Runner, which it begins to learn within minutes on a CPU.
"""

import copy

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch import nn

from agents.run import Clock, as_tensors, begin

CAPACITY, STEPS, BATCH, EVERY, ACTIONS = 20_000, 12_000, 32, 4, 18


class Ours:
    def __init__(self, seed):
        import rbclient

        frames = [rbclient.Frames(["obs", "next_obs"])]
        rb = rbclient.ReplayBuffer(CAPACITY, frames=frames, batch_size=BATCH, seed=seed)
        self.add, self.sample = rb.extend, rb.sample


class Baselines:
    """With `optimize_memory_usage`, which stores each stack once."""

    def __init__(self, seed):
        from gymnasium.spaces import Box, Discrete
        from stable_baselines3.common.buffers import ReplayBuffer

        spaces = Box(0, 255, (4, 84, 84), np.uint8), Discrete(ACTIONS)
        options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        self.rb = ReplayBuffer(CAPACITY, *spaces, "cpu", **options)

    def add(self, step):
        self.rb.add(*(step[name] for name in ("obs", "next_obs", "action", "reward", "done")), [])

    def sample(self):
        obs, action, next_obs, done, reward = self.rb.sample(BATCH)[:5]
        flat = {"action": action[:, 0], "reward": reward[:, 0], "done": done[:, 0]}
        return {"obs": obs, "next_obs": next_obs, **flat}


class TorchRL:
    def __init__(self, seed):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        rb = ReplayBuffer(storage=LazyTensorStorage(CAPACITY), batch_size=BATCH)
        self.add = lambda step: rb.extend(TensorDict(as_tensors(step), [1]))
        self.sample = rb.sample


def network():
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)]
    layers += [nn.Flatten(), nn.Linear(3136, 512)]
    return nn.Sequential(*(m for own in layers for m in (own, nn.ReLU())), nn.Linear(512, ACTIONS))


def main():
    kind, seed, scale = begin({"rbserver": Ours, "SB3": Baselines, "TorchRL": TorchRL})
    q, buffer, clock, steps = network(), kind(seed), Clock(), int(STEPS * scale)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-4, fused=True)
    env = AtariVectorEnv("road_runner", 1, max_num_frames_per_episode=1000)
    random = np.random.default_rng(seed)
    obs, returns, total = env.reset(seed=seed)[0].copy(), [], 0.0
    for step in range(-CAPACITY, steps):
        if step == 0:
            clock.restart(), returns.clear()
        action = random.integers(0, ACTIONS, 1)
        if random.random() < min(10 * step / steps, 0.98):
            with torch.no_grad():
                action = q(torch.as_tensor(obs) / 255).argmax(1).numpy()
        next_obs, reward, done, truncated, _ = env.step(action)
        row = {"action": action, "reward": reward.astype("f4"), "done": done}
        with clock.in_buffer():
            buffer.add({"obs": obs, "next_obs": next_obs, **row})
        obs, total = next_obs.copy(), total + reward.item()
        if done or truncated:
            returns.append(total)
            obs, total = env.reset()[0].copy(), 0.0
        if step < 0 or step % EVERY:
            continue
        with clock.in_buffer():
            batch = buffer.sample()
        with torch.no_grad():
            later = target(batch["next_obs"] / 255).amax(1) * (1 - batch["done"].float())
        values = q(batch["obs"] / 255).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.huber_loss(values, batch["reward"] + 0.99 * later).backward()
        optimizer.step()
        if step % 1000 == 0:
            target.load_state_dict(q.state_dict())
    clock.report(steps, returns)


if __name__ == "__main__":
    main()
