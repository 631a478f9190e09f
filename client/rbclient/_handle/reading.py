"""A handle's sampling: the sampler's state, and the way from the table to the caller's device."""

import contextlib
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rbclient import devices, targets, windows
from rbclient.forms import Form
from rbclient.options import DEFAULT, Timeout, branch_seed, is_ranked
from rbclient.prefetch import Prefetcher
from rbclient.rewards import Rewarder
from rbclient.samplers import Prioritized, WithoutReplacement
from rbserver.errors import ArgumentError, Closed, Finished, Unreachable, WaitTimeout
from rbserver.table import _native, system
from rbserver.table.interface import Arrays
from rbserver.table.mapped import MappedTable
from rbserver.table.reading import Passes, Reading
from rbserver.table.schema import Schema

if TYPE_CHECKING:
    from rbclient.handle import Handle

_LOOP_PASSES = 2**61  # Loops number their passes from here, and `sample` from 0.
#: What a draw that may not wait meets, and the caller's own draw will meet again if it lasts.
_NOT_NOW = (WaitTimeout, Unreachable, Finished, Closed)


class _Drawn(NamedTuple):
    arrays: Arrays  # With the info.
    state_before: tuple[int, ...]
    copied: Any = None  # The CUDA event that marks their arrival.
    failure: BaseException | None = None


