"""A table that this process reaches over TCP."""

import functools
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbserver.errors import ReplayError, Unreachable, WaitTimeout
from rbserver.table import _native, kernel_errors, masses, system
from rbserver.table.coder import Coder
from rbserver.table.fields import Field
from rbserver.table.filters import Where
from rbserver.table.interface import Counter
from rbserver.table.meters import Figures
from rbserver.table.plans import Arrays, Places, ReadPlan, Sampled, WritePlan, Written, named, turn
from rbserver.table.records import Chunk, Counters, Saved
from rbserver.table.samplers.base import Weight
from rbserver.table.schema import Schema
from rbserver.table.taking import Request, Taken
from rbserver.wire import keys, leaving, messages, payloads
from rbserver.wire.address import Endpoint
from rbserver.wire.channel import Channel, Doubt, Reply, Target
from rbserver.wire.frames import Framing, Framings
from rbserver.wire.messages import Message
from rbserver.wire.threads import ThreadChannels

_ID = Field((), "int64")
_FRAMINGS_KEPT = 32
_CODED_REVISION = 3
_LEAVING_S = 10.0  # For the writes of a handle that is dropped, or still open at exit.


class RemoteReader:
    """A sampler's state. It travels with each call, so a server that restarts loses none of it."""

    def __init__(self, plan: ReadPlan, framings: Framings) -> None:
        self.plan = plan
        self.state: tuple[int, ...] = (0,) * 5
        self.threads = 1  # The server gathers, on one.
        self.weight: Weight | None = None  # Once it has been asked for, each sample brings it.
        self.packed = payloads.pack_reading(plan)
        self.steps, self.keeps_position = plan.window.steps, plan.sampler.keeps_position
        self.names = (), [own.name for own in plan.info()]  # Without the info, and with it.
        self.results = functools.lru_cache(_FRAMINGS_KEPT)(
            functools.partial(framings.results, plan)
        )
        self.after_fork()

    def after_fork(self) -> None:
        self.lock = threading.Lock()


