"""What the server does for one remote writer: each call is checked, and made on a mapped table."""

import array
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, get_args

from rbserver import values
from rbserver.errors import ArgumentError, NotAllowed, ReplayError, StorageError, WaitTimeout
from rbserver.service.calls import Answer, Call, Later, array_of
from rbserver.snapshots.format import masses_are_valid
from rbserver.table import _native, kernel_errors
from rbserver.table.coder import each
from rbserver.table.fields import Field
from rbserver.table.filters import Where
from rbserver.table.interface import Counter
from rbserver.table.loading import Load
from rbserver.table.mapped import MappedTable, Writer
from rbserver.table.plans import Places, WritePlan
from rbserver.table.schema import Schema
from rbserver.table.stores import FileStore
from rbserver.wire import messages, payloads
from rbserver.wire.frames import AnyFraming, Framings
from rbserver.wire.messages import Message
from rbserver.wire.payloads import malformed

_QUICK_BYTES, _QUICK_ROWS = 8 << 20, 1 << 14  # A millisecond or two of work.
_READERS_KEPT = 8
_ID = Field((), "int64")
_FINITE_WORD = 0x7FF0 << 48  # The bits of the largest double, plus one.
_RIGHTS = {"clear": "clear", "remove": "clear", "finish": "finish"} | dict.fromkeys(
    ("begin_load", "load", "end_load"), "load"
)
_QUICK = (
    "write",
    "sample",
    "sample_fields",
    "sample_where",
    "match_rate",
    "update_priority",
    "update",
    "latest",
    "get",
    "masses",
    "counter",
    "weigh",
    "raise_max_priority",
    "take",
    "fill",
    "end_lease",
)


class _Reader(NamedTuple):
    native: _native.Reader
    results: Callable[[Framings, Places | None, bool], AnyFraming]  # Without or with the info.


def _unthrottled(call: Call) -> tuple[bool, ...]:
    return () if call.flag("paced") else (True,)


