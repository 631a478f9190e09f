"""Lost answers, dead servers and dropped links: nothing is stored twice, and nobody hangs."""

import secrets
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import variants
from helpers import OPEN_PORT, eventually, freeze, in_thread, process_state
from network import Proxy, Service
from rbclient import (
    Closed,
    Finished,
    Prioritized,
    Slice,
    Unreachable,
    WaitTimeout,
    WithoutReplacement,
    connect,
)
from rbserver.table.receipts import Receipts
from tables import assert_tree_exact


@pytest.fixture
def service(cleanup, tmp_path):
    return lambda *flags, **options: Service(
        cleanup, tmp_path / "server", "--capacity", 100, *flags, **options
    )


def stored(address):
    with connect(address, sampler=WithoutReplacement(shuffle=False), output="numpy") as rb:
        return next(rb.batches(1000)).tolist()


def whole_streams(address, steps):
    with connect(address, window=Slice(steps, end_key=None), output="numpy", timeout=0) as rb:
        return np.unique(rb.sample(50), axis=0).tolist()


@pytest.mark.parametrize("pipeline", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_writes_whose_answers_were_lost_are_stored_once(service, cleanup, pipeline, restart):
    server = service()
    proxy = Proxy(cleanup, server.address)
    local = connect(server.folder)
    rb = connect(proxy.address, layout="time", output="numpy", pipeline=pipeline)
    rb.add(0)
    rb.flush()
    proxy.deaf = True
    if pipeline:
        for step in (1, 2, 3):
            rb.add(step)

    def trouble():
        eventually(lambda: len(local) == 4)
        if restart:
            server.kill()
            server.start()
        proxy.cut()

    done = in_thread(trouble)
    if not pipeline:
        assert rb.extend(np.array([1, 2, 3])).tolist() == [1, 2, 3]
    rb.flush()
    done.result()
    rb.add(4)
    rb.close()
    assert (stored(server.folder), local.write_count) == ([0, 1, 2, 3, 4], 5)
    assert whole_streams(server.folder, 5) == [[0, 1, 2, 3, 4]]


def test_a_lost_answer_neither_loses_a_queues_rows_nor_clears_twice(service, cleanup):
    server = service("--kind", "queue", "--rights", "clear")
    proxy, local = Proxy(cleanup, server.address), connect(server.folder, output="numpy")
    local.extend(np.arange(6))
    rb = connect(proxy.address, output="numpy")

    def trouble(left, then):
        eventually(lambda: len(local) == left)
        then()
        proxy.cut()

    proxy.deaf, done = True, in_thread(trouble, 4, lambda: None)
    assert rb.sample(2).tolist() == [0, 1]
    done.result()
    proxy.deaf, done = True, in_thread(trouble, 0, lambda: local.add(9))
    rb.clear()
    done.result()
    assert rb.sample(1, timeout=0).tolist() == [9]


RING_STEPS = ["ids taken", "about to raise head", "head raised"]
ROW_STEPS = ["claimed", "about to publish", "published"]


@pytest.mark.parametrize(
    ("kind", "step", "after"),
    [
        *[("replay", step, 1) for step in RING_STEPS],
        *[("replay", step, after) for step in ROW_STEPS for after in (2, 5)],
        ("queue", "ids taken", 1),
        *[("queue", step, after) for step in ("about to accept", "accepted") for after in (2, 5)],
    ],
)
@pytest.mark.slow
def test_a_server_killed_in_mid_write_stores_the_rest_and_no_more(service, kind, step, after):
    env = {**variants.stoppable(), "RB_STOP_AT": step, "RB_STOP_AFTER": str(after)}
    server = service(*(["--kind", "queue"] if kind == "queue" else ["--alpha", 1]), env=env)
    rb, local = connect(server.address, layout="env_time", output="numpy"), connect(server.folder)
    rb.extend(np.array([[0], [100]]))
    taken = []

    def trouble():
        eventually(lambda: process_state(server.process.pid) == "T")
        server.kill()
        for _ in range(4 if kind == "queue" else 0):  # Others lap the slot in question.
            local.extend(np.full(60, -1))
            while len(local):
                taken.extend(local.sample(1).tolist())
        server.start(variants.stoppable())

    done = in_thread(trouble)
    slots, info = rb.extend(np.array([[1, 2, 3], [101, 102, 103]]), return_info=True)
    done.result()
    rb.extend(np.array([[4], [104]]))
    expected = [row for step in range(5) for row in (step, 100 + step)]
    assert (np.diff(info["row_id"].T.ravel()) > 0).all()
    if kind == "queue":
        local.add(-2)
        while taken[-1] != -2:
            taken.extend(local.sample(1).tolist())
        assert [row for row in taken if row >= 0] == expected
        return
    assert (stored(server.folder), local.write_count) == (expected, 10)
    assert local[slots].tolist() == [[1, 2, 3], [101, 102, 103]]
    assert whole_streams(server.folder, 5) == [expected[::2], expected[1::2]]
    connect(server.folder, sampler=Prioritized()).sample(500)  # A draw drops a dead leaf.
    assert assert_tree_exact(server.folder / "tables/replay") == 10


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_waiting_client_and_a_pass_ride_out_a_restart(service, stop):
    server = service("--min-size", 10)
    rb = connect(server.address, sampler=WithoutReplacement(), output="numpy")
    rb.extend(np.arange(9))
    waiting = in_thread(rb.sample, 4)
    eventually(lambda: any(client["waiting"] for client in rb.stats()["clients"]))

    def restart():
        server.process.send_signal(stop)
        server.process.wait()
        server.start()

    restart()
    rb.add(9)
    first = waiting.result(30)
    restart()
    assert sorted([*first, *rb.sample(6, timeout=0)]) == list(range(10))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.wide
def test_a_client_that_waits_when_the_server_dies_is_told_within_its_timeout(service, fault):
    server = service()
    rb, local = connect(server.address), connect(server.folder)
    began, waiting = time.monotonic(), in_thread(rb.sample, 1, timeout=4)
    eventually(lambda: any(client["waiting"] for client in local.stats()["clients"]))
    server.process.send_signal(fault)
    with pytest.raises(Unreachable, match=r"server at tcp://.* could not be reached within 4 s"):
        waiting.result(30)
    assert time.monotonic() - began < 10  # Far short of the handle's ten minutes.


def test_a_write_to_a_server_that_is_gone_says_whether_it_may_be_stored(service):
    server = service()
    rb = connect(server.address, layout="time", output="numpy")
    rb.add(0)
    freeze(server.process)
    with pytest.raises(Unreachable, match="may or may not have been stored") as caught:
        rb.add(1, timeout=0)
    assert not isinstance(caught.value, WaitTimeout)
    server.kill()
    with pytest.raises(Unreachable, match="was not stored"):
        rb.add(1, timeout=0)
    server.start()
    rb.extend(np.array([2, 3]))
    assert whole_streams(server.folder, 2) == [[2, 3]]  # And never 0 followed by 2.


def test_a_run_stays_finished_across_a_crash(service):
    server = service("--rights", "finish")
    rb = connect(server.address)
    rb.finish()
    server.kill()
    server.start()
    with pytest.raises(Finished):
        rb.add(1)


def test_a_table_that_was_deleted_is_not_mistaken_for_its_successor(serve):
    first = serve(capacity=4, **OPEN_PORT)
    rb, idle = connect(first.tcp_address), connect(first.tcp_address)
    waiting = in_thread(rb.sample, 1)
    eventually(lambda: any(client["waiting"] for client in idle.stats()["clients"]))
    first.stop()
    assert isinstance(waiting.exception(30), Closed)
    serve(capacity=4, **{**OPEN_PORT, "listen": first.tcp_address})
    with pytest.raises(Closed, match="Connect again"):
        idle.add(1)


def test_receipts_outlive_their_server_and_the_longest_absent_writer_makes_way(tmp_path):
    names = [secrets.token_bytes(16) for _ in range(4097)]
    receipts = Receipts(tmp_path)
    for name in names[:-1]:
        receipts.take(name).finish(5)
    reopened = Receipts(tmp_path)
    assert reopened.identity == receipts.identity
    assert not reopened.take(names[0]).begin(5)
    assert reopened.take(names[-1]).begin(1)
    assert [name in reopened for name in names[:3]] == [True, False, True]


COLLECTOR = """
import os, sys, numpy as np, rbclient
key, number, enough = sys.argv[1:]
rb = rbclient.connect("tcp://10.77.0.1:5555", key=key, pipeline=number == "1", output="numpy")
count = 0
while not os.path.exists(enough):
    rb.extend(int(number) << 32 | count + np.arange(3))
    count += 3
rb.flush()
print(count)
"""


@pytest.fixture
def machines(cleanup):
    """Two network namespaces with a link between them. Returns a command prefix for each."""
    names = [f"rb-{secrets.token_hex(4)}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs root and iproute2")
    cleanup.callback(subprocess.run, ["ip", "netns", "del", names[0]])
    subprocess.run(["ip", "netns", "add", names[1]], check=True)
    cleanup.callback(subprocess.run, ["ip", "netns", "del", names[1]])
    pair = f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}"
    subprocess.run(["ip", *pair.split()], check=True)
    for number, name in enumerate(names, 1):
        for command in (f"address add 10.77.0.{number}/24 dev eth0", "link set eth0 up"):
            subprocess.run(["ip", "-n", name, *command.split()], check=True)
    return [["ip", "netns", "exec", name] for name in names]


