"""Views of a table, and rows and priorities by id."""

import pickle

import numpy as np
import pytest
import torch

from helpers import OPEN_PORT
from rbclient import (
    ArgumentError,
    Closed,
    NoSuchRow,
    Prioritized,
    ReplayBuffer,
    Slice,
    Uniform,
    WithoutReplacement,
    connect,
)


def rows(first, count):
    t = torch.arange(first, first + count)
    return {"t": t + 1, "x": {"half": t.bfloat16()}, "task": [f"n{n}" for n in t.tolist()]}


@pytest.fixture
def sharded(serve):
    def make(capacity, **options):
        servers = [serve(capacity=capacity, alpha=0.5, **OPEN_PORT) for _ in range(2)]
        return connect([servers[0].address, servers[1].tcp_address], **options), servers

    return make


def test_get_gives_zeros_for_rows_that_are_gone(make):
    rb = make(4)
    with pytest.raises(NoSuchRow):
        rb.get([0])
    for first in (0, 3):
        rb.extend(rows(first, 3))
    found, valid = rb.get([[5, 1], [-1, 2], [6, 2**62]])
    assert valid.tolist() == [[True, False], [False, True], [False, False]]
    assert found["t"].tolist() == [[6, 0], [0, 3], [0, 0]]
    assert found["task"] == [["n5", ""], ["", "n2"], ["", ""]]
    one, valid = rb.get(4, keys=[("x", "half")])
    assert (one, valid.shape) == ({"x": {"half": 4}}, ())
    assert rb.get(np.zeros(0, int))[0]["t"].shape == (0,)
    rb.clear()
    assert not rb.get([5])[1].any()


def test_get_priority_reads_back_what_was_set(make):
    rb = make(4, sampler=Prioritized(0.5), layout="time", window=Slice(2, end_key=None))
    _, written = rb.extend(rows(0, 4), priority=[0.0, 1, 2, 3], return_info=True)
    assert rb.get_priority(written).tolist() == pytest.approx([0, 1, 2, 3], abs=1e-6)
    _, info = rb.sample(9, return_info=True)
    assert rb.get_priority(info).tolist() == pytest.approx(info["anchor_id"].tolist(), abs=1e-6)
    rb.extend(rows(4, 1), priority=7.0)
    assert rb.get_priority(written).isnan().tolist() == [True, False, False, False]
    assert rb.get_priority([0, 4]).tolist() == pytest.approx([7, np.nan], nan_ok=True)
    with pytest.raises(ArgumentError, match="no priorities"):
        make(4).get_priority([0])


def test_both_work_across_shards(sharded):
    rb, servers = sharded(8, sampler=Prioritized())
    for number, server in enumerate(servers):
        connect(server.address).extend(rows(10 * number, 4), priority=torch.arange(1.0, 5))
    batch, info = rb.sample(40, return_info=True)
    found, valid = rb.get(info["row_id"].reshape(4, 10))
    assert valid.all() and torch.equal(found["x"]["half"].flatten(), batch["x"]["half"])
    assert rb.get_priority(info).tolist() == pytest.approx((batch["t"] % 10).tolist())
    connect(servers[1].address).clear()
    assert torch.equal(rb.get(info["row_id"], keys=["t"])[0]["t"], batch["t"] * (batch["t"] < 10))
    assert rb.view(sampler=Uniform()).sample(9)["t"].max() < 10


@pytest.mark.parametrize(
    ("output", "backend"),
    [("torch", "inductor"), ("tensordict", "aot_eager"), ("numpy", "aot_eager")],
)
@pytest.mark.wide
def test_both_compile_whole(compiler, output, backend):
    def step(rb, t):
        _, info = rb.sample(4, keys=["t"], return_info=True)
        rb.extend({"t": t, "u": t})
        found, valid = rb.get(info["row_id"], keys=["t"])
        return found["t"], valid, rb.get_priority(info)

    compiled = compiler(step, backend)
    buffers = [ReplayBuffer(4, sampler=Prioritized(), seed=0, output=output) for _ in range(2)]
    for rb in buffers:
        rb.extend({"t": torch.arange(4), "u": torch.arange(4)})
    for n in range(4):
        t = torch.tensor([n, n + 9])
        torch.testing.assert_close(compiled(buffers[0], t), step(buffers[1], t), equal_nan=True)
    assert (compiler.graphs, compiler.breaks) == (1, 0)


@pytest.mark.mirror
def test_a_view_reads_the_same_table_its_own_way_and_closes_alone(make):
    rb = make(8, layout="time", batch_size=3, seed=0)
    view = rb.view(window=Slice(2, end_key=None), sampler=WithoutReplacement(shuffle=False))
    rb.extend(rows(0, 2))
    view.extend(rows(2, 2))
    assert view.sample()["t"].tolist() == [[1, 2], [2, 3], [3, 4]]
    assert rb.sample()["t"].shape == (3,)
    assert len({str(own.sample(30)["t"]) for own in (rb, rb.view(), rb.view())}) == 3
    if make.mode in ("served", "tcp"):
        assert pickle.loads(pickle.dumps(view)).sample(1)["t"].shape == (1, 2)
    with pytest.raises(ArgumentError, match="Did you mean 'window'"):
        rb.view(windows=None)
    other = rb.view()
    view.close()
    with pytest.raises(Closed):
        view.sample()
    with pytest.raises(Closed):
        view.extend(rows(4, 2))
    assert len(rb) == len(other) == 4
    rb.close()
    with pytest.raises(Closed):
        other.sample()
    other.close()


def test_a_view_of_a_queue_takes_rows_but_looks_none_up():
    queue = ReplayBuffer(4, kind="queue")
    queue.add(1)
    with pytest.raises(ArgumentError, match="queue"):
        queue.get([0])
    assert queue.view(output="numpy").sample(1).tolist() == [1]


def test_a_view_has_its_own_beta():
    rb = ReplayBuffer(4, sampler=Prioritized(beta=0.5))
    view = rb.view()
    assert view.sampler.beta == 0.5
    view.sampler.beta = 1
    assert rb.sampler.beta == 0.5


@pytest.mark.mirror
def test_a_closed_view_refuses_every_call(make):
    rb = make(8, sampler=Prioritized())
    rb.extend(rows(0, 4))
    view = rb.view(sampler=WithoutReplacement())
    loop = view.batches(1)
    next(loop)
    _, info = view.sample(1, return_info=True)
    view.close()
    view.close()
    for call in (
        lambda: next(loop),
        lambda: view.sample(1),
        lambda: view.extend(rows(4, 1)),
        lambda: view.update_priority(info, 1),
        lambda: view.get([0]),
        lambda: view[0],
        lambda: len(view),
        view.clear,
        view.stats,
        view.view,
    ):
        with pytest.raises(Closed):
            call()
    assert repr(view) and len(rb) == 4
