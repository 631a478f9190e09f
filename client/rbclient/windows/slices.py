from dataclasses import dataclass
from typing import Literal

from rbclient.windows.base import Window
from rbclient.windows.keys import _AUTO, Fields, NestedKey, _Auto, episodes
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.samplers.base import Picker
from rbserver.table.schema import Schema
from rbserver.table.windows.slices import FILLS, MAX_STEPS, PADS, SlicePlan


@dataclass(frozen=True)
class Slice(Window):
    """`length` consecutive steps of one episode of one stream; samples are [batch, length].

    Episodes end by `done`, `terminated` or `truncated` (under `next` if there, else at the root),
    or by the keys given. With `end_key=None`, slices run across episodes. `pad="short"` also gives
    whole episodes that are shorter than `length`, and `pad="tail"` lets any step start a slice.

    `before` more steps stand in front, as padding where the episode has none. Padding is zeros or,
    with `fill="edge"`, the nearest real step. `weight="episode"` draws an episode and then a slice.

    >>> rb = ReplayBuffer(1000, layout="time", window=Slice(64))
    """

    length: int
    end_key: NestedKey | list[NestedKey] | _Auto | None = _AUTO
    traj_key: NestedKey | None = None
    pad: Literal["short", "tail"] | None = None
    before: int = 0
    fill: Literal["zero", "edge"] = "zero"
    weight: Literal["slice", "episode"] = "slice"

    plan_type = SlicePlan

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", values.whole("length", self.length, 1, MAX_STEPS))
        values.choice("pad", self.pad, PADS)
        object.__setattr__(self, "before", values.whole("before", self.before, 0, MAX_STEPS))
        values.choice("fill", self.fill, FILLS)
        values.choice("weight", self.weight, ("slice", "episode"))

    def check_sampler(self, sampler: Picker) -> None:
        if self.weight == "episode" and not sampler.suits_episodes:
            raise ArgumentError(
                'weight="episode" goes with Uniform, WithoutReplacement and Recent; other samplers '
                "choose rows themselves. Leave one of them out."
            )

    def check_capacity(self, capacity: int) -> None:
        if self.length > capacity and self.pad is None:
            raise ArgumentError(
                f"A slice of {self.length:,} steps cannot fit in a capacity of {capacity:,}. "
                "Shorten it, or give it a `pad`."
            )

    def plan_for(self, schema: Schema) -> SlicePlan:
        return SlicePlan(
            self.length,
            self.pad,
            episodes(self, Fields(schema)),
            self.before,
            self.fill == "edge",
            self.weight == "episode",
        )
