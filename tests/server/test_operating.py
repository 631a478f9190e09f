"""An operator's commands, the log, and what a config may say."""

import json
import logging
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

from helpers import OPEN_PORT, cli, eventually, mounted, python, server_command
from rbclient import ArgumentError, Empty, Finished, NotAllowed, WaitTimeout, connect
from rbserver.cli.main import main
from rbserver.service import config as configs
from rbserver.table import patience
from rbserver.wire.address import Address


def command(capsys, *arguments, status=0):
    """In this process, which is quicker. Its input is no terminal."""
    assert main([str(own) for own in arguments]) == status
    return capsys.readouterr()[status]


@pytest.fixture
def config(tmp_path, name):
    def write(text):
        (tmp_path / "run.toml").write_text(f'name = "{name}"\n{text}')
        return tmp_path / "run.toml"

    return write


@pytest.mark.slow
def test_list_and_clean_find_what_dead_servers_left_and_spare_the_others():
    code = """
        import contextlib, io, os, numpy as np, rbclient, rbserver
        from rbserver.cli.main import main

        def run(*arguments):
            with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
                main(arguments)
            return " ".join(out.getvalue().split())

        assert run("list").startswith("No named server")
        servers = {name: rbserver.start(name=name, capacity=9) for name in ("up", "dead", "used")}
        handles = {name: rbclient.connect(name, output="numpy") for name in servers}
        for rb in handles.values():
            rb.extend(np.arange(3))
        handles["dead"].close()
        for name in ("dead", "used"):
            os.kill(servers[name].pid, 9)
            os.waitid(os.P_PID, servers[name].pid, os.WEXITED | os.WNOWAIT)
        listed = run("list")
        for line in ("dead dead - 1 3", f"up running {servers['up'].pid} 1 3", "used dead, with"):
            assert line in listed, listed
        assert "These servers run: 'up'. Name" in run("health", "upp", "--timeout", "0")
        assert "would delete 3 rows left by 'dead'. To do so, add --yes" in run("clean")
        assert "still runs" in run("clean", "up", "--yes")
        assert "still has clients" in run("clean", "used", "--yes")
        assert run("list") == listed
        assert "Freed" in run("clean", "--yes")
        assert sorted(name.split("-")[-1] for name in os.listdir("/dev/shm")) == ["up", "used"]
        assert len(handles["used"].sample(2)) == len(handles["up"].sample(2)) == 2
    """
    python(code, prefix=mounted("/dev/shm", "20m"), stdin=subprocess.DEVNULL)


def test_stop_clear_and_finish_say_what_they_would_delete(name, capsys):
    with server_command("--name", name, "--capacity", 8) as server, connect(name) as rb:
        rb.extend(np.arange(5))
        for action in ("stop", "clear"):
            assert "would delete 5 rows" in command(capsys, action, name, status=1)
        command(capsys, "finish", name)
        with pytest.raises(Finished):
            rb.add(1)
        assert "Deleting 5 rows" in command(capsys, "clear", name, "--yes")
        rb.add(1)
        assert "Deleting 1 row of" in command(capsys, "stop", name, "--yes")
        assert not Address.named(name).folder.exists() and server.wait(30) == 0


@pytest.mark.wide
@pytest.mark.parametrize("action", ["clear", "load"])
@pytest.mark.parametrize(("answer", "left"), [(b"\n", 2), (b"y\n", 0)])
def test_on_a_terminal_it_asks(serve, answer, left, action, tmp_path):
    address, (ours, theirs) = serve(capacity=8).address, pty.openpty()
    with connect(address) as rb, open(ours, "wb", 0) as keyboard, open(theirs) as terminal:
        rb.dumps(tmp_path / "empty")
        rb.extend(np.arange(2))
        keyboard.write(answer)
        arguments = [sys.executable, "-m", "rbserver", action, address]
        arguments += [tmp_path / "empty"] * (action == "load")
        done = subprocess.run(arguments, stdin=terminal, capture_output=True, text=True)
        assert "Delete 2 rows" in done.stdout + done.stderr and len(rb) == left


