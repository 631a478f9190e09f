"""The C++ kernels. A call that can fail returns one of the statuses in place of its result."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, Final, NamedTuple, TypeAlias, overload

HUGE_PAGE: Final[int]
MAX_CLIENTS: Final[int]
MAX_TASKS: Final[int]
MAX_LATE_FIELDS: Final[int]
MAX_RECEIPTS: Final[int]
RECEIPT_BYTES: Final[int]
RECORD_BYTES: Final[int]

CLOSED: Final[int]
FINISHED: Final[int]
FORKED: Final[int]
HELD_BACK: Final[int]
TOO_FEW: Final[int]
STARVED: Final[int]
CONTENDED: Final[int]
NO_MASS: Final[int]
UNLINKED: Final[int]
MISMATCH: Final[int]
BAD_STREAMS: Final[int]
BAD_PRIORITY: Final[int]
NO_SUCH_ROW: Final[int]
FULL: Final[int]
TOO_LARGE: Final[int]
HEAP_FULL: Final[int]
HEAP_TOO_SMALL: Final[int]
UNBACKED: Final[int]
LEASE_LOST: Final[int]
FILLED_BEFORE: Final[int]

# How a lease may end.
LEASE_FINISHED: Final[int]
LEASE_FAILED: Final[int]
LEASE_RELEASED: Final[int]

_Kind: TypeAlias = tuple[str, tuple[Any, ...]]  # A `kName`, and its `Args`.
_Column: TypeAlias = tuple[tuple[int, int, int], str, tuple[int, ...]]  # A DType, and a shape.

def use_torch(tensor: type, parameter: type, storage: type, /) -> bool:
    """Let the kernels take and make tensors. False if this torch is too old for that."""

def zero_tensor() -> Any:
    """A new int64 tensor of shape (1,), made as a batch's are. It needs `use_torch`."""

def reserve(fd: int, size: int, /) -> int: ...
def tree_bytes(capacity: int, /) -> int: ...
def frames_bytes(slots: int, frame_bytes: int, /) -> int: ...
def frames_index_bytes(slots: int, /) -> int: ...
def board_bytes(slots: int, tasks: int, /) -> int: ...
def heap_bytes(room: int, shared: int, block: int, /) -> list[int]: ...  # Index, and values.
def compressed_bytes(raw: int, /) -> int: ...  # At most, by LZ4 or Zstandard.
def back(fd: int, offset: int, size: int, /) -> int: ...
def queue_bytes(slots: int, /) -> int: ...

class Mapping:
    def __init__(self, size: int, fd: int, in_memory: bool, coherent: bool) -> None:
        """`fd` is -1 for private zeros. If `coherent`, long fields may be written to the file."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def make_huge(self, offset: int, /) -> bool: ...

class Structure:
    def __init__(self, spec: object) -> None: ...
    def flatten(self, tree: object, tensordict: type | None) -> list[Any] | None: ...
    def build(self, leaves: list[Any], wrap: Callable[..., Any] | None, shape: object) -> Any: ...

class Streams:
    unnamed_envs: int
    tails: list[list[int]]  # Env, stream id, next step and last row id.
    def __init__(self) -> None: ...
    def __len__(self) -> int: ...
    def forget(self, env: int, /) -> None: ...
    def packed_tails(self, env_ids: object, count: int) -> bytes:
        """The tails of the envs of one write, as int64s."""

    def merge(self, packed: object, /) -> None: ...

class Receipt:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, memory: memoryview, index: int, /) -> None: ...
    @property
    def done(self) -> int: ...
    def begin(self, sequence: int, /) -> bool:
        """Start or resume a call. False if it is known to be over."""

    def finish(self, sequence: int, /) -> None: ...
    def ids_of(self, sequence: int, /) -> list[int]: ...  # Of the rows that it may have stored.

class Codec:
    def __init__(self, columns: Sequence[_Column], /) -> None: ...
    def pack(
        self, leaves: list[Any], axes: int, raw_bits: bool, lend: int, /
    ) -> tuple[list[int], list[Any]] | None: ...
    def lead_of(self, leaves: list[Any], axes: int, /) -> list[int] | None: ...
    def stack(self, rows: list[Any], axes: int, /) -> list[Any] | None: ...
    def unpack(self, frame: object, lead: Sequence[int], as_torch: bool, /) -> list[Any] | None: ...
    def interleave(
        self, parts: list[tuple[Any, list[Any]]], count: int, as_torch: bool, /
    ) -> list[Any]: ...

class Indirect(NamedTuple):
    references: Any  # NumPy's int64s, with a last axis for each row's values.
    arena: Any  # An Arena, or its bytes.

class Encoding:
    def __init__(
        self,
        field: _Column,
        stack: int,
        outer: int,
        has_length: bool,
        shared: bool,
        codec: str,
        pad: bytes,
        /,
    ) -> None:
        """Raises a KeyError if the codec's library is missing."""

