"""Fuzz what a server does with a message. Any exception but a ReplayError is a failure.

    python tests/fuzz/messages.py [libFuzzer's flags]

Each input is decoded as it is, and then used to spoil some well-formed calls, which are made on a
real table.
"""

import contextlib
import functools
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import msgpack
from guidance import instrument_the_project

from rbserver.errors import ReplayError
from rbserver.service.calls import Call, Later
from rbserver.service.session import Session
from rbserver.table import _native
from rbserver.table.fields import Field
from rbserver.table.owner import Owner
from rbserver.table.schema import Schema
from rbserver.table.settings import Settings
from rbserver.wire import keys, messages

FIELDS = {"obs": Field((3,), "uint8"), "reward": Field(), "done": Field((), "bool")}
SCHEMA = Schema.declared(FIELDS).encode()
ODD = [None, True, -1, 0, 1, 2, 7, 2**22, 2**31, 2**63 - 1, 2**64 - 1, -(2**63), 0.5, float("nan")]
ODD += ["", "tail", b"", b"\x90", [], [[]], [0] * 5, {}, {"a": 1}, msgpack.ExtType(1, b"")]
COUNTERS = dict.fromkeys(("floor", "write_count", "sample_count", "stale_updates"), 0)
COUNTERS |= {"stream_count": 1, "max_priority": 0, "balance": 0.0, "samples_per_insert": 0.0}


def integers(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def sample(*reading, fields=None):
    fields = {
        "fields": fields,
        "count": 2,
        "state": [0, 0, 2, 0, 0],
        "beta": 0.4,
        "info": True,
        "one_pass": bool(reading[1]),
    }
    return "sample", {**fields, "reading": [5, *reading]}, []


WRITE = {"envs": 2, "steps": 3, "linked": True, "named": True, "prioritized": True, "info": True}
CALLS = [
    ("schema", {}, [SCHEMA]),
    ("write", WRITE, [bytes(48), integers(4, 9), struct.pack("<6d", *range(6))]),
    ("write", {"steps": 2, "pipelined": True}, [bytes(6), bytes(10)]),
    sample(False, None, None, None),
    sample(True, None, [2, "short", [[2], None]], None),
    sample(False, [True, 0, 2], None, [2, 0.9, [[2], None], 1, 2, None, [0, 2]]),
    sample(True, None, None, None, [0.5, False, [[2], None], [[1, 1]]], fields=[2, 1]),
    ("update", {"count": 2, "fields": [2], "by_slot": False}, [integers(1, -1), bytes(2)]),
    ("read", {}, [integers(0, 1)]),
    ("get", {"fields": [0]}, [integers(0, -1, 99)]),
    ("masses", {"by_slot": True}, [integers(0, 99)]),
    ("latest", {"newer_than": -1}, []),
    ("update_priority", {"by_slot": False}, [integers(1), struct.pack("<d", 2)]),
    ("cut", {}, [integers(4)]),
    ("counter", {"name": "length"}, []),
    ("export", {"first": 0, "count": 4}, []),
    ("begin_load", {"priorities": [1, 0], "counters": COUNTERS}, [SCHEMA, integers(0, 2)]),
    ("load", {}, [struct.pack("<5qf8x", 1, 0, 0, 0, -3, 1)]),
    *[(name, {}, []) for name in ("end_load", "meters", "counters", "clear", "wait_for_schema")],
]


def spoiled(node, data):
    """A copy with one part replaced."""
    turn = data.ConsumeIntInRange(0, 255)
    if isinstance(node, bytes) and turn > 31:
        at = data.ConsumeIntInRange(0, len(node))
        new = data.ConsumeBytes(turn % 9)
        return node[:at] + new + node[at + len(new) + (turn > 239) :]
    if not (node and isinstance(node, dict | list) and turn > 15):
        return ODD[data.ConsumeIntInRange(0, len(ODD) - 1)]
    key = (list(node) if isinstance(node, dict) else range(len(node)))[turn % len(node)]
    copy = node.copy()
    copy[key] = spoiled(node[key], data)
    return copy


def make_call(session, number, data, spoil):
    operation, fields, frames = CALLS[number % len(CALLS)]
    if spoil:
        parts = spoiled([fields, frames], data)
        with contextlib.suppress(TypeError, ValueError, LookupError):
            fields, frames = dict(parts[0]), [f for f in parts[1] if isinstance(f, bytes)]
    if isinstance(fields.get("reading"), list):
        fields = {**fields, "reading": msgpack.packb(fields["reading"])}
    make_call.count += 1
    header = messages.encode(**fields, op=operation, seq=make_call.count, timeout=0)
    with contextlib.suppress(ReplayError, Later):
        call = Call(
            messages.decode(header), [memoryview(bytearray(f)) for f in frames], number > 200
        )
        answer = session.run(call, keys.RIGHTS)
        messages.encode(**answer.message)
        assert all(memoryview(frame).contiguous for frame in answer.frames)


make_call.count = 0


@functools.cache
def store(kind):
    settings = {"kind": "queue"} if kind else {"alpha": 0.5}
    owner = Owner(FOLDER / str(kind), Settings.checked({"capacity": 8, **settings}))
    return owner, owner.open()


def target(raw):
    with contextlib.suppress(ReplayError):
        messages.decode(raw)
    data = atheris.FuzzedDataProvider(raw)
    session = Session(store(len(raw) % 4 == 0)[1], _native.Receipt(), 2_000_000)
    session.open(
        Call({"envs": 0}, [memoryview(data.ConsumeBytes(32 * data.ConsumeBool()))]), "fuzz"
    )
    for number in (0, CALLS.index(("clear", {}, [])), 1):
        make_call(session, number, data, False)
    while data.remaining_bytes():
        make_call(session, data.ConsumeIntInRange(0, 255), data, data.ConsumeIntInRange(0, 3))
    session.table.detach()


if __name__ == "__main__":
    FOLDER = Path(tempfile.mkdtemp())
    corpus = Path(tempfile.mkdtemp())
    (corpus / "header").write_bytes(messages.encode(op="write", seq=1, **WRITE))
    (corpus / "every call").write_bytes(bytes(n for call in range(len(CALLS)) for n in (0, call)))
    limits = ["-rss_limit_mb=1500", "-malloc_limit_mb=256", "-timeout=30", "-max_len=96"]
    instrument_the_project()
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], str(corpus)], target)
    atheris.Fuzz()
