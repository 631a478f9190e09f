"""The table under a TorchRL buffer. With `ndim` 2, step t of env e is in slot t * envs + e."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
import torch
from tensordict import TensorDictBase

import rbclient
from rbclient._compile.constants import at_trace_time
from rbclient._handle import indexing, tokens
from rbclient._rows import arrays
from rbclient._rows.trees import is_tensordict, leading_shape
from rbclient._torch.detect import is_tracing
from rbclient.buffer import sibling
from rbclient.integrations.torchrl import _containers, _views
from rbclient.integrations.torchrl._errors import also, refusal
from rbclient.integrations.torchrl._housing import Housing
from rbclient.options import branch_seed
from rbclient.windows.keys import key_path
from rbserver.errors import ArgumentError, NoSuchRow
from rbserver.table import masses, system
from rbserver.table.mapped import MappedTable
from rbserver.table.samplers.base import Picker
from rbserver.table.schema import Path, Schema

_ever_new = itertools.count()


class Owner(Protocol):
    """What a table and its parts ask of the buffer that they belong to."""

    _storage: Any
    _fast: Any
    _overrides_writes: bool

    def _leave(self, reason: str) -> None: ...

    def _outside(self, loading: bool = False) -> Any: ...

    def _handing_over(self, reason: str) -> Any: ...

    def _share_rows(self) -> None: ...

    def _draw(self, count: int) -> tuple[Any, dict[Any, Any]]: ...


@dataclass(frozen=True)
class Needs:
    """What a buffer's parts ask of their table."""

    rows: int
    ndim: int
    device: Any  # The storage's, which a ListStorage may lack.
    resident: bool
    output: str | None
    sampler: Picker
    keep: Any
    schema: Any


@at_trace_time
def _expect(table: "Table", envs: int, containers: _containers.Containers) -> bool:
    table.expect(envs, containers)
    return True


def _lacks(token: torch.Tensor, key: Any) -> bool:
    form = tokens.handle_of(token).find_form()
    return form is not None and key_path(key) not in form.schema.entries


_lacks_when_traced = at_trace_time(_lacks)


