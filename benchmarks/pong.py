"""A million transitions of random Pong, with shared frames and with LZ4 too: their memory, their
bits, their snapshots, and the speed of sampling them.

The plain table holds a tenth as many, which is still far beyond any cache.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import xxhash
from ale_py.vector_env import AtariVectorEnv

import rbclient
from timing import medians

CAPACITY, ENVS = 1_000_000, 64


def snapshot_bytes(rb):
    with tempfile.TemporaryDirectory() as folder:
        rb.dumps(folder)
        return (Path(folder) / "snapshot.rbs").stat().st_size


def digests(rows):
    pairs = zip(rows["obs"], rows["next_obs"], strict=True)
    return [xxhash.xxh3_64_intdigest(b"".join(np.asarray(a) for a in pair)) for pair in pairs]


torch.set_num_threads(1)
envs, random = AtariVectorEnv("pong", ENVS), np.random.default_rng(0)
options = {"frames": [rbclient.Frames(["obs", "next_obs"])], "layout": "env"}
stack = rbclient.Compressed((4, 84, 84), "uint8", "lz4", ratio=20)
rest = {"action": "int64", "reward": "int32", "done": "bool"}
schema = {"obs": stack, "next_obs": stack} | {k: rbclient.Field((), v) for k, v in rest.items()}
rb = rbclient.ReplayBuffer(CAPACITY, **options)
small = rbclient.ReplayBuffer(CAPACITY, schema=schema, **options)
obs, playing = envs.reset(seed=0)[0].copy(), np.ones(ENVS, bool)
written = np.ones(CAPACITY, np.uint64)
while rb.write_count < 1.5 * CAPACITY:  # So that all the rings come round.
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
    small.add(step, streams=np.flatnonzero(playing))
    obs, playing = next_obs.copy(), ~(terminated | truncated)

plain = rbclient.ReplayBuffer(CAPACITY // 10)
for first in range(0, plain.capacity, 1000):
    plain.extend(rb[first : first + 1000])
for name, table in (("frames=", rb), ("frames= and LZ4", small)):
    parts = (digests(table[first : first + 1000]) for first in range(0, CAPACITY, 1000))
    wrong = (np.concatenate([np.array(part, np.uint64) for part in parts]) != written).sum()
    size = table.stats()["bytes"]
    print(f"{name}: {len(table):,} rows in {size / 1e9:.2f} GB, of which {wrong} differ")
    print(f"  a snapshot is {snapshot_bytes(table) / size:.2f}x that")
    for count in (32, 256):
        ours, theirs = medians([lambda own=t, n=count: own.sample(n) for t in (table, plain)])
        print(f"  sample {count}: {ours:,.0f} us, against {theirs:,.0f} us in a plain table")
