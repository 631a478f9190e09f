from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.info import Info
from rbserver.table.schema import Schema
from rbserver.table.windows.base import Episodes, WindowPlan, checked_place


@dataclass(frozen=True)
class HindsightPlan(WindowPlan):
    ratio: float
    final: bool
    episodes: Episodes
    goals: tuple[tuple[int, int], ...]  # A goal's place, and that of the field that replaces it.

    kernel_name = "hindsight"
    wire_item = 5

    @property
    def added_info(self) -> tuple[Info, ...]:
        return (Info("hindsight", "bool"),)

    @property
    def walks_far(self) -> bool:
        return True

    def source_of(self, place: int) -> int | None:
        return None if any(place in pair for pair in self.goals) else 0

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        goals = dict(self.goals)
        if any(
            stored.fields[a] != stored.fields[b] for a, b in self.goals if schema.fields[a].in_heap
        ):
            raise ArgumentError(
                "Compressed goals must share their frames alike. Name both or neither in frames=."
            )
        achieved = [goals.get(place, -1) for place in range(len(schema.fields))]
        return self.episodes.kernel_args(stored), self.ratio, self.final, achieved, capacity

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        ratio, final, marks, pairs = data
        goals = tuple((checked_place(a, schema), checked_place(b, schema)) for a, b in pairs)
        if any(schema.fields[goal] != schema.fields[achieved] for goal, achieved in goals):
            raise ValueError("a goal is unlike the achieved one")
        ratio = values.real("ratio", ratio, 1.0)
        return cls(ratio, bool(final), Episodes.from_wire(marks, schema), goals)
