"""Snapshots and messages carry what is stored, and every release's files open."""

import shutil

import numpy as np
import pytest

from heaps import FRAMES, HEAPED, PLAIN, as_lists, steps
from helpers import OPEN_PORT, ROOT
from rbclient import (
    Compressed,
    Field,
    FormatError,
    Frames,
    Ragged,
    ReplayBuffer,
    Reservoir,
    SchemaError,
    Slice,
    Text,
    connect,
)
from rbclient.integrations.files import export_rows, import_rows
from rbserver.snapshots import format as snapshots
from rbserver.wire import payloads
from rbserver.wire.direct import DirectLink

OTHERWISE = HEAPED | dict.fromkeys(("obs", "next_obs"), Compressed((6, 8, 4), "uint8", "zstd", 0.6))
TABLES = [
    {"schema": HEAPED, "frames": FRAMES},
    {"schema": dict(reversed(PLAIN.items())), "frames": FRAMES},
    {"schema": PLAIN},
    {"schema": OTHERWISE},
]


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(snapshots, "_SEGMENT_BYTES", 2000)
    monkeypatch.setattr(snapshots, "_SHARING_SEGMENT_BYTES", 2000)
    monkeypatch.setattr("rbserver.snapshots.transfer.CHUNK_BYTES", 3000)
    monkeypatch.setattr(snapshots, "CHUNK_BYTES", 1500)


def size_of(folder):
    return (folder / "snapshot.rbs").stat().st_size


def film(count):
    frames = np.random.default_rng(0).integers(0, 16, (count + 4, 64, 64), np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, 0).transpose(0, 3, 1, 2)
    return {"obs": stacks[:-1], "next_obs": stacks[1:]}


@pytest.mark.parametrize(
    "make", ["memory", pytest.param("tcp", marks=pytest.mark.slow)], indirect=True
)
def test_a_snapshot_loads_however_either_table_stores_the_fields(make, tmp_path, small_segments):
    for source in TABLES:
        saved = make(20, layout="time", **source)
        saved.extend(steps(0, 33))
        saved.dumps(tmp_path / "s")
        for target in [*TABLES, {}]:
            rb = make(20, **target)
            rb.loads(tmp_path / "s")
            assert as_lists(rb[:]) == as_lists(saved[:])
            assert (rb.view(window=Slice(4)).sample(5)["t"].diff() == 1).all()
    with pytest.raises(SchemaError, match="Ragged"):
        make(20, schema={**HEAPED, "tokens": Ragged(41, "int32", mean=5)}).loads(tmp_path / "s")


def test_rows_in_no_order_queues_and_state_dicts_come_back(tmp_path, small_segments):
    kept = ReplayBuffer(60, schema=PLAIN, keep=Reservoir())
    queue = ReplayBuffer(60, schema=HEAPED, kind="queue")
    kept.extend(steps(0, 240))
    for first in range(0, 200, 50):
        queue.extend(steps(first, first + 50))
        queue.sample(50 - 10 * (first == 150))
    rb = ReplayBuffer(60, schema=HEAPED)
    rb.load_state_dict(kept.state_dict())
    assert sorted(zip(rb[:]["t"].tolist(), rb[:]["blob"], strict=True)) == sorted(
        zip(kept[:]["t"].tolist(), kept[:]["blob"], strict=True)
    )
    again = ReplayBuffer(60, kind="queue")
    again.load_state_dict(queue.state_dict())
    assert as_lists(again.sample(10)) == as_lists(queue.sample(10))


def test_a_heap_that_is_short_of_room_saves_and_loads_all_that_it_holds():
    rb = ReplayBuffer(500, schema=Ragged(200, "int64", mean=10))
    with pytest.warns(UserWarning, match="take more room"):
        rb.extend(np.arange(300)[:, None].repeat(200, 1))
    for length in range(0, 200, 23):
        rb.add(np.arange(length))
        again = ReplayBuffer(500)
        again.load_state_dict(rb.state_dict())
        assert sorted(again[:]["values"].tolist()) == sorted(rb[:]["values"].tolist())


def test_an_export_comes_back(tmp_path):
    rb, again = ReplayBuffer(20, layout="time", **TABLES[0]), ReplayBuffer(20)
    rb.extend(steps(0, 20))
    export_rows(rb, tmp_path / "rows.npz")
    import_rows(again, tmp_path / "rows.npz")
    assert as_lists(again[:]) == as_lists(rb[:]) and again.schema == HEAPED


