"""Splitting a batch among shards, so that it is drawn as from one table."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rbserver.errors import Empty, Unreachable, WaitTimeout
from rbserver.shards.members import Members, Shard
from rbserver.table import reasons
from rbserver.table.interface import Arrays, Places, Weight
from rbserver.table.reading import Reading, SlicePlan
from rbserver.table.schema import Schema

_LONGEST_PAUSE_S = 0.05
_NOT_BEGUN = (0, 0, 0, 0, 0)


class Request(NamedTuple):
    places: Places | None
    size: int
    beta: float
    one_pass: bool
    paced: bool
    want_info: bool
    timeout: float


class ShardReader:
    """A sampler for each shard. A pass is one pass of each, whose states this keeps."""

    def __init__(self, reading: Reading, schema: Schema) -> None:
        self.reading, self.schema = reading, schema
        self.threads = 1
        self.calls = self.number = 0  # Of the samples, and of the pass.
        self.passes: dict[int, tuple[int, ...]] = {}  # By shard.
        self._readers: dict[int, tuple[int, Any]] = {}
        self.after_fork()

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        for _, reader in self._readers.values():
            reader.after_fork()

    @property
    def state(self) -> tuple[Any, ...]:
        """As a single table's, with each shard's own after it."""
        passes = dict(self.passes)
        size, position = (sum(state[part] for state in passes.values()) for part in (2, 3))
        return self.calls, self.number, size, position, 0, passes

    @state.setter
    def state(self, state: tuple[Any, ...]) -> None:
        self.calls, self.number = state[:2]
        self.passes = dict(state[5]) if len(state) > 5 else {}

    def of(self, shard: Shard) -> Any:
        attachment, reader = self._readers.get(shard.number, (0, None))
        if attachment != shard.attachment:
            # Ranks must shuffle alike; other samplers must not start their sequence again.
            salt = [shard.number, 0 if self.reading.passes else shard.attachment]
            seed = np.random.SeedSequence([self.reading.seed, *salt]).generate_state(1, np.uint64)
            reader = shard.table.reader(self.reading._replace(seed=int(seed[0])), self.schema)
            self._readers[shard.number] = shard.attachment, reader
        reader.threads = self.threads
        return reader

    def left_in_pass(self, number: int) -> int:
        assert self.reading.passes
        _, _, size, position, _ = self.passes.get(number, _NOT_BEGUN)
        return max(size - position, 0) // self.reading.passes.world_size


class Draw:
    """One sample. Each round gives every unfilled place to a shard, by the shards' weights."""

    def __init__(
        self,
        members: Members,
        readable: Callable[[], list[Shard]],
        reader: ShardReader,
        request: Request,
    ) -> None:
        self._members, self._readable, self._reader, self._request = (
            members,
            readable,
            reader,
            request,
        )
        self._unfilled: Any = np.arange(request.size)
        self._parts: list[tuple[Any, Arrays]] = []  # Places of the batch, and their rows.
        self._refusal: WaitTimeout | None = None
        self._fruitless = False  # Whether this call began the pass and has had nothing from it.

    def run(self) -> Arrays:
        reader = self._reader
        if not reader.reading.passes:
            with reader.lock:
                self._call, reader.calls = reader.calls, reader.calls + 1
            return self._fill()
        with reader.lock:
            before = reader.state
            self._call, reader.calls = reader.calls, reader.calls + 1
            try:
                return self._fill()
            except BaseException:
                reader.state = before
                raise

    def _fill(self) -> Arrays:
        request, began = self._request, time.monotonic()
        self._random = np.random.Generator(np.random.PCG64([self._reader.reading.seed, self._call]))
        for waits in itertools.count():
            shards = {shard.number: shard for shard in self._readable()}
            weights = self._members.call(shards.values(), lambda shard: shard.table.weigh())
            if self._draw_from(shards, weights):
                break
            massless = any(w.length for w in weights.values()) and not any(
                w.total_mass for w in weights.values()
            )
            if massless and self._reader.reading.prioritized and isinstance(self._refusal, Empty):
                raise reasons.no_mass()
            if (left := began + request.timeout - time.monotonic()) <= 0:
                raise self._timed_out()
            time.sleep(min(0.001 * (waits + 1), _LONGEST_PAUSE_S, left))
        return self._joined()

    def _timed_out(self) -> Exception:
        after = f"after {self._request.timeout:g} s"
        if self._refusal is None:
            return Unreachable(f"No shard can be reached {after}. Check that their servers run.")
        return type(self._refusal)(f"No shard has rows to give {after}. One says: {self._refusal}")

    def _draw_from(self, shards: dict[int, Shard], weights: dict[int, Weight]) -> bool:
        """False if the batch has to wait. A shard that refuses is left out until then."""
        least = min(
            (weight.least_mass for weight in weights.values() if weight.least_mass), default=0.0
        )
        willing, self._refusal = dict(weights), None
        reader = self._reader
        while len(self._unfilled) and willing:
            if not reader.reading.passes:
                shares = self._shares(willing)
            elif not any((shares := {n: reader.left_in_pass(n) for n in willing}).values()):
                if any(self._members.shards[n] and reader.left_in_pass(n) for n in weights):
                    return False  # The rest of the pass is with shards that refuse for now.
                if self._fruitless:  # It is begun again once there may be more rows.
                    reader.passes, self._fruitless = {}, False
                    self._refusal = Empty("It has no row or window for this pass. Write more.")
                    return False
                if reader.passes and self._request.one_pass:
                    return True
                self._begin_pass(weights)
                continue
            for number in self._round(shards, shares, least):
                del willing[number]
        return not len(self._unfilled)

    def _shares(self, weights: dict[int, Weight]) -> dict[int, Any]:
        by_mass = self._reader.reading.prioritized
        shares = {
            n: weight.total_mass if by_mass else weight.length for n, weight in weights.items()
        }
        return (
            shares if any(shares.values()) else dict.fromkeys(shares, 1)
        )  # They will say why not.

    def _begin_pass(self, weights: dict[int, Weight]) -> None:
        reader = self._reader
        reader.number += bool(reader.passes)
        reader.passes = {n: (0, reader.number, w.extent, 0, w.floor) for n, w in weights.items()}
        self._fruitless = True

    def _round(self, shards: dict[int, Shard], shares: dict[int, Any], least: float) -> set[int]:
        """Returns the shards that refused, or were lost."""
        reader, request = self._reader, self._request
        passes = reader.reading.passes
        numbers = [number for number, share in shares.items() if share]
        if len(numbers) == 1 or (passes and not passes.shuffle):
            places = {numbers[0]: self._unfilled}
        else:
            ends = np.cumsum([shares[number] for number in numbers], dtype=float)
            owners = ends[:-1].searchsorted(
                self._random.random(len(self._unfilled)) * ends[-1], "right"
            )
            places = {number: self._unfilled[owners == n] for n, number in enumerate(numbers)}
        asked = [shards[number] for number, own in places.items() if len(own)]

        def sample(shard: Shard) -> Arrays | None:
            own = reader.of(shard)
            own.least_mass = least
            if passes:
                own.state = reader.passes[shard.number]
            try:
                results = shard.table.sample(
                    own,
                    request.places,
                    len(places[shard.number]),
                    request.beta,
                    bool(passes),
                    request.paced,
                    request.want_info,
                    False,
                    None,
                    0.0,
                )
            except WaitTimeout as refusal:
                self._refusal = refusal
                return None
            if not passes:
                return results
            filled = results.pop() if results else 0
            state = own.state
            short = filled < len(places[shard.number])
            reader.passes[shard.number] = (*state[:3], state[2], state[4]) if short else state
            return [array[:filled] for array in results] if filled else []

        answers = self._members.call(asked, sample)
        for number, results in answers.items():
            if results:
                self._keep(shards[number], places[number][: len(results[0])], results)
        return {shard.number for shard in asked if answers.get(shard.number) is None}

    def _keep(self, shard: Shard, places: Any, results: Arrays) -> None:
        request, reading = self._request, self._reader.reading
        if request.want_info:
            first = len(request.places or self._reader.schema.fields)
            slots, ids = results[first : first + 2]
            results[first] = slots * self._members.count + shard.number
            results[first + 1] = self._members.row_ids(shard, ids)
            if isinstance(reading.window, SlicePlan):
                results[first][~results[-2]] = results[first + 1][~results[-2]] = -1
                results[-1] = self._members.row_ids(shard, results[-1])
        self._parts.append((places, results))
        self._fruitless = False
        if len(places) == len(self._unfilled):
            self._unfilled = places[:0]
        else:
            self._unfilled = np.delete(self._unfilled, self._unfilled.searchsorted(places))

    def _joined(self) -> Arrays:
        if not self._parts:
            return []
        filled = self._request.size - len(self._unfilled)
        joined = self._parts[0][1]
        if len(self._parts) > 1:
            joined = [np.empty((filled, *array.shape[1:]), array.dtype) for array in joined]
            for places, results in self._parts:
                places = places - self._unfilled.searchsorted(places)  # Closes up a short batch.
                for whole, part in zip(joined, results, strict=True):
                    whole[places] = part
        return [*joined, filled] if self._request.one_pass else joined
