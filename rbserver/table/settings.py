"""What a table is created with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table.frames import Frames, checked_frames, plan_storage
from rbserver.table.keeping import Keep, checked_keep, not_when_keeping
from rbserver.table.schema import Schema

MAX_CAPACITY = 2**40 - 1
DEFAULT_ALPHA = 0.6
DEFAULT_EPS = 1e-8
MAX_ALPHA = 16.0

ON_FULL = ("wait", "drop_oldest")

_REPLAY_KEYS = ("min_size", "samples_per_insert", "tolerance", "alpha", "eps")
KEYS = ("capacity", "kind", "on_full", *_REPLAY_KEYS, "keep", "frames", "schema")


class Priorities(NamedTuple):
    """A row's mass is (priority + eps) ** alpha."""

    alpha: float
    eps: float

    @classmethod
    def checked(cls, alpha: object, eps: object) -> "Priorities":
        return cls(
            DEFAULT_ALPHA if alpha is None else values.real("alpha", alpha, MAX_ALPHA),
            DEFAULT_EPS if eps is None else values.real("eps", eps, 1.0),
        )


@dataclass(frozen=True)
class Settings:
    capacity: int
    priorities: Priorities | None = None
    schema: Schema | None = None
    min_size: int = 1
    samples_per_insert: float = 0.0  # 0 turns the limiter off.
    tolerance: float = 0.0
    on_full: str | None = None  # None unless it is a queue.
    frames: tuple[Frames, ...] = ()
    keep: Keep | None = None

    @classmethod
    def checked(cls, given: Mapping[str, object]) -> "Settings":
        """From some of KEYS, as people write them. The schema is a tree of Fields."""
        if given.get("capacity") is None:
            raise ArgumentError("capacity is missing. Say how many rows the table holds.")
        capacity = values.size("capacity", given["capacity"], 1, MAX_CAPACITY)
        on_full = _on_full(given)
        min_size = max(values.size("min_size", given.get("min_size", 1)), 1)
        if min_size > capacity:
            raise ArgumentError(
                f"min_size ({min_size:,}) is above capacity ({capacity:,}), so nothing could ever "
                "be sampled. Lower min_size."
            )
        for key, needs in (("tolerance", "samples_per_insert"), ("eps", "alpha")):
            if key in given and needs not in given:
                raise ArgumentError(f"{key} does nothing without {needs}. Set both or neither.")

        ratio = tolerance = 0.0
        if "samples_per_insert" in given:
            ratio = values.real("samples_per_insert", given["samples_per_insert"], 1e9)
            if ratio == 0:
                raise ArgumentError("samples_per_insert must be above 0. Omit it for no limit.")
            tolerance = _tolerance(given.get("tolerance", ratio * min_size / 10))
        priorities = None
        if "alpha" in given:
            priorities = Priorities.checked(given["alpha"], given.get("eps"))
        schema = None if given.get("schema") is None else Schema.declared(given["schema"])
        frames = checked_frames(given.get("frames", ()))
        if frames and on_full:
            raise ArgumentError(
                "A queue keeps its rows too briefly to share frames. Leave frames out."
            )
        if (keep := checked_keep(given.get("keep"))) and (frames or on_full):
            raise not_when_keeping(keep, "frames" if frames else 'kind="queue"')
        if schema:
            plan_storage(frames, schema, capacity)
        if schema and keep:
            keep.score_in(schema)
        return cls(capacity, priorities, schema, min_size, ratio, tolerance, on_full, frames, keep)


def _on_full(given: Mapping[str, object]) -> str | None:
    kind = given.get("kind", "replay")
    values.choice("kind", kind, ("replay", "queue"))
    if kind == "replay":
        if "on_full" in given:
            raise ArgumentError('on_full is for queues. Add kind = "queue", or leave it out.')
        return None
    for key in _REPLAY_KEYS:
        if key in given:
            raise ArgumentError(
                f"A queue hands each row out once, in order, so {key} does nothing. Leave it out."
            )
    values.choice("on_full", given.get("on_full", "wait"), ON_FULL)
    return str(given.get("on_full", "wait"))


def _tolerance(value: object) -> float:
    if isinstance(value, str) and value.strip()[-1:].isalpha():
        return float(values.size("tolerance", value))
    return values.real("tolerance", value)
