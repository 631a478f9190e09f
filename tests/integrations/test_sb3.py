"""Stable-Baselines3's algorithms, and its own buffers as the model."""

import collections
import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from helpers import ROOT, assert_distribution
from rbclient import ArgumentError, Slice, connect
from rbclient.integrations.gymnasium import record
from rbclient.integrations.sb3 import HerReplayBuffer, ReplayBuffer


def with_dict_observations(env):
    space = gym.spaces.Dict(x=env.observation_space, side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(env, lambda x: {"x": x, "side": int(x[0] > 0)}, space)


def distinct_rows(sample):
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(tuple(sample)) if leaf is not None]
    kinds = [(leaf.dtype, leaf.shape) for leaf in leaves]
    return kinds, torch.cat([leaf.flatten(1).double() for leaf in leaves], 1).unique(dim=0).tolist()


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize(
    ("algorithm", "name", "wrapper"),
    [
        (DQN, "CartPole-v1", with_dict_observations),
        (DQN, "FrozenLake-v1", None),
        (SAC, "Pendulum-v1", None),
        (TD3, "Pendulum-v1", with_dict_observations),
    ],
)
def test_samples_equal_those_of_its_own_buffer(algorithm, name, wrapper, timeouts):
    envs = make_vec_env(name, 3, 0, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 12})
    if name != "FrozenLake-v1":
        envs = VecNormalize(envs, norm_obs_keys=["x"] if wrapper else None)
    kind = buffers.DictReplayBuffer if wrapper else buffers.ReplayBuffer
    spaces = envs.observation_space, envs.action_space
    theirs = kind(100, *spaces, "cpu", 3, handle_timeout_termination=timeouts)

    class Both(ReplayBuffer):
        def add(self, *step):
            super().add(*step)
            theirs.add(*step)

    model = algorithm(
        "MultiInputPolicy" if wrapper else "MlpPolicy",
        envs,
        buffer_size=100,
        learning_starts=120,
        batch_size=8,
        replay_buffer_class=Both,
        replay_buffer_kwargs={"handle_timeout_termination": timeouts},
        policy_kwargs={"net_arch": [8]},
        seed=0,
    ).learn(150)
    ours, normalizer = model.replay_buffer, model.get_vec_normalize_env()
    assert model._n_updates > 0
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    assert distinct_rows(ours.sample(3000, normalizer)) == distinct_rows(
        theirs.sample(3000, normalizer)
    )
    assert ours.buffer[:]["truncated"].any() == timeouts or name == "FrozenLake-v1"


@pytest.mark.long
def test_sac_learns_pendulum_through_a_served_table(serve):
    address = serve(capacity=10_000).address
    model = SAC(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", 4, seed=0),
        learning_rate=5e-3,
        gamma=0.95,
        tau=0.03,
        batch_size=128,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"address": address},
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    ).learn(8000)
    mean, _ = evaluate_policy(model, make_vec_env("Pendulum-v1", 10, seed=1), 10)
    assert (mean > -300, len(connect(address))) == (True, 8000), mean  # Random play gets -1,200.


@pytest.mark.parametrize("served", [False, True])
def test_models_and_buffers_are_saved_and_loaded(serve, tmp_path, served):
    options = {"address": serve(capacity=100).address} if served else {}
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100,
        learning_starts=10,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
    ).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "model", gym.make("CartPole-v1"))
    loaded.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_equal(loaded.replay_buffer.buffer[:], model.replay_buffer.buffer[:])
    env = record(gym.make("CartPole-v1"), loaded.replay_buffer.buffer, steps_per_write=1)
    env.reset()
    env.step(0)  # The wrapper's rows are of the same kind.
    assert loaded.learn(20).replay_buffer.size() == 61


def test_no_window_spans_the_reset_of_a_new_learn_and_shapes_must_agree(serve):
    options = {"address": serve(capacity=100).address}
    model = TD3(
        "MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options
    )
    model.learn(5).learn(5)
    batch = connect(**options, window=Slice(2)).sample(200)
    assert torch.equal(batch["obs"][:, 1], batch["next_obs"][:, 0])
    with pytest.raises(ArgumentError, match=r"\(3,\).*\(1, 3\)"):
        ReplayBuffer(9, gym.spaces.Box(0, 1, (1, 3)), model.action_space, **options).sample(1)


def test_a_table_needs_an_address():
    space = gym.spaces.Discrete(2)
    with pytest.raises(ArgumentError, match="address"):
        ReplayBuffer(10, space, space, table="replay")


def beside(kind, theirs):
    class Both(kind):
        def add(self, *step):
            super().add(*step)
            theirs.add(*step)

    return Both


@pytest.mark.parametrize("clip", [None, 0.5])
def test_n_step_samples_equal_its_own(clip):
    envs = make_vec_env("Pendulum-v1", 2, 0, env_kwargs={"max_episode_steps": 7})
    envs = VecNormalize(envs, clip_reward=clip) if clip else envs
    options = {"n_steps": 3, "gamma": 0.9}
    theirs = buffers.NStepReplayBuffer(
        40, envs.observation_space, envs.action_space, "cpu", 2, **options
    )
    model = SAC(
        "MlpPolicy",
        envs,
        buffer_size=40,
        learning_starts=56,
        batch_size=8,
        replay_buffer_class=beside(ReplayBuffer, theirs),
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": [8]},
    ).learn(60)
    (kinds, rows), (their_kinds, their_rows) = (
        distinct_rows(rb.sample(2000, model.get_vec_normalize_env()))
        for rb in (model.replay_buffer, theirs)
    )
    assert kinds == their_kinds and len({row[-1] for row in rows}) == 3
    np.testing.assert_allclose(rows, their_rows, rtol=1e-6)


