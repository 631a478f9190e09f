from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from typing_extensions import Self

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.info import Info
from rbserver.table.schema import Schema
from rbserver.table.windows.base import Episodes, WindowPlan, fillers

PADS = (None, "short", "tail")
FILLS = ("zero", "edge")
MAX_STEPS = 2**31 - 1


class Cuts(NamedTuple):
    """TorchRL's rule, in place of a pad: any stored run of an episode counts; no slice slides."""

    least_run: int = 0  # The steps of the shortest run that counts, or 0 for no such rule.
    overhang: int = 0  # How far a slice may start before its run, and be cut there.
    least_left: int = 0  # The steps that must remain where a slice starts.


NO_CUTS = Cuts()


@dataclass(frozen=True)
class SlicePlan(WindowPlan):
    length: int
    pad: str | None
    episodes: Episodes
    before: int = 0
    edge: bool = False
    by_episode: bool = False
    cuts: Cuts = NO_CUTS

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
        return self.length, marks, self.pad or "", fillers(schema), *more, self.cuts

    def to_wire(self) -> Any:
        data = astuple(self)
        return data[
            : 7 if self.cuts.least_run else 6 if any(data[3:6]) else 3
        ]  # For older servers.

    def for_revision(self, revision: int) -> Self:
        if revision > 1 or not self.cuts.least_run:
            return self
        if self.cuts[1:] != (0, self.length):
            raise ArgumentError("This server is too old for a SliceSampler's span. Upgrade it.")
        pad = "short" if self.cuts.least_run < self.length else None
        plan = replace(self, pad=pad, cuts=NO_CUTS)
        return plan if revision else replace(plan, edge=False, by_episode=False)

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        length, pad, marks, *more = data
        before, edge, by_episode, *rest = more or (0, False, False)
        cuts = Cuts(*(values.whole("cuts", n, 0, length) for part in rest for n in part))
        if any(cuts) and not (cuts.least_run and cuts.least_left):
            raise ValueError("no slice can be cut so")
        values.choice("pad", pad, PADS)
        return cls(
            values.whole("length", length, 1, MAX_STEPS + 1),
            pad,
            Episodes.from_wire(marks, schema),
            values.whole("before", before, 0, MAX_STEPS),
            bool(edge),
            bool(by_episode),
            cuts,
        )

    def why_empty(self, longest_run: int) -> str | None:
        if not 0 < longest_run < self.length:
            return None
        return (
            f"a slice takes {self.length:,} steps of one episode, and the longest run is "
            f"{longest_run:,}. Shorten the Slice, or give it a `pad`."
        )
