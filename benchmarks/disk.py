"""Sampling a table on disk with a cold cache, beside TorchRL's LazyMemmapStorage.

Before each batch, the files' pages are unmapped and dropped from the page cache.
"""

import ctypes
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbclient
import rbserver
from workloads import PIXELS, STATE

_MADV_DONTNEED = 4
madvise = ctypes.CDLL(None).madvise


def cool(folder):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:
            first, end = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), _MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_ms(rb, folder, count):
    cool(folder)
    started = time.perf_counter()
    rb.sample(count)
    return (time.perf_counter() - started) * 1000


torch.set_num_threads(1)
print("| Milliseconds, cold | rbserver | TorchRL | Speed-up |\n| --- | ---: | ---: | ---: |")
for workload, count in ((STATE, 256), (PIXELS, 32)):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folders = Path(scratch, "ours"), Path(scratch, "theirs")
        storage = torchrl.LazyMemmapStorage(workload.capacity, scratch_dir=folders[1])
        with rbserver.start(capacity=workload.capacity, dir=folders[0]) as server:
            buffers = rbclient.connect(server.address), torchrl.ReplayBuffer(storage=storage)
            for rb in buffers:
                workload.fill(lambda rows, rb=rb: rb.extend(TensorDict(rows, [len(rows["obs"])])))
            pairs = list(zip(buffers, folders, strict=True))
            rounds = [[cold_ms(*pair, count) for pair in pairs] for _ in range(15)]
            buffers[0].close()
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        title = f"{workload.name}: sample {count}"
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.0f}x |")
