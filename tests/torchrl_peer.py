"""TorchRL's own buffers beside ours."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers.samplers import prioritized


class _Tree:
    """Stands in for the trees of TorchRL's C++ extension, which needs a newer torch than the tests
    have. The rest of its prioritized sampler is Python, and runs as it is."""

    def __init__(self, size):
        self.leaves = np.full(1 << int(size).bit_length(), self.UNUSED, np.float32)

    def __getitem__(self, index):
        return self.leaves[np.asarray(index)]

    def __setitem__(self, index, value):
        self.leaves[np.asarray(index)] = np.asarray(value)

    def query(self, first, end):
        return self.REDUCE(self.leaves[first:end])

    def scan_lower_bound(self, masses):
        return np.searchsorted(self.leaves.cumsum(dtype=float), masses)


if prioritized.SumSegmentTreeFp32 is None:
    prioritized.SumSegmentTreeFp32 = prioritized.SumSegmentTreeFp64 = type(
        "Sums", (_Tree,), {"UNUSED": 0.0, "REDUCE": staticmethod(np.sum)}
    )
    prioritized.MinSegmentTreeFp32 = prioritized.MinSegmentTreeFp64 = type(
        "Minima", (_Tree,), {"UNUSED": np.inf, "REDUCE": staticmethod(np.min)}
    )


def steps(first, count, envs=None, episode=7):
    """Steps in TorchRL's form, as [time] or [env, time]. Each `t` is unique."""
    time = torch.arange(first, first + count)
    t = time if envs is None else time + 1000 * torch.arange(envs)[:, None]
    done = (t % 1000 % episode == episode - 1)[..., None]
    following = {"obs": t[..., None] + 1.0, "reward": t[..., None] / 2, "done": done}
    rows = {
        "t": t,
        "obs": t[..., None] + 0.0,
        "is_init": (t % 1000 % episode == 0)[..., None],
        "agents": TensorDict({"x": t[..., None].expand(*t.shape, 2)}, [*t.shape, 2]),
        "next": {**following, "terminated": done, "truncated": done & False},
    }
    return TensorDict(rows, t.shape)


def assert_same(ours, theirs):
    def outline(data):
        nodes = {(): data, **dict(data.items(True))}
        return {key: (node.shape, node.device) for key, node in nodes.items()}

    assert outline(ours) == outline(theirs)
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict())


def by_row(batch, key="t"):
    """One of each distinct row, in order."""
    return batch[torch.from_numpy(np.unique(batch[key], return_index=True, axis=0)[1])]
