"""A take from a queue that has tasks: what it asks for, its shares, and why it may find nothing."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from rbserver import values
from rbserver.errors import ArgumentError, Empty, WaitTimeout
from rbserver.table import _native, filters
from rbserver.table.filters import Where
from rbserver.table.header import Header
from rbserver.table.plans import Arrays, Places
from rbserver.table.schema import Schema, label

NONE = -1  # In place of a field.
NO_BUDGET = 2**62
MAX_RANKS = 1024
_CLOSE_ENOUGH = 1.01
_MOST_EXCHANGES, _MOST_TRIED = 200, 32


class Request(NamedTuple):
    task: int
    rows: int  # At most.
    least: int  # The rows that are worth taking if no more are ready.
    places: Places
    where: Where | None
    group: int  # The place of the field that names a row's group.
    size: int  # Of a group, or 1.
    cost: int  # The place of the field that counts a row's tokens.
    budget: int
    rank: int
    world_size: int  # 0 if it has no ranks.
    last: int  # The lease that this caller last had for that rank.
    lease_ms: int

    def checked(self, header: Header, schema: Schema) -> "Request":
        """Refuses numbers that are out of range, or that no queue of this size could meet."""
        count = len(schema.fields)
        values.whole("task", self.task, 0, len(header.tasks) - 1)
        values.whole("batch_size", self.rows, 1)
        values.whole("at_least", self.least, 1, self.rows)
        values.whole("A group's size", self.size, 1, header.capacity)
        values.whole("A budget", self.budget, 1, NO_BUDGET)
        values.whole("world_size", self.world_size, 0, MAX_RANKS)
        values.whole("rank", self.rank, 0, max(self.world_size - 1, 0))
        values.whole("A lease", self.last, 0, 2**32 - 1)
        values.whole("deadline", self.lease_ms, 1)
        for place, argument in ((self.group, "group="), (self.cost, "budget=")):
            if values.whole(argument, place, NONE, count - 1) != NONE:
                filters.comparable(schema, schema.paths[place], argument)
        if self.cost != NONE and "int" not in schema.fields[self.cost].dtype:
            raise ArgumentError("budget= counts a ragged or text field, or an integer. Name one.")
        if self.rows % self.size or (self.size > 1 and self.group == NONE):
            raise ArgumentError(
                f"A take of {self.rows:,} rows is no whole number of groups of {self.size:,}. "
                "Change one."
            )
        if self.rows // self.size < self.world_size:
            raise ArgumentError(
                f"{self.world_size} ranks cannot share {self.rows // self.size} "
                f"{'groups' if self.size > 1 else 'rows'}. The batch size is that of all ranks "
                "together; raise it."
            )
        if self.least > header.capacity and self.budget == NO_BUDGET:
            raise ArgumentError(
                f"The take has more rows than the queue's capacity of {header.capacity:,}, so it "
                "could never be filled. Lower it, or raise the capacity."
            )
        return self

    @property
    def least_units(self) -> int:
        return max(-(-self.least // self.size), self.world_size)


class Taken(NamedTuple):
    lease: int
    row_ids: Any  # In NumPy.
    fields: Arrays


def share_out(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """For each rank, the places of its costs: at least one, and sums as even as is soon found."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    lightest = [(0, 0, rank) for rank in range(ranks)]
    for unit in sorted(range(len(costs)), key=lambda unit: -costs[unit]):
        total, count, rank = lightest[0]
        shares[rank].append(unit)
        heapq.heapreplace(lightest, (total + costs[unit], count + 1, rank))
    totals = [sum(costs[unit] for unit in share) for share in shares]
    for _ in range(_MOST_EXCHANGES):
        order = sorted(range(ranks), key=totals.__getitem__)
        if totals[order[-1]] <= _CLOSE_ENOUGH * totals[order[0]]:
            break
        pairs = [(order[-1], n) for n in order[:-1]] + [(n, order[0]) for n in order[-2:0:-1]]
        if not any(_exchange(costs, shares, totals, *pair) for pair in pairs[:_MOST_TRIED]):
            break
    return shares


