"""Slices and n-step returns, against a plain model and on the cases that break other buffers."""

import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from helpers import assert_distribution, in_fork, no_huge_pages
from histories import HISTORY, PLACES, replay
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slice,
    Uniform,
    WithoutReplacement,
    connect,
)


def steps(count, ends=(), first=0):
    t = np.arange(first, first + count)
    return {"t": t, "done": np.isin(t, ends)}


def distinct(rb, count=400):
    batch, info = rb.sample(count, return_info=True)
    return {tuple(t[real].tolist()) for t, real in zip(batch["t"], info["mask"], strict=True)}


SAMPLERS = st.sampled_from([Uniform(), Prioritized(beta=1), WithoutReplacement()])


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=250)
@given(
    st.sampled_from([5, 12, 40]),
    HISTORY,
    SAMPLERS,
    st.integers(1, 5),
    st.sampled_from([None, "short", "tail"]),
)
def test_slices_are_the_models(tables, place, capacity, history, sampler, length, pad):
    window, slide = Slice(length, pad=pad), isinstance(sampler, Prioritized)
    model, rb = replay(tables, place, capacity, history, sampler=sampler, window=window, seed=0)
    expected = {r.id: ids for r in model.stored if (ids := model.slice_at(r, length, pad, slide))}
    if not expected:
        longest = max(len(model.episode(row)[0]) for row in model.stored)
        why = "valid slice" if place == "resident" else f"longest run is {longest}"
        with pytest.raises(Empty, match=why):
            rb.sample(1), rb.check()
        return
    offset = int(rb.cursor) - len(model.rows)
    for count in (1, 3000):  # Blind draws, and the scan that follows many misses.
        batch, info = rb.sample(count, return_info=True)
        anchors = (info["anchor_id"] - offset).tolist()
        ids = torch.tensor([(expected[anchor] + [-1] * length)[:length] for anchor in anchors])
        real = ids >= 0
        assert torch.equal(info["mask"], real)
        assert torch.equal(batch["t"], ids * real)
        assert torch.equal(batch["next_t"], (ids + 1) * real)
        assert torch.equal(info["row_id"], torch.where(real, ids + offset, -1))
        assert torch.equal(info["index"], torch.where(real, ids % capacity, -1))
    assert set(anchors) == set(expected)
    assert_distribution(anchors, {row: row % 3 + 1 if slide else 1 for row in expected})
    if slide:
        least = min(row.id % 3 + 1 for row in model.stored)
        assert np.allclose(info["priority_weight"], least / (np.array(anchors) % 3 + 1))


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=100)
@given(st.sampled_from([5, 12, 40]), HISTORY, SAMPLERS, st.integers(1, 6))
def test_n_step_returns_are_the_models(tables, place, capacity, history, sampler, n):
    window = NStep(n, 0.5)
    model, rb = replay(tables, place, capacity, history, sampler=sampler, window=window, seed=0)
    batch, info = (
        {k: v.numpy() for k, v in own.items()} for own in rb.sample(2000, return_info=True)
    )
    expected = {}
    for row in model.stored:
        ids = model.slice_at(row, n, "tail", False)
        done = model.rows[ids[-1]].done
        truncated = done and ids[-1] % 2 == 0
        reward = sum(0.5**k * value for k, value in enumerate(ids))
        discount = 0 if done and not truncated else 0.5 ** len(ids)
        expected[row.id] = (ids[-1] + 1, reward, done, truncated, discount)
    got = [*(batch[key] for key in ("next_t", "reward", "done", "truncated")), info["discount"]]
    assert list(zip(*got, strict=True)) == [expected[t] for t in batch["t"]]
    by_priority = isinstance(sampler, Prioritized)
    assert_distribution(batch["t"], {row: row % 3 + 1 if by_priority else 1 for row in expected})


