"""Time rbserver beside its peers, and print the tables of docs/performance.md.

The contenders take turns, so that a busy machine slows them alike. Each figure is the median turn.
"""

import argparse
import contextlib
import itertools
import statistics
import time

import torch

from contenders import COLUMNS, PEERS, Unsupported
from workloads import LINES

TURN_S = 0.1


def turn(call, count):
    """Microseconds a call."""
    started = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - started) / count * 1e6


def measure(line, contenders, turns):
    calls = [(column, contender.call(line)) for column, contender in contenders]
    counts = []
    for _, call in calls:
        turn(call, 3)
        counts.append(max(3, int(TURN_S * 1e6 / turn(call, 10))))
    rounds = [
        [turn(call, count) for (_, call), count in zip(calls, counts, strict=True)]
        for _ in range(turns)
    ]
    best = {}
    for (column, _), times in zip(calls, zip(*rounds, strict=True), strict=True):
        best[column] = min(best.get(column, float("inf")), statistics.median(times))
    return best


def table(header, rows):
    for cells in (header, ["---"] + ["---:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def figure(value):
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def report(results):
    table(
        ["Microseconds a call", *COLUMNS],
        [[title, *(figure(times.get(column)) for column in COLUMNS)] for title, times in results],
    )
    rows = []
    for title, times in results:
        ratios = [
            " / ".join(f"{figure(times[peer] / times[ours])}x" for ours in ("single", "served"))
            if peer in times
            else ""
            for peer in PEERS
        ]
        rows.append([title, *ratios, f"{times['served'] / times['small pages']:.2f}"])
    table(["Speed-up, single / served", *PEERS, "served time over small pages"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the lines whose title has this")
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)

    results = []
    chosen = [line for line in LINES if args.only in line.title]
    for _, group in itertools.groupby(chosen, lambda line: line.table):
        lines = list(group)
        with contextlib.ExitStack() as stack:
            contenders = []
            for column, variants in COLUMNS.items():
                for variant in variants:
                    with contextlib.suppress(Unsupported):
                        contenders.append((column, variant(lines[0], stack)))
            results += [(line.title, measure(line, contenders, args.turns)) for line in lines]
    report(results)


if __name__ == "__main__":
    main()
