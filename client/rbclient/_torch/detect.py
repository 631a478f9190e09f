"""Telling traced calls from eager ones, without importing torch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

OLDEST_TORCH = "2.8"  # That compiles.


def is_tracing() -> bool:
    try:
        compiler = sys.modules["torch.compiler"]  # By way of `torch`, it would cost a slow guard.
        return compiler.is_dynamo_compiling() or (compiler.is_exporting() and _is_recorded())
    except (KeyError, AttributeError):  # Torch is not loaded, or not yet all of it.
        return False


def _is_recorded() -> bool:
    """Whether this thread is the one that exports. The others go on calling eagerly.

    Torch 2.13 shows them its proxy mode too, but not its function modes.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.overrides import has_torch_function

    return get_proxy_mode() is not None and has_torch_function((None,))


def untraced(method: Callable[P, T]) -> Callable[P, T]:
    """Make a method run eagerly, behind a graph break, when compiled code calls it."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_tracing():
            from rbclient._torch import eager

            return eager.run_eagerly(method, *args, **kwargs)  # type: ignore[no-any-return]
        return method(*args, **kwargs)

    return call
