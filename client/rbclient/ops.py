"""The custom ops that compiled calls become. docs/compile.md explains their shape.

Each takes the handle's token, which it never declares mutated, and is registered as an ordered
effect, so that a compiler neither reorders, merges nor deletes it.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, autograd

from rbclient import ordering, tracing
from rbclient.forms import FORMS
from rbclient.options import DEFAULT, Timeout
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table import _native

try:
    from torch._library.effects import EffectType
except ImportError:
    raise ArgumentError(
        f"Compiling a ReplayBuffer needs torch 2.11 or newer, not {torch.__version__}. Upgrade "
        "torch, or call the buffer outside torch.compile."
    ) from None

Tensors: TypeAlias = list[Tensor]

#: Stands for the handle's own timeout; a user's cannot be negative.
DEFAULT_TIMEOUT = -math.inf


class Shipment(NamedTuple):
    """How the tensors of a traced write go back together as the caller's tree."""

    structure: _native.Structure
    numbers: tuple[int, ...]  # The leaves that were Python numbers.
    strings: dict[int, str]  # Those that have no tensor, in order.

    def unpack(self, leaves: list[Any]) -> Any:
        leaves = list(leaves)  # A graph's own may be immutable.
        for place, string in self.strings.items():
            leaves.insert(place, string)
        for place in self.numbers:
            leaves[place] = leaves[place].item()
        return self.structure.build(leaves, None, None)


SHIPMENTS: dict[str, Shipment] = {}

_INFO_DTYPES = {
    "priority_weight": torch.float32,
    "discount": torch.float32,
    "mask": torch.bool,
    "hindsight": torch.bool,
}
_ONE_FOR_EACH_DRAW = ("priority_weight", "discount", "anchor_id")
_staged = threading.local()
_library = torch.library.Library("rbserver", "DEF")  # type: ignore[no-untyped-call]