@pytest.mark.slow
def test_a_dropped_link_between_two_machines(machines, cleanup, tmp_path):
    def start(machine, *arguments):
        command = [*machine, sys.executable, *map(str, arguments)]
        process = cleanup.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        )
        cleanup.callback(process.kill)
        return process

    def connections():
        listing = [*machines[1], "ss", "-Htn", "state", "established"]
        return subprocess.check_output(listing).count(b"\n")

    keys, folder, enough = tmp_path / "keys", tmp_path / "server", tmp_path / "enough"
    assert start([], "-m", "rbserver", "keygen", keys).wait() == 0
    flags = ("--dir", folder, "--capacity", "3M", "--listen", "tcp://*:5555", "--keys", keys)
    start(machines[0], "-m", "rbserver", "serve", *flags)
    collectors = [
        start(machines[1], "-c", COLLECTOR, keys / "client.key", n, enough) for n in (0, 1)
    ]
    local = connect(folder, sampler=WithoutReplacement(shuffle=False), output="numpy")
    eventually(lambda: sum(client["write_count"] > 30 for client in local.stats()["clients"]) == 2)

    subprocess.run([*machines[0], "ip", "link", "set", "eth0", "down"], check=True)
    asking = ("-m", "rbserver", "health", "tcp://10.77.0.1:5555", "--key", keys / "client.key")
    assert start(machines[1], *asking).wait(30) == 1
    eventually(lambda: connections() == 0 and len(local.stats()["clients"]) == 1, 60)
    subprocess.run([*machines[0], "ip", "link", "set", "eth0", "up"], check=True)
    eventually(lambda: sum(client["write_count"] > 30 for client in local.stats()["clients"]) == 2)

    enough.touch()
    counts = [int(collector.communicate(timeout=60)[0]) for collector in collectors]
    rows = np.concatenate(list(local.batches(100_000)))
    for number, count in enumerate(counts):
        assert np.array_equal(rows[rows >> 32 == number], number << 32 | np.arange(count))
