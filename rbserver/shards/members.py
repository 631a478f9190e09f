"""Reaching the shards of a table, noticing when one is lost, and taking it back."""

import abc
import contextlib
import threading
import time
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rbserver.errors import (
    ArgumentError,
    Closed,
    ReplayError,
    SchemaError,
    StorageError,
    Unreachable,
    WaitTimeout,
)
from rbserver.shards.doubts import Doubts
from rbserver.table import system
from rbserver.table.attachment import CLOSED
from rbserver.table.header import Header
from rbserver.table.interface import WholeTable
from rbserver.table.mapped import MappedTable
from rbserver.table.schema import Schema
from rbserver.table.stores import FileStore
from rbserver.wire import keys, leaving
from rbserver.wire.address import Address, Endpoint
from rbserver.wire.attach import attach
from rbserver.wire.remote import RemoteTable

T = TypeVar("T")

MAX_SHARDS = 100  # Calls to them nest, a few frames each.
PATIENCE_S = 0.5  # For a shard that refuses connections. A silent one gets the link's grace.
LOSSES = (Unreachable, Closed)
_PASSING = (WaitTimeout, *LOSSES)
_STRAGGLERS_S = 3.0  # At connect, once one shard has answered.
_RETRY_S = 0.25
_ID_BITS = 44


class Locator(abc.ABC):
    @abc.abstractmethod
    def attach(self, table: str | None, pipeline: bool) -> tuple[WholeTable, str]:
        """The shard and its table's name. Raises `WaitTimeout` soon if nobody answers."""


@dataclass(frozen=True, repr=False)
class At(Locator):
    """A shard at a fixed address. One whose server is on this machine is mapped."""

    address: Address | Endpoint
    key: str | keys.ClientKey | None

    def attach(self, table: str | None, pipeline: bool) -> tuple[WholeTable, str]:
        found, name = attach(self.address, table, self.key, pipeline, PATIENCE_S, PATIENCE_S)
        if isinstance(found, RemoteTable) and (folder := found.local_folder()):
            with contextlib.suppress(ReplayError):  # It may be another user's, or a container's.
                store = FileStore(folder)
                if store.identity() == found.identity():
                    mapped = MappedTable(store, served=True)
                    found.close()
                    return mapped, name
        return found, name

    def __repr__(self) -> str:
        return repr(str(self.address))


class Shard(NamedTuple):
    """One attachment to one shard. Row ids carry its `tag`, since a new table reuses ids."""

    number: int
    table: WholeTable
    tag: int
    attachment: int  # Counts from 1.

    @property
    def near(self) -> bool:
        return isinstance(self.table, MappedTable)


class Share(NamedTuple):
    places: Any  # Among the targets.
    targets: Any  # As its shard calls them.


