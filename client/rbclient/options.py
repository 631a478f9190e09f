"""A handle's own options, checked before any table is made or reached."""

import hashlib
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Final, TypeAlias

from rbclient import devices
from rbclient.forms import OUTPUTS
from rbclient.samplers import Prioritized, Sampler, Uniform, WithoutReplacement
from rbclient.windows import Hindsight, NStep, Slice, Window, plan
from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.header import Header
from rbserver.table.reasons import not_for_queues
from rbserver.table.schema import Schema
from rbserver.values import as_path

# A literal, because dynamo would guard any other object in Python at each compiled call.
DEFAULT: Final = ...
Timeout: TypeAlias = float | EllipsisType | None

WAIT_S = 600.0  # Long enough for a learner to compile.
CONNECT_S = 60.0

# For each layout, whether a single step has an env axis, and whether `extend` has a step axis.
_AXES = {None: (False, True), "time": (False, True), "env": (True, False), "env_time": (True, True)}
_HOOKS = re.compile(
    r"_*(sample|pick|draw|choose|select|read|gather|(get_)?ind(ex|ices))\w*|__(call|iter|next)__"
)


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
    ) -> "Options":
        if transform is not None and not callable(transform):
            raise ArgumentError(
                f"transform must be a function of a batch, not {values.show(transform)}."
            )
        if output == "numpy" and device is not None and str(device) != "cpu":
            raise ArgumentError(
                'NumPy arrays have no device. Leave out device=, or output="numpy".'
            )
        device = None if output == "numpy" else device
        devices.resolved(device)
        names_sampler = sampler is not None
        sampler = Uniform() if sampler is None else sampler
        if not isinstance(sampler, Sampler):
            raise ArgumentError(
                "sampler must be Uniform(), Prioritized() or WithoutReplacement(), "
                f"not {values.show(sampler)}."
            )
        if not isinstance(window, Window | None):
            raise ArgumentError(
                f"window must be a Slice, an NStep or a Hindsight, not {values.show(window)}."
            )
        _refuse_methods(sampler)
        _refuse_methods(window)
        values.choice("layout", layout, tuple(_AXES))
        values.choice("output", output, OUTPUTS)
        shuffled = isinstance(sampler, WithoutReplacement) and sampler.shuffle
        if is_ranked(sampler) and shuffled and seed is None:
            raise ArgumentError("Ranks must shuffle alike. Give each of them the same seed=.")
        declared = None if schema is None else Schema.declared(schema)
        if declared and window:
            plan(window, declared)
        return cls(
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
        )

    def check_kind(self, header: Header) -> None:
        if header.on_full and (self.names_sampler or self.window):
            raise not_for_queues("window" if self.window else "sampler")
        if header.on_full and self.prefetch:
            raise ArgumentError(
                "This table is a queue, and rows that were prefetched from it could be lost. Leave "
                "out prefetch."
            )

    def check_capacity(self, capacity: int) -> None:
        window = self.window
        if isinstance(window, Slice) and window.length > capacity and window.pad is None:
            raise ArgumentError(
                f"A slice of {window.length:,} steps cannot fit in a capacity of {capacity:,}. "
                "Shorten it, or give it a `pad`."
            )

    def axes(self, batched: bool) -> tuple[bool, bool]:
        """Whether the leaves of `extend` (if `batched`) or `add` have an env and a step axis."""
        env, step = _AXES[self.layout]
        return env, step and batched

    @property
    def window_shape(self) -> tuple[int, ...]:
        return (self.window.length,) if isinstance(self.window, Slice) else ()

    @property
    def info_keys(self) -> tuple[str, ...]:
        keys = ["index", "row_id"]
        if isinstance(self.sampler, Prioritized):
            keys.append("priority_weight")
        if isinstance(self.window, Slice):
            keys += ["mask", "anchor_id"]
        if isinstance(self.window, NStep):
            keys.append("discount")
        if isinstance(self.window, Hindsight):
            keys.append("hindsight")
        return tuple(keys)


def _refuse_methods(given: object) -> None:
    """The kernels do the sampling, so a subclass may add presets and helpers and no more."""
    for kind in type(given).__mro__:
        own = [n for n, v in vars(kind).items() if callable(v) and _HOOKS.fullmatch(n)]
        if own and not kind.__module__.startswith("rbclient."):
            raise ArgumentError(
                f"{kind.__name__}.{own[0]}() would never be called: samplers and windows cannot be "
                "extended. Use a built-in one, or pick slots yourself and read rb[slots]."
            )


class FixedOption(ArgumentError, AttributeError):
    """Internal: callers catch it as either."""


def refuse_setting(owner: str, name: str, fixed: Container[str]) -> None:
    if name in fixed:
        raise FixedOption(
            f"{name} is fixed when a {owner} is made, so setting it would do nothing. Make another "
            f"with {name}=" + (", or pass it to sample()." if name == "batch_size" else ".")
        )


def is_ranked(sampler: Sampler) -> bool:
    return isinstance(sampler, WithoutReplacement) and sampler.world_size > 1


def branch_seed(seed: int, *branch: object) -> int:
    """A seed for a copy of a handle, unrelated to the original's but the same on every run."""
    digest = hashlib.blake2b(repr((seed, *branch)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
