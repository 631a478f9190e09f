"""Sum and min trees in NumPy, with the calls of those in TorchRL's C++ extension."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.data import replay_buffers as theirs

_FANOUT = 64


class Tree:
    _UNUSED: ClassVar[float]
    _COMBINE: ClassVar[np.ufunc]

    def __init__(self, size: int, leaves: Any = ()) -> None:
        self.size = size
        self._levels: list[NDArray[np.float64]] = []  # Of blocks, from the leaves up.
        values = np.asarray(leaves, np.float64)
        size += 1  # The C++ trees have spare leaves too, which rounded capacities use.
        size = 1 << int(size - 1).bit_length()
        while not self._levels or size > 1:
            size = -(-size // _FANOUT)
            level = np.full((size, _FANOUT), self._UNUSED)
            level.flat[: len(values)] = values
            self._levels.append(level)
            values = self._COMBINE.reduce(level, 1)

    def __getitem__(self, index: Any) -> Any:
        found = self._levels[0].reshape(-1)[np.asarray(index)].astype(np.float32)
        if isinstance(index, torch.Tensor):
            return torch.as_tensor(found, device="cpu")
        return found if found.ndim else float(found)

    def __setitem__(self, index: Any, values: Any) -> None:
        places = np.asarray(index).reshape(-1)
        values = np.asarray(values, np.float64).reshape(-1)
        for level in self._levels:
            level.reshape(-1)[places] = values
            places = np.unique(places // _FANOUT)
            values = self._COMBINE.reduce(level[places], 1)

    def query(self, first: int, end: int) -> float:
        found = [self._UNUSED]
        for level in self._levels:
            flat, inner = level.reshape(-1), (-(-first // _FANOUT), end // _FANOUT)
            if inner[0] >= inner[1] or level is self._levels[-1]:
                found += list(flat[first:end])
                break
            found += [*flat[first : inner[0] * _FANOUT], *flat[inner[1] * _FANOUT : end]]
            first, end = inner
        return float(self._COMBINE.reduce(found))

    def __getstate__(self) -> dict[str, Any]:
        """In a form that `torch.load` takes."""
        return {"size": self.size, "leaves": torch.from_numpy(self._levels[0].reshape(-1))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tree.__init__(self, state["size"], state["leaves"])


class SumTree(Tree):
    _UNUSED, _COMBINE = 0.0, np.add

    def scan_lower_bound(self, masses: Any) -> Any:
        """For each, the first leaf at which the running sum reaches it."""
        left = np.array(np.asarray(masses), np.float64, ndmin=1)
        places, each = np.zeros(len(left), np.int64), np.arange(len(left))
        for level in reversed(self._levels):
            blocks = level[np.minimum(places, len(level) - 1)]
            sums = blocks.cumsum(1)
            left = np.minimum(left, sums[:, -1])
            child = (sums < left[:, None]).sum(1)
            left -= sums[each, child] - blocks[each, child]
            places = places * _FANOUT + child
        return places if np.ndim(masses) else int(places[0])


class MinTree(Tree):
    _UNUSED, _COMBINE = np.inf, np.minimum


def stand_in_for_the_extension() -> None:
    """Where it does not load, TorchRL's prioritized samplers could not even be made."""
    names = theirs.samplers.PrioritizedSampler._init.__globals__
    for kind, tree in (("Sum", SumTree), ("Min", MinTree)):
        for name in (f"{kind}SegmentTreeFp32", f"{kind}SegmentTreeFp64"):
            names[name] = names.get(name) or tree


torch.serialization.add_safe_globals([SumTree, MinTree])
