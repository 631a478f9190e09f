"""Connections that have left ZeroMQ, in the clear and in TLS, and those that stay on it."""

import contextlib
import os
import socket
import struct
import time

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import OPEN_PORT, cli, eventually, python
from network import Proxy
from rbclient import connect
from rbserver.service import connections
from rbserver.table._native import ConnectionEnded, Messenger
from rbserver.wire import direct, keys, messages
from rbserver.wire.address import Endpoint
from rbserver.wire.link import Link, Lost

KEY = bytes(range(32))


def pair(client_key, server_key, limits=(100, 1 << 30)):
    """A client and a server, and a copy of the client's socket."""
    near, far = socket.socketpair()
    with far:
        client = Messenger(near.fileno(), client_key, False, *limits)
        server = Messenger(far.fileno(), server_key, True, *limits)
    while not all([client.shake_hands(), server.shake_hands()]):
        pass
    return client, server, near


def carry(sender, receiver):
    while not (message := receiver.receive(0)):
        sender.push()
    return [message[0], *map(bytes, message[1])]


SIZES = st.sampled_from([0, 1, 7, 16_383, 16_384, 16_385, 32_767, 32_768, 140_000, 5_000_000])


@pytest.mark.parametrize("key", [b"", KEY], ids=["clear", "tls"])
@settings(max_examples=30)
@given(st.lists(st.lists(SIZES, min_size=1, max_size=4), min_size=1, max_size=3))
def test_messages_arrive_whole_and_in_order(key, sizes):
    client, server, near = pair(key, key)
    random = np.random.default_rng(0)
    sent = [[random.bytes(size) for size in own] for own in sizes]
    with near:
        for sender, receiver in ((client, server), (server, client)):
            for header, *frames in sent:
                sender.send(header, frames)
            assert [carry(sender, receiver) for _ in sent] == sent
            assert receiver.receive(0) is None


@pytest.mark.parametrize("key", [b"", KEY], ids=["clear", "tls"])
def test_what_was_read_ahead_comes_without_another_read(key):
    client, server, near = pair(key, key)
    with near:
        assert client.send(b"first", ()) and client.send(b"second", ())
        assert server.receive(0)[0] == b"first"
        assert client.send(b"third", ())
        assert server.receive_buffered()[0] == b"second"
        assert server.receive_buffered() is None
        assert server.receive(0)[0] == b"third"


def test_a_frame_is_let_go_once_it_is_sent_though_others_wait():
    client, server, near = pair(b"", b"")
    first, second = bytearray(1 << 20), bytearray(9 << 20)
    with near:
        assert not client.send(b"", [first]) and not client.send(b"", [second])
        carry(client, server)
        first.clear()
        with pytest.raises(BufferError):
            second.clear()


def test_a_session_outlasts_its_first_keys():
    client, server, near = pair(KEY, KEY)
    with near:
        for number in range(70_000):
            assert client.send(b"%d" % number, ())
            assert server.receive(0) == (b"%d" % number, [])


@pytest.mark.parametrize("client_key", [KEY[::-1], KEY[:-1]], ids=["another", "short"])
def test_a_wrong_key_ends_the_handshake(client_key):
    with pytest.raises(ConnectionEnded, match="encryption failed"):
        pair(client_key, KEY)


@pytest.mark.parametrize(
    ("key", "junk"),
    [
        (b"", struct.pack("<I", 0)),
        (b"", struct.pack("<I", 4)),
        (b"", struct.pack("<I2Q", 2, 600, 600)),
        (b"", struct.pack("<I2Q", 2, 2, 2**64 - 1)),
        (KEY, b"\x17\x03\x03\x00\x20" + bytes(32)),
        (KEY, struct.pack("<IQ", 1, 1) + b"x"),
    ],
)
def test_a_message_that_is_too_long_or_forged_ends_the_connection(key, junk):
    _, server, near = pair(key, key, (3, 1000))
    with near, pytest.raises(ConnectionEnded):
        near.sendall(junk)
        server.receive(0)


@pytest.fixture(params=["insecure", "keys"])
def served(request, serve, tmp_path):
    """A server, and its client's key."""
    if request.param == "insecure":
        return serve(capacity=100, **OPEN_PORT), None
    cli("keygen", tmp_path)
    return serve(capacity=100, listen=OPEN_PORT["listen"], keys=tmp_path), tmp_path / "client.key"


