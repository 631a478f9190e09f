"""The error to raise for each reason that a kernel gives for doing nothing."""

from collections.abc import Iterable

from rbserver.errors import (
    ArgumentError,
    Empty,
    Finished,
    LeaseLost,
    NoSuchRow,
    ReplayError,
    Unreachable,
    WaitTimeout,
)
from rbserver.table import _native
from rbserver.table.header import Header
from rbserver.table.schema import Path, label


def bad_priority() -> ArgumentError:
    return ArgumentError(
        "Priorities must be finite and at least 0, and (priority + eps) ** alpha must fit a "
        "float32. Nothing was changed; look for NaN, inf or a missing abs()."
    )


def no_mass() -> Empty:
    return Empty(
        "Every row that could be drawn has priority 0. Give some a positive priority, or "
        "use an eps above 0."
    )


def not_for_queues(what: str) -> ArgumentError:
    return ArgumentError(
        f"This table is a queue, which hands each row out once, in order, so it takes no {what}. "
        "Take rows with sample(), or with take() if it has tasks, or use a replay table."
    )


def has_tasks() -> ArgumentError:
    return ArgumentError("This queue has tasks, so its rows are leased. Use take(task=...).")


def lease_lost() -> LeaseLost:
    return LeaseLost(
        "This lease has ended: its deadline passed, its connection was lost, a peer ended it, or "
        "the queue was cleared. Unless it was finished, nothing of it was kept, and any rows go to "
        "another worker. If the work takes this long, raise deadline=."
    )


def other_world(task: str, theirs: int, ours: int) -> ArgumentError:
    return ArgumentError(
        f"The task {task!r} has a batch under way for a world_size of {theirs}, not {ours}. Give "
        "every rank the same."
    )


def _too_large(header: Header) -> ArgumentError:
    return ArgumentError(
        f"The batch has more rows than the queue's capacity of {header.capacity:,}, so it "
        "could never pass. Split it, or raise the capacity; one whole rollout is one add()."
    )


def refusal(status: int, header: Header) -> ReplayError | None:
    """The error for a status that waiting will not change."""
    match status:
        case _native.TOO_LARGE:
            return _too_large(header)
        case _native.HEAP_TOO_SMALL:
            return ArgumentError(
                "The batch's values take more than the queue's whole heap, so it could never pass. "
                "Split it, or raise mean= or the capacity."
            )
        case _native.LEASE_LOST:
            return lease_lost()
        case _native.FILLED_BEFORE:
            return ArgumentError(
                "Another task fills one of these fields, and a late field is written once. "
                "Fill each from one task."
            )
        case _native.FINISHED:
            return Finished(
                "The run is over: finish() was called on this table. Exit, or call clear() to "
                "begin another."
            )
        case _native.UNLINKED:
            return ArgumentError(
                "A window needs to know which rows follow which, but this table holds rows that "
                'were written with no layout. Give every writer layout="time", "env" or '
                '"env_time", and clear() the table.'
            )
        case _native.NO_MASS:
            return no_mass()
        case _native.BAD_PRIORITY:
            return bad_priority()
        case _native.BAD_STREAMS:
            return ArgumentError(
                "This write's envs cannot be matched to streams: `streams` repeats an id, or the "
                "number of envs differs from the last write's. Name each env once with "
                "streams=ids, or call new_stream() first."
            )
        case _native.NO_SUCH_ROW:
            return NoSuchRow(
                "An update is for a slot or row id that this table has never filled. Nothing was "
                "changed; pass the info that sample() returned. With bare slots, leave out padding."
            )
    return None


def check_update(header: Header, paths: Iterable[Path]) -> None:
    if header.on_full:
        raise not_for_queues("update()")
    for path in paths:
        if any(path in camera.keys for camera in header.frames):
            raise ArgumentError(
                f"Other rows share the frames of {label(path)}, so update() cannot rewrite it. "
                "Update other fields, or leave it out of frames=."
            )


def check_batch(header: Header, rows: int) -> None:
    if header.on_full == "wait" and rows > header.capacity:
        raise _too_large(header)


def timeout(
    status: int,
    writing: bool,
    header: Header,
    kernel: _native.Kernel,
    reader: _native.Reader | None,
    waited: float,
) -> WaitTimeout:
    """The error for a wait that ended with `status`."""
    after = f" after {waited:g} s" if waited else ""
    length = kernel.length()
    if header.tasks and writing and status in (_native.FULL, _native.HEAP_FULL):
        figures = zip(header.tasks, kernel.task_figures(), strict=False)
        backlogs = ", ".join(f"{name!r} has {own[0] + own[1]:,}" for name, own in figures)
        part, more = ("", "the capacity") if status == _native.FULL else ("'s heap", "mean=")
        return WaitTimeout(
            f"The queue{part} has no room for this write{after}: it holds {length:,} rows of "
            f"{header.capacity:,}, of which {backlogs} to do. Check that each task is taken. If "
            f"they are incomplete groups or stale, remove(where=...) them; or raise {more}."
        )
    if status == _native.FULL:
        return WaitTimeout(
            f"The queue has no room for this write{after}: it holds {length:,} rows of "
            f"{header.capacity:,}. Check that a learner is taking them, or give it "
            'on_full = "drop_oldest".'
        )
    if status == _native.HEAP_FULL:
        return WaitTimeout(
            f"The queue's heap has no room for this write{after}, though it holds only {length:,} "
            f"rows of {header.capacity:,}. Check that a learner is taking them, in batches no "
            "larger than that; or raise mean=. A removed row keeps its room until those before it "
            "are taken."
        )
    if header.on_full and not writing:
        return Empty(
            f"The queue holds {length:,} rows{after}, too few for this batch. Check that a "
            "collector is writing."
        )
    if status == _native.HELD_BACK:
        ratio, balance = kernel.samples_per_insert, kernel.balance
        limit = f"samples_per_insert={ratio:g}, tolerance={kernel.tolerance:g}"
        if writing:
            return WaitTimeout(
                f"The write is still held back{after}: the learners are behind by {balance:,.0f} "
                f"samples ({limit}). Check that a learner is sampling, or pre-fill inside "
                "`with rb.unthrottled():`."
            )
        return WaitTimeout(
            f"The sample is still held back{after}: the collectors are behind by "
            f"{-balance / (ratio or 1):,.1f} rows ({limit}). Check that a collector is writing."
        )
    if status == _native.TOO_FEW and kernel.min_size > 1:
        return Empty(
            f"The table holds {length:,} rows{after} and min_size is {kernel.min_size:,}: the "
            f"collectors are behind by {kernel.min_size - length:,} rows. Check that they run."
        )
    if status == _native.TOO_FEW:
        return Empty(f"The table is empty{after}. Write some rows before sampling.")
    if status == _native.STARVED and reader is not None:
        return Empty(f"None of the table's {length:,} rows can be drawn{after}{_shortfall(reader)}")
    return WaitTimeout(
        f"Writers still hold every slot that this call needs{after}. Resume or end any that are "
        "stopped, or raise the capacity."
    )


def _shortfall(reader: _native.Reader) -> str:
    why = reader.plan.window.why_empty(reader.longest_run) or reader.plan.sampler.why_empty()
    return f": {why}" if why else ". Write more rows."


def no_shard(timeout: float) -> Unreachable:
    return Unreachable(
        f"No shard can be reached after {timeout:g} s. Check that their servers run."
    )


def lost_shard(number: int) -> Unreachable:
    return Unreachable(f"Shard {number} is lost. Read its slots once it is back.")
