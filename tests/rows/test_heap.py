"""Fields that are kept in the heap give what a plain table gives, and take their real size."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from heaps import FRAMES, HEAPED, PLAIN, as_lists, steps
from helpers import OPEN_PORT, in_thread
from rbclient import (
    ArgumentError,
    Best,
    Bytes,
    Compressed,
    Field,
    Frames,
    Hindsight,
    Mix,
    NStep,
    Offsets,
    Ragged,
    ReplayBuffer,
    Reservoir,
    SchemaError,
    Slice,
    StorageError,
    Text,
    WaitTimeout,
    WithoutReplacement,
    connect,
)

EARLY = "These rows take more room"
WINDOWS = [
    None,
    Slice(4, pad="tail"),
    Slice(3, before=2, pad="tail", fill="edge"),
    NStep(3, next_of=["tokens", "state", "task"]),
    Offsets({"tokens": [-1, 0, 2], "obs": [0, 1], "task": [1]}),
]


def tokens(length=50_000, **more):
    return {"tokens": Ragged(length, "int32", **more)}


def rows_of(batch):
    own = batch["tokens"]
    return [row.tolist() for row in own["values"].split(own["length"].reshape(-1).tolist())]


@pytest.mark.mirror
def test_every_read_gives_what_a_plain_table_gives(make):
    options = {"layout": "time", "seed": 3}
    ours, model = (
        make(30, schema=HEAPED, frames=FRAMES, **options),
        ReplayBuffer(30, schema=PLAIN, **options),
    )
    for rb in (ours, model):
        for first in range(0, 400, 25):
            rb.extend(steps(first, first + 25))
        rb.extend([{k: v[0] for k, v in steps(t, t + 1).items()} for t in (400, 401)])
        rb.add({key: own[0] for key, own in steps(402, 403).items()})
        rb.update(np.array([3, 5]), {k: steps(20, 22)[k] for k in ("tokens", "task", "state")})

    def reads(rb):
        yield rb[:], rb[3], rb.latest(), rb.get([[390, 402]]), rb.get([400], keys=["blob", "obs"])
        for window in WINDOWS:
            view = rb.view(window=window, seed=1)
            yield view.sample(9, return_info=True), view.sample(5, packed=True)
            yield view.sample(4, keys=["tokens", "obs"], where={"done": False}, packed=True)
        passes = rb.view(
            sampler=WithoutReplacement(), seed=2, output="numpy" if make.mode != "mirror" else None
        )
        yield tuple(passes.batches(7, packed=True))
        yield rb.view(prefetch=2, seed=4, output="tensordict").sample(3, keys=["pairs", "state"])

    for one, two in zip(reads(ours), reads(model), strict=True):
        assert as_lists(one) == as_lists(two)
    assert ours.schema == HEAPED


def test_shards_give_it_too(serve):
    servers = [serve(capacity=30, frames=FRAMES, **OPEN_PORT) for _ in range(2)]
    addresses = [servers[0].address, servers[1].tcp_address]
    for address, first in zip(addresses, (0, 20), strict=True):
        connect(address, schema=HEAPED).extend(steps(first, first + 20))
    rb, model = connect(addresses), ReplayBuffer(50, schema=PLAIN)
    model.extend(steps(0, 40))
    rb.extend(steps(0, 1))
    batch, info = rb.sample(24, return_info=True)
    assert {0, 1} == set((batch["t"] // 20).tolist())
    for read in (batch, rb.get(info["row_id"])[0], rb[info["index"]]):
        assert as_lists(read) == as_lists(model[batch["t"]])
    packed = rb.sample(24, packed=True)
    assert rows_of(packed) == [steps(t, t + 1)["tokens"][0].tolist() for t in packed["t"].tolist()]
    rb.update(info, {"tokens": [[t] for t in batch["t"].tolist()]})
    assert rb.get(info["row_id"])[0]["tokens"]["values"][:, 0].tolist() == batch["t"].tolist()


def test_packed_values_lie_end_to_end_and_can_be_written_back():
    rb = ReplayBuffer(3, schema=tokens(mean=3), sampler=WithoutReplacement(shuffle=False))
    rb.extend({"tokens": [[1, 2, 3], [], torch.tensor([4])]})
    batch = rb.sample(3, packed=True)
    assert as_lists(batch["tokens"]) == {
        "values": ("int32", (4,), [1, 2, 3, 4]),
        "length": ("int64", (3,), [3, 0, 1]),
    }
    for other in (rb, ReplayBuffer(3, schema=tokens(4))):
        other.extend(batch)
        assert other[:]["tokens"]["values"][:, :3].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    with pytest.raises(SchemaError, match="add up to the 4 items"):
        rb.extend({"tokens": {**batch["tokens"], "length": torch.tensor([1, 1, 1])}})
    with pytest.raises(ArgumentError, match="fits no out="):
        rb.sample(3, packed=True, out=batch)
    assert rows_of(Mix({rb: 1}).sample(3, packed=True)) == [[1, 2, 3], [], [4]]


def test_out_is_filled_with_text_at_its_full_width():
    rb = ReplayBuffer(4, schema={key: HEAPED[key] for key in ("task", "state")})
    rb.extend({key: steps(2, 3)[key] for key in ("task", "state")})
    out = {
        "task": {"bytes": torch.ones(2, 30, dtype=torch.uint8), "length": torch.ones(2).long()},
        "state": torch.ones(2, 5, 3).double(),
    }
    rb.sample(2, out=out)
    assert Text.decode(out["task"]) == ["éé"] * 2 and not out["task"]["bytes"][:, 4:].any()
    assert (out["state"] == 2 / 3).all()


def test_hindsight_swaps_compressed_goals():
    goal = Compressed(8, "float32")
    schema = {"goal": goal, "got": goal, "reward": Field(), "done": Field((), "bool")}
    window = Hindsight(
        "goal", "got", lambda got, goal: (goal - got)[:, 0], ratio=1, strategy="final"
    )
    rb, t = ReplayBuffer(9, schema=schema, layout="time", window=window), torch.arange(5.0)
    rb.extend(
        {"goal": torch.zeros(5, 8), "got": t[:, None].repeat(1, 8), "reward": t, "done": t == 4}
    )
    batch = rb.sample(8)
    assert (batch["goal"] == 4).all() and (batch["reward"] == 4 - batch["got"][:, 0]).all()


def test_memory_is_close_to_the_data_and_a_full_table_drops_nothing():
    lengths = np.random.default_rng(0).exponential(3000, 6000).astype(int)
    rb = ReplayBuffer(2000, schema=tokens(32_768, mean=3000))
    for part in np.split(lengths.clip(max=32_768), 10):
        rb.extend({"tokens": [np.ones(n, np.int32) for n in part]})
        assert len(rb) == min(rb.write_count, 2000)
    assert rb.stats()["bytes"] < 1.15 * 4 * 3000 * 2000


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 300), max_size=12), min_size=8, max_size=25))
@pytest.mark.filterwarnings(f"ignore:{EARLY}")
def test_the_rows_held_are_always_the_newest(writes):
    rb, written = ReplayBuffer(40, schema=tokens(300, mean=10)), []
    for lengths in writes:
        rows = [[len(written) + n] * length for n, length in enumerate(lengths)]
        rb.extend({"tokens": rows})
        written += rows
        ids = np.arange(len(written))
        batch, valid = rb.get(ids)
        assert valid.tolist() == (ids >= len(written) - len(rb)).tolist()
        assert len(rb) >= min(len(written), 2) and len(rb[:]["tokens"]["length"]) == len(rb)
        own = batch["tokens"]
        for n in ids[valid.numpy()]:
            assert own["values"][n, : own["length"][n]].tolist() == written[n]


def test_longer_rows_than_expected_go_early_with_one_warning(make):
    rb = make(100, schema=tokens(1000, mean=100))
    with pytest.warns(UserWarning, match=f"{EARLY}.*holds 1[0-3] rows.*mean=") as caught:
        for n in range(60):
            rb.add({"tokens": np.full(1000, n)})
    assert len(caught) == 1
    assert {row[0] for row in rows_of(rb.sample(300, packed=True))} == set(range(60 - len(rb), 60))


def test_a_queue_waits_for_room_in_its_heap_and_loses_nothing(make):
    rb, count = make(100, kind="queue", schema=tokens(1000, mean=100), timeout=0), 0
    with pytest.raises(WaitTimeout, match=r"heap has no room.*raise mean="):
        while True:
            rb.extend({"tokens": [np.full(1000, count + n) for n in range(5)]})
            count += 5
    assert len(rb) == count == 10
    with pytest.raises(ArgumentError, match="whole heap"):
        rb.extend({"tokens": np.zeros((20, 1000), np.int32)})
    # The heap never holds 15, so the reader's last row comes from a write that is let in by rows.
    writes = [{"tokens": [np.full(1000, n) for n in range(a, a + 5)]} for a in range(10, 55, 5)]
    writing = in_thread(lambda: [rb.extend(rows, timeout=30) for rows in writes])
    taken = [row for _ in range(5) for row in rows_of(rb.sample(11, packed=True, timeout=30))]
    writing.result()
    assert taken == [[n] * 1000 for n in range(55)]


def test_a_write_that_a_starved_reader_let_in_says_how_far_it_got():
    rb = ReplayBuffer(100, kind="queue", schema=tokens(1000, mean=100))
    rb.extend({"tokens": np.zeros((10, 1000), np.int32)})
    with pytest.raises(WaitTimeout):
        rb.sample(50)
    with pytest.raises(StorageError, match="Only the first 3 rows were queued"):
        rb.extend({"tokens": np.ones((5, 1000), np.int32)})
    assert [row[0] for row in rows_of(rb.sample(13, packed=True))] == [0] * 10 + [1] * 3


def test_removed_rows_at_the_front_of_a_queue_give_up_their_room():
    queue = ReplayBuffer(
        20, kind="queue", schema={"x": Ragged(100, mean=100), "t": Field((), "int64")}
    )
    for t in range(200):
        queue.add({"x": np.ones(100), "t": t}, timeout=0)
        assert queue.remove(where={"t": t}) == 1


def test_a_long_write_and_a_short_one_beside_it_leave_a_full_table():
    rb = ReplayBuffer(50_000, schema={"x": Ragged(64, mean=32)})
    rows = {"x": {"values": np.ones(50_000 * 32, np.float32), "length": np.full(50_000, 32)}}
    writing = in_thread(rb.extend, rows)
    while not writing.done():
        rb.add({"x": np.ones(32)})
        time.sleep(0.001)
    for _ in range(50):
        rb.extend({"x": [np.ones(32)] * 1000})
        assert len(rb) > 45_000


def test_rows_that_were_kept_in_no_order_fill_a_heap(tmp_path):
    kept = ReplayBuffer(3000, keep=Reservoir(), schema={"x": Ragged(2000)})
    for _ in range(9):
        kept.extend({"x": [np.ones(1000)] * 1000})
    kept.dumps(tmp_path)
    rb = ReplayBuffer(3000, schema={"x": Ragged(2000, mean=1000)})
    rb.loads(tmp_path)
    for _ in range(10):
        rb.extend({"x": [np.ones(1000)] * 100})
        assert len(rb) == 3000


def test_a_load_into_too_small_a_heap_warns(make, tmp_path):
    rb = ReplayBuffer(100, schema={"x": Ragged(900, mean=900)})
    rb.extend({"x": [np.ones(900)] * 100})
    rb.dumps(tmp_path / "saved")
    with pytest.warns(UserWarning, match="more room than their schema expects"):
        make(100, schema={"x": Ragged(900, mean=100)}).loads(tmp_path / "saved")


def test_a_load_over_tcp_keeps_to_the_limit_on_messages(serve):
    server = serve(capacity=2000, max_message=2 << 20, **OPEN_PORT)
    with connect(server.tcp_address, schema={"x": Bytes(1 << 19, mean=4000)}) as rb:
        for n in range(12):
            rb.add({"x": bytes([n]) * 500_000})
        rb.load_state_dict(rb.state_dict())
        assert len(rb) == 12


def test_a_dropping_queue_counts_what_its_heap_drops():
    rb = ReplayBuffer(100, kind="queue", on_full="drop_oldest", schema=tokens(1000, mean=100))
    with pytest.warns(UserWarning, match=EARLY):
        rb.extend({"tokens": [np.full(1000, n) for n in range(40)]})
    held = len(rb)
    assert 10 < held == 40 - rb.stats()["dropped"]
    assert rows_of(rb.sample(held, packed=True)) == [[n] * 1000 for n in range(40 - held, 40)]


def test_updates_take_new_room_and_never_drop_a_row(make):
    rb = make(100, schema=tokens(100, mean=100))
    rb.extend({"tokens": np.zeros((50, 100), np.int32)})
    rb.update(np.arange(20, 50), {"tokens": np.ones((30, 100), np.int32)})
    with pytest.raises(StorageError, match="Nothing was updated"):
        rb.update(np.arange(50), {"tokens": np.full((50, 100), 2, np.int32)})
    assert rb[:]["tokens"]["values"][:, 0].tolist() == [0] * 20 + [1] * 30


def test_a_snapshot_of_frames_that_are_only_just_shared_loads_whole():
    stack = Compressed((4, 16, 16), ratio=0.9)
    options = {"schema": {"obs": stack, "next_obs": stack}, "frames": [Frames(["obs", "next_obs"])]}
    rb, again = ReplayBuffer(3000, **options), ReplayBuffer(3000, **options)
    frames = np.random.default_rng(0).integers(0, 256, (128, 53, 16, 16), np.uint8)
    for t in range(49):
        rb.extend({"obs": frames[:, t : t + 4], "next_obs": frames[:, t + 1 : t + 5]})
    again.load_state_dict(rb.state_dict())
    assert len(again) == len(rb) == 3000


@pytest.mark.parametrize(
    ("make_it", "message"),
    [
        (lambda: Ragged(10, mean=11), "up to the bound of 10"),
        (lambda: Text(10, mean=0), "above 0"),
        (lambda: Bytes(2**30, mean=5), "bound is from 1 to"),
        (lambda: Ragged(10, mean="many"), "finite number"),
        (lambda: ReplayBuffer(9, schema=HEAPED, keep=Best("t")), "does not go by age"),
        (lambda: ReplayBuffer(9, schema=HEAPED["state"], resident=True), "compressed field"),
        (lambda: ReplayBuffer(2**39, schema=Text(2**28, mean=2**27)), "Lower the capacity"),
        (
            lambda: ReplayBuffer(9, schema=HEAPED, frames=[Frames([("pairs", "values")], None)]),
            "mean=",
        ),
        (lambda: ReplayBuffer(9, schema=tokens(3, mean=2)).add({"tokens": [1] * 4}), "bound is 3"),
        (lambda: ReplayBuffer(9, schema=tokens(3, mean=2)).add({"tokens": [0.5]}), "cannot keep"),
        (lambda: ReplayBuffer(9, schema=tokens(3, mean=2)).add({"tokens": b"1234"}), "numbers"),
        (lambda: ReplayBuffer(9, schema=Bytes(3, mean=2)).add("a"), "Expected a bytes"),
        (lambda: ReplayBuffer(9, schema=Bytes(3, mean=2)).add(b"1234"), r"Bytes\(4\)"),
        (lambda: ReplayBuffer(9).add({"png": b"1"}), "Declare it as Bytes"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make_it, message):
    with pytest.raises(ArgumentError, match=message):
        make_it()


def test_a_config_declares_them(serve, tmp_path):
    (tmp_path / "s.toml").write_text("""
        [tables.replay]
        capacity = 4
        [tables.replay.schema]
        a = { max_len = 9, dtype = "int32", mean = 2.5 }
        b = { max_bytes = 9, mean = 3 }
        c = { max_bytes = 9, dtype = "bytes", mean = 3 }
        d = { shape = [8, 8], codec = "jpeg", ratio = 1.5, quality = 70 }
    """)
    assert connect(serve(tmp_path / "s.toml").address).schema == {
        "a": Ragged(9, "int32", mean=2.5),
        "b": Text(9, mean=3),
        "c": Bytes(9, mean=3),
        "d": Compressed((8, 8), "uint8", "jpeg", 1.5, quality=70),
    }
