"""The only private names of torch's that the client uses.

Most are for speed alone: where torch lacks one, or with RBSERVER_TORCH_SHORTCUTS=0, a slower API
does the same job.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

ENABLED = os.environ.get("RBSERVER_TORCH_SHORTCUTS") != "0"


def skip_dispatch(overload: Any, real: Callable[..., Any]) -> None:
    """The dispatcher turns every argument into C++ and back, which costs more than a sample. So a
    call goes through it only if something is tracing, checking or profiling the ops."""
    torch = sys.modules["torch"]
    try:
        dispatch, modes = overload._op, torch._C._len_torch_dispatch_stack
        tensor, profiler = torch.Tensor, torch.autograd.profiler
        profiler._is_profiler_enabled  # noqa: B018
    except AttributeError:
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or type(args[0]) is not tensor or modes() or profiler._is_profiler_enabled:
            return dispatch(*args, **kwargs)
        return real(*args)

    if ENABLED:
        overload._op = call


def never_traced(function: Callable[..., Any]) -> Any:
    """As `torch.compiler.disable`, which imports dynamo and adds a wrapper to every call."""
    torch = sys.modules["torch"]
    if ENABLED:
        try:
            frames = torch._C._dynamo.eval_frame
            never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(function.__code__, never)
            return function
        except (AttributeError, TypeError):
            pass
    return torch.compiler.disable(function)


def mark_static(tensor: Any) -> None:
    """Without it, `reduce-overhead` makes no CUDA graph of code that changes this tensor.

    It is what `torch._dynamo.mark_static_address` does, less a second to import dynamo.
    """
    if ENABLED:
        tensor._dynamo_static_input_type = "unguarded"
    else:
        importlib.import_module("torch._dynamo").mark_static_address(tensor, guard=False)


def recomputes_for_memory() -> bool:
    config = sys.modules.get("torch._functorch.config")
    return config is not None and config.activation_memory_budget < 1
