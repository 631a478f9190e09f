"""Stable-Baselines3's arrays, such as `dones`, read from a table as they are indexed."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rbclient


class _Part(np.ndarray):
    """A copy, where NumPy would give a view. A change to it or its views is written back."""

    _write_back: Callable[[], None] | None = None

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _Part) and np.may_share_memory(self, source):
            self._write_back = source._write_back

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if self._write_back:
            self._write_back()

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        return _applied(ufunc, method, inputs, options)


def _applied(ufunc: Any, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    out = options.pop("out", None)
    plain = [np.asarray(own) if isinstance(own, _Part | Column) else own for own in inputs]
    result = getattr(ufunc, method)(*plain, **options)
    if out is None:
        return result
    out[0][...] = result
    return out[0]


class Column(np.lib.mixins.NDArrayOperatorsMixin):
    """Of the shape [steps, envs, ...]. Slots that are not in use read as zeros."""

    def __init__(
        self,
        buffer: rbclient.ReplayBuffer,
        shape: tuple[int, ...],
        keys: list[Any],
        read: Callable[[Any], Any],
        write: Callable[[Any, Any], Any],
    ) -> None:
        """`read` makes values of rows with those keys, and `write(rows, values)` the reverse."""
        self._buffer, self.shape, self._keys = buffer, shape, keys
        self._read, self._write = read, write

    def __len__(self) -> int:
        return self.shape[0]

    def _rows(self, index: Any) -> tuple[Any, Any, Any, tuple[Any, ...]]:
        """The ids that an index names, their rows and values, and what it says of the rest."""
        parts = index if isinstance(index, tuple) else (index,)
        is_simple = not any(part is ... or part is None for part in parts[:2])
        parts, rest = (parts[:2], parts[2:]) if is_simple else ((), parts)
        steps, envs = self.shape[:2]
        grid = (np.arange(steps)[:, None] * envs, np.arange(envs))
        slots = np.asarray(sum(np.broadcast_to(axis, (steps, envs))[parts] for axis in grid))
        rest = (*[slice(None)] * slots.ndim * is_simple, *rest)
        last = int(self._buffer.cursor) - 1
        ids = np.maximum(last - (last - slots.reshape(-1)) % self._buffer.capacity, -1)
        rows, valid = self._buffer.get(ids, self._keys)
        ids[~valid] = -1
        return ids, rows, self._read(rows).reshape(slots.shape + self.shape[2:]), rest

    def __getitem__(self, index: Any) -> Any:
        _, _, values, rest = self._rows(index)
        found = values[rest]
        parts = index if isinstance(index, tuple) else (index,)
        if not isinstance(found, np.ndarray) or any(np.ndim(part) for part in parts):
            return found
        part = found.view(_Part)
        part._write_back = lambda: self.__setitem__(index, found)
        return part

    def __setitem__(self, index: Any, value: Any) -> None:
        ids, rows, values, rest = self._rows(index)
        values[rest] = value
        if values.reshape(len(ids), -1)[ids < 0].any() and (ids < 0).all():
            raise rbclient.NoSuchRow("Those steps are not in use. Write them with add().")
        self._buffer.update({"row_id": ids}, self._write(rows, values.reshape(len(ids), -1)))

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        return _applied(ufunc, method, inputs, options)

    def __getattr__(self, name: str) -> Any:
        """Any other of an array's attributes, such as `mean`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self[:], dtype)
