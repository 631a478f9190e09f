"""Writes that a lost shard never answered. Each goes to another, and is retracted from it."""

import warnings
import weakref

from rbserver.table import system
from rbserver.table.header import SHARD_REVISION
from rbserver.table.interface import WholeTable
from rbserver.wire.channel import Doubt
from rbserver.wire.remote import RemoteTable


class Doubts:
    """Any thread may add one. For each shard, one thread at a time may settle them."""

    def __init__(self, shards: int) -> None:
        self._by_shard: list[list[Doubt]] = [[] for _ in range(shards)]
        #: Warns of those that are left. Dropping the handle does so too.
        self.give_up = weakref.finalize(self, _give_up, self._by_shard)
        self.give_up.atexit = False
        system.watch_forks(self)

    def after_fork(self) -> None:
        for doubts in self._by_shard:
            doubts.clear()

    def __bool__(self) -> bool:
        return any(self._by_shard)

    def about(self, number: int) -> bool:
        return bool(self._by_shard[number])

    def settle(self, number: int, table: WholeTable) -> None:
        """With the table that the shard has now, whose own doubts are kept from here on."""
        doubts, remote = self._by_shard[number], table if isinstance(table, RemoteTable) else None
        while doubts:
            if doubts[0].identity != table.identity():
                if table.counter("length"):
                    _warn(number, doubts[:1], "came back as another table, perhaps from a snapshot")
            elif remote and remote.header.revision >= SHARD_REVISION:
                if not remote.retract(doubts[0]):
                    _warn(number, doubts[:1], "can no longer tell which they are")
            else:
                _warn(number, doubts[:1], "cannot take a write back until its server is upgraded")
            del doubts[:1]
        if remote:
            remote.list_doubts_in(doubts)


def _give_up(by_shard: list[list[Doubt]]) -> None:
    for number, doubts in enumerate(by_shard):
        if doubts:
            _warn(number, doubts, "was still lost when this handle closed")


def _warn(number: int, doubts: list[Doubt], why: str) -> None:
    rows = sum(doubt.rows for doubt in doubts)
    warnings.warn(
        f"Up to {rows:,} rows may be in two shards: shard {number} never answered their write, and "
        f"{why}.",
        stacklevel=1,
    )
