"""Windows say what to read around each row that a sampler picks."""

from rbclient.windows.hindsight import Hindsight
from rbclient.windows.keys import _AUTO
from rbclient.windows.nstep import NStep
from rbclient.windows.offsets import Offsets
from rbclient.windows.slices import Slice

__all__ = ["_AUTO", "Hindsight", "NStep", "Offsets", "Slice"]  # Pickles name each of them here.
