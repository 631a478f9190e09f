"""The mapped table: its schema, its bytes, its files and its kernels."""

import importlib
import importlib.util
import sys

_KERNELS = f"{__name__}._native"

#: False in a build for macOS or Windows.
HAS_KERNELS = _KERNELS in sys.modules or importlib.util.find_spec(_KERNELS) is not None
if not HAS_KERNELS:
    sys.modules[_KERNELS] = importlib.import_module(f"{__name__}.portable")
