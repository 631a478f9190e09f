"""Queues hand each row out at most once, in order, and never block both sides."""

import collections
import contextlib
import itertools
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import variants
from helpers import eventually, in_thread, process_state, script
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    Finished,
    Prioritized,
    ReplayBuffer,
    Slice,
    Uniform,
    WaitTimeout,
    connect,
)

CALLS = st.lists(st.tuples(st.sampled_from("wwwtttc"), st.integers(1, 8)), max_size=60)


@settings(max_examples=200)
@given(st.integers(1, 6), st.sampled_from(["wait", "drop_oldest"]), CALLS)
def test_a_queue_follows_the_obvious_model(capacity, on_full, calls):
    rb = ReplayBuffer(
        capacity, kind="queue", on_full=on_full, output="numpy", schema=Field((), int)
    )
    model, numbers, starved, dropped = collections.deque(), itertools.count(), False, 0
    for call, count in calls:
        rows = np.fromiter(numbers, np.int64, count)
        if call == "c":
            rb.clear()
            model.clear()
            starved = None  # Whether the permit lasts depends on where the cursor was.
        elif count > capacity and (call == "t" or on_full == "wait"):
            with pytest.raises(ArgumentError, match="could never pass"):
                rb.sample(count) if call == "t" else rb.extend(rows)
        elif call == "t" and len(model) < count:
            with pytest.raises(Empty):
                rb.sample(count)
            starved = True
        elif call == "t":
            assert rb.sample(count).tolist() == [model.popleft() for _ in range(count)]
        elif on_full == "wait" and len(model) + count > capacity and not starved:
            with pytest.raises(WaitTimeout, match="no room"):
                rb.extend(rows)
        else:
            rb.extend(rows)
            model.extend(rows.tolist())
            starved = False
            while on_full == "drop_oldest" and len(model) > capacity:
                model.popleft()
                dropped += 1
        assert len(rb) == len(model)
    assert rb.stats()["dropped"] == dropped


def test_rollouts_go_through_in_order_and_writers_wait_for_room(make):
    rb = make(2, kind="queue", timeout=30)
    rollouts = [{"obs": torch.full((5, 3), float(n)), "version": n} for n in range(3)]
    rb.extend(rollouts[:2])
    with pytest.raises(WaitTimeout, match="holds 2 rows of 2"):
        rb.add(rollouts[2], timeout=0.05)
    waiting = in_thread(rb.add, rollouts[2])
    batch, info = rb.sample(2, return_info=True)
    assert (batch["obs"][:, 0, 0].tolist(), info["row_id"].tolist()) == ([0, 1], [0, 1])
    waiting.result(30)
    rb.finish()
    assert rb.sample(1)["version"] == 2  # What is left can still be taken.
    with pytest.raises(Finished):
        rb.sample(1)


def test_batch_sizes_that_cannot_fit_together_make_progress(make):
    rb = make(10, kind="queue", timeout=30)
    writing = in_thread(lambda: [rb.extend(rows) for rows in torch.arange(560).split(7)])
    assert torch.cat([rb.sample(8) for _ in range(70)]).tolist() == list(range(560))
    writing.result(30)


@pytest.mark.parametrize("on_full", ["wait", "drop_oldest"])
def test_racing_readers_never_get_the_same_row(make, on_full):
    rb = make(4, kind="queue", on_full=on_full, timeout=30, output="numpy")
    width = 70_000  # So that the copies overlap.

    def take():
        rows = []
        with contextlib.suppress(Finished):
            for batch in rb.batches(1):
                assert (batch == batch[0, 0]).all()
                rows.append(batch[0, 0])
        return rows

    def write(first):
        for number in range(first, first + 150):
            rb.add(np.full(width, number))

    takers = [in_thread(take) for _ in range(2)]
    for writer in [in_thread(write, first) for first in (0, 150)]:
        writer.result(60)
    rb.finish()
    rows = [row for taker in takers for row in taker.result(60)]
    assert len(rows) == len(set(rows))
    assert len(rows) == 300 if on_full == "wait" else len(rows) >= 4


def test_a_queue_refuses_what_would_not_take_rows_in_order(make):
    for options in ({"sampler": Uniform()}, {"window": Slice(2)}):
        with pytest.raises(ArgumentError, match="is a queue"):
            make(4, kind="queue", **options)
    rb = make(4, kind="queue")
    rb.add(1)
    for call in (
        rb.latest,
        lambda: rb[0],
        lambda: rb.add(1, priority=1),
        lambda: rb.update_priority([0], 1),
    ):
        with pytest.raises(ArgumentError, match="is a queue"):
            call()
    assert len(rb) == 1