class Arena:
    """Values of any size, for one thread at a time. None can be added once its bytes are read.

    Its calls, and the three functions below, return None for what does not fit or is damaged.
    """

    def __init__(self) -> None: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def encode(
        self, jobs: list[tuple[Encoding, Any, Any]], raw_bits: bool, threads: int, /
    ) -> list[Any] | None:
        """Adds the rows of each array, which may have lengths, and returns their references."""

    def add_items(
        self, encoding: Encoding, items: list[Any], raw_bits: bool, /
    ) -> tuple[Any, Any] | None: ...  # Their references and lengths.
    def add_from(self, source: Indirect, shared: bool, /) -> Any: ...

def decode(
    jobs: list[tuple[Encoding, Indirect, Any, Any]], as_torch: bool, threads: int, /
) -> list[Any] | None:
    """Each job has any lengths, and then an array to fill if it fits, or a width, or None."""

def concatenate(encoding: Encoding, source: Indirect, lengths: Any, as_torch: bool, /) -> Any: ...
def values(source: Indirect, /) -> list[bytes] | None: ...
def assign(places: Any, shares: Sequence[float], seed: int, stream: int, /) -> list[Any]: ...

class Translation:
    has_tasks: bool  # Whether the records say what each task has done.
    def __init__(
        self,
        runs: Sequence[Sequence[int]],
        offsets: Sequence[int],
        alpha: float,
        eps: float,
        /,
    ) -> None: ...
    def new_id(self, old: int, /) -> int: ...
    def next_id(self, old: int, /) -> int: ...

class Sampled(NamedTuple):
    fields: list[Any]
    info: dict[str, Any]
    rows: int

class Chosen(NamedTuple):
    """The rows that a take could have, in units: whole groups, or single rows."""

    rows: list[list[int]]  # Each one's position and id.
    costs: list[int]  # Of each unit.
    is_complete: bool  # No more are wanted, or fit the budget.
    too_large: tuple[
        int, int
    ]  # The cost of a first unit that is above the budget, and an id in it.
    incomplete: int  # These four count the rows that were passed over.
    unfilled: int
    unmatched: int
    busy: int
    missing: int  # A bit for each late field that they lack.
    abandoned: int  # And for each that rows were dropped for, since no task is left to fill it.
    progress: int  # For `is_stuck`.

class Written(NamedTuple):
    slots: Any
    row_ids: Any

class Staging:
    """The rows that a mirror lacks, which the last call for it has met."""

    references: list[int]  # The fields that a sample gives as references; see staging.h.
    def __init__(self, stamps: Any, /) -> None:
        """Of the mirror's rows, by slot: an int64 array that the caller keeps right."""

    def take(self) -> tuple[Any, Any, Any]:
        """Their slots, their stamps, and their bytes, in NumPy."""

class Reader:
    staging: Staging
    threads: int
    joins_steps: bool  # Slices lie end to end, along one axis.
    hasty: bool  # Give up rather than scan.
    state: tuple[int, ...]  # Calls made, and the pass's number, size, position and floor.
    plan: Any  # Python's own.
    kept: Any  # What the kernels borrow.
    def __init__(self, seed: int, sampler: _Kind, window: _Kind, /) -> None: ...
    @property
    def least_mass(self) -> float: ...  # That the last importance weights were relative to.
    @property
    def longest_run(self) -> int: ...
    @property
    def remembers(self) -> bool: ...  # Whether its draws depend on what it met in earlier calls.
    def forget(self) -> None: ...
    def after_fork(self) -> None: ...

