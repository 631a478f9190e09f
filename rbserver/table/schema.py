"""What a table's rows look like: their containers, and each field's shape and dtype."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

from rbserver.errors import ArgumentError, FormatError, NewerFormat, SchemaError
from rbserver.table import _native
from rbserver.table.dtypes import DTYPES, dtype_name
from rbserver.values import show, whole

VERSION = 1
MAX_DEPTH = 32
MAX_DIMS = 30
MAX_FIELDS = 65_536
MAX_FILE_BYTES = 32 << 20
_MAX_ELEMENTS = 2**48

Key: TypeAlias = str | int
Path: TypeAlias = tuple[Key, ...]
# A row's containers: None for a leaf, or ("dict" | "list" | "tuple", keys, children).
Outline: TypeAlias = "tuple[str, tuple[Key, ...], tuple[Outline, ...]] | None"


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One array of a row: its shape, without batch axes, and its dtype.

    >>> Field((4,), "float32")
    Field((4,), 'float32')
    """

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Sequence[int] | int = (), dtype: Any = "float32") -> None:
        dims = shape if isinstance(shape, list | tuple) else (shape,)
        sizes = tuple(whole("Each size in a field's shape", dim) for dim in dims)
        if len(sizes) > MAX_DIMS or math.prod(filter(None, sizes)) > _MAX_ELEMENTS:
            raise SchemaError(f"A field of shape {show(sizes)} is too large. Split it up.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype_name(dtype))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {self.dtype!r})"


def field_bytes(field: Field) -> int:
    return math.prod(field.shape) * DTYPES[field.dtype].itemsize


def native_columns(
    fields: Iterable[Field],
) -> list[tuple[tuple[int, int, int], str, tuple[int, ...]]]:
    return [(*DTYPES[field.dtype], field.shape) for field in fields]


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
    """An outline and its fields. `tensordict` says that the first write was a TensorDict."""

    def __init__(self, outline: Outline, fields: Iterable[Field], tensordict: bool = False) -> None:
        self.outline = outline
        self.fields = tuple(fields)
        self.tensordict = tensordict
        self.paths = tuple(paths_of(outline))
        if not 0 < len(self.fields) <= MAX_FIELDS:
            raise SchemaError(
                f"A row must hold from 1 to {MAX_FIELDS:,} arrays, not {len(self.fields):,}."
            )
        *self.offsets, self.row_bytes = accumulate(map(field_bytes, self.fields), initial=0)
        self.structure = _native.Structure(outline)

    @classmethod
    def declared(cls, tree: object) -> "Schema":
        """From a Field, or from dicts, lists and tuples of them."""
        fields: list[Field] = []

        def walk(node: object, path: Path) -> Outline:
            if len(path) > MAX_DEPTH:
                raise too_deep()
            if isinstance(node, Field):
                fields.append(node)
                return None
            if isinstance(node, Mapping):
                kind, items = "dict", dict(node)
            elif isinstance(node, list | tuple):
                kind, items = "list" if isinstance(node, list) else "tuple", dict(enumerate(node))
            else:
                raise SchemaError(
                    f"In the schema, {label(path)} is {show(node)}. "
                    "Give a Field, such as Field((4,), 'float32')."
                )
            return kind, tuple(items), tuple(walk(v, (*path, k)) for k, v in items.items())

        outline = walk(tree, ())
        return cls(outline, fields)

    def tree(self) -> Any:
        """The fields in their containers, as `schema=` takes them."""
        return self.structure.build(list(self.fields), None, None)

    @cached_property
    def by_path(self) -> dict[Path, Field]:
        return dict(zip(self.paths, self.fields, strict=True))

    def require_same(self, other: "Schema", source: str) -> None:
        """Refuse `other`, which came from `source`, unless it has this table's fields."""
        for path in (*self.paths, *other.paths):
            ours, theirs = self.by_path.get(path), other.by_path.get(path)
            if ours != theirs:
                raise SchemaError(
                    f"The table has {label(path)} as {ours or 'absent'}, but {source} has it as "
                    f"{theirs or 'absent'}. Make them agree, or use another table."
                )

    def encode(self) -> bytes:
        fields = iter(self.fields)

        def describe(outline: Outline) -> dict[str, object]:
            if outline is None:
                field = next(fields)
                return {"kind": "array", "dtype": field.dtype, "shape": field.shape}
            kind, keys, children = outline
            return {"kind": kind, "keys": keys, "items": [describe(child) for child in children]}

        row = describe(self.outline)
        document = {"version": VERSION, "tensordict": self.tensordict, "row": row}
        encoded = json.dumps(document, separators=(",", ":")).encode()
        if len(encoded) > MAX_FILE_BYTES:
            raise SchemaError(f"The schema takes over {MAX_FILE_BYTES:,} bytes. Shorten its keys.")
        return encoded

    @classmethod
    def decode(cls, encoded: bytes, source: str) -> "Schema":
        fields: list[Field] = []

        def newer(what: str) -> FormatError:
            return NewerFormat(f"{source} has {what}, which this release lacks. Upgrade rbserver.")

        def walk(node: Any, depth: int) -> Outline:
            kind = node["kind"]
            if kind == "array":
                fields.append(Field(node["shape"], node["dtype"]))
                return None
            if kind not in ("dict", "list", "tuple"):
                raise newer(f"a field of kind {show(kind)}")
            keys, items = tuple(node["keys"]), node["items"]
            if depth >= MAX_DEPTH or not len(set(keys)) == len(keys) == len(items):
                raise ValueError("its containers are malformed")
            return kind, keys, tuple(walk(item, depth + 1) for item in items)

        try:
            document = json.loads(encoded)
            if document["version"] != VERSION:
                raise newer(f"schema version {show(document['version'])}")
            outline = walk(document["row"], 0)
            return cls(outline, fields, document["tensordict"] is True)
        except FormatError:
            raise
        except (ArgumentError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise FormatError(
                f"{source} is damaged ({show(error)}). Restore it, or start a new table."
            ) from None
