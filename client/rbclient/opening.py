"""Making a table of one's own, or finding a served one."""

import dataclasses

from rbclient import samplers
from rbclient.handle import Handle
from rbclient.options import CONNECT_S, DEFAULT, Options
from rbserver import values
from rbserver.table.header import Header
from rbserver.table.mapped import MappedTable
from rbserver.table.owner import Owner
from rbserver.table.settings import Settings
from rbserver.table.stores import FileStore, MemoryStore
from rbserver.wire.address import Address, as_path


def open_own(
    capacity: object, path: object, if_exists: str, recover: bool, options: Options
) -> Handle:
    values.choice("if_exists", if_exists, ("resume", "error", "replace"))
    settings = dataclasses.replace(
        Settings.checked({"capacity": capacity}),
        priorities=samplers.priorities_for(options.sampler),
        schema=options.schema,
    )
    options.check_capacity(settings.capacity)
    if path is None:
        store = MemoryStore(Header(settings.capacity, settings.priorities))
        return Handle(MappedTable(store, served=False), options, served=False)
    # A table that is resumed keeps its priorities, and the handle checks its sampler against them.
    owner = Owner(as_path("path", path), settings, if_exists, recover=recover, any_priorities=True)
    try:
        return _attach(MappedTable(owner.open(), served=False, owner=owner), options, served=False)
    except BaseException:
        owner.abandon()
        raise


def open_served(
    where: object, table: str | None, options: Options
) -> tuple[Handle, tuple[str, str]]:
    """The handle, and the address and table name that would find it again."""
    from rbserver.wire import control  # ZeroMQ is slow to import, and only served tables need it.

    address = Address.parse(where)
    timeout = CONNECT_S if options.timeout is DEFAULT else options.timeout
    name = control.find_table(address, table, timeout)
    store = FileStore(address.tables / name)
    options.check_capacity(store.header.capacity)
    return _attach(MappedTable(store, served=True), options, served=True), (str(address), name)


def _attach(table: MappedTable, options: Options, *, served: bool) -> Handle:
    try:
        return Handle(table, options, served=served)
    except BaseException:
        table.detach()
        raise
