"""The samplers of a resident table, by their kernels' names. torch.compile traces this."""

from typing import Any

import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._resident.random import hashed, shuffled
from rbclient._resident.ring import Ring
from rbclient.options import branch_seed


def origin_of(seed: int) -> int:
    """Where a handle's counter begins."""
    return branch_seed(seed, "resident") >> 2


class UniformDraws:
    """`anchors` are the slots that may be drawn, which the window knows."""

    by_mass = False
    may_starve = False  # Whether it can draw nothing though there are anchors.

    def __init__(self, sampler: Any, seed: int, device: str) -> None:
        self.counter = memory.filled(origin_of(seed), torch.int64, device)
        #: A pass's number, size, position and floor.
        self.progress = memory.filled(0, torch.int64, device, (4,))

    def set_beta(self, beta: float) -> None:
        pass

    def _random(self, ring: Ring, count: int, found: Tensor) -> Tensor:
        """A draw that fails changes no later one."""
        bits = hashed(self.counter + ring.arange(count))
        self.counter.add_(found, alpha=count)
        return bits

    def pick(self, ring: Ring, anchors: Any, count: int) -> tuple[Tensor, Tensor]:
        """The slots, and whether there were any to draw."""
        total = anchors.count(ring)
        found = total > 0
        return anchors.nth(self._random(ring, count, found) % total.clamp(min=1)), found

    def info(self, ring: Ring, slots: Tensor, found: Tensor) -> dict[str, Tensor]:
        return {}


class RecentDraws(UniformDraws):
    def __init__(self, sampler: Any, seed: int, device: str) -> None:
        super().__init__(sampler, seed, device)
        self.last = min(sampler.last, 2**62)

    def pick(self, ring: Ring, anchors: Any, count: int) -> tuple[Tensor, Tensor]:
        rows, total = ring.length().clamp(max=self.last), anchors.count(ring)
        bounds = torch.stack([ring.cursor - rows, ring.cursor]) % ring.capacity
        first, end = anchors.before(bounds).unbind()
        choices = end - first + total * (bounds[1] <= bounds[0])
        found = choices > 0
        ranks = first + self._random(ring, count, found) % choices.clamp(min=1)
        return anchors.nth(ranks % total.clamp(min=1)), found


class PrioritizedDraws(UniformDraws):
    by_mass = may_starve = True

    def __init__(self, sampler: Any, seed: int, device: str) -> None:
        super().__init__(sampler, seed, device)
        self.beta = memory.filled(sampler.beta, torch.float64, device, (1,))

    def set_beta(self, beta: float) -> None:
        self.beta.fill_(beta)

    def pick(self, ring: Ring, anchors: Any, count: int) -> tuple[Tensor, Tensor]:
        tree = anchors.masses(ring)
        total = tree.total()
        found = total > 0
        fractions = (self._random(ring, count, found) >> 17).double() * 2**-46
        slots = tree.find(fractions * total)
        return slots, (tree.sums[0][slots] > 0).all()

    def info(self, ring: Ring, slots: Tensor, found: Tensor) -> dict[str, Tensor]:
        weights = (ring.masses.least().double() / ring.masses.sums[0][slots]) ** self.beta
        return {"priority_weight": torch.where(found, weights.float(), 0)}


class PassDraws(UniformDraws):
    may_starve = True

    def __init__(self, sampler: Any, seed: int, device: str) -> None:
        super().__init__(sampler, seed, device)
        self.shuffle, self.rank, self.ranks = sampler.shuffle, sampler.rank, sampler.world_size

    def at(
        self, anchors: Any, total: Tensor, number: Tensor, size: Tensor, turns: Tensor
    ) -> Tensor:
        """The slots of this rank's turns in that pass."""
        places = turns * self.ranks + self.rank
        if self.shuffle:  # The counter never moves, so it stands for the seed.
            places = shuffled(places, size.clamp(min=1), self.counter + number)
        return anchors.nth(places % total.clamp(min=1))  # type: ignore[no-any-return]

    def pick(self, ring: Ring, anchors: Any, count: int) -> tuple[Tensor, Tensor]:
        number, size, position, floor = self.progress.unbind()
        total, draws = anchors.count(ring), ring.arange(count)
        share, found = (total // self.ranks).clamp(min=1), total >= self.ranks
        # How far each draw runs on into the passes that begin now.
        beyond = draws - torch.where(floor == ring.floor, (size - position) // self.ranks, 0)
        is_new = beyond >= 0
        numbers = torch.where(is_new, number + (size > 0) + beyond // share, number)
        sizes = torch.where(is_new, total, size)
        turns = torch.where(is_new, beyond % share, position // self.ranks + draws)
        after = torch.stack([numbers[-1], sizes[-1], (turns[-1] + 1) * self.ranks, ring.floor])
        self.progress.copy_(torch.where(found, after, self.progress))
        return self.at(anchors, total, numbers, sizes, turns), found


KINDS: dict[str, type[UniformDraws]] = {
    "uniform": UniformDraws,
    "recent": RecentDraws,
    "prioritized": PrioritizedDraws,
    "passes": PassDraws,
}
