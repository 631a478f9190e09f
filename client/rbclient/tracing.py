"""Telling traced calls from eager ones, and naming handles to the ops, without importing torch."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from rbclient.handle import Handle

P = ParamSpec("P")
T = TypeVar("T")

_by_address: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()
_tokenless: "weakref.WeakSet[Handle]" = weakref.WeakSet()


def is_tracing() -> bool:
    try:
        return sys.modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # Torch is not loaded, or not yet all of it.
        return False


def untraced(method: Callable[P, T]) -> Callable[P, T]:
    """Make a method run eagerly, behind a graph break, when compiled code calls it."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_tracing():
            from rbclient import traced

            return traced.run_eagerly(method, *args, **kwargs)  # type: ignore[no-any-return]
        return method(*args, **kwargs)

    return call


def register(handle: "Handle") -> None:
    """Give a handle its token: the table's control words, as a tensor that ops take read-only."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "inference_mode"):
        _tokenless.add(handle)
        return
    _hide_from_dynamo()
    with torch.inference_mode(False):  # Every token must pass the same guards.
        token = torch.frombuffer(handle.table.control_memory(), dtype=torch.int64)
        handle.token = token.clone() if handle.shares_table else token
    _by_address[handle.token.data_ptr()] = handle


def register_waiting() -> None:
    """For the handles that were made before torch was imported."""
    for _ in range(len(_tokenless)):
        with contextlib.suppress(KeyError):
            register(_tokenless.pop())


@functools.cache
def _hide_from_dynamo() -> None:
    """Where dynamo gives up on a frame, it still compiles the frames that it calls. That would
    trace the eager code piecemeal, NumPy calls and all."""
    from rbclient.drawing import Drawer
    from rbclient.forms import Form
    from rbclient.handle import Handle
    from rbclient.recording import Recorder
    from rbclient.updating import Updater

    with contextlib.suppress(AttributeError):  # Older torch.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for kind in (Handle, Drawer, Form, Recorder, Updater):
            for method in filter(inspect.isfunction, vars(kind).values()):
                frames.set_code_exec_strategy(method.__code__, never)


def handle_of(token: Any) -> "Handle":
    return _by_address[token.data_ptr()]
