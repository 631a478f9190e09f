"""Samplers that users write."""

import pickle
import threading

import numpy as np
import pytest
import torch

from helpers import OPEN_PORT, in_thread, python
from rbclient import (
    ArgumentError,
    Empty,
    Frames,
    Hindsight,
    Mix,
    NoSuchRow,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sampler,
    Slice,
    connect,
)

T = torch.arange(20.0)
ROWS = {"t": T, "loss": -(T - 8).abs(), "next": {"t": T + 1}, "reward": T, "done": T % 10 == 9}
WINDOWS = [None, Slice(3), NStep(2), Hindsight("t", ("next", "t"), lambda got, goal: got, ratio=0)]
local = pytest.mark.parametrize("make", ["memory", "file", "served"], indirect=True)


class Hardest(Sampler):
    def pick(self, table, count, rng):
        return rng.choice(np.argsort(table.column("loss"))[-3:], count)


class Calling(Sampler):
    def __init__(self, pick):
        self.call = pick

    def pick(self, table, count, rng):
        return self.call(table, count)


def filled(make=ReplayBuffer, sampler=None, **options):
    rb = make(30, sampler=sampler or Hardest(), layout="time", seed=0, **options)
    rb.extend(ROWS)
    return rb


@local
@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: type(window).__name__)
def test_its_picks_come_through_every_window_and_prefetching_changes_none(make, window):
    plain, ahead = (filled(make, window=window, prefetch=n) for n in (0, 2))
    for _ in range(3):
        batch, info = plain.sample(300, keys=["t"], return_info=True)
        assert torch.equal(batch["t"], ahead.sample(300, keys=["t"])["t"])
        assert torch.equal(batch["t"], info["index"].float()) and list(batch) == ["t"]
    firsts = set(batch["t"].reshape(300, -1)[:, 0].tolist())
    assert firsts == ({7} if isinstance(window, Slice) else {7, 8, 9})


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.wide
def test_it_compiles_whole_in_a_mixture(compiler, backend):
    def step(mix):
        return mix.sample(8)["t"]

    compiled = compiler(step, backend)
    mixes = [Mix({filled(): 1, filled(sampler=Prioritized()): 1}) for _ in range(2)]
    for _ in range(3):
        assert torch.equal(batch := compiled(mixes[0]), step(mixes[1]))
        assert set(batch[:4].tolist()) <= {7, 8, 9}
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_it_sees_the_table_by_slot_and_cannot_change_it():
    seen = []
    rb = ReplayBuffer(4, sampler=Calling(lambda table, count: seen.append(table) or [0] * count))
    for first in (0, 3):
        n = torch.arange(first, first + 3)
        rb.extend(
            {"task": ["a", "bb", "ccc"], "x": {"wide": n[:, None, None] * torch.ones(3, 2, 2)}}
        )
    rb.sample(1)
    (table,) = seen
    assert (len(table), table.capacity, table.row_ids.tolist()) == (4, 4, [4, 5, 2, 3])
    assert table.column(("x", "wide")).tolist() == rb[:]["x"]["wide"].tolist()
    assert table.column(("task", "length")).tolist() == [2, 3, 3, 1]
    with pytest.raises(ValueError, match="read-only"):
        table.column(("x", "wide"))[0] = 1
    rb.close()
    assert table.column(("x", "wide"))[0, 0, 0] == 4


@pytest.mark.parametrize(
    ("pick", "error", "words"),
    [
        (lambda table, count: [20] * count, NoSuchRow, "slot 20, and the table has 20"),
        (lambda table, count: [-1] * count, NoSuchRow, "slot -1"),
        (lambda table, count: [0], ArgumentError, "asked for 2 slots"),
        (lambda table, count: [0.5] * count, ArgumentError, "integers"),
        (lambda table, count: 1 / 0, ArgumentError, r"Calling.pick\(\) raised ZeroDivisionError"),
        (lambda table, count: table.column("los"), ArgumentError, "names no one array"),
        (lambda table, count: [9] * count, Empty, "in many tries"),
    ],
)
def test_a_bad_pick_is_explained_and_changes_nothing(pick, error, words):
    rb = filled(sampler=Calling(pick), window=Slice(3))
    with pytest.raises(error, match=words):
        rb.sample(2)
    assert (rb.stats()["sample_count"], rb.state_dict()["position"][0]) == (0, 0)


