"""Making any tree that compiled code writes into an op's arguments. torch.compile traces this."""

import operator
from typing import Any

import numpy as np
import torch

from rbclient._compile import constants
from rbclient._compile.ops import Origin
from rbclient._handle.handle import Handle
from rbclient._rows.trees import batch_shapes, build, is_non_tensor, is_tensordict, take_apart
from rbclient._rows.varying import JAGGED
from rbserver.table.schema import Outline, Path


def as_tensor(value: Any) -> Any:
    """Numbers go through arithmetic, which dynamo does not specialise on their value."""
    if isinstance(value, torch.Tensor):
        value = value.detach() if value.requires_grad else value
        if type(value) in (torch.Tensor, torch.nn.Parameter) or torch.compiler.is_exporting():
            return value
        # Torch 2.13 fails on any op that is given a subclass, such as a memory-mapped TensorDict's
        # tensors. Inductor would see through a clone.
        return value[None].flip(0)[0]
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
    if isinstance(value, (list, tuple, range)):
        if len(value) == 0:
            return torch.zeros(0, dtype=torch.int64, device="cpu")
        return torch.stack([as_tensor(item) for item in value])
    return value


def _kind(leaf: Any, tensor: Any, axes: int | None) -> tuple[Any, Any]:
    """A leaf as constants. Its first `axes` sizes, or all, count as 1 and so may stay dynamic."""
    if isinstance(leaf, (str, bytes)):
        return "str", leaf
    if not isinstance(leaf, (torch.Tensor, np.ndarray)):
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
    if nested.layout != torch.jagged or nested.shape[2:] != nested.values().shape[1:]:
        constants.refuse_jagged()
    lengths = nested.offsets().diff() if nested.lengths() is None else nested.lengths()
    return {JAGGED[0]: nested.values(), JAGGED[1]: nested.offsets()[:-1], JAGGED[2]: lengths}


def _take_apart(tree: Any) -> tuple[Outline, list[Any], list[Any]]:
    """The containers, the leaves, and the leaves as tensors where they can be."""
    leaves: list[Any] = []
    outline = take_apart(tree, leaves)
    plain = [_plain(leaf) for leaf in leaves]
    if any(type(plain[i]) is not type(leaves[i]) for i in range(len(leaves))):
        return _take_apart(build(outline, plain, None))
    return outline, leaves, [as_tensor(leaf) for leaf in leaves]


def _pack(
    outline: Outline, leaves: list[Any], tensors: list[Any], origin: Origin
) -> tuple[str, list[Any]]:
    kinds = tuple([_kind(leaves[i], tensors[i], None) for i in range(len(leaves))])
    return constants.name_tree(outline, kinds, origin), [
        t for t in tensors if isinstance(t, torch.Tensor)
    ]


def _lead(node: Any, axes: int, varying: tuple[Path, ...], path: Path = ()) -> list[Any]:
    """The sizes of the batch axes, by a tree's first entry. The op checks the others."""
    if axes == 0:
        return []
    if isinstance(node, (list, tuple)) and path in varying:
        return [len(node), *_lead(node[0] if node else None, axes - 1, varying, path)]
    if isinstance(node, torch.Tensor):
        return [*node.shape, 0, 0][:axes]
    if isinstance(node, dict) and path in varying:
        return _lead(node.get("values", node.get("bytes", node.get(JAGGED[2]))), axes, ())
    children = list(enumerate(node)) if isinstance(node, (list, tuple)) else []
    for key, child in list(node.items()) if isinstance(node, dict) else children:
        leaves: list[Any] = []
        take_apart(child, leaves)
        if leaves or (*path, key) in varying:
            return _lead(child, axes, varying, (*path, key))
    return [0] * axes


def for_write(handle: Handle, rows: Any, batched: bool) -> tuple[str, list[Any], list[Any]]:
    """The spec, its tensors, and the shape of the slots that the write will return."""
    env_axis, step_axis = handle.axes[1 if batched else 0]
    listed = batched and isinstance(rows, list)
    axes = int(env_axis) + int(step_axis) - int(listed)
    outline, leaves, tensors = _take_apart(rows)
    first = rows[0] if listed else rows
    origin = is_tensordict(first), batch_shapes(first, axes)
    has_strings = any(isinstance(leaf, (str, bytes)) for leaf in leaves)
    if not constants.lengths_vary(handle.token, has_strings):  # Or else the op checks all.
        leads = [tuple(t.shape[:axes]) for t in tensors if isinstance(t, torch.Tensor)]
        # A refusal needs the sizes, and so do lists of strings.
        even = len(leads) == len(leaves) and all(lead == leads[0] for lead in leads)
        kinds = [_kind(leaves[i], tensors[i], axes if even else 0) for i in range(len(leaves))]
        constants.prepare_write(handle.token, outline, tuple(kinds), batched, origin)
    varying = handle.varying
    tree = build(outline, list(tensors), None)
    lead = [len(rows), *_lead(tree[0], axes, varying)] if listed else _lead(tree, axes, varying)
    return *_pack(outline, leaves, tensors, origin), [0] if handle.pipelined else lead


def for_update(fields: Any) -> tuple[str, list[Any]]:
    return _pack(*_take_apart(fields), (False, ()))


def for_where(where: Any) -> tuple[str, list[Any]]:
    """The name of its keys and kinds of bound, and the values, which a graph does not fix."""
    if not isinstance(where, dict):
        constants.refuse('where must be a dict, such as {"task": 3, "version": (7, None)}.')
    conditions, values = [], []
    for key, value in where.items():
        is_range = isinstance(value, tuple) and len(value) == 2
        conditions.append((key, (value[0] is not None, value[1] is not None) if is_range else None))
        values += [own for own in value if own is not None] if is_range else [value]
    tensors = [None if isinstance(own, (list, tuple)) else as_tensor(own) for own in values]
    if not all(isinstance(own, torch.Tensor) for own in tensors):
        constants.refuse("Each value of where= must be a number, or a tuple (lowest, highest).")
    return constants.name_conditions((*conditions,)), tensors
