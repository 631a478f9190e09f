"""The errors that rbserver and rbclient raise. Each also derives from the fitting built-in."""


class ReplayError(Exception):
    """The base of every error raised here."""


class ArgumentError(ReplayError, ValueError):
    """An argument or a setting is invalid, or conflicts with the table. Nothing was changed."""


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
