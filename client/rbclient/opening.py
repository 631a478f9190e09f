"""Making a table of one's own, or finding a served one."""

import dataclasses

from rbclient import samplers
from rbclient.handle import Handle
from rbclient.options import CONNECT_S, DEFAULT, WAIT_S, Options
from rbserver import values
from rbserver.table.header import Header
from rbserver.table.mapped import MappedTable
from rbserver.table.owner import Owner
from rbserver.table.settings import Settings
from rbserver.table.stores import MemoryStore
from rbserver.wire.address import Endpoint, as_path, parse


def open_own(
    given: dict[str, object], path: object, if_exists: str, recover: bool, options: Options
) -> Handle:
    values.choice("if_exists", if_exists, ("resume", "error", "replace"))
    settings = dataclasses.replace(
        Settings.checked({key: value for key, value in given.items() if value is not None}),
        priorities=samplers.priorities_for(options.sampler),
        schema=options.schema,
    )
    options.check_capacity(settings.capacity)
    options.check_kind(Header.of(settings))
    if path is None:
        store = MemoryStore(Header.of(settings))
        return Handle(MappedTable(store, served=False), options, served=False)
    # A table that is resumed keeps its priorities, and the handle checks its sampler against them.
    owner = Owner(as_path("path", path), settings, if_exists, recover=recover, any_priorities=True)
    table = None
    try:
        table = MappedTable(owner.open(), served=False, owner=owner)
        return Handle(table, options, served=False)
    except BaseException:
        if table:
            table.detach()
        owner.abandon()
        raise


def open_served(
    where: object, table: str | None, options: Options
) -> tuple[Handle, tuple[str, str]]:
    """The handle, and the address and table name that would find it again."""
    from rbserver.wire import (  # Only served tables need ZeroMQ, which is slow to import.
        attach,
        keys,
    )

    address = parse(where)
    if isinstance(address, Endpoint):
        options = dataclasses.replace(options, key=keys.client_key_path(options.key))
    timeouts = (CONNECT_S, WAIT_S) if options.timeout is DEFAULT else (options.timeout,) * 2
    found, name = attach.attach(address, table, options.key, options.pipeline, *timeouts)
    try:
        options.check_capacity(found.header.capacity)
        return Handle(found, options, served=True), (str(address), name)
    except BaseException:
        found.close()
        raise
