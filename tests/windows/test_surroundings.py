"""Steps in front of a slice, offsets, whole episodes and more kinds of n-step row."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import OPEN_PORT, assert_distribution
from histories import HISTORY, PLACES, replay
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    Frames,
    Mix,
    NStep,
    Offsets,
    Prioritized,
    Ragged,
    ReplayBuffer,
    Slice,
    Text,
    Uniform,
    WithoutReplacement,
    connect,
)

CAPACITIES = st.sampled_from([5, 12, 40])
SAMPLERS = st.sampled_from([Uniform(), Prioritized(beta=1), WithoutReplacement()])
PADS, FILLS = st.sampled_from([None, "short", "tail"]), st.sampled_from(["zero", "edge"])
everywhere = pytest.mark.parametrize("place", PLACES)


def drawn(rb, expected, count=600):
    """A batch and its info, or None if the model too has nothing to give."""
    if expected:
        return rb.sample(count, return_info=True)
    with pytest.raises(Empty):
        rb.sample(1), rb.check()


def weights(sampler, rows):
    return {row: row % 3 + 1 if isinstance(sampler, Prioritized) else 1 for row in rows}


def numbers(ids):
    """Of the field next_t."""
    return [0 if own is None else own + 1 for own in ids]


@everywhere
@settings(max_examples=80)
@given(CAPACITIES, HISTORY, SAMPLERS, st.integers(1, 4), st.integers(0, 4), PADS, FILLS)
def test_the_steps_in_front_decide_nothing(
    tables, place, capacity, history, sampler, length, before, pad, fill
):
    window, slide = (
        Slice(length, pad=pad, before=before, fill=fill),
        isinstance(sampler, Prioritized),
    )
    model, rb = replay(tables, place, capacity, history, sampler=sampler, window=window, seed=0)
    expected = {
        row.id: model.around(model.rows[ids[0]], range(-before, length), fill == "edge")
        for row in model.stored
        if (ids := model.slice_at(row, length, pad, slide))
    }
    if found := drawn(rb, expected):
        (batch, info), offset = found, int(rb.cursor) - len(model.rows)
        anchors = (info["anchor_id"] - offset).tolist()
        assert batch["next_t"].tolist() == [numbers(expected[anchor][0]) for anchor in anchors]
        assert info["mask"].tolist() == [expected[anchor][1] for anchor in anchors]
        assert torch.equal(info["row_id"], torch.where(info["mask"], batch["t"] + offset, -1))
        assert_distribution(anchors, weights(sampler, expected))


@settings(max_examples=80)
@given(CAPACITIES, HISTORY, st.integers(1, 4), PADS)
@pytest.mark.slow
def test_weight_by_episode_draws_an_episode_and_then_a_slice(
    tables, capacity, history, length, pad
):
    window = Slice(length, pad=pad, before=1, weight="episode")
    model, rb = replay(tables, "served", capacity, history, window=window, seed=0)
    episodes = {}
    for row in model.stored:
        if model.slice_at(row, length, pad, False):
            episodes.setdefault(model.episode(row)[0][0], []).append(row.id)
    if found := drawn(rb, episodes, 3000):
        firsts = found[0]["t"][:, 1].tolist()
        assert_distribution(firsts, {t: 1 / len(own) for own in episodes.values() for t in own})
        expected = {
            t: model.around(model.rows[t], range(-1, length), False)[0] for t in set(firsts)
        }
        assert found[0]["next_t"].tolist() == [numbers(expected[t]) for t in firsts]
        one_pass = torch.cat([own["t"] for own in rb.view(sampler=WithoutReplacement()).batches(3)])
        starts = [model.episode(model.rows[t])[0][0] for t in one_pass[:, 1]]
        assert sorted(starts) == sorted(episodes)


OFFSETS = st.lists(st.integers(-5, 5), min_size=1, max_size=6)


@everywhere
@settings(max_examples=80)
@given(CAPACITIES, HISTORY, SAMPLERS, OFFSETS, OFFSETS, FILLS)
def test_offsets_are_the_models(tables, place, capacity, history, sampler, one, other, fill):
    window = Offsets({"next_t": one, "reward": other}, fill)
    model, rb = replay(tables, place, capacity, history, sampler=sampler, window=window, seed=0)
    batch, info = rb.sample(600, return_info=True)
    rows = batch["t"].tolist()
    for key, offsets, shift in ("next_t", one, 1), ("reward", other, 0):
        expected = {row.id: model.around(row, offsets, fill == "edge") for row in model.stored}
        values = [[0 if own is None else own + shift for own in expected[t][0]] for t in rows]
        assert batch[key].tolist() == values
        assert info["mask"][key].tolist() == [expected[t][1] for t in rows]
    assert_distribution(rows, weights(sampler, expected))


@everywhere
@settings(max_examples=80)
@given(CAPACITIES, HISTORY, SAMPLERS, st.integers(1, 5), st.booleans(), st.booleans())
@pytest.mark.slow
def test_returns_of_one_observation_and_of_own_discounts(
    tables, place, capacity, history, sampler, n, reads_next, discounts
):
    options = {
        "next_of": "discount" if reads_next else None,
        "discount_key": "discount" if discounts else None,
    }
    window = NStep(n, 0.5, **options)
    model, rb = replay(tables, place, capacity, history, sampler=sampler, window=window, seed=0)
    expected = {}
    for row in model.stored:
        ids = model.slice_at(row, n + reads_next, "tail", False)
        steps, last, reward, weight = ids[: len(ids) - reads_next], ids[-1], 0, 1
        for t in steps:
            reward, weight = reward + weight * t, weight * 0.5 * (t % 3 / 2 if discounts else 1)
        terminated = model.rows[last].done and last % 2 and not discounts
        outcome = last % 3 / 2 if reads_next else last + 1
        if steps:
            expected[row.id] = outcome, reward, 0 if terminated else weight, len(steps)
    if found := drawn(rb, expected):
        batch, info = found
        outcomes = batch["next_discount" if reads_next else "next_t"]
        got = [own.tolist() for own in (outcomes, batch["reward"], info["discount"], info["steps"])]
        assert list(zip(*got, strict=True)) == [expected[t] for t in batch["t"].tolist()]
        assert_distribution(batch["t"], weights(sampler, expected))


def episode(count=6):
    t = torch.arange(count)
    obs = {"image": t[:, None].expand(count, 20).to(torch.uint8), "joints": t[:, None] / 2}
    return {"obs": obs, "action": t + 0.5, "reward": t * 1.0, "done": t == count - 1}


WINDOWS = {
    "before": Slice(2, before=3, fill="edge"),
    "episode": Slice(2, weight="episode"),
    "offsets": Offsets({("obs", "image"): [-1, 0], "action": range(4)}),
    "next-of": NStep(2, next_of="obs", discount_key="action"),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.mirror
@pytest.mark.wide
def test_each_gives_the_same_in_every_mode_compiled_and_with_keys_and_out(make, compiler, window):
    options = {"layout": "time", "window": WINDOWS[window], "seed": 0}
    frames = [Frames([("obs", "image")], axis=None)]
    rb, twin = make(20, frames=frames, **options), ReplayBuffer(20, **options)
    rb.extend(episode()), twin.extend(episode())
    keys = ["next_obs" if window == "next-of" else "action", ("obs", "image")]
    for arguments in {"return_info": True}, {"keys": keys}:
        for sample in rb.sample, compiler(rb.sample):
            torch.testing.assert_close(sample(5, **arguments), twin.sample(5, **arguments))
    out, _ = rb.sample(5), twin.sample(5)
    torch.testing.assert_close(rb.sample(5, out=out), twin.sample(5))
    torch.testing.assert_close(rb[:], episode())


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.wide
def test_each_works_on_shards_in_a_mix_and_on_threads(serve, compiler, cleanup, window):
    def rows(rb, count=200):
        batch, info = rb.sample(count, return_info=True)
        leaves = torch.utils._pytree.tree_leaves([batch, info.get("mask", [])])
        return torch.cat([own.reshape(count, -1)[:, :9].float() for own in leaves], 1).unique(dim=0)

    options, wide = {"layout": "time", "window": WINDOWS[window]}, episode()
    wide["obs"]["image"] = wide["obs"]["image"].repeat(1, 1000)
    servers, own = [serve(capacity=9, **OPEN_PORT) for _ in "ab"], ReplayBuffer(9, **options)
    for rb in own, *(connect(server.address, layout="time") for server in servers):
        rb.extend(wide)
    expected = rows(own)
    shards = connect([servers[0].address, servers[1].tcp_address], **options)
    cleanup.callback(torch.set_num_threads, 1), torch.set_num_threads(2)
    mix = Mix({own: 1, shards: 2})
    for rb in own, shards, mix:
        assert torch.equal(rows(rb), expected)
    info = compiler(mix.sample, "eager")(4, return_info=True)[1]
    assert type(info.get("mask")) is type(own.sample(1, return_info=True)[1].get("mask"))


def test_offsets_pad_text_and_ragged_values_and_give_tensordicts():
    schema = {"task": Text(4), "tokens": Ragged(2, "int16", pad=-1), "done": Field((), "bool")}
    window = Offsets({"task": [0, 1], "tokens": [-1, 0]})
    rb = ReplayBuffer(4, schema=schema, layout="time", window=window, batch_size=1)
    rb.add({"task": "a", "tokens": [5], "done": True})
    batch, info = next(rb.batches(return_info=True))
    assert (batch["task"], batch["tokens"]["values"].tolist()) == (
        [["a", ""]],
        [[[-1, -1], [5, -1]]],
    )
    assert info["mask"]["task"].tolist() == [[True, False]]
    assert rb.view(output="tensordict").sample(3, keys=["tokens"]).shape == (3,)


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"window": Offsets({"action": 3})}, "list of steps"),
        (lambda: {"window": Offsets({"action": []})}, "at least 1"),
        (lambda: {"window": Offsets({"action": range(10**12)})}, "at most"),
        (lambda: {"window": Offsets({"action": [0.5]})}, "offset"),
        (lambda: {"window": Offsets({"actions": [0]})}, "names no field"),
        (lambda: {"window": Offsets({"obs": [0], ("obs", "image"): [1]})}, "twice"),
        (lambda: {"window": Slice(2, before=-1)}, "before"),
        (lambda: {"window": Slice(2, fill="repeat")}, "edge"),
        (lambda: {"window": Slice(2, weight="episode"), "sampler": Prioritized()}, "Uniform"),
        (lambda: {"window": NStep(2, next_of="obs", next_keys="obs")}, "Give one"),
        (lambda: {"window": NStep(2, next_of="obs", discount_key="done")}, "float32"),
        (lambda: {"window": NStep(2)}, "next_of="),
    ],
)
def test_mistakes_are_explained(make_options, message):
    with pytest.raises(ArgumentError, match=message):
        ReplayBuffer(9, layout="time", **make_options()).extend(episode())


def test_a_terminal_observation_ends_the_return_with_no_bootstrap():
    rb = ReplayBuffer(9, layout="time", window=NStep(2, 0.5, next_of="obs"), output="numpy")
    rb.extend(
        {"obs": np.arange(3), "reward": np.float32([1, 2, 99]), "terminated": np.arange(3) == 2}
    )
    batch, info = rb.sample(50, return_info=True)
    got = zip(batch["obs"], batch["reward"], batch["next_obs"], info["discount"], strict=True)
    assert set(got) == {(0, 2, 2, 0), (1, 2, 2, 0)}
