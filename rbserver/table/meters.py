"""Reading a table's counters, and turning two readings into the figures that people see."""

import os
import struct
import sys
import time
from collections.abc import Iterable
from typing import Any, TypeAlias

from rbserver.table import _native
from rbserver.table.header import CLIENT_BYTES, CLIENTS, Header
from rbserver.values import printable

Figures: TypeAlias = dict[str, Any]

STALLED_S = 10.0
_STILL_WAITING_S = 0.5  # A wait wakes every 0.1 s.
# After the state: rows and microseconds blocked for each side, the times of the last call, the last
# wait and the join, and a name.
_RECORD = struct.Struct("<4Q3q64s")
_SIDES = ("sample", "write")


def process_name() -> str:
    program = os.path.basename(sys.argv[0] if sys.argv else "").lstrip("-")
    program = program if program not in ("", "c") else "python"
    return f"{program[:24]}@{os.uname().nodename[:16]}:{os.getpid()}"


def sign_in(header_memory: memoryview, number: int, name: str) -> None:
    """Reset the meters of a client number that the caller has just taken."""
    zeros, now_ms = (0,) * 6, int(time.time() * 1000)
    at = CLIENTS.offset + number * CLIENT_BYTES + 8
    _RECORD.pack_into(header_memory, at, *zeros, now_ms, printable(name).encode())


def _client(header_memory: memoryview, number: int, now: float) -> Figures:
    at = CLIENTS.offset + number * CLIENT_BYTES + 8
    sampled, written, *blocked_us, active_ms, waited, joined_ms, name = _RECORD.unpack_from(
        header_memory, at
    )
    waited_ms, side = divmod(waited, 2)
    last_ms = max(active_ms, waited_ms)
    idle_s = max(now - (last_ms or joined_ms) / 1000, 0.0)
    return {
        "number": number,
        "name": printable(name.rstrip(b"\0").decode(errors="ignore")),
        "joined": joined_ms / 1000,
        "write_count": written,
        "sample_count": sampled,
        "blocked_s": sum(blocked_us) / 1e6,
        "idle_s": idle_s,
        "waiting": _SIDES[side] if waited_ms > active_ms and idle_s < _STILL_WAITING_S else None,
        "stalled": written + sampled + sum(blocked_us) > 0 and idle_s > STALLED_S,
    }


def reading(
    header: Header,
    header_memory: memoryview,
    kernel: _native.Kernel,
    data_bytes: int,
    clients: Iterable[int],
) -> Figures:
    """The counters at this moment, as plain data."""
    now = time.time()
    return {
        "time": now,
        "kind": header.kind,
        "capacity": header.capacity,
        "rows": kernel.length(),
        "bytes": data_bytes,
        "finished": bool(kernel.finished),
        "write_count": kernel.write_count,
        "sample_count": kernel.sample_count,
        "stale_updates": kernel.stale_updates,
        "dropped": kernel.dropped,
        "writers_blocked_s": kernel.blocked_us[1] / 1e6,
        "samplers_blocked_s": kernel.blocked_us[0] / 1e6,
        "aged_rows": kernel.aged_rows,
        "age_sum": kernel.age_sum,
        "clients": [_client(header_memory, number, now) for number in clients],
        **({"tasks": _tasks(header, kernel)} if header.tasks else {}),
    }


def _tasks(header: Header, kernel: _native.Kernel) -> dict[str, Figures]:
    """Counts of rows. The backlog has those that are leased, and the age is its oldest's."""
    figures = kernel.task_figures() or [[0] * 6] * len(header.tasks)
    return {
        name: {
            "backlog": waiting + leased,
            "leased": leased,
            "age_s": age_ms / 1000,
            "finished": finished,
            "failed": failed,
            "dropped": dropped,
        }
        for name, (waiting, leased, age_ms, finished, failed, dropped) in zip(
            header.tasks, figures, strict=True
        )
    }


def combined(readings: dict[int, Figures]) -> Figures:
    """Shards' readings, by their numbers, as one. `shards` lists those that answered."""
    first = next(iter(readings.values()))
    counts = _without(first, "time", "kind", "finished", "clients")
    return {
        **{key: sum(reading[key] for reading in readings.values()) for key in counts},
        "time": time.time(),
        "kind": first["kind"],
        "finished": any(reading["finished"] for reading in readings.values()),
        "shards": list(readings),
        "clients": [
            {**client, "number": shard * _native.MAX_CLIENTS + client["number"]}
            for shard, reading in readings.items()
            for client in reading["clients"]
        ],
    }


def _rates(before: Figures, after: Figures, seconds: float) -> Figures:
    return {
        f"{side}_rate": max(after[f"{side}_count"] - before.get(f"{side}_count", 0), 0)
        / max(seconds, 1e-3)
        for side in ("write", "sample")
    }


def _without(figures: Figures, *keys: str) -> Figures:
    return {key: value for key, value in figures.items() if key not in keys}


def report(before: Figures, after: Figures) -> Figures:
    """Totals as of `after`, with rates and ages for the time since `before`."""
    seconds = max(after["time"] - before["time"], 0.0)
    aged = after["aged_rows"] - before["aged_rows"]
    earlier = {(client["number"], client["joined"]): client for client in before["clients"]}
    clients = []
    for client in after["clients"]:
        was = earlier.get((client["number"], client["joined"]))
        known_s = seconds if was else max(seconds, after["time"] - client["joined"])
        clients.append(_without(client, "joined") | _rates(was or {}, client, known_s))
    written = after["write_count"]
    return {
        **_without(after, "time", "aged_rows", "age_sum", "clients"),
        "fill": after["rows"] / after["capacity"],
        "replay_ratio": after["sample_count"] / written if written else None,
        "interval_s": seconds,
        **_rates(before, after, seconds),
        "sample_age": (after["age_sum"] - before["age_sum"]) / aged if aged > 0 else None,
        "clients": clients,
    }