class RemoteTable:
    """Implements `WholeTable`. Each thread has a connection of its own.

    `timeout` is for the calls that have none of their own.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        table: str | None,
        key: keys.ClientKey | None,
        *,
        pipeline: bool,
        connect_s: float,
        timeout: float,
    ) -> None:
        self._target = Target(endpoint, key, table)
        self._pipeline, self._timeout = pipeline, timeout
        self._schema: Schema | None = None
        self._labels = [Framing([_ID]), Framing([_ID, _ID])]
        self._channels = ThreadChannels(self._target, pipeline)
        try:
            self._channels.own().channel.open(connect_s)
        except Unreachable as error:
            raise WaitTimeout(f"{error} It needs `rbserver serve --listen`.") from None
        self.name = str(self._target.table)
        self.header = payloads.header_of(self._target.description)
        leaving.leavers.add(self)

    def __del__(self) -> None:
        try:
            self.leave()
        except Exception:  # The interpreter may be half gone.
            return

    def _call(
        self,
        fields: Message,
        frames: Sequence[Any] = (),
        size: int = 0,
        timeout: float | None = None,
    ) -> Reply:
        """With a `timeout`, the server may wait that long for the table."""
        owned, waits = self._channels.own(), timeout is not None
        if self._pipeline:
            self._channels.flush_ended_threads(self._timeout)
        with owned.lock:
            return owned.channel.call(
                fields, frames, size, self._timeout if timeout is None else timeout, waits
            )

    def _check_size(self, rows: int, size: int) -> int:
        messages.check_size(rows, size, self._target.description["max_message"])
        return size

    def _adopt(self, reply: Reply) -> Schema | None:
        if frames := reply[1]:
            schema = Schema.decode(bytes(frames[0]), "The server's schema")
            self._framings = Framings(self.header, schema, self.header.revision >= _CODED_REVISION)
            self._rows, self._flags = self._framings.rows, self._framings.flags
            self._schema = schema
        return self._schema

    def schema(self) -> Schema | None:
        self._channels.own()
        return self._schema or self._adopt(self._call({"op": "schema"}))

    def fix_schema(self, schema: Schema) -> Schema:
        if known := self.schema():
            return known
        messages.check_schema_size(len(encoded := schema.encode()))
        self._check_size(0, len(encoded))
        return self._adopt(self._call({"op": "schema"}, [encoded])) or schema

    def check_write(self, schema: Schema, rows: int) -> None:
        kernel_errors.check_batch(self.header, rows)
        coder = Coder(schema.fields, self.header.heap_encodings(schema))
        self._check_size(rows, rows * coder.usual_bytes)

    def wait_for_schema(self, timeout: float) -> Schema:
        schema = self._schema or self._adopt(self._call({"op": "wait_for_schema"}, timeout=timeout))
        assert schema
        return schema

    def write(
        self, plan: WritePlan, leaves: Arrays, env_ids: Any, priority: Any, ids: bool, wait: float
    ) -> _native.Written | None:
        axes, raw_bits = plan.axes, plan.raw_bits
        has_extras = env_ids is not None or priority is not None
        if has_extras and not raw_bits:  # Have the caller check and convert them.
            return None
        packed = self._framings.written.pack(leaves, sum(axes), raw_bits, not self._pipeline)
        if packed is None:
            return None
        lead, frames = packed
        if has_extras:
            frames += [extra.tobytes() for extra in (env_ids, priority) if extra is not None]
        size = self._check_size(math.prod(lead), sum(map(len, frames)))
        fields = {
            "op": "write",
            "envs": lead[0] if axes[0] else None,
            "steps": lead[-1] if axes[1] else None,
            "linked": plan.linked,
            "named": env_ids is not None,
            "prioritized": priority is not None,
            "paced": not plan.unthrottled,
            "info": ids,
            **self._flags,
        }
        if not self._pipeline:
            answer = self._call(fields, frames, size, wait)[1]
            labels = self._labels[ids](answer, lead, plan.as_torch)
            return Written(labels[0], labels[1] if ids else None)
        fields["pipelined"] = True
        leaving.even_in_a_child()
        owned = self._channels.own()
        with owned.lock:
            owned.channel.post(fields, frames, size, wait)
        return Written(None, None)

    def list_doubts_in(self, doubts: list[Doubt]) -> None:
        self._target.doubts = doubts

    def retract(self, doubt: Doubt) -> bool:
        """Remove what that write stored here, and let it store no more. False if some may stay."""
        return Channel(self._target).retract(doubt, self._timeout)

    def flush(self, timeout: float) -> None:
        self._channels.own()
        self._channels.flush(timeout)

    def cut_streams(self, env_ids: Any) -> None:
        frames = [] if env_ids is None else [env_ids.tobytes()]
        self._check_size(0, sum(map(len, frames)))
        self._call({"op": "cut"}, frames)
        channel = self._channels.own().channel
        if env_ids is None:
            channel.streams = _native.Streams()
        for env in () if env_ids is None else env_ids.reshape(-1).tolist():
            channel.streams.forget(env)

    def streams(self) -> _native.Streams:
        owned = self._channels.own()
        with owned.lock:
            owned.channel.flush(self._timeout)
            return owned.channel.streams

    def replace_streams(self, streams: _native.Streams) -> None:
        self.cut_streams(None)
        owned = self._channels.own()
        with owned.lock:
            owned.channel.close()
            owned.channel.renew(streams)

    def take(self, request: Request, as_torch: bool, wait: float) -> Taken:
        results = self._framings.rows_with(request.places, (), (_ID,))
        size = min(request.rows, self.header.capacity) * results.row_bytes
        fields = {"op": "take", "request": request._asdict(), **self._flags}
        reply, frames = self._call(fields, (), size, wait)
        self._channels.own().leases.add(reply["lease"])
        *arrays, row_ids = results(frames, (reply["count"],), as_torch)
        return Taken(reply["lease"], np.asarray(row_ids), arrays)

    def fill(
        self, lease: int, row_ids: Any, places: Places, leaves: Arrays, raw_bits: bool, wait: float
    ) -> bool:
        framing = self._framings.rows_with(places, (_ID,), ())
        if (packed := framing.pack([row_ids, *leaves], 1, raw_bits, True)) is None:
            return False
        size = self._check_size(len(row_ids), sum(map(len, packed[1])))
        fields = {"op": "fill", "lease": lease, "count": len(row_ids), "fields": places}
        self._call(fields | self._flags, packed[1], size, wait)
        return True

    def end_lease(self, lease: int, how: int) -> int:
        try:
            return int(self._call({"op": "end_lease", "lease": lease, "how": how})[0]["state"])
        finally:
            self._channels.forget_lease(lease)

    def unfinished(self) -> bytes:
        return bytes(self._call({"op": "unfinished"})[1][0])

    def reader(self, plan: ReadPlan) -> RemoteReader:
        if self.header.tasks:
            raise kernel_errors.has_tasks()
        return RemoteReader(plan, self._framings)

    def sample(
        self,
        reader: RemoteReader,
        places: Places | None,
        count: int,
        info: bool,
        out: Any,
        wait: float,
        where: Where | None = None,
    ) -> _native.Sampled:
        plan, results = reader.plan, reader.results(places, info)
        size = self._check_size(count * reader.steps, count * results.row_bytes)
        fields: Message = {
            "op": "sample" if places is None else "sample_fields",
            "reading": reader.packed,
            "count": count,
            "beta": plan.sampler._beta,
            "one_pass": plan.one_pass,
            "paced": not plan.unthrottled,
            "info": info,
            "fields": places,
            **self._flags,
        }
        if where:
            fields |= {"op": "sample_where", "where": where}
        if reader.weight:
            fields["weigh"] = True
        if reader.keeps_position:
            with turn(reader.lock, wait) as left:
                reply, frames = self._call({**fields, "state": reader.state}, (), size, left)
                reader.state = tuple(reply["state"])
        else:
            with reader.lock:
                fields["state"] = before = reader.state
                reader.state = after = (before[0] + 1, *before[1:])
            try:
                reply, frames = self._call(fields, (), size, wait)
            except BaseException:
                with reader.lock:  # So that waiting changes no later draw.
                    reader.state = before if reader.state is after else reader.state
                raise
        if reader.weight:
            reader.weight = Weight(*reply["weight"])
        if (rows := reply["filled"] if plan.one_pass else count) is None:
            return Sampled([], {}, 0)
        return named(results(frames, (rows,), plan.as_torch), reader.names[info], rows)

    def get(self, row_ids: Any, places: Places | None, as_torch: bool) -> _native.Sampled:
        results = self._framings.rows_with(places, (), (Field((), "bool"),))
        size = self._check_size(row_ids.size, row_ids.size * max(results.row_bytes, 8))
        frames = self._call(
            {"op": "get", "fields": places, **self._flags}, [row_ids.tobytes()], size
        )[1]
        return named(results(frames, row_ids.shape, as_torch), ["valid"], row_ids.size)

    def masses(self, targets: Any, by_slot: bool) -> Any:
        size = self._check_size(targets.size, 8 * targets.size)
        frames = self._call({"op": "masses", "by_slot": by_slot}, [targets.tobytes()], size)[1]
        return Framing([Field()])(frames, targets.shape, False)[0]

    def read(self, slots: Any, as_torch: bool) -> Arrays:
        size = self._check_size(slots.size, slots.size * max(self._rows.row_bytes, 8))
        return self._rows(
            self._call({"op": "read", **self._flags}, [slots.tobytes()], size)[1],
            slots.shape,
            as_torch,
        )

    def latest(self, newer_than: int, as_torch: bool) -> _native.Sampled | None:
        fields = {"op": "latest", "newer_than": newer_than, **self._flags}
        frames = self._call(fields, (), self._rows.row_bytes)[1]
        results = self._framings.rows_with(None, (), (_ID, _ID))
        return named(results(frames, (), as_torch), ["index", "row_id"], 1) if frames else None

    def update_priority(self, targets: Any, by_slot: bool, priority: Any) -> bool:
        if not masses.are_converted(targets, priority):
            return False
        size = self._check_size(targets.size, 16 * targets.size)
        fields = {"op": "update_priority", "by_slot": by_slot}
        return bool(self._call(fields, [targets.tobytes(), priority.tobytes()], size)[0]["taken"])

    def update(
        self, targets: Any, by_slot: bool, places: Places, leaves: Arrays, raw_bits: bool
    ) -> bool:
        if not raw_bits:  # Have the caller check and convert them.
            return False
        if (
            packed := self._framings.rows_with(places, (_ID,), ()).pack(
                [targets, *leaves], targets.ndim, True, True
            )
        ) is None:
            return False
        size = self._check_size(targets.size, sum(map(len, packed[1])))
        fields = {"op": "update", "count": targets.size, "by_slot": by_slot, "fields": places}
        self._call(fields | self._flags, packed[1], size)
        return True

    def remove(self, targets: Any, by_slot: bool, where: Where | None) -> int:
        frames = [] if where else [targets.tobytes()]
        size = self._check_size(0 if where else targets.size, sum(map(len, frames)))
        self._channels.flush(self._timeout)
        return int(
            self._call({"op": "remove", "by_slot": by_slot, "where": where}, frames, size)[0][
                "count"
            ]
        )

    def removed_slots(self) -> bytes:
        return bytes(self._call({"op": "removed"})[1][0]) if self.header.revision else b""

    def match_rate(self, where: Where, by_mass: bool, last: int, seed: int) -> float:
        fields = {
            "op": "match_rate",
            "where": where,
            "by_mass": by_mass,
            "last": last,
            "seed": seed,
        }
        return float(self._call(fields)[0]["rate"])

    def counter(self, name: Counter) -> int:
        return int(self._call({"op": "counter", "name": name})[0]["value"])

    def shards(self) -> list["RemoteTable"]:
        return [self]

    def identity(self) -> bytes:
        return bytes(self._target.description["identity"])

    def local_folder(self) -> Path | None:
        """Where its files are, if its server is on this machine."""
        described = self._target.description
        is_here = described.get("machine") == system.machine()
        return Path(os.fsdecode(described["folder"])) if is_here else None

    def weigh(self, reader: RemoteReader | None = None) -> Weight:
        if reader and reader.weight:
            return reader.weight
        weight = Weight(*self._call({"op": "weigh"})[0]["weight"])
        if reader:
            reader.weight = weight
        return weight

    def raise_max_priority(self, word: int) -> int:
        return int(self._call({"op": "raise_max_priority", "word": word})[0]["word"])

    def meanwhile(self, work: Callable[[], None] | None) -> None:
        """Do `work` during this thread's next call, once that is sent."""
        self._channels.own().channel.meanwhile = work

    def meters(self) -> Figures:
        return dict(self._call({"op": "meters"})[0]["reading"])

    def clear(self) -> None:
        self._channels.flush(self._timeout)
        self._call({"op": "clear"})

    def finish(self) -> None:
        self._channels.flush(self._timeout)
        self._call({"op": "finish"})

    def shortage(self) -> int | None:
        return self._target.shortage

    def counters(self) -> Counters:
        self._channels.flush(self._timeout)
        return Counters(*self._call({"op": "counters"})[0]["counters"])

    def export_slots(self, first: int, count: int, out: memoryview, arena: _native.Arena) -> int:
        fields = {"op": "export", "first": first, "count": count, **self._flags}
        reply, frames = self._call(fields, (), len(out))
        records = frames[0]
        if self._flags:
            records = self._framings.receiving(records, frames[1], arena)
        out[: len(records)] = records
        return int(reply["count"])

    def restore(self, saved: Saved, chunks: Callable[[], Iterable[Chunk]]) -> _native.Translation:
        fields, frames = payloads.describe_saved(saved)
        schema = saved.schema and self.fix_schema(saved.schema)
        flags = (
            self._flags if schema and saved.schema and saved.schema.paths == schema.paths else {}
        )
        largest = self._rows.row_bytes + _native.RECORD_BYTES if schema else 0
        self._check_size(0, max(largest, sum(map(len, frames))))
        self._channels.flush(self._timeout)
        runs = self._call({"op": "begin_load", **fields}, frames)[1][0]

        def send(records: memoryview, arena: Any) -> None:
            """In halves, if its values are so much larger than expected that it must."""
            parts, record = (
                [records],
                self._framings.sending.source_bytes if flags else len(records),
            )
            if flags:
                into = _native.Arena()
                parts = [self._framings.sending(records, arena, into), memoryview(into)]
            size, half = sum(map(len, parts)), len(records) // max(record, 1) // 2 * record
            if half and size > self._target.description["max_message"] // 2:
                send(records[:half], arena)
                send(records[half:], arena)
            else:
                self._call({"op": "load", **flags}, list(map(bytes, parts)), size)

        for chunk in chunks():
            send(*chunk)
        self._call({"op": "end_load"})
        return _native.Translation(payloads.unpack_integers(runs, 3), [], 0.0, 0.0)

    def close(self) -> None:
        self._channels.close(self._timeout)

    def leave(self) -> None:
        try:
            self._channels.close(min(self._timeout, _LEAVING_S))
        except ReplayError as error:
            warnings.warn(f"A ReplayBuffer was left unflushed. {error}", stacklevel=1)
