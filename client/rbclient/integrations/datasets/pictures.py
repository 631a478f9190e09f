"""Decoding images and videos, to arrays of [height, width, channels]."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbclient.integrations.datasets.base import library
from rbserver.errors import FormatError
from rbserver.values import show

_IMAGES = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}  # A playlist could name any other file.
_SEEK_S = 2  # A frame further ahead is sought, and not decoded up to.


def decode(encoded: bytes, name: str) -> NDArray[Any]:
    pillow = library("PIL.Image")
    try:
        return np.atleast_3d(np.asarray(pillow.open(io.BytesIO(encoded), formats=_IMAGES)))
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise FormatError(
            f"An image of {show(name)} is damaged ({show(error)}). Download the dataset again."
        ) from None


class Video:
    """Gives the frame at each time, and never a neighbour in its place."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path = path
        with self._decoding():
            self._file = library("av").open(str(path.absolute()), container_options=_CONTAINERS)
        if not self._file.streams.video or not self._file.streams.video[0].format:
            self.close()
            raise FormatError(f"{str(path)!r} holds no video that PyAV reads. Download it again.")
        stream = self._stream = self._file.streams.video[0]
        stream.thread_type = "AUTO"
        self.size = stream.height, stream.width
        self.bits = max(component.bits for component in stream.format.components)
        self.slack_s = 0.25 / max(fps, float(stream.average_rate or 0))
        ticks = (stream.start_time or 0) + stream.duration if stream.duration else np.inf
        self.end_s = float(ticks * stream.time_base)
        self._frames = self._file.decode(stream)
        self._frame: Any = None

    def close(self) -> None:
        self._file.close()

    def frames(self, times_s: NDArray[Any]) -> NDArray[np.uint8]:
        with self._decoding():
            return np.stack([self._at(time_s) for time_s in times_s.tolist()])

    def _at(self, time_s: float) -> Any:
        if not -self.slack_s <= time_s - (self._frame.time if self._frame else 0) <= _SEEK_S:
            ticks = int(max(time_s - self.slack_s, 0) / self._stream.time_base)
            self._file.seek(ticks, stream=self._stream)
            self._frames, self._frame = self._file.decode(self._stream), None
        while self._frame is None or self._frame.time < time_s - self.slack_s:
            self._frame = next(self._frames, None)
            if self._frame is None:
                raise self.lacks(time_s)
        if self._frame.time > time_s + self.slack_s or self._frame.is_corrupt:
            raise self.lacks(time_s)
        return self._frame.to_ndarray(format="rgb24")

    def lacks(self, time_s: float) -> FormatError:
        return FormatError(
            f"{str(self.path)!r} has no frame for the step at {time_s:.3f} s. Download the dataset "
            "again, or leave this camera out with keys=, or --keys."
        )

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except library("av").FFmpegError as error:
            raise FormatError(
                f"{str(self.path)!r} is damaged, or is no video that PyAV reads ({error.strerror})."
                " Download it again."
            ) from None
