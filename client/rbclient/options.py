"""A handle's own options, checked before any table is made or reached."""

import copy
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, fields
from types import EllipsisType
from typing import Any, Final, TypeAlias, cast

from rbclient._rows import devices
from rbclient._rows.forms import OUTPUTS
from rbclient.samplers import Sampler, Uniform, own
from rbclient.windows.base import Window
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.header import Header
from rbserver.table.interface import Table
from rbserver.table.keeping import not_when_keeping
from rbserver.table.kernel_errors import not_for_queues
from rbserver.table.samplers.base import Picker
from rbserver.table.schema import Schema
from rbserver.values import as_path

# A literal, because dynamo would guard any other object in Python at each compiled call.
DEFAULT: Final = ...
Timeout: TypeAlias = float | EllipsisType | None

WAIT_S = 600.0  # Long enough for a learner to compile.
CONNECT_S = 60.0

# For each layout, whether a single step has an env axis, and whether `extend` has a step axis.
_AXES = {None: (False, True), "time": (False, True), "env": (True, False), "env_time": (True, True)}


@dataclass(frozen=True)
class Options:
    sampler: Sampler
    window: Window | None
    batch_size: int | None
    layout: str | None
    schema: Schema | None
    output: str | None
    seed: int | None
    timeout: float | EllipsisType
    key: str | None = None
    pipeline: bool = False
    names_sampler: bool = False
    device: Any = None
    prefetch: int = 0
    transform: Callable[[Any], Any] | None = None
    local: bool = False
    resident: bool = False

    @classmethod
    def checked(
        cls,
        *,
        sampler: object,
        window: object,
        batch_size: object,
        layout: Any,
        schema: object,
        output: Any,
        seed: object,
        timeout: object,
        device: object,
        prefetch: object,
        transform: Any,
        key: object = None,
        pipeline: Any = False,
        local: Any = False,
        resident: Any = False,
    ) -> "Options":
        if transform is not None and not callable(transform):
            raise ArgumentError(
                f"transform must be a function of a batch, not {values.show(transform)}."
            )
        if output == "numpy" and device is not None and str(device) != "cpu":
            raise ArgumentError(
                'NumPy arrays have no device. Leave out device=, or output="numpy".'
            )
        if output == "numpy" and resident:
            raise ArgumentError(
                'resident=True gives torch tensors. Leave out either it or output="numpy".'
            )
        if output is None and device is None and not resident and not _has_torch():
            output = "numpy"
        device = None if output == "numpy" else device
        devices.resolved(device)
        names_sampler = sampler is not None
        sampler = Uniform() if sampler is None else sampler
        if not isinstance(sampler, Picker) and not (
            isinstance(sampler, Sampler) and own.has_pick(sampler)
        ):
            raise ArgumentError(
                "sampler must be one such as Uniform() or Prioritized(), or a Sampler with a "
                f"pick() of its own, not {values.show(sampler)}."
            )
        if not isinstance(window, Window | None):
            raise ArgumentError(
                f"window must be one such as Slice(8) or NStep(3), not {values.show(window)}."
            )
        if not own.has_pick(sampler):
            own.refuse_hooks(sampler, "Name it pick(self, table, count, rng).")
        own.refuse_hooks(window, "Windows cannot be extended; use transform=, or rb.get().")
        values.choice("layout", layout, tuple(_AXES))
        values.choice("output", output, OUTPUTS)
        declared = None if schema is None else Schema.declared(schema)
        if declared and window:
            window.plan_for(declared)
        checked = cls(
            sampler=sampler,
            window=window,
            batch_size=None if batch_size is None else values.whole("batch_size", batch_size, 1),
            layout=layout,
            schema=declared,
            output=output,
            seed=None if seed is None else values.whole("seed", seed, -(2**63), 2**64 - 1),
            timeout=DEFAULT if timeout is DEFAULT else values.seconds(timeout),
            key=None if key is None else str(as_path("key", key)),
            pipeline=values.flag("pipeline", pipeline),
            names_sampler=names_sampler,
            device=device,
            prefetch=0 if prefetch is None else values.whole("prefetch", prefetch, 0, 1024),
            transform=transform,
            local=values.flag("local", local),
            resident=values.flag("resident", resident),
        )
        checked.picker().check_seed(checked.seed)
        checked.around.check_sampler(checked.picker())
        return checked

    def changed(self, changes: dict[str, Any], seed: int | None) -> "Options":
        """For another handle on the same connection, with that seed unless it is given one."""
        fixed = {"key": self.key, "pipeline": self.pipeline, "local": self.local}
        names = [own.name for own in fields(self) if own.name not in (*fixed, "names_sampler")]
        options = {name: getattr(self, name) for name in names}
        for name in changes.keys() - options.keys():
            raise ArgumentError(f"A view takes no {name}=. {values.suggest(name, options)}")
        own = copy.copy(self.sampler) if getattr(self.sampler, "has_beta", False) else self.sampler
        options |= {"schema": None, "sampler": own if self.names_sampler else None}
        keeps_seed = getattr(changes.get("sampler", self.sampler), "copies_draw_alike", False)
        return Options.checked(
            **{**options, "seed": self.seed if keeps_seed else seed, **changes}, **fixed
        )

    def picker(self, table: Table | None = None) -> Picker:
        """The sampler, as the kernels of that table run it."""
        sampler = self.sampler
        is_built_in = isinstance(sampler, Picker) and not own.has_pick(sampler)
        return cast(Picker, sampler) if is_built_in else own.OwnPicker(sampler, table)

    @property
    def around(self) -> Window:
        return self.window or Window()

    def check_kind(self, header: Header) -> None:
        if header.on_full and (self.names_sampler or self.window):
            raise not_for_queues("window" if self.window else "sampler")
        if header.keep and (self.window or self.picker().goes_by_age):
            raise not_when_keeping(header.keep, type(self.window or self.sampler).__name__)
        if header.on_full and self.prefetch:
            raise ArgumentError(
                "This table is a queue, and rows that were prefetched from it could be lost. Leave "
                "out prefetch."
            )

    def axes(self, batched: bool) -> tuple[bool, bool]:
        """Whether the leaves of `extend` (if `batched`) or `add` have an env and a step axis."""
        env, step = _AXES[self.layout]
        return env, step and batched


class FixedOption(ArgumentError, AttributeError):
    """Internal: callers catch it as either."""


def refuse_setting(owner: str, name: str, fixed: Container[str]) -> None:
    if name in fixed:
        raise FixedOption(
            f"{name} is fixed when a {owner} is made, so setting it would do nothing. Make another "
            f"with {name}=" + (", or pass it to sample()." if name == "batch_size" else ".")
        )


def branch_seed(seed: int, *branch: object) -> int:
    """A seed for a copy of a handle, unrelated to the original's but the same on every run."""
    digest = hashlib.blake2b(repr((seed, *branch)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None or importlib.util.find_spec("torch") is not None
