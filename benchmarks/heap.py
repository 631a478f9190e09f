"""What the heap takes and costs: tokens beside inline ones, and batches beside the bare codecs."""

import ctypes
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from ale_py.vector_env import AtariVectorEnv

from rbclient import Compressed, Frames, Ragged, ReplayBuffer
from rbserver.table import _native
from timing import ratio, take_turns, timed

ROWS, ENVS, FRAME, CHECKSUM = 20_000, 16, 84 * 84, 4


def report(name, own, peer, note=""):
    times = take_turns([timed(own), timed(peer)])
    cells = " | ".join(f"{statistics.median(each):,.0f}" for each in times)
    print(f"| {name} | {cells} | {ratio(*times).median:.2f}x | {note}", flush=True)


def snapshot_bytes(rb):
    with tempfile.TemporaryDirectory() as folder:
        rb.dumps(folder)
        return (Path(folder) / "snapshot.rbs").stat().st_size


def tokens():
    lengths = np.random.default_rng(0).exponential(2500, 3328).astype(int).clip(1, 32_768)
    rows, data = [torch.ones(n, dtype=torch.int32) for n in lengths], 4 * lengths.sum()
    heap, inline = (
        ReplayBuffer(len(rows), schema={"tokens": Ragged(32_768, "int32", mean=mean)})
        for mean in (lengths.mean(), None)
    )
    for name, rb in (("in the heap", heap), ("inline", inline)):
        for _ in range(2):
            rb.extend({"tokens": rows})
        sizes = rb.stats()["bytes"] / data, snapshot_bytes(rb) / data
        print(f"{len(rb):,} rows, {data / 1e6:.0f} MB of tokens {name}:", end=" ")
        print("the table is {:.2f}x that, and a snapshot {:.3f}x".format(*sizes))
    draws = np.random.default_rng(0).integers(len(rows), size=(500, 64)).tolist()
    lists = itertools.cycle([[rows[n] for n in draw] for draw in draws])
    packed = partial(heap.sample, 64, packed=True)
    report("sample 64, packed; torch.cat of as many rows", packed, lambda: torch.cat(next(lists)))
    report("sample 64, packed; inline and padded", packed, partial(inline.sample, 64))
    report("sample 64, padded; inline", partial(heap.sample, 64), partial(inline.sample, 64))
    report(
        "extend 64; inline",
        *(lambda rb=rb: rb.extend({"tokens": next(lists)}) for rb in (heap, inline)),
    )


def pong():
    envs, random = AtariVectorEnv("pong", ENVS), np.random.default_rng(0)
    obs = envs.reset(seed=0)[0].copy()
    for _ in range(ROWS // ENVS):
        next_obs = envs.step(random.integers(0, 6, ENVS))[0].copy()
        yield {"obs": obs, "next_obs": next_obs}
        obs = next_obs


def distinct_values(rb, count):
    """Those of one batch, as the codec made them."""
    slots = np.random.default_rng().integers(len(rb), size=count)
    both = rb._handle.table.read(slots, False)
    references = np.unique([own.references for own in both])
    return [own[CHECKSUM:] for own in _native.values(_native.Indirect(references, both[0].arena))]


def codec_alone(codec, batches, size):
    out = np.empty((max(map(len, batches)), size), np.uint8)
    if codec == "jpeg":
        turns = itertools.cycle(batches)
        return lambda: [simplejpeg.decode_jpeg(own, "GRAY") for own in next(turns)]
    call, address = ctypes.CDLL(sys.argv[1]).decompress_each, ctypes.c_void_p
    kept = [(b"".join(own), np.cumsum([len(value) for value in own])) for own in batches]
    calls = [
        (
            codec == "zstd",
            values,
            address(ends.ctypes.data),
            len(ends),
            address(out.ctypes.data),
            size,
        )
        for values, ends in kept
    ]
    assert call(*calls[0]) == len(batches[0]) * size
    turns = itertools.cycle(calls)
    return lambda kept=(kept, out): call(*next(turns))


def learning(rb):
    """The microseconds that a learner waits for a batch, if it works for 5 ms between two."""
    waits = []
    for _ in range(100):
        time.sleep(0.005)
        began = time.perf_counter()
        rb.sample(32)
        waits.append(time.perf_counter() - began)
    return statistics.median(waits) * 1e6


def adding(rb, steps):
    turns = itertools.cycle(steps)
    return lambda: rb.add(next(turns))


def beside_codec(name, rb, codec, size):
    for count in (32, 256):
        batches = [distinct_values(rb, count) for _ in range(50)]
        mean = statistics.mean(len(value) for value in itertools.chain(*batches))
        own, peer = partial(rb.sample, count), codec_alone(codec, batches, size)
        report(f"{name}, sample {count}; the codec alone", own, peer, f"{mean:.0f} bytes a value")


def compressed():
    steps, frames = list(pong()), [Frames(["obs", "next_obs"])]
    plain = ReplayBuffer(ROWS, frames=frames, layout="env")
    for step in steps:
        plain.add(step)
    for codec in ("lz4", "zstd", "jpeg"):
        schema = dict.fromkeys(steps[0], Compressed((4, 84, 84), "uint8", codec, 4))
        rb = ReplayBuffer(ROWS, schema=schema, frames=frames, layout="env")
        whole = ReplayBuffer(ROWS, schema=schema, layout="env")
        for step in steps:
            rb.add(step), whole.add(step)
        beside_codec(codec, whole, codec, 4 * FRAME)
        beside_codec(f"{codec} with frames=", rb, codec, FRAME)
        report(
            f"{codec}, sample 256; frames= alone",
            partial(rb.sample, 256),
            partial(plain.sample, 256),
        )
        waits = learning(rb), learning(rb.view(prefetch=2))
        print(
            f"| {codec}, the wait for 32 rows; with prefetch | {waits[0]:,.0f} | {waits[1]:,.0f} |"
        )
        report(f"{codec}, add {ENVS}; frames= alone", adding(rb, steps), adding(plain, steps))


if __name__ == "__main__":
    torch.set_num_threads(1)
    tokens()
    compressed()
