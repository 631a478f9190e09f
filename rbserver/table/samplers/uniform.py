from dataclasses import dataclass

from rbserver.table.samplers.base import Picker


@dataclass(frozen=True)
class Uniform(Picker):
    """Independent draws, each row (or each valid window) as likely as any other."""

    kernel_name = "uniform"
    wire_item = None
