"""Rows that the kernels convert themselves, against Python's casts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_distribution
from rbclient import ArgumentError, Field, Prioritized, ReplayBuffer, SchemaError
from rbclient._rows import casts

REALS = ["bool", "float16", "bfloat16", "float32", "float64"]
REALS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
EDGES = [0, 1, -1, 2, 127, 128, 255, 256, 257, 2049, 65504, 65519, 65520, 2**24 + 1, 2**31, 2**32]
EDGES += [-(2**31), 2**53 + 1, 2**63 - 1, -(2**63), 0.5, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1e-45]
EDGES += [1 + 2**-11 + 2**-40, 3.39e38, 3.4e38, 1e39, 2.0**63, 2.0**64, np.inf, -np.inf, np.nan]


@pytest.fixture
def no_python_casts(monkeypatch):
    return lambda: monkeypatch.setattr("rbclient._handle.writing.describe", None)


@pytest.mark.parametrize("dtype", REALS)
def test_each_value_is_stored_or_refused_as_pythons_cast_has_it(dtype):
    rb = ReplayBuffer(1, schema=Field((), dtype))
    rb.add(torch.zeros((), dtype=getattr(torch, dtype)))
    for value in EDGES:
        exact = torch.tensor(value, dtype=torch.float64 if type(value) is float else torch.int64)
        for leaf in (value, *(exact.to(getattr(torch, source)) for source in REALS)):
            try:
                wanted = casts.cast(leaf, dtype)
            except casts.Lossy:
                with pytest.raises(SchemaError):
                    rb.add(leaf)
                continue
            rb.add(leaf)
            if not (leaf != leaf and rb[0].isnan()):
                assert casts.cast(rb[0], dtype).tobytes() == wanted.tobytes(), (leaf, dtype)


@settings(max_examples=150)
@given(
    st.permutations(range(3)),
    st.lists(st.sampled_from([1, 2, -1, 0]), min_size=3, max_size=3),
    st.sampled_from(["u1", "i2", "f4", "f8", "c16"]),
    st.booleans(),
    st.booleans(),
)
def test_any_strides_give_the_same_rows(order, steps, dtype, as_tensor, widened):
    whole = np.arange(4 * 5 * 6).astype(dtype).reshape(4, 5, 6).transpose(order)
    leaf = whole[
        tuple(slice(1, None, abs(n) if as_tensor else n) if n else slice(1) for n in steps)
    ]
    shape = [size if step else 3 for size, step in zip(leaf.shape, steps, strict=True)]
    given = torch.from_numpy(leaf).expand(shape) if as_tensor else np.broadcast_to(leaf, shape)
    field = Field(shape[1:], "float64" if widened and dtype != "c16" else np.dtype(dtype))
    rb = ReplayBuffer(20, schema=field)
    for _ in range(2):
        slots = rb.extend(given)
    np.testing.assert_array_equal(rb[slots].numpy(), np.asarray(given))


def test_a_strided_tensor_whose_storage_has_shrunk_is_refused():
    rb, leaf = ReplayBuffer(9), torch.zeros(4, 4)[:, ::2]
    rb.extend(leaf.clone())
    leaf.untyped_storage().resize_(8 * 4)
    with pytest.raises(SchemaError, match="storage is freed"):
        rb.extend(leaf)


def test_usual_rows_never_reach_pythons_casts(make, no_python_casts):
    rb = make(64, sampler=Prioritized(1, 1, 0), layout="env_time")
    x = torch.arange(12.0).reshape(2, 3, 2)
    rb.extend({"x": x, "flag": x[..., 0] > 4}, priority=0.0)
    no_python_casts()
    flags = (x[..., 0] > 4).to(torch.uint8)  # As wide as a bool, and no stand-in for one.
    rb.extend({"x": x.mT.contiguous().mT, "flag": flags}, priority=1, streams=[7, 8])
    rb.extend(
        [{"x": x[n].double(), "flag": flags[n].numpy()} for n in range(2)], priority=x[..., 0]
    )
    rb.extend({"x": x.int(), "flag": flags}, priority=torch.tensor(2.0))
    rows = rb[:]
    assert torch.equal(rows["x"], x.transpose(0, 1).reshape(6, 2).repeat(4, 1))
    assert torch.equal(rows["flag"], rows["x"][:, 0] > 4)
    weights = [0] * 6 + [1] * 6 + rows["x"][:6, 0].tolist() + [2] * 6
    assert_distribution(rb.sample(4000, return_info=True)[1]["index"], dict(enumerate(weights)))
    with pytest.raises(ArgumentError, match="priorit"):
        rb.extend({"x": x, "flag": flags}, priority=-1.0)
    assert rb.write_count == 24


def test_a_list_with_one_odd_row_is_explained_and_stores_nothing():
    rb = ReplayBuffer(9)
    rb.extend([{"n": 1}])
    for odd in ({"n": 0.5}, {"m": 1}, {"n": np.ones(2, int)}, None):
        with pytest.raises(SchemaError):
            rb.extend([{"n": 2}, odd])
    assert rb.write_count == 1


def test_out_is_checked_on_every_call_before_anything_is_drawn():
    rb = ReplayBuffer(9, kind="queue")
    rb.extend({"a": torch.arange(9.0), "b": torch.arange(9.0)})
    out = rb.sample(2)
    version = out["a"]._version
    assert rb.sample(2, out=out)["a"].tolist() == [2, 3] and out["a"]._version > version
    for spoil in (torch.zeros(3), torch.zeros(2, requires_grad=True), out["a"], np.zeros(2, "f4")):
        with pytest.raises(ArgumentError, match="out="):
            rb.sample(2, out={**out, "b": spoil})
    assert rb.sample(2, out=out)["b"].tolist() == [4, 5]
