"""Errors that a program can catch as ours, and as the type that TorchRL raises in their place."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from rbserver.errors import ArgumentError, NoSuchRow, ReplayError

_REFUSALS = (RuntimeError, NotImplementedError, ValueError, TypeError, IndexError, AttributeError)


class Unfit(Exception):
    """Rows that TorchRL can hold and a table cannot. It never reaches the caller."""


@functools.cache
def _both(ours: Any, theirs: Any) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _made, (ours, theirs, *error.args)

    bases = (ours,) if issubclass(ours, theirs) else (ours, theirs)
    return type(ours.__name__, bases, {"__module__": ours.__module__, "__reduce__": reduce})


def _made(ours: Any, theirs: Any, *args: object) -> Exception:
    return _both(ours, theirs)(*args)


def also(error: ReplayError, theirs: type[Exception] = RuntimeError) -> Exception:
    return error if isinstance(error, theirs) else _made(type(error), theirs, *error.args)


def refusal(message: str) -> Exception:
    return also(ArgumentError(message))


@contextlib.contextmanager
def as_ours(kind: type[ReplayError] = ArgumentError, more: str = "") -> Iterator[None]:
    """Around TorchRL's own code. `more` follows its message."""
    try:
        yield
    except Exception as error:
        if type(error) not in _REFUSALS:
            raise
        ours = NoSuchRow if type(error) is IndexError and kind is ArgumentError else kind
        raise _made(ours, type(error), f"{error} {more}".strip()).with_traceback(
            error.__traceback__
        ) from error.__cause__
