"""A replay buffer that is shared, fast, and traced whole by torch.compile."""

from rbclient import _compile as _compile
from rbclient._handle.leasing import Lease
from rbclient.buffer import ReplayBuffer, connect
from rbclient.mix import Mix
from rbclient.samplers import Prioritized, Sampler, Uniform, WithoutReplacement
from rbclient.windows import Hindsight, NStep, Offsets, Slice
from rbserver.errors import (
    ArgumentError,
    Closed,
    Empty,
    Finished,
    FormatError,
    LeaseLost,
    NoSuchRow,
    NoSuchTable,
    NotAllowed,
    ReplayError,
    SchemaError,
    StorageError,
    Unreachable,
    WaitTimeout,
)
from rbserver.table.fields import Bytes, Compressed, Field, Ragged, Text
from rbserver.table.frames import Frames
from rbserver.table.keeping import Best, Reservoir
from rbserver.table.samplers.fresh import Fresh
from rbserver.table.samplers.recent import Recent

__all__ = [
    "ArgumentError",
    "Best",
    "Bytes",
    "Closed",
    "Compressed",
    "Empty",
    "Field",
    "Finished",
    "FormatError",
    "Frames",
    "Fresh",
    "Hindsight",
    "Lease",
    "LeaseLost",
    "Mix",
    "NStep",
    "NoSuchRow",
    "NoSuchTable",
    "NotAllowed",
    "Offsets",
    "Prioritized",
    "Ragged",
    "Recent",
    "ReplayBuffer",
    "ReplayError",
    "Reservoir",
    "Sampler",
    "SchemaError",
    "Slice",
    "StorageError",
    "Text",
    "Uniform",
    "Unreachable",
    "WaitTimeout",
    "WithoutReplacement",
    "connect",
]
