"""What a window is to a handle."""

from typing import Any, ClassVar

from rbserver.table.samplers.base import Picker
from rbserver.table.schema import Schema
from rbserver.table.windows.base import WindowPlan


class Window:
    """This one reads the drawn row alone."""

    plan_type: ClassVar[type[WindowPlan]] = WindowPlan

    @property
    def masks(self) -> tuple[tuple[Any, int, int], ...]:
        """If info["mask"] is a dict: each key, and its first and end column in the plan's mask."""
        return ()

    def check_sampler(self, sampler: Picker) -> None:
        """Refuse one that it cannot go with."""

    def check_capacity(self, capacity: int) -> None:
        """Refuse a table that could never hold one."""

    def plan_for(self, schema: Schema) -> WindowPlan:
        """Find the fields that it needs, or refuse."""
        return WindowPlan()

    def finisher(self, schema: Schema, numpy: bool) -> Any:
        """What completes a batch in Python, if anything does, such as a `Rewarder`."""
        return None
