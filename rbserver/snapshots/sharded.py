"""Snapshots of any table: one, or a folder with one for each shard."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rbserver.errors import ArgumentError, FormatError, NewerFormat, Unreachable
from rbserver.snapshots import folders, transfer
from rbserver.snapshots.format import Reader, check_metadata
from rbserver.table import system
from rbserver.table.interface import Table, WholeTable

VERSION = 1
_MANIFEST = "shards.json"


def whole(table: Table, what: str) -> WholeTable:
    first, *others = table.shards()
    if others or first is None:
        raise ArgumentError(
            f"{what} is for one table, not for shards. Use dumps() and loads(), or connect to one "
            "shard."
        )
    return first


def _every_shard(table: Table) -> list[WholeTable]:
    shards = table.shards()
    if None in shards:
        raise Unreachable(
            f"Shard {shards.index(None)} is lost, and a snapshot covers all. Try again once it is "
            "back."
        )
    return list(filter(None, shards))


def _count_in(folder: Path) -> int:
    if not (folder / _MANIFEST).exists():
        return 1
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        version, count = manifest["version"], int(manifest["shards"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise FormatError(
            f"{str(folder / _MANIFEST)!r} is damaged. Use another snapshot."
        ) from None
    if version != VERSION:
        raise NewerFormat(f"A newer release wrote {str(folder)!r}. Upgrade rbserver.")
    return count


def _folders(folder: Path, count: int) -> list[Path]:
    return [folder] if count == 1 else [folder / f"shard-{number}" for number in range(count)]


def save(table: Table, folder: Path, metadata: object) -> None:
    """Each shard's earlier snapshot is replaced only once all the new ones are written."""
    check_metadata(metadata)
    shards = _every_shard(table)
    with system.explained(f"save a snapshot in {str(folder)!r}"):
        if len(shards) > 1 and _count_in(folder) != len(shards):
            system.make_folder(folder)
            if any(folder.iterdir()):
                raise FormatError(
                    f"{str(folder)!r} is not a snapshot of {len(shards)} shards, and is not empty. "
                    "Choose another path."
                )
            (folder / _MANIFEST).write_text(json.dumps({"version": VERSION, "shards": len(shards)}))
    with contextlib.ExitStack() as stack:
        for shard, own in zip(shards, _folders(folder, len(shards)), strict=True):
            transfer.write(shard, stack.enter_context(folders.replacing(own)), metadata)


def load(table: Table, folder: Path, approve: Callable[[Reader], None]) -> Any:
    """Every part is checked, also by `approve`, before any is loaded. Returns the metadata."""
    shards = _every_shard(table)
    with system.explained(f"read the snapshot in {str(folder)!r}"):
        folder.stat()
        if (count := _count_in(folder)) != len(shards):
            raise ArgumentError(
                f"The snapshot has {count} shards, and the table {len(shards)}. Load each shard's "
                "folder through a handle on one server."
            )
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(folders.opened(own)) for own in _folders(folder, count)]
        for reader in readers:
            approve(reader)
        saved = [transfer.verify(reader) for reader in readers]
        saved[0].check_tasks(table.header.tasks, table.header.capacity)
        for schema in filter(None, (part.schema for part in saved)):
            table.fix_schema(schema).require_same(schema, "the snapshot", stored_alike=False)
        for shard, reader, part in zip(shards, readers, saved, strict=True):
            transfer.restore(shard, reader, part)
        return readers[0].metadata
