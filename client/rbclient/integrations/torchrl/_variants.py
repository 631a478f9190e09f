"""The buffers that mark TensorDicts with their index, or that come with priorities."""

from typing import Any

import torch
from tensordict import TensorDictBase

from rbclient._compile.constants import at_trace_time
from rbclient._handle import tokens
from rbclient._rows.trees import is_tensordict
from rbclient._torch.detect import is_tracing
from rbclient.integrations.torchrl import _parts
from rbclient.integrations.torchrl._buffers import SAMPLED_KEYS, ReplayBuffer, spread
from rbclient.windows import keys as window_keys
from rbserver.errors import ArgumentError


def _lacks(token: torch.Tensor, key: Any) -> bool:
    form = tokens.handle_of(token).find_form()
    return form is not None and window_keys.key_path(key) not in form.schema.entries


_lacks_when_traced = at_trace_time(_lacks)


class TensorDictReplayBuffer(ReplayBuffer):
    """As `torchrl.data.TensorDictReplayBuffer`. Batches hold their "index" and any weights."""

    _marks_rows = True

    def __init__(self, *, priority_key: Any = "td_error", **options: Any) -> None:
        super().__init__(**options)
        self.priority_key = priority_key

    def _store(self, data: Any, batched: bool, prioritize: bool) -> Any:
        if not is_tensordict(data):
            raise ArgumentError(
                f"This buffer takes a TensorDict, not a {type(data).__name__}. Stack a list of "
                "them, or use ReplayBuffer."
            )
        buffer, priority = self.buffer, data.get(self.priority_key, None)
        dropped = [key for key in SAMPLED_KEYS if key in list(data.keys())]
        if priority is not None and self._prioritized:
            lacks = _lacks_when_traced if is_tracing() else _lacks
            dropped += [self.priority_key] * lacks(buffer._handle.token, self.priority_key)
        rows = data.exclude(*dropped) if dropped else data
        slots = buffer.extend(rows) if batched else buffer.add(rows)
        if isinstance(data, TensorDictBase) and not data.is_locked:
            data.set("index", spread(self._index(slots), data, slots.ndim))
        if priority is not None and self._prioritized and prioritize:
            self._prioritize(slots.flatten(), self._reduced(priority, slots.numel()))
        return self._written(slots)

    def _reduced(self, priority: Any, rows: int) -> Any:
        return _parts.REDUCTIONS[self.sampler.reduction](priority.reshape(rows, -1))

    def _marked(self, batch: Any, info: dict[Any, Any]) -> Any:
        if isinstance(batch, TensorDictBase):
            for key, value in info.items():
                value = torch.stack(value, -1) if isinstance(value, tuple) else value
                batch.set(key, spread(value, batch, 1) if key in SAMPLED_KEYS else value)
        return batch

    def update_tensordict_priority(self, data: Any) -> None:
        """Give the rows of a batch, by its "index", the priorities under `priority_key`."""
        if not self._prioritized:
            return
        index, priority = data.get("index", None), data.get(self.priority_key, None)
        if index is None or priority is None:
            missing = "index" if index is None else self.priority_key
            raise ArgumentError(
                f"The batch has no {missing!r}. Pass one that was sampled, and then given to the "
                "loss."
            )
        if self._storage.ndim == 2:
            if index.ndim <= data.ndim:
                raise ArgumentError(
                    "With ndim=2, only a sampled or written batch has (time, env) pairs as its "
                    "index. Pass one."
                )
            index = index[..., 0] * (self._storage.envs or 1) + index[..., 1]
        own_axes = sum([len(shape) for path, shape in self.buffer._handle.batch_shapes if not path])
        for _ in range(own_axes):
            index = index[..., 0]
        self._prioritize(index.flatten(), self._reduced(priority, index.numel()))


def _with_priorities(
    alpha: float, beta: float, eps: float, reduction: str, options: dict[str, Any]
) -> dict[str, Any]:
    if options.get("sampler") is not None:
        raise _parts.unsupported("sampler= beside alpha and beta")
    storage = options.get("storage")
    if storage is not None:
        storage = _parts.checked_storage(storage)
    capacity = 0 if storage is None else storage.max_size
    sampler = _parts.PrioritizedSampler(capacity, alpha, beta, eps, reduction=reduction)
    return {**options, "storage": storage, "sampler": sampler}


class PrioritizedReplayBuffer(ReplayBuffer):
    """As `torchrl.data.PrioritizedReplayBuffer`."""

    def __init__(self, *, alpha: float, beta: float, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(**_with_priorities(alpha, beta, eps, "max", options))


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """As `torchrl.data.TensorDictPrioritizedReplayBuffer`."""

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        **options: Any,
    ) -> None:
        super().__init__(**_with_priorities(alpha, beta, eps, reduction, options))
