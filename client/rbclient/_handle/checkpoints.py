"""Saving a buffer: its table as a snapshot, or its table and the handle's state as a state_dict."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rbclient._handle.handle import Handle
from rbclient._rows import arrays
from rbserver import values
from rbserver.errors import FormatError
from rbserver.snapshots import sharded, transfer
from rbserver.snapshots.format import Reader
from rbserver.table import _native
from rbserver.values import as_path

VERSION = 1
_WORD = 2**64 - 1


def dumps(handle: Handle, path: object, metadata: object) -> None:
    with handle.exclusively():
        sharded.save(handle.table, as_path("A snapshot's path", path), metadata)


def loads(handle: Handle, path: object) -> Any:
    with _loading(handle) as approve:
        return sharded.load(handle.table, as_path("A snapshot's path", path), approve)


def read(handle: Handle, reader: Reader) -> _native.Translation:
    with _loading(handle) as approve:
        approve(reader)
        return transfer.read(sharded.whole(handle.table, "A TorchRL checkpoint"), reader)


@contextlib.contextmanager
def _loading(handle: Handle) -> Iterator[Callable[[Reader], None]]:
    """Yields the check that the handle's window can read a snapshot's rows."""

    def approve(reader: Reader) -> None:
        if reader.schema and handle.options.window:
            handle.options.window.plan_for(reader.schema)

    handle.reader.pause()
    with handle.exclusively():
        yield approve
    handle.reader.drop_prefetched()
    handle.find_form()
    if handle.coders:
        handle.writer.warn_if_short(handle)


class _InPlace(io.RawIOBase):
    """Reads bytes where they lie; BytesIO would copy the whole table first."""

    def __init__(self, source: Any) -> None:
        self._bytes = memoryview(source).cast("B")
        self._at = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + (len(self._bytes) if whence == io.SEEK_END else 0)
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        part = self._bytes[self._at :][: len(buffer)]
        memoryview(buffer)[: len(part)] = part
        self._at += len(part)
        return len(part)


def state_dict(handle: Handle) -> dict[str, Any]:
    """Only one array and plain values, so that `torch.load(weights_only=True)` takes it."""
    whole = sharded.whole(handle.table, "state_dict()")
    position, stream = handle.reader.position(), io.BytesIO()
    with handle.exclusively():
        transfer.write(whole, stream, None)
        streams = whole.streams()
    table = np.frombuffer(stream.getbuffer(), np.uint8)
    sampler = handle.picker
    return {
        "version": VERSION,
        "table": table if handle.numpy else arrays.to_tensor(table),
        "seed": handle.reader.seed,
        "position": list(position),
        "loops": handle.reader.loops,
        "mixed": handle.reader.mixed,
        "beta": sampler._beta if sampler.has_beta else None,
        "streams": sorted(tail for tail in streams.tails if tail[1] >= 0),
        "envs": streams.unnamed_envs,
    }


def load_state_dict(handle: Handle, state: Mapping[str, Any]) -> None:
    whole = sharded.whole(handle.table, "load_state_dict()")
    try:
        if state["version"] != VERSION:
            raise ValueError(f"its version is {values.show(state['version'])}; upgrade rbserver")
        table = state["table"]
        stream: Any = _InPlace(arrays.tensor_bits(table) if arrays.is_tensor(table) else table)
        seed = values.whole("seed", state["seed"], 0, _WORD)
        envs, loops = (values.whole(key, state[key]) for key in ("envs", "loops"))
        mixed = values.whole("mixed", state.get("mixed", 0))
        *counts, pass_floor = state["position"]
        calls, number, size, position = (values.whole("position", n) for n in counts)
        pass_floor = values.whole("position", pass_floor, -1)  # -1: a load ended that pass.
        beta = None if state["beta"] is None else values.real("beta", state["beta"])
        tails = [
            (
                values.whole("env", env, -(2**63), 2**63 - 1),
                *(values.whole("streams", n, -1) for n in (a, b, c)),
            )
            for env, a, b, c in state["streams"]
        ]
    except (LookupError, TypeError, ValueError, BufferError) as error:
        raise FormatError(
            f"This is not a ReplayBuffer's state_dict ({values.show(error)}). Pass what "
            "state_dict() returned."
        ) from None

    reader = Reader(stream, "The state_dict's table")
    translation = read(handle, reader)
    # A pass is tied to the floor that it began at, and loading may have moved that.
    same_rows = pass_floor == reader.counters.floor and size <= handle.table.counter("extent")
    floor = whole.counters().floor if same_rows and not whole.header.keep else -1
    if handle.picker.goes_by_age and handle.picker.keeps_position:  # Its position is an id's.
        position = max(translation.next_id(min(pass_floor + position, 2**62)) - floor, 0)
    handle.reader.restart(seed, (calls, number, size, position, floor))
    handle.reader.loops, handle.reader.mixed = loops, mixed
    if beta is not None:
        handle.picker._set_beta(beta)
    streams = _native.Streams()
    streams.unnamed_envs = envs
    streams.tails = [[env, id_, step, translation.new_id(row)] for env, id_, step, row in tails]
    whole.replace_streams(streams)
