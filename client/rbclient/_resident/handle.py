"""A handle on a resident table, as eager code calls it."""

import contextlib
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbclient._handle.handle import Handle
from rbclient._handle.reading import LOOP_PASSES
from rbclient._resident import samplers, windows
from rbclient._resident.calls import Calls
from rbclient._resident.checks import Checks
from rbclient._resident.table import ResidentTable
from rbclient._rows import arrays, casts, scaling, targets
from rbclient._rows.forms import Form
from rbclient.options import DEFAULT, Options, Timeout
from rbclient.samplers.prioritized import BETA_WATCHERS
from rbserver import values
from rbserver.errors import ArgumentError, SchemaError
from rbserver.table import _native
from rbserver.table.interface import Counter
from rbserver.table.plans import Arrays, Sampled, Written
from rbserver.table.schema import label

_LARGEST_BATCH_BYTES = 2**40
_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM


def _sent(handle: Any, value: Any) -> Tensor:
    device = handle.ring.device
    if not value.ndim and value.device.type == "cpu" != device:  # A capture forbids that copy.
        return torch.full((), value.item(), dtype=value.dtype, device=device)
    return value.to(device)  # type: ignore[no-any-return]


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """A handler that raised between the stores of two fields would leave rows torn."""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: list(map(signal.raise_signal, caught)))
        for number in (
            _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        ):
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: caught.append(number))
        yield


class _EagerCalls(Calls):
    """Values that are no tensors are on the host, so they are checked at once."""

    def ask(self, handle: Any, name: str, *constants: Any) -> Any:
        return getattr(handle.checks, name)(handle, *constants)

    def leaf(self, value: Any) -> Any:
        return np.asarray(value) if isinstance(value, np.generic | np.memmap) else value

    def field(self, handle: Any, place: int, leaf: Any) -> Tensor:
        if isinstance(leaf, Tensor):
            return (leaf.detach() if leaf.requires_grad else leaf).to(handle.ring.device)
        schema = handle.form.schema
        dtype = schema.fields[place].dtype
        try:
            bits = scaling.stored(leaf, schema.fields[place])
        except casts.Lossy as lossy:
            raise SchemaError(
                f"The table holds {label(schema.paths[place])} as {dtype}, which cannot keep "
                f"{values.show(lossy.value)}. Nothing was written. Declare a wider dtype."
            ) from None
        return _sent(handle, arrays.to_tensor(np.require(bits, requirements="W"), dtype))

    def tensor(self, handle: Any, name: str, value: Any, whole: bool) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(handle.ring.device)
        return _sent(
            handle, torch.from_numpy((arrays.integers if whole else arrays.reals)(name, value))
        )


_CALLS = _EagerCalls()


class Changer:
    """Stands for a `RowWriter` and an `Updater`."""

    def write(
        self,
        handle: Any,
        rows: Any,
        batched: bool,
        streams: Any,
        priority: Any,
        return_info: bool,
        timeout: Timeout,
    ) -> _native.Written:
        handle.read_wait(timeout)
        with handle.exclusively(), signals_deferred():
            if handle.linked:
                handle.table.check_writer()
            written = Written(*_CALLS.write(handle, rows, batched, streams, priority))
            if handle.linked:
                handle.table.note_writer()
            return written

    def update_priority(self, handle: Any, *arguments: Any) -> None:
        with handle.exclusively(), signals_deferred():
            _CALLS.update_priority(handle, *arguments)

    def update(self, handle: Any, *arguments: Any) -> None:
        with handle.exclusively(), signals_deferred():
            handle.checks.check_open(handle)
            _CALLS.update(handle, *arguments)


