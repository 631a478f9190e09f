"""TorchRL's other parts and options, and what its programs do to a buffer's insides."""

import collections
import copy
import multiprocessing
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, tensorclass
from torchrl import data as theirs
from torchrl.data.replay_buffers import scheduler
from torchrl.envs import transforms

import rbclient
from helpers import OPEN_PORT, ROOT, python
from rbclient import ArgumentError, Empty, NoSuchRow, SchemaError, connect
from rbclient.integrations import torchrl as ours
from rbclient.integrations.torchrl import _building, _housing, _trees
from rbclient.integrations.torchrl._versions import WEIGHT_KEY
from torchrl_peer import LAZY, assert_same, by_row, pair, seeded, since, steps, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Pair = collections.namedtuple("Pair", "left right")


@tensorclass
class Step:
    obs: torch.Tensor
    reward: torch.Tensor


class Highest(theirs.RandomSampler):
    def sample(self, storage, batch_size):
        return storage[:]["t"].topk(batch_size).indices, {}


def filled(size=10, rows=6, **options):
    rb = ours.TensorDictReplayBuffer(storage=LAZY[0](size), **options)
    rb.extend(steps(0, rows))
    return rb


def test_they_are_torchrls_classes_around_the_objects_that_they_were_given():
    for name in ours.__all__:
        assert issubclass(getattr(ours, name), getattr(theirs, name))
    parts = LAZY[0](8), theirs.PrioritizedSampler(8, 1, 1), theirs.TensorDictRoundRobinWriter()
    rb = ours.TensorDictReplayBuffer(storage=parts[0], sampler=parts[1], writer=parts[2])
    rb.extend(steps(0, 3))
    assert (rb.storage, rb.sampler, rb.writer) == parts and isinstance(parts[0], LAZY[0])
    assert (len(parts[0]), parts[1]._sum_tree.query(0, 3), parts[2]._cursor) == (3, 3, 3)
    assert (rb.accelerated, rb.accelerated.reason, repr(rb.accelerated)) == (True, None, "True")


@pytest.mark.parametrize(
    ("options", "reason", "on_table"),
    [
        (lambda: {"sampler": Highest()}, "sampler is a Highest", True),
        (lambda: {"dim_extend": 1}, "dim_extend", True),
        (lambda: {"storage": theirs.ListStorage()}, "max_size", False),
        (
            lambda: {"storage": theirs.ListStorage(9), "collate_fn": torch.stack},
            "collate_fn",
            False,
        ),
        (lambda: {"storage": theirs.LazyStackStorage(9)}, "LazyStackStorage", False),
        (lambda: {"storage": LAZY[0](8, ndim=3)}, "ndim=3", False),
        (
            lambda: {"sampler": ours.PrioritizedSampler(8, 1, 1, max_priority_within_buffer=True)},
            "max_priority_within_buffer",
            True,
        ),
    ],
)
def test_torchrls_own_code_runs_where_we_have_none_and_the_buffer_says_why(
    options, reason, on_table
):
    buffers = [side.ReplayBuffer(**{"storage": LAZY[0](8)} | options()) for side in (ours, theirs)]
    assert not buffers[0].accelerated and reason in buffers[0].accelerated.reason
    for rb in buffers:
        rb.extend(
            steps(0, 8).reshape(2, 2, 2) if reason in ("ndim=3", "dim_extend") else steps(0, 5)
        )
    batches = [(np.random.seed(0), *seeded([rb], lambda rb: rb.sample(2)))[1] for rb in buffers]
    assert torch.equal(batches[0]["t"], batches[1]["t"])
    assert hasattr(buffers[0], "buffer") == on_table


def test_a_sampler_that_scans_a_large_table_gets_columns_back():
    rb = filled(5000, 5000, sampler=Highest())
    held = rb.storage._storage
    assert rb.sample(2)["t"].tolist() == [4999, 4998] and "columns" in rb.accelerated.reason
    rb.extend(steps(6000, 1))
    assert held["t"].is_contiguous() and held["t"][0] == rb.sample(1)["t"] == 6000


