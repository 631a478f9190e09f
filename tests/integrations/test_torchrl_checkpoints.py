"""Checkpoints that TorchRL itself writes and reads."""

import functools
import gc
import pathlib
import pickle

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as theirs
from torchrl.data.replay_buffers import checkpointers
from torchrl.envs import GymEnv, ObservationNorm, SerialEnv

import rbclient
from helpers import cli
from rbclient import ArgumentError, FormatError, Prioritized, Slice, WithoutReplacement
from rbclient.integrations import torchrl as ours
from rbclient.integrations.files import export_rows, import_rows
from torchrl_peer import RELEASE, Collector, assert_same, by_row, since, steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYOUTS = {
    "torchrl": checkpointers.TensorStorageCheckpointer,
    "torchrl-flat": checkpointers.FlatStorageCheckpointer,
    "torchrl-nested": checkpointers.NestedStorageCheckpointer,
    "torchrl-h5": checkpointers.H5StorageCheckpointer,
}


@functools.cache
def collected(envs, frames):
    env = GymEnv("CartPole-v1") if envs == 1 else SerialEnv(envs, lambda: GymEnv("CartPole-v1"))
    torch.manual_seed(0)
    env.set_seed(0)
    batches = list(
        Collector(env, frames_per_batch=frames, total_frames=frames * (6 if frames < 100 else 3))
    )
    for batch in batches:
        batch.names = None
    return batches


def make(side, envs=1, layout="torchrl", sampler=None, size=100):
    rb = side.TensorDictReplayBuffer(
        storage=theirs.LazyMemmapStorage(size, ndim=1 + (envs > 1)), sampler=sampler
    )
    rb.storage.checkpointer = LAYOUTS[layout]()
    return rb


def episodes(rb):
    """Every pair of steps that a slice can hold."""
    return by_row(rb.sample(6000).reshape(-1, 2), "index")


@pytest.mark.parametrize("frames", [22, 122])
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.wide
def test_rows_order_cursor_and_episodes_arrive_both_ways(tmp_path, layout, envs, frames):
    def fresh(side):
        return make(side, envs, layout, theirs.SliceSampler(slice_len=2))

    sources, batches = {side: fresh(side) for side in (ours, theirs)}, collected(envs, frames)
    for turn, batch in enumerate(batches[:-1]):
        for side, source in sources.items():
            source.extend(batch.clone())
            if RELEASE < (0, 9) and layout == "torchrl-h5":  # It leaves its last file open.
                gc.collect()
            source.dumps(tmp_path / side.__name__)
            if turn in (1, 2) and frames < 100:
                continue  # Saved over, but as the turn before.
            copy = fresh(theirs if side is ours else ours)
            copy.loads(tmp_path / side.__name__)
            assert_same(copy[:], source[:])
            if RELEASE < (0, 15):  # It saves no count.
                continue
            assert copy.write_count == source.write_count
            assert_same(episodes(copy), episodes(source))
            index = copy.extend(batches[turn + 1].clone())
            assert torch.as_tensor(index).flatten()[0] == source.write_count % (
                34 if envs > 1 else 100
            )


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("side", [ours, theirs], ids=["to TorchRL", "from TorchRL"])
@since(0, 13)
def test_priorities_arrive(tmp_path, side, envs):
    source, copy = (
        make(each, envs, sampler=theirs.PrioritizedSampler(102, 0.7, beta), size=102)
        for each, beta in ((side, 0.5), (theirs if side is ours else ours, 1))
    )
    for batch in collected(envs, 22):
        index = source.extend(batch.clone())
        source.update_priority(index, 1 + torch.rand(len(index)) * 2)
        source.dumps(tmp_path)
    copy.loads(tmp_path)
    for rb in (source, copy):
        rb.extend(collected(envs, 22)[0].clone())  # They get the largest priority so far.
    assert_same(*(by_row(rb.sample(5000), "index") for rb in (source, copy)))


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_buffer_imports_and_exports_them(tmp_path, layout, envs):
    source = make(theirs, envs, layout)
    for batch in collected(envs, 22):
        source.extend(batch.clone())
    source.dumps(tmp_path / "theirs")
    rb = rbclient.ReplayBuffer(len(source), sampler=Prioritized(), window=Slice(3))
    assert (
        import_rows(rb, tmp_path / "theirs")
        == export_rows(rb, tmp_path / "ours", layout)
        == len(source)
    )
    batch = rb.sample(200)
    assert torch.equal(batch["observation"][:, 1:], batch["next", "observation"][:, :-1])
    copy = make(theirs, envs, layout)
    copy.loads(tmp_path / "ours")
    assert_same(copy[:], source[:])


