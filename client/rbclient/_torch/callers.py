"""Telling which of torch's classes a call has come through."""

import sys
import traceback
from types import FrameType


def _owner(frame: FrameType) -> str:
    if sys.version_info >= (3, 11):
        return frame.f_code.co_qualname
    return type(frame.f_locals.get("self")).__name__


def any_class_starts_with(prefix: str) -> bool:
    return any(_owner(frame).startswith(prefix) for frame, _ in traceback.walk_stack(None))
