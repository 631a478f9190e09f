"""Keeping the ops in order under Inductor.

Inductor notes that an ordered effect follows the last one, but files that under a name that its
scheduler never looks up (torch 2.11 to 2.14). So it would move a sample before a write, to save
memory or to join CUDA graphs.
"""

import functools
import itertools
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V


def _may_touch_a_table(operation: Any) -> bool:
    """Whether it is one of the ops, or a nested compile region, which may hold some."""
    namespace = getattr(getattr(operation, "op_overload", None), "namespace", None)
    return namespace == "rbserver" or isinstance(operation, ir.InvokeSubgraph)


def keep_in_order() -> None:
    """Make each call that may touch a table depend on the one before it."""
    with_effects = torch.ops.higher_order.with_effects
    lower_effect = lowering.lowerings[with_effects]

    @functools.wraps(lower_effect)
    def lower(*args: Any, **kwargs: Any) -> Any:
        result = lower_effect(*args, **kwargs)
        calls: list[Any] = list(filter(_may_touch_a_table, V.graph.operations))
        for earlier, later in itertools.pairwise(calls):
            V.graph.additional_star_deps[later.get_operation_name()].add(earlier.get_name())
        return result

    lowering.lowerings[with_effects] = lower
