from dataclasses import dataclass
from typing import Any, Self

from rbserver import values
from rbserver.table.info import Info
from rbserver.table.schema import Schema
from rbserver.table.windows.base import Episodes, WindowPlan

PADS = (None, "short", "tail")


@dataclass(frozen=True)
class SlicePlan(WindowPlan):
    length: int
    pad: str | None
    episodes: Episodes

    kernel_name = "slice"
    wire_item = 3
    added_info = (Info("mask", "bool", each_step=True), Info("anchor_id", "int64", holds="row_ids"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def steps(self) -> int:
        return self.length

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        fillers = [
            (*schema.places_of([(*path, part)]), list(bits))
            for path, entry in schema.varying.items()
            for part, bits in entry.fillers().items()
        ]
        return self.length, self.episodes.kernel_args(stored), self.pad or "", fillers

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        length, pad, marks = data
        values.choice("pad", pad, PADS)
        return cls(values.whole("length", length, 1, 2**31), pad, Episodes.from_wire(marks, schema))

    def why_empty(self, longest_run: int) -> str | None:
        if not 0 < longest_run < self.length:
            return None
        return (
            f"a slice takes {self.length:,} steps of one episode, and the longest run is "
            f"{longest_run:,}. Shorten the Slice, or give it a `pad`."
        )
