"""The ring, its counters and its options, in every mode."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rbclient
from helpers import assert_distribution, in_fork
from rbclient import (
    ArgumentError,
    Closed,
    Empty,
    Finished,
    NoSuchRow,
    ReplayBuffer,
    ReplayError,
    SchemaError,
    Uniform,
)


@pytest.mark.resident
def test_a_write_larger_than_the_capacity_keeps_its_newest_rows(make):
    rb = make(4)
    assert rb.extend(torch.arange(10)).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert sorted(rb[:].tolist()) == [6, 7, 8, 9]
    rb.add(10)
    assert sorted(rb[:].tolist()) == [7, 8, 9, 10]
    assert (len(rb), rb.write_count, rb.cursor, rb.capacity) == (4, 11, 11, 4)


@given(st.integers(1, 12), st.lists(st.integers(0, 30) | st.just("clear"), max_size=12))
def test_the_ring_behaves_as_a_list_does(capacity, steps):
    rb = ReplayBuffer(capacity, output="numpy", seed=0)
    model, written, since_clear, last_id = {}, 0, 0, -1
    for step in steps:
        if step == "clear":
            rb.clear()
            model, since_clear = {}, 0
        else:
            values = np.arange(written, written + step)
            slots, info = rb.extend(values, return_info=True)
            assert slots.tolist() == [(since_clear + i) % capacity for i in range(step)]
            for slot, value, row_id in zip(slots, values, info["row_id"], strict=True):
                assert row_id > last_id
                model[slot], last_id = (value, row_id), row_id
            written, since_clear = written + step, since_clear + step
        assert (len(rb), rb.write_count) == (len(model), written)
        if not model:
            assert rb.latest() is None
            continue
        assert rb[:].tolist() == [model[slot][0] for slot in range(len(model))]
        assert rb.latest() == written - 1
        batch, info = rb.sample(20, return_info=True)
        assert list(zip(batch, info["row_id"], strict=True)) == [model[s] for s in info["index"]]


@pytest.mark.parametrize("written", [7, 20, 53])
def test_uniform_draws_are_uniform(written):
    rb = ReplayBuffer(20, seed=1)
    rb.extend(torch.arange(written))
    stored = range(max(written - 20, 0), written)
    assert_distribution(rb.sample(40_000), dict.fromkeys(stored, 1))
    singles = [rb.sample(1).item() for _ in range(4000)]
    assert_distribution(singles, dict.fromkeys(stored, 1))


@pytest.mark.resident
def test_seeds_reproduce(make):
    def draws(seed):
        rb = make(1000, seed=seed)
        rb.extend(torch.arange(1000))
        return [rb.sample(8).tolist() for _ in range(2)]

    first = draws(5)
    assert first == draws(5) != draws(6)
    assert first[0] != first[1]


def test_unseeded_buffers_differ():
    buffers = [ReplayBuffer(1000) for _ in range(2)]
    for rb in buffers:
        rb.extend(torch.arange(1000))
    assert buffers[0].sample(16).tolist() != buffers[1].sample(16).tolist()


@pytest.mark.resident
def test_length_and_cursor_are_copies(make):
    rb = make(4)
    rb.extend(torch.arange(3))
    for name in ("cursor", "length"):
        before = getattr(rb, name)
        assert (before.dtype, before.shape) == (torch.int64, ())
        before += 1
        assert getattr(rb, name) == 3


@pytest.mark.resident
def test_indexing(make):
    rb = make(10)
    with pytest.raises(IndexError):
        rb[0]
    rb.extend(torch.arange(5) * 10)
    index = torch.tensor([[0, -1], [2, 2]])
    assert (rb[1], rb[-1], rb[np.int32(2)], rb[torch.tensor(3)]) == (10, 40, 20, 30)
    assert (rb[::-2].tolist(), rb[[3, 0]].tolist(), rb[5:].tolist()) == ([40, 20, 0], [30, 0], [])
    assert rb[index].tolist() == [[0, 40], [20, 20]]
    assert index[0, 1] == -1
    for outside in (7, 5, -6, [0, 5], 2**62):
        with pytest.raises(NoSuchRow, match="holds 5 rows"):
            rb[outside]
    for wrong in ("obs", 1.0, None, torch.ones(5, dtype=bool), (0, 1), slice(0, 1, 0), 2**70):
        with pytest.raises(ArgumentError):
            rb[wrong]


@pytest.mark.resident
def test_latest_gives_only_what_is_newer(make):
    rb = make(4)
    assert rb.latest() is None
    assert rb.latest(return_info=True) == (None, None)
    rb.extend(torch.arange(6))
    row, info = rb.latest(return_info=True)
    assert (row, info["row_id"], info["index"]) == (5, 5, 1)
    assert rb.latest(newer_than=info["row_id"]) is None
    rb.add(6)
    assert rb.latest(newer_than=info["row_id"]) == 6


def test_iteration_samples_batches():
    rb = ReplayBuffer(4, batch_size=3)
    rb.add(7)
    assert [batch.tolist() for _, batch in zip(range(3), rb, strict=False)] == [[7, 7, 7]] * 3
    batch, info = next(rb.batches(2, return_info=True))
    assert (batch.tolist(), info["index"].tolist()) == ([7, 7], [0, 0])
    with pytest.raises(ArgumentError, match="batch_size"):
        iter(ReplayBuffer(4))


def test_an_empty_single_process_buffer_raises_at_once():
    rb = ReplayBuffer(4)
    for _ in range(2):
        with pytest.raises(Empty, match=r"is empty\. Write"):
            rb.sample(1)
        rb.add(1)
        rb.clear()


def test_finish_stops_writes_and_waits_until_a_clear(make):
    rb = make(4)
    rb.add(1)
    rb.finish()
    with pytest.raises(Finished):
        rb.add(2)
    assert rb.sample(1) == 1
    rb.clear()
    rb.add(3)
    assert rb[:].tolist() == [3]
    rb.clear()
    rb.finish()
    with pytest.raises(Finished):
        rb.sample(1)


@pytest.mark.resident
def test_a_closed_handle_says_so(make):
    with make(4) as rb:
        rb.add(1)
        rb.sample(1)
    calls = (len, lambda rb: rb.add(1), lambda rb: rb.sample(1), lambda rb: rb[0])
    for call in (*calls, ReplayBuffer.latest, ReplayBuffer.clear, ReplayBuffer.finish):
        with pytest.raises(Closed, match="closed"):
            call(rb)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_single_process_buffer_refuses_pickle_and_fork(in_file, tmp_path):
    rb = ReplayBuffer(4, path=tmp_path / "t" if in_file else None)
    rb.add(1)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(ReplayError, match=r"rbserver\.start"):
            duplicate(rb)
    for call in (lambda: rb.add(2), lambda: rb.sample(1), lambda: len(rb)):
        assert "rbserver.start()" in in_fork(call)
    assert rb[:].tolist() == [1]


@pytest.mark.parametrize("capacity", [1000, 1e3, "1k", "1_000", "1e3", np.int64(1000)])
def test_capacity_may_be_written_several_ways(capacity):
    assert ReplayBuffer(capacity).capacity == 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"capacity": bad}, "capacity") for bad in (0, -1, 1.5, None, True, "lots", 2**80)],
        ({"capacity": float("nan")}, "capacity"),
        ({"sampler": Uniform}, r"Uniform\(\)"),
        ({"window": 3}, "Slice"),
        ({"batch_size": 0}, "batch_size"),
        ({"layout": "envtime"}, "Did you mean 'env_time'"),
        ({"output": "np"}, "numpy"),
        ({"seed": "x"}, "seed"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"if_exists": "overwrite"}, "replace"),
        ({"path": 3}, "path"),
        ({"path": "a\0b"}, "path"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        ReplayBuffer(**{"capacity": 4, **options})


@pytest.mark.parametrize("size", [None, 0, -1, 2.0, "2", True, 10**15, 2**70])
def test_bad_batch_sizes_are_refused(size):
    rb = ReplayBuffer(4)
    rb.add(1)
    for _ in range(2):
        with pytest.raises(ArgumentError, match="batch"):
            rb.sample(size)
        rb.sample(1)


def test_every_error_is_also_a_built_in():
    errors = [getattr(rbclient, name) for name in rbclient.__all__]
    errors = [e for e in errors if isinstance(e, type) and issubclass(e, Exception)]
    assert len(errors) > 5
    for error in set(errors) - {ReplayError}:
        assert issubclass(error, ReplayError)
        assert issubclass(error, ValueError | IndexError | OSError | RuntimeError)


def test_a_list_is_rows_even_where_it_looks_like_one_row_of_columns(make):
    rb = make(8)
    rb.add((np.float32(0), np.float32(0)))
    with pytest.raises(SchemaError):
        rb.extend([np.float32([1, 2]), np.float32([3, 4])])
    assert len(rb) == 1
