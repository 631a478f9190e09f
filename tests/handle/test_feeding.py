"""prefetch=, out=, transform=, device= and threaded gathers, as far as a CPU can show them."""

import gc
import os
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils._pytree import tree_leaves

from helpers import eventually, in_fork, in_thread, python
from rbclient import (
    ArgumentError,
    Closed,
    Empty,
    Frames,
    Hindsight,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slice,
    Uniform,
    WithoutReplacement,
    connect,
)


def same(ours, theirs):
    pairs = zip(tree_leaves(ours), tree_leaves(theirs), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def sampled(rb):
    return rb.stats()["sample_count"]


@pytest.mark.mirror
def test_a_prefetched_pass_gives_each_value_once(make):
    rb = make(10, sampler=WithoutReplacement(), batch_size=2, prefetch=3)
    rb.extend(torch.arange(10))
    for _ in range(2):
        batches = list(rb)
        assert (len(batches), sorted(torch.cat(batches).tolist())) == (5, list(range(10)))
    assert sorted(torch.cat([rb.sample() for _ in range(5)]).tolist()) == list(range(10))


@pytest.mark.parametrize("sampler", [Uniform, Prioritized, WithoutReplacement])
def test_prefetching_runs_ahead_changes_no_draw_and_overwrites_nothing(make, sampler):
    rb, twin = (
        make(200, sampler=sampler(), seed=2, prefetch=3),
        ReplayBuffer(200, sampler=sampler(), seed=2),
    )
    for table in (rb, twin):
        table.extend(torch.arange(200.0)[:, None].expand(200, 5000))
    held = [rb.sample(8, return_info=True)]
    eventually(lambda: sampled(rb) == 4 * 8)
    held += [rb.sample(8, return_info=True) for _ in range(20)]
    eventually(lambda: sampled(rb) == 24 * 8)
    assert all(same(batch, twin.sample(8, return_info=True)) for batch in held)


def test_a_state_dict_counts_only_the_batches_that_were_handed_over():
    rb, resumed = (ReplayBuffer(20, sampler=WithoutReplacement(), prefetch=4) for _ in range(2))
    rb.extend(torch.arange(20))
    first = rb.sample(2)
    eventually(lambda: sampled(rb) == 10)
    resumed.load_state_dict(rb.state_dict())
    rest = torch.cat([resumed.sample(2) for _ in range(9)])
    assert sorted([*first.tolist(), *rest.tolist()]) == list(range(20))
    assert torch.equal(rest, torch.cat([rb.sample(2) for _ in range(9)]))


@pytest.mark.mirror
def test_errors_and_waits_reach_the_caller(make):
    rb = make(10, prefetch=2, timeout=30, sampler=Prioritized(eps=0))
    with pytest.raises(Empty, match="is empty"):
        rb.sample(2, timeout=0.05)
    waiting = in_thread(rb.sample, 2)
    rb.add(7)
    assert waiting.result(30).tolist() == [7, 7]
    eventually(lambda: sampled(rb) == 6)
    rb.update_priority([0], 0.0)
    assert [rb.sample(2).tolist() for _ in range(2)] == [[7, 7]] * 2
    with pytest.raises(Empty, match="priority 0"):
        rb.sample(2)
    rb.close()
    with pytest.raises(Closed):
        rb.sample(2)


def test_a_pass_loses_nothing_to_a_new_batch_size_and_the_next_sees_new_rows(make):
    rb = make(40, sampler=WithoutReplacement(shuffle=False), prefetch=2)
    rb.extend(torch.arange(40))
    batches = [rb.sample(8)]
    eventually(lambda: sampled(rb) == 24)
    batches += [rb.sample(4) for _ in range(8)]
    assert torch.cat(batches).tolist() == list(range(40))
    time.sleep(0.05)  # For the thread to run on, if it would.
    rb.extend(torch.arange(100, 140))
    assert rb.sample(4).tolist() == [100, 101, 102, 103]


def test_a_clear_drops_what_was_prefetched():
    rb = ReplayBuffer(4, prefetch=2)
    rb.add(0)
    rb.sample(1)
    eventually(lambda: sampled(rb) == 3)
    rb.clear()
    rb.add(1)
    assert [rb.sample(1).item() for _ in range(4)] == [1] * 4


@pytest.mark.slow
def test_the_thread_keeps_nothing_alive_and_holds_up_no_exit_or_fork(serve):
    address = serve(capacity=4).address
    rb = connect(address, prefetch=2, output="numpy")
    rb.add(np.ones(1 << 20))
    rb.sample(4)
    assert in_fork(lambda: [rb.sample(4).sum().item() for _ in range(3)]) == str([4.0 * 2**20] * 3)  # noqa: F821
    handle = weakref.ref(rb._handle)
    del rb
    eventually(lambda: (gc.collect(), handle())[1] is None)
    eventually(lambda: "rbclient-prefetch" not in [thread.name for thread in threading.enumerate()])
    code = "import sys, rbclient; print(len(rbclient.connect(sys.argv[1], prefetch=50).sample(4)))"
    assert python(code, address) == "4"


def halved(batch):
    return {"half": batch["obs"] / 2}


@pytest.mark.parametrize("options", [{}, {"prefetch": 2}, {"output": "numpy"}], ids=str)
@pytest.mark.mirror
def test_out_is_filled_and_returned(make, options):
    rows = {"obs": torch.randn(9, 3), "next": {"n": torch.arange(9)}}
    if make.mode == "mirror" and "output" in options:
        with pytest.raises(ArgumentError, match="gives torch tensors"):
            make(9, **options)
        return
    rb = make(9, **options)
    rb.extend(rows)
    out = {"next": {"n": torch.zeros(4, dtype=torch.int64)}, "obs": torch.zeros(3, 4).T}
    if "output" in options:
        out = torch.utils._pytree.tree_map(torch.Tensor.numpy, out)
    for _ in range(3):
        batch, info = rb.sample(4, out=out, return_info=True)
        assert batch is out
        assert np.array_equal(out["next"]["n"], info["index"])
        assert np.array_equal(out["obs"], rows["obs"][info["index"]])


def test_autograd_notices_that_out_was_written():
    rb, out, weight = ReplayBuffer(1), torch.zeros(2), torch.ones((), requires_grad=True)
    rb.add(1.0)
    loss = (weight * out).sum()
    rb.sample(2, out=out)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({}, "lacks field 'obs'"),
        ({"obs": torch.zeros(2), "more": torch.zeros(2)}, "extra field 'more'"),
        ({"obs": torch.zeros(3)}, r"float32\[3\], but the batch has torch.float32\[2\]"),
        ({"obs": torch.zeros(2).double()}, "float64"),
        ({"obs": torch.zeros(1).expand(2)}, "expanded"),
        ({"obs": torch.zeros(2, requires_grad=True)}, "requires grad"),
        ({"obs": np.zeros(2, np.float32)}, "Give a tensor"),
    ],
)
def test_a_wrong_out_is_refused_before_any_row_is_taken(out, message):
    rb = ReplayBuffer(2, kind="queue")
    rb.extend({"obs": torch.ones(2)})
    with pytest.raises(ArgumentError, match=message):
        rb.sample(2, out=out)
    assert len(rb) == 2


