"""Stable-Baselines3's algorithms, and its own buffers as the model."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rbclient import ArgumentError, Slice, connect
from rbclient.integrations.gymnasium import record
from rbclient.integrations.sb3 import ReplayBuffer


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


def test_what_it_lacks_is_refused_by_name():
    space = gym.spaces.Discrete(2)
    for options in ({"optimize_memory_usage": True}, {"table": "replay"}):
        with pytest.raises(ArgumentError, match=next(iter(options))):
            ReplayBuffer(10, space, space, **options)
