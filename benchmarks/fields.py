"""What parts of rows, offsets and filters cost, and hindsight beside Stable-Baselines3's."""

import random
import statistics
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.her import HerReplayBuffer

from rbclient import Best, Hindsight, Offsets, Prioritized, ReplayBuffer, Reservoir, Slice
from timing import medians, ratio, take_turns, timed
from workloads import STATE

ROWS, BATCH = 20_000, 256
GOAL_ROWS, ENVS = 200_000, 4


def parts():
    small = {"latent": torch.zeros(ROWS, 256), "reward": torch.zeros(ROWS)}
    wide, narrow = ReplayBuffer(ROWS), ReplayBuffer(ROWS)
    wide.extend({"obs": torch.ones(ROWS, 2, 4, 84, 84, dtype=torch.uint8), **small})
    narrow.extend(small)
    infos = [wide.sample(BATCH, keys=["reward"], return_info=True)[1] for _ in range(500)]
    latent, turns = {"latent": torch.ones(BATCH, 256)}, iter(range(10**9))
    lines = {
        "sample, every field": lambda: wide.sample(BATCH),
        "sample, keys= the small fields": lambda: wide.sample(BATCH, keys=["latent", "reward"]),
        "sample, a table of only those": lambda: narrow.sample(BATCH),
        "update the latent": lambda: wide.update(infos[next(turns) % 500], latent),
        "the same, in a table of only those": lambda: narrow.update(
            infos[next(turns) % 500], latent
        ),
    }
    for name, time in zip(lines, medians(list(lines.values())), strict=True):
        print(f"| {name} | {time:,.0f} |")


def report(name, own, peer):
    timed(own, 3)()  # A reader takes notes of the rows that it meets.
    times = take_turns([timed(own), timed(peer)])
    cells = [f"{statistics.median(each):,.0f}" for each in times]
    print(f"| {name} | {' | '.join(cells)} | {ratio(*times).median:.2f}x |", flush=True)


def offsets():
    """Two images and 16 actions, beside one memcpy of as many bytes from as much memory."""
    rb = ReplayBuffer(ROWS, layout="time", window=Offsets({"image": [-1, 0], "action": range(16)}))
    images, done = np.ones((ROWS, 3, 96, 96), np.uint8), np.arange(ROWS) % 200 == 199
    rb.extend({"image": images, "action": torch.ones(ROWS, 7), "done": done})
    source = images.reshape(-1)
    for count in 32, BATCH:
        target = source[: count * (2 * images[0].size + 16 * 28 + 1)].copy()

        def copy(target=target):
            np.copyto(target, source[random.randrange(source.size - target.size) :][: target.size])

        report(f"Offsets, {count}; a plain copy", partial(rb.sample, count), copy)


def filters():
    for sampler in None, Prioritized():
        rb = ReplayBuffer(STATE.capacity, sampler=sampler)
        tasks = np.random.default_rng(0).integers(10, size=STATE.capacity)
        rb.extend({**STATE.rows(STATE.capacity), "task": tasks})
        for count in BATCH, 4096:
            plain = partial(rb.sample, count)
            name = f"where=, a tenth of {count:,} {type(rb.sampler).__name__}; none"
            report(name, partial(plain, where={"task": 3}), plain)


def episodes():
    rb = ReplayBuffer(STATE.capacity, layout="time", window=Slice(4, weight="episode"))
    STATE.fill(rb.extend)
    by_slice = rb.view(window=Slice(4))
    report(
        'weight="episode", 256; by slice',
        partial(rb.sample, BATCH),
        partial(by_slice.sample, BATCH),
    )


def keeping():
    rows, first = STATE.rows(64), np.random.default_rng(0).random(STATE.capacity)
    tables = [ReplayBuffer(STATE.capacity, keep=k) for k in (Best("score"), Reservoir(), None)]
    for rb in tables:
        rb.extend({**STATE.rows(STATE.capacity), "score": first})
    scores = 1 + np.arange(64.0)

    def write(rb):
        rb.extend({**rows, "score": np.add(scores, 64, out=scores)})

    for rb, name in zip(tables, ("Best, all kept", "Reservoir"), strict=False):
        report(f"extend 64, {name}; a ring", partial(write, rb), partial(write, tables[-1]))


def reward(achieved, goal, _=None):
    return -(np.linalg.norm(achieved - goal, axis=1) > 0.05).astype(np.float32)


class Reach(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (4,))
    observation_space = gym.spaces.Dict(
        observation=gym.spaces.Box(-1, 1, (25,)),
        achieved_goal=gym.spaces.Box(-1, 1, (3,)),
        desired_goal=gym.spaces.Box(-1, 1, (3,)),
    )
    compute_reward = staticmethod(reward)


def hindsight(episode):
    spaces = Reach.observation_space, Reach.action_space
    theirs = HerReplayBuffer(GOAL_ROWS, *spaces, DummyVecEnv([Reach] * ENVS), "cpu", ENVS)
    goals = [("obs", "desired_goal"), ("next_obs", "desired_goal")]
    window = Hindsight(goals, ("next_obs", "achieved_goal"), reward)
    ours = ReplayBuffer(GOAL_ROWS, layout="env", window=window, output="numpy")
    obs = {key: np.ones((ENVS, *space.shape), "f4") for key, space in spaces[0].items()}
    action, rewards = np.ones((ENVS, 4), "f4"), np.zeros(ENVS, "f4")
    for step in range(GOAL_ROWS // ENVS):
        done = np.full(ENVS, step % episode == episode - 1)
        theirs.add(obs, obs, action, rewards, done, [{}] * ENVS)
        ours.add({"obs": obs, "next_obs": obs, "action": action, "reward": rewards, "done": done})
    own, peer = medians([lambda: ours.sample(BATCH), lambda: theirs.sample(BATCH)])
    print(f"| Episodes of {episode:,} | {own:,.0f} | {peer:,.0f} | {peer / own:.1f}x |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts()
    offsets(), filters(), episodes(), keeping()
    for steps in (50, 1000):
        hindsight(steps)
