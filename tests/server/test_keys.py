"""Who may come in over TCP, and what they may do there."""

import contextlib
import os
import re
import socket
import stat
from pathlib import Path

import pytest

import rbserver
from helpers import cli, eventually, in_thread
from rbclient import ArgumentError, FormatError, NotAllowed, ReplayBuffer, connect
from rbserver.wire.keys import client_key

LOOPBACK = "tcp://127.0.0.1:0"


@pytest.fixture
def keys(tmp_path):
    cli("keygen", tmp_path / "keys")
    return tmp_path / "keys"


@pytest.fixture
def server(serve, keys):
    return serve(capacity=10, listen=LOOPBACK, keys=keys)


def ports_of(server):
    own = {os.readlink(fd) for fd in Path(f"/proc/{server.pid}/fd").iterdir()}
    tables = (Path(f"/proc/{server.pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [
        line.split() for path in tables if path.exists() for line in path.read_text().splitlines()
    ]
    return [row[1] for row in rows if f"socket:[{row[9]}]" in own]


def test_nothing_listens_unless_asked(serve, server):
    assert (len(ports_of(server)), ports_of(serve(capacity=10))) == (1, [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"listen": LOOPBACK}, "rbserver keygen.*--insecure"),
        ({"listen": LOOPBACK, "insecure": "false"}, "true or false"),
        ({"listen": LOOPBACK, "insecure": True, "keys": "k"}, "Keep one"),
        ({"listen": LOOPBACK, "keys": "/nowhere"}, "server.key.*keygen"),
        ({"listen": LOOPBACK, "keys": "k", "rights": "clear"}, "clients.toml"),
        ({"listen": LOOPBACK, "insecure": True, "rights": "finnish"}, "Did you mean 'finish'"),
        ({"listen": "5555", "insecure": True}, "tcp://HOST:PORT"),
        ({"insecure": True}, "without listen"),
        ({"metrics": "yes"}, "must be a port"),
    ],
)
def test_unsafe_or_unclear_settings_are_refused(settings, message, name):
    with pytest.raises(ArgumentError, match=message):
        rbserver.start(capacity=10, name=name, **settings)
    assert not [entry for entry in os.listdir("/dev/shm") if entry.endswith(name)]


def test_only_listed_clients_get_in(server, keys, serve, tmp_path, monkeypatch):
    connect(server.tcp_address, key=keys / "client.key").add(1)
    with pytest.raises(NotAllowed, match="needs a key"):
        connect(server.tcp_address)
    cli("keygen", tmp_path / "other")
    stranger = tmp_path / "other/client.key"
    with pytest.raises(NotAllowed, match="not the one that this key was made for"):
        connect(server.tcp_address, key=stranger)
    known_server = re.search("server = .*", (keys / "client.key").read_text())[0]
    stranger.write_text(re.sub("server = .*", lambda _: known_server, stranger.read_text()))
    with pytest.raises(NotAllowed, match="does not list this key"):
        connect(server.tcp_address, key=stranger)
    assert "needs a key" in cli("status", server.tcp_address, status=1)

    monkeypatch.setenv("RBSERVER_KEY", str(keys / "client.key"))
    assert len(connect(server.tcp_address)) == len(connect(server.address)) == 1
    with pytest.raises(ArgumentError, match="runs --insecure"):
        connect(serve(capacity=1, listen=LOOPBACK, insecure=True).tcp_address)


def test_clients_are_added_and_shut_out_without_a_restart(server, keys):
    listing = (keys / "clients.toml").read_text()
    cli("keygen", keys, "late")
    rb = connect(server.tcp_address, key=keys / "late.key")
    waiting = in_thread(rb.sample, 1)
    eventually(lambda: any(client["waiting"] for client in rb.stats()["clients"]))
    assert rb.stats()["clients"][0]["name"].startswith("tcp:late:")
    (keys / "clients.toml").write_text("version = 1\n[clients")
    assert len(connect(server.tcp_address, key=keys / "late.key")) == 0  # The last good list.
    (keys / "clients.toml").write_text(listing)
    assert isinstance(waiting.exception(30), NotAllowed)


@pytest.mark.parametrize("insecure", [False, True])
@pytest.mark.parametrize("right", ["clear", "load", "finish"])
@pytest.mark.wide
def test_clearing_loading_and_finishing_each_need_their_right(
    serve, keys, tmp_path, right, insecure
):
    if insecure:
        server, key = serve(capacity=10, listen=LOOPBACK, insecure=True, rights=[right]), None
    else:
        cli("keygen", keys, "boss", "--rights", right)
        server, key = serve(capacity=10, listen=LOOPBACK, keys=keys), keys / "boss.key"
    ReplayBuffer(10).dumps(tmp_path / "saved")
    rb = connect(server.tcp_address, key=key)
    rb.add(1)
    calls = {"clear": rb.clear, "load": lambda: rb.loads(tmp_path / "saved"), "finish": rb.finish}
    for other in calls.keys() - {right}:
        with pytest.raises(NotAllowed, match=f"Add '{other}' to its rights"):
            calls[other]()
    assert (len(rb), rb.stats()["finished"]) == (1, False)
    calls[right]()
    assert (len(rb), rb.stats()["finished"]) == ((1, True) if right == "finish" else (0, False))


def test_keygen_keeps_what_exists_and_keeps_it_private(keys, tmp_path):
    before = {path: path.read_bytes() for path in keys.iterdir()}
    assert cli("keygen", keys).count("Kept") == 2
    assert {path: path.read_bytes() for path in keys.iterdir()} == before
    cli("keygen", keys, "a.b", "--out", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["a.b.key"]
    for path in (keys, *keys.iterdir(), tmp_path / "out/a.b.key"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    for arguments, message in [
        (["a.b"], "first remove its entry"),
        (["client", "--rights", "load"], "other rights"),
        (["server"], "Choose another name"),
        (["../x"], "cannot be a client's name"),
    ]:
        assert message in cli("keygen", keys, *arguments, status=1)
    assert "another server" in cli("keygen", tmp_path / "new", "--out", keys, status=1)


def test_a_wrong_file_or_port_is_named(server, keys, cleanup):
    with pytest.raises(FormatError, match="Give a client"):
        connect(server.tcp_address, key=keys / "server.key")
    with pytest.raises(OSError, match=r"missing\.key.*No such file"):
        connect(server.tcp_address, key="missing.key")
    web = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    attempt = in_thread(connect, f"tcp://127.0.0.1:{web.getsockname()[1]}", timeout=20)
    web.settimeout(0.05)
    while not attempt.done():
        with contextlib.suppress(TimeoutError), web.accept()[0] as visitor:
            visitor.recv(100)
            visitor.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    assert "is not an rbserver" in str(attempt.exception())


def test_a_key_does_not_show_in_a_repr(keys):
    key = client_key(keys / "client.key")
    assert key.secret and str(key.secret) not in repr([key])
