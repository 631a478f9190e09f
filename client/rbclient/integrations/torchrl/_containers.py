"""What a table does not keep of a row's containers: their classes, and their axes' names.

torch.compile traces this.
"""

from collections import OrderedDict
from typing import Any, TypeAlias

from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from rbclient._rows.trees import is_tensordict
from rbserver.table.schema import Path

#: For each container that needs it, inner ones first: its path, its class, and any names.
Containers: TypeAlias = tuple[tuple[Path, Any, Any], ...]


def of(node: Any, axes: int, path: Path = (), inside: bool = False) -> Containers:
    """Of rows with so many batch axes. `inside` is whether a TensorDict holds the node."""
    is_keyed = is_tensordict(node)
    if not (is_keyed or isinstance(node, (dict, list, tuple))) or isinstance(
        node, LazyStackedTensorDict
    ):
        return ()
    found: Containers = ()
    keys = list(node.keys()) if is_keyed or isinstance(node, dict) else range(len(node))
    for key in keys:
        found += of(node.get(key) if is_keyed else node[key], axes, (*path, key), is_keyed)
    kind = names = None
    if is_keyed:
        names = tuple(node.names[axes:]) if any(node.names[axes:]) else None
        is_class = not isinstance(node, TensorDictBase)
        kind = type(node) if is_class else TensorDict if path and not inside else None
    elif isinstance(node, OrderedDict) or hasattr(node, "_fields"):
        kind = type(node)
    return (*found, (path, kind, names)) if kind or names else found


def restored(rows: Any, containers: Containers, lead: tuple[int, ...]) -> Any:
    for path, kind, names in containers:
        rows = _replaced(rows, path, kind, names, lead)
    return rows


def _replaced(node: Any, path: Any, kind: Any, names: Any, lead: tuple[int, ...]) -> Any:
    if path:
        inner = _replaced(node[path[0]], path[1:], kind, names, lead)
        if isinstance(node, tuple):
            return (*node[: path[0]], inner, *node[path[0] + 1 :])
        node[path[0]] = inner
        return node
    if kind is not None and issubclass(kind, (tuple, OrderedDict)):
        return kind(*node) if issubclass(kind, tuple) else kind(node)
    node = node if is_tensordict(node) else TensorDict(node, lead)
    if names and node.ndim == len(lead) + len(names):
        node.names = [*[None] * len(lead), *names]
    return node if kind in (None, TensorDict) else kind.from_tensordict(node)
