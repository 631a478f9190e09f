"""What torch.compile traces in place of a ReplayBuffer's methods. Each call becomes one op.

Of a handle, this reads only the token, and attributes that dynamo guards by value.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rbclient import interning, ops
from rbclient.handle import Handle
from rbclient.options import DEFAULT, Timeout
from rbclient.trees import is_tensordict, take_apart
from rbserver.table.schema import Outline


@torch.compiler.disable(  # type: ignore[untyped-decorator,no-untyped-call]
    reason="this ReplayBuffer call runs eagerly; move it out of the compiled function"
)
def run_eagerly(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _seconds(timeout: Timeout) -> float:
    if timeout is DEFAULT:
        return ops.DEFAULT_TIMEOUT
    return math.inf if timeout is None else float(timeout)


def _tensor(value: Any) -> Any:
    """Numbers go through arithmetic, which dynamo does not specialise on their value."""
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, bool):
        return torch.full((), value, dtype=torch.bool, device="cpu")
    if isinstance(value, int):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    if isinstance(value, float):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, complex):
        return torch.full((), value, dtype=torch.complex128, device="cpu")
    if isinstance(value, list | tuple | range):
        if len(value) == 0:
            return torch.zeros(0, dtype=torch.int64, device="cpu")
        return torch.stack([_tensor(item) for item in value])
    return value


def _kind(leaf: Any, tensor: Any, axes: int) -> tuple[Any, tuple[int, ...]]:
    """A leaf as constants. Its batch axes count as 1, so that their sizes may stay dynamic."""
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        return type(leaf).__name__, ()
    sizes = [1 if axis < axes else operator.index(n) for axis, n in enumerate(tensor.shape)]
    return tensor.dtype, tuple(sizes)


def _outputs(handle: Handle, results: list[torch.Tensor]) -> list[Any]:
    return [result.numpy() for result in results] if handle.numpy else results


def write(
    handle: Handle,
    rows: Any,
    batched: bool,
    streams: Any,
    priority: Any,
    return_info: bool,
    timeout: Timeout,
) -> list[Any]:
    env_axis, step_axis = handle.axes[1 if batched else 0]
    listed = batched and isinstance(rows, list)
    axes = int(env_axis) + int(step_axis) - int(listed)
    if return_info and handle.pipelined:
        interning.refuse_info()
    if listed and len(rows) == 0:
        nothing = torch.zeros((0,) * (axes + 1), dtype=torch.int64, device="cpu")
        return [None] if handle.pipelined else _outputs(handle, [nothing, nothing.clone()])
    leaves: list[Any] = []
    outline = take_apart(rows, leaves)
    tensors = [_tensor(leaf) for leaf in leaves]
    leads = [tuple(tensor.shape[:axes]) for tensor in tensors if isinstance(tensor, torch.Tensor)]
    even = all(lead == leads[0] for lead in leads)  # If not, the refusal needs their sizes.
    kinds = tuple([_kind(leaves[i], tensors[i], axes if even else 0) for i in range(len(leaves))])
    tensordict = is_tensordict(rows[0] if listed else rows)
    shipment = interning.prepare_write(handle.token, outline, kinds, batched, tensordict)
    lead = [0] if handle.pipelined else ([len(rows)] if listed else []) + list(leads[0])
    results = torch.ops.rbserver.write(
        handle.token,
        shipment,
        tensors,
        lead,
        batched,
        _tensor(streams),
        _tensor(priority),
        return_info,
        _seconds(timeout),
    )
    return [None] if handle.pipelined else _outputs(handle, results)


def flush(handle: Handle, timeout: Timeout) -> None:
    torch.ops.rbserver.flush(handle.token, _seconds(timeout))


def _build(outline: Outline, leaves: list[Any], lead: tuple[int, ...] | None) -> Any:
    if outline is None:
        return leaves.pop(0)
    kind, keys, children = outline
    items = [_build(child, leaves, lead) for child in children]
    if kind != "dict":
        return items if kind == "list" else tuple(items)
    source = {keys[i]: items[i] for i in range(len(keys))}
    return source if lead is None else sys.modules["tensordict"].TensorDict(source, lead)


def sample(handle: Handle, batch_size: int | None, return_info: bool, timeout: Timeout) -> Any:
    count = handle.batch_size if batch_size is None else batch_size
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        count = interning.checked_batch_size(handle.token, count)
    interning.prepare_sample(handle.token, _seconds(timeout))
    outline, output, window_shape, info_keys = interning.describe(handle.key)
    results = torch.ops.rbserver.sample(
        handle.token, handle.key, count, return_info, _seconds(timeout)
    )
    if handle.device is not None:
        places = range(interning.result_count(handle.key, return_info))
        results = [torch.ops.rbserver.unload(handle.token, handle.key, count, n) for n in places]
    leaves = list(_outputs(handle, results))
    batch = _build(outline, leaves, (count, *window_shape) if output == "tensordict" else None)
    if not return_info:
        return batch
    return batch, {info_keys[i]: leaves[i] for i in range(len(info_keys))}


def _by_path(outline: Outline, leaves: list[Any], prefix: tuple[Any, ...] = ()) -> dict[Any, Any]:
    if outline is None:
        return {prefix: leaves.pop(0)}
    found = {}
    for i in range(len(outline[1])):
        found.update(_by_path(outline[2][i], leaves, (*prefix, outline[1][i])))
    return found


def fill(out: Any, batch: Any) -> None:
    leaves: list[Any] = []
    targets = _by_path(take_apart(out, leaves), leaves)
    sources = _by_path(take_apart(batch, leaves), leaves)
    for path in [*sources, *targets]:
        target, source = _tensor(targets.get(path)), _tensor(sources.get(path))
        if (
            target is None
            or source is None
            or target.shape != source.shape
            or target.dtype != source.dtype
        ):
            interning.refuse_out(path)
    for path, source in sources.items():
        _tensor(targets[path]).copy_(_tensor(source))


def update_priority(
    handle: Handle, targets: Any, by_slot: bool, mask: Any, priority: Any, reduce: str
) -> None:
    torch.ops.rbserver.update_priority(
        handle.token, _tensor(targets), by_slot, _tensor(mask), _tensor(priority), reduce
    )


def counter(handle: Handle, name: str) -> Any:
    return _outputs(handle, [torch.ops.rbserver.counter(handle.token, name)])[0]


def count(handle: Handle, name: str) -> Any:
    return torch.ops.rbserver.counter(handle.token, name).item()
