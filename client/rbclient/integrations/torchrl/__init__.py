"""TorchRL's replay buffers, on a table. docs/migrating.md says which calls are accelerated."""

from rbclient.integrations.torchrl import _versions  # noqa: F401  It must refuse first.

# isort: split
from torchrl.data.replay_buffers.samplers import PrioritizedSampler

from rbclient.integrations.torchrl._buffers import ReplayBuffer
from rbclient.integrations.torchrl._variants import (
    PrioritizedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

__all__ = [
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "ReplayBuffer",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
