"""Random sequences of calls, made on TorchRL's buffer and on ours."""

import copy
import pickle
import tempfile

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torchrl import data as theirs

from torchrl_peer import LAZY, RELEASE, assert_same, pair, seeded, steps


class Newest(theirs.RandomSampler):
    def sample(self, storage, batch_size):
        order = storage[:]["t"].flatten().argsort(descending=True)[:batch_size]
        return (order if storage.ndim == 1 else torch.unravel_index(order, storage.shape)), {}


class Counting(theirs.TensorDictRoundRobinWriter):
    pass


#: Each draws the same rows on both sides. Priorities are compared as they are kept.
PARTS = {
    "uniform": {},
    "passes": {"sampler": theirs.SamplerWithoutReplacement},
    "priorities": {"sampler": lambda: theirs.PrioritizedSampler(12, 0.7, 0.5)},
    "own sampler": {"sampler": Newest},
    "own writer": {"writer": Counting},
}
CALLS = ["extend"] * 3 + ["sample"] * 2 + ["set", "scale", "key", "prioritize", "empty", "copy"]
CALLS += ["pickle", "state_dict", "swap", "dumps", "share"]


class Run:
    def __init__(self, parts, storage, envs):
        self.fresh = lambda: pair(envs=envs, storage=storage, size=12, **PARTS[parts])
        self.buffers, self.parts, self.envs, self.step = self.fresh(), parts, envs, 0
        self.extend(3)

    def extend(self, count):
        rows = steps(self.step, 2 + count % 3 if self.envs else 1 + count, self.envs)
        self.step += rows.shape[-1]
        assert torch.equal(*(rb.extend(rows.clone()) for rb in self.buffers))

    def sample(self, count):
        if self.parts == "priorities" or self.buffers[0].shared:  # The kernels draw these.
            batch = self.buffers[0].sample(count + 1)
            index = batch["index"].unbind(-1) if self.envs else batch["index"]
            assert torch.equal(batch["obs"], self.buffers[1].storage[index]["obs"])
        else:
            assert_same(*seeded(self.buffers, lambda rb: rb.sample(count + 1), count))

    def set(self, place):
        rb, peer = self.buffers
        at = place % len(peer[:]) - len(peer[:])  # TorchRL counts back from its unused slots.
        rb[at] = rb[at].clone().update({"obs": -rb[at]["obs"]})
        peer[:][at]["obs"].neg_()

    def scale(self, factor):
        for rb in self.buffers:
            if self.buffers[0].shared and rb is self.buffers[0]:
                rb["next", "reward"] = rb["next", "reward"] * factor
            else:
                rb[:]["next", "reward"].mul_(factor)

    def key(self, value):
        rb, peer = self.buffers
        rb["obs"] = torch.full_like(rb["obs"], value)
        peer["obs"][:] = value

    def prioritize(self, value):
        if self.parts == "priorities":
            index = torch.tensor([[0, 1]] if self.envs else [0])
            for rb in self.buffers:
                rb.update_priority(index, torch.tensor([value / 2 + 0.5]))

    def empty(self, count):
        for rb in self.buffers:
            rb.empty()
        self.extend(count)

    def copy(self, _):
        if not self.buffers[0].shared:
            self.buffers[0] = copy.deepcopy(self.buffers[0])

    def pickle(self, _):
        self.served_by = getattr(self, "served_by", []) + self.buffers[:1]
        self.buffers[0] = pickle.loads(pickle.dumps(self.buffers[0]))

    def state_dict(self, is_new):
        state = self.buffers[0].state_dict()
        if is_new % 2 and not self.buffers[0].shared:
            self.buffers[0] = self.fresh()[0]
        self.buffers[0].load_state_dict(state)

    def swap(self, _):
        """Each goes on from the other's state."""
        if not self.buffers[0].shared:
            states = [copy.deepcopy(rb.state_dict()) for rb in self.buffers]
            for rb, state in zip(self.buffers, states[::-1], strict=True):
                rb.load_state_dict(state)

    def dumps(self, whose):
        with tempfile.TemporaryDirectory() as folder:
            self.buffers[0 if self.parts == "priorities" else whose % 2].dumps(folder)
            self.buffers[0].loads(folder)

    def share(self, is_meant):
        if not is_meant and self.parts != "own writer":
            self.buffers[0].share()

    def compare(self):
        rb, peer = self.buffers
        assert_same(rb[:], peer[:])
        assert (len(rb), rb.writer._cursor) == (len(peer), peer.writer._cursor)
        assert (rb.storage.shape, rb.storage.max_size) == (peer.storage.shape, 12)
        assert bool(rb.accelerated) == ("own" not in self.parts)
        assert len(rb.buffer) == len(rb) or rb.shared
        if RELEASE >= (0, 15):  # Earlier ones lose the count, and raise priorities to alpha twice.
            assert rb.write_count == peer.write_count
            if self.parts == "priorities":
                slots = torch.arange(len(rb))
                torch.testing.assert_close(*(b.sampler._sum_tree[slots] for b in self.buffers))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("storage", LAZY)
@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.wide
@settings(max_examples=12, phases=[Phase.generate])  # Shrinking these takes minutes.
@given(
    calls=st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 9)), min_size=6, max_size=14)
)
def test_both_hold_and_give_the_same_rows(parts, storage, envs, calls):
    if parts == "own writer" and RELEASE < (0, 9):  # Its writers cannot be copied.
        calls = [call for call in calls if call[0] not in ("copy", "pickle")]
    run = Run(parts, storage, envs)
    for name, number in calls:
        getattr(run, name)(number)
        run.compare()
