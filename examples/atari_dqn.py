"""Learn an Atari game by double DQN, from a table that stores each frame once.

    python examples/atari_dqn.py --game pong --device cuda --collectors 8

A million transitions take 7.7 GB. Each collector is a fresh process, which loads neither the
compiler nor CUDA: only the learner's calls bring those in.
"""

import argparse
import contextlib
import copy
import multiprocessing
import time

import torch
from torch import nn

import rbclient
import rbserver

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--game", default="pong")
parser.add_argument("--device", default="cpu")
parser.add_argument("--collectors", type=int, default=2)
parser.add_argument("--capacity", default="1M")
parser.add_argument("--min-size", default="20k")
parser.add_argument("--updates", type=int, default=250_000)
parser.add_argument("--eager", action="store_true", help="do not compile")
parser.add_argument("--seed", type=int, default=0)

ENVS = 8  # Of one collector.
BATCH_SIZE = 64
GAMMA = 0.99


def network(actions):
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
    )


def make_envs(game, count):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, count, num_threads=1)  # Grey 84 x 84 frames, in stacks of four.


@torch.no_grad()
def collect(addresses, game, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    replay = rbclient.connect(addresses[0], layout="env")
    weights = rbclient.connect(addresses[1])
    envs = make_envs(game, ENVS)
    actions = envs.single_action_space.n
    policy, seen = network(actions), None
    obs = torch.tensor(envs.reset(seed=seed)[0])
    playing, score, scores = torch.ones(ENVS, dtype=torch.bool), torch.zeros(ENVS), []

    with contextlib.suppress(rbclient.Finished, rbclient.Closed, KeyboardInterrupt):
        while True:
            state_dict, info = weights.latest(newer_than=seen, return_info=True)
            if state_dict is not None:
                policy.load_state_dict(state_dict)
                seen = info["row_id"]
            action = torch.randint(actions, (ENVS,))
            if seen is not None:
                epsilon = max(0.02, 1 - replay.write_count / 150_000)
                action = action.where(torch.rand(ENVS) < epsilon, policy(obs / 255).argmax(1))

            next_obs, reward, terminated, truncated = map(
                torch.tensor, envs.step(action.numpy())[:4]
            )
            step = {
                "obs": obs,
                "action": action,
                "reward": reward.float(),
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
            # The step after an episode's end only resets that env.
            replay.add(
                {key: value[playing] for key, value in step.items()},
                streams=playing.nonzero()[:, 0],
            )
            obs, playing = next_obs, ~(terminated | truncated)
            scores += (score + reward)[~playing].tolist()
            score = (score + reward) * playing
            if len(scores) >= 2 * ENVS:
                print(
                    f"{replay.write_count:10,} steps: mean score {sum(scores) / len(scores):.1f}",
                    flush=True,
                )
                scores = []


def scaled(batch):
    return {**batch, "obs": batch["obs"] / 255, "next_obs": batch["next_obs"] / 255}


def learn(addresses, args):
    replay = rbclient.connect(
        addresses[0],
        window=rbclient.NStep(3, GAMMA),
        batch_size=BATCH_SIZE,
        device=args.device,
        prefetch=2,
        transform=scaled,  # On the device, so that a quarter of the bytes cross to it.
        seed=args.seed,
    )
    weights = rbclient.connect(addresses[1])
    torch.manual_seed(args.seed)
    policy = network(make_envs(args.game, 1).single_action_space.n).to(args.device)
    target = copy.deepcopy(policy)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1.5e-4, eps=1.5e-4, fused=True)

    @torch.compile(fullgraph=True, disable=args.eager)
    def sampled_loss():
        batch, info = replay.sample(return_info=True)
        with torch.no_grad():
            best = policy(batch["next_obs"]).argmax(1, keepdim=True)
            goal = (
                batch["reward"] + info["discount"] * target(batch["next_obs"]).gather(1, best)[:, 0]
            )
        value = policy(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        return nn.functional.huber_loss(value, goal)

    started = time.monotonic()
    for update in range(1, args.updates + 1):
        loss = sampled_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if update % 500 == 0:
            target.load_state_dict(policy.state_dict())
        if update % 100 == 0:
            weights.add(policy.state_dict())
        if update % 5_000 == 0 or update == args.updates:
            stats = replay.stats()
            print(
                f"{time.monotonic() - started:6.0f} s  {update:8,} updates  "
                f"{stats['write_count']:10,} steps in {stats['bytes'] / 1e6:,.0f} MB  "
                f"loss {loss.item():.4f}",
                flush=True,
            )
    replay.finish()


def main(args):
    frames = [rbclient.Frames(["obs", "next_obs"], axis=0)]
    settings = {"capacity": args.capacity, "min_size": args.min_size, "frames": frames}
    with (
        rbserver.start(**settings, samples_per_insert=8, tolerance=50_000) as replay,
        rbserver.start(capacity=4) as weights,
    ):
        addresses = replay.address, weights.address
        for number in range(args.collectors):
            job = (addresses, args.game, (args.seed * args.collectors + number) * ENVS)
            multiprocessing.get_context("spawn").Process(
                target=collect, args=job, daemon=True
            ).start()
        learn(addresses, args)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(parser.parse_args())
