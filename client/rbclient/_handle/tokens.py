"""Naming handles to the ops, without importing torch."""

import contextlib
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

from rbserver.errors import ArgumentError

_by_number: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
#: By the id of its token. A plain dict, because every compiled call looks here.
HANDLES: dict[int, "weakref.ref[Any]"] = {}
_tokenless: "weakref.WeakSet[Any]" = weakref.WeakSet()
_on_torch: list[Callable[[], None]] = []


def plain_scalar(number: int) -> Any:
    """An int64 on the CPU that passes the same guards, whatever modes and defaults are in force."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(number.to_bytes(8, sys.byteorder)), dtype=torch.int64)


def register(handle: Any) -> None:
    """Give a handle its token: a tensor with a random number, which names it to the ops."""
    if not _join_torch():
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


def once_torch_is_loaded(call: Callable[[], None]) -> None:
    """It is called now if torch is loaded, and again for each handle from then on."""
    _on_torch.append(call)
    _join_torch()


def _join_torch() -> bool:
    is_loaded = hasattr(sys.modules.get("torch"), "compiler")
    for call in _on_torch if is_loaded else ():
        call()
    return is_loaded


def handle_of(token: Any) -> Any:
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
