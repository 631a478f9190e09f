"""What needs a GPU."""

import pytest
import torch
from tensordict.nn import CudaGraphModule

from helpers import eventually
from rbclient import ArgumentError, Frames, Prioritized, ReplayBuffer, Slice, WithoutReplacement

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def counting(count=200, width=50_000, **options):
    """A buffer whose batches count upwards, so that a stale or skipped batch shows."""
    rb = ReplayBuffer(count, sampler=WithoutReplacement(shuffle=False), **options)
    rb.extend({"obs": torch.arange(float(count))[:, None].expand(count, width)})
    return rb


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_are_whole_on_a_busy_stream_and_are_never_overwritten(prefetch):
    rb, work = counting(device="cuda", prefetch=prefetch), torch.randn(4096, 4096, device="cuda")
    sums, held = [], []
    for turn in range(50):
        for _ in range(3):
            work @ work  # The stream falls far behind, while the host frees and refills buffers.
        batch = rb.sample(4)["obs"]
        sums.append(torch.stack([batch.amin(1), batch.amax(1)]))
        held += [batch] * (turn % 10 == 0)
    assert torch.cat(sums, 1).tolist() == [list(range(200))] * 2
    assert [batch[:, -1].tolist() for batch in held] == [
        list(range(n, n + 4)) for n in range(0, 200, 40)
    ]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_mode_feeds_and_takes_cuda_tensors(make, prefetch):
    sampler, window = Prioritized(), Slice(2, end_key=None)
    options = {"device": "cuda", "prefetch": prefetch, "layout": "time", "frames": [Frames("obs")]}
    rb = make(9, sampler=sampler, window=window, **options)
    obs = torch.randn(9, 2, 8, device="cuda").bfloat16()
    rb.extend({"obs": obs}, priority=torch.ones(9, device="cuda"))
    out = {"obs": torch.zeros(5, 2, 2, 8, device="cuda").bfloat16()}
    for given in (None, out, None, out):
        batch, info = rb.sample(5, return_info=True, out=given)
        assert all(value.is_cuda for value in info.values())
        assert torch.equal(batch["obs"], obs[info["index"]])
        rb.update_priority(info, info["priority_weight"] + 1)


def test_a_prefetched_pass_on_a_gpu_loses_nothing():
    rb = ReplayBuffer(11, sampler=WithoutReplacement(), batch_size=2, prefetch=3, device="cuda")
    rb.extend(torch.arange(11))
    assert sorted(torch.cat(list(rb)).tolist()) == list(range(11))


@pytest.mark.parametrize(
    "options", [{}, {"device": "cuda"}, {"device": "cuda", "prefetch": 2}], ids=str
)
def test_reduce_overhead_never_replays_a_stale_batch(options):
    torch.compiler.reset()
    rb, log = counting(width=64, **options), ReplayBuffer(100)
    weight = torch.ones(64, device="cuda", requires_grad=True)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step():
        loss = (rb.sample(2)["obs"].cuda() * weight).mean()
        log.add(loss)
        return loss

    for turn in range(20):
        torch.compiler.cudagraph_mark_step_begin()
        weight.grad = None
        loss = step()
        loss.backward()
        assert loss.item() == weight.grad.sum().item() == 2 * turn + 0.5
    assert log[:].tolist() == [2 * turn + 0.5 for turn in range(20)]
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert manager.new_graph_id().id > 0  # The rest of the step did run as CUDA graphs.


@pytest.mark.parametrize("prefetch", [0, 2])
def test_reduce_overhead_is_right_with_no_backward_pass_too(prefetch):
    torch.compiler.reset()
    rb, held = counting(width=64, device="cuda", prefetch=prefetch), []

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step():
        batch, info = rb.sample(2, return_info=True)
        return batch["obs"].mean() + info["row_id"].sum() + rb.sample(2)["obs"].mean()

    for turn in range(20):
        held.append(torch.empty(2, 64, device="cuda"))  # So that batches move.
        assert step().item() == 16 * turn + 4


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "call", ["rb.sample(1)", "rb.add(1.0)", "rb.length", "rb.latest()", "compiled()"]
)
def test_a_call_during_a_raw_capture_raises_and_points_to_out(call):
    rb = ReplayBuffer(4)
    rb.add(1.0)
    compiled = torch.compile(lambda: rb.sample(1), backend="aot_eager", fullgraph=True)
    compiled()
    with pytest.raises(ArgumentError, match="out="), torch.cuda.graph(torch.cuda.CUDAGraph()):
        eval(call)


@pytest.mark.filterwarnings("ignore:Tensordict is registered", "ignore:The CUDA Graph is empty")
def test_cudagraphmodule_is_refused_a_sample_and_works_through_out():
    rb = counting(device="cuda", prefetch=60)
    wrong = CudaGraphModule(lambda: rb.sample(1)["obs"].mean(), warmup=1)
    with pytest.raises(ArgumentError, match="out="):
        for _ in range(5):
            wrong()

    rb = counting(device="cuda", prefetch=150)  # Its thread is at work during the capture.
    batch = rb.sample(1)
    right = CudaGraphModule(lambda: batch["obs"].mean(), warmup=1)
    for turn in range(1, 30):
        rb.sample(1, out=batch)
        assert right().item() == turn
    eventually(lambda: rb.stats()["sample_count"] == 180)
