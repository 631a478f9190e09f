"""What a window is to a handle."""

from typing import Any, ClassVar

from rbserver.table.schema import Schema
from rbserver.table.windows.base import WindowPlan


class Window:
    """This one reads the drawn row alone."""

    plan_type: ClassVar[type[WindowPlan]] = WindowPlan

    @property
    def added_axes(self) -> tuple[int, ...]:
        return ()

    def check_capacity(self, capacity: int) -> None:
        """Refuse a table that could never hold one."""

    def plan_for(self, schema: Schema) -> WindowPlan:
        """Find the fields that it needs, or refuse."""
        return WindowPlan()

    def finisher(self, schema: Schema, numpy: bool) -> Any:
        """What completes a batch in Python, if anything does, such as a `Rewarder`."""
        return None
