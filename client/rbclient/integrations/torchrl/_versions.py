"""The releases of TorchRL that the adapter knows, and where they differ."""

import inspect

import torchrl
from packaging.version import Version
from torchrl.data import replay_buffers as theirs

OLDEST, NEWEST = (0, 8), (0, 15)
RELEASE = Version(torchrl.__version__ or "0").release[:2]

if not OLDEST <= RELEASE <= NEWEST:
    raise ImportError(
        "rbclient's TorchRL buffers work with TorchRL {}.{} to {}.{}, and this is {}. Install one "
        "of those, or a newer rbserver.".format(*OLDEST, *NEWEST, torchrl.__version__)
    )

WEIGHT_KEY = "priority_weight" if RELEASE >= (0, 11) else "_weight"
EMPTY_RESETS_COUNT = "empty_write_count" in inspect.signature(theirs.ReplayBuffer.empty).parameters
EXTEND_TAKES_PRIORITIES = (
    "update_priority" in inspect.signature(theirs.TensorDictReplayBuffer.extend).parameters
)
