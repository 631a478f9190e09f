"""Which rows a full table keeps, if not the newest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from rbserver.errors import ArgumentError, SchemaError
from rbserver.table import filters
from rbserver.table.schema import Key, Path, Schema, label
from rbserver.values import show


@dataclass(frozen=True, init=False, repr=False)
class Best:
    """Keep the rows whose field `key` is highest. A tuple is one nested key.

    >>> rb = ReplayBuffer(2, keep=Best("return"))
    >>> rb.extend({"return": torch.tensor([5.0, 1.0, 3.0, 2.0])})
    tensor([ 0,  1,  1, -1])
    """

    key: Path

    def __init__(self, key: Key | tuple[Key, ...]) -> None:
        path = tuple(key) if isinstance(key, tuple | list) else (key,)
        if any(type(part) not in (str, int) for part in path):
            raise ArgumentError(f'Best needs a key, such as "return", not {show(key)}.')
        object.__setattr__(self, "key", path)

    def __repr__(self) -> str:
        return f"Best({(self.key[0] if len(self.key) == 1 else self.key)!r})"

    def described(self) -> Any:
        return {"best": list(self.key)}

    def score_in(self, schema: Schema) -> int:
        """The place of the field that rows are ranked by."""
        _refuse_heap(self, schema)
        try:
            return filters.comparable(schema, self.key, f"keep={self}")
        except ArgumentError as error:
            raise SchemaError(*error.args) from None


@dataclass(frozen=True)
class Reservoir:
    """Keep an even sample of all the rows that were written since the last `clear()`."""

    def described(self) -> Any:
        return "reservoir"

    def score_in(self, schema: Schema) -> int:
        _refuse_heap(self, schema)
        return -1


Keep: TypeAlias = Best | Reservoir


def checked_keep(given: object) -> Keep | None:
    """From either of them, its description, or a flag's "best:KEY"."""
    if given is None or isinstance(given, Keep):
        return given
    if given == "reservoir":
        return Reservoir()
    if isinstance(given, str) and given.startswith("best:"):
        return Best(given.removeprefix("best:"))
    if isinstance(given, Mapping) and given.keys() == {"best"}:
        return Best(given["best"])
    raise ArgumentError(
        'keep must be Best("return") or Reservoir(); or in a config or a flag, "best:return" or '
        f'"reservoir"; not {show(given)}.'
    )


def not_when_keeping(keep: Keep, what: str) -> ArgumentError:
    return ArgumentError(
        f"This table has keep={keep}, so its rows are in no order, and it takes no {what}. Leave "
        "one of them out. To keep whole episodes, write each as one row."
    )


def _refuse_heap(keep: Keep, schema: Schema) -> None:
    for path in schema.heaped:
        raise SchemaError(
            f"The heap frees its oldest values first, and keep={keep} does not go by age. Declare "
            f"{label(path)} as {schema.entries[path].plain()}, or leave out keep."
        )