class Kernel:
    joined: bool
    left: bool
    on_disk: bool

    # The shared control words.
    closed: int
    finished: int
    floor: int
    min_size: int
    samples_per_insert: float
    tolerance: float
    reserved: int
    opened: int
    load_end: int
    snapshot_number: int
    stream_count: int
    max_priority: int
    cursor: int
    head: int
    write_count: int
    sample_count: int
    stale_updates: int
    mark_updates: int
    rescored: int
    update_count: int
    balance: float
    clients_used: int
    aged_rows: int
    age_sum: float
    dropped: int
    evicted: int
    @property
    def blocked_us(self) -> list[int]: ...  # The readers' and the writers'.
    def __init__(self, control: memoryview, clients: memoryview, slots: int, kind: int, /) -> None:
        """`kind` is 0 for replay, 1 for a queue that makes writers wait, 2 for one that drops,
        3 for a table with `keep`, and 4 for a queue with tasks."""

    def join(self, number: int, probe_fd: int, locks: object) -> None: ...
    def map(
        self,
        slots: memoryview,
        links: memoryview,
        tree: memoryview | None,
        verdicts: memoryview | None,
        stride: int,
        fields: Sequence[_Column],
        cameras: Sequence[tuple[memoryview, int, int, Sequence[Sequence[int]]]],
        heaps: Sequence[tuple[memoryview, int, int, int, Sequence[Sequence[int]]]],
        alpha: float,
        eps: float,
        score: int,
    ) -> None: ...
    @property
    def is_mapped(self) -> bool: ...
    @property
    def slots(self) -> int: ...
    def have_tasks(self, count: int, attempts: int, late_bits: Sequence[int], /) -> None: ...
    def choose(
        self,
        task: int,
        places: tuple[int, ...],
        where: Any,
        group: int,
        unit_rows: int,
        units: int,
        cost: int,
        budget: int,
        isolates: bool,
    ) -> Chosen | int: ...
    def lease(
        self, task: int, shares: list[list[list[int]]], ranked: bool, for_ms: int, /
    ) -> tuple[int] | int:
        """The first share's lease, or 0 if somebody was quicker."""

    def join_round(self, task: int, rank: int, last: int, /) -> tuple[int, int] | int:
        """The ranks of the batch under way, or 0; and that rank's lease, or 0 if it must wait."""

    def leased_rows(self, lease: int, group: int, /) -> Any: ...
    def end_lease(self, lease: int, how: int, /) -> tuple[int] | int: ...
    def fill(
        self, lease: int, ids: Any, places: tuple[int, ...], leaves: list[Any], raw_bits: bool, /
    ) -> tuple[int] | int: ...
    def remove_with_groups(
        self, targets: list[int], by_slot: bool, where: Any
    ) -> tuple[int] | int: ...
    def is_stuck(self, task: int, progress: int, /) -> bool: ...
    def unfinished(self) -> bytes | int: ...  # Row ids, as int64s.
    def task_figures(self) -> list[list[int]]: ...  # See bind_tasks.h.
    def be_lazy(self, data: memoryview, fd: int, file: object) -> None: ...
    def want_room_to_load(self, slots: int, /) -> bool: ...  # True if it has no memory yet.
    def backed_bytes(self) -> int: ...
    def wanted_bytes(self) -> int: ...  # By the calls that have returned UNBACKED.
    def grant(self, more: int, /) -> int:
        """Back those bytes and up to `more`, or none if that is negative. Returns an errno."""

    def write(
        self,
        leaves: list[Any],
        env_axis: bool,
        step_axis: bool,
        raw_bits: bool,
        streams: Streams | None,
        receipt: Receipt | None,
        env_ids: object,
        priority: object,
        paced: bool,
        want_ids: bool,
        as_torch: bool,
    ) -> Written | int: ...
    def sample(
        self,
        reader: Reader,
        places: tuple[int, ...] | None,
        count: int,
        beta: float,
        one_pass: bool,
        paced: bool,
        want_info: bool,
        as_torch: bool,
        out: Sequence[Any] | None,  # A tuple is taken whole, or else the call is declined.
        where: Any,
    ) -> Sampled | int: ...
    def get(self, ids: object, places: tuple[int, ...] | None, as_torch: bool) -> Sampled | int: ...
    def masses_of(self, targets: object, by_slot: bool, /) -> Any: ...
    def read(self, slots: object, as_torch: bool, /) -> list[Any] | tuple[int, int] | int: ...
    def latest(self, newer_than: int, as_torch: bool, /) -> Sampled | int | None: ...
    def update_priority(self, targets: object, by_slot: bool, priority: object) -> int: ...
    def update(
        self,
        targets: object,
        by_slot: bool,
        places: tuple[int, ...],
        leaves: list[Any],
        raw_bits: bool,
    ) -> int: ...
    def clear(self, at_least: int, reserved: int, /) -> tuple[int] | int: ...
    def stage(self, staging: Staging, first_id: int, end_id: int, /) -> tuple[None] | int: ...
    def remove(self, targets: Any, by_slot: bool, where: Any) -> tuple[int] | int: ...
    def removed_slots(self) -> bytes | int: ...
    def match_rate(
        self, where: Any, by_mass: bool, last: int, seed: int, /
    ) -> tuple[float] | int: ...
    def seed_keeper(self, seed: int, /) -> None: ...
    def export_slots(
        self, first: int, count: int, out: memoryview, arena: Arena, /
    ) -> tuple[int] | int: ...
    def restore(
        self, translation: Translation, records: memoryview, count: int, arena: Any, /
    ) -> tuple[int] | int: ...
    def audit(self, repair: bool, /) -> list[int]: ...
    def raise_head(self, head: int, /) -> None: ...
    def raise_max_priority(self, word: int, /) -> None: ...
    def stuck_slots(self) -> list[int]: ...
    def skip_streams(self, count: int, /) -> None: ...
    def end_load(self, end: int, /) -> None: ...
    def swap_opened(self, expected: int, value: int, /) -> bool: ...
    def cut(self, streams: Streams, env_ids: object) -> int: ...
    def status(self) -> int: ...
    def evicts_early(self) -> bool: ...
    def masses(self) -> list[float]: ...  # The total, and the smallest that is positive.
    def extent(self) -> int: ...
    def length(self) -> int: ...
    def note_wait(self, writer: bool, seconds: float, /) -> None: ...
    def arm(self, writer: bool, /) -> int: ...
    def sleep(self, writer: bool, ticket: int, timeout_s: float, /) -> None: ...
    def wake_everyone(self) -> None: ...

