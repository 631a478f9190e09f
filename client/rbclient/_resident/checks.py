"""What a resident handle's calls ask of it: all that is known without a value from the device."""

from typing import Any, NoReturn

import numpy as np
import torch

from rbclient._handle import updating, writing
from rbclient._rows import priorities
from rbclient._rows.forms import FORMS
from rbclient._rows.stand_ins import stand_in
from rbclient._rows.trees import build
from rbserver import values
from rbserver.errors import ArgumentError, Empty, NoSuchRow, SchemaError
from rbserver.table import _native, kernel_errors
from rbserver.table.schema import Path, Schema, label, paths_of

MIRROR = "Mirror a served table, with connect(address, resident=True)"
_PLANS_KEPT = 64
_EXACT = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_EXACT_FLOATS = (torch.float32, torch.float64)
_FLOATS = (*_EXACT_FLOATS, torch.float16, torch.bfloat16)


def not_resident(what: str, advice: str = "Leave out resident=True") -> ArgumentError:
    return ArgumentError(f"A resident table takes no {what}. {advice}.")


def not_varying(path: Path) -> ArgumentError:
    return not_resident(
        f"text, ragged or compressed field, such as {label(path)}",
        "Make it a plain Field, or mirror a served table",
    )


def _is_checkable(given: torch.dtype, held: torch.dtype) -> bool:
    """Whether a device can tell that this cast has lost nothing."""
    return (
        given == held
        or any(
            given in family and held in family for family in ((*_EXACT, *_EXACT_FLOATS), _FLOATS)
        )
        or (given == torch.bool and held in _FLOATS)
    )


def _tree(described: Any) -> Any:
    outline, kinds = described
    for path, (kind, _) in zip(paths_of(outline), kinds, strict=True):
        if kind.kind in "UT" if isinstance(kind, np.dtype) else kind == "str":
            raise not_varying(path)
    return build(outline, [stand_in(*kind) for kind in kinds], None)


def _places(schema: Schema, paths: list[Path], kinds: Any) -> tuple[int, ...]:
    for path, (kind, _) in zip(paths, kinds, strict=True):
        field = schema.by_path[path]
        held = torch.float32 if field.scale and kind in _FLOATS else getattr(torch, field.dtype)
        if isinstance(kind, torch.dtype) and not _is_checkable(kind, held):
            raise SchemaError(
                f"Nothing was written: the table holds {label(path)} as {held}, and a resident "
                f"table does not cast {kind} to that. Convert it first."
            )
    return schema.places_of(paths)


class Checks:
    """Each method takes the handle, and then only constants."""

    def __init__(self) -> None:
        self._plans: dict[Any, tuple[Any, ...]] = {}

    def check_open(self, handle: Any) -> None:
        handle.table.ring()

    def refuse(self, handle: Any, message: str) -> NoReturn:
        raise ArgumentError(message)

    def refuse_call(self, handle: Any, what: str) -> NoReturn:
        raise not_resident(what, MIRROR)

    def refuse_info(self, handle: Any) -> None:
        updating.checked_targets(None, False)

    def refuse_priority(self, handle: Any, given: tuple[int, ...], shape: tuple[int, ...]) -> None:
        priorities.fit(np.broadcast_to(0.0, given), shape)

    def refuse_lead(self, handle: Any, named: tuple[int, ...], given: tuple[int, ...]) -> None:
        updating.check_lead(named, given)

    def refuse_window(self, handle: Any) -> NoReturn:
        if not handle.ring.unlinked:
            raise Empty("The table is empty. Write some rows before sampling.")
        raise ArgumentError(
            "A window needs to know which rows follow which, but this resident table has had "
            'rows with no layout. Make a new one, with layout="time", "env" or "env_time".'
        )

    def check_priorities(self, handle: Any, reduce: str, reading: bool) -> None:
        self.check_open(handle)
        values.choice("reduce", reduce, ("max", "mean"))
        kept = priorities.required(handle.table.header)
        if reading:
            priorities.of_masses(np.zeros(0, np.float32), kept)

    def check_writable(self, handle: Any, has_streams: bool, has_priority: bool) -> None:
        if handle.table.ring().finished:
            raise kernel_errors.refusal(_native.FINISHED, handle.table.header)  # type: ignore[misc]
        if has_streams:
            raise not_resident(
                "streams=", 'Write every env on each step, or whole episodes with layout="time"'
            )
        if has_priority:
            priorities.required(handle.table.header)

    def _remembered(self, asked: Any, plan: tuple[Any, ...]) -> Any:
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        return self._plans.setdefault(asked, plan)

    def plan_write(
        self, handle: Any, described: Any, batched: bool, envs: int | None, origin: Any
    ) -> tuple[Any, ...]:
        """The form's key, and each leaf's place and item of a list. It may fix the schema."""
        table = handle.table
        if envs == 0 and handle.options.window:
            raise ArgumentError(
                'A window needs to know which rows follow which. Give the buffer layout="time", '
                '"env" or "env_time".'
            )
        table.check_envs(envs)
        if (plan := self._plans.get((described, batched))) is None:
            tree, form = _tree(described), handle.find_form()
            rows = writing.describe(handle, tree, batched)
            own = Schema(rows.schema.row_outline, rows.schema.entries.values(), *origin)
            schema = form.schema if form else table.checked_schema(own)
            rows.conform(schema)
            listed = batched and isinstance(tree, list)
            places = _places(schema, [p[listed:] for p in paths_of(described[0])], described[1])
            items = tuple(path[0] if listed else 0 for path in paths_of(described[0]))
            plan = self._remembered(
                (described, batched), (handle.fix_form(schema).key, places, items)
            )
        table.note_envs(envs)
        return plan

    def plan_update(self, handle: Any, described: Any, axes: int) -> tuple[Any, ...]:
        self.check_open(handle)
        if plan := self._plans.get((described, "update", axes)):
            return plan
        schema, rows = updating.described(handle, _tree(described), axes)
        rows.conform(schema.only(rows.schema.entries))
        places = _places(schema, list(paths_of(described[0])), described[1])
        return self._remembered((described, "update", axes), (handle.key, places))  # type: ignore[no-any-return]

    def check_readable(self, handle: Any, drawing: bool) -> None:
        self.check_open(handle)
        if handle.find_form() is None:
            if drawing:
                raise Empty("The table is empty. Write some rows before sampling.")
            raise NoSuchRow("The table is empty and has no schema, so there is no row to get.")
        handle.reader.check(handle)

    def places_of(self, handle: Any, key: str) -> tuple[int, ...]:
        return FORMS[key].places or tuple(range(FORMS[key].field_count))
