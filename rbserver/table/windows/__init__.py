"""A window's plan names fields by their place. Each has a namesake in native/window/."""

from rbserver.table.windows.base import WindowPlan
from rbserver.table.windows.hindsight import HindsightPlan
from rbserver.table.windows.nstep import NStepPlan
from rbserver.table.windows.offsets import OffsetsPlan
from rbserver.table.windows.slices import SlicePlan

__all__ = ["KINDS", "WindowPlan"]

#: Those that a server takes.
KINDS: list[type[WindowPlan]] = [SlicePlan, NStepPlan, HindsightPlan, OffsetsPlan]