@pytest.mark.parametrize("kind", [direct.DirectLink, Link])
def test_rows_cross_either_kind_of_link_and_keys_hide_them(served, kind, cleanup, monkeypatch):
    (server, key), row = served, np.frombuffer(b"a plain row." * 20_000, np.uint8)
    monkeypatch.setattr(direct, "is_possible", lambda _: kind is direct.DirectLink)
    proxy = Proxy(cleanup, server.tcp_address, recording=True)
    with connect(proxy.address, key=key, output="numpy") as rb:
        rb.add(row)
        proxy.cut()
        assert (rb.sample(3) == row).all() and len(rb) == 1
        assert type(rb._handle.table._channels.own().channel._link) is kind
    assert (b"a plain row." in proxy.record) == (key is None)


def test_a_pipelined_write_that_the_socket_cannot_hold_arrives_with_no_further_call(served):
    (server, key), rows = served, np.ones((40, 1 << 20), np.uint8)
    rb, local = connect(server.tcp_address, key=key, pipeline=True), connect(server.address)
    rb.add(rows[0])
    for count in (41, 81):
        rb.flush()
        rb.extend(rows)
        eventually(lambda count=count: len(local) == count)


@pytest.mark.parametrize("served", ["keys"], indirect=True)
def test_a_client_whose_openssl_has_no_cipher_stays_on_curve(served, tmp_path):
    (server, key), settings = served, tmp_path / "openssl.cnf"
    settings.write_text("openssl_conf = a\n[a]\nproviders = b\n[b]\nnull = c\n[c]\nactivate = 1\n")
    code = """
        import sys, rbclient, rbserver.wire.direct
        rb = rbclient.connect(sys.argv[1], key=sys.argv[2], output="numpy", timeout=20)
        print(rbserver.wire.direct.has_tls(), len(rb))
    """
    env = {**os.environ, "OPENSSL_CONF": str(settings)}
    assert python(code, server.tcp_address, key, env=env) == "False 0"


def test_time_spent_on_other_shards_is_not_this_ones_silence(serve, monkeypatch):
    rb = connect(serve(capacity=1, **OPEN_PORT).tcp_address, timeout=0, output="numpy")
    receive, pauses = direct.DirectLink.receive, [None]
    monkeypatch.setattr("rbserver.wire.channel.GRACE_S", 0.5)
    monkeypatch.setattr(
        direct.DirectLink, "receive", lambda link: pauses.pop() if pauses else receive(link)
    )
    rb._handle.table.meanwhile(lambda: time.sleep(0.6))
    assert len(rb) == 0


def offered(server, key):
    key = key and keys.client_key(key)
    link = Link(Endpoint.parse(server.tcp_address), key, time.monotonic() + 30)
    link.send(messages.encode(op="direct"))
    return link, answer(link)["secret"]


def answer(link):
    while not (reply := link.receive()):
        pass
    return reply[0]


def descriptors(server):
    return len(os.listdir(f"/proc/{server.pid}/fd"))


def test_an_offer_that_is_misused_or_left_costs_the_server_nothing(served):
    (server, key), deadline = served, time.monotonic() + 30
    rb = connect(server.tcp_address, key=key)
    before = descriptors(server)
    offered(server, key)[0].close()
    with contextlib.closing(offered(server, key)[0]) as link, pytest.raises(Lost):
        link.send(messages.encode(op="direct"))
        answer(link)
    with pytest.raises(Lost):
        direct.DirectLink(offered(server, key)[0], KEY, deadline)
    link, secret = offered(server, key)
    with contextlib.closing(direct.DirectLink(link, secret, deadline)) as link:
        link.send(messages.encode(op="direct"))
        assert "unknown" in answer(link)["error"]
        with pytest.raises(Lost):
            link.send(b"", [b""] * 20)
            answer(link)
    eventually(lambda: descriptors(server) <= before)
    assert len(rb) == 0


def test_a_client_that_asks_and_never_reads_is_cut(served):
    server, key = served
    link = direct.DirectLink(*offered(server, key), time.monotonic() + 30)
    with contextlib.closing(link), pytest.raises(Lost):
        for _ in range(1_000_000):
            if not link.send(msgpack.packb({"version": 1, "op": "status"})):
                time.sleep(0.001)
    assert len(connect(server.tcp_address, key=key)) == 0


@pytest.mark.slow
def test_one_that_idles_with_no_session_is_cut(serve):
    server = serve(capacity=1, **OPEN_PORT)
    link, began = direct.DirectLink(*offered(server, None), time.monotonic() + 30), time.monotonic()
    with contextlib.closing(link), pytest.raises(Lost):
        answer(link)
    assert time.monotonic() - began > connections.IDLE_S / 2
