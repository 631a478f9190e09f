"""Solve CartPole by IMPALA: actors queue whole rollouts, and a learner corrects for their lag.

    python examples/impala.py

Taking rollouts from the queue, V-trace and the loss are one compiled graph.
"""

import argparse
import contextlib
import multiprocessing
import time
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn

import rbclient
import rbserver

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--actors", type=int, default=2)
parser.add_argument("--updates", type=int, default=20_000, help="give up after this many")
parser.add_argument("--goal", type=float, default=475, help="mean return of the last 100 episodes")
parser.add_argument("--seed", type=int, default=0)

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "on_policy.toml"
ENVS, STEPS = 16, 16  # Of one rollout.
BATCH_SIZE = 2  # Rollouts.
GAMMA = 0.99


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def act(address, seed):
    rollouts = rbclient.connect(address, "rollouts")
    weights = rbclient.connect(address, "weights")
    torch.manual_seed(seed)
    policy, seen = network(2), None
    envs = gym.make_vec("CartPole-v1", ENVS)
    obs = torch.from_numpy(envs.reset(seed=seed)[0])
    resetting, returns = torch.zeros(ENVS, dtype=torch.bool), torch.zeros(ENVS)

    with contextlib.suppress(rbclient.Finished, rbclient.Closed, KeyboardInterrupt):
        while True:
            state_dict, info = weights.latest(newer_than=seen, return_info=True)
            if state_dict is not None:
                policy.load_state_dict(state_dict)
                seen = info["row_id"]

            steps = []
            for _ in range(STEPS):
                log_probs = policy(obs).log_softmax(-1)
                action = log_probs.exp().multinomial(1)
                outcome = envs.step(action[:, 0].numpy())[:4]
                next_obs, reward, terminated, truncated = map(torch.from_numpy, outcome)
                ended, returns = terminated | truncated, returns + reward
                steps.append(
                    {
                        "obs": obs,
                        "action": action,
                        "log_prob": log_probs.gather(1, action)[:, 0],
                        "reward": reward,
                        "next_obs": next_obs,
                        "terminated": terminated,
                        "ended": ended,
                        "real": ~resetting,  # The step after an episode's end only resets the env.
                        "return": returns,
                    }
                )
                obs, resetting, returns = next_obs, ended, returns * ~ended
            rollouts.add({key: torch.stack([step[key] for step in steps], 1) for key in steps[0]})


def learn(address, args):
    rollouts = rbclient.connect(address, "rollouts", batch_size=BATCH_SIZE, timeout=120)
    weights = rbclient.connect(address, "weights")
    policy, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=1e-3, fused=True)

    @torch.compile(fullgraph=True)
    def sampled_loss():
        batch = rollouts.sample()  # [BATCH_SIZE, ENVS, STEPS, ...]
        log_probs = policy(batch["obs"]).log_softmax(-1)
        log_prob = log_probs.gather(-1, batch["action"])[..., 0]
        value = critic(batch["obs"])[..., 0]
        with torch.no_grad():
            ratio = (log_prob - batch["log_prob"]).exp().clamp(max=1)
            next_value = critic(batch["next_obs"])[..., 0] * ~batch["terminated"]
            errors = ratio * ((1 - GAMMA) * batch["reward"] + GAMMA * next_value - value)
            # V-trace: each step's error, plus the later ones, fading by `carry` at each step.
            carry = GAMMA * ratio * ~batch["ended"]
            later = torch.ones(STEPS, STEPS, dtype=torch.bool).triu()
            fades = torch.where(later, carry[..., None, :], 1).cumprod(-1)
            fades = torch.cat([torch.ones_like(fades[..., :1]), fades[..., :-1]], -1) * later
            advantage = (fades * errors[..., None, :]).sum(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        losses = 10 * ((value - (value.detach() + advantage)).square() - log_prob * advantage)
        loss = ((losses - 0.003 * entropy) * batch["real"]).mean()
        return loss, batch["return"], batch["ended"]

    started, scores, score = time.monotonic(), [], 0.0
    for update in range(1, args.updates + 1):
        weights.add(policy.state_dict())
        loss, returns, ended = sampled_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        scores = (scores + returns[ended].tolist())[-100:]
        score = sum(scores) / 100
        if update % 250 == 0 or score >= args.goal:
            print(
                f"{time.monotonic() - started:5.0f} s  {update:6,} updates  "
                f"{update * BATCH_SIZE * ENVS * STEPS:9,} steps  return {score:5.1f}",
                flush=True,
            )
        if score >= args.goal:
            break
    rollouts.finish()
    return score


def main(args):
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    name = f"impala-{multiprocessing.current_process().pid}"  # So that two can run at once.
    with rbserver.start(CONFIG, name=name) as server:
        for number in range(args.actors):
            actor_args = (server.address, 1000 * args.seed + number)
            multiprocessing.get_context("fork").Process(
                target=act, args=actor_args, daemon=True
            ).start()
        score = learn(server.address, args)
    if score < args.goal:
        raise SystemExit(f"Gave up at a mean return of {score:.1f}, short of {args.goal:g}.")
    print(f"Solved: a mean return of {score:.1f} over 100 episodes.")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(parser.parse_args())
