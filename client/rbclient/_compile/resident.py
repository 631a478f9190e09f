"""What torch.compile traces for a resident table: the eager calls' own tensor code, and no op."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbclient._compile import constants
from rbclient._compile.calls import batch_size_of, fill
from rbclient._compile.packing import as_tensor
from rbclient._resident.calls import Calls
from rbclient._rows.trees import build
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


def _plan(handle: Any, keys: Any, drawing: bool) -> tuple[Any, ...]:
    _CALLS.ask(handle, "check_readable", drawing)
    listed = keys is not None and isinstance(keys, list)
    key, outline, output, window_shape, _, _ = constants.plan_sample(
        handle.key, tuple(keys) if listed else keys, listed, False
    )
    return _CALLS.ask(handle, "places_of", key), outline, output == "tensordict", window_shape


def sample(handle: Any, batch_size: Any, keys: Any, return_info: bool, timeout: Timeout) -> Any:
    count = batch_size_of(handle, batch_size)
    places, outline, as_tensordict, window_shape = _plan(handle, keys, True)
    fields, info = _CALLS.sample(handle, places, count, return_info)
    batch = build(outline, fields, (count, *window_shape) if as_tensordict else None)
    return (batch, info) if return_info else batch


def get(handle: Any, row_ids: Any, keys: Any) -> tuple[Any, Any]:
    places, outline, as_tensordict, _ = _plan(handle, keys, False)
    fields, valid = _CALLS.get(handle, row_ids, places)
    return build(outline, fields, valid.shape if as_tensordict else None), valid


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
    get_priority=lambda *given: _CALLS.get_priority(*given),
    update_priority=lambda *given: _CALLS.update_priority(*given),
    update=update,
    counter=lambda *given: _CALLS.counter(*given),
    count=lambda *given: _CALLS.counter(*given).item(),
)
