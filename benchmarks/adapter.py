"""TorchRL's TensorDictReplayBuffer, with only the import changed. Rows are state rows."""

import torch
import torchrl.data as theirs

import report
from contenders import as_tensordict
from rbclient.integrations import torchrl as ours
from timing import Figure, ratio, take_turns, timed
from workloads import SLICE_STEPS, STATE

BATCH, SLICES = 256, 16


class OwnSampler(theirs.RandomSampler):
    """A subclass might draw otherwise, so TorchRL's own code must run."""


class OwnSliceSampler(theirs.SliceSampler):
    pass


def slices(kind, *args, **options):
    return lambda: kind(*args, slice_len=SLICE_STEPS, end_key="done", **options)


def sample(count):
    return lambda rb, rows: rb.sample(count)


def extend(rb, rows):
    rb.extend(rows)


def then(first, second):
    return lambda rb, rows: (first(rb, rows), second(rb, rows))


def sample_and_update(count):
    errors = torch.rand(count) + 0.1
    return lambda rb, rows: rb.update_tensordict_priority(rb.sample(count).set("td_error", errors))


STEPS, PRIORITIES = SLICES * SLICE_STEPS, (STATE.capacity, 0.6, 0.4)
#: For each sampler: whether it is accelerated, and its lines.
LINES = [
    (theirs.RandomSampler, True, {"sample 256": sample(BATCH), "extend 64": extend}),
    (theirs.SamplerWithoutReplacement, True, {"pass, 256": sample(BATCH)}),
    (
        lambda: theirs.PrioritizedSampler(*PRIORITIES),
        True,
        {"prioritized 256, update": sample_and_update(BATCH)},
    ),
    (
        slices(theirs.SliceSampler),
        True,
        {"extend 64, slices 16x64": then(extend, sample(STEPS)), "slices 16x64": sample(STEPS)},
    ),
    (slices(theirs.SliceSampler, cache_values=True), True, {"slices, cached": sample(STEPS)}),
    (
        slices(theirs.PrioritizedSliceSampler, *PRIORITIES),
        True,
        {"prioritized slices, update": sample_and_update(STEPS)},
    ),
    (OwnSampler, False, {"fallback: sample 256": sample(BATCH), "fallback: extend 64": extend}),
    (slices(OwnSliceSampler), False, {"fallback: slices 16x64": sample(STEPS)}),
]


def measure(sampler, accelerated, lines):
    buffers = [
        side.TensorDictReplayBuffer(
            storage=theirs.LazyTensorStorage(STATE.capacity), sampler=sampler
        )
        for side in (ours, theirs)
    ]
    for rb in buffers:
        STATE.fill(lambda rows, rb=rb: rb.extend(as_tensordict(rows)))
    assert buffers[0].accelerated == accelerated
    for name, step in lines.items():
        rows = as_tensordict(STATE.rows(64))
        mine, peer = take_turns([timed(lambda rb=rb, s=step, r=rows: s(rb, r)) for rb in buffers])
        times = [report.cell(Figure.of(turns)) for turns in (mine, peer)]
        yield [name, *times, report.cell(ratio(peer, mine), "x")]


def main():
    torch.set_num_threads(1)
    rows = [row for line in LINES for row in measure(*line)]
    report.publish("adapter", report.table(["µs", "Ours", "TorchRL", "Speed-up"], rows))


if __name__ == "__main__":
    main()
