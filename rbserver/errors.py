"""The errors that rbserver and rbclient raise. Each also derives from the fitting built-in."""

import os
import sys

_FOLDER = os.path.dirname(__file__)


class ReplayError(Exception):
    """The base of every error raised here."""


class ArgumentError(ReplayError, ValueError):
    """An argument or a setting is invalid, or conflicts with the table. Nothing was changed."""


def needs_linux(what: str) -> ArgumentError:
    if os.path.isdir(os.path.join(_FOLDER, "table", "native")) and sys.platform == "linux":
        return ArgumentError(
            f"Python has imported rbserver's source in {_FOLDER!r}, where the kernels are not "
            "built. Run from another folder, or install it with `pip install --editable .`"
        )
    return ArgumentError(
        f"{what} needs Linux, and this build of rbserver has no kernels. Use "
        "ReplayBuffer(capacity, resident=True), which needs only torch, or install it on Linux."
    )


class SchemaError(ArgumentError):
    """Rows do not fit the table's schema. Nothing was written."""


class NoSuchTable(ArgumentError, LookupError):
    """The server has no table of that name."""


class NoSuchRow(ReplayError, IndexError):
    """A slot holds no whole row."""


class FormatError(ReplayError, ValueError):
    """A file or message is damaged, foreign, or from a newer release."""


class NewerFormat(FormatError):
    """A file is from a newer release. Internal: callers catch it as a FormatError."""


class StorageError(ReplayError, OSError):
    """The system cannot hold the table: no room, no permission, or another owner."""


class OutOfMemory(StorageError, MemoryError):
    """A call's own memory cannot be had. Internal: callers catch it as a StorageError."""


def out_of_memory() -> OutOfMemory:
    return OutOfMemory(
        "There is not enough memory for this call's rows. Ask for fewer at once, or raise the "
        "process's memory limit (ulimit -v)."
    )


class WaitTimeout(ReplayError, TimeoutError):
    """A wait reached its deadline. A write that raises this stored nothing."""


class Empty(WaitTimeout):
    """The table has no row that this handle can sample."""


class Finished(ReplayError, RuntimeError):
    """Somebody called `finish()`: the run is over."""


class Unreachable(ReplayError, ConnectionError, TimeoutError):
    """A server did not answer in time. A write that raises this may or may not be stored."""


class NotAllowed(ReplayError, PermissionError):
    """A server refused this client's key, or the key lacks a right."""


class Closed(ReplayError, RuntimeError):
    """The handle was closed, or its table no longer exists."""


class LeaseLost(ReplayError, RuntimeError):
    """A lease ended before its holder was done, and its rows go to another worker."""


def add_note(error: BaseException, note: str) -> None:
    """As the method of that name, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
