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
    NotAllowed,
    ReplayError,
    SchemaError,
    StorageError,
    Unreachable,
    WaitTimeout,
)
from rbserver.table.frames import Frames
from rbserver.table.schema import Field

__all__ = [
    "ArgumentError",
    "Closed",
    "Empty",
    "Field",
    "Finished",
    "FormatError",
    "Frames",
    "NStep",
    "NoSuchRow",
    "NoSuchTable",
    "NotAllowed",
    "Prioritized",
    "ReplayBuffer",
    "ReplayError",
    "SchemaError",
    "Slice",
    "StorageError",
    "Uniform",
    "Unreachable",
    "WaitTimeout",
    "WithoutReplacement",
    "connect",
]
