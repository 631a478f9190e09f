"""The windows of a resident table, by their kernels' names. torch.compile traces this."""

from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._resident.episodes import Walker, flag, index_for
from rbclient._resident.ring import Ring
from rbclient._resident.tree import Tree
from rbserver.table.windows.slices import SlicePlan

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


def _around(
    ring: Ring, ids: Tensor, offsets: Tensor, least: Tensor, most: Tensor, found: Tensor, edge: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids at those steps from each row, where to read them, and which are within bounds."""
    nearest = offsets.maximum(least[:, None]).minimum(most[:, None])
    ids, real = ids[:, None] + ring.envs * nearest, nearest == offsets
    slots = ids % ring.capacity if edge else torch.where(real, ids % ring.capacity, ring.blank)
    return ids, torch.where(found, slots, ring.poison), real & found


class SliceReads(RowReads):
    linked = True

    def __init__(self, ring: Ring, plan: Any, by_mass: bool) -> None:
        super().__init__(ring, plan, by_mass)
        self.walker, self.rows, self.length = Walker(plan.episodes), plan.steps, plan.length
        self.before, self.edge, self.is_full = (
            plan.before,
            plan.edge,
            plan.pad is None and not by_mass,
        )
        if plan.pad != "tail":
            self.index = self.anchors = index_for(ring, plan, by_mass, slides=by_mass)

    def read(
        self, ring: Ring, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> Read:
        anchors = ring.ids_at(slots)
        if self.is_full:
            first, real = anchors, torch.full_like(anchors, self.length)
        elif self.index is None:
            first, real = anchors, self.walker.ahead(ring, anchors, self.length - 1) + 1
        else:
            first, real = self.index.extent(ring, anchors)
        steps, behind = (
            ring.arange(self.rows) - self.before,
            self.walker.behind(ring, first, self.before),
        )
        ids, sources, mask = _around(ring, first, steps, -behind, real - 1, found, self.edge)
        fields = [ring.read(place, sources) for place in places]
        if not want_info:
            return fields, {}, {}
        info = {"mask": mask, "anchor_id": torch.where(found, anchors, -1)}
        return fields, _labels(sources, ids, mask), info


class OffsetsReads(RowReads):
    linked = True

    def __init__(self, ring: Ring, plan: Any, by_mass: bool) -> None:
        super().__init__(ring, plan, by_mass)
        self.walker, self.edge = Walker(plan.episodes), plan.edge
        offsets = [offset for _, own in plan.groups for offset in own]
        self.behind, self.ahead = (
            min(max(0, n), ring.capacity) for n in (-min(offsets), max(offsets))
        )
        ends = list(accumulate((len(own) for _, own in plan.groups), initial=0))
        #: The columns of each field that has steps, among all the offsets.
        self.spans = {
            p: (ends[n], ends[n + 1]) for n, group in enumerate(plan.groups) for p in group[0]
        }
        with torch.inference_mode(False):
            self.offsets = memory.static(torch.tensor(offsets, device=ring.device))

    def read(
        self, ring: Ring, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> Read:
        ids, own = ring.ids_at(slots), torch.where(found, slots, ring.poison)
        bounds = (
            -self.walker.behind(ring, ids, self.behind),
            self.walker.ahead(ring, ids, self.ahead),
        )
        _, sources, mask = _around(ring, ids, self.offsets, *bounds, found, self.edge)
        fields = [
            ring.read(
                p, sources[:, self.spans[p][0] : self.spans[p][1]] if p in self.spans else own
            )
            for p in places
        ]
        return (
            (fields, _labels(slots, ids, found), {"mask": mask}) if want_info else (fields, {}, {})
        )


class NStepReads(RowReads):
    linked = True

    def __init__(self, ring: Ring, plan: Any, by_mass: bool) -> None:
        super().__init__(ring, plan, by_mass)
        self.walker, self.n = Walker(plan.episodes), min(plan.n, ring.capacity)
        self.rewards, self.from_last_step = plan.rewards, tuple(sorted(plan.from_last_step))
        self.terminated, self.truncated, self.discount = (
            plan.terminated,
            plan.truncated,
            plan.discount,
        )
        self.origins, self.reads_next = (
            (*range(len(ring.dtypes)), *plan.next_of),
            bool(plan.next_of),
        )
        if plan.next_of:
            pairs = SlicePlan(2, None, plan.episodes)
            self.index = self.anchors = index_for(ring, pairs, by_mass, slides=False)
        is_wide = any(ring.dtypes[place] == torch.float64 for place in plan.rewards)
        with torch.inference_mode(False):
            powers = plan.gamma ** torch.arange(self.n + 1, dtype=torch.float64, device="cpu")
            self.powers = memory.static((powers if is_wide else powers.float()).to(ring.device))

    def _weights(self, ring: Ring, taken: Tensor) -> Tensor:
        """Of each step's reward, and last of what follows the n-th."""
        if self.discount is None:
            return self.powers.expand(taken.shape[0], -1)
        own = ring.read(self.discount, taken).view(taken.shape).to(self.powers.dtype)
        return torch.cat([torch.ones_like(own[:, :1]), own.cumprod(1)], 1) * self.powers

    def _summed(self, ring: Ring, place: int, taken: Tensor, weights: Tensor) -> Tensor:
        rewards = ring.read(place, taken)
        weights = weights[:, : self.n].reshape((*taken.shape, *(1,) * (rewards.ndim - 2)))
        return (rewards * weights).sum(1).to(rewards.dtype)

    def read(
        self, ring: Ring, slots: Tensor, found: Tensor, places: tuple[int, ...], want_info: bool
    ) -> Read:
        ids, steps = ring.ids_at(slots), ring.arange(self.n)
        hops = self.walker.ahead(ring, ids, self.n if self.reads_next else self.n - 1)
        count = hops if self.reads_next else hops + 1
        taken = (slots[:, None] + ring.envs * steps) % ring.capacity
        taken = torch.where(
            found, torch.where(steps < count[:, None], taken, ring.blank), ring.poison
        )
        first = torch.where(found, slots, ring.poison)
        last = torch.where(found, (slots + ring.envs * hops) % ring.capacity, ring.poison)
        weights = self._weights(ring, taken)
        fields = [
            self._summed(ring, place, taken, weights)
            if place in self.rewards
            else ring.read(self.origins[place], last if place in self.from_last_step else first)
            for place in places
        ]
        if not want_info:
            return fields, {}, {}
        goes_on = found
        if self.terminated is not None:
            goes_on = found & ~flag(ring, self.terminated, last)
        elif self.discount is None:
            ends = self.walker.flagged(ring, last)
            goes_on = found & (
                ~ends if self.truncated is None else ~ends | flag(ring, self.truncated, last)
            )
        discount = torch.where(goes_on, weights.gather(1, count[:, None])[:, 0].float(), 0)
        return fields, _labels(slots, ids, found), {"discount": discount, "steps": count * found}


KINDS: dict[str, type[RowReads]] = {
    "row": RowReads,
    "slice": SliceReads,
    "offsets": OffsetsReads,
    "nstep": NStepReads,
}
