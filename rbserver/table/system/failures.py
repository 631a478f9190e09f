"""The system's errors, as ours."""

import contextlib
import errno
from collections.abc import Iterator

from rbserver.errors import ReplayError, StorageError, out_of_memory

_ADVICE = {
    errno.EACCES: "Check its owner and permissions.",
    errno.EMFILE: "Close some handles, or raise `ulimit -n`.",
    errno.ENOSPC: "Free some space, or choose another place.",
    errno.ENOMEM: "Lower the capacity, or raise `ulimit -v`.",
    errno.EEXIST: "A file is in the way; choose another path.",
}


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise out_of_memory() from None
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # Torch's way of saying it.
            raise
        raise out_of_memory() from None


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn the system's errors into ours. `action` completes "Cannot ..."."""
    try:
        with memory_explained():
            yield
    except ReplayError:
        raise
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the path.")
        raise StorageError(f"Cannot {action}: {error.strerror or error}. {advice}") from error
