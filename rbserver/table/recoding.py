"""Changing which arrays of saved rows are held as references."""

from typing import Any, NamedTuple

import numpy as np

from rbserver.table import _native
from rbserver.table.coder import Coder, Indirect, damaged
from rbserver.table.dtypes import DTYPES
from rbserver.table.encodings import Encoding, with_references
from rbserver.table.fields import field_bytes
from rbserver.table.records import record_bytes
from rbserver.table.schema import Schema


class RecordForm(NamedTuple):
    schema: Schema
    encodings: dict[int, Encoding]


class Recoder:
    """From records of one form to those of another, which has the same arrays in any order."""

    def __init__(self, source: RecordForm, target: RecordForm) -> None:
        self._columns = with_references(*source), with_references(*target)
        self._origins = source.schema.places_of(target.schema.paths)
        #: By their place in the source, those whose values stay as they are.
        self._kept = {
            origin: own.camera is not None
            for place, own in target.encodings.items()
            if (origin := self._origins[place]) in source.encodings
            and own.cuts_like(source.encodings[origin])
        }
        changed = {n: own for n, own in source.encodings.items() if n not in self._kept}
        self._encoded = source.encodings
        self._decoder = Coder(source.schema.fields, changed)
        self._encoder = Coder(target.schema.fields, target.encodings)
        self.source_bytes, self.target_bytes = map(record_bytes, self._columns)
        #: About the memory that one record takes on its way.
        self.working_bytes = max(
            self.source_bytes + sum(field_bytes(own.field) for own in changed.values()),
            Coder(source.schema.fields, source.encodings).usual_bytes if self._kept else 0,
        )

    def __call__(self, records: memoryview, arena: Any, into: _native.Arena) -> memoryview:
        """`into`, which may be the records' own arena, gets the values."""
        count = len(records) // self.source_bytes
        if not count:
            return records
        leaves = _views(self._columns[0], records, count)
        for place in self._encoded:
            leaves[place] = Indirect(leaves[place], arena)
        for place, shared in self._kept.items() if into is not arena else ():
            if (references := into.add_from(leaves[place], shared)) is None:
                raise damaged()
            leaves[place] = Indirect(references, into)
        leaves = self._decoder.decode(leaves, False)
        encoded = self._encoder.encode([leaves[origin] for origin in self._origins], True, into)
        if encoded is None:
            raise damaged()
        result = np.empty((count, self.target_bytes), np.uint8)
        head = slice(_native.RECORD_BYTES)
        result[:, head] = np.frombuffer(records, np.uint8).reshape(count, -1)[:, head]
        for view, leaf in zip(_views(self._columns[1], result, count), encoded, strict=True):
            view[...] = leaf.references if type(leaf) is Indirect else leaf
        return result.reshape(-1).data


def give_ids(records: memoryview, size: int, first: int) -> int:
    """Numbers the records from `first`, with no links, and returns how many they are."""
    count = len(records) // size
    words = np.ndarray((count, 5), "<i8", records, 0, (size, 8))
    words[:] = 0, -1, 0, -1, -1
    words[:, 0] = first + np.arange(count)
    return count


def _views(schema: Schema, records: Any, count: int) -> list[Any]:
    rows = np.frombuffer(records, np.uint8).reshape(count, -1)[:, _native.RECORD_BYTES :]
    return [
        rows[:, offset : offset + field_bytes(field)]
        .view(DTYPES[field.dtype].numpy_type)
        .reshape(count, *field.shape)
        for field, offset in zip(schema.fields, schema.offsets, strict=True)
    ]
