"""Tables in files: resuming them, and refusing the ones that cannot be trusted or held."""

import contextlib
import json
import os
import re
import resource
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import folder_of, mounted, python
from rbclient import (
    ArgumentError,
    Field,
    FormatError,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    Slice,
    StorageError,
    connect,
)
from rbserver.table import _native, system


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "run" / "replay"
    with ReplayBuffer(8, path=path) as rb:
        rb.extend({"x": torch.arange(5)})
        rb.finish()
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_table_resumes_as_a_new_run(table):
    with ReplayBuffer(8, path=table) as rb:
        assert rb.add({"x": 5}) == 5
        assert rb[:]["x"].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_table_outlives_a_killed_process(tmp_path):
    code = """
        import os, sys, rbclient
        if os.fork() == 0:
            rbclient.ReplayBuffer(8, path=sys.argv[1], output="numpy").extend([1, 2, 3])
            os.kill(os.getpid(), 9)
        os.wait()
    """
    python(code, tmp_path)
    assert ReplayBuffer(8, path=tmp_path)[:].tolist() == [1, 2, 3]


def test_replace_starts_afresh(table):
    with ReplayBuffer(3, path=table, if_exists="replace") as rb:
        assert (len(rb), rb.schema) == (0, None)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"if_exists": "error"}, StorageError, "resume"),
        ({"if_exists": "replace", "capacity": 10**12, "schema": Field(99)}, StorageError, "needs"),
        ({"if_exists": "replace", "window": Slice(2), "schema": Field()}, ArgumentError, "done"),
        ({"sampler": Prioritized()}, ArgumentError, "has no priorities"),
        ({"capacity": 9}, ArgumentError, "capacity 8, not 9"),
        ({"schema": {"x": Field((2,))}}, SchemaError, "'x'"),
    ],
)
def test_a_disagreement_changes_nothing(table, options, error, message):
    before = contents(table)
    with pytest.raises(error, match=message):
        ReplayBuffer(**{"capacity": 8, "path": table, **options})
    assert contents(table) == before
    assert len(ReplayBuffer(8, path=table)) == 5


def test_one_process_at_a_time_owns_a_table(table):
    with ReplayBuffer(8, path=table), pytest.raises(StorageError, match="already open"):
        ReplayBuffer(8, path=table, if_exists="replace")


def test_a_table_can_be_reopened_just_after_a_fork(table):
    for _ in range(20):
        rb = ReplayBuffer(8, path=table)
        if (child := os.fork()) == 0:
            os._exit(0)
        rb.close()
        with ReplayBuffer(8, path=table) as again:
            assert len(again) == 5
        os.waitpid(child, 0)


@pytest.mark.parametrize("name", ["notes.txt", "header", "data"])
def test_somebody_elses_folder_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(FormatError, match="not an rbserver table"):
        ReplayBuffer(8, path=tmp_path, if_exists="replace")
    with pytest.raises(StorageError, match="in the way"):
        ReplayBuffer(8, path=tmp_path / name)
    assert contents(tmp_path) == {name: b"precious"}


def patch(path, offset, replacement):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(replacement)


def redescribe(table, **changes):
    header = (table / "header").read_bytes()
    (length,) = struct.unpack_from("<I", header, 12)
    text = json.dumps({**json.loads(header[20:][:length]), **changes}).encode()
    patch(table / "header", 12, struct.pack("<II", len(text), zlib.crc32(text)) + text)


def edit_schema(table, old, new):
    (table / "schema").write_text((table / "schema").read_text().replace(old, new))


