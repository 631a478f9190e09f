"""A learner's CPU time with 32 shards, beside bare pyzmq to as many servers. All have keys."""

import contextlib
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import rbserver
import report
from network import bare_channel
from rbclient import Prioritized, connect
from rbserver.shards.members import At
from rbserver.wire import keys
from rbserver.wire.address import parse
from rbserver.wire.attach import attach
from timing import Figure, cpu_s, ratio, take_turns
from workloads import STATE

SHARDS, CALLS, INFO_BYTES, UPDATE_BYTES = 32, 20, 20, 16


class Far(At):
    """Reached over TCP, though it is on this machine."""

    def attach(self, table, pipeline):
        return attach(self.address, table, self.key, pipeline, 5, 5)


def sharded(stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    keys.generate(Path(folder), Path(folder), ["client"], ())
    settings = {"capacity": 10_000, "alpha": 0.6, "listen": "tcp://127.0.0.1:0", "keys": folder}
    servers = [stack.enter_context(rbserver.start(**settings)) for _ in range(SHARDS)]
    for server in servers:
        connect(server.address).extend(STATE.rows(10_000))
    far = [Far(parse(server.tcp_address), f"{folder}/client.key") for server in servers]
    return stack.enter_context(connect(far, sampler=Prioritized())), servers


def learn(rb, rows):
    rb.update_priority(rb.sample(rows, return_info=True)[1], torch.rand(rows))


def exchange(channels, rows):
    for request in (b"", bytes(rows // SHARDS * UPDATE_BYTES)):
        for channel in channels:
            channel.send(request, copy=False)
        for channel in channels:
            channel.recv(copy=False)


def cpu_us(call, clock=time.process_time):
    began = clock()
    for _ in range(CALLS):
        call()
    return (clock() - began) / CALLS * 1e6


def line(rb, servers, rows):
    with contextlib.ExitStack() as stack:
        answer = bytes(rows // SHARDS * (STATE.row_bytes + INFO_BYTES))
        channels = [bare_channel(stack, answer, True) for _ in range(SHARDS)]
        calls = partial(learn, rb, rows), partial(exchange, channels, rows)
        own, bare = take_turns([partial(cpu_us, call) for call in calls])
    each = cpu_us(calls[0], lambda: sum(cpu_s(server.pid) for server in servers)) / SHARDS
    cells = [report.cell(Figure.of(times)) for times in (own, bare)]
    return [f"{rows:,}", *cells, report.cell(ratio(own, bare), "x"), report.number(each)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        rb, servers = sharded(stack)
        lines = [line(rb, servers, rows) for rows in (512, 4096)]
    header = ["Rows", "The client, µs of CPU", "Bare pyzmq", "Ratio", "Each server"]
    report.publish("fan-out", report.table(header, lines))
