"""Several servers as one table."""

import pickle
import signal
import time
import warnings

import numpy as np
import pytest
import torch

from helpers import (
    OPEN_PORT,
    ROOT,
    assert_distribution,
    cli,
    eventually,
    freeze,
    in_fork,
    in_thread,
)
from network import Service
from rbclient import (
    ArgumentError,
    Empty,
    Finished,
    Hindsight,
    NoSuchRow,
    NoSuchTable,
    NStep,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    Slice,
    Uniform,
    Unreachable,
    WaitTimeout,
    WithoutReplacement,
    connect,
)

SIZES = (3, 40, 300)


@pytest.fixture
def far(monkeypatch):
    """Makes every server that is reached over TCP seem to be on another machine."""
    monkeypatch.setattr("rbserver.table.system.machine", lambda: "elsewhere")


@pytest.fixture
def three(serve, far):
    """The first is on this machine."""
    servers = [serve(capacity=size + 1, alpha=1, eps=0, **OPEN_PORT) for size in SIZES]
    return [servers[0].address, servers[1].tcp_address, servers[2].tcp_address]


@pytest.fixture
def services(cleanup, tmp_path, far):
    flags = "--capacity", 100, "--alpha", 1, "--rights", "finish"
    return [Service(cleanup, tmp_path / name, *flags) for name in "ab"]


def steps(first, count):
    t = np.arange(first, first + count)
    z = torch.from_numpy(t).bfloat16()
    return {"t": t, "z": z, "goal": -t, "reward": t / 2, "next_t": t + 1, "done": t % 20 == 19}


def priority_of(t):
    """The smallest shard has half of the mass."""
    return np.where(t < 1000, 300.0, 1 + t % 3)


def fill(addresses, sizes=SIZES):
    for number, (address, size) in enumerate(zip(addresses, sizes, strict=True)):
        rows = steps(1000 * number, size)
        with connect(address, layout="time") as rb:
            rb.extend(rows, priority=priority_of(rows["t"]))
    return np.concatenate([1000 * number + np.arange(size) for number, size in enumerate(sizes)])


