"""What is particular to TCP. The tests that take `make` run over it too."""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
import zmq

import rbclient
from helpers import FORK, OPEN_PORT, cli, eventually, freeze, in_fork, in_thread, python, script
from network import Raw
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    Finished,
    FormatError,
    NoSuchTable,
    Prioritized,
    Slice,
    StorageError,
    WaitTimeout,
    WithoutReplacement,
    connect,
)
from rbserver.table.schema import Schema
from rbserver.wire import payloads

UNIFORM = msgpack.packb([0, False, None, None, None])


@pytest.fixture
def listen(serve):
    return lambda **settings: serve(**{"capacity": 1000, **OPEN_PORT, **settings})


def peak_mb(server):
    return int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def test_remote_and_local_clients_share_one_table_and_draw_alike(listen):
    server = listen(alpha=1)
    local, remote = (
        connect(address, sampler=Prioritized(), seed=3)
        for address in (server.address, server.tcp_address)
    )
    assert remote.extend(torch.arange(5), priority=[1, 2, 3, 4, 5]).tolist() == [0, 1, 2, 3, 4]
    assert local.add(torch.tensor(5)) == 5
    for _ in range(3):
        (ours, info), (theirs, local_info) = (
            rb.sample(9, return_info=True) for rb in (remote, local)
        )
        assert torch.equal(ours, theirs)
        assert torch.equal(info["priority_weight"], local_info["priority_weight"])
        remote.update_priority(info, ours + 0.5)


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_large_arrays_cross_whole_and_belong_to_the_caller(listen, output):
    rb = connect(listen().tcp_address, output=output)
    rows = {f"big{n}": torch.randint(0, 99, (3, 20_001), dtype=torch.int32) for n in range(10)}
    rows |= {"odd": torch.tensor([True, False, True]), "none": torch.zeros(3, 0)}
    rows["wide"] = torch.randn(3, 9001, dtype=torch.complex128)
    if output == "torch":
        rows["half"] = torch.randn(3, 70_000).bfloat16().requires_grad_()
    for _ in range(2):  # The second write takes the path that lends its arrays.
        rb.extend(rows)
    first, second = rb[3:6], rb[0:3]
    for name, column in rows.items():
        first[name][...] = 0
        assert torch.equal(torch.as_tensor(second[name]), column)
    assert all(torch.equal(torch.as_tensor(rb[3:6][name]), rows[name]) for name in rows)


@pytest.mark.slow
def test_a_large_batch_compiles(listen, compiler):
    rb = connect(listen().tcp_address)
    rb.add({"a": torch.ones(100_000), "b": torch.ones(100_001)})
    assert compiler(lambda: rb.sample(2)["a"].sum(), "inductor")() == 200_000


def test_a_models_state_dict_passes(listen):
    with torch.device("meta"):
        shapes = torch.nn.Transformer(512, 8, 12, 12, batch_first=True).state_dict()
    weights = {
        key: torch.full(value.shape, float(n)) for n, (key, value) in enumerate(shapes.items())
    }
    assert sum(value.nbytes for value in weights.values()) > 350e6
    rb = connect(listen(capacity=1).tcp_address)
    rb.add(weights)
    assert all(torch.equal(value, weights[key]) for key, value in rb.latest().items())


@pytest.mark.parametrize("over_tcp", [True, False])
def test_pipelined_writes_return_nothing_and_are_there_after_a_flush(listen, over_tcp):
    server = listen()
    rb = connect(server.tcp_address if over_tcp else server.address, pipeline=True, layout="time")
    row = np.zeros(40_000, np.int64)
    for step in range(100):
        row[:] = step  # The caller may reuse its arrays at once.
        assert rb.add(row) is None
    assert rb.extend([]) is None
    with pytest.raises(ArgumentError, match="pipeline"):
        rb.add(row, return_info=True)
    rb.flush()
    steps = connect(server.address, window=Slice(100, end_key=None), timeout=0).sample(1)[0]
    assert (steps == torch.arange(100)[:, None]).all()


def test_a_pipelined_loop_compiles_to_one_graph(listen, compiler):
    server = listen()
    rb = connect(server.tcp_address, pipeline=True)

    @compiler
    def step(rows):
        nothing = rb.extend(rows)
        rb.flush()
        return nothing, rb.length, rb.sample(2)

    for turn in range(1, 4):
        assert step(torch.ones(3))[:2] == (None, 3 * turn)
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_pipelined_failure_is_reported_and_no_later_write_passes_it(listen):
    server = listen()
    rb = connect(server.tcp_address, pipeline=True, layout="env")
    rb.add(torch.tensor([0, 1]))
    with pytest.raises(ArgumentError, match=r"number of envs.*pipelined writes were not stored"):
        rb.add(torch.tensor([7, 7, 7]))
        rb.add(torch.tensor([8, 8]))
        rb.flush()
    rb.add(torch.tensor([2, 3]))
    assert rb[:].tolist() == [0, 1, 2, 3]
    with pytest.raises(Empty, match="longest run is 1"):  # Steps are missing between them.
        connect(server.address, window=Slice(2, end_key=None), timeout=0).sample(1)


