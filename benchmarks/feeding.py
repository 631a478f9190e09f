"""Pixel batches beside a plain copy, and the share of a learner's time that `sample` takes."""

import random
import time

import numpy as np
import torch

import rbclient
from timing import medians
from workloads import PIXELS

ROW_BYTES = 2 * 4 * 84 * 84
STEP_S, STEPS = 0.005, 600
MOST_THREADS = torch.get_num_threads()


def filled(**options):
    rb = rbclient.ReplayBuffer(PIXELS.capacity, **options)
    PIXELS.fill(rb.extend)
    return rb


def beside_a_copy():
    """The copy is one memcpy, from a random place in as much memory, into a reused buffer."""
    rb, source = filled(), np.ones((PIXELS.capacity, ROW_BYTES), np.uint8)
    print(
        f"| Rows | Plain copy | 1 thread | {MOST_THREADS} threads |\n| --- | ---: | ---: | ---: |"
    )
    for count in (32, 256):
        target = source[:count].copy()

        def copy(count=count, target=target):
            np.copyto(target, source[random.randrange(len(source) - count) :][:count])

        def sample(threads, count=count):
            return lambda: (torch.set_num_threads(threads), rb.sample(count))

        plain, *ours = medians([copy, sample(1), sample(MOST_THREADS)])
        cells = [f"{own:,.0f} µs, {own / plain:.2f}x" for own in ours]
        print(f"| {count} | {plain:,.0f} µs | {' | '.join(cells)} |", flush=True)


def share_in_sample(rb, count, device):
    """A step multiplies matrices for 5 ms, and on a GPU waits for them."""
    matrix = torch.randn((2048, 2048) if device == "cuda" else (160, 160), device=device)
    waited = total = 0
    for step in range(-50, STEPS):
        began = time.perf_counter()
        batch = rb.sample(count)
        sampled = time.perf_counter()
        batch["obs"][0, 0, 0, 0].item()  # On a GPU, the batch may still be on its way.
        arrived = time.perf_counter()
        while time.perf_counter() - arrived < STEP_S:
            (matrix @ matrix)[0, 0].item()
        if step >= 0:
            waited, total = waited + sampled - began, total + time.perf_counter() - began
    return waited / total


def learners():
    torch.set_num_threads(1)
    print("\n| Time in `sample` | 32 rows | 256 rows |\n| --- | ---: | ---: |")
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        for prefetch in (0, 2):
            rb = filled(device=device, prefetch=prefetch)
            shares = [share_in_sample(rb, count, device) for count in (32, 256)]
            print(
                f"| {device}, prefetch={prefetch} | {shares[0]:.1%} | {shares[1]:.1%} |", flush=True
            )


beside_a_copy()
learners()
