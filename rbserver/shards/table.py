"""A table whose rows are spread over several servers."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from rbserver.errors import ArgumentError, NoSuchRow, Unreachable, WaitTimeout
from rbserver.shards.levelling import Leveller
from rbserver.shards.members import LOSSES, PATIENCE_S, Locator, Members, Shard, Share
from rbserver.shards.sampling import Draw, Request, ShardReader
from rbserver.table import _native, kernel_errors, masses, meters, system
from rbserver.table.coder import Coder, each
from rbserver.table.dtypes import DTYPES, as_tensor
from rbserver.table.fields import Field
from rbserver.table.filters import Where
from rbserver.table.header import Header
from rbserver.table.interface import Counter, WholeTable
from rbserver.table.plans import Arrays, Places, ReadPlan, WritePlan, Written, named
from rbserver.table.schema import Schema
from rbserver.wire.threads import interruption

T = TypeVar("T")

_PAUSE_S = 0.02


class ShardedTable:
    """Implements `Table`. With `local`, it reads only the shards on this machine.

    `timeout` is for the calls that have none of their own.
    """

    def __init__(
        self,
        locators: Sequence[Locator],
        table: str | None,
        *,
        local: bool,
        pipeline: bool,
        connect_s: float,
        timeout: float,
    ) -> None:
        self._members = Members(locators, table, pipeline, connect_s)
        self._local, self._pipeline, self._timeout = local, pipeline, timeout
        self._strays = 0  # Updates for rows whose table is lost or gone.
        self.name = str(self._members.name)
        self.after_fork()
        system.watch_forks(self)
        if not self._readable():
            self._members.close()
            raise ArgumentError(
                "local=True needs a shard on this machine whose files this user can open, and none "
                "has answered. Start one here, or leave out local."
            )

    def after_fork(self) -> None:
        self._homes: list[int] = []  # The shards, in the order that this process prefers.
        self._thread = threading.local()
        self._unflushed: dict[tuple[int, int], Shard] = {}
        levels = self._members.count > 1 and self.header.priorities
        self._leveller = Leveller(self._members, self._unflushed) if levels else None

    @property
    def header(self) -> Header:
        return self._members.header

    def shards(self) -> list[WholeTable | None]:
        self._drain(self._timeout)
        self._members.call(self._members.reachable(), lambda shard: shard.table.counter("length"))
        if self._leveller:  # The caller may clear or load them.
            self._leveller.forget()
        return [shard.table if shard else None for shard in self._members.shards]

    def _readable(self) -> list[Shard]:
        return [shard for shard in self._members.reachable() if shard.near or not self._local]

    def _on_any(
        self, call: Callable[[Shard], T], shards: Callable[[], list[Shard]] | None = None
    ) -> list[T]:
        """The results of the shards that can be reached, once there is one."""
        self._drain(self._timeout)
        deadline = time.monotonic() + self._timeout
        while not (results := self._members.call((shards or self._members.reachable)(), call)):
            _pause(deadline, self._timeout)
        return list(results.values())

    def schema(self) -> Schema | None:
        self._members.check_open()
        return self._members.schema or self._members.fix_schema(None)

    def fix_schema(self, schema: Schema) -> Schema:
        deadline = time.monotonic() + self._timeout
        while (fixed := self._members.fix_schema(schema)) is None:
            _pause(deadline, self._timeout)
        return fixed

    def check_write(self, schema: Schema, rows: int) -> None:
        if home := self._home():
            home.table.check_write(schema, rows)

    def wait_for_schema(self, timeout: float) -> Schema:
        deadline = time.monotonic() + timeout
        while (schema := self.schema()) is None:
            try:  # Which raises if the run is over.
                self._members.call(
                    self._members.reachable(), lambda shard: shard.table.wait_for_schema(0)
                )
            except WaitTimeout:
                if time.monotonic() >= deadline:
                    raise
            _pause(deadline + _PAUSE_S, timeout)
        return schema

    def _home(self) -> Shard | None:
        """A shard on this machine comes first, and then the one that had the fewest writers."""
        shards = self._members.reachable()
        if not self._homes:
            readings = self._members.call(shards, lambda shard: shard.table.meters())
            writers = {
                n: sum(c["write_count"] > 0 for c in r["clients"]) for n, r in readings.items()
            }
            chance = random.SystemRandom()
            self._homes = sorted(
                range(self._members.count), key=lambda n: (writers.get(n, 0), chance.random())
            )
            shards = self._members.reachable()
        return min(shards, key=lambda s: (not s.near, self._homes.index(s.number)), default=None)

    def write(
        self, plan: WritePlan, leaves: Arrays, env_ids: Any, priority: Any, ids: bool, wait: float
    ) -> _native.Written | None:
        timeout, deadline = wait, time.monotonic() + wait
        own = WritePlan(plan.axes, plan.linked, plan.raw_bits, False, plan.unthrottled)
        request = own, leaves, env_ids, priority, ids
        while True:
            if (home := self._home()) is None:
                _pause(deadline, timeout)
                continue
            left = max(deadline - time.monotonic(), 0.0)
            try:
                if self._leveller:
                    self._leveller.before_write()
                self._move_to(home)
                labels = home.table.write(*request, min(left, PATIENCE_S))
            except LOSSES as why:
                self._members.lose(home, why)
            except WaitTimeout as error:
                if left <= PATIENCE_S:
                    raise type(error)(f"After {timeout:g} s in all: {error}") from None
            else:
                break
        if labels is None:
            return None
        if self._pipeline and not home.near:
            self._unflushed[home.number, home.attachment] = home
        if self._leveller and priority is not None:
            self._leveller.after_write(home, priority)
        if self._pipeline:
            return Written(None, None)
        slots = np.asarray(labels.slots * self._members.count + home.number)
        turned_away = slots < 0 if home.table.header.keep else None
        if turned_away is not None:
            slots[turned_away] = -1
        if not ids:
            return Written(_delivered([slots], (), plan.as_torch)[0], None)
        row_ids = np.asarray(self._members.row_ids(self._members.origin(home), labels.row_ids))
        if turned_away is not None:
            row_ids[turned_away] = -1
        return Written(*_delivered([slots, row_ids], (), plan.as_torch))

    def _move_to(self, home: Shard) -> None:
        """Streams end where their writer leaves, or they would jump the steps written elsewhere."""
        was = getattr(self._thread, "home", None)
        if was is not home:
            if was and self._members.holds(was):
                with self._members.watching(was):
                    was.table.cut_streams(None)
            self._thread.home = home

    def cut_streams(self, env_ids: Any) -> None:
        self._drain(self._timeout)
        home = getattr(self._thread, "home", None)
        if home and self._members.holds(home):
            with self._members.watching(home):
                home.table.cut_streams(env_ids)

    def _drain(self, timeout: float) -> None:
        """Wait for pipelined writes, for longer than a shard's next call would by itself."""
        self._members.check_open()
        deadline = time.monotonic() + timeout
        for key, shard in list(self._unflushed.items()):
            while key in self._unflushed and self._members.holds(shard):
                left = max(deadline - time.monotonic(), 0.0)
                try:
                    shard.table.flush(min(left, PATIENCE_S))
                    self._unflushed.pop(key, None)
                except LOSSES as why:
                    self._members.lose(shard, why)
                except WaitTimeout:
                    if left <= PATIENCE_S:
                        raise

    def flush(self, timeout: float) -> None:
        self._drain(timeout)
        for key, shard in list(self._unflushed.items()):
            if not self._members.holds(shard):
                self._unflushed.pop(key, None)
                raise Unreachable(
                    f"Shard {shard.number} was lost before it confirmed its last pipelined writes, "
                    "which may or may not be stored. Later writes went to another."
                )

    def reader(self, plan: ReadPlan) -> ShardReader:
        return ShardReader(plan, self._members.count, self.header.heap_encodings(plan.schema))

    def sample(
        self,
        reader: ShardReader,
        places: Places | None,
        count: int,
        info: bool,
        out: Any,
        wait: float,
        where: Where | None = None,
    ) -> _native.Sampled:
        request = Request(places, count, info, wait, where)
        return Draw(self._members, self._readable, reader, request).run()

    def _decoded(self, fields: Arrays, places: Places | None = None) -> Arrays:
        schema = self._members.schema
        assert schema
        coder = Coder.of(schema.fields_at(places), self.header.heap_encodings(schema), places)
        return coder.decode(fields, False)

    def _look_up(
        self, targets: Any, by_slot: bool, call: Callable[[Shard, Any], Arrays], into: Arrays
    ) -> None:
        """Fills the places of the rows whose shards answer."""
        self._drain(self._timeout)
        shards, shares = self._shares_of(targets.reshape(-1), by_slot)
        parts = self._members.call(shards, lambda shard: call(shard, shares[shard.number].targets))
        for number, part in parts.items():
            for column, own in zip(into, part, strict=True):
                column.reshape(targets.size, *own.shape[1:])[shares[number].places] = own

    def get(self, row_ids: Any, places: Places | None, as_torch: bool) -> _native.Sampled:
        def get(shard: Shard, ids: Any) -> Arrays:
            found = shard.table.get(ids, places, False)
            return [*self._decoded(found.fields, places), found.info["valid"]]

        assert self._members.schema
        fields = [*self._members.schema.fields_at(places), Field((), "bool")]
        columns = [np.zeros(row_ids.shape + f.shape, DTYPES[f.dtype].numpy_type) for f in fields]
        self._look_up(row_ids, False, get, columns)
        return named(
            _delivered(columns, [f.dtype for f in fields], as_torch), ["valid"], row_ids.size
        )

    def masses(self, targets: Any, by_slot: bool) -> Any:
        found = np.full(targets.shape, np.nan, np.float32)
        self._look_up(
            targets, by_slot, lambda shard, own: [shard.table.masses(own, by_slot)], [found]
        )
        return found

    def read(self, slots: Any, as_torch: bool) -> Arrays:
        schema, (own, numbers) = (
            self._members.schema,
            divmod(slots.reshape(-1), self._members.count),
        )
        assert schema
        asked = [shard for shard in self._members.reachable() if (numbers == shard.number).any()]
        parts = self._members.call(
            asked,
            lambda shard: self._decoded(shard.table.read(own[numbers == shard.number], False)),
        )
        for number in set(numbers.tolist()) - set(parts):
            raise kernel_errors.lost_shard(number)
        columns = []
        for place, field in enumerate(schema.fields):
            column = np.empty((len(own), *field.shape), DTYPES[field.dtype].numpy_type)
            for number, part in parts.items():
                column[numbers == number] = part[place]
            columns.append(column.reshape(slots.shape + field.shape))
        return _delivered(columns, [field.dtype for field in schema.fields], as_torch)

    def latest(self, newer_than: int, as_torch: bool) -> _native.Sampled | None:
        if self._members.count == 1:
            return self._latest_of_one(newer_than, as_torch)
        raise ArgumentError(
            "Shards do not know whose row is the newest, so there is no latest(). Keep weights in "
            "one server's table, and connect to that."
        )

    def _latest_of_one(self, newer_than: int, as_torch: bool) -> _native.Sampled | None:
        """An id from a table that is gone is older than any. While it is lost, nothing is newer."""

        def latest(shard: Shard) -> Arrays | None:
            seen = self._members.shares([shard], np.array([newer_than]), False).get(0)
            row = shard.table.latest(int(seen.targets[0]) if seen else -1, False)
            if row is None:
                return None
            return [
                *self._decoded(row.fields),
                row.info["index"],
                np.asarray(self._members.row_ids(self._members.origin(shard), row.info["row_id"])),
            ]

        row, schema = (
            self._members.call(self._members.reachable(), latest).get(0),
            self._members.schema,
        )
        assert schema
        dtypes = [field.dtype for field in schema.fields]
        return named(_delivered(row, dtypes, as_torch), ["index", "row_id"], 1) if row else None

    def _shares_of(self, targets: Any, by_slot: bool) -> tuple[list[Shard], dict[int, Share]]:
        """With the shards to ask."""
        shares = self._members.shares(shards := self._members.reachable(), targets, by_slot)
        return [shard for shard in shards if shard.number in shares], shares

    def _route(self, targets: Any, by_slot: bool, call: Callable[[Shard, Any, Any], bool]) -> bool:
        """Calls with each shard, which of `targets` are its own, and what it calls them."""
        if (targets < (0 if by_slot else -1)).any():
            raise NoSuchRow(
                "An update is for a negative slot or row id. Pass the info that sample() returned."
            )
        self._drain(self._timeout)
        asked, shares = self._shares_of(targets, by_slot)
        taken = self._members.call(asked, lambda shard: call(shard, *shares[shard.number]))
        delivered = sum(len(shares[number].targets) for number in taken)
        self._strays += int((targets >= 0).sum()) - delivered
        return all(taken.values())

    def update_priority(self, targets: Any, by_slot: bool, priority: Any) -> bool:
        kept = self.header.priorities
        if not (kept and masses.are_converted(targets, priority)):
            return False
        masses.check(priority, kept)  # Or one shard might take what another refuses.
        priority = priority.reshape(-1)
        taken = self._route(
            targets.reshape(-1),
            by_slot,
            lambda shard, own, ids: shard.table.update_priority(ids, by_slot, priority[own]),
        )
        if self._leveller:
            self._leveller.after_update(priority)
        return taken

    def update(
        self, targets: Any, by_slot: bool, places: Places, leaves: Arrays, raw_bits: bool
    ) -> bool:
        def update(shard: Shard, own: Any, ids: Any) -> bool:
            def share(array: Any) -> Any:
                return array.reshape(targets.size, *array.shape[targets.ndim :])[own]

            rows = [each(leaf, share) for leaf in leaves]
            return shard.table.update(ids, by_slot, places, rows, True)

        return raw_bits and self._route(targets.reshape(-1), by_slot, update)

    def remove(self, targets: Any, by_slot: bool, where: Where | None) -> int:
        self.flush(self._timeout)
        if None in self.shards():
            raise Unreachable("A shard is lost, and would keep its rows. Remove once it answers.")
        asked, shares = (
            self._shares_of(targets.reshape(-1), by_slot)
            if where is None
            else (self._members.reachable(), {})
        )
        counts = self._members.call(
            asked,
            lambda shard: shard.table.remove(
                None if where else shares[shard.number].targets, by_slot, where
            ),
        )
        if len(counts) < len(asked):
            raise Unreachable("A shard was lost while the others removed rows. Remove again.")
        return sum(counts.values())

    def counter(self, name: Counter) -> int:
        shards = self._readable if name in ("length", "extent") else None
        total = sum(self._on_any(lambda shard: shard.table.counter(name), shards))
        return total + self._strays * (name == "stale_updates")

    def clear(self) -> None:
        self.flush(self._timeout)
        if None in self.shards():
            raise Unreachable(
                "A shard is lost, and would bring its rows back. Clear once it answers."
            )
        cleared = self._members.call(self._members.reachable(), lambda shard: shard.table.clear())
        if len(cleared) < self._members.count:
            raise Unreachable("A shard was lost while the others were cleared. Clear again.")

    def finish(self) -> None:
        self.flush(self._timeout)
        if len(self._on_any(lambda shard: shard.table.finish())) < self._members.count:
            raise Unreachable(
                "The shards that answer are finished, but one is lost. Finish again once it is "
                "back."
            )

    def meters(self) -> meters.Figures:
        return meters.combined(
            dict(self._on_any(lambda shard: (shard.number, shard.table.meters())))
        )

    def shortage(self) -> int | None:
        home = getattr(self._thread, "home", None)
        return self.counter("length") if home and home.table.shortage() is not None else None

    def close(self) -> None:
        try:
            if not (self._members.closed or interruption()):  # Then each shard warns for itself.
                self._members.await_retractions()
                self.flush(self._timeout)
        finally:
            self._members.close()


def _pause(deadline: float, timeout: float) -> None:
    if (left := deadline - time.monotonic()) <= 0:
        raise kernel_errors.no_shard(timeout)
    time.sleep(min(left, _PAUSE_S))


def _delivered(results: Arrays, dtypes: Sequence[str], as_torch: bool) -> Arrays:
    """`dtypes` are those of the fields, which come first."""
    if not as_torch:
        return results
    return [as_tensor(bits, dtype) for bits, dtype in zip_longest(results, dtypes)]
