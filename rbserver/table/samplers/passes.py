from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.samplers.base import Passes, Picker


@dataclass(frozen=True)
class WithoutReplacement(Picker):
    """Each row (or each valid window) once a pass. Iterating over the buffer makes one pass.

    Handles with one `seed` and `world_size`, and different `rank`, get disjoint, equal shares.

    >>> rb = ReplayBuffer(1000, sampler=WithoutReplacement(), batch_size=32)
    """

    shuffle: bool = True
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1

    kernel_name = "passes"
    wire_item = 2
    keeps_position = True

    def __post_init__(self) -> None:
        world_size = values.whole("world_size", self.world_size, 1, 2**31)
        object.__setattr__(self, "world_size", world_size)
        object.__setattr__(self, "rank", values.whole("rank", self.rank, 0, world_size - 1))
        values.flag("shuffle", self.shuffle)
        values.flag("drop_last", self.drop_last)

    def kernel_args(self) -> tuple[Any, ...]:
        return self.shuffle, self.rank, self.world_size

    @classmethod
    def from_wire(cls, data: Any) -> Self:
        shuffle, rank, world_size = data
        return cls(bool(shuffle), False, rank, world_size)

    def check_seed(self, seed: int | None) -> None:
        if self.copies_draw_alike and self.shuffle and seed is None:
            raise ArgumentError("Ranks must shuffle alike. Give each of them the same seed=.")

    @property
    def passes(self) -> Passes:
        return Passes(self.shuffle, self.drop_last, self.world_size)

    @property
    def copies_draw_alike(self) -> bool:
        return self.world_size > 1

    def why_empty(self) -> str | None:
        if self.world_size == 1:
            return None
        return f"there are too few to give each of {self.world_size:,} ranks one. Write more."
