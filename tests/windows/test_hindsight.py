"""Hindsight goals and rewards."""

import collections
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

from helpers import assert_distribution
from rbclient import (
    ArgumentError,
    Field,
    Frames,
    Hindsight,
    Prioritized,
    ReplayBuffer,
    Text,
    Uniform,
    WithoutReplacement,
    connect,
)

#: The last step of each step's episode, for two envs. The second env's last one is still running.
LAST = np.array([[2, 2, 2, 3, 7, 7, 7, 7], [104, 104, 104, 104, 104, 107, 107, 107]])
T = np.array([[0], [100]]) + np.arange(8)
ROWS = {
    "t": T,
    "goal": np.full((2, 8), -1),
    "next": {"goal": np.full((2, 8), -1), "achieved": T, "reward": np.full((2, 8, 1), 9, "f4")},
    "done": (T == LAST) & (T != 107),
}
END = dict(zip(T.flat, LAST.flat, strict=True))


def distance(achieved, goal):
    return achieved - goal


def her(function=distance, **options):
    return Hindsight(["goal", ("next", "goal")], ("next", "achieved"), function, **options)


def filled(make, window, **options):
    rb = make(16, layout="env_time", window=window, seed=0, **options)
    rb.extend(ROWS)
    return rb


def check(batch, info):
    t, goal, marked = batch["t"], batch["goal"], info["hindsight"]
    assert (batch["next"]["goal"] == goal).all() and (batch["next"]["achieved"] == t).all()
    assert (goal[~marked] == -1).all() and (batch["next"]["reward"][~marked] == 9).all()
    assert (batch["next"]["reward"][marked, 0] == (t - goal)[marked]).all()
    return (1000 * t + goal)[marked]


@pytest.mark.parametrize("sampler", [Uniform, Prioritized, WithoutReplacement])
@pytest.mark.mirror
def test_future_goals_are_uniform_over_the_rest_of_the_episode(make, sampler):
    rb = filled(make, her(ratio=0.75), sampler=sampler())
    batch, info = rb.sample(8000, return_info=True)
    assert info["hindsight"].view(-1, 4).sum(1).unique().tolist() == [3]
    weights = {1000 * t + g: 1 / (end - t + 1) for t, end in END.items() for g in range(t, end + 1)}
    assert_distribution(check(batch, info), weights)
    assert rb[:]["goal"].unique().tolist() == [-1]


@pytest.mark.parametrize("output", ["torch", "numpy", "tensordict"])
def test_final_goals_are_the_episodes_last(output):
    rb = filled(ReplayBuffer, her(strategy="final", ratio=1), output=output)
    batch, info = rb.sample(300, return_info=True)
    assert set(check(batch, info).tolist()) == {1000 * t + end for t, end in END.items()}


