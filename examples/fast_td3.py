"""TD3 in the style of FastTD3: many envs, the actor, the table and the update on one device.

A whole step is one function. It is compiled, and on a GPU captured in one CUDA graph.
"""

import argparse
import copy
import math
import time

import torch
from torch import nn
from torch.nn import functional

from rbclient import NStep, ReplayBuffer

EPISODE_STEPS, GAMMA, TAU, WIDTH = 200, 0.98, 0.02, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--envs", type=int, default=256)
parser.add_argument("--batch-size", type=int, default=1024)
parser.add_argument("--goal", type=float, default=-175, help="the mean return to stop at")
parser.add_argument("--steps", type=int, default=20_000, help="give up after so many")
parser.add_argument("--eager", action="store_true", help="do not compile")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # The networks are small, and threads that share a busy core stall.
torch.set_default_device(args.device)


class Pendulums:
    """Gymnasium's Pendulum-v1 for a batch of envs, with actions from -1 to 1."""

    def __init__(self, count):
        self.state, self.steps = self.first_states(count), torch.zeros(count, dtype=torch.int64)

    @staticmethod
    def first_states(count):
        angle, speed = 2 * torch.rand(2, count) - 1
        return torch.stack([math.pi * angle, speed], 1)

    def observe(self):
        angle, speed = self.state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), speed / 8], 1)

    def step(self, action):
        """The reward, the observation before any reset, and whether time has run out."""
        (angle, speed), torque = self.state.unbind(1), 2 * action[:, 0]
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state.copy_(torch.stack([angle + 0.05 * speed, speed], 1))
        observation, over = self.observe(), self.steps.add_(1) % EPISODE_STEPS == 0
        self.state.copy_(torch.where(over[:, None], self.first_states(len(over)), self.state))
        return reward, observation, over


def mlp(inputs):
    layers = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(WIDTH, 1))


def values(critics, obs, action):
    return torch.cat([critic(torch.cat([obs, action], 1)) for critic in critics], 1)


actor, critics = nn.Sequential(mlp(3), nn.Tanh()), nn.ModuleList([mlp(4), mlp(4)])
targets = copy.deepcopy(critics).requires_grad_(False)
on_gpu = args.device.startswith("cuda")
optimizer = torch.optim.Adam(
    [*actor.parameters(), *critics.parameters()], 2e-3, fused=True, capturable=on_gpu
)
envs, noise = Pendulums(args.envs), torch.linspace(0.05, 0.8, args.envs)[:, None]
rb = ReplayBuffer(
    1000 * args.envs,
    device=args.device,
    resident=True,
    layout="env",
    window=NStep(3, GAMMA),
    seed=args.seed,
)


def collect_and_compare():
    """One step of every env, and the losses of one batch."""
    with torch.no_grad():
        obs = envs.observe()
        action = (actor(obs) + noise * torch.randn_like(noise)).clamp(-1, 1)
        reward, next_obs, over = envs.step(action)
        row = {"obs": obs, "action": action, "reward": reward / 10, "next_obs": next_obs}
        rb.extend({**row, "done": over, "truncated": over})

        batch, info = rb.sample(args.batch_size, return_info=True)
        smoothing = (0.1 * torch.randn_like(batch["action"])).clamp(-0.3, 0.3)
        next_action = (actor(batch["next_obs"]) + smoothing).clamp(-1, 1)
        later = values(targets, batch["next_obs"], next_action).amin(1)
        target = (batch["reward"] + info["discount"] * later)[:, None].expand(-1, 2)
    critic_loss = functional.mse_loss(values(critics, batch["obs"], batch["action"]), target)
    return critic_loss - values(targets[:1], batch["obs"], actor(batch["obs"])).mean()


loss = collect_and_compare if args.eager else torch.compile(collect_and_compare, fullgraph=True)


def step():
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
    with torch.no_grad():
        for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
            old.lerp_(new, TAU)


@torch.no_grad()
def mean_return():
    trial = Pendulums(1000)
    rewards = [trial.step(actor(trial.observe()))[0] for _ in range(EPISODE_STEPS)]
    return float(sum(rewards).mean())


started = time.perf_counter()
if on_gpu:  # The first steps make the table and the optimizer's state, so they come before.
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()

for count in range(1, args.steps + 1):
    graph.replay() if on_gpu else step()
    if count % 500 == 0:
        rb.check()
        score, seconds = mean_return(), time.perf_counter() - started
        print(f"{count:6,} steps, {len(rb):8,} rows, {seconds:4.0f} s: {score:7.1f}", flush=True)
        if score >= args.goal:
            print(f"Solved: a mean return of {score:.1f}.")
            break
else:
    raise SystemExit(f"No mean return of {args.goal:g} in {args.steps:,} steps.")
