"""Giving every shard the largest priority that any has seen, which is what new rows get."""

import math
import struct
import time
from collections.abc import Container
from typing import Any

from rbserver.errors import ReplayError
from rbserver.shards.members import LOSSES, Members, Shard
from rbserver.table.header import SHARD_REVISION

_RECHECK_S = 10.0  # Another handle may have cleared the table, or have only one of its shards.


def _word_of(priority: Any) -> int:
    """As `Counters.max_priority` has the largest of them. Words order as priorities do."""
    bits = struct.pack("<d", math.fabs(priority.max(initial=0)))
    return int.from_bytes(bits, "little") + 1 if priority.size else 0


def _raised(shard: Shard, word: int) -> int:
    """It follows a write that has been made, and so must not fail. Other calls will say why."""
    try:
        return shard.table.raise_max_priority(word)
    except ReplayError as error:
        if isinstance(error, LOSSES) and not shard.near:
            raise
        return 0


class Leveller:
    """It asks the shards only when it has a reason to, since the largest seldom rises.

    `busy` has the number and attachment of each shard whose answer would wait for pipelined writes.
    """

    def __init__(self, members: Members, busy: Container[tuple[int, int]]) -> None:
        self._members, self._busy = members, busy
        self.forget()

    def forget(self) -> None:
        self._word, self._admissions, self._expiry = 0, 0, 0.0

    def before_write(self) -> None:
        """A shard that has joined since the last look may have come back empty."""
        if self._admissions != self._members.admissions:
            self._level(0)

    def after_write(self, home: Shard, priority: Any) -> None:
        """A mapped shard takes priorities in any form, and costs nothing to ask."""
        word = _raised(home, 0) if home.near else _word_of(priority)
        if self._is_news(word):
            self._level(word)

    def after_update(self, priority: Any) -> None:
        """Only the shards know whether the largest was for a row that is still there."""
        if self._is_news(_word_of(priority)):
            self._level(0)

    def _is_news(self, word: int) -> bool:
        has_joined = self._admissions != self._members.admissions
        return word > self._word or has_joined or time.monotonic() > self._expiry

    def _level(self, at_least: int) -> None:
        members, admissions = self._members, self._members.admissions
        shards = [
            shard
            for shard in members.reachable()
            if shard.table.header.revision >= SHARD_REVISION
            and (shard.number, shard.attachment) not in self._busy
        ]
        words = members.call(shards, lambda shard: _raised(shard, at_least))
        word = max([at_least, *words.values()])
        behind = [shard for shard in shards if words.get(shard.number, word) < word]
        members.call(behind, lambda shard: _raised(shard, word))
        self._word, self._admissions, self._expiry = word, admissions, time.monotonic() + _RECHECK_S
