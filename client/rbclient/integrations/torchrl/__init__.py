"""TorchRL's replay buffers, on a table. docs/migrating.md lists what is supported."""

from rbclient.integrations.torchrl._buffers import ReplayBuffer
from rbclient.integrations.torchrl._parts import PrioritizedSampler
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
