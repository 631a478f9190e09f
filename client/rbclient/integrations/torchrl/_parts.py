"""Reading TorchRL's storages, samplers and writers as settings. They never hold a row."""

from typing import Any

import torch
from torchrl.data import replay_buffers as theirs

import rbclient
from rbclient.samplers import Sampler
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.values import show

#: The options of TorchRL's buffers that are taken only with these values.
_DEFAULTS = {
    "pin_memory": (False, None),
    "sample_unit": (None,),
    "consume_after_n_samples": (None,),
    "transform_factory": (None,),
    "delayed_init": (None, False),
    "service_backend": ("direct",),
    "service_backend_options": (None,),
    "transport": ("auto", "direct"),
    "transport_options": (None,),
    "sampler_device": (None, "cpu"),
    "sync": (True,),
    "dtype": (torch.float32, torch.float64),
}


class PrioritizedSampler(theirs.PrioritizedSampler):  # type: ignore[misc]
    """TorchRL's, for these buffers only. It has no tree, so it needs no C++ extension."""

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: Any = torch.float32,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: Any = None,
    ) -> None:
        self._max_capacity, self._alpha, self._beta, self._eps = max_capacity, alpha, beta, eps
        self.dtype, self.reduction, self._device = dtype, reduction, device
        self._max_priority_within_buffer = max_priority_within_buffer

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, _: float) -> None:
        raise unsupported("Changing alpha", "It belongs to the table; make a new buffer")

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))


class _Following(rbclient.Prioritized):
    """Reads beta from TorchRL's sampler at each draw, since schedulers change it there."""

    def __init__(self, source: Any) -> None:
        self._source = source
        super().__init__(source._alpha, source._beta, source._eps)

    @property
    def _beta(self) -> float:
        if self._source._alpha != self._alpha:
            raise unsupported("Changing alpha", "It belongs to the table; set it back")
        return values.real("beta", self._source._beta)

    @_beta.setter
    def _beta(self, value: float) -> None:
        self._source._beta = value


def unsupported(what: str, advice: str = "Leave it out") -> ArgumentError:
    return ArgumentError(f"{what} is not supported by rbclient's TorchRL buffers. {advice}.")


def refuse_others(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if not any(value is known or value == known for known in _DEFAULTS.get(name, ())):
            raise unsupported(f"{name}={show(value)}")


def _made(name: str, given: Any, kinds: tuple[type, ...]) -> Any:
    """TorchRL also takes a function that makes the part. A subclass may behave otherwise."""
    is_part = isinstance(given, theirs.Storage | theirs.Sampler | theirs.Writer)
    part = given() if callable(given) and not is_part else given
    if type(part) not in kinds:
        names = ", ".join(dict.fromkeys(kind.__name__ for kind in kinds))
        raise unsupported(f"{name}={type(part).__name__}", f"Use one of {names}")
    return part


def checked_storage(given: Any) -> Any:
    kinds = (theirs.LazyTensorStorage, theirs.LazyMemmapStorage, theirs.ListStorage)
    storage = theirs.ListStorage(1000) if given is None else _made("storage", given, kinds)
    if len(storage):
        raise unsupported("A storage that already holds rows", "Give an empty one, and extend()")
    if storage.max_size >= 2**62:
        raise unsupported("ListStorage(max_size=None)", "Give it a size")
    if storage.ndim > 2:
        raise unsupported(f"ndim={storage.ndim}", "Flatten the envs into one axis")
    return storage


def check_writer(given: Any) -> None:
    kinds = (theirs.RoundRobinWriter, theirs.TensorDictRoundRobinWriter)
    if given is not None and _made("writer", given, kinds).tracks_generations:
        raise unsupported(
            "track_generations", "For stale updates, use the `buffer` attribute's info"
        )


def checked_sampler(given: Any) -> Any:
    plain = (theirs.RandomSampler, theirs.SamplerWithoutReplacement, theirs.SliceSampler)
    kinds = (*plain, theirs.PrioritizedSampler, PrioritizedSampler)
    sampler = theirs.RandomSampler() if given is None else _made("sampler", given, kinds)
    refused = {}
    if isinstance(sampler, theirs.PrioritizedSampler):
        refused["max_priority_within_buffer"] = sampler._max_priority_within_buffer
        values.choice("reduction", sampler.reduction, tuple(REDUCTIONS))
    elif isinstance(sampler, theirs.SliceSampler):
        refused = {
            "span": any(sampler.span),
            "fragmented": sampler.fragmented,
            "pad_output": sampler.pad_output,
            "output_layout": sampler.output_layout != "flat",
            "ends or trajectories": "static-stop-and-length" in sampler._cache,
        }
    for name in filter(refused.get, refused):
        raise unsupported(f"{type(sampler).__name__}'s {name}")
    return sampler


REDUCTIONS = {
    "max": lambda steps: steps.amax(-1),
    "min": lambda steps: steps.amin(-1),
    "mean": lambda steps: steps.mean(-1),
    "median": lambda steps: steps.median(-1).values,
    "sum": lambda steps: steps.sum(-1),
}


def native_sampler(sampler: Any) -> Sampler:
    if isinstance(sampler, theirs.PrioritizedSampler):
        return _Following(sampler)
    if isinstance(sampler, theirs.SamplerWithoutReplacement):
        return rbclient.WithoutReplacement(bool(sampler.shuffle), bool(sampler.drop_last))
    return rbclient.Uniform()


def portable(sampler: Any) -> Any:
    """TorchRL's prioritized sampler refuses to go to another process."""
    if not isinstance(sampler, theirs.PrioritizedSampler):
        return sampler
    settings = sampler._max_capacity, sampler._alpha, sampler._beta, sampler._eps
    return PrioritizedSampler(*settings, reduction=sampler.reduction)
