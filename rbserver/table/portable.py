"""What stands in for the kernels where they are not built: enough for resident tables.

`_native.pyi` documents each name. Any that is not here says that it needs Linux when it is called.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rbserver.errors import needs_linux

HUGE_PAGE = 2 << 20
MAX_CLIENTS = 1024
MAX_TASKS = 16
MAX_LATE_FIELDS = 16
MAX_RECEIPTS = 4096
RECEIPT_BYTES = 512
RECORD_BYTES = 44

_NO_ROW = -1


@functools.cache
def __getattr__(name: str) -> type:
    """A class, so that it serves in annotations, and as a status that equals no other."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*_: object, **__: object) -> None:
        raise needs_linux("This call")

    return type(name, (), {"__init__": refuse})


def use_torch(*_: type) -> bool:
    return False


class Sampled(NamedTuple):
    fields: list[Any]
    info: dict[str, Any]
    rows: int


class Written(NamedTuple):
    slots: Any
    row_ids: Any


class Arena(bytes):
    """Always empty, since no field of a resident table has an encoding."""


class Structure:
    def __init__(self, spec: Any) -> None:
        self._kind: str | None
        self._kind, keys, children = spec or (None, (), ())
        self._children = dict(zip(keys, map(Structure, children), strict=True))

    def flatten(self, tree: object, tensordict: type | None) -> list[Any] | None:
        leaves: list[Any] = []
        return leaves if self._collect(tree, tensordict, leaves) else None

    def _collect(self, node: Any, tensordict: type | None, leaves: list[Any]) -> bool:
        if self._kind is None:
            leaves.append(node)
            return True
        if self._kind != "dict":
            if type(node) is not list and not isinstance(node, tuple):
                return False
            node = dict(enumerate(node))
        elif type(node) is tensordict:
            node = vars(node)["_tensordict"]
        elif type(node) not in (dict, OrderedDict):
            return False
        return node.keys() == self._children.keys() and all(
            child._collect(node[key], tensordict, leaves) for key, child in self._children.items()
        )

    def build(self, leaves: list[Any], wrap: Callable[..., Any] | None, shape: object) -> Any:
        return self._assemble(iter(leaves), wrap, shape)

    def _assemble(
        self, leaves: Iterator[Any], wrap: Callable[..., Any] | None, shape: object
    ) -> Any:
        if self._kind is None:
            return next(leaves)
        parts = {key: own._assemble(leaves, wrap, shape) for key, own in self._children.items()}
        if self._kind == "dict":
            return wrap(parts, shape) if wrap else parts
        return list(parts.values()) if self._kind == "list" else tuple(parts.values())


class Streams:
    def __init__(self) -> None:
        self.unnamed_envs = 0
        self.tails: list[list[int]] = []


class Translation:
    def __init__(self, runs: Sequence[Sequence[int]], *_: object) -> None:
        self._runs = runs

    def new_id(self, old: int) -> int:
        ids = (new + old - first for first, count, new in self._runs if 0 <= old - first < count)
        return next(ids, _NO_ROW)

    def next_id(self, old: int) -> int:
        end = 0
        for first, count, new in self._runs:
            if old - first < count:
                return new + max(old - first, 0)
            end = new + count
        return end
