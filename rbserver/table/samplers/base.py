"""What a sampler is: to a user who writes one, and to the tables."""

from typing import Any, ClassVar, NamedTuple

from typing_extensions import Self

from rbserver.table.info import Info
from rbserver.table.settings import Priorities


class Weight(NamedTuple):
    """What it takes to split a batch among shards."""

    length: int
    extent: int
    floor: int
    total_mass: float
    least_mass: float  # The smallest that is positive, or 0.


class Passes(NamedTuple):
    shuffle: bool
    drop_last: bool
    world_size: int


class Sampler:
    """Subclass this and write `pick`, for a sampler of your own.

    >>> class Hardest(Sampler):
    ...     def pick(self, table, count, rng):
    ...         return rng.choice(table.column("loss").argsort()[-1:], count)
    >>> rb = ReplayBuffer(1000, sampler=Hardest())
    >>> index = rb.extend({"loss": torch.tensor([1.0, 9.0, 2.0])})
    >>> rb.sample(2)["loss"]
    tensor([9., 9.])
    """

    __slots__ = ()

    def pick(self, table: Any, count: int, rng: Any) -> Any:
        """`count` slots. `table` has `len`, `capacity`, `row_ids` and `column(key)`, and `rng` is a
        seeded NumPy Generator."""
        raise NotImplementedError


class Picker(Sampler):
    """A sampler that the kernels run. The defaults suit one that draws rows alike and apart."""

    __slots__ = ()

    kernel_name: ClassVar[str]
    #: Its item in a message's `reading`. In item 6, its name stands before its data.
    wire_item: ClassVar[int | None] = 6
    added_info: ClassVar[tuple[Info, ...]] = ()
    has_beta: ClassVar[bool] = False  # Which travels with each call, and is in a state_dict.
    _beta = 0.0
    by_mass: ClassVar[bool] = False
    goes_by_age: ClassVar[bool] = False  # It needs rows to lie in the order that they came in.
    keeps_position: ClassVar[bool] = False  # Each call goes on from where the last one stopped.
    suits_episodes: ClassVar[bool] = True  # It can draw an episode by its last row.

    def kernel_args(self) -> tuple[Any, ...]:
        return ()

    def to_wire(self) -> Any:
        return self.kernel_args()

    @classmethod
    def from_wire(cls, data: Any) -> Self:
        """Raises a TypeError or a ValueError for data that is malformed."""
        return cls(*data)

    def _set_beta(self, beta: float) -> None:
        """Take a checked value from a call or a state_dict."""

    def priorities_to_keep(self) -> Priorities | None:
        """Those of a table that is made for this sampler."""
        return None

    def check_priorities(self, kept: Priorities | None) -> None:
        """Refuse a table that lacks what it needs."""

    def check_seed(self, seed: int | None) -> None:
        """Refuse a handle's seed, or its lack of one."""

    @property
    def passes(self) -> Passes | None:
        return None

    @property
    def copies_draw_alike(self) -> bool:
        """Whether a forked or pickled handle keeps its seed."""
        return False

    def for_one_of(self, shards: int) -> "Picker":
        """The sampler that each shard runs."""
        return self

    def shard_share(self, weight: Weight, shards: int) -> float:
        """A shard gives draws in proportion to this."""
        return weight.length

    @property
    def newest(self) -> int:
        """How many of the newest rows it draws from."""
        return 2**62

    def rebase(self, info: dict[str, Any], ratio: float) -> None:
        """Correct a shard's info, given the least mass of all shards over its own."""

    def why_empty(self) -> str | None:
        """Why a table that has rows may give none, and the next step."""
        return None
