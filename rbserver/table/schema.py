"""What a table's rows look like: their containers, and each field's shape and dtype."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

from rbserver.errors import ArgumentError, FormatError, NewerFormat, SchemaError
from rbserver.table import _native
from rbserver.table.fields import (
    KINDS,
    Entry,
    Field,
    field_bytes,
)
from rbserver.values import show

VERSION = 2  # A schema that has no late field and none in the heap says 1.
MAX_DEPTH = 32
MAX_FIELDS = 65_536
MAX_FILE_BYTES = 32 << 20

Key: TypeAlias = str | int
Path: TypeAlias = tuple[Key, ...]
# A row's containers: None for a leaf, or ("dict" | "list" | "tuple", keys, children).
Outline: TypeAlias = "tuple[str, tuple[Key, ...], tuple[Outline, ...]] | None"
# TensorDicts of the first write that had batch axes beyond the write's own, deepest first.
BatchShapes: TypeAlias = tuple[tuple[Path, tuple[int, ...]], ...]


def label(path: Path) -> str:
    """A field's name for a message."""
    if not path:
        return "the row"
    return f"field {show(path[0] if len(path) == 1 else path)}"


def paths_of(outline: Outline, prefix: Path = ()) -> Iterator[Path]:
    """The path of each leaf, in order. Refuses keys that a file could not hold."""
    if outline is None:
        yield prefix
        return
    for key, child in zip(outline[1], outline[2], strict=True):
        if type(key) not in (str, int):
            raise SchemaError(f"The key {show(key)} is not a str or an int. Rename it.")
        yield from paths_of(child, (*prefix, key))


def too_deep() -> SchemaError:
    return SchemaError(f"Rows may nest {MAX_DEPTH} containers deep at most. Flatten them.")


