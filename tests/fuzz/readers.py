"""Fuzz the readers of stored bytes. Any exception but a ReplayError is a failure.

    python tests/fuzz/readers.py header|schema|snapshot|table [libFuzzer's flags]

Each input is tried as it is, and with its checksums made right, to reach the code beyond them.
"""

import contextlib
import io
import json
import shutil
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import atheris
import xxhash
from guidance import instrument_the_project

from rbclient import (
    NStep,
    Prioritized,
    ReplayBuffer,
    ReplayError,
    Slice,
    Uniform,
    WithoutReplacement,
)
from rbserver.snapshots import transfer
from rbserver.snapshots.format import MAGIC, Reader
from rbserver.table.header import HEADER_BYTES, Header
from rbserver.table.schema import Schema

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures/format-1"
TABLE = {path.name: path.read_bytes() for path in (FIXTURES / "table").iterdir()}
SNAPSHOT = (FIXTURES / "snapshot/snapshot.rbs").read_bytes()
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**30,
    1e308,
    -0.5,
    "",
    "array",
    "bool",
    [],
    {},
    [[]],
]
WINDOWS = [None, Slice(3), Slice(5, pad="short"), NStep(3)]
refused = contextlib.suppress(ReplayError)


def with_odd_value(text, data):
    """The same JSON with one value replaced, which byte mutations would seldom leave parseable."""
    document = node = json.loads(text)
    for turn in data[1:]:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = keys[turn % len(keys)]
        if turn < 64 or not node[key] or not isinstance(node[key], dict | list):
            node[key] = ODD[data[0] % len(ODD)]
            break
        node = node[key]
    return json.dumps(document).encode()


def patched(original, data, start=0, end=None):
    """Every four bytes of `data` say where to put a run of one byte."""
    result = bytearray(original)
    span = (end or len(result)) - start
    for where, value, length in struct.iter_unpack("<HBB", data[: len(data) // 4 * 4]):
        at = start + where % span
        run = min(length % 8 + 1, start + span - at)
        result[at : at + run] = bytes([value]) * run
    return bytes(result)


def use(rb):
    """Whatever opens must then be safe to use."""
    with refused:
        _, info = rb.sample(5, return_info=True)
        assert len(info["index"]) == 5
        rb.update_priority(info, 2.0)
    for call in (rb.latest, lambda: rb[:], lambda: rb.add(rb[0]), rb.state_dict, rb.clear):
        with refused:
            call()


def handle_options(data):
    pick = sum(data)
    sampler = (Uniform, Prioritized, WithoutReplacement)[pick % 3]()
    window = WINDOWS[pick // 3 % len(WINDOWS)]
    return {"sampler": sampler, "window": window, "layout": "time", "output": "numpy", "timeout": 0}


def header(data):
    page = TABLE["header"]
    original = page[20:][: struct.unpack_from("<I", page, 12)[0]]
    with refused:
        Header.decode(data, HEADER_BYTES, "fuzz")
    for text in (data[20:], with_odd_value(original, data)):
        with refused:
            prefix = page[:12] + struct.pack("<II", len(text), zlib.crc32(text))
            Header.decode(prefix + text, HEADER_BYTES, "fuzz").encode()


def schema(data):
    for text in (data, with_odd_value(TABLE["schema"], data)):
        with refused:
            decoded = Schema.decode(text, "fuzz")
            assert Schema.decode(decoded.encode(), "again").tree() == decoded.tree()


def snapshot(data):
    (length,) = struct.unpack_from("<Q", SNAPSHOT, len(SNAPSHOT) - 24)
    records, manifest = SNAPSHOT[16 : -24 - length], SNAPSHOT[-24 - length : -24]
    changed = patched(records, data[:16])
    matching = json.dumps({**json.loads(manifest), "checksum": xxhash.xxh3_64_hexdigest(changed)})

    def sealed(records, text):
        trailer = struct.pack("<QQ8s", len(text), xxhash.xxh3_64_intdigest(text), MAGIC)
        return SNAPSHOT[:16] + records + text + trailer

    odd = with_odd_value(manifest, data)
    for file in (data, sealed(records, odd), sealed(changed, matching.encode())):
        with refused:
            reader = Reader(io.BytesIO(file), "fuzz")
            rb = ReplayBuffer(5 + len(data) % 20, **handle_options(data))
            transfer.read(rb._handle.table, reader)
            use(rb)


def table(data):
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    try:
        (folder / "header").write_bytes(patched(TABLE["header"], data[:8], 4096 + 8, 4096 + 656))
        (folder / "schema").write_bytes(TABLE["schema"])
        contents = TABLE["data"]
        for part, (start, end) in enumerate(((0, 384), (4096, 4400), (8192, None)), 1):
            contents = patched(contents, data[16 * part :][:16], start, end)
        (folder / "data").write_bytes(contents)
        options = handle_options(data)
        with refused, ReplayBuffer(12, path=folder, recover=len(data) % 2, **options) as rb:
            use(rb)
    finally:
        shutil.rmtree(folder)


TARGETS = {
    "header": (header, TABLE["header"][:400]),
    "schema": (schema, TABLE["schema"]),
    "snapshot": (snapshot, SNAPSHOT),
    "table": (table, bytes(range(64))),
}

if __name__ == "__main__":
    target, seed = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp())
    (corpus / "seed").write_bytes(seed)
    limits = ["-rss_limit_mb=1500", "-malloc_limit_mb=256", "-timeout=30"]
    instrument_the_project()
    atheris.Setup([sys.argv[0], *limits, *sys.argv[2:], str(corpus)], target)
    atheris.Fuzz()
