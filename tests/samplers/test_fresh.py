"""Fresh gives each new row, or each new slice that overlaps no other, once."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import FORK, OPEN_PORT
from rbclient import Empty, Fresh, Mix, NStep, ReplayBuffer, Slice, connect
from window_model import Model


def drained(rb, key=None):
    found = []
    with contextlib.suppress(Empty):
        while True:
            batch = rb.sample(1, timeout=0)
            found += (batch if key is None else batch[key]).tolist()
    return found


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.mirror
def test_each_row_comes_once_in_order_through_laps_clears_and_resumes(make, prefetch):
    rb = make(8, sampler=Fresh(), timeout=0, prefetch=prefetch)
    rb.extend(torch.arange(5))
    assert rb.sample(3).tolist() == [0, 1, 2]
    with pytest.raises(Empty, match="too few are new"):
        rb.sample(3)
    resumed = ReplayBuffer(8, sampler=Fresh())
    resumed.load_state_dict(rb.state_dict())
    assert drained(rb) == drained(resumed) == [3, 4]
    rb.extend(torch.arange(5, 25))
    assert drained(rb) == drained(rb.view()) == list(range(17, 25))
    rb.clear(), rb.extend(torch.arange(2))
    assert drained(rb) == [0, 1]


WRITES = st.lists(
    st.tuples(st.integers(0, 2), st.integers(1, 9), st.integers(2, 12), st.booleans()), max_size=12
)


@settings(max_examples=150)
@given(WRITES, st.integers(1, 4), st.sampled_from([None, "short", "tail"]), st.booleans())
def test_slices_tile_each_episode_in_the_order_that_they_are_complete(writes, length, pad, ends):
    window = Slice(length, pad=pad, end_key="done" if ends else None)
    rb, model, got = (
        ReplayBuffer(200, layout="time", sampler=Fresh(), window=window),
        Model(200),
        [],
    )
    for env, count, period, reads in writes:
        done = [ends and (len(model.rows) + n) % period == 0 for n in range(count)]
        rb.extend(
            {"t": 1 + np.array([model.write(env, own) for own in done]), "done": np.array(done)},
            streams=[env],
        )
        got += drained(rb, "t") if reads else []
    expected = []
    for row in model.rows:
        ids = model.episode(row)[0]
        steps = ids[ids.index(row.id) // length * length : ids.index(row.id) + 1]
        is_padded = row.done and (pad == "tail" or (pad == "short" and steps == ids))
        if len(steps) == length or is_padded:
            expected.append([t + 1 for t in steps] + [0] * (length - len(steps)))
    assert got + drained(rb, "t") == expected


def test_a_row_with_one_observation_comes_once_the_next_is_there():
    rb = ReplayBuffer(9, layout="time", sampler=Fresh(), window=NStep(1, next_of="t"))
    seen = []
    for t in range(5):
        rb.add({"t": t, "reward": 0.0, "done": t == 2})
        seen.append(drained(rb, "next_t"))
    assert seen == [[], [1], [2], [], [4]]


def test_racing_writers_lose_no_row(serve):
    address, count = serve(capacity=100_000).address, 20_000

    def write(number):
        rb = connect(address, layout="time", output="numpy")
        for first in range(0, count, 50):
            t = number * count + first + np.arange(50)
            rb.extend({"t": t, "wide": np.zeros((50, 100))})

    writers = [FORK.Process(target=write, args=(number,)) for number in range(3)]
    rb = connect(address, sampler=Fresh(), window=Slice(4, end_key=None), timeout=30)
    for writer in writers:
        writer.start()
    rows = torch.cat([rb.sample(20, keys=["t"])["t"] for _ in range(3 * count // 80)])
    for writer in writers:
        writer.join()
    assert rows.flatten().sort().values.tolist() == list(range(3 * count))


def test_ids_that_a_dead_writer_took_hold_it_up_only_for_a_moment(serve):
    rb = connect(serve(capacity=20).address, sampler=Fresh())
    rb.add(1)
    rb._handle.table._kernel.cursor += 3
    rb.add(2)
    assert rb.sample(2, timeout=0).tolist() == [1, 2]


def test_shards_give_each_row_once_and_a_failed_call_takes_none(serve):
    servers = [serve(capacity=20, **OPEN_PORT) for _ in "ab"]
    for server, rows in zip(servers, (torch.arange(7), torch.arange(10, 12)), strict=True):
        connect(server.address).extend(rows)
    rb = connect([servers[0].tcp_address, servers[1].address], sampler=Fresh(), timeout=0)
    first = rb.sample(4).tolist()
    with pytest.raises(Empty, match="Too few are new"):
        rb.sample(6)
    assert sorted(first + rb.sample(3).tolist() + drained(rb)) == [*range(7), 10, 11]


def test_mixed_with_a_uniform_view_it_trains_on_every_new_row_in_one_graph(compiler):
    rb = ReplayBuffer(100)
    mix = Mix({rb.view(sampler=Fresh()): 1, rb: 3}, on_empty="skip")
    rb.extend(torch.arange(5))
    sample, fresh = compiler(lambda: mix.sample(8, return_info=True)), []
    for turn in range(6):
        batch, info = sample()
        fresh.append(batch[info["source"] == 0].tolist())
        rb.extend(torch.arange(5, 6 if turn == 3 else 5))
    assert (fresh, compiler.graphs) == ([[0, 1], [2, 3], [], [], [4, 5], []], 1)


@pytest.mark.parametrize("first", [0, 15])
def test_it_resumes_at_the_same_row_though_a_load_closes_the_holes(first):
    rb, resumed = (ReplayBuffer(20, sampler=Fresh()) for _ in "ab")
    rb.extend(torch.arange(first)), drained(rb), rb.extend(torch.arange(first, first + 10))
    rb.remove(rb.sample(5, return_info=True)[1]), rb.remove({"row_id": [first + 5]})
    resumed.load_state_dict(rb.state_dict())
    assert drained(resumed) == drained(rb) == list(range(first + 6, first + 10))


def test_a_call_that_failed_moves_no_later_slice():
    rb = ReplayBuffer(17, layout="time", sampler=Fresh(), window=Slice(4))
    t = torch.arange(23)
    rb.extend({"t": t[:16], "done": t[:16] == 20}), rb.sample(4)
    rb.extend({"t": t[16:], "done": t[16:] == 20})
    with pytest.raises(Empty):
        rb.sample(2)
    assert drained(rb, "t") == [[16, 17, 18, 19]]
