"""`where=` draws among the rows that match, and `remove` takes rows out."""

import contextlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import OPEN_PORT, assert_distribution, script
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    Frames,
    Mix,
    NoSuchRow,
    NotAllowed,
    NStep,
    Prioritized,
    Recent,
    ReplayBuffer,
    Sampler,
    Slice,
    Uniform,
    WithoutReplacement,
    connect,
)


def steps(count, first=0):
    t = torch.arange(first, first + count)
    return {"t": t, "task": t % 3, "reward": t * 1.0, "next_t": t + 1, "done": t % 10 == 9}


class Anywhere(Sampler):
    def pick(self, table, count, rng):
        return rng.integers(len(table), size=count)


@pytest.mark.parametrize(
    "window", [None, Slice(2, pad="tail"), NStep(2)], ids=["row", "slice", "n-step"]
)
@pytest.mark.parametrize(
    "sampler", [Uniform(), Prioritized(1), WithoutReplacement(), Recent(20)], ids=repr
)
@pytest.mark.mirror
@pytest.mark.wide
def test_draws_keep_the_samplers_distribution_among_the_matches(make, sampler, window):
    rb, by_mass = make(40, sampler=sampler, window=window, layout="time", seed=0), sampler.by_mass
    rb.extend(steps(50), priority=torch.arange(50) % 4 + 1 if by_mass else None)
    first = 30 if isinstance(sampler, Recent) else 14
    expected = {t: t % 4 + 1 if by_mass else 1 for t in range(first, 50) if t % 3 == 1}
    batch = rb.sample(3000, where={"task": 1, "t": (14, None)})
    assert_distribution(batch["t"].reshape(3000, -1)[:, 0], expected)
    with pytest.raises(Empty, match="With where="):
        rb.sample(1, where={"task": 7}, timeout=0)


def test_a_rare_match_an_own_sampler_and_prefetching():
    for options in {"sampler": Anywhere()}, {"prefetch": 2}, {"sampler": Prioritized()}:
        rb = ReplayBuffer(300, seed=0, **options)
        rb.extend(steps(300)), rb.sample(5)
        assert rb.sample(5, where={"t": torch.tensor(77)})["t"].tolist() == [77] * 5


def pairs(rb):
    return set(zip(*rb.sample(2000)["t"].T.tolist(), strict=True))


@settings(max_examples=60)
@given(
    st.integers(3, 30),
    st.lists(st.tuples(st.sampled_from("wwwurc"), st.integers(0, 999)), max_size=8),
)
def test_what_a_reader_has_noted_never_hides_a_row(capacity, actions):
    """Each sample is repeated, since a reader takes notes only once the table has been calm."""
    rb = ReplayBuffer(capacity, layout="env_time", seed=0)
    episodes, written = rb.view(window=Slice(2, weight="episode")), 0
    for action, seed in [("w", 3), *actions]:
        random = np.random.default_rng(seed)
        if action == "w":
            t = written + np.arange(2 * (1 + seed % 9)).reshape(2, -1)
            rb.extend(
                {
                    "t": t,
                    "task": random.integers(3, size=t.shape),
                    "done": random.random(t.shape) < 0.2,
                }
            )
            written += t.size
        elif action == "u" and len(rb):
            rb.update(
                rb.sample(3, return_info=True)[1],
                {"task": random.integers(3, size=3), "done": random.random(3) < 0.5},
            )
        else:
            rb.clear() if action == "c" else rb.remove(where={"t": seed % written})
        rows, wanted = rb[:], (seed % 3, seed % 2 + 1)
        matching = rows["t"][(rows["task"] >= wanted[0]) & (rows["task"] <= wanted[1])]
        for _ in range(6 * bool(len(matching))):
            assert torch.equal(
                rb.sample(400, where={"task": wanted})["t"].unique(), matching.unique()
            )
        with contextlib.suppress(Empty):
            slices = pairs(rb.view(window=Slice(2)))
            for _ in range(6):
                assert pairs(episodes) == slices


EDGES = [0, 1, -1, 2, 127, -128, 255, 2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, 2**70]
NUMBERS = st.sampled_from([*EDGES, 0.1, -0.0, 0.5, -1.5, 1e300, math.inf, -math.inf, True])