class Table:
    buffer: rbclient.ReplayBuffer
    needs: Needs

    def __init__(self, owner: Any, housing: Housing, envs: int | None) -> None:
        self.owner: Owner = owner
        self.housing, self.envs, self.seed = housing, envs, 0
        self.is_open = False
        self.shared = bool(housing.served)  # Whether other processes may be writing it.
        self.marks = False  # Whether rows seem to hold their own "index", which is not stored.
        self.optional: tuple[Any, ...] = ()  # Keys that a write may bring beside the schema's.
        self.containers: _containers.Containers | None = None
        self.written_before = 0  # Rows that TorchRL's count leaves out.
        self.views: _views.Views | None = None
        self.retired: list[_views.Views] = []  # Of tables that it has replaced.
        self.is_programs = False  # Whether its views are tensors that the program made.
        self.is_changing = False
        self.states: dict[
            int, Any
        ] = {}  # Of its parts, by their id, for a pickle that is under way.
        self.readers: dict[Any, Any] = {}  # Other handles on it.
        self.builder: Any = None  # What `Form.builder` gave, or () if that does not serve.
        self.has_priority_one = False
        self.lendings = 0  # Of its views.
        self.is_asked_for = False  # Whether the program has had `buffer`.
        self.revision = 0  # As TorchRL counts changes.
        self.moments: list[Any] | None = None
        self.layout: Any = None  # A row whose keys the first write to its own server also gets.
        system.watch_forks(self)

    @property
    def served(self) -> bool:
        return bool(self.housing.served)

    @property
    def schema(self) -> Schema | None:
        form = self.buffer._handle.find_form()
        return form.schema if form else None

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        """While others write, the storage, the sampler and the writer must save the same rows."""
        before, self.moments = self.moments, [] if self.moments is None else self.moments
        try:
            yield
        finally:
            self.moments = before

    def after_fork(self) -> None:
        self.readers = {}
        if self.housing.folder:  # As with TorchRL's files, the child shares the rows.
            self.shared, self.views = True, None

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The table that there is stays whole until the block has succeeded."""
        before, housing = dict(vars(self)), dict(vars(self.housing))
        old = self.buffer if self.is_open else None
        self.is_changing = True
        try:
            yield
        except BaseException:
            if self.is_open and not self.is_still(old):
                self.housing.discard(self.buffer)
            if self.housing.stop and not housing["stop"]:
                self.housing.stop()
            self.__dict__, self.housing.__dict__ = before, housing
            raise
        self.is_changing = before["is_changing"]
        if old is not None and not self.is_changing and not self.is_still(old):
            self.housing.discard(old)
            if (views := before["views"]) and not self.is_programs:
                self.retired = [*self.retired[-3:], views.retire()]

    def is_still(self, old: rbclient.ReplayBuffer | None) -> bool:
        return self.is_open and old is not None and self.buffer._handle.table is old._handle.table

    def open(self, needs: Needs, schema: Schema | None = None) -> None:
        """Keeps the table that there is, if that suits. `schema` is that of rows about to come."""
        self.needs, self.ndim = needs, needs.ndim
        self.envs = self.envs if needs.ndim == 2 else 1
        self.device = None if needs.device is None else torch.device(needs.device)
        self.views, self.readers, self.builder, self.has_priority_one = None, {}, None, False
        capacity = -(-needs.rows // (self.envs or 1)) * (self.envs or 1)
        if self.is_open and self._suits(capacity, schema):
            own, wanted = self.buffer._handle.picker, needs.sampler
            if (type(own), own.passes) != (type(wanted), wanted.passes):
                self.buffer = sibling(self.buffer, sampler=wanted)
            wanted.check_priorities(self.buffer._handle.table.header.priorities)
            self.buffer._handle.picker._set_beta(wanted._beta)
            return
        options = {
            "sampler": needs.sampler,
            "layout": ("time", "env_time")[needs.ndim - 1],
            "schema": needs.schema,
            "output": needs.output,
            "seed": self.seed,
            "device": self.device or "cpu",
            "resident": needs.resident,
        }
        self.buffer, self.is_open = self.housing.open(capacity, needs.keep, options), True

    def _suits(self, capacity: int, schema: Schema | None) -> bool:
        header, own = self.buffer._handle.table.header, self.schema
        wanted = capacity, self.needs.keep, self.needs.sampler.priorities_to_keep()
        return self.shared or (
            (header.capacity, header.keep, header.priorities) == wanted
            and self.buffer._handle.resident == self.needs.resident
            and not (schema and own and schema.entries != own.entries)
        )

    def serve(self) -> None:
        """Move the rows to a server of this buffer's own."""
        self.settle()
        own = self.buffer
        with self.changing():
            if self.schema and not len(own) and isinstance(rows := self.viewed(), TensorDictBase):
                self.layout = torch.zeros_like(rows[(0,) * self.ndim].exclude("index"))
            self.housing.serve(own)
            self.is_open, self.shared = False, True
            self.open(self.needs)
            if len(own):  # Or else the schema may be a collector's guess, from a fake batch.
                self.buffer.load_state_dict(own.state_dict())
            else:
                self.written_before = 0

    def __getstate__(self) -> dict[str, Any]:
        """Of one that is served."""
        self.seed = branch_seed(self.seed, "copy")
        state: dict[str, Any] = vars(self) | {"is_open": False, "readers": {}, "builder": None}
        state |= {"retired": [], "states": {}}
        del state["buffer"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.open(self.needs)

    def count(self, name: Any) -> int:
        return self.buffer._handle.table.counter(name)

    def changes(self) -> object:
        """Equal from call to call only if no row has changed, other than through the views."""
        table = self.buffer._handle.table
        return table.activity() if isinstance(table, MappedTable) else next(_ever_new)

    def steps(self) -> int:
        """Along the storage's first axis."""
        return self.count("extent") // (self.envs or 1)

    def next_step(self) -> int:
        return self.count("cursor") % self.buffer.capacity // (self.envs or 1)

    def expect(self, envs: int, containers: _containers.Containers | None) -> None:
        """The first write says how many envs there are, and so the capacity."""
        if self.envs is None:
            with self.changing():
                self.envs = envs
                self.open(self.needs)
            self.owner._storage.max_size = self.buffer.capacity
        if envs != self.envs:
            raise also(
                ArgumentError(
                    f"This write has {envs} envs, and the storage has {self.envs}. Write all of "
                    "them."
                )
            )
        if self.containers is None or not self.schema:
            self.containers, self.builder = containers, None

    def write(self, data: Any, batched: bool) -> Any:
        """Rows that lead with [time] or [env, time], less time for one step. Gives their slots."""
        tracing, envs = is_tracing(), 1
        if self.ndim == 2:
            shape = leading_shape(data)
            if len(shape) < 1 + batched:
                raise refusal(
                    "With ndim=2, a write is [env, time], or [env] for add(), unlike "
                    f"{list(shape)}."
                )
            envs = len(data) if batched and isinstance(data, list) else operator.index(shape[0])
        if tracing or self.containers is None or envs != self.envs or not self.buffer._handle.key:
            listed = batched and isinstance(data, list) and len(data) > 0
            axes = self.ndim - (listed or not batched)
            containers = _containers.of(data[0] if listed else data, axes)
            _expect(self, envs, containers) if tracing else self.expect(envs, containers)
        if self.optional and isinstance(data, TensorDictBase):
            data = self.stored_part(data, tracing)
        return self.buffer.extend(data) if batched else self.buffer.add(data)

    def stored_part(self, data: Any, tracing: bool = False) -> Any:
        """Less the keys that sampling and losses add, if the table cannot take them."""
        dropped = []
        for key in self.optional:
            if data.get(key, None) is None:
                continue
            if (key == "index" and self.marks) or (self.shared and key in self.optional[:2]):
                dropped.append(key)
            elif tracing or self.shared:
                lacks = _lacks_when_traced if tracing else _lacks
                dropped += [key] * lacks(self.buffer._handle.token, key)
        return data.exclude(*dropped) if dropped else data

    def index_of(self, slots: Any) -> Any:
        """TorchRL's name for them: with `ndim` 2, (time, env) pairs."""
        if self.ndim == 1:
            return slots
        envs = self.envs or 1
        return torch.stack([slots // envs, slots % envs], -1)

    def slots_named(self, index: Any) -> Any:
        """From what a write or a sample gave."""
        index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
        if self.ndim == 2 and index.ndim > 1:
            index = index[..., 0] * (self.envs or 1) + index[..., 1]
        return index if index.ndim == 1 else index.flatten()

    def slots_at(self, index: Any, envs_first: bool = False) -> Any:
        """The slots that an index of the storage selects, or with `envs_first`, of the buffer."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(part.cpu().numpy() if torch.is_tensor(part) else part for part in parts)
        if self.envs is None or self.buffer.capacity % self.envs:
            raise refusal(
                f"To index {self.buffer.capacity:,} rows as [env, time], this buffer needs a "
                f"number of envs that divides them, and it has {self.envs}. Pass envs=."
            )
        if self.ndim == 1 and len(parts) == 1 and parts[0] is not None:
            part = slice(None) if parts[0] is ... else parts[0]
            if isinstance(part, slice) or np.asarray(part).dtype.kind in "iu":
                return indexing.slots_of(self.buffer._handle.table, part)
        shape = (self.steps(), self.envs)[: self.ndim]
        times = np.broadcast_to(
            (np.arange(shape[0]) * self.envs).reshape(-1, *[1] * (self.ndim - 1)), shape
        )
        envs = np.broadcast_to(np.arange(self.envs), shape)
        if envs_first:
            times, envs = times.T, envs.T
        try:
            return np.asarray(times[parts] + envs[parts])
        except IndexError as error:
            raise NoSuchRow(f"The rows have the shape {list(times.shape)}: {error}.") from None

    def shaped(self, rows: Any, lead: Any, slots: Any = None) -> Any:
        """Gives back what a table does not keep. With `slots`, that includes any "index"."""
        if is_tensordict(rows):
            for path, shape in self.buffer._handle.batch_shapes:
                (rows.get(path) if path else rows).batch_size = (*lead, *shape)
            if self.device is not None:
                rows._set_device(self.device)
        rows = _containers.restored(rows, self.containers, lead) if self.containers else rows
        if self.marks and slots is not None:
            self.mark(rows, slots)
        return rows

    def mark(self, rows: Any, slots: Any) -> None:
        """With the "index" that TorchRL's writer would have stored."""
        if isinstance(rows, TensorDictBase):
            times = torch.as_tensor(slots // (self.envs or 1), device=self.device)
            rows.set("index", spread(times, rows, times.ndim))

    def gathered(self, slots: torch.Tensor) -> Any:
        """The quickest way to those rows of a mapped table; or None, if a slot holds none."""
        handle = self.buffer._handle
        if not handle.loaded:
            handle.reading_form()
        fields = handle.table.read_at_once(slots, handle.as_torch)  # type: ignore[attr-defined]
        if fields and handle.coders:
            form = handle.reading_form()
            coder = handle.coders(tuple(range(form.field_count)))
            fields = coder.decode(fields, handle.as_torch, narrow=form.texts)
        return self.assembled(handle.on_host(fields), slots.shape) if fields else None

    def assembled(self, fields: Any, lead: torch.Size) -> Any:
        """A batch of the kernels' arrays. It is `shaped`, by a quicker way where there is one."""
        if (builder := self.builder) is None:
            form = self.buffer._handle.reading_form()
            is_plain = not (self.containers or form.schema.batch_shapes)
            builder = self.builder = (is_plain and form.builder(self.device)) or ()
        if not builder:
            return self.shaped(self.buffer._handle.form.build(fields, len(lead)), lead)  # type: ignore[union-attr]
        return builder[0](fields, builder[1], lead)

    def read(self, slots: Any) -> Any:
        """Copies, each of a whole row."""
        return self.shaped(self.buffer[slots], slots.shape, slots)

    def borrowed(self, slots: Any) -> Any:
        """As `read`, but a change in place goes back to each row that has not been replaced."""
        handle, last = self.buffer._handle, self.count("cursor") - 1
        if handle.sharded or handle.table.header.keep or not slots.size:
            return _views.lent(self.read(slots))
        ids = last - (last - slots) % self.buffer.capacity
        rows, valid = self.buffer.get(ids)
        if not valid.all():
            return _views.lent(self.read(slots))

        def write_back(path: Path, values: torch.Tensor, part: Any) -> None:
            if path != ("index",) or not self.marks:
                fields = values.reshape(ids.size, *values.shape[ids.ndim :])[part]
                for key in reversed(path):
                    fields = {key: fields}  # type: ignore[assignment]
                self.buffer.update({"row_id": ids.reshape(-1)[part]}, fields)

        return _views.lent(self.shaped(rows, slots.shape, slots), write_back, ids.size)

    def update(self, slots: Any, fields: Any) -> None:
        if isinstance(fields, TensorDictBase):
            fields = self.stored_part(fields)
        self.buffer.update(slots, fields)

    def can_view(self) -> bool:
        """Only if nobody else writes it, since nothing then tells a whole row from a torn one."""
        self.note_forks()
        if (
            self.shared
            or not self.is_open
            or not isinstance(self.buffer._handle.table, MappedTable)
        ):
            return False
        if self.views is None and not (
            (schema := self.schema) and _views.can_view(schema) and not self.buffer._handle.device
        ):
            return False
        return self.count("length") == self.count("extent")

    def viewed(self) -> Any:
        """Every slot, in the table's own memory, or None if that cannot be lent."""
        if not self.can_view():
            return None
        if self.views is None:
            handle, envs = self.buffer._handle, self.envs or 1
            assert handle.form and isinstance(handle.table, MappedTable)
            lead = (self.buffer.capacity // envs, envs)[: self.ndim]
            with torch.inference_mode(False):
                rows = handle.form.build(_views.columns(handle.table, lead), self.ndim)
                slots = torch.arange(self.buffer.capacity, device="cpu").view(lead)
                self.views = _views.Views(self.shaped(rows, lead, slots))
        self.lendings += 1
        return self.views.rows

    def lend(self, rows: Any) -> None:
        """Put views into the containers of rows that were just loaded, for whoever holds those."""
        if (views := self.viewed()) is None or not _views.have_one_form(rows, views):
            return
        if self.is_programs and _views.move(rows, views):
            self.views = _views.Views(rows)
            if isinstance(rows, TensorDictBase):  # It may name no device.
                self.device, self.builder = rows.device, None
        elif isinstance(rows, TensorDictBase) and not rows.is_locked:
            self.views = _views.Views(rows.update(views)._set_device(self.device))

    def note_forks(self) -> None:
        """Its files are shared from the moment that a forked child has used them."""
        if self.housing.folder and self.is_open and not self.shared:
            table = self.buffer._handle.table
            if isinstance(table, MappedTable) and table.has_had_others():
                self.shared, self.views, self.readers = True, None, {}

    def settle(self) -> None:
        """Take in what has been done to the views, and by forked children."""
        if self.retired and sum(views.were_written() for views in self.retired):
            raise refusal(
                "A tensor was changed in place that was read from this buffer before its rows "
                "moved, so the change is lost. Read it again after share(), or after a new key."
            )
        if self.housing.folder:
            self.note_forks()
        if (views := self.views) is None:
            return
        if views.were_restructured():
            with self.owner._outside():
                pass
        elif views.were_written():
            cast(MappedTable, self.buffer._handle.table).note_changes()

    def check_priorities(self, priority: Any) -> None:
        """Before the write that they come with."""
        kept = self.buffer._handle.table.header.priorities
        if kept and torch.is_tensor(priority) and not self.buffer._handle.resident:
            try:
                masses.check(arrays.reals("priority", priority), kept)
            except ArgumentError as error:
                raise also(error) from None

    def prioritize(self, slots: Any, priority: Any) -> None:
        """Slots that hold no row are passed over, as is the -1 of one that was turned away."""
        tracing = is_tracing()
        priority = priority.detach() if priority.requires_grad else priority
        if priority.shape != slots.shape or priority.device != slots.device:
            priority = priority.flatten().to(slots.device)
            priority = priority.expand(slots.shape) if priority.numel() == 1 else priority
        if not slots.numel():
            return
        if tracing and self.needs.keep:  # A graph cannot drop them, so they restate slot 0's own.
            slots, order = slots.sort(stable=True)
            stays = self.buffer.get_priority(slots.new_zeros(1))
            slots, priority = slots.clamp(min=0), torch.where(slots < 0, stays, priority[order])
        if tracing or self.shared or not self.has_priority_one:
            # In TorchRL, new rows never get less than 1. The table notes this one as given, and
            # then lets the later entry for the same slot win.
            first = slots.argmax(0, keepdim=True)
            slots, priority = (
                torch.cat([slots[first], slots]),
                torch.cat([priority.new_ones(1), priority]),
            )
        if tracing:
            return self.buffer.update_priority(slots, priority)
        try:
            self.buffer.update_priority(slots, priority)
        except NoSuchRow:
            if (slots >= self.buffer.capacity).any():
                raise
            used = (slots >= 0) & (slots < self.count("extent"))
            self.buffer.update_priority(slots[used], priority[used])
            return
        except ArgumentError as error:
            raise also(error) from None
        self.has_priority_one = self.has_priority_one or bool((slots >= 0).any())


def spread(value: Any, batch: Any, axes: int) -> Any:
    """For a TensorDict with more batch axes than the `axes` that a value is for."""
    if batch.ndim <= axes:
        return value
    shape = (*value.shape[:axes], *[1] * (batch.ndim - axes), *value.shape[axes:])
    return value.reshape(shape).expand(*batch.shape, *value.shape[axes:])
