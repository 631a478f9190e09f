"""Everything that knows about torch.compile. Only this file may be imported before torch is."""

import functools
import importlib
import inspect
import sys
from types import ModuleType

from rbclient._handle import tokens
from rbclient._handle.base import HandleBase
from rbclient._handle.handle import Handle
from rbclient._handle.mixing import Mixer
from rbclient._handle.reading import BatchReader
from rbclient._handle.updating import Updater
from rbclient._handle.writing import RowWriter
from rbclient._rows.forms import Form
from rbclient._torch import detect, shortcuts


def _hide(*kinds: type) -> None:
    """Where dynamo gives up on a frame, it still compiles the frames that it calls, which would
    trace the eager code piecemeal."""
    for kind in kinds:
        for name, method in list(vars(kind).items()):
            if inspect.isfunction(method):
                setattr(kind, name, shortcuts.never_traced(method))


@functools.cache
def joining_resident() -> ModuleType:
    """What opens resident tables and mirrors."""
    from rbclient._resident import handle, opening

    _hide(handle.ResidentHandle, handle.ResidentReader, handle.Changer)
    return opening


@functools.cache
def _join_torch() -> None:
    """An exported program may ask for the ops."""
    _hide(HandleBase, Handle, Mixer, BatchReader, Form, RowWriter, Updater)
    if sys.modules["torch"].__version__ >= detect.OLDEST_TORCH:
        importlib.import_module("rbclient._compile.ops")


tokens.once_torch_is_loaded(_join_torch)
