from dataclasses import dataclass
from typing import Any

from rbserver import values
from rbserver.table.samplers.base import Picker, Weight


@dataclass(frozen=True)
class Recent(Picker):
    """Independent draws among the newest `last` rows, each as likely as any other.

    >>> rb = ReplayBuffer(1000, sampler=Recent(last=1))
    >>> index = rb.extend(torch.arange(5))
    >>> rb.sample(2)
    tensor([4, 4])
    """

    last: int

    kernel_name = "recent"
    goes_by_age = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "last", values.size("last", self.last, 1))

    def kernel_args(self) -> tuple[Any, ...]:
        return (self.last,)

    def for_one_of(self, shards: int) -> "Recent":
        """Shards do not know whose rows are the newer, so each gives its part."""
        return Recent(-(-self.last // shards))

    def shard_share(self, weight: Weight, shards: int) -> float:
        return min(weight.length, self.for_one_of(shards).last)

    @property
    def newest(self) -> int:
        return self.last

    def why_empty(self) -> str:
        return f"none of the newest {self.last:,} starts a window. Raise `last`, or write more."
