"""Learn CartPole by double DQN from a served table. Sampling and the loss are one compiled graph.

    python examples/learner.py cartpole

It publishes its weights for the collectors, and finishes the run once the policy is good enough.
"""

import argparse
import copy
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rbclient

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="*", default=["cartpole"], help="a server's, or each shard's")
parser.add_argument("--table", default="replay")
parser.add_argument("--weights-table", default="weights")
parser.add_argument("--prioritized", action="store_true", help="the table needs an alpha")
parser.add_argument("--n-step", type=int, default=1, metavar="N")
parser.add_argument("--updates", type=int, default=100_000, help="give up after this many")
parser.add_argument("--goal", type=float, default=450, help="mean return over 20 episodes")
parser.add_argument("--seed", type=int, default=0)

GAMMA = 0.99
BATCH_SIZE = 128
PUBLISH_EVERY = 50
TARGET_EVERY = 100
EVALUATE_EVERY = 1_000


@torch.no_grad()
def evaluate(policy, seed, episodes=20):
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        actions = policy(torch.from_numpy(obs)).argmax(1).numpy()
        obs, reward, terminated, truncated, _ = envs.step(actions)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def learn(args):
    replay = rbclient.connect(
        args.address if len(args.address) > 1 else args.address[0],
        args.table,
        sampler=rbclient.Prioritized(beta=0.4) if args.prioritized else rbclient.Uniform(),
        window=rbclient.NStep(args.n_step, GAMMA) if args.n_step > 1 else None,
        batch_size=BATCH_SIZE,
        seed=args.seed,
    )
    try:
        weights = rbclient.connect(args.address[0], args.weights_table)
    except rbclient.NoSuchTable:
        print(f"The server has no table {args.weights_table!r}, so weights are not published.")
        weights = None

    torch.manual_seed(args.seed)
    policy = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    if weights is not None and (published := weights.latest()):  # Go on after a restart.
        policy.load_state_dict(published)
    target = copy.deepcopy(policy)
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-4, fused=True)

    @torch.compile(fullgraph=True)
    def sampled_loss():
        batch, info = replay.sample(return_info=True)
        discount = info["discount"] if args.n_step > 1 else GAMMA * ~batch["terminated"]
        with torch.no_grad():
            best = policy(batch["next_obs"]).argmax(1, keepdim=True)
            goal = batch["reward"] + discount * target(batch["next_obs"]).gather(1, best)[:, 0]
        value = policy(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        losses = nn.functional.huber_loss(value, goal, reduction="none")
        if args.prioritized:
            replay.update_priority(info, (value - goal).abs())
            losses = losses * info["priority_weight"]
        return losses.mean()

    print("Waiting for rows, then compiling...", flush=True)
    started = time.monotonic()
    score = 0.0
    for update in range(1, args.updates + 1):
        loss = sampled_loss()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 10.0)
        optimizer.step()

        if update % TARGET_EVERY == 0:
            target.load_state_dict(policy.state_dict())
        if update % PUBLISH_EVERY == 0 and weights is not None:
            weights.add(policy.state_dict())
        if update % EVALUATE_EVERY == 0 or update == args.updates:
            score = evaluate(policy, seed=args.seed + update)
            print(
                f"{time.monotonic() - started:5.0f} s  {update:7,} updates  "
                f"{replay.write_count:8,} steps  loss {loss.item():7.3f}  return {score:5.1f}",
                flush=True,
            )
            if score >= args.goal:
                break
            if args.prioritized:
                replay.sampler.beta = min(1.0, replay.sampler.beta + 0.02)

    replay.finish()
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)
    args = parser.parse_args()
    try:
        score = learn(args)
    except rbclient.ReplayError as error:
        raise SystemExit(f"learner: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    if score < args.goal:
        raise SystemExit(f"Gave up at a mean return of {score:.1f}, short of {args.goal:g}.")
    print(f"Solved: a mean return of {score:.1f} over 20 episodes.")
