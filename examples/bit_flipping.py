"""DQN learns to flip 20 bits into a goal, with hindsight. With --ratio 0 it never sees a reward."""

import argparse
import copy
import time

import torch
from torch import nn

from rbclient import Hindsight, ReplayBuffer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--bits", type=int, default=20)
parser.add_argument("--ratio", type=float, default=0.8, help="the share of hindsight goals")
parser.add_argument("--rounds", type=int, default=150)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

BITS, ENVS, UPDATES, GAMMA = args.bits, 32, 40, 0.9
torch.manual_seed(args.seed)
torch.set_num_threads(1)


def reward_fn(state, goal):
    return (state == goal).all(1).float() - 1


hindsight = Hindsight("goal", "next_state", reward_fn, args.ratio, "future")
rb = ReplayBuffer(100_000, layout="env", window=hindsight, batch_size=128, seed=args.seed)
network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), 2e-3, fused=True)


def q_values(net, state, goal):
    return net(torch.cat([state, goal], 1) * 2.0 - 1)


@torch.no_grad()
def play(envs, epsilon, record):
    """One episode of each env. Returns the share that reached their goal."""
    state, goal = torch.rand(2, envs, BITS) < 0.5
    playing = torch.arange(envs)
    for step in range(BITS):
        action = q_values(network, state, goal).argmax(1)
        explore = torch.rand(len(action)) < epsilon
        action = torch.where(explore, torch.randint_like(action, BITS), action)
        next_state = state ^ nn.functional.one_hot(action, BITS).bool()
        reward = reward_fn(next_state, goal)
        if record:
            row = {"state": state, "goal": goal, "action": action, "next_state": next_state}
            done = (reward == 0) | (step == BITS - 1)
            rb.add({**row, "reward": reward, "done": done}, streams=playing)
        state, goal, playing = (tensor[reward < 0] for tensor in (next_state, goal, playing))
    return 1 - len(playing) / envs


def learn():
    batch = rb.sample()
    with torch.no_grad():
        future = q_values(target, batch["next_state"], batch["goal"]).amax(1).clamp(max=0)
        # Reaching a goal ends the episode, whether or not it was the goal at the time.
        wanted = batch["reward"] + GAMMA * future * (batch["reward"] < 0)
    chosen = q_values(network, batch["state"], batch["goal"]).gather(1, batch["action"][:, None])
    optimizer.zero_grad()
    nn.functional.mse_loss(chosen[:, 0], wanted).backward()
    optimizer.step()


started, success = time.perf_counter(), 0.0
for round_ in range(1, args.rounds + 1):
    play(ENVS, 0.2, record=True)
    for _ in range(UPDATES):
        learn()
    target.load_state_dict(network.state_dict())
    if round_ % 10 == 0:
        success = play(1000, 0.0, record=False)
        print(f"{rb.write_count:,} steps, {round_ * UPDATES:,} updates: {success:.1%} solved")
        if success >= 0.95:
            break
verdict = "Solved" if success >= 0.95 else "Not solved"
print(f"{verdict}: {success:.1%} of new goals, in {time.perf_counter() - started:.0f} s.")
