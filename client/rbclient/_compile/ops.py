"""The custom ops that compiled calls become. docs/compile.md explains their shape.

Each takes the turn and a handle's token, and returns its results and then a new turn. The next call
needs that turn, so a compiler neither reorders, merges nor deletes them.

After a graph's guards, Python runs from a cold cache, at about a microsecond a frame. So a plain
write or sample goes straight to the table.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from rbclient._handle import tokens, writing
from rbclient._handle.handle import Handle
from rbclient._rows import arrays
from rbclient._rows.forms import FORMS, Form
from rbclient._torch import callers, detect, recomputing, shortcuts
from rbclient.options import DEFAULT
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table import _native
from rbserver.table.schema import BatchShapes, Outline, Schema

if torch.__version__ < detect.OLDEST_TORCH:
    raise ArgumentError(
        f"Compiling a ReplayBuffer needs torch {detect.OLDEST_TORCH} or newer, not "
        f"{torch.__version__}. Upgrade torch, or call the buffer outside torch.compile."
    )

Tensors: TypeAlias = list[Tensor]
#: Whether the caller's rows were a TensorDict, and the batch axes of those nested in it.
Origin: TypeAlias = tuple[bool, BatchShapes]

#: One for the process, because two handles may name one table. Its value means nothing.
TURN: Tensor = tokens.plain_scalar(0)


class TreeSpec(NamedTuple):
    """How the tensors of a traced write go back together as the caller's tree."""

    structure: _native.Structure
    numbers: tuple[int, ...]  # The leaves that were Python numbers.
    strings: dict[int, str]  # Those that have no tensor, in order.
    origin: Origin
    dense: tuple[Outline] | None = None  # If it is all tensors, for a handle that gives tensors.

    def unpack(self, leaves: list[Any]) -> Any:
        leaves = list(leaves)  # A graph's own may be immutable.
        for place, string in self.strings.items():
            leaves.insert(place, string)
        for place in self.numbers:
            leaves[place] = leaves[place].item()
        return self.structure.build(leaves, None, None)


TREE_SPECS: dict[str, TreeSpec] = {}
#: Each key of a `where`, and for a range, which of its bounds are given.
Conditions: TypeAlias = tuple[tuple[Any, tuple[bool, bool] | None], ...]
CONDITIONS: dict[str, Conditions] = {}

_library: Any = torch.library.Library("rbserver", "DEF")  # type: ignore[no-untyped-call]
# The first shares its code with the making of a batch, which saves a tenth of a small step.
_new_turn = _native.zero_tensor if arrays.kernels_use_torch() else TURN.clone
_autograd = recomputing.autograd()