@pytest.mark.parametrize("storage", LAZY)
def test_no_write_through_the_storages_tensors_vanishes(storage):
    buffers = rb, peer = pair(storage=storage, size=6)
    write(buffers, 0, 6)
    for each in buffers:
        each["obs"][:] = 7
        each[:]["obs"].mul_(2)
        each.storage._storage["t"][1] = -1
        each[2]["next"]["reward"].add_(1)
    assert_same(*seeded(buffers, lambda rb: rb.sample(50)))
    if storage is LAZY[0]:  # The other's are locked.
        for each in buffers:
            each.storage._storage["t"] = torch.arange(6.0)
            each["value"] = torch.ones(6, 2)
        assert_same(*seeded(buffers, lambda rb: rb.sample(50)))
    assert rb.accelerated and rb.buffer[:]["obs"].unique() == 14
    assert_same(rb[:], peer[:])


@pytest.mark.parametrize("tcp", [False, True])
def test_a_served_tables_rows_are_written_back_or_refuse_a_change(serve, tcp):
    server = serve(capacity=10, **OPEN_PORT)
    rb = filled(address=server.tcp_address if tcp else server.address)
    held = rb["next", "obs"]
    rb["next", "obs"] *= 2
    rb[:]["next", "reward"][1:].zero_()
    held[1] = -1  # It is older than the doubling, which it undoes for no other row.
    assert rb["next", "obs"].flatten().tolist() == [2, -1, 6, 8, 10, 12]
    assert not connect(server.address)[:]["next", "reward"].any()
    with pytest.raises(ArgumentError, match="a copy"):
        torch.ones(10, 1, out=rb.storage._storage["obs"])
    assert type(rb["obs"] + 1) is type(pickle.loads(pickle.dumps(rb["obs"]))) is torch.Tensor
    rb["obs"] = rb["obs"] * 2
    rb[1] = rb[5]
    rb.set_at_("t", 9, [0, 2])
    assert (rb["obs"].flatten().tolist(), rb["t"].tolist()) == (
        [0, 10, 4, 6, 8, 10],
        [9, 5, 9, 3, 4, 5],
    )


def test_a_served_table_takes_your_sampler_and_refuses_what_others_writes_would_fool(serve):
    address = serve(capacity=10, alpha=1).address
    rb = ours.TensorDictReplayBuffer(address=address, sampler=Highest())
    writer = filled(address=address)
    assert rb.sample(2)["t"].tolist() == [5, 4]
    for part in (
        {"sampler": type("Mine", (theirs.SliceSampler,), {})(slice_len=2)},
        {"writer": type("Mine", (theirs.RoundRobinWriter,), {})()},
        {"writer": theirs.TensorDictMaxValueWriter(rank_key="t")},
    ):
        with pytest.raises(ArgumentError, match="served table"):
            ours.TensorDictReplayBuffer(address=address, **part)
    with pytest.raises(ArgumentError, match="shared table"):
        writer.storage._len = 2
    with pytest.raises(SchemaError, match="lacks"):
        writer.extend(steps(0, 1).exclude("obs"))
    assert len(writer) == 6


@pytest.mark.parametrize("shared", [False, True])
def test_other_keys_than_the_first_writes(shared):
    rb = filled(rows=2, shared=shared)
    rb.extend(steps(2, 2).set(("next", "value"), torch.ones(2)))
    with pytest.warns(UserWarning, match="lacks"):
        rb.extend(steps(4, 1).exclude("obs"))
    assert rb.accelerated and rb["obs"].flatten().tolist() == [0, 1, 2, 3, 0]
    assert ("next", "value") not in rb[:].keys(True) if shared else rb["next", "value"].sum() == 2
    with pytest.raises(SchemaError, match="shape") as error:
        rb.extend(steps(0, 1).update({"obs": torch.ones(1, 5), "more": torch.ones(1)}))
    assert isinstance(error.value, RuntimeError) and len(rb) == 5 and "more" not in rb[:]


