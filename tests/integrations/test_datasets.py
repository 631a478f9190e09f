"""Importing and exporting Minari datasets, HDF5 and .npz."""

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch

from helpers import OPEN_PORT, ROOT, cli
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    FormatError,
    Ragged,
    ReplayBuffer,
    Slice,
    Text,
    WithoutReplacement,
    connect,
)
from rbclient.integrations import _records
from rbclient.integrations.files import export_rows, import_rows
from rbclient.integrations.gymnasium import record

T = np.arange(10)
D4RL = {
    "observations": np.stack([T, -T], 1).astype("f4"),
    "actions": T[:, None] / 2,
    "rewards": T * 10.0,
    "terminals": T == 2,
    "timeouts": T == 6,
    "infos/qpos": T,
    "metadata/algorithm": "SAC",
}


@pytest.fixture(autouse=True, params=[1, 300, 16 << 20], ids="chunks of {}".format)
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(_records, "_CHUNK_BYTES", request.param)


once = pytest.mark.parametrize("chunk_bytes", [300], indirect=True)


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def table(capacity=100, **options):
    window = Slice(2, **options)
    return ReplayBuffer(capacity, output="numpy", sampler=WithoutReplacement(), window=window)


def pairs(rb, pick):
    return sorted(pick(next(rb.batches(1000))).tolist())


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_d4rl_files_become_transitions(tmp_path, suffix):
    rb, following = table(), {"next_observations": D4RL["observations"] + 0.5}
    assert import_rows(rb, write(tmp_path / f"full{suffix}", D4RL | following)) == 10
    np.testing.assert_equal(
        rb[:],
        {
            "obs": D4RL["observations"],
            "action": D4RL["actions"],
            "reward": T * 10,
            "next_obs": following["next_observations"],
            "terminated": T == 2,
            "truncated": T == 6,
        },
    )
    assert [first for first, _ in pairs(rb, lambda batch: batch["obs"][..., 0])] == [
        0,
        1,
        3,
        4,
        5,
        7,
        8,
    ]

    rb = table()
    assert import_rows(rb, write(tmp_path / f"short{suffix}", D4RL)) == 8
    assert rb[:]["obs"][:, 0].tolist() == [0, 1, 2, 3, 4, 5, 7, 8]
    assert rb[:]["next_obs"][:, 0].tolist() == [1, 2, 2, 4, 5, 6, 8, 9]
    assert [np.flatnonzero(rb[:][flag]).tolist() for flag in ("terminated", "truncated")] == [
        [2],
        [5, 7],
    ]


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_without_timeouts_a_jump_ends_an_episode(tmp_path, suffix):
    arrays = {name: D4RL[name] for name in ("observations", "actions", "rewards", "terminals")}
    arrays["next_observations"] = D4RL["observations"] + [1, -1] + np.isin(T, (2, 6))[:, None]
    import_rows(rb := table(), write(tmp_path / f"rows{suffix}", arrays))
    assert np.flatnonzero(rb[:]["truncated"]).tolist() == [6]


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_other_arrays_keep_their_names_and_two_files_stay_apart(tmp_path, suffix):
    words = np.array(list("abcdefghié"), object if suffix == ".h5" else None)
    wide = np.asfortranarray(np.arange(60).reshape(10, 2, 3))
    path = write(
        tmp_path / f"rows{suffix}", {"t": T.astype(">i4"), "a/wide": wide, "a/word": words}
    )
    rb = table(end_key=None)
    assert [import_rows(rb, path) for _ in range(2)] == [10, 10]
    np.testing.assert_equal(rb[10:], {"t": T, "a": {"wide": wide, "word": list(words)}})
    assert pairs(rb, lambda batch: batch["t"]) == sorted([[t, t + 1] for t in range(9)] * 2)


