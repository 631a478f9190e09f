"""Tying a storage, writer or sampler to a table. It stays the object that the program made."""

import functools
import multiprocessing.context
from typing import Any, ClassVar

from rbclient.integrations.torchrl._errors import refusal
from rbclient.integrations.torchrl._table import Table

#: Each copy of a part needs its own, since TorchRL shares them between processes.
_COUNTS = ("_len_value", "_cursor_value", "_write_count_value")
#: A copy of a storage must neither use nor delete the files of the original.
_UNSHARED = {"scratch_dir": None, "_auto_cleanup": False, "shared_init": False}


class Tied:
    """Stands before one of TorchRL's classes, whose state the table then holds."""

    _table: Table
    _plain: ClassVar[Any]  # TorchRL's class.
    _cycles: ClassVar[tuple[str, ...]] = ()  # Attributes that lead back to this object.
    _loads_rows: ClassVar[bool] = False

    def _state(self, rows: bool) -> dict[str, Any]:
        """The attributes that TorchRL's class would have; without `rows`, those of an empty one."""
        raise NotImplementedError

    def _last_state(self, rows: bool, copy: bool) -> dict[str, Any]:
        """As `_state`, for this very object as it is untied."""
        return self._state(rows)

    def _settings(self) -> dict[str, Any]:
        """Those of a copy."""
        settings = {
            name: value
            for name, value in vars(self).items()
            if name != "_table" and not type(value).__module__.startswith("multiprocessing")
        }
        return settings | {name: own for name, own in _UNSHARED.items() if name in settings}

    def _twin(self, rows: bool = True) -> Any:
        """An object of TorchRL's class, in the same state."""
        return _made(self._plain, self._settings() | dict.fromkeys(self._cycles), self._state(rows))

    def _for_another_table(self) -> Any:
        """An empty one with its settings, for a second buffer that was given this object."""
        return self._twin(rows=False)

    def state_dict(self) -> Any:
        return self._twin().state_dict()

    def dumps(self, path: Any) -> None:
        self._twin().dumps(path)

    def _loading(self) -> Any:
        if self._table.shared:
            raise refusal("A shared table's parts cannot load one by one. Load the whole buffer.")
        return self._table.owner._outside(loading=self._loads_rows)

    def load_state_dict(self, state_dict: Any) -> None:
        with self._loading():
            self.load_state_dict(state_dict)

    def loads(self, path: Any) -> None:
        with self._loading():
            self.loads(path)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy, unless the table is served. The buffer ties a copy's parts again."""
        table, settings = self._table, self._settings() | {"_rng": None}
        state = {} if table.served else table.states.pop(id(self), None) or self._state(True)
        links = {name: settings.pop(name) for name in self._cycles if name in settings}
        if starting := multiprocessing.context.get_spawning_popen():
            # Tensors go as descriptors, which must stay open until the child has begun.
            vars(starting).setdefault("_rbclient_sent", []).append(state)
        mixin = type(self).__bases__[1] if table.served else None
        links |= {"_table": table} if mixin else {"_rng": None}
        return _made, (self._plain, settings, state, mixin), links


def _made(plain: Any, settings: dict[str, Any], state: dict[str, Any], mixin: Any = None) -> Any:
    part = object.__new__(plain)
    if hasattr(plain, "__setstate__"):
        part.__setstate__(dict(settings))
    else:
        vars(part).update(settings)
    _take(part, state)
    if mixin:
        part.__class__ = _tied_class(mixin, plain)
    return part


@functools.cache
def _tied_class(mixin: Any, plain: Any) -> Any:
    def set_links(part: Any, links: dict[str, Any]) -> None:
        vars(part).update(links)

    def new(_: Any, *args: Any, **options: Any) -> Any:
        return plain(*args, **options)

    members = {
        "_plain": plain,
        "__new__": new,
        "__module__": mixin.__module__,
        "__setstate__": set_links,
    }
    # An object's class can change only to one whose first base is laid out as it is.
    alike = type(plain)(plain.__name__, (plain,), {})
    return type(plain)(plain.__name__, (alike, *mixin.__mro__[:-1], plain), members)


def tie(part: Any, mixin: Any, table: Table) -> None:
    part.__class__ = _tied_class(mixin, plain_class(part))
    part._table = table


def untie(part: Any, state: dict[str, Any]) -> None:
    part.__class__ = part._plain
    for name in ("_table", *_COUNTS):
        vars(part).pop(name, None)
    _take(part, state)


def _take(part: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(part, name, value)
    if "_last_cursor" in state and hasattr(part, "_set_last_cursor"):
        part._set_last_cursor(state["_last_cursor"])


def plain_class(part: Any) -> Any:
    return part._plain if isinstance(part, Tied) else type(part)