def test_rows_that_no_table_holds_move_to_torchrls_storage():
    rb = ours.ReplayBuffer()
    rb.extend(torch.ones(2, 3))
    assert rb.accelerated
    rb.add(torch.ones(4))
    rb.add(thing := object())
    assert not rb.accelerated and (rb[0].shape, rb[2].shape, rb[3]) == ((3,), (4,), thing)
    for schema in (None, {"task": rbclient.Text(400)}):
        rb = ours.TensorDictReplayBuffer(storage=LAZY[0](4), schema=schema, prefetch=None)
        for text in ("short", "x" * 300):
            rb.add(TensorDict(task=text))
        assert (list(rb["task"]), bool(rb.accelerated)) == (["short", "x" * 300], bool(schema))
    rb = ours.ReplayBuffer(storage=LAZY[0](4))
    with pytest.raises(SchemaError):
        rb.add(object())
    assert rb.accelerated and (len(rb), rb.write_count, rb.add(torch.ones(2))) == (0, 0, 0)


def test_containers_and_names_come_back():
    named = TensorDict({"x": torch.ones(4, 5)}, [4, 5], names=[None, "time"])
    step = Step(torch.ones(4, 2), torch.ones(4), batch_size=[4])
    for rows in (
        named,
        step,
        Pair(torch.ones(4), {"in": torch.ones(4)}),
        TensorDict({"in": step}, [4]),
    ):
        buffers = pair("ReplayBuffer")
        for rb in buffers:
            rb.extend(rows)
        their = buffers[1][:]
        for mine in (buffers[0].sample(3), buffers[0][:], copy.deepcopy(buffers[0])[1:]):
            assert (type(mine), getattr(mine, "names", 0)) == (
                type(their),
                getattr(their, "names", 0),
            )
            if isinstance(rows, TensorDict) and "in" in rows:
                assert type(mine["in"]) is Step
        assert buffers[0].accelerated


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1, max_size=5))
@pytest.mark.slow
def test_the_max_value_writer_keeps_the_same_rows_in_the_same_slots(writes):
    buffers = pair(size=4, writer=lambda: theirs.TensorDictMaxValueWriter(rank_key="score"))
    for turn, scores in enumerate(writes):
        rows = TensorDict(
            score=torch.tensor(scores),
            turn=torch.tensor([turn] * len(scores)),
            batch_size=[len(scores)],
        )
        assert torch.equal(*(rb.extend(rows.clone()) for rb in buffers))
        assert_same(*(rb[:] for rb in buffers))
        assert buffers[0].write_count == buffers[1].write_count and buffers[0].accelerated
        if turn == 2:
            buffers[0] = copy.deepcopy(buffers[0])


def test_a_filled_storage_is_accelerated_and_its_tensors_stay_its_rows():
    data = steps(0, 6).apply(torch.clone).contiguous()
    rb = ours.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=theirs.TensorStorage(data))
    rb.update_priority(torch.arange(6), torch.ones(6))
    data["obs"] -= 10
    rb.extend(steps(50, 1))
    assert rb.accelerated and data["t"][0] == 50
    assert rb.sample(200)["obs"].unique().tolist() == [-9, -8, -7, -6, -5, 50]


def test_two_buffers_on_one_storage_and_an_ensemble():
    first = filled(rows=1)
    second = ours.TensorDictReplayBuffer(
        storage=first.storage, sampler=ours.PrioritizedSampler(10, 1, 1)
    )
    first.extend(steps(1, 3))
    second.update_priority(torch.arange(4), torch.tensor([0.0, 0, 0, 9]))
    assert first.accelerated and second.sample(9)["t"].tolist() == [3] * 9
    third = filled(sampler=ours.PrioritizedSampler(10, 1, 1))
    third.update_priority(torch.arange(6), torch.tensor([0.0, 0, 0, 0, 0, 9]))
    batch = theirs.ReplayBufferEnsemble(
        filled(rows=4, sampler=ours.PrioritizedSampler(10, 1, 1)), third, sample_from_all=True
    ).sample(200)
    assert [part["t"].unique().tolist() for part in batch] == [[0, 1, 2, 3], [5]]


