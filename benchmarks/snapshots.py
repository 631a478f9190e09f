"""Time snapshots beside `cp` and `sync` of the same file, and see what they cost other clients."""

import dataclasses
import multiprocessing
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import rbclient
import rbserver
from workloads import PIXELS, STATE

TURNS = 5


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def private_mb():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6


def extra_mb(call):
    """The table is shared memory, so any growth in private memory is the call's."""
    before = peak = private_mb()
    thread = threading.Thread(target=call)
    thread.start()
    while thread.is_alive():
        peak = max(peak, private_mb())
        thread.join(0.002)
    return peak - before


def share_of_speed(work, during):
    """How fast another process does `work` while `during` runs, against its speed alone."""
    fork = multiprocessing.get_context("fork")
    calls = fork.RawValue("q")

    def loop():
        while True:
            work()
            calls.value += 1

    def rate(call):
        before = calls.value
        elapsed = seconds(call)
        return (calls.value - before) / elapsed

    process = fork.Process(target=loop)
    process.start()
    try:
        time.sleep(2)  # Its first touch of each page is slow.
        return statistics.median(rate(during) / rate(lambda: time.sleep(0.5)) for _ in range(TURNS))
    finally:
        process.kill()
        process.join()


def measure(workload, rb, folder):
    workload.fill(rb.extend)
    snapshot, copy = folder / "saved", folder / "copy"
    file = snapshot / "snapshot.rbs"

    def cp():
        subprocess.run(["cp", "--reflink=never", file, copy], check=True)
        subprocess.run(["sync", copy], check=True)

    def save():
        rb.dumps(snapshot)

    def load():
        rbclient.ReplayBuffer(workload.capacity, output="numpy").loads(snapshot)

    turns = []
    for _ in range(TURNS):
        file.unlink(missing_ok=True)
        save_s = seconds(save)
        load()  # Now `cp` and the timed load both read from the page cache.
        cp_s, load_s = seconds(cp), seconds(load)
        copy.unlink()
        turns.append((cp_s, cp_s / save_s, cp_s / load_s))
    cp_s, save_share, load_share = map(statistics.median, zip(*turns, strict=True))
    extra = max(extra_mb(save), extra_mb(lambda: rb.loads(snapshot)))
    rows = workload.rows(64)
    writer = share_of_speed(lambda: rb.extend(rows), save)
    learner = share_of_speed(lambda: rb.sample(64), save)
    return (
        f"| {workload.name}, {file.stat().st_size / 1e9:.1f} GB | {cp_s:.2f} s | {save_share:.0%} "
        f"| {load_share:.0%} | {extra:.0f} MB | {writer:.0%} | {learner:.0%} |"
    )


def main():
    print("| Snapshot | `cp` and `sync` | Save | Load | Extra memory | Writer | Learner |")
    print("| --- |" + " ---: |" * 6)
    for workload in (dataclasses.replace(STATE, capacity=5_000_000), PIXELS):
        with (
            tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
            rbserver.start(capacity=workload.capacity) as server,
            rbclient.connect(server.address, output="numpy") as rb,
        ):
            print(measure(workload, rb, Path(folder)))


if __name__ == "__main__":
    main()
