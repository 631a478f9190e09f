"""A resident handle's calls that stay on the device. Eager and compiled code run the same.

Whatever depends on shapes and dtypes alone is asked of the handle, which a trace does only once.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbclient._resident.ring import Ring
from rbclient._resident.tracing import kept, sources
from rbclient._rows.trees import batch_shapes, is_non_tensor, is_tensordict, take_apart


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor):
        return () if leaf.is_nested else (*leaf.shape,)
    return leaf.shape if isinstance(leaf, np.ndarray) else ()


def _fixed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*[operator.index(size) for size in shape],)


def _kind(leaf: Any, axes: int, device: str) -> tuple[Any, Any]:
    """As `stand_in` takes it. The first `axes` count as 1, so that they may stay dynamic."""
    if isinstance(leaf, Tensor):
        if leaf.is_nested or leaf.layout != torch.strided:
            return "nested or sparse tensor", ()
        if leaf.is_meta and device != "meta":
            return "meta tensor", ()
    elif isinstance(leaf, str) or is_non_tensor(leaf):
        return "str", ""
    elif type(leaf) is not np.ndarray:
        return type(leaf).__name__, ()
    return leaf.dtype, (1,) * axes + _fixed(leaf.shape[axes:])


def _cast(leaf: Tensor, dtype: torch.dtype, losses: list[Tensor]) -> Tensor:
    """Floats may change width; all else must lose nothing."""
    if leaf.dtype == dtype:
        return leaf
    cast = leaf.to(dtype)
    if leaf.dtype.is_floating_point and dtype.is_floating_point:
        most, step = torch.finfo(dtype).max, torch.finfo(dtype).eps
        if (
            most < torch.finfo(leaf.dtype).max
        ):  # Inductor may skip the rounding, and so the overflow.
            losses.append(
                ((leaf.abs() >= most * (1 + step / (4 - 2 * step))) & ~leaf.isinf()).any()
            )
    elif leaf.dtype != torch.bool:
        losses.append(((cast.to(leaf.dtype) != leaf) | ((cast < 0) != (leaf < 0))).any())
    return cast


class Calls:
    """A subclass says how to reach the handle, and how to make tensors of other values."""

    def ask(self, handle: Any, name: str, *constants: Any) -> Any:
        raise NotImplementedError

    def leaf(self, value: Any) -> Any:
        """A row's leaf, as it is described."""
        return value

    def field(self, handle: Any, place: int, leaf: Any) -> Tensor:
        """That leaf, on the table's device."""
        raise NotImplementedError

    def tensor(self, handle: Any, name: str, value: Any, whole: bool) -> Tensor:
        """An argument of whole or real numbers, on the table's device."""
        raise NotImplementedError

    def _describe(self, handle: Any, tree: Any, axes: int) -> tuple[Any, list[Any], Any]:
        """The tree as constants, its leaves, and their batch axes, or None if they differ."""
        leaves: list[Any] = []
        outline = take_apart(tree, leaves)
        leaves = [self.leaf(leaf) for leaf in leaves]
        leads = [_shape(leaf)[:axes] for leaf in leaves]
        even = len(leads) > 0 and all(len(lead) == axes and lead == leads[0] for lead in leads)
        kinds = [_kind(leaf, axes if even else 0, handle.device or "cpu") for leaf in leaves]
        return (outline, (*kinds,)), leaves, leads[0] if even else None

    def _convert(
        self, handle: Any, leaves: list[Any], key: str, places: tuple[int, ...]
    ) -> tuple[list[Tensor], Tensor | None]:
        """As the fields at those places, and whether that lost nothing."""
        if handle.key != key:  # Never so, but a graph is then not used for another schema.
            self.ask(handle, "refuse", "The schema has changed. Call again.")
        ring, values = handle.ring, []
        losses: list[Tensor] = []
        for leaf, place in zip(leaves, places, strict=True):
            value, scale = self.field(handle, place, leaf), ring.scales[place]
            if scale is not None and value.is_floating_point():
                value = (
                    (value if value.dtype == torch.float64 else value.float()) * (1 / scale)
                ).round()
            values.append(_cast(value, ring.dtypes[place], losses))
        return values, ring.require("lossy", ~torch.stack(losses).any()) if losses else None

    def numbers(self, handle: Any, name: str, given: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(given, Tensor) and isinstance(
            kind := _kind(given, given.ndim, handle.device or "cpu")[0], str
        ):
            self.ask(handle, "refuse", f"{name} cannot be a {kind}. Give a plain one.")
        numbers = self.tensor(handle, name, given, not dtype.is_floating_point)
        is_whole = not (numbers.is_floating_point() or numbers.dtype == torch.bool)
        if numbers.is_complex() or not (is_whole or dtype.is_floating_point):
            self.ask(handle, "refuse", f"{name} cannot be of dtype {numbers.dtype}. Convert it.")
        return numbers.to(dtype)

    def _targets(self, handle: Any, targets: Any, by_slot: bool) -> Tensor:
        if targets is None:
            self.ask(handle, "refuse_info")
        ids = self.numbers(handle, "The slots" if by_slot else "The row ids", targets, torch.int64)
        if ids.ndim > 2:
            self.ask(handle, "refuse", "The rows may have 2 axes at most. Flatten them.")
        return ids

    def _priority(
        self, handle: Any, given: Any, shape: tuple[int, ...], mask: Any = None, reduce: str = "max"
    ) -> Tensor:
        """As `priorities.fit`."""
        priority = self.numbers(handle, "priority", given, torch.float64)
        own = tuple(priority.shape)
        if priority.ndim == 0:
            return priority.expand(shape)
        if own == shape or own == (*shape, 1):
            return priority.reshape(shape)
        if mask is not None:
            real = self.numbers(handle, "info['mask']", mask, torch.float64) != 0
            steps = tuple(real.shape)
            if steps[:-1] == shape and (own == steps or own == (*steps, 1)):
                each = torch.where(real, priority.reshape(steps), 0)
                mean = each.sum(-1) / real.sum(-1).clamp(min=1)
                return torch.where(
                    (each < 0).any(-1), -1, each.amax(-1) if reduce == "max" else mean
                )
        return self.ask(handle, "refuse_priority", _fixed(own), _fixed(shape))  # type: ignore[no-any-return]

    def write(
        self, handle: Any, rows: Any, batched: bool, streams: Any, priority: Any
    ) -> tuple[Tensor, Tensor]:
        self.ask(handle, "check_writable", streams is not None, priority is not None)
        has_envs, has_steps = handle.axes[batched]
        listed = batched and isinstance(rows, list)
        axes = has_envs + has_steps - listed
        if listed and not rows:
            nothing = handle.ring.arange(0).view((0,) * (axes + 1))
            return nothing, nothing.clone()
        described, leaves, lead = self._describe(handle, rows, axes)
        envs = None
        if lead is not None:  # Or else the handle refuses the rows.
            lead = (len(rows), *lead) if listed else lead
            priority = None if priority is None else self._priority(handle, priority, lead)
            if 0 not in lead:
                envs = (operator.index(lead[0]) if has_envs else 1) if handle.linked else 0
        first = rows[0] if listed else rows
        origin = is_tensordict(first), batch_shapes(first, axes)
        key, places, items = self.ask(handle, "plan_write", described, batched, envs, origin)
        ring: Ring = handle.ring
        is_usual = envs is None or (
            envs == ring.envs and not ring.envs_guessed if envs else ring.unlinked
        )
        if ring.finished or not is_usual:  # As for the key in `_convert`.
            self.ask(handle, "refuse", "The table has changed. Call again.")
        values, sound = self._convert(handle, leaves, key, places)
        columns: list[Any] = [[None] * (len(rows) if listed else 1) for _ in ring.dtypes]
        for place, item, value in zip(places, items, values, strict=True):
            columns[place][item] = value
        for place, column in enumerate(columns):
            shape = (*lead[listed:], *ring.columns[place].shape[1:])
            for item in range(len(column)):
                if column[item] is None:
                    column[item] = torch.full(
                        shape, ring.defaults[place], dtype=ring.dtypes[place], device=ring.device
                    )
        values = [torch.stack(column) if listed else column[0] for column in columns]
        return ring.write(values, lead, envs or 0, priority, sound)

    def sample(
        self, handle: Any, places: tuple[int, ...], count: int, want_info: bool
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        ring, draws, reads = handle.ring, handle.reader.draws, handle.reader.reads
        if reads.linked and (ring.unlinked or not ring.envs):
            self.ask(handle, "refuse_window")
        slots, found = draws.pick(ring, reads.anchors, count)
        return self.read(handle, sources(slots), found, places, want_info)

    def read(
        self, handle: Any, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        ring, draws, reads = handle.ring, handle.reader.draws, handle.reader.reads
        if draws.may_starve or reads.index is not None:
            ring.require("empty", ring.cursor > ring.floor)
            ring.require("starved", found)
        else:
            ring.require("empty", found)
        if reads.index is not None:
            found = found & ring.require("outdated", reads.index.is_current(ring))
        ring.sample_count.add_(found, alpha=slots.shape[0] * reads.rows)
        fields, labels, info = reads.read(ring, slots, found, places, want_info)
        info = {**labels, **draws.info(ring, slots, found), **info} if want_info else {}
        return [kept(own) for own in fields], {name: kept(own) for name, own in info.items()}

    def update_priority(
        self, handle: Any, targets: Any, by_slot: bool, mask: Any, priority: Any, reduce: str
    ) -> None:
        self.ask(handle, "check_priorities", reduce, False)
        ids = self._targets(handle, targets, by_slot)
        priority = self._priority(handle, priority, tuple(ids.shape), mask, reduce)
        if ids.numel():
            handle.ring.update_priority(ids.reshape(-1), by_slot, priority.reshape(-1))

    def update(self, handle: Any, targets: Any, by_slot: bool, fields: Any) -> None:
        ids = self._targets(handle, targets, by_slot)
        described, leaves, lead = self._describe(handle, fields, ids.ndim)
        key, places = self.ask(handle, "plan_update", described, ids.ndim)
        if lead != tuple(ids.shape):
            self.ask(handle, "refuse_lead", _fixed(ids.shape), _fixed(lead))
        values, sound = self._convert(handle, leaves, key, places)
        if ids.numel():
            handle.ring.update(ids, by_slot, places, values, sound)

    def get(
        self, handle: Any, row_ids: Any, places: tuple[int, ...]
    ) -> tuple[list[Tensor], Tensor]:
        if row_ids is None:
            self.ask(handle, "refuse", "row_ids must be integers, not None.")
        fields, valid = handle.ring.get(self._targets(handle, row_ids, False), places)
        return [kept(own) for own in fields], kept(valid)

    def get_priority(self, handle: Any, targets: Any, by_slot: bool) -> Tensor:
        self.ask(handle, "check_priorities", "max", True)
        return kept(handle.ring.get_priority(self._targets(handle, targets, by_slot), by_slot))

    def counter(self, handle: Any, name: str) -> Tensor:
        self.ask(handle, "check_open")
        return kept(handle.ring.counter(name))
