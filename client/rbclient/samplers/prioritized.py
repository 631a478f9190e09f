import weakref
from typing import Any

from rbclient._torch.detect import untraced
from rbserver import values
from rbserver.table.samplers.prioritized import ByPriority

#: Those that keep a sampler's `beta` on a device, where a graph reads it.
BETA_WATCHERS: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Prioritized(ByPriority):
    """Independent draws in proportion to each row's mass, (priority + eps) ** alpha.

    `alpha` and `eps` belong to the table. Left out, they are a served table's own, or else 0.6
    and 1e-8. `beta` belongs to this sampler, and may be changed at any time.

    >>> rb = ReplayBuffer(1000, sampler=Prioritized(alpha=0.6, beta=0.4))
    >>> rb.sampler.beta = 0.5
    """

    __slots__ = ()

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    @untraced
    def beta(self, value: float) -> None:
        self._set_beta(values.real("beta", value))

    def _set_beta(self, beta: float) -> None:
        self._beta = beta
        for watcher in list(BETA_WATCHERS):
            watcher.beta_changed(self)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta}, eps={self.eps})"
