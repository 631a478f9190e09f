"""Snapshots and state_dicts go both ways between resident tables and those in host memory."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import ROOT
from rbclient import ArgumentError, Empty, Prioritized, ReplayBuffer, Slice, WithoutReplacement
from resident_cases import SAMPLERS, WINDOWS, resident, step, steps


def contents(rb):
    """Each row's priority, and the slices that may be drawn."""
    rows = rb[:]["t"].tolist() if len(rb) else []
    priorities = rb.get_priority(np.arange(len(rows))).tolist() if rows else []
    found = [dict(zip(rows, np.round(priorities, 3), strict=True))]
    for pad in None, "short", "tail":
        view = rb.view(sampler=WithoutReplacement(), window=Slice(3, pad=pad))
        with contextlib.suppress(Empty):
            batch, _ = view.sample(max(len(rows), 1)), view.check()
            found.append((pad, batch["t"].unique(dim=0).tolist()))
    return found


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.booleans(),
    st.integers(1, 3),
    st.tuples(st.integers(3, 30), st.integers(3, 30)),
    st.lists(st.integers(0, 999), min_size=1, max_size=8),
    st.sampled_from([1, 0.5]),
)
def test_a_load_gives_what_it_gives_between_host_tables(
    tmp_path_factory, together, envs, capacities, seeds, alpha
):
    def table(capacity, alpha, resident):
        sampler = Prioritized(alpha, eps=0)
        return ReplayBuffer(capacity, layout="env_time", sampler=sampler, resident=resident)

    sources, written = [table(capacities[0], 1, kind) for kind in (False, True)[: 1 + together]], 1
    for seed in seeds:
        random = np.random.default_rng(seed)
        named = None if together else random.permutation(3)[: 1 + seed % 3]
        shape = envs if together else len(named), 1 + seed % 4
        t = written + np.arange(np.prod(shape)).reshape(shape)
        rows, written = {"t": t, "done": random.random(shape) < 0.2}, t.max() + 1
        for rb in sources:
            rb.extend(rows, streams=named, priority=t % 4 + 1)
            if seed % 5 == 0:
                rb.new_stream([0])
    results = []
    for source in sources:
        source.dumps(folder := tmp_path_factory.mktemp("snapshot") / "s")
        for kind in False, True:
            (rb := table(capacities[1], alpha, kind)).loads(folder)
            results.append((contents(rb), rb.write_count))
            (again := table(capacities[1], alpha, False)).load_state_dict(rb.state_dict())
            results.append((contents(again), again.write_count))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_state_dict_resumes_bit_for_bit(sampler, window):
    rb, resumed = resident(30, sampler, window), resident(30, sampler, window, seed=9)
    for t in range(5):
        step(rb, steps(t))
    resumed.load_state_dict(rb.state_dict())
    for t in range(5, 9):
        torch.testing.assert_close(step(resumed, steps(t)), step(rb, steps(t)), rtol=0, atol=0)


@pytest.mark.parametrize(("saver", "loader"), [(False, True), (True, False), (True, True)])
def test_streams_go_on_after_a_state_dict_but_not_after_a_snapshot(tmp_path, saver, loader):
    def table(kind):
        return ReplayBuffer(9, layout="env", window=Slice(2, end_key=None), resident=kind, seed=0)

    rb, resumed, loaded = table(saver), table(loader), table(loader)
    rb.add(torch.tensor([0, 10])), rb.dumps(tmp_path / "s")
    resumed.load_state_dict(rb.state_dict()), loaded.loads(tmp_path / "s")
    for own, firsts in (resumed, [0, 1, 10, 11]), (loaded, [1, 11]):
        own.add(torch.tensor([1, 11])), own.add(torch.tensor([2, 12]))
        assert own.sample(99).unique(dim=0).tolist() == [[t, t + 1] for t in firsts]


def test_rows_of_other_envs_are_refused_before_any_change(tmp_path):
    other, rb = ReplayBuffer(40, layout="time"), resident(40)
    other.extend({key: value[0] for key, value in steps(5).items()}), other.dumps(tmp_path / "s")
    rb.extend(steps(0))
    with pytest.raises(ArgumentError, match="into a new table"):
        rb.loads(tmp_path / "s")
    assert rb[:]["obs"].max() == 7


def test_a_released_snapshot_loads():
    both = [ReplayBuffer(100, resident=kind) for kind in (False, True)]
    for rb in both:
        rb.loads(ROOT / "tests/fixtures/format-1/snapshot")
    assert len(both[0]) > 0
    torch.testing.assert_close(both[0][:], both[1][:], rtol=0, atol=0)


def test_rows_that_follow_no_other_do_not_fix_the_number_of_envs():
    host, rb = (ReplayBuffer(20, layout="env", resident=kind) for kind in (False, True))
    for _ in range(2):
        host.add(torch.arange(3)), host.new_stream()
    rb.load_state_dict(host.state_dict())
    rb.add(torch.arange(3) + 10), rb.add(torch.arange(3) + 20)
    slices = rb.view(window=Slice(2, end_key=None)).sample(99)
    assert slices.unique(dim=0).tolist() == [[10, 20], [11, 21], [12, 22]]
