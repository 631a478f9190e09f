"""LeRobot's datasets of versions 2 and 3: steps in Parquet, and cameras in it or in videos."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations.datasets import arrow, base, foreign, pictures
from rbclient.integrations.datasets.base import Chunk, Dataset
from rbclient.integrations.datasets.episodes import by_number
from rbserver.errors import FormatError
from rbserver.snapshots import transfer
from rbserver.values import show

INFO = "meta/info.json"
_BLANK = re.compile(r"\{(\w+)(?::0(\d)d)?\}")
_AGAIN = "Download all of the dataset again."


class _Clip(NamedTuple):
    file: Path
    start_s: float
    stop_s: float


class _Episode(NamedTuple):
    number: int
    steps: int
    clips: dict[str, _Clip]


def read(folder: Path, keys: object) -> Dataset:
    source = _Source(folder, keys)
    text_bytes = source.check()
    return Dataset(
        sum(own.steps for own in source.episodes), source.chunks(), text_bytes=text_bytes
    )


class _Source:
    def __init__(self, folder: Path, keys: object) -> None:
        self.folder = folder
        with foreign.reading(folder / INFO):
            self.info = json.loads(foreign.inside(folder, INFO).read_bytes())
            version = self.info.get("codebase_version")
            if version not in ("v2.0", "v2.1", "v3.0"):
                raise FormatError(
                    f"{str(folder / INFO)!r} gives the codebase_version {show(version)}, and "
                    "LeRobot's v2.0, v2.1 and v3.0 are read. Convert it, or upgrade rbserver."
                )
            self.kinds = {name: own["dtype"] for name, own in self.info["features"].items()}
            self.fps = float(self.info["fps"])
        is_old = version != "v3.0"
        #: The strings that "task_index" and "subtask_index" stand for.
        self.labels = {
            name: self._labels(name, is_old)
            for name in ("task", "subtask")
            if f"{name}_index" in self.kinds
            and name not in self.kinds
            and (name == "task" or (folder / "meta/subtasks.parquet").exists())
        }
        self.names = base.chosen([*self.kinds, *self.labels], keys)
        self.labels = {name: own for name, own in self.labels.items() if name in self.names}
        self.cameras = [name for name in self.names if self.kinds.get(name) == "video"]
        self.episodes, self.files = self._version_2() if is_old else self._version_3()
        if (steps := sum(own.steps for own in self.episodes)) != self.info["total_frames"]:
            raise FormatError(
                f"{str(folder)!r} states {show(self.info['total_frames'])} frames, but its "
                f"episodes have {steps:,}. {_AGAIN}"
            )

    def _lines(self, name: str) -> list[Any]:
        with foreign.reading(file := foreign.inside(self.folder, name)):
            return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]

    def _labels(self, name: str, is_old: bool) -> dict[int, str]:
        if is_old:
            return {line["task_index"]: line["task"] for line in self._lines("meta/tasks.jsonl")}
        file = foreign.inside(self.folder, f"meta/{name}s.parquet")
        with arrow.opened(file) as opened:
            table = opened.read().to_pydict()
            texts = table[name if name in table else "__index_level_0__"]
            return dict(zip(table[f"{name}_index"], texts, strict=True))

    def _file(self, template: str, **blanks: object) -> Path:
        named = _BLANK.sub(lambda m: str(blanks[m[1]]).zfill(int(m[2] or 0)), self.info[template])
        return foreign.inside(self.folder, named)

    def _files(self, pattern: str) -> list[Path]:
        names = [str(file.relative_to(self.folder)) for file in self.folder.glob(pattern)]
        return [foreign.inside(self.folder, name) for name in sorted(names, key=by_number)]

    def _version_2(self) -> tuple[list[_Episode], list[Path]]:
        episodes, files = [], []
        for line in self._lines("meta/episodes.jsonl"):
            number = line["episode_index"]
            place = {"episode_index": number, "episode_chunk": number // self.info["chunks_size"]}
            clips = {
                name: _Clip(self._file("video_path", video_key=name, **place), 0, math.inf)
                for name in self.cameras
            }
            episodes.append(_Episode(number, line["length"], clips))
            files.append(self._file("data_path", **place))
        return episodes, files

    def _version_3(self) -> tuple[list[_Episode], list[Path]]:
        """As LeRobot does, it takes the files of steps that are there, not those that are named."""
        parts = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        names = [
            "episode_index",
            "length",
            *(f"videos/{c}/{p}" for c in self.cameras for p in parts),
        ]

        def clip(line: dict[str, Any], name: str) -> _Clip:
            chunk, file, *times = (line[f"videos/{name}/{part}"] for part in parts)
            place = {"video_key": name, "chunk_index": int(chunk), "file_index": int(file)}
            return _Clip(self._file("video_path", **place), *times)

        episodes = [
            _Episode(
                line["episode_index"], line["length"], {c: clip(line, c) for c in self.cameras}
            )
            for file in self._files("meta/episodes/*/[!.]*.parquet")
            for batch in arrow.batches(file, names, 1024)
            for line in batch.to_pylist()
        ]
        return episodes, self._files("data/*/[!.]*.parquet")

    def _stored(self, names: list[str]) -> list[str]:
        """The columns among `names`, and those that cameras and labels need."""
        names = [name for name in names if name in self.kinds and name not in self.cameras]
        names += ["episode_index", "timestamp", *(f"{name}_index" for name in self.labels)]
        return list(dict.fromkeys(names))

    def _steps(self, names: list[str], rows: int) -> Callable[[int], Iterator[Any]]:
        names = self._stored(names)
        return arrow.pieces(b for file in self.files for b in arrow.batches(file, names, rows))

    @contextlib.contextmanager
    def _videos(self) -> Iterator[Any]:
        """Gives the video of a camera's clip, which stays open until that camera needs another."""
        videos: dict[str, pictures.Video] = {}

        def video_of(name: str, clip: _Clip) -> pictures.Video:
            if name in videos and videos[name].path != clip.file:
                videos.pop(name).close()
            if name not in videos:
                videos[name] = pictures.Video(clip.file, self.fps)
            return videos[name]

        try:
            yield video_of
        finally:
            for video in videos.values():
                video.close()

    def check(self) -> dict[Any, int]:
        """Refuse what shows without decoding a picture, and return each text's longest bytes."""
        stored = 0
        for file in self.files:
            with arrow.opened(file, self._stored(self.names)) as opened:
                stored += opened.metadata.num_rows
        if stored != self.info["total_frames"]:
            raise FormatError(
                f"{str(self.folder)!r} states {self.info['total_frames']:,} frames, but its "
                f"Parquet files have {stored:,}. {_AGAIN}"
            )
        texts = [name for name in self.names if self.kinds.get(name) == "string"]
        longest = {name: base.longest(self.labels.get(name, {}).values()) for name in self.names}
        take, sizes = self._steps(texts, 8192), dict[str, tuple[int, int]]()
        bar = transfer.progress_bar("Checking", len(self.episodes), " episodes")
        with self._videos() as video_of, bar as progress:
            for episode in self.episodes:
                for piece in take(episode.steps):
                    times_s = self._check_steps(episode, piece)
                    for name in texts:
                        longest[name] = max(
                            longest[name], base.longest(arrow.to_numpy(piece[name], name).flat)
                        )
                    for name, clip in episode.clips.items():
                        video = video_of(name, clip)
                        _check_clip(clip, video, times_s, sizes.setdefault(name, video.size))
                progress(1)
        return {(name,): longest[name] for name in (*texts, *self.labels)}

    def _check_steps(self, episode: _Episode, piece: Any) -> NDArray[Any]:
        times_s = _numbers(piece, "timestamp")
        if (_numbers(piece, "episode_index") != episode.number).any() or not (
            np.diff(times_s) >= 0
        ).all():
            raise FormatError(
                f"The steps of episode {episode.number} in {str(self.folder)!r} are not the "
                f"{episode.steps:,} that its metadata states, in order. {_AGAIN}"
            )
        for name, labels in self.labels.items():
            for index in set(_numbers(piece, f"{name}_index").tolist()) - labels.keys():
                raise FormatError(
                    f"Episode {episode.number} has the {name} {index:g}, which "
                    f"{str(self.folder)!r} does not list. Leave out {name!r} with keys=, or --keys."
                )
        return times_s

    def chunks(self) -> Iterator[Chunk]:
        if not (episodes := [episode for episode in self.episodes if episode.steps]):
            return
        with self._videos() as video_of:
            first = self._row_tree(episodes[0], next(self._steps(self.names, 1)(1)), video_of)
            rows = arrow.batch_rows(sum(leaf.nbytes for leaf in first.values()))
            take = self._steps(self.names, rows)
            for episode in episodes:
                for piece in take(episode.steps):
                    yield self._row_tree(episode, piece, video_of), len(piece), False
                yield None, 0, True

    def _row_tree(self, episode: _Episode, piece: Any, video_of: Any) -> dict[str, NDArray[Any]]:
        def column(name: str) -> NDArray[Any]:
            if name in self.labels:
                indices = _numbers(piece, f"{name}_index").tolist()
                return np.array([self.labels[name][index] for index in indices], object)
            if clip := episode.clips.get(name):
                frames = video_of(name, clip).frames(clip.start_s + _numbers(piece, "timestamp"))
            elif self.kinds[name] == "image":
                frames = np.stack([self._image(name, own) for own in piece[name].to_pylist()])
            else:
                return arrow.to_numpy(piece[name], name)
            return np.ascontiguousarray(frames.transpose(0, 3, 1, 2))

        return {name: column(name) for name in self.names}

    def _image(self, name: str, image: dict[str, Any]) -> NDArray[Any]:
        encoded = image["bytes"] or foreign.inside(self.folder, image["path"]).read_bytes()
        return pictures.decode(encoded, name)


def _numbers(piece: Any, name: str) -> NDArray[np.float64]:
    return arrow.to_numpy(piece[name], name).reshape(len(piece)).astype(np.float64)


def _check_clip(clip: _Clip, video: pictures.Video, times_s: Any, size: tuple[int, int]) -> None:
    if video.size != size or video.bits > 8:
        raise FormatError(
            f"{str(video.path)!r} has frames of {video.size} with {video.bits} bits, and its "
            f"camera needs {size} with 8. Leave the camera out with keys=, or --keys."
        )
    # Beyond its clip, a step would get a frame of another episode.
    if times_s[0] < -video.slack_s:
        raise video.lacks(clip.start_s + times_s[0])
    if not clip.start_s + times_s[-1] < min(clip.stop_s, video.end_s) - video.slack_s:
        raise video.lacks(clip.start_s + times_s[-1])