class Session:
    """It outlives a lost connection, so that a call that is sent again gets its first answer.

    One thread at a time may use it.
    """

    def __init__(self, store: FileStore, receipt: _native.Receipt, max_message: int) -> None:
        self._store, self._receipt, self._max_message = store, receipt, max_message
        self._writer = Writer(receipt)
        self.table: MappedTable | None = None
        self._opened = False
        self._sequence = 0  # Of the last call that succeeded.
        self._answer = Answer({})  # To that call.
        # The last write into a table with `keep`, whose ids are too many runs for a receipt.
        self._scattered: tuple[int, list[int]] = 0, []
        self._failure: ReplayError | None = None  # Of a pipelined write; no later one may pass it.
        self._readers: dict[bytes, _Reader] = {}
        self._load: Load | None = None
        self._framings: list[Framings] = []  # For calls that are not coded, and those that are.

    def open(self, call: Call, name: str) -> None:
        (tails,) = call.parts(1)
        if not self._opened:
            if len(tails) > 32 * messages.MAX_STREAMS:
                raise malformed("list of streams")
            self._writer.streams.unnamed_envs = call.number("envs")
            self._writer.streams.merge(tails)
        self._opened, self._load = True, None
        self.table = MappedTable(self._store, served=True, writer=self._writer, name=name)
        if self.table.schema():  # Which maps the rows.
            self._schema_of(self.table)

    def run(self, call: Call, rights: Collection[str]) -> Answer:
        """Raises `Later` only for a call that is `at_once`."""
        operation, sequence = call.message.get("op"), call.number("seq", 1)
        if sequence <= self._sequence:
            return self._answer if sequence == self._sequence else Answer({"repeat": True})
        handler = _HANDLERS.get(operation) if isinstance(operation, str) else None
        if handler is None or self.table is None:
            raise malformed(f"operation, {values.show(operation)},")
        if self._failure:
            raise self._failure.with_traceback(None)
        if (right := _RIGHTS.get(str(operation))) and right not in rights:
            raise NotAllowed(
                f"This client may not {'remove from' if operation == 'remove' else right} the "
                f"table over TCP. Add {right!r} to its rights in the server's clients.toml, or to "
                "the --rights of an --insecure server."
            )
        if call.at_once and not (
            operation in _QUICK and (self._framings or operation == "counter")
        ):
            raise Later
        try:
            answer = handler(self, self.table, call)
        except ReplayError as error:
            if call.at_once and isinstance(error, WaitTimeout):
                raise Later from None
            if call.flag("pipelined") and not self.table.detached:
                self._failure = type(error)(*error.args)
            raise
        self._sequence, self._answer = sequence, answer
        return answer

    def _check_size(self, call: Call, rows: int, size: int) -> int:
        messages.check_size(rows, size, self._max_message)
        if call.at_once and (rows > _QUICK_ROWS or size > _QUICK_BYTES):
            raise Later
        return size

    def _schema_of(self, table: MappedTable) -> Schema:
        schema = table.schema()
        if schema is None:
            raise ArgumentError("The table has no schema yet. Write some rows first.")
        if not self._framings:
            self._framings = [Framings(table.header, schema, coded) for coded in (False, True)]
        return schema

    def _framings_for(self, table: MappedTable, call: Call) -> Framings:
        is_coded = call.flag("coded")
        if self._schema_of(table).heaped and not is_coded:
            raise malformed("encoding")
        return self._framings[is_coded]

    def _schema(self, table: MappedTable, call: Call) -> Answer:
        if call.frames:
            table.fix_schema(payloads.schema_of(call.parts(1)[0]))
        schema = table.schema()
        return Answer({}, [schema.encode()] if schema else [])

    def _wait_for_schema(self, table: MappedTable, call: Call) -> Answer:
        return Answer({}, [table.wait_for_schema(call.timeout).encode()])

    def _write(self, table: MappedTable, call: Call) -> Answer:
        message, flag, rows = call.message, call.flag, self._framings_for(table, call).written
        axes = message.get("envs") is not None, message.get("steps") is not None
        envs = call.number("envs", 0, messages.MAX_ROWS) if axes[0] else 1
        steps = call.number("steps", 0, messages.MAX_ROWS) if axes[1] else 1
        lead, count = (envs,) * axes[0] + (steps,) * axes[1], envs * steps
        self._check_size(call, count, rows.bytes_of(count, call.frames))
        if call.at_once and table.header.keep:  # It may scan the table, or wait for a writer.
            raise Later
        frames = list(call.frames)
        if len(frames) < flag("prioritized") + flag("named"):
            raise malformed("number of frames")
        priority = array_of(frames.pop(), "float64", lead) if flag("prioritized") else None
        env_ids = array_of(frames.pop(), "int64", (envs,)) if flag("named") else None
        leaves = rows.views(frames, lead)
        linked, streams = (
            flag("linked") and not (table.header.on_full or table.header.keep),
            self._writer.streams,
        )
        if linked and (envs > messages.MAX_ENVS or len(streams) + envs > messages.MAX_STREAMS):
            raise ArgumentError(
                f"Over TCP, a write holds {messages.MAX_ENVS:,} envs at most, and a thread has "
                f"{messages.MAX_STREAMS:,} streams. Split it, or end old ones with new_stream()."
            )
        if not self._receipt.begin(message["seq"]):  # An earlier server stored it.
            self._writer.streams = _native.Streams()
            return Answer({"repeat": True})
        plan = WritePlan(axes, linked, True, False, _unthrottled(call))
        scatters, is_whole = bool(table.header.keep), not self._receipt.done
        labels = table.write(
            plan, leaves, env_ids, priority, scatters or flag("info"), call.timeout
        )
        if labels is None:
            raise malformed("priority or value")
        if scatters and is_whole:
            self._scattered = message["seq"], labels.row_ids.reshape(-1).tolist()
        results = [] if flag("pipelined") else [b"".join(labels[: 1 + flag("info")])]
        news: Message = (
            {"shortage": table.shortage()} if table.header.frames or flag("coded") else {}
        )
        if linked:
            news["envs"] = streams.unnamed_envs
            results.append(streams.packed_tails(env_ids, envs))
        return Answer(news, results)

    def _retract(self, table: MappedTable, call: Call) -> Answer:
        """It can be repeated."""
        sequence, (kept_for, ids), found_all = call.number("of", 1), self._scattered, True
        if kept_for != sequence:
            self._receipt.begin(sequence)  # Or it might tell of an earlier write.
            ids = self._receipt.ids_of(sequence)
            found_all = len(ids) >= self._receipt.done
        targets = array_of(memoryview(array.array("q", ids).tobytes()), "int64")
        now = table.weigh()
        may_be_reloaded = now.length and ((targets >= 0) & (targets < now.floor)).any()
        table.remove(targets[targets >= 0], False, None)
        return Answer({"all": found_all and not may_be_reloaded})

    def _cut(self, table: MappedTable, call: Call) -> Answer:
        self._check_size(call, sum(map(len, call.frames)) // 8, 0)
        table.cut_streams(array_of(call.parts(1)[0], "int64") if call.frames else None)
        return Answer({})

    def _reader(self, table: MappedTable, packed: object) -> _Reader:
        if not isinstance(packed, bytes):
            raise malformed("sampler")
        if packed not in self._readers:
            schema = self._schema_of(table)
            plan = payloads.reading_of(packed, schema)
            plan.sampler.check_priorities(table.header.priorities)
            if table.header.on_full and (plan.sampler.wire_item or plan.window.wire_item):
                raise kernel_errors.not_for_queues("sampler or window")
            if len(self._readers) >= _READERS_KEPT:
                self._readers.clear()

            @functools.lru_cache(_READERS_KEPT)
            def results(framings: Framings, places: Places | None, info: bool) -> AnyFraming:
                return framings.results(plan, places, info)

            self._readers[packed] = _Reader(table.reader(plan), results)
        return self._readers[packed]

    def _sample(self, table: MappedTable, call: Call) -> Answer:
        reader, framing_of = self._reader(table, call.message.get("reading"))
        wanted = call.message.get("fields")
        plan, count, info = reader.plan, call.number("count", 1), call.flag("info")
        places = None if wanted is None else payloads.places_of(wanted, plan.output)
        where = self._where(table, call) if call.message["op"] == "sample_where" else None
        if where and table.header.on_full:
            raise kernel_errors.not_for_queues("where=")
        results = framing_of(self._framings_for(table, call), places, info)
        size = self._check_size(call, count * plan.window.steps, count * results.row_bytes)
        if call.at_once and plan.window.walks_far:
            raise Later
        try:
            reader.state = tuple(call.message["state"])
        except (LookupError, TypeError):
            raise malformed("sampler state") from None
        reader.hasty = call.at_once
        plan.sampler._set_beta(values.real("beta", call.message.get("beta")))
        plan.one_pass = call.flag("one_pass") and not table.header.on_full
        plan.unthrottled = _unthrottled(call)
        sampled = table.sample(reader, places, count, info, None, call.timeout, where)
        arrays = [*sampled.fields, *sampled.info.values()]
        filled = sampled.rows if plan.one_pass and arrays else None
        if filled is not None:  # The rest is memory that was never written.
            arrays = [each(array, lambda own: own[:filled]) for array in arrays]
        news = {"weight": table.weigh(reader)} if call.flag("weigh") else {}
        frames = results.answer(arrays, size) if arrays else []
        return Answer({"state": reader.state, "filled": filled, **news}, frames)

    def _where(self, table: MappedTable, call: Call) -> Where:
        return payloads.where_of(call.message.get("where"), self._schema_of(table))

    def _match_rate(self, table: MappedTable, call: Call) -> Answer:
        last, seed = call.number("last", 1, 2**62), call.number("seed", 0, 2**64 - 1)
        by_mass = call.flag("by_mass") and table.header.priorities is not None
        return Answer({"rate": table.match_rate(self._where(table, call), by_mass, last, seed)})

    def _remove(self, table: MappedTable, call: Call) -> Answer:
        if call.message.get("where") is not None:
            return Answer({"count": table.remove(None, False, self._where(table, call))})
        (frame,) = call.parts(1)
        self._check_size(call, len(frame) // 8, 0)
        return Answer({"count": table.remove(array_of(frame, "int64"), call.flag("by_slot"), None)})

    def _removed(self, table: MappedTable, _: Call) -> Answer:
        self._schema_of(table)
        return Answer({}, [table.removed_slots()])

    def _get(self, table: MappedTable, call: Call) -> Answer:
        (frame,), schema, wanted = call.parts(1), self._schema_of(table), call.message.get("fields")
        if table.header.on_full:
            raise kernel_errors.not_for_queues("get()")
        places, count = (
            None if wanted is None else payloads.places_of(wanted, schema),
            len(frame) // 8,
        )
        results = self._framings_for(table, call).rows_with(places, (), (Field((), "bool"),))
        size = self._check_size(call, count, count * results.row_bytes)
        found = table.get(array_of(frame, "int64"), places, False)
        return Answer({}, results.answer([*found.fields, found.info["valid"]], size))

    def _masses(self, table: MappedTable, call: Call) -> Answer:
        (frame,) = call.parts(1)
        self._check_size(call, len(frame) // 8, len(frame))
        if not (self._schema_of(table) and table.header.priorities):
            raise malformed("operation")
        return Answer({}, [table.masses(array_of(frame, "int64"), call.flag("by_slot"))])

    def _read(self, table: MappedTable, call: Call) -> Answer:
        (frame,) = call.parts(1)
        count = len(frame) // 8
        rows = self._framings_for(table, call).rows
        size = self._check_size(call, count, count * rows.row_bytes)
        slots = array_of(frame, "int64")
        if ((slots < 0) | (slots >= table.header.capacity)).any():
            raise malformed("index")
        return Answer({}, rows.answer(table.read(slots, False), size))

    def _latest(self, table: MappedTable, call: Call) -> Answer:
        newer_than = call.number("newer_than", -1, 2**62)
        framings = self._framings_for(table, call)
        size, results = framings.rows.row_bytes, framings.rows_with(None, (), (_ID, _ID))
        if table.counter("cursor") - 1 <= newer_than:
            return Answer({})
        self._check_size(call, 1, size)
        row = table.latest(newer_than, False)
        return Answer({}, results.answer([*row.fields, *row.info.values()], size) if row else [])

    def _update_priority(self, table: MappedTable, call: Call) -> Answer:
        targets, priority = call.parts(2)
        self._check_size(call, len(targets) // 8, 0)
        if table.schema() is None:
            return Answer({"taken": False})
        taken = table.update_priority(
            array_of(targets, "int64"),
            call.flag("by_slot"),
            array_of(priority, "float64", (len(targets) // 8,)),
        )
        return Answer({"taken": taken})

    def _update(self, table: MappedTable, call: Call) -> Answer:
        schema = self._schema_of(table)
        places = payloads.places_of(call.message.get("fields"), schema)
        kernel_errors.check_update(table.header, [schema.paths[place] for place in places])
        framing = self._framings_for(table, call).rows_with(places, (_ID,), ())
        count = call.number("count")
        self._check_size(call, count, framing.bytes_of(count, call.frames))
        targets, *leaves = framing.views(call.frames, (count,))
        if not table.update(targets.copy(), call.flag("by_slot"), places, leaves, True):
            raise malformed("update")
        return Answer({})

    def _task_schema(self, table: MappedTable) -> Schema:
        if not table.header.tasks:
            raise malformed("operation")
        return self._schema_of(table)

    def _take(self, table: MappedTable, call: Call) -> Answer:
        request = payloads.request_of(
            call.message.get("request"), table.header, self._task_schema(table)
        )
        results = self._framings_for(table, call).rows_with(request.places, (), (_ID,))
        most = min(request.rows, table.header.capacity)
        size = self._check_size(call, most, most * results.row_bytes)
        lease, row_ids, fields = table.take(request, False, call.timeout)
        try:
            frames = results.answer([*fields, row_ids], size)
        except BaseException:
            table.end_lease(lease, _native.LEASE_FAILED)
            raise
        return Answer({"lease": lease, "count": len(row_ids)}, frames)

    def _fill(self, table: MappedTable, call: Call) -> Answer:
        places = payloads.places_of(call.message.get("fields"), self._task_schema(table))
        framing = self._framings_for(table, call).rows_with(places, (_ID,), ())
        lease, count = call.number("lease", 1, 2**32 - 1), call.number("count", 1)
        self._check_size(call, count, framing.bytes_of(count, call.frames))
        row_ids, *leaves = framing.views(call.frames, (count,))
        if not table.fill(lease, row_ids.copy(), places, leaves, True, call.timeout):
            raise malformed("fill")
        return Answer({})

    def _end_lease(self, table: MappedTable, call: Call) -> Answer:
        self._task_schema(table)
        how = call.number("how", _native.LEASE_FINISHED, _native.LEASE_RELEASED)
        return Answer({"state": table.end_lease(call.number("lease", 1, 2**32 - 1), how)})

    def _unfinished(self, table: MappedTable, _: Call) -> Answer:
        self._task_schema(table)
        return Answer({}, [table.unfinished()])

    def _counter(self, table: MappedTable, call: Call) -> Answer:
        name: Any = call.message.get("name")
        values.choice("counter", name, get_args(Counter))
        return Answer({"value": table.counter(name)})

    def _weigh(self, table: MappedTable, _: Call) -> Answer:
        return Answer({"weight": table.weigh()})

    def _raise_max_priority(self, table: MappedTable, call: Call) -> Answer:
        return Answer({"word": table.raise_max_priority(call.number("word", 0, _FINITE_WORD))})

    def _meters(self, table: MappedTable, _: Call) -> Answer:
        return Answer({"reading": table.meters()})

    def _counters(self, table: MappedTable, _: Call) -> Answer:
        return Answer({"counters": table.counters()})

    def _clear(self, table: MappedTable, call: Call) -> Answer:
        if self._receipt.begin(call.message["seq"]):
            table.clear()
            self._receipt.finish(call.message["seq"])
        return Answer({})

    def _finish(self, table: MappedTable, _: Call) -> Answer:
        table.finish()
        return Answer({})

    def _export(self, table: MappedTable, call: Call) -> Answer:
        first = call.number("first", 0, table.header.slots)
        count = call.number("count", 1, table.header.slots - first)
        framings, arena = self._framings_for(table, call), _native.Arena()
        self._check_size(call, count, count * framings.sending.working_bytes)
        size = framings.sending.source_bytes
        records = memoryview(bytearray(count * size))
        saved = table.export_slots(first, count, records, arena)
        frames = [records[: saved * size]]
        if framings.flags:
            frames = [framings.sending(frames[0], arena, arena), memoryview(arena)]
        return Answer({"count": saved}, frames)

    def _begin_load(self, table: MappedTable, call: Call) -> Answer:
        self._load = table.begin_load(payloads.saved_of(call.message, *call.parts(2)))
        return Answer({}, [payloads.pack_integers(self._load.runs)])

    def _loading(self) -> Load:
        if self._load is None:
            raise StorageError("The connection was lost in the middle of the load. Load again.")
        return self._load

    def _load_chunk(self, table: MappedTable, call: Call) -> Answer:
        load, framings = self._loading(), self._framings_for(table, call)
        records, *arena = call.parts(1 + len(framings.flags))
        size = framings.receiving.source_bytes if arena else load.record_bytes
        count, rest = divmod(len(records), size)
        fits = load.takes_rows and not rest and 0 < count <= 1 << 20
        if not (fits and masses_are_valid(records, size)):
            raise malformed("chunk of records")
        into = _native.Arena()
        if arena:
            self._check_size(call, count, count * framings.receiving.target_bytes)
            records = framings.receiving(records, arena[0], into)
        load.add(records, into)
        return Answer({})

    def _end_load(self, table: MappedTable, _: Call) -> Answer:
        load, self._load = self._loading(), None
        load.end()
        return Answer({"shortage": table.shortage()})


_HANDLERS: dict[str, Callable[[Session, MappedTable, Call], Answer]] = {
    "schema": Session._schema,
    "wait_for_schema": Session._wait_for_schema,
    "write": Session._write,
    "retract": Session._retract,
    "cut": Session._cut,
    "sample": Session._sample,
    "sample_fields": Session._sample,
    "sample_where": Session._sample,
    "match_rate": Session._match_rate,
    "remove": Session._remove,
    "removed": Session._removed,
    "read": Session._read,
    "get": Session._get,
    "masses": Session._masses,
    "latest": Session._latest,
    "update_priority": Session._update_priority,
    "update": Session._update,
    "take": Session._take,
    "fill": Session._fill,
    "end_lease": Session._end_lease,
    "unfinished": Session._unfinished,
    "counter": Session._counter,
    "weigh": Session._weigh,
    "raise_max_priority": Session._raise_max_priority,
    "meters": Session._meters,
    "counters": Session._counters,
    "clear": Session._clear,
    "finish": Session._finish,
    "export": Session._export,
    "begin_load": Session._begin_load,
    "load": Session._load_chunk,
    "end_load": Session._end_load,
}
