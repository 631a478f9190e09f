"""What is particular to a resident table. The model tests of samplers and windows run on it too."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from helpers import assert_distribution, in_fork
from rbclient import (
    ArgumentError,
    Closed,
    Empty,
    Field,
    Frames,
    Fresh,
    Hindsight,
    Mix,
    Prioritized,
    Ragged,
    Recent,
    ReplayBuffer,
    Reservoir,
    Sampler,
    SchemaError,
    Slice,
    StorageError,
    Text,
    Uniform,
    WithoutReplacement,
)
from rbserver.table.dtypes import DTYPES
from resident_cases import SAMPLERS, WINDOWS, resident, step, steps


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.wide
def test_no_call_reads_a_value_on_the_host(sampler, window):
    rb = resident(5000, sampler, window, device="meta")
    for t in range(2):
        batch, info = step(rb, steps(t, device="meta"))
        rows, valid = rb.get(info["row_id"])
        rb.new_stream(torch.zeros(1, dtype=torch.int64, device="meta"))
        results = tree_leaves([batch, info, rows, valid, rb.length, rb.cursor])
        assert {result.device.type for result in results} == {"meta"}
        rb.clear()
    with pytest.raises(ArgumentError, match="real device"):
        len(rb)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.wide
def test_a_replay_of_recorded_kernels_equals_new_calls(sampler, window):
    """As a CUDA graph does, it runs no Python, and keeps the tensors that it was recorded with."""
    rb, twin, rows = resident(40, sampler, window), resident(40, sampler, window), steps(1)
    for own in rb, twin:
        own.extend(steps(0))
    replay = make_fx(lambda: step(rb, rows))()
    step(twin, rows)
    for t in range(2, 9):
        for key, value in steps(t).items():
            rows[key].copy_(value)
        torch.testing.assert_close(replay(), step(twin, rows), rtol=0, atol=0)
        for own in rb, twin:
            if sampler == "prioritized":
                own.sampler.beta = t / 10
            if t == 4:
                own.load_state_dict(own.state_dict())
            if t == 6:
                own.clear()
    rb.check()


def test_a_graph_from_before_a_view_cannot_make_its_slices_wrong():
    rb = resident(40)
    rb.extend(steps(0))
    replay, slices = make_fx(lambda: rb.extend(steps(1)))(), rb.view(window=Slice(3))
    replay()
    assert (slices.sample(4, return_info=True)[1]["row_id"] == -1).all()
    with pytest.raises(StorageError, match="capture again"):
        rb.check()
    assert slices.sample(4, return_info=True)[1]["mask"].all()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_failed_sample_cannot_pass_for_data_and_changes_no_later_draw(sampler, window):
    rb, twin = resident(40, sampler, window), resident(40, sampler, window)
    for own in rb, twin:
        own.extend(steps(0)), own.clear()
    batch, info = rb.sample(4, return_info=True)
    assert batch["obs"].isnan().all() and batch["reward"].isnan().all()
    assert (info["row_id"] == -1).all() and (info["index"] == -1).all()
    rest = [own for key, own in info.items() if key not in ("index", "row_id", "anchor_id")]
    assert not any(own.any() for own in tree_leaves(rest))
    rb.update(info, {"obs": batch["obs"]})
    with pytest.raises(Empty, match="found the table empty"):
        rb.check()
    torch.testing.assert_close(step(rb, steps(1)), step(twin, steps(1)), rtol=0, atol=0)
    assert rb.stats()["sample_count"] == twin.stats()["sample_count"]


@pytest.mark.parametrize(
    "call",
    [
        len,
        *(lambda rb: rb.write_count, lambda rb: rb[0], lambda rb: rb.latest()),
        *(lambda rb: rb.stats(), lambda rb: rb.state_dict(), lambda rb: rb.flush()),
    ],
)
def test_any_call_that_may_wait_raises_for_a_fault_once(call):
    rb = resident(40, "prioritized")
    rb.extend(steps(0))
    assert (rb.extend(steps(1), priority=torch.tensor(torch.nan)) == -1).all()
    with pytest.raises(ArgumentError, match="missing abs"):
        call(rb)
    call(rb)
    assert rb[:]["obs"].max() < steps(1)["obs"].min()


@pytest.mark.parametrize(
    ("held", "value"),
    [
        ("int64", torch.tensor(0.5)),
        ("int32", torch.tensor(torch.nan)),
        ("uint8", torch.tensor(-1, dtype=torch.int8)),
        ("int8", torch.tensor(200)),
        ("bool", torch.tensor(2)),
        ("float32", torch.tensor(2**24 + 1)),
        ("float16", torch.tensor(1e5)),
        ("float32", torch.tensor(1e300, dtype=torch.float64)),
        ("bfloat16", torch.tensor(257)),
        ("int64", 0.5),
        ("uint8", np.int64(256)),
    ],
)
def test_a_cast_that_would_change_a_value_changes_nothing(held, value):
    rb = ReplayBuffer(1, resident=True, schema={"a": Field(), "b": Field((), held)})
    _, info = rb.add({"a": 1, "b": True}, return_info=True)
    for call in rb.add, lambda row: rb.update(info, row):
        with pytest.raises(SchemaError):
            call({"a": 2, "b": value}), rb.check()
    assert (rb[0]["a"], rb[0]["b"], rb.write_count) == (1, 1, 1)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if hasattr(torch, name)])
def test_every_dtype_keeps_its_bits(dtype):
    kind = getattr(torch, dtype)
    bits = torch.randint(2 if dtype == "bool" else 256, (4, 3 * kind.itemsize), dtype=torch.uint8)
    options = {"sampler": WithoutReplacement(shuffle=False)}
    rb, host = ReplayBuffer(4, resident=True, **options), ReplayBuffer(4, **options)
    rb.extend({"x": bits.view(kind), "none": torch.zeros(4, 0)})
    host.load_state_dict(rb.state_dict()), rb.load_state_dict(host.state_dict())
    for own in rb, host, host.view(resident=True):
        batch = own.sample(4)["x"]
        assert batch.dtype == kind and torch.equal(batch.view(torch.uint8), bits)


def test_a_large_tree_draws_by_mass_and_counts_slices():
    rb = ReplayBuffer(40_000, resident=True, layout="time", sampler=Prioritized(1, 1, 0), seed=0)
    t, chosen = torch.arange(50_000), torch.tensor([10_000, 10_031, 32_767, 32_768, 49_999])
    rb.extend({"t": t, "done": t % 997 > 1}, priority=0)
    rb.update_priority({"row_id": chosen}, torch.arange(1, 6))
    batch, info = rb.sample(5000, return_info=True)
    assert_distribution(batch["t"], dict(zip(chosen.tolist(), range(1, 6), strict=True)))
    assert info["priority_weight"].unique().tolist() == pytest.approx(1 / np.arange(5, 0, -1))
    for last in 3000, 12_000, 99_999:
        starts = rb.view(sampler=Recent(last), window=Slice(3)).sample(5000)["t"][:, 0]
        valid = [n for n in range(max(50_000 - last, 10_000), 49_998) if n % 997 == 0]
        assert_distribution(starts, dict.fromkeys(valid, 1))


ACTIONS = st.lists(
    st.tuples(st.sampled_from(["write", "write", "update", "cut", "clear"]), st.integers(0, 999)),
    max_size=10,
)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.integers(4, 30),
    st.integers(1, 3),
    st.sampled_from([Uniform(), Prioritized(1), Recent(7)]),
    st.builds(
        Slice,
        st.integers(1, 4),
        traj_key=st.sampled_from([None, "episode"]),
        pad=st.sampled_from([None, "short"]),
    ),
    ACTIONS,
)
def test_valid_slices_are_the_host_tables_through_updates_cuts_and_clears(
    capacity, envs, sampler, window, actions
):
    def slices(rb):
        try:
            info = rb.sample(600, return_info=True)[1]
            rb.check()
        except Empty:
            return None
        return torch.cat([info["anchor_id"][:, None], info["row_id"]], 1).unique(dim=0).tolist()

    options = {"layout": "env_time", "sampler": sampler, "window": window, "seed": 0}
    both = [ReplayBuffer(capacity, resident=choice, **options) for choice in (False, True)]
    for action, seed in [("write", 0), *actions]:
        for rb in both:
            random = np.random.default_rng(seed)
            shape = (envs, 1 + seed % 5) if action == "write" else (4,)
            marks = {"done": random.random(shape) < 0.25, "episode": random.random(shape) < 0.25}
            if action == "write":
                rb.extend(marks)
            elif action == "update":
                rb.update(
                    {"row_id": int(rb.cursor) - 1 - random.integers(0, 9, 4) % int(rb.cursor)},
                    marks,
                )
            else:
                rb.new_stream([seed % envs]) if action == "cut" else rb.clear()
        assert slices(both[0]) == slices(both[1])
        assert both[0].stale_updates == both[1].stale_updates


def test_ranks_get_disjoint_equal_shares():
    shares = []
    for rank in range(3):
        sampler = WithoutReplacement(rank=rank, world_size=3)
        rb = ReplayBuffer(50, resident=True, sampler=sampler, seed=1, batch_size=5)
        rb.extend(torch.arange(50))
        shares.append([rb.sample(16), rb.sample(16), torch.cat(list(rb))])
    assert [len(torch.cat(own).unique()) for own in zip(*shares, strict=True)] == [48] * 3


class Own(Sampler):
    def pick(self, table, count, rng):
        return [0] * count


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"kind": "queue"}, "queue"),
        ({"path": "table"}, "path"),
        ({"frames": [Frames(["obs"])]}, "frames"),
        ({"prefetch": 2}, "prefetch"),
        ({"output": "numpy"}, "numpy"),
        ({"sampler": Own()}, "Own"),
        ({"sampler": Fresh()}, "Fresh"),
        ({"keep": Reservoir()}, "keep"),
        ({"window": Slice(2, weight="episode")}, "episode"),
        ({"window": Hindsight("a", "b", max)}, "Hindsight"),
        ({"schema": {"task": Text()}}, "'task'"),
        ({"schema": {"tokens": Ragged(4)}}, "'tokens'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_when_it_is_made(options, name):
    with pytest.raises(ArgumentError, match=name):
        ReplayBuffer(10, resident=True, **options)


def test_writes_that_would_join_different_envs_are_refused():
    rb = resident(40, window="n-step")
    for rows, message in [
        ({"task": [["a"]]}, "text, ragged or compressed"),
        ({**steps(0), "task": np.full((2, 4), "a")}, "'task'"),
        (
            {key: value[:, None].expand(2, 30, 4).flatten(0, 1) for key, value in steps(0).items()},
            "capacity",
        ),
    ]:
        with pytest.raises(ArgumentError, match=message):
            rb.extend(rows)
    assert rb.schema is None
    rb.extend(steps(0))
    with pytest.raises(ArgumentError, match="steps of 2 envs, and the write has 1"):
        rb.extend({key: value[:1] for key, value in steps(1).items()})
    with pytest.raises(ArgumentError, match="streams="):
        rb.extend(steps(1), streams=[1, 0])
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ArgumentError, match="another thread"):
            pool.submit(rb.extend, steps(1)).result()
        pool.submit(lambda: (rb.new_stream(), rb.extend(steps(1)))).result()
    rb.view(layout=None, window=None).add({key: value[0, 0] for key, value in steps(2).items()})
    with pytest.raises(ArgumentError, match="no layout"):
        rb.sample(1)
    assert len(rb) == 17


def test_no_window_crosses_a_write_that_was_refused():
    rb = ReplayBuffer(9, resident=True, layout="time", window=Slice(2), sampler=Prioritized())
    for t in range(5):
        rb.add({"t": t, "done": t == 2}, priority=torch.tensor(torch.nan if t == 2 else 1.0))
    assert rb.sample(99)["t"].unique(dim=0).tolist() == [[0, 1], [3, 4]]


def test_ctrl_c_waits_for_the_end_of_a_write():
    class Interrupting(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function is torch.Tensor.index_put_:
                signal.raise_signal(signal.SIGINT)
                time.sleep(0)
            return function(*args, **(kwargs or {}))

    rb = ReplayBuffer(1, resident=True)
    rb.add({"a": 0, "b": 0})
    for call, n in (rb.add, 1), (lambda row: rb.update(0, row), 2):
        with pytest.raises(KeyboardInterrupt), Interrupting():
            call({"a": n, "b": n})
        assert rb[0] == {"a": n, "b": n}


def test_unusual_tensors_are_stored_or_explained():
    rb = ReplayBuffer(1, resident=True, sampler=Prioritized())
    rb.add({"z": torch.tensor(1j).conj(), "half": torch.tensor(0, dtype=torch.float16)})
    rb.update(0, {"half": torch.tensor(65510.0)})
    assert rb[0] == {"z": -1j, "half": 65504}
    for priority in torch.ones(1, device="meta"), torch.ones(1).to_sparse():
        with pytest.raises(ArgumentError, match="plain"):
            rb.update_priority([0], priority)


def test_threads_that_call_eagerly_get_whole_rows():
    rb, stop = ReplayBuffer(8, resident=True), threading.Event()
    rb.add({"a": torch.zeros(50_000), "b": torch.zeros(50_000)})

    def write():
        for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            rb.extend({key: torch.full((4, 50_000), float(n)) for key in "ab"})

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            assert all(torch.equal(*rb.sample(4).values()) for _ in range(200))
        finally:
            stop.set()
    writing.result()


def test_too_little_memory_is_an_error_with_the_bytes_needed(monkeypatch):
    rb = ReplayBuffer(1_000_000_000, resident=True)
    with pytest.raises(StorageError, match="needs 4,001,000,012,003 bytes on 'cpu'"):
        rb.add(torch.zeros(1000))
    assert rb.schema is None

    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch, "zeros", refuse)
    with pytest.raises(StorageError, match="needs 65 bytes on 'meta'"):
        ReplayBuffer(10, resident=True, device="meta", schema=Field())


def test_it_holds_a_byte_a_row_beside_the_rows():
    rb = ReplayBuffer(997, resident=True, schema=Field((25,)))
    assert rb.stats()["bytes"] == 1000 * 101


def test_closing_ends_its_views_and_a_fork_may_not_use_it():
    rb = resident(40)
    rb.extend(steps(0))
    view = rb.view()
    assert "after fork" in in_fork(lambda: rb.sample(1))
    rb.close()
    for call in view.check, lambda: view.sample(1), lambda: rb.extend(steps(0)), lambda: rb.length:
        with pytest.raises(Closed):
            call()


def test_get_gives_zeros_and_get_priority_nan_for_rows_that_are_gone():
    rb = ReplayBuffer(2, resident=True, sampler=Prioritized(0.5))
    rb.extend({"x": torch.tensor([7, 8, 9]), "y": torch.ones(3)}, priority=[1, 4, 9])
    rows, valid = rb.get([[2, 0], [-1, 3]], keys=["x"])
    assert (rows.keys(), rows["x"].tolist()) == ({"x"}, [[9, 0], [0, 0]])
    assert valid.tolist() == [[True, False], [False, False]]
    assert rb.get_priority({"row_id": [0, 1, 2, 3]}).nan_to_num(-1).tolist() == [-1, 4, 9, -1]
    assert rb.get_priority([0, 1, 2, -1]).nan_to_num(-1).tolist() == [9, 4, -1, -1]


def test_it_mixes_with_a_host_table():
    offline, online = ReplayBuffer(4), ReplayBuffer(4, resident=True, sampler=Prioritized(1))
    offline.add(0.0), online.add(1.0)
    mix = Mix({offline: 1, online: 2})
    batch, info = mix.sample(6, return_info=True)
    mix.update_priority(info, batch + 4)
    assert (batch.tolist(), online.get_priority([0])) == ([0, 0, 1, 1, 1, 1], 5)


def test_modes_and_defaults_of_torch_do_not_reach_it():
    with torch.inference_mode(), torch.device("meta"):
        rb = resident(40, "prioritized", "n-step")
        step(rb, steps(0, device="cpu"))
    rows = steps(1)
    rows["obs"].requires_grad_()
    batch, _ = step(rb, rows)
    assert not (batch["obs"].requires_grad or batch["obs"].is_inference() or batch["obs"].is_meta)
