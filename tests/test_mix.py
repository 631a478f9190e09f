"""Batches from several buffers."""

import pytest
import torch

from helpers import assert_distribution, in_thread
from rbclient import (
    ArgumentError,
    Empty,
    Mix,
    NStep,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    Slice,
    connect,
)


def filled(make, first, dtype=torch.float32, **options):
    rb = make(8, seed=first, layout="time", **options)
    t = torch.arange(first, first + 8)
    rb.extend(
        {"t": t, "z": {"x": t.to(dtype)}, "task": [str(n) for n in t.tolist()], "done": t % 4 == 3}
    )
    return rb


@pytest.mark.parametrize("output", ["torch", "tensordict", "numpy"])
def test_each_member_gives_its_share(output):
    dtypes = torch.float32, torch.float64, torch.float32, torch.float32
    members = [
        filled(ReplayBuffer, 100 * n, dtype, output=output) for n, dtype in enumerate(dtypes)
    ]
    mix = Mix(dict(zip(members, (2, 1, 0, 1), strict=True)), batch_size=8)
    batch, info = mix.sample(return_info=True)
    assert info["source"].tolist() == (batch["t"] // 100).tolist() == [0, 0, 0, 0, 1, 1, 3, 3]
    assert list(batch["task"]) == [str(n) for n in batch["t"].tolist()]
    assert (batch["z"]["x"].tolist(), batch["z"]["x"].itemsize) == (batch["t"].tolist(), 4)
    assert [len(mix.sample(n, keys=["t"])["t"]) for n in range(1, 8)] == list(range(1, 8))
    assert len(next(iter(mix))["t"]) == 8


@pytest.mark.parametrize("window", [None, Slice(2)], ids=["rows", "slices"])
def test_updates_go_back_to_their_own_member_in_any_order(make, window):
    plain = filled(ReplayBuffer, 0, window=window)
    one, two = (filled(make, n, sampler=Prioritized(1, 1, 0), window=window) for n in (100, 200))
    mix = Mix({plain: 1, one: 1, two: 1})
    batch, info = mix.sample(600, return_info=True)
    assert (info["priority_weight"] == 1).all()
    order = torch.randperm(600, generator=torch.Generator().manual_seed(0))
    info = {key: value[order] for key, value in info.items()}
    slots = info.get("anchor_id", info["row_id"])
    mix.update_priority(info, torch.where(info["source"] == 1, slots, 7 - slots).float())
    mix.update(info, {"z": {"x": -batch["t"][order]}})
    for rb, weights in ((one, range(8)), (two, range(7, -1, -1))):
        drawn = rb.sample(2000, return_info=True)[1]
        assert_distribution(drawn.get("anchor_id", drawn["row_id"]), dict(enumerate(weights)))
    for rb in (plain, one, two):
        assert (rb[:]["z"]["x"].tolist(), rb.stale_updates) == ((-rb[:]["t"]).tolist(), 0)


def test_transforms_lose_nothing_and_a_member_with_no_share_may_be_empty():
    halved = filled(
        ReplayBuffer, 1, sampler=Prioritized(), transform=lambda batch: {"t": batch["t"] * 0 + 0.5}
    )
    mix = Mix({filled(ReplayBuffer, 0): 1, halved: 1, ReplayBuffer(1, sampler=Prioritized()): 0})
    batch, info = mix.sample(2, keys=["t"], return_info=True)
    assert batch["t"][1] == 0.5
    mix.update_priority(info, 1)
    with pytest.raises(SchemaError, match="transforms"):
        mix.sample(2)


def test_it_waits_for_an_empty_member(serve):
    address = serve(capacity=8).address
    mix = Mix({filled(ReplayBuffer, 0): 0.5, connect(address): 0.5})
    with pytest.raises(Empty):
        mix.sample(2, timeout=0.05)
    waiting = in_thread(mix.sample, 2)
    filled(lambda _, **options: connect(address, **options), 100)
    assert (waiting.result(30)["t"] // 100).tolist() == [0, 1]


def test_members_that_do_not_fit_are_refused():
    rb, other = filled(ReplayBuffer, 0), ReplayBuffer(4)
    other.add({"t": 1})
    for shares in (
        {},
        [rb],
        {rb: -1},
        {rb: 0},
        {"rb": 1},
        {rb: float("nan")},
        {ReplayBuffer(1, kind="queue"): 1},
    ):
        with pytest.raises(ArgumentError):
            Mix(shares)
    with pytest.raises(SchemaError, match=r"\('z', 'x'\).*absent"):
        Mix({rb: 1, other: 1}).sample(2)
    assert Mix({rb: 1, other: 1}).sample(2, keys=["t"])["t"][1] == 1
    for options in (
        {"window": Slice(2)},
        {"output": "numpy"},
        {"window": NStep(2, 1, ("z", "x"), next_keys="t")},
    ):
        with pytest.raises(ArgumentError, match="same output"):
            Mix({rb: 1, filled(ReplayBuffer, 0, **options): 1}).sample(2)
    with pytest.raises(ArgumentError, match="no priorities"):
        Mix({rb: 1}).update_priority({"source": 0}, 1)
    with pytest.raises(ArgumentError, match="'source'"):
        Mix({rb: 1}).update(rb.sample(1, return_info=True)[1], {"t": torch.ones(1)})


@pytest.mark.parametrize(
    ("output", "backend"),
    [("torch", "inductor"), ("tensordict", "aot_eager"), ("numpy", "aot_eager")],
)
def test_it_compiles_whole(compiler, output, backend):
    def step(mix):
        batch, info = mix.sample(6, keys=["t", "z"], return_info=True)
        mix.update_priority(info, batch["z"]["x"] + 1)
        return batch["t"], info["source"], info["priority_weight"]

    def make():
        online = filled(ReplayBuffer, 100, sampler=Prioritized(), output=output)
        return Mix({filled(ReplayBuffer, 0, output=output): 1, online: 2})

    compiled, mix, eager = compiler(step, backend), make(), make()
    for _ in range(4):
        torch.testing.assert_close(compiled(mix), step(eager))
    assert (compiler.graphs, compiler.breaks) == (1, 0)
