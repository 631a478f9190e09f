from typing import Any

from typing_extensions import Self

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.info import Info
from rbserver.table.samplers.base import Picker, Weight
from rbserver.table.settings import MAX_ALPHA, Priorities


class ByPriority(Picker):
    """`rbclient.Prioritized`, less the setting of `beta`, which concerns torch."""

    kernel_name = "prioritized"
    wire_item = 1
    has_beta = by_mass = True
    suits_episodes = False
    added_info = (Info("priority_weight", "float32"),)
    __slots__ = ("_alpha", "_beta", "_eps")

    def __init__(
        self, alpha: float | None = None, beta: float = 0.4, eps: float | None = None
    ) -> None:
        self._alpha = None if alpha is None else values.real("alpha", alpha, MAX_ALPHA)
        self._eps = None if eps is None else values.real("eps", eps, 1.0)
        self._beta = values.real("beta", beta)

    @property
    def alpha(self) -> float | None:
        return self._alpha

    @property
    def eps(self) -> float | None:
        return self._eps

    def to_wire(self) -> Any:
        return True

    @classmethod
    def from_wire(cls, data: Any) -> Self:
        return cls()

    def _set_beta(self, beta: float) -> None:
        self._beta = beta

    def priorities_to_keep(self) -> Priorities:
        return Priorities.checked(self.alpha, self.eps)

    def check_priorities(self, kept: Priorities | None) -> None:
        if kept is None:
            raise no_priorities()
        for name, named, own in (("alpha", self.alpha, kept.alpha), ("eps", self.eps, kept.eps)):
            if named is not None and named != own:
                raise ArgumentError(
                    f"The sampler names {name}={named:g}, but the table has {name}={own:g}. Leave "
                    f"{name} out of Prioritized(), or change the server's config."
                )

    def shard_share(self, weight: Weight, shards: int) -> float:
        return weight.total_mass

    def rebase(self, info: dict[str, Any], ratio: float) -> None:
        info["priority_weight"] *= ratio**self._beta


def no_priorities() -> ArgumentError:
    return ArgumentError(
        "This table keeps no priorities. Give a served table an `alpha` (rbserver serve --alpha "
        "0.6), or a single-process one sampler=Prioritized()."
    )
