"""Recomputing the rewards of the rows that a Hindsight window gave new goals."""

import contextlib
import sys
from typing import Any

import numpy as np

from rbclient._rows import arrays, casts
from rbclient._rows.forms import Form
from rbclient.windows import keys
from rbserver.errors import ArgumentError
from rbserver.table.plans import Arrays, Places
from rbserver.table.schema import Schema, label
from rbserver.values import show


class Rewarder:
    def __init__(self, window: Any, schema: Schema, numpy: bool) -> None:
        self._function, self._schema, self._numpy = window.reward_fn, schema, numpy
        self._reward = keys.reward_place(window, schema)
        both = window.achieved_key, keys.several(window.goal_key)[0]
        prefixes = [keys.key_path(key) for key in both]
        self._goal = Form(schema.under(prefixes[0]), "numpy" if numpy else "torch")
        self._arguments = [
            schema.places_of(prefix + path for path in self._goal.schema.paths)
            for prefix in prefixes
        ]

    @property
    def places(self) -> Places:
        """Of the fields that `apply` reads or writes."""
        return self._reward, *self._arguments[0], *self._arguments[1]

    def needs(self, places: Places | None) -> Places | None:
        """`places`, and after them whatever else their reward is computed from."""
        if places is None or self._reward not in places:
            return places
        return places + tuple(p for part in self._arguments for p in part if p not in places)

    def apply(self, fields: Arrays, info: dict[str, Any], places: Places | None) -> None:
        """They are NumPy arrays or CPU tensors, and the fields are those at `places`."""
        found = dict(zip(places or range(len(self._schema.fields)), fields, strict=True))
        rows = np.flatnonzero(_bits(info["hindsight"]))
        if self._reward not in found or not len(rows):
            return
        achieved, goal = (
            self._goal.build([self._pick(found, place, rows) for place in part], 1)
            for part in self._arguments
        )
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else contextlib.nullcontext():
            rewards = self._function(achieved, goal)
        _bits(found[self._reward])[rows] = self._checked(rewards, len(rows))

    def _pick(self, found: dict[int, Any], place: int, rows: Any) -> Any:
        picked = _bits(found[place])[rows]
        return picked if self._numpy else arrays.to_tensor(picked, self._schema.fields[place].dtype)

    def _checked(self, rewards: Any, count: int) -> Any:
        field, name = self._schema.fields[self._reward], label(self._schema.paths[self._reward])
        numbers = arrays.numbers("What reward_fn returned", rewards)
        shape = (count, *field.shape)
        if numbers.shape[:1] != (count,) or np.squeeze(numbers).shape != _squeezed(shape):
            raise ArgumentError(
                f"reward_fn was given {count} rows and returned the shape {list(numbers.shape)}, "
                f"but {name} needs {list(shape)}. Return one reward for each row."
            )
        try:
            return casts.cast(numbers.reshape(shape), field.dtype)
        except casts.Lossy as lossy:
            raise ArgumentError(
                f"reward_fn returned {show(lossy.value)}, which {name} cannot keep as "
                f"{field.dtype}. Store the reward in a wider dtype."
            ) from None


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _bits(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else arrays.tensor_bits(array)
