"""Shards on a Ray cluster of several nodes, in a network namespace that has only loopback."""

import os
import re
import subprocess
import sys

import pytest

from helpers import ROOT

ALONE = [
    "unshare",
    "-rn" if os.geteuid() else "-n",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def run_alone(*arguments, **options):
    if subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    command = [*ALONE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def test_placement_discovery_restarts_and_snapshots(tmp_path):
    assert run_alone(ROOT / "tests/on_ray.py", tmp_path).stdout.endswith("All of it held.\n")


def test_ape_x_learns_while_a_shard_is_killed_and_comes_back():
    done = run_alone(ROOT / "examples/apex_ray.py", "--eager", "--goal", 200, "--kill-at", 100)
    assert "Shard 1 is back" in done.stdout and "is lost" in done.stderr
    assert float(re.search(r"Solved: a mean return of ([\d.]+)", done.stdout)[1]) >= 200
