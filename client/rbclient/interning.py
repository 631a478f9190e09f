"""What runs for real while torch.compile traces: fixing or awaiting the schema.

Dynamo calls each function here once, and treats its result as a constant. They take the token and
not the handle, because a handle would be guarded by identity and each buffer would recompile.
"""

import hashlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from rbclient import arrays, ops, tracing
from rbclient.forms import FORMS
from rbclient.handle import no_info_in_pipeline
from rbserver.errors import ArgumentError, ReplayError
from rbserver.table import _native
from rbserver.table.schema import Outline, Path, Schema, label

P = ParamSpec("P")
T = TypeVar("T")

_NUMBERS = {"bool": False, "int": 0, "float": 0.0, "complex": 0j}


def _passing_through(kind: type[ReplayError]) -> type[ReplayError]:
    """Dynamo wraps most errors as its own, but lets an AssertionError reach the caller."""
    return type(kind.__name__, (kind, AssertionError), {"__module__": kind.__module__})


def _at_trace_time(function: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except ReplayError as error:
            raise _passing_through(type(error))(*error.args) from None

    call.__name__ = call.__qualname__ = function.__name__
    return torch.compiler.assume_constant_result(call)  # type: ignore[no-any-return,no-untyped-call]


@_at_trace_time
def prepare_write(
    token: torch.Tensor,
    outline: Outline,
    leaves: tuple[tuple[Any, tuple[int, ...]], ...],
    batched: bool,
    tensordict: bool,
) -> str:
    """Check a write from its leaves' kinds and shapes, fix the schema, and name the shipment."""
    handle = tracing.handle_of(token)
    structure = _native.Structure(outline)
    rows = handle.describe(
        structure.build([_stand_in(*leaf) for leaf in leaves], None, None), batched
    )
    if handle.find_form() is None:
        handle.fix_form(Schema(rows.schema.outline, rows.schema.fields, tensordict))
    numbers = tuple(place for place, (kind, _) in enumerate(leaves) if kind in _NUMBERS)
    name = hashlib.blake2b(repr((outline, numbers)).encode(), digest_size=10).hexdigest()
    ops.SHIPMENTS[name] = ops.Shipment(structure, numbers)
    return name


def _stand_in(kind: torch.dtype | str, shape: tuple[int, ...]) -> object:
    if isinstance(kind, str):  # Any other name is of a type that a table refuses.
        return _NUMBERS[kind] if kind in _NUMBERS else type(kind, (), {})()
    one = torch.from_numpy(np.zeros(kind.itemsize, np.uint8)).view(kind)
    return one.reshape(()).expand(shape)


@_at_trace_time
def prepare_sample(token: torch.Tensor, timeout: float) -> bool:
    """Wait for the schema, so that the handle's key is set before dynamo reads and guards it."""
    form = tracing.handle_of(token).wait_for_form(ops.timeout_of(timeout))
    form.check_readable()
    if form.output == "tensordict":
        arrays.require("tensordict", 'pass output="torch"')
    return True


@_at_trace_time
def refuse_info() -> bool:
    raise no_info_in_pipeline()


@_at_trace_time
def refuse_out(path: Path) -> bool:
    raise ArgumentError(f"out= and the batch differ in {label(path)}. Give it a batch's form.")


@_at_trace_time
def describe(key: str) -> tuple[Outline, str, tuple[int, ...], tuple[str, ...]]:
    form = FORMS[key]
    return form.schema.outline, form.output, form.window_shape, form.info_keys


@_at_trace_time
def result_count(key: str, return_info: bool) -> int:
    return FORMS[key].field_count + len(FORMS[key].info_keys) * return_info


@_at_trace_time
def checked_batch_size(token: torch.Tensor, count: object) -> int:
    return tracing.handle_of(token).checked_batch_size(count)