def _exchange(
    costs: Sequence[int], shares: list[list[int]], totals: list[int], heavy: int, light: int
) -> bool:
    """Trades up to two of one share's units for up to two of the other's, if that evens them."""

    def offers(share: list[int]) -> list[tuple[int, tuple[int, ...]]]:
        units = share[-_MOST_TRIED:]
        sets = [(a,) for a in units] + [(a, b) for n, a in enumerate(units[:8]) for b in units[:n]]
        return [(sum(costs[unit] for unit in own), own) for own in sets]

    gap, returns = totals[heavy] - totals[light], [(0, ()), *offers(shares[light])]
    left, given, taken = min(
        (abs(gap - 2 * (out - back)), given, taken)
        for out, given in offers(shares[heavy])
        for back, taken in returns
    )
    if left >= gap:
        return False
    for rank, gone, come in ((heavy, given, taken), (light, taken, given)):
        shares[rank] = [unit for unit in shares[rank] if unit not in gone] + list(come)
        totals[rank] = sum(costs[unit] for unit in shares[rank])
    return True


def _late(schema: Schema, bits: int) -> str:
    return " or ".join(label(path) for n, path in enumerate(schema.late) if bits >> n & 1)


def _found(chosen: _native.Chosen, schema: Schema) -> str:
    counts = (
        (len(chosen.rows), "are ready"),
        (chosen.incomplete, "are in incomplete groups"),
        (chosen.unfilled, f"lack the late {_late(schema, chosen.missing)}"),
        (chosen.unmatched, "do not match where="),
        (chosen.busy, "are leased, or being written"),
    )
    return ", ".join(f"{n:,} {what}" for n, what in counts if n or what == "are ready")


def abandoned(schema: Schema, bits: int) -> str:
    return (
        f"Rows were dropped, since they lack the late {_late(schema, bits)} and no task is left to "
        "fill it. Fill it in every lease of one task, or leave it out with keys=."
    )


def too_few(
    task: str, chosen: _native.Chosen | None, schema: Schema, dropped_for: int, waited: float
) -> Empty:
    after = f" after {waited:g} s" if waited > 0 else ""
    if chosen is None:
        return Empty(
            f"The ranks of the task {task!r} are still at their last batch{after}. Check that "
            "each rank takes its share, and leaves its block."
        )
    advice = "Check that a collector is writing, or take fewer with at_least=."
    if chosen.unfilled:
        advice = "Check that another task fills it; if this one does, leave it out with keys=."
    advice = abandoned(schema, dropped_for) if dropped_for else advice
    return Empty(f"The task {task!r} has too few rows{after}: {_found(chosen, schema)}. {advice}")


def stuck(task: str, chosen: _native.Chosen, schema: Schema, rows: int) -> Empty:
    stale = "remove(where=...) those that will never be taken, " * bool(
        chosen.incomplete or chosen.unmatched
    )
    return Empty(
        f"The queue is full, and its {rows:,} rows make no batch for any task. For {task!r}, "
        f"{_found(chosen, schema)}. Take fewer with at_least=, {stale}or raise the capacity or "
        "mean=."
    )


def no_room_to_fill(schema: Schema, places: Places, waited: float) -> WaitTimeout:
    bits = schema.late_bits()
    names = _late(schema, sum({bits[place] for place in places}))
    return WaitTimeout(
        f"There is no room to fill the late {names}{f' after {waited:g} s' * (waited > 0)}. Check "
        "that the other tasks are taken, and that no filler is stopped; or raise its mean=."
    )


def over_budget(request: Request, chosen: _native.Chosen) -> ArgumentError:
    unit, (tokens, row_id) = "group" if request.size > 1 else "row", chosen.too_large
    if not tokens:
        return ArgumentError(
            f"The next {unit}s fill the budget before each of {request.world_size} ranks has one. "
            "Raise the budget."
        )
    return ArgumentError(
        f"The next {unit} has {tokens:,} tokens, more than the whole budget of {request.budget:,}. "
        f'Raise the budget, or drop it with remove({{"row_id": [{row_id}]}}).'
    )
