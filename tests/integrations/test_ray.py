"""Shards on a Ray cluster of several nodes, in a network namespace that has only loopback."""

import os
import re
import subprocess
import sys
import time

import pytest

from helpers import ROOT, eventually, python
from rbclient import connect
from rbserver.wire.address import Address

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("replaced", [False, True])
def test_the_sweeper_frees_what_a_killed_actor_left(replaced, name, serve, tmp_path):
    keys, folder = tmp_path / "keys", Address.named(name).folder
    keys.mkdir()
    python(f"""
import os, signal
import rbclient
from rbserver.service import config, launch, sweeper

loaded = config.load(None, dict(capacity=4), {name!r})
os.dup2(os.open(os.devnull, os.O_WRONLY), 1), os.dup2(1, 2)
kept = sweeper.Sweeper(loaded, {str(keys)!r}, 2), launch.Server(loaded, 60, own_name=False)
rbclient.connect({name!r}, output="numpy").add(7)
os.kill(kept[1].pid, signal.SIGKILL)
os._exit(0)
""")
    assert folder.exists()
    if replaced:
        serve(name=name, capacity=4)
        time.sleep(3)
        assert connect(name)[0] == 7
    eventually(lambda: not keys.exists() and folder.exists() == replaced)