def test_pipelined_writes_wait_their_turn_and_a_timeout_loses_none(listen):
    server = listen(kind="queue", capacity=2)
    rb, written = connect(server.tcp_address, pipeline=True), 0
    with pytest.raises(WaitTimeout, match="holds back 32 pipelined writes"):
        while True:
            rb.add(written, timeout=0.3)
            written += 1
    with pytest.raises(WaitTimeout):
        rb.flush(timeout=0)
    taker = connect(server.address)
    assert [taker.sample(1).item() for _ in range(written)] == list(range(written))
    rb.flush()
    assert len(rb) == 0


def test_close_exit_and_flush_cover_every_threads_writes(listen):
    server = listen()
    rb, local = connect(server.tcp_address, pipeline=True), connect(server.address)
    for finish in (rb.flush, rb.close):
        for _ in range(5):
            in_thread(lambda: [rb.add(1) for _ in range(20)]).result()
        finish()
    assert len(local) == 200
    code = """
        import sys, rbclient
        rb = rbclient.connect(sys.argv[1], pipeline=True, output="numpy")
        for _ in range(300):
            rb.add(1)
    """
    python(code, server.tcp_address)
    assert len(local) == 500


def test_a_thread_hears_of_its_lost_writes_even_if_another_flushed_first(listen):
    server = listen()
    rb = connect(server.tcp_address, pipeline=True)
    rb.add(0)
    rb.flush()
    connect(server.address).finish()
    rb.add(1)
    assert isinstance(in_thread(rb.flush).exception(30), Finished)
    with pytest.raises(Finished):
        rb.flush()
    thread = threading.Thread(target=rb.add, args=(2,))
    thread.start()
    thread.join()
    with pytest.raises(Finished):
        rb.close()


def test_a_child_process_and_a_thread_that_end_unflushed_lose_nothing(listen):
    rb = connect(listen().tcp_address, pipeline=True, output="numpy")
    for count, kind in enumerate([FORK.Process, threading.Thread] * 2, 1):
        worker = kind(target=lambda: [rb.add(1) for _ in range(200)])
        worker.start()
        worker.join()
        assert len(rb) == 200 * count


@pytest.mark.slow
def test_a_learner_that_stops_while_it_waits_is_sent_no_more_rows(listen):
    server = listen(kind="queue", schema=Field((), "int64"))
    local = connect(server.address)
    code = "import sys, rbclient; print(rbclient.connect(sys.argv[1], output='numpy').sample(1))"
    with script(code, server.tcp_address) as learner:
        eventually(lambda: any(client["waiting"] for client in local.stats()["clients"]))
        freeze(learner)
        eventually(lambda: not any(client["waiting"] for client in local.stats()["clients"]))
        local.extend(torch.tensor([1, 2]))
        assert local.sample(1) == 1
        learner.send_signal(signal.SIGCONT)
        assert learner.communicate(timeout=30)[0] == "[2]\n"


def test_a_pass_from_an_impossible_position_starts_afresh(listen, cleanup):
    server = listen()
    connect(server.address).add(7)
    passes = {"reading": msgpack.packb([0, False, [True, 0, 1], None, None]), "beta": 0, "count": 1}
    raw = Raw(cleanup, server.tcp_address).open()
    assert raw.call("sample", **passes, state=[0, 0, 1, 2**64 - 1, 0])[1] == [b"\x07" + bytes(7)]


def test_a_writer_that_the_server_has_forgotten_may_not_repeat_its_writes(listen, cleanup):
    raw = Raw(cleanup, listen().tcp_address)
    for attempt in (1, 2):
        reply, _ = raw.call("open", b"", writer=bytes(16), attempt=attempt, envs=0, resuming=True)
        assert reply["type"] == "Unreachable"


@pytest.mark.parametrize("sampler", [None, WithoutReplacement()])
def test_rare_windows_are_found_by_a_scan_off_the_servers_loop(listen, sampler):
    server = listen(capacity=50_000)
    rb = connect(server.tcp_address, layout="time", window=Slice(3), sampler=sampler, timeout=0)
    rb.extend({"done": torch.ones(40_000, dtype=torch.bool)})
    with pytest.raises(Empty, match="longest run is 1"):
        rb.sample(1)
    rb.extend({"done": torch.tensor([False, False, True])})
    for _ in range(3):
        len(rb)
        assert rb.sample(2, return_info=True)[1]["index"][:, 0].tolist() == [40_000] * 2


