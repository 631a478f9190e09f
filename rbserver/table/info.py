"""The arrays that come with a batch. Each sampler and window lists those that it adds."""

from typing import Literal, NamedTuple


class Info(NamedTuple):
    name: str
    dtype: str
    each_step: bool = False  # Or else there is one for each draw.
    holds: Literal["slots", "row_ids"] | None = None  # Which shards renumber. -1 is padding.
    width: int = 0  # Of an axis of its own, if it has one.

    def shape(self, window: tuple[int, ...]) -> tuple[int, ...]:
        """For each draw."""
        return (self.width,) if self.width else window * self.each_step


LABELS = (Info("index", "int64", True, "slots"), Info("row_id", "int64", True, "row_ids"))
