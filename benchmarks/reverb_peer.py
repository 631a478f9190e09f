"""Reverb's side of network.py, which runs this in Reverb's own environment.

It reads "LINE SECONDS" from its input, does that for so long, and prints the rows a second.
"""

import subprocess
import sys
import time

import reverb
import tensorflow as tf
from reverb import structured_writer

from workloads import STATE

FILL = 50_000  # Reverb samples a fuller table more slowly, and would take minutes to fill it.
ROW = {name: column[0] for name, column in STATE.rows(1).items()}
SPECS = {name: tf.TensorSpec(value.shape, value.dtype) for name, value in ROW.items()}


def serve():
    selectors = reverb.selectors.Uniform(), reverb.selectors.Fifo()
    limiter = reverb.rate_limiters.MinSize(1)
    server = reverb.Server([reverb.Table("replay", *selectors, FILL, limiter, signature=SPECS)])
    print(server.port, flush=True)
    sys.stdin.read()


def lines(address):
    """Each function moves some rows, and returns how many. One item is one row."""
    client = reverb.Client(address)
    plain = client.trajectory_writer(num_keep_alive_refs=1)
    pattern = structured_writer.pattern_from_transform(
        dict.fromkeys(ROW), lambda step: {name: column[-1] for name, column in step.items()}
    )
    structured = client.structured_writer([structured_writer.create_config(pattern, "replay")])

    def write_plain():
        for _ in range(256):
            plain.append(ROW)
            plain.create_item("replay", 1.0, {name: plain.history[name][-1] for name in ROW})
        plain.flush()
        return 256

    def write_structured():
        for _ in range(256):
            structured.append(ROW)
        structured.flush()
        return 256

    for _ in range(0, FILL, 256):
        write_structured()
    dataset = reverb.TrajectoryDataset.from_table_signature(address, "replay", 1024)
    batches = dataset.batch(256).as_numpy_iterator()
    return {
        "write": [write_plain, write_structured],
        "sample": [lambda: len(next(batches).data["obs"])],
    }


def rate(call, seconds):
    started, rows = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        rows += call()
    return rows / elapsed


if sys.argv[1:] == ["serve"]:
    serve()
else:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, "serve"], **pipes) as process:
        calls = lines(f"localhost:{int(process.stdout.readline())}")
        for request in sys.stdin:
            line, seconds = request.split()
            if line == "sample":  # Use up the rows that it fetched while others took their turns.
                rate(calls[line][0], 1)
            best = max(rate(call, float(seconds)) for call in calls[line])
            time.sleep(1 if line == "sample" else 0)  # And let it fetch again before theirs.
            print(best, flush=True)
        process.kill()
