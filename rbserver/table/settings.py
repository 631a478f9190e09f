"""What a table is created with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rbserver import values
from rbserver.errors import ArgumentError
from rbserver.table import _native
from rbserver.table.frames import Frames, checked_frames
from rbserver.table.keeping import Keep, checked_keep, not_when_keeping
from rbserver.table.schema import Schema
from rbserver.table.storage import plan_storage

MAX_CAPACITY = 2**40 - 1
DEFAULT_ALPHA = 0.6
DEFAULT_EPS = 1e-8
MAX_ALPHA = 16.0
DEFAULT_ATTEMPTS, MAX_ATTEMPTS = 3, 15

ON_FULL = ("wait", "drop_oldest")

_REPLAY_KEYS = ("min_size", "samples_per_insert", "tolerance", "alpha", "eps")
KEYS = (
    "capacity",
    "kind",
    "on_full",
    "tasks",
    "attempts",
    *_REPLAY_KEYS,
    "keep",
    "frames",
    "reserve",
    "schema",
)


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
    lazy: bool = False  # Whether it takes its memory as it fills.
    tasks: tuple[str, ...] = ()
    attempts: int = DEFAULT_ATTEMPTS

    @classmethod
    def checked(cls, given: Mapping[str, object]) -> "Settings":
        """From some of KEYS, as people write them. The schema is a tree of Fields."""
        if given.get("capacity") is None:
            raise ArgumentError("capacity is missing. Say how many rows the table holds.")
        capacity = values.size("capacity", given["capacity"], 1, MAX_CAPACITY)
        on_full, tasks = _on_full(given), checked_tasks(given.get("tasks", ()))
        attempts = values.size("attempts", given.get("attempts", DEFAULT_ATTEMPTS), 1, MAX_ATTEMPTS)
        if "tasks" in given and not (tasks and on_full == "wait"):
            raise ArgumentError(
                "tasks are for a queue whose writers wait. Leave out kind and on_full."
                if tasks
                else 'tasks is empty. Name one, as in ["train"], or leave it out.'
            )
        min_size = max(values.size("min_size", given.get("min_size", 1)), 1)
        if min_size > capacity:
            raise ArgumentError(
                f"min_size ({min_size:,}) is above capacity ({capacity:,}), so nothing could ever "
                "be sampled. Lower min_size."
            )
        for key, needs in (
            ("tolerance", "samples_per_insert"),
            ("eps", "alpha"),
            ("attempts", "tasks"),
        ):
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
        values.choice("reserve", given.get("reserve", "full"), ("full", "lazy"))
        if (lazy := given.get("reserve") == "lazy") and (keep or on_full):
            raise ArgumentError(
                f"{'A queue' if on_full else 'A table with keep='} soon uses all of its slots, so "
                'reserve="lazy" would save nothing. Leave it out.'
            )
        if schema:
            plan_storage(frames, schema, capacity, bool(tasks))
        if schema and keep:
            keep.score_in(schema)
        return cls(
            capacity,
            priorities,
            schema,
            min_size,
            ratio,
            tolerance,
            on_full,
            frames,
            keep,
            lazy,
            tasks,
            attempts,
        )


def checked_tasks(given: object) -> tuple[str, ...]:
    """From a list of names, or a flag's "score,train"."""
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not isinstance(names, list | tuple):
        raise ArgumentError(
            f'tasks must be a list such as ["score", "train"], not {values.show(given)}.'
        )
    tasks = tuple(values.file_name("a task's name", name) for name in names)
    if len(set(tasks)) < len(tasks) or len(tasks) > _native.MAX_TASKS:
        raise ArgumentError(
            f"A queue has up to {_native.MAX_TASKS} tasks, each named once, unlike "
            f"{values.show(given)}."
        )
    return tasks


def _on_full(given: Mapping[str, object]) -> str | None:
    kind = given.get("kind", "queue" if "tasks" in given else "replay")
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
