"""Sums of a number for each slot, to draw slots by without a loop that depends on values."""

import math

import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._resident.tracing import sources, surely

_WIDTH = 32  # Children of a node.
_TOP = 1024  # The most nodes of the level that is searched whole.


def _padded(nodes: int) -> int:
    return -(-nodes // _WIDTH) * _WIDTH


def _positive(masses: Tensor) -> Tensor:
    return torch.where(masses > 0, masses, math.inf)


class Tree:
    """Parents are recomputed from their children, never adjusted, so they cannot drift.

    `with_least` also keeps the smallest positive leaf.
    """

    def __init__(self, slots: int, device: str, with_least: bool) -> None:
        sizes = [_padded(slots)]
        while sizes[-1] > _TOP:
            sizes.append(_padded(sizes[-1] // _WIDTH))
        specs: list[memory.Spec] = [((sizes[0],), torch.float32)]
        specs += [((size,), torch.float64) for size in sizes[1:]]
        specs += [((size,), torch.float32) for size in sizes[1:] if with_least]
        made = memory.zeros(specs, device, "The sampler's index")
        self.sums = made[: len(sizes)]  # From the leaves up.
        self.minima = made[len(sizes) :]  # From their parents up.

    def clear(self) -> None:
        for level in (*self.sums, *self.minima):
            level.zero_()

    def put(self, slots: Tensor, masses: Tensor) -> None:
        """Slots that repeat must have equal masses."""
        self.sums[0].index_put_((slots,), masses)
        nodes = slots
        for level in range(len(self.sums) - 1):
            below = self.sums[level].view(-1, _WIDTH)
            nodes = nodes // _WIDTH
            if is_whole := surely(2 * nodes.shape[0] > below.shape[0]):
                nodes = torch.arange(below.shape[0], device=nodes.device)
            children = below if is_whole else below[sources(nodes)]
            self.sums[level + 1].index_put_((nodes,), children.sum(1, dtype=torch.float64))
            if self.minima:
                lower = self.minima[level - 1].view(-1, _WIDTH)[nodes] if level else children
                self.minima[level].index_put_((nodes,), _positive(lower).amin(1))

    def total(self) -> Tensor:
        return self.sums[-1].sum(dtype=torch.float64)

    def least(self) -> Tensor:
        return _positive(self.minima[-1] if self.minima else self.sums[0]).amin()

    def find(self, points: Tensor) -> Tensor:
        """The slots in whose mass these float64 points lie, which are below the total."""
        start = len(self.sums) - 1
        while start and surely(self.sums[start - 1].shape[0] <= 2 * points.shape[0]):
            start -= 1  # Many points share the cost of searching a wider level whole.
        top = self.sums[start].double()
        ends = top.cumsum(0)
        nodes = torch.searchsorted(ends, points, right=True).clamp(max=top.shape[0] - 1)
        points = points - (ends - top)[nodes]
        for level in range(start - 1, -1, -1):
            below = self.sums[level].view(-1, _WIDTH)
            children = below[sources(nodes.clamp(max=below.shape[0] - 1))].double()
            ends = children.cumsum(1)
            # Rounding must not carry a point past either end, into a child that has no mass.
            points = torch.minimum(points.clamp(min=0), ends[:, -1] * (1 - 2**-46))
            passed = ends <= points[:, None]
            nodes = nodes * _WIDTH + passed.sum(1).clamp(max=_WIDTH - 1)
            points = points - (children * passed).sum(1) if level else points
        return nodes.clamp(max=self.sums[0].shape[0] - 1)

    def before(self, slots: Tensor) -> Tensor:
        """The mass of the slots below each of these."""
        nodes, parts = slots, []
        for level in self.sums:
            width = _WIDTH if level.shape[0] > _TOP else level.shape[0]
            earlier = torch.arange(width, device=slots.device) < (nodes % width)[:, None]
            siblings = level.view(-1, width)[nodes // width]
            parts.append((siblings * earlier).sum(1, dtype=torch.float64))
            nodes = nodes // width
        return torch.stack(parts).sum(0)