def test_draws_and_weights_are_those_of_one_big_table(three):
    t = fill(three)
    rb = connect(three, seed=0)
    assert (len(rb), rb.capacity, rb.write_count, rb[:]["t"].tolist()) == (
        343,
        346,
        343,
        t.tolist(),
    )
    draws = torch.stack([rb.sample(100)["t"] for _ in range(200)])
    assert_distribution(draws, dict.fromkeys(t, 1))
    assert_distribution(draws[:, :10] // 1000, dict(enumerate(SIZES)))  # Any part of a batch.

    rb, big = (
        connect(three, sampler=Prioritized(beta=0.7), seed=0),
        ReplayBuffer(400, sampler=Prioritized(1, 0.7, 0)),
    )
    big.extend(t, priority=priority_of(t))
    masses = dict(zip(t, priority_of(t), strict=True))
    for _ in range(2):
        batch, info = rb.sample(40_000, return_info=True)
        assert_distribution(batch["t"], masses)
        rows, expected = big.sample(200_000, return_info=True)
        weights = dict(zip(rows.tolist(), expected["priority_weight"].tolist(), strict=True))
        assert np.allclose(info["priority_weight"], [weights[n] for n in batch["t"].tolist()])
        assert torch.equal(rb[info["index"][:99]]["z"], batch["z"][:99])
        # Now the smallest mass is in the smallest shard, and the very next sample must know.
        new = np.where(t < 1000, 0.8, 2 + t % 2)
        rb.update_priority(info, torch.from_numpy(new)[np.searchsorted(t, batch["t"])])
        big.update_priority(range(343), new)
        masses = dict(zip(t, new, strict=True))
    assert rb.stale_updates == 0


def test_the_first_batch_after_a_jump_is_split_by_the_new_masses(three):
    fill(three)
    rb = connect(three, sampler=Prioritized(), seed=0)
    shards = [connect(address) for address in three]
    for masses in ((1, 1, 1), (8, 1, 0), (0, 3, 5), (1, 0, 0), (1, 2, 4)):
        for shard, size, mass in zip(shards, SIZES, masses, strict=True):
            shard.update_priority(range(size), mass / size)
        assert_distribution(rb.sample(5000)["t"] // 1000, dict(enumerate(masses)))


def test_every_sampler_and_window_and_write_back(three):
    fill(three)
    windows = (
        Slice(30, pad="tail"),
        NStep(3, 1.0),
        Hindsight("goal", "next_t", lambda a, g: g - a, 1),
    )
    for sampler in (Uniform(), Prioritized(), WithoutReplacement()):
        slices, returns, goals = (
            connect(three, sampler=sampler, window=w, prefetch=2) for w in windows
        )
        batch, info = slices.sample(400, keys=["t"], return_info=True)
        real = info["mask"]
        assert ((batch["t"].diff() == 1) | ~real[:, 1:]).all()
        assert (info["row_id"][~real] == -1).all() and (info["index"][~real] == -1).all()
        assert torch.equal(slices[info["index"][real]]["t"], batch["t"][real])
        assert (info["anchor_id"][:, None] == info["row_id"]).any(1).all()
        slices.update(info, {"z": -batch["t"].float()})
        assert torch.equal(slices[info["index"][real]]["z"], -batch["t"][real].bfloat16())
        batch = returns.sample(99)
        assert (
            (batch["next_t"] - batch["t"]) * (batch["next_t"] + batch["t"] - 1)
            == 4 * batch["reward"]
        ).all()
        batch = goals.sample(99)
        assert torch.equal(batch["reward"], (batch["goal"] - batch["next_t"]).double())
    assert slices.stale_updates == 0


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.wide
def test_a_pass_gives_each_row_of_each_shard_once(three, prefetch):
    t = fill(three).tolist()
    rb = connect(three, sampler=WithoutReplacement(), batch_size=50, prefetch=prefetch, seed=1)
    batches = [batch["t"] for batch in rb]
    assert [len(batch) for batch in batches] == [50] * 6 + [43]
    assert t == sorted(torch.cat(batches).tolist()) != torch.cat(batches).tolist()
    drawn = torch.cat([rb.sample(size)["t"] for size in (49, 49, 49, 343, 98, 98)]).tolist()
    assert sorted(drawn) == sorted(t * 2)
    ordered = connect(three, sampler=WithoutReplacement(shuffle=False))
    assert ordered.sample(344)["t"].tolist() == [*t, 0]
    ranks = [WithoutReplacement(rank=rank, world_size=2) for rank in range(2)]
    shares = [
        set(next(connect(three, sampler=s, seed=0).batches(999))["t"].tolist()) for s in ranks
    ]
    assert [len(shares[0]), len(shares[1]), len(shares[0] | shares[1])] == [171, 171, 342]


def test_a_writer_maps_the_shard_on_its_machine_and_local_reads_only_that(serve, monkeypatch):
    servers = [serve(capacity=10, **OPEN_PORT) for _ in range(2)]
    rb = connect([server.tcp_address for server in servers[:1]])
    assert rb.add(steps(5, 1)["t"][0]) == 0
    assert not any(
        client["name"].startswith("tcp:") and client["write_count"]
        for client in rb.stats()["clients"]
    )
    rb.clear()
    monkeypatch.setattr("rbserver.table.system.machine", lambda: "elsewhere")
    addresses = [servers[0].tcp_address, servers[1].address]
    connect(addresses[0]).extend(np.arange(100, 110))
    rb = connect(addresses, local=True)
    slots, info = rb.extend(np.arange(3), return_info=True)
    assert (slots.tolist(), len(rb), set(rb.sample(99).tolist())) == ([1, 3, 5], 3, {0, 1, 2})
    connect(addresses).update(info, torch.arange(7, 10))
    assert connect(addresses[1])[:].tolist() == [7, 8, 9]
    with pytest.raises(ArgumentError, match="on this machine"):
        connect(addresses[:1], local=True)


def test_remote_writers_spread_out_and_survive_fork_and_pickle(services):
    addresses = [service.address for service in services]
    writers = [connect(addresses, layout="time") for _ in range(4)]
    assert sorted(int(rb.add(0)) % 2 for rb in writers) == [0, 0, 1, 1]
    assert in_fork(lambda: (writers[0].add(1), len(writers[0]))[1]) == "5"
    assert len(pickle.loads(pickle.dumps(writers[0])).sample(3)) == 3


@pytest.mark.parametrize("how", ["killed", "frozen"])
@pytest.mark.wide
def test_a_lost_shard_costs_one_warning_and_is_used_again(services, how):
    addresses = [service.address for service in services]
    fill(addresses, (10, 10))
    writer = connect(addresses, layout="time")
    learner = connect(addresses, sampler=Prioritized(), window=Slice(2, end_key=None))
    home = int(writer.extend(steps(5000, 3))[0]) % 2
    _, info = learner.sample(500, return_info=True)
    services[home].kill() if how == "killed" else freeze(services[home].process)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for first in (5003, 5006):
            assert (learner.sample(200, return_info=True)[1]["index"] % 2 != home).all()
            assert (writer.extend(steps(first, 3)) % 2 != home).all()
            learner.update_priority(info, 5)
        assert len(learner) == 16 and learner.stale_updates > 0
        with pytest.raises(Unreachable, match="bring its rows back"):
            learner.clear()
    assert [f"Shard {home} " in str(warning.message) for warning in seen] == [
        True,
        True,
    ]  # Two handles.

    services[home].start() if how == "killed" else services[home].process.send_signal(
        signal.SIGCONT
    )
    eventually(lambda: len(learner) > 16 and len(writer) > 16)
    assert (writer.extend(steps(5009, 3)) % 2 == home).all()
    services[home].kill()
    with pytest.warns(UserWarning, match="is lost"):
        writer.extend(steps(5012, 3))
    services[home].start()
    eventually(lambda: len(learner) >= 32)
    pairs = connect(addresses, sampler=WithoutReplacement(), window=Slice(2, end_key=None))
    assert next(pairs.batches(99))["t"].diff().unique().tolist() == [1]  # None jumps a move.


@pytest.mark.filterwarnings("ignore:Shard")
def test_an_update_never_reaches_the_table_that_replaced_its_shard(serve, name):
    first = serve(name=name, capacity=4, alpha=1)
    rb = connect([name], sampler=Prioritized())
    _, info = rb.extend({"x": np.arange(4)}, return_info=True)
    seen = rb.latest(return_info=True)[1]["row_id"]
    assert rb.latest(newer_than=seen) is None
    first.stop()
    with pytest.raises(Unreachable, match="No shard"):
        rb.sample(1, timeout=0.1)
    serve(name=name, capacity=4, alpha=1)
    rb.extend({"x": np.arange(10, 12)})
    rb.update(info, {"x": np.zeros(4)})
    rb.update_priority(info, 0)
    assert (rb[:]["x"].tolist(), rb.stale_updates, rb.latest(newer_than=seen)["x"]) == (
        [10, 11],
        8,
        11,
    )


@pytest.mark.filterwarnings("ignore:Shard")
@pytest.mark.slow
def test_pipelined_writes_that_a_lost_shard_never_confirmed_are_reported(services):
    rb = connect([service.address for service in services], pipeline=True)
    assert rb.add(0) is None
    rb.flush()
    home = next(service for service in services if len(connect(service.address)))
    freeze(home.process)
    rb.add(1)
    with pytest.raises(Unreachable, match="may or may not be stored"):
        rb.flush()
    rb.add(2)
    rb.flush()
    assert rb[:].tolist() == [2]


@pytest.mark.filterwarnings("ignore:Shard")
def test_a_pass_goes_on_past_a_shard_that_came_back_empty(serve, name):
    servers = [serve(capacity=50), serve(name=name, capacity=50)]
    addresses = [server.address for server in servers]
    for address in addresses:
        connect(address).extend(np.arange(50))
    rb = connect(addresses, sampler=WithoutReplacement(), timeout=1)
    rb.sample(10)
    servers[1].stop()
    assert len(rb) == 50
    serve(name=name, capacity=50)
    eventually(lambda: rb.stats()["shards"] == [0, 1])
    assert len(rb.sample(200).unique()) == 50


def test_a_shard_that_returns_with_another_config_is_reported(serve, name):
    first = serve(name=name, capacity=5, alpha=1)
    rb = connect([serve(capacity=5, alpha=1).address, name])
    first.stop()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        len(rb)
        serve(name=name, capacity=5, alpha=0.5)
        eventually(lambda: len(seen) == 2)
    assert "is back, but cannot be used" in str(seen[1].message)


def test_a_lost_shard_is_named_by_indexing_and_by_finish(services):
    fill([service.address for service in services], (2, 2))
    rb = connect([service.address for service in services])
    services[1].kill()
    with pytest.warns(UserWarning, match="Shard 1"):
        assert rb[2]["t"] == 1
    with pytest.raises(Unreachable, match="Shard 1 is lost"):
        rb[1]
    with pytest.raises(Unreachable, match="Finish again"):
        rb.finish()
    assert connect(services[0].address).stats()["finished"]


def test_a_call_behind_pipelined_writes_has_the_handles_timeout(serve, far):
    server = serve(capacity=9, min_size=1, samples_per_insert=1, tolerance=2, **OPEN_PORT)
    rb = connect([server.tcp_address], pipeline=True, timeout=30)
    for step in range(6):
        rb.add(step)
    counting = in_thread(len, rb)
    time.sleep(1.2)  # Past a shard's own patience.
    for _ in range(4):
        connect(server.address).sample(1)
    assert counting.result(30) == 6


def test_a_shard_that_is_down_at_first_joins_later(services, monkeypatch):
    monkeypatch.setattr("rbserver.shards.members._STRAGGLERS_S", 0)
    services[0].kill()
    with pytest.warns(UserWarning, match="Shard 0"):
        rb = connect([service.address for service in services])
    rb.add(1)
    services[0].start()
    eventually(lambda: rb.stats()["shards"] == [0, 1])
    assert connect(services[0].address).schema == rb.schema
    for service in services:
        service.kill()
    with pytest.raises(WaitTimeout, match="No shard answered"):
        connect([service.address for service in services], timeout=0)


def test_waiting_flow_control_and_the_end_of_a_run(serve):
    servers = [serve(capacity=9, min_size=3, samples_per_insert=1, tolerance=2) for _ in range(2)]
    rb, shards = connect([s.address for s in servers]), [connect(s.address) for s in servers]
    with pytest.raises(Empty):
        rb.sample(1, timeout=0.05)
    waiting = in_thread(rb.sample, 2)
    shards[0].extend(np.arange(2))
    shards[1].extend(np.arange(10, 13))
    assert (waiting.result(30) >= 10).all()  # The other is below its min_size.
    rb.sample(1)
    with pytest.raises(WaitTimeout, match="No shard has rows"):
        rb.sample(1, timeout=0.05)
    waiting = in_thread(rb.sample, 1)
    rb.finish()
    for call in (lambda: waiting.result(30), lambda: rb.add(1)):
        with pytest.raises(Finished):
            call()


def test_a_snapshot_covers_every_shard(three, tmp_path):
    t = fill(three)
    rb = connect(three, sampler=Prioritized(), seed=0)
    for _ in range(2):
        rb.dumps(tmp_path / "saved", metadata=5)
    rb.clear()
    (tmp_path / "saved/shard-2/snapshot.rbs").rename(tmp_path / "aside")
    with pytest.raises(ValueError, match="shard-2"):
        rb.loads(tmp_path / "saved")
    assert len(rb) == 0
    (tmp_path / "aside").rename(tmp_path / "saved/shard-2/snapshot.rbs")
    assert (rb.loads(tmp_path / "saved"), rb[:]["t"].tolist()) == (5, t.tolist())
    assert_distribution(rb.sample(20_000)["t"], dict(zip(t, priority_of(t), strict=True)))
    with pytest.raises(ArgumentError, match="3 shards"):
        ReplayBuffer(9).loads(tmp_path / "saved")
    assert (tmp_path / "saved/shards.json").read_text() == '{"version": 1, "shards": 3}'


def test_a_format_1_snapshot_of_shards_opens_whole(serve):
    """The fixture is never made again."""
    servers = [serve(capacity=4, alpha=1, eps=0) for _ in range(2)]
    rb = connect([server.address for server in servers], sampler=Prioritized(), seed=0)
    assert rb.loads(ROOT / "tests/fixtures/format-1/shards") == {"step": 7}
    rows = [0, 1, 2, 10, 11, 12, 13]
    assert rb[:]["t"].tolist() == rows
    assert_distribution(rb.sample(20_000)["t"], {t: t + 1 for t in rows})


@pytest.mark.slow
def test_what_shards_cannot_do_is_refused(serve, three):
    fill(three)
    rb, plain, other = (
        connect(three, sampler=Prioritized()),
        serve(capacity=4),
        serve(capacity=4, alpha=1, eps=0),
    )
    _, info = rb.sample(200, return_info=True)
    connect(other.address).add(dict(reversed(rb[0].items())))
    for call, error, words in [
        (rb.latest, ArgumentError, "newest"),
        (rb.state_dict, ArgumentError, "dumps"),
        (lambda: rb[9], NoSuchRow, "Slot 9"),
        (lambda: rb[-1], NoSuchRow, "Slot -1"),
        (lambda: rb.update_priority(info, torch.arange(200.0) - 1), ArgumentError, "finite"),
        (lambda: connect([]), ArgumentError, "from 1"),
        (lambda: connect([three[0], three[0]]), ArgumentError, "one table"),
        (lambda: connect([three[0], plain.address]), ArgumentError, "alpha"),
        (lambda: connect([three[0], other.address]), SchemaError, "different order"),
        (lambda: connect(three, "weights"), NoSuchTable, "weights"),
        (lambda: connect([serve(capacity=4, kind="queue").address]), ArgumentError, "queue"),
    ]:
        with pytest.raises(error, match=words):
            call()
    rb.update_priority(rb.sample(50_000, return_info=True)[1], 0)
    with pytest.raises(Empty, match="priority 0"):
        rb.sample(1)


@pytest.mark.filterwarnings("ignore:Shard")
@pytest.mark.slow
def test_one_graph_serves_through_a_loss(compiler, services):
    addresses = [service.address for service in services]
    fill(addresses, (10, 10))
    rb, eager = (connect(addresses, sampler=Prioritized(), seed=0) for _ in range(2))

    def step(rb):
        batch, info = rb.sample(16, return_info=True)
        rb.update_priority(
            info,
            torch.from_numpy(np.ones(1)) * torch.where(batch["t"] < 1000, 300, 1 + batch["t"] % 3),
        )
        return batch["z"] * info["priority_weight"], len(rb)

    compiled = compiler(step, "inductor")
    for _ in range(3):
        torch.testing.assert_close(compiled(rb), step(eager))
    services[0].kill()
    assert compiled(rb)[1] == 10
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_thread_that_waits_in_a_pass_holds_another_only_until_its_timeout(serve):
    address = serve(capacity=9, min_size=5).address
    rb = connect([address], sampler=WithoutReplacement())
    rb.add(0)
    waiting = in_thread(rb.sample, 1, timeout=60)

    def is_told_of_the_other():
        with pytest.raises(WaitTimeout) as caught:
            rb.sample(1, timeout=0)
        return "Another thread" in str(caught.value)

    eventually(is_told_of_the_other)
    rb.extend(np.zeros(4, int))
    assert waiting.result().tolist() == [0]


def test_the_commands_know_a_snapshot_of_shards(serve, tmp_path):
    addresses = [serve(capacity=9).address for _ in range(2)]
    for address in addresses:
        connect(address).extend(np.arange(3))
    connect(addresses).dumps(tmp_path / "saved")
    assert cli("inspect", tmp_path / "saved", "--verify").count("every byte matches") == 2
    assert "The snapshot has 2 shards" in cli("load", addresses[0], tmp_path / "saved", status=1)
