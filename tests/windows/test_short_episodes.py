"""Prioritized slices, when nearly all of the priority is on episodes that give none."""

import numpy as np
import pytest

from helpers import assert_distribution, script
from rbclient import Empty, Prioritized, ReplayBuffer, Slice, connect

CAPACITY, LENGTH = 30_000, 6


def episodes(rb, lengths, priority):
    done = np.concatenate([np.arange(n) == n - 1 for n in lengths])
    return rb.extend({"done": done}, priority=priority, return_info=True)[1]["row_id"]


def made(make=ReplayBuffer):
    options = {"layout": "time", "output": "numpy", "window": Slice(LENGTH), "seed": 0}
    return make(CAPACITY, sampler=Prioritized(1, 1, 0), **options)


def anchors(rb, count=3000):
    draws = [rb.sample(100, return_info=True)[1]["anchor_id"] for _ in range(count // 100)]
    return np.concatenate(draws)


def test_draws_follow_the_priorities_through_every_kind_of_change(make):
    rb, weights = made(make), {}

    def write(lengths, priority):
        ids = episodes(rb, lengths, priority).tolist()
        weights.update(dict.fromkeys(ids, priority * (lengths[0] >= LENGTH)))
        return ids

    def check():
        oldest = rb.cursor - CAPACITY
        held = {id_: weight for id_, weight in weights.items() if id_ >= oldest}
        assert_distribution(anchors(rb), held)

    short = write([3] * 9000, 1e6)
    first = write([8], 1.0)
    write([7], 2.0)
    write([2] * 1000, 1e6)
    check()
    rb.update_priority({"row_id": np.array(first)}, 5.0)
    weights.update(dict.fromkeys(first, 5.0))
    rb.update_priority({"row_id": np.array(short[-300:])}, 0.0)
    check()
    write([5] * 200, 1e6)
    write([9], 1e6)  # In the slots of short episodes, and with their very priority.
    check()

    rb.update_priority({"row_id": np.arange(int(rb.cursor) - 9, int(rb.cursor))}, 1.0)
    weights.update(dict.fromkeys(range(int(rb.cursor) - 9, int(rb.cursor)), 1.0))
    growing = rb.extend({"done": np.zeros(4, bool)}, priority=1e3, return_info=True)[1]["row_id"]
    check()
    weights.update(dict.fromkeys([*growing.tolist(), *episodes(rb, [4], 1e3).tolist()], 1e3))
    check()

    joined = short[-606:-600]
    rb.update({"row_id": np.array(joined[2:3])}, {"done": np.zeros(1, bool)})
    assert np.isin(anchors(rb, 300), joined).mean() > 0.9


def test_it_knows_when_nothing_is_left_and_after_a_clear():
    rb = made()
    episodes(rb, [3] * 9000, 1.0)
    with pytest.raises(Empty):
        rb.sample(4)
    assert rb._handle.reader.cursor.remembers
    rb.clear()
    ids = episodes(rb, [20], 1.0)
    assert_distribution(anchors(rb), dict.fromkeys(ids.tolist(), 1))


def test_a_resumed_run_draws_alike():
    rb, resumed = made(), made()
    episodes(rb, [3] * 4000 + [50] + [3] * 4000, np.repeat([1e3, 1, 1e3], [12_000, 50, 12_000]))
    rb.sample(4)
    assert rb._handle.reader.cursor.remembers
    resumed.load_state_dict(rb.state_dict())
    assert anchors(rb, 300).tolist() == anchors(resumed, 300).tolist()


def test_mass_that_moves_out_of_a_short_episode_is_found():
    rb = made()
    episodes(rb, [8] + [3] * 9000 + [8], np.repeat([0.0, 1.0, 0.0, 1.0], [8, 27_000, 7, 1]))
    assert set(anchors(rb, 100).tolist()) == {27_015}
    rb.update_priority([0, 100], [1.0, 0.0])
    anchors(rb, 1500)
    assert_distribution(anchors(rb), {0: 1, 27_015: 1})


def test_it_gives_up_though_end_flags_keep_being_rewritten(serve):
    address = serve(capacity=200_000, alpha=1).address
    rb = connect(address, sampler=Prioritized(), layout="time", window=Slice(8), output="numpy")
    episodes(rb, [2] * 100_000, 1.0)
    code = """
        import sys, time, numpy as np, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        while True:
            rb.update([1], {"done": np.ones(1, bool)})
            print(flush=True)
            time.sleep(0.002)
    """
    with script(code, address) as updater, pytest.raises(Empty):
        updater.stdout.readline()
        rb.sample(4, timeout=0.3)
