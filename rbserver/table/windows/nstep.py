from dataclasses import astuple, dataclass
from typing import Any, Self

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.info import Info
from rbserver.table.schema import Schema
from rbserver.table.windows.base import Episodes, WindowPlan, checked_flag, checked_place, scalar


@dataclass(frozen=True)
class NStepPlan(WindowPlan):
    n: int
    gamma: float
    episodes: Episodes
    rewards: tuple[int, ...]
    terminated: int | None
    truncated: int | None
    from_last_step: frozenset[int]

    kernel_name = "nstep"
    wire_item = 4
    added_info = (Info("discount", "float32"),)

    @property
    def steps(self) -> int:
        return self.n

    def source_of(self, place: int) -> int | None:
        return None if place in self.rewards else int(place in self.from_last_step)

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        if any(stored.fields[place] != schema.fields[place] for place in self.rewards):
            raise ArgumentError("NStep cannot sum a reward that frames= names. Leave it out there.")
        return (
            self.n,
            self.episodes.kernel_args(stored),
            self.gamma,
            [(place, schema.fields[place].dtype == "float64") for place in self.rewards],
            scalar(self.terminated, stored),
            scalar(self.truncated, stored),
            [place in self.from_last_step for place in range(len(schema.fields))],
        )

    def to_wire(self) -> Any:
        data = list(astuple(self))
        data[3] = self.rewards if self.rewards[1:] else self.rewards[0]  # As any server takes one.
        return data

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        n, gamma, marks, rewards, terminated, truncated, from_last_step = data
        rewards = rewards if isinstance(rewards, list) else [rewards]
        return cls(
            values.whole("n", n, 1, 2**31),
            values.real("gamma", gamma, 1.0),
            Episodes.from_wire(marks, schema),
            tuple({checked_place(place, schema) for place in rewards}),
            checked_flag(terminated, schema),
            checked_flag(truncated, schema),
            frozenset(checked_place(place, schema) for place in from_last_step),
        )
