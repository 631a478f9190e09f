"""The server's life: starting, refusing, idling, dying and stopping."""

import os
import signal
import threading
import time
from pathlib import Path

import msgpack
import pytest
import torch
import zmq

import rbserver
from helpers import background, cli, eventually, folder_of, python, script, server_command
from rbclient import (
    ArgumentError,
    Closed,
    Field,
    Finished,
    NoSuchTable,
    SchemaError,
    StorageError,
    WaitTimeout,
    connect,
)
from rbserver.wire.address import Address


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_clean_stop_frees_the_memory_and_tells_the_clients(name, stop):
    with server_command("--name", name, "--capacity", "1k") as server:
        rb = connect(name)
        rb.add(1)
        server.send_signal(stop)
        assert server.wait(30) == 0
        assert [line.split()[3] for line in server.stderr] == ["started", "stopping,", "stopped;"]
    assert not Address.named(name).folder.exists()
    with pytest.raises(Closed, match="server stopped"):
        rb.sample(1)
    assert f"{name}/tables/replay/data" not in Path("/proc/self/maps").read_text()


def test_a_waiting_client_hears_of_a_stop(serve):
    server = serve(capacity=4)
    rb = connect(server.address)
    threading.Timer(0.2, server.stop).start()
    with pytest.raises(Closed, match="server stopped"):
        rb.sample(1, timeout=None)


def test_with_a_dir_the_files_outlive_the_server_and_a_restart_is_a_new_run(tmp_path):
    folder = tmp_path / ("long " * 40) / "é"  # Beyond what a socket's path may be.
    with rbserver.start(capacity=4, dir=folder):
        rb = connect(folder)
    rb.extend([1, 2])
    rb.finish()
    rb.close()
    with rbserver.start(capacity=4, dir=folder) as server:
        rb = connect(server.address)
        rb.add(3)
        assert rb[:].tolist() == [1, 2, 3]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_killed_server_stops_nobody_and_a_restart_adopts_its_tables(name, serve):
    with server_command("--name", name, "--capacity", 4):
        rb = connect(name)
    rb.extend([1, 2])
    assert rb.sample(1).item() in (1, 2)
    rb.finish()
    serve(name=name, capacity=4)
    assert connect(name)[:].tolist() == [1, 2]
    with pytest.raises(Finished):  # Its clients are still attached, so it is the same run.
        rb.add(3)


def test_a_server_whose_output_nobody_reads_serves(name):
    with background("-m", "rbserver", "serve", "--name", name, "--capacity", 4) as server:
        server.stdout.close()
        assert connect(name).add(1) == 0
        server.terminate()
        assert server.wait(30) == 0


def test_a_second_server_is_refused(serve):
    first = serve(capacity=4)
    with pytest.raises(StorageError, match="already running"):
        rbserver.start(capacity=4, name=first.address)
    assert connect(first.address).add(1) == 0


def test_several_tables(serve, tmp_path):
    config = tmp_path / "two.toml"
    config.write_text("tables.replay.capacity = 8\ntables.weights.capacity = 4")
    address = serve(config).address
    connect(address, table="replay").add(1)
    assert [len(connect(address, table)) for table in ("replay", "weights")] == [1, 0]
    with pytest.raises(ArgumentError, match="'replay', 'weights'"):
        connect(address)
    with pytest.raises(NoSuchTable, match="Did you mean 'weights'"):
        connect(address, "weight")


def test_a_declared_schema_binds_every_client(serve):
    address = serve(capacity=4, schema={"r": Field()}).address
    rb = connect(address)
    assert rb.schema == {"r": Field((), "float32")}
    assert rb[rb.add({"r": 1})]["r"].dtype == torch.float32
    with pytest.raises(SchemaError, match=r"float32.*int64"):
        connect(address, schema={"r": Field((), "int64")})


def test_connect_waits_for_a_server_that_is_starting(name, serve):
    starter = threading.Timer(0.3, lambda: serve(name=name, capacity=4))
    starter.start()
    assert connect(name).capacity == 4
    starter.join()


