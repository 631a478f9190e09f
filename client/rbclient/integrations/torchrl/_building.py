"""Making a buffer, changing its parts, and sharing or copying it."""

import inspect
import os
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torchrl.data import replay_buffers as theirs
from typing_extensions import Self

import rbclient
from rbclient.integrations.torchrl import _fitting
from rbclient.integrations.torchrl._checkpoints import Checkpointing
from rbclient.integrations.torchrl._draws import random_number
from rbclient.integrations.torchrl._errors import also, as_ours, refusal
from rbclient.integrations.torchrl._housing import Housing, keeps_rows
from rbclient.integrations.torchrl._table import Table
from rbclient.integrations.torchrl._tying import Tied
from rbserver import values
from rbserver.errors import ArgumentError

#: Any buffer takes these values, though only some of TorchRL's take the option.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "sampler": (None,),
    "compilable": (None, False, True),
    "sample_unit": (None,),
    "consume_after_n_samples": (None,),
    "transform_factory": (None,),
    "delayed_init": (None, False),
    "service_backend": ("direct",),
    "service_backend_options": (None, {}),
    "transport": ("auto", "direct"),
    "transport_options": (None,),
    "sampler_device": (None, "cpu"),
    "sync": (True,),
    "dtype": (torch.float32, torch.float64),
}


def _options_of(kind: type) -> set[str]:
    """Those that the constructor of TorchRL's class takes."""
    names: set[str] = set()
    for base in kind.__mro__:
        if base.__module__.startswith("torchrl.") and "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            names |= set(parameters)
            if all(own.kind is not own.VAR_KEYWORD for own in parameters.values()):
                break
    return names


