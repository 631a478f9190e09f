"""What parts of rows cost beside whole ones, and hindsight beside Stable-Baselines3's."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.her import HerReplayBuffer

from rbclient import Hindsight, ReplayBuffer
from timing import medians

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
    for steps in (50, 1000):
        hindsight(steps)
