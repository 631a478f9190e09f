"""Snapshots and state_dicts: what they hold, where they load, and what cannot harm them."""

import fcntl
import io
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_distribution, eventually, freeze, in_fork, mounted, python, script
from rbclient import (
    ArgumentError,
    Field,
    FormatError,
    NStep,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    Slice,
    StorageError,
    Uniform,
    WithoutReplacement,
    connect,
)


def saved(path, values, capacity=None, **options):
    rb = ReplayBuffer(capacity or len(values), **options)
    rb.extend(torch.as_tensor(values))
    rb.dumps(path)
    return path


def loaded(path, capacity=100, **options):
    rb = ReplayBuffer(capacity, **options)
    rb.loads(path)
    return rb


@pytest.mark.resident
def test_a_buffer_that_was_never_written(make, tmp_path):
    make(4).dumps(tmp_path / "s")
    rb = make(4)
    rb.loads(tmp_path / "s")
    assert len(rb) == 0
    rb.add(1)
    assert len(rb) == 1
    rb.loads(tmp_path / "s")
    assert len(rb) == 0


@pytest.mark.resident
def test_loading_twice_gives_each_row_once_and_needs_the_snapshot_no_more(make, tmp_path):
    rb = make(8)
    for _ in range(2):
        rb.loads(saved(tmp_path / "s", range(5), 8))
    shutil.rmtree(tmp_path / "s")
    assert rb[:].tolist() == [0, 1, 2, 3, 4]


def test_priorities_arrive_in_a_new_process(tmp_path):
    rb = ReplayBuffer(4, sampler=Prioritized(1))
    rb.extend(torch.arange(4), priority=[1, 2, 3, 4])
    rb.dumps(tmp_path)
    code = """
        import sys, rbclient
        rb = rbclient.ReplayBuffer(4, sampler=rbclient.Prioritized(1), output="numpy", seed=0)
        rb.loads(sys.argv[1])
        print(*rb.sample(20_000))
    """
    assert_distribution(np.int64(python(code, tmp_path).split()), {0: 1, 1: 2, 2: 3, 3: 4})


def test_priorities_are_translated_between_tables(tmp_path):
    rb = ReplayBuffer(4, sampler=Prioritized(0.5))
    rb.extend(torch.arange(2), priority=[1, 3])
    rb.dumps(tmp_path)
    squared = loaded(tmp_path, sampler=Prioritized(2), seed=0)
    squared.add(2)  # It gets the largest priority so far.
    assert_distribution(squared.sample(20_000), {0: 1, 1: 9, 2: 9})
    loaded(tmp_path).dumps(tmp_path)
    assert_distribution(loaded(tmp_path, sampler=Prioritized(), seed=0).sample(9000), {0: 1, 1: 1})


@pytest.mark.resident
def test_the_cursor_slots_counters_and_metadata_arrive(make, tmp_path):
    rb = make(4, sampler=Prioritized())
    _, info = rb.extend(torch.arange(10), return_info=True)
    rb.update_priority(info, 1.0)
    rb.dumps(tmp_path / "s", metadata={"model": "é.pt", "step": 7})
    copy = make(4)
    assert copy.loads(tmp_path / "s") == {"model": "é.pt", "step": 7}
    assert copy[:].tolist() == rb[:].tolist()
    assert (copy.cursor, copy.write_count, copy.stale_updates, copy.latest()) == (10, 10, 6, 9)
    assert copy.add(10) == rb.add(10)


@settings(max_examples=80)
@given(st.integers(1, 30), st.integers(2, 30), st.integers(1, 25), st.integers(0, 40))
def test_the_newest_rows_win_and_keep_their_links(tmp_path_factory, before, after, steps, used):
    path = tmp_path_factory.mktemp("snapshot")
    rb = ReplayBuffer(before, layout="env_time", output="numpy")
    rb.extend(np.arange(2 * steps).reshape(steps, 2).T)
    rb.dumps(path)
    window, sampler = Slice(2, end_key=None, pad="tail"), WithoutReplacement()
    copy = ReplayBuffer(after, layout="time", window=window, sampler=sampler, output="numpy")
    copy.extend(np.full(used, -1))
    copy.loads(path)
    kept = list(range(2 * steps))[-min(before, after) :]
    assert sorted(copy[:]) == kept
    copy.add(1000)  # It replaces the oldest, if any, and follows none of them.
    kept = [*kept, 1000][-after:]
    pairs = {(t, t + 2 if t + 2 in kept else 0) for t in kept}
    assert set(map(tuple, copy.sample(len(kept)).tolist())) == pairs


def test_saving_and_loading_can_go_on_for_ever():
    rb = ReplayBuffer(6, layout="time", window=Slice(2, end_key=None), output="numpy")
    for step in range(200):
        rb.add(step)
        rb.load_state_dict(rb.state_dict())
    assert set(map(tuple, rb.sample(200))) == {(t, t + 1) for t in range(194, 199)}


