"""What torch.compile traces in place of a ReplayBuffer's methods. Each call becomes one op.

Of a handle, this reads only the token, and attributes that dynamo guards by value. Each function,
global and builtin that it touches is one more guard on every call, so `write` and `sample` touch
few, and leave what they can to `trace_time`.
"""

import math
from operator import index
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rbclient._compile import constants, packing
from rbclient._compile.constants import name_dense_tree, plan_sample, prepare_sample
from rbclient._compile.ops import SAMPLE, TURN, WRITE
from rbclient._compile.packing import as_tensor
from rbclient._handle import tokens
from rbclient._handle.handle import Handle
from rbclient._rows import scaling
from rbclient._rows.trees import build, take_apart
from rbclient.options import Timeout
from rbserver.table.schema import Outline

tokens.register_waiting()


def _call(op: Any, handle: Handle, *args: Any) -> list[Any]:
    results = [*op(TURN, handle.token, *args)]
    TURN.copy_(results.pop())
    return results


def _seconds(timeout: Any) -> float:
    return math.inf if timeout is None else float(timeout)


def _outputs(handle: Handle, results: list[Tensor]) -> list[Any]:
    return [result.numpy() for result in results] if handle.numpy else results


def _dense(node: Any, leaves: list[Any], depth: int) -> Any:
    """As `take_apart`, for plain tensors in plain dicts. For anything else, False."""
    kind = type(node)  # Comparing it with `Tensor` itself would cost a slow guard.
    if (kind.__module__, kind.__name__) == ("torch", "Tensor") and not node.is_nested:
        leaves.append(node.detach() if node.requires_grad else node)
        return None
    if kind is not dict or not node or depth == 8:
        return False
    children = [_dense(child, leaves, depth + 1) for child in node.values()]
    return False not in children and ("dict", (*node,), (*children,))


def write(
    handle: Handle,
    rows: Any,
    batched: bool,
    streams: Any,
    priority: Any,
    return_info: bool,
    timeout: Timeout,
) -> list[Any]:
    leaves: list[Any] = []
    axes = handle.dense_extend if batched else handle.dense_add
    outline = axes is not None and _dense(rows, leaves, 0)
    lead = [] if outline is False else [*leaves[0].shape[:axes]]
    if dense := outline is not False and False not in [
        leaf.ndim >= axes and [*leaf.shape[:axes]] == lead for leaf in leaves
    ]:
        rest = [(leaf.dtype, *[index(size) for size in leaf.shape[axes:]]) for leaf in leaves]
        spec = name_dense_tree(handle.token, outline, (*rest,), batched)
    else:
        if return_info and handle.pipelined:
            constants.refuse_info()
        if batched and isinstance(rows, list) and len(rows) == 0:
            shape = (0,) * sum(handle.axes[1])
            nothing = torch.zeros(shape, dtype=torch.int64, device="cpu")
            return [None] if handle.pipelined else _outputs(handle, [nothing, nothing.clone()])
        spec, leaves, lead = packing.for_write(handle, rows, batched)
    results = _call(
        WRITE,
        handle,
        spec,
        leaves,
        lead,
        batched,
        None if streams is None else as_tensor(streams),
        None if priority is None else as_tensor(priority),
        return_info,
        None if timeout is ... else _seconds(timeout),
    )
    if dense:
        return results
    return [None] if handle.pipelined else _outputs(handle, results)


def flush(handle: Handle, timeout: Timeout) -> None:
    _call(torch.ops.rbserver.flush, handle, None if timeout is ... else _seconds(timeout))


def batch_size_of(handle: Any, given: Any) -> Any:
    count: Any = handle.batch_size if given is None else given
    if not isinstance(count, int) or count is True or count < 1:
        return constants.checked_batch_size(handle.token, count)
    return count


def plan(
    handle: Any, keys: Any, return_info: bool, drawn: bool, packed: bool = False
) -> tuple[Any, ...]:
    listed = keys is not None and isinstance(keys, list)
    return plan_sample(
        handle.key, tuple(keys) if listed else keys, listed, return_info, drawn, packed
    )


