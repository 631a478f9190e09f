from dataclasses import astuple, dataclass, replace
from typing import Any

from typing_extensions import Self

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
    next_of: tuple[int, ...] = ()  # The fields that are also read from the row after the last step.
    discount: int | None = None
    counts_steps: bool = True

    kernel_name = "nstep"
    wire_item = 4

    @property
    def added_info(self) -> tuple[Info, ...]:
        return (Info("discount", "float32"), Info("steps", "int64"))[: 1 + self.counts_steps]

    @property
    def steps(self) -> int:
        return self.n + bool(self.next_of)

    @property
    def aliases(self) -> tuple[int, ...]:
        return self.next_of

    def output(self, schema: Schema) -> Schema:
        if not self.next_of:
            return schema
        paths = {schema.paths[place] for place in self.next_of}
        part = schema.only({path[:-1] if path[:-1] in schema.varying else path for path in paths})
        ours, theirs = schema.row_outline, part.row_outline
        if not (ours and theirs and ours[0] == "dict") or part.paths != tuple(
            schema.paths[p] for p in self.next_of
        ):
            raise ArgumentError("next_of needs rows that are dicts. Write them so.")
        names = tuple(f"next_{key}" for key in theirs[1])
        for name in set(names) & set(ours[1]):
            raise ArgumentError(f"The rows already have {name!r}. Leave out next_of.")
        entries = *schema.entries.values(), *part.entries.values()
        return Schema(("dict", ours[1] + names, ours[2] + theirs[2]), entries, schema.tensordict)

    def for_revision(self, revision: int) -> Self:
        return replace(self, counts_steps=revision > 0)

    def source_of(self, place: int) -> int | None:
        return None if place in self.rewards else int(place in self.from_last_step)

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        if any(stored.fields[place] != schema.fields[place] for place in self.rewards):
            raise ArgumentError(
                "NStep cannot sum a reward that frames= names, or that is compressed. Store it as "
                "a plain Field."
            )
        return (
            self.n,
            self.episodes.kernel_args(stored),
            self.gamma,
            [(place, schema.fields[place].dtype == "float64") for place in self.rewards],
            scalar(self.terminated, stored),
            scalar(self.truncated, stored),
            [
                place in self.from_last_step
                for place in range(len(schema.fields) + len(self.next_of))
            ],
            self.next_of,
            scalar(self.discount, stored, flag=False),
            self.counts_steps,
        )

    def to_wire(self) -> Any:
        data = list(astuple(self))
        data[3] = self.rewards if self.rewards[1:] else self.rewards[0]  # As any server takes one.
        return data if self.counts_steps or self.next_of or self.discount is not None else data[:7]

    def why_empty(self, longest_run: int) -> str | None:
        return "next_of needs two steps of one episode. Write more." if self.next_of else None

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        n, gamma, marks, rewards, terminated, truncated, from_last_step, *more = data
        next_of, discount, counts_steps = more or ((), None, False)
        next_of = tuple(sorted({checked_place(place, schema) for place in next_of}))
        if discount is not None and schema.fields[checked_place(discount, schema)].dtype not in (
            "float32",
            "float64",
        ):
            raise ValueError("a discount is a float")
        rewards = rewards if isinstance(rewards, list) else [rewards]
        return cls(
            values.whole("n", n, 1, 2**31),
            values.real("gamma", gamma, 1.0),
            Episodes.from_wire(marks, schema),
            tuple({checked_place(place, schema) for place in rewards}),
            checked_flag(terminated, schema),
            checked_flag(truncated, schema),
            frozenset(
                values.whole("A field's place", place, 0, len(schema.fields) + len(next_of) - 1)
                for place in from_last_step
            ),
            next_of,
            checked_flag(discount, schema),
            bool(counts_steps),
        )