def test_a_transform_applies_to_samples_and_loops_but_not_to_stored_rows(serve):
    rb = connect(
        serve(capacity=2).address, transform=halved, sampler=WithoutReplacement(), batch_size=1
    )
    rb.add({"obs": 4.0})
    out = {"half": torch.zeros(1)}
    results = [
        rb.sample(),
        rb.sample(return_info=True)[0],
        *rb,
        pickle.loads(pickle.dumps(rb)).sample(),
    ]
    assert [batch["half"].item() for batch in (*results, rb.sample(out=out), out)] == [2] * 6
    assert rb[0]["obs"] == rb.latest()["obs"] == 4


def test_prefetch_transform_and_out_compile_to_one_graph(compiler):
    def scaled(batch):
        return batch.apply(lambda obs: obs.float() / 255)

    rb, twin = (ReplayBuffer(9, seed=0, transform=scaled, prefetch=k) for k in (2, 0))
    for table in (rb, twin):
        table.extend(TensorDict({"obs": torch.arange(9, dtype=torch.uint8)}, [9]))
    out = TensorDict({"obs": torch.zeros(4)}, [4])
    step = compiler(lambda: rb.sample(4)["obs"] + rb.sample(4, out=out)["obs"])
    for _ in range(4):
        first, second = twin.sample(4)["obs"], twin.sample(4)["obs"]
        assert torch.equal(step(), first + second) and torch.equal(out["obs"], second)
    assert (compiler.graphs, compiler.breaks) == (1, 0)
    with pytest.raises(ArgumentError, match="differ in field 'obs'"):
        compiler(lambda: rb.sample(3, out=out))()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_rows_arrive_on_the_device(compiler, prefetch):
    rb = ReplayBuffer(4, device="meta", prefetch=prefetch, sampler=Prioritized())
    assert rb.add({"obs": torch.zeros(3)}).device.type == "cpu"
    step = compiler(lambda: rb.sample(2, return_info=True))
    for result in (rb.sample(2, return_info=True), rb.sample(2), step(), rb[0], rb.latest()):
        assert all(leaf.is_meta for leaf in tree_leaves(result))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"device": "cuda:99"}, "cannot be used"),
        ({"device": "meta", "output": "numpy"}, "no device"),
        ({"prefetch": -1}, "whole number"),
        ({"prefetch": 1, "kind": "queue"}, "could be lost"),
        ({"transform": 5}, "a function"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        ReplayBuffer(4, **options)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.filterwarnings("ignore:These rows share")
@pytest.mark.parametrize("frames", [None, [Frames("obs")]], ids=["plain", "with holes"])
@pytest.mark.parametrize("window", [None, Slice(60, pad="tail"), NStep(3)], ids=repr)
@pytest.mark.parametrize("sampler", [Uniform, Prioritized, WithoutReplacement])
def test_threads_change_no_result(threads, sampler, window, frames):
    obs = torch.randint(0, 255, (300, 4, 8000), dtype=torch.uint8)
    rows = {
        "obs": obs,
        "next_n": torch.arange(300),
        "reward": torch.rand(300),
        "done": torch.arange(300) % 70 == 0,
    }
    results = []
    for count in (1, 3):
        threads(count)
        rb = ReplayBuffer(
            300, frames=frames, sampler=sampler(), window=window, layout="time", seed=0
        )
        rb.extend(rows)
        results.append(rb.sample(3 if isinstance(window, Slice) else 301, return_info=True))
    assert same(*results)


@pytest.mark.slow
def test_large_gathers_use_threads_within_torchs_limit_and_after_a_fork():
    code = """
        import os, numpy as np, torch, rbclient, rbserver
        rb = rbclient.connect(rbserver.start(capacity=8).address, output="numpy")
        rb.extend(np.arange(8.0)[:, None].repeat(100_000, 1))

        def new_threads(limit, count):
            torch.set_num_threads(limit)
            before = len(os.listdir("/proc/self/task"))
            batch, info = rb.sample(count, return_info=True)
            assert (batch == info["index"][:, None]).all()
            return len(os.listdir("/proc/self/task")) - before

        for limit, count in ((1, 32), (3, 1), (3, 32), (3, 32)):
            print(new_threads(limit, count), flush=True)
        if os.fork() == 0:
            print(new_threads(3, 32), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code).split() == ["0", "0", "2", "0", "2"]


def test_no_row_is_torn_in_a_threaded_gather(threads):
    threads(3)
    rb, stop = ReplayBuffer(6, output="numpy", timeout=30), threading.Event()
    rb.add(np.zeros(80_000, np.int64))

    def write():
        while not stop.is_set():
            rb.add(np.full(80_000, int(rb.cursor)))

    writing = in_thread(write)
    try:
        for _ in range(100):
            batch, info = rb.sample(16, return_info=True)
            assert (batch == info["row_id"][:, None]).all()
    finally:
        stop.set()
        writing.result(30)


@pytest.mark.parametrize("window", [None, Slice(4, end_key=None)], ids=repr)
def test_a_cold_table_on_disk_gives_the_same_rows(tmp_path, window):
    rows = {"obs": torch.randn(500, 2, 600), "n": torch.arange(500)}
    options = {
        "path": tmp_path / "t",
        "layout": "time",
        "window": window,
        "frames": [Frames("obs", None)],
    }
    with ReplayBuffer(500, **options) as rb:
        rb.extend(rows)
    with (tmp_path / "t/data").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ReplayBuffer(500, **options) as rb:
        batch = rb.sample(20)
    assert torch.equal(batch["obs"], rows["obs"][batch["n"]])


@pytest.mark.parametrize("error", [ArgumentError("no"), Empty("no"), StopIteration(), OSError()])
def test_an_error_in_a_prefetched_draw_comes_after_the_batches_that_were_ready(error):
    calls = []

    def reward(achieved, goal):
        calls.append(None)
        if len(calls) == 3:
            raise error
        return achieved * 0

    window, t = Hindsight("goal", "got", reward, ratio=1, end_key=None), torch.arange(40.0)
    rb = ReplayBuffer(
        40, sampler=WithoutReplacement(False), window=window, layout="time", prefetch=4
    )
    rb.extend({"t": t, "goal": t, "got": t, "reward": t})
    assert rb.sample(10)["t"][0] == 0
    eventually(lambda: len(calls) > 2)
    assert rb.sample(10)["t"][0] == 10
    with pytest.raises(type(error)):
        rb.sample(10)
    assert rb.sample(10)["t"][0] == 30