def test_the_balance_arrives_only_at_the_same_ratio(serve, tmp_path):
    def limited(ratio):
        return connect(serve(capacity=99, samples_per_insert=ratio).address, timeout=0)

    rb = limited(4)
    rb.extend(torch.zeros(51))
    rb.dumps(tmp_path)
    same, other = limited(4), limited(1)
    for rb in (same, other):
        rb.loads(tmp_path)
    assert other.add(0.0) == 51
    with pytest.raises(TimeoutError, match="behind by 200 samples"):
        same.add(0.0)


def test_a_snapshot_that_the_window_cannot_read_fixes_no_schema(tmp_path):
    rb = ReplayBuffer(4, window=NStep(2))
    with pytest.raises(ArgumentError, match="NStep"):
        rb.loads(saved(tmp_path, [1]))
    assert rb.schema is None


def test_only_filled_rows_are_saved(tmp_path):
    saved(tmp_path, range(5), capacity=1_000_000)
    assert (tmp_path / "snapshot.rbs").stat().st_size < 2000


def test_fields_may_be_in_another_order_but_must_be_the_same(tmp_path):
    rb = ReplayBuffer(2)
    rb.add({"a": np.uint8(1), "b": np.arange(3)})
    rb.dumps(tmp_path)
    copy = loaded(tmp_path, schema={"b": Field(3, "int64"), "a": Field((), "uint8")})
    assert (copy[0]["a"], copy[0]["b"].tolist()) == (1, [0, 1, 2])
    other = ReplayBuffer(2)
    other.add({"a": 5})
    with pytest.raises(SchemaError, match="the snapshot"):
        other.loads(tmp_path)
    assert other[0] == {"a": 5}


def test_any_damage_is_found_before_anything_changes(tmp_path):
    file = saved(tmp_path, range(3)) / "snapshot.rbs"
    whole = file.read_bytes()
    rb = ReplayBuffer(4)
    rb.add(7)
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(FormatError):
                rb.loads(tmp_path)
    assert (rb[:].tolist(), rb.cursor) == ([7], 1)
    file.write_bytes(whole[:8] + b"\3" + whole[9:])
    with pytest.raises(FormatError, match=r"version 3.*Upgrade"):
        rb.loads(tmp_path)


@pytest.mark.parametrize("name", ["model.pt", "snapshot.rbs"])
def test_what_is_not_a_snapshot_is_never_overwritten_or_loaded(tmp_path, name):
    (tmp_path / name).write_text("precious")
    rb = ReplayBuffer(2)
    for call in (rb.dumps, rb.loads):
        with pytest.raises(FormatError, match=r"not a.* snapshot"):
            call(tmp_path)
    with pytest.raises(StorageError, match="in the way"):
        rb.dumps(tmp_path / name)
    with pytest.raises(StorageError, match="No such file"):
        rb.loads(tmp_path / "missing")
    for metadata in (object(), "x" * 2**21):
        with pytest.raises(ArgumentError, match="metadata"):
            rb.dumps(tmp_path / "new", metadata=metadata)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "precious")]


SAVER = """
    import itertools, sys, numpy as np, rbclient
    rb = rbclient.ReplayBuffer(64, output="numpy")
    for number in itertools.count():
        rb.extend(np.full((64, 8192), number))
        rb.dumps(sys.argv[1], metadata=number)
        print(number)
"""


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_the_previous_snapshot_good(tmp_path):
    random = np.random.default_rng(0)
    caught_midway = attempts = 0
    while caught_midway < 5 or attempts < 12:
        with script(SAVER, tmp_path) as saver:
            saver.stdout.readline()
            threading.Event().wait(random.uniform(0, 0.03))
            freeze(saver)
        attempts += 1
        caught_midway += any(path.stat().st_size for path in tmp_path.glob(".partial*"))
        rb = ReplayBuffer(64, output="numpy")
        number = rb.loads(tmp_path)
        assert (len(rb), np.unique(rb[:]).tolist()) == (64, [number])
    rb.dumps(tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_size] == ["snapshot.rbs"]


def test_a_full_disk_leaves_the_previous_snapshot_good(tmp_path):
    code = """
        import os, sys, numpy as np, rbclient
        rb = rbclient.ReplayBuffer(64, output="numpy")
        rb.extend(np.zeros((2, 8192)))
        rb.dumps(sys.argv[1])
        rb.extend(np.ones((60, 8192)))
        try:
            rb.dumps(sys.argv[1])
        except rbclient.StorageError as error:
            print(error)
        rb.loads(sys.argv[1])
        print(len(rb), os.listdir(sys.argv[1]))
    """
    message, after = python(code, tmp_path, prefix=mounted(tmp_path, "1m")).splitlines()
    assert "No space left" in message
    assert after == "2 ['snapshot.rbs']"


@pytest.mark.slow
def test_under_writers_every_saved_row_is_whole_and_none_is_missed(serve, tmp_path):
    code = """
        import itertools, sys, numpy as np, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        for number in itertools.count():
            rb.add(np.full(4096, number))
    """
    for capacity in (8, 4000):
        address = serve(capacity=capacity).address
        rb = connect(address, output="numpy")
        with script(code, address):
            eventually(lambda rb=rb: rb.write_count > 4000)
            for _ in range(40 if capacity == 8 else 2):
                first_unwritten = rb.write_count
                rb.dumps(tmp_path)
                first_surviving = int(rb.cursor) - capacity
                rows = loaded(tmp_path, capacity, output="numpy")[:]
                assert (rows == rows[:, :1]).all()
                assert len(set(rows[:, 0])) == len(rows) >= capacity // 2
                assert set(range(first_surviving, first_unwritten)) <= set(rows[:, 0])


