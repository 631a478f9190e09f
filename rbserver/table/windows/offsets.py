from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from rbserver import values
from rbserver.table.info import Info
from rbserver.table.schema import Schema
from rbserver.table.windows.base import Episodes, WindowPlan, checked_place, fillers

MAX_OFFSET, MAX_OFFSETS = 2**31 - 2, 65_536


@dataclass(frozen=True)
class OffsetsPlan(WindowPlan):
    groups: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]  # Each one's places and offsets.
    edge: bool
    episodes: Episodes

    kernel_name = "offsets"
    wire_item = 7

    @property
    def added_info(self) -> tuple[Info, ...]:
        """The groups' masks, side by side."""
        return (Info("mask", "bool", width=sum(len(offsets) for _, offsets in self.groups)),)

    @property
    def steps(self) -> int:
        offsets = [0, *(offset for _, own in self.groups for offset in own)]
        return max(offsets) - min(offsets) + 1

    def source_of(self, place: int) -> int:
        return next((n for n, (places, _) in enumerate(self.groups) if place in places), -1)

    def output(self, schema: Schema) -> Schema:
        steps = {schema.paths[p]: len(offsets) for places, offsets in self.groups for p in places}
        return Schema(schema.row_outline, schema.entries.values(), schema.tensordict, steps=steps)

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        groups = {place: n for n, (places, _) in enumerate(self.groups) for place in places}
        return (
            self.episodes.kernel_args(stored),
            [offsets for _, offsets in self.groups],
            [groups.get(place, -1) for place in range(len(schema.fields))],
            self.edge,
            fillers(schema),
        )

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        given, edge, marks = data
        groups = tuple(
            (tuple(checked_place(place, schema) for place in places), checked_offsets(offsets))
            for places, offsets in given
        )
        places = [place for own, _ in groups for place in own]
        if not 0 < len(places) == len(set(places)) >= len(groups):
            raise ValueError("a field is in two groups")
        return cls(groups, bool(edge), Episodes.from_wire(marks, schema))


def checked_offsets(given: Any) -> tuple[int, ...]:
    values.whole("The number of a key's offsets", len(given), 1, MAX_OFFSETS)
    return tuple(values.whole("An offset", offset, -MAX_OFFSET, MAX_OFFSET) for offset in given)