class Members:
    """Constructing one waits for the shards. Any thread may call any method."""

    def __init__(
        self, locators: Sequence[Locator], table: str | None, pipeline: bool, connect_s: float
    ) -> None:
        self.count = len(locators)
        self.name = table
        self.schema: Schema | None = None
        self._first_schema: Schema | None = None  # That any shard had; `schema` is what all have.
        self.shards: list[Shard | None] = [None] * self.count
        self.closed = False
        self.admissions = 0
        self._keeps = False
        self._doubts = Doubts(self.count)
        self._locators, self._pipeline = locators, pipeline
        self._tags = (1 << 62 - _ID_BITS) // self.count
        self._earlier: dict[int, tuple[bytes, int, int]] = {}  # Identity, tag and attachment.
        self._headers: dict[int, Header] = {}
        self._problems: dict[int, Exception] = {}
        self._missed: set[int] = set()  # Lost, and warned of.
        self.after_fork()
        system.watch_forks(self)
        leaving.leavers.add(self)
        try:
            self._await_first(connect_s)
        except BaseException:
            self.close()
            raise

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._seekers: dict[int, threading.Thread] = {}

    def _await_first(self, timeout: float) -> None:
        deadline, any_up = time.monotonic() + timeout, False
        self._seek_missing()
        while not all(self.shards):
            for problem in list(self._problems.values()):
                if not isinstance(problem, _PASSING):
                    raise problem
            if any(self.shards) and not any_up:
                deadline, any_up = min(deadline, time.monotonic() + _STRAGGLERS_S), True
            tried = all(shard or n in self._problems for n, shard in enumerate(self.shards))
            if tried and time.monotonic() >= deadline:
                if not any(self.shards):
                    raise WaitTimeout(
                        f"No shard answered within {timeout:g} s. {self._problems[0]}"
                    )
                break
            time.sleep(0.002)
        for number, problem in list(self._problems.items()):
            self._warn(number, problem)

    def _seek_missing(self) -> None:
        with self._lock:
            for number in range(self.count):
                seeker = self._seekers.get(number)
                if not (self._is_settled(number) or (seeker and seeker.is_alive())):
                    self._seekers[number] = seeker = threading.Thread(
                        target=_seek,
                        args=(weakref.ref(self), number),
                        name="rbclient-shard",
                        daemon=True,
                    )
                    seeker.start()

    def _is_settled(self, number: int) -> bool:
        return self.closed or bool(self.shards[number] and not self._doubts.about(number))

    def _try_once(self, number: int) -> None:
        table = None
        try:
            if shard := self.shards[number]:  # It came back before some thread's write had failed.
                with self.watching(shard):
                    self._doubts.settle(number, shard.table)
            else:
                table, name = self._locators[number].attach(self.name, self._pipeline)
                self._doubts.settle(number, table)
                self._admit(number, table, name)
        except Exception as problem:
            earlier = self._problems.get(number)
            self._problems[number] = problem.with_traceback(None)
            if table:
                _let_go(table)
            is_news = type(earlier) is not type(problem)
            if number in self._missed and is_news and not isinstance(problem, _PASSING):
                warnings.warn(
                    f"Shard {number} is back, but cannot be used. {problem}", stacklevel=1
                )

    def _admit(self, number: int, table: WholeTable, name: str) -> None:
        header, identity, place = table.header, table.identity(), self._locators[number]
        if header.on_full:
            raise ArgumentError(
                "A queue has one order, so it cannot be sharded. Connect to one server."
            )
        schema = table.fix_schema(self.schema) if self.schema else table.schema()
        with self._lock:
            for other, known in self._headers.items():
                if (known.priorities, known.frames, known.keep) != (
                    header.priorities,
                    header.frames,
                    header.keep,
                ):
                    raise ArgumentError(
                        f"The shards {self._locators[other]} and {place} differ in alpha, eps, "
                        "frames or keep. Give them the same config."
                    )
                if other != number and self._earlier[other][0] == identity:
                    raise ArgumentError(
                        f"{self._locators[other]} and {place} are one table. Name it once."
                    )
            if self.schema and not schema:
                raise Unreachable("The schema was fixed while this shard was being reached.")
            if schema:
                self._agree(schema, place)
            self.check_open()
            tag, attachment = zlib.crc32(identity) % self._tags, 0
            if earlier := self._earlier.get(number):
                was, old_tag, attachment = earlier
                tag = old_tag if was == identity else (tag + (tag == old_tag)) % self._tags
            shard = Shard(number, table, tag, attachment + 1)
            self.name, self._headers[number] = self.name or name, header
            self._keeps = bool(header.keep)
            self._earlier[number] = identity, tag, shard.attachment
            self._problems.pop(number, None)
            self._missed.discard(number)
            self.shards[number] = shard
            self.admissions += 1

    def _agree(self, schema: Schema, place: object) -> None:
        first = self._first_schema = self._first_schema or schema
        first.require_same(schema, f"the shard {place}")
        if first.paths != schema.paths:
            raise SchemaError(
                f"The shard {place} has the same fields as another, in a different order. Declare "
                "the schema in the servers' config."
            )

    def fix_schema(self, schema: Schema | None) -> Schema | None:
        """Give every shard the schema that one has, or else `schema`. The first shard decides."""
        with self._lock:
            if self.schema:
                return self.schema
            shards = self.reachable()
            found = self.call(shards, lambda shard: shard.table.schema()).values()
            if (schema := next(filter(None, found), schema)) is None:
                return None
            fixed = None
            for shard in shards:
                with self.watching(shard):
                    schema = fixed = shard.table.fix_schema(schema)
                    self._agree(fixed, self._locators[shard.number])
            self.schema = fixed
            return fixed

    @property
    def header(self) -> Header:
        """A shard that has never answered is taken to be as large as one that has."""
        one = next(iter(self._headers.values()))
        capacity = sum(self._headers.get(number, one).capacity for number in range(self.count))
        revision = min(known.revision for known in self._headers.values())
        return Header(capacity, one.priorities, None, one.frames, one.keep, revision=revision)

    def check_open(self) -> None:
        if self.closed:
            raise Closed(CLOSED)

    def reachable(self) -> list[Shard]:
        self.check_open()
        shards = [shard for shard in self.shards if shard]
        if len(shards) < self.count:
            self._seek_missing()  # A forked child has none of its parent's threads.
        return shards

    def holds(self, shard: Shard) -> bool:
        """Whether this very attachment is still in use."""
        return self.shards[shard.number] is shard

    def lose(self, shard: Shard, why: ReplayError) -> None:
        leaving.even_in_a_child()
        with self._lock:
            if not self.holds(shard) or self.closed:
                self._seek_missing()  # This caller may have left a write in doubt.
                return
            self.shards[shard.number] = None
        threading.Thread(target=_let_go, args=(shard.table,), daemon=True).start()
        self._seek_missing()
        self._warn(shard.number, why)

    def _warn(self, number: int, why: Exception) -> None:
        if self.shards[number] is None and number not in self._missed:
            self._missed.add(number)
            warnings.warn(
                f"Shard {number} ({self._locators[number]}) is lost. The others carry on, and it "
                f"is used again once it answers. {why}",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def watching(self, shard: Shard) -> Iterator[None]:
        """Ends the block early if the shard is lost in it."""
        try:
            yield
        except LOSSES as why:
            self.lose(shard, why)

    def call(self, shards: Iterable[Shard], call: Callable[[Shard], T]) -> dict[int, T]:
        """Make a call on each at once, and return the results of those that are not lost in it.

        Each remote call is sent, and the next is made while its answer is on the way.
        """
        waiting = sorted(shards, key=lambda shard: not shard.near)
        results: dict[int, T] = {}
        errors: list[ReplayError] = []
        lost: list[tuple[Shard, ReplayError]] = []

        def call_the_rest() -> None:
            while waiting:
                shard = waiting.pop()
                try:
                    if isinstance(shard.table, RemoteTable):
                        shard.table.meanwhile(call_the_rest if waiting else None)
                    results[shard.number] = call(shard)
                except LOSSES as why:
                    lost.append((shard, why))
                except ReplayError as error:
                    errors.append(error)

        try:
            call_the_rest()
        finally:
            waiting.clear()  # A call that sent nothing has left `call_the_rest` for the next.
        for shard, why in lost:
            self.lose(shard, why)
        if errors:
            raise errors[0]
        return dict(sorted(results.items()))

    def origin(self, shard: Shard) -> int:
        """The row id of its own id 0. Its slot 0 is that, modulo `count`."""
        return (shard.tag << _ID_BITS) * self.count + shard.number

    def row_ids(self, origins: Any, ids: Any) -> Any:
        if self._keeps and ids.size and ids.max() >> _ID_BITS > 0:
            number = np.broadcast_to(origins, ids.shape).flat[ids.argmax()] % self.count
            raise StorageError(
                f"Shard {number} has used up its row ids, as a table with keep= can by "
                "replacing one row millions of times. Export its rows, and import them into a new "
                "one."
            )
        return ids * self.count + origins

    def shares(self, shards: Sequence[Shard], targets: Any, by_slot: bool) -> dict[int, Share]:
        """For each that has any of these slots, or of these row ids of its very table."""
        own = targets // self.count if by_slot else targets // self.count & (1 << _ID_BITS) - 1
        origins = targets - own * self.count
        order = origins.argsort(kind="stable")  # Of two updates of one row, the later wins.
        names = [shard.number if by_slot else self.origin(shard) for shard in shards]
        bounds = origins[order].searchsorted([*names, *[name + 1 for name in names]]).tolist()
        own = own[order]
        return {
            shard.number: Share(order[first:end], own[first:end])
            for shard, first, end in zip(shards, bounds, bounds[len(shards) :], strict=False)
            if first < end
        }

    def await_retractions(self) -> None:
        deadline = time.monotonic() + _STRAGGLERS_S
        while self._doubts and not self.closed and time.monotonic() < deadline:
            time.sleep(0.01)

    def leave(self) -> None:
        self.await_retractions()
        self._doubts.give_up()

    def close(self) -> None:
        with self._lock:
            self.closed, shards, self.shards = True, self.shards, [None] * self.count
        for shard in filter(None, shards):
            _let_go(shard.table)
        self._doubts.give_up()


def _seek(owner: "weakref.ref[Members]", number: int) -> None:
    while members := owner():
        members._try_once(number)
        with members._lock:  # So that whoever brings more work finds this thread gone, or not done.
            if members._is_settled(number):
                members._seekers.pop(number, None)
                return
        del members
        time.sleep(_RETRY_S)


def _let_go(table: WholeTable) -> None:
    with contextlib.suppress(ReplayError):
        table.close()
