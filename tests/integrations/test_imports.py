"""An import invents no transition, loses no row, and names what it does not read."""

import gzip
import json
import os
import pickle
import shutil

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from test_datasets import chunk_bytes, once, pairs, table, write  # noqa: F401

from helpers import cli
from rbclient import ArgumentError, FormatError, ReplayBuffer, connect
from rbclient.integrations.files import export_rows, import_rows

OBS = np.array([0, 1, 2, 10, 11, 12])
LAST, FIRST = OBS % 10 == 2, OBS % 10 == 0
SPELLINGS = {
    **dict.fromkeys(["episode_terminals", "dones", "truncations", "is_last", "next/done"], LAST),
    "timeouts": LAST[:, None].astype("f4"),
    "episode_starts": FIRST,
    "meta/episode_starts": np.array([0, 3]),
    "infos/TimeLimit.truncated": LAST,
    "is_first": FIRST,
    "episode_index": OBS // 10,
    "meta/episode_ends": np.array([3, 6]),
    "episode_lengths": np.array([3, 3]),
}
D4RL = {"observations": OBS, "actions": OBS, "rewards": OBS, "terminals": OBS < 0}
STEPS = [[0, 1], [1, 2], [10, 11], [11, 12]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_an_end_is_honoured(tmp_path, name):
    ends = {name: SPELLINGS[name]}
    assert import_rows(rb := table(), write(tmp_path / "d4rl.npz", D4RL | ends)) == 4
    assert np.stack([rb[:]["obs"], rb[:]["next_obs"]], 1).tolist() == STEPS
    assert (rb[:]["truncated"].tolist(), rb[:]["terminated"].any()) == ([False, True] * 2, False)

    rb = table() if name == "next/done" else table(end_key=None)
    assert import_rows(rb, write(tmp_path / "plain.h5", {"obs": OBS} | ends)) == 6
    assert pairs(rb, lambda batch: batch["obs"]) == STEPS


@pytest.mark.parametrize("marks", [LAST, OBS // 10, OBS // 10 + 7, np.array([3, 6])], ids=str)
@pytest.mark.parametrize("arrays", [D4RL, {"obs": OBS}], ids=["d4rl", "plain"])
def test_a_file_with_no_known_end_warns_and_end_key_settles_it(tmp_path, arrays, marks, recwarn):
    path, keys = write(tmp_path / "rows.npz", arrays | {"fin": marks}), list(arrays)
    with pytest.warns(UserWarning, match="end_key="):
        import_rows(ReplayBuffer(9), path, keys=keys)
    recwarn.clear()
    assert import_rows(ReplayBuffer(9), path, keys=keys, end_key=None) == 5 + (len(arrays) == 1)
    import_rows(rb := table(end_key=None), path, end_key="fin")
    if arrays is D4RL:
        assert np.stack([rb[:]["obs"], rb[:]["next_obs"]], 1).tolist() == STEPS
    else:
        assert pairs(rb, lambda batch: batch["obs"]) == STEPS
    assert not recwarn


def test_keys_choose_the_arrays_and_rewards_may_be_vectors(tmp_path):
    path = write(tmp_path / "a.npz", {"obs/x": OBS, "dones": LAST, "episode_returns": OBS[:2]})
    with pytest.raises(FormatError, match=r"'episode_returns'.*keys="):
        import_rows(rb := table(end_key=None), path)
    assert import_rows(rb, path, keys=["obs"]) == 6
    assert pairs(rb, lambda batch: batch["obs"]["x"]) == STEPS

    arrays = D4RL | {"rewards": np.stack([OBS, -OBS], 1), "terminals": LAST, "infos/t": OBS}
    import_rows(rb := table(), write(tmp_path / "b.npz", arrays), keys=list(arrays))
    assert rb[:]["reward"].tolist() == arrays["rewards"].tolist()
    assert rb[:]["infos"]["t"].tolist() == OBS.tolist()


@once
def test_options_are_obeyed_or_refused(tmp_path, serve):
    path = write(tmp_path / "a.npz", {"obs": OBS, "fin": LAST, "wide": np.ones((6, 2)), "far": [9]})
    rb = ReplayBuffer(9)
    for options, words in [
        ({"keys": ["ob"]}, "Did you mean 'obs'"),
        ({"keys": "obs"}, "must be a list"),
        ({"end_key": "fn"}, "Did you mean 'fin'"),
        ({"end_key": "wide", "keys": ["obs"]}, "one number for each"),
        ({"end_key": "far"}, "do not fit"),
        ({"ndim": 2}, "ndim means nothing"),
    ]:
        with pytest.raises((ArgumentError, FormatError), match=words):
            import_rows(rb, path, **options)
    with pytest.raises(FormatError, match="axis of envs"):
        import_rows(
            rb, write(tmp_path / "b.npz", D4RL | {"terminals": np.ones((6, 2))}), end_key=None
        )
    assert rb.schema is None
    address = serve(capacity=20).address
    cli("import", address, path, "--keys", "obs", "--end-key", "fin")
    cli("import", address, path, "--keys", "obs", "--no-ends")
    assert connect(address)[:]["obs"].tolist() == OBS.tolist() * 2


@once
def test_sound_files_that_are_not_read_are_named(tmp_path):
    torch.save({"x": torch.ones(1)}, tmp_path / "rows.pt")
    np.save(tmp_path / "rows.npy", OBS)
    ReplayBuffer(1).dumps(tmp_path / "saved")
    (tmp_path / "robot/meta_data").mkdir(parents=True)
    for name, content in {
        "a.arrow": b"ARROW1",
        "lfs.hdf5": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
        "page.npz": b"<!DOCTYPE html>",
        "a.pkl": pickle.dumps([1]),
        "a.npz.gz": gzip.compress(b"x"),
        "a.csv": b"obs,done\n",
        "robot/meta_data/info.json": b"{}",
    }.items():
        (tmp_path / name).write_bytes(content)
    for name, words in {
        "a.arrow": "an Arrow file",
        "lfs.hdf5": "Git LFS pointer.*git lfs pull",
        "page.npz": "web page",
        "a.pkl": "a pickle",
        "rows.pt": "torch.save",
        "rows.npy": "single .npy",
        "a.npz.gz": "Unpack",
        "a.csv": "text table",
        "robot": "LeRobot dataset of version 1",
        "saved": r"loads\(\)",
    }.items():
        with pytest.raises(FormatError, match=words) as refusal:
            import_rows(ReplayBuffer(9), tmp_path / name)
        assert "damaged" not in str(refusal.value)


@once
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["hdf5", "arrow", "parquet"])
def test_a_minari_dataset_arrives_whole_or_not_at_all(tmp_path, monkeypatch, format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=np.zeros((n + 1, 1), "f4"),
            actions=np.zeros((n, 1), "f4"),
            rewards=np.ones(n),
            terminations=np.arange(n) == n - 1,
            truncations=np.zeros(n, bool),
        )
        for n in (5, 40_000)
    ]
    spaces = dict.fromkeys(("observation_space", "action_space"), gym.spaces.Box(0, 1, (1,)))
    minari.create_dataset_from_buffers("long-v0", episodes, data_format=format, **spaces)
    rb, folder = ReplayBuffer(50_000), tmp_path / "long-v0"
    if format == "hdf5" or not minari.__version__.startswith("0.5"):
        assert import_rows(rb, folder) == len(rb) == 40_005
        rb.clear()
    else:
        with pytest.raises(FormatError, match=r"of the 40,000 steps.*upgrade"):
            import_rows(rb, folder)
    stated = json.loads((folder / "data/metadata.json").read_text())
    (folder / "data/metadata.json").write_text(json.dumps(stated | {"total_episodes": 1}))
    shutil.rmtree(folder / "data/1", ignore_errors=True)
    with pytest.raises(FormatError, match="states 40,005 steps, but its episodes have 5"):
        import_rows(rb, folder)
    assert len(rb) == 0


@once
@pytest.mark.parametrize("name", ["rows.npz", "rows.h5", "rows.parquet", "torchrl"])
def test_an_export_is_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch, name):
    rb, synced, fsync = ReplayBuffer(4), set(), os.fsync
    rb.extend({"x": torch.ones(2)})
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    export_rows(rb, tmp_path / "new" / name)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= synced


@once
def test_ends_that_do_not_account_for_every_row_are_refused(tmp_path):
    for ends in ({"episode_ends": [2, 5]}, {"episode_lengths": [2, 2]}):
        with pytest.raises(FormatError, match="do not fit the file's 6 rows"):
            import_rows(table(), write(tmp_path / "a.npz", D4RL | ends))
    each_row = {"obs": OBS, "done": LAST, "ep_len": [3] * 6}
    assert import_rows(table(), write(tmp_path / "b.npz", each_row)) == 6
