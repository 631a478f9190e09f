"""One process's hold on a table: joining it, mapping its rows, waiting on it, and letting go."""

import atexit
import functools
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from rbserver.errors import Closed, ReplayError, WaitTimeout
from rbserver.table import _native, kernel_errors, meters, patience, system
from rbserver.table.header import STOPPING, Header
from rbserver.table.owner import Owner
from rbserver.table.schema import Schema
from rbserver.table.stores import MemoryStore, Store, grow, map_rows, new_kernel

T = TypeVar("T")

_RECHECK_S = 0.1  # Whoever should wake a sleeper may die first.
READ_PATIENCE_S = 0.5
AT_ONCE = -1.0  # A timeout that does not even wait for a writer to let go of a slot.

CLOSED = "This handle is closed. Make a new one."
GONE = "The table no longer exists: its server stopped, or it was replaced. Connect again."
FORKED = (
    "A single-process ReplayBuffer cannot be used after fork. To share a table, start a server "
    "with rbserver.start() and use connect(server.address)."
)


_open: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


@atexit.register
def _close_open() -> None:
    """A table in a file is trusted after a restart only if it was closed."""
    for table in list(_open):
        table.close()


class Attachment:
    def __init__(self, store: Store, served: bool, owner: Owner | None, name: str | None) -> None:
        self.header = store.header
        self._store = store
        self.outlives_fork = served  # A child's private memory is a copy, and its files are shared.
        self._owner = owner
        self._schema: Schema | None = None
        self._why_closed = GONE
        self._name = name
        self._notices = patience.Notice(), patience.Notice()  # For reads, and for writes.
        self._seed = secrets.randbits(64)  # Of a reservoir's choices.
        self._joining = threading.Lock()
        self._kernel = new_kernel(store)
        system.watch_forks(self)
        self._check()
        _open.add(self)

    def __del__(self) -> None:
        try:
            self.close()
        except Exception:  # The interpreter may be half gone.
            return

    def after_fork(self) -> None:
        self._joining = threading.Lock()
        if self.outlives_fork:
            self._kernel.joined = False
        else:
            self.detach(FORKED)

    def detach(self, why: str = CLOSED) -> None:
        """Drop the mappings and the client number, as soon as calls in flight have ended."""
        if self._kernel.left:
            return
        self._why_closed = why
        self._kernel.left = True
        self._kernel.wake_everyone()
        self._store = MemoryStore(Header(1, None))
        nothing = new_kernel(self._store)
        nothing.left = True
        self._kernel = nothing

    @property
    def detached(self) -> bool:
        return self._kernel.left

    def _check(self) -> None:
        """Raise if the table is closed, and take a client number if this process has none."""
        if self._kernel.status() == _native.FORKED:
            with self._joining:
                if self._kernel.status() == _native.FORKED:
                    store, member = self._store, self._store.join()
                    name = self._name or meters.process_name()
                    meters.sign_in(store.header_memory, member.number, name)
                    self._kernel.join(*member)
        if self._kernel.status():
            self.detach(GONE)
            raise Closed(self._why_closed)

    def _persist(
        self,
        attempt: Callable[[], T | int],
        timeout: float,
        writing: bool = False,
        reader: _native.Reader | None = None,
        explain: Callable[[float], WaitTimeout] | None = None,
    ) -> T | None:
        """Repeat a kernel call until it succeeds, declines (None), or cannot succeed in time."""
        first = time.monotonic()
        deadline = first + timeout
        while True:
            self._check()
            ticket = self._kernel.arm(writing)
            began = time.monotonic()
            status = attempt()
            if not isinstance(status, int):
                return status
            if status in (0, _native.MISMATCH):
                return None
            if status in (_native.CLOSED, _native.FORKED):
                continue
            if status == _native.UNBACKED:
                grow(self._kernel, self._store)
                continue
            if self._kernel.finished == STOPPING:
                raise Closed("The table's server is stopping. Connect again once it is back.")
            error = kernel_errors.refusal(status, self.header)
            if error is None and self._kernel.finished and status != _native.CONTENDED:
                error = kernel_errors.refusal(_native.FINISHED, self.header)
            if error:
                raise error
            now = time.monotonic()
            if status == _native.CONTENDED and not writing and timeout != AT_ONCE:
                # Rows exist, and a running writer lets go of them within moments.
                deadline += max(READ_PATIENCE_S - timeout, 0)
                timeout = max(timeout, READ_PATIENCE_S)
            too_long = explain or functools.partial(self._timeout, status, writing, reader)
            if now >= deadline or patience.is_cancelled():
                raise too_long(timeout)
            self._notices[writing].if_long(first, too_long)
            if status in (_native.STARVED, _native.CONTENDED):
                # The attempt scanned the table; leave most of the CPU to the writers.
                time.sleep(min(max(4 * (now - began), 0.001), _RECHECK_S, deadline - now))
            if status != _native.CONTENDED:
                self._kernel.sleep(writing, ticket, min(_RECHECK_S, deadline - now))
            self._kernel.note_wait(writing, time.monotonic() - now)

    def _timeout(
        self, status: int, writing: bool, reader: _native.Reader | None, waited: float
    ) -> WaitTimeout:
        return kernel_errors.timeout(status, writing, self.header, self._kernel, reader, waited)

    def schema(self) -> Schema | None:
        self._check()
        return self._schema or self._adopt(self._store.read_schema)

    def fix_schema(self, schema: Schema) -> Schema:
        return self.schema() or self._adopt(lambda: self._store.publish_schema(schema)) or schema

    def _adopt(self, find: Callable[[], Schema | None]) -> Schema | None:
        try:
            schema = find()
            if schema is None:
                return None
            map_rows(self._kernel, self._store, schema)
        except (ReplayError, ValueError):
            self._check()  # Files go missing when the server stops.
            raise
        self._kernel.seed_keeper(self._seed)
        self._mapped(schema)
        self._schema = schema
        return schema

    def _mapped(self, schema: Schema) -> None:
        """Called before any call can know the schema."""

    def seed_writes(self, seed: int) -> None:
        self._seed = seed
        self._kernel.seed_keeper(seed)

    def delete(self) -> None:
        """Close it, and if its files are this process's own, remove them for every client."""
        self.detach()
        if self._owner:
            self._owner.remove()

    def close(self) -> None:
        store = self._store
        self.detach()
        if self._owner:
            self._owner.close()
        else:
            store.seal()
