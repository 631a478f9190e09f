"""Resident tables and mirrors on a GPU, against the same on the CPU."""

import pytest
import torch
from tensordict.nn import CudaGraphModule
from torch._dynamo.utils import counters

from rbclient import Empty, Field, NStep, ReplayBuffer, StorageError, connect
from resident_cases import SAMPLERS, WINDOWS, resident, step, steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def captured(function):
    """Its first call is a plain one. The second records a graph, which each call then replays."""
    graph, calls = torch.cuda.CUDAGraph(), []

    def call(rows):
        if not calls:
            calls.append({key: own.clone() for key, own in rows.items()})
            return function(calls[0])
        for key, own in rows.items():
            calls[0][key].copy_(own)
        if len(calls) == 1:
            with torch.cuda.graph(graph):
                calls.append(function(calls[0]))
        graph.replay()
        return calls[1]

    return call


WAYS = {
    "eager": lambda function: function,
    "captured": captured,
    "compiled and captured": lambda function: captured(torch.compile(function, fullgraph=True)),
    "reduce-overhead": lambda function: torch.compile(function, mode="reduce-overhead"),
}


def check(way, sampler, window):
    torch.compiler.reset()
    rb, twin = resident(40, sampler, window, device="cuda"), resident(40, sampler, window)
    call = WAYS[way](lambda rows: step(rb, rows))
    for t in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        got = call(steps(t, "cuda"))
        torch.testing.assert_close(got, step(twin, steps(t)), check_device=False)
        if sampler == "prioritized":
            rb.sampler.beta = twin.sampler.beta = t / 10
    assert not counters["inductor"]["cudagraph_skips"]
    twin.load_state_dict(rb.state_dict()), rb.load_state_dict(twin.state_dict())
    torch.testing.assert_close(rb[:], twin[:], check_device=False)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("way", ["eager", "captured"])
def test_every_combination_equals_the_cpu(way, sampler, window):
    check(way, sampler, window)


@pytest.mark.parametrize(
    ("sampler", "window"), [("uniform", "n-step"), ("prioritized", "short"), ("passes", "slice")]
)
@pytest.mark.parametrize("way", ["compiled and captured", "reduce-overhead"])
def test_compiled_steps_equal_the_cpu(way, sampler, window):
    check(way, sampler, window)


def test_tensordicts_graph_module_gets_a_fresh_batch_on_each_replay():
    rb = ReplayBuffer(4, device="cuda", resident=True)
    call = CudaGraphModule(lambda rows: (rb.extend(rows), rb.sample(9))[1])
    for n in range(8):
        assert call(torch.full((4,), float(n), device="cuda")).tolist() == [n] * 9


def test_no_call_waits_for_the_gpu():
    rb, rows = resident(40, "prioritized", "short", device="cuda"), steps(0, "cuda")
    step(rb, rows)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert step(rb, rows)[0]["obs"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_replay_sets_the_flag_again():
    rb = ReplayBuffer(4, device="cuda", resident=True, schema=Field())
    sample = captured(lambda _: rb.sample(2))
    for _ in range(3):
        assert sample({}).isnan().all()
        with pytest.raises(Empty):
            rb.check()


def test_too_little_memory_names_the_bytes():
    with pytest.raises(StorageError, match=r"needs 4,001,[\d,]+ bytes on 'cuda:0'"):
        ReplayBuffer(10**9, device="cuda", resident=True, schema=Field((1000,)))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_mirror_gives_whole_rows_on_a_busy_stream(serve, prefetch):
    address, work = serve(capacity=64).address, torch.randn(4096, 4096, device="cuda")
    writer = connect(address, layout="time")
    rb = connect(address, device="cuda", resident=True, prefetch=prefetch, window=NStep(1))
    checks = []
    for first in range(0, 2000, 40):
        t = torch.arange(first, first + 40.0)
        obs = t[:, None].expand(40, 10_000)
        writer.extend({"obs": obs, "next_obs": obs + 1, "reward": t, "done": t < 0})
        work @ work
        batch, info = rb.sample(32, return_info=True)
        ids = info["row_id"][:, None]
        checks.append(((batch["obs"] == ids) & (batch["next_obs"] == ids + 1)).all())
    assert torch.stack(checks).all()
