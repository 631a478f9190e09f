"""What is left after clients, the server or the machine die."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest

from helpers import cli, folder_of, python, script, server_command
from rbclient import (
    ArgumentError,
    Field,
    FormatError,
    Prioritized,
    ReplayBuffer,
    StorageError,
    connect,
)
from rbserver.table import system
from tables import assert_tree_exact, section, tree_of


def words(table):
    return section(table, "control").view(np.uint64)


@pytest.mark.long
def test_ten_thousand_clients_attach_and_die_and_leak_nothing(serve):
    server = serve(capacity=16, alpha=1)
    table = folder_of(server) / "tables/replay"
    code = """
        import os, sys, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        rb.add(0)
        for turn in range(int(sys.argv[2])):
            if os.fork() == 0:  # An inherited handle attaches afresh, without asking the server.
                (rb if turn % 10 else rbclient.connect(sys.argv[1], output="numpy")).add(1)
                os.kill(os.getpid(), 9)
            assert os.wait()[1] == 9
    """

    def held_by_server():
        pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
        return len(os.listdir(f"/proc/{server.pid}/fd")), pages, sorted(os.listdir(table))

    python(code, server.address, 200)
    descriptors, pages, files = held_by_server()
    python(code, server.address, 10_000)
    after = held_by_server()
    assert after[0] <= descriptors + 1
    assert after[1] <= pages + 25
    assert after[2] == files
    assert words(table)[7] == 2  # Every one of them had client number 1.
    assert connect(server.address).write_count == 10_202
    assert assert_tree_exact(table) == 16


@pytest.mark.slow
def test_1024_clients_attach_and_one_more_is_told_so(serve, cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[1], 20_000), limits[1]))
    address = serve(capacity=1024).address
    clients = [connect(address, output="numpy") for _ in range(1024)]
    for number, client in enumerate(clients):
        client.add(number)
    with pytest.raises(StorageError, match="1,024 clients"):
        connect(address)
    clients.pop().close()
    assert connect(address)[:].tolist() == list(range(1024))


def test_a_forked_child_does_not_keep_its_dead_parent_alive(serve):
    server = serve(capacity=4)
    code = """
        import os, sys, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        if os.fork() == 0:
            print("forked")
            sys.stdin.read()
    """
    with script(code, server.address) as parent:
        parent.stdout.readline()
        parent.wait()
        with connect(server.address):
            assert words(folder_of(server) / "tables/replay")[7] == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("tables.replay.capacity = 9", "capacity 8, not 9"),
        ("tables.replay = {capacity = 8, alpha = 1}", "no priorities"),
        ("tables.replay = {capacity = 8, schema.x = 'bool'}", "declared schema"),
        ("tables.other.capacity = 8", "leave out"),
        ("tables.first.capacity = 1\ntables.replay.capacity = 9", "capacity 8, not 9"),
    ],
)
def test_a_restart_that_disagrees_refuses_and_deletes_nothing(
    name, serve, tmp_path, config, message
):
    with server_command("--name", name, "--capacity", 8):
        rb = connect(name)
        rb.add({"x": 1})
    (tmp_path / "c.toml").write_text(config)
    with pytest.raises(ArgumentError, match=message):
        serve(tmp_path / "c.toml", name=name)
    rb.add({"x": 2})
    server = serve(capacity=8, name=name)
    assert connect(name)[:]["x"].tolist() == [1, 2]
    assert os.listdir(folder_of(server) / "tables") == ["replay"]


def restart_the_machine(table):
    """As the table sees it: any boot tag in its header is now an earlier boot's."""
    words(table)[8] ^= np.uint64(1 << 40) * (words(table)[8] != 0)


@pytest.mark.parametrize("ending", ["rb.close()", "del rb", "sys.exit()"])
def test_a_table_that_was_closed_is_trusted_after_a_restart(tmp_path, ending):
    opening = (
        "import sys, rbclient; rb = rbclient.ReplayBuffer(4, path=sys.argv[1], output='numpy')"
    )
    python(f"{opening}; rb.add(1); {ending}; import os; os._exit(0)", tmp_path)
    restart_the_machine(tmp_path)
    assert len(ReplayBuffer(4, path=tmp_path)) == 1


def test_a_table_that_was_open_is_not_trusted_until_it_is_recovered(tmp_path):
    code = """
        import os, sys, rbclient
        sampler = rbclient.Prioritized(1)
        rb = rbclient.ReplayBuffer(8, path=sys.argv[1], sampler=sampler, output="numpy")
        rb.extend([1, 2, 3])
        os._exit(0)
    """
    python(code, tmp_path)
    restart_the_machine(tmp_path)
    words(tmp_path)[16:18] = 1  # The page with the cursor and the head reached the disk early,
    tree_of(tmp_path).sums[-1][0] = 0  # as did the tree's.
    for _ in range(2):
        with pytest.raises(FormatError, match=r"machine went down.*snapshot.*recover=True"):
            ReplayBuffer(8, path=tmp_path)
    assert "machine went down" in cli("inspect", tmp_path)
    with ReplayBuffer(8, path=tmp_path, recover=True) as rb:
        rb.add(4)
        assert rb[:].tolist() == [1, 2, 3, 4]
        assert assert_tree_exact(tmp_path) == pytest.approx(4)
    assert len(ReplayBuffer(8, path=tmp_path)) == 4


@pytest.mark.parametrize("client", ["leaves first", "leaves last", "is killed last"])
def test_a_served_table_is_closed_by_whoever_leaves_last(serve, tmp_path, client):
    code = "import sys, rbclient; rb = rbclient.connect(sys.argv[1]); print(); sys.stdin.read()"
    server = serve(capacity=4, dir=tmp_path, schema=Field())
    with script(code, tmp_path) as process:
        process.stdout.readline()
        if client != "leaves first":
            server.stop()
        if client != "is killed last":
            process.communicate()
        server.stop()
    left_open = client == "is killed last"
    restart_the_machine(tmp_path / "tables/replay")
    options = ("--dir", tmp_path, "--capacity", 4)
    if left_open:
        assert "--recover" in cli("serve", *options, status=1)
    with server_command(*options, *["--recover"] * left_open):
        assert connect(tmp_path).add(1) == 0


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.sshfs"])
def test_a_network_file_system_takes_snapshots_but_no_live_table(tmp_path, monkeypatch, kind):
    assert system.file_system(system.Descriptor("/dev/shm", os.O_PATH)) == "tmpfs"
    monkeypatch.setattr(system.locks, "file_system", lambda _: kind)
    with pytest.raises(StorageError, match=f"network file system \\({kind}\\)"):
        ReplayBuffer(4, path=tmp_path / "a/live", sampler=Prioritized())
    ReplayBuffer(4).dumps(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved"]