class Drawer:
    def __init__(self, handle: "Handle") -> None:
        options = handle.options
        self.seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self.loops = 0  # Passes begun by iteration.
        self.mixed = 0  # Batches with rounded shares, of the mixtures that begin with this handle.
        self.reader: Any = None  # Made by the first sample, from `seed` and `_first_state`.
        self._first_state: tuple[int, ...] | None = None
        self.prioritized = options.sampler if isinstance(options.sampler, Prioritized) else None
        self._conveyor = devices.Conveyor(handle.device) if handle.device else None
        self._plain = not (options.prefetch or self._conveyor)
        self._ahead: Prefetcher[_Drawn] | None = None
        self._before_taken: tuple[int, ...] = ()  # The state before the last batch that it gave.
        self._ahead_of = "", 0  # Its form and batch size.
        self._switching = threading.Lock()
        self._loops_ahead: list[Prefetcher[_Drawn]] = []
        self._rewarder: Rewarder | None = None
        self._forks = system.forks
        #: Whether a small batch is just what the table gives for `reader`.
        self.direct = (
            self._plain
            and isinstance(handle.table, MappedTable)
            and not isinstance(options.window, windows.Hindsight)
        )

    def after_fork(self, handle: "Handle") -> None:
        self._switching = threading.Lock()
        for ahead in filter(None, (self._ahead, *self._loops_ahead)):
            ahead.after_fork()
        if not is_ranked(handle.options.sampler):
            self._ahead = self.reader = self._first_state = None
            self.seed = branch_seed(self.seed, "fork", system.forks - self._forks)
        elif self.reader:
            self.reader.after_fork()
            self._give_back()
        self._forks = system.forks

    def restart(self, seed: int, state: tuple[int, ...] | None) -> None:
        self.drop_prefetched()
        self.seed, self._first_state, self.reader = seed, state, None

    def drop_prefetched(self) -> None:
        ahead, self._ahead = self._ahead, None
        for prefetcher in filter(None, (ahead, *self._loops_ahead)):
            prefetcher.stop()

    def _give_back(self) -> None:
        """Stop prefetching, and take the sampler back to before the batches that are ready."""
        ahead, self._ahead = self._ahead, None
        if ahead and (left := ahead.stop()):
            self.reader.state = left[0].state_before

    def pause(self) -> None:
        for prefetcher in filter(None, (self._ahead, *self._loops_ahead)):
            prefetcher.pause()

    def position(self) -> tuple[int, ...]:
        """The sampler's state before the next batch that the caller will get."""
        self.pause()
        if isinstance(self.reader, _native.Reader) and self.reader.knows_episodes:
            self._give_back()
            self.reader.forget_episodes()  # As a handle that resumes from here will not know them.
        if self._ahead and (ready := self._ahead.pause()):
            return ready[0].state_before
        return self.reader.state if self.reader else self._first_state or (0,) * 5

    def undoing(self, handle: "Handle") -> Callable[[], None]:
        """What takes back the next sample, once that has been made."""
        before = self.reader.state if self.reader else self._first_state or (0,) * 5

        def undo() -> None:
            self._give_back()
            self.reader.state = self._before_taken if handle.options.prefetch else before

        return undo

    def _new_reader(self, handle: "Handle", schema: Schema) -> Any:
        sampler, window = handle.options.sampler, handle.options.window
        passes = None
        if isinstance(sampler, WithoutReplacement):
            passes = Passes(sampler.shuffle, sampler.rank, sampler.world_size)
        plan = windows.plan(window, schema) if window else None
        return handle.table.reader(Reading(self.seed, bool(self.prioritized), passes, plan), schema)

    def start(self, handle: "Handle", timeout: Timeout) -> Timeout:
        """Make the sampler's state, and return what is left of the timeout."""
        began = time.monotonic()
        schema, window = handle.wait_for_form(timeout).schema, handle.options.window
        reader = self._new_reader(handle, schema)
        if isinstance(window, windows.Hindsight):
            self._rewarder = Rewarder(window, schema, handle.numpy)
        if self._first_state:
            reader.state = self._first_state
        if self.reader is None:  # Another thread may have been quicker.
            self.reader = reader
        return max(round(handle.read_wait(timeout) - (time.monotonic() - began), 2), 0.0)

    def _prepare(
        self, handle: "Handle", form: Form, count: object, timeout: Timeout
    ) -> tuple[int, Timeout]:
        checked = handle.checked_batch_size(count)
        if self.reader is None:
            timeout = self.start(handle, timeout)
        if checked > form.largest_batch:
            raise ArgumentError(f"A batch of {checked:,} would not fit in memory. Lower it.")
        handle.load_libraries()
        return checked, timeout

    def form_for(
        self, handle: "Handle", count: Any, keys: Any, timeout: Timeout
    ) -> tuple[Form, Timeout]:
        """The form of a sample, once there is a schema, and what is left of the timeout."""
        if handle.form is None:
            handle.checked_batch_size(count)
            timeout = self.start(handle, timeout)
        assert handle.form
        form = handle.form if keys is None else handle.form.select(keys)
        form.check_readable()
        return form, timeout

    def sample(
        self,
        handle: "Handle",
        form: Form,
        count: Any,
        return_info: bool,
        timeout: Timeout,
        out: Any = None,
    ) -> Arrays:
        """The fields, then any info arrays."""
        if (
            type(count) is not int
            or not 0 < count <= form.largest_batch
            or not (self.reader and handle.loaded)
        ):
            count, timeout = self._prepare(handle, form, count, timeout)
        if handle.guard:
            handle.guard()
        reader = self.reader
        if count >= form.smallest_shared:
            reader.threads = _threads()
        wait = handle.read_timeout if timeout is DEFAULT else handle.read_wait(timeout)
        if self._plain and out is None:
            return self._gather(handle, reader, form, count, False, return_info, wait, None)

        leaves = None
        if out is not None:
            if self.direct and (handle.as_torch or handle.numpy):
                offer: Any = tuple(form.schema.structure.flatten(out, handle.tensordict) or ())
                if filled := self._gather(
                    handle, reader, form, count, False, return_info, wait, offer
                ):
                    if handle.as_torch:
                        handle.note_filled(offer)
                    return filled
            leaves = targets.checked(out, form.schema.paths, form.specs(count))
        if handle.options.prefetch:
            with self._switching:
                if (ahead := self._ahead) is None or (form.key, count) != self._ahead_of:
                    self._give_back()
                    self._ahead_of = form.key, count
                    ahead = self._ahead = self._prefetcher(handle, reader, form, count, False)
            results = self._take(handle, ahead, reader, form, count, False, wait)
            results = results if return_info else results[: form.field_count]
        else:
            results = self._draw(handle, reader, form, count, False, return_info, wait, leaves)
        if leaves is not None:
            targets.fill(leaves, results)
        return results

    def _gather(
        self,
        handle: "Handle",
        reader: Any,
        form: Form,
        count: int,
        one_pass: bool,
        info: bool,
        wait: float,
        out: Arrays | None,
    ) -> Arrays:
        """With `one_pass`, the arrays may be short, or the list empty."""
        beta = self.prioritized._beta if self.prioritized else 0.0
        as_torch, rewarder = handle.as_torch, self._rewarder
        places = rewarder.needs(form.places) if rewarder else form.places
        results = handle.table.sample(
            reader,
            places,
            count,
            beta,
            one_pass,
            not handle.lifts,
            info or rewarder is not None,
            as_torch,
            out if as_torch or handle.numpy else None,
            wait,
        )
        if one_pass and results and (filled := results.pop()) < count:
            results = [array[:filled] for array in results]
        if not as_torch:
            results = handle.on_host(results, places)
        if rewarder and results:
            rewarder.apply(results, places)
            return results[: form.field_count] + results[-len(form.info_keys) :] * info
        return results

    def _draw(
        self,
        handle: "Handle",
        reader: Any,
        form: Form,
        count: int,
        one_pass: bool,
        info: bool,
        wait: float,
        out: Arrays | None = None,
    ) -> Arrays:
        conveyor = self._conveyor
        if conveyor is None:
            return self._gather(handle, reader, form, count, one_pass, info, wait, out)
        staging = conveyor.staging(form.specs(count)) if conveyor.pins else None
        results = self._gather(handle, reader, form, count, one_pass, info, wait, staging)
        # With `out`, the fields go straight there.
        return conveyor.send(results, form.on_host if out is None else range(form.field_count))

    def _prefetcher(
        self, handle: "Handle", reader: Any, form: Form, count: int, one_pass: bool
    ) -> Prefetcher[_Drawn]:
        owner = weakref.ref(handle)

        def draw_now() -> _Drawn | None:
            state, alive = reader.state, owner()
            _, number, size, position = state[:4]
            # The next pass is of the rows that there will be by then.
            if alive is None or (not one_pass and size and position + count > size):
                return None
            try:
                with self._conveyor.aside() if self._conveyor else contextlib.nullcontext() as done:
                    results = self._draw(alive, reader, form, count, one_pass, True, 0.0)
                drawn = _Drawn(results, state, done)
            except BaseException as error:
                if isinstance(error, _NOT_NOW) and reader.state == state:
                    return None
                drawn = _Drawn([], state, failure=error)
            if reader.state[1] != number:
                reader.state = state
                return None
            return drawn

        return Prefetcher(draw_now, handle.options.prefetch)

    def _take(
        self,
        handle: "Handle",
        ahead: Prefetcher[_Drawn],
        reader: Any,
        form: Form,
        count: int,
        one_pass: bool,
        wait: float,
    ) -> Arrays:
        def draw() -> _Drawn:
            state = reader.state
            return _Drawn(self._draw(handle, reader, form, count, one_pass, True, wait), state)

        drawn = ahead.take(draw)
        self._before_taken = drawn.state_before
        if drawn.failure:
            raise drawn.failure
        if drawn.copied and self._conveyor:
            self._conveyor.receive(drawn.arrays, drawn.copied)
        return drawn.arrays

    def batches(self, handle: "Handle", count: int, keys: Any, return_info: bool) -> Iterator[Any]:
        sampler, (form, _) = handle.options.sampler, self.form_for(handle, count, keys, DEFAULT)
        if not isinstance(sampler, WithoutReplacement):
            while True:
                results = self.sample(handle, form, count, return_info, DEFAULT)
                yield form.assemble(results, return_info, count)
        self._prepare(handle, form, count, DEFAULT)
        # A pass of its own, which other loops and `sample` cannot cut short.
        reader = self._new_reader(handle, handle.wait_for_form(DEFAULT).schema)
        self.loops += 1
        reader.state, reader.threads = (0, _LOOP_PASSES + self.loops, 0, 0, 0), _threads()
        request, wait = (reader, form, count, True), handle.read_timeout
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
                results = draw()
                if not results or len(results[0]) < (count if sampler.drop_last else 1):
                    return
                yield form.assemble(results, return_info)


def _threads() -> int:
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else 1
