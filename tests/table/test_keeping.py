"""Tables that keep the best rows, or an even sample, in place of the newest."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import FORK, OPEN_PORT, assert_distribution
from rbclient import (
    ArgumentError,
    Best,
    Field,
    Frames,
    Fresh,
    Prioritized,
    Recent,
    ReplayBuffer,
    Reservoir,
    Sampler,
    SchemaError,
    Slice,
    connect,
)

SCORES = st.lists(
    st.integers(-20, 20).map(float) | st.sampled_from([math.nan, math.inf]), max_size=15
)


@settings(max_examples=150)
@given(st.integers(1, 8), st.lists(st.tuples(st.sampled_from("wwwruc"), SCORES), max_size=10))
def test_best_holds_the_highest_scores(capacity, actions):
    def rank(score):
        return -99 if math.isnan(score) else score

    rb, model = ReplayBuffer(capacity, keep=Best("score"), schema={"score": Field()}), []
    for action, scores in actions:
        if action == "w":
            slots = rb.extend({"score": torch.tensor(scores)})
            for score, slot in zip(map(rank, scores), slots.tolist(), strict=True):
                assert (slot >= 0) == (len(model) < capacity or score > min(model))
                model = sorted([*model, score])[-capacity:]
        elif action == "r":
            rb.remove(where={"score": (len(scores), None)})
            model = [score for score in model if score < len(scores)]
        elif action == "u" and model:
            batch, info = rb.sample(1, return_info=True)
            rb.update(info, {"score": torch.tensor([-30.0])})
            model.remove(rank(batch["score"].item())), model.append(-30)
        elif action == "c":
            rb.clear(), model.clear()
        assert (len(rb), sorted(map(rank, rb[:]["score"].tolist()))) == (len(model), sorted(model))


@pytest.mark.mirror
def test_priorities_updates_and_snapshots_follow_the_rows(make, tmp_path):
    rb = make(3, keep=Best(("next", "return")), sampler=Prioritized(1, 1, 0), layout="time", seed=0)
    scores = torch.tensor([5, 1, 3, 2, 9, 0])
    _, info = rb.extend({"next": {"return": scores}}, priority=scores + 1, return_info=True)
    assert info["index"].tolist() == [0, 1, 2, 1, 1, -1] and info["row_id"][-1] == -1
    assert rb.get(info["row_id"])[1].tolist() == [True, False, True, False, True, False]
    rb.update_priority(info, scores)
    rb.dumps(tmp_path / "saved"), rb.clear(), rb.loads(tmp_path / "saved")
    assert_distribution(rb.sample(3000)["next"]["return"], {5: 5, 3: 3, 9: 9})
    assert (rb.stale_updates, rb.write_count) == (2, 6)
    smaller, ring = ReplayBuffer(2, keep=Best(("next", "return"))), ReplayBuffer(3)
    for own, held in (smaller, [5, 9]), (ring, [3, 5, 9]):
        own.loads(tmp_path / "saved")
        assert sorted(own[:]["next"]["return"].tolist()) == held


def test_a_reservoir_is_even_through_clears_and_resumes():
    kept = []
    for seed in range(400):
        rb, resumed = (ReplayBuffer(5, keep=Reservoir(), seed=n) for n in (seed, -1 - seed))
        rb.extend(torch.arange(100, 130)), rb.clear(), rb.extend(torch.arange(20))
        resumed.load_state_dict(rb.state_dict()), resumed.extend(torch.arange(20, 40))
        kept += resumed[:].tolist()
    assert len(kept) == 2000
    assert_distribution(kept, dict.fromkeys(range(40), 1))


@pytest.mark.parametrize("keep", ["best:t", "reservoir"])
def test_many_writers(serve, keep):
    server, count = serve(capacity=600, keep=keep, alpha=1, **OPEN_PORT), 6000

    def write(number):
        rb = connect(server.tcp_address if number == 0 else server.address, output="numpy")
        rising = np.arange(count) * 3 + number
        for t in rising.reshape(-1, 20):
            rb.extend({"t": t, "wide": t[:, None].repeat(300, 1)})

    writers = [FORK.Process(target=write, args=(number,)) for number in range(3)]
    for writer in writers:
        writer.start()
    rb = connect(server.address, sampler=Prioritized())
    while any(writer.is_alive() for writer in writers):
        batch = rb.sample(50)
        assert (batch["wide"] == batch["t"][:, None]).all()
    held = rb[:]["t"].sort().values
    assert (len(held.unique()), rb.write_count) == (600, 3 * count)
    if keep == "reservoir":
        assert_distribution(held * 2 // count, dict.fromkeys(range(6), 1))
    else:
        assert held.tolist() == list(range(3 * count - 600, 3 * count))


def test_a_config_a_folder_and_shards_have_the_rule(serve, tmp_path, compiler):
    (config := tmp_path / "server.toml").write_text(
        '[tables.a]\ncapacity = 2\nkeep = { best = ["x", "y"] }'
    )
    rb = connect([serve(config).address for _ in "ab"])
    rows = {"x": {"y": torch.tensor([2, 3, 1])}}
    slots, info = compiler(rb.extend)(rows, return_info=True)
    assert (slots[2], info["row_id"][2], rb[:]["x"]["y"].tolist()) == (-1, -1, [2, 3])
    ReplayBuffer(2, path=tmp_path / "t", keep=Reservoir()).close()
    with pytest.raises(ArgumentError, match=r"has keep=Reservoir\(\), not None"):
        ReplayBuffer(2, path=tmp_path / "t")


def test_flow_control_counts_rows_that_were_turned_away(serve):
    address = serve(capacity=2, keep="best:t", samples_per_insert=1, tolerance=0).address
    rb = connect(address, timeout=0)
    for t in range(9, 0, -1):
        rb.add({"t": t}), rb.sample(1)
    assert rb.stats()["sample_count"] == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": Slice(2)}, "Slice"),
        ({"sampler": Recent(2)}, "Recent"),
        ({"sampler": Fresh()}, "Fresh"),
        ({"kind": "queue"}, "queue"),
        ({"frames": [Frames(["obs"])]}, "frames"),
        ({"schema": {"score": Field(2)}}, "one bool, integer"),
        ({"keep": "newest"}, "Reservoir"),
    ],
)
def test_what_needs_an_order_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        ReplayBuffer(4, **{"keep": Best("score"), **options})


def test_rows_with_no_score_fix_no_schema():
    rb = ReplayBuffer(4, keep=Best("score"))
    with pytest.raises(SchemaError, match="'score'"):
        rb.add({"reward": 1.0})
    rb.add({"score": 1.0})
    with pytest.raises(ArgumentError, match="latest"):
        rb.latest()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
def test_the_two_lowest_unsigned_scores_differ(dtype):
    rb = ReplayBuffer(2, keep=Best("s"))
    rb.extend({"s": torch.tensor([0, 0, 1, 1], dtype=dtype)})
    assert rb[:]["s"].all()


@pytest.mark.parametrize("keep", [Best("t"), Reservoir()], ids=repr)
def test_a_write_that_a_clear_overtakes_does_not_make_the_table_full(keep):
    rb, rows = ReplayBuffer(20_000, keep=keep, output="numpy"), np.arange(20_000)
    with ThreadPoolExecutor(1) as pool:
        for turn in range(1, 30):
            rb.clear(), rb.extend({"t": rows})
            writing = pool.submit(rb.extend, {"t": rows[:15_000] + 20_000})
            time.sleep(turn * 2e-5), rb.clear(), writing.result()
            assert len(rb[:]["t"]) == len(rb) <= 15_000


def test_an_own_sampler_reaches_rows_that_replaced_others():
    class First(Sampler):
        def pick(self, table, count, rng):
            return [0] * count

    rb = ReplayBuffer(1, keep=Best("t"), sampler=First())
    rb.extend({"t": torch.arange(5)})
    assert rb.sample(1)["t"] == 4