@settings(max_examples=300)
@given(
    st.sampled_from(
        ["bool", "uint8", "int8", "int16", "uint32", "int64", "uint64", "float32", "float64"]
    ),
    NUMBERS | st.tuples(NUMBERS | st.none(), NUMBERS | st.none()),
)
def test_values_compare_as_python_compares_them(dtype, wanted):
    with np.errstate(all="ignore"):
        held = [
            np.array(n).astype(dtype) for n in [*EDGES[:-1], 0.1, -0.0, 0.5, math.inf, math.nan]
        ]
        bounds = wanted if isinstance(wanted, tuple) else (wanted, wanted)
        lowest, highest = (
            missing if n is None else float(np.array(float(n), dtype)) if "float" in dtype else n
            for n, missing in zip(bounds, (-math.inf, math.inf), strict=True)
        )
    rb = ReplayBuffer(len(held), output="numpy")
    rb.extend({"x": np.stack(held), "n": np.arange(len(held))})
    kept = [n for n, own in enumerate(held) if not lowest <= own.item() <= highest]
    assert rb.remove(where={"x": wanted}) == len(held) - len(kept)
    assert rb[:]["n"].tolist() == kept


def test_it_waits_for_a_match_and_gives_none_that_an_update_has_spoiled(serve):
    address = serve(capacity=8).address
    rb = connect(address)
    rb.add({"task": 0, "wide": torch.zeros(2000, dtype=torch.int64)})
    code = """
        import sys, numpy as np, rbclient

        rb = rbclient.connect(sys.argv[1], output="numpy")
        while True:
            _, info = rb.add({"task": 1, "wide": np.ones(2000, int)}, return_info=True)
            for task in 0, 1, 0, 1:
                rb.update(info, {"task": task, "wide": np.full(2000, task)})
    """
    with script(code, address):
        for _ in range(500):
            batch = rb.sample(64, where={"task": 1})
            assert batch["task"].all() and batch["wide"].all()


@pytest.mark.parametrize("rows", [30, 30_000])
@pytest.mark.wide
def test_shards_give_in_proportion_to_their_matches(serve, rows):
    servers = [serve(capacity=rows, alpha=1, **OPEN_PORT) for _ in range(3)]
    for number, (server, every) in enumerate(zip(servers, (2, 6, rows + 1), strict=True)):
        match = torch.arange(1, rows + 1) % every == 0
        connect(server.address).extend({"shard": torch.full((rows,), number), "match": match})
    for sampler in Uniform(), Prioritized(), WithoutReplacement():
        rb = connect(
            [servers[0].tcp_address, *(s.address for s in servers[1:])], sampler=sampler, seed=0
        )
        batches = [rb.sample(100, where={"match": True}) for _ in range(200)]
        assert all(batch["match"].all() for batch in batches)
        assert_distribution(torch.cat([batch["shard"] for batch in batches]), {0: 3, 1: 1})
    assert rb.remove(where={"match": False}) == 3 * rows - len(rb) == rows * 7 // 3
    assert rb[:]["match"].all()
    _, info = rb.sample(7, return_info=True)
    assert rb.remove(info) == len(info["row_id"].unique()) and not rb.get(info["row_id"])[1].any()


def test_new_values_do_not_recompile(compiler):
    rb = ReplayBuffer(40)
    rb.extend(steps(40))
    mix = Mix({rb: 1, rb.view(): 2})

    def step(task, version):
        where = {"task": task, "t": (version - 2, version)}
        return (
            rb.sample(4, where=where)["t"],
            mix.sample(4, where=where)["t"],
            rb.remove(where={"t": version}),
        )

    compiled = compiler(step)
    for t in range(2, 30):
        *batches, removed = compiled(torch.tensor(t % 3), torch.tensor(t))
        assert (torch.cat(batches).tolist(), removed) == ([t] * 8, 1)
    assert (compiler.graphs, compiler.breaks) == (1, 0)
    by_number = compiler(lambda t: rb.sample(1, where={"t": (t, None), "reward": (None, t + 0.5)}))
    assert [int(by_number(t)["t"]) for t in range(30, 40)] == list(range(30, 40))
    assert compiler.graphs <= 3  # Dynamo takes the first Python number for a constant.


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"tsak": 1}, "'tsak'"),
        ({"obs": 1}, "one bool, integer"),
        ({"half": 1}, "float16"),
        ({"task": [1, 2]}, "tuple"),
        ({"task": (1, 2, 3)}, "tuple"),
        ({"task": None}, "number"),
        ({"task": "push"}, "number"),
        ({"task": math.nan}, "number"),
        ({"task": torch.ones(2)}, "number"),
        ([("task", 1)], "dict"),
    ],
)
def test_mistakes_are_explained(where, message):
    rb = ReplayBuffer(4, schema={"task": Field(), "obs": Field(2), "half": Field((), "float16")})
    rb.add({"task": 1, "obs": torch.ones(2), "half": 1})
    for call in lambda: rb.sample(1, where=where), lambda: rb.remove(where=where):
        with pytest.raises(ArgumentError, match=message):
            call()
    assert len(rb) == 1


