"""A resident table's calls that may wait for its device. Each first raises for earlier faults."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from rbclient._resident import records
from rbclient._resident.checks import not_varying
from rbclient._resident.ring import BROKEN, CUT, Ring
from rbserver.errors import (
    ArgumentError,
    Closed,
    Empty,
    NoSuchRow,
    ReplayError,
    SchemaError,
    StorageError,
)
from rbserver.table import _native, attachment, meters, system
from rbserver.table.header import Header
from rbserver.table.interface import Counter
from rbserver.table.plans import Arrays, Sampled
from rbserver.table.records import Chunk, Counters, Saved
from rbserver.table.schema import Schema

_NO_DATA = "Its floats were NaN and its row ids -1."
#: For each of the ring's `FAULTS`, with causes before their effects.
_ERRORS: dict[str, tuple[type[ReplayError], str]] = {
    "lossy": (
        SchemaError,
        "A write or an update had a value that its field's dtype cannot keep, and changed nothing. "
        "Convert the rows first, or declare a wider dtype in schema=.",
    ),
    "priority": (
        ArgumentError,
        "A call gave a priority that is negative or not finite, or whose mass overflows a float32, "
        "and changed nothing. Look for NaN, inf or a missing abs().",
    ),
    "target": (
        NoSuchRow,
        "An update was for a slot or row id that this table has never filled, and changed nothing. "
        "Pass the info that sample() returned. With bare slots, leave out padding.",
    ),
    "empty": (Empty, f"A sample found the table empty. {_NO_DATA} Write some rows first."),
    "starved": (
        Empty,
        "A sample could draw none of the table's rows: none starts a valid slice, all have "
        f"priority 0, or there are fewer than ranks. {_NO_DATA} Write more first, or give the "
        "Slice a `pad`.",
    ),
    "outdated": (
        StorageError,
        "A CUDA graph that was captured before a view with a Slice was made has changed the table, "
        f"so that view's sample failed. {_NO_DATA} Make views first, and capture again.",
    ),
}


class ResidentTable:
    """Implements what `rb[i]`, counters and snapshots need of `WholeTable`."""

    def __init__(self, header: Header, device: str) -> None:
        self.header, self.device = header, device
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self.lock = threading.RLock()
        self.clears = 0
        self._ring: Ring | None = Ring(header.capacity, header.priorities, device)
        self._schema: Schema | None = None
        self._why_closed = attachment.CLOSED
        self._written_unlinked = False  # For good: a captured graph may write so again.
        self._writer: threading.Thread | None = None  # Whose eager writes began the streams.
        self._exporter: records.Exporter | None = None
        system.watch_forks(self)

    def after_fork(self) -> None:
        self.lock, self._why_closed = threading.RLock(), attachment.FORKED
        self._inherited = self._ring  # Freeing a parent's CUDA memory is an error.
        self.close()

    def close(self) -> None:
        with self.lock:
            self._ring = self._exporter = None
            for handle in list(self.handles):
                handle.let_go()

    def ring(self) -> Ring:
        if self._ring is None:
            raise Closed(self._why_closed)
        return self._ring

    def schema(self) -> Schema | None:
        self.ring()
        return self._schema

    def checked_schema(self, schema: Schema) -> Schema:
        for path in (*schema.varying, *schema.heaped):
            raise not_varying(path)
        return schema

    def fix_schema(self, schema: Schema) -> Schema:
        with self.lock:
            if self._schema is None:
                self.ring().allocate(self.checked_schema(schema))
                self._schema = schema
                for handle in list(self.handles):  # A write must find each one's index in place.
                    with contextlib.suppress(ArgumentError):  # Its own sample will say so.
                        handle.find_form()
                        handle.reader.check(handle)
            return self._schema

    def check_envs(self, envs: int | None) -> None:
        """Of a write: 0 if it has no layout, and None if it has no rows."""
        known, capacity = self.ring().envs, self.header.capacity
        if envs and known not in (0, envs) and not self.ring().envs_guessed:
            raise ArgumentError(
                f"This resident table holds steps of {known:,} envs, and the write has {envs:,}. "
                "Write every env on each step, or keep these rows in a second table and use a Mix."
            )
        if envs and envs > capacity:
            raise ArgumentError(
                f"One step of {envs:,} envs does not fit in a capacity of {capacity:,}. Raise it: "
                "it counts rows, not steps."
            )

    def note_envs(self, envs: int | None) -> None:
        ring = self.ring()
        if envs == 0:
            ring.unlinked = self._written_unlinked = True
        elif envs == ring.envs:
            ring.envs_guessed = False
        elif envs:
            if ring.envs:
                ring.end_streams(~ring.fresh, BROKEN)
            ring.fix_envs(envs)

    def check_writer(self) -> None:
        if self._writer not in (None, threading.current_thread()):
            raise ArgumentError(
                "A resident table has one set of streams, and another thread is writing them. "
                "Write from one thread, or call new_stream() as this one takes over."
            )

    def note_writer(self) -> None:
        self._writer = threading.current_thread()

    def cut_streams(self, env_ids: Any) -> None:
        """The ids are a tensor. One that names no env is passed over."""
        ring = self.ring()
        if env_ids is None:
            self._writer = None
        if ring.envs:
            chosen = torch.ones_like(ring.fresh)
            if env_ids is not None:
                chosen = (ring.arange(ring.envs)[:, None] == env_ids.reshape(-1)).any(1)
            ring.end_streams(chosen, CUT)
            ring.fresh.logical_or_(chosen)
            ring.edits.add_(1)
            for index in ring.indexes:
                index.after_write(ring, ring.envs, 1)

    def check(self) -> Ring:
        """The ring, whose values may now be read."""
        with self.lock:
            ring = self.ring()
            if self.device == "meta":
                raise ArgumentError(
                    'This call reads values, which device="meta" does not have. Use a real device.'
                )
            sound = torch.stack([ring.sound[fault] for fault in _ERRORS]).tolist()
            found = [fault for fault, holds in zip(_ERRORS, sound, strict=True) if not holds]
            if not found:
                return ring
            for fault in found:
                ring.sound[fault].fill_(True)
            for index in ring.indexes if "outdated" in found else ():
                index.rebuild(ring)
            if "empty" in found and "starved" in found:
                found.remove("starved")
            raise _ERRORS[found[0]][0](" ".join(_ERRORS[fault][1] for fault in found))

    def counter(self, name: Counter) -> int:
        with self.lock:
            return int(self.check().counter(name))

    def shards(self) -> list["ResidentTable"]:
        return [self]

    def read(self, slots: Any, as_torch: bool) -> Arrays:
        ring = self.ring()
        sources = torch.from_numpy(slots).to(self.device)
        return [ring.read(place, sources) for place in range(len(ring.columns))]

    def latest(self, newer_than: int, as_torch: bool) -> _native.Sampled | None:
        newest = self.counter("cursor") - 1
        if newest <= newer_than or not self.counter("length"):
            return None
        info = {"index": np.array(newest % self.header.capacity), "row_id": np.array(newest)}
        return Sampled(self.read(info["index"], True), info, 1)

    def removed_slots(self) -> bytes:
        return b""

    def flush(self, timeout: float) -> None:
        self.check()

    def finish(self) -> None:
        self.ring().finished = True

    def empty(self, at_least: int = 0) -> None:
        """Ids never go back, and the next one's slot is 0."""
        ring, capacity = self.ring(), self.header.capacity
        floor = (ring.cursor.clamp(min=at_least) + capacity - 1) // capacity * capacity
        ring.skipped.add_(floor - ring.cursor)
        ring.cursor.copy_(ring.floor.copy_(floor))
        ring.largest.fill_(-1)
        if ring.masses:
            ring.masses.clear()
        ring.finished, ring.unlinked = False, self._written_unlinked
        self.clears += 1

    def clear(self) -> None:
        with self.lock:
            self.empty()
            for index in self.ring().indexes:
                index.clear(self.ring())

    def meters(self) -> meters.Figures:
        """Before any call, it does not wait."""
        ring, names = self.ring(), ("write_count", "sample_count", "stale_updates")
        is_new = self._schema is None or self.device == "meta"
        counts = {name: 0 if is_new else int(ring.counter(name)) for name in (*names, "length")}
        held = [*ring.columns, ring.marks] if self._schema else []
        for tree in filter(None, (ring.masses, *(index.tree for index in ring.indexes))):
            held += [*tree.sums, *tree.minima]
        return {
            **dict.fromkeys(("dropped", "aged_rows"), 0),
            **dict.fromkeys(("writers_blocked_s", "samplers_blocked_s", "age_sum"), 0.0),
            "time": time.time(),
            "kind": self.header.kind,
            "capacity": self.header.capacity,
            "rows": counts.pop("length"),
            "bytes": sum(math.prod(own.shape) * own.element_size() for own in held),
            "finished": ring.finished,
            "clients": [],
            **counts,
        }

    def counters(self) -> Counters:
        return records.counters_of(self.check())

    def export_slots(self, first: int, count: int, out: memoryview, arena: object) -> int:
        if first == 0 or self._exporter is None:
            self._exporter = records.Exporter(self.ring())
        self._exporter.fill(first, count, out)
        if first + count >= self._exporter.length:
            self._exporter = None
        return count

    def restore(self, saved: Saved, chunks: Callable[[], Iterable[Chunk]]) -> _native.Translation:
        ring = self.check()
        if saved.schema:
            self.fix_schema(saved.schema).require_same(saved.schema, "the snapshot")
        load = records.Load(ring, saved, lambda: (own for own, _ in chunks()))
        self.empty(saved.counters.floor)
        self._writer = None
        try:
            return load.fill(self._schema)
        finally:
            for index in ring.indexes:
                index.rebuild(ring)

    def streams(self) -> _native.Streams:
        return records.streams_of(self.ring())

    def replace_streams(self, streams: _native.Streams) -> None:
        records.resume_streams(self.ring(), streams)
