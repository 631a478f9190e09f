"""LeRobot's datasets, laid out as its releases 0.3 and 0.4 write them."""

import io
import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from test_datasets import chunk_bytes, once, pairs, table  # noqa: F401

from helpers import cli
from rbclient import Compressed, Field, FormatError, ReplayBuffer, SchemaError, Text, connect
from rbclient.integrations.files import import_rows

FPS, TASKS = 2, ["lift", "é" * 200]
EPISODE, FRAME = np.repeat([0, 1, 2], [3, 2, 4]), np.array([0, 1, 2, 0, 1, 0, 1, 2, 3])
INDEX = np.arange(9)
KINDS = {"cam.top": "video", "cam.wrist": "image", "action": "float32", "timestamp": "float32"}
KINDS |= dict.fromkeys(["episode_index", "index", "task_index"], "int64")
OLD = {
    "codebase_version": "v2.1",
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
NEW = {
    "codebase_version": "v3.0",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
STEPS, EPISODES = "data/chunk-000/file-001.parquet", "meta/episodes/chunk-000/file-000.parquet"
VIDEO = "videos/cam.top/chunk-000/file-001.mp4"


def picture(index):
    return np.full((16, 32, 3), (20 * index + 20, 0, 200), np.uint8)


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path, indices):
    with av.open(str(made(path)), "w") as file:
        stream = file.add_stream("libx264", FPS, options={"crf": "5", "g": "4", "threads": "1"})
        stream.height, stream.width = 16, 32
        for index in indices:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture(index), format="rgb24")))
        file.mux(stream.encode())