def test_threads_that_have_ended_give_their_connections_back(listen):
    rb = connect(listen().tcp_address)
    for _ in range(10):
        thread = threading.Thread(target=rb.add, args=(1,))
        thread.start()
        thread.join()
    assert len(rb.stats()["clients"]) == 2


def test_a_waiting_thread_delays_no_other_and_flow_control_reads_as_it_does_locally(listen):
    rb = connect(listen(min_size=3, samples_per_insert=1, tolerance=0).tcp_address)
    waiting = in_thread(rb.sample, 2)
    eventually(lambda: any(client["waiting"] for client in rb.stats()["clients"]))
    rb.extend(torch.ones(9))
    assert waiting.result(30).tolist() == [1, 1]
    with pytest.raises(WaitTimeout, match=r"after 0\.1 s: the learners are behind by 4 samples"):
        rb.add(1.0, timeout=0.1)
    held_back = in_thread(rb.add, 1.0)
    rb.finish()
    assert isinstance(held_back.exception(30), Finished)
    assert len(rb) == 9


def test_threads_share_one_pass(listen):
    rb = connect(listen().tcp_address, sampler=WithoutReplacement())
    rb.extend(torch.arange(600))
    draws = [in_thread(lambda: [rb.sample(4) for _ in range(50)]) for _ in range(3)]
    assert sorted(torch.cat([b for draw in draws for b in draw.result()]).tolist()) == list(
        range(600)
    )


def test_a_handle_survives_fork_and_pickling(listen):
    rb = connect(listen().tcp_address, output="numpy", seed=1)
    rb.extend(np.arange(100))
    in_child = in_fork(lambda: (rb.add(100).item(), rb.sample(5).tolist()))
    assert in_child.startswith("(100, [")
    assert str(rb.sample(5).tolist()) not in in_child
    assert len(pickle.loads(pickle.dumps(rb))) == len(rb) == 101


def test_ctrl_c_ends_a_wait_and_the_server_forgets_it(listen):
    server = listen(kind="queue", schema=Field((), "int64"))
    code = """
        import os, sys, time, rbclient
        rb, parent = rbclient.connect(sys.argv[1], output="numpy"), os.getpid()
        if os.fork() == 0:  # Its copy of the connection must not keep that open.
            while os.getppid() == parent:
                time.sleep(0.05)
            os._exit(0)
        try:
            rb.sample(1)
        except KeyboardInterrupt:
            print("interrupted")
        input()
        print(rb.sample(1))
    """
    local = connect(server.address)
    with script(code, server.tcp_address) as process:
        eventually(lambda: any(client["waiting"] for client in local.stats()["clients"]))
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        eventually(lambda: len(local.stats()["clients"]) == 1)
        local.add(7)
        assert process.communicate("\n", timeout=30)[0] == "[7]\n"


def test_snapshots_are_files_of_the_client(listen, tmp_path):
    first, second = listen(), listen()
    connect(first.address).extend(torch.arange(900_000.0).reshape(900, 1000))
    assert "Saved 900 rows" in cli("save", first.tcp_address, tmp_path / "saved")
    assert "900 rows" in cli("load", second.tcp_address, tmp_path / "saved")
    assert torch.equal(connect(second.address)[:], connect(first.address)[:])


def test_connect_explains_itself(listen):
    server = listen()
    with pytest.raises(NoSuchTable, match="Did you mean 'replay'"):
        connect(server.tcp_address, "replai")
    with pytest.raises(ArgumentError, match="cannot be a table's name"):
        connect(server.tcp_address, "../replay")
    with pytest.raises(StorageError, match=r"Cannot listen at .*in use"):
        listen(listen=server.tcp_address)
    assert connect(server.tcp_address.replace("127.0.0.1", "localhost")).capacity == 1000
    server.stop()
    with pytest.raises(WaitTimeout, match=r"nothing listens there.*--listen"):
        connect(server.tcp_address, timeout=0.1)


