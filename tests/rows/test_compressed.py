"""Compressed fields: their bits, their size, and what damage does."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rbclient import ArgumentError, Compressed, Field, FormatError, Frames, NStep, ReplayBuffer
from rbserver.table.coder import Coder, Indirect

CODECS = ["lz4", "zstd", "jpeg"]


def pictures(count, *shape):
    """Smooth, and unlike each other."""
    grid = np.indices((count, *shape))
    return (128 + 100 * np.sin(sum(own / (9 + n) for n, own in enumerate(grid)) + grid[0])).astype(
        "u1"
    )


@settings(max_examples=25)
@given(
    st.sampled_from(["lz4", "zstd"]),
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float64]),
    st.sampled_from([None, 0, 1, 2]),
    st.integers(1, 256),
)
def test_every_bit_comes_back(codec, dtype, axis, variety):
    rng = np.random.default_rng(variety)
    bits = torch.from_numpy(rng.integers(0, variety, (20, 6, 7, 8 * dtype.itemsize), np.uint8))
    frames = [] if axis is None else [Frames("x", axis)]
    rb = ReplayBuffer(20, schema={"x": Compressed((6, 7, 8), dtype, codec, 0.5)}, frames=frames)
    rb.extend({"x": bits.view(dtype)})
    assert torch.equal(rb[:]["x"].view(torch.uint8), bits)


@pytest.mark.parametrize("codec", CODECS)
def test_threads_change_no_result(codec):
    rows, results = pictures(40, 4, 96, 96), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        try:
            rb = ReplayBuffer(40, schema=Compressed(rows.shape[1:], "uint8", codec, 1), seed=0)
            rb.extend(rows)
            results.append(rb.sample(64))
        finally:
            torch.set_num_threads(1)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((24, 32), None),
        ((24, 32, 3), None),
        ((3, 24, 32), None),
        ((24, 32, 4), -1),
        ((2, 24, 32, 3), 0),
    ],
)
def test_a_jpeg_is_close_to_its_picture(shape, axis):
    rows, errors = pictures(6, *shape), []
    for quality in (20, 95):
        field = Compressed(shape, "uint8", "jpeg", 0.5, quality=quality)
        frames = [] if axis is None else [Frames("x", axis)]
        rb = ReplayBuffer(6, schema={"x": field}, frames=frames, output="numpy")
        rb.extend({"x": rows})
        errors.append(np.abs(rb[:]["x"].astype(int) - rows).mean())
    assert errors[1] < 1.5 and errors[1] < errors[0]
    assert not rb.get([-1])[0]["x"].any()


@pytest.mark.parametrize("codec", CODECS)
def test_each_frame_is_stored_once(codec):
    film = np.random.default_rng(0).integers(0, 256, (3004, 16, 16), np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(film, 4, 0).transpose(0, 3, 1, 2)
    field = Compressed((4, 16, 16), "uint8", codec, 0.5 if codec == "jpeg" else 0.9)
    rb = ReplayBuffer(1000, schema={"a": field, "b": field}, frames=[Frames(["a", "b"])])
    for first in range(0, 3000, 500):
        rb.extend({"a": stacks[first : first + 500], "b": stacks[first + 1 : first + 501]})
    assert len(rb) == 1000 and rb.stats()["bytes"] < 1000 * 5 * 256
    rows = rb[:]
    assert torch.equal(rows["a"][1:], rows["b"][:-1])
    assert codec == "jpeg" or np.array_equal(rows["a"], stacks[2000:3000])


@pytest.mark.parametrize("codec", CODECS)
def test_any_damage_to_a_value_is_a_format_error(codec):
    rb = ReplayBuffer(1, schema=Compressed((16, 16), "uint8", codec, 1))
    rb.extend(pictures(1, 16, 16))
    table = rb._handle.table
    (whole,), schema = table.read(np.zeros(1, np.int64), False), table.schema()
    coder, raw = Coder(schema.fields, table.header.encodings(schema)), bytes(whole.arena)
    assert np.array_equal(coder.decode([whole], False)[0], rb[:])
    flipped = (raw[:n] + bytes([raw[n] ^ 0x81]) + raw[n + 1 :] for n in range(len(raw)))
    cases = [Indirect(whole.references, arena) for arena in (*flipped, raw[:-1], b"")]
    cases += [Indirect(np.array([[n]]), raw) for n in (-1, 1, 5, len(raw) + 1, 2**62)]
    for case in cases:
        with pytest.raises(FormatError, match="damaged"):
            coder.decode([case], False)


def test_damage_in_the_tables_file_is_reported(tmp_path):
    options = {"path": tmp_path / "t", "schema": Compressed(64, "uint8", "lz4", 1)}
    value = np.arange(64, dtype=np.uint8)
    with ReplayBuffer(2, **options) as rb:
        rb.add(value)
    data = (tmp_path / "t/data").read_bytes()
    at = data.index(value.tobytes())
    for damaged in (
        data[:at] + b"x" + data[at + 1 :],
        data[: at - 10] + b"\xff" * 4 + data[at - 6 :],
    ):
        (tmp_path / "t/data").write_bytes(damaged)
        with ReplayBuffer(2, **options) as rb, pytest.raises(FormatError, match="damaged"):
            rb.sample(1)


def summing_a_compressed_reward():
    schema = {"reward": Compressed(8, "float32"), "done": Field((), "bool"), "next_x": Field()}
    ReplayBuffer(9, schema=schema, layout="time", window=NStep(2))


@pytest.mark.parametrize(
    ("make_it", "message"),
    [
        (lambda: Compressed(64, codec="lz5"), "Did you mean 'lz4'"),
        (lambda: Compressed(4), "Make it a Field"),
        (lambda: Compressed(64, ratio=0.1), "raw size over the compressed"),
        (lambda: Compressed(64, quality=5), "loses nothing"),
        (lambda: Compressed((8, 8), "float32", "jpeg"), "pictures of uint8"),
        (lambda: ReplayBuffer(9, schema=Compressed((84, 84, 4), codec="jpeg")), "7,056 by 4"),
        (
            lambda: ReplayBuffer(
                9,
                schema={"a": Compressed((2, 64)), "b": Field((2, 64), "uint8")},
                frames=[Frames(["a", "b"])],
            ),
            "a Frames of its own",
        ),
        (summing_a_compressed_reward, "plain Field"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make_it, message):
    with pytest.raises(ArgumentError, match=message):
        make_it()
