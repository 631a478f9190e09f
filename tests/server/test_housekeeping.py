"""A server deletes only what is its own, says what is wrong, and outlives its ports' limits."""

import contextlib
import json
import os
import resource
import shutil
import socket
import sys
import urllib.request

import pytest
import zmq

import rbserver
from helpers import OPEN_PORT, ROOT, cli, eventually, python, server_command
from rbclient import Closed, Prioritized, ReplayBuffer, StorageError, connect
from rbserver.service import config as configs
from rbserver.service import connections, launch
from rbserver.wire.address import Address, Endpoint


@pytest.fixture
def config(tmp_path, name):
    def write(capacity=1000, snapshots="", table=""):
        path = tmp_path / "server.toml"
        path.write_text(
            f'name = "{name}"\n[tables.replay]\ncapacity = {capacity}\n{table}\n'
            f'[snapshots]\ndir = "saved"\n{snapshots}'
        )
        return path

    return write


def saved(tmp_path):
    """The rows of each snapshot, by its number."""
    found = {}
    for file in sorted(tmp_path.glob("saved/replay/*/snapshot.rbs")):
        with contextlib.suppress(ValueError, OSError), ReplayBuffer(1000, output="numpy") as rb:
            rb.loads(file.parent)
            found[int(file.parent.name)] = sorted(rb[:].tolist())
    return found


@pytest.mark.parametrize("by", ["name", "dir"])
def test_a_server_whose_folder_was_removed_leaves_its_successors_alone(serve, name, tmp_path, by):
    place = {"name": name} if by == "name" else {"dir": tmp_path / "run"}
    first = serve(capacity=8, **place)
    connect(first.address).add(1)
    shutil.rmtree(Address.parse(first.address).folder)
    second = serve(capacity=8, **place)
    attached = connect(second.address)
    attached.add(2)
    first.stop()
    attached.add(3)
    assert connect(second.address, timeout=5)[:].tolist() == [2, 3]


def test_clearing_up_spares_a_server_that_has_taken_the_name(serve, name):
    connect(serve(capacity=8, name=name).address).add(1)
    with pytest.raises(StorageError, match="already running"):
        launch.clear_up(configs.load(None, {"capacity": 8}, name))
    assert len(connect(name)) == 1


def test_a_server_whose_folder_is_removed_says_so_and_saves_what_it_has_open(
    config, name, tmp_path
):
    with server_command(config(), "--listen", "tcp://127.0.0.1:0", "--insecure") as server:
        remote = server.stdout.readline().split("'")[1]
        rb = connect(name)
        rb.add(0)
        shutil.rmtree(Address.named(name).folder)
        assert "started" in server.stderr.readline()
        assert "RemoveIPC" in server.stderr.readline()
        eventually(lambda: saved(tmp_path) == {1: [0]})
        rb.add(1)
        connect(remote).add(2)
        assert "were removed" in cli("health", remote, status=1)
        server.terminate()
        assert server.wait(60) == 0
    assert saved(tmp_path)[2] == [0, 1, 2]
    with pytest.raises(Closed):
        rb.add(3)


def test_a_snapshot_that_was_restored_in_part_is_never_rotated_away(config, name, serve, tmp_path):
    with serve(config(snapshots="keep = 1")):
        connect(name).extend(list(range(1000)))
    for writes in (0, 1, 1):
        with server_command(config(10, "keep = 1")) as server:
            news = server.stderr.readline()
            assert ("10 of the 1,000 rows" in news) == (len(saved(tmp_path)) == 1)
            for _ in range(writes):
                connect(name).add(-1)
            server.terminate()
            assert server.wait(60) == 0
    assert saved(tmp_path) == {1: list(range(1000)), 3: [-1, -1, *range(992, 1000)]}


def test_an_unchanged_table_is_saved_again_only_if_its_snapshot_is_damaged(
    config, name, serve, tmp_path
):
    path = config(table="alpha = 1")
    with serve(path):
        connect(name).extend([1, 2])
    serve(path).stop()
    assert list(saved(tmp_path)) == [1]
    with serve(path):
        connect(name, sampler=Prioritized()).update_priority([0], 9.0)
    assert list(saved(tmp_path)) == [1, 2]
    with serve(path), (tmp_path / "saved/replay/000002/snapshot.rbs").open("r+b") as file:
        file.seek(62)
        file.write(b"\xff")
        file.flush()
    assert list(saved(tmp_path)) == [1, 3]


@pytest.mark.parametrize("place", [62, -3], ids=["in a row", "in the trailer"])
def test_a_damaged_snapshot_does_not_count_as_kept(config, name, serve, tmp_path, place):
    rb = ReplayBuffer(8)
    for number in (1, 2, 3):
        rb.add(number)
        rb.dumps(tmp_path / f"saved/replay/00000{number}")
    with (tmp_path / "saved/replay/000003/snapshot.rbs").open("r+b") as file:
        file.seek(place, os.SEEK_SET if place > 0 else os.SEEK_END)
        file.write(b"\xff")
    with serve(config(snapshots="keep = 2")):
        connect(name).add(4)
    assert saved(tmp_path) == {2: [1, 2], 4: [1, 2, 4]}


