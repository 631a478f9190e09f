"""Between arrays and `Indirect`s, which are references and the arena that they lead into."""

import functools
import math
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rbserver.errors import ArgumentError, FormatError
from rbserver.table import _native, jpeg
from rbserver.table.dtypes import DTYPES
from rbserver.table.encodings import PREFIX_BYTES, Encoding, with_references
from rbserver.table.fields import Field, Ragged, Text, field_bytes, native_columns
from rbserver.table.schema import Schema

Indirect = _native.Indirect
Arrays: TypeAlias = list[Any]

_PACKAGES = {"lz4": "liblz4-1, or conda's lz4-c", "zstd": "libzstd1, or conda's zstd"}


def threads() -> int:
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else 1


def damaged() -> FormatError:
    return FormatError(
        "A stored value is damaged: its size or its checksum is wrong. Remove that row, or load a "
        "snapshot."
    )


@functools.lru_cache(1024)
def kernel_of(own: Encoding) -> _native.Encoding:
    """A JPEG is made from the plain value that this gives."""
    codec = own.codec if own.codec in _PACKAGES else ""
    try:
        return _native.Encoding(
            native_columns([own.field])[0],
            own.stack,
            own.outer,
            own.pad is not None,
            own.camera is not None,
            codec or "",
            own.pad or b"",
        )
    except KeyError:
        raise ArgumentError(
            f"The codec {codec!r} needs the system's library. Install {_PACKAGES[str(codec)]}."
        ) from None


@functools.lru_cache(1024)
def _kernel_of_items(entry: Text | Ragged) -> _native.Encoding:
    field = next(iter(entry.parts().values()))
    return kernel_of(Encoding(field, field, pad=b""))


def of_items(entry: Text | Ragged, items: list[Any], lead: tuple[int, ...], raw_bits: bool) -> Any:
    """An Indirect and the lengths, from an array or bytes for each row; or None."""
    arena = _native.Arena()
    added = arena.add_items(_kernel_of_items(entry), items, raw_bits)
    return added and (Indirect(added[0].reshape(*lead, 1), arena), added[1].reshape(lead))


def stacked(leaves: Sequence[Any]) -> Any:
    """Arrays or Indirects, along a new first axis."""
    if type(leaves[0]) is not Indirect:
        return np.ascontiguousarray(np.stack(leaves))
    references, arena = merged(leaves)
    return Indirect(np.stack(references), arena)


def blanking(schema: Schema, encodings: dict[int, Encoding]) -> Callable[[Arrays, int], Arrays]:
    """What puts zeros for the late fields among a write's leaves, which have so many batch axes."""
    fields = with_references(schema, encodings).fields
    late = [(place, fields[place]) for place, bit in enumerate(schema.late_bits()) if bit]

    def with_blanks(leaves: Arrays, axes: int) -> Arrays:
        first, leaves = leaves[0], list(leaves)
        lead = tuple(getattr(first.references if type(first) is Indirect else first, "shape", ()))
        for place, field in late:
            zeros = np.zeros(lead[:axes] + field.shape, DTYPES[field.dtype].numpy_type)
            leaves.insert(place, Indirect(zeros, b"") if place in encodings else zeros)
        return leaves

    return with_blanks


def each(leaf: Any, change: Any) -> Any:
    """Changes the batch axes of an array or an Indirect."""
    return Indirect(change(leaf.references), leaf.arena) if type(leaf) is Indirect else change(leaf)


def merged(parts: Iterable[_native.Indirect]) -> tuple[list[Any], Any]:
    """Their references, into one arena."""
    parts = list(parts)
    arenas = {id(own.arena): own.arena for own in parts}
    if len(arenas) == 1:
        return [own.references for own in parts], parts[0].arena
    starts, size = {}, 0
    for key, arena in arenas.items():
        starts[key], size = size, size + len(arena)
    moved = [np.where(old > 0, old + starts[id(arena)], old) for old, arena in parts]
    return moved, b"".join(arenas.values())


