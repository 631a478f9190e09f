"""Play CartPole and write every step to a served table.

    python examples/collector.py cartpole

It follows the weights that a learner publishes, and acts at random until there are some. It ends
when the learner finishes the run.
"""

import argparse
import contextlib
import random

import gymnasium as gym
import torch
from torch import nn

import rbclient

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="*", default=["cartpole"], help="a server's, or each shard's")
parser.add_argument("--table", default="replay")
parser.add_argument("--weights-table", default="weights")
parser.add_argument("--steps", type=int, default=10_000_000)
parser.add_argument("--seed", type=int, help="(default: another one each time)")


def collect(args):
    address = args.address if len(args.address) > 1 else args.address[0]
    replay = rbclient.connect(address, args.table, layout="time")
    try:
        weights = rbclient.connect(args.address[0], args.weights_table)
    except rbclient.NoSuchTable:
        print(f"The server has no table {args.weights_table!r}, so actions stay random.")
        weights = None

    policy = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    seen = None  # The row id of the weights in use.
    random.seed(args.seed)
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=args.seed)

    for step in range(args.steps):
        if weights is not None:
            state_dict, info = weights.latest(newer_than=seen, return_info=True)
            if state_dict is not None:
                policy.load_state_dict(state_dict)
                seen = info["row_id"]

        epsilon = max(0.05, 1 - step / 5_000)
        if seen is None or random.random() < epsilon:
            action = random.randrange(2)
        else:
            with torch.no_grad():
                action = policy(torch.from_numpy(obs)).argmax().item()

        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.add(
            {
                "obs": obs,
                "action": action,
                "reward": reward,
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
        )
        obs = env.reset()[0] if terminated or truncated else next_obs


if __name__ == "__main__":
    torch.set_num_threads(1)
    try:
        with contextlib.suppress(rbclient.Finished, KeyboardInterrupt):
            collect(parser.parse_args())
    except rbclient.ReplayError as error:
        raise SystemExit(f"collector: {error}") from None
