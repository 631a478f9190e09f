"""Time TCP on loopback, beside Reverb and beside a bare pyzmq transfer of the same bytes.

    python benchmarks/network.py [PYTHON THAT HAS REVERB]

Every server is a process of its own. The contenders take turns, and each figure is the median turn.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import zmq

import rbclient
import rbserver
import report
from timing import Figure, ratio, take_turns
from workloads import PIXELS, STATE

TURNS, TURN_S, REVERB_TURN_S = 15, 0.2, 0.5
# A workload, whether it writes, and the rows of one call.
LINES = [(STATE, True, 64), (STATE, False, 256), (PIXELS, True, 32), (PIXELS, False, 32)]


def rate(call, rows, finish=lambda: None):
    started, calls = time.perf_counter(), 0
    while time.perf_counter() - started < TURN_S:
        call()
        calls += 1
    finish()
    return calls * rows / (time.perf_counter() - started)


def ours(stack, workload, writing, count, keys, pipeline=False):
    access = {"keys": keys} if keys else {"insecure": True}
    server = rbserver.start(capacity=workload.capacity, listen="tcp://127.0.0.1:0", **access)
    stack.enter_context(server)
    with rbclient.connect(server.address) as local:
        workload.fill(local.extend)
    key = keys and Path(keys, "client.key")
    rb = stack.enter_context(rbclient.connect(server.tcp_address, key=key, pipeline=pipeline))
    rows = {name: torch.from_numpy(column) for name, column in workload.rows(count).items()}
    call = (lambda: rb.extend(rows)) if writing else (lambda: rb.sample(count))
    return lambda: rate(call, count, rb.flush)


def echo(answer, secret, pipe):
    channel = zmq.Context().socket(zmq.ROUTER)
    if secret:
        channel.curve_server, channel.curve_secretkey = True, secret
    pipe.send(channel.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        route, request = channel.recv_multipart(copy=False)
        channel.send_multipart([route, b"" if len(request) else answer], copy=False)


def bare_channel(stack, answer, curve):
    """To a server that gives `answer` to an empty request, and an empty one to any other."""
    public, secret = zmq.curve_keypair() if curve else (None, None)
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=echo, args=(answer, secret, theirs)
    )
    process.start()
    stack.callback(process.kill)
    channel = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
    if curve:
        channel.curve_serverkey = public
        channel.curve_publickey, channel.curve_secretkey = zmq.curve_keypair()
    channel.connect(f"tcp://127.0.0.1:{ours.recv()}")
    return channel


def bare(stack, workload, writing, count, curve):
    """One frame there and one back, with no copy on either side."""
    payload = b"".join(workload.rows(count).values())
    channel, request = bare_channel(stack, payload, curve), payload * writing
    return lambda: rate(
        lambda: (channel.send(request, copy=False), channel.recv(copy=False)), count
    )


def reverb(stack, writing):
    command = [sys.argv[1], Path(__file__).with_name("reverb_peer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))

    def turn():
        print("write" if writing else "sample", REVERB_TURN_S, file=process.stdin)
        return float(process.stdout.readline())

    turn()
    return turn


def measure(line, keys):
    workload, writing, _ = line
    with contextlib.ExitStack() as stack:
        turns = {"bare": bare(stack, *line, False), "bare, keys": bare(stack, *line, True)}
        for suffix, folder in (("", None), (", keys", keys)):
            turns[f"ours{suffix}"] = ours(stack, *line, folder)
            if writing:
                turns[f"pipelined{suffix}"] = ours(stack, *line, folder, pipeline=True)
        if workload is STATE and sys.argv[1:]:
            turns["Reverb"] = reverb(stack, writing)
        return dict(zip(turns, take_turns(list(turns.values()), TURNS), strict=True))


def rows_of(line, rates):
    title = f"{line[0].name}: {'extend' if line[1] else 'sample'} {line[2]}"
    for name in ("ours", "pipelined")[: 1 + line[1]]:
        pair, peer = (rates[name], rates[f"{name}, keys"]), rates.get("Reverb")
        bare_pair = rates["bare"], rates["bare, keys"]
        yield [
            title + ", pipelined" * (name != "ours"),
            *(report.cell(own and Figure.of(own)) for own in (*pair, peer)),
            f"{ratio(*reversed(pair)).median:.0%}",
            " / ".join(f"{ratio(own, peer).median:.0f}x" for own in pair if peer),
            " / ".join(f"{ratio(*two).median:.0%}" for two in zip(pair, bare_pair, strict=True)),
        ]


def main():
    torch.set_num_threads(1)
    os.environ.pop("RBSERVER_KEY", None)
    with tempfile.TemporaryDirectory() as keys:
        keygen = [sys.executable, "-m", "rbserver", "keygen", keys]
        subprocess.run(keygen, check=True, stdout=subprocess.DEVNULL)
        rows = [row for line in LINES for row in rows_of(line, measure(line, keys))]
    shares = ["With keys, of insecure", "Times Reverb", "Of bare pyzmq"]
    header = ["Rows a second", "Insecure", "With keys", "Reverb", *shares]
    report.publish("network", report.table(header, rows))


if __name__ == "__main__":
    main()
