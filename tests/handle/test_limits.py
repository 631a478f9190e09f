"""At the system's limits a call gives our own error, and a wait or a long read yields to Ctrl-C."""

import signal
import types

import numpy as np
import pytest
import torch

from helpers import OPEN_PORT, python, script
from rbclient import ArgumentError, ReplayBuffer, Slice, StorageError, WithoutReplacement, connect
from rbclient._rows import devices
from rbserver.table import _native, system


def test_under_a_memory_cap_every_refusal_is_ours():
    code = """
        import resource
        import numpy as np
        from rbclient import ReplayBuffer, Slice, StorageError

        rows = {"x": np.zeros((9, 4), "f4"), "done": np.zeros(9, bool)}
        plain = ReplayBuffer(9, output="numpy")
        sliced = ReplayBuffer(9, output="numpy", layout="time", window=Slice(2 * 10**7, pad="tail"))
        plain.extend(rows), sliced.extend(rows)
        many = {k: np.broadcast_to(v[0], (10**8, *v.shape[1:])) for k, v in rows.items()}
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
        for call in (
            lambda: ReplayBuffer(10**7, output="numpy").extend(rows),
            lambda: plain.sample(3 * 10**7),
            lambda: sliced.sample(1),
            lambda: plain.extend(many),
            lambda: ReplayBuffer(9, output="numpy").extend(many),
            lambda: plain[np.broadcast_to(0, 10**8)],
            lambda: plain.update(np.broadcast_to(0, 10**8), many),
        ):
            try:
                call()
            except StorageError as error:
                print("ulimit -v" in str(error))
        print(len(plain.sample(2)["x"]), plain.write_count)
    """
    assert python(code).split() == ["True"] * 7 + ["2", "9"]


def test_odd_arguments_are_refused_or_obeyed():
    rb = ReplayBuffer(9)
    rb.extend(torch.arange(5))
    for index in (slice(None, None, 2**63), slice(None, None, -(2**70)), slice(2**70, None, 3)):
        assert rb[index].tolist() == list(range(5))[index]
    with pytest.raises(ArgumentError, match="timeout"):
        rb.sample(1, timeout=torch.ones(2))
    with pytest.raises(ArgumentError, match="device"):
        ReplayBuffer(1, device=2**63)


def test_connect_names_the_limit_on_open_files_however_near_it_is(serve):
    server = serve(capacity=4, **OPEN_PORT)
    code = """
        import os, resource, sys
        from rbclient import StorageError, connect

        for address in sys.argv[1:]:
            connect(address, output="numpy").close()
            used, outcomes = len(os.listdir("/proc/self/fd")), set()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            for spare in range(-1, 20):
                resource.setrlimit(resource.RLIMIT_NOFILE, (used + spare, limits[1]))
                try:
                    connect(address, output="numpy", timeout=5).close()
                    outcomes.add("connected")
                except StorageError as error:
                    outcomes.add("refused" if "ulimit -n" in str(error) else str(error))
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            print(*sorted(outcomes))
    """
    assert python(code, server.address, server.tcp_address).split() == ["connected", "refused"] * 2


@pytest.mark.parametrize("use", ["with rb: run()", "with shards: run(shards)", "run()"])
@pytest.mark.wide
def test_ctrl_c_ends_a_pipeline_that_is_held_back_and_counts_its_rows(serve, use):
    server = serve(capacity=4, kind="queue", **OPEN_PORT)
    if "shards" in use:
        server = serve(capacity=100, samples_per_insert=1, tolerance=1, **OPEN_PORT)
    code = f"""
        import sys, time
        import numpy as np
        from rbclient import connect
        from rbserver.table import system

        system.machine = lambda: "another"
        rb = connect(sys.argv[1], pipeline=True, output="numpy")
        shards = "shards" in {use!r} and connect(sys.argv[1:], pipeline=True, output="numpy")

        def run(rb=rb):
            for _ in range(4):
                rb.extend(np.zeros(4))
            print("held", flush=True)
            time.sleep(100)

        {use}
    """
    with script(code, server.tcp_address) as collector:
        assert collector.stdout.readline() == "held\n"
        collector.send_signal(signal.SIGINT)
        errors = collector.communicate(timeout=100)[1]
    assert "KeyboardInterrupt" in errors and "Unreachable" not in errors
    assert f"Up to {16 - len(connect(server.address))} pipelined rows were not stored" in errors


@pytest.mark.parametrize("sampler", [None, WithoutReplacement()], ids=["uniform", "passes"])
def test_a_long_read_runs_signal_handlers_and_an_interrupted_one_changes_nothing(sampler):
    def filled():
        window = Slice(20_000, end_key=None)
        rb = ReplayBuffer(
            20_100, output="numpy", layout="time", window=window, sampler=sampler, seed=0
        )
        rb.extend(np.arange(20_100).astype("u1"))
        return rb

    def interrupt(*_):
        positions.append(rb.state_dict()["position"][3])  # A handler may save a checkpoint.
        raise KeyboardInterrupt

    rb, positions = filled(), []
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            rb.sample(10_000)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert (rb.stats()["sample_count"], positions) == (0, [0])
    assert rb.sample(3)[:, 0].tolist() == filled().sample(3)[:, 0].tolist()


def test_a_reservation_is_shielded_from_timers_but_not_from_ctrl_c(tmp_path, monkeypatch):
    blocked, reserve = set(), _native.reserve

    def watched(*args):
        blocked.update(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        return reserve(*args)

    monkeypatch.setattr(_native, "reserve", watched)
    ReplayBuffer(4, path=tmp_path).add(1)
    assert {signal.SIGPROF, signal.SIGALRM} <= blocked and signal.SIGINT not in blocked
    assert signal.SIGPROF not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "900", "job/memory.stat": "anon 100\nshmem 50"}),
        (
            "5:cpu,cpuacct:/\n4:memory:/job/step\n0::/",
            {
                "memory/job/memory.limit_in_bytes": "900",
                "memory/job/memory.stat": "rss 0\ntotal_rss 100\ntotal_shmem 50",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_keeps_within_either_kind_of_cgroup(tmp_path, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/meminfo": "MemFree: 9 kB", "proc/self/cgroup": line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.free_memory(tmp_path) == 750


def test_a_fuse_mount_with_no_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(system.locks, "file_system", lambda _: "fuse")
    with pytest.raises(StorageError, match="FUSE"):
        ReplayBuffer(4, path=tmp_path / "table")
    monkeypatch.setattr(system.locks, "file_system", lambda _: "fuse.fuse-overlayfs")
    assert ReplayBuffer(4, path=tmp_path / "table").add(1) == 0


def test_rocms_torch_is_not_asked_for_libcuda():
    rocm = types.SimpleNamespace(version=types.SimpleNamespace(hip="7.0"), __file__="/torch/x.py")
    library, name = devices.capture_mode_call(rocm)
    assert (library, name[:3]) == ("/torch/lib/libtorch_hip.so", "hip")
