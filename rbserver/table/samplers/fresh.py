from dataclasses import dataclass

from rbserver.table.samplers.base import Picker


@dataclass(frozen=True)
class Fresh(Picker):
    """Each row once to this handle, oldest first; of slices, each that overlaps no earlier one.

    >>> rb = ReplayBuffer(1000, sampler=Fresh())
    >>> index = rb.extend(torch.arange(5))
    >>> rb.sample(2), rb.sample(2)
    (tensor([0, 1]), tensor([2, 3]))
    """

    kernel_name = "fresh"
    goes_by_age = keeps_position = True
    suits_episodes = False

    def why_empty(self) -> str:
        return "too few are new to this handle to fill the batch. Write more, or lower its size."
