"""Which of TorchRL's samplers the kernels run, and its prioritized ones on a table's tree."""

import weakref
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import samplers as theirs

import rbclient
from rbclient._torch.detect import untraced
from rbclient.integrations.torchrl import _exporting, _trees
from rbclient.integrations.torchrl._errors import refusal
from rbclient.integrations.torchrl._tying import Tied, plain_class
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.settings import Priorities

_trees.stand_in_for_the_extension()

REDUCTIONS = {
    "max": lambda steps: steps.amax(-1),
    "min": lambda steps: steps.amin(-1),
    "mean": lambda steps: steps.mean(-1),
    "median": lambda steps: steps.median(-1).values,
    "sum": lambda steps: steps.sum(-1),
}


_FAST = (
    theirs.RandomSampler,
    theirs.SamplerWithoutReplacement,
    theirs.PrioritizedSampler,
    theirs.SliceSampler,
    theirs.SliceSamplerWithoutReplacement,
    theirs.PrioritizedSliceSampler,
)
#: Of a sampler that was given to several buffers. They follow its beta.
_copies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_WRITE_HOOKS = ("add", "extend", "mark_update", "update_priority")


def is_prioritized(sampler: Any) -> bool:
    return isinstance(sampler, theirs.PrioritizedSampler)


def why_slow(sampler: Any) -> str | None:
    name = type(sampler).__name__
    if plain_class(sampler) not in _FAST:
        return f"its sampler is a {name}"
    if is_prioritized(sampler):
        if sampler._max_priority_within_buffer:
            return f"its {name} has max_priority_within_buffer"
        if getattr(sampler, "_rbclient_alpha_moves", False):
            return f"its {name}'s alpha or eps was changed"
        try:
            Priorities.checked(float(sampler._alpha), float(sampler._eps))
            values.choice("reduction", sampler.reduction, tuple(REDUCTIONS))
        except ArgumentError as error:
            return f"of its {name}'s settings ({error})"
    if isinstance(sampler, theirs.SliceSampler):
        if getattr(sampler, "fragmented", False):
            return f"its {name} is fragmented"
        if (
            sampler.end_key is None
            and sampler.traj_key is None
            and not getattr(sampler, "end_keys", None)
        ):
            return f"its {name} was given ends or trajectories"
    return None


def follows_writes(sampler: Any) -> bool:
    """Whether it must hear of each write, which other processes would not tell it."""
    kind = plain_class(sampler)
    return any(getattr(kind, hook) is not getattr(theirs.Sampler, hook) for hook in _WRITE_HOOKS)


def native(sampler: Any) -> Any:
    """The sampler of `rb.buffer`."""
    if is_prioritized(sampler):
        return rbclient.Prioritized(
            float(sampler._alpha), float(sampler._beta), float(sampler._eps)
        )
    if isinstance(sampler, theirs.SamplerWithoutReplacement):
        return rbclient.WithoutReplacement(bool(sampler.shuffle), bool(sampler.drop_last))
    return rbclient.Uniform()


def _fixed(name: str) -> property:
    """A setting that belongs to the table, so that to change it the priorities must leave."""

    def change(sampler: "TiedPriorities", value: float) -> None:
        if value == vars(sampler)[name]:
            return
        if sampler._table.shared:
            raise refusal(f"{name[1:]} belongs to a shared table, and cannot change. Leave it.")
        with sampler._table.owner._outside():
            sampler._rbclient_alpha_moves = True
        setattr(sampler, name, value)

    return property(lambda sampler: vars(sampler)[name], change)


class _Reading:
    """A tree of the table's masses as they are now. It takes no writes."""

    def __init__(self, sampler: "TiedPriorities", kind: type[_trees.Tree]) -> None:
        self._sampler, self._kind = sampler, kind

    def __getitem__(self, index: Any) -> Any:
        table, slots = self._sampler._table, np.asarray(index, np.int64)
        found = np.full(slots.shape, self._kind._UNUSED, np.float32)
        if (used := slots < table.count("extent")).any():
            if table.buffer._handle.resident:
                found[used] = _exporting.moment_of(table).masses[slots[used]]
            else:
                found[used] = table.buffer._handle.table.masses(slots[used], True)
        return torch.from_numpy(found) if torch.is_tensor(index) else found[()]

    def __getattr__(self, name: str) -> Any:
        if name not in ("query", "scan_lower_bound"):
            raise AttributeError(name)
        masses = self[np.arange(self._sampler._table.count("extent"))]
        return getattr(self._kind(self._sampler._max_capacity, masses), name)

    def __setitem__(self, index: Any, masses: Any) -> None:
        self._sampler._table.owner._leave("its sampler's tree was written")
        tree = "_sum_tree" if self._kind is _trees.SumTree else "_min_tree"
        getattr(self._sampler, tree)[index] = masses


class TiedPriorities(Tied):
    _max_capacity: int
    _rbclient_alpha_moves: bool
    _alpha, _eps = _fixed("_alpha"), _fixed("_eps")

    @property
    def _beta(self) -> Any:
        return vars(self)["_beta"]

    @_beta.setter
    @untraced
    def _beta(self, beta: Any) -> None:
        self._table.buffer.sampler.beta = float(beta)  # type: ignore[attr-defined]
        vars(self)["_beta"] = beta
        for other in _copies.get(self, ()):
            other._beta = beta

    def _for_another_table(self) -> Any:
        _copies.setdefault(self, weakref.WeakSet()).add(other := super()._for_another_table())
        return other

    @property
    def _sum_tree(self) -> _Reading:
        return _Reading(self, _trees.SumTree)

    @property
    def _min_tree(self) -> _Reading:
        return _Reading(self, _trees.MinTree)

    @property
    def _max_priority(self) -> tuple[Any, Any]:
        if not len(self._table.buffer):
            return None, None
        masses = self._sum_tree[np.arange(self._table.count("extent"))]
        return torch.tensor(self.default_priority), torch.tensor(masses.argmax())

    @property
    def default_priority(self) -> float:
        return _exporting.largest_priority(self._table.buffer._handle.table.counters().max_priority)  # type: ignore[attr-defined]

    def _empty(self) -> None:
        """The storage's own drops the priorities."""

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        """As an ensemble calls it."""
        _, info = self._table.owner._draw(batch_size)
        return info.pop("index"), info

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        self._table.prioritize(self._table.slots_named(index), torch.as_tensor(priority))

    def _state(self, rows: bool) -> dict[str, Any]:
        table = self._table
        masses: Any = ()
        if rows and table.schema:
            is_still = table.can_view()
            masses = (
                self._sum_tree[np.arange(len(table.buffer))]
                if is_still
                else _exporting.moment_of(table).masses
            )
        size = max(self._max_capacity, len(masses))
        return {
            "_sum_tree": _trees.SumTree(size, masses),
            "_min_tree": _trees.MinTree(size, masses),
            "_max_priority": (torch.tensor(self.default_priority), torch.tensor(masses.argmax()))
            if len(masses)
            else None,
        }


def use_own_trees(sampler: Any) -> None:
    """For one that has left a table: those of TorchRL's extension are faster."""
    minima, largest = getattr(sampler, "_min_tree", None), sampler._max_priority
    if not isinstance(minima, _trees.MinTree):
        return
    sampler._init()
    masses = minima[torch.arange(minima.size, device="cpu")]
    if len(used := masses.isfinite().nonzero().flatten().to(getattr(sampler, "device", "cpu"))):
        sampler._sum_tree[used] = sampler._min_tree[used] = masses[used.cpu()].to(
            used.device, sampler.dtype
        )
    sampler._max_priority = largest
