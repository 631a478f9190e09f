"""Sampling only some fields."""

import numpy as np
import pytest
import torch

from helpers import in_thread, python
from rbclient import (
    ArgumentError,
    Frames,
    Hindsight,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slice,
    Uniform,
    WithoutReplacement,
)

KEYS = [["t"], ["reward"], [("next", "obs"), "t", "t"], ["next", "goal"], ["obs", "done"]]
WINDOWS = [
    None,
    Slice(6, pad="tail"),
    NStep(3),
    Hindsight("goal", ("next", "t"), lambda achieved, goal: achieved - goal),
]


def steps(count=40, width=300):
    t = torch.arange(count)
    obs = (t[:, None, None] + torch.arange(4)[:, None]).float().expand(-1, -1, width)
    return {
        "obs": obs,
        "t": t,
        "goal": -t,
        "next": {"t": t + 1, "obs": obs + 1},
        "reward": t / 2,
        "done": t % 8 == 7,
    }


def part_of(batch, keys):
    part = {}
    for key in keys:
        if isinstance(key, tuple):
            part[key[0]] = {key[1]: batch[key[0]][key[1]]}
        else:
            part[key] = batch[key]
    return part


def assert_same_draws(rb, whole, count=9):
    for keys in KEYS:
        (part, info), (batch, expected) = (
            rb.sample(count, keys=keys, return_info=True),
            whole.sample(count, return_info=True),
        )
        torch.testing.assert_close((part, info), (part_of(batch, keys), expected), rtol=0, atol=0)
        torch.testing.assert_close(rb.sample(2, keys=keys), part_of(whole.sample(2), keys))


def pair(make, width=300, **options):
    rb, whole = (maker(40, layout="time", seed=3, **options) for maker in (make, ReplayBuffer))
    for each in (rb, whole):
        each.extend(steps(width=width))
    return rb, whole


def test_the_fields_are_those_of_the_whole_batch(make):
    assert_same_draws(*pair(make, sampler=Prioritized(), window=WINDOWS[1]))
    assert_same_draws(*pair(make, window=WINDOWS[3]))


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: type(window).__name__)
@pytest.mark.parametrize("sampler", [Uniform, Prioritized, WithoutReplacement])
def test_with_every_sampler_and_window_and_shared_frames(sampler, window):
    options = {"sampler": sampler(), "window": window}
    assert_same_draws(*pair(ReplayBuffer, frames=[Frames(["obs", ("next", "obs")])], **options))
    assert_same_draws(*pair(lambda *a, **k: ReplayBuffer(*a, **k, prefetch=2), **options))


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: type(window).__name__)
def test_threads_change_no_result(window, cleanup):
    rb, whole = pair(ReplayBuffer, 3000, window=window)
    cleanup.callback(torch.set_num_threads, 1)
    expected = whole.sample(64)["obs"], whole.sample(64)["goal"]
    torch.set_num_threads(2)
    found = rb.sample(64, keys=["obs"])["obs"], rb.sample(64, keys=["goal", "obs"])["goal"]
    torch.testing.assert_close(found, expected)


def test_passes_queues_tensordicts_and_out(make):
    rb = make(40, sampler=WithoutReplacement(shuffle=False), output="tensordict")
    rb.extend(steps())
    batches = list(rb.batches(30, keys=[("next", "t")]))
    assert [list(batch.keys(True, True)) for batch in batches] == [[("next", "t")]] * 2
    assert torch.cat(batches)["next", "t"].tolist() == list(range(1, 41))
    queue = make(40, kind="queue")
    queue.extend(steps())
    out = {"t": torch.zeros(3, dtype=torch.int64)}
    assert queue.sample(3, keys=["t"], out=out) is out
    assert (out["t"].tolist(), queue.sample(1)["t"].tolist()) == ([0, 1, 2], [3])


def test_threads_that_share_a_prefetching_handle_each_get_their_own_keys():
    rb = ReplayBuffer(4, prefetch=2, output="numpy")
    rb.add({"a": 1, "b": 2})

    def values(key):
        return {rb.sample(8, keys=[key])[key][0] for _ in range(2000)}

    assert [done.result() for done in [in_thread(values, key) for key in "ab"]] == [{1}, {2}]


def test_a_tuple_that_loses_items_becomes_a_dict_by_position():
    rb = ReplayBuffer(1, output="numpy")
    rb.add((1, [2, 3]))
    assert rb.sample(1, keys=[1]) == {1: [2, 3]}
    assert rb.sample(1, keys=[0, (1, 1)]) == (1, {1: 3})


@pytest.mark.parametrize("keys", ["t", ("t",), [], ["time"], [("t", "x")], [["t"]], [None], 1])
def test_bad_keys_are_refused_and_take_no_rows(keys):
    queue = ReplayBuffer(40, kind="queue")
    queue.extend(steps())
    with pytest.raises(ArgumentError, match="keys"):
        queue.sample(1, keys=keys)
    assert len(queue) == 40


def test_the_other_fields_are_never_touched(tmp_path):
    """A fresh process maps the table, and counts the pages of it that it has touched."""
    with ReplayBuffer(8, path=tmp_path) as rb:
        rb.extend({"t": np.arange(8), "wide": np.ones((8, 8 << 20), np.uint8)})
    code = """
        import sys, rbclient
        rb = rbclient.ReplayBuffer(8, path=sys.argv[1], output="numpy")
        rb.update(range(8), {"t": rb.sample(8, keys=["t"])["t"]})
        assert set(rb.sample(10_000, keys=["t"])["t"]) <= set(range(8))
        maps = open("/proc/self/smaps").read()
        print(maps.split(sys.argv[1] + "/data")[1].split("Rss:")[1].split()[0])
    """
    assert int(python(code, tmp_path)) < 24 << 10  # Kilobytes, of 64 MiB; a page may be 2 MiB.


def test_each_list_of_keys_is_one_graph(compiler):
    rb, whole = pair(ReplayBuffer, window=WINDOWS[2])
    draw = compiler(lambda rb, keys: rb.sample(4, keys=keys, return_info=True))
    for keys in KEYS[1:3] * 2:
        batch, info = whole.sample(4, return_info=True)
        torch.testing.assert_close(draw(rb, keys), (part_of(batch, keys), info))
    assert (compiler.graphs, compiler.breaks) == (2, 0)
    with pytest.raises(ArgumentError, match="'time'"):
        draw(rb, ["time"])


@pytest.mark.parametrize("window", [None, Slice(7, end_key=None)])
def test_fields_of_every_width_come_whole_alone_and_together(window):
    random, widths = np.random.default_rng(0), [*range(36), 63, 64, 65, 255, 256, 257]
    rows = {str(width): random.integers(0, 256, (20, width), np.uint8) for width in widths}
    rb = ReplayBuffer(20, layout="time", window=window, output="numpy", seed=0)
    rb.extend(rows)
    together = [random.choice(list(rows), count).tolist() for count in range(2, 40)]
    for keys in [[key] for key in rows] + together:
        batch, info = rb.sample(11, keys=keys, return_info=True)
        np.testing.assert_equal(batch, {key: rows[key][info["index"]] for key in keys})