@pytest.mark.parametrize("strategy", ["future", "final"])
def test_long_episodes_stay_right_as_they_grow_wrap_and_are_cut_by_updates(strategy):
    """A reader remembers the stretches that it has walked."""
    random, written, ends = np.random.default_rng(0), [0, 0, 0], set()
    window = Hindsight("goal", "t", distance, 1, strategy)
    rb = ReplayBuffer(1500, layout="env_time", window=window, output="numpy", seed=0)

    def end_of(t):
        return min(n for n in (*ends, t // 10**6 * 10**6 + written[t // 10**6] - 1) if n >= t)

    for turn in range(40):
        env, count = random.integers(3), random.integers(1, 200)
        t = 10**6 * env + written[env] + np.arange(count)[None]
        rb.extend({"t": t, "goal": t * 0, "reward": t * 0, "done": t % 400 == 399}, streams=[env])
        written[env] += count
        ends |= set(t[t % 400 == 399].tolist())
        if turn % 8 == 7:
            batch, info = rb.sample(1, return_info=True)
            rb.update(info, {"done": np.ones(1, bool)})
            ends.add(batch["t"][0])
        batch = rb.sample(200 if turn < 39 else 5000)
        t, goal = batch["t"], batch["goal"]
        last = np.array(list(map(end_of, t)))
        assert ((goal >= (t if strategy == "future" else last)) & (goal <= last)).all()
    if strategy == "future":
        shares = (goal - t + random.random(len(t))) / (last - t + 1)
        assert stats.kstest(shares, "uniform").pvalue > 1e-3


def test_the_share_holds_for_batches_of_one_and_at_the_limits():
    rb = filled(ReplayBuffer, her(ratio=0.3))
    marks = [rb.sample(1, return_info=True)[1]["hindsight"].item() for _ in range(2000)]
    assert_distribution(marks, {True: 0.3, False: 0.7})
    never = filled(ReplayBuffer, her(lambda *_: 1 / 0, ratio=0))
    assert len(check(*never.sample(50, return_info=True))) == 0


@pytest.mark.parametrize("strategy", ["future", "final"])
def test_the_distribution_is_stable_baselines3s(strategy):
    from stable_baselines3.common.vec_env import DummyVecEnv
    from stable_baselines3.her import HerReplayBuffer

    class Env(gym.Env):
        number = gym.spaces.Box(-1, 200, (1,))
        action_space = number
        observation_space = gym.spaces.Dict(achieved_goal=number, desired_goal=number)

        def compute_reward(self, achieved, goal, _):
            return distance(achieved, goal)[:, 0]

    envs = DummyVecEnv([Env, Env])
    spaces = Env.observation_space, Env.action_space
    theirs = HerReplayBuffer(64, *spaces, envs, "cpu", 2, goal_selection_strategy=strategy)
    for t, done in zip(T.T[..., None], (T == LAST).T, strict=True):
        obs = {"achieved_goal": t, "desired_goal": -np.ones((2, 1))}
        theirs.add(obs, obs, t, np.full(2, 9), done, [{}, {}])
    np.random.seed(0)
    sampled = theirs.sample(20_000)
    ours = filled(ReplayBuffer, her(strategy=strategy)).sample(20_000)
    counts = [
        collections.Counter(zip(*(part.flatten().tolist() for part in parts), strict=True))
        for parts in (
            (sampled.actions, sampled.observations["desired_goal"], sampled.rewards),
            (ours["t"], ours["goal"], ours["next"]["reward"]),
        )
    ]
    assert counts[0].keys() == counts[1].keys()
    table = [[count[key] for key in counts[0]] for count in counts]
    assert stats.chi2_contingency(table).pvalue > 1e-3


def test_goals_may_be_trees_with_text_and_shared_frames():
    def goal(t):
        return {"image": t[:, None].repeat(16, 1).astype("u1"), "name": [str(n) for n in t]}

    def reward(achieved, goal):
        return [a == g for a, g in zip(achieved["name"], goal["name"], strict=True)]

    t = np.arange(6)
    part = {"image": Field(16, "uint8"), "name": Text(4)}
    rb = ReplayBuffer(
        6,
        layout="time",
        schema={"goal": part, "got": part, "r": Field((), "int8"), "episode": Field((), "int64")},
        frames=[Frames([("got", "image")], None)],
        window=Hindsight("goal", "got", reward, 1, "final", "r", traj_key="episode"),
        sampler=WithoutReplacement(shuffle=False),
        prefetch=1,
    )
    rb.extend({"goal": goal(t * 0), "got": goal(t), "r": t, "episode": t // 3})
    batch = rb.sample(6)
    assert (batch["goal"]["name"], batch["r"].tolist()) == (list("222555"), [0, 0, 1] * 2)
    assert batch["goal"]["image"][:, -1].tolist() == [2, 2, 2, 5, 5, 5]


def test_a_snapshot_and_a_pickle_relabel_alike(serve, tmp_path):
    rb = filled(ReplayBuffer, her())
    rb.dumps(tmp_path)
    served = connect(serve(capacity=16).address, window=her(), seed=0)
    served.loads(tmp_path)
    torch.testing.assert_close(served.sample(40), rb.sample(40))
    assert len(check(*pickle.loads(pickle.dumps(served)).sample(10, return_info=True))) == 8


@pytest.mark.parametrize(
    ("window", "words"),
    [
        (lambda: her(ratio=1.5), "ratio"),
        (lambda: her(strategy="episode"), "'future', 'final'"),
        (lambda: her(None), "reward_fn"),
        (lambda: her(reward_key="goal"), "different fields"),
        (lambda: her(reward_key="r"), "names no field"),
        (lambda: Hindsight("target", "t", distance), "goal_key has 'target'"),
        (lambda: Hindsight([], "t", distance), "goal_key"),
        (lambda: Hindsight("goal", "done", distance), "Store them alike"),
        (lambda: Hindsight("goal", "goal", distance), "different fields"),
        (lambda: her(lambda achieved, goal: 0.0), r"returned the shape \[\]"),
        (lambda: her(lambda achieved, goal: achieved[:, None] - goal), r"shape \[8, 8\]"),
        (lambda: her(lambda achieved, goal: None), "reward_fn returned must be"),
        (lambda: her(lambda achieved, goal: achieved.double() + 1e300), "cannot keep"),
    ],
)
def test_mistakes_are_named(window, words):
    with pytest.raises(ArgumentError, match=words):
        filled(ReplayBuffer, window()).sample(10)


def test_rows_with_no_layout_are_refused():
    rb = ReplayBuffer(16, window=her())
    rb.extend(torch.utils._pytree.tree_map(lambda column: column[0], ROWS))
    with pytest.raises(ArgumentError, match="layout"):
        rb.sample(1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_one_graph_serves_any_reward_function(compiler, backend):
    draw = compiler(lambda rb: rb.sample(20, return_info=True), backend)
    for function in (
        distance,
        lambda achieved, goal: np.subtract(achieved.tolist(), goal.tolist()),
    ):
        rb, eager = (filled(ReplayBuffer, her(function)) for _ in range(2))
        for _ in range(2):
            torch.testing.assert_close(draw(rb), eager.sample(20, return_info=True))
    assert (compiler.graphs, compiler.breaks) == (1, 0)
