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

from rbclient import ops, trace_time
from rbclient.handle import Handle
from rbclient.options import DEFAULT, Timeout
from rbclient.trees import batch_shapes, is_non_tensor, is_tensordict, take_apart
from rbclient.varying import JAGGED
from rbserver.table.schema import Outline, Path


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


def _kind(leaf: Any, tensor: Any, axes: int | None) -> tuple[Any, Any]:
    """A leaf as constants. Its first `axes` sizes, or all, count as 1 and so may stay dynamic."""
    if isinstance(leaf, str):
        return "str", leaf
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        return type(leaf).__name__, ()
    sizes = [
        1 if axes is None or axis < axes else operator.index(n)
        for axis, n in enumerate(tensor.shape)
    ]
    return tensor.dtype, tuple(sizes)


def _plain(leaf: Any) -> Any:
    """What stands for a leaf that no op can be given."""
    if is_non_tensor(leaf):
        return leaf.tolist()
    if not (isinstance(leaf, torch.Tensor) and leaf.is_nested):
        return leaf
    nested: Any = leaf
    if nested.layout != torch.jagged or nested._ragged_idx != 1:
        trace_time.refuse_jagged()
    lengths = nested.offsets().diff() if nested.lengths() is None else nested.lengths()
    return {JAGGED[0]: nested.values(), JAGGED[1]: nested.offsets()[:-1], JAGGED[2]: lengths}


def _take_apart(tree: Any) -> tuple[Outline, list[Any], list[Any]]:
    """The containers, the leaves, and the leaves as tensors where they can be."""
    leaves: list[Any] = []
    outline = take_apart(tree, leaves)
    plain = [_plain(leaf) for leaf in leaves]
    if any(type(plain[i]) is not type(leaves[i]) for i in range(len(leaves))):
        return _take_apart(_build(outline, plain, None))
    return outline, leaves, [_tensor(leaf) for leaf in leaves]


def _ship(outline: Outline, leaves: list[Any], tensors: list[Any]) -> tuple[str, list[Any]]:
    kinds = tuple([_kind(leaves[i], tensors[i], None) for i in range(len(leaves))])
    return trace_time.ship(outline, kinds), [t for t in tensors if isinstance(t, torch.Tensor)]


def _lead(node: Any, axes: int, varying: tuple[Path, ...], path: Path = ()) -> list[Any]:
    """The sizes of the batch axes, by a tree's first entry. The op checks the others."""
    if axes == 0:
        return []
    if isinstance(node, list | tuple) and path in varying:
        return [len(node), *_lead(node[0] if node else None, axes - 1, varying, path)]
    if isinstance(node, torch.Tensor):
        return [*node.shape, 0, 0][:axes]
    if isinstance(node, dict) and path in varying:
        return _lead(node.get("values", node.get("bytes", node.get(JAGGED[2]))), axes, ())
    children = list(enumerate(node)) if isinstance(node, list | tuple) else []
    for key, child in list(node.items()) if isinstance(node, dict) else children:
        leaves: list[Any] = []
        take_apart(child, leaves)
        if leaves or (*path, key) in varying:
            return _lead(child, axes, varying, (*path, key))
    return [0] * axes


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
        trace_time.refuse_info()
    if listed and len(rows) == 0:
        nothing = torch.zeros((0,) * (axes + 1), dtype=torch.int64, device="cpu")
        return [None] if handle.pipelined else _outputs(handle, [nothing, nothing.clone()])
    outline, leaves, tensors = _take_apart(rows)
    if not trace_time.has_varying(handle.token):  # Or else lengths vary, and the op checks all.
        leads = [tuple(t.shape[:axes]) for t in tensors if isinstance(t, torch.Tensor)]
        # A refusal needs the sizes, and so do lists of strings.
        even = len(leads) == len(leaves) and all(lead == leads[0] for lead in leads)
        kinds = [_kind(leaves[i], tensors[i], axes if even else 0) for i in range(len(leaves))]
        first = rows[0] if listed else rows
        trace_time.prepare_write(
            handle.token,
            outline,
            tuple(kinds),
            batched,
            is_tensordict(first),
            batch_shapes(first, axes),
        )
    varying = handle.varying
    tree = _build(outline, list(tensors), None)
    lead = [len(rows), *_lead(tree[0], axes, varying)] if listed else _lead(tree, axes, varying)
    lead = [0] if handle.pipelined else lead
    shipment, tensors = _ship(outline, leaves, tensors)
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


def sample(
    handle: Handle, batch_size: int | None, keys: Any, return_info: bool, timeout: Timeout
) -> Any:
    count = handle.batch_size if batch_size is None else batch_size
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        count = trace_time.checked_batch_size(handle.token, count)
    trace_time.prepare_sample(handle.token, _seconds(timeout))
    listed = isinstance(keys, list)
    key = trace_time.select(handle.key, tuple(keys) if listed else keys, listed)
    outline, output, window_shape, info_keys = trace_time.describe(key)
    results = torch.ops.rbserver.sample(handle.token, key, count, return_info, _seconds(timeout))
    if handle.device is not None:
        places = range(trace_time.result_count(key, return_info))
        results = [torch.ops.rbserver.unload(handle.token, key, count, n) for n in places]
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
            trace_time.refuse_out(path)
    for path, source in sources.items():
        _tensor(targets[path]).copy_(_tensor(source))


def update_priority(
    handle: Handle, targets: Any, by_slot: bool, mask: Any, priority: Any, reduce: str
) -> None:
    torch.ops.rbserver.update_priority(
        handle.token, _tensor(targets), by_slot, _tensor(mask), _tensor(priority), reduce
    )


def update(handle: Handle, targets: Any, by_slot: bool, fields: Any) -> None:
    shipment, tensors = _ship(*_take_apart(fields))
    torch.ops.rbserver.update(handle.token, _tensor(targets), by_slot, shipment, tensors)


def counter(handle: Handle, name: str) -> Any:
    return _outputs(handle, [torch.ops.rbserver.counter(handle.token, name)])[0]


def count(handle: Handle, name: str) -> Any:
    return torch.ops.rbserver.counter(handle.token, name).item()
