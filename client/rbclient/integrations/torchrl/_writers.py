"""TorchRL's writers, with their cursor and count in a table."""

import heapq
from typing import Any

import torch
from tensordict import is_tensor_collection, is_tensorclass
from torchrl.data import replay_buffers as theirs

import rbclient
from rbclient._torch.detect import untraced
from rbclient.integrations.torchrl import _exporting, _mending
from rbclient.integrations.torchrl._errors import Unfit, refusal
from rbclient.integrations.torchrl._storage import envs_first
from rbclient.integrations.torchrl._table import spread
from rbclient.integrations.torchrl._tying import Tied, plain_class
from rbclient.integrations.torchrl._versions import EMPTY_RESETS_COUNT

RINGS = (theirs.RoundRobinWriter, theirs.TensorDictRoundRobinWriter)


def why_slow(writer: Any) -> str | None:
    if plain_class(writer) not in (*RINGS, theirs.TensorDictMaxValueWriter):
        return f"its writer is a {type(writer).__name__}"
    return "its writer has track_generations" if getattr(writer, "tracks_generations", 0) else None


def keep_for(writer: Any) -> rbclient.Best | None:
    ranks = plain_class(writer) is theirs.TensorDictMaxValueWriter
    return rbclient.Best(writer._rank_key) if ranks else None


class TiedWriter(Tied):
    _cycles = ("_storage",)
    _storage: Any

    @property
    def _cursor(self) -> int:
        return self._table.next_step()

    @_cursor.setter
    def _cursor(self, step: int) -> None:
        if step != self._cursor:
            self._table.owner._leave("its writer's cursor was set")
            self._cursor = step

    @property
    def _write_count(self) -> int:
        table = self._table
        return (table.buffer.write_count - table.written_before) // (table.envs or 1)

    @_write_count.setter
    def _write_count(self, count: int) -> None:
        table = self._table
        table.written_before = table.buffer.write_count - count * (table.envs or 1)

    def _empty(self, empty_write_count: bool = EMPTY_RESETS_COUNT) -> None:
        """The storage's own moves the cursor."""
        if empty_write_count:
            self._write_count = 0

    def _state(self, rows: bool) -> dict[str, Any]:
        if not rows:
            return {"_cursor": 0, "_write_count": 0}
        table = self._table
        cursor = self._cursor if table.can_view() else _exporting.moment_of(table).next_step
        return {"_cursor": cursor, "_write_count": self._write_count}

    def add(self, data: Any) -> Any:
        return self._write(data, False)

    def extend(self, data: Any) -> Any:
        return self._write(list(data) if isinstance(data, range) else data, True)

    def write_at(self, index: Any, data: Any) -> Any:
        self._table.owner._leave("rows were written with write_at")
        return self.write_at(index, data)

    @untraced
    def _write(self, data: Any, batched: bool) -> Any:
        table = self._table
        try:
            slots = _mending.write(table, envs_first(data, table.ndim, batched), batched)
        except Unfit as why:
            with table.owner._handing_over(str(why)):
                return self.extend(data) if batched else self.add(data)
        index = self._reported(data, slots, batched)
        for buffer in self._storage._attached_entities if index is not None else ():
            if buffer is not table.owner or not table.owner._fast or buffer._overrides_writes:
                buffer.mark_update(index)
        return index

    def _reported(self, data: Any, slots: Any, batched: bool) -> Any:
        table = self._table
        if table.marks and is_tensor_collection(data) and not is_tensorclass(data):
            times = (slots[0] // table.envs) if table.ndim == 2 else slots
            if not data.is_locked:
                data.set("index", spread(times, data, times.ndim))
        if table.ndim == 2:
            return table.index_of(slots.t().flatten())
        return slots if batched else int(slots)


class TiedMaxValueWriter(TiedWriter):
    _rank_key: Any

    @property
    def _cursor(self) -> int:
        return len(self._storage) % int(self._storage.max_size)

    @_cursor.setter
    def _cursor(self, step: int) -> None:
        TiedWriter._cursor.fset(self, step)  # type: ignore[attr-defined]

    @property
    def _current_top_values(self) -> list[tuple[Any, int]]:
        if not len(self._storage):
            return []
        scores = self._table.buffer[:][self._rank_key].flatten().tolist()
        heapq.heapify(ranked := [(score, slot) for slot, score in enumerate(scores)])
        return ranked

    def _state(self, rows: bool) -> dict[str, Any]:
        if not rows:
            return super()._state(rows) | {"_current_top_values": []}
        names = "_cursor", "_write_count", "_current_top_values"
        return {name: getattr(self, name) for name in names}

    def get_insert_index(self, data: Any) -> Any:
        self._table.owner._leave("its writer was asked where a row goes")
        return self.get_insert_index(data)

    def _write(self, data: Any, batched: bool) -> Any:
        if not is_tensor_collection(data):
            raise refusal(
                f"{type(self).__name__} expects data to be a tensor collection, not a "
                f"{type(data).__name__}. Write a TensorDict."
            )
        if not (batched or self._table.marks):  # In TorchRL, only `add` stores an "index".
            self._table.settle()
            self._table.marks, self._table.views = True, None
        return super()._write(data, batched)

    def _reported(self, data: Any, slots: Any, batched: bool) -> Any:
        """TorchRL does not count a row that is turned away, and gives a slot to its last row."""
        self._table.written_before += int((slots < 0).sum())
        if not batched:
            return None if slots < 0 else super()._reported(data, slots, batched)
        _, groups = slots.unique(return_inverse=True)
        places = torch.arange(len(slots), device=slots.device)
        last = torch.zeros_like(slots).scatter_reduce(0, groups, places, "amax")
        return spread(torch.where(last[groups] == places, slots, -1), data, 1).clone()
