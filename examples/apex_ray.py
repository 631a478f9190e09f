"""Ape-X solves CartPole from a table in shards, while one shard is killed and comes back.

    python examples/apex_ray.py                  # on a cluster of two nodes on this machine
    python examples/apex_ray.py --address auto   # on a running cluster

Each collector explores at its own rate, and gives its rows their first priorities.
"""

import argparse
import contextlib
import copy
import os
import time

import gymnasium as gym
import numpy as np
import ray

import rbclient
from rbclient.integrations.ray import serve

GAMMA, N_STEP, BATCH_SIZE, STEPS_PER_WRITE = 0.99, 5, 256, 50


def q_values(weights, obs):
    """The learner's network in NumPy, so that collectors need no torch."""
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        obs = np.maximum(obs @ matrix.T + bias, 0)
    return obs @ weights[-2].T + weights[-1]


class Board:
    """Holds the newest weights."""

    def post(self, weights):
        self.weights = weights

    def read(self):
        return self.weights


def collect(replay, board, epsilon, seed):
    rb = replay.connect(layout="time", output="numpy")
    env, random = gym.make("CartPole-v1"), np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    keys = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    with contextlib.suppress(rbclient.Finished):
        while True:
            weights, steps = ray.get(board.read.remote()), []
            for _ in range(STEPS_PER_WRITE):
                greedy = q_values(weights, obs).argmax()
                action = random.integers(2) if random.random() < epsilon else greedy
                next_obs, reward, terminated, truncated, _ = env.step(action)
                steps.append((obs, action, np.float32(reward), next_obs, terminated, truncated))
                obs = env.reset()[0] if terminated or truncated else next_obs
            rows = dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))
            future = GAMMA * q_values(weights, rows["next_obs"]).max(1) * ~rows["terminated"]
            value = q_values(weights, rows["obs"])[np.arange(STEPS_PER_WRITE), rows["action"]]
            rb.extend(rows, priority=abs(rows["reward"] + future - value))


def evaluate(weights, seed, episodes=20):
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(q_values(weights, obs).argmax(1))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def learn(replay, args):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    policy = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    target, optimizer = (
        copy.deepcopy(policy),
        torch.optim.Adam(policy.parameters(), 2e-3, fused=True),
    )

    def weights():
        return [weight.detach().numpy().copy() for weight in policy.parameters()]

    board = ray.remote(num_cpus=0)(Board).remote()
    ray.get(board.post.remote(weights()))
    collector = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(collect)
    epsilons = 0.4 ** np.linspace(1, 4, args.collectors)
    collectors = [collector.remote(replay, board, e, args.seed + n) for n, e in enumerate(epsilons)]
    window = rbclient.NStep(N_STEP, GAMMA)
    rb = replay.connect(sampler=rbclient.Prioritized(beta=0.4), window=window, seed=args.seed)

    def sampled_loss():
        batch, info = rb.sample(BATCH_SIZE, return_info=True)
        with torch.no_grad():
            best = policy(batch["next_obs"]).argmax(1, keepdim=True)
            future = target(batch["next_obs"]).gather(1, best)[:, 0]
        goal = batch["reward"] + info["discount"] * future
        value = policy(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        rb.update_priority(info, (value - goal).abs())
        losses = nn.functional.huber_loss(value, goal, reduction="none")
        return (losses * info["priority_weight"]).mean(), info["index"]

    step = sampled_loss if args.eager else torch.compile(sampled_loss, fullgraph=True)
    started, victim, state = time.monotonic(), len(replay.actors) - 1, "up"
    for update in range(1, args.updates + 1):
        loss, slots = step()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 20 == 0:
            board.post.remote(weights())
        if update % 20 == 0:
            target.load_state_dict(policy.state_dict())

        if update == args.kill_at:
            ray.kill(replay.actors[victim], no_restart=False)
            print(f"Killed shard {victim}.", flush=True)
            state = "dying"
        elif state == "dying" and victim not in rb.stats()["shards"]:
            state = "lost"
        elif state == "lost" and (slots % len(replay.actors) == victim).any():
            print(f"Shard {victim} is back in the batches, at update {update:,}.", flush=True)
            state = "back"
        if update % 250 == 0:
            score = evaluate(weights(), args.seed + update)
            print(
                f"{time.monotonic() - started:4.0f} s {update:7,} updates {len(rb):7,} rows  "
                f"return {score:5.1f}",
                flush=True,
            )
            if score >= args.goal and state == "back":
                break
    rb.finish()
    ray.get(collectors)
    return score if state == "back" else 0.0


@contextlib.contextmanager
def cluster(address, nodes, collectors):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with contextlib.ExitStack() as stack:
        if own := address is None:
            from ray.cluster_utils import Cluster

            stack.callback((made := Cluster()).shutdown)
            for _ in range(nodes):
                made.add_node(
                    num_cpus=-(-collectors // nodes),
                    node_ip_address="127.0.0.1",
                    include_dashboard=False,
                    object_store_memory=100 << 20,
                )
            address = made.address
        stack.enter_context(ray.init(address, **({"_node_ip_address": "127.0.0.1"} if own else {})))
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="of a Ray cluster (default: make one)")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--kill-at", type=int, default=300, metavar="UPDATE")
    parser.add_argument("--updates", type=int, default=30_000, help="give up after this many")
    parser.add_argument("--goal", type=float, default=475, help="mean return over 20 episodes")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    table = {
        "capacity": 50_000,
        "alpha": 0.6,
        "min_size": 500,
        "samples_per_insert": 8,
        "tolerance": 10_000,
    }
    with (
        cluster(args.address, args.shards, args.collectors),
        serve(shards=args.shards, **table) as replay,
    ):
        score = learn(replay, args)
    if score < args.goal:
        raise SystemExit(f"Gave up at a mean return of {score:.1f}, short of {args.goal:g}.")
    print(f"Solved: a mean return of {score:.1f} over 20 episodes.")
