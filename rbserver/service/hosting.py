"""A server's tables, and the questions about them that any client may ask."""

from collections.abc import Iterable
from pathlib import Path

from rbserver.errors import FormatError
from rbserver.table.meters import Figures
from rbserver.table.schema import Schema
from rbserver.table.stores import FileStore, read_meters
from rbserver.values import show
from rbserver.wire.messages import Message


class Hosted:
    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.stores = {name: FileStore(folder / name) for name in names}
        self._schemas: dict[str, Schema | None] = dict.fromkeys(self.stores)

    def readings(self) -> dict[str, Figures]:
        for name, store in self.stores.items():
            self._schemas[name] = self._schemas[name] or store.read_schema()
        return {
            name: read_meters(store, store.words, self._schemas[name])
            for name, store in self.stores.items()
        }

    def run_is_over(self) -> bool:
        """Whether a table is finished, and every client has left."""
        stores = self.stores.values()
        return any(s.words.finished for s in stores) and not any(s.has_clients() for s in stores)

    def answer(self, operation: object) -> Message:
        if operation == "describe":
            return {"tables": list(self.stores)}
        if operation == "status":
            return {"tables": self.readings()}
        raise FormatError(f"The operation {show(operation)} is unknown.")
