"""Tables that take their memory as they fill."""

import numpy as np
import pytest

from heaps import FRAMES, HEAPED, PLAIN, as_lists, steps
from helpers import mounted, python
from rbclient import (
    ArgumentError,
    Field,
    Prioritized,
    ReplayBuffer,
    Reservoir,
    Slice,
    StorageError,
)
from rbserver.table import stores, system

PIXELS = {"obs": Field((64, 64, 13), "uint8")}  # Five million of them take 266 GB.


def test_a_capacity_beyond_the_machine_takes_only_what_is_written(make):
    rb = make(5_000_000, schema=PIXELS, reserve="lazy")
    rb.extend({"obs": np.full((9, 64, 64, 13), 7, np.uint8)})
    assert (rb.sample(4)["obs"] == 7).all() and not rb.get([4_000_000])[1].any()
    assert 9 * 64 * 64 * 13 < rb.stats()["bytes"] < 100 << 20


def test_a_table_that_is_too_large_names_the_option():
    with pytest.raises(StorageError, match='reserve="lazy"'):
        ReplayBuffer(5_000_000_000, schema=PIXELS)


@pytest.mark.parametrize("schema", [HEAPED, PLAIN], ids=["heap", "frames"])
def test_it_gives_what_a_full_table_gives(tmp_path, monkeypatch, schema):
    monkeypatch.setattr(stores, "_GROWTH_BYTES", 0)
    options = {
        "schema": schema,
        "frames": FRAMES,
        "layout": "time",
        "sampler": Prioritized(),
        "seed": 0,
    }
    tables = (
        ReplayBuffer(50, reserve="lazy", path=tmp_path / "t", **options),
        ReplayBuffer(50, **options),
    )
    for first in range(0, 140, 7):
        for rb in tables:
            rb.extend(steps(first, first + 7))
            if first == 21:
                state = rb.state_dict()
                rb.clear()
                rb.load_state_dict(state)
        ours, theirs = (rb.view(window=Slice(3), seed=first).sample(4) for rb in tables)
        assert as_lists(ours) == as_lists(theirs)
    tables[0].close()
    with pytest.raises(ArgumentError, match='has reserve="lazy"'):
        ReplayBuffer(50, path=tmp_path / "t", **options)


def test_a_load_that_would_run_out_of_room_is_refused_before_it_clears(monkeypatch):
    monkeypatch.setattr(stores, "_GROWTH_BYTES", 0)
    rb = ReplayBuffer(10_000, schema=HEAPED, reserve="lazy")
    rb.extend(steps(0, 100))
    state = rb.state_dict()
    monkeypatch.setattr(system, "free_memory", lambda: 0)
    with pytest.raises(StorageError, match="keeps its rows"):
        rb.load_state_dict(state)
    assert len(rb) == 100


def test_a_draw_of_no_mass_touches_no_slot_that_has_no_memory(tmp_path):
    code = """
        import sys, numpy as np, pytest, rbclient as c
        rb = c.ReplayBuffer(
            2_000_000, path=sys.argv[1] + "/table", reserve="lazy", output="numpy", layout="time",
            sampler=c.Prioritized(eps=0), window=c.Slice(3, end_key=None), timeout=0,
        )
        rb.extend({"x": np.ones((9, 512))}, priority=0.0)
        with open(sys.argv[1] + "/rest", "wb", 0) as rest, pytest.raises(OSError):
            while True:
                rest.write(bytes(4096))
        with pytest.raises(c.Empty):
            rb.sample(4)
    """
    python(code, tmp_path, prefix=mounted(tmp_path, "48m"))


def test_memory_that_runs_out_is_an_error_on_that_write(monkeypatch):
    monkeypatch.setattr(stores, "_GROWTH_BYTES", 0)
    rb, saved = ReplayBuffer(1000, reserve="lazy"), ReplayBuffer(1000)
    rb.extend(np.arange(5))
    saved.extend(np.arange(900))
    with monkeypatch.context() as patch:
        patch.setattr(system, "free_memory", lambda: 1000)
        for call in (
            lambda: rb.extend(np.arange(9)),
            lambda: rb.load_state_dict(saved.state_dict()),
        ):
            with pytest.raises(StorageError, match=r"more bytes to grow.*keeps its rows"):
                call()
    assert rb.add(5) == 5 and rb[:].tolist() == list(range(6))


def test_a_full_file_system_loses_no_row_and_gives_no_bus_error(tmp_path):
    code = """
        import sys, numpy as np
        from rbclient import *
        film = np.random.default_rng(0).integers(0, 256, (3000, 2, 4096), np.uint8)
        for name, options in {
            "slots": {},
            "frames": {"frames": [Frames("x")]},
            "heap": {"schema": {"x": Compressed((2, 4096), ratio=0.9)}},
        }.items():
            path = f"{sys.argv[1]}/table"
            rb = ReplayBuffer(10**5, path=path, if_exists="replace", reserve="lazy",
                              output="numpy", layout="time", **options)
            try:
                for first in range(0, 3000, 10):
                    rb.extend({"x": film[first : first + 10]})
            except StorageError as error:
                assert "It keeps its rows" in str(error)
            with open(f"{sys.argv[1]}/rest", "wb", buffering=0) as rest:
                try:
                    while True:
                        rest.write(bytes(4096))
                except OSError:
                    pass
                assert 200 < len(rb) == first == rb.cursor and (rb[:]["x"] == film[:first]).all()
                assert rb.get(np.arange(0, 10**5, 997))[1].sum() == 1
                rb.view(window=Slice(8, end_key=None, weight="episode")).sample(32)
                assert rb.remove(np.array([3])) == 1
                rb.clear()
                rb.load_state_dict(rb.state_dict())
                rest.truncate(0)
            rb.close()
            print(name)
    """
    assert python(code, tmp_path, prefix=mounted(tmp_path, "4m")).split() == [
        "slots",
        "frames",
        "heap",
    ]


@pytest.mark.parametrize("options", [{"kind": "queue"}, {"keep": Reservoir()}, {"resident": True}])
def test_tables_that_use_all_their_slots_refuse_it(options):
    with pytest.raises(ArgumentError, match='reserve="lazy"'):
        ReplayBuffer(9, reserve="lazy", **options)
