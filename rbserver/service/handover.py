"""A checked config as one line, for a process that this one starts."""

import json

from rbserver.service import config as configs
from rbserver.table.frames import checked_frames, describe_frames
from rbserver.table.keeping import checked_keep
from rbserver.table.schema import Schema
from rbserver.table.settings import Priorities, Settings
from rbserver.wire.address import Address, Endpoint


def encode(config: configs.Config) -> bytes:
    tables = {
        name: {
            **vars(table),
            "schema": table.schema and table.schema.encode().decode(),
            "frames": describe_frames(table.frames),
            "keep": table.keep and table.keep.described(),
        }
        for name, table in config.tables.items()
    }
    document = {**vars(config), "address": str(config.address), "tables": tables}
    return json.dumps(document).encode() + b"\n"


def decode(line: bytes) -> configs.Config:
    """The config that a parent of the same release sent."""
    document = json.loads(line)
    for table in document["tables"].values():
        table["schema"] = table["schema"] and Schema.decode(table["schema"].encode(), "The schema")
        table["frames"] = checked_frames(table["frames"])
        table["tasks"] = tuple(table["tasks"])
        table["keep"] = checked_keep(table["keep"])
        table["priorities"] = table["priorities"] and Priorities(*table["priorities"])
    tables = {name: Settings(**table) for name, table in document["tables"].items()}
    snapshots = document["snapshots"] and configs.Snapshots(*document["snapshots"])
    return configs.Config(
        Address.parse(document["address"]),
        tables,
        snapshots,
        document["recover"],
        document["tcp"] and configs.Tcp(*document["tcp"]),
        document["metrics"] and Endpoint(*document["metrics"]),
        document["exit_when_finished"],
    )