def assembled(leaves: list[Any], lead: Any, described: Any) -> Any:
    """Takes the fields from the front of `leaves`."""
    outline, output, window_shape, _, scales, packed = described
    if scales:
        leaves[:] = scaling.restored(leaves, scales)
    if output == "numpy":
        leaves[:] = [leaf.numpy() for leaf in leaves]
    shape = () if packed else (*lead, *window_shape)
    return build(outline, leaves, shape if output == "tensordict" else None)


def sample(
    handle: Any,
    batch_size: Any,
    keys: Any,
    return_info: bool,
    timeout: Timeout,
    where: Any,
    packed: bool = False,
) -> Any:
    """The handle may be a `Mixer`."""
    count = batch_size_of(handle, batch_size)
    seconds = None if timeout is ... else _seconds(timeout)
    prepare_sample(handle.token, seconds)
    key, unloaded, described = plan(handle, keys, return_info, True, packed)
    if where is None:
        leaves = _call(SAMPLE, handle, key, count, return_info, seconds)
    else:
        op, conditions = torch.ops.rbserver.sample_where, packing.for_where(where)
        leaves = _call(op, handle, key, count, return_info, seconds, *conditions)
    if unloaded:
        leaves = [torch.ops.rbserver.unload(leaves[0], key, count, n) for n in range(unloaded)]
    batch = assembled(leaves, (count,), described)
    return (batch, {name: leaves.pop(0) for name in described[3]}) if return_info else batch


def get(handle: Handle, row_ids: Any, keys: Any) -> tuple[Any, Any]:
    ids = as_tensor(row_ids)
    prepare_sample(handle.token, 0.0)
    key, unloaded, described = plan(handle, keys, False, False)
    leaves = _call(torch.ops.rbserver.get, handle, key, ids)
    if unloaded:
        unload = torch.ops.rbserver.unload_rows
        leaves = [unload(leaves[0], key, list(ids.shape), n) for n in range(unloaded + 1)]
    return assembled(leaves, ids.shape, described), leaves.pop()


def remove(handle: Handle, targets: Any, by_slot: bool, where: Any) -> Any:
    conditions = ("", []) if where is None else packing.for_where(where)
    return _call(torch.ops.rbserver.remove, handle, as_tensor(targets), by_slot, *conditions)[
        0
    ].item()


def get_priority(handle: Handle, targets: Any, by_slot: bool) -> Any:
    found = _call(torch.ops.rbserver.get_priority, handle, as_tensor(targets), by_slot)
    return found[0].to(handle.device) if handle.device else _outputs(handle, found)[0]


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
        target, source = as_tensor(targets.get(path)), as_tensor(sources.get(path))
        if (
            target is None
            or source is None
            or target.shape != source.shape
            or target.dtype != source.dtype
        ):
            constants.refuse_out(path)
    for path, source in sources.items():
        target = targets[path]
        target = target.detach() if isinstance(target, Tensor) else as_tensor(target)
        target.copy_(as_tensor(source))


def update_priority(
    handle: Handle, targets: Any, by_slot: bool, mask: Any, priority: Any, reduce: str
) -> None:
    op = torch.ops.rbserver.update_priority
    _call(op, handle, as_tensor(targets), by_slot, as_tensor(mask), as_tensor(priority), reduce)


def update(handle: Handle, targets: Any, by_slot: bool, fields: Any) -> None:
    op = torch.ops.rbserver.update
    _call(op, handle, as_tensor(targets), by_slot, *packing.for_update(fields))


def counter(handle: Handle, name: str) -> Any:
    return _outputs(handle, _call(torch.ops.rbserver.counter, handle, name))[0]


def count(handle: Handle, name: str) -> Any:
    return _call(torch.ops.rbserver.counter, handle, name)[0].item()


#: Were this module reached as an attribute too, a slow guard would check that it is the same one.
CALLS = SimpleNamespace(
    write=write,
    flush=flush,
    sample=sample,
    fill=fill,
    get=get,
    remove=remove,
    get_priority=get_priority,
    update_priority=update_priority,
    update=update,
    counter=counter,
    count=count,
)
