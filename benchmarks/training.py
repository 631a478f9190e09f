"""Whole training runs: the same agent, seed and budget with each buffer, in a process of its own.

python benchmarks/training.py [--reverb PYTHON] [--seed N] [--scale X] [AGENT]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

import report

RUNS = {
    "dqn": ("DQN, Road Runner", ["rbserver", "SB3", "TorchRL"]),
    "sac": ("Prioritized SAC, 4 collectors", ["rbserver", "TorchRL", "cpprb", "Reverb"]),
    "sequence": ("GRU on slices", ["rbserver", "TorchRL", "flashbax"]),
}
HEADER = ["Agent", "Buffer", "Steps a second", "Learner's time in it", "Peak MB", "Return"]


def memory_mb(process):
    """Of it and its descendants, with each shared page counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for own in (process, *process.children(recursive=True)):
            total += own.memory_full_info().pss
    return total / 1e6


def run(python, agent, buffer, args):
    command = [python, "-m", f"agents.{agent}", buffer, str(args.seed), str(args.scale)]
    with psutil.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, memory_mb(process))
            time.sleep(1)
        if process.poll():
            sys.exit(f"{agent} failed with {buffer}.")
        result = json.loads(process.stdout.read().splitlines()[-1])
    return [
        f"{result['steps'] / result['seconds']:,.0f}",
        f"{result['in_buffer'] / result['seconds']:.1%}",
        f"{peak:,.0f}",
        " to ".join(f"{mean:,.{int(abs(mean) < 10)}f}" for mean in result["returns"]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", nargs="?", choices=RUNS, help="only print this one's runs")
    parser.add_argument("--reverb", help="a Python that has Reverb; without it, that is left out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="times as many steps")
    args = parser.parse_args()
    rows = []
    for agent in [args.agent] if args.agent else RUNS:
        title, buffers = RUNS[agent]
        for buffer in buffers:
            if python := args.reverb if buffer == "Reverb" else sys.executable:
                cells = run(Path(python).absolute(), agent, buffer, args)
                rows.append([title * (buffer == buffers[0]), buffer, *cells])
                print(*rows[-1], sep=" | ", file=sys.stderr)
    if args.agent:
        print(report.table(HEADER, rows))
    else:
        report.publish("training", report.table(HEADER, rows))


if __name__ == "__main__":
    main()
