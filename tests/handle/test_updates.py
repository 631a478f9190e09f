"""Rewriting fields of sampled rows."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from helpers import assert_distribution, eventually, script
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
from tables import section

SAMPLERS = [Uniform, Prioritized, WithoutReplacement]


def steps(first, count, episode=5):
    t = torch.arange(first, first + count)
    return {
        "t": t,
        "state": {"h": torch.zeros(count, 3), "c": torch.zeros(count, dtype=torch.bfloat16)},
        "reward": torch.ones(count),
        "next_t": t + 1,
        "done": t % episode == episode - 1,
    }


def latent(t):
    return t[..., None] + torch.tensor([0.25, 0.5, 0.75])


@pytest.mark.resident
def test_only_the_sampled_rows_and_the_named_fields_change(make):
    for sampler, window in zip(SAMPLERS, [None, Slice(7, pad="short"), NStep(2)], strict=True):
        rb = make(20, layout="time", sampler=sampler(), window=window, seed=0)
        rb.extend(steps(0, 20))
        expected = rb[:]
        for _ in range(2):  # The second takes the fast path.
            batch, info = rb.sample(2, return_info=True)
            values = latent(batch["t"]).requires_grad_()
            rb.update(info, {"state": {"h": values}})
            slots = info["index"][info["index"] >= 0]
            expected["state"]["h"][slots] = latent(slots)
            torch.testing.assert_close(rb[:], expected, rtol=0, atol=0)
        assert (rb.stale_updates, rb.write_count, rb.cursor) == (0, 20, 20)


@pytest.mark.resident
def test_replaced_and_cleared_rows_are_skipped_and_counted(make):
    rb = make(4)
    _, info = rb.extend(steps(0, 4), return_info=True)
    rb.extend(steps(4, 3))
    rb.update(info, {"reward": torch.full((4,), 9.0)})
    assert (rb[:]["reward"].tolist(), rb.stale_updates) == ([1, 1, 1, 9], 3)
    rb.clear()
    rb.extend(steps(0, 3))
    rb.update(info, {"reward": torch.full((4,), 8.0)})
    assert (rb[:]["reward"].tolist(), rb.stale_updates) == ([1, 1, 1], 7)


@pytest.mark.resident
def test_links_and_priorities_stay(make):
    rb = make(10, layout="time", sampler=Prioritized(1, 1, 0), window=Slice(3, pad="tail"), seed=0)
    _, info = rb.extend(steps(0, 10), priority=torch.arange(10.0), return_info=True)
    rb.update(info, TensorDict(state={"c": torch.arange(10.0)}, batch_size=[10]))
    batch, info = rb.sample(2000, return_info=True)
    assert_distribution(info["anchor_id"], {n: n for n in range(10)})
    assert torch.equal(info["mask"].sum(1), (5 - info["anchor_id"] % 5).clamp(max=3))
    assert torch.equal(batch["state"]["c"].long(), batch["t"])


@pytest.mark.resident
def test_bare_slots_single_rows_and_parts_of_windows(make):
    rb = make(10, layout="time", window=Slice(5), seed=0)
    rb.extend(steps(0, 10))
    rb.update([3, 3, 4], {"reward": np.array([5, 6, 7])})  # The last of duplicates wins.
    rb.update(0, {"reward": 2})
    rb.update(rb.latest(return_info=True)[1], {"reward": 3.5})
    rb.update(torch.zeros(0, dtype=torch.int64), {"reward": torch.zeros(0)})
    assert rb[:]["reward"].tolist() == [2, 1, 1, 6, 7, 1, 1, 1, 1, 3.5]
    _, info = rb.sample(30, return_info=True)
    rb.update({"row_id": info["row_id"][:, 2:]}, {"next_t": torch.zeros(30, 3)})
    assert rb[:]["next_t"].tolist() == [1, 2, 0, 0, 0, 6, 7, 0, 0, 0]


def test_items_of_tuples_are_named_by_position():
    rb = ReplayBuffer(2, output="numpy")
    rb.extend((np.arange(2), np.arange(2.0)))
    rb.update([1], {1: np.array([5.0])})
    assert [column.tolist() for column in rb[:]] == [[0, 1], [0, 5]]


def test_a_refused_update_changes_nothing(make):
    rb = make(8)
    with pytest.raises(NoSuchRow, match="empty"):
        rb.update([0], {"reward": torch.ones(1)})
    _, info = rb.extend(steps(0, 4), return_info=True)
    good = {"reward": torch.ones(4), "t": torch.arange(4)}
    rb.update(info, good)
    good["reward"] = torch.full((4,), 7.0)
    for rows, fields, error, words in [
        (info, {**good, "rewards": torch.ones(4)}, SchemaError, "'rewards'"),
        (info, {**good, "t": torch.full((4,), 0.5)}, SchemaError, r"0\.5"),
        (info, {**good, "t": torch.ones(4, 2)}, SchemaError, r"\(2,\)"),
        (info, {"reward": torch.ones(3)}, SchemaError, r"\[4\] rows.*\[3\]"),
        (info, {"state": torch.ones(4)}, SchemaError, "'state'"),
        (info, {}, SchemaError, "no field"),
        (info, None, SchemaError, "NoneType"),
        ({"index": info["index"]}, good, ArgumentError, "row_id"),
        ({"row_id": torch.tensor([0, 1, 2, 4])}, good, NoSuchRow, "never filled"),
        ({"row_id": torch.tensor([0, 1, 2, -2])}, good, NoSuchRow, "never filled"),
        (torch.tensor([0, 1, 2, -1]), good, NoSuchRow, "never filled"),
        (torch.ones(4), good, ArgumentError, "integer"),
        (torch.zeros(1, 1, 4, dtype=torch.int64), good, ArgumentError, "3 axes"),
    ]:
        with pytest.raises(error, match=words):
            rb.update(rows, fields)
    torch.testing.assert_close(rb[:], steps(0, 4))


def test_queues_and_shared_frames_refuse(make):
    queue = make(4, kind="queue")
    _, info = queue.extend({"x": torch.ones(2)}, return_info=True)
    with pytest.raises(ArgumentError, match="queue"):
        queue.update(info, {"x": torch.zeros(2)})
    rb = make(4, frames=[Frames("obs")])
    _, info = rb.extend({"obs": torch.ones(2, 2, 8), "z": torch.ones(2)}, return_info=True)
    with pytest.raises(ArgumentError, match="frames of field 'obs'"):
        rb.update(info, {"z": torch.zeros(2), "obs": torch.zeros(2, 2, 8)})
    rb.update(info, {"z": rb[:]["z"] * 2})
    assert (rb[:]["z"].tolist(), rb[:]["obs"].unique().tolist()) == ([2, 2], [1])


@pytest.mark.resident
def test_updates_are_in_snapshots(make, tmp_path):
    rb, other = make(4), make(4)
    rb.extend(steps(0, 4))
    rb.update([2], {"reward": torch.tensor([5.0])})
    rb.dumps(tmp_path / "saved")
    other.loads(tmp_path / "saved")
    assert other[:]["reward"].tolist() == [1, 1, 5, 1]


@settings(max_examples=60)
@given(st.lists(st.integers(1, 7) | st.lists(st.integers(-1, 40), max_size=6), max_size=12))
def test_writes_and_updates_match_a_dict(calls):
    rb, model, cursor = ReplayBuffer(5, output="numpy"), {}, 0
    for turn, call in enumerate([2, *calls]):
        if isinstance(call, int):
            rb.extend({"id": np.arange(cursor, cursor + call), "z": np.zeros(call, np.int64)})
            model = {n: model.get(n, 0) for n in range(cursor + call)[-5:]}
            cursor += call
        else:
            ids = np.array([n for n in call if n < cursor], np.int64)
            values = turn * 10 + np.arange(len(ids))
            rb.update({"row_id": ids}, {"z": values})
            model |= {n: value for n, value in zip(ids, values, strict=True) if n in model}
        assert dict(zip(rb[:]["id"], rb[:]["z"], strict=True)) == model


def test_racing_updaters_lose_nothing_and_hide_nothing_from_readers(serve, tmp_path):
    """Each thread owns two long fields. The copies are long enough to let go of the GIL."""
    address = serve(capacity=6).address
    rb = connect(address, layout="time", sampler=WithoutReplacement(), output="numpy")
    returns = connect(address, window=NStep(6, 1.0, next_keys="done"), output="numpy")
    wide = np.zeros((6, 16_384), np.int64)
    rows = {"a": wide, "b": wide, "reward": np.ones(6), "done": np.arange(6) == 5}
    _, info = rb.extend({**rows, "b2": wide, "a2": wide}, return_info=True)
    turns, running, lost = {"a": 0, "b": 0}, True, []

    def rewrite(name):
        own = connect(address, output="numpy")
        while running:
            values = wide + (turns[name] + 1)
            own.update(info, {name: values, f"{name}2": values})
            turns[name] += 1
        lost.append(int((own[:][name] != turns[name]).sum()))

    threads = [threading.Thread(target=rewrite, args=name) for name in turns]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: min(turns.values()))
        for _ in range(150):
            batch = next(rb.batches(6))
            assert len(batch["a"]) == 6
            for name in turns:
                assert (batch[name] == batch[f"{name}2"][:, -1:]).all()
            batch, drawn = returns.sample(2, return_info=True)
            assert (batch["reward"] == 6 - drawn["row_id"]).all()
            assert rb.latest(return_info=True)[1]["row_id"] == 5
        rb.dumps(tmp_path)
        (copy := ReplayBuffer(6)).loads(tmp_path)
        assert len(copy) == 6
    finally:
        running = False
        for thread in threads:
            thread.join()
    assert (lost, rb.stale_updates) == ([0, 0], 0)


def test_an_updater_that_never_rests_outruns_no_reader_and_diverts_no_writer(serve, tmp_path):
    address, wide = serve(capacity=4).address, np.zeros((4, 1 << 20), np.uint8)
    rb = connect(address, sampler=WithoutReplacement(), output="numpy")
    rows = {"x": wide, "z": np.arange(4)}
    rb.extend(rows)
    code = """
        import sys, numpy as np, rbclient
        rb, slots = rbclient.connect(sys.argv[1], output="numpy"), np.full(3_000_000, 3)
        print()
        while True:
            rb.update(slots, {"z": slots})
    """
    with script(code, address) as updater:
        updater.stdout.readline()
        for _ in range(30):
            assert rb.extend(rows).tolist() == [0, 1, 2, 3]
            assert len(next(rb.batches(4))["x"]) == 4
            assert rb.latest(return_info=True)[1]["index"] == 3
            (copy := ReplayBuffer(4)).load_state_dict(rb.state_dict())
            assert len(copy) == 4


def test_an_updater_waits_for_a_pause_and_lifts_one_that_a_dead_reader_left(tmp_path):
    rb = ReplayBuffer(4, path=tmp_path)
    rb.add({"z": 0})
    paused = section(tmp_path, "control")[88:96].view(np.uint64)
    paused[0] = 1
    rb.update([0], {"z": torch.tensor([5])})
    assert paused[0] == 0 and rb[0]["z"] == 5


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_write_back_is_one_graph_and_equals_the_eager_one(compiler, serve, backend):
    def step(rb):
        batch, info = rb.sample(3, keys=["t", ("state", "h")], return_info=True)
        rb.update(info, {"state": {"h": batch["state"]["h"] + latent(batch["t"])}})
        return rb.sample(2)["state"]["h"]

    options = {"layout": "time", "window": Slice(4, pad="tail"), "seed": 0}
    compiled = compiler(step, backend)
    eager, rb = ReplayBuffer(16, **options), connect(serve(capacity=16).address, **options)
    for turn in range(6):
        for each in (eager, rb):
            each.extend(steps(5 * turn, 5))
        assert torch.equal(compiled(rb), step(eager))
    torch.testing.assert_close(rb[:], eager[:])
    assert rb[:]["state"]["h"].any()
    assert (compiler.graphs, compiler.breaks) == (1, 0)