class Schema:
    """A row's containers and entries. `tensordict` says that the first write was a TensorDict.

    `row_outline` and `entries` are the row as people declare it. `outline`, `fields` and `paths`
    are its arrays, in which an entry of varying length is a dict of its parts.
    """

    def __init__(
        self,
        outline: Outline,
        entries: Iterable[Entry],
        tensordict: bool = False,
        batch_shapes: BatchShapes = (),
        steps: Mapping[Path, int] | None = None,
    ) -> None:
        """In a batch's schema, `steps` gives some arrays a first axis of that size."""
        self.steps = steps or {}
        self.row_outline = outline
        self.tensordict = tensordict
        self.batch_shapes = batch_shapes
        self.entries = dict(zip(paths_of(outline), entries, strict=True))
        if any(len(path) > MAX_DEPTH for path in self.entries):
            raise too_deep()
        self.varying = {p: e for p, e in self.entries.items() if not isinstance(e, Field)}
        #: The entries whose values are kept in the table's heap.
        self.heaped = [path for path, entry in self.entries.items() if entry.in_heap]
        self.late = [path for path, entry in self.entries.items() if entry.late]
        self.outline = self.outline_with_parts(self.varying)
        self.paths = tuple(paths_of(self.outline))
        self.fields = tuple(
            field
            for entry in self.entries.values()
            for field in ([entry] if isinstance(entry, Field) else entry.parts().values())
        )
        #: The place and the scale of each array that has one.
        self.scales = tuple((n, own.scale) for n, own in enumerate(self.fields) if own.scale)
        if steps:
            self.fields = tuple(
                Field((steps[path], *own.shape), own.dtype, scale=own.scale)
                if path in steps
                else own
                for path, own in zip(self.paths, self.fields, strict=True)
            )
        if not 0 < len(self.fields) <= MAX_FIELDS:
            raise SchemaError(
                f"A row must hold from 1 to {MAX_FIELDS:,} arrays, not {len(self.fields):,}."
            )
        *self.offsets, self.row_bytes = accumulate(map(field_bytes, self.fields), initial=0)
        self.structure = _native.Structure(self.outline)

    def outline_with_parts(self, opened: Collection[Path]) -> Outline:
        """The row's outline, with each of the entries `opened` as a dict of its parts."""

        def walk(outline: Outline, path: Path) -> Outline:
            if outline is None:
                parts = tuple(self.varying[path].parts()) if path in opened else ()
                return ("dict", parts, (None,) * len(parts)) if parts else None
            kind, keys, children = outline
            return (
                kind,
                keys,
                tuple(walk(child, (*path, keys[i])) for i, child in enumerate(children)),
            )

        return walk(self.row_outline, ()) if opened else self.row_outline

    def plain(self) -> "Schema":
        """The same rows, with nothing in the heap."""
        if not self.heaped:
            return self
        entries = [entry.plain() for entry in self.entries.values()]
        return Schema(self.row_outline, entries, self.tensordict, steps=self.steps)

    def known(self) -> str:
        """Its first keys, for a message."""
        return ", ".join(label(path).removeprefix("field ") for path in list(self.entries)[:20])

    def only(self, kept: Collection[Path]) -> "Schema":
        """Those entries alone. A list or tuple that loses items becomes a dict, by position."""
        stems = {path[:size] for path in kept for size in range(len(path) + 1)}

        def walk(outline: Outline, path: Path) -> Outline:
            if outline is None:
                return None
            kind, keys, children = outline
            pairs = zip(keys, children, strict=True)
            left = {key: walk(child, (*path, key)) for key, child in pairs if (*path, key) in stems}
            return kind if len(left) == len(keys) else "dict", tuple(left), tuple(left.values())

        entries = [entry for path, entry in self.entries.items() if path in kept]
        return Schema(walk(self.row_outline, ()), entries, self.tensordict, steps=self.steps)

    @cached_property
    def written(self) -> "Schema":
        """What a write gives: all but the late entries."""
        return self.only(self.entries.keys() - self.late) if self.late else self

    def late_bits(self) -> list[int]:
        """For each array, a bit for its entry if that is late."""
        bits = {path: 1 << number for number, path in enumerate(self.late)}
        return [bits.get(path if path in self.entries else path[:-1], 0) for path in self.paths]

    def under(self, prefix: Path) -> "Schema":
        """The part of the row at `prefix`, as a row of its own."""
        outline = self.row_outline
        for key in prefix:
            assert outline
            outline = outline[2][outline[1].index(key)]
        return Schema(outline, [self.entries[path] for path in paths_of(outline, prefix)])

    def fields_at(self, places: Iterable[int] | None) -> Sequence[Field]:
        return self.fields if places is None else [self.fields[place] for place in places]

    def places_of(self, paths: Iterable[Path]) -> tuple[int, ...]:
        return tuple(self._places[path] for path in paths)

    @cached_property
    def _places(self) -> dict[Path, int]:
        return {path: place for place, path in enumerate(self.paths)}

    @cached_property
    def by_prefix(self) -> dict[Path, list[Path]]:
        """The entries at or under each key."""
        found: dict[Path, list[Path]] = {}
        for path in self.entries:
            for size in range(len(path) + 1):
                found.setdefault(path[:size], []).append(path)
        return found

    @classmethod
    def declared(cls, tree: object) -> "Schema":
        """From a Field, Text or Ragged, or from dicts, lists and tuples of them."""
        fields: list[Entry] = []

        def walk(node: object, path: Path) -> Outline:
            if len(path) > MAX_DEPTH:
                raise too_deep()
            if isinstance(node, Entry):
                fields.append(node)
                return None
            if isinstance(node, Mapping):
                kind, items = "dict", dict(node)
            elif isinstance(node, list | tuple):
                kind, items = "list" if isinstance(node, list) else "tuple", dict(enumerate(node))
            else:
                raise SchemaError(
                    f"In the schema, {label(path)} is {show(node)}. "
                    "Give a Field, such as Field((4,), 'float32'), or a Text or a Ragged."
                )
            return kind, tuple(items), tuple(walk(v, (*path, k)) for k, v in items.items())

        outline = walk(tree, ())
        return cls(outline, fields)

    def tree(self) -> Any:
        """The fields in their containers, as `schema=` takes them."""
        return _native.Structure(self.row_outline).build(list(self.entries.values()), None, None)

    @cached_property
    def by_path(self) -> dict[Path, Field]:
        return dict(zip(self.paths, self.fields, strict=True))

    def require_same(self, other: "Schema", source: str, *, stored_alike: bool = True) -> None:
        """Refuse `other`, which came from `source`, unless it has this table's fields."""
        for path in (*self.entries, *other.entries):
            ours, theirs = self.entries.get(path), other.entries.get(path)
            alike = ours and theirs and not stored_alike and ours.plain() == theirs.plain()
            if ours != theirs and not alike:
                raise SchemaError(
                    f"The table has {label(path)} as {ours or 'absent'}, but {source} has it as "
                    f"{theirs or 'absent'}. Make them agree, or use another table."
                )

    def encode(self) -> bytes:
        entries = iter(self.entries.values())

        def describe(outline: Outline) -> dict[str, object]:
            if outline is None:
                return next(entries).described()
            kind, keys, children = outline
            return {"kind": kind, "keys": keys, "items": [describe(child) for child in children]}

        row = describe(self.row_outline)
        document = {
            "version": VERSION if self.heaped or self.late else 1,
            "tensordict": self.tensordict,
            "row": row,
        }
        if self.batch_shapes:
            document["batch_shapes"] = self.batch_shapes
        encoded = json.dumps(document, separators=(",", ":")).encode()
        if len(encoded) > MAX_FILE_BYTES:
            raise SchemaError(f"The schema takes over {MAX_FILE_BYTES:,} bytes. Shorten its keys.")
        return encoded

    @classmethod
    def decode(cls, encoded: bytes, source: str) -> "Schema":
        fields: list[Entry] = []

        def newer(what: str) -> FormatError:
            return NewerFormat(f"{source} has {what}, which this release lacks. Upgrade rbserver.")

        def walk(node: Any, depth: int) -> Outline:
            kind = node["kind"]
            if kind in tuple(KINDS):
                fields.append(KINDS[kind].from_description(node))
                return None
            if kind not in ("dict", "list", "tuple"):
                raise newer(f"a field of kind {show(kind)}")
            keys, items = tuple(node["keys"]), node["items"]
            if depth >= MAX_DEPTH or not len(set(keys)) == len(keys) == len(items):
                raise ValueError("its containers are malformed")
            return kind, keys, tuple(walk(item, depth + 1) for item in items)

        try:
            document = json.loads(encoded)
            if document["version"] not in range(1, VERSION + 1):
                raise newer(f"schema version {show(document['version'])}")
            outline = walk(document["row"], 0)
            shapes = tuple(
                (tuple(path), Field(shape).shape)
                for path, shape in document.get("batch_shapes", ())
            )
            return cls(outline, fields, document["tensordict"] is True, shapes)
        except FormatError:
            raise
        except (ArgumentError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise FormatError(
                f"{source} is damaged ({show(error)}). Restore it, or start a new table."
            ) from None