def _define(signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = signature.partition("(")[0]
    _library.define(signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    overload = getattr(torch.ops.rbserver, name).default
    shortcuts.skip_dispatch(overload, real)  # First: it changes the overload's hash.
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # Rows have no gradients.
    torch.library.register_fake(f"rbserver::{name}", fake, lib=_library)
    return overload


def _define_call(
    name: str, arguments: str, real: Callable[..., Tensors], fake: Callable[..., Tensors]
) -> Any:
    """`fake` neither takes nor gives the turn."""

    def with_turn(turn: Tensor, *args: Any) -> Tensors:
        if torch.__version__ < "2.13":
            _refuse_regions()
        return [*fake(*args), turn.new_empty(1)]

    return _define(f"{name}(Tensor turn, Tensor token, {arguments}) -> Tensor[]", real, with_turn)


def _refuse_regions() -> None:
    """Those releases lose a nested region's change of the turn, and with it the order of calls."""
    if callers.any_class_starts_with("InvokeSubgraph"):
        raise ArgumentError(
            f"Torch {torch.__version__} would reorder a ReplayBuffer call inside a "
            "nested_compile_region. Make it outside, or upgrade torch to 2.13."
        )


def _enter(token: Tensor) -> Handle:
    if _autograd.is_bw:
        recomputing.refuse(recomputing.CHECKPOINTS_AND_GRAPHS)
    known = tokens.HANDLES.get(id(token))
    return (known and known()) or tokens.handle_of(token)  # type: ignore[no-any-return]


def fix_schema(handle: Handle, rows: Any, batched: bool, origin: Origin) -> None:
    schema = writing.describe(handle, rows, batched).schema
    if handle.find_form() is None:
        handle.fix_form(Schema(schema.row_outline, schema.entries.values(), *origin))


def _tensors(results: list[Any]) -> Tensors:
    return results if type(results[0]) is Tensor else [torch.from_numpy(r) for r in results]


def _write(
    turn: Tensor,
    token: Tensor,
    spec: str,
    leaves: list[Any],
    lead: list[int],
    batched: bool,
    streams: Tensor | None,
    priority: Tensor | None,
    return_info: bool,
    timeout: float | None,
) -> Tensors:
    handle, known = _enter(token), TREE_SPECS[spec]
    if known.dense == handle.writer.direct and streams is None and timeout is None:
        if handle.guard:
            handle.guard()
        plan, listed = (
            handle.writer.plans[batched],
            leaves if type(leaves) is list else list(leaves),
        )
        if direct := handle.table.write(
            plan, listed, None, priority, return_info, handle.write_timeout
        ):
            return [*direct, _new_turn()] if return_info else [direct.slots, _new_turn()]
    wait = DEFAULT if timeout is None else timeout
    rows = known.unpack(leaves)
    if handle.form is None and known.origin[0]:  # The graph was traced for another buffer.
        fix_schema(handle, rows, batched, known.origin)
    results = handle.writer.write(handle, rows, batched, streams, priority, return_info, wait)
    if handle.pipelined:
        return [turn.new_empty(0), _new_turn()]
    if list(results.slots.shape) != lead:  # The graph would misread the memory.
        raise SchemaError(
            "The rows were stored, but their number is unclear to compiled code. Give each field "
            "as tensors."
        )
    return [*_tensors([*results[: 1 + return_info]]), _new_turn()]


def _fake_write(
    token: Tensor,
    spec: str,
    leaves: Tensors,
    lead: list[int],
    batched: bool,
    streams: Tensor | None,
    priority: Tensor | None,
    return_info: bool,
    timeout: float | None,
) -> Tensors:
    return [token.new_empty(lead) for _ in range(1 + return_info)]


def _sample(
    turn: Tensor, token: Tensor, key: str, count: int, return_info: bool, timeout: float | None
) -> Tensors:
    handle, form = _enter(token), FORMS[key]
    if handle.batch_key != form.whole_key:
        raise _other_schema()
    reader = handle.reader
    cursor = reader.direct and handle.as_torch and reader.cursor
    if (
        cursor
        and 0 < count < form.smallest_shared
        and timeout is None
        and not (reader.numbering or form.packed)
    ):
        if handle.guard:
            handle.guard()
        fields, info, _ = handle.table.sample(
            cursor, form.places, count, return_info, None, handle.read_timeout
        )
        return [*fields, *info.values(), _new_turn()]
    fields, info, _ = reader.sample(
        handle, form, count, return_info, DEFAULT if timeout is None else timeout
    )
    return _delivered(handle, [*form.widened(fields), *info.values()])


def _other_schema() -> SchemaError:
    """The graph would misread the memory."""
    return SchemaError("This graph was compiled for a table of another schema. Compile again.")


def _delivered(handle: Handle, results: list[Any]) -> Tensors:
    if handle.device:
        return [_ticket(results), _new_turn()]
    # Inductor assumes this much of an op's results, and one that came over TCP may lack it.
    return [
        *(own.clone() if own.data_ptr() % 16 else own for own in _tensors(results)),
        _new_turn(),
    ]


def _get(turn: Tensor, token: Tensor, key: str, ids: Tensor) -> Tensors:
    handle = _enter(token)
    if handle.key != FORMS[key].whole_key:
        raise _other_schema()
    _, fields, valid = handle.get(ids, FORMS[key].keys)
    return _delivered(handle, [*FORMS[key].widened(fields), valid])


def _get_priority(turn: Tensor, token: Tensor, targets: Tensor | None, by_slot: bool) -> Tensors:
    return [_tensors([_enter(token).get_priority(targets, by_slot)])[0].cpu(), _new_turn()]


def _where(name: str, values: Tensors) -> dict[Any, Any]:
    left = list(reversed(values))
    return {
        key: left.pop() if given is None else tuple(left.pop() if own else None for own in given)
        for key, given in CONDITIONS[name]
    }


def _sample_where(
    turn: Tensor,
    token: Tensor,
    key: str,
    count: int,
    return_info: bool,
    timeout: float | None,
    name: str,
    values: Tensors,
) -> Tensors:
    handle, wait = _enter(token), DEFAULT if timeout is None else timeout
    if handle.batch_key != FORMS[key].whole_key:
        raise _other_schema()
    fields, info, _ = handle.reader.sample_where(
        handle, FORMS[key], count, return_info, wait, _where(name, values)
    )
    return _delivered(handle, [*FORMS[key].widened(fields), *info.values()])


def _remove(
    turn: Tensor, token: Tensor, targets: Any, by_slot: bool, name: str, values: Tensors
) -> Tensors:
    count = _enter(token).remove(targets, by_slot, _where(name, values) if name else None)
    return [turn.new_tensor(count), _new_turn()]


def _ticket(results: Tensors) -> Any:
    ticket: Any = _new_turn()
    ticket.results = dict(enumerate(results))
    return ticket


def _fake_sample(token: Tensor, key: str, count: int, return_info: bool, *_: object) -> Tensors:
    on_host = FORMS[key].device is None
    return _fake_batch(token, key, count, return_info) if on_host else [token.new_empty(1)]


def _fakes(
    token: Tensor, form: Form, lead: Sequence[int], info: list[tuple[Any, str]], only: int | None
) -> Tensors:
    """The fields, and then arrays of these shapes and dtypes. An op may return `only` one."""
    specs = [((*lead, *field.shape), field.dtype) for field in form.schema.fields] + info
    for place in [place for place in form.packed if only in (None, place)]:
        items = form.ragged_at(place)
        specs[place] = (torch.library.get_ctx().new_dynamic_size(), *items.shape), items.dtype
    return [
        token.new_empty(
            shape,
            dtype=getattr(torch, dtype),
            device="cpu" if place in form.on_host else form.device or "cpu",
        )
        for place, (shape, dtype) in enumerate(specs)
    ]


def _fake_batch(
    token: Tensor, key: str, count: int, return_info: bool, only: int | None = None
) -> Tensors:
    form = FORMS[key]
    lead = (count, *form.window_shape)
    info = [((count, *own.shape(form.window_shape)), own.dtype) for own in form.info]
    return _fakes(token, form, lead, info if return_info else [], only)


def _fake_rows(token: Tensor, key: str, lead: Sequence[int]) -> Tensors:
    return _fakes(token, FORMS[key], lead, [(lead, "bool")], None)


def _update_priority(turn: Tensor, token: Tensor, *args: Any) -> Tensors:
    handle = _enter(token)
    handle.updater.update_priority(handle, *args)
    return [_new_turn()]


def _update(
    turn: Tensor, token: Tensor, targets: Any, by_slot: bool, spec: str, leaves: list[Any]
) -> Tensors:
    _enter(token).update(targets, by_slot, TREE_SPECS[spec].unpack(leaves))
    return [_new_turn()]


def _flush(turn: Tensor, token: Tensor, timeout: float | None) -> Tensors:
    _enter(token).flush(DEFAULT if timeout is None else timeout)
    return [_new_turn()]


def _counter(turn: Tensor, token: Tensor, name: Any) -> Tensors:
    return [*_tensors([_enter(token).counter(name)]), _new_turn()]


def _unload(ticket: Any, key: str, count: object, place: int) -> Any:
    if _autograd.is_bw:
        recomputing.refuse(recomputing.CHECKPOINTS_AND_GRAPHS)
    return ticket.results.pop(place)


WRITE = _define_call(
    "write",
    "str spec, Tensor[] leaves, SymInt[] lead, bool batched, Tensor? streams, "
    "Tensor? priority, bool return_info, float? timeout",
    _write,
    _fake_write,
)
SAMPLE = _define_call(
    "sample", "str key, SymInt count, bool return_info, float? timeout", _sample, _fake_sample
)
_define_call(
    "sample_where",
    "str key, SymInt count, bool return_info, float? timeout, str conditions, Tensor[] values",
    _sample_where,
    _fake_sample,
)
_define_call(
    "remove",
    "Tensor? targets, bool by_slot, str conditions, Tensor[] values",
    _remove,
    lambda token, *_: [token.new_empty(())],
)
_define_call(
    "update_priority",
    "Tensor? targets, bool by_slot, Tensor? mask, Tensor priority, str reduce",
    _update_priority,
    lambda *_: [],
)
_define_call(
    "update", "Tensor? targets, bool by_slot, str spec, Tensor[] leaves", _update, lambda *_: []
)
_define_call(
    "get",
    "str key, Tensor ids",
    _get,
    lambda token, key, ids: (
        [token.new_empty(1)] if FORMS[key].device else _fake_rows(token, key, ids.shape)
    ),
)
_define_call(
    "get_priority",
    "Tensor? targets, bool by_slot",
    _get_priority,
    lambda token, targets, _: [
        token.new_empty(() if targets is None else targets.shape, dtype=torch.float32)
    ],
)
_define_call("flush", "float? timeout", _flush, lambda *_: [])
_define_call("counter", "str name", _counter, lambda token, _: [token.new_empty(())])
# Inductor would index a list of GPU tensors inside a CUDA graph, and then replay their first
# addresses for ever. So on a device, `sample` returns a ticket, and this gives out its results.
_define(
    "unload(Tensor ticket, str key, SymInt count, int place) -> Tensor",
    _unload,
    lambda ticket, key, count, place: _fake_batch(ticket, key, count, True, place)[place],
)
_define(
    "unload_rows(Tensor ticket, str key, SymInt[] lead, int place) -> Tensor",
    _unload,
    lambda ticket, key, lead, place: _fake_rows(ticket, key, lead)[place],
)
