"""What torch.compile traces for a resident table: the eager calls' own tensor code, and no op."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbclient._compile import constants
from rbclient._compile.calls import assembled, batch_size_of, fill, plan
from rbclient._compile.packing import as_tensor
from rbclient._resident.calls import Calls
from rbclient.options import Timeout


class _TracedCalls(Calls):
    def ask(self, handle: Any, name: str, *given: Any) -> Any:
        return constants.ask(handle.token, name, *given)

    def leaf(self, value: Any) -> Any:
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    def field(self, handle: Any, place: int, leaf: Any) -> Tensor:
        return self.tensor(handle, "A field", leaf, False)

    def tensor(self, handle: Any, name: str, value: Any, whole: bool) -> Tensor:
        device = handle.ring.device
        if isinstance(value, float):  # As in `as_tensor`, but with no tensor on the CPU.
            return torch.ones((), dtype=torch.float64, device=device) * value
        if isinstance(value, int):
            dtype = torch.bool if isinstance(value, bool) else torch.int64
            return torch.full((), value, dtype=dtype, device=device)
        if not isinstance(tensor := as_tensor(value), Tensor):
            self.ask(handle, "refuse", f"{name} must be a number or an array of numbers.")
        return tensor.to(device)  # type: ignore[no-any-return]


_CALLS = _TracedCalls()


def write(
    handle: Any, rows: Any, batched: bool, streams: Any, priority: Any, _: bool, timeout: Timeout
) -> tuple[Tensor, Tensor]:
    return _CALLS.write(handle, rows, batched, streams, priority)


def _plan(handle: Any, keys: Any, drawn: bool) -> tuple[Any, Any]:
    _CALLS.ask(handle, "check_readable", drawn)
    key, _, described = plan(handle, keys, False, drawn)
    return _CALLS.ask(handle, "places_of", key), described


def sample(
    handle: Any,
    batch_size: Any,
    keys: Any,
    return_info: bool,
    timeout: Timeout,
    where: Any,
    packed: bool = False,
) -> Any:
    if where is not None:
        _CALLS.ask(handle, "refuse_call", "where=")
    count = batch_size_of(handle, batch_size)
    places, described = _plan(handle, keys, True)
    fields, info = _CALLS.sample(handle, places, count, return_info)
    batch = assembled(fields, (count,), described)
    return (batch, info) if return_info else batch


def get(handle: Any, row_ids: Any, keys: Any) -> tuple[Any, Any]:
    places, described = _plan(handle, keys, False)
    fields, valid = _CALLS.get(handle, row_ids, places)
    return assembled(fields, valid.shape, described), valid


def update(handle: Any, targets: Any, by_slot: bool, fields: Any) -> None:
    _CALLS.ask(handle, "check_open")
    _CALLS.update(handle, targets, by_slot, fields)


def flush(handle: Any, timeout: Timeout) -> None:
    """Nothing is pipelined, and a graph cannot raise."""


CALLS = SimpleNamespace(
    write=write,
    flush=flush,
    sample=sample,
    fill=fill,
    get=get,
    remove=lambda handle, *_: _CALLS.ask(handle, "refuse_call", "remove()"),
    get_priority=lambda *given: _CALLS.get_priority(*given),
    update_priority=lambda *given: _CALLS.update_priority(*given),
    update=update,
    counter=lambda *given: _CALLS.counter(*given),
    count=lambda *given: _CALLS.counter(*given).item(),
)
