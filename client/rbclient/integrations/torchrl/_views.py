"""The tensors that TorchRL indexes: a table's own memory, or copies that are written back."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, is_tensorclass

from rbclient._rows.trees import is_tensordict, take_apart
from rbclient.integrations.torchrl._errors import refusal
from rbserver.table.header import ROW_AT, slot_bytes
from rbserver.table.mapped import MappedTable
from rbserver.table.schema import Schema, paths_of

_WRITERS = re.compile(r"[a-z].*_|__setitem__|__i(add|sub|mul|truediv|and|or|xor)__")


def can_view(schema: Schema) -> bool:
    is_plain = not (schema.varying or schema.scales or schema.heaped)
    return is_plain and all(field.dtype != "complex128" for field in schema.fields)


def columns(table: MappedTable, lead: tuple[int, ...]) -> list[torch.Tensor]:
    """Each field of every slot, as [*lead, ...]. Writes to them land in the table."""
    memory, schema, _ = table.slot_memory()
    found = []
    for field, offset in zip(schema.fields, schema.offsets, strict=True):
        dtype, size = getattr(torch, field.dtype), math.prod(field.shape)
        slots, step = math.prod(lead), slot_bytes(schema) // dtype.itemsize
        if not size:
            found.append(torch.empty(*lead, *field.shape, dtype=dtype, device="cpu"))
            continue
        count = (slots - 1) * step + size
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=ROW_AT + offset)
        found.append(flat.as_strided((slots, size), (step, 1)).view(*lead, *field.shape).detach())
    return found


def containers_in(node: Any) -> Iterator[Any]:
    """The dicts, lists and tuples that hold a tree's entries."""
    while is_tensorclass(node) or isinstance(node, TensorDictBase):
        node = getattr(node, "_tensordict", None)
    if isinstance(node, dict | list | tuple):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers_in(child)


def _entries(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def tensors_in(tree: Any) -> list[torch.Tensor]:
    entries = (entry for node in containers_in([tree]) for entry in _entries(node))
    return [entry for entry in entries if isinstance(entry, torch.Tensor)]


def can_move(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu
    return is_plain and not (tensor.requires_grad or tensor.is_inference())


def have_one_form(rows: Any, others: Any) -> bool:
    own, other = _by_path(rows), _by_path(others)
    return own.keys() == other.keys() and all(
        (leaf.shape, leaf.dtype) == (other[path].shape, other[path].dtype)
        for path, leaf in own.items()
    )


def move(rows: Any, others: Any) -> bool:
    """Give the tensors of `rows` the memory of `others`, which have the same form, if all can."""
    own, other = _by_path(rows), _by_path(others)
    if can := all(map(can_move, own.values())):
        for path, tensor in own.items():
            tensor.data = other[path]
    return can


def _by_path(tree: Any) -> dict[Any, Any]:
    leaves: list[Any] = []
    return dict(zip(paths_of(take_apart(tree, leaves)), leaves, strict=True))


class Views:
    """Rows that have been lent to TorchRL, and what has been done to them since."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows
        self._held = [(node, list(_entries(node))) for node in containers_in(rows)]
        self._tensors = tensors_in(rows)
        self._ids = self._present_ids()
        self._version = self._present_version()

    def _present_ids(self) -> list[int]:
        places = [tensor.data_ptr() for tensor in self._tensors]  # Torch moves one to share it.
        return places + [id(entry) for node, _ in self._held for entry in _entries(node)]

    def _present_version(self) -> int:
        return sum([tensor._version for tensor in self._tensors])

    def retire(self) -> "Views":
        """One that still sees writes to these tensors, and holds none of their memory."""
        counters = [tensor.detach() for tensor in self._tensors]
        for counter in counters:
            counter.data = counter.new_empty(0)
        return Views(counters)

    def were_restructured(self) -> bool:
        """Whether an entry was added, dropped, replaced or moved, which the table has not seen."""
        return self._present_ids() != self._ids

    def were_written(self) -> bool:
        """Since the last call."""
        before, self._version = self._version, self._present_version()
        return before != self._version


class _Loan(NamedTuple):
    """One field of some rows."""

    values: torch.Tensor
    rows: int
    write: Callable[[torch.Tensor, Any], None] | None  # It gets them, and a mask of rows.

    def give_back(self, before: torch.Tensor | None) -> None:
        """Only rows that differ, since others may have been updated in the table meanwhile."""
        if self.write is None:
            raise refusal(
                "These rows are a copy of the table's, so a change in place would be lost. Change "
                "a clone(), and write it with rb[index] = rows or rb[key] = values."
            )
        rows = self.values.reshape(self.rows, -1)
        differ = torch.ones_like(rows).bool() if before is None else rows != before.view_as(rows)
        self.write(self.values, differ.any(1).cpu().numpy())


class Lent(torch.Tensor):
    """A copy, where TorchRL would give a view. A change in place is written back, or refused."""

    _loan: "_Loan"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The base class's runs a function with this one switched off.
        return torch.Tensor.__torch_function__(_call, (), (func, args, kwargs or {}))  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


def _call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given = [leaf for leaf in tensors_in((args, kwargs)) if isinstance(leaf, Lent)]
    versions = [leaf._version for leaf in given]
    writes = given and _WRITERS.fullmatch(getattr(func, "__name__", ""))
    before = given[0]._loan.values.clone() if writes else None
    result = func(*args, **kwargs)
    for leaf, version in zip(given, versions, strict=True):
        if leaf._version != version:
            leaf._loan.give_back(before if leaf is given[0] else None)
    if func is torch.Tensor.numpy:
        result.flags.writeable = False
    loans = {leaf.untyped_storage().data_ptr(): leaf._loan for leaf in given}

    def guarded(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        place = is_plain and tensor.untyped_storage().data_ptr()
        return _lent(tensor, loans[place]) if place and place in loans else tensor

    is_tensors = isinstance(result, torch.Tensor) or type(result) is tuple
    return changed(result, guarded) if is_tensors else result


def changed(rows: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The same containers around other tensors."""
    if is_tensordict(rows):
        return rows.apply(change, filter_empty=False)
    if isinstance(rows, dict):
        return type(rows)((key, changed(part, change)) for key, part in rows.items())
    if isinstance(rows, list | tuple):
        parts = [changed(part, change) for part in rows]
        return type(rows)(*parts) if hasattr(rows, "_fields") else type(rows)(parts)
    return change(rows) if isinstance(rows, torch.Tensor) else rows


def contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _lent(tensor: torch.Tensor, loan: _Loan) -> torch.Tensor:
    made = tensor.as_subclass(Lent)
    made._loan = loan
    return made


def lent(rows: Any, write_back: Any = None, count: int = 0) -> Any:
    """`write_back(path, values, mask)` stores one field of some of the `count` rows."""
    paths = {id(leaf): path for path, leaf in _by_path(rows).items()} if write_back else {}

    def watched(tensor: torch.Tensor) -> torch.Tensor:
        path, whole = paths.get(id(tensor)), tensor.contiguous()
        write = None if path is None else functools.partial(write_back, path)
        return _lent(whole, _Loan(whole, count, write))

    return changed(rows, watched)
