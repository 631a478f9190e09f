"""Time every line in every mode beside the peers, for the first tables and the chart."""

import argparse
import contextlib
import gc
import itertools
import os
import statistics
import sys
from functools import partial

import torch

import report
from contenders import Copy, Ours, Unsupported, as_dict, as_tensordict
from peers import Baselines, Cpprb, Flashbax, TorchRL
from timing import Figure, ratio, take_turns, timed
from workloads import LINES

MODES = ("single", "served", "file", "TCP")
OURS = {mode: [partial(Ours, mode=mode)] for mode in MODES} | {
    "TensorDict": [partial(Ours, mode="single", convert=as_tensordict)],
    "NumPy": [partial(Ours, mode="single", convert=dict)],
}
CHARTED = ("single", "NumPy", "served", "file")
# A column shows the fastest of its variants.
PEERS = {
    "TorchRL": [partial(TorchRL, convert=convert) for convert in (as_dict, as_tensordict)],
    "cpprb": [Cpprb],
    "SB3": [partial(Baselines, envs=envs) for envs in (1, 64)],
    "flashbax": [Flashbax],
}
IN_FILES = {
    "TorchRL, file": [partial(TorchRL, convert=as_tensordict, in_file=True)],
    "copy, file": [partial(Copy, in_file=True)],
}
COLUMNS = OURS | PEERS | {"copy": [Copy]} | IN_FILES
RATIOS = {
    "TensorDict over TorchRL": ("TorchRL", "TensorDict"),
    "File over TorchRL's": ("TorchRL, file", "file"),
    "Served, in copies": ("served", "copy"),
    "File, in copies": ("file", "copy, file"),
}
HEADLINES = (
    "state: extend 64",
    "state: sample 256",
    "state: prioritized 256, and update",
    "state: extend 64, slices 16x64",
    "pixels: extend 64",
    "pixels: sample 32",
)


def then_synced(turn):
    """Or writing one contender's file back would slow the next, by up to three times."""
    microseconds = turn()
    os.sync()
    return microseconds


def measure(line, contenders, rounds):
    """Each column's turns."""
    most = float("inf")
    if line.filled < 1 and line.kind == "extend":  # The last turn must still find unused rows.
        most = int(line.workload.capacity * (1 - line.filled)) // line.size // (rounds + 2)
    columns, turns = [], []
    for column, contender in contenders:
        with contextlib.suppress(Unsupported):
            turns.append(partial(then_synced, timed(contender.call(line), 0.05, most)))
            columns.append(column)
    results = zip(columns, take_turns(turns, rounds), strict=True)
    return dict(sorted(results, key=lambda result: -statistics.median(result[1])))


def fastest_peer(times):
    return min(PEERS.keys() & times.keys(), key=lambda peer: statistics.median(times[peer]))


def speed_ups(times):
    return {mode: ratio(times[fastest_peer(times)], times[mode]) for mode in CHARTED}


def tables(results):
    absolute, relative = [], []
    for title, times in results.items():
        figures = [Figure.of(times[column]) if column in times else None for column in COLUMNS]
        absolute.append([title, *map(report.cell, figures)])
        ratios = [
            *speed_ups(times).values(),
            *(ratio(times[a], times[b]) for a, b in RATIOS.values()),
        ]
        relative.append([title, fastest_peer(times), *(report.cell(r, "x") for r in ratios)])
    header = ["Speed-up", "Over", *CHARTED, *RATIOS]
    return report.table(header, relative), report.table(["Microseconds", *COLUMNS], absolute)


def summary(results):
    rows = []
    for title in HEADLINES:
        times = results[title]
        ratios = speed_ups(times)["single"], ratio(times["TorchRL"], times["TensorDict"])
        best, torchrl = (f"{report.number(own.median)}x" for own in ratios)
        ours = report.number(statistics.median(times["single"]))
        rows.append([title, ours, f"{best} {fastest_peer(times)}", torchrl])
    return report.table(["Call", "µs", "Over the fastest peer", "Over TorchRL"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", help="only print the lines whose title has this")
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)

    results = {}
    chosen = [line for line in LINES if (args.only or "") in line.title]
    for _, group in itertools.groupby(chosen, lambda line: line.table):
        lines = list(group)
        with contextlib.ExitStack() as stack:
            contenders = []
            for column, variants in COLUMNS.items():
                for variant in variants:
                    with contextlib.suppress(Unsupported):
                        contenders.append((column, variant(lines[0], stack)))
            os.sync()
            for line in lines:
                print(line.title, file=sys.stderr)
                results[line.title] = measure(line, contenders, args.turns)
        del contenders
        gc.collect()
    if args.only:
        print(*tables(results), sep="\n")
    else:
        report.publish("summary", summary(results))
        report.publish("lines", *tables(results))
        report.chart({title: speed_ups(times) for title, times in results.items()})


if __name__ == "__main__":
    main()
