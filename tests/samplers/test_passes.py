"""WithoutReplacement gives each row once a pass."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rbserver
from helpers import assert_distribution, in_fork
from rbclient import ArgumentError, Empty, ReplayBuffer, Slice, WithoutReplacement, connect

EITHER = pytest.mark.parametrize(
    "kind", [ReplayBuffer, partial(ReplayBuffer, resident=True)], ids=["host", "resident"]
)


def holding(rows, batch_size=None, capacity=None, make=ReplayBuffer, **sampler):
    sampler = WithoutReplacement(**sampler)
    rb = make(capacity or rows, sampler=sampler, batch_size=batch_size, seed=0)
    rb.extend(np.arange(rows))
    return rb


def one_pass(rb):
    return [value for batch in rb for value in batch.tolist()]


@pytest.mark.resident
def test_iteration_ends_with_the_pass_and_each_pass_is_shuffled_anew(make):
    rb = holding(10, 2, make=make)
    passes = [[batch.tolist() for batch in rb] for _ in range(2)]
    for batches in passes:
        assert len(batches) == 5
        assert np.sort(batches, axis=None).tolist() == list(range(10))
    assert passes[0] != passes[1]


@EITHER
@pytest.mark.wide
@given(st.integers(1, 700), st.integers(1, 300), st.booleans(), st.booleans())
def test_a_pass_has_each_row_once(kind, rows, batch_size, shuffle, drop_last):
    rb = holding(rows, batch_size, rows + 5, shuffle=shuffle, drop_last=drop_last, make=kind)
    for _ in range(2):
        values = one_pass(rb)
        assert len(values) == len(set(values)) == rows - drop_last * (rows % batch_size)
        assert shuffle or values == list(range(len(values)))


@EITHER
@given(st.integers(1, 40), st.lists(st.integers(1, 100), min_size=1, max_size=6), st.booleans())
def test_sample_is_always_full_and_runs_on_into_the_next_pass(kind, rows, sizes, drop_last):
    rb = holding(rows, drop_last=drop_last, make=kind)
    values = np.concatenate([rb.sample(size) for size in sizes])
    assert len(values) == sum(sizes)
    for start in range(0, len(values), rows):
        assert len(set(values[start:][:rows])) == len(values[start:][:rows])


@EITHER
def test_every_order_is_equally_likely(kind):
    orders = holding(4, make=kind).sample(4 * 24_000).numpy().reshape(-1, 4) @ 4 ** np.arange(4)
    assert len(set(orders)) == 24
    assert_distribution(orders, dict.fromkeys(set(orders.tolist()), 1))


@EITHER
def test_places_and_neighbours_are_uniform_in_a_larger_table(kind):
    passes = holding(300, make=kind).sample(300 * 6000).numpy().reshape(-1, 300)
    assert_distribution(passes[:, 0], dict.fromkeys(range(300), 1))
    assert_distribution((passes[:, 1] - passes[:, 0]) % 300, dict.fromkeys(range(1, 300), 1))


@EITHER
def test_a_new_loop_starts_a_whole_pass(kind):
    rb = holding(10, 3, make=kind)
    next(iter(rb))
    assert sorted(one_pass(rb)) == list(range(10))


@settings(max_examples=15)
@given(st.integers(20, 90), st.integers(2, 5), st.booleans())
def test_ranks_get_disjoint_equal_shares(rows, world_size, sliced):
    with rbserver.start(capacity=100) as server:
        steps = np.arange(rows)
        connect(server.address, layout="time").extend({"t": steps, "done": steps % 5 == 4})
        valid = {t for t in range(rows) if not sliced or (t % 5 < 3 and t + 2 < rows)}
        ranks = [
            connect(
                server.address,
                sampler=WithoutReplacement(rank=rank, world_size=world_size),
                window=Slice(3) if sliced else None,
                batch_size=4,
                seed=7,
            )
            for rank in range(world_size)
        ]
        for _ in range(2):
            shares = [[int(t.min()) for batch in rb for t in batch["t"]] for rb in ranks]
            assert {len(share) for share in shares} == {len(valid) // world_size}
            dealt = [t for share in shares for t in share]
            assert len(set(dealt)) == len(dealt)
            assert set(dealt) <= valid


@EITHER
def test_a_pass_covers_the_slots_that_were_filled_when_it_began(kind):
    rb = holding(4, 2, capacity=6, shuffle=False, make=kind)
    batches = iter(rb)
    assert next(batches).tolist() == [0, 1]
    rb.extend(np.arange(4, 9))
    assert [batch.tolist() for batch in batches] == [[8, 3]]
    assert one_pass(rb) == [6, 7, 8, 3, 4, 5]


@EITHER
def test_a_clear_ends_the_pass(kind):
    rb = holding(6, 2, make=kind)
    batches = iter(rb)
    next(batches)
    rb.clear()
    assert list(batches) == []
    rb.extend(np.arange(10, 13))
    assert sorted(one_pass(rb)) == [10, 11, 12]


def test_a_loop_ends_with_its_pass_even_if_the_limiter_would_hold_it_back(serve):
    address = serve(capacity=8, samples_per_insert=1, tolerance=0).address
    rb = connect(address, sampler=WithoutReplacement(), batch_size=4, timeout=0)
    rb.extend(np.arange(8))
    assert sorted(one_pass(rb)) == list(range(8))


@EITHER
def test_a_loop_is_whole_whatever_else_the_handle_does(kind):
    rb = holding(10, 2, make=kind)
    outer = []
    for batch in rb:
        rb.sample(3)
        assert sorted(one_pass(rb)) == list(range(10))
        outer += batch.tolist()
    assert sorted(outer) == list(range(10))


def test_a_child_forked_while_a_thread_samples_can_sample(serve):
    sampler = WithoutReplacement(world_size=2)
    rb = connect(serve(capacity=8).address, sampler=sampler, seed=0, output="numpy")
    rb.extend(np.zeros((8, 200_000)))
    stop = threading.Event()

    def sample_until_stopped():
        while not stop.is_set():
            rb.sample(4)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        return len(rb.sample(1))

    with ThreadPoolExecutor() as pool:
        pool.submit(sample_until_stopped)
        try:
            assert [in_fork(child) for _ in range(15)] == ["1"] * 15
        finally:
            stop.set()


def test_threads_share_a_pass():
    rb = ReplayBuffer(400, sampler=WithoutReplacement(), output="numpy")
    rb.extend(np.arange(400)[:, None].repeat(20_000, 1))
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda _: rb.sample(4)[:, 0], range(100)))
    assert np.sort(batches, axis=None).tolist() == list(range(400))


def test_mistakes_are_explained():
    with pytest.raises(ArgumentError, match="rank must be at most 1"):
        WithoutReplacement(rank=2, world_size=2)
    with pytest.raises(ArgumentError, match="same seed"):
        ReplayBuffer(4, sampler=WithoutReplacement(world_size=2))
    with pytest.raises(Empty, match="3 ranks"):
        holding(2, world_size=3).sample(1)
