"""Which rows of a resident table follow which, and where slices fit. torch.compile traces this."""

from typing import Any

import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._resident.ring import BROKEN, CUT, FIRST, Ring
from rbclient._resident.tracing import surely
from rbclient._resident.tree import Tree
from rbserver.table.windows.base import Episodes
from rbserver.table.windows.slices import SlicePlan

_STEPS_AT_ONCE = 1 << 22  # Bounds the memory that indexing a long write takes.


def flag(ring: Ring, place: int, slots: Tensor) -> Tensor:
    return ring.read(place, slots).view(slots.shape) != 0


class Walker:
    """Each method takes row ids of any shape. It looks at every step at once, and never loops."""

    def __init__(self, episodes: Episodes) -> None:
        self.ends, self.trajectory = episodes

    def flagged(self, ring: Ring, slots: Tensor) -> Tensor:
        if not self.ends:
            return torch.zeros_like(slots, dtype=torch.bool)
        ends = flag(ring, self.ends[0], slots)
        for place in self.ends[1:]:
            ends = ends | flag(ring, place, slots)
        return ends

    def _after(self, ring: Ring, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whether each row's stream has a next step, whether its episode ends, and its marks."""
        slots, following = ids % ring.capacity, ids + ring.envs
        marks, ends = ring.marks[slots], self.flagged(ring, slots)
        goes_on = (marks & (CUT | BROKEN) == 0) & (following < ring.cursor)
        if self.trajectory is not None:
            own = ring.read(self.trajectory, slots).view(ids.shape)
            later = ring.read(self.trajectory, following % ring.capacity).view(ids.shape)
            ends = ends | (goes_on & (own != later))
        return goes_on, ends, marks

    def _run(self, ring: Ring, stops: Tensor) -> Tensor:
        most = stops.shape[1]
        return torch.where(stops, ring.arange(most), most).amin(1)

    def ahead(self, ring: Ring, ids: Tensor, most: int) -> Tensor:
        """How many steps of its episode follow each of these rows, up to `most`."""
        if most == 0:
            return torch.zeros_like(ids)
        goes_on, ends, _ = self._after(ring, ids[:, None] + ring.envs * ring.arange(most))
        return self._run(ring, ends | ~goes_on)

    def behind(self, ring: Ring, ids: Tensor, most: int) -> Tensor:
        if most == 0:
            return torch.zeros_like(ids)
        earlier = ids[:, None] - ring.envs * (1 + ring.arange(most))
        goes_on, ends, _ = self._after(ring, earlier)
        return self._run(ring, ends | ~goes_on | (earlier < ring.oldest()))

    def is_whole(self, ring: Ring, first: Tensor, last: Tensor) -> Tensor:
        """Whether episodes are known to start and to end with these rows."""
        _, ends, marks = self._after(ring, last)
        before = first - ring.envs
        goes_on, ended, _ = self._after(ring, before)
        starts = ring.marks[first % ring.capacity] & FIRST != 0
        return (starts | (goes_on & ended & (before >= ring.oldest()))) & (
            ends | (marks & CUT != 0)
        )


class SliceIndex:
    """The anchors of valid slices, which each change of the table keeps right.

    Drawing blindly and trying again would take a loop that depends on values. An anchor that
    `slides` may stand anywhere in its slice; any other is the first row.
    """

    def __init__(self, ring: Ring, plan: SlicePlan, by_mass: bool, slides: bool) -> None:
        self.key = plan, by_mass, slides
        self.walker, self.length, self.pad = Walker(plan.episodes), plan.length, plan.pad
        self.by_mass, self.slides = by_mass, slides
        self.tree = Tree(ring.slots, ring.device, with_least=False)
        #: The ring's cursor plus its edits, unless a graph that knows nothing of this has run.
        self.seen = memory.filled(0, torch.int64, ring.device)
        self.rebuild(ring)

    def count(self, ring: Ring) -> Tensor:
        return self.tree.total().long()

    def nth(self, ranks: Tensor) -> Tensor:
        return self.tree.find(ranks.double() + 0.5)

    def before(self, slots: Tensor) -> Tensor:
        return self.tree.before(slots).long()

    def masses(self, ring: Ring) -> Tree:
        return self.tree

    def is_current(self, ring: Ring) -> Tensor:
        return self.seen == ring.cursor + ring.edits

    def extent(self, ring: Ring, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The first row of each anchor's slice, and its number of real steps."""
        ahead = self.walker.ahead(ring, ids, self.length - 1)
        if not self.slides:
            return ids, ahead + 1
        behind = self.walker.behind(ring, ids, self.length - 1).minimum(self.length - 1 - ahead)
        return ids - behind * ring.envs, behind + ahead + 1

    def refresh(self, ring: Ring, slots: Tensor) -> None:
        for part in torch.split(slots, max(_STEPS_AT_ONCE // self.length, 1)):
            ids = ring.ids_at(part)
            first, steps = self.extent(ring, ids)
            valid = steps == self.length
            if self.pad is not None:
                valid = valid | self.walker.is_whole(ring, first, first + (steps - 1) * ring.envs)
            valid = valid & (ids < ring.cursor) & (part < ring.capacity)
            self.tree.put(
                part, ring.masses.sums[0][part] * valid if self.by_mass else valid.float()
            )

    def _span(self, ring: Ring, first: Tensor | int, count: int) -> Tensor:
        most = torch.sym_min(count, ring.capacity)  # type: ignore[no-untyped-call]
        return (ring.arange(most) + first) % ring.capacity

    def clear(self, ring: Ring) -> None:
        self.tree.clear()
        self.seen.copy_(ring.cursor + ring.edits)

    def rebuild(self, ring: Ring) -> None:
        self.clear(ring)
        if ring.envs:
            self.refresh(ring, self._span(ring, 0, ring.capacity))

    def after_write(self, ring: Ring, count: int, added: Any) -> None:
        reach, first = ring.envs * (self.length - 1), ring.cursor - count
        if self.slides or self.pad is not None:  # These depend on earlier rows too, which go.
            spans = [(first - reach, reach + count), (ring.oldest(), reach + ring.envs)]
        elif surely(
            reach > count
        ):  # Only the slices that end among the new rows have become valid.
            spans = [(first - reach, count), (first, count)]
        else:
            spans = [(first - reach, reach + count)]
        self.refresh(ring, torch.cat([self._span(ring, start, size) for start, size in spans]))
        self.seen.add_(added)

    def after_priorities(self, ring: Ring, slots: Tensor) -> None:
        if self.by_mass:
            self.refresh(ring, slots)
        self.seen.add_(1)

    def after_update(self, ring: Ring, slots: Tensor, places: tuple[int, ...]) -> None:
        if any(place in self.walker.ends or place == self.walker.trajectory for place in places):
            steps = ring.envs * (ring.arange(2 * self.length + 1) - self.length)
            near = ((slots[:, None] + steps) % ring.capacity).reshape(-1)
            is_few = not surely(near.shape[0] >= ring.capacity)
            self.refresh(ring, near if is_few else self._span(ring, 0, ring.capacity))
        self.seen.add_(1)


def index_for(ring: Ring, plan: SlicePlan, by_mass: bool, slides: bool) -> SliceIndex:
    """Handles share it, whatever they read around the steps that it is about."""
    key = SlicePlan(plan.length, plan.pad, plan.episodes), by_mass, slides
    known = {index.key: index for index in ring.indexes}
    if key not in known:
        known[key] = SliceIndex(ring, *key)
        ring.indexes = list(known.values())
    return known[key]  # type: ignore[no-any-return]
