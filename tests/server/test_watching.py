"""stats(), status, top, health and the metrics page."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from helpers import OPEN_PORT, cli, eventually, folder_of, freeze, in_thread, script, server_command
from rbclient import Empty, Prioritized, Slice, WaitTimeout, WithoutReplacement, connect
from tables import section


def test_stats_count_what_happened(make):
    rb = make(10, sampler=Prioritized(), output="numpy")
    before = rb.stats()
    assert (before["rows"], before["bytes"], before["replay_ratio"]) == (0, 0, None)
    _, old = rb.extend(np.arange(4), return_info=True)
    rb.extend(np.arange(4, 12))
    rb.update_priority(old, 1.0)
    ages = 11 - np.concatenate([rb.sample(20), rb.sample(4)])
    stats = rb.stats()
    expected = {"kind": "replay", "rows": 10, "fill": 1, "write_count": 12, "sample_count": 24}
    assert stats.items() >= {**expected, "replay_ratio": 2, "stale_updates": 2}.items()
    assert stats["sample_age"] == pytest.approx(ages.mean())
    assert stats["bytes"] > 10 * 8
    assert stats["write_rate"] * max(stats["interval_s"], 1e-3) == pytest.approx(12)
    (client,) = stats["clients"]
    assert (client["write_count"], client["sample_count"], client["stalled"]) == (12, 24, False)
    assert client["sample_rate"] == pytest.approx(stats["sample_rate"])
    assert f":{os.getpid()}" in client["name"]
    later = rb.stats()
    assert (later["write_rate"], later["sample_age"], later["write_count"]) == (0, None, 12)


def test_a_slices_age_is_that_of_its_real_steps(make):
    window = Slice(4, end_key=None, pad="tail")
    rb = make(10, layout="time", window=window, sampler=WithoutReplacement(), output="numpy")
    rb.extend(np.arange(3))
    rb.sample(3)
    assert rb.stats()["sample_age"] == pytest.approx(np.mean([2, 1, 0, 1, 0, 0]))


def test_waits_are_charged_to_the_side_that_waited(serve):
    rb = connect(serve(capacity=1, kind="queue").address)
    with pytest.raises(Empty):
        rb.sample(1, timeout=0.2)
    assert (rb.stats()["samplers_blocked_s"] > 0.1, rb.stats()["writers_blocked_s"]) == (True, 0)
    rb.add(1)
    with pytest.raises(WaitTimeout):
        rb.add(1, timeout=0.2)
    assert rb.stats()["writers_blocked_s"] > 0.1
    writing = in_thread(rb.add, 1)
    eventually(lambda: rb.stats()["clients"][0]["waiting"] == "write")
    rb.sample(1)
    writing.result(30)
    assert rb.stats()["clients"][0]["waiting"] is None


COLLECTOR = """
    import sys, time, rbclient
    sys.argv[0] = "\\x1b[2Jcollector"
    rb = rbclient.connect(sys.argv[1], output="numpy")
    while True:
        rb.add(1)
        time.sleep(0.002)
"""


@pytest.mark.slow
def test_status_shows_each_client_and_which_has_stalled(serve):
    server = serve(capacity=100_000, **OPEN_PORT)
    rb = connect(server.address)

    def status(address):
        table = json.loads(cli("status", address, "--json", "--interval", 0.3))["tables"]["replay"]
        assert table.keys() == rb.stats().keys()
        return {int(client["name"].rpartition(":")[2]): client for client in table["clients"]}

    with (
        script(COLLECTOR, server.address) as local,
        script(COLLECTOR, server.tcp_address) as remote,
    ):
        eventually(lambda: sum(client["write_count"] > 0 for client in rb.stats()["clients"]) == 2)
        freeze(local)
        records = section(folder_of(server) / "tables/replay", "clients").view(np.int64)
        records[16 * status(server.address)[local.pid]["number"] + 5] -= 60_000  # A minute passes.
        clients = status(server.tcp_address)
        assert {pid: client["stalled"] for pid, client in clients.items()} == {
            os.getpid(): False,
            local.pid: True,
            remote.pid: False,
        }
        assert clients[remote.pid]["write_rate"] > 0 == clients[local.pid]["write_rate"]
        text = cli("status", server.address, "--interval", 0.1)
        assert "of 100,000 rows" in text
        assert "stalled 6" in text
        assert "?[2Jcollector" in text and "\x1b" not in text
    eventually(lambda: len(rb.stats()["clients"]) == 1)


def test_top_redraws_rides_out_a_stop_and_restores_the_terminal(serve):
    server = serve(capacity=1000)
    rb, (screen, terminal) = connect(server.address), pty.openpty()
    command = [
        sys.executable,
        "-m",
        "rbserver",
        "top",
        server.address,
        "--interval=0.1",
        "--timeout=0.2",
    ]

    def shows(text):
        seen, deadline = b"", time.monotonic() + 30
        while text.encode() not in seen:
            assert select.select([screen], [], [], max(deadline - time.monotonic(), 0))[0], seen
            seen += os.read(screen, 65536)

    with (
        subprocess.Popen(command, stdin=terminal, stdout=terminal) as top,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(top.kill)
        shows("0 of 1,000 rows")
        rb.extend(np.arange(250))
        shows("250 of 1,000 rows")
        server.stop()
        shows("does not answer")
        os.write(screen, b"q")
        shows("\x1b[?1049l")
        assert top.wait(30) == 0
    assert "needs a terminal" in cli("top", server.address, status=1)


@pytest.mark.slow
def test_health(serve):
    server = serve(capacity=4, **OPEN_PORT)
    for address in (server.address, server.tcp_address):
        assert "'replay'" in cli("health", address)
    os.kill(server.pid, signal.SIGSTOP)
    try:
        for address in (server.address, server.tcp_address):
            assert "No server answered" in cli("health", address, "--timeout", 0, status=1)
    finally:
        os.kill(server.pid, signal.SIGCONT)


def test_metrics(name):
    with server_command("--name", name, "--capacity", 8, "--metrics", 0) as process:
        url = [process.stdout.readline() for _ in range(2)][-1].split()[1]
        assert url.startswith("http://127.0.0.1:")
        rb = connect(name)
        rb.extend(np.arange(5))
        rb.sample(3)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
    samples = {sample.name: sample for family in families for sample in family.samples}
    expected = {
        "rows": 5,
        "capacity_rows": 8,
        "written_rows_total": 5,
        "client_sampled_rows_total": 3,
    }
    assert {key: samples[f"rbserver_{key}"].value for key in expected} == expected
    assert samples["rbserver_rows"].labels == {"table": "replay"}


def test_status_and_the_metrics_show_each_task(name):
    flags = "--name", name, "--capacity", 8, "--tasks", "score,train", "--metrics", 0
    with server_command(*flags) as process:
        url = [process.stdout.readline() for _ in range(2)][-1].split()[1]
        queue = connect(name)
        queue.extend(np.arange(5))
        queue.take(2, task="score").finish()
        queue.remove(np.array([4]))
        lines = [line.split() for line in cli("status", name, "--interval", 0.01).splitlines()]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            metrics = page.read().decode()
    assert ["score", "2", "0", "2", "0", "1"] in [line[:6] for line in lines]
    assert 'rbserver_task_backlog_rows{table="replay",task="train"} 4.0' in metrics


def test_a_server_may_leave_once_the_run_is_over_and_everybody_has_gone(name):
    with server_command("--name", name, "--capacity", 8, "--exit-when-finished") as process:
        connect(name).close()
        with connect(name) as rb:
            rb.finish()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1.2)
        assert process.wait(30) == 0
