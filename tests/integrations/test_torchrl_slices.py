"""Slices come as often as TorchRL's samplers give them, and in the same form."""

import collections
import pickle
import threading

import pytest
import torch
from scipy import stats
from torchrl import data as theirs

from helpers import OPEN_PORT, assert_distribution
from rbclient import ArgumentError, Empty
from rbclient.integrations import torchrl as ours
from rbclient.integrations.torchrl._versions import WEIGHT_KEY
from rbserver.wire import payloads
from torchrl_peer import LAZY, assert_same, by_row, pair, seeded, since, steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ENDS = torch.tensor([4, 6, 15, 16, 22, 31])  # Episodes of 1 to 9 steps, and one that is running.


def episodes(first=0, count=35, envs=None):
    rows = steps(first, count, envs, episode=999)
    rows["next", "done"] = torch.isin(rows["t"] % 1000, ENDS)[..., None]
    return rows


def drawn(rb, slices, length=4):
    """Each slice, as its first step and its length."""
    batch = rb.sample(slices * length)
    last = batch["next", "truncated"].flatten().nonzero().flatten()
    sizes = last.diff(prepend=torch.tensor([-1]))
    assert (batch["t"].diff()[~batch["next", "truncated"].flatten()[:-1]] == 1).all()
    return (batch["t"][last] - sizes + 1) * 10 + sizes


def assert_as_often(buffers, slices=3000):
    counts = [
        collections.Counter(own.tolist()) for own in seeded(buffers, lambda rb: drawn(rb, slices))
    ]
    assert counts[0].keys() == counts[1].keys()
    assert stats.chi2_contingency([[own[key] for key in counts[0]] for own in counts]).pvalue > 1e-4


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strict_length": False},
        pytest.param({"span": True}, marks=since(0, 15)),
        pytest.param({"span": (2, 1)}, marks=since(0, 15)),
        pytest.param({"span": (False, True), "strict_length": False}, marks=since(0, 15)),
    ],
)
def test_an_episode_is_drawn_and_then_a_slice_of_it(options, envs):
    sampler = lambda: theirs.SliceSampler(slice_len=4, **options)  # noqa: E731
    buffers = pair(envs=envs, size=32 * (envs or 1), sampler=sampler)
    for first in range(0, 35, 5):  # The ring wraps within the first episode.
        for rb in buffers:
            rb.extend(episodes(first, 5, envs))
            rb.sample(4)
    assert buffers[0].accelerated
    assert_as_often(buffers)
    for rb in buffers:  # An episode is cut in two, through a view.
        rb["next", "done"][..., 10, :] = True
    assert_as_often(buffers)


@since(0, 15)
@pytest.mark.parametrize(
    "options", [{}, {"strict_length": False}, {"span": (0, True)}, {"span": (0, 1)}]
)
def test_prioritized_slices_go_by_the_priority_of_their_first_step(options):
    buffers = pair(
        sampler=lambda: theirs.PrioritizedSliceSampler(100, 1, 0.5, slice_len=4, **options)
    )
    for rb in buffers:
        rb.update_priority(rb.extend(episodes()), 1 + torch.arange(35.0) % 3)
    assert buffers[0].accelerated
    assert_as_often(buffers)
    if not options:
        batches = [by_row(rb.sample(2000).reshape(500, 4)) for rb in buffers]
        assert_same(*batches)
        for rb, batch in zip(buffers, batches, strict=True):
            batch = batch[:3].reshape(-1)
            rb.update_tensordict_priority(batch.set("td_error", batch["t"] + 2.0))
        assert_as_often(buffers)
        assert buffers[0].sample(8)[WEIGHT_KEY].shape == (8,)


@since(0, 15)
@pytest.mark.parametrize(
    "options",
    [
        {"pad_output": True, "strict_length": False},
        {"output_layout": "batch_time"},
        {"output_layout": "batch_time", "strict_length": False},
    ],
)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_padded_and_stacked_slices(options, compiled, compiler):
    rb, peer = pair(sampler=lambda: theirs.SliceSampler(slice_len=4, **options))
    for each in (rb, peer):
        each.extend(episodes())
    batches = (compiler(rb.sample) if compiled else rb.sample)(4000), peer.sample(4000)
    assert rb.accelerated and batches[0].names == batches[1].names
    assert_same(*(by_row(batch.reshape(1000, 4)) for batch in batches))


def test_a_running_episode_that_is_too_short_is_given_only_if_lengths_are_not_strict():
    def filled(strict):
        buffers = pair(
            sampler=lambda: theirs.SliceSampler(slice_len=5, traj_key="id", strict_length=strict)
        )
        for rb in buffers:
            rb.extend(steps(0, 4).set("id", torch.zeros(4)))
        return buffers

    assert_same(*(rb.sample(5) for rb in filled(False)))
    with pytest.raises(Empty, match="sufficient length") as error:
        filled(True)[0].sample(5)
    assert isinstance(pickle.loads(pickle.dumps(error.value)), RuntimeError)


