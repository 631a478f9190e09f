"""The windows of a resident table, by their kernels' names. torch.compile traces this."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._resident.episodes import SliceIndex, Walker, flag
from rbclient._resident.ring import Ring
from rbclient._resident.tree import Tree

#: The fields; and the info, with the labels apart, since the sampler's comes between.
Read: TypeAlias = tuple[list[Tensor], dict[str, Tensor], dict[str, Tensor]]


class EveryRow:
    """The anchors of a window that any row can start. A `SliceIndex` has the same calls."""

    def count(self, ring: Ring) -> Tensor:
        return ring.length()

    def nth(self, ranks: Tensor) -> Tensor:
        return ranks

    def before(self, slots: Tensor) -> Tensor:
        return slots

    def masses(self, ring: Ring) -> Tree:
        return ring.masses  # type: ignore[no-any-return]


def _labels(slots: Tensor, ids: Tensor, real: Tensor) -> dict[str, Tensor]:
    return {"index": torch.where(real, slots, -1), "row_id": torch.where(real, ids, -1)}


class RowReads:
    """Unless `found`, the slots mean nothing, and the batch is of the ring's row of NaNs."""

    linked = False

    def __init__(self, ring: Ring, plan: Any, by_mass: bool) -> None:
        self.index: Any = None
        self.anchors: Any = EveryRow()
        self.rows = 1  # That a draw gives.

    def read(
        self, ring: Ring, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> Read:
        sources = torch.where(found, slots, ring.poison)
        labels = _labels(slots, ring.ids_at(slots), found) if want_info else {}
        return [ring.read(place, sources) for place in places], labels, {}


class SliceReads(RowReads):
    linked = True

    def __init__(self, ring: Ring, plan: Any, by_mass: bool) -> None:
        super().__init__(ring, plan, by_mass)
        self.walker, self.rows = Walker(plan.episodes), plan.length
        self.is_full = plan.pad is None and not by_mass
        if plan.pad != "tail":
            known = {index.key: index for index in ring.indexes}
            if (plan, by_mass) not in known:
                known[plan, by_mass] = SliceIndex(ring, plan, by_mass)
                ring.indexes = list(known.values())
            self.index = self.anchors = known[plan, by_mass]

    def read(
        self, ring: Ring, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> Read:
        anchors, steps = ring.ids_at(slots), ring.arange(self.rows)
        if self.is_full:
            first, real = anchors, torch.full_like(anchors, self.rows)
        elif self.index is None:
            first, real = anchors, self.walker.ahead(ring, anchors, self.rows - 1) + 1
        else:
            first, real = self.index.extent(ring, anchors)
        ids, mask = first[:, None] + ring.envs * steps, (steps < real[:, None]) & found
        sources = torch.where(
            mask, ids % ring.capacity, torch.where(found, ring.blank, ring.poison)
        )
        fields = [ring.read(place, sources) for place in places]
        if not want_info:
            return fields, {}, {}
        info = {"mask": mask, "anchor_id": torch.where(found, anchors, -1)}
        return fields, _labels(sources, ids, mask), info


class NStepReads(RowReads):
    linked = True

    def __init__(self, ring: Ring, plan: Any, by_mass: bool) -> None:
        super().__init__(ring, plan, by_mass)
        self.walker, self.n = Walker(plan.episodes), min(plan.n, ring.capacity)
        self.rewards, self.from_last_step = plan.rewards, tuple(sorted(plan.from_last_step))
        self.terminated, self.truncated = plan.terminated, plan.truncated
        with torch.inference_mode(False):
            powers = plan.gamma ** torch.arange(self.n + 1, dtype=torch.float64, device="cpu")
            self.powers = memory.static(powers.float().to(ring.device))
            is_wide = any(ring.dtypes[place] == torch.float64 for place in plan.rewards)
            self.wide_powers: Any = memory.static(powers.to(ring.device)) if is_wide else None

    def _summed(self, ring: Ring, place: int, sources: Tensor) -> Tensor:
        rewards = ring.read(place, sources)
        powers: Tensor = self.wide_powers if rewards.dtype == torch.float64 else self.powers
        return (rewards * powers[: self.n].view((-1, *(1,) * (rewards.ndim - 2)))).sum(1)

    def read(
        self, ring: Ring, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> Read:
        ids, steps = ring.ids_at(slots), ring.arange(self.n)
        hops = self.walker.ahead(ring, ids, self.n - 1)[:, None]
        taken = torch.where(
            steps <= hops, (slots[:, None] + ring.envs * steps) % ring.capacity, ring.blank
        )
        taken = torch.where(found, taken, ring.poison)
        first, last = taken[:, 0], taken.gather(1, hops)[:, 0]
        fields = [
            self._summed(ring, place, taken)
            if place in self.rewards
            else ring.read(place, last if place in self.from_last_step else first)
            for place in places
        ]
        if not want_info:
            return fields, {}, {}
        if self.terminated is not None:
            terminated = flag(ring, self.terminated, last)
        else:
            terminated = self.walker.flagged(ring, last)
            if self.truncated is not None:
                terminated = terminated & ~flag(ring, self.truncated, last)
        discount = torch.where(found & ~terminated, self.powers[hops[:, 0] + 1], 0)
        return fields, _labels(slots, ids, found), {"discount": discount}


KINDS: dict[str, type[RowReads]] = {"row": RowReads, "slice": SliceReads, "nstep": NStepReads}
