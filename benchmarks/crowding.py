"""What a busy writer, many collectors and a larger table cost. Rows are state rows, served."""

import contextlib
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import rbclient
import rbserver
import report
from collector import collectors
from timing import Figure, ratio, take_turns, timed
from workloads import STATE


def served(stack, workload=STATE, **settings):
    server = stack.enter_context(rbserver.start(capacity=workload.capacity, **settings))
    with rbclient.connect(server.address, output="numpy") as rb:
        workload.fill(rb.extend)
    return server.address


def beside_a_writer(stack, name, sampler, **settings):
    address = served(stack, **settings)
    rb, running = (
        rbclient.connect(address, sampler=sampler),
        stack.enter_context(collectors(address, 1)),
    )
    tails = []

    def turn(writers):
        with running(writers):
            stamps = [time.perf_counter()]
            while stamps[-1] - stamps[0] < 0.2:
                rb.sample(256)
                stamps.append(time.perf_counter())
        times = np.diff(stamps)
        tails.extend([np.percentile(times, 99) / np.median(times)] * writers)
        return times.mean()

    idle, busy = take_turns([lambda: turn(0), lambda: turn(1)])
    yield f"{name} sample 256 beside a writer: rate over idle", ratio(idle, busy)
    yield "Its 99th percentile over its median", Figure.of(tails)


def many_collectors(stack):
    address = served(stack)
    rb, running = rbclient.connect(address), stack.enter_context(collectors(address, 64))

    def turn(writers):
        with running(writers):
            before, started = rb.write_count, time.perf_counter()
            time.sleep(0.5)
            return (rb.write_count - before) / (time.perf_counter() - started)

    two, many = take_turns([lambda: turn(2), lambda: turn(64)])
    yield "Millions of rows a second from 2 collectors", Figure.of(np.array(two) / 1e6)
    yield "64 collectors: rows a second over those of 2", ratio(many, two)


def private_memory(address):
    """In MB, of a new process that has sampled all over the table."""
    child = [sys.executable, __file__, address]
    return Figure.of([float(subprocess.check_output(child)) for _ in range(3)])


def larger_table(stack):
    workloads = [replace(STATE, capacity=size) for size in (10**6, 10**7)]
    addresses = [served(stack, workload) for workload in workloads]
    buffers = map(rbclient.connect, addresses)
    times = take_turns([timed(lambda rb=rb: rb.sample(256), 0.2) for rb in buffers])
    yield "10,000,000 rows: time for sample 256 over that of 1,000,000", ratio(times[1], times[0])
    for size, address in zip(("1,000,000", "10,000,000"), addresses, strict=True):
        yield f"A NumPy client's private MB, with {size} rows", private_memory(address)


def main():
    rows = []
    for measure in (
        lambda stack: beside_a_writer(stack, "Uniform", rbclient.Uniform()),
        lambda stack: beside_a_writer(stack, "Prioritized", rbclient.Prioritized(), alpha=0.6),
        many_collectors,
        larger_table,
    ):
        with contextlib.ExitStack() as stack:
            rows += [[title, report.cell(figure)] for title, figure in measure(stack)]
    report.publish("crowding", report.table(["Figure", "Measured"], rows), name="costs.md")


def print_private_memory(address):
    rb = rbclient.connect(address, output="numpy")
    for _ in range(5000):
        rb.sample(256)
    print(int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000)


if __name__ == "__main__":
    print_private_memory(sys.argv[1]) if sys.argv[1:] else main()