def test_a_save_that_meets_a_clear_holds_no_dead_row(tmp_path, monkeypatch):
    rb = ReplayBuffer(64)
    rb.extend(torch.zeros(64, 50_000))
    table, calls = rb._handle.table, []
    export = table.export_slots

    def export_then_clear_once(*arguments):
        calls.append(export(*arguments))
        if len(calls) == 2:
            rb.clear()
            rb.extend(torch.ones(40, 50_000))
        return calls[-1]

    monkeypatch.setattr(table, "export_slots", export_then_clear_once)
    rb.dumps(tmp_path)
    assert torch.equal(loaded(tmp_path)[:], torch.ones(40, 50_000))


def test_loading_does_not_recompile_and_other_clients_see_it(serve, compiler, tmp_path):
    rb = connect(serve(capacity=4).address)
    rb.add(1)
    draw = compiler(lambda: rb.sample(2))
    assert draw().tolist() == [1, 1]
    saved(tmp_path, [5])
    assert in_fork(lambda: rb.loads(tmp_path)) == "None"
    assert (draw().tolist(), compiler.graphs) == ([5, 5], 1)


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path):
    code = """if True:
        import sys, time, numpy as np, rbclient
        rb = rbclient.ReplayBuffer(4, output="numpy")
        rb.extend(np.zeros((4, 100_000)))
        export = rb._handle.table.export_slots
        rb._handle.table.export_slots = lambda *a: time.sleep(0.15) or export(*a)
        rb.dumps(sys.argv[1])
    """
    command = [sys.executable, "-c", code, tmp_path]
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run(command, stderr=terminal, check=True)
    assert b"Saving: 100%" in os.read(screen, 10_000)
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize("fresh", [True, False], ids=["new buffer", "same buffer"])
@pytest.mark.parametrize("window", [None, Slice(3, pad="short"), NStep(3)], ids=str)
@pytest.mark.parametrize("sampler", [Uniform, Prioritized, WithoutReplacement])
@pytest.mark.parametrize("stop", [4, 17])
def test_a_state_dict_resumes_a_run_bit_for_bit(stop, sampler, window, fresh):
    def new(seed):
        return ReplayBuffer(31, layout="env", sampler=sampler(), window=window, seed=seed)

    def run(rb, steps):
        trace = []
        for step in steps:
            t = torch.tensor([step, step + 0.5])
            trace.append(rb.add({"reward": t, "next_obs": t, "done": t % 5 == 4}).tolist())
            if step > 1:
                batch, info = rb.sample(4, return_info=True)
                if sampler is Prioritized:
                    rb.update_priority(info, batch["reward"].reshape(4, -1)[:, 0] % 3)
                    rb.sampler.beta *= 1.01
                ids = () if fresh else ("row_id", "anchor_id")  # A used table's ids never go back.
                trace.append({k: v.tolist() for k, v in {**batch, **info}.items() if k not in ids})
        return trace

    rb = new(1)
    run(rb, range(stop))
    file = io.BytesIO()
    torch.save(rb.state_dict(), file)
    expected = run(rb, range(stop, 40))
    resumed = new(2) if fresh else rb
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert run(resumed, range(stop, 40)) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"table": None},
        {"table": torch.zeros(9)},
        {"position": []},
        {"streams": [1]},
    ],
)
def test_a_wrong_state_dict_changes_nothing(change):
    rb = ReplayBuffer(4)
    state = rb.state_dict()
    rb.add(1)
    for wrong in ({**state, **change}, {}, None):
        with pytest.raises(FormatError):
            rb.load_state_dict(wrong)
    assert len(rb) == 1


def test_a_run_that_was_cleared_can_be_resumed_again_and_again():
    rb = ReplayBuffer(4, seed=0)
    rb.add(1)
    rb.clear()
    rb.add(2)
    for _ in range(3):
        state, rb = rb.state_dict(), ReplayBuffer(4)
        rb.load_state_dict(state)
        assert rb.sample(1).tolist() == [2]


def test_a_loaded_priority_too_large_for_the_new_exponent_spoils_no_later_row(tmp_path):
    saved = ReplayBuffer(4, sampler=Prioritized(0.1))
    saved.extend(torch.tensor([0]), priority=np.array([1e300]))
    saved.dumps(tmp_path / "saved")
    rb = ReplayBuffer(4, sampler=Prioritized(1), seed=0)
    rb.loads(tmp_path / "saved")
    rb.extend(torch.tensor([1]))  # It gets the largest priority so far.
    batch, info = rb.sample(1000, return_info=True)
    assert_distribution(batch, {0: 1, 1: 1})
    assert (info["priority_weight"] == 1).all()
