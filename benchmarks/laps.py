"""Making a table and writing its first lap: buffers differ in which of the two pays for pages."""

import time
from functools import partial

import cpprb
import torch

import rbclient
import report
from contenders import as_dict
from timing import Figure, ratio, take_turns
from workloads import PIXELS, STATE


def ours(workload, rows):
    return partial(rbclient.ReplayBuffer(workload.capacity).extend, as_dict(rows))


def theirs(workload, rows):
    return partial(cpprb.ReplayBuffer(workload.capacity, workload.for_cpprb).add, **rows)


def lap_ms(make, workload):
    rows, began = workload.rows(64), time.perf_counter()
    write = make(workload, rows)
    for _ in range(workload.capacity // 64):
        write()
    return (time.perf_counter() - began) * 1000


torch.set_num_threads(1)
lines = []
for workload in (STATE, PIXELS):
    own, peer = take_turns([partial(lap_ms, make, workload) for make in (ours, theirs)], 7)
    cells = [report.cell(Figure.of(times)) for times in (own, peer)]
    lines.append([workload.name, *cells, report.cell(ratio(peer, own), "x")])
report.publish("laps", report.table(["Milliseconds", "rbserver", "cpprb", "Speed-up"], lines))