DAMAGE = {
    "empty header": (lambda t: os.truncate(t / "header", 0), "truncated"),
    "short header": (lambda t: os.truncate(t / "header", 5000), "truncated"),
    "short data": (lambda t: os.truncate(t / "data", 100), "truncated"),
    "no data": (lambda t: (t / "data").unlink(), "missing"),
    "no schema": (lambda t: (t / "schema").unlink(), "missing"),
    "foreign": (lambda t: patch(t / "header", 0, b"\x89PNG"), "not an rbserver table"),
    "newer": (lambda t: patch(t / "header", 8, b"\3"), "version 3.*Upgrade"),
    "flipped bit": (lambda t: patch(t / "header", 33, b"9"), "checksum"),
    "new feature": (lambda t: redescribe(t, requires=["teleport"]), "teleport.*Upgrade"),
    "huge capacity": (lambda t: redescribe(t, capacity=2**39), "damaged"),
    "short schema": (lambda t: os.truncate(t / "schema", 20), "damaged"),
    "newer schema": (lambda t: edit_schema(t, '"version":1', '"version":3'), "Upgrade"),
    "new kind": (lambda t: edit_schema(t, '"array"', '"graph"'), "'graph'.*Upgrade"),
    "wider schema": (lambda t: edit_schema(t, "[]", "[99]"), "truncated|damaged"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_foreign_or_newer_table_is_a_clear_error(table, name):
    damage, message = DAMAGE[name]
    damage(table)
    with pytest.raises(FormatError, match=message):
        ReplayBuffer(8, path=table)


def test_a_client_checks_the_header_too(serve):
    server = serve(capacity=4)
    patch(folder_of(server) / "tables/replay/header", 8, b"\7")
    with pytest.raises(FormatError, match="version 7"):
        connect(server.address)


def test_a_table_too_large_is_refused_with_the_figures(make, tmp_path):
    rb = make(1_000_000_000)
    with pytest.raises(StorageError, match=r"needs [\d,]{19} bytes.*has [\d,]+ free.*capacity"):
        rb.add(np.zeros((3, 256, 256), np.uint8))
    assert rb.schema is None
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"header"}


def test_a_declared_table_too_large_leaves_no_file(tmp_path, serve):
    schema = Field((3, 256, 256), "uint8")
    with pytest.raises(StorageError, match="needs"):
        ReplayBuffer("1G", path=tmp_path / "a" / "b", schema=schema)
    with pytest.raises(StorageError, match="needs"):
        serve(capacity="1G", dir=tmp_path / "c", schema=schema)
    assert list(tmp_path.iterdir()) == []


def test_a_small_shared_memory_is_a_message_and_no_crash():
    code = """
        import os, numpy as np, rbclient, rbserver
        with rbserver.start(capacity=128) as server:
            rb = rbclient.connect(server.address, output="numpy")
            try:
                rb.add(np.zeros(1_000_000, np.uint8))
            except rbclient.StorageError as error:
                print(error)
            print([name for _, _, names in os.walk("/dev/shm") for name in names])
        print(os.listdir("/dev/shm"))
    """
    message, during, after = python(code, prefix=mounted("/dev/shm", "64m")).splitlines()
    assert re.search(r"needs 128,0\d\d,\d+ bytes.* has 66,\d+,\d+ free.*--shm-size", message)
    assert (during, after) == ("['control', 'data', 'header']", "[]")


def test_a_reservation_that_fails_keeps_no_memory(tmp_path):
    code = """
        import os, sys
        from rbserver.table import system
        file = system.Descriptor(f"{sys.argv[1]}/data", os.O_RDWR | os.O_CREAT)
        try:
            system.reserve(file, 20 << 20)
        except OSError as error:
            print(error.strerror, os.fstat(file.fd).st_blocks)
    """
    assert python(code, tmp_path, prefix=mounted(tmp_path, "8m")).split()[-2:] == ["device", "0"]


def written_bytes():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


@pytest.mark.parametrize("limit", [None, 10**6], ids=["by system call", "when that fails"])
def test_long_fields_reach_a_large_table_on_a_disk(tmp_path, cleanup, limit):
    if system.file_system(system.Descriptor(tmp_path, os.O_RDONLY)) not in ("ext4", "xfs"):
        pytest.skip("needs ext4 or XFS")
    random = np.random.default_rng(0)
    rows = {key: random.integers(0, 256, (30, 40_001), np.uint8) for key in "ab"}
    rows["n"] = np.arange(30)
    rb = cleanup.enter_context(ReplayBuffer(1000, path=tmp_path, output="numpy"))
    rb.extend({key: value[:0] for key, value in rows.items()})
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), written_bytes()
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit or limits[0], limits[1]))
        rb.extend(rows)
        rb.update(np.arange(30), {"a": rows["b"]})
    assert (written_bytes() - before >= 90 * 40_001) == (limit is None)
    np.testing.assert_equal(rb[:], rows | {"a": rows["b"]})


def test_a_table_in_shared_memory_is_mapped_in_huge_pages(serve):
    probe = _native.Mapping(_native.HUGE_PAGE, -1, False, False)
    memoryview(probe)[0] = 1
    if not probe.make_huge(0):
        pytest.skip("needs Linux 6.1, and a huge page to spare")

    def huge_kib():
        text = Path("/proc/self/smaps_rollup").read_text()
        return int(text.split("ShmemPmdMapped:")[1].split()[0])

    address, before = serve(capacity=10**6).address, huge_kib()
    writer, reader = connect(address), connect(address)
    writer.extend(torch.arange(10**6))
    assert torch.equal(reader[:], torch.arange(10**6))
    assert huge_kib() - before >= 2 * 20_000
