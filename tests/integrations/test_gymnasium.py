"""Recording environments."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from helpers import in_fork, in_thread
from rbclient import ArgumentError, ReplayBuffer, Slice, WaitTimeout, WithoutReplacement, connect
from rbclient.integrations.gymnasium import record


class Counting(gym.Env):
    """Each observation is new. It logs its true transitions, and reuses its arrays."""

    action_space = gym.spaces.Discrete(5)
    observation_space = gym.spaces.Dict(
        n=gym.spaces.Box(0, 1e6, (2,), np.float64),
        pair=gym.spaces.Tuple(
            [gym.spaces.Discrete(10**6), gym.spaces.Text(9, charset="0123456789")]
        ),
    )

    def __init__(self, number, log):
        self.now, self.length, self.log = 1000 * number, 2 + number, log
        self.array, self.episodes = np.zeros(2), 0

    def observe(self):
        self.now += 1
        self.array[:] = self.now
        return {"n": self.array, "pair": (self.now, str(self.now))}

    def reset(self, *, seed=None, options=None):
        self.array = np.zeros(2)  # Gymnasium keeps a final observation without copying it.
        self.steps, self.episodes = 0, self.episodes + 1
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        ends = [self.steps == self.length and self.episodes % 2 == n for n in (0, 1)]
        self.log.append((self.now, int(action), self.now / 2, self.now + 1, *ends))
        return self.observe(), self.log[-1][2], *ends, {}


def table():
    return ReplayBuffer(500, output="numpy", sampler=WithoutReplacement(), window=Slice(2))


def check(rb, log):
    rows = rb[:]
    for key in ("obs", "next_obs"):
        assert rows[key]["pair"][1] == [str(n) for n in rows[key]["pair"][0]]
        assert rows[key]["n"][:, 1].tolist() == rows[key]["pair"][0].tolist()
    columns = [
        rows[key] for key in ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    ]
    columns = [column["pair"][0] if isinstance(column, dict) else column for column in columns]
    assert sorted(zip(*columns, strict=True)) == sorted(log)
    starts = {step[0] for step in log}
    pairs = [[step[0], step[3]] for step in log if step[3] in starts and not any(step[4:])]
    assert sorted(next(rb.batches(500))["obs"]["pair"][0].tolist()) == sorted(pairs)


@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_records_exactly_its_envs_transitions(mode, steps):
    rb, log, random = table(), [], np.random.default_rng(0)
    envs = SyncVectorEnv([lambda n=n: Counting(n, log) for n in range(3)], autoreset_mode=mode)
    envs = record(envs, rb, steps_per_write=steps)
    envs.reset()
    for turn in range(60):
        _, _, terminated, truncated, _ = envs.step(random.integers(5, size=3))
        if turn == 20:
            envs.reset()
        elif (
            mode is AutoresetMode.DISABLED and (mask := terminated | truncated | (turn == 33)).any()
        ):
            envs.reset(options={"reset_mask": mask})
    assert len(log) - 3 * steps < len(rb) <= len(log)
    envs.close()
    check(rb, log)


@pytest.mark.parametrize("autoreset", [False, True])
def test_single_envs_share_a_table_and_stay_apart(autoreset):
    rb, log = table(), []
    envs = [Counting(n, log) for n in (2, 3)]
    envs = [
        record(gym.wrappers.Autoreset(env) if autoreset else env, rb, steps_per_write=3)
        for env in envs
    ]
    for turn in range(50):
        for env in envs:
            if turn in (0, 22) or (any(env.step(turn % 5)[2:4]) and not autoreset):
                env.reset()
    for env in envs:
        env.flush()
    check(rb, log)


def test_gymnasiums_own_vector_envs():
    rb = ReplayBuffer(2000, output="numpy")
    for mode in ("vector_entry_point", "sync"):
        envs = record(gym.make_vec("CartPole-v1", 4, vectorization_mode=mode), rb)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        total = sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(100))
        envs.close()
        rows = rb[:]
        assert len(rb) == total == rows["reward"].sum()
        assert rows["terminated"].tolist() == (abs(rows["next_obs"][:, 2]) > 0.20944).tolist()
        rb.clear()


def test_steps_from_another_thread_are_not_skipped_over():
    rb = table()
    env = record(Counting(20, []), rb, steps_per_write=2)
    env.reset()
    for turn in range(12):
        in_thread(env.step, 0).result() if turn in (4, 5) else env.step(0)
    assert (np.diff(next(rb.batches(99))["obs"]["pair"][0]) == 1).all()


def test_a_write_that_times_out_loses_no_row(serve):
    address, log = serve(capacity=4, kind="queue").address, []
    queue = connect(address, output="numpy", timeout=0)
    env = record(Counting(20, log), queue, steps_per_write=3)
    env.reset()
    with pytest.raises(WaitTimeout):
        [env.step(0) for _ in range(6)]
    with pytest.raises(WaitTimeout):
        env.step(0)
    taken = queue.sample(3)["obs"]["pair"][0].tolist()
    env.step(0)
    env.close()
    assert taken + queue.sample(4)["obs"]["pair"][0].tolist() == [step[0] for step in log]


def test_a_resumed_run_a_fork_and_a_prefill(serve):
    rb = connect(
        serve(capacity=99, samples_per_insert=1, tolerance=1).address,
        timeout=0,
        window=Slice(2),
        output="numpy",
    )
    with rb.unthrottled():
        for number in (20, 30):
            env = record(Counting(number, []), rb, steps_per_write=3)
            env.reset()
            for _ in range(5):
                env.step(0)
            in_fork(env.close)
            env.close()
            rb.load_state_dict(rb.state_dict())
        assert (len(rb), np.unique(np.diff(rb.sample(200)["obs"]["pair"][0])).tolist()) == (10, [1])


def test_bad_arguments_are_named():
    env = Counting(0, [])
    for arguments, words in [((table(), env), "env must"), ((env, "demo"), "connect")]:
        with pytest.raises(ArgumentError, match=words):
            record(*arguments)
    env.action_space = gym.spaces.Sequence(env.action_space)
    with pytest.raises(ArgumentError, match="Sequence"):
        record(env, table())
