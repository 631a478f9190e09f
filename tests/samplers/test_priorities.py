"""Prioritized sampling follows TorchRL's maths, in one tree that every process shares."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import FORK, assert_distribution, folder_of, in_fork
from rbclient import ArgumentError, Empty, NoSuchRow, Prioritized, ReplayBuffer, connect
from tables import assert_tree_exact, tree_of

RESIDENT = partial(ReplayBuffer, resident=True)
EITHER = pytest.mark.parametrize("kind", [ReplayBuffer, RESIDENT], ids=["host", "resident"])


def filled(make, priorities, capacity=None, alpha=1, beta=1, eps=0):
    rb = make(capacity or len(priorities), sampler=Prioritized(alpha, beta, eps), seed=0)
    rb.extend(torch.arange(len(priorities)), priority=priorities)
    return rb


def weights_by_row(rb, count=2000):
    batch, info = rb.sample(count, return_info=True)
    return dict(zip(batch.tolist(), info["priority_weight"].tolist(), strict=True))


@pytest.mark.parametrize(("alpha", "eps"), [(1, 0), (0.6, 1e-8), (0.5, 0.5), (2, 0)])
@pytest.mark.parametrize("rows", [1, 8, 9, 65, 600, 1100])
@EITHER
def test_draws_and_weights_follow_the_masses(kind, rows, alpha, eps):
    priorities = np.random.default_rng(rows).uniform(0.5, 3, rows)
    rb = filled(kind, priorities, rows + 3, alpha, 0.4, eps)
    masses = (priorities + eps) ** alpha
    batch, info = rb.sample(200_000, return_info=True)
    assert_distribution(batch, dict(enumerate(masses)))
    weights = info["priority_weight"]
    assert (weights.dtype, weights.shape) == (torch.float32, (200_000,))
    assert np.allclose(weights, (masses[batch] / masses.min()) ** -0.4, rtol=1e-5)


@pytest.mark.parametrize("alpha", [1e-3, 0.1, 0.5, 0.6, 1.5, 7])
def test_masses_are_powers_to_a_floats_precision(tmp_path, alpha):
    reach = min(87 / alpha, 700)
    priorities = np.exp(np.random.default_rng(0).uniform(-reach, reach, 5000))
    priorities[:5] = 0, 1, 4, 5e-324, 1e-310
    rb = ReplayBuffer(5000, path=tmp_path, sampler=Prioritized(alpha, 0.4, 0))
    rb.extend(np.arange(5000), priority=priorities)
    wanted = np.maximum(priorities**alpha, np.finfo(np.float32).tiny * (priorities > 0))
    np.testing.assert_array_max_ulp(tree_of(tmp_path).masses, wanted.astype(np.float32), 1)
    assert tree_of(tmp_path).masses[:2].tolist() == [0, 1]
    assert_tree_exact(tmp_path)


@EITHER
def test_draws_within_a_batch_are_independent(kind):
    rb = filled(kind, [1.0, 1.0])
    pairs = [int(a * 2 + b) for a, b in (rb.sample(2) for _ in range(4000))]
    assert_distribution(pairs, dict.fromkeys(range(4), 1))


@pytest.mark.parametrize("excess", [0, 1e-16, 0.5, 1e6])
def test_a_draw_at_or_beyond_the_total_still_gives_a_stored_row(tmp_path, excess):
    rb = filled(lambda *a, **k: ReplayBuffer(*a, path=tmp_path, **k), [0.1, 0.2, 0.3], capacity=8)
    tree_of(tmp_path).sums[-1][0] += excess
    assert weights_by_row(rb) == pytest.approx({0: 1, 1: 1 / 2, 2: 1 / 3})
    assert_distribution(rb.sample(20_000), {0: 1, 1: 2, 2: 3})


def test_a_parent_that_lags_behind_its_leaves_skews_no_draw(tmp_path):
    rb = filled(lambda *a, **k: ReplayBuffer(*a, path=tmp_path, **k), [10.0] * 640)
    tree_of(tmp_path).masses[:16] = 1  # As a writer leaves them if it is stopped just here.
    assert_distribution(
        torch.cat([rb.sample(500) for _ in range(200)]),
        {i: 1 if i < 16 else 10 for i in range(640)},
    )


@pytest.mark.resident
def test_a_new_row_gets_the_largest_priority_given_so_far(make):
    rb = make(8, sampler=Prioritized(1, 1, 0), seed=0)
    rb.add(0)
    rb.add(1, priority=0.25)
    rb.add(2)
    rb.update_priority([1], [4.0])
    rb.update_priority([1], [0.5])
    rb.add(3)
    assert weights_by_row(rb) == {0: 0.25, 1: 0.5, 2: 1, 3: 1 / 16}


@pytest.mark.resident
def test_an_update_for_a_replaced_row_is_dropped_and_counted(make):
    rb = make(2, sampler=Prioritized(1, 1, 0), seed=0)
    _, info = rb.add(0, return_info=True)
    rb.extend([1, 2])
    rb.update_priority(info, 100)
    assert (weights_by_row(rb), rb.stale_updates) == ({1: 1, 2: 1}, 1)
    rb.update_priority(info["index"], 4)  # Bare slots get no such check.
    assert (weights_by_row(rb), rb.stale_updates) == ({1: 1, 2: 0.25}, 1)


@EITHER
def test_of_duplicates_the_last_wins(kind):
    rb = filled(kind, [1.0, 1.0])
    rb.update_priority(torch.tensor([0, 0, 0]), torch.tensor([8.0, 1.0, 2.0]))
    assert weights_by_row(rb) == {0: 0.5, 1: 1}


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e300])
@EITHER
def test_a_bad_priority_is_refused_whole(kind, bad):
    rb = filled(kind, [2.0, 2.0, 2.0])
    for priority in ([1, bad, 1], torch.tensor([1, bad, 1], dtype=torch.float64)):
        with pytest.raises(ArgumentError, match="finite"):
            rb.update_priority(torch.arange(3), priority), rb.check()
        with pytest.raises(ArgumentError, match="finite"):
            rb.extend(torch.arange(3), priority=priority), rb.check()
    assert (weights_by_row(rb), rb.cursor) == ({0: 1, 1: 1, 2: 1}, 3)
    fresh = ReplayBuffer(3, sampler=Prioritized(1))
    with pytest.raises(ArgumentError, match="finite"):
        fresh.add(1, priority=bad)
    assert fresh.schema is None


@EITHER
def test_bad_targets_are_refused_whole(kind):
    rb = filled(kind, [1.0, 1.0], capacity=4)
    for targets in ([0, 2], [0, -1], {"row_id": torch.tensor([0, 99])}):
        with pytest.raises(NoSuchRow):
            rb.update_priority(targets, [5.0, 5.0]), rb.check()
    for targets, priority in [
        ([0, 1], [1.0] * 3),
        ([0, 1], torch.ones(2, 2)),
        ([0.0], [1.0]),
        ([0], None),
        (None, [1.0]),
        ({"index": [0]}, [1.0]),
    ]:
        with pytest.raises(ArgumentError):
            rb.update_priority(targets, priority), rb.check()
    assert weights_by_row(rb) == {0: 1, 1: 1}


@pytest.mark.resident
def test_rows_of_priority_zero_are_never_drawn(make):
    rb = filled(make, [0, 1, 0, 1])
    assert weights_by_row(rb) == {1: 1, 3: 1}
    rb.update_priority([1, 3], [0, 0])
    with pytest.raises(Empty, match="priority 0"):
        rb.sample(1), rb.check()


@EITHER
def test_alpha_zero_is_uniform(kind):
    rb = filled(kind, [0, 1, 1000], alpha=0)
    assert_distribution(rb.sample(9000), {0: 1, 1: 1, 2: 1})
    assert set(weights_by_row(rb).values()) == {1}


@pytest.mark.parametrize(
    "priority",
    [
        torch.tensor([1.0, 4.0], requires_grad=True) * 1,
        torch.tensor([[1.0], [4.0]]),
        torch.tensor([1, 4], dtype=torch.bfloat16),
        torch.tensor([1.0, 0.0, 4.0])[::2],
        np.array([1, 4]),
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU")),
    ],
)
@EITHER
def test_priorities_come_in_many_forms(kind, priority):
    rb = filled(kind, [1.0, 1.0])
    if isinstance(priority, str):
        priority = torch.tensor([1.0, 4.0], device="cuda")
    rb.update_priority(torch.arange(2), priority)
    assert weights_by_row(rb) == {0: 1, 1: 0.25}


def test_processes_share_one_tree(serve):
    address = serve(capacity=100, alpha=1).address
    for first in (0, 5):
        in_fork(lambda first=first: connect(address, output="numpy").extend(np.arange(5) + first))
    assert in_fork(lambda: connect(address).update_priority([7], [1000])) == "None"
    rb = connect(address, sampler=Prioritized(), seed=0)
    assert len(rb) == 10
    assert_distribution(rb.sample(100_000), {**dict.fromkeys(range(10), 1), 7: 1000})


def test_a_handle_must_agree_with_its_table(serve):
    with pytest.raises(ArgumentError, match=r"alpha=0\.7, but the table has alpha=0\.5"):
        connect(serve(capacity=4, alpha=0.5).address, sampler=Prioritized(0.7))
    with pytest.raises(ArgumentError, match="--alpha"):
        connect(serve(capacity=4).address, sampler=Prioritized())
    rb = ReplayBuffer(4)
    for _ in range(2):
        with pytest.raises(ArgumentError, match="keeps no priorities"):
            rb.add(1, priority=1.0)
        rb.add(1)
    with pytest.raises(ArgumentError, match="keeps no priorities"):
        rb.update_priority([0], [1.0])


def test_priorities_survive_a_resume(tmp_path):
    filled(lambda *a, **k: ReplayBuffer(*a, path=tmp_path, **k), [1, 2]).close()
    rb = ReplayBuffer(2, path=tmp_path, sampler=Prioritized(beta=1), seed=0)
    assert weights_by_row(rb) == {0: 1, 1: 0.5}


PRIORITY = st.sampled_from([0.0, 0.5, 1.0, 2.0, 7.0])
ACTION = (
    st.tuples(st.just("write"), st.integers(1, 100), st.none() | PRIORITY)
    | st.tuples(st.just("update"), st.lists(st.tuples(st.integers(0, 999), PRIORITY), max_size=9))
    | st.tuples(st.just("clear"))
)


@EITHER
@settings(max_examples=60)
@given(st.integers(1, 80), st.lists(ACTION, max_size=10))
def test_the_tree_behaves_as_a_dict_of_priorities_does(tmp_path_factory, kind, capacity, actions):
    path = None if kind is RESIDENT else tmp_path_factory.mktemp("tree")
    rb = kind(capacity, path=path, sampler=Prioritized(1, 1, 0), seed=0)
    model, ids, largest, stale = {}, [], None, 0
    for action, *arguments in actions:
        if action == "clear":
            rb.clear()
            model, largest = {}, None
        elif action == "write":
            count, given = arguments
            new = rb.extend(np.zeros(count), priority=given, return_info=True)[1]["row_id"].tolist()
            priority = (1 if largest is None else largest) if given is None else given
            model = dict([*model.items(), *((row, priority) for row in new)][-capacity:])
            ids += new
            largest = largest if given is None else max(largest or 0, given)
        elif ids:
            pairs = [(ids[pick % len(ids)], priority) for pick, priority in arguments[0]]
            rb.update_priority({"row_id": [row for row, _ in pairs]}, [p for _, p in pairs])
            for row, priority in pairs:
                stale += row not in model
                if row in model:
                    model[row], largest = priority, max(largest or 0, priority)
        assert rb.stale_updates == stale
        if model:
            assert rb.get_priority({"row_id": list(model)}).tolist() == list(model.values())
        if ids and path:
            assert assert_tree_exact(path) == sum(model.values())
        if any(model.values()):
            _, info = rb.sample(50, return_info=True)
            least = min(filter(None, model.values()))
            assert np.allclose(
                info["priority_weight"], [least / model[i] for i in info["row_id"].tolist()]
            )


def test_totals_are_exact_after_racing_writes_and_updates(serve):
    server = serve(capacity=600, alpha=1)
    rb = connect(server.address, sampler=Prioritized(), output="numpy")
    rb.extend(np.zeros(600))
    barrier = FORK.Barrier(3, timeout=60)

    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(300):
            barrier.wait()
            for _ in range(5):
                rb.update_priority(random.integers(0, 600, 40), random.random(40))
                rb.extend(np.zeros(3), priority=random.random(3))
            barrier.wait()

    workers = [FORK.Process(target=work, args=(seed,)) for seed in range(2)]
    for worker in workers:
        worker.start()
    for _ in range(300):
        barrier.wait()
        barrier.wait()
        assert_tree_exact(folder_of(server) / "tables/replay")
    for worker in workers:
        worker.join()
