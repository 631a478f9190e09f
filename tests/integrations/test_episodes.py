"""Datasets that keep their episodes apart: robomimic's, d3rlpy's, and folders of files."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image
from test_datasets import chunk_bytes, once, pairs, table, write  # noqa: F401

from rbclient import ArgumentError, FormatError, ReplayBuffer, SchemaError, Text
from rbclient.integrations.files import export_rows, import_rows

SIX = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
#: Each episode's observations, by a number that sorts otherwise as text. Only 20 to 22 is terminal.
SEEN = {2: np.arange(20, 23), 10: np.arange(100, 104)}
OBS = np.array([20, 21, 100, 101, 102])
ROWS = {
    "obs": OBS,
    "action": -OBS,
    "reward": OBS / 2,
    "next_obs": OBS + 1,
    "terminated": OBS == 21,
    "truncated": OBS == 102,
}


def imported(path, **options):
    rb = table(end_key=None)
    assert import_rows(rb, path, **options) == len(rb)
    return rb


def assert_steps(rb, pick=lambda obs: obs, **more):
    rows = rb[:]
    assert list(rows)[:6] == SIX and rows["reward"].dtype == "f4"
    np.testing.assert_equal(rows | {k: pick(rows[k]) for k in ("obs", "next_obs")}, ROWS | more)
    assert pairs(rb, lambda batch: pick(batch["obs"])) == [[20, 21], [100, 101], [101, 102]]


def demos(path, **more):
    arrays = {"mask/valid": np.array([b"demo_10"])}
    for number, seen in SEEN.items():
        t = seen[:-1]
        own = {"obs/x": t, "next_obs/x": t + 1, "actions": -t, "rewards": t / 2, "dones": t == 21}
        arrays |= {f"data/demo_{number}/{k}": v for k, v in (own | {"states": t * 2}).items()}
    return write(path, arrays | more)


def test_robomimics_demos_come_in_order_and_stay_apart(tmp_path):
    assert_steps(imported(demos(tmp_path / "a.hdf5")), lambda obs: obs["x"], states=OBS * 2)


@once
def test_keys_choose_a_demos_arrays_a_mask_or_one_group(tmp_path):
    path = demos(tmp_path / "a.hdf5", returns=[7, 8])
    assert imported(path, keys=["returns"], end_key=None)[:]["returns"].tolist() == [7, 8]
    rows = imported(path, keys=["actions"])[:]
    np.testing.assert_equal(rows, {key: ROWS[key] for key in ("action", *SIX[-2:])})
    assert imported(path, keys=["mask/valid"])[:]["obs"]["x"].tolist() == [100, 101, 102]
    rows = imported(path, keys=["data/demo_2/states"], end_key=None)[:]
    assert rows["data"]["demo_2"]["states"].tolist() == [40, 42]
    for options, words in [
        ({"keys": ["data"]}, "as they are within one"),
        ({"keys": ["mask/valids"]}, "Did you mean 'mask/valid'"),
        ({"keys": ["action"]}, "Did you mean 'actions'"),
        ({"end_key": "dones"}, "end_key means nothing"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            imported(path, **options)


@once
@pytest.mark.parametrize("group", ["data/demo_{}", "{}", "runs/traj_{}"])
def test_groups_of_observations_alone_keep_every_row_and_gain_no_reward(tmp_path, group):
    rb = imported(write(tmp_path / "a.h5", {f"{group.format(n)}/obs": t for n, t in SEEN.items()}))
    assert list(rb[:]) == ["obs", "terminated", "truncated"] and not rb[:]["terminated"].any()
    assert rb[:]["obs"][rb[:]["truncated"]].tolist() == [22, 103]
    assert [t for t, _ in pairs(rb, lambda batch: batch["obs"])] == [20, 21, 100, 101, 102]


@pytest.mark.parametrize("is_tuple", [False, True])
def test_d3rlpys_episodes_give_its_transitions(tmp_path, is_tuple):
    arrays = {"columns": ["observations"], "num_episodes": 3, "version": "2.1"}
    for n, t in enumerate([SEEN[2][:-1], np.array([50]), SEEN[10]]):
        seen = {f"_{part}": t + part for part in range(11)} if is_tuple else {"": t}
        arrays |= {f"observations_{n}{part}": own for part, own in seen.items()}
        arrays |= {f"actions_{n}": -t, f"rewards_{n}": t[:, None] / 2, f"terminated_{n}": n == 0}
    rb = imported(write(tmp_path / "a.h5", arrays))
    pick = (lambda obs: obs[10] - 10) if is_tuple else (lambda obs: obs)
    assert_steps(rb, pick, next_obs=[21, 21, 101, 102, 103])
    with pytest.raises(FormatError, match="Dump it again"):
        imported(write(tmp_path / "a.h5", arrays | {"version": "2.0"}))


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_one_more_observation_than_actions_gives_the_next(tmp_path, suffix):
    for number, seen in SEEN.items():
        t = seen[:-1]
        arrays = {"observations": seen, "actions": -t, "rewards": t / 2, "terminals": t == 21}
        write(tmp_path / f"episode_{number}{suffix}", arrays | {"seed": 7})
    (tmp_path / f"._episode_2{suffix}").write_text("a resource fork")
    (tmp_path / "metadata.json").write_text("{}")
    assert_steps(imported(tmp_path))


def with_dummy(seen):
    before = np.append(0, seen[:-1])
    return {"action": -before, "reward": before[:, None] / 2, "discount": (seen != 22)[:, None] * 1}


@pytest.mark.parametrize("name", ["20210101T120000_{}_{}.npz", "episode{}.npz"])
def test_drqs_first_action_and_reward_are_dummies(tmp_path, name):
    for number, seen in SEEN.items():
        arrays = {"observation": seen, "physics": seen * 2, **with_dummy(seen)}
        write(tmp_path / name.format(number, len(seen) - 1), arrays)
    assert_steps(imported(tmp_path), physics=OBS * 2, next_physics=OBS * 2 + 2)
    assert_steps(
        imported(tmp_path, keys=["observation", "discount"]), discount=(OBS != 21)[:, None]
    )


def test_dreamers_episode_files_are_aligned_as_drqs(tmp_path):
    for number, seen in SEEN.items():
        marks = {"is_first": seen % 10 == 0, "is_terminal": seen == 22, "logprob": seen}
        name = f"20230101T120000-{number}-{len(seen)}.npz"
        write(tmp_path / name, {"image": seen, **with_dummy(seen), **marks})
    rb = imported(tmp_path)
    assert_steps(rb, lambda obs: obs["image"])
    assert list(rb[:]["obs"]) == ["image"]


@once
def test_steps_whose_alignment_does_not_show_stay_as_they_are(tmp_path):
    for number, t in SEEN.items():
        write(
            tmp_path / f"{number}.npz", {"observation": t, "action": t, "reward": t, "discount": t}
        )
    with pytest.warns(UserWarning, match="as they are"):
        rb = imported(tmp_path)
    t = np.concatenate(list(SEEN.values()))
    np.testing.assert_equal(
        rb[:], dict.fromkeys(["observation", "action", "reward", "discount"], t)
    )


def test_dreamerv3s_chunks_are_joined_by_their_names(tmp_path):
    """Env "a" has two episodes in three chunks. Env "x" loses a chunk, and abandons an episode."""
    for name, items in {
        "1-a-b-2": [20, 21, 77],
        "1-a-0-1": [20],
        "3-b-c-2": [22, 100],
        "5-c-d-3": [101, 102, 103],
        "6-x-y-4": [30, 31, 40, 41],
        "7-z-0-2": [45, 46],
    }.items():
        t = np.array(items)
        marks = {"is_first": t % 10 == 0, "is_last": np.isin(t, (22, 103)), "is_terminal": t == 22}
        arrays = {"vector": t, "action": -t, "reward": (t - 1) / 2, "stepid": t, "dyn/deter": t}
        write(tmp_path / f"20250101T120000F00000{name}.npz", arrays | marks)
    rb, t = imported(tmp_path), np.append(OBS, [30, 40, 45])
    flags = {"terminated": t == 21, "truncated": t == 102}
    np.testing.assert_equal(
        rb[:],
        {"obs": {"vector": t}, "action": -t, "reward": t / 2, "next_obs": {"vector": t + 1}}
        | flags,
    )
    assert pairs(rb, lambda batch: batch["obs"]["vector"]) == [[20, 21], [100, 101], [101, 102]]
    assert import_rows(ReplayBuffer(8), tmp_path) == 8


@once
def test_alohas_padded_jpegs_become_the_frames_that_were_recorded(tmp_path):
    for number, t in SEEN.items():
        padded = np.zeros((len(t), 900 + number), np.uint8)
        for row, level in zip(padded, t.tolist(), strict=True):
            Image.new("RGB", (16, 8), (250, level, 0)).save(file := io.BytesIO(), "JPEG")
            row[: file.tell()] = list(file.getvalue())
        arrays = {"observations/qpos": t, "observations/images/top": padded, "action": -t}
        write(tmp_path / f"episode_{number}.hdf5", arrays | {"compress_len": np.ones((1, len(t)))})
    rows = imported(tmp_path)[:]
    t, frames = rows["obs"]["qpos"], rows["obs"]["images"]["top"]
    assert list(rows) == ["obs", "action", "terminated", "truncated"]
    assert (t.tolist(), frames.shape) == ([20, 21, 22, 100, 101, 102, 103], (7, 8, 16, 3))
    np.testing.assert_allclose(frames[:, 0, 0], [[0, level, 250] for level in t], atol=3)


@once
def test_long_text_gets_room_or_is_refused_first(tmp_path):
    said = ["short", "é" * 300]
    for number, text in enumerate(said):
        write(tmp_path / f"{number}.h5", {"action": [number], "said": [text]})
    assert imported(tmp_path)[:]["said"] == said
    rb = ReplayBuffer(9, schema=imported(tmp_path).schema | {"said": Text(599)})
    with pytest.raises(SchemaError, match=r"Text\(600\)"):
        import_rows(rb, tmp_path)
    assert len(rb) == 0


@once
def test_a_bad_last_episode_is_named_and_changes_nothing(tmp_path):
    good, rb = {"obs": np.arange(4), "action": np.arange(3)}, ReplayBuffer(99)
    write(tmp_path / "a.npz", good)
    last = tmp_path / "b.npz"
    for change, words in [
        ({"obs": np.arange(5)}, r"has 3 steps, and 'obs' has shape \(5,\)"),
        ({"obs": np.arange(3)}, "with one more than its steps"),
        ({"obs": np.ones((4, 2))}, r"as numbers of shape \(2,\)"),
        ({"reward": np.ones(3)}, "'reward' as absent"),
        ({"reward": np.ones(4)}, r"'reward' has shape \(4,\)"),
        ({"done": np.ones(4)}, "one flag for each step"),
        ({"truncated": [0, 1, 0]}, "several episodes, by its 'truncated'"),
        ({"episode_id": [4, 4, 5]}, "several episodes, by its 'episode_id'"),
        ({"actions": np.arange(3)}, "mean the same"),
        ({"obs": np.array([{}] * 4)}, "pickled"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"PK\x03\x04", "damaged"),
    ]:
        last.write_bytes(change) if isinstance(change, bytes) else write(last, good | change)
        with pytest.raises(FormatError, match=words) as refusal:
            import_rows(rb, tmp_path)
        assert "b.npz" in str(refusal.value)
    last.unlink()
    export_rows(imported(tmp_path), last)
    with pytest.raises(FormatError, match="its own path"):
        import_rows(rb, tmp_path)
    assert rb.schema is None


@once
def test_hdf5_may_name_only_files_in_its_own_folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for place in tmp_path, folder:
        write(place / "other.h5", {"x": np.arange(3)})
    link = {"x": h5py.ExternalLink("other.h5", "x")}
    assert imported(write(folder / "a.h5", link), end_key=None)[:]["x"].tolist() == [0, 1, 2]
    layout = h5py.VirtualLayout((3,), int)
    layout[:] = h5py.VirtualSource("../other.h5", "x", (3,))
    for make in (
        lambda file: file.update(x=h5py.ExternalLink("../other.h5", "x")),
        lambda file: file.create_virtual_dataset("x", layout),
        lambda file: file.create_dataset("x", (3,), "u1", external=str(tmp_path / "other.h5")),
    ):
        with h5py.File(folder / "a.h5", "w") as file:
            make(file)
        with pytest.raises(FormatError, match="outside its folder"):
            imported(folder / "a.h5")


def test_episodes_whose_dtypes_share_no_exact_one_are_refused(tmp_path):
    np.savez(tmp_path / "0.npz", x=np.array([1, 2], np.uint64))
    np.savez(tmp_path / "1.npz", x=np.array([-3, 4]))
    assert imported(tmp_path)[:]["x"].tolist() == [1, 2, -3, 4]
    np.savez(tmp_path / "1.npz", x=np.array([-3, 2**60 + 1]))
    with pytest.raises(FormatError, match="Give it one dtype"):
        imported(tmp_path)