@once
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_gives_the_rows_that_the_wrapper_records(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = gym.spaces.Dict(
        x=gym.spaces.Box(-9, 9, (4,)), side=gym.spaces.Tuple([gym.spaces.Discrete(2)])
    )
    env = gym.make("CartPole-v1", max_episode_steps=15)
    env = gym.wrappers.TransformObservation(
        env, lambda x: {"x": x, "side": (int(x[0] > 0),)}, space
    )
    recorded, imported, episodes = table(), table(), []
    env = record(env, recorded)
    for seed in range(4):
        seen, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            obs, *outcome, _ = env.step(action := seed % 2 or len(steps) % 2)
            seen.append(obs)
            steps.append((action, *outcome))
        columns = [np.array([obs["x"] for obs in seen]), np.array([obs["side"][0] for obs in seen])]
        fields = zip(
            ("actions", "rewards", "terminations", "truncations"),
            zip(*steps, strict=True),
            strict=True,
        )
        episodes.append(
            minari.data_collector.EpisodeBuffer(
                observations={"x": columns[0], "side": (columns[1],)},
                **{name: np.array(column) for name, column in fields},
            )
        )
    env.flush()
    spaces = {"observation_space": space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("cartpole/test-v0", episodes, **spaces)
    assert import_rows(imported, tmp_path / "cartpole/test-v0") == len(recorded)
    np.testing.assert_equal(imported[:], recorded[:])
    assert imported.schema == recorded.schema
    assert recorded[:]["terminated"].any() and recorded[:]["truncated"].any()

    (tmp_path / "cartpole/test-v0/data/metadata.json").write_text('{"env_spec": "{}"}')
    with pytest.raises(FormatError, match="run the code"):
        import_rows(imported, tmp_path / "cartpole/test-v0")


@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".parquet"])
def test_an_export_comes_back_with_its_types_and_streams(tmp_path, suffix):
    schema = {
        "t": Field((), "int64"),
        "../a/b": (Field(2, "bfloat16"), {"": Field(0), 7: Text(4)}),
        "x": Ragged(3, "int8", pad=-1),
    }
    rb = ReplayBuffer(9, schema=schema, layout="env")
    for step in range(6):
        t = torch.tensor([step, 100 + step])
        parts = (
            t[:, None].expand(2, 2).bfloat16(),
            {"": torch.zeros(2, 0), 7: [str(n) for n in t.tolist()]},
        )
        rb.add({"t": t, "../a/b": parts, "x": [[step], []]})
    assert export_rows(rb, tmp_path / f"new/rows{suffix}") == 9
    copy = ReplayBuffer(20, sampler=WithoutReplacement(), window=Slice(2, end_key=None))
    import_rows(copy, tmp_path / f"new/rows{suffix}")
    t = [101, 102, 103, 104, 105, 2, 3, 4, 5]
    assert (copy.schema, copy[:]["t"].tolist()) == (schema, t)
    assert copy[:]["../a/b"][1][7] == list(map(str, t))
    assert copy[:]["../a/b"][0][:, 1].tolist() == t
    assert copy[:]["x"]["values"][:, 0].tolist() == [-1] * 5 + t[5:]
    assert pairs(copy, lambda batch: batch["t"]) == [
        [n, n + 1] for n in (2, 3, 4, 101, 102, 103, 104)
    ]
    assert [file.name for file in (tmp_path / "new").iterdir()] == [f"rows{suffix}"]


@once
@pytest.mark.slow
def test_the_commands_move_rows_over_tcp_past_flow_control(serve, tmp_path):
    address = serve(capacity=20, samples_per_insert=4, tolerance=1, **OPEN_PORT).tcp_address
    source = write(tmp_path / "d4rl.hdf5", D4RL | {"next_observations": D4RL["observations"]})
    assert cli("import", address, source) == "Imported 10 rows. The table holds 10.\n"
    assert cli("export", address, tmp_path / "out.npz").startswith("Exported 10 rows")
    cli("export", address, tmp_path / "out", "--format", "hdf5")
    with np.load(tmp_path / "out.npz") as npz, h5py.File(tmp_path / "out") as hdf5:
        for name in ("observations", "actions", "rewards", "terminals", "timeouts"):
            assert npz[name].tolist() == hdf5[name][:].tolist() == D4RL[name].tolist()
    assert "Did you mean 'npz'" in cli(
        "export", address, tmp_path / "x", "--format", "npy", status=1
    )
    assert "No such file" in cli("import", address, tmp_path / "absent.npz", status=1)
    assert len(connect(address)) == 10


@once
@pytest.mark.parametrize("name", ["rows.npz", "rows.hdf5", "torchrl"])
def test_format_1_exports_open_whole(name):
    """The fixtures are never made again. Two writers took turns, with two steps each."""
    rb = table(end_key=None)
    assert import_rows(rb, ROOT / "tests/fixtures/format-1/exports" / name) == 8
    assert pairs(rb, lambda batch: batch["t"]) == [[t, t + 1] for t in (0, 1, 2, 10, 11, 12)]


@once
def test_bad_files_are_refused_and_change_nothing(tmp_path):
    rb = ReplayBuffer(9)
    whole = write(tmp_path / "whole.hdf5", D4RL).read_bytes()
    (tmp_path / "cut.hdf5").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.npz").write_text("hello")
    (tmp_path / "empty").mkdir()
    for path, error, words in [
        (tmp_path / "whole.hdf5", ArgumentError, "10 rows.*capacity is 9"),
        (tmp_path / "cut.hdf5", (FormatError, OSError), "cut.hdf5"),
        (tmp_path / "text.npz", FormatError, "no .npz"),
        (tmp_path / "empty", FormatError, "no Minari"),
        (write(tmp_path / "pickled.npz", {"a": np.array([{}, {}])}), FormatError, "never read"),
        (write(tmp_path / "uneven.npz", {"a": T[:3], "b": T[:4]}), FormatError, r"'b'.*\(4,\)"),
        (write(tmp_path / "none.npz", {}), FormatError, "no array"),
    ]:
        with pytest.raises(error, match=words):
            import_rows(rb, path)
    assert rb.schema is None
    with pytest.raises(Empty):
        export_rows(rb, tmp_path / "empty.npz")
    rb.add(1)
    for name, words in (
        ("whole.hdf5", "no earlier export"),
        ("text.npz", "no earlier export"),
        ("a.hdf", "format="),
    ):
        with pytest.raises(ValueError, match=words):
            export_rows(rb, tmp_path / name)
    assert (tmp_path / "whole.hdf5").read_bytes() == whole
    assert [export_rows(rb, tmp_path / "again.npz") for _ in range(2)] == [1, 1]
