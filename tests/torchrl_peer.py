"""TorchRL's own buffers beside ours."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl import collectors
from torchrl import data as theirs

from rbclient.integrations import torchrl as ours
from rbclient.integrations.torchrl._versions import RELEASE

LAZY = [theirs.LazyTensorStorage, theirs.LazyMemmapStorage]
Collector = getattr(collectors, "Collector", None) or collectors.SyncDataCollector
AsyncCollector = (
    getattr(collectors, "MultiAsyncCollector", None) or collectors.MultiaSyncDataCollector
)


def since(*release):
    return pytest.mark.skipif(release > RELEASE, reason=f"TorchRL {RELEASE} lacks it")


def pair(kind="TensorDictReplayBuffer", envs=None, storage=LAZY[0], size=100, **options):
    """Ours and TorchRL's. Where its C++ extension does not load, both have our NumPy trees."""
    ndim = {} if envs is None else {"ndim": 2}
    return [
        getattr(side, kind)(storage=storage(size, **ndim), **options) for side in (ours, theirs)
    ]


def write(buffers, *arguments, **options):
    results = [rb.extend(steps(*arguments, **options)) for rb in buffers]
    assert torch.equal(*results)
    return results[0]


def seeded(buffers, call, seed=0):
    return [(torch.manual_seed(seed), call(rb))[1] for rb in buffers]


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

    assert outline(ours) == outline(theirs), outline(ours).items() ^ outline(theirs).items()
    torch.testing.assert_close(ours.clone().to_dict(), theirs.clone().to_dict())


def by_row(batch, key="t"):
    """One of each distinct row, in order."""
    return batch[torch.from_numpy(np.unique(batch[key], return_index=True, axis=0)[1])]