@pytest.mark.slow
def test_the_commands_do_the_same(serve, tmp_path):
    address, source, copy = (
        serve(capacity=100).address,
        make(theirs),
        make(theirs, layout="torchrl-h5"),
    )
    source.extend(collected(1, 122)[0].clone())
    source.dumps(tmp_path / "theirs")
    assert "Imported 100 rows" in cli("import", address, tmp_path / "theirs")
    cli("export", address, tmp_path / "ours", "--format", "torchrl-h5")
    copy.loads(tmp_path / "ours")
    assert_same(copy[:], source[:])


def test_writers_that_took_turns_stay_apart_and_are_never_flattened_wrongly(tmp_path):
    rb = rbclient.ReplayBuffer(30, layout="time")
    for turn in range(5):
        for env in range(2):
            rb.extend(steps(4 * turn, 4, 2, episode=99)[env].exclude("agents"), streams=[env])
    export_rows(rb, tmp_path / "saved")
    copy = rbclient.ReplayBuffer(30, sampler=WithoutReplacement(), window=Slice(2))
    import_rows(copy, tmp_path / "saved")
    pairs = next(copy.batches(99))["t"]
    assert (len(pairs), pairs.diff().unique().tolist(), copy[:]["t"].tolist()) == (
        28,
        [1],
        rb[:]["t"].tolist(),
    )
    with pytest.raises(ArgumentError, match="would lose data"):
        export_rows(rb, tmp_path / "saved", "torchrl-flat")
    assert import_rows(copy, tmp_path / "saved") == 30


@pytest.mark.parametrize(
    "rows", [torch.arange(7.0), {"a": torch.arange(7), "b": (torch.ones(7, 2), torch.arange(7))}]
)
def test_pytrees(tmp_path, rows):
    rb, peer = (side.ReplayBuffer(storage=theirs.LazyTensorStorage(5)) for side in (ours, theirs))
    peer.extend(rows)
    peer.dumps(tmp_path)
    rb.loads(tmp_path)
    torch.testing.assert_close(rb[:], peer[:])
    rb.extend(rows)
    rb.dumps(tmp_path)
    peer.loads(tmp_path)
    torch.testing.assert_close(rb[:], peer[:])


@pytest.mark.parametrize("layout", LAYOUTS)
@since(0, 15)
def test_an_empty_buffer(tmp_path, layout):
    make(ours, layout=layout, sampler=ours.PrioritizedSampler(100, 1, 1)).dumps(tmp_path)
    for side in (ours, theirs):
        (rb := make(side, layout=layout, sampler=theirs.PrioritizedSampler(100, 1, 1))).extend(
            steps(0, 3)
        )
        rb.loads(tmp_path)
        assert len(rb) == 0


def test_odd_rows_come_back_or_are_refused(tmp_path):
    rows = {"index": torch.arange(3), "task": list("abc"), "small": torch.ones(3).to(torch.uint16)}
    rb, copy = (rbclient.ReplayBuffer(5, output="torch") for _ in range(2))
    rb.extend(rows)
    export_rows(rb, tmp_path / "odd")
    import_rows(copy, tmp_path / "odd")
    assert {
        key: torch.utils._pytree.tree_map(str, value) for key, value in copy[:].items()
    } == torch.utils._pytree.tree_map(str, rows)

    rb, copy = rbclient.ReplayBuffer(8, layout="env_time"), rbclient.ReplayBuffer(8)
    for count in (4, 2):  # Then it has as many rows as the storage has steps.
        rb.clear()
        rb.extend({"t": torch.arange(2 * count).view(2, count)})
    export_rows(rb, tmp_path / "envs")
    import_rows(copy, tmp_path / "envs")
    assert copy[:]["t"].tolist() == [0, 2, 1, 3]
    (rb := rbclient.ReplayBuffer(1)).add({"shape": 1})
    with pytest.raises(ArgumentError, match="lose field 'shape'"):
        export_rows(rb, tmp_path / "envs")
    with pytest.raises(rbclient.Empty):
        export_rows(rbclient.ReplayBuffer(1), tmp_path / "envs")


