"""A remote client's call, whose parts are checked as they are read, and its answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rbserver import values
from rbserver.table.attachment import AT_ONCE
from rbserver.wire.messages import Message
from rbserver.wire.payloads import malformed


class Answer(NamedTuple):
    message: Message
    frames: Sequence[Any] = ()


class Later(Exception):
    """The call would hold up other clients, and has done nothing that a second try repeats."""


@dataclass(slots=True)
class Call:
    message: Message
    frames: list[memoryview]
    at_once: bool = False

    def number(self, name: str, lowest: int = 0, highest: int = 2**61) -> int:
        value = self.message.get(name)
        if type(value) is not int or not lowest <= value <= highest:
            raise malformed(repr(name))
        return value

    def flag(self, name: str) -> bool:
        return self.message.get(name) is True

    def parts(self, count: int) -> list[memoryview]:
        if len(self.frames) != count:
            raise malformed("number of frames")
        return self.frames

    @property
    def timeout(self) -> float:
        return AT_ONCE if self.at_once else values.seconds(self.message.get("timeout"))


def array_of(frame: memoryview, dtype: str, shape: Sequence[int] | None = None) -> Any:
    """A copy, because a frame may lie at any address."""
    if len(frame) % 8 or (shape is not None and len(frame) != 8 * math.prod(shape)):
        raise malformed("array")
    return np.frombuffer(frame, dtype).reshape(-1 if shape is None else shape).copy()
