"""Count the instructions that the meters add to a call, with callgrind.

The kernels are built with and without them. Each line is run at two lengths, so that start-up
cancels out. It uses NumPy rows, whose calls are the shortest, so the share is the largest.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CALLS = 2000
LINES = {"add 1": "rb.add(row)", "extend 64": "rb.extend(rows)", "sample 256": "rb.sample(256)"}
PROGRAM = """
import sys
sys.path += {packages!r}
import rbclient
from workloads import STATE
rb, rows = rbclient.ReplayBuffer(4096, output="numpy", seed=0), STATE.rows(64)
row = {{name: column[0] for name, column in rows.items()}}
rb.extend(STATE.rows(4096))
for _ in range({calls}):
    {call}
"""


def build(folder, flags):
    options = [f"-Ccmake.define.CMAKE_CXX_FLAGS={flags}", f"-Cbuild-dir={folder}-build"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, *options, ROOT], check=True, stderr=subprocess.DEVNULL)
    return folder


def instructions(folder, call, calls):
    program = PROGRAM.format(packages=sys.path, calls=calls, call=call)
    command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", sys.executable]
    env = {**os.environ, "PYTHONPATH": folder, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, "-SPc", program], env=env, capture_output=True, text=True, check=True
    )
    return int(re.search(r"Collected : (\d+)", done.stderr)[1])


if not shutil.which("valgrind"):
    sys.exit("This benchmark needs valgrind.")
with tempfile.TemporaryDirectory() as scratch:
    builds = [build(f"{scratch}/with", ""), build(f"{scratch}/without", "-DRB_NO_METERS")]
    print("| Instructions a call | With meters | Without | Share |\n| --- | ---: | ---: | ---: |")
    for title, call in LINES.items():
        on, off = (
            (instructions(folder, call, 2 * CALLS) - instructions(folder, call, CALLS)) / CALLS
            for folder in builds
        )
        print(f"| state: {title} | {on:,.0f} | {off:,.0f} | {(on - off) / on:.1%} |", flush=True)
