"""What needs a GPU."""

import contextlib

import pytest
import torch
from tensordict.nn import CudaGraphModule

from helpers import OPEN_PORT, eventually, worst_schedule
from rbclient import (
    ArgumentError,
    Field,
    Frames,
    Hindsight,
    Mix,
    Prioritized,
    Ragged,
    ReplayBuffer,
    Slice,
    Text,
    WithoutReplacement,
    connect,
)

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


def compiled_by(mode, function):
    torch.compiler.reset()
    return function if mode == "eager" else torch.compile(function, mode=mode, fullgraph=True)


each_compiler = pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])


@each_compiler
def test_some_fields_go_to_the_gpu_and_updates_come_back(mode):
    rb = ReplayBuffer(8, sampler=WithoutReplacement(), device="cuda")
    rb.extend({"n": torch.arange(8.0), "sum": torch.zeros(8), "unread": torch.zeros(8, 9)})

    def step():
        batch, info = rb.sample(4, keys=["n", "sum"], return_info=True)
        rb.update(info, {"sum": batch["sum"] + batch["n"]})

    step = compiled_by(mode, step)
    for _ in range(20):
        torch.compiler.cudagraph_mark_step_begin()
        step()
    assert rb[:]["sum"].tolist() == [10 * n for n in range(8)]


@pytest.mark.parametrize("schedule", [contextlib.nullcontext, worst_schedule])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_samples_in_one_graph_follow_its_writes_and_keep_their_own_tensors(mode, schedule):
    rb = ReplayBuffer(1, device="cuda")

    def step(n):
        batches = []
        for offset in range(3):
            rb.add({"a": n + offset, "b": -n - offset})
            batches.append(rb.sample(1))
        return torch.cat([batch[key] * 2 for batch in batches for key in "ab"])

    step = compiled_by(mode, step)
    with schedule():
        for n in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            expected = [2 * sign * (n + offset) for offset in range(3) for sign in (1, -1)]
            assert step(torch.tensor(float(n), device="cuda")).tolist() == expected


@each_compiler
def test_rows_made_on_the_gpu_are_written_with_their_priorities(mode):
    rb = ReplayBuffer(40, sampler=Prioritized(alpha=1, eps=0), device="cuda")

    def step(n):
        rb.extend({"n": n * 2}, priority=n % 2)
        batch, info = rb.sample(64, return_info=True)
        rb.update_priority(info, batch["n"] * 0 + 1)
        return batch["n"] % 4

    step = compiled_by(mode, step)
    for first in range(0, 40, 4):
        torch.compiler.cudagraph_mark_step_begin()
        assert step(torch.arange(first, first + 4.0, device="cuda")).unique().tolist() == [2]
    assert rb[:]["n"].tolist() == list(range(0, 80, 2))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_text_stays_on_the_host_and_ragged_values_move(make, prefetch):
    schema = {"n": Field((), "int64"), "task": Text(8), "tokens": Ragged(3, "int32", pad=-1)}
    rb = make(4, schema=schema, device="cuda", prefetch=prefetch)
    n = torch.arange(4, device="cuda")
    rb.extend({"n": n, "task": list("abcd"), "tokens": [n[:length] for length in range(4)]})
    batch = rb.sample(20)
    drawn = batch["n"].tolist()
    assert batch["task"] == ["abcd"[i] for i in drawn]
    assert batch["tokens"]["values"].is_cuda and batch["tokens"]["length"].tolist() == drawn
    assert batch["tokens"]["values"].tolist() == [[*range(i), -1, -1, -1][:3] for i in drawn]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_hindsight_rewards_reach_the_gpu(make, prefetch):
    window = Hindsight("goal", "t", lambda t, goal: t - goal, strategy="final", ratio=1)
    rb = make(9, layout="time", window=window, device="cuda", prefetch=prefetch)
    t = torch.arange(9.0, device="cuda")
    rb.extend({"t": t, "goal": t * 0, "reward": t * 0, "done": t == 8})
    for _ in range(5):
        batch = rb.sample(50)
        assert batch["reward"].is_cuda and torch.equal(batch["reward"], batch["t"] - 8)


@each_compiler
def test_a_mix_of_a_table_and_shards_is_sampled_and_updated_on_the_gpu(serve, mode):
    servers = [serve(capacity=4, alpha=1, **OPEN_PORT) for _ in range(2)]
    own = ReplayBuffer(4, device="cuda")
    for number, rb in enumerate([own, *(connect(server.address) for server in servers)]):
        rb.extend({"n": torch.arange(4.0) + 4 * number, "twice": torch.zeros(4)})
    shards = connect([s.tcp_address for s in servers], sampler=Prioritized(), device="cuda")
    mix = Mix({own: 1, shards: 3})

    def step():
        batch, info = mix.sample(400, return_info=True)
        mix.update(info, {"twice": batch["n"] * 2})
        mix.update_priority(info, batch["n"])
        return (batch["n"] >= 4) == info["source"]

    step = compiled_by(mode, step)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert step().all()
    assert own[:]["twice"].tolist() + shards[:]["twice"].tolist() == list(range(0, 24, 2))


def test_stable_baselines3_learns_on_the_gpu():
    from stable_baselines3 import SAC

    from rbclient.integrations import sb3

    options = {"replay_buffer_class": sb3.ReplayBuffer, "learning_starts": 10, "device": "cuda"}
    buffer = SAC("MlpPolicy", "Pendulum-v1", **options).learn(30).replay_buffer
    assert buffer.size() == 30 and buffer.sample(4).observations.is_cuda


def test_a_torchrl_storage_on_the_gpu_gives_batches_there():
    from torchrl.data import LazyTensorStorage

    from rbclient.integrations.torchrl import TensorDictPrioritizedReplayBuffer
    from torchrl_peer import steps

    storage = LazyTensorStorage(20, device="cuda")
    rb = TensorDictPrioritizedReplayBuffer(storage=storage, alpha=1, beta=1, eps=0)
    rb.extend(steps(0, 20).cuda())
    batch = rb.sample(2000)
    assert batch.device.type == "cuda" and batch["obs"].is_cuda
    rb.update_tensordict_priority(batch.set("td_error", (batch["index"] == 7).float()))
    assert rb.sample(50)["index"].unique().tolist() == [7]