def test_failed_timed_snapshots_show_until_one_succeeds(config, name, tmp_path):
    with server_command(config(snapshots="every = 0.1"), "--metrics", 0) as server:
        page = next(line for line in server.stdout if "Metrics" in line).split()[-1]

        def failing():
            with urllib.request.urlopen(page) as answer:
                return b'rbserver_snapshot_failed{table="replay"} 1.0' in answer.read()

        assert not failing()
        (tmp_path / "saved/replay").touch()
        connect(name).add(1)
        eventually(failing)
        assert "Cannot save the table 'replay'" in cli("health", name, status=1)
        assert "Problem: Cannot save" in cli("status", name, "--interval", 0)
        assert json.loads(cli("status", name, "--json", "--interval", 0))["problems"]
        (tmp_path / "saved/replay").unlink()
        eventually(lambda: not failing())
        assert cli("health", name).startswith("Healthy")


def is_cut(connection):
    connection.setblocking(False)
    try:
        while connection.recv(100):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


@pytest.mark.parametrize("port", ["metrics", "tcp", "control"])
def test_idle_connections_are_capped_and_tables_are_served_meanwhile(name, cleanup, port):
    flags = "--name", name, "--capacity", 8, "--metrics", 0, "--insecure", "--listen"
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))  # noqa: E731
    rbserver.table.system.raise_file_limit()
    with server_command(*flags, OPEN_PORT["listen"], preexec_fn=limit) as server:
        remote, _, page = (server.stdout.readline() for _ in range(3))
        remote, page = remote.split("'")[1], page.split()[-1]
        early = connect(remote)
        places = {
            "metrics": (socket.AF_INET, ("127.0.0.1", int(page.split(":")[2].split("/")[0]))),
            "tcp": (socket.AF_INET, tuple(Endpoint.parse(remote))),
            "control": (socket.AF_UNIX, str(Address.named(name).folder / "control")),
        }
        family, place = places[port]
        idle = []
        for count in range(1, 1101):
            idle.append(cleanup.enter_context(socket.socket(family)))
            idle[-1].connect(place)
            if count % 100 == 0:
                connect(name, timeout=20).add(count)
        eventually(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) < 500)
        assert is_cut(idle[0])
        assert len(early) == len(connect(remote, timeout=20)) == 8
        with urllib.request.urlopen(page) as answer:
            assert b'rbserver_rows{table="replay"} 8' in answer.read()


@pytest.mark.slow
def test_connections_that_idle_are_cut_unless_they_have_a_session(name, cleanup):
    flags = "--name", name, "--capacity", 8, "--metrics", 0, "--insecure", "--listen"
    with server_command(*flags, OPEN_PORT["listen"]) as server, zmq.Context() as context:
        remote, _, page = (server.stdout.readline() for _ in range(3))
        remote, rb = remote.split("'")[1], connect(remote.split("'")[1])
        scraper = socket.create_connection(("127.0.0.1", int(page.split(":")[3].split("/")[0])))
        ends, silent = [], []
        for place in (remote, f"ipc://{Address.named(name).folder}/control"):
            silent.append(context.socket(zmq.DEALER))
            ends.append(silent[-1].get_monitor_socket(zmq.EVENT_DISCONNECTED))
            silent[-1].connect(place)
        try:
            assert not any(end.poll(connections.IDLE_S * 200) for end in ends)
            assert all(end.poll(connections.IDLE_S * 3000) for end in ends)
            eventually(lambda: is_cut(cleanup.enter_context(scraper)))
            assert len(connect(name).stats()["clients"]) == 2 and len(rb) == 0
        finally:
            context.destroy(0)


def test_start_works_when_python_prints_as_it_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hello')")
    code = """
        import rbclient, rbserver
        with rbserver.start(capacity=4) as server:
            print(len(rbclient.connect(server.address, output="numpy")))
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert python(code, env={**os.environ, "PYTHONPATH": path}).split() == ["hello", "0"]


def test_start_works_when_the_package_was_appended_to_the_path(tmp_path, config):
    python("import sys, venv; venv.create(sys.argv[1], symlinks=True)", tmp_path / "bare")
    shutil.copytree(ROOT / "rbserver", tmp_path / "copy/rbserver")
    shutil.copy(rbserver.table._native.__file__, tmp_path / "copy/rbserver/table")
    places = [str(tmp_path / "copy"), str(ROOT / "client"), *sys.path]
    code = f"""if True:
        import sys
        sys.path += {places!r}
        import rbclient, rbserver
        with rbserver.start({str(config())!r}) as server:
            rbclient.connect(server.address, output="numpy").add(7)
    """
    python(
        "import os, sys; os.execv(sys.argv[1], sys.argv[1:])",
        tmp_path / "bare/bin/python",
        "-c",
        code,
        cwd=tmp_path,
    )
    assert saved(tmp_path) == {1: [7]}


def test_the_end_of_a_stream_is_a_change_that_gets_saved(config, name, serve, tmp_path):
    with serve(config(snapshots="every = 0.1")):
        rb = connect(name, layout="time")
        rb.extend([1, 2, 3])
        eventually(lambda: [1, 2, 3] in saved(tmp_path).values())
        newest = max(saved(tmp_path))
        rb.new_stream()
    assert max(saved(tmp_path)) > newest


def test_any_number_of_connections_may_come_while_nobody_counts_them(tmp_path):
    code = """
        import socket, sys, zmq
        from rbserver.service.connections import Connections
        with zmq.Context() as context, context.socket(zmq.ROUTER) as channel:
            connections = Connections(channel, 10)
            channel.bind(f"ipc://{sys.argv[1]}")
            for _ in range(1500):
                with socket.socket(socket.AF_UNIX) as client:
                    client.settimeout(20)
                    client.connect(sys.argv[1])
                    client.recv(1)
            connections.close()
        print("closed")
    """
    assert python(code, "control", cwd=tmp_path) == "closed"
