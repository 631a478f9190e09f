"""A resident table's calls compile to plain tensor operations."""

import pytest
import torch
from tensordict import TensorDict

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
    with pytest.raises(ArgumentError, match="do not divide a batch of 3"):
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
