"""The commands that save, load, clear, finish and describe tables."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rbserver.cli.consent import ask_on_a_terminal, require_consent
from rbserver.errors import ArgumentError, FormatError
from rbserver.snapshots import folders, sharded, transfer
from rbserver.snapshots.numbering import DAMAGED, FILE, complete
from rbserver.table import system
from rbserver.table.fields import Field
from rbserver.table.interface import WholeTable
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities
from rbserver.table.stores import FileStore, rows_in
from rbserver.values import as_path, show
from rbserver.wire import keys
from rbserver.wire.address import parse
from rbserver.wire.attach import attach

_CONNECT_S, _WAIT_S = 5, 60


@contextlib.contextmanager
def _attach(arguments: argparse.Namespace) -> Iterator[tuple[WholeTable, str]]:
    address, key = parse(arguments.address), keys.client_key_path(arguments.key)
    table, name = attach(address, arguments.table, key, False, _CONNECT_S, _WAIT_S)
    with contextlib.closing(table):
        yield table, name


def save(arguments: argparse.Namespace) -> None:
    try:
        metadata = json.loads(arguments.metadata)
    except (ValueError, RecursionError):
        raise ArgumentError(
            f"--metadata must be JSON, such as '{{\"step\": 5}}', not {show(arguments.metadata)}."
        ) from None
    path = as_path("PATH", arguments.path)
    with _attach(arguments) as (table, _):
        transfer.save(table, path, metadata)
    with folders.opened(path) as reader:
        print(f"Saved {reader.rows:,} rows ({reader.size:,} bytes) in {str(path)!r}.")


def load(arguments: argparse.Namespace) -> None:
    given = as_path("PATH", arguments.path)
    with _attach(arguments) as (table, name):
        with system.explained(f"read {str(given)!r}"):
            path = _newest_in(given, name)
        before = table.counter("length")
        sharded.load(table, path, lambda _: ask_on_a_terminal(arguments, before))
        source, replaced = f" {str(path)!r}" * (path != given), f", in place of {before:,}"
        print(
            f"Loaded{source}. The table holds {table.counter('length'):,} "
            f"rows{replaced * bool(before)}."
        )


def _newest_in(path: Path, table: str) -> Path:
    """The snapshot that is meant, if `path` is a server's folder of them, or one table's there."""
    if (path / FILE).exists() or any(path.glob("shard-0")):
        return path
    found = complete(path) or complete(path / table)
    if not found and (others := sorted({own.parts[-3] for own in path.glob(f"*/[0-9]*/{FILE}")})):
        raise ArgumentError(
            f"{str(path)!r} has snapshots of {', '.join(map(repr, others))}, but none of "
            f"{table!r}. Give the folder of the one to load."
        )
    return ([own for own in found if not (own / DAMAGED).exists()] or found or [path])[-1]


def clear(arguments: argparse.Namespace) -> None:
    with _attach(arguments) as (table, name):
        require_consent(arguments, table.counter("length"), f"of the table {name!r}")
        table.clear()
    print(f"The table {name!r} is empty.")


def finish(arguments: argparse.Namespace) -> None:
    with _attach(arguments) as (table, name):
        table.finish()
    print(f"The table {name!r} is finished. It keeps its rows, and takes no more until a clear.")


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
            + (f"{entry.dtype}{list(entry.shape)}" if type(entry) is Field else repr(entry))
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
        "rows": rows_in(store),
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
