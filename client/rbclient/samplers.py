"""Samplers pick the rows of a batch."""

from dataclasses import dataclass
from typing import TypeAlias

from rbclient.tracing import untraced
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.settings import MAX_ALPHA, Priorities


@dataclass(frozen=True)
class Uniform:
    """Independent draws, each row (or each valid window) as likely as any other."""


class Prioritized:
    """Independent draws in proportion to each row's mass, (priority + eps) ** alpha.

    `alpha` and `eps` belong to the table. Left out, they are a served table's own, or else 0.6
    and 1e-8. `beta` belongs to this sampler, and may be changed at any time.

    >>> rb = ReplayBuffer(1000, sampler=Prioritized(alpha=0.6, beta=0.4))
    >>> rb.sampler.beta = 0.5
    """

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

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    @untraced
    def beta(self, value: float) -> None:
        self._beta = values.real("beta", value)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta}, eps={self.eps})"


@dataclass(frozen=True)
class WithoutReplacement:
    """Each row (or each valid window) once a pass. Iterating over the buffer makes one pass.

    Handles with one `seed` and `world_size`, and different `rank`, get disjoint, equal shares.

    >>> rb = ReplayBuffer(1000, sampler=WithoutReplacement(), batch_size=32)
    """

    shuffle: bool = True
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        world_size = values.whole("world_size", self.world_size, 1, 2**31)
        object.__setattr__(self, "world_size", world_size)
        object.__setattr__(self, "rank", values.whole("rank", self.rank, 0, world_size - 1))
        values.flag("shuffle", self.shuffle)
        values.flag("drop_last", self.drop_last)


Sampler: TypeAlias = Uniform | Prioritized | WithoutReplacement


def priorities_for(sampler: Sampler) -> Priorities | None:
    """What a table that is made for this sampler keeps."""
    if not isinstance(sampler, Prioritized):
        return None
    return Priorities.checked(sampler.alpha, sampler.eps)


def check_table(sampler: Sampler, table: Priorities | None) -> None:
    if not isinstance(sampler, Prioritized):
        return
    if table is None:
        raise no_priorities()
    for name, named, own in (
        ("alpha", sampler.alpha, table.alpha),
        ("eps", sampler.eps, table.eps),
    ):
        if named is not None and named != own:
            raise ArgumentError(
                f"The sampler names {name}={named:g}, but the table has {name}={own:g}. Leave "
                f"{name} out of Prioritized(), or change the server's config."
            )


def no_priorities() -> ArgumentError:
    return ArgumentError(
        "This table keeps no priorities. Give a served table an `alpha` (rbserver serve --alpha "
        "0.6), or a single-process one sampler=Prioritized()."
    )