def test_connect_gives_up_with_advice(name, tmp_path, monkeypatch):
    with pytest.raises(WaitTimeout, match="rbserver serve --name"):
        connect(name, timeout=0)
    monkeypatch.chdir(tmp_path)
    os.mkdir(name)
    with pytest.raises(WaitTimeout, match=f"'./{name}'"):
        connect(name, timeout=0.05)


@pytest.mark.parametrize(
    "address",
    [
        "",
        "a b",
        "\x1b[2J",
        5,
        None,
        "udp://127.0.0.1:1",
        "tcp://x",
        "tcp://a..b:1",
        "tcp://*:1",
        "localhost:1",
    ],
)
def test_bad_addresses_are_refused(address):
    with pytest.raises(ArgumentError) as error:
        connect(address)
    assert str(error.value).isprintable()


def test_a_name_that_links_elsewhere_is_not_trusted(name, tmp_path, cleanup):
    link = Address.named(name).folder
    link.symlink_to(tmp_path)
    cleanup.callback(link.unlink)
    with pytest.raises(StorageError, match="not a folder of this user"):
        rbserver.start(capacity=4, name=name)
    assert list(tmp_path.iterdir()) == []


def test_the_server_is_small_and_idle(serve):
    server = serve(capacity="1M", schema=Field((64,)))
    connect(server.address).add(torch.zeros(64))
    proc = Path(f"/proc/{server.pid}")
    mapped = (proc / "maps").read_text()
    assert "libtorch" not in mapped and "_multiarray_umath" not in mapped

    def wakeups():
        lines = [
            line for task in proc.glob("task/*/status") for line in task.read_text().split("\n")
        ]
        return [line for line in lines if "ctxt_switches" in line]

    def sleeps_undisturbed():
        before = wakeups()
        time.sleep(1.1)
        return wakeups() == before

    eventually(sleeps_undisturbed, 10)


def test_garbage_and_other_versions_get_an_answer_and_harm_nothing(serve):
    server = serve(capacity=4)
    with zmq.Context() as context, context.socket(zmq.REQ) as channel:
        channel.linger, channel.rcvtimeo = 0, 30_000
        channel.connect(f"ipc://{folder_of(server)}/control")
        for frame, complaint in [
            (b"\xc1", "not in rbserver's protocol"),
            (b"", "not in rbserver's protocol"),
            (b"\x91" * 5000, "not in rbserver's protocol"),
            (msgpack.packb({"version": 99}), "version 99"),
            (msgpack.packb({"version": 1, "op": [1]}), "unknown"),
        ]:
            channel.send(frame)
            assert complaint in msgpack.unpackb(channel.recv())["error"]
    assert connect(server.address).capacity == 4


def test_a_started_server_goes_with_its_parent():
    code = "import rbserver, time; print(rbserver.start(capacity=4).address); time.sleep(99)"
    with script(code) as parent:
        folder = Address.named(parent.stdout.readline().strip()).folder
        assert folder.exists()
    eventually(lambda: not folder.exists())


def test_a_started_server_that_was_killed_leaves_nothing_once_stopped():
    with rbserver.start(capacity=4) as server:
        connect(server.address).add(1)
        os.kill(server.pid, signal.SIGKILL)
    assert not folder_of(server).exists()


def test_a_forked_child_does_not_stop_its_parents_server():
    code = """
        import os, sys, rbclient, rbserver
        with rbserver.start(capacity=4) as server:
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(rbclient.connect(server.address, timeout=0).capacity)
    """
    assert python(code) == "4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--capacity"),
        (["--capacity", "many"], "whole number"),
        (["--min_size", "5"], "Did you mean '--min-size'"),
        (["missing.toml"], "No such file"),
        (["--capacity", "1", "--dir", "/dev/null/x"], "Not a directory"),
    ],
)
def test_the_command_explains_mistakes_in_one_line(arguments, message):
    complaint = cli("serve", *arguments, status=1)
    assert message in complaint
    assert complaint.count("\n") == 1


def test_start_suggests_a_setting():
    with pytest.raises(ArgumentError, match="Did you mean 'min_size'"):
        rbserver.start(capacity=4, minsize=2)
