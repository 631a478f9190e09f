"""TorchRL's replay buffers, on a table. docs/migrating.md lists what is supported."""

from rbclient.integrations.torchrl._buffers import (
    PrioritizedReplayBuffer,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rbclient.integrations.torchrl._parts import PrioritizedSampler

__all__ = [
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "ReplayBuffer",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
