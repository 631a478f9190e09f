import pytest
import torch

from helpers import OPEN_PORT, assert_distribution
from rbclient import ArgumentError, Empty, NStep, Recent, ReplayBuffer, Slice, connect


def steps(first, count):
    t = torch.arange(first, first + count)
    return {"t": t, "reward": t.float(), "next_t": t + 1, "done": t % 5 == 4}


@pytest.mark.resident
def test_it_is_uniform_over_the_newest_rows_as_the_table_fills_wraps_and_clears(make):
    rb, written = make(10, sampler=Recent(last=6), seed=0), 0
    for count in (4, 4, 5, 0, 2):
        rb.extend(steps(written, count)) if count else rb.clear()
        written += count
        if count:
            newest = range(written - min(len(rb), 6), written)
            assert_distribution(rb.sample(600)["t"], dict.fromkeys(newest, 1))


@pytest.mark.parametrize(
    ("window", "firsts"),
    [(Slice(3), [992, 995, 996, 997]), (Slice(5), [995]), (NStep(2), range(992, 1000))],
)
@pytest.mark.resident
def test_windows_start_at_one_of_them(make, window, firsts):
    rb = make(97, sampler=Recent(8), window=window, layout="time", seed=0)
    for first in range(0, 1000, 50):
        rb.extend(steps(first, 50))
    assert_distribution(rb.sample(600)["t"].reshape(600, -1)[:, 0], dict.fromkeys(firsts, 1))


def test_it_says_why_it_has_nothing(make):
    rb = make(20, sampler=Recent(2), window=Slice(3), layout="time", timeout=0)
    rb.extend(steps(0, 10))
    with pytest.raises(Empty, match=r"newest 2 starts a window\. Raise `last`"):
        rb.sample(1)
    with pytest.raises(ArgumentError, match="at least 1"):
        Recent(0)


def test_each_shard_gives_its_part(serve):
    servers = [serve(capacity=20, **OPEN_PORT) for _ in range(2)]
    for server, rows in zip(servers, (steps(0, 10), steps(100, 2)), strict=True):
        connect(server.address).extend(rows)
    rb = connect([servers[0].tcp_address, servers[1].address], sampler=Recent(6), seed=0)
    assert_distribution(rb.sample(900)["t"], dict.fromkeys([7, 8, 9, 100, 101], 1))


def test_it_compiles_to_one_graph(compiler):
    rb = ReplayBuffer(8, sampler=Recent(1))
    step = compiler(lambda t: (rb.extend(t), rb.sample(2))[1])
    assert [step(torch.tensor([0, n])).tolist() for n in range(9)] == [[n, n] for n in range(9)]
    assert (compiler.graphs, compiler.breaks) == (1, 0)
