"""Between a resident table and a snapshot's records, which hold each row's links."""

import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from rbclient._resident.ring import BROKEN, CUT, FIRST, LOOSE, Ring
from rbclient._rows import arrays
from rbserver.errors import ArgumentError
from rbserver.table import _native
from rbserver.table.records import Counters, Saved, renumber
from rbserver.table.schema import Schema

_LINKS = [(name, "<i8") for name in ("id", "stream", "step", "previous", "next")]
_HEAD = np.dtype([*_LINKS, ("mass", "<f4")])
_NO_ROW = _CUT = -1


def _split(records: memoryview, size: int) -> tuple[Any, Any]:
    """Their heads, and their rows' bytes."""
    count = len(records) // size
    rows = np.ndarray((count, size), np.uint8, records)[:, _HEAD.itemsize :]
    return np.ndarray(count, _HEAD, records, 0, (size,)), rows


def _row_bytes(column: torch.Tensor) -> int:
    return column[0].numel() * column.element_size()


def counters_of(ring: Ring) -> Counters:
    largest = float(ring.largest)
    return Counters(
        **{name: int(ring.counter(name)) for name in Counters._fields[:4]},
        stream_count=int(ring.cursor),
        max_priority=0 if largest < 0 else struct.unpack("<Q", struct.pack("<d", largest))[0] + 1,
        balance=0.0,
        samples_per_insert=0.0,
    )


