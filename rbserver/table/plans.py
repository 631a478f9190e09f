"""How a handle writes and reads a table, as plain data that any kind of table can act on."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rbserver.errors import WaitTimeout
from rbserver.table import _native
from rbserver.table.fields import Field
from rbserver.table.info import LABELS, Info
from rbserver.table.samplers.base import Picker
from rbserver.table.schema import Schema
from rbserver.table.windows.base import WindowPlan

Arrays: TypeAlias = list[Any]
Places: TypeAlias = tuple[int, ...]  # Of fields, in the schema.
Sampled, Written = _native.Sampled, _native.Written


@dataclass(slots=True)
class WritePlan:
    axes: tuple[bool, bool]  # Whether the leaves lead with an env axis, and then a step axis.
    linked: bool  # Whether the rows continue the calling thread's streams.
    raw_bits: (
        bool  # Whether all is checked, and unsigned integers stand for types that NumPy lacks.
    )
    as_torch: bool = False  # Of the results, which are otherwise NumPy's.
    unthrottled: Sized = ()  # While it has an item, flow control does not apply.


@dataclass(slots=True)
class ReadPlan:
    schema: Schema
    sampler: Picker
    window: WindowPlan
    seed: int
    one_pass: bool = False  # Whether a batch stops short when its pass ends.
    as_torch: bool = False
    unthrottled: Sized = ()
    output: Schema = field(init=False)  # Whose places a sample names.

    def __post_init__(self) -> None:
        self.output = self.window.output(self.schema)

    def info(self) -> tuple[Info, ...]:
        return info_of(self.sampler, self.window)

    def fields(self, places: Places | None) -> Sequence[Field]:
        """What each draw has of the fields at `places`, or of all."""
        wanted = self.output.fields_at(places)
        return [Field((*self.window.shape, *own.shape), own.dtype) for own in wanted]

    def origins(self, places: Places | None) -> Places:
        """The places in the table's schema that the fields at `places`, or all, are copies of."""
        every = (*range(len(self.schema.fields)), *self.window.aliases)
        return every if places is None else tuple(every[place] for place in places)

    def results(self, places: Places | None, want_info: bool) -> list[Field]:
        """The fields and then any info, as a message has them."""
        shape, info = self.window.shape, self.info() if want_info else ()
        return [*self.fields(places), *(Field(own.shape(shape), own.dtype) for own in info)]


def info_of(sampler: Picker, window: WindowPlan) -> tuple[Info, ...]:
    return (*LABELS, *sampler.added_info, *window.added_info)


def named(arrays: Arrays, names: Sequence[str], rows: int) -> _native.Sampled:
    """From fields and then info."""
    if not names:
        return Sampled(arrays, {}, rows)
    first = len(arrays) - len(names)
    return Sampled(arrays[:first], dict(zip(names, arrays[first:], strict=True)), rows)


@contextlib.contextmanager
def turn(lock: "threading.Lock", timeout: float) -> Iterator[float]:
    """Threads take turns at a pass, and wait 2 s for one at least. Yields the timeout's rest."""
    began = time.monotonic()
    if not lock.acquire(timeout=min(max(timeout, 2.0), threading.TIMEOUT_MAX)):
        raise WaitTimeout(f"Another thread's sample is still waiting after {timeout:g} s.")
    try:
        yield max(timeout - (time.monotonic() - began), 0.0)
    finally:
        lock.release()
