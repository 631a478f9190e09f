"""TorchRL's storages, with their rows in a table."""

from typing import Any

import numpy as np
import torch
from torchrl.data import replay_buffers as theirs

from rbclient._rows.trees import each, leading_shape
from rbclient._torch.detect import untraced
from rbclient.integrations.torchrl import _exporting, _mending, _views
from rbclient.integrations.torchrl._errors import Unfit, also, refusal
from rbclient.integrations.torchrl._tying import Tied, plain_class
from rbserver.errors import NoSuchRow, SchemaError


def envs_first(data: Any, ndim: int, batched: bool) -> Any:
    """TorchRL hands its storage and writer rows that lead with time."""
    return each(data, lambda part: part.transpose(0, 1)) if ndim == 2 and batched else data


def _is_basic(index: Any) -> bool:
    """Whether it gives a view of a tensor."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        part is None or part is ... or isinstance(part, int | np.integer | slice) for part in parts
    )


def is_key(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return bool(parts) and all(
        isinstance(part, str | tuple) and (isinstance(part, str) or is_key(part)) for part in parts
    )


class TiedStorage(Tied):
    """What the two kinds have in common."""

    _cycles = ("_attached_entities_list",)
    _loads_rows = True
    ndim: int
    max_size: int

    def _set_plainly(self, name: str, value: Any) -> None:
        self._table.owner._leave(f"its storage's {name} was set")
        setattr(self, name, value)

    @untraced
    def __len__(self) -> int:
        return self._table.count("extent")

    @property
    def _mutation_revision(self) -> int:
        """TorchRL's samplers remember where episodes end until this changes."""
        if self._table.changes() != vars(self).get("_rbclient_changes"):
            self._bump_mutation_revision()
        return self._table.revision

    def _bump_mutation_revision(self) -> None:
        self._table.revision += 1
        self._rbclient_changes = self._table.changes()

    @property
    def _last_cursor_index(self) -> int | None:
        table = self._table
        return (table.next_step() - 1) % (self.max_size // (table.envs or 1)) if len(self) else None

    @property
    def _last_cursor(self) -> int | None:
        return self._last_cursor_index

    @_last_cursor.setter
    def _last_cursor(self, _: Any) -> None:
        """The table knows."""

    def _empty(self) -> None:
        self._table.buffer.clear()
        self._table.has_priority_one = False
        self._bump_mutation_revision()

    def _share_memory_(self) -> None:
        self._table.owner._share_rows()
        if not isinstance(self, Tied):
            self._share_memory_()

    @untraced
    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        try:
            self._append(cursor, data) if set_cursor else self._overwrite(cursor, data)
        except Unfit as why:
            with self._table.owner._handing_over(str(why)):
                self.set(cursor, data, set_cursor=set_cursor)

    def _append(self, cursor: Any, data: Any) -> None:
        """For a writer that is not tied."""
        table = self._table
        if table.shared:
            raise refusal("Only a round-robin writer adds rows to a shared table. Use extend().")
        if isinstance(cursor, slice):
            cursor = range(self.max_size)[cursor]
        steps = None if isinstance(cursor, tuple) else torch.as_tensor(cursor, device="cpu")
        if steps is not None and steps.ndim < 2 and not table.needs.keep:
            batched = steps.ndim == 1
            data = stacked(data) if self.ndim == 2 and isinstance(data, list) else data
            rows = envs_first(data, self.ndim, batched)
            envs = table.envs or leading_shape(rows)[0]
            coming = (table.next_step() + torch.arange(steps.numel())) % -(-self.max_size // envs)
            if torch.equal(steps.flatten().long(), coming):
                _mending.write(table, rows, batched)
                return
        if len(self) < self.max_size:
            raise Unfit("its writer does not fill the slots in order")
        self._overwrite(cursor, data)

    def _overwrite(self, index: Any, data: Any) -> None:
        table = self._table
        try:
            slots = table.slots_at(index)
            table.update(slots, stacked(data) if isinstance(data, list) and slots.ndim else data)
        except (SchemaError, NoSuchRow) as error:
            is_fault = (
                isinstance(self, TiedTensors) and table.schema and not _mending.holds_objects(data)
            )
            if table.shared or table.needs.schema is not None or is_fault:
                raise also(error) from None
            raise Unfit(f"a table cannot take one of its writes ({error})") from None
        self._bump_mutation_revision()

    def copies(self, index: Any, envs_first: bool = False) -> Any:
        table = self._table
        if not table.schema:
            raise also(
                NoSuchRow("Cannot get elements out of a non-initialized storage. Write first.")
            )
        with torch.inference_mode(False):
            slots = table.slots_at(index, envs_first)
            return table.borrowed(slots) if _is_basic(index) else table.read(slots)

    def lends_views(self) -> bool:
        return False

    def notes(self) -> dict[str, Any]:
        """Where streams do not go on to the next step, and whether this thread's is the newest."""
        table = self._table
        viewed, whole = table.can_view(), table.buffer._handle.table
        jumps = _exporting.viewed_jumps(table) if viewed else _exporting.moment_of(table).jumps
        tails = whole.streams().tails if not table.shared else ()  # type: ignore[attr-defined]
        return {"jumps": jumps, "goes_on": table.count("cursor") - 1 in [row for *_, row in tails]}

    def _state(self, rows: bool) -> dict[str, Any]:
        return self._exported(rows, _views.contiguous)

    def _last_state(self, rows: bool, copy: bool) -> dict[str, Any]:
        if (counter := vars(self).get("_mutation_revision_value")) is not None:
            revision = self._mutation_revision
            counter.fill_(revision) if torch.is_tensor(counter) else setattr(
                counter, "value", revision
            )
        return self._exported(rows, _views.contiguous if copy else None)

    def _exported(self, rows: bool, copy: Any) -> dict[str, Any]:
        table = self._table
        if not rows:
            return self._holding(None, 0)
        with table.one_moment():
            data, length = table.viewed(), len(self)
            if data is None:
                data, length, *_ = _exporting.moment_of(table)
            elif copy:
                data = _views.changed(data, copy)
            return self._holding(data, length) | {"_rbclient_notes": self.notes()}

    def _holding(self, data: Any, length: int) -> dict[str, Any]:
        """The attributes of TorchRL's class, for every slot and the number in use."""
        raise NotImplementedError


def stacked(rows: list[Any]) -> Any:
    try:
        return theirs.storages._stack_anything(rows)
    except (RuntimeError, TypeError, ValueError, LookupError):
        return rows


class TiedTensors(TiedStorage):
    """For `TensorStorage` and the two lazy ones, whose own code runs on views of the table."""

    @property
    def _storage(self) -> Any:
        table = self._table
        if (rows := table.viewed()) is not None or not table.schema:
            return rows
        rows, envs = self.copies(slice(None)), table.envs or 1
        if len(self) == self.max_size or not len(self):
            return rows
        with torch.inference_mode(False):  # The unused slots repeat the last.
            steps = torch.arange(self.max_size // envs).clamp(max=leading_shape(rows)[0] - 1)
            return _views.lent(each(rows, lambda part: part[steps]))

    @_storage.setter
    def _storage(self, rows: Any) -> None:
        if not (self._table.views and rows is self._table.views.rows):
            self._set_plainly("_storage", rows)

    @property
    def _len(self) -> int:
        return len(self)

    @_len.setter
    def _len(self, length: int) -> None:
        if length != len(self):
            self._set_plainly("_len", length)

    @property
    def initialized(self) -> bool:
        """While it is false, a multi-process collector writes a fake batch and then empties the
        buffer. That is how a private table learns its envs, and must never befall a shared one."""
        return self._table.shared or self._table.schema is not None

    @initialized.setter
    def initialized(self, value: bool) -> None:
        if value != self.initialized:
            self._set_plainly("initialized", value)

    def _init(self, row: Any) -> None:
        self._table.owner._leave("its storage was laid out by hand")
        self._init(row)

    @property
    def _total_shape(self) -> torch.Size | None:
        envs = self._table.envs or 1
        return torch.Size([self.max_size // envs, envs][: self.ndim]) if self.initialized else None

    def lends_views(self) -> bool:
        return self._table.can_view()

    def cleanup(self) -> bool:
        """TorchRL's would look for files in every row. A table's own go with it."""
        return self.scratch_dir is not None and bool(super().cleanup())  # type: ignore[attr-defined,misc]

    @untraced
    def get(self, index: Any) -> Any:
        table = self._table
        if not table.can_view():
            if is_key(index):
                return self.copies(slice(None))[index]
            if isinstance(index, tuple) and len(index) > self.ndim:
                return each(self.copies(slice(None)), lambda part: part[index])
            return self.copies(index)
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) == self.ndim and all(map(_is_gather, parts)):
            table.settle()
            if isinstance(self, Tied) and (rows := self._gathered(parts)) is not None:
                return rows
        return self._plain.get(self, index) if isinstance(self, Tied) else self.get(index)

    def _gathered(self, parts: tuple[Any, ...]) -> Any:
        """By the kernels; or None, for TorchRL to make sense of the index or to refuse it."""
        table, slots = self._table, parts[0]
        if self.ndim == 2:
            if (
                slots.shape != parts[1].shape
                or not 0 <= parts[1].min() <= parts[1].max() < table.envs
            ):
                return None
            slots = slots * table.envs + parts[1]
        if (rows := table.gathered(slots.contiguous())) is not None and table.marks:
            table.mark(rows, slots)
        return rows

    def _overwrite(self, index: Any, data: Any) -> None:
        table = self._table
        table.settle()
        if not isinstance(self, Tied) or (table.can_view() and self._is_within_rows(index, data)):
            return plain_class(self).set(self, index, data, set_cursor=False)  # type: ignore[no-any-return]
        if table.schema and not _mending.holds_objects(data):
            data = stacked(data) if isinstance(data, list) and table.slots_at(index).ndim else data
            data = _mending.for_slots(table, data, self._slots_in_use(index, data).shape)
        return super()._overwrite(index, data)

    def _is_within_rows(self, index: Any, data: Any) -> bool:
        """Whether it is a write of parts of rows, or of one number, which only views can take."""
        is_deep = isinstance(index, tuple) and len(index) > self.ndim
        return is_deep or is_key(index) or isinstance(data, int | float)

    def _slots_in_use(self, index: Any, data: Any) -> Any:
        """As a read would take them. TorchRL's write counts back from the unused slots."""
        table, steps = self._table, index[0] if isinstance(index, tuple) else index
        most = self.max_size // (table.envs or 1)
        if isinstance(steps, slice):
            named, used = (len(range(count)[steps]) for count in (most, table.steps()))
            is_past = named > used and tuple(leading_shape(data)[:1]) == (named,)
        elif is_past := steps is not ... and not table.shared:
            given = torch.as_tensor(steps).long()
            is_past = bool(((given >= table.steps()) & (given < most)).any())
        if is_past and not table.shared:
            raise Unfit("rows were written to slots that were not in use")
        return table.slots_at(index)

    def _holding(self, data: Any, length: int) -> dict[str, Any]:
        return {
            "_storage": data,
            "initialized": data is not None,
            "_len": length,
            "_last_cursor": self._last_cursor if length else None,
            "_total_shape_value": None,
            "max_size": self.max_size if data is not None else self._table.needs.rows,
        }

    def __repr__(self) -> str:
        if self._table.can_view() or not self.initialized:
            return str(super().__repr__())
        return f"{type(self).__name__}(len={len(self)}, table={self._table.buffer!r})"


def _is_gather(part: Any) -> bool:
    is_slots = type(part) is torch.Tensor and part.dtype == torch.int64 and part.is_cpu
    return is_slots and 0 < part.ndim < 3 and part.numel() > 0


class TiedList(TiedStorage):
    """For a `ListStorage` whose rows stack."""

    @property
    def _storage(self) -> Any:
        if self._table.shared:
            return tuple(self.get(slice(None)))
        self._table.owner._leave("its storage's list was asked for")
        return self._storage

    @_storage.setter
    def _storage(self, rows: Any) -> None:
        self._set_plainly("_storage", rows)

    @untraced
    def get(self, index: Any) -> Any:
        if not len(self) and isinstance(index, slice):
            return []
        rows, axes = self.copies(index), self._table.slots_at(index).ndim
        return _listed(rows, len(self._table.slots_at(index))) if axes else rows

    def _contains_int(self, slot: int) -> bool:
        return 0 <= slot < len(self)

    def _holding(self, data: Any, length: int) -> dict[str, Any]:
        rows = _listed(data, length) if length else []
        return {"_storage": [_views.changed(row, torch.clone) for row in rows]}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({f'items=[{self.get(0)}, ...]' if len(self) else ''})"


def _listed(rows: Any, count: int) -> list[Any]:
    if isinstance(rows, list) and all(isinstance(row, str) for row in rows):
        return rows[:count]
    return [each(rows, lambda part, at=at: part[at]) for at in range(count)]  # type: ignore[misc]
