"""Any sampler goes with any window, in every mode, in one graph."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rbclient import NStep, Prioritized, ReplayBuffer, Slice, Uniform, WithoutReplacement

SAMPLERS = {"uniform": Uniform, "prioritized": Prioritized, "passes": WithoutReplacement}
WINDOWS = {"row": None, "slice": Slice(3), "padded": Slice(9, pad="tail"), "n-step": NStep(3)}


def check(compiler, make, sampler, window, backend):
    def step(rb, rows, envs):
        rb.extend(rows, streams=envs, priority=rows["reward"] if sampler is Prioritized else None)
        batch, info = rb.sample(5, return_info=True)
        if sampler is Prioritized:
            rb.update_priority(info, batch["reward"] * 2, reduce="mean")
        return batch, info

    options = {"window": window, "layout": "env_time", "seed": 3}
    rb, twin = (kind(40, sampler=sampler(), **options) for kind in (make, ReplayBuffer))
    compiled = compiler(step, backend)
    for i in range(12):
        reward = torch.rand(2, 4)
        done = torch.arange(8).reshape(2, 4) % 4 == (3 if i % 2 else -1)
        arguments = (
            {"reward": reward, "next_obs": reward + i, "done": done},
            torch.tensor([i % 3, 7]),
        )
        got, expected = compiled(rb, *arguments), step(twin, *arguments)
        assert got[1].keys() == expected[1].keys()
        for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=0)
        if sampler is Prioritized:
            rb.sampler.beta = twin.sampler.beta = i / 12
    assert (compiler.graphs, compiler.breaks) == (1, 0)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.wide
@pytest.mark.mirror
def test_every_combination_equals_eager(compiler, make, sampler, window):
    check(compiler, make, SAMPLERS[sampler], WINDOWS[window], "aot_eager")


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.slow
def test_under_inductor(compiler, window):
    check(compiler, ReplayBuffer, Prioritized, WINDOWS[window], "inductor")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_an_update_from_a_loss_is_kept_beside_its_backward_pass(compiler, backend):
    rb = ReplayBuffer(2, sampler=Prioritized(1, 1, 0), seed=0)
    rb.extend(torch.tensor([1.0, 4.0]))
    weight = torch.ones((), requires_grad=True)

    def loss():
        batch, info = rb.sample(64, return_info=True)
        errors = batch * weight
        rb.update_priority(info, errors[:, None])
        return (errors * info["priority_weight"]).mean()

    loss = compiler(loss, backend)
    loss().backward()
    assert 1 < weight.grad < 4
    assert loss() == 1  # Each weight now undoes its row's error.
    rb.sampler.beta = 0
    assert loss() > 1
    assert compiler.graphs == 1
