"""Batches from several buffers."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_distribution, in_thread
from rbclient import (
    ArgumentError,
    Empty,
    Mix,
    NoSuchRow,
    NStep,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    Slice,
    WithoutReplacement,
    connect,
)
from rbclient._rows import shares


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
@pytest.mark.mirror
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
    for odd in (
        {},
        [rb],
        {rb: -1},
        {rb: 0},
        {"rb": 1},
        {rb: float("nan")},
        {ReplayBuffer(1, kind="queue"): 1},
    ):
        with pytest.raises(ArgumentError):
            Mix(odd)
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
@pytest.mark.wide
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


def test_every_member_gets_its_share_in_the_long_run_and_skips_no_row():
    members = [ReplayBuffer(50, sampler=WithoutReplacement(shuffle=False)) for _ in range(30)]
    for member in members:
        member.extend(torch.arange(50))
    mix = Mix(dict.fromkeys(members, 1), batch_size=16)
    batches, infos = zip(*(mix.sample(return_info=True) for _ in range(60)), strict=True)
    rows, sources = torch.cat(batches), torch.cat([info["source"] for info in infos])
    for source in range(30):
        own = rows[sources == source].tolist()
        assert own == list(range(len(own))) and abs(len(own) - 32) <= 2


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(any), st.integers(1, 5000))
def test_each_count_is_its_share_rounded_up_or_down(weights, count):
    ends = Mix({ReplayBuffer(1): weight for weight in weights})._mixer.ends
    exact = torch.tensor(weights, dtype=torch.float64) * count / sum(weights)
    counts = torch.tensor([shares.counts(ends, count, number) for number in range(200)])
    assert (counts.sum(1) == count).all() and ((counts - exact).abs() < 1 - 1e-9).all()
    assert (counts <= torch.tensor(shares.most(ends, count))).all()
    assert ((counts.sum(0) - 200 * exact).abs() < 4).all()


@pytest.mark.parametrize(
    ("output", "backend"),
    [("torch", "inductor"), ("tensordict", "aot_eager"), ("numpy", "aot_eager")],
)
@pytest.mark.wide
def test_rounded_shares_compile_to_one_graph_and_equal_eager(compiler, output, backend):
    def step(mix):
        batch, info = mix.sample(4, keys=["t", "z"], return_info=True)
        return batch["t"], info["source"], info["row_id"]

    def make():
        options = {"sampler": WithoutReplacement(), "output": output}
        return Mix({filled(ReplayBuffer, 100 * n, **options): w for n, w in enumerate((5, 1, 3))})

    compiled, mix, eager = compiler(step, backend), make(), make()
    for _ in range(9):
        torch.testing.assert_close(compiled(mix), step(eager))
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_mixture_resumes_with_its_first_member():
    first, second = ([filled(ReplayBuffer, n) for n in (0, 100)] for _ in range(2))
    mixes = [Mix(dict(zip(members, (1, 2), strict=True))) for members in (first, second)]
    mixes[0].sample(4)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(source.state_dict())
    assert len({str([mix.sample(4)["t"] for _ in range(9)]) for mix in mixes}) == 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.wide
def test_an_update_that_any_member_refuses_changes_none(make, compiler, compiled):
    first = filled(ReplayBuffer, 0, sampler=Prioritized(1, 1, 0))
    mix = Mix({first: 1, filled(make, 100, torch.float16, sampler=Prioritized(1, 1, 0)): 1})
    _, info = mix.sample(8, return_info=True)
    wrap = compiler if compiled else lambda call: call
    with pytest.raises(SchemaError, match="float16"):
        wrap(mix.update)(info, {"z": {"x": torch.full((8,), 1e9)}})
    with pytest.raises(NoSuchRow):
        wrap(mix.update_priority)({**info, "row_id": info["row_id"] + 8 * info["source"]}, 0.0)
    assert first[:]["z"]["x"].tolist() == list(range(8))
    assert_distribution(first.sample(500)["t"], dict.fromkeys(range(8), 1))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_sample_that_raises_takes_no_row_from_any_members_pass(prefetch):
    first = filled(ReplayBuffer, 0, sampler=WithoutReplacement(shuffle=False), prefetch=prefetch)
    for taken in (0, 2):
        with pytest.raises(Empty):
            Mix({first: 1, ReplayBuffer(8): 1}).sample(4)
        assert first.sample(2)["t"].tolist() == [taken, taken + 1]


@pytest.mark.parametrize("output", ["torch", "tensordict", "numpy"])
def test_floats_keep_the_first_members_width_when_it_sits_out(output):
    wide = filled(ReplayBuffer, 100, torch.float64, output=output)
    mix = Mix({filled(ReplayBuffer, 0, output=output): 1, wide: 19})
    batches = [mix.sample(8) for _ in range(6)]
    assert {(batch["z"]["x"].itemsize, len(list(batch["task"]))) for batch in batches} == {(4, 8)}
    assert any((batch["t"] >= 100).all() for batch in batches)


@pytest.mark.parametrize("transform", [None, lambda rows: rows + 100], ids=["plain", "transformed"])
def test_shares_change_with_no_new_graph_and_an_empty_member_fills_later(compiler, transform):
    online, demos = ReplayBuffer(9, sampler=Prioritized(1)), ReplayBuffer(9, transform=transform)
    demos.add(1.0)
    mix, out = Mix({online: 1, demos: 1}, on_empty="skip"), torch.zeros(8)

    def step():
        _, info = mix.sample(8, return_info=True, out=out)
        mix.update_priority(info, out + 5)
        return info["source"]

    compiled, demo = compiler(step), 101 if transform else 1
    for weights, own in (
        (None, 0),
        ([1, 1], 4),
        ({demos: 1, online: 3}, 6),
        ([0, 1], 0),
        ([1, 0], 8),
    ):
        if weights:
            mix.shares = weights
        for call in compiled, step:
            assert call().tolist() == [0] * own + [1] * (8 - own)
            assert out.tolist() == [0] * own + [demo] * (8 - own)
        online.clear(), online.add(0.0)
    assert (compiler.graphs, dict(mix.shares)) == (1, {online: 1, demos: 0})


def test_a_mix_that_skips_waits_only_if_every_member_is_empty(serve):
    members = [connect(serve(capacity=4).address) for _ in "ab"]
    mix = Mix(dict.fromkeys(members, 1), on_empty="skip")
    with pytest.raises(Empty, match="No member"):
        mix.sample(4, timeout=0.01)
    threading.Timer(0.05, members[1].add, [7]).start()
    assert mix.sample(4).tolist() == [7] * 4
    for weights in [1], {members[0]: 1}, [0, 0], [1, -1], "ab":
        with pytest.raises(ArgumentError, match="share"):
            mix.shares = weights
    assert list(mix.shares.values()) == [0.5, 0.5]


def test_rows_are_removed_from_their_own_member():
    members = [filled(ReplayBuffer, n, sampler=WithoutReplacement()) for n in (0, 100)]
    mix = Mix(dict.fromkeys(members, 1))
    batch, info = mix.sample(4, return_info=True)
    with pytest.raises(ArgumentError, match="Mix's remove"):
        members[0].remove(info)
    assert mix.remove(info) == 4
    left = torch.cat([batch["t"], *(member[:]["t"] for member in members)])
    assert sorted(left.tolist()) == [*range(8), *range(100, 108)]
