"""Keeping the ops in order under Inductor.

Inductor notes that an ordered effect follows the last one, but files that under a name that its
scheduler never looks up (torch 2.11 to 2.14). So it would move a sample before a write, to save
memory or to join CUDA graphs.
"""

from typing import Any

from torch._inductor import lowering
from torch._inductor.virtualized import V


def keep_in_order(overload: Any) -> None:
    """Make each call of an op depend on the last call before it of any op in its namespace."""
    inductor: Any = lowering
    call_out = inductor.fallback_handler(overload, add_to_fallback_set=False)

    def is_ours(operation: Any) -> bool:
        called = getattr(operation, "op_overload", None)
        return bool(getattr(called, "namespace", None) == overload.namespace)

    def lower(*args: Any, **kwargs: Any) -> Any:
        result = call_out(*args, **kwargs)
        calls = filter(is_ours, reversed(V.graph.operations))
        this, last = next(calls), next(calls, None)
        if last is not None:
            V.graph.additional_star_deps[this.get_operation_name()].add(last.get_name())
        return result

    inductor.lowerings[overload] = lower
