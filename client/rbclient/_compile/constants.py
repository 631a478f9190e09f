"""What runs for real while torch.compile traces: fixing or awaiting the schema.

Dynamo calls each function here once, and treats its result as a constant. They take the token and
not the handle, because a handle would be guarded by identity and each buffer would recompile.
After a graph break dynamo starts again, and must then be led down the same path.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch

from rbclient._compile import ops
from rbclient._handle import tokens, writing
from rbclient._rows import joining
from rbclient._rows.forms import FORMS, Form
from rbclient._rows.stand_ins import NUMBERS, stand_in
from rbclient._rows.trees import build
from rbclient._torch import callers, detect, recomputing, shortcuts
from rbclient.options import DEFAULT
from rbserver import values
from rbserver.errors import ArgumentError, ReplayError, SchemaError
from rbserver.table import _native
from rbserver.table.schema import Outline, Path, label, paths_of

P = ParamSpec("P")
T = TypeVar("T")
# For each leaf: a dtype and a shape, "str" and its value, or the name of another type.
Kinds: TypeAlias = tuple[tuple[Any, Any], ...]


def _passing_through(kind: type[ReplayError]) -> type[ReplayError]:
    """Dynamo wraps most errors as its own, but lets an AssertionError reach the caller."""
    return type(kind.__name__, (kind, AssertionError), {"__module__": kind.__module__})


def at_trace_time(function: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            if detect.is_tracing():  # Without dynamo, export makes this thread's tensors fake.
                return ThreadPoolExecutor(1).submit(function, *args, **kwargs).result()
            return function(*args, **kwargs)
        except ReplayError as error:
            raise _passing_through(type(error))(*error.args) from None

    call.__name__ = call.__qualname__ = function.__name__
    return torch.compiler.assume_constant_result(call)  # type: ignore[no-any-return,no-untyped-call]


@at_trace_time
def lengths_vary(token: torch.Tensor, has_strings: bool) -> bool:
    """Strings do not count, or the answer would change when they fix the schema."""
    form = tokens.handle_of(token).find_form()
    entries = form.schema.varying.values() if form else ()
    return any(not (has_strings and entry.holds_strings) for entry in entries)


@at_trace_time
def prepare_write(
    token: torch.Tensor, outline: Outline, leaves: Kinds, batched: bool, origin: ops.Origin
) -> bool:
    """Check a write from its leaves' kinds and shapes, and fix the schema."""
    tree = build(outline, [stand_in(*leaf) for leaf in leaves], None)
    ops.fix_schema(tokens.handle_of(token), tree, batched, origin)
    return True


@at_trace_time
def name_dense_tree(token: torch.Tensor, outline: Outline, rows: Any, batched: bool) -> str:
    """Both `prepare_write` and `name_tree`, for tensors whose rows each have a (dtype, *shape)."""
    handle, origin = tokens.handle_of(token), (False, ())
    if handle.find_form() is None:
        lead = (1,) * sum(handle.axes[batched])
        leaves = [stand_in(dtype, (*lead, *shape)) for dtype, *shape in rows]
        ops.fix_schema(handle, build(outline, leaves, None), batched, origin)
    return _name(outline, (), {}, origin, (outline,))


@at_trace_time
def name_tree(outline: Outline, leaves: Kinds, origin: ops.Origin) -> str:
    """Name the way in which an op puts a tree together again."""
    for path, (kind, _) in zip(paths_of(outline), leaves, strict=True):
        if isinstance(kind, str) and kind not in (*NUMBERS, "str"):
            raise SchemaError(f"Nothing was written: {label(path)} is a {kind}. Make it a tensor.")
    numbers = tuple(place for place, (kind, _) in enumerate(leaves) if kind in NUMBERS)
    strings = {place: text for place, (kind, text) in enumerate(leaves) if kind == "str"}
    return _name(outline, numbers, strings, origin)


def _name(outline: Outline, *details: Any) -> str:
    name = hashlib.blake2b(repr((outline, details)).encode(), digest_size=10).hexdigest()
    ops.TREE_SPECS[name] = ops.TreeSpec(_native.Structure(outline), *details)
    return name


@at_trace_time
def prepare_sample(token: torch.Tensor, timeout: float | None) -> bool:
    """Wait for the schema, so that the handle's key is set before dynamo reads and guards it."""
    tokens.handle_of(token).wait_for_form(DEFAULT if timeout is None else timeout)
    return True


@at_trace_time
def plan_sample(
    key: str, keys: Any, listed: bool, return_info: bool, drawn: bool, packed: bool = False
) -> tuple[Any, ...]:
    """Of a sample if `drawn`, or else of single rows. `keys` are a tuple if they were a list."""
    form = FORMS[key].batch if drawn else FORMS[key]
    form = form if keys is None else form.select(list(keys) if listed else keys)
    return _described(form.packing if values.flag("packed", packed) else form, return_info)


def _described(form: Form, return_info: bool) -> tuple[Any, ...]:
    """Its key, the number of results to unload, and what `calls.assembled` takes."""
    form.check_readable()
    unloaded = form.field_count + len(form.info_keys) * return_info if form.device else 0
    return (
        form.key,
        unloaded,
        (
            form.schema.outline,
            form.output,
            form.window_shape,
            form.info_keys,
            form.scales,
            bool(form.packed),
        ),
    )


@at_trace_time
def name_conditions(conditions: ops.Conditions) -> str:
    name = hashlib.blake2b(repr(conditions).encode(), digest_size=10).hexdigest()
    ops.CONDITIONS[name] = conditions
    return name


@at_trace_time
def refuse(message: str) -> bool:
    raise ArgumentError(message)


@at_trace_time
def refuse_jagged() -> bool:
    raise SchemaError(
        "Compiled code takes a nested tensor only with layout=torch.jagged, and ragged in its "
        "second axis. Make it so, or pass a list of tensors."
    )


@at_trace_time
def check_mixable(form_keys: tuple[str, ...], keys: Any) -> bool:
    joining.check_forms(
        [FORMS[key].batch for key in form_keys], None if keys is None else list(keys)
    )
    return True


@at_trace_time
def refuse_info() -> bool:
    raise writing.no_info_in_pipeline()


@at_trace_time
def refuse_out(path: Path) -> bool:
    raise ArgumentError(f"out= and the batch differ in {label(path)}. Give it a batch's form.")


@at_trace_time
def checked_batch_size(token: torch.Tensor, count: object) -> int:
    return int(tokens.handle_of(token).checked_batch_size(count))


def _is_in_checkpoint() -> bool:
    return callers.any_class_starts_with("CheckpointHigherOrder")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def ask(token: torch.Tensor, name: str, *constants: Any) -> Any:
    """Of a resident handle."""
    if torch.compiler.is_exporting():  # Only the thread that exports is sure to be told.
        raise _passing_through(ArgumentError)(
            "torch.export cannot follow a resident table's changes. Export the model alone, and "
            "pass it each batch."
        )
    return _answer(token, name, *constants)


@at_trace_time
def _answer(token: torch.Tensor, name: str, *constants: Any) -> Any:
    if torch.is_grad_enabled() and (shortcuts.recomputes_for_memory() or _is_in_checkpoint()):
        raise recomputing.refusal()
    return getattr(tokens.handle_of(token).checks, name)(tokens.handle_of(token), *constants)