@pytest.mark.parametrize("writes", [[41], [8] * 6])
@pytest.mark.resident
def test_each_env_keeps_its_newest_steps_in_order(make, writes):
    rb = make(100, layout="env_time", window=Slice(33, end_key=None), seed=0)
    for first, count in zip(itertools.accumulate([0, *writes]), writes, strict=False):
        t = np.arange(first, first + count) + np.array([[0], [100], [200]])
        slots = rb.extend({"t": t})
        assert np.array_equal(rb[slots[:, -5:]]["t"], t[:, -5:])
    end = sum(writes)
    newest = {tuple(range(env + end - 33, env + end)) for env in (0, 100, 200)}
    assert distinct(rb) == {*newest, tuple(range(200 + end - 34, 200 + end - 1))}


def test_interleaved_writers_are_never_joined(serve):
    address = serve(capacity=100).address
    a, b = (connect(address, layout="time") for _ in "ab")
    for t in range(4):
        a.add({"t": t, "done": False})
        b.add({"t": 10 + t, "done": False})
    assert distinct(connect(address, window=Slice(4))) == {(0, 1, 2, 3), (10, 11, 12, 13)}


def test_threads_and_forked_children_start_their_own_streams(serve):
    rb = connect(serve(capacity=100).address, layout="time", window=Slice(2), output="numpy")
    rb.add({"t": 0, "done": False})
    thread = threading.Thread(target=rb.extend, args=(steps(2, first=10),))
    thread.start()
    thread.join()
    in_fork(lambda: rb.extend(steps(2, first=20)))
    rb.add({"t": 1, "done": False})
    assert distinct(rb) == {(0, 1), (10, 11), (20, 21)}


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(), WithoutReplacement()], ids=repr)
@pytest.mark.wide
def test_a_sample_does_not_scan_a_large_table(serve, sampler):
    address = serve(capacity="10M", alpha=1).address
    writer = connect(address, layout="time", output="numpy")
    with no_huge_pages():
        writer.extend({"done": np.arange(10_000_000) % 50 == 49})
    rb = connect(address, sampler=sampler, window=Slice(4), output="numpy", seed=0)

    def mapped_kib():
        return int(Path("/proc/self/status").read_text().split("RssShmem:")[1].split()[0])

    if "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").read_text():
        pytest.skip("huge pages hide how little is touched")
    before = mapped_kib()
    for _ in range(2):
        assert rb.sample(256)["done"].shape == (256, 4)
        writer.add({"done": False})
    assert mapped_kib() - before < 160_000  # A scan maps at least the slots: 234,000 KiB.


def test_a_thousand_envs_a_write():
    rb = ReplayBuffer(10_000, layout="env", window=Slice(5, end_key=None), seed=0)
    for t in range(25):
        assert rb.extend({"env": torch.arange(1024), "t": torch.full((1024,), t)}).shape == (1024,)
    batch = rb.sample(500)
    assert (batch["env"] == batch["env"][:, :1]).all()
    assert (batch["t"].diff() == 1).all()


@pytest.mark.parametrize("layout", ["env", "env_time"])
def test_add_writes_one_step_of_every_env(layout):
    rb = ReplayBuffer(10, layout=layout, window=Slice(2, end_key=None))
    assert rb.add({"t": np.array([0, 10])}).tolist() == [0, 1]
    rb.add({"t": np.array([11])}, streams=[1])
    rb.add({"t": np.array([12, 1])}, streams=torch.tensor([1, 0]))
    assert distinct(rb) == {(0, 1), (10, 11), (11, 12)}


def test_envs_that_cannot_be_told_apart_are_refused():
    rb = ReplayBuffer(10, layout="env")
    rb.add(np.zeros(3))
    for count, streams in ((2, None), (2, [1, 1]), (2, np.array([1, 1])), (2, [1]), (1, [0.5])):
        with pytest.raises(ArgumentError, match="streams"):
            rb.add(np.zeros(count), streams=streams)
    rb.new_stream()
    rb.add(np.zeros(2))
    assert len(rb) == 5
    with pytest.raises(ArgumentError, match="layout"):
        ReplayBuffer(4).add(1, streams=[0])


