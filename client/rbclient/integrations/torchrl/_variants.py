"""The buffers that mark TensorDicts with their index, or that come with priorities."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as theirs

from rbclient._rows.trees import is_tensordict
from rbclient._torch.detect import is_tracing
from rbclient.integrations.torchrl._buffers import ReplayBuffer
from rbclient.integrations.torchrl._errors import as_ours, refusal
from rbclient.integrations.torchrl._table import spread
from rbclient.integrations.torchrl._versions import EXTEND_TAKES_PRIORITIES
from rbserver.errors import SchemaError


class TensorDictReplayBuffer(ReplayBuffer, theirs.TensorDictReplayBuffer):  # type: ignore[misc]
    """`torchrl.data.TensorDictReplayBuffer`. Batches hold their "index" and any weights."""

    _marks_rows = True

    def __init__(self, *, priority_key: Any = "td_error", **options: Any) -> None:
        super().__init__(priority_key=priority_key, **options)

    def _extend_slowly(self, data: Any, update_priority: bool | None) -> Any:
        options = {"update_priority": update_priority} if EXTEND_TAKES_PRIORITIES else {}
        if self._fast and is_tensordict(data) and not isinstance(data, TensorDictBase):
            data = data.to_tensordict()  # TorchRL refuses a tensorclass here.
        if self._fast and update_priority is not False and isinstance(data, TensorDictBase):
            self._table.check_priorities(data.get(self.priority_key, None))
        with as_ours():
            return super(ReplayBuffer, self).extend(data, **options)

    def _store_rows(self, data: Any, batched: bool, prioritize: bool) -> Any:
        if not is_tensordict(data):
            raise SchemaError(
                f"This buffer takes a TensorDict, not a {type(data).__name__}. Stack a list of "
                "them, or use ReplayBuffer."
            )
        table, priority = self._table, None
        if self._fast and self._fast.prioritized and prioritize:
            priority = (
                data.get(self.priority_key, None)
                if EXTEND_TAKES_PRIORITIES or not batched
                else None
            )
        if priority is not None and not is_tracing():
            table.check_priorities(priority)
        slots = table.write(data, batched)
        if isinstance(data, TensorDictBase) and not data.is_locked:
            data.set("index", spread(table.index_of(slots), data, slots.ndim))
        if priority is not None:
            table.prioritize(slots.flatten(), self._reduced(priority, slots))
        return self._written(slots)

    def _set_index_in_td(self, tensordict: Any, index: Any) -> None:
        """TorchRL's mixes up the pairs of several envs, and fails on one step of them."""
        if not (self._fast and self._table.ndim == 2):
            return super()._set_index_in_td(tensordict, index)  # type: ignore[no-any-return]
        pairs = index.view(-1, len(tensordict), 2).transpose(0, 1)
        is_step = pairs.shape[:2] != tensordict.shape[:2]
        tensordict.set("index", spread(pairs[:, 0] if is_step else pairs, tensordict, 2 - is_step))

    def _mark_batch(self, batch: Any, info: dict[Any, Any]) -> None:
        for key, value in info.items():
            value = torch.stack(value, -1) if isinstance(value, tuple) else value
            batch.set(key, spread(value, batch, value.ndim))

    def _mark_unchecked(self, batch: Any, info: dict[Any, Any]) -> None:
        """For a batch that `Table.builder` has just made, whose shape and device the info has."""
        for key, value in info.items():
            node = batch._tensordict
            if type(key) is tuple:
                for part in key[:-1]:
                    if part not in node:
                        node[part] = self._table.builder[1]({}, batch._batch_size)
                    node = node[part]._tensordict
                key = key[-1]
            if type(value) is tuple:
                value = value[0].unsqueeze(-1) if len(value) == 1 else torch.stack(value, -1)
            node[key] = value

    def update_tensordict_priority(self, data: Any) -> None:
        """Give the rows of a batch, by its "index", the priorities under `priority_key`."""
        fast = self._fast
        if fast and not fast.prioritized:
            return
        index, priority = data.get("index", None), data.get(self.priority_key, None)
        is_overridden = self._overrides_writes and not is_tracing()
        if fast is None or index is None or priority is None or is_overridden:
            with as_ours(
                more='Pass a batch that was sampled, which has an "index".' * (index is None)
            ):
                super().update_tensordict_priority(data)
            return
        table = self._table
        if table.ndim == 2:
            if index.ndim <= data.ndim:
                raise refusal(
                    "With ndim=2, only a sampled or written batch has (time, env) pairs as its "
                    "index. Pass one."
                )
            index = index[..., 0] * (table.envs or 1) + index[..., 1]
        for path, shape in table.buffer._handle.batch_shapes:
            for _ in () if path else shape:
                index = index[..., 0]
        slots = index if index.ndim == 1 else index.flatten()
        self._prioritize(slots, priority)


class PrioritizedReplayBuffer(ReplayBuffer, theirs.PrioritizedReplayBuffer):  # type: ignore[misc]
    """`torchrl.data.PrioritizedReplayBuffer`."""


class TensorDictPrioritizedReplayBuffer(
    TensorDictReplayBuffer,
    theirs.TensorDictPrioritizedReplayBuffer,  # type: ignore[misc]
):
    """`torchrl.data.TensorDictPrioritizedReplayBuffer`."""
