"""Samplers pick the rows of a batch. Each has a namesake in native/pick/."""

from rbserver.table.samplers.base import Picker
from rbserver.table.samplers.fresh import Fresh
from rbserver.table.samplers.passes import WithoutReplacement
from rbserver.table.samplers.prioritized import ByPriority
from rbserver.table.samplers.recent import Recent
from rbserver.table.samplers.uniform import Uniform

__all__ = ["KINDS", "Uniform"]

#: Those that a server takes.
KINDS: list[type[Picker]] = [Uniform, ByPriority, WithoutReplacement, Recent, Fresh]
