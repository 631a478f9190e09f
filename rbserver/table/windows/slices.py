from dataclasses import astuple, dataclass
from typing import Any, Self

from rbserver import values
from rbserver.table.info import Info
from rbserver.table.schema import Schema
from rbserver.table.windows.base import Episodes, WindowPlan, fillers

PADS = (None, "short", "tail")
FILLS = ("zero", "edge")
MAX_STEPS = 2**31 - 1


@dataclass(frozen=True)
class SlicePlan(WindowPlan):
    length: int
    pad: str | None
    episodes: Episodes
    before: int = 0
    edge: bool = False
    by_episode: bool = False

    kernel_name = "slice"
    wire_item = 3

    @property
    def added_info(self) -> tuple[Info, ...]:
        return Info("mask", "bool", each_step=True), Info("anchor_id", "int64", holds="row_ids")

    @property
    def walks_far(self) -> bool:
        return self.by_episode

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.steps,)

    @property
    def steps(self) -> int:
        return self.before + self.length

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        marks, more = self.episodes.kernel_args(stored), (self.before, self.edge, self.by_episode)
        return self.length, marks, self.pad or "", fillers(schema), *more

    def to_wire(self) -> Any:
        data = astuple(self)
        return data if any(data[3:]) else data[:3]  # As any server takes it.

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        length, pad, marks, *more = data
        before, edge, by_episode = more or (0, False, False)
        values.choice("pad", pad, PADS)
        return cls(
            values.whole("length", length, 1, MAX_STEPS + 1),
            pad,
            Episodes.from_wire(marks, schema),
            values.whole("before", before, 0, MAX_STEPS),
            bool(edge),
            bool(by_episode),
        )

    def why_empty(self, longest_run: int) -> str | None:
        if not 0 < longest_run < self.length:
            return None
        return (
            f"a slice takes {self.length:,} steps of one episode, and the longest run is "
            f"{longest_run:,}. Shorten the Slice, or give it a `pad`."
        )
