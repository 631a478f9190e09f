"""Measure how soon `rbserver serve` is ready, its memory, its idle CPU time, and a restart."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "cartpole.toml"
IDLE_S = 2


def cpu_ns(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks)


def measure():
    command = [sys.executable, "-m", "rbserver", "serve", CONFIG, "--name", f"bench-{os.getpid()}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        ready_s = time.perf_counter() - started
        time.sleep(0.5)
        before = cpu_ns(server.pid)
        time.sleep(IDLE_S)
        idle_ns = cpu_ns(server.pid) - before
        peak_kib = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        server.terminate()
    return ready_s, peak_kib * 1024 / 1e6, idle_ns / 1000


def restart_s(folder):
    """How long adopting a 10 GB table takes, after the server that made it was killed."""
    config = Path(folder, "server.toml")
    config.write_text(
        'dir = "."\ntables.replay = {capacity = "1M", schema = {shape = [10_000], dtype = "uint8"}}'
    )
    command = [sys.executable, "-m", "rbserver", "serve", config]
    for _ in range(2):
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline().startswith(b"Ready")
            elapsed = time.perf_counter() - started
            server.kill()
    return elapsed


with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    print(f"a 10 GB table is adopted in {restart_s(scratch):.2f} s")
ready_s, peak_mb, idle_us = map(statistics.median, zip(*(measure() for _ in range(5)), strict=True))
print(f"ready in {ready_s:.2f} s, {peak_mb:.0f} MB resident, {idle_us:.0f} us of CPU in {IDLE_S} s")