@since(0, 15)
def test_schedulers_and_a_checkpoints_alpha(tmp_path):
    buffers = pair("TensorDictPrioritizedReplayBuffer", alpha=0.5, beta=0.5)
    other, _ = pair("TensorDictPrioritizedReplayBuffer", alpha=1, beta=1)
    for rb in buffers:
        rb.update_priority(rb.extend(steps(0, 5)), torch.arange(1.0, 6))
    for name in ("beta", "alpha"):
        for rb in buffers:
            scheduler.LinearScheduler(rb, name, 0.9, 2).step()
        assert_same(*(by_row(rb.sample(500)) for rb in buffers))
        assert bool(buffers[0].accelerated) == (name == "beta")
    buffers[1].dumps(tmp_path)
    other.loads(tmp_path)
    assert other.accelerated and other.sampler.alpha == pytest.approx(0.7)
    assert_same(*(by_row(rb.sample(500)) for rb in (other, buffers[1])))


@pytest.mark.parametrize(
    "options", [{}, {"shared": True}, pytest.param({"prefetch": 2}, marks=since(0, 15))]
)
def test_a_checkpoint_halfway_through_a_pass(tmp_path, options):
    rb, other = (
        filled(100, 100, sampler=theirs.SamplerWithoutReplacement(), batch_size=10, **options)
        for _ in range(2)
    )
    half = [rb.sample() for _ in range(5)]
    rb.dumps(tmp_path)
    other.loads(tmp_path)
    assert sorted(torch.cat([*half, *other])["t"].tolist()) == [*range(100)]


def test_state_dicts_of_the_first_release_and_through_torch_load(tmp_path):
    rb, other = (
        pair("TensorDictPrioritizedReplayBuffer", 3, size=12, alpha=1, beta=1)[0] for _ in range(2)
    )
    rb.load_state_dict(torch.load(ROOT / "tests/fixtures/format-1/torchrl/state.pt"))
    torch.save(rb.state_dict(), tmp_path / "state.pt")
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for each in (rb, other):
        assert each["t"][0].tolist() == [4, 1, 2, 3] and each.accelerated
        weights = by_row(each.sample(2000))[WEIGHT_KEY].sort(descending=True).values
        torch.testing.assert_close(weights, 1 / torch.arange(1.0, 13))


def extend_and_report(rb, answers):
    rb.extend(steps(6, 2))
    answers.put(rb.sample(200)["t"].unique().tolist())


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("storage", LAZY)
def test_another_process_gets_a_copy_unless_the_rows_are_in_files(storage, method):
    rb, _ = pair(storage=storage, size=10)
    rb.extend(steps(0, 6))
    context = multiprocessing.get_context(method)
    answers = context.SimpleQueue()
    (child := context.Process(target=extend_and_report, args=(rb, answers))).start()
    child.join()
    assert child.exitcode == 0 and answers.get() == [*range(8)]
    assert rb["t"].tolist() == [*range(6 if storage is LAZY[0] else 8)]


@since(0, 15)
def test_sharing_shares_a_transforms_state_or_refuses():
    class Stateful(transforms.Transform):
        requires_shared_write_state = True

    rb = filled()
    rb.append_transform(Stateful())
    with pytest.raises(RuntimeError, match="write state"):
        rb.share()
    assert not rb.shared and len(rb) == 6


def test_errors_are_ours_and_torchrls():
    empty, rb = (
        ours.ReplayBuffer(storage=LAZY[0](4)),
        filled(sampler=theirs.SliceSampler(slice_len=4)),
    )
    for call, kinds in [
        (lambda: empty.sample(1), (Empty, RuntimeError)),
        (rb.sample, (ArgumentError, RuntimeError)),
        (lambda: rb.sample(5), (ArgumentError, RuntimeError)),
        (lambda: rb[6], (NoSuchRow, IndexError)),
        (lambda: rb.extend([steps(0, 1)]), (ArgumentError, ValueError)),
        (lambda: ours.ReplayBuffer(batchsize=1), (ArgumentError, TypeError)),
    ]:
        with pytest.raises(kinds[0]) as error:
            call()
        assert isinstance(error.value, kinds[1])


