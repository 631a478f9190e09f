"""A resident table's calls compile to plain tensor operations."""

from contextlib import nullcontext

import pytest
import torch
from tensordict import TensorDict
from torch.utils.checkpoint import checkpoint

from rbclient import ArgumentError, Closed, Empty, Field, Finished, Mix, ReplayBuffer, SchemaError
from resident_cases import SAMPLERS, WINDOWS, resident, step, steps


def check(compiler, sampler, window, backend):
    rb, twin = resident(40, sampler, window), resident(40, sampler, window)
    compiled = compiler(step, backend)
    for t in range(12):
        torch.testing.assert_close(compiled(rb, steps(t)), step(twin, steps(t)))
        for own in rb, twin:
            if sampler == "prioritized":
                own.sampler.beta = t / 12
            if t == 8:
                own.clear()
    torch.testing.assert_close(rb[:], twin[:])
    assert (compiler.graphs, compiler.breaks) == (1, 0)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.wide
def test_every_combination_equals_eager(compiler, sampler, window):
    check(compiler, sampler, window, "aot_eager")


@pytest.mark.parametrize(
    ("sampler", "window"),
    [("uniform", "n-step"), ("prioritized", "short"), ("passes", "tail"), ("recent", "slice")],
)
@pytest.mark.long
def test_under_inductor(compiler, sampler, window):
    check(compiler, sampler, window, "inductor")


@pytest.mark.long
def test_inductor_changes_the_table_in_place(compiler):
    """A copy of a column, or of anything else with an item for each row, would take a megabyte."""
    rb, compiled = resident(1_000_000, "prioritized", "n-step"), compiler(step, "inductor")
    compiled(rb, steps(0))
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(rb, steps(1))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000
    assert not any("rbserver" in event.name for event in profile.events())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_gradients_are_of_the_batch_whatever_is_written_before_the_backward_pass(compiler, backend):
    def loss(rb, weight, rows):
        rb.extend(rows)
        batch, info = rb.sample(16, return_info=True)
        errors = (batch["obs"] * weight - batch["reward"]).sin()
        rb.update_priority(info, errors.abs())
        rb.update(info, {"obs": batch["obs"] + 1})
        return (errors * info["priority_weight"]).sum()

    def gradient(function):
        rb, weight = resident(8, "prioritized"), torch.ones((), requires_grad=True)
        total = function(rb, weight, steps(0)) + function(rb, weight, steps(1))
        rb.extend(steps(2))
        return torch.autograd.grad(total, weight)

    torch.testing.assert_close(gradient(compiler(loss, backend)), gradient(loss))


def test_it_compiles_on_a_device_that_has_no_values(compiler):
    rb = resident(40, "prioritized", "n-step", device="meta")
    assert compiler(step, "eager")(rb, steps(0, "meta"))[0]["obs"].is_meta


def test_sizes_and_numbers_turn_dynamic_once(compiler):
    rb, twin = (ReplayBuffer(50, resident=True, seed=0) for _ in "ab")

    def call(rb, rows, number, count):
        rb.extend(TensorDict(x=rows, batch_size=len(rows)))
        rb.add({"x": number})
        batch, info = rb.sample(count, return_info=True)
        return batch["x"], rb.get(info["row_id"])[0]["x"], rb.length

    compiled = compiler(call, "eager")
    for n in range(2, 14):
        given = torch.arange(float(n)), n + 0.5, n + 1
        torch.testing.assert_close(compiled(rb, *given), call(twin, *given))
    assert compiler.graphs == 2


def test_errors_keep_their_types(compiler):
    rb = ReplayBuffer(8, resident=True, schema={"x": Field((), "int64")})
    write, sample = compiler(rb.extend, "eager"), compiler(lambda: rb.sample(2), "eager")
    sample()
    with pytest.raises(Empty):
        rb.check()
    with pytest.raises(SchemaError, match="'y'"):
        write({"y": torch.ones(2)})
    write({"x": torch.ones(2)}), write({"x": torch.ones(2) / 2})
    with pytest.raises(SchemaError, match="cannot keep"):
        rb.check()
    assert len(rb) == 2
    with pytest.raises(ArgumentError, match="do not divide the batch"):
        mix = Mix({rb: 1, rb.view(): 1})
        compiler(lambda: mix.sample(3), "eager")()
    rb.finish()
    with pytest.raises(Finished):
        write({"x": torch.ones(2)})
    rb.close()
    with pytest.raises(Closed):
        sample()


def test_buffers_whose_fields_differ_in_order_do_not_share_a_graph(compiler):
    write = compiler(lambda rb: rb.add({"a": torch.zeros(()), "b": torch.ones(())}), "eager")
    for keys in "ab", "ba":
        rb = ReplayBuffer(4, resident=True, schema=dict.fromkeys(keys, Field()))
        write(rb)
        assert rb[0] == {"a": 0, "b": 1}


def test_a_graph_is_not_used_for_a_table_of_other_envs(compiler):
    write = compiler(lambda rb, rows: rb.extend(rows), "eager")
    for envs in 2, 4, 8:
        rb = ReplayBuffer(99, resident=True, layout="env_time")
        rb.extend(torch.zeros(envs, 3))
        with pytest.raises(ArgumentError, match="8 envs") if envs == 8 else nullcontext():
            write(rb, torch.zeros(min(envs, 4), 3))


@pytest.mark.slow
def test_episodes_and_batches_of_any_size_share_a_graph(compiler):
    rb = resident(5000, "prioritized", "slice", layout="time")

    def call(rows, count):
        rb.extend(rows)
        rb.update_priority(rb.sample(count, return_info=True)[1], 2.0)

    compiled = compiler(call, "eager")
    for n in 20, 2, 3, 60, 500, 1600, 6000, 5:
        compiled({"done": torch.arange(n) == n - 1}, 2 * n)
    rb.check()
    assert compiler.graphs == 2


def test_what_would_repeat_or_lose_a_call_is_refused(compiler):
    rb, weight = ReplayBuffer(9, resident=True), torch.ones(4, requires_grad=True)
    rb.extend(torch.arange(4.0))

    class Writer(torch.nn.Module):
        def forward(self, rows):
            return rb.extend(rows)

    def loss(weight):
        return rb.sample(4) * weight

    with pytest.raises(ArgumentError, match="export"):
        torch.export.export(Writer(), (torch.ones(4),))
    with pytest.raises(ArgumentError, match="checkpoint"):
        compiler(lambda weight: checkpoint(loss, weight, use_reentrant=False))(weight)
    budget = torch._functorch.config.patch(activation_memory_budget=0.5)
    with budget, pytest.raises(ArgumentError, match="budget"):
        compiler(loss)(weight)
    assert len(rb) == 4


@pytest.mark.slow
def test_every_tensor_that_a_graph_changes_has_a_static_address(compiler):
    """Or else `reduce-overhead` would make no CUDA graph."""
    from torch._dynamo.backends.common import aot_autograd

    found = []

    def look(graph, _):
        about = torch._guards.TracingContext.get().fw_metadata
        found.extend([set(about.mutated_graph_handled_indices), set(about.static_input_indices)])
        return graph

    backend = aot_autograd(fw_compiler=look, keep_inference_input_mutations=True)
    compiler(step, backend)(resident(40, "prioritized", "short"), steps(0))
    assert set() < found[0] <= found[1]