@pytest.mark.resident
def test_short_episodes_come_only_with_padding(make):
    long = {(2, 3, 4, 5), (3, 4, 5, 6), (4, 5, 6, 7)}
    for pad, expected in ((None, long), ("short", {*long, (0, 1)})):
        rb = make(8, layout="time", window=Slice(4, pad=pad), seed=0)
        rb.extend(steps(8, ends=[1, 7]))
        assert distinct(rb) == expected


def test_a_prioritized_anchor_slides_back_and_owns_the_update():
    window = Slice(3, traj_key="episode")
    rb = ReplayBuffer(9, layout="time", sampler=Prioritized(1, 1, 0), window=window, seed=0)
    rows = {"t": np.arange(9), "episode": np.array([0, 1, 1, 1, 2, 2, 2, 3, 3])}
    rb.extend(rows, priority=[1, 1, 1, 1e9, 1, 1, 1, 1, 1])
    batch, info = rb.sample(50, return_info=True)
    assert (batch["t"].unique(dim=0).tolist(), set(info["anchor_id"].tolist())) == (
        [[1, 2, 3]],
        {3},
    )
    rb.update_priority(info, torch.ones(50))
    assert distinct(rb) == {(1, 2, 3), (4, 5, 6)}
    rb.update_priority([0], [1e9])  # Its episode is too short, so it can never be drawn.
    assert distinct(rb) == {(1, 2, 3), (4, 5, 6)}


@pytest.mark.parametrize(("reduce", "priority"), [("max", 8), ("mean", 5)])
def test_priorities_are_reduced_over_real_steps(reduce, priority):
    window = Slice(3, pad="tail")
    rb = ReplayBuffer(9, layout="time", sampler=Prioritized(1, 1, 0), window=window, seed=0)
    rb.extend(steps(2, ends=[1]), priority=[1e9, 1])
    _, info = rb.sample(1, return_info=True)
    rb.update_priority(info, torch.tensor([[2, 8, float("nan")]]), reduce=reduce)
    with pytest.raises(ArgumentError, match="finite"):
        rb.update_priority(info, torch.tensor([[2.0, -1, 0]]), reduce=reduce)
    _, info = rb.sample(200, return_info=True)
    assert info["priority_weight"].unique().tolist() == pytest.approx([1 / priority, 1])


FLAG = np.array([0, 1, 0, 0], bool)
SPLIT, JOINED = {(0, 1), (2, 3)}, {(0, 1), (1, 2), (2, 3)}


@pytest.mark.parametrize(
    ("fields", "keys", "expected"),
    [
        ({"terminated": FLAG, "truncated": FLAG & False}, {}, SPLIT),
        ({"done": FLAG & False, "truncated": FLAG[:, None]}, {}, SPLIT),
        ({"done": np.float32([-0.0, 1, -0.0, 0])}, {}, SPLIT),
        ({"done": ~FLAG, "next": {"done": FLAG}}, {}, SPLIT),
        ({"done": ~FLAG, "a": {"last": FLAG}}, {"end_key": ("a", "last")}, SPLIT),
        ({"a": FLAG & False, "b": FLAG}, {"end_key": ["a", "b"]}, SPLIT),
        ({"id": np.array([5, 5, 2**40, 2**40])}, {"traj_key": "id"}, SPLIT),
        ({"done": FLAG}, {"end_key": None}, JOINED),
    ],
)
def test_how_episodes_end(fields, keys, expected):
    rb = ReplayBuffer(4, layout="time", window=Slice(2, **keys), seed=0)
    rb.extend({"t": np.arange(4), **fields})
    assert distinct(rb) == expected