def test_limits_are_refused_with_the_figures_and_change_nothing(listen, cleanup):
    server = listen(max_message="2M")
    rb = connect(server.tcp_address)
    with pytest.raises(ArgumentError, match="max_message"):
        rb.add(torch.zeros(1_000_000))
    rb.add(torch.zeros(1000))
    for call in (lambda: rb.extend(torch.zeros(501, 1000)), lambda: rb.sample(501)):
        with pytest.raises(ArgumentError, match=r"2,004,000 bytes.*2,000,000.*max_message"):
            call()
    raw, deep = Raw(cleanup, server.tcp_address).open(), b'{"kind":"list","keys":[0],"items":['
    sample = {"reading": UNIFORM, "state": [0] * 5, "beta": 0, "timeout": 0}
    for op, frames, fields, complaint in [
        ("sample", [], {**sample, "count": 501}, "max_message"),
        ("sample", [], {**sample, "count": 2**40}, "4,194,304 rows at most"),
        ("write", [b""], {"envs": 2**22, "steps": 2**22}, "4,194,304 rows at most"),
        ("write", [b"short"], {"steps": 1}, "size is malformed"),
        ("write", [b""] * 20, {}, "19 more frames at most"),
        ("counter", [], {"name": "length", "padding": bytes(1 << 20)}, "1,048,576 bytes"),
        ("counter", [], {"name": "closed"}, "unknown"),
        ("schema", [b'{"version":1,"row":' + deep * 40 + b"]}" * 40 + b"}"], {}, "malformed"),
        ("dumps", [], {"path": "/tmp/x"}, "'dumps'"),
        ("counter", [], {"version": 2}, "protocol version 2 and the other 1"),
    ]:
        assert complaint in raw.call(op, *frames, **fields)[0]["error"]
    assert raw.call("counter", name="write_count")[0]["value"] == 1


def test_a_client_says_when_its_server_speaks_another_version(cleanup):
    channel = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.ROUTER))
    attempt = in_thread(
        connect, f"tcp://127.0.0.1:{channel.bind_to_random_port('tcp://127.0.0.1')}"
    )
    channel.send_multipart([channel.recv_multipart()[0], msgpack.packb({"version": 2})])
    with pytest.raises(FormatError, match="protocol version 2 and the other 1"):
        attempt.result(30)


@pytest.mark.parametrize(
    "abuse", ["reads nothing", "floods a wait", "endless message", "huge frame"]
)
def test_a_misbehaving_client_is_cut_and_costs_bounded_memory(listen, cleanup, abuse):
    server = listen(
        max_message="4M", capacity=4, kind="queue" if abuse == "floods a wait" else "replay"
    )
    rb, megabyte = connect(server.tcp_address), bytes(1 << 20)
    rb.extend(torch.zeros(3, 1 << 20, dtype=torch.uint8))
    before, raw = peak_mb(server), Raw(cleanup, server.tcp_address, rcvhwm=1, sndhwm=0).open()
    if abuse == "endless message":  # ZeroMQ would hold such frames back, so they go by hand.
        port = int(server.tcp_address.rpartition(":")[2])
        wire = cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
        ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
        wire.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"))
        wire.sendall(bytes([4, len(ready)]) + ready)
        with pytest.raises(OSError):
            for _ in range(1000):
                wire.sendall(b"\x03" + len(megabyte).to_bytes(8, "big") + megabyte)
                time.sleep(0.005)
    else:
        with contextlib.suppress(zmq.Again):
            for _ in range(200):
                if abuse == "reads nothing":
                    raw.send("sample", reading=UNIFORM, state=[0] * 5, beta=0, count=3)
                else:
                    raw.send(
                        "write", megabyte * (1 if abuse == "floods a wait" else 6), pipelined=True
                    )
                time.sleep(0.002)
            raw.socket.rcvtimeo = 500
            while True:  # It cannot see the end until it has read what came before.
                raw.receive()
        assert raw.is_cut()
    assert len(rb) >= 3
    assert peak_mb(server) - before < 150


@pytest.mark.slow
def test_a_stopped_client_delays_no_other(listen):
    server = listen()
    rb = connect(server.tcp_address, timeout=30)
    rb.add(torch.zeros(1 << 20))
    code = """
        import sys, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        while True:
            print(len(rb.sample(16)))
    """
    with script(code, server.tcp_address) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)  # With 64 MB on their way to it.
        for _ in range(20):
            rb.add(rb.sample(1)[0])
        os.kill(process.pid, signal.SIGCONT)
        assert [process.stdout.readline() for _ in range(3)] == ["16\n"] * 3


SLICE = [2, None, [[], None]]


@pytest.mark.parametrize(
    "windows",
    [[SLICE, None, None, 20], [None, None, None, 20], [SLICE, None, [1, 0, [[], None], []]]],
)
def test_a_reading_with_more_than_this_release_knows_is_refused(windows):
    schema = Schema.declared(rbclient.Field())
    assert payloads.reading_of(msgpack.packb([0, False, None, SLICE, None]), schema).window
    with pytest.raises(rbclient.FormatError, match="sampler is malformed"):
        payloads.reading_of(msgpack.packb([0, False, None, *windows]), schema)