@pytest.mark.parametrize(
    "field", [Field((4, 64, 64), "uint8"), Compressed((4, 64, 64), codec="zstd", ratio=1.8)]
)
def test_a_snapshot_has_each_frame_once(tmp_path, field):
    rows = film(300)
    rb = ReplayBuffer(300, schema=dict.fromkeys(rows, field), frames=[Frames(list(rows))])
    rb.extend(rows)
    rb.dumps(tmp_path / "s")
    assert size_of(tmp_path / "s") < 1.1 * 300 * 4096 / getattr(field, "ratio", 1)


def test_damage_to_an_arena_is_found_before_the_table_changes(tmp_path):
    rb = ReplayBuffer(4, schema=Text(99))
    rb.add("a row's text")
    rb.dumps(tmp_path / "s")
    file = tmp_path / "s/snapshot.rbs"
    file.write_bytes(file.read_bytes().replace(b"row's", b"cow's"))
    with pytest.raises(FormatError, match="checksum"):
        rb.loads(tmp_path / "s")
    assert rb[:] == ["a row's text"]


@pytest.fixture
def traffic(monkeypatch):
    """Measures the frames of a call, both ways."""
    sizes, send, receive = [], DirectLink.send, DirectLink.receive

    def sending(self, header, frames=()):
        sizes.extend(map(len, frames))
        return send(self, header, frames)

    def receiving(self, wait=True):
        reply = receive(self, wait)
        sizes.extend(map(len, reply[1]) if reply else ())
        return reply

    def measure(call, *args):
        sizes.clear()
        call(*args)
        return sum(sizes)

    monkeypatch.setattr(DirectLink, "send", sending)
    monkeypatch.setattr(DirectLink, "receive", receiving)
    return measure


def test_the_wire_carries_real_lengths_and_each_frame_once(serve, traffic, tmp_path):
    rows = film(64)
    (tmp_path / "s.toml").write_text(
        "tables.inline.capacity = 64\ntables.heap.capacity = 64\n"
        'tables.film = { capacity = 64, frames = [{ keys = ["obs", "next_obs"] }] }'
    )
    address = serve(tmp_path / "s.toml", **OPEN_PORT).tcp_address
    for table, mean in (("inline", None), ("heap", 100)):
        rb = connect(address, table, schema=Ragged(32_768, "int64", mean=mean))
        assert traffic(rb.extend, np.ones((64, 100), np.int64)) < 1.1 * 64 * 800
        assert traffic(rb.sample, 64) < 1.1 * 64 * 800
        assert traffic(rb.dumps, tmp_path / table) < 1.1 * 64 * 800
        assert traffic(rb.loads, tmp_path / table) < 1.1 * 64 * 800
        assert size_of(tmp_path / table) < 1.1 * 64 * 800
    rb = connect(address, "film")
    assert traffic(rb.extend, rows) < 1.1 * 68 * 4096
    assert traffic(rb.sample, 1) < 1.1 * 5 * 4096


def test_a_client_that_knows_no_arenas_reads_inline_fields_as_before(serve, monkeypatch):
    address = serve(capacity=20, frames=FRAMES, **OPEN_PORT).tcp_address
    header_of, new = payloads.header_of, connect(address, schema=PLAIN)
    monkeypatch.setattr(payloads, "header_of", lambda given: header_of({**given, "revision": 2}))
    old = connect(address)
    old.extend(steps(0, 5))
    new.extend(steps(5, 9))
    assert as_lists(old[:]) == as_lists(new[:]) and old[:]["task"] == steps(0, 9)["task"]


def test_a_table_that_uses_nothing_new_stays_format_1(tmp_path):
    with ReplayBuffer(4, path=tmp_path / "t") as rb:
        rb.add(1.0)
        rb.dumps(tmp_path / "s")
    assert (
        (tmp_path / "t/header").read_bytes()[8]
        == (tmp_path / "s/snapshot.rbs").read_bytes()[8]
        == 1
    )
    assert (tmp_path / "t/schema").read_bytes().startswith(b'{"version":1,')


def test_format_2_opens(tmp_path):
    """The fixture is never made again."""
    saved = shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "saved")
    model = ReplayBuffer(12, schema=PLAIN)
    model.extend(steps(0, 17))
    with ReplayBuffer(12, path=saved / "table", frames=FRAMES, reserve="lazy") as rb:
        assert as_lists(rb[:]) == as_lists(model[:]) and rb.schema == HEAPED
    for name in ("snapshot", "inline-snapshot"):
        rb = ReplayBuffer(12)
        rb.loads(saved / name)
        assert as_lists(rb[:]) == as_lists(model[:])
