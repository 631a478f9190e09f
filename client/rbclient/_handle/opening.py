"""Making a table of one's own, or finding a served one."""

import dataclasses
from collections.abc import Callable
from typing import Any

from rbclient._handle.handle import Handle
from rbclient.options import CONNECT_S, DEFAULT, WAIT_S, Options, branch_seed
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table import system
from rbserver.table.header import Header
from rbserver.table.interface import Table
from rbserver.table.mapped import MappedTable
from rbserver.table.owner import Owner
from rbserver.table.settings import Settings
from rbserver.table.stores import MemoryStore
from rbserver.values import as_path
from rbserver.wire.address import Endpoint, parse


def settings_of(given: dict[str, object], options: Options) -> Settings:
    settings = dataclasses.replace(
        Settings.checked({key: value for key, value in given.items() if value is not None}),
        priorities=options.picker().priorities_to_keep(),
        schema=options.schema,
    )
    options.around.check_capacity(settings.capacity)
    options.check_kind(Header.of(settings))
    return settings


def open_own(
    settings: Settings, path: object, if_exists: str, recover: bool, options: Options
) -> Handle:
    system.require_kernels("A table that is not resident")
    values.choice("if_exists", if_exists, ("resume", "error", "replace"))
    if path is None:
        store = MemoryStore(Header.of(settings))
        return _own_handle(MappedTable(store, served=False), options)
    # A table that is resumed keeps its priorities, and the handle checks its sampler against them.
    owner = Owner(as_path("path", path), settings, if_exists, recover=recover, any_priorities=True)
    table = None
    try:
        table = MappedTable(owner.open(), served=False, owner=owner)
        return _own_handle(table, options)
    except BaseException:
        if table:
            table.detach()
        owner.abandon()
        raise


def _own_handle(table: MappedTable, options: Options) -> Handle:
    handle = Handle(table, options, served=False)
    table.seed_writes(branch_seed(handle.reader.seed, "keep"))
    return handle


def open_served(
    where: object, table: str | None, options: Options, make: Callable[..., Handle]
) -> tuple[Handle, tuple[Any, str]]:
    """The handle, and the address and table name that would find it again."""
    system.require_kernels("connect()")
    timeouts = (CONNECT_S, WAIT_S) if options.timeout is DEFAULT else (options.timeout,) * 2
    is_sharded = isinstance(where, list | tuple) or options.local
    found, place, options = (_reach_shards if is_sharded else _reach_one)(
        where, table, options, timeouts
    )
    try:
        return make(found, options, served=True), place
    except BaseException:
        found.close()
        raise


def _reach_one(
    where: object, table: str | None, options: Options, timeouts: tuple[float, ...]
) -> tuple[Table, tuple[Any, str], Options]:
    from rbserver.wire import attach, keys  # Only served tables need ZeroMQ, which is slow to load.

    address = parse(where)
    if isinstance(address, Endpoint):
        options = dataclasses.replace(options, key=keys.client_key_path(options.key))
    found, name = attach.attach(address, table, options.key, options.pipeline, *timeouts)
    return found, (str(address), name), options


def _reach_shards(
    where: Any, table: str | None, options: Options, timeouts: tuple[float, ...]
) -> tuple[Table, tuple[Any, str], Options]:
    from rbserver.shards import members
    from rbserver.shards.table import ShardedTable
    from rbserver.wire import keys

    given = where if isinstance(where, list | tuple) else [where]
    if not 0 < len(given) <= members.MAX_SHARDS:
        raise ArgumentError(
            f"A table has from 1 to {members.MAX_SHARDS} shards, not {len(given):,}. List each "
            "once."
        )
    key = keys.client_key_path(options.key)
    locators = [
        one if isinstance(one, members.Locator) else members.At(parse(one), key) for one in given
    ]
    found = ShardedTable(
        locators,
        table,
        local=options.local,
        pipeline=options.pipeline,
        connect_s=timeouts[0],
        timeout=timeouts[1],
    )
    return found, (locators, found.name), options