@since(0, 15)
def test_a_sample_may_wait_for_another_threads_rows():
    rb = filled(rows=2, sampler=theirs.SliceSampler(slice_len=4), service_backend_options={})
    with pytest.raises(Empty):
        rb.sample(4, wait=True, timeout=0.01)
    threading.Thread(target=lambda: (time.sleep(0.05), rb.extend(steps(7, 4)))).start()
    assert rb.sample(4, wait=True, timeout=30)["t"].tolist() == [7, 8, 9, 10]


@pytest.mark.parametrize("sampler", [theirs.RandomSampler, theirs.SamplerWithoutReplacement])
def test_rows_that_were_removed_are_neither_drawn_nor_read(sampler):
    rb = filled(sampler=sampler)
    rb.buffer.remove(where={"t": (1, 2)})
    assert (len(rb), rb["t"].tolist(), rb[5]["t"]) == (4, [0, 3, 4, 5], 5)
    batch = rb.sample(200)
    assert batch["index"].tolist() == batch["t"].tolist() and {*batch["t"].tolist()} == {0, 3, 4, 5}


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("sampler", ["uniform", "passes", "priorities"])
@pytest.mark.wide
@pytest.mark.slow
def test_a_storage_on_a_device_is_a_resident_table(monkeypatch, compiler, sampler, envs):
    for module in (_housing, _building):
        monkeypatch.setattr(module, "keeps_rows", lambda device: True)
    kinds = {
        "passes": theirs.SamplerWithoutReplacement,
        "priorities": lambda: ours.PrioritizedSampler(12, 1, 1),
    }
    buffers = rb, peer = pair(envs=envs, size=12, sampler=kinds.get(sampler))
    for first in range(0, 15, 3):
        write(buffers, first, 3, envs)
    rb = pickle.loads(pickle.dumps(rb))
    assert rb.accelerated and rb.buffer._handle.resident
    assert_same(rb[:], peer[:])
    assert_same(*(by_row(each.sample(500)) for each in (rb, peer)))
    step = compiler(lambda rows: (rb.extend(rows), rb.sample(4))[1])
    assert all(
        step(steps(first, 12 // (envs or 1), envs))["t"].min() >= first for first in (20, 40)
    )
    assert (compiler.graphs, compiler.breaks) == (1, 0)


@given(st.integers(1, 5000), st.randoms())
def test_the_numpy_trees(size, random):
    rng, leaves = np.random.default_rng(random.getrandbits(32)), np.zeros(size)
    sums, minima = _trees.SumTree(size), _trees.MinTree(size)
    slots = rng.integers(size, size=40)
    leaves[slots] = sums[slots] = minima[slots] = rng.integers(1, 9, 40)
    first, end = sorted(rng.integers(size + 1, size=2))
    part, masses = leaves[first:end], rng.uniform(0, leaves.sum(), 20)
    assert (sums.query(first, end), minima.query(first, end)) == (
        part.sum(),
        part[part > 0].min(initial=np.inf),
    )
    assert (
        sums.scan_lower_bound(masses).tolist() == np.searchsorted(leaves.cumsum(), masses).tolist()
    )


@pytest.mark.slow
def test_another_release_is_refused_by_its_number():
    code = """
        import torchrl
        torchrl.__version__ = "0.7.2"
        try:
            import rbclient.integrations.torchrl
        except ImportError as error:
            print(error)
    """
    assert "0.8 to 0.15, and this is 0.7.2" in python(code)


@pytest.mark.slow
@since(0, 15)
def test_the_max_value_writer_compiles_with_priorities(compiler):
    writer, sampler = (
        theirs.TensorDictMaxValueWriter(rank_key="t"),
        ours.PrioritizedSampler(4, 1, 1),
    )
    rb = ours.TensorDictReplayBuffer(storage=LAZY[0](4), writer=writer, sampler=sampler)
    step = compiler(lambda rows: (rb.extend(rows), rb.sample(99))[1])
    for first, errors in ((10, [1.0] * 4), (8, [1.0] * 4), (12, [0.0, 0, 0, 1e9]), (0, [1e12] * 4)):
        batch = step(steps(first, 4).set("td_error", torch.tensor(errors)))
    assert (sorted(rb["t"].tolist()), batch["t"].unique().tolist()) == ([13, 13, 14, 15], [15])
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_change_in_place_spares_a_shared_row_that_was_replaced():
    rb = filled(4, 4, shared=True)
    held = rb["obs"]
    rb.extend(steps(10, 1))
    held.neg_()
    assert rb["obs"].flatten().tolist() == [10, -1, -2, -3]


def test_bad_input_changes_nothing(monkeypatch):
    rb = filled(sampler=ours.PrioritizedSampler(10, 1, 1))
    before, wide = rb[:].clone(), steps(50, 2).update({"is_init": torch.ones(2, 5)})
    other = filled(rows=3, sampler=theirs.SamplerWithoutReplacement()).state_dict()
    for call in (
        lambda: rb.extend(steps(50, 2).set("td_error", torch.tensor([1, torch.nan]))),
        lambda: rb.extend(wide.clone().set("thing", object())),
        lambda: rb.__setitem__(slice(2), wide),
        lambda: rb.__setitem__(0, {"obs": torch.ones(1), "t": torch.tensor(2.7)}),
        lambda: rb.load_state_dict(other),
    ):
        with pytest.raises((rbclient.ReplayError, KeyError)):
            call()
        assert rb.accelerated and rb.write_count == 6
        assert_same(rb[:], before)
    monkeypatch.setattr(rbclient.ReplayBuffer, "load_state_dict", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rb.share()
    assert not rb.shared and rb.extend(steps(6, 1)).tolist() == [6]


def test_a_served_buffer_that_refuses_a_sampler_stays_served(serve):
    rb = filled(address=(address := serve(capacity=10).address))
    for change in (
        lambda: rb.set_sampler(ours.PrioritizedSampler(10, 1, 1)),
        lambda: rb.writer.load_state_dict({"_cursor": 0}),
    ):
        with pytest.raises(ArgumentError):
            change()
    rb.set_sampler(theirs.SamplerWithoutReplacement())
    rb.extend(steps(6, 1))
    assert len(connect(address)) == len(rb.sample(99)) == 7


def test_views_that_the_rows_have_left_are_not_written_in_vain():
    rb = filled()
    held = rb[:]
    rb.set_sampler(theirs.SamplerWithoutReplacement())
    held["t"].add_(1)
    assert rb.sample(6)["t"].min() == 1
    rb["new"] = torch.ones(6)
    held["t"].add_(1)
    with pytest.raises(ArgumentError, match="before its rows moved"):
        rb.sample(1)
    rb["obs"].share_memory_()  # As a queue to another process does, which moves its memory.
    rb.extend(steps(9, 1).set("new", torch.ones(1)))
    assert rb["obs"].flatten().tolist() == rb.buffer[:]["obs"].flatten().tolist() == [*range(6), 9]
    rb[1:] = rb[:6]
    rb.extend(rb[1:])
    assert rb["t"].tolist() == [4, 5, 6, 3, 4, 5, 6, 1, 2, 3]


def test_an_array_that_a_storage_came_with_still_reaches_it():
    array = np.zeros(4)
    rb = ours.ReplayBuffer(storage=theirs.TensorStorage(torch.from_numpy(array)))
    array[:] = 5
    assert rb.sample(1) == 5 and "arrays" in rb.accelerated.reason


@pytest.mark.parametrize("shared", [False, True])
def test_copies_and_state_dicts_are_of_one_moment_while_threads_write(shared):
    rb, stop = filled(50, 1, sampler=ours.PrioritizedSampler(50, 1, 1, 0), shared=shared), []

    def collect(first):
        for step in range(first, first + 900):
            rb.extend(steps(step, 1, episode=999))
            if stop:
                return

    threads = [threading.Thread(target=collect, args=[1000 * n]) for n in (1, 2)]
    for thread in threads:
        thread.start()
    for _ in range(8):
        loaded = filled(50, 1, sampler=ours.PrioritizedSampler(50, 1, 1, 0))
        loaded.load_state_dict(rb.state_dict())
        assert loaded.accelerated and copy.deepcopy(rb).accelerated
    stop.append(True)
    for thread in threads:
        thread.join()


def test_a_forked_child_that_has_used_the_files_makes_them_shared():
    rb, _ = pair(storage=LAZY[1], size=10)
    rb.extend(steps(0, 6))
    context = multiprocessing.get_context("fork")
    for target, is_view in ((int, True), (lambda: rb.extend(steps(6, 1)), False)):
        (child := context.Process(target=target)).start()
        child.join()
        assert (type(rb["t"]) is torch.Tensor) == is_view
    assert len(rb) == 7


@since(0, 15)
def test_a_subclasss_methods_and_assigned_parts_take_effect():
    class Doubling:
        def _extend(self, data, **options):
            return super()._extend(data.update({"t": data["t"] * 2}), **options)

    class Mine(ours.TensorDictPrioritizedReplayBuffer):
        def update_priority(self, index, priority):
            super().update_priority(index, priority.clamp(max=2))

    rb = Mine(alpha=1, beta=1, eps=0, storage=LAZY[0](9))
    doubled = type("Doubled", (Doubling, ours.ReplayBuffer), {})(storage=LAZY[0](9))
    for first in (0, 2):
        rb.extend(steps(first, 2))
        doubled.extend(steps(first, 2))
    rb.update_tensordict_priority(rb[:].set("td_error", torch.tensor([0.5, 1, 50, 99])))
    assert doubled["t"].tolist() == [0, 2, 4, 6]
    assert rb.sampler._sum_tree[torch.arange(4)].tolist() == [0.5, 1, 2, 2]
    rb = filled()
    rb._sampler = theirs.SliceSampler(slice_len=6)
    rb._collate_fn = lambda batch: batch.set("seen", batch["index"])
    assert rb.accelerated and rb.sample(6)["seen"].tolist() == [*range(6)]
    rb._storage, rb._collate_fn = theirs.TensorStorage(steps(70, 6)), lambda batch: batch
    assert rb.sample(6)["t"].tolist() == [*range(70, 76)]


def test_a_checkpoint_of_rows_that_no_table_holds(tmp_path):
    rb, other = (ours.TensorDictReplayBuffer(storage=LAZY[0](2)) for _ in range(2))
    for text in ("x", "y" * 400):
        rb.add(TensorDict(task=text, n=torch.ones(1)))
    rb.dumps(tmp_path)
    other.loads(tmp_path)
    assert {*other.sample(50)["task"]} == {*rb.sample(50)["task"]} == {"x", "y" * 400}
    listed = ours.ReplayBuffer()
    listed.add(torch.ones(1))
    listed.add(exact := torch.tensor([0.123456789012], dtype=torch.float64))
    assert listed[1] == exact


def test_fields_in_the_heap_are_sampled_and_saved_as_plain_ones(tmp_path):
    schema = {"obs": rbclient.Compressed(64, ratio=0.8), "tokens": rbclient.Ragged(4, mean=2)}
    rb = ours.TensorDictReplayBuffer(
        storage=theirs.LazyTensorStorage(8), batch_size=4, schema=schema
    )
    tokens = {"values": torch.tensor([[3.0, 4.0, 0.0, 0.0]] * 2), "length": torch.tensor([2, 2])}
    rb.extend(TensorDict(obs=torch.ones(2, 64, dtype=torch.uint8), tokens=tokens, batch_size=[2]))
    for _ in range(2):
        batch = rb.sample()
        assert batch["obs"].sum() == 4 * 64
        assert batch["tokens", "values"].tolist() == [[3, 4, 0, 0]] * 4
        rb.dumps(tmp_path)
        rb.loads(tmp_path)
