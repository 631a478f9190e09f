"""Splitting a batch among shards, so that it is drawn as from one table."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from rbserver.errors import Empty, WaitTimeout
from rbserver.shards.members import Members, Shard
from rbserver.table import _native, kernel_errors
from rbserver.table.coder import Coder, Indirect, merged
from rbserver.table.encodings import Encoding
from rbserver.table.fields import native_columns
from rbserver.table.filters import Where
from rbserver.table.plans import Places, ReadPlan, Sampled, named, turn
from rbserver.table.samplers.base import Weight

_LONGEST_PAUSE_S = 0.05
_WORD = 2**64 - 1
_NOT_BEGUN = (0, 0, 0, 0, 0)


class Request(NamedTuple):
    places: Places | None
    size: int
    want_info: bool
    timeout: float
    where: Where | None = None


class _Part(NamedTuple):
    places: Any
    rows: _native.Sampled
    least_mass: float  # That its importance weights are relative to.
    origin: int  # Of its shard's row ids.


class ShardReader:
    """A sampler for each shard. A pass is one pass of each, whose states this keeps."""

    def __init__(self, plan: ReadPlan, shards: int, encodings: dict[int, Encoding]) -> None:
        """`encodings` are those of the heap."""
        self.plan, self.shards, self.rule = plan, shards, plan.sampler.passes
        self.info = plan.info()
        self.threads = 1
        self.calls = self.number = 0  # Of the samples, and of the pass.
        self.passes: dict[int, tuple[int, ...]] = {}  # By shard.
        self.weights: dict[int, Weight] = {}  # As of the last call.

        @lru_cache(32)
        def joining(places: Places | None, info: bool) -> tuple[_native.Codec, list[int]]:
            coder = Coder.of(plan.results(places, info), encodings, plan.origins(places))
            return _native.Codec(native_columns(coder.fields)), list(coder.encodings)

        self.joining = joining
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
            salt = [shard.number, 0 if self.rule else shard.attachment]
            seed = np.random.SeedSequence([self.plan.seed, *salt]).generate_state(1, np.uint64)
            sampler, one_pass = (
                self.plan.sampler.for_one_of(self.shards),
                self.plan.sampler.keeps_position,
            )
            reader = shard.table.reader(
                replace(
                    self.plan, sampler=sampler, seed=int(seed[0]), one_pass=one_pass, as_torch=False
                )
            )
            shard.table.weigh(reader)  # From now on, a remote sample brings the weight along.
            self._readers[shard.number] = shard.attachment, reader
        reader.threads = self.threads
        return reader

    def left_in_pass(self, number: int) -> int:
        assert self.rule
        _, _, size, position, _ = self.passes.get(number, _NOT_BEGUN)
        return max(size - position, 0) // self.rule.world_size


class Draw:
    """One sample. It takes rounds, each of which assigns the unfilled places to the shards."""

    def __init__(
        self,
        members: Members,
        readable: Callable[[], list[Shard]],
        reader: ShardReader,
        request: Request,
    ) -> None:
        self._members, self._readable = members, readable
        self._reader, self._request = reader, request
        self._unfilled: Any = np.arange(request.size)
        self._parts: list[_Part] = []
        self._refusal: WaitTimeout | None = None
        self._rates: dict[int, float] = {}  # Of each shard's rows, the share that match `where`.
        self._splits, self._began = 0, time.monotonic()
        self._fruitless = False  # Whether this call began the pass and has had nothing from it.

    def run(self) -> _native.Sampled:
        reader = self._reader
        if not reader.plan.sampler.keeps_position:
            with reader.lock:
                self._call, reader.calls = reader.calls, reader.calls + 1
            self._fill(self._fill_independently)
            return self._joined()
        with turn(reader.lock, self._request.timeout):
            before = reader.state
            self._call, reader.calls = reader.calls, reader.calls + 1
            try:
                self._fill(self._fill_from_pass if reader.rule else self._fill_in_turn)
            except BaseException:
                reader.state = before
                raise
        return self._joined()

    def _fill(self, attempt: Callable[[dict[int, Shard]], bool]) -> None:
        """`attempt` leaves out any shard that refuses, and is false if the batch has to wait."""
        timeout, began = self._request.timeout, self._began
        for waits in itertools.count(1):
            self._refusal = None
            if attempt({shard.number: shard for shard in self._readable()}):
                return
            if (left := began + timeout - time.monotonic()) <= 0:
                raise _timed_out(self._refusal, timeout)
            time.sleep(min(0.001 * waits, _LONGEST_PAUSE_S, left))

    def _split(self, places: Any, shares: dict[int, float]) -> dict[int, Any]:
        numbers = [number for number, share in shares.items() if share > 0]
        if len(numbers) == 1:
            return {numbers[0]: places}
        self._splits += 1
        stream = (self._call << 20) + self._splits & _WORD
        hands = _native.assign(places, [shares[n] for n in numbers], self._reader.plan.seed, stream)
        return {number: hand for number, hand in zip(numbers, hands, strict=True) if len(hand)}

    def _sample(self, shard: Shard, count: int) -> _native.Sampled | None:
        request, own = self._request, self._reader.of(shard)
        try:
            return shard.table.sample(
                own, request.places, count, request.want_info, None, 0.0, request.where
            )
        except WaitTimeout as refusal:
            self._refusal = refusal
            return None

    def _shares(self, weights: dict[int, Weight]) -> dict[int, float]:
        sampler, count = self._reader.plan.sampler, self._members.count
        sizes = {n: sampler.shard_share(weight, count) for n, weight in weights.items()}
        if self._rates:
            sizes = {n: size * self._rates.get(n, 0.0) for n, size in sizes.items()}
        total = sum(sizes.values())  # With none, each is asked all the same, and says why not.
        return {number: size / total if total else 1 / len(sizes) for number, size in sizes.items()}

    def _fill_independently(self, shards: dict[int, Shard]) -> bool:
        """Places are assigned by the last call's weights, and the answers bring the present ones.

        A shard whose share has shrunk gives up that part of its places, at random, to those whose
        shares have grown. The result is exactly a split by the present weights, and unless they
        have jumped it takes one round trip.
        """
        reader = self._reader
        if where := self._request.where:
            own, seed = reader.plan.sampler.for_one_of(reader.shards), reader.plan.seed ^ self._call
            self._rates = self._members.call(
                shards.values(),
                lambda shard: shard.table.match_rate(where, own.by_mass, own.newest, seed),
            )
        guess = reader.weights
        if guess.keys() != shards.keys():
            guess = self._members.call(shards.values(), lambda shard: shard.table.weigh())
        shares, willing = self._shares(guess), {number: shards[number] for number in guess}
        first_round = True
        while willing and len(self._unfilled):
            hands = self._split(self._unfilled, shares)
            answers = self._members.call(willing.values(), partial(self._sample_and_weigh, hands))
            known = {number: weight for number, (_, weight) in answers.items()}
            if first_round:
                reader.weights = known
            willing = {n: shards[n] for n, (rows, _) in answers.items() if rows or n not in hands}
            weights = {number: known[number] for number in willing}
            now = shares if first_round and weights == guess else self._shares(weights)
            left = []
            for number, hand in hands.items():
                if number not in willing:
                    left.append(hand)
                    continue
                if first_round and now[number] < shares[number]:
                    split = self._split(hand, {0: now[number], 1: shares[number] - now[number]})
                    hand = split.get(0, hand[:0])
                    left.append(split.get(1, hand[:0]))
                self._keep(shards[number], hand, answers[number][0], known[number].least_mass)
            self._unfilled = np.concatenate(left) if left else self._unfilled[:0]
            grown = {n: now[n] - shares[n] for n in willing if first_round and now[n] > shares[n]}
            shares, first_round = grown or now, False
        if len(self._unfilled) and isinstance(self._refusal, Empty):
            held, share = reader.weights.values(), reader.plan.sampler.shard_share
            if any(w.length for w in held) and not any(share(w, reader.shards) for w in held):
                raise kernel_errors.no_mass()
        return not len(self._unfilled)

    def _sample_and_weigh(self, hands: dict[int, Any], shard: Shard) -> tuple[Any, Weight]:
        hand = hands.get(shard.number)
        rows = None if hand is None else self._sample(shard, len(hand))
        return rows, shard.table.weigh(self._reader.of(shard) if rows else None)

    def _fill_in_turn(self, shards: dict[int, Shard]) -> bool:
        """Each shard gives what it has that is new. They take turns at going first."""
        reader, numbers = self._reader, sorted(shards)
        first = self._call % len(numbers) if numbers else 0
        for number in numbers[first:] + numbers[:first]:
            if len(hand := self._unfilled):
                rows = self._members.call(
                    [shards[number]], partial(self._sample_on, len(hand))
                ).get(number)
                filled = rows.rows if rows else 0
                self._keep(shards[number], hand[:filled], rows, 0.0)
                self._unfilled = hand[filled:]
        if shards and not self._refusal:
            self._refusal = Empty(str(reader.plan.sampler.why_empty()).capitalize())
        return not len(self._unfilled)

    def _sample_on(self, count: int, shard: Shard) -> _native.Sampled | None:
        own, positions = self._reader.of(shard), self._reader.passes
        own.state = positions.get(shard.number, _NOT_BEGUN)
        rows = self._sample(shard, count)
        positions[shard.number] = tuple(own.state)
        return rows

    def _fill_from_pass(self, shards: dict[int, Shard]) -> bool:
        reader, willing = self._reader, dict(shards)
        assert reader.rule
        while willing and len(self._unfilled):
            if shares := {n: float(left) for n in willing if (left := reader.left_in_pass(n))}:
                first = min(shares)
                hands = self._split(self._unfilled, shares if reader.rule.shuffle else {first: 1})
                answers = self._members.call(
                    [shards[n] for n in hands], partial(self._sample_pass, hands)
                )
                left_over = []
                for number, hand in hands.items():
                    if (rows := answers.get(number)) is None:
                        del willing[number]
                    filled = rows.rows if rows else 0
                    self._keep(shards[number], hand[:filled], rows, 0.0)
                    left_over.append(hand[filled:])
                self._unfilled = np.sort(np.concatenate(left_over))
            elif any(self._members.shards[n] and reader.left_in_pass(n) for n in shards):
                return False  # The rest of the pass is with shards that refuse for now.
            elif self._fruitless:  # It is begun again once there may be more rows.
                reader.passes, self._fruitless = {}, False
                self._refusal = Empty("It has no row or window for this pass. Write more.")
                return False
            elif reader.passes and reader.plan.one_pass:
                return True
            else:
                weights = self._members.call(willing.values(), lambda shard: shard.table.weigh())
                reader.number += bool(reader.passes)
                reader.passes = {
                    n: (0, reader.number, w.extent, 0, w.floor) for n, w in weights.items()
                }
                self._fruitless = True
        return not len(self._unfilled)

    def _sample_pass(self, hands: dict[int, Any], shard: Shard) -> _native.Sampled | None:
        own, passes, count = self._reader.of(shard), self._reader.passes, len(hands[shard.number])
        own.state = passes[shard.number]
        if (rows := self._sample(shard, count)) is not None:
            calls, number, size, position, floor = own.state
            is_over = rows.rows < count
            passes[shard.number] = calls, number, size, size if is_over else position, floor
        elif not shard.table.weigh().length:  # It was cleared, or came back empty.
            passes[shard.number] = _NOT_BEGUN
        return rows

    def _keep(self, shard: Shard, places: Any, rows: Any, least_mass: float) -> None:
        """The first of `rows` go to `places`."""
        if not len(places):
            return
        self._parts.append(_Part(places, rows, least_mass, self._members.origin(shard)))
        self._fruitless = False

    def _joined(self) -> _native.Sampled:
        request, reader, parts = self._request, self._reader, self._parts
        if not parts:
            return Sampled([], {}, 0)
        if request.want_info:
            masses = [w.least_mass for w in reader.weights.values()] + [p.least_mass for p in parts]
            least = min(filter(None, masses), default=0.0)
            for part in parts:
                if part.least_mass > least:
                    reader.plan.sampler.rebase(part.rows.info, least / part.least_mass)
        gaps = self._unfilled  # Those of a short batch are closed up.
        pairs = [
            (
                own - gaps.searchsorted(own) if len(gaps) else own,
                [*rows.fields, *rows.info.values()],
            )
            for own, rows, _, _ in parts
        ]
        codec, indirect = reader.joining(request.places, request.want_info)
        if indirect:
            spots = [(arrays, place) for _, arrays in pairs for place in indirect]
            references, arena = merged(arrays[place] for arrays, place in spots)
            for (arrays, place), own in zip(spots, references, strict=True):
                arrays[place] = own
        joined = codec.interleave(pairs, filled := request.size - len(gaps), reader.plan.as_torch)
        for place in indirect:
            joined[place] = Indirect(np.asarray(joined[place]), arena)
        sampled = named(joined, list(parts[0].rows.info), filled)
        if sampled.info:
            origins = np.empty(filled, np.int64)
            for (places, _), part in zip(pairs, parts, strict=True):
                origins[places] = part.origin
            self._renumber(sampled.info, origins)
        return sampled

    def _renumber(self, info: dict[str, Any], origins: Any) -> None:
        """From each shard's own slots and ids to the table's, in place."""
        members = self._members
        for name, _, _, holds, _ in self._reader.info:
            if holds:
                own = np.asarray(info[name]).T  # The batch is then its last axis.
                if holds == "slots":
                    ours = own * members.count + origins % members.count
                else:
                    ours = members.row_ids(origins, own)
                own[...] = np.where(own < 0, -1, ours) if own.ndim > 1 else ours


def _timed_out(refusal: WaitTimeout | None, timeout: float) -> Exception:
    if refusal is None:
        return kernel_errors.no_shard(timeout)
    return type(refusal)(f"No shard has rows to give after {timeout:g} s. One says: {refusal}")
