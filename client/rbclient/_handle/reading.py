"""A handle's sampling: the sampler's state, and the way from the table to the caller's device."""

import contextlib
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rbclient._handle.base import HandleBase
from rbclient._handle.prefetch import Prefetcher
from rbclient._rows import arrays, devices, targets
from rbclient._rows.forms import Form, end_to_end
from rbclient.options import DEFAULT, Timeout, branch_seed
from rbserver import values
from rbserver.errors import ArgumentError, Closed, Empty, Finished, Unreachable, WaitTimeout
from rbserver.table import _native, coder, kernel_errors, system
from rbserver.table.filters import Where
from rbserver.table.mapped import MappedTable
from rbserver.table.plans import Arrays, ReadPlan, Sampled
from rbserver.table.schema import Schema

LOOP_PASSES = 2**61  # Loops number their passes from here, and `sample` from 0.
#: What a draw that may not wait meets, and the caller's own draw will meet again if it lasts.
_NOT_NOW = (WaitTimeout, Unreachable, Finished, Closed)


class _Drawn(NamedTuple):
    sampled: _native.Sampled  # With the info.
    state_before: tuple[int, ...]
    copied: Any = None  # The CUDA event that marks their arrival.
    failure: BaseException | None = None


class BatchReader:
    def __init__(self, handle: HandleBase, mirror: Any = None) -> None:
        options = handle.options
        self.mirror = mirror
        self.seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self.loops = 0  # Passes begun by iteration.
        self.mixed = 0  # Batches with rounded shares, of the mixtures that begin with this handle.
        #: Numbers each call of `sample`, so that another generator decides its draws.
        self.numbering: Callable[[], int] | None = None
        self.cursor: Any = None  # Made by the first sample, from `seed` and `_first_state`.
        self._first_state: tuple[int, ...] | None = None
        self._copier = devices.DeviceCopier(handle.device) if handle.device else None
        self._plain = not (options.prefetch or self._copier or mirror)
        self._ahead: Prefetcher[_Drawn] | None = None
        self._before_taken: tuple[int, ...] = ()  # The state before the last batch that it gave.
        self._taken = 0  # Batches that it has given.
        self._ahead_of = "", 0  # Its form and batch size.
        self._switching = threading.Lock()
        self._loops_ahead: list[Prefetcher[_Drawn]] = []
        self._finisher: Any = None
        self._forks = system.fork_count()
        #: Whether a small batch is just what the table gives for `cursor`, once there is one.
        self.direct = self._plain and isinstance(handle.table, MappedTable)

    def after_fork(self, handle: HandleBase) -> None:
        self._switching = threading.Lock()
        for ahead in filter(None, (self._ahead, *self._loops_ahead)):
            ahead.after_fork()
        if not handle.picker.copies_draw_alike:
            self._ahead = self.cursor = self._first_state = None
            self.seed = branch_seed(self.seed, "fork", system.fork_count() - self._forks)
        elif self.cursor:
            self.cursor.after_fork()
            self._give_back()
        self._forks = system.fork_count()

    def restart(self, seed: int, state: tuple[int, ...] | None) -> None:
        self.drop_prefetched()
        self.seed, self._first_state, self.cursor = seed, state, None

    def drop_prefetched(self) -> None:
        ahead, self._ahead = self._ahead, None
        for prefetcher in filter(None, (ahead, *self._loops_ahead)):
            prefetcher.stop()

    def _give_back(self) -> None:
        """Stop prefetching, and take the sampler back to before the batches that are ready."""
        ahead, self._ahead = self._ahead, None
        if ahead and (left := ahead.stop()):
            self.cursor.state = left[0].state_before

    def put_back(self) -> None:
        with self._switching:
            self._give_back()

    def pause(self) -> None:
        for prefetcher in filter(None, (self._ahead, *self._loops_ahead)):
            prefetcher.pause()

    def position(self) -> tuple[int, ...]:
        """The sampler's state before the next batch that the caller will get."""
        self.pause()
        if isinstance(self.cursor, _native.Reader) and self.cursor.remembers:
            self._give_back()
            self.cursor.forget()  # As a handle that resumes from here will not know it.
        if self._ahead and (ready := self._ahead.pause()):
            return ready[0].state_before
        return self.cursor.state if self.cursor else self._first_state or (0,) * 5

    def undoing(self, handle: HandleBase) -> Callable[[], None]:
        """What takes back the next sample, once that has been made."""
        before = self.cursor.state if self.cursor else self._first_state or (0,) * 5
        taken = self._taken

        def undo() -> None:
            self._give_back()
            self.cursor.state = (
                self._before_taken if handle.options.prefetch and taken != self._taken else before
            )

        return undo

    def _new_reader(self, handle: HandleBase, schema: Schema, one_pass: bool = False) -> Any:
        window, seed = handle.window_plan(schema), self.seed
        return handle.table.reader(
            ReadPlan(schema, handle.picker, window, seed, one_pass, handle.as_torch, handle.lifts)
        )

    def one_pass(self, handle: HandleBase) -> Any:
        """The state of a pass of its own, which other loops and `sample` cannot cut short."""
        handle.load_libraries()
        reader = self._new_reader(handle, handle.wait_for_form(DEFAULT).schema, one_pass=True)
        reader.threads = coder.threads()
        return reader

    def draw_from(
        self, handle: HandleBase, reader: Any, form: Form, count: int, timeout: Timeout
    ) -> _native.Sampled:
        """With the info. `reader` is what `one_pass` gave."""
        return self._draw(handle, reader, form, count, True, handle.read_wait(timeout))

    def check(self, handle: HandleBase) -> None:
        """Refuse a window that cannot read the table's rows."""
        assert handle.form
        self._new_reader(handle, handle.form.schema)

    def start(self, handle: HandleBase, timeout: Timeout) -> Timeout:
        """Make the sampler's state, and return what is left of the timeout."""
        began = time.monotonic()
        schema = handle.wait_for_form(timeout).schema
        handle.load_libraries()
        reader = self._new_reader(handle, schema)
        self._finisher = handle.options.around.finisher(schema, handle.numpy)
        self.direct &= self._finisher is None and not schema.heaped
        if self._first_state:
            reader.state = self._first_state
        if self.cursor is None:  # Another thread may have been quicker.
            self.cursor = reader
        return max(round(handle.read_wait(timeout) - (time.monotonic() - began), 2), 0.0)

    def _prepare(
        self, handle: HandleBase, form: Form, count: object, timeout: Timeout
    ) -> tuple[int, Timeout]:
        checked = handle.checked_batch_size(count)
        if self.cursor is None:
            timeout = self.start(handle, timeout)
        if checked > form.largest_batch:
            raise ArgumentError(f"A batch of {checked:,} would not fit in memory. Lower it.")
        handle.load_libraries()
        return checked, timeout

    def form_for(
        self, handle: HandleBase, count: Any, keys: Any, timeout: Timeout, packed: object = False
    ) -> tuple[Form, Timeout]:
        """The form of a sample, once there is a schema, and what is left of the timeout."""
        if handle.form is None:
            handle.checked_batch_size(count)
            timeout = self.start(handle, timeout)
        assert handle.form
        form = handle.form.batch if keys is None else handle.form.batch.select(keys)
        form = form.packing if values.flag("packed", packed) else form
        form.check_readable()
        return form, timeout

    def sample(
        self,
        handle: HandleBase,
        form: Form,
        count: Any,
        return_info: bool,
        timeout: Timeout,
        out: Any = None,
    ) -> _native.Sampled:
        if (
            type(count) is not int
            or not 0 < count <= form.largest_batch
            or not (self.cursor and handle.loaded)
        ):
            count, timeout = self._prepare(handle, form, count, timeout)
        if handle.guard:
            handle.guard()
        reader = self.cursor
        if count >= form.smallest_shared:
            reader.threads = coder.threads()
        if self.numbering:
            reader.state = self.numbering(), 0, 0, 0, 0
        wait = handle.read_timeout if timeout is DEFAULT else handle.read_wait(timeout)
        if out is None and self.direct and (handle.as_torch or handle.numpy) and not form.packed:
            return handle.table.sample(reader, form.places, count, return_info, None, wait)

        leaves = None
        if out is not None:
            if self.direct and (handle.as_torch or handle.numpy):
                offer = tuple(form.schema.structure.flatten(out, handle.tensordict) or ())
                filled = handle.table.sample(reader, form.places, count, return_info, offer, wait)
                if filled.rows:
                    if handle.as_torch:
                        handle.note_filled(offer)
                    return filled
            leaves = targets.checked(out, form.schema.paths, form.specs(count))
        if handle.options.prefetch:
            with self._switching:
                if (ahead := self._ahead) is None or (form.key, count) != self._ahead_of:
                    self._give_back()
                    self._ahead_of = form.key, count
                    ahead = self._ahead = self._prefetcher(handle, reader, form, count)
            sampled = self._take(handle, ahead, reader, form, count, wait)
            sampled = sampled if return_info else Sampled(sampled.fields, {}, count)
        else:
            sampled = self._draw(handle, reader, form, count, return_info, wait, leaves)
        if leaves is not None:
            targets.fill(leaves, form.widened(sampled.fields))
        return sampled

    def sample_where(
        self,
        handle: HandleBase,
        form: Form,
        count: Any,
        return_info: bool,
        timeout: Timeout,
        given: Any,
    ) -> _native.Sampled:
        """Nothing is drawn ahead for it."""
        assert handle.form
        if not (where := handle.form.filters.checked(given)):
            return self.sample(handle, form, count, return_info, timeout)
        if handle.table.header.on_full:
            raise kernel_errors.not_for_queues("where=")
        if type(count) is not int or not (
            0 < count < form.smallest_shared and self.cursor and handle.loaded
        ):
            count, timeout = self._prepare(handle, form, count, timeout)
            self.cursor.threads = coder.threads()
        if handle.guard:
            handle.guard()
        if self._ahead:
            self.put_back()
        try:
            wait = handle.read_wait(timeout)
            return self._draw(handle, self.cursor, form, count, return_info, wait, None, where)
        except Empty as error:
            raise Empty(f"With where={values.show(given)}: {error}") from None

    def _draw(
        self,
        handle: HandleBase,
        reader: Any,
        form: Form,
        count: int,
        want_info: bool,
        wait: float,
        out: Arrays | None = None,
        where: Where | None = None,
    ) -> _native.Sampled:
        """At the end of a pass of its own, the arrays may be short, or the lists empty."""
        copier, finisher, into = self._copier, self._finisher, out
        if copier:
            pins = copier.pins and not (self.mirror or form.packed)
            into = copier.staging(form.specs(count)) if pins else None
        places = finisher.needs(form.places) if finisher else form.places
        into = into if handle.as_torch or handle.numpy else None
        want_all = want_info or finisher is not None
        if mirror := self.mirror:
            on_host = finisher.places if finisher else ()
            fields, info, rows = mirror.sample(
                reader, places, count, want_all, on_host, wait, where
            )
        else:
            fields, info, rows = handle.table.sample(
                reader, places, count, want_all, into, wait, where
            )
        if rows < count:
            fields = [coder.each(own, lambda array: array[:rows]) for own in fields]
            info = {name: own[:rows] for name, own in info.items()}
        if handle.coders and fields:
            packed = () if finisher else form.packed
            fields = handle.coders(places).decode(
                fields, handle.as_torch, out=into, narrow=form.texts, packed=packed
            )
        if not (handle.as_torch or handle.numpy):
            fields, info = (
                handle.on_host(fields, places),
                {k: v if mirror else arrays.to_tensor(v) for k, v in info.items()},
            )
        if finisher and rows:
            finisher.apply(fields, info, places)
            fields, info = fields[: form.field_count], info if want_info else {}
        for place in form.packed if fields else ():
            if finisher or not form.ragged_at(place).in_heap:
                fields[place] = end_to_end(fields[place], fields[place + 1])
        if copier:  # With `out`, the fields go straight there.
            fields = fields if out else copier.send(fields, form.on_host)
            info = dict(zip(info, copier.send(list(info.values()), ()), strict=True))
        return Sampled(fields, info, rows)

    def _prefetcher(
        self, handle: HandleBase, reader: Any, form: Form, count: int
    ) -> Prefetcher[_Drawn]:
        owner, one_pass = weakref.ref(handle), reader.plan.one_pass

        def draw_now() -> _Drawn | None:
            state, alive = reader.state, owner()
            _, number, size, position = state[:4]
            # The next pass is of the rows that there will be by then.
            if alive is None or (not one_pass and size and position + count > size):
                return None
            try:
                with self._copier.aside() if self._copier else contextlib.nullcontext() as done:
                    results = self._draw(alive, reader, form, count, True, 0.0)
                drawn = _Drawn(results, state, done)
            except BaseException as error:
                if isinstance(error, _NOT_NOW) and reader.state == state:
                    return None
                drawn = _Drawn(Sampled([], {}, 0), state, failure=error)
            if reader.state[1] != number:
                reader.state = state
                return None
            return drawn

        return Prefetcher(draw_now, handle.options.prefetch)

    def _take(
        self,
        handle: HandleBase,
        ahead: Prefetcher[_Drawn],
        reader: Any,
        form: Form,
        count: int,
        wait: float,
    ) -> _native.Sampled:
        def draw() -> _Drawn:
            state = reader.state
            return _Drawn(self._draw(handle, reader, form, count, True, wait), state)

        drawn = ahead.take(draw)
        self._before_taken, self._taken = drawn.state_before, self._taken + 1
        if drawn.failure:
            raise drawn.failure
        if drawn.copied and self._copier:
            self._copier.receive(
                [*drawn.sampled.fields, *drawn.sampled.info.values()], drawn.copied
            )
        return drawn.sampled

    def batches(
        self, handle: HandleBase, count: int, keys: Any, return_info: bool, packed: bool
    ) -> Iterator[Any]:
        passes, (form, _) = (
            handle.picker.passes,
            self.form_for(handle, count, keys, DEFAULT, packed),
        )
        while not passes:
            fields, info, _ = self.sample(handle, form, count, return_info, DEFAULT)
            batch = form.assemble(fields, count)
            yield (batch, info) if return_info else batch
        self._prepare(handle, form, count, DEFAULT)
        reader = self.one_pass(handle)
        self.loops += 1
        reader.state = 0, LOOP_PASSES + self.loops, 0, 0, 0
        request, wait = (reader, form, count), handle.read_timeout
        draw = partial(self._draw, handle, *request, return_info, wait)
        with contextlib.ExitStack() as stack:
            if handle.options.prefetch:
                self._loops_ahead.append(ahead := self._prefetcher(handle, *request))
                stack.callback(self._loops_ahead.remove, ahead)
                stack.callback(ahead.stop)
                draw = partial(self._take, handle, ahead, *request, wait)
            while True:
                if handle.guard:
                    handle.guard()
                fields, info, rows = draw()
                if rows < (count if passes.drop_last else 1):
                    return
                yield (form.assemble(fields), info) if return_info else form.assemble(fields)
