"""A server's own snapshots, and the commands that save, load and inspect."""

import os
import shutil
import signal
import threading
import time

import pytest

from helpers import cli, eventually, server_command
from rbclient import ArgumentError, Closed, Prioritized, ReplayBuffer, StorageError, connect
from rbserver.wire.address import Address
from tables import section


@pytest.fixture
def config(tmp_path, name):
    def write(settings=""):
        path = tmp_path / "server.toml"
        path.write_text(
            f'name = "{name}"\ntables.replay.capacity = 8\n[snapshots]\ndir = "saved"\n{settings}'
        )
        return path

    return write


def series(tmp_path):
    return sorted(path.parent.name for path in tmp_path.glob("saved/replay/*/snapshot.rbs"))


def test_a_stop_saves_and_a_start_with_no_table_restores(config, name, serve, tmp_path):
    for row in range(3):
        with server_command(config()) as server:
            rb = connect(name)
            rb.add(row)
            assert rb[:].tolist() == list(range(row + 1))
            server.terminate()
            assert server.wait(60) == 0
    assert series(tmp_path) == ["000001", "000002", "000003"]
    assert not Address.named(name).folder.exists()


def test_it_saves_at_intervals_keeps_a_few_and_skips_a_table_at_rest(config, name, serve, tmp_path):
    serve(config("every = 0.1\nkeep = 2"))
    rb = connect(name)
    eventually(lambda: rb.add(1) >= 0 and "000004" in series(tmp_path))

    def at_rest():
        before = series(tmp_path)
        time.sleep(1.5)
        return series(tmp_path) == before

    eventually(at_rest)
    assert len(os.listdir(tmp_path / "saved/replay")) == 2


def test_after_a_kill_the_live_files_win_over_any_snapshot(config, name, serve, tmp_path):
    ReplayBuffer(8).dumps(tmp_path / "saved/replay/000001")
    with server_command(config()):
        connect(name).add(1)
    serve(config())
    assert len(connect(name)) == 1


def test_a_restore_that_was_cut_short_starts_again(config, name, serve, tmp_path):
    rb = ReplayBuffer(8)
    rb.extend([1, 2])
    rb.dumps(tmp_path / "saved/replay/000001")
    with server_command(config()):
        connect(name).clear()
    (Address.named(name).tables / "replay/.tmp-unfilled").touch()
    serve(config())
    assert connect(name)[:].tolist() == [1, 2]


def test_a_damaged_snapshot_gives_way_to_an_older_one_but_never_to_nothing(
    config, name, serve, tmp_path
):
    rb = ReplayBuffer(8)
    for number in (1, 2):
        rb.add(number)
        rb.dumps(tmp_path / f"saved/replay/00000{number}")
    os.truncate(tmp_path / "saved/replay/000002/snapshot.rbs", 50)
    with server_command(config()) as server:
        assert "000002" in server.stderr.readline()
        assert connect(name)[:].tolist() == [1]
    shutil.rmtree(Address.named(name).folder)
    shutil.rmtree(tmp_path / "saved/replay/000001")
    with pytest.raises(StorageError, match="truncated"):
        serve(config())
    assert not Address.named(name).folder.exists()


def test_if_the_last_snapshot_fails_the_tables_are_kept(config, name, serve, tmp_path):
    with server_command(config()) as server:
        connect(name).add(1)
        (tmp_path / "saved/replay").touch()
        server.terminate()
        assert server.wait(60) == 1
        assert "tables are kept" in server.stderr.read()
    (tmp_path / "saved/replay").unlink()
    serve(config())
    assert len(connect(name)) == 1


def test_a_stop_loses_no_acknowledged_row(tmp_path, serve):
    path = tmp_path / "server.toml"
    path.write_text('tables.replay.capacity = "2M"\nsnapshots.dir = "saved"')
    server = serve(path)
    rb, acknowledged = connect(server.address, output="numpy"), 0
    stopper = threading.Timer(0.2, server.stop)
    stopper.start()
    with pytest.raises(Closed):
        while True:
            rb.add(acknowledged)
            acknowledged += 1
    stopper.join()
    assert len(connect(serve(path).address)) == acknowledged


def test_start_saves_for_a_server_that_was_killed_and_reports_a_failed_save(tmp_path, serve, name):
    path = tmp_path / "server.toml"
    path.write_text('tables.replay.capacity = 4\nsnapshots.dir = "saved"')
    with serve(path) as server:
        connect(server.address).add(7)
        os.kill(server.pid, signal.SIGKILL)
    server = serve(path, name=name)
    assert connect(name)[:].tolist() == [7]
    connect(name).add(8)
    (tmp_path / "saved/replay/000002").touch()
    with pytest.raises(StorageError, match=f"kept: serve at '{name}'"):
        server.stop()


def test_servers_cannot_share_a_folder_of_snapshots(config, serve, tmp_path):
    serve(config())
    with pytest.raises(StorageError, match="Another server"):
        serve(config(), dir=tmp_path / "other")


def test_a_table_older_than_the_snapshots_is_refused(config, serve, tmp_path):
    for row, node in enumerate("aab"):
        with serve(config(), dir=tmp_path / node), connect(tmp_path / node) as rb:
            rb.add(row)
    with pytest.raises(ArgumentError, match="out of date"):
        serve(config(), dir=tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert connect(serve(config(), dir=tmp_path / "a").address)[:].tolist() == [0, 1, 2]
    assert cli("inspect", tmp_path / "saved").count("snapshot  ") == 3


@pytest.mark.parametrize(("line", "message"), [("evry = 1", "'every'"), ("keep = 0", "at least 1")])
def test_mistakes_in_the_section_are_explained(config, serve, line, message):
    with pytest.raises(ArgumentError, match=message):
        serve(config(line))


def test_save_inspect_and_load(serve, tmp_path):
    source, target = serve(capacity=8, alpha=0.5), serve(capacity=2)
    connect(source.address).extend([{"\x1b[2J": value} for value in range(3)])
    assert "Saved 3 rows" in cli("save", source.address, tmp_path, "--metadata", '{"step": 5}')
    report = cli("inspect", tmp_path, "--verify")
    for part in ("rows        3", '{"step": 5}', "alpha 0.5", r"'\x1b[2J': int64[]", "verified"):
        assert part in report
    assert "holds 2 rows" in cli("load", target.address, tmp_path)
    assert sorted(connect(target.address)[:]["\x1b[2J"]) == [1, 2]

    assert "JSON" in cli("save", source.address, tmp_path, "--metadata", "five", status=1)
    with (tmp_path / "snapshot.rbs").open("r+b") as file:
        file.seek(62)
        file.write(b"\xff")
    assert "verified" not in cli("inspect", tmp_path)
    assert "checksum" in cli("inspect", tmp_path, "--verify", status=1)
    assert "not a snapshot" in cli("inspect", tmp_path.parent, status=1)


def test_inspect_describes_and_checks_a_table_without_changing_it(tmp_path, serve):
    path = tmp_path / "tables/replay"
    with ReplayBuffer(8, path=path, sampler=Prioritized()) as rb:
        rb.extend([1, 2, 3])
        assert "state       open" in cli("inspect", path)
    before = (path / "header").read_bytes()
    for target in (path, tmp_path):
        report = cli("inspect", target, "--verify")
        assert "state       closed" in report
        assert "3 rows in order" in report
    assert (path / "header").read_bytes() == before
    section(path, "slots")[8] = 3  # The first slot now claims the third row's id.
    assert "1 damaged slots" in cli("inspect", path, "--verify", status=1)
