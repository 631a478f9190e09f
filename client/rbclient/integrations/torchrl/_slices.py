"""TorchRL's slices, which lie end to end in one flat batch."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import unravel_key
from torchrl.data import replay_buffers as theirs

import rbclient
from rbclient._rows.trees import each, is_tensordict
from rbserver.errors import ArgumentError
from rbserver.table.schema import Schema


@dataclass(frozen=True)
class Slicing:
    """What a SliceSampler asks for."""

    multiplier: int  # CatFrames has it count batches in whole slices.
    count: int | None
    length: int | None
    strict: bool
    truncated_key: tuple[str, ...] | None
    init_key: Any
    ends: Any
    trajectory: Any
    guess_trajectory: bool

    @classmethod
    def of(cls, sampler: Any) -> "Slicing | None":
        if not isinstance(sampler, theirs.SliceSampler):
            return None
        key = sampler.truncated_key
        return cls(
            sampler._batch_size_multiplier or 1,
            sampler.num_slices,
            sampler.slice_len,
            sampler.strict_length,
            (key,) if isinstance(key, str) else key,
            sampler.init_key,
            list(sampler.end_keys or [sampler.end_key]),
            sampler.traj_key,
            sampler._traj_key_auto,
        )

    def shape(self, batch_size: int) -> tuple[int, int]:
        batch_size *= self.multiplier
        known = self.count or self.length or 1
        if batch_size % known:
            raise ArgumentError(
                f"A batch of {batch_size} steps does not divide by the SliceSampler's "
                f"{'num_slices' if self.count else 'slice_len'}={known}. Change either."
            )
        return (known, batch_size // known) if self.count else (batch_size // known, known)

    def window(self, length: int, schema: Schema) -> rbclient.Slice:
        pad: Any = None if self.strict else "short"
        guesses = [("collector", "traj_ids"), ("episode",)] if self.guess_trajectory else []
        trajectory = self.trajectory or next(
            (key for key in guesses if key in schema.by_path), None
        )
        return rbclient.Slice(length, None if trajectory else self.ends, trajectory, pad)

    def flattened(self, batch: Any, drawn: dict[str, Any]) -> tuple[Any, Any, dict[Any, Any]]:
        """The real steps of a sample, their slots, and the flags that mark where slices meet."""
        real = drawn["mask"]
        place = real.cumsum(1)
        marks = torch.stack([drawn["index"], place == 1, place == place[:, -1:]], -1)
        if self.strict:
            batch, marks = each(batch, lambda part: part.flatten(0, 1)), marks.flatten(0, 1)
        else:
            batch, marks = each(batch, lambda part: part[real]), marks[real]
        slots, first, last = marks[:, 0], marks[:, 1:2].bool(), marks[:, 2:].bool()
        info: dict[Any, Any] = {}
        if self.truncated_key is not None and is_tensordict(batch):
            prefix = self.truncated_key[:-1]
            done, terminated = (*prefix, "done"), (*prefix, "terminated")
            info[unravel_key(self.truncated_key)] = last
            info[unravel_key(done)] = last | batch.get(done, last).reshape(last.shape)
            info[unravel_key(terminated)] = batch.get(terminated, torch.zeros_like(last))
        if self.init_key is not None and is_tensordict(batch):
            stored = batch.get(self.init_key, None)
            if stored is not None:
                info[self.init_key] = stored | first.reshape(stored.shape)
        return batch, slots, info
