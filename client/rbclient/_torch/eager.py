"""Leaving a graph. Only code that is being traced imports this."""

from typing import Any

import torch


@torch.compiler.disable(  # type: ignore[untyped-decorator,no-untyped-call]
    reason="this ReplayBuffer call runs eagerly; move it out of the compiled function"
)
def run_eagerly(method: Any, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)