class ConnectionEnded(ConnectionError): ...

class Messenger:
    """Messages on a copy of the socket `fd`, in TLS unless `key` is empty.

    It is for one thread at a time. A longer message than the limits allow ends the connection.
    """

    def __init__(
        self, fd: int, key: bytes, is_server: bool, most_frames: int, most_bytes: int, /
    ) -> None: ...
    def shake_hands(self) -> bool:
        """Whether it may send. `receive` does this too."""
    def send(self, header: bytes, frames: Sequence[Any], /) -> bool:
        """As `push`, with one more message, whose frames must stay as they are until it is gone."""
    def push(self) -> bool:
        """Send what the socket takes now, and return whether that was all."""
    def receive(self, wait_ms: int, /) -> tuple[bytes, list[memoryview]] | None:
        """While it waits, it pushes too."""
    def await_socket(self, writing: bool, wait_ms: int, /) -> bool: ...
    def receive_buffered(self) -> tuple[bytes, list[memoryview]] | None:
        """From the bytes that have been read ahead, of which the socket will give no sign."""
    def has_ended(self) -> bool: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...

class Appender:
    """Writes to a `MappedTable` that is no queue and has no heap, by a `WritePlan`'s items."""

    def __init__(
        self,
        structure: Structure,
        table: object,
        unthrottled: Sized,
        env_axis: bool,
        step_axis: bool,
        linked: bool,
        as_torch: bool,
        /,
    ) -> None: ...
    def append(self, tree: object, tensordict: type | None, /) -> Any:
        """The rows' slots, or None in place of any wait, conversion or refusal."""
