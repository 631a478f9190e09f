"""A table that shares frames gives back exactly what one without would, or says it holds less."""

import contextlib
import signal
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import variants
from helpers import eventually, process_state, script
from rbclient import (
    ArgumentError,
    Frames,
    NoSuchRow,
    NStep,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    Slice,
    Uniform,
    WithoutReplacement,
    connect,
)

CAMERA = [Frames(["obs", ("next", "obs")], axis=0)]


def play(envs, steps, seed=0, frame=(6, 7), stack=4, axis=0, episode=100):
    """[envs, steps] rows. An episode starts with its first frame repeated, as in Atari."""
    random = np.random.default_rng(seed)
    episodes = -(-steps // episode)
    frames = random.integers(0, 256, (envs, episodes, episode + 1, *frame), np.uint8)
    step = np.arange(steps)

    def stacks(offset):
        places = np.maximum((step % episode + offset)[:, None] + np.arange(1 - stack, 1), 0)
        taken = frames[:, (step // episode)[:, None], places]
        return np.ascontiguousarray(np.moveaxis(taken, 2, axis + 2 if axis >= 0 else axis))

    done = np.tile(step % episode == episode - 1, (envs, 1))
    reward = random.random((envs, steps), np.float32)
    return {"obs": stacks(0), "next": {"obs": stacks(1), "reward": reward, "done": done}}


def part(rows, index):
    return {k: part(v, index) if isinstance(v, dict) else v[index] for k, v in rows.items()}


def assert_same(ours, theirs):
    for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        assert np.array_equal(a, b)


@pytest.mark.parametrize("window", [None, Slice(5), Slice(120, pad="short"), NStep(3)], ids=repr)
@pytest.mark.wide
@pytest.mark.mirror
def test_every_sampler_and_window_gives_what_a_plain_table_gives(make, window):
    rows = play(3, 700)
    for sampler in (Uniform, Prioritized, WithoutReplacement):
        options = {"window": window, "layout": "env_time", "seed": 1}
        rb = make(1500, frames=CAMERA, sampler=sampler(), **options)
        plain = ReplayBuffer(1500, sampler=sampler(), **options)
        for first in range(0, 700, 70):
            for table in (rb, plain):
                table.extend(part(rows, np.s_[:, first : first + 70]))
        assert_same(*(table.sample(50, return_info=True) for table in (rb, plain)))
        assert_same((rb[:], rb.latest(), len(rb)), (plain[:], plain.latest(), 1500))


@pytest.mark.parametrize(
    ("frame", "stack", "axis"),
    [((40, 40), 4, 0), ((40, 40), 4, -1), ((3, 20, 20), 5, 0), ((5, 9), 3, 1)],
)
def test_any_axis_is_shared_and_exact_even_with_no_layout(frame, stack, axis):
    rows = part(play(1, 3000, frame=frame, stack=stack, axis=axis), 0)
    rb = ReplayBuffer(2000, frames=[Frames(["obs", ("next", "obs")], axis)], output="numpy")
    rb.extend(part(rows, np.s_[:1000]))
    rb.extend(part(rows, np.s_[1000:]))
    assert_same(rb[:], part(rows, np.r_[2000:3000, 1000:2000]))
    assert rb.stats()["bytes"] < 2000 * (1.65 * np.prod(frame) + 250)


def test_two_cameras_one_of_them_unstacked():
    cameras = [Frames(["wrist", "next_wrist"], axis=None), Frames("top")]
    rb = ReplayBuffer(1000, frames=cameras)
    wrist, top = torch.randn(1001, 8, 8), torch.randn(1001, 9).bfloat16()
    rows = {"wrist": wrist[:-1], "top": top.unfold(0, 2, 1).mT, "next_wrist": wrist[1:]}
    rb.extend(rows)
    assert all(torch.equal(rb[:][key], rows[key]) for key in rows)


@settings(max_examples=60)
@given(
    st.integers(1, 300),
    st.integers(1, 2000),
    st.lists(st.integers(1, 400), min_size=1, max_size=6),
    st.integers(0, 9),
)
def test_whatever_is_written_the_rows_held_are_exactly_the_newest(capacity, variety, counts, seed):
    random = np.random.default_rng(seed)
    pool = np.zeros((variety, 70), np.uint8)  # Frames that differ in one byte only.
    pool[np.arange(variety), np.arange(variety) % 70] = 1 + np.arange(variety) // 70
    rb, written = ReplayBuffer(capacity, frames=[Frames([()])], output="numpy", seed=0), []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for count in counts:
            written += list(rows := pool[random.integers(0, variety, (count, 8))])
            rb.extend(rows)
            assert 0 < len(rb) <= min(capacity, len(written))
            assert said or len(rb) == min(capacity, len(written))
            ids = np.arange(len(written) - len(rb), len(written))
            assert np.array_equal(rb[:], np.array(written)[ids[np.argsort(ids % capacity)]])
            batch, info = rb.sample(40, return_info=True)
            assert np.array_equal(batch, np.array(written)[info["row_id"]])
            assert info["row_id"].min() >= ids[0]
    assert len(said) <= 1


@pytest.mark.mirror
def test_rows_that_share_nothing_are_fewer_and_the_table_says_so(make):
    rb = make(1000, frames=[Frames("obs")], sampler=Prioritized(), timeout=0)
    obs = torch.randn(900, 4, 5)
    with pytest.warns(UserWarning, match=r"holds 426 rows and not its capacity of 1,000"):
        _, old = rb.extend({"obs": obs}, return_info=True)
    assert len(rb) == rb.stats()["rows"] == 426
    with pytest.raises(NoSuchRow, match="frames are gone"):
        rb[0]
    rb.update_priority(old, 5.0)
    batch, info = rb.sample(3000, return_info=True)
    assert torch.equal(batch["obs"], obs[info["row_id"]])
    assert (info["row_id"].min(), rb.stale_updates) == (474, 474)


def test_a_snapshot_of_a_wrapped_table_loads_whole_and_goes_on(make, tmp_path):
    rows = play(2, 2600)
    rb = make(3000, frames=CAMERA, layout="env_time")
    rb.extend(part(rows, np.s_[:, :2000]))
    rb.dumps(tmp_path / "saved")
    loaded, plain = (
        make(3000, frames=CAMERA, layout="env_time"),
        ReplayBuffer(3000, layout="env_time"),
    )
    for table in (loaded, plain):
        table.loads(tmp_path / "saved")
        assert_same(table[:], rb[:])
        table.extend(part(rows, np.s_[:, 2000:]))
    assert_same((loaded[:], len(loaded)), (plain[:], 3000))


def test_frames_compile(compiler):
    rb, rows = ReplayBuffer(10, frames=[Frames(["obs"])]), torch.randn(1, 4, 8)
    step = compiler(lambda: (rb.extend({"obs": rows}), rb.sample(1)["obs"])[1])
    assert all(torch.equal(step(), rows) for _ in range(3))
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_config_and_a_resumed_table_must_agree_on_frames(serve, tmp_path):
    config = tmp_path / "server.toml"
    config.write_text(
        'dir = "run"\n[tables.replay]\ncapacity = 9\n'
        'frames = [{ keys = ["obs", ["next", "obs"]], axis = "none" }]'
    )
    rows = part(play(1, 5), 0)
    with serve(config) as server:
        connect(server.address).extend(rows)
    with pytest.raises(
        ArgumentError, match=r"has frames=\[Frames\(\['obs', \('next', 'obs'\)\], axis=None"
    ):
        serve(capacity=9, dir=tmp_path / "run")
    assert_same(connect(serve(config).address)[:], rows)


def test_frames_that_do_not_fit_the_rows_are_refused_and_fix_no_schema(make):
    row = {"obs": torch.zeros(4, 6), "other": torch.zeros(4, 7), "flags": torch.zeros(4)}
    for frames, message in [
        (Frames("ob"), "the rows have 'obs', 'other'"),
        (Frames("obs", axis=2), "no axis 2"),
        (Frames(["obs", "other"]), "a Frames of its own"),
        (Frames("flags"), "too small"),
    ]:
        rb = make(4, frames=[frames])
        with pytest.raises(SchemaError, match=message):
            rb.add(row)
        assert rb.schema is None


def test_bad_settings_are_refused():
    for options, message in [
        ({"frames": ["obs"]}, "must be a list like"),
        ({"frames": [Frames("obs"), Frames("obs")]}, "twice"),
        ({"frames": [Frames("obs")], "kind": "queue"}, "queue"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            ReplayBuffer(4, **options)
    rb = ReplayBuffer(4, frames=[Frames("reward", None)], layout="time", window=NStep(2))
    rb.add({"reward": torch.zeros(8), "next_obs": 0, "done": False})
    with pytest.raises(ArgumentError, match="cannot sum"):
        rb.sample(1)


VICTIM = """
    import os, sys, numpy as np, rbclient
    address, call, step = sys.argv[1:]
    rb = rbclient.connect(address, output="numpy")
    os.environ.update(RB_STOP_AT=step, RB_STOP_AFTER="0")
    print(eval(call))
"""


@pytest.mark.filterwarnings("ignore:These rows share")
@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.parametrize(
    ("call", "step"),
    [
        ("rb.add(np.full((4, 8), [[0], [1], [2], [3]]))", "frame compared"),
        ("rb.add(np.full((4, 8), [[-4], [-3], [-2], [-1]]))", "rows evicted"),
        (
            "[b[0, :, 0] - 4 * i['row_id'] for b, i in [rb.sample(1, return_info=True)]][0]",
            "about to read frames",
        ),
    ],
)
@pytest.mark.slow
def test_a_client_that_stops_while_the_frames_come_round_sees_and_leaves_no_wrong_row(
    serve, call, step, fate
):
    address = serve(capacity=1000, frames=[Frames([()])]).address
    rb = connect(address, output="numpy")
    rows = np.arange(4000).reshape(1000, 4, 1).repeat(8, 2)  # Each row's frames count upwards.
    rb.extend(rows[:1])
    with script(VICTIM, address, call, step, env=variants.stoppable()) as victim:
        eventually(lambda: process_state(victim.pid) == "T")
        rb.extend(rows[1:470])  # The frames come round, and the rows do not.
        victim.send_signal(fate)
        output = victim.communicate(timeout=30)[0]
    if fate == signal.SIGCONT and "sample" in call:
        assert output == "[0 1 2 3]\n"
    seen = 0
    for slot in range(472):
        with contextlib.suppress(NoSuchRow):
            assert np.diff(rb[slot][:, 0]).tolist() == [1, 1, 1]
            seen += 1
    assert 415 < seen < 430


@pytest.mark.filterwarnings("ignore:These rows share")
@pytest.mark.slow
def test_a_frame_that_is_replaced_just_after_it_was_compared_is_not_shared(serve):
    address = serve(capacity=1000, frames=[Frames([()], None)]).address
    rb = connect(address, output="numpy")
    rb.add(np.full(8, -1))
    call = "rb.add(np.full(8, -1))"
    with script(VICTIM, address, call, "frame compared", env=variants.stoppable()) as victim:
        eventually(lambda: process_state(victim.pid) == "T")
        rb.extend(np.arange(1130)[:, None].repeat(8, 1)[:565])
        rb.extend(np.arange(1130)[:, None].repeat(8, 1)[565:])  # The last replaces that one frame.
        victim.send_signal(signal.SIGCONT)
        assert victim.communicate(timeout=30)[0] == "1\n"
    with pytest.raises(NoSuchRow):  # Storing it afresh drops the rows up to the next frame's.
        rb[1]


def test_hundreds_of_envs_fill_a_small_table():
    rb, rows = ReplayBuffer(10_000, frames=CAMERA, layout="env"), play(256, 120, episode=200)
    for step in range(120):
        rb.add(part(rows, np.s_[:, step]))
    assert len(rb) == 10_000