@pytest.mark.parametrize(
    ("window", "fields", "message"),
    [
        (Slice(2), "obs", "end_key=None"),
        (Slice(2, end_key="last"), "done", "'last' names no field"),
        (Slice(2, end_key="obs"), "obs", "one number a row"),
        (NStep(2), "reward next_obs", "terminated_key"),
        (NStep(2), "reward next_obs terminal truncated", "terminated_key"),
        (NStep(2), "done next_obs", "reward_key"),
        (NStep(2), "done reward obs", "next_keys"),
        (NStep(2, reward_key="done"), "done next_obs", "float32"),
    ],
)
def test_a_window_asks_for_what_it_cannot_find(window, fields, message):
    kinds = {"done": Field((), "bool"), "obs": Field((2,))}
    schema = {name: kinds.get(name, Field()) for name in fields.split()}
    with pytest.raises(ArgumentError, match=message):
        ReplayBuffer(4, layout="time", window=window, schema=schema)
    rb = ReplayBuffer(4, layout="time", window=window)
    with pytest.raises(ArgumentError, match=message):
        rb.add({name: np.zeros(field.shape, field.dtype) for name, field in schema.items()})
    assert rb.schema is None


def test_a_sample_that_fails_changes_no_later_draw():
    early, late = (ReplayBuffer(99, layout="time", window=Slice(3), seed=0) for _ in "ab")
    for rb in (early, late):
        rb.extend(steps(2))
    with pytest.raises(Empty):
        early.sample(4)
    for rb in (early, late):
        rb.extend(steps(90, first=2))
    assert torch.equal(early.sample(4)["t"], late.sample(4)["t"])


@pytest.mark.resident
def test_n_step_keeps_envs_apart_and_needs_a_layout_to(make):
    def written(**layout):
        rb = make(100, window=NStep(3, 1.0), seed=0, **layout)
        for _ in range(3):
            reward = 10.0 ** torch.arange(4)
            rb.extend({"reward": reward, "next_obs": reward, "done": torch.zeros(4, dtype=bool)})
        return rb

    batch = written(layout="env").sample(300)
    assert (batch["reward"] / batch["next_obs"]).unique().tolist() == [1, 2, 3]
    with pytest.raises(ArgumentError, match="layout"):
        written().sample(1)


def test_n_step_finds_torchrls_keys():
    flag = torch.tensor([[False], [False], [True]])
    rows = {"observation": torch.arange(3), "done": flag & False, "terminated": flag & False}
    rows["next"] = {"observation": torch.arange(1, 4), "reward": torch.ones(3, 2).double()}
    rows["next"] |= {"done": flag, "terminated": flag, "truncated": flag}
    sampler = WithoutReplacement(shuffle=False)
    rb = ReplayBuffer(3, layout="time", sampler=sampler, window=NStep(2, 0.5))
    rb.extend(TensorDict(rows, [3]))
    batch, info = rb.sample(3, return_info=True)
    assert batch["next", "observation"].tolist() == [2, 3, 3]
    assert batch["next", "reward"].tolist() == [[1.5, 1.5], [1.5, 1.5], [1, 1]]
    assert batch["next", "done"][:, 0].tolist() == [False, True, True]
    assert not batch["done"].any()
    assert info["discount"].tolist() == [0.25, 0, 0]


def test_with_no_long_episode_a_wait_ends_in_the_longest_run(serve):
    rb = connect(serve(capacity=100).address, layout="time", window=Slice(8))
    rb.extend(steps(9, ends=[2, 7]))
    with pytest.raises(Empty, match=r"after 0\.\d+ s.*8 steps.*longest run is 5"):
        rb.sample(1, timeout=0.2)


def test_a_learner_short_of_a_window_does_not_deadlock_the_limiter(serve):
    address = serve(capacity=100, samples_per_insert=1, tolerance=0).address
    writer = connect(address, layout="time", timeout=30)
    thread = threading.Thread(target=lambda: [writer.extend(steps(1, first=t)) for t in range(8)])
    thread.start()
    assert connect(address, window=Slice(8), timeout=30).sample(1)["t"].tolist() == [list(range(8))]
    thread.join()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Slice(0),
        lambda: Slice(2, pad=True),
        lambda: NStep(0),
        lambda: NStep(2, gamma=1.5),
        lambda: Prioritized(alpha=-1),
        lambda: Prioritized(beta=float("nan")),
        lambda: ReplayBuffer(4, window=Slice(5)),
    ],
)
def test_bad_settings_are_refused(mistake):
    with pytest.raises(ArgumentError):
        mistake()
