"""Taking rows apart and putting them together. torch.compile traces this too, so it stays plain."""

import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rbserver.errors import SchemaError
from rbserver.table.schema import MAX_DEPTH, BatchShapes, Outline, Path, too_deep


def is_tensordict(node: object) -> bool:
    if isinstance(node, (str, int, float)):  # Tracing tensordict 0.10's test of these fails.
        return False
    library = sys.modules.get("tensordict")
    if library is None or isinstance(node, (dict, sys.modules["torch"].Tensor)):
        return False
    # Older releases remember each type that they are asked about, and a graph would guard that.
    is_plain = type(node) is library.TensorDict
    return is_plain or (library.is_tensor_collection(node) and not is_non_tensor(node))


def take_apart(
    node: Any, leaves: list[Any], whole: Callable[[Path, Any], bool] | None = None, path: Path = ()
) -> Outline:
    """Append the leaves of `node` to `leaves`, and return its containers.

    A node for which `whole` is true counts as a leaf.
    """
    if len(path) > MAX_DEPTH + 1:  # A text or ragged entry adds a level.
        raise too_deep()
    if whole is not None and whole(path, node):
        leaves.append(node)
        return None
    if is_tensordict(node):
        kind, items = "dict", _items(node, whole, path)
    elif isinstance(node, Mapping) and not is_non_tensor(node):
        kind, items = "dict", list(node.items())
    elif isinstance(node, (list, tuple)):
        kind, items = "list" if isinstance(node, list) else "tuple", list(enumerate(node))
    else:
        leaves.append(node)
        return None
    children = [take_apart(child, leaves, whole, (*path, key)) for key, child in items]
    return kind, tuple([key for key, _ in items]), tuple(children)


def build(outline: Outline, leaves: list[Any], lead: tuple[int, ...] | None) -> Any:
    """Put a tree together from the front of `leaves`. With `lead`, its dicts are TensorDicts."""
    if outline is None:
        return leaves.pop(0)
    kind, keys, children = outline
    items = [build(child, leaves, lead) if child else leaves.pop(0) for child in children]
    if kind != "dict":
        return items if kind == "list" else (*items,)
    source = {key: items.pop(0) for key in keys}
    if lead is None:
        return source
    import tensordict  # Dynamo's view of sys.modules lacks what was loaded as it traced.

    return tensordict.TensorDict(source, lead)


def each(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Change the batch axes of a TensorDict, or of each leaf of another tree."""
    if is_tensordict(tree):
        return change(tree)
    leaves: list[Any] = []
    outline = take_apart(tree, leaves)
    return build(outline, [change(leaf) for leaf in leaves], None)


def leading_shape(tree: Any) -> Any:
    """The batch size of a TensorDict, or the shape of another tree's first leaf."""
    leaves: list[Any] = []
    take_apart(tree, leaves, lambda _, node: is_tensordict(node))
    return leaves[0].shape


def batch_shapes(node: Any, axes: int, path: Path = ()) -> BatchShapes:
    if not is_tensordict(node):
        return ()
    found: BatchShapes = ()
    lazy = isinstance(node, sys.modules["tensordict"].LazyStackedTensorDict)
    for key in list(node.keys()):
        if not lazy or is_tensordict(node.tensordicts[0].get(key)):  # Others may not stack.
            found += batch_shapes(node.get(key), axes, (*path, key))
    shape = tuple([operator.index(size) for size in node.batch_size[axes:]])
    return (*found, (path, shape)) if shape else found


def is_non_tensor(node: object) -> bool:
    library = sys.modules.get("tensordict")
    return library is not None and isinstance(node, (library.NonTensorData, library.NonTensorStack))


def _is_plain(node: object) -> bool:
    return not (is_tensordict(node) or is_non_tensor(node))


def _items(node: Any, whole: Callable[[Path, Any], bool] | None, path: Path) -> list[Any]:
    """Of a TensorDict. Where a lazy stack's members may differ in length, each gives its own."""
    if not isinstance(node, sys.modules["tensordict"].LazyStackedTensorDict):
        return list(node.items())
    apart = [
        key
        for key in list(node.keys())
        if whole is not None and node.stack_dim == 0 and whole((*path, key), None)
    ]
    apart = [key for key in apart if _is_plain(node.tensordicts[0].get(key))]
    _check_stack(node, apart)
    return [
        (key, [member.get(key) for member in node.tensordicts] if key in apart else node.get(key))
        for key in list(node.keys())
    ]


def _check_stack(node: Any, apart: list[Any]) -> None:
    """A lazy stack hides the keys that only some of its members have."""
    if not isinstance(node, sys.modules["tensordict"].LazyStackedTensorDict):
        return
    shared = list(node.keys())
    for member in node.tensordicts:
        _check_stack(member, [])
        for key in list(member.keys()):
            if key not in shared:
                raise SchemaError(
                    f"Only some members of this lazy stack have the key {key!r}. Give every row "
                    "the same keys."
                )
            first, own = node.tensordicts[0].get(key), member.get(key)
            if key not in apart and _is_plain(own) and first.shape != own.shape:
                raise SchemaError(
                    f"The members of this lazy stack differ in the shape of {key!r}: "
                    f"{tuple(first.shape)} and {tuple(own.shape)}. Declare it as Ragged in schema=."
                )