class Coder:
    """For a list of fields, some of which have an encoding. A length follows its items."""

    def __init__(self, fields: Sequence[Field], encodings: dict[int, Encoding]) -> None:
        self.encodings = encodings
        self._kernels: dict[int, _native.Encoding] = {}
        #: The fields, with references in place of those that are encoded.
        self.fields = list(fields)
        #: Of a row, if its values in the heap are as expected and all others are whole.
        self.usual_bytes = sum(map(field_bytes, fields))
        for place, own in encodings.items():
            steps = fields[place].shape[: len(fields[place].shape) - len(own.field.shape)]
            self.fields[place] = Field((*steps, own.stack), "int64")
            if own.mean_bytes:
                each = math.prod(steps) * own.stack * (8 + PREFIX_BYTES + math.ceil(own.mean_bytes))
                self.usual_bytes += each - field_bytes(fields[place])

    @classmethod
    def of(
        cls, fields: Sequence[Field], encodings: dict[int, Encoding], origins: Sequence[int] | None
    ) -> "Coder":
        """`origins` are the places in the schema of the first fields, or None for all."""
        if origins is None:
            return cls(fields, encodings)
        found = {n: encodings[origin] for n, origin in enumerate(origins) if origin in encodings}
        for place, own in found.items():
            if own.pad is not None and tuple(origins[place + 1 : place + 2]) != (
                origins[place] + 1,
            ):
                raise ArgumentError("Text or ragged values need their length. Name both.")
        return cls(fields, found)

    @functools.cached_property
    def _pictures(self) -> list[int]:
        return [place for place, own in self.encodings.items() if own.codec == "jpeg"]

    def _job(self, leaves: Arrays, place: int) -> tuple[Any, Any, Any]:
        if place not in self._kernels:  # Only now, since a server may lack the codec.
            self._kernels[place] = kernel_of(self.encodings[place])
        lengths = None if self.encodings[place].pad is None else leaves[place + 1]
        return self._kernels[place], leaves[place], lengths

    def encode(
        self, leaves: Arrays, raw_bits: bool, arena: _native.Arena | None = None
    ) -> Arrays | None:
        """Each encoded field as an Indirect, if it is not yet one; or None if one does not fit."""
        if len(leaves) != len(self.fields):
            return None
        if not (todo := [place for place in self.encodings if type(leaves[place]) is not Indirect]):
            return list(leaves)
        leaves, arena = list(leaves), _native.Arena() if arena is None else arena
        pictures = [place for place in self._pictures if place in todo]
        others = [place for place in todo if place not in pictures] if pictures else todo
        for places, into in ((others, arena), (pictures, _native.Arena())):
            if places:
                jobs = [self._job(leaves, place) for place in places]
                if (references := into.encode(jobs, raw_bits, threads())) is None:
                    return None
                for place, own in zip(places, references, strict=True):
                    leaves[place] = Indirect(own, into)
        if pictures:
            self._change(leaves, pictures, functools.partial(_add_pictures, arena))
        return leaves

    def _change(self, leaves: Arrays, places: list[int], change: Any) -> None:
        """`change` gives references and an arena for distinct values, which fields may share."""
        groups: dict[tuple[int, Field], list[int]] = {}
        for place in places:
            key = id(leaves[place].arena), self.encodings[place].part
            groups.setdefault(key, []).append(place)
        for group in groups.values():
            old = np.unique(np.concatenate([leaves[n].references.reshape(-1) for n in group]))
            if (values := _native.values(Indirect(old, leaves[group[0]].arena))) is None:
                raise damaged()
            new, arena = change(self.encodings[group[0]], values, threads())
            for place in group:
                leaves[place] = Indirect(new[old.searchsorted(leaves[place].references)], arena)

    def decode(
        self,
        leaves: Arrays,
        as_torch: bool,
        *,
        out: Arrays | None = None,
        narrow: Container[int] = (),
        packed: Container[int] = (),
        only: Iterable[int] | None = None,
    ) -> Arrays:
        """Each Indirect as an array, which may be that of `out`.

        Those at `narrow` are only as wide as their longest row, and those at `packed` have their
        rows' items end to end.
        """
        leaves, jobs, whole = list(leaves), [], []
        places = [
            n for n in (self.encodings if only is None else only) if type(leaves[n]) is Indirect
        ]
        if self._pictures:
            self._change(leaves, [n for n in self._pictures if n in places], jpeg.decompress)
        for place in places:
            job = self._job(leaves, place)
            if place in packed:
                leaves[place] = _native.concatenate(*job, as_torch)
                if leaves[place] is None:
                    raise damaged()
                continue
            into = out[place] if out and place < len(out) else None
            if place in narrow:
                into = int(np.asarray(job[2]).max(initial=1))
            jobs.append((*job, into))
            whole.append(place)
        if jobs:
            if (arrays := _native.decode(jobs, as_torch, threads())) is None:
                raise damaged()
            for place, array in zip(whole, arrays, strict=True):
                leaves[place] = array
        return leaves


def _add_pictures(arena: _native.Arena, own: Encoding, frames: list[bytes], threads: int) -> Any:
    bound = Field(own.most_bytes, "uint8")
    as_bytes = kernel_of(Encoding(bound, bound, camera=own.camera, pad=b""))
    added = arena.add_items(as_bytes, jpeg.compress(own, frames, threads), False)
    assert added, "a JPEG is above its bound"
    return added[0], arena
