"""The TorchRL adapter, against TorchRL's own buffers on the same calls."""

import gc
import pickle

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as theirs
from torchrl.envs import transforms

import rbclient
from helpers import OPEN_PORT, assert_distribution, python
from rbclient import ArgumentError
from rbclient.integrations import torchrl as ours
from torchrl_peer import LAZY, RELEASE, assert_same, by_row, pair, since, steps, write


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("storage", LAZY)
def test_writes_reads_and_counts(storage, envs):
    buffers = rb, peer = pair(envs=envs, storage=storage, writer=theirs.TensorDictRoundRobinWriter)

    def compare():
        assert (
            len({(len(b), len(b.storage), b.write_count, b.storage.max_size) for b in buffers}) == 1
        )
        for index in (slice(None), slice(1, 3), torch.tensor([2, 0]), (slice(None, 2),)):
            assert_same(rb[index], peer[index])
        assert torch.equal(rb["next", "obs"], peer["next", "obs"])

    for first in range(0, 132, 22):
        write(buffers, first, 22, envs)
        compare()
    assert rb.storage.max_size == (102 if envs else 100)
    if envs is None:  # With envs, TorchRL fails on a single step.
        assert [b.add(steps(500, 1)[0]) for b in buffers] == [32, 32]
    assert_same(*(b[(1, 5) if envs else -2] for b in buffers))
    assert_same(*(by_row(b.sample(3000)) for b in buffers))
    for b in buffers:
        b[1:3] = b[1:3].clone().update({"obs": b[1:3]["obs"] * -1})
    compare()
    for b in buffers:
        b.empty()
    write(buffers, 7, 5, envs)
    compare()


@pytest.mark.parametrize("storage", [*LAZY, theirs.ListStorage])
def test_tensors_and_pytrees(storage):
    for rows in (
        torch.arange(12.0).view(6, 2),
        {"a": torch.arange(6), "b": (torch.ones(6, 2), {"c": torch.arange(6)})},
    ):
        buffers = pair("ReplayBuffer", storage=storage, size=4, batch_size=50)
        listed = [torch.utils._pytree.tree_map(lambda leaf, n=n: leaf[n], rows) for n in range(6)]
        assert [b.extend(listed[:3]).tolist() for b in buffers] == [[0, 1, 2]] * 2
        assert [[b.add(row) for row in listed[3:]] for b in buffers] == [[3, 0, 1]] * 2
        torch.testing.assert_close(*(b[1] for b in buffers))
        batch, info = buffers[0].sample(return_info=True)
        torch.testing.assert_close(batch, buffers[1][info["index"]])


def test_one_step_of_each_env():
    buffers = pair("ReplayBuffer", envs=3)
    for step in range(2):
        assert torch.equal(*(b.add(steps(step, 1, 3)[:, 0]) for b in buffers))
    assert_same(*(b[:] for b in buffers))


def test_whole_rollouts_keep_their_batch_size():
    buffers = pair()
    write(buffers, 0, 4, envs=5)
    assert_same(*(b[:] for b in buffers))
    assert_same(*(by_row(b.sample(200)) for b in buffers))


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("kind", ["sampler", "buffer"])
@since(0, 13)  # Until then, new rows' priorities were raised to alpha twice.
def test_priorities_and_weights(kind, envs):
    if kind == "sampler":
        buffers = pair(
            envs=envs,
            size=12,
            priority_key="error",
            sampler=lambda: theirs.PrioritizedSampler(12, 0.7, 0.5, reduction="mean"),
        )
    else:
        buffers = pair(
            "TensorDictPrioritizedReplayBuffer",
            envs,
            size=12,
            alpha=0.7,
            beta=0.5,
            priority_key="error",
            reduction="mean",
        )

    def compare():
        batches = [b.sample(4000) for b in buffers]
        assert_same(*map(by_row, batches))
        rows = by_row(batches[1])
        masses = rows["priority_weight"] ** (-1 / buffers[1].sampler.beta)
        assert_distribution(
            batches[0]["t"], dict(zip(rows["t"].tolist(), masses.tolist(), strict=True))
        )

    index = write(buffers, 0, 2 if envs else 6, envs)
    for b in buffers:
        b.update_priority(index, torch.arange(1.0, 7) / 10)
    write(buffers, 10, 2, envs)  # New rows get 1, though nothing so large was given.
    compare()
    for b in buffers:
        batch = b.sample(200)
        errors = torch.tensor([1.0] if envs else [1.0, 3])  # With envs, TorchRL reduces none.
        b.update_tensordict_priority(batch.set("error", batch["t"][:, None] % 7 + errors))
        b.sampler.beta = 0.9
    write(buffers, 20, 3 if envs else 8, envs)
    compare()