@pytest.mark.parametrize("envs", [1, 2])
def test_add_takes_what_its_own_does_and_its_arrays_can_be_read_and_written(envs):
    spaces = gym.spaces.Box(0, 9, (3,)), gym.spaces.Discrete(2)
    pair = rb, theirs = [
        kind(8, *spaces, "cpu", envs) for kind in (ReplayBuffer, buffers.ReplayBuffer)
    ]
    for each in pair:
        each.add([1, 2, 3], np.ones(3), np.ones(envs), 1.0, False, [{}])
        each.add(
            torch.ones(envs, 3), 2, np.zeros((envs, 1)), [2], 1, [{"TimeLimit.truncated": True}]
        )
        each.dones[0] = True
        each.rewards[1, 0] = each.observations[0, :, 1] = 7
        each.rewards[:2] *= 2
        each.rewards[0][0] += 1
        each.next_observations += 1
        each.rewards[each.dones == 1] -= each.rewards.max()
    theirs.next_observations[2:] = 0  # Steps that are not in use.
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(rb, name), getattr(theirs, name), strict=True)
    assert distinct_rows(rb.sample(200)) == distinct_rows(theirs.sample(200))
    with pytest.raises(IndexError, match="not in use"):
        rb.rewards[3] = 1
    assert len({str((np.random.seed(1), rb.sample(30))) for _ in range(2)}) == 1
    with pytest.raises(ArgumentError, match="Nothing was written"):
        rb.add(np.ones(5), 2, np.ones(envs), 1.0, False, [{}])
    assert rb.size() == 2


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_optimize_memory_usage_stores_each_observation_once():
    def widened(env):
        space = gym.spaces.Box(-9, 9, (600,))
        return gym.wrappers.TransformObservation(env, lambda x: np.tile(x, 200), space)

    models = [
        TD3(
            "MlpPolicy",
            widened(gym.make("Pendulum-v1")),
            buffer_size=100_000,
            optimize_memory_usage=optimize,
            replay_buffer_class=ReplayBuffer,
            policy_kwargs={"net_arch": [2]},
            seed=0,
        ).learn(30)
        for optimize in (True, False)
    ]
    small, plain = (model.replay_buffer.buffer for model in models)
    np.testing.assert_equal(small[:]["next_obs"][:-1], small[:]["obs"][1:])
    assert small.stats()["bytes"] < 0.6 * plain.stats()["bytes"]
    assert models[0].learn(5).replay_buffer.size() == 35  # It marks the last step as done.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"goal_selection_strategy": "final", "n_sampled_goal": 1},
        {"goal_selection_strategy": "episode", "copy_info_dict": True},
    ],
)
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_hindsight_samples_come_as_often_as_its_own(options, tmp_path):
    envs = make_vec_env(lambda: BitFlippingEnv(3, max_steps=4), 2, 0)
    spaces = envs.observation_space, envs.action_space
    theirs = stable_baselines3.HerReplayBuffer(60, *spaces, envs, "cpu", 2, **options)

    def learned(kind):
        return DQN(
            "MultiInputPolicy",
            envs,
            buffer_size=60,
            learning_starts=16,
            replay_buffer_class=kind,
            replay_buffer_kwargs=options,
            seed=0,
        ).learn(22)

    def rows(rb, count):
        leaves = torch.utils._pytree.tree_leaves(tuple(rb.sample(count))[:5])
        return [hash(tuple(row)) for row in torch.cat([x.double() for x in leaves], 1).tolist()]

    rb = learned(beside(HerReplayBuffer, theirs)).replay_buffer
    assert (theirs._current_ep_start != theirs.pos).any()  # An episode is still running.
    assert_distribution(torch.tensor(rows(rb, 2000)), collections.Counter(rows(theirs, 40_000)))
    model = learned(HerReplayBuffer)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() > rb.size()
    with pytest.raises(RuntimeError, match="first episode"):
        HerReplayBuffer(60, *spaces, envs, "cpu", 2, **options).sample(1)


def test_a_saved_model_is_evaluated_with_no_server(serve, tmp_path):
    server = serve(capacity=100)
    options = {
        "replay_buffer_class": ReplayBuffer,
        "replay_buffer_kwargs": {"address": server.address},
    }
    DQN("MlpPolicy", "CartPole-v1", **options).learn(8).save(tmp_path / "model")
    server.stop()
    assert evaluate_policy(DQN.load(tmp_path / "model"), make_vec_env("CartPole-v1"), 1)[0] > 0


def test_a_buffer_that_the_first_release_saved():
    rb = pickle.loads((ROOT / "tests/fixtures/format-1/sb3.pickle").read_bytes())
    assert (rb.size(), rb.sample(99).rewards.unique().tolist()) == (3, [0, 1, 2])
