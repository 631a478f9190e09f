"""What a window is to the tables, and the marks that episodes end by."""

from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple

from typing_extensions import Self

from rbserver import values
from rbserver.table.dtypes import DTYPES
from rbserver.table.fields import field_bytes
from rbserver.table.info import Info
from rbserver.table.schema import Schema

_MAX_ENDS = 64


@dataclass(frozen=True)
class WindowPlan:
    """This one reads the drawn row alone."""

    kernel_name: ClassVar[str] = "row"
    wire_item: ClassVar[int | None] = None  # In a message's `reading`.

    @property
    def added_info(self) -> tuple[Info, ...]:
        return ()

    @property
    def walks_far(self) -> bool:
        """Whether a draw may visit any number of rows."""
        return False

    @property
    def aliases(self) -> tuple[int, ...]:
        """The fields that a batch has again, after all the others."""
        return ()

    def output(self, schema: Schema) -> Schema:
        """What each draw, or each of its steps, has. Its places begin with the table's."""
        return schema

    def for_revision(self, revision: int) -> Self:
        """Without what a server of that revision lacks, if nobody has asked for it."""
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes that it adds after the batch's."""
        return ()

    @property
    def steps(self) -> int:
        """The most rows that one draw copies from."""
        return 1

    def source_of(self, place: int) -> int | None:
        """Fields with the same number are copied from the same rows. None if it is no such copy."""
        return 0

    def kernel_args(self, schema: Schema, stored: Schema, capacity: int) -> tuple[Any, ...]:
        """`stored` is the schema as the slots hold it."""
        return ()

    def to_wire(self) -> Any:
        return astuple(self)

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        """Raises a TypeError or a ValueError for data that is malformed."""
        return cls()

    def why_empty(self, longest_run: int) -> str | None:
        """Why a table that has rows may give none, and the next step."""
        return None


def checked_place(given: object, schema: Schema) -> int:
    return values.whole("A field's place", given, 0, len(schema.fields) - 1)


def checked_flag(given: object, schema: Schema) -> int | None:
    if given is None:
        return None
    field = schema.fields[place := checked_place(given, schema)]
    if not field_bytes(field) == DTYPES[field.dtype].itemsize <= 8:
        raise ValueError("an episode's mark is one number")
    return place


def fillers(schema: Schema) -> list[tuple[int, list[int]]]:
    """The fields that are not padded with zeros, each with the bytes of one element."""
    return [
        (schema.places_of([(*path, part)])[0], list(bits))
        for path, entry in schema.varying.items()
        for part, bits in entry.fillers().items()
        if not entry.in_heap
    ]


def scalar(place: int | None, stored: Schema, flag: bool = True) -> tuple[int, int, int]:
    """A field of one number as the kernels read it: its offset, its size and a mask."""
    if place is None:
        return 0, 0, 0
    dtype = stored.fields[place].dtype
    size, signed_zero = DTYPES[dtype].itemsize, flag and "float" in dtype
    return stored.offsets[place], size, (1 << (8 * size - signed_zero)) - 1


class Episodes(NamedTuple):
    ends: tuple[int, ...]
    trajectory: int | None = None

    def kernel_args(self, stored: Schema) -> tuple[Any, Any]:
        ends = [scalar(place, stored) for place in self.ends]
        return ends, scalar(self.trajectory, stored, flag=False)

    @classmethod
    def from_wire(cls, data: Any, schema: Schema) -> Self:
        ends, trajectory = data
        if len(ends) > _MAX_ENDS:
            raise ValueError("too many marks")
        places = tuple(checked_place(checked_flag(end, schema), schema) for end in ends)
        return cls(places, checked_flag(trajectory, schema))