def test_a_write_may_bring_its_priorities():
    buffers = pair("TensorDictPrioritizedReplayBuffer", alpha=1.0, beta=1.0)
    for b in buffers:
        b.extend(steps(0, 4).set("td_error", torch.tensor([1.0, 2, 3, 4])))
        b.add(steps(4, 1).set("td_error", torch.tensor([0.5]))[0])
    assert_same(*(by_row(b.sample(1000)) for b in buffers))


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"num_slices": 400},
        {"slice_len": 4, "end_key": ("next", "terminated"), "truncated_key": None},
        {"slice_len": 4, "traj_key": "episode", "cache_values": True},
    ],
)
def test_slices_are_flat_and_marked(options, envs):
    buffers = pair(envs=envs, size=40, sampler=lambda: theirs.SliceSampler(**options))
    for first in range(0, 54, 9):
        rows = steps(first, 9, envs)
        for b in buffers:
            b.extend(
                rows.clone().update(
                    {"episode": rows["t"] % 1000 // 5} if "traj_key" in options else {}
                )
            )
    batches = [b.sample(1600) for b in buffers]
    assert batches[0].shape == (1600,)
    assert_same(*(by_row(batch.reshape(400, 4)) for batch in batches))


def test_the_recipe_of_cat_frames_gives_whole_batches():
    def make(side):
        frames = transforms.CatFrames(
            N=3, dim=-1, in_keys=["obs"], out_keys=["stack"], reset_key="_reset"
        )
        transform, sampler = frames.make_rb_transform_and_sampler(32, end_key=("next", "done"))
        rb = side.ReplayBuffer(storage=LAZY[0](50), sampler=sampler, transform=transform)
        rb.extend(steps(0, 21).set(("collector", "traj_ids"), torch.arange(21) // 7))
        return rb.sample(500)

    assert_same(*(by_row(make(side)) for side in (ours, theirs)))


def test_an_index_of_steps_alone_updates_no_priority():
    rb = ours.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LAZY[0](12, ndim=2))
    rb.extend(steps(0, 3, 2))
    with pytest.raises(ArgumentError, match="pairs"):
        rb.update_tensordict_priority(rb[:].set("td_error", torch.ones(2, 3)))
    assert rb.storage[:]["t"].tolist() == rb["t"].T.tolist()


def test_short_episodes_come_whole_if_lengths_are_not_strict():
    buffers = pair(sampler=lambda: theirs.SliceSampler(num_slices=3, strict_length=False))
    write(buffers, 0, 7)
    assert_same(*(b.sample(30) for b in buffers))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("prefetch", [None, 2])
def test_passes_end_as_torchrls_do(drop_last, prefetch):
    sampler = lambda: theirs.SamplerWithoutReplacement(drop_last)  # noqa: E731
    buffers = pair(sampler=sampler, batch_size=4, prefetch=prefetch)
    write(buffers, 0, 10)
    for batches in (
        [list(b) for b in buffers],
        [[b.sample() for _ in range(3 - drop_last)] for b in buffers],
    ):
        assert [len(batch) for batch in batches[0]] == [len(batch) for batch in batches[1]]
        assert len(torch.cat(batches[0])["t"].unique()) == (8 if drop_last else 10)
    if not prefetch:
        assert (
            len({tuple((b.sample(), b.sampler.ran_out)[1] for _ in range(4)) for b in buffers}) == 1
        )


def test_transforms_go_both_ways():
    buffers = pair(transform=lambda batch: batch.set("obs", -batch["obs"]))
    for b in buffers:
        b.append_transform(transforms.RewardScaling(1, 2, in_keys=[("next", "reward")]))
        b.append_transform(lambda batch: batch.set("twice", batch["t"] * 2))
        b.append_transform(transforms.ExcludeTransform("agents"), invert=True)
    write(buffers, 0, 5)
    assert_same(*(b[:] for b in buffers))
    assert_same(*(by_row(b.sample(200)) for b in buffers))
    assert "agents" not in buffers[0].buffer.schema


def test_torchs_seed_or_a_generator_makes_draws_repeatable():
    def draws(**options):
        rb = ours.ReplayBuffer(storage=LAZY[0](100), **options)
        rb.extend(range(100))
        return rb.sample(9).tolist()

    assert (torch.manual_seed(1), draws())[1] == (torch.manual_seed(1), draws())[1] != draws()
    assert len({tuple(draws(generator=torch.Generator().manual_seed(5))) for _ in range(2)}) == 1


@pytest.mark.parametrize("tcp", [False, True])
def test_an_address_gives_a_served_table(serve, tcp):
    server = serve(capacity=12, alpha=1, **OPEN_PORT)
    address = server.tcp_address if tcp else server.address
    writer = ours.TensorDictReplayBuffer(address=address, storage=LAZY[0](10, ndim=2))
    writer.extend(steps(0, 4, envs=3))
    learner = ours.TensorDictPrioritizedReplayBuffer(
        address=address, storage=LAZY[0](10, ndim=2), alpha=1, beta=1
    )
    batch = learner.sample(300)
    learner.update_tensordict_priority(batch.set("td_error", (batch["t"] == 2001) * 1.0))
    assert pickle.loads(pickle.dumps(learner)).sample(9)["t"].tolist() == [2001] * 9
    assert learner.sample(2)["agents"].shape == (2, 2)
    with pytest.raises(ArgumentError, match="envs="):
        learner[:]
    assert_same(
        ours.TensorDictReplayBuffer(address=address, storage=LAZY[0](10, ndim=2), envs=3)[:],
        writer[:],
    )


@pytest.mark.parametrize("storage", LAZY)
def test_sharing_keeps_the_rows_and_its_server_ends_with_the_buffer(storage):
    rb = ours.TensorDictReplayBuffer(storage=storage(10))
    rb.extend(steps(0, 13))
    before = rb[:].clone()
    copy = pickle.loads(pickle.dumps(rb.share()))
    assert_same(copy[:], before)
    assert (copy.extend(steps(0, 1)).tolist(), rb.write_count) == ([3], 14)
    address = rb._table.housing.served["address"]
    del rb
    gc.collect()
    with pytest.raises(rbclient.WaitTimeout):
        rbclient.connect(address, timeout=0)


@pytest.mark.slow
def test_priorities_need_no_cpp_extension():
    code = """
        import sys
        sys.modules["torchrl._torchrl"] = None
        import torch, torchrl.data
        from rbclient.integrations.torchrl import PrioritizedReplayBuffer
        rb = PrioritizedReplayBuffer(alpha=1, beta=1, eps=0, storage=torchrl.data.ListStorage(4))
        rb.update_priority(rb.extend(torch.arange(3)), torch.tensor([0.0, 1, 0]))
        print(rb.sample(3).tolist())
    """
    assert python(code).endswith("[1, 1, 1]")


@pytest.mark.parametrize("storage", LAZY)
def test_the_compiled_loop_holds_for_tensors(compiler, storage):
    rb = ours.ReplayBuffer(storage=storage(20, compilable=True), batch_size=2)
    step = compiler(lambda data: (rb.extend(data), rb.sample())[1], "inductor")
    for turn in range(15):
        assert turn - 7 < step(torch.full((3, 1), turn)).min() <= turn
    assert (compiler.graphs, compiler.breaks) == (1, 0)


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize(
    ("storage", "sampler"),
    [
        (LAZY[0], lambda: theirs.SliceSampler(num_slices=2)),
        (LAZY[1], lambda: theirs.SliceSampler(slice_len=3)),
        (LAZY[0], lambda: ours.PrioritizedSampler(20, 0.7, 0.5)),
        (LAZY[1], theirs.RandomSampler),
        (LAZY[0], lambda: theirs.PrioritizedSliceSampler(21, 0.7, 0.5, slice_len=3)),
        (theirs.ListStorage, theirs.RandomSampler),
    ],
)
@pytest.mark.wide
@pytest.mark.slow
def test_the_compiled_loop_holds_for_tensordicts_and_equals_the_eager_one(
    compiler, storage, sampler, envs
):
    def step(rb, data):
        rb.extend(data)
        batch = rb.sample()
        rb.update_tensordict_priority(batch.set("td_error", batch["obs"] % 5 + 1))
        return batch

    rb, eager, spare = (
        ours.TensorDictReplayBuffer(
            storage=storage(20, ndim=2) if envs and storage in LAZY else storage(20),
            sampler=sampler(),
            batch_size=6,
            generator=torch.Generator().manual_seed(0),
        )
        for _ in range(3)
    )
    if RELEASE < (0, 15):  # Its graphs guard the number of types that tensordict has been shown.
        assert_same(*[step(spare, steps(0, 5, envs))] * 2)
    compiled = compiler(step)
    assert rb.accelerated
    for turn in range(8):
        assert_same(compiled(rb, steps(5 * turn, 5, envs)), step(eager, steps(5 * turn, 5, envs)))
        for each in (rb, eager):
            each.sampler._beta = turn / 8
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_list_storage_takes_text():
    rb = ours.TensorDictReplayBuffer(storage=theirs.ListStorage(4))
    for word in ("left", "right"):
        rb.add(TensorDict(task=word, x=torch.ones(2)))
    assert list(rb[:]["task"]) == ["left", "right"]
