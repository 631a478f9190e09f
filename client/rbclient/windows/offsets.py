from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from rbclient.windows.base import Window
from rbclient.windows.keys import _AUTO, Fields, NestedKey, _Auto, episodes
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.schema import Schema, label
from rbserver.table.windows.offsets import OffsetsPlan, checked_offsets
from rbserver.table.windows.slices import FILLS


@dataclass(frozen=True)
class Offsets(Window):
    """Each drawn row, in which the keys of `steps` have those steps of its episode around it.

    Steps outside the episode are zeros or, with `fill="edge"`, the nearest real one, and
    `info["mask"][key]` is false there. Episodes end as for `Slice`.

    >>> rb = ReplayBuffer(9, layout="time", window=Offsets({"x": [-1, 0, 1]}, fill="edge"))
    >>> index = rb.add({"x": 7, "done": True})
    >>> rb.sample(1)
    {'x': tensor([[7, 7, 7]]), 'done': tensor([True])}
    """

    steps: Mapping[NestedKey, Any]
    fill: Literal["zero", "edge"] = "zero"
    end_key: NestedKey | list[NestedKey] | _Auto | None = _AUTO
    traj_key: NestedKey | None = None

    plan_type = OffsetsPlan

    def __post_init__(self) -> None:
        steps = self.steps
        if not (isinstance(steps, Mapping) and steps) or not all(
            isinstance(own, Collection) and getattr(own, "ndim", 1) == 1 for own in steps.values()
        ):
            raise ArgumentError(
                'Offsets needs a list of steps for each key, as in {"image": [-1, 0], "action": '
                f"range(16)}}, not {values.show(steps)}."
            )
        object.__setattr__(self, "steps", {key: checked_offsets(steps[key]) for key in steps})
        values.choice("fill", self.fill, FILLS)

    @property
    def masks(self) -> tuple[tuple[Any, int, int], ...]:
        ends = list(accumulate(map(len, self.steps.values()), initial=0))
        return tuple(zip(self.steps, ends, ends[1:], strict=False))

    def plan_for(self, schema: Schema) -> OffsetsPlan:
        fields = Fields(schema)
        groups = tuple((tuple(fields.under("Offsets", k)), own) for k, own in self.steps.items())
        seen: set[int] = set()
        for places, _ in groups:
            for place in seen.intersection(places):
                raise ArgumentError(
                    f"Offsets names {label(schema.paths[place])} twice. Name it once."
                )
            seen.update(places)
        return OffsetsPlan(groups, self.fill == "edge", episodes(self, fields))