@pytest.mark.slow
def test_the_log_and_the_status_tell_a_servers_story(config, name, tmp_path, capsys):
    path = config('tables.replay.capacity = 8\n[snapshots]\ndir = "saved"\nevery = "0.1s"')
    with server_command(path), connect(name) as rb:
        rb.extend(np.arange(5))
    flags = "--listen", "tcp://127.0.0.1:0", "--insecure"
    with server_command(path, *flags) as server:
        with connect(server.stdout.readline().split("'")[1]) as remote:
            remote.add(5)
            for _ in range(3):
                with pytest.raises(NotAllowed):
                    remote.clear()
        status = ("status", name, "--interval", 0)
        eventually(lambda: "Last snapshot of replay: 0" in command(capsys, *status))
        about = json.loads(command(capsys, *status, "--json"))["server"]
        assert (about["pid"], f"rbserver {about['version']}\n") == (server.pid, cli("--version"))
        command(capsys, "stop", name)  # Its rows are saved, so it need not ask.
        lines = server.stderr.read().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d rbserver: ", line) for line in lines)
    events = [line.split(": ", 1)[1] for line in lines]
    assert events[0] == "adopted the table 'replay', with 5 rows"
    kinds = [event.split()[0].strip(",;") for event in events[1:]]
    assert [kind for kind in kinds if kind != "saved"] == [
        "started",
        "refused",
        "stopping",
        "stopped",
    ]
    assert "saved" in kinds

    with server_command("--name", name, "--capacity", 8), connect(name) as rb:
        for folder in ("saved", "saved/replay"):
            assert "holds 6 rows" in command(capsys, "load", name, tmp_path / folder)
        (tmp_path / "saved/replay").rename(tmp_path / "saved/other")
        assert "of 'other', but none" in command(capsys, "load", name, tmp_path / "saved", status=1)


@pytest.mark.parametrize("remote", [False, True])
def test_a_long_wait_says_once_what_it_is_for(serve, monkeypatch, caplog, remote):
    monkeypatch.setattr(patience, "LONG_S", 0.05)
    monkeypatch.setattr("rbserver.wire.channel._LONGEST_WAIT_S", 0.1)
    server = serve(capacity=8, min_size=4, **OPEN_PORT)
    with connect(server.tcp_address if remote else server.address) as rb:
        rb.add(1)
        for _ in range(2):
            with pytest.raises((Empty, WaitTimeout)):
                rb.sample(1, timeout=0.3)
    ((_, level, text),) = caplog.record_tuples
    assert level == logging.WARNING and re.match("Still waiting.*min_size", text)


def test_a_config_takes_units_and_variables(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "fast"))
    path = config("""
        listen = "tcp://127.0.0.1:0"
        insecure = true
        max_message = "64MB"
        tables.replay = { capacity = "1k", schema.text = { max_bytes = "2 KiB", mean = "1kB" } }
        snapshots = { dir = "${SCRATCH}/saved", every = "10m" }
    """)
    loaded = configs.load(path, {}, "default")
    assert loaded.tcp.max_message == 64_000_000
    assert loaded.snapshots[:2] == (str(tmp_path / "fast/saved"), 600)
    assert repr(loaded.tables["replay"].schema.tree()["text"]) == "Text(2048, mean=1000)"
    assert re.search(r"replay: 1,000 rows .* 1.\d+ MB when full", command(capsys, "check", path))
    monkeypatch.delenv("SCRATCH")
    assert "$SCRATCH is not set" in command(capsys, "check", path, status=1)
    (tmp_path / "${SCRATCH}/saved").mkdir(parents=True)
    assert configs.load(path, {}, "default").snapshots.folder == str(tmp_path / "${SCRATCH}/saved")
    assert os.listdir(tmp_path / "${SCRATCH}/saved") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tables.t.max_size = 5", "Did you mean 'capacity'"),
        ('tables.t.capacity = "64MB"', "capacity must be a whole number"),
        ('tables.t.capacity = 1\nsnapshots = { dir = "a", every = "10 years" }', '"10m"'),
        ('tables.t = { capacity = 1, schema.max_bytes = "1.000kB" }', '"64MB"'),
    ],
)
def test_a_config_that_is_unclear_is_refused(config, text, message):
    with pytest.raises(ArgumentError, match=message):
        configs.load(config(text), {}, "default")


def test_each_commands_help_has_an_example_that_parses(capsys):
    from rbserver.cli.main import _parser

    with pytest.raises(SystemExit):
        main(["--help"])
    names = re.findall(r"^    (\w+) ", capsys.readouterr().out, re.MULTILINE)
    assert len(names) == 16
    for name in names:
        with pytest.raises(SystemExit):
            main([name, "--help"])
        examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
        assert examples and all(_parser().parse_args(own.split()[1:]) for own in examples)


def test_a_dead_server_is_said_to_have_left_its_tables(name, capsys):
    with server_command("--name", name, "--capacity", 8):
        pass
    assert "has died" in command(capsys, "status", name, "--timeout", 0, status=1)
