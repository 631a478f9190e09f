"""The steps of several envs, checked as `add` checks a row, and kept until they are written."""

import contextlib
import secrets
import threading
from typing import Any

import gymnasium as gym
import numpy as np

from rbclient._rows import arrays, casts
from rbclient._rows.trees import each
from rbclient.buffer import ReplayBuffer, sibling
from rbserver.errors import ArgumentError, Closed, Finished, SchemaError
from rbserver.table import system
from rbserver.table.fields import DEFAULT_TEXT_BYTES, Field, Text
from rbserver.table.schema import Path, Schema, label
from rbserver.values import show

_ARRAYS = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


def fields_of(space: Any) -> Any:
    """A space as `schema=` takes it."""
    if isinstance(space, gym.spaces.Dict):
        return {key: fields_of(part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(fields_of, space))
    if isinstance(space, gym.spaces.Text):
        widest = max((len(letter.encode()) for letter in space.character_set), default=1)
        return Text(max(space.max_length * widest, DEFAULT_TEXT_BYTES))
    if not isinstance(space, _ARRAYS):
        raise ArgumentError(
            f"A table cannot hold the space {show(space)}. Wrap the env to give arrays."
        )
    return Field(space.shape or (), space.dtype)


def _refusal(path: Path, problem: str) -> SchemaError:
    return SchemaError(
        f"This step was not recorded: {label(path)} {problem}. Correct the env or its space."
    )


def numbers(path: Path, value: Any) -> Any:
    if arrays.is_tensor(value):
        if problem := arrays.tensor_problem(value):
            raise _refusal(path, f"is {problem}")
        return arrays.tensor_values(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(value)).dtype.kind in "biufc":
            return array
    raise _refusal(path, f"is {show(value)}, and no array of numbers")


def conformed(fields: Any, value: Any, count: int, path: Path) -> Any:
    """As the arrays of `count` envs. Axes of size 1 may come or go; nothing is broadcast."""
    if isinstance(fields, dict | tuple):
        parts = {}
        for key in fields if isinstance(fields, dict) else range(len(fields)):
            try:
                part = value[key]
            except (LookupError, TypeError):
                raise _refusal((*path, key), "is missing") from None
            parts[key] = conformed(fields[key], part, count, (*path, key))
        if isinstance(value, dict) and len(value) > len(parts):
            raise _refusal(
                (*path, next(key for key in value if key not in parts)), "is not in the space"
            )
        return parts if isinstance(fields, dict) else tuple(parts.values())
    array: Any
    shape: tuple[int, ...]
    if fields.holds_strings:
        array, shape = np.array(value, object), (count,)
        for text in array.flat:
            if not isinstance(text, str) or len(text.encode(errors="replace")) > fields.max_bytes:
                raise _refusal(path, f"is {show(text)}, which does not fit {fields}")
    else:
        array = value if type(value) is np.ndarray and value.dtype == fields.dtype else None
        shape = (count, *fields.shape)
        try:
            array = casts.cast(numbers(path, value), fields.dtype) if array is None else array
        except casts.Lossy as lossy:
            raise _refusal(path, f"is {fields.dtype}, which cannot keep {lossy.value}") from None
    if array.shape != shape and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise _refusal(path, f"has shape {array.shape}, where {shape[count == 1 :]} is expected")
    return array.reshape(shape)


def store(tree: Any, index: Any, value: Any) -> None:
    if isinstance(tree, np.ndarray):
        tree[index] = value
        return
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        store(tree[key], index, value[key])


def take(tree: Any, index: Any) -> Any:
    if isinstance(tree, dict):
        return {key: take(part, index) for key, part in tree.items()}
    return tuple(take(part, index) for part in tree) if isinstance(tree, tuple) else tree[index]


class Staging:
    """Place `counts[env]` of `rows` is that env's step under way."""

    def __init__(
        self, buffer: ReplayBuffer, spaces: tuple[Any, Any], envs: int, steps: int
    ) -> None:
        self._buffer = sibling(buffer, layout="env_time", output="numpy", window=None, device=None)
        self._buffer._handle.lifts = buffer._handle.lifts  # So that its unthrottled() applies.
        self._steps = max(min(steps, buffer.capacity // envs), 1)  # A queue takes no more at once.
        self._everyone = np.arange(envs)
        obs, flag = fields_of(spaces[0]), Field((), "bool")
        self.fields = {
            "obs": obs,
            "action": fields_of(spaces[1]),
            "reward": Field((), "float32"),
            "next_obs": obs,
            "terminated": flag,
            "truncated": flag,
        }
        self.rows = each(self.fields, self._empty)
        self.counts = np.zeros(envs, np.int64)
        self.held = np.zeros(envs, bool)  # Whether its last step may yet turn out to be false.
        self.cut = np.zeros(envs, bool)  # Whether its stream ends after the steps that wait.
        self._has_stepped = False
        self._thread: int | None = None
        system.watch_forks(self)

    def _empty(self, field: Any) -> Any:
        lead = (len(self._everyone), self._steps + 2)
        if field.holds_strings:
            return np.full(lead, "", object)
        return np.zeros(lead + field.shape, field.dtype)

    def after_fork(self) -> None:
        """The parent will write the steps that wait."""
        self.held[:] = False
        self._forget(self._everyone)

    def rewards(self, given: Any, count: int) -> Any:
        """The first step says how many there are for each env."""
        if not self._has_stepped:
            shape = numbers(("reward",), given).shape
            shape = shape[1:] if shape[:1] == (count,) else shape
            if np.prod(shape) > 1:
                self.fields["reward"] = field = Field(shape, "float32")
                self.rows["reward"] = self._empty(field)
            self._has_stepped = True
        return conformed(self.fields["reward"], given, count, ("reward",))

    def put(self, key: str, envs: Any, value: Any) -> None:
        store(self.rows[key], (envs, self.counts[envs]), value)

    def _forget(self, envs: Any) -> None:
        counts, held = self.counts[envs], self.held[envs]
        if held.any():
            store(self.rows, (envs[held], 0), take(self.rows, (envs[held], counts[held] - 1)))
        self.counts[envs] = held
        for key in ("obs", "action"):
            self.put(key, envs, take(self.rows[key], (envs, counts)))

    def write_if_due(self) -> None:
        if self.cut.any() or (self.counts - self.held).max() >= self._steps:
            self._write()

    def _streams(self) -> Any:
        """Each thread has streams of its own, and would join its rows across another's."""
        if self._thread != threading.get_ident():
            self._thread = threading.get_ident()
            # Random, since a state_dict brings back the streams of an earlier run.
            self._ids = self._everyone - secrets.randbits(61) - 2**32
        return self._ids

    def _write(self) -> None:
        handle, ready = self._buffer._handle, self.counts - self.held
        if ready.any() and handle.find_form() is None:
            handle.fix_form(Schema.declared(self.fields))
        for count in np.unique(ready[ready > 0]):
            envs = np.flatnonzero(ready == count)
            rows = take(self.rows, (envs, slice(count)))
            self._buffer.extend(rows, streams=self._streams()[envs])
            self._forget(envs)
        if self.cut.any():
            self._buffer.new_stream(self._streams()[self.cut])
            self.cut[:] = False

    def flush(self) -> None:
        self._write()
        self._buffer.flush()

    def close(self) -> None:
        """Rows that come after the run's end are not wanted."""
        with contextlib.suppress(Finished):
            self.cut[:] = False
            if self.counts.any():
                self._write()
            with contextlib.suppress(Closed):  # Closing the buffer flushed it.
                self._buffer.flush()
