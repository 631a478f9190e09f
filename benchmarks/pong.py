"""A million transitions of random Pong: their memory, their bits, and the speed of sampling them.

The plain table holds a tenth as many, which is still far beyond any cache.
"""

import os
from pathlib import Path

import numpy as np
import torch
import xxhash
from ale_py.vector_env import AtariVectorEnv

import rbclient
from timing import medians

CAPACITY, ENVS = 1_000_000, 64


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def digests(rows):
    pairs = zip(rows["obs"], rows["next_obs"], strict=True)
    return [xxhash.xxh3_64_intdigest(b"".join(np.asarray(a) for a in pair)) for pair in pairs]


torch.set_num_threads(1)
envs, random = AtariVectorEnv("pong", ENVS), np.random.default_rng(0)
rb = rbclient.ReplayBuffer(CAPACITY, frames=[rbclient.Frames(["obs", "next_obs"])], layout="env")
obs, playing = envs.reset(seed=0)[0].copy(), np.ones(ENVS, bool)
written, before = np.ones(CAPACITY, np.uint64), resident()
while rb.write_count < 1.2 * CAPACITY:  # So that both rings come round.
    action = random.integers(0, 6, ENVS)
    next_obs, reward, terminated, truncated, _ = envs.step(action)
    step = {
        "obs": obs,
        "action": action,
        "reward": reward,
        "next_obs": next_obs,
        "done": terminated,
    }
    step = {name: column[playing] for name, column in step.items()}
    written[rb.add(step, streams=np.flatnonzero(playing)).numpy()] = digests(step)
    obs, playing = next_obs.copy(), ~(terminated | truncated)

size, grown = rb.stats()["bytes"], resident() - before
print(f"{len(rb):,} rows in {size / 1e9:.2f} GB; the process grew by {grown / 1e9:.2f} GB")
plain, wrong = rbclient.ReplayBuffer(CAPACITY // 10), 0
for first in range(0, CAPACITY, 1000):
    rows = rb[first : first + 1000]
    wrong += int((np.array(digests(rows), np.uint64) != written[first : first + 1000]).sum())
    if first < plain.capacity:
        plain.extend(rows)
print(f"{wrong} rows differ from what was written")
for count in (32, 256):
    ours, theirs = medians([lambda table=t, n=count: table.sample(n) for t in (rb, plain)])
    print(f"sample {count}: {ours:,.0f} us, against {theirs:,.0f} us without frames=")
