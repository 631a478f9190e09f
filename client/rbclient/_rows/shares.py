"""Dividing a batch among the members of a mixture.

Shares are given by where each ends, in integers, so that a traced batch size may stay symbolic.
"""

from collections.abc import Sequence

WHOLE = 1 << 36
_SLACK = 1 << 20  # A share this near to a whole number of rows is exact.
_GOLDEN = round(WHOLE * (5**0.5 - 1) / 2) | 1


def counts(ends: Sequence[int], count: int, number: int) -> list[int]:
    """For the batch `number`. Its ends are rounded down after one shift, and the shifts of
    successive batches are evenly spread, so each member's total keeps close to its share."""
    shift = min(max((WHOLE // 2 + number * _GOLDEN) % WHOLE, 2 * _SLACK), WHOLE - 2 * _SLACK)
    rows, left, before = [], count, 0
    for end, largest in zip(ends, most(ends, count), strict=True):
        reached = (count * end + shift) // WHOLE
        rows.append(min(reached - before, largest))
        left, before = left - rows[-1], reached
    for place, largest in enumerate(most(ends, count) if left else ()):
        extra = min(left, largest - rows[place])  # What an exact share was spared.
        rows[place], left = rows[place] + extra, left - extra
    return rows


def most(ends: Sequence[int], count: int) -> list[int]:
    """The most rows that each member ever gives."""
    starts = [0, *ends[:-1]]
    return [(count * (ends[n] - starts[n]) + WHOLE - _SLACK) // WHOLE for n in range(len(ends))]