def test_what_cannot_filter_or_remove_says_so(serve):
    queue, resident = ReplayBuffer(4, kind="queue"), ReplayBuffer(4, resident=True)
    remote = connect(serve(capacity=4, listen="tcp://127.0.0.1:0", insecure=True).tcp_address)
    for rb in queue, resident, remote:
        rb.add({"t": 0})
    for call, error, message in [
        (lambda: queue.sample(1, where={"t": 0}), ArgumentError, "queue"),
        (lambda: resident.sample(1, where={"t": 0}), ArgumentError, "where="),
        (lambda: resident.remove([0]), ArgumentError, "remove"),
        (lambda: remote.remove([0]), NotAllowed, "'clear'"),
        (lambda: queue.remove(), ArgumentError, "either"),
        (lambda: queue.remove(where={}), ArgumentError, "clear"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.mirror
def test_removed_rows_are_gone_from_every_call(make, tmp_path):
    rb = make(10, sampler=Prioritized(1), layout="time", seed=0, timeout=0)
    _, info = rb.extend(steps(10), return_info=True)
    gone = {"row_id": info["row_id"][[0, 4, 4, 9]]}
    assert (rb.remove(gone), rb.remove(gone), rb.remove([5]), len(rb)) == (3, 0, 1, 6)
    rb.update_priority(gone, 9.0), rb.update(gone, {"t": torch.zeros(4, dtype=torch.int64)})
    assert rb[:]["t"].tolist() == [1, 2, 3, 6, 7, 8] and rb.latest()["t"] == 8
    assert not rb.get(gone["row_id"])[1].any()
    with pytest.raises(NoSuchRow, match="removed"):
        rb[4]
    rb.dumps(tmp_path / "saved"), (loaded := ReplayBuffer(10)).loads(tmp_path / "saved")
    for own in rb, loaded:
        assert_distribution(own.sample(600)["t"], dict.fromkeys([1, 2, 3, 6, 7, 8], 1))
        assert own.view(window=Slice(3)).sample(99)["t"][:, 0].unique().tolist() == [1, 6]
    assert rb.remove(where={"t": (None, None)}) == 6
    with pytest.raises(Empty):
        rb.sample(1)


@settings(max_examples=100)
@given(
    st.integers(1, 12),
    st.lists(st.tuples(st.sampled_from("wwrrc"), st.integers(0, 15)), max_size=12),
)
def test_the_length_is_that_of_a_list_with_holes(capacity, actions):
    rb, model, written = ReplayBuffer(capacity, schema={"t": Field((), "int64")}), [], 0
    for action, n in actions:
        if action == "w":
            rb.extend({"t": torch.arange(written, written + n)})
            model, written = [*model, *range(written, written + n)][-capacity:], written + n
        elif action == "r":
            rb.remove(where={"t": (written - n, written - n // 2)})
            model = [
                None if t is None or written - n <= t <= written - n // 2 else t for t in model
            ]
        else:
            rb.clear(), model.clear()
        held = sorted(t for t in model if t is not None)
        assert (len(rb), sorted(rb[:]["t"].tolist())) == (len(held), held)


def test_a_queue_passes_over_removed_rows_and_has_their_room(make):
    queue = make(6, kind="queue", timeout=0)
    _, info = queue.extend(steps(6), return_info=True)
    assert queue.sample(1)["t"] == 0
    assert queue.remove(where={"task": 0}) + queue.remove({"row_id": info["row_id"][:2]}) == 2
    queue.extend(steps(3, 6))
    assert (len(queue), queue.sample(6)["t"].tolist()) == (6, [2, 4, 5, 6, 7, 8])


@pytest.mark.filterwarnings("ignore:These rows share")
def test_a_removed_row_that_loses_its_frames_is_left_out_once():
    rb = ReplayBuffer(1000, frames=[Frames(["obs"])], seed=0)
    for first in range(0, 900, 100):
        t = torch.arange(first, first + 100)
        (
            rb.extend({"t": t, "obs": torch.rand(100, 8, 4)}),
            rb.remove(where={"t": (first, first + 49)}),
        )
        held = rb.get(torch.arange(first + 100), keys=["t"])[1].sum()
        assert len(rb) == held == len(rb[:]["t"])


def test_a_server_saves_a_table_whose_only_change_is_a_removal(serve, tmp_path):
    (config := tmp_path / "server.toml").write_text(
        'tables.a.capacity = 9\nsnapshots.dir = "saved"'
    )
    for change in lambda rb: rb.extend(steps(5)), lambda rb: rb.remove([0, 1]):
        with serve(config, dir=tmp_path / "live") as server, connect(server.address) as rb:
            change(rb)
    assert len(connect(serve(config).address)) == 3
