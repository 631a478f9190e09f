"""A buffer's indexing, where TorchRL's would write to a copy or read a whole table."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, unravel_key

from rbclient._torch.detect import untraced
from rbclient.integrations.torchrl import _mending
from rbclient.integrations.torchrl._errors import Unfit, also, as_ours
from rbclient.integrations.torchrl._moving import Moving
from rbclient.integrations.torchrl._storage import is_key
from rbclient.integrations.torchrl._tying import Tied
from rbclient.windows.keys import key_path
from rbserver.errors import NoSuchRow, SchemaError


class Indexing(Moving):
    def _lends_copies(self) -> bool:
        """Whether it is on a table whose rows TorchRL would not reach by writing what it read."""
        storage = self.storage
        return isinstance(storage, Tied) and not storage.lends_views()  # type: ignore[attr-defined]

    def _pair_of(self, index: Any) -> Any:
        """The index as a pair, if it is one of a table's [env, time]. TorchRL fails on one env."""
        storage = self.storage
        if not (isinstance(storage, Tied) and storage.ndim == self.dim_extend + 1 == 2):  # type: ignore[attr-defined]
            return None
        if isinstance(index, int | np.integer):
            return index, slice(None)
        return index if isinstance(index, tuple) and len(index) == 2 and not is_key(index) else None

    @untraced
    def __getitem__(self, index: Any) -> Any:
        with as_ours(), self._replay_lock:
            self._table.settle()
            if (pair := self._pair_of(index)) and self._lends_copies() and not len(self._transform):
                return self._storage.copies(pair, envs_first=True)
            return super().__getitem__(pair or index)

    @untraced
    def __setitem__(self, index: Any, value: Any) -> None:
        storage, pair = self.storage, self._pair_of(index)
        with as_ours(), self._replay_lock:
            if is_key(index) and isinstance(storage, Tied):
                self._set_key(index, value)
            elif pair and (self._lends_copies() or len(self._transform)):
                value = self._transform.inv(value) if len(self._transform) else value
                storage._table.update(storage._table.slots_at(pair, envs_first=True), value)
                self._storage._bump_mutation_revision()
            else:
                super().__setitem__(pair or index, value)

    def _set_key(self, key: Any, value: Any) -> None:
        """TorchRL's reaches the storage only when that is full."""
        table, path = self._storage._table, key_path(unravel_key(key))
        table.settle()
        is_new = table.schema and path not in table.schema.by_prefix and path != ("index",)
        if is_new and table.can_view() and table.needs.schema is None:
            lead = table.slots_at(..., envs_first=True).shape
            try:
                _mending.add_columns(table, TensorDict({path: value}, lead)[(0,) * len(lead)])
            except Unfit:
                self._storage[:][key] = value
                return
        self._update(..., {path: value}, self.dim_extend > 0)

    def _update(self, index: Any, fields: dict[Any, Any], envs_first: bool = False) -> None:
        """`fields` are by path. A number or a tensor goes to every row that it broadcasts to."""
        table, tree = self._storage._table, dict[Any, Any]()
        slots = table.slots_at(index, envs_first)
        for path, value in fields.items():
            field = table.schema and table.schema.by_path.get(path)
            if field and isinstance(value, torch.Tensor | int | float):
                value = torch.as_tensor(value).expand(*slots.shape, *field.shape)
            node = tree
            for part in path[:-1]:
                node = node.setdefault(part, {})
            node[path[-1]] = value
        if table.marks:
            tree.pop("index", None)
        try:
            table.update(slots, tree)
        except (SchemaError, NoSuchRow) as error:
            raise also(error) from None
        self._storage._bump_mutation_revision()

    @untraced
    def set_at_(self, key: Any, value: Any, index: Any) -> Any:
        if not self._lends_copies():
            return super().set_at_(key, value, index)
        self._update(index, {key_path(unravel_key(key)): value})
        return self

    def set_(self, key: Any, value: Any) -> Any:
        if not self._lends_copies():
            return super().set_(key, value)
        return self.set_at_(key, value, ...)

    @untraced
    def update_(
        self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None
    ) -> Any:
        if not self._lends_copies():
            return super().update_(input_dict_or_td, clone, keys_to_update=keys_to_update)
        given = TensorDict(input_dict_or_td)
        given = given if keys_to_update is None else given.select(*keys_to_update, strict=False)
        self._update(..., {key_path(key): value for key, value in given.items(True, True)})
        return self