def test_what_it_cannot_do_is_refused_by_name(serve):
    server = serve(capacity=4, **OPEN_PORT)
    for address in (server.tcp_address, [server.address]):
        with pytest.raises(ArgumentError, match=r"Hardest.pick\(\).*TCP"):
            connect(address, sampler=Hardest())
    with pytest.raises(ArgumentError, match=r"pick\(\) of its own"):
        ReplayBuffer(4, sampler=Sampler())
    sampler = Calling(lambda table, count: table.column("obs"))
    rb = ReplayBuffer(9, sampler=sampler, frames=[Frames(["obs"])])
    rb.add({"obs": torch.zeros(2, 4, 4)})
    with pytest.raises(ArgumentError, match="shares frames"):
        rb.sample(1)


def test_rows_stay_whole_beside_a_writer_and_the_handle_pickles(serve):
    rb = connect(serve(capacity=8).address, sampler=Hardest(), output="numpy")
    rb.add({"loss": 0.0, "x": np.zeros(100_000, "f4")})

    def write():
        for n in range(500):
            rb.add({"loss": float(n), "x": np.full(100_000, n, "f4")})

    copy, writing = pickle.loads(pickle.dumps(rb)), in_thread(write)
    while not writing.done():
        batch = copy.sample(4)
        assert (batch["x"] == batch["loss"][:, None]).all()
    writing.result()
    assert set(copy.sample(99)["loss"].tolist()) == {497, 498, 499}


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: type(window).__name__)
def test_a_row_that_replaces_a_pick_is_not_delivered(window):
    def pick(table, count):
        slots = np.flatnonzero(table.row_ids == 0)
        if len(slots):
            rb.extend(ROWS)  # As another process might, at this moment.
        return [slots[0] if len(slots) else 11] * count

    rb = filled(sampler=Calling(pick), window=window)
    assert rb.sample(8, return_info=True)[1]["row_id"].reshape(8, -1)[:, 0].tolist() == [11] * 8


def test_rare_windows_are_found_for_the_last_place_of_a_batch():
    rng = np.random.default_rng(0)
    sampler = Calling(lambda table, count: rng.integers(len(table), size=count))
    rb = ReplayBuffer(52, sampler=sampler, window=Slice(50, end_key=None), layout="time")
    rb.extend(torch.arange(52))
    assert {int(rb.sample(1)[0, 0]) for _ in range(300)} == {0, 1, 2}


def test_a_pick_that_would_wait_for_itself_is_refused():
    def pick(table, count):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            rb.state_dict()
        return [0] * count

    entered, rb = threading.Event(), filled(sampler=Calling(pick), prefetch=1)
    rb.sample(1)
    assert entered.wait(30)
    with pytest.raises(ArgumentError, match="cannot wait for the handle"):
        rb.sample(1)


def test_the_interpreter_may_end_while_daemon_threads_pick():
    code = """
        import threading, time, rbclient
        class Slow(rbclient.Sampler):
            def pick(self, table, count, rng):
                inside.set()
                time.sleep(0.0001)
                return [0] * count
        def learn():
            while True:
                rb.sample(2)
        inside, rb = threading.Event(), rbclient.ReplayBuffer(4, sampler=Slow(), output="numpy")
        rb.add(1)
        for _ in range(4):
            threading.Thread(target=learn, daemon=True).start()
        print(inside.wait())
    """
    assert python(code) == "True"
