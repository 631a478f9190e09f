"""Telling traced calls from eager ones, and naming handles to the ops, without importing torch."""

import contextlib
import functools
import importlib
import inspect
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from rbclient import shortcuts
from rbserver.errors import ArgumentError

if TYPE_CHECKING:
    from rbclient.handle import Handle

P = ParamSpec("P")
T = TypeVar("T")

OLDEST_TORCH = "2.8"  # That compiles.

_by_number: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()
#: By the id of its token. A plain dict, because every compiled call looks here.
HANDLES: dict[int, "weakref.ref[Handle]"] = {}
_tokenless: "weakref.WeakSet[Handle]" = weakref.WeakSet()


def is_tracing() -> bool:
    try:
        compiler = sys.modules["torch.compiler"]  # By way of `torch`, it would cost a slow guard.
        return compiler.is_dynamo_compiling() or (compiler.is_exporting() and _is_recorded())
    except (KeyError, AttributeError):  # Torch is not loaded, or not yet all of it.
        return False


def _is_recorded() -> bool:
    """Whether this thread is the one that exports. The others go on calling eagerly.

    Torch 2.13 shows them its proxy mode too, but not its function modes.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.overrides import has_torch_function

    return get_proxy_mode() is not None and has_torch_function((None,))


def untraced(method: Callable[P, T]) -> Callable[P, T]:
    """Make a method run eagerly, behind a graph break, when compiled code calls it."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_tracing():
            from rbclient import traced

            return traced.run_eagerly(method, *args, **kwargs)  # type: ignore[no-any-return]
        return method(*args, **kwargs)

    return call


def plain_scalar(number: int) -> Any:
    """An int64 on the CPU that passes the same guards, whatever modes and defaults are in force."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(number.to_bytes(8, sys.byteorder)), dtype=torch.int64)


def register(handle: "Handle") -> None:
    """Give a handle its token: a tensor with a random number, which names it to the ops."""
    if not join_torch():
        _tokenless.add(handle)
        return
    number = secrets.randbits(63)
    handle.token = plain_scalar(number)
    _by_number[number], place = handle, id(handle.token)
    HANDLES[place] = weakref.ref(handle, lambda _: HANDLES.pop(place))


def register_waiting() -> None:
    """For the handles that were made before torch was imported."""
    for _ in range(len(_tokenless)):
        with contextlib.suppress(KeyError):
            register(_tokenless.pop())


def join_torch() -> bool:
    """Whether torch is loaded. If so, it has the ops, which an exported program may ask for."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "compiler"):
        return False
    _hide_from_dynamo()
    if torch.__version__ >= OLDEST_TORCH:
        importlib.import_module("rbclient.ops")
    return True


@functools.cache
def _hide_from_dynamo() -> None:
    """Where dynamo gives up on a frame, it still compiles the frames that it calls. That would
    trace the eager code piecemeal, NumPy calls and all."""
    from rbclient.drawing import Drawer
    from rbclient.forms import Form
    from rbclient.handle import Handle
    from rbclient.recording import Recorder
    from rbclient.updating import Updater

    for kind in (Handle, Drawer, Form, Recorder, Updater):
        for name, method in list(vars(kind).items()):
            if inspect.isfunction(method):
                setattr(kind, name, shortcuts.never_traced(method))


def handle_of(token: Any) -> "Handle":
    """By the token's value if it is a copy, as in an exported program that was saved."""
    known = HANDLES.get(id(token))
    handle = known() if known else _by_number.get(token.item())
    if handle is None:
        raise ArgumentError(
            "This graph calls a ReplayBuffer that this process does not have. An exported program "
            "runs only in the process that exported it, while its buffer lives. Export again here, "
            "or export the model alone and pass it each batch."
        )
    return handle
