"""A resident table's tensors, and the calls that change them. torch.compile traces this.

Nothing here reads a value on the host. So a call cannot refuse: it sends what it may not store to a
spare row, and clears a flag, which `ResidentTable.check` reads.
"""

from typing import Any

import torch
from torch import Tensor

from rbclient._resident import memory
from rbclient._resident.tracing import sources, surely
from rbclient._resident.tree import Tree
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities

#: A row's marks. Its stream is known to end after it, just goes no further, or begins with it; or
#: it was written with no layout.
CUT, BROKEN, FIRST, LOOSE = 1, 2, 4, 8
FAULTS = ("lossy", "priority", "target", "empty", "starved", "outdated")
_SPARE_ROWS = 3


class Ring:
    """Row `id` is in slot `id % capacity`, and the next step of its env is row `id + envs`."""

    def __init__(self, capacity: int, priorities: Priorities | None, device: str) -> None:
        self.capacity, self.device = capacity, device
        # The spare rows: one of zeros, one of NaNs for a failed draw, and one that is never read.
        self.blank, self.poison, self.sink = range(capacity, capacity + _SPARE_ROWS)
        self.slots = capacity + _SPARE_ROWS
        self.alpha, self.eps = priorities or (0.0, 0.0)
        self.masses: Any = Tree(self.slots, device, with_least=True) if priorities else None
        # The largest priority, or -1. It has an axis: compiled writes to a 0-d float64 get lost.
        self.largest = memory.filled(-1, torch.float64, device, (1,))
        self.cursor, self.floor, self.skipped, self.sample_count, self.stale_updates, self.edits = (
            memory.filled(0, torch.int64, device) for _ in range(6)
        )
        self.sound = {fault: memory.filled(True, torch.bool, device) for fault in FAULTS}
        self.indexes: list[Any] = []  # The `SliceIndex`es that every change must keep right.
        self.envs = 0  # Until a write with a layout, or a load, fixes it.
        self.envs_guessed = False  # By a load of rows of which none follows another.
        self.unlinked = self.finished = False

    def allocate(self, schema: Schema) -> None:
        specs = [memory.column_spec(field, self.slots) for field in schema.fields]
        *self.columns, self.marks = memory.zeros(
            [*specs, ((self.slots,), torch.uint8)], self.device, "The table"
        )
        self.dtypes = tuple(map(memory.dtype_of, schema.fields))
        self.scales = tuple(field.scale for field in schema.fields)
        self.defaults: tuple[Any, ...] = tuple(
            round(own.default / own.scale) if own.scale and own.default else own.default
            for own in schema.fields
        )
        for column, dtype in zip(self.columns, self.dtypes, strict=True):
            if (dtype.is_floating_point and "float4" not in str(dtype)) or dtype.is_complex:
                column[self.poison] = (
                    torch.tensor(torch.nan, device="cpu").to(dtype).view(column.dtype)
                )

    def fix_envs(self, envs: int) -> None:
        #: Whether each env's next row begins a stream.
        self.fresh = memory.filled(True, torch.bool, self.device, (envs,))
        self.envs, self.envs_guessed = envs, False

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def oldest(self) -> Tensor:
        return torch.maximum(self.floor, self.cursor - self.capacity)

    def length(self) -> Tensor:
        return (self.cursor - self.floor).clamp(max=self.capacity)

    def counter(self, name: str) -> Tensor:
        if name in ("length", "extent"):
            return self.length()
        return self.cursor - self.skipped if name == "write_count" else getattr(self, name).clone()

    def ids_at(self, slots: Tensor) -> Tensor:
        """A slot that has no row gives an id from the cursor on."""
        oldest = self.oldest()
        return oldest + (slots - oldest) % self.capacity

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.oldest()) & (ids < self.cursor)

    def require(self, fault: str, holds: Tensor) -> Tensor:
        self.sound[fault].logical_and_(holds)
        return holds

    def read(self, place: int, slots: Tensor) -> Tensor:
        column, dtype = self.columns[place], self.dtypes[place]
        rows = column.index_select(0, sources(slots.reshape(-1))).view(
            (*slots.shape, *column.shape[1:])
        )
        return rows if rows.dtype == dtype else rows.view(dtype)

    def _store(self, place: int, slots: Tensor, values: Tensor) -> None:
        column = self.columns[place]
        if values.dtype != column.dtype:
            values = values.resolve_conj().resolve_neg().view(column.dtype)
        column.index_put_((slots,), values)

    def mass_of(self, priority: Tensor) -> Tensor:
        base = priority + self.eps
        mass = (base**self.alpha).float()
        return torch.where(base > 0, mass.clamp(min=torch.finfo(torch.float32).tiny), mass)

    def _checked_masses(self, priority: Tensor) -> tuple[Tensor, Tensor]:
        masses = self.mass_of(priority)
        fits = (priority >= 0) & (priority < torch.inf) & (masses < torch.inf)
        return masses, self.require("priority", fits.all())

    def _put_masses(self, slots: Tensor, masses: Tensor, priority: Tensor | None) -> None:
        """`priority` is -1 wherever it does not count towards the largest."""
        self.masses.put(slots, torch.where(slots == self.sink, 0, masses).reshape(-1))
        if priority is not None:
            self.largest.copy_(torch.maximum(self.largest, priority.amax()))

    def write(
        self,
        values: list[Tensor],
        lead: tuple[int, ...],
        envs: int,
        priority: Tensor | None,
        sound: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The slots and ids, or -1 if the write is refused. `envs` is 0 for unrelated rows."""
        count = lead[0] * lead[1] if len(lead) == 2 else lead[0] if lead else 1
        order = self.arange(count)
        # Rows take ids step by step, so that the ring drops each env's oldest steps first.
        order = order.view(lead[1], lead[0]).t() if len(lead) == 2 else order.view(lead)
        ids = self.cursor + order
        slots = ids % self.capacity
        if count == 0:
            return slots, ids
        if priority is not None:
            masses, fits = self._checked_masses(priority)
            sound = fits if sound is None else sound & fits
        elif self.masses is not None:
            largest = torch.where(self.largest < 0, 1, self.largest)[0]
            masses = self.mass_of(largest).clamp(max=torch.finfo(torch.float32).max).expand(lead)

        targets = slots
        if not surely(count <= self.capacity):
            targets = torch.where(order < count - self.capacity, self.sink, targets)
        if sound is not None:
            targets = torch.where(sound, targets, self.sink)
            slots, ids = torch.where(sound, slots, -1), torch.where(sound, ids, -1)
        targets = sources(targets.reshape(-1))
        for place, own in enumerate(values):
            self._store(place, targets, own.reshape((count, *own.shape[len(lead) :])))
        self._mark(targets, order.reshape(-1), envs, sound)
        if self.masses is not None:
            given = priority if sound is None or priority is None else priority.where(sound, -1)
            self._put_masses(targets, masses.reshape(-1), given)
        added = count if sound is None else sound * count
        self.cursor.add_(added)
        for index in self.indexes:
            index.after_write(self, count, added)
        return slots, ids

    def _mark(self, targets: Tensor, order: Tensor, envs: int, sound: Tensor | None) -> None:
        if envs:
            if sound is not None:  # Steps that are refused leave a gap, which no window may cross.
                self.end_streams(~sound & ~self.fresh, BROKEN)
            is_one_step = surely(order.shape[0] == envs)
            firsts = self.fresh if is_one_step else self.fresh[order % envs] & (order < envs)
            self.marks.index_put_((targets,), firsts.to(torch.uint8) * FIRST)
            self.fresh.zero_() if sound is None else self.fresh.logical_and_(~sound)
            return
        if self.envs:  # These rows come between the steps of the streams.
            self.end_streams(~self.fresh, BROKEN)
        self.marks.index_put_(
            (targets,), torch.full_like(targets, BROKEN | LOOSE, dtype=torch.uint8)
        )

    def end_streams(self, chosen: Tensor, mark: int) -> None:
        """`chosen` has a bool for each env."""
        ids = self.cursor - self.envs + self.arange(self.envs)
        slots = torch.where(self.holds(ids) & chosen, ids % self.capacity, self.sink)
        marks = self.marks[slots]
        self.marks.index_put_(
            (slots,), torch.where(marks & (CUT | BROKEN) == 0, marks | mark, marks)
        )

    def _aimed(self, targets: Tensor, by_slot: bool, sound: Tensor | None) -> tuple[Tensor, Tensor]:
        """Which flat targets count, and the slot of each one that no later duplicate overrides."""
        first, end = (0, self.length()) if by_slot else (-1, self.cursor)
        known = self.require("target", ((targets >= first) & (targets < end)).all())
        sound = known if sound is None else sound & known
        live = sound & ((targets >= 0) if by_slot else self.holds(targets))
        self.stale_updates.add_((sound & ~live & (targets >= 0)).sum())
        self.edits.add_(1)
        # A device writes duplicates in any order, and might mix two of them in one row.
        slots, order = torch.where(live, targets % self.capacity, self.sink).int().sort(stable=True)
        is_last = torch.cat([slots[1:] != slots[:-1], slots.new_ones(1, dtype=torch.bool)])
        winners = torch.where(is_last, slots, self.sink).long()
        return live, torch.empty_like(winners).index_put_((order,), winners)

    def update_priority(self, targets: Tensor, by_slot: bool, priority: Tensor) -> None:
        masses, fits = self._checked_masses(priority)
        live, slots = self._aimed(targets, by_slot, fits)
        self._put_masses(slots, masses, priority.where(live, -1))
        for index in self.indexes:
            index.after_priorities(self, slots)

    def update(
        self,
        targets: Tensor,
        by_slot: bool,
        places: tuple[int, ...],
        values: list[Tensor],
        sound: Tensor | None,
    ) -> None:
        _, slots = self._aimed(targets.reshape(-1), by_slot, sound)
        for place, own in zip(places, values, strict=True):
            self._store(place, slots, own.reshape((slots.shape[0], *own.shape[targets.ndim :])))
        for index in self.indexes:
            index.after_update(self, slots, places)

    def get(self, ids: Tensor, places: tuple[int, ...]) -> tuple[list[Tensor], Tensor]:
        valid = self.holds(ids)
        slots = torch.where(valid, ids % self.capacity, self.blank)
        return [self.read(place, slots) for place in places], valid

    def get_priority(self, targets: Tensor, by_slot: bool) -> Tensor:
        valid = (targets >= 0) & (targets < self.length()) if by_slot else self.holds(targets)
        masses = self.masses.sums[0][(targets % self.capacity).reshape(-1)].view(targets.shape)
        priorities = (masses.double() ** (1 / self.alpha) - self.eps).clamp(min=0)
        return torch.where(valid, priorities.float(), torch.nan)
