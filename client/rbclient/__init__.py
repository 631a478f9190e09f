"""A replay buffer that is shared, fast, and traced whole by torch.compile."""

from rbclient.buffer import ReplayBuffer, connect
from rbclient.samplers import Prioritized, Uniform, WithoutReplacement
from rbclient.windows import NStep, Slice
from rbserver.errors import (
    ArgumentError,
    Closed,
    Empty,
    Finished,
    FormatError,
    NoSuchRow,
    NoSuchTable,
    ReplayError,
    SchemaError,
    StorageError,
    WaitTimeout,
)
from rbserver.table.schema import Field

__all__ = [
    "ArgumentError",
    "Closed",
    "Empty",
    "Field",
    "Finished",
    "FormatError",
    "NStep",
    "NoSuchRow",
    "NoSuchTable",
    "Prioritized",
    "ReplayBuffer",
    "ReplayError",
    "SchemaError",
    "Slice",
    "StorageError",
    "Uniform",
    "WaitTimeout",
    "WithoutReplacement",
    "connect",
]