class Building(Checkpointing):
    shared: bool
    _batch_size: int | None
    _is_built = False

    def __init__(
        self,
        *,
        address: str | os.PathLike[str] | None = None,
        table: str | None = None,
        key: str | os.PathLike[str] | None = None,
        envs: int | None = None,
        schema: Any = None,
        **options: Any,
    ) -> None:
        if address is None and (table or key):
            raise ArgumentError("table and key do nothing without address. Give one.")
        served = None if address is None else {"address": address, "table": table, "key": key}
        envs = None if envs is None else values.whole("envs", envs, 1)
        self._table = Table(self, Housing(served), envs)
        self._declared, self._names_storage = schema, options.get("storage") is not None
        if served and not self._names_storage:
            options["storage"] = theirs.LazyTensorStorage(1)
        shared, later = options.pop("shared", False), self._fit_options(options)
        batch_size = options.get("batch_size")
        if batch_size is not None:
            options["batch_size"] = batch_size = values.whole("batch_size", batch_size, 1)
        elif getattr(options.get("sampler"), "drop_last", False):
            options["batch_size"] = 1  # TorchRL would insist on one here, and not in `sample`.
        with as_ours():
            super().__init__(**options)
        self._batch_size, self.shared, self._is_built = batch_size, shared, True
        for name, value in later.items():
            self._set_part(name, value)
        if getattr(self, "_initialized", True):
            self._start_table()

    def _fit_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Leaves in `options` what TorchRL's class takes, and returns what is to be set after."""
        storage, takes = options.get("storage"), _options_of(type(self))
        for name in ("storage", "sampler", "writer"):
            part = options.get(name)
            is_another = isinstance(part, Tied) and part._table is not getattr(
                storage, "_table", None
            )
            if is_another or (isinstance(part, Tied) and self._table.served):
                options[name] = part._for_another_table()  # type: ignore[union-attr]
        if callable(storage) and not isinstance(storage, theirs.Storage) and "alpha" in options:
            options["storage"] = storage = storage()
        if options.get("checkpointer") is None and isinstance(storage, theirs.Storage):
            options["checkpointer"] = storage.checkpointer  # TorchRL would reset it.
        if options.get("batch_size") is None:
            options.pop("prefetch", None)
        for name in options.keys() & _DEFAULTS.keys() - takes:
            if options[name] in _DEFAULTS[name]:
                del options[name]
        later = options.keys() & {"generator", "checkpointer", "writer"} - takes
        return {name: part for name in later if (part := options.pop(name)) is not None}

    def _set_part(self, name: str, part: Any) -> None:
        if name == "generator":
            self.set_rng(part)
        elif name == "writer":
            super().set_writer(self._maybe_make_writer(part))
        elif getattr(self, "_initialized", True):
            self._storage.checkpointer = part
        else:
            self._init_checkpointer = part

    def _init(self) -> None:
        """With delayed_init, TorchRL makes the parts on the first call."""
        was_done = self._initialized
        super()._init()
        if self._is_built and not was_done:
            self._start_table()

    def _start_table(self, moved_here: bool = False) -> None:
        table, storage = self._table, self._storage
        table.housing.take_settings(storage)
        table.seed = self._table_seed()
        size = storage.max_size
        if table.served and len(storage):
            raise refusal("A served table has its own rows. Give an empty storage, and extend().")
        self._join(moved_here)
        spare = storage.max_size - size
        if table.served and self._names_storage and (spare < 0 or (spare and storage.ndim == 1)):
            raise refusal(
                f"The storage has max_size={size:,}, but the served table holds "
                f"{storage.max_size:,} rows. Make them agree, or leave out storage=."
            )
        if self._declared is not None and not table.is_open:
            raise refusal(f"schema= is for a table, and this buffer has none: {self._reason}.")
        if self.shared or table.served:
            self.share()
        elif getattr(storage, "shared_init", False):
            self._share_rows()

    def _table_seed(self) -> int:
        """For the calls of `buffer`. Taking it must not change what torch draws next."""
        generator = self._rng or torch.default_generator
        device = getattr(self._storage, "device", None)
        if device not in (None, "auto") and keeps_rows(torch.device(device)):
            return random_number(generator)  # There it decides every draw.
        return random_number(torch.Generator(generator.device).set_state(generator.get_state()))

    @property
    def accelerated(self) -> _fitting.Acceleration:
        """Whether calls take the fast path. If not, its `reason` says why."""
        len(self)
        return _fitting.Acceleration(None if self._fast else self._reason)

    @property
    def buffer(self) -> rbclient.ReplayBuffer:
        """The rbclient buffer underneath. `share()` replaces it, as does a change of its fields."""
        if "buffer" in self.__dict__:
            return self.__dict__["buffer"]  # type: ignore[no-any-return]
        if not isinstance(storage := self.storage, Tied):
            raise also(
                ArgumentError(f"TorchRL's own storage holds these rows, because {self._reason}."),
                AttributeError,
            )
        storage._table.is_asked_for = True
        return storage._table.buffer

    @buffer.setter
    def buffer(self, own: Any) -> None:
        """A subclass may have a use of its own for the name."""
        self.__dict__["buffer"] = own

    def __setattr__(self, name: str, value: Any) -> None:
        """Programs replace TorchRL's parts by assigning to them."""
        is_part = name in ("_storage", "_sampler", "_writer") and name in self.__dict__
        if is_part and self._is_built and self._table.is_open and not self._table.is_changing:
            if name == "_storage":
                self._leave("it was given another storage")
            else:
                with self._outside():
                    self.__dict__[name] = value
        super().__setattr__(name, value)
        if name == "_collate_fn" and self._fast:
            self._collates = _fitting.own_collate(self) is not None

    def set_sampler(self, sampler: Any) -> Any:
        return self._replace("sampler", sampler)

    def set_writer(self, writer: Any) -> Any:
        return self._replace("writer", writer)

    def _replace(self, name: str, part: Any) -> Any:
        before, put = getattr(self, name), getattr(super(), f"set_{name}")
        with self._outside():
            put(part)
            if self._table.shared and (why := _fitting.why_unshared(self)):
                raise refusal(f"A shared table cannot have this {name}: {why}. Keep the other.")
        return before

    def _share_rows(self) -> None:
        storage = self._storage
        if not isinstance(storage, Tied) or storage._table.served:
            return
        owner, table = storage._table.owner, storage._table
        why = _fitting.why_unshared(self) if owner is self else "another buffer shares its storage"
        if why or table.buffer._handle.resident or table.is_programs:
            owner._leave(why or "it shares tensors that are on a device, or are the program's")
            return
        with self._replay_lock:
            table.serve()

    def share(self, shared: bool = True) -> Self:
        """Move the rows to a server of this buffer's own, so that other processes can have it.

        If its parts need TorchRL's own code, it is shared in TorchRL's way instead.
        """
        if shared and self._is_built:
            self.storage  # noqa: B018
            if share_transforms := getattr(self, "_share_replay_buffer_transform", None):
                share_transforms()
            self._share_rows()
        if self._is_built and self._table.served:
            self.shared = True  # TorchRL's locks would strand the others if their holder died.
        else:
            super().share(shared)
        return self

    def __getstate__(self) -> dict[str, Any]:
        with self._at_rest():
            return self._pickled_state()

    def _pickled_state(self) -> dict[str, Any]:
        storage, table = self.storage, self._table
        table.settle()
        if get_spawning_popen() and isinstance(storage, theirs.LazyMemmapStorage):
            self._share_rows()  # As TorchRL's files are.
        if not table.served:  # The parts are pickled later, when other threads may have written.
            parts = [own for own in (storage, self._sampler, self._writer) if isinstance(own, Tied)]
            with table.one_moment():
                table.states = {id(own): own._state(True) for own in parts if own._table is table}
        view = object.__new__(type(self))
        view.__dict__.update(vars(self), shared=self.shared and not table.served, _fast=None)
        state: dict[str, Any] = super(Building, view).__getstate__()
        position = self._pass_position()
        own = table if table.served else None
        return state | {
            "_table": own,
            "_rbclient": (self.shared, table.is_open, table.envs, position),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared, was_on_table, envs, position = state.pop("_rbclient")
        super().__setstate__(state)
        self.shared = shared
        if state["_table"] is not None:
            self._use_table()
            return
        self._table, self._writes_fast = Table(self, Housing(None), envs), False
        is_whole = "_attached_entities_list" in vars(self._storage) and "_storage" in vars(
            self._writer
        )
        if was_on_table and is_whole:
            self._start_table(moved_here=True)
            self._resume_pass(position)
        elif was_on_table:
            self._reason = "it was copied by way of one of its parts"
