"""Swing the pendulum up by SAC, with two DDP learners that share one prioritized table.

    torchrun --nproc-per-node=2 examples/sac_ddp.py

Each rank plays, draws its own batches from everybody's steps, and updates their priorities.
"""

import argparse
import contextlib
import copy
import math
import os
import time

import gymnasium as gym
import torch
import torch.distributed as dist
from torch import nn

import rbclient
import rbserver

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--updates", type=int, default=20_000, help="give up after this many")
parser.add_argument("--goal", type=float, default=-200, help="mean return over 50 episodes")
parser.add_argument("--seed", type=int, default=0)

GAMMA, TAU, TEMPERATURE = 0.98, 0.02, 0.02
BATCH_SIZE = 128  # Of one rank.
ENVS = 4  # Of one rank.
RANDOM_STEPS = 200


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def act(actor, obs):
    """An action from -1 to 1, and its log-probability."""
    mean, log_std = actor(obs).chunk(2, -1)
    log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
    action = (mean + noise * log_std.exp()).tanh()
    density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    return action, (density - (1 - action.square() + 1e-6).log())[:, 0]


def values(critics, obs, action):
    return torch.cat([critic(torch.cat([obs, action], -1)) for critic in critics], -1)


class Agent(nn.Module):
    """Its forward pass gives the whole loss, so that DDP averages all the gradients at once."""

    def __init__(self):
        super().__init__()
        self.actor = network(3, 2)
        self.critics = nn.ModuleList([network(4, 1), network(4, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)

    def forward(self, batch, weight):
        with torch.no_grad():
            action, log_prob = act(self.actor, batch["next_obs"])
            future = (
                values(self.targets, batch["next_obs"], action).amin(-1) - TEMPERATURE * log_prob
            )
        errors = (
            values(self.critics, batch["obs"], batch["action"])
            - (batch["reward"] + GAMMA * future)[:, None]
        )
        action, log_prob = act(self.actor, batch["obs"])
        # The targets judge the actor, so that its loss leaves the critics alone.
        actor_loss = TEMPERATURE * log_prob - values(self.targets, batch["obs"], action).amin(-1)
        return (weight * errors.square().sum(-1) + actor_loss).mean(), errors.detach().abs().mean(
            -1
        )


@torch.no_grad()
def evaluate(actor, seed, episodes):
    envs, total = gym.make_vec("Pendulum-v1", episodes), 0.0
    obs, _ = envs.reset(seed=seed)
    for _ in range(200):
        obs, reward, *_ = envs.step(2 * actor(torch.from_numpy(obs))[:, :1].tanh().numpy())
        total += reward.mean()
    return total


def learn(address, args):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    seed = args.seed * ranks + rank
    torch.manual_seed(seed)
    rb = rbclient.connect(
        address, sampler=rbclient.Prioritized(beta=0.5), batch_size=BATCH_SIZE, seed=seed
    )
    agent = Agent()
    shared = nn.parallel.DistributedDataParallel(
        agent
    )  # It also gives every rank the same weights.
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=3e-3, fused=True)
    envs = gym.make_vec("Pendulum-v1", ENVS)
    obs, _ = envs.reset(seed=seed * ENVS)

    started, score = time.monotonic(), -math.inf
    for update in range(1 - RANDOM_STEPS, args.updates + 1):
        with torch.no_grad():
            action = (
                act(agent.actor, torch.from_numpy(obs))[0]
                if update > 0
                else 2 * torch.rand(ENVS, 1) - 1
            )
        next_obs, reward, _, truncated, _ = envs.step(2 * action.numpy())
        rb.extend(
            {
                "obs": obs,
                "action": action,
                "reward": (reward / 10).astype("float32"),
                "next_obs": next_obs,
            }
        )
        obs = envs.reset()[0] if truncated.all() else next_obs  # Episodes only ever time out.
        if update <= 0:
            continue

        batch, info = rb.sample(return_info=True)
        loss, errors = shared(batch, info["priority_weight"])
        rb.update_priority(info, errors)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for target, source in zip(
                agent.targets.parameters(), agent.critics.parameters(), strict=True
            ):
                target.lerp_(source, TAU)

        if update % 500 == 0 or update == args.updates:
            total = torch.tensor(evaluate(agent.actor, 1000 * seed + update, 50 // ranks))
            dist.all_reduce(total)
            score = total.item() / ranks
            if rank == 0:
                print(
                    f"{time.monotonic() - started:5.0f} s  {update:6,} updates  "
                    f"{rb.write_count:7,} steps  return {score:7.1f}",
                    flush=True,
                )
            if score >= args.goal:
                break
    return score


def main(args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    leads = dist.get_rank() == 0
    name = f"sac-{os.getppid()}"  # The ranks share a parent, and connect() waits for the server.
    with (
        rbserver.start(name=name, capacity="200k", alpha=0.6) if leads else contextlib.nullcontext()
    ):
        score = learn(name, args)
        dist.barrier()
    dist.destroy_process_group()
    if leads and score < args.goal:
        raise SystemExit(f"Gave up at a mean return of {score:.1f}, short of {args.goal:g}.")
    if leads:
        print(f"Solved: a mean return of {score:.1f} over 50 episodes.")


if __name__ == "__main__":
    main(parser.parse_args())
