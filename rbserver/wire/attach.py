"""Reaching a served table, by whichever means its address calls for."""

from rbserver import values
from rbserver.table.interface import WholeTable
from rbserver.table.mapped import MappedTable
from rbserver.table.stores import FileStore
from rbserver.wire import control, keys
from rbserver.wire.address import Address, Endpoint
from rbserver.wire.remote import RemoteTable


def attach(
    address: Address | Endpoint,
    table: str | None,
    key: str | keys.ClientKey | None,
    pipeline: bool,
    connect_s: float,
    timeout: float,
) -> tuple[WholeTable, str]:
    """The table and its name. A table on this machine needs no key, and has no pipeline."""
    if isinstance(address, Address):
        name = control.find_table(address, table, connect_s)
        return MappedTable(FileStore(address.tables / name), served=True), name
    remote = RemoteTable(
        address,
        None if table is None else values.file_name("a table's name", table),
        keys.client_key(key) if isinstance(key, str) else key,
        pipeline=pipeline,
        connect_s=connect_s,
        timeout=timeout,
    )
    return remote, remote.name