def test_settings_that_do_not_suit_the_kind_are_refused(serve, tmp_path):
    for given_settings, message in [
        ({"kind": "queue", "alpha": 1}, "alpha does nothing"),
        ({"kind": "queue", "samples_per_insert": 1}, "samples_per_insert does nothing"),
        ({"kind": "queue", "on_full": "drop"}, "'drop_oldest'"),
        ({"on_full": "wait"}, 'kind = "queue"'),
        ({"kind": "qeue"}, "Did you mean 'queue'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            serve(capacity=4, **given_settings)
    with pytest.raises(ArgumentError, match="is a queue"):
        ReplayBuffer(4, kind="queue", sampler=Prioritized())
    with ReplayBuffer(4, kind="queue", path=tmp_path) as rb:
        rb.extend(torch.arange(3))
        rb.sample(1)
    with pytest.raises(ArgumentError, match=r"is a queue .* not a replay table"):
        ReplayBuffer(4, path=tmp_path)
    with ReplayBuffer(4, kind="queue", path=tmp_path) as rb:
        assert rb.sample(2).tolist() == [1, 2]


def test_a_queue_compiles_to_one_graph(make, compiler):
    rb = make(4, kind="queue")

    @compiler
    def step(rows):
        rb.extend(rows)
        rb.sample(1)  # Unused, but it must still take its row.
        return rb.sample(2), rb.length

    for first in range(0, 15, 3):
        taken, left = step(torch.arange(first, first + 3))
        assert (taken.tolist(), left) == ([first + 1, first + 2], 0)
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_snapshot_holds_the_rows_that_wait(make, tmp_path):
    rb = make(4, kind="queue")
    for rows in torch.arange(9).split(3):
        rb.extend(rows)
        rb.sample(3 if rows[0] < 6 else 1)
    rb.extend(torch.tensor([9, 10]))
    rb.dumps(tmp_path / "saved")
    rb.sample(3)
    rb.loads(tmp_path / "saved")
    assert (len(rb), rb.sample(4).tolist()) == (4, [7, 8, 9, 10])


def test_a_server_never_restores_a_queue(serve, tmp_path):
    config = tmp_path / "server.toml"
    config.write_text('snapshots.dir = "saved"\ntables.q = {capacity = 4, kind = "queue"}')
    with serve(config) as server:
        connect(server.address).add(1)
    assert len(connect(serve(config).address)) == 0


VICTIM = """
    import os, sys, numpy as np, rbclient
    address, call, step, after = sys.argv[1:]
    rb = rbclient.connect(address, output="numpy")
    os.environ.update(RB_STOP_AT=step, RB_STOP_AFTER=after)
    print(eval(call).tolist())
"""


@contextlib.contextmanager
def stopped(address, call, step, after=0):
    with script(VICTIM, address, call, step, after, env=variants.stoppable()) as process:
        eventually(lambda: process_state(process.pid) in "TZ")
        assert process_state(process.pid) == "T", process.communicate()
        yield process


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.parametrize(
    ("step", "after"),
    [
        ("ids taken", 0),
        *[(step, 1) for step in ("about to claim", "claimed", "about to accept", "accepted")],
    ],
)
@pytest.mark.slow
def test_a_stopped_writer_holds_nobody_up_and_loses_nothing(serve, step, after, fate):
    address = serve(capacity=4, kind="queue").address
    rb = connect(address, output="numpy", timeout=30)
    with stopped(address, "rb.extend(np.arange(3))", step, after) as writer:
        others = in_thread(lambda: [rb.add(n) for n in range(100, 132)])
        taken = [row for _ in range(8) for row in rb.sample(4)]  # Whole batches, lap after lap.
        writer.send_signal(fate)
        while writer.poll() is None or not others.done() or len(rb):
            with contextlib.suppress(Empty):
                taken += rb.sample(1, timeout=0.01).tolist()
    assert [row for row in taken if row >= 100] == list(range(100, 132))
    stored = 3 if fate == signal.SIGCONT else after + (step == "accepted")
    assert [row for row in taken if row < 100] == list(range(stored))


@pytest.mark.slow
def test_a_stopped_reader_does_not_get_rows_that_another_took(serve):
    address = serve(capacity=2, kind="queue").address
    rb = connect(address, output="numpy")
    rb.extend(np.array([0, 1]))
    with stopped(address, "rb.sample(2)", "about to move the tail") as reader:
        assert rb.sample(2).tolist() == [0, 1]
        rb.extend(np.array([2, 3]))
        reader.send_signal(signal.SIGCONT)
        assert reader.communicate(timeout=30)[0] == "[2, 3]\n"


@pytest.mark.slow
def test_holes_left_by_many_dead_writers_never_block_both_sides(serve):
    address = serve(capacity=3, kind="queue").address
    rb = connect(address, output="numpy", timeout=30)
    rb.add(0)  # It waits at the front while the holes pass its slot.
    for _ in range(4):
        with stopped(address, "rb.extend(np.arange(2))", "ids taken"):
            pass
        with pytest.raises(Empty):
            rb.sample(3, timeout=0)
    rb.extend(np.array([1, 2]))
    assert rb.sample(3).tolist() == [0, 1, 2]


def test_overtaken_writers_that_find_no_slot_use_up_no_ids_and_lose_no_rows(serve):
    address = serve(capacity=2, kind="queue").address
    rb = connect(address, output="numpy", timeout=30)
    with contextlib.ExitStack() as stack:
        writers = []
        for first in (10, 20):
            call = f"rb.extend(np.arange({first}, {first + 2}))"
            writers.append(stack.enter_context(stopped(address, call, "ids taken")))
            with pytest.raises(Empty):
                rb.sample(1, timeout=0)
        rb.extend(np.array([0, 1]))
        for writer in writers:
            writer.send_signal(signal.SIGCONT)
        eventually(lambda: rb.stats()["writers_blocked_s"] > 0.2)
        assert rb.cursor < 30
        assert sorted(rb.sample(1)[0] for _ in range(6)) == [0, 1, 10, 11, 20, 21]