@pytest.mark.parametrize("renames", range(6))
def test_an_interrupted_save_leaves_the_last_checkpoint(tmp_path, monkeypatch, renames):
    rb, rename, left = make(ours), pathlib.Path.rename, iter(range(renames, -99, -1))
    rb.extend(steps(0, 3))
    (tmp_path / "model.pt").touch()
    rb.dumps(tmp_path)
    rb.extend(steps(3, 3))
    monkeypatch.setattr(
        pathlib.Path, "rename", lambda *paths: rename(*paths) if next(left) else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        rb.dumps(tmp_path)
    rb.loads(tmp_path)
    assert (len(rb), (tmp_path / "model.pt").exists()) == (3, True)


def test_a_transforms_tensors_are_kept(tmp_path):
    buffers = [
        ours.TensorDictReplayBuffer(
            transform=ObservationNorm(loc, 2.0, in_keys=["obs"], in_keys_inv=[])
        )
        for loc in (1.0, 0.0)
    ]
    buffers[0].extend(steps(0, 3))
    buffers[0].dumps(tmp_path)
    buffers[1].loads(tmp_path)
    assert buffers[1]["obs"].flatten().tolist() == [1, 3, 5]


class Opaque:
    def __reduce__(self):
        return pytest.fail, ("a pickle was read",)


def test_no_pickle_is_read_and_damage_changes_nothing(tmp_path):
    source, rb = make(theirs), make(ours)
    source.extend(steps(0, 9))
    source.dumps(tmp_path / "good")
    (tmp_path / "good/prefetch.pkl").write_bytes(pickle.dumps(Opaque()))
    rb.loads(tmp_path / "good")
    rb.dumps(tmp_path / "good")
    assert (tmp_path / "good/prefetch.pkl").read_bytes() == pickle.dumps(Opaque())

    source.dumps(tmp_path / "pickled")
    TensorDict({"thing": Opaque()}, [100]).memmap(tmp_path / "pickled/storage")
    source.dumps(tmp_path / "cut")
    (tmp_path / "cut/storage/t.memmap").write_bytes(bytes(8))
    source.dumps(tmp_path / "lacking")
    (tmp_path / "lacking/storage/next/obs.memmap").unlink()
    for name in ("pickled", "cut", "lacking"):
        with pytest.raises(FormatError, match="damaged, or needs pickle"):
            rb.loads(tmp_path / name)
    assert (tmp_path / "cut/storage/t.memmap").read_bytes() == bytes(8)
    (tmp_path / "storage").mkdir()
    with pytest.raises(FormatError, match="would replace"):
        rb.dumps(tmp_path)
    assert_same(rb[:], source[:])


@pytest.mark.parametrize("kind", ["filled", "extended", "immutable", "one env"])
def test_checkpoints_of_less_usual_buffers_give_their_rows(tmp_path, kind):
    data = TensorDict({"x": torch.arange(12.0).reshape(6, 2)}, [6])
    writer = theirs.ImmutableDatasetWriter() if kind == "immutable" else None
    storage = theirs.TensorStorage(data.clone())
    if kind == "one env":
        storage = theirs.LazyTensorStorage(10, ndim=2)
    source = theirs.ReplayBuffer(storage=storage, writer=writer)
    if kind in ("extended", "one env"):
        source.extend(data[:2] if kind == "extended" else data[None])
    source.dumps(tmp_path)
    assert import_rows(rb := rbclient.ReplayBuffer(10), tmp_path) == 6
    assert sorted(rb[:]["x"].tolist()) == data["x"].tolist()
    if kind == "one env":
        import_rows(rb := rbclient.ReplayBuffer(10), tmp_path, ndim=1)
        assert rb[:]["x"].shape == (6, 1, 2)


def test_a_second_shared_buffer_on_one_scratch_dir_is_refused(tmp_path):
    def shared():
        storage = theirs.LazyMemmapStorage(8, scratch_dir=tmp_path, existsok=True)
        return ours.ReplayBuffer(storage=storage, shared=True)

    first = shared()
    first.extend(torch.arange(3))
    with pytest.raises(rbclient.StorageError, match="scratch_dir"):
        shared()
    first.extend(torch.arange(3, 5))
    assert pickle.loads(pickle.dumps(first))[:].tolist() == list(range(5))