@pytest.mark.parametrize("served", [False, True])
def test_a_pass_gives_one_slice_of_each_episode_and_resumes(served, serve, tmp_path):
    def make():
        options = {"address": serve(capacity=99, **OPEN_PORT).tcp_address} if served else {}
        sampler = theirs.SliceSamplerWithoutReplacement(slice_len=4)
        return ours.TensorDictReplayBuffer(
            storage=LAZY[0](99), sampler=sampler, batch_size=8, **options
        )

    rb, other = make(), make()
    rb.extend(steps(0, 35))
    for _ in range(2):
        batches = [batch["t"][::4] // 7 for batch in rb]
        assert ([len(own) for own in batches], sorted(torch.cat(batches))) == (
            [2, 2, 1],
            [*range(5)],
        )
    first = rb.sample()
    rb.dumps(tmp_path)
    other.loads(tmp_path)
    assert sorted(torch.cat([first, *other])["t"][::4] // 7) == [*range(5)]


@pytest.mark.parametrize("tcp", [False, True])
def test_writers_that_take_turns_in_long_episodes(tcp, serve):
    server = serve(capacity=700, **OPEN_PORT)
    address = server.tcp_address if tcp else server.address
    sampler = theirs.SliceSampler(slice_len=4)
    rb = ours.TensorDictReplayBuffer(address=address, sampler=sampler)
    writers, written = [ours.TensorDictReplayBuffer(address=address) for _ in range(2)], [0, 0]
    for turn in range(60):
        env, count = turn % 2, 5 + turn * 7 % 19
        writers[env].extend(steps(written[env], count, 2, episode=999)[env])
        written[env] += count
        rb.sample(4)
    stored = rb["t"].clone()
    weights = {}
    for env in range(2):
        starts = stored[stored // 1000 == env].sort().values[:-3].tolist()
        weights |= {start * 10 + 4: 1 / len(starts) for start in starts}
    torch.manual_seed(0)
    assert_distribution(drawn(rb, 20_000), weights)


def test_slices_never_join_two_threads_and_nor_do_a_copys():
    rb = ours.TensorDictReplayBuffer(storage=LAZY[0](99), sampler=theirs.SliceSampler(slice_len=4))
    for first in (0, 100, 200):
        (thread := threading.Thread(target=rb.extend, args=[steps(first, 5, episode=999)])).start()
        thread.join()
    loaded = pickle.loads(pickle.dumps(rb))
    loaded.load_state_dict(rb.state_dict())
    for each in (rb, pickle.loads(pickle.dumps(rb)), loaded):
        assert (drawn(each, 200).unique() // 10).tolist() == [0, 1, 100, 101, 200, 201]
    for each in (rb, loaded):  # A new key makes the table again, and this thread's steps go on.
        each.extend(steps(300, 2, episode=999))
        each.extend(steps(302, 2, episode=999).set("new", torch.ones(2)))
        assert (drawn(each, 400).unique() // 10).tolist() == [0, 1, 100, 101, 200, 201, 300]


@pytest.mark.parametrize(
    "sampler",
    [lambda: theirs.SliceSampler(slice_len=4), lambda: theirs.PrioritizedSampler(100, 1, 1)],
)
def test_torchs_seed_decides_each_draw(sampler):
    rb, _ = pair(sampler=sampler)
    rb.extend(episodes())
    draws = [
        seeded([rb], lambda rb: rb.sample(40)["t"].tolist(), seed % 2)[0] for seed in range(16)
    ]
    assert draws == draws[:2] * 8 and draws[0] != draws[1]


@pytest.mark.parametrize("revision", [0, 1])
def test_an_older_server_gives_whole_slices_and_refuses_a_span(serve, monkeypatch, revision):
    header_of = payloads.header_of
    monkeypatch.setattr(
        payloads, "header_of", lambda given: header_of(given | {"revision": revision})
    )
    address = serve(capacity=99, **OPEN_PORT).tcp_address
    plain, spanning = (
        ours.TensorDictReplayBuffer(
            address=address, sampler=theirs.SliceSampler(slice_len=4, span=span)
        )
        for span in (False, True)
    )
    plain.extend(episodes())
    assert (drawn(plain, 50) % 10 == 4).all()
    assert (
        len(plain._table.readers[4]._handle.reader.cursor.plan.window.to_wire()) == 3 + 3 * revision
    )
    with pytest.raises(ArgumentError, match="too old"):
        spanning.sample(4)