def _define(signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = signature.partition("(")[0]
    library: Any = _library
    library.define(signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _skip_dispatch(getattr(torch.ops.rbserver, name).default, real)  # First: it changes the hash.
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rbserver::{name}", fake, lib=_library)
    library._register_effectful_op(f"rbserver::{name}", EffectType.ORDERED)


def _skip_dispatch(overload: Any, real: Callable[..., Any]) -> None:
    """The dispatcher turns every argument into C++ and back, which costs more than a sample. So a
    call goes through it only if something is tracing, checking or profiling the ops."""
    dispatch, modes, profiler = overload._op, torch._C._len_torch_dispatch_stack, autograd.profiler

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or type(args[0]) is not Tensor or modes() or profiler._is_profiler_enabled:
            return dispatch(*args, **kwargs)
        return real(*args)

    overload._op = call


def timeout_of(seconds: float) -> Timeout:
    return DEFAULT if seconds == DEFAULT_TIMEOUT else seconds


def _tensors(results: list[Any]) -> Tensors:
    return results if type(results[0]) is Tensor else [torch.from_numpy(r) for r in results]


def _write(
    token: Tensor,
    shipment: str,
    leaves: list[Any],
    lead: list[int],
    batched: bool,
    streams: Tensor | None,
    priority: Tensor | None,
    return_info: bool,
    timeout: float,
) -> Tensors:
    handle, rows = tracing.handle_of(token), SHIPMENTS[shipment].unpack(leaves)
    results = handle.recorder.write(
        handle, rows, batched, streams, priority, return_info, timeout_of(timeout)
    )
    if handle.pipelined:
        return [token.new_empty(0)]
    if list(results[0].shape) != lead:  # The graph would misread the memory.
        raise SchemaError(
            "The rows were stored, but their number is unclear to compiled code. Give each field "
            "as tensors."
        )
    return _tensors(results)


def _fake_write(
    token: Tensor,
    shipment: str,
    leaves: Tensors,
    lead: list[int],
    batched: bool,
    streams: Tensor | None,
    priority: Tensor | None,
    return_info: bool,
    timeout: float,
) -> Tensors:
    return [token.new_empty(lead) for _ in range(1 + return_info)]


def _sample(token: Tensor, key: str, count: int, return_info: bool, timeout: float) -> Tensors:
    handle, form = tracing.handle_of(token), FORMS[key]
    if handle.key != form.whole_key:  # The graph would misread the memory.
        raise SchemaError("This graph was compiled for a table of another schema. Compile again.")
    results = _tensors(handle.drawer.sample(handle, form, count, return_info, timeout_of(timeout)))
    if handle.device:
        _staged.results = dict(enumerate(results))
        return [token.new_empty(0)]
    # Inductor assumes this much of an op's results, and one that came over TCP may lack it.
    return [result.clone() if result.data_ptr() % 16 else result for result in results]


def _fake_sample(token: Tensor, key: str, count: int, return_info: bool, timeout: float) -> Tensors:
    on_host = FORMS[key].device is None
    return _fake_batch(token, key, count, return_info) if on_host else [token.new_empty(0)]


def _fake_batch(token: Tensor, key: str, count: int, return_info: bool) -> Tensors:
    form = FORMS[key]
    lead, device = (count, *form.window_shape), form.device or "cpu"
    results = [
        token.new_empty(
            (*lead, *field.shape),
            dtype=getattr(torch, field.dtype),
            device="cpu" if place in form.on_host else device,
        )
        for place, field in enumerate(form.schema.fields)
    ]
    for name in form.info_keys if return_info else ():
        shape = (count,) if name in _ONE_FOR_EACH_DRAW else lead
        results.append(
            token.new_empty(shape, dtype=_INFO_DTYPES.get(name, torch.int64), device=device)
        )
    return results


def _update_priority(
    token: Tensor,
    targets: Tensor | None,
    by_slot: bool,
    mask: Tensor | None,
    priority: Tensor,
    reduce: str,
) -> None:
    handle = tracing.handle_of(token)
    handle.updater.update_priority(handle, targets, by_slot, mask, priority, reduce)


def _update(
    token: Tensor, targets: Tensor | None, by_slot: bool, shipment: str, leaves: list[Any]
) -> None:
    handle = tracing.handle_of(token)
    handle.updater.update(handle, targets, by_slot, SHIPMENTS[shipment].unpack(leaves))


def _counter(token: Tensor, name: Any) -> Tensor:
    return _tensors([tracing.handle_of(token).counter(name)])[0]


_define(
    "write(Tensor token, str shipment, Tensor[] leaves, SymInt[] lead, bool batched, "
    "Tensor? streams, Tensor? priority, bool return_info, float timeout) -> Tensor[]",
    _write,
    _fake_write,
)
_define(
    "sample(Tensor token, str key, SymInt count, bool return_info, float timeout) -> Tensor[]",
    _sample,
    _fake_sample,
)
_define(
    "update_priority(Tensor token, Tensor? targets, bool by_slot, Tensor? mask, Tensor priority, "
    "str reduce) -> ()",
    _update_priority,
    lambda *_: None,
)
_define(
    "update(Tensor token, Tensor? targets, bool by_slot, str shipment, Tensor[] leaves) -> ()",
    _update,
    lambda *_: None,
)
# Inductor would index a list of GPU tensors inside a CUDA graph, and then replay their first
# addresses for ever. So on a device, `sample` only stages its results, and this gives them out.
_define(
    "unload(Tensor token, str key, SymInt count, int place) -> Tensor",
    lambda token, key, count, place: _staged.results.pop(place),
    lambda token, key, count, place: _fake_batch(token, key, count, True)[place],
)
_define(
    "flush(Tensor token, float timeout) -> ()",
    lambda token, timeout: tracing.handle_of(token).flush(timeout_of(timeout)),
    lambda *_: None,
)
_define("counter(Tensor token, str name) -> Tensor", _counter, lambda token, _: token.new_empty(()))


def _admit_subclasses() -> None:
    """A graph's first run checks ops for aliasing, in a mode that fails on tensor subclasses such
    as a memory-mapped TensorDict's. A write aliases nothing, so it may skip the check."""
    import torch._dynamo  # Older torch cannot import the next without it.
    from torch._functorch._aot_autograd import runtime_wrappers

    if mode := getattr(runtime_wrappers, "_AnalyzeCustomOpInputOutputMode", None):
        for name in ("rbserver::write", "rbserver::update"):
            torch.library.register_torch_dispatch(
                name, mode, lambda _, op, __, args, kwargs: op(*args, **kwargs), lib=_library
            )


_admit_subclasses()
ordering.keep_in_order()
tracing.register_waiting()
