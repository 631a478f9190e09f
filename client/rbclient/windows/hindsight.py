from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rbclient._rows.forms import entries_under
from rbclient.windows.base import Window
from rbclient.windows.keys import (
    _AUTO,
    Fields,
    NestedKey,
    _Auto,
    episodes,
    key_path,
    reward_place,
    several,
)
from rbclient.windows.rewards import Rewarder
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.schema import Schema
from rbserver.table.windows.hindsight import HindsightPlan


@dataclass(frozen=True)
class Hindsight(Window):
    """Each drawn row; for `ratio` of the batch, with a goal that its episode went on to achieve.

    `achieved_key` is the goal achieved after a step, and `goal_key` may be a list, for a goal that
    a row holds twice. `reward_fn(achieved, goal)` gets those rows as a batch, and returns their
    rewards. `info["hindsight"]` marks them. Episodes end as for `Slice`.

    >>> her = Hindsight("goal", "next_state", lambda got, goal: -(got - goal).norm(dim=1))
    """

    goal_key: NestedKey | list[NestedKey]
    achieved_key: NestedKey
    reward_fn: Callable[[Any, Any], Any]
    ratio: float = 0.8
    strategy: Literal["future", "final"] = "future"
    reward_key: NestedKey | None = None
    end_key: NestedKey | list[NestedKey] | _Auto | None = _AUTO
    traj_key: NestedKey | None = None

    plan_type = HindsightPlan

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", values.real("ratio", self.ratio, 1.0))
        values.choice("strategy", self.strategy, ("future", "final"))
        if not callable(self.reward_fn):
            raise ArgumentError(
                "reward_fn must be a function of the achieved goals and the new goals, not "
                f"{values.show(self.reward_fn)}."
            )

    def plan_for(self, schema: Schema) -> HindsightPlan:
        fields, reward = Fields(schema), reward_place(self, schema)

        def part(argument: str, key: Any) -> Schema:
            entries_under(schema, argument, key)
            return schema.under(key_path(key))

        def places(key: Any) -> tuple[int, ...]:
            return schema.places_of(key_path(key) + path for path in achieved.paths)

        achieved = part("achieved_key", self.achieved_key)
        sources = places(self.achieved_key)
        goals: dict[int, int] = {}
        for key in several(self.goal_key) or [[]]:
            if (goal := part("goal_key", key)).entries != achieved.entries:
                raise ArgumentError(
                    f"The goal {values.show(key)} is {goal.tree()}, but the achieved goal "
                    f"{values.show(self.achieved_key)} is {achieved.tree()}. Store them alike."
                )
            goals.update(zip(places(key), sources, strict=True))
        if reward in (*goals, *sources) or goals.keys() & set(sources):
            raise ArgumentError(
                "The goal, the achieved goal and the reward must be different fields."
            )
        final = self.strategy == "final"
        return HindsightPlan(self.ratio, final, episodes(self, fields), tuple(goals.items()))

    def finisher(self, schema: Schema, numpy: bool) -> Rewarder:
        return Rewarder(self, schema, numpy)
