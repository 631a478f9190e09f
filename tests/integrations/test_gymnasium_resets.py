"""Every way in which envs reset gives their true transitions, or a refusal that says what to do."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from rbclient import ArgumentError, Field, ReplayBuffer, SchemaError, Slice, Text
from rbclient.integrations.gymnasium import record

BOX = gym.spaces.Box(0, 1e6, (2,), np.float32)


class Model:
    """Each observation is a new number, and `log` has the true transitions."""

    def __init__(self, mode, lengths, declared=True, final=None, nested=False, pay=1.0, wrap=None):
        self.mode, self.lengths, self.final, self.nested = mode, lengths, final, nested
        self.pay, self.wrap, self.num_envs = pay, wrap or np.array, len(lengths)
        self.metadata = {"autoreset_mode": AutoresetMode[mode.upper()]} if declared else {}
        self.single_observation_space = gym.spaces.Dict(x=BOX) if nested else BOX
        self.single_action_space = gym.spaces.Discrete(5)
        self.now = 10_000 * np.arange(self.num_envs)
        self.age, self.over = np.zeros_like(self.now), np.zeros(self.num_envs, bool)
        self.log = []

    def observe(self, now):
        x = self.wrap(np.stack([now, now], -1).astype("f4"))
        return {"x": x} if self.nested else x

    def restart(self, envs):
        self.now, self.age, self.over = self.now + envs, self.age * ~envs, self.over & ~envs

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.observe(self.now), {}

    def step(self, actions):
        real, before = ~self.over if self.mode == "next_step" else self.now >= 0, self.now
        self.restart(~real)
        self.now, self.age = self.now + real, self.age + real
        self.over = real & (self.age == self.lengths)
        ends, info = [self.over & (self.now % 2 == n) for n in (0, 1)], {}
        for env in np.flatnonzero(real):
            self.log.append((before[env], actions[env], self.now[env], *(end[env] for end in ends)))
        if self.mode == "same_step" and self.over.any():
            key, form = self.final or (None, None)
            if form == "batched":
                info = {key: self.observe(self.now)}
            elif form:
                each = np.full(self.num_envs, None)
                for env in np.flatnonzero(self.over):
                    each[env] = self.observe(self.now[env])
                info = {key: each, f"_{key}": self.over}
                info = [{key: one} for one in each] if form == "listed" else info
            self.restart(self.over)
        return self.observe(self.now), self.wrap(real * self.pay), *map(self.wrap, ends), info


class Vector(Model, VectorEnv):
    pass


class Batched(Model, gym.Env):
    """As Isaac Lab's and ManiSkill's are."""


class Single(gym.Env):
    def __init__(self, *args, **kwargs):
        self.model = model = Model(*args, **kwargs)
        self.log, self.num_envs = model.log, 1
        self.observation_space = model.single_observation_space
        self.action_space = model.single_action_space

    @staticmethod
    def first(tree):
        return (
            {key: Single.first(part) for key, part in tree.items()}
            if type(tree) is dict
            else tree[0]
        )

    def reset(self, *, seed=None, options=None):
        return self.first(self.model.reset()[0]), {}

    def step(self, action):
        return tuple(map(self.first, self.model.step(np.reshape(action, 1))))


def table():
    return ReplayBuffer(2000, output="numpy")


def recorded(rb):
    if not len(rb):
        return []
    rows = rb[:]
    obs, following = (
        (part["x"] if isinstance(part, dict) else part)[:, 1]
        for part in (rows["obs"], rows["next_obs"])
    )
    columns = obs, rows["action"], following, rows["terminated"], rows["truncated"]
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def play(env, steps, resets=()):
    for turn in range(steps):
        _, _, terminated, truncated, _ = env.step(np.full(env.unwrapped.num_envs, turn % 5))
        mask = np.reshape(np.asarray(terminated | truncated), -1)
        model = getattr(env.unwrapped, "model", env.unwrapped)
        if turn in resets:
            env.reset()
        elif model.mode == "disabled" and mask.any():
            env.reset(options={"reset_mask": mask})


FINALS = st.tuples(
    st.sampled_from(["final_obs", "final_observation"]),
    st.sampled_from(["batched", "each", "listed"]),
)


@settings(max_examples=400)
@given(
    kind=st.sampled_from([Vector, Batched, Single]),
    mode=st.sampled_from(["next_step", "same_step", "disabled"]),
    told=st.sampled_from(["by the env", "by the caller", "not"]),
    lengths=st.lists(st.integers(1, 5), min_size=2, max_size=4),
    final=st.none() | FINALS,
    nested=st.booleans(),
    pay=st.sampled_from([0.0, 1.0]),
    wrap=st.sampled_from([np.array, torch.tensor]),
    steps_per_write=st.integers(1, 6),
    reset_before=st.booleans(),
    resets=st.sets(st.integers(6, 20), max_size=2),
)
@pytest.mark.slow
def test_only_true_transitions_are_recorded_and_all_that_can_be_known(
    kind, mode, told, lengths, final, nested, pay, wrap, steps_per_write, reset_before, resets
):
    lengths = lengths[:1] if kind is Single else lengths
    told = "not" if kind is Single and told == "by the env" else told
    lacks_final = mode == "same_step" and not final
    if kind is Single and lacks_final:  # An Env that resets in silence breaks Gymnasium's contract.
        told = "by the caller"
    rb, inner = table(), kind(mode, lengths, told == "by the env", final, nested, pay, wrap)
    if reset_before:
        inner.reset()
    autoreset = mode if told == "by the caller" else None
    env = record(inner, rb, steps_per_write=steps_per_write, autoreset=autoreset)
    if not reset_before:
        env.reset()
    unknowable = lacks_final or (
        told == "not" and mode == "next_step" and (reset_before or not pay)
    )
    try:
        play(env, 24, resets)
    except ArgumentError as error:
        env.close()
        assert unknowable and "autoreset=" in str(error)
        assert set(recorded(rb)) <= set(inner.log)
        return
    env.close()
    assert recorded(rb) == sorted(inner.log[len(lengths) * reset_before :])


def test_without_final_observations_a_termination_is_kept_and_a_time_limit_is_cut():
    rb = ReplayBuffer(99, output="numpy", window=Slice(2, end_key=None))
    env = record(inner := Batched("same_step", [3, 2]), rb, autoreset="same_step_no_final")
    env.reset()
    play(env, 12)
    env.close()
    kept = [(a, b, a if ends else c, ends, cut) for a, b, c, ends, cut in inner.log if not cut]
    assert recorded(rb) == sorted(kept) and len(kept) < len(inner.log)
    pairs = rb.sample(500)
    goes_on = pairs["next_obs"][:, 0, 0] == pairs["obs"][:, 1, 0]
    assert (goes_on | pairs["terminated"][:, 0]).all()


def test_a_declared_mode_that_the_info_contradicts_is_refused():
    inner = Vector("same_step", [3, 3], final=("final_obs", "each"))
    inner.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    env = record(inner, rb := table())
    env.reset()
    with pytest.raises(ArgumentError, match="autoreset="):
        play(env, 4)
    env.close()
    assert recorded(rb) == sorted(inner.log[:4])


def test_a_last_step_that_may_be_a_reset_is_left_out_with_a_warning():
    env = record(inner := Vector("same_step", [2, 3], declared=False), rb := table())
    env.reset()
    play(env, 2)
    with pytest.warns(UserWarning, match="autoreset="):
        env.close()
    assert recorded(rb) == sorted(inner.log[:2] + inner.log[3:])


def test_maniskills_partial_reset_and_its_switch_for_autoreset():
    class Skill(Vector):
        auto_reset = False

        def reset(self, *, seed=None, options=None):
            chosen = np.isin(range(2), (options or {"env_idx": [0, 1]})["env_idx"])
            return super().reset(options={"reset_mask": chosen})

    rb = ReplayBuffer(99, output="numpy", window=Slice(4, end_key=None))
    inner = Skill("disabled", [2, 9])
    inner.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    env = record(inner, rb)
    env.reset()
    for turn in range(4):
        env.step([0, 0])
        env.reset(options={"env_idx": torch.tensor([0])}) if turn == 1 else None
    env.close()
    assert recorded(rb) == sorted(inner.log)
    assert set(rb.sample(99)["obs"][:, 0, 0]) == {1, 10_001}


class Scripted(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, space, observations, reward=0.0):
        self.observation_space, self.observations, self.reward = space, iter(observations), reward

    def reset(self, *, seed=None, options=None):
        return next(self.observations), {}

    def step(self, action):
        return next(self.observations), self.reward, False, False, {}


@pytest.mark.parametrize(
    ("space", "good", "bad", "words"),
    [
        (gym.spaces.Box(0, 9, (), np.int32), 1, 0.75, "int32.*0.75"),
        (gym.spaces.Box(0, 255, (1,), np.uint8), [1], np.array([256]), "256"),
        (gym.spaces.Box(0, 9, (3,)), np.ones(3), np.ones(1), r"\(1,\).*\(3,\)"),
        (gym.spaces.Box(0, 9, (2, 3)), np.ones((2, 3)), np.ones((3, 2)), "shape"),
        (gym.spaces.Box(0, 9, ()), 1, "1", "no array"),
        (gym.spaces.Dict(a=gym.spaces.Discrete(2)), {"a": 1}, {"b": 1}, "'a'.*missing"),
        (gym.spaces.Text(9), "a", "a" * 300, "does not fit"),
    ],
)
def test_a_value_that_add_would_refuse_is_refused_and_no_step_spans_it(space, good, bad, words):
    rb = ReplayBuffer(9, output="numpy", window=Slice(2, end_key=None))
    env = record(Scripted(space, [good, good, bad, good, good, good]), rb)
    env.reset()
    env.step(0)
    with pytest.raises(SchemaError, match="'action'"):
        env.step(0.5)
    with pytest.raises(SchemaError, match=words):
        env.step(0)
    for _ in range(3):
        env.step(1)
    env.close()
    assert rb[:]["action"].tolist() == [0, 1, 1]
    assert rb.sample(50)["action"].all()


def test_text_takes_its_bound_from_the_space_and_rewards_their_shape_from_the_env():
    text = "é" * 400
    env = record(Scripted(gym.spaces.Text(400, charset="é"), [text] * 3, [1, 2.5]), rb := table())
    env.reset()
    env.step(0)
    env.close()
    assert (rb.schema["obs"], rb.schema["reward"]) == (Text(800), Field((2,)))
    assert (rb[0]["next_obs"], rb[0]["reward"].tolist()) == (text, [1, 2.5])


def test_its_spec_makes_the_env_without_the_recorder():
    made = gym.make(record(gym.make("CartPole-v1"), table()).spec)
    assert "Recorded" not in str(made) and made.reset()[0].shape == (4,)
    with pytest.raises(ArgumentError, match="'same_step'"):
        record(made, table(), autoreset="samestep")


def atari(rb, envs, **options):
    from ale_py.vector_env import AtariVectorEnv

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return record(AtariVectorEnv("breakout", envs, num_threads=1, **options), rb)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
@pytest.mark.wide
def test_ale_gives_every_real_step_around_a_lost_life(mode, option):
    env = atari(rb := table(), 1, autoreset_mode=mode, **{option: True})
    frame, games = env.reset(seed=0)[1]["episode_frame_number"][0], 0
    for _ in range(150):
        before, frame = frame, env.step(np.ones(1, int))[4]["episode_frame_number"][0]
        games += frame < before
    env.close()
    rows = rb[:]
    assert games and len(rb) == 150 - games * (mode == "NextStep")
    assert (rows["next_obs"][:, :3] == rows["obs"][:, 1:]).all()  # Each stack moves on by a frame.
    assert rows["terminated"].sum() >= 5


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.slow
def test_ale_in_async_mode_keeps_its_games_apart(batch):
    env, random = atari(rb := table(), 4, batch_size=batch), np.random.default_rng(0)
    obs, info = env.reset(seed=0)
    asked, answered = {}, []
    for _ in range(60):
        actions = random.integers(1, 4, batch)
        asked |= dict(zip(info["env_id"], zip(map(bytes, obs), actions, strict=True), strict=True))
        obs, *_, info = env.step(actions)
        for env_id, following in zip(info["env_id"], obs, strict=True):
            answered += [(*asked.pop(env_id), bytes(following))] if env_id in asked else []
    env.close()
    rows = rb[:]
    stored = zip(map(bytes, rows["obs"]), rows["action"], map(bytes, rows["next_obs"]), strict=True)
    assert sorted(stored) == sorted(answered) and len(answered) > 55


@pytest.mark.parametrize("options", [{"env_idx": 0}, {"reset_mask": np.array([True, False])}])
def test_an_env_that_resets_more_than_it_was_asked_to_gives_no_false_step(options):
    class Deaf(Vector):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    env = record(inner := Deaf("next_step", [9, 9]), rb := table())
    for asked in (None, options):
        env.reset(options=asked)
        play(env, 2)
    env.close()
    assert recorded(rb) == sorted(inner.log)


def test_a_key_that_the_space_lacks_is_refused():
    inner = Vector("next_step", [3, 3], nested=True)
    inner.observe = lambda now: {"x": np.zeros((2, 2), "f4"), "y": now}
    with pytest.raises(SchemaError, match="not in the space"):
        record(inner, table()).reset()