class Exporter:
    """Works out every row's links from the marks. A stream is numbered by its oldest row's id."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._oldest, self.length = ring, int(ring.oldest()), int(ring.length())
        envs, count = ring.envs or 1, self.length
        places = np.arange(count)
        marks = np.roll(ring.marks[:count].numpy(force=True), -(self._oldest % ring.capacity))
        goes_on = (marks & (CUT | BROKEN) == 0) & (places + envs < count)
        follows = np.r_[np.zeros(envs, bool), goes_on][:count]
        starts = np.pad(np.where(follows, 0, places), (0, -count % envs)).reshape(-1, envs)
        starts = np.maximum.accumulate(starts).reshape(-1)[:count]
        #: Oldest first.
        self.heads = heads = np.zeros(count, _HEAD)
        heads["id"] = ids = self._oldest + places
        heads["stream"] = np.where(marks & LOOSE, -1, self._oldest + starts)
        heads["step"] = (places - starts) // envs + (marks[starts] & FIRST == 0)
        heads["previous"] = np.where(follows, ids - envs, _NO_ROW)
        heads["next"] = np.where(goes_on, ids + envs, np.where(marks & CUT, _CUT, -2 - ids))

    def fill(self, first: int, count: int, out: memoryview) -> None:
        ring, slots = self._ring, slice(first, first + count)
        size = _HEAD.itemsize + sum(map(_row_bytes, ring.columns))
        heads, rows = _split(out[: count * size], size)
        heads[:] = self.heads[(np.arange(first, first + count) - self._oldest) % ring.capacity]
        if ring.masses:
            heads["mass"] = ring.masses.sums[0][slots].numpy(force=True)
        parts = [
            column[slots].reshape(-1).view(torch.uint8).view(count, _row_bytes(column))
            for column in ring.columns
            if column.numel()
        ]
        rows[:] = torch.cat(parts, 1).numpy(force=True) if parts else 0


def streams_of(ring: Ring) -> _native.Streams:
    streams, envs = _native.Streams(), ring.envs
    if envs:
        newest, fresh = Exporter(ring).heads[-envs:], ring.fresh.tolist()
        broken = (
            ring.marks[torch.tensor(newest["id"] % ring.capacity, device="cpu")] & BROKEN
        ).tolist()
        first, tails = envs - len(newest), []
        for env in range(envs):
            if env >= first and not (fresh[env] or broken[env - first]):
                row, stream, step, *_ = newest[env - first].tolist()
                tails.append([env, stream, step + 1, row])
            elif not fresh[env]:  # It goes on from a row that is gone.
                tails.append([env, 0, 1, _NO_ROW])
        streams.unnamed_envs, streams.tails = envs, tails
    return streams


def resume_streams(ring: Ring, streams: _native.Streams) -> None:
    """Just after a load, join the next write to the rows that it follows."""
    if not ring.envs:
        return
    first, fresh, slots = int(ring.cursor) - ring.envs, [True] * ring.envs, []
    for env, _, _, row in streams.tails:
        if 0 <= env < ring.envs:
            fresh[env] = False
            slots += [row % ring.capacity] if 0 <= row == first + env else []
    ring.fresh.copy_(torch.tensor(fresh, device="cpu"))
    ring.marks[slots] &= 255 - BROKEN


class Load:
    """Constructing one reads the snapshot's links, lays its rows out, and changes nothing.

    Rows of envs that stepped together keep their order. Others are put stream after stream.
    """

    def __init__(
        self, ring: Ring, saved: Saved, chunks: Callable[[], Iterable[memoryview]]
    ) -> None:
        self._ring, self._saved, self._chunks = ring, saved, chunks
        self._runs, self._end = renumber(saved, ring.capacity, ring.capacity, ())
        heads = np.concatenate(
            [np.zeros(0, _HEAD), *(_split(c, saved.record_bytes)[0].copy() for c in chunks())]
        )
        count = sum(rows for _, rows, _ in self._runs)
        self._skipped = len(heads) - count
        self._heads = heads = heads[self._skipped :]  # Oldest first.
        places, linked = np.arange(count), heads["stream"] >= 0
        after = heads["id"].searchsorted(heads["next"]).clip(max=max(count - 1, 0))
        goes_on = linked & (after > places) & (heads["id"][after] == heads["next"])
        goes_on &= (heads["stream"][after] == heads["stream"]) & (
            heads["step"][after] == heads["step"] + 1
        )
        strides = np.unique((after - places)[goes_on])
        self._places = places
        known, self._is_guess = 0 if ring.envs_guessed else ring.envs, not len(strides)
        guess = max(int((linked & (heads["next"] < _CUT)).sum()), int(linked.any()))
        self._envs = known or (guess if self._is_guess else int(strides[0]))
        if (strides != self._envs).any():
            if known > 1:
                raise ArgumentError(
                    f"This resident table holds steps of {ring.envs:,} envs, and the snapshot's "
                    "rows were not written so. Load it into a new table."
                )
            self._envs, self._runs = 1, []
            self._places = _stream_by_stream(np.where(goes_on, after, places))
            goes_on &= self._places[after] == self._places + 1
        marks = np.where(goes_on, 0, np.where(heads["next"] == _CUT, CUT, BROKEN))
        marks = np.where(linked, marks | FIRST * (heads["step"] == 0), BROKEN | LOOSE)
        self._marks = marks.astype(np.uint8)

    def _masses(self) -> torch.Tensor:
        ring, theirs = self._ring, self._saved.priorities
        masses = torch.from_numpy(self._heads["mass"].copy())
        if theirs is None or theirs.alpha == 0:
            return ring.mass_of(torch.ones_like(masses, dtype=torch.float64))
        if theirs != (ring.alpha, ring.eps):
            masses = ring.mass_of((masses.double() ** (1 / theirs.alpha) - theirs.eps).clamp(min=0))
        return masses.clamp(max=torch.finfo(torch.float32).max)

    def fill(self, schema: Schema | None) -> _native.Translation:
        """Into the ring, which has been emptied. It shows no row until it has them all."""
        ring, saved, count = self._ring, self._saved, len(self._heads)
        slots = torch.from_numpy((self._places + self._end - count) % ring.capacity).to(ring.device)
        done, offsets = -self._skipped, saved.offsets_for(schema)
        for chunk in self._chunks():
            rows = _split(chunk, saved.record_bytes)[1]
            first, done = max(done, 0), done + len(rows)
            if done <= 0:
                continue
            kept = arrays.to_tensor(rows[first - done :]).to(ring.device)
            for column, offset in zip(ring.columns, offsets, strict=True):
                if size := _row_bytes(column):
                    flat = column.view(-1).view(torch.uint8).view(-1, size)
                    flat.index_copy_(0, slots[first:done], kept[:, offset : offset + size])
        if count:
            ring.marks[slots] = torch.from_numpy(self._marks).to(ring.device)
            if ring.masses:
                ring.masses.put(slots, self._masses().to(ring.device))
        if self._envs and (ring.envs_guessed or not ring.envs):
            ring.fix_envs(self._envs)
            ring.envs_guessed = self._is_guess
        ring.unlinked |= bool((self._marks & LOOSE).any())
        counters, floor = saved.counters, int(ring.floor)
        ring.cursor.add_(self._end)
        ring.skipped.copy_(ring.cursor - counters.write_count)
        ring.sample_count.fill_(counters.sample_count)
        ring.stale_updates.fill_(counters.stale_updates)
        if counters.max_priority:
            ring.largest.fill_(struct.unpack("<d", struct.pack("<Q", counters.max_priority - 1))[0])
        runs = [(old, rows, floor + new) for old, rows, new in self._runs]
        return _native.Translation(runs, offsets, 0.0, 0.0)


def _stream_by_stream(following: Any) -> Any:
    """Each row's new place, given the next row of each, or itself. The first to end comes first."""
    last = following
    while ((further := last[last]) != last).any():
        last = further
    places = np.empty_like(last)
    places[last.argsort(kind="stable")] = np.arange(len(last))
    return places
