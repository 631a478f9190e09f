"""A mirror gives what its served table gives, and copies each row once."""

import pickle

import numpy as np
import pytest
import torch

from helpers import OPEN_PORT, script
from rbclient import (
    ArgumentError,
    Field,
    Frames,
    Hindsight,
    NStep,
    Prioritized,
    Ragged,
    Sampler,
    Slice,
    StorageError,
    Text,
    WaitTimeout,
    connect,
)
from resident_cases import SAMPLERS, WINDOWS, steps


class Earlier(Sampler):
    def pick(self, table, count, rng):
        return rng.integers(0, len(table) - 1, count)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.slow
def test_every_sampler_and_window_equals_the_host_through_updates_clears_and_loads(
    serve, tmp_path, prefetch
):
    address = serve(capacity=30, alpha=1).address
    writer, her = connect(address, layout="env_time"), Hindsight("obs", "next_obs", torch.sub)
    pairs = [
        [
            connect(
                address,
                sampler=sampler(),
                window=window,
                seed=0,
                timeout=0,
                resident=choice,
                prefetch=ahead,
            )
            for choice, ahead in ((False, 0), (True, prefetch))
        ]
        for sampler in (*SAMPLERS.values(), Earlier)
        for window in (*WINDOWS.values(), her)
    ]
    for t in range(1 if prefetch else 9):  # What was drawn ahead is older than the host's batch.
        _, info = writer.extend(steps(t), return_info=True, priority=steps(t)["reward"] + 1)
        for change in range(3):
            for host, mirror in pairs:
                keys = ["reward", "note"] if change == 2 else None
                got, wanted = (rb.sample(7, keys=keys, return_info=True) for rb in (mirror, host))
                torch.testing.assert_close(got, wanted, rtol=0, atol=0)
            if not prefetch:
                writer.update(info, {"note": torch.rand(2, 4)})
        if t in (1, 4, 7):
            writer.dumps(tmp_path) if t == 1 else writer.clear() if t == 4 else writer.loads(
                tmp_path
            )


def test_new_and_updated_rows_are_copied_once_and_no_others(serve):
    address = serve(capacity=100).address
    writer, rb = connect(address), connect(address, resident=True, seed=0)
    view = rb.view(batch_size=5000)

    def rows_copied():
        assert torch.equal(rb.sample(5000)["x"].unique(), writer[:]["x"].unique())
        view.sample()
        return rb.stats()["mirrored_bytes"] / 40

    writer.extend({"x": torch.rand(60, 10)})
    assert rows_copied() == rows_copied() == 60
    _, info = writer.extend({"x": torch.rand(50, 10)}, return_info=True)
    assert rows_copied() == 110
    for _ in range(2):
        writer.update({"row_id": info["row_id"][:7]}, {"x": torch.rand(7, 10)})
    assert rows_copied() == rows_copied() == 117
    writer.extend({"x": torch.rand(1000, 10)})
    assert rows_copied() == 217


WRITER = """
    import sys, numpy as np, rbclient

    rb = rbclient.connect(sys.argv[1], layout="time", output="numpy")
    for t in range(10**9):
        wide = np.full(3000, t)
        _, info = rb.add(
            {"a": wide, "b": wide, "t": t, "next_t": t + 1, "reward": 1.0, "done": False},
            return_info=True,
        )
        rb.update(info, {"a": -wide, "b": -wide})
        if t == 20:
            print("ready")
"""


@pytest.mark.parametrize("window", [None, Slice(2), NStep(2, 1.0)], ids=["row", "slice", "n-step"])
@pytest.mark.wide
def test_rows_stay_whole_while_a_writer_laps_the_mirror(serve, window):
    address, two_laps = serve(capacity=8).address, 0
    with script(WRITER, address) as writer:
        writer.stdout.readline()
        rb = connect(address, resident=True, window=window)
        while two_laps < 20:  # Batches that hold two rows of one slot.
            batch, info = rb.sample(300, return_info=True)
            assert torch.equal(batch["t"], info["row_id"]) and torch.equal(batch["a"], batch["b"])
            assert torch.equal(batch["a"].amin(-1), batch["a"].amax(-1))
            assert torch.equal(batch["a"][..., 0].abs(), batch["t"])
            assert torch.equal(batch["next_t"], batch["t"] + batch["reward"].long())
            two_laps += len(info["row_id"].unique()) > len(info["index"].unique())


def test_text_ragged_fields_and_shared_frames(serve):
    schema = {"task": Text(8), "tokens": Ragged(3, "int16", pad=-7)}
    address = serve(capacity=9, frames=[Frames(["obs"])]).address
    stacks = torch.arange(5.0)[:, None].expand(5, 8).unfold(0, 2, 1).transpose(1, 2)
    writer = connect(address, layout="time", schema={**schema, "obs": Field((2, 8))})
    writer.extend({"task": list("abcd"), "tokens": [[1], [2, 3], [], [4]], "obs": stacks})
    window = Slice(3, end_key=None, pad="tail")
    got, wanted = (
        connect(address, window=window, seed=0, resident=r).sample(20) for r in (True, False)
    )
    assert got.pop("task") == wanted.pop("task") and (got["tokens"]["values"][:, -1] == -7).any()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_flow_control_counts_each_row_once(serve):
    rb = connect(serve(capacity=9, samples_per_insert=2, tolerance=0).address, resident=True)
    rb.extend(torch.arange(4))
    rb.sample(9)
    with pytest.raises(WaitTimeout, match="held back"):
        rb.sample(1, timeout=0)
    assert rb.stats()["sample_count"] == 9


def test_batches_are_gathered_on_the_device_eager_or_compiled(serve, compiler):
    address = serve(capacity=40, alpha=1).address
    connect(address, layout="env_time").extend(steps(0))
    rb = connect(address, resident=True, device="meta", sampler=Prioritized(), window=NStep(2))
    rb = pickle.loads(pickle.dumps(rb))
    for sample in rb.sample, compiler(rb.sample, "eager"):
        batch, info = sample(5, return_info=True)
        assert all(own.is_meta and own.shape == (5,) for own in (*batch.values(), *info.values()))
    assert rb.stats()["mirrored_bytes"] == 8 * 17


def test_what_cannot_be_mirrored_is_refused_by_name(serve, monkeypatch):
    server, other = serve(capacity=4, **OPEN_PORT), serve(capacity=4, kind="queue")
    for address, name in (
        (server.tcp_address, "TCP"),
        ([server.address], "shards"),
        (other.address, "queue"),
    ):
        with pytest.raises(ArgumentError, match=name):
            connect(address, resident=True)
    connect(server.address).add(np.zeros(100, np.uint8))
    monkeypatch.setattr("rbserver.table.system.free_memory", lambda: 499)
    with pytest.raises(StorageError, match="mirror needs 500 bytes"):
        connect(server.address, resident=True)
