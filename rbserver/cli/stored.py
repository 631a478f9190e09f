"""The commands that save, load and describe tables."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from rbserver.errors import ArgumentError, FormatError
from rbserver.snapshots import folders, sharded, transfer
from rbserver.snapshots.numbering import FILE
from rbserver.table import system
from rbserver.table.fields import Field
from rbserver.table.interface import WholeTable
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities
from rbserver.table.stores import FileStore
from rbserver.values import as_path, show
from rbserver.wire import keys
from rbserver.wire.address import parse
from rbserver.wire.attach import attach

_CONNECT_S, _WAIT_S = 5, 60


def _attach(arguments: argparse.Namespace) -> "contextlib.closing[WholeTable]":
    key = keys.client_key_path(arguments.key)
    return contextlib.closing(
        attach(parse(arguments.address), arguments.table, key, False, _CONNECT_S, _WAIT_S)[0]
    )


def save(arguments: argparse.Namespace) -> None:
    try:
        metadata = json.loads(arguments.metadata)
    except (ValueError, RecursionError):
        raise ArgumentError(
            f"--metadata must be JSON, such as '{{\"step\": 5}}', not {show(arguments.metadata)}."
        ) from None
    path = as_path("PATH", arguments.path)
    with _attach(arguments) as table:
        transfer.save(table, path, metadata)
    with folders.opened(path) as reader:
        print(f"Saved {reader.rows:,} rows ({reader.size:,} bytes) in {str(path)!r}.")


def load(arguments: argparse.Namespace) -> None:
    with _attach(arguments) as table:
        sharded.load(table, as_path("PATH", arguments.path), lambda _: None)
        print(f"Loaded. The table holds {table.counter('length'):,} rows.")


def inspect(arguments: argparse.Namespace) -> None:
    path = as_path("PATH", arguments.path)
    with system.explained(f"read {str(path)!r}"):
        path.stat()
        snapshots = [f"{place}{FILE}" for place in ("", "shard-*/", "[0-9]*/", "*/[0-9]*/")]
        marks = ("header", "tables/*/header", *snapshots)
        found = sorted({file.parent for mark in marks for file in path.glob(mark)})
        for folder in found or [path]:
            describe = _table if (folder / "header").exists() else _snapshot
            for name, value in describe(folder, arguments.verify).items():
                print(f"{name:<12}{f'{value:,}' if type(value) is int else value}")


def _contents(
    capacity: int, priorities: Priorities | None, schema: Schema | None
) -> dict[str, Any]:
    lines: dict[str, Any] = {
        "capacity": capacity,
        "priorities": "alpha {:g}, eps {:g}".format(*priorities) if priorities else "none",
        "schema": "not fixed yet",
    }
    if schema:
        fields = [
            f"\n  {', '.join(map(repr, path)) or 'row'}: "
            + (f"{entry.dtype}{list(entry.shape)}" if isinstance(entry, Field) else repr(entry))
            for path, entry in schema.entries.items()
        ]
        lines["schema"] = f"{schema.row_bytes:,} bytes a row{''.join(fields)}"
    return lines


def _snapshot(folder: Path, verify: bool) -> dict[str, Any]:
    with folders.opened(folder) as reader:
        lines = {
            "snapshot": repr(str(folder)),
            "bytes": reader.size,
            "rows": reader.rows,
            "written": reader.counters.write_count,
            "metadata": json.dumps(reader.metadata),
            **_contents(reader.capacity, reader.priorities, reader.schema),
        }
        if verify:
            transfer.verify(reader)
            lines["verified"] = "every byte matches its checksum"
        return lines


def _table(folder: Path, verify: bool) -> dict[str, Any]:
    store = FileStore(folder)
    words = store.words
    state = "open, or left open since this machine started" if words.opened else "closed"
    lines = {
        "table": repr(str(folder)),
        "state": "open when its machine went down" if store.interrupted else state,
        "kind": store.header.kind,
        "rows": words.length(),
        "written": words.write_count,
        **_contents(store.header.capacity, store.header.priorities, store.read_schema()),
    }
    if verify:
        rows, held, wrong = store.audit(repair=False)
        if wrong or store.interrupted:
            problem = f"has {wrong:,} damaged slots" if wrong else f"was {lines['state']}"
            raise FormatError(f"The table in {str(folder)!r} {problem}. Load a snapshot instead.")
        lines["verified"] = (
            f"{rows:,} rows in order, {held:,} slots held by writers (rows have no checksums)"
        )
    return lines