class ResidentReader:
    """Stands for a `BatchReader`."""

    mirror = None

    def __init__(self, handle: Any) -> None:
        seed, self._sampler = handle.options.seed, handle.picker
        self.seed = secrets.randbits(64) if seed is None else seed % 2**64
        self.loops = self.mixed = 0
        kind = samplers.KINDS[self._sampler.kernel_name]
        self.draws: Any = kind(self._sampler, self.seed, handle.ring.device)
        self.reads: Any = None  # Once there is a schema.
        BETA_WATCHERS.add(self)

    def beta_changed(self, sampler: Any) -> None:
        if sampler is self._sampler:
            self.draws.set_beta(sampler.beta)

    def check(self, handle: Any) -> None:
        if self.reads is None:
            with handle.exclusively():
                plan = handle.window_plan(handle.form.schema)
                self.reads = windows.KINDS[plan.kernel_name](handle.ring, plan, self.draws.by_mass)

    def pause(self) -> None:
        """Nothing is drawn ahead."""

    drop_prefetched = pause

    def after_fork(self, handle: Any) -> None:
        """The table closes."""

    def position(self) -> tuple[int, ...]:
        drawn = int(self.draws.counter) - samplers.origin_of(self.seed)
        return drawn, *self.draws.progress.tolist()

    def restart(self, seed: int, state: tuple[int, ...]) -> None:
        """In place, since a graph may hold these tensors."""
        self.seed, (drawn, *progress) = seed, [min(count, 2**61) for count in state]
        self.draws.counter.fill_(samplers.origin_of(seed) + drawn)
        self.draws.progress.copy_(torch.tensor(progress, device="cpu"))

    def undoing(self, handle: Any) -> Callable[[], None]:
        saved = [(own, own.clone()) for own in (self.draws.counter, self.draws.progress)]

        def undo() -> None:
            for own, before in saved:
                own.copy_(before)

        return undo

    def form_for(
        self, handle: Any, count: Any, keys: Any, timeout: Timeout, packed: object = False
    ) -> tuple[Form, Timeout]:
        """No field is ragged, so none is packed."""
        handle.checked_batch_size(count)
        handle.checks.check_readable(handle, True)
        handle.reading_form()
        form = handle.batch_form if keys is None else handle.batch_form.select(keys)
        form.check_readable()
        return form, timeout

    def sample_where(self, handle: Any, *_: Any) -> None:
        handle.checks.refuse_call(handle, "where=")

    def sample(
        self,
        handle: Any,
        form: Form,
        count: Any,
        return_info: bool,
        timeout: Timeout,
        out: Any = None,
    ) -> _native.Sampled:
        count = handle.checked_batch_size(count)
        if count * form.draw_bytes > _LARGEST_BATCH_BYTES:
            raise ArgumentError(f"A batch of {count:,} would not fit in memory. Lower it.")
        handle.read_wait(timeout)
        leaves = None if out is None else targets.checked(out, form.schema.paths, form.specs(count))
        with handle.exclusively():
            handle.checks.check_readable(handle, True)
            places = handle.checks.places_of(handle, form.key)
            fields, info = _CALLS.sample(handle, places, count, return_info)
        if leaves:
            targets.fill(leaves, fields)
        return Sampled(fields, info, count)

    def batches(
        self, handle: Any, count: int, keys: Any, return_info: bool, packed: bool
    ) -> Iterator[Any]:
        passes, (form, _) = handle.picker.passes, self.form_for(handle, count, keys, DEFAULT)
        while not passes:
            fields, info, _ = self.sample(handle, form, count, return_info, DEFAULT)
            yield (form.assemble(fields), info) if return_info else form.assemble(fields)
        table, anchors, places = (
            handle.table,
            self.reads.anchors,
            handle.checks.places_of(handle, form.key),
        )
        size, clears = anchors.count(table.check()), table.clears
        if not (share := int(size) // passes.world_size) or (
            self.reads.linked and handle.ring.unlinked
        ):
            _CALLS.sample(handle, places, 1, False)
            table.check()
        self.loops += 1
        number = torch.full_like(size, LOOP_PASSES + self.loops)
        for first in range(0, share - passes.drop_last * (share % count), count):
            with handle.exclusively():
                ring = handle.table.ring()
                if table.clears != clears:
                    return
                total, turns = anchors.count(ring), first + ring.arange(min(count, share - first))
                slots = self.draws.at(anchors, total, number, size, turns)
                fields, info = _CALLS.read(handle, slots, total > 0, places, return_info)
            yield (form.assemble(fields), info) if return_info else form.assemble(fields)


class ResidentHandle(Handle):
    resident = True

    def __init__(self, table: ResidentTable, options: Options) -> None:
        self.ring: Any = table.ring()  # None once it is closed, which traced code notices.
        self.checks, self._own_table = Checks(), table
        super().__init__(table, options, served=False)  # type: ignore[arg-type]
        table.handles.add(self)

    def _make_parts(self, mirror: Any) -> None:
        parts: Any = ResidentReader(self), Changer(), Changer()
        self.reader, self.writer, self.updater = parts

    def load_libraries(self) -> None:
        super().load_libraries()
        self.as_torch, self.guard = True, None

    def exclusively(self) -> contextlib.AbstractContextManager[Any]:
        return self._own_table.lock

    def check(self) -> None:
        self.checks.check_open(self)
        if self.device != "meta":
            self._own_table.check()

    def stats(self) -> dict[str, Any]:
        self.check()
        return super().stats()

    def new_stream(self, ids: object) -> None:
        with self.exclusively():
            self.checks.check_open(self)
            if self.linked and ids is not None:
                self.table.cut_streams(_CALLS.numbers(self, "ids", ids, torch.int64))
            else:
                super().new_stream(ids)

    def get(self, row_ids: object, keys: Any) -> tuple[Form, Arrays, Any]:
        with self.exclusively():
            self.checks.check_readable(self, False)
            form = self.reading_form(keys)
            return form, *_CALLS.get(self, row_ids, self.checks.places_of(self, form.key))

    def remove(self, targets: Any, by_slot: bool, where: Any) -> int:
        self.checks.refuse_call(self, "remove()")

    def get_priority(self, targets: Any, by_slot: bool) -> Any:
        with self.exclusively():
            return _CALLS.get_priority(self, targets, by_slot)

    def read(self, index: object) -> Any:
        with self.exclusively():
            return super().read(index)

    def latest(self, newer_than: object, return_info: bool) -> Any:
        with self.exclusively():
            return super().latest(newer_than, return_info)

    def counter(self, name: Counter) -> Any:
        return _CALLS.counter(self, name)

    def let_go(self) -> None:
        self.ring = self.reader.reads = None  # type: ignore[attr-defined]

    def close(self) -> None:
        self.let_go()
        super().close()