def write_steps(path, rows):
    images = []
    for index in INDEX[rows]:
        Image.fromarray(picture(index)).save(file := io.BytesIO(), "PNG")
        images.append({"bytes": file.getvalue(), "path": "frame.png"})
    steps = {
        "cam.wrist": images,
        "action": pa.array([[n, -n] for n in INDEX[rows]], pa.list_(pa.float32(), 2)),
        "timestamp": (FRAME[rows] / FPS).astype("f4"),
        "episode_index": EPISODE[rows],
        "index": INDEX[rows],
        "task_index": INDEX[rows] // 8,
    }
    pq.write_table(pa.table(steps), made(path), row_group_size=4)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """In version 3, the videos hold frames that no episode uses, and not in the episodes' order."""
    top = tmp_path_factory.mktemp("lerobot")
    old, new = top / "v2", top / "v3"
    features = {name: {"dtype": kind} for name, kind in KINDS.items()}
    info = {"fps": FPS, "total_frames": 9, "chunks_size": 2, "features": features}
    for folder, own in (old, OLD), (new, NEW):
        made(folder / "meta/info.json").write_text(json.dumps(info | own))

    episodes = {"episode_index": [0, 1, 2], "length": [3, 2, 4]}
    tasks = {"task_index": [1, 0], "task": TASKS[::-1]}
    for name, columns in ("episodes", episodes), ("tasks", tasks):
        lines = map(json.dumps, pa.table(columns).to_pylist())
        (old / f"meta/{name}.jsonl").write_text("\n".join(lines))
    for n in range(3):
        place = {"episode_chunk": n // 2, "episode_index": n, "video_key": "cam.top"}
        write_steps(old / OLD["data_path"].format(**place), n == EPISODE)
        write_video(old / OLD["video_path"].format(**place), INDEX[n == EPISODE])

    clips = {"chunk_index": [0] * 3, "file_index": [0, 1, 1]}
    clips |= {"from_timestamp": [0, 3.5, 0.5], "to_timestamp": [1.5, 4.5, 2.5]}
    episodes |= {f"videos/cam.top/{name}": own for name, own in clips.items()}
    pq.write_table(pa.table(episodes), made(new / EPISODES))
    tasks["__index_level_0__"] = tasks.pop("task")
    pq.write_table(pa.table(tasks), new / "meta/tasks.parquet")
    write_steps(new / STEPS.replace("001", "000"), EPISODE < 2)
    write_steps(new / STEPS, EPISODE == 2)
    write_video(new / VIDEO.replace("001", "000"), [0, 1, 2])
    write_video(new / VIDEO, [11, 5, 6, 7, 8, 11, 11, 3, 4])
    return top


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_each_step_gets_its_own_frames_and_task(datasets, version):
    rb = table(end_key=None)
    assert import_rows(rb, datasets / version) == 9
    rows, frames = rb[:], np.stack([picture(n).transpose(2, 0, 1) for n in INDEX])
    assert list(rows) == [*KINDS, "task"] and rows["cam.top"].dtype == np.uint8
    np.testing.assert_allclose(rows["cam.top"].astype(int), frames, atol=6)
    np.testing.assert_equal(rows["cam.wrist"], frames)
    assert rows["action"].tolist() == [[n, -n] for n in INDEX]
    assert rows["task"] == TASKS[:1] * 8 + TASKS[1:]
    assert pairs(rb, lambda batch: batch["index"]) == [[n, n + 1] for n in (0, 1, 3, 5, 6, 7)]


@once
def test_a_declared_table_takes_the_chosen_features(datasets):
    schema = {"cam.wrist": Field((3, 16, 32), "uint8", scale=1 / 255), "task": Text(400)}
    import_rows(rb := ReplayBuffer(9, schema=schema), datasets / "v3", keys=list(schema))
    assert rb[8]["cam.wrist"][:, 0, 0].tolist() == (picture(8)[0, 0] / np.float32(255)).tolist()
    schema = {"cam.wrist": Compressed((3, 16, 32)), "task": Text(400, mean=100)}
    import_rows(rb := ReplayBuffer(9, schema=schema), datasets / "v3", keys=list(schema))
    assert (rb[8]["cam.wrist"][:, 0, 0].tolist(), rb[8]["task"]) == ([180, 0, 200], TASKS[1])
    rb = ReplayBuffer(9, schema={"task": Text()})
    with pytest.raises(SchemaError, match=r"Text\(400\)"):
        import_rows(rb, datasets / "v3", keys=["task"])
    assert len(rb) == 0


@once
def test_the_command_needs_no_video_that_it_leaves_out(datasets, tmp_path, serve):
    shutil.copytree(datasets / "v2", tmp_path / "v2", ignore=shutil.ignore_patterns("videos"))
    address = serve(capacity=9).address
    cli("import", address, tmp_path / "v2", "--keys", "index", "task")
    assert connect(address)[8] == {"index": 8, "task": TASKS[1]}


def info(**changes):
    return "meta/info.json", lambda f: f.write_text(json.dumps(json.loads(f.read_text()) | changes))


def column(path, name, values):
    def change(file):
        pq.write_table(pq.read_table(file).drop_columns(name).append_column(name, [values]), file)

    return path, change


def pointer(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\n")


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@once
def test_a_bad_dataset_is_refused_before_any_row(datasets, tmp_path):
    rb = ReplayBuffer(9)
    for number, (path, change, words) in enumerate(
        [
            (*info(codebase_version="v4.0"), "upgrade rbserver"),
            (*info(video_path=f"../0/{VIDEO}"), "outside its folder"),
            (*info(video_path=str(datasets / "v3" / VIDEO)), "outside its folder"),
            (*info(total_frames=10), "episodes have 9"),
            (*info(features=[]), r"info\.json' is damaged"),
            (VIDEO, pointer, "Git LFS pointer"),
            (STEPS, pointer, "Git LFS pointer"),
            (VIDEO, lambda file: file.unlink(), "lacks its file"),
            (STEPS, lambda file: file.unlink(), "Parquet files have 5"),
            (VIDEO, halve, r"001\.mp4' is damaged"),
            (STEPS, halve, r"001\.parquet' is damaged"),
            (VIDEO, lambda file: write_video(file, range(8)), "no frame for the step at 4.000"),
            (*column(EPISODES, "videos/cam.top/to_timestamp", [1.5, 4.5, 2]), "no frame"),
            (*column(EPISODES, "length", [2, 3, 4]), "episode 1 .* not the 3"),
            (*column(STEPS, "timestamp", [0, 1, 0.5, 1.5]), "in order"),
            (*column(STEPS, "task_index", [0, 0, 0, 2]), "the task 2"),
            (
                STEPS,
                lambda f: pq.write_table(pq.read_table(f).drop_columns("action"), f),
                "no column",
            ),
        ]
    ):
        change(shutil.copytree(datasets / "v3", tmp_path / str(number)) / path)
        with pytest.raises(FormatError, match=words):
            import_rows(rb, tmp_path / str(number))
        assert rb.schema is None


@once
@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("timestamp", [0.25, 0.5, 1, 1.5], "no frame for the step at 0.750"),
        ("cam.wrist", [{"bytes": b"no image", "path": ""}] * 4, "image of 'cam.wrist' is damaged"),
        ("cam.wrist", [{"bytes": b"", "path": "../a.png"}] * 4, "outside its folder"),
    ],
)
def test_no_other_picture_stands_in_for_a_missing_one(datasets, tmp_path, name, values, words):
    column(STEPS, name, values)[1](shutil.copytree(datasets / "v3", tmp_path / "v3") / STEPS)
    with pytest.raises(FormatError, match=f"{words}.*first 5 rows"):
        import_rows(rb := table(end_key=None), tmp_path / "v3")
    assert rb[:]["index"].tolist() == [0, 1, 2, 3, 4]
