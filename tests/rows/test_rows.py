"""What goes in comes back, and what cannot is refused whole."""

import collections
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from tensordict import LazyStackedTensorDict, TensorDict

from helpers import python
from rbclient import ArgumentError, Field, ReplayBuffer, ReplayError, SchemaError
from rbserver.table.dtypes import DTYPES


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def suggested_schema(error):
    return eval(re.search(r"schema=(.*)$", str(error.value))[1], {"Field": Field})


@pytest.mark.resident
def test_extreme_values_keep_their_dtypes_and_bits(make):
    row = {
        "byte": torch.tensor([255], dtype=torch.uint8),
        "big": torch.tensor([2**53 + 1]),
        "brain": torch.tensor([1.2, float("nan")], dtype=torch.bfloat16),
        "flag": torch.tensor([True, False]),
        "scalar": torch.tensor(-0.0),
        "nothing": torch.zeros(0, 3),
    }
    rb = make(4)
    rb.add(row)
    rb.add(row)
    for back in (rb[0], rb[1], rb.latest(), {k: v[0] for k, v in rb.sample(2).items()}):
        for key, value in row.items():
            assert (back[key].dtype, back[key].shape) == (value.dtype, value.shape)
            assert bits(back[key]) == bits(value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_round_trips(name):
    dtype = getattr(torch, name)
    raw = torch.randint(0, 2 if name == "bool" else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8)
    rows = raw.view(dtype)
    rb = ReplayBuffer(9)
    rb.extend(rows)  # Checked in Python.
    rb.extend(rows)  # Taken by the kernel as it is.
    rb.extend(list(rows))
    assert rb[:].dtype == dtype
    assert bits(rb[:]) == bits(raw) * 3


@given(
    st.lists(st.integers(0, 300) | st.integers(1000, 1200), min_size=1, max_size=5),
    st.integers(0, 2**32),
)
def test_fields_of_any_width_are_gathered_as_indexing_would(widths, seed):
    random = np.random.default_rng(seed)
    rows = tuple(random.integers(0, 256, (40, width), np.uint8) for width in widths)
    rb = ReplayBuffer(40, output="numpy", seed=seed)
    rb.extend(rows)
    batch, info = rb.sample(37, return_info=True)
    for got, column in zip(batch, rows, strict=True):
        assert np.array_equal(got, column[info["index"]])


@pytest.mark.resident
def test_samples_come_in_the_containers_of_the_first_write(make):
    rb = make(4)
    rb.add({"a": (1, [2.0, np.float64(3)]), 7: {"deep": True}, "hollow": {}})
    batch = rb.sample(2)
    assert list(batch) == ["a", 7, "hollow"]
    assert (type(batch["a"]), type(batch["a"][1]), batch["hollow"]) == (tuple, list, {})
    leaves = (batch["a"][0], *batch["a"][1], batch[7]["deep"])
    assert [x.dtype for x in leaves] == [torch.int64, torch.float32, torch.float64, torch.bool]
    assert [x.tolist() for x in leaves] == [[1, 1], [2, 2], [3, 3], [True, True]]


@pytest.mark.resident
def test_a_state_dict_round_trips(make):
    source, copy = (
        torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)) for _ in "ab"
    )
    rb = make(4)
    rb.add(source.state_dict())
    rb.add(source.state_dict(keep_vars=True))
    copy.load_state_dict(rb.latest())
    assert torch.equal(copy[0].weight, source[0].weight)


def nested(start, count):
    values = torch.arange(start, start + count)
    return TensorDict({"x": values, "next": {"x": values + 100}}, [count])


@pytest.mark.resident
def test_tensordicts_of_every_kind_and_dicts_share_a_schema(make, tmp_path):
    rb = make(20)
    rb.extend(nested(0, 2))
    rb.extend(LazyStackedTensorDict.lazy_stack(list(nested(2, 2))))
    rb.extend(nested(4, 2).memmap(tmp_path / "mapped"))
    rb.extend(nested(6, 2).to_dict())
    rb.extend(list(nested(8, 2)))
    rb.extend(nested(0, 20)[10:12].lock_())
    rb.add(nested(12, 1)[0])
    assert isinstance(rb[:], TensorDict)
    assert (rb[:] == nested(0, 13)).all()
    assert rb.sample(5).batch_size == rb.sample(5)["next"].batch_size == (5,)
    assert rb[0].batch_size == ()


@pytest.mark.parametrize(
    ("output", "container", "leaf"),
    [
        ("torch", dict, torch.Tensor),
        ("tensordict", TensorDict, torch.Tensor),
        ("numpy", dict, np.ndarray),
    ],
)
@pytest.mark.parametrize("first", [nested(0, 3), nested(0, 3).to_dict()], ids=["td", "dict"])
def test_output_chooses_the_containers(first, output, container, leaf):
    rb = ReplayBuffer(4, output=output)
    assert type(rb.extend(first)) is leaf
    batch, info = rb.sample(2, return_info=True)
    assert type(batch) is type(batch["next"]) is container
    assert type(batch["x"]) is type(info["index"]) is type(rb.length) is leaf


def test_outputs_that_cannot_hold_the_rows_are_refused():
    for output, row in (("tensordict", torch.zeros(1)), ("numpy", torch.zeros(1).bfloat16())):
        rb = ReplayBuffer(4, output=output)
        rb.add(row)
        with pytest.raises(ArgumentError, match='output="torch"'):
            rb.sample(1)


def test_a_list_at_the_top_is_a_list_of_rows():
    rb = ReplayBuffer(8)
    assert rb.extend([]).shape == (0,)
    assert rb.schema is None
    assert rb.extend([{"r": 0}, {"r": 0.5}]).tolist() == [0, 1]
    assert rb.schema == {"r": Field((), "float32")}
    with pytest.raises(SchemaError, match="'s'"):
        rb.extend([{"r": 1.0}, {"s": 1.0}])
    assert rb[:]["r"].tolist() == [0, 0.5]


def test_later_writes_may_differ_in_order_strides_width_or_by_a_lossless_cast():
    rb = ReplayBuffer(16)
    rb.add({"x": torch.tensor([1.0, 2.0]), "n": np.uint8(3)})
    unaligned = np.frombuffer(b"\0" + np.array([1, 2], "f4").tobytes(), "f4", offset=1)
    for x, n in [
        (torch.tensor([1.0, 9.0, 2.0])[::2], 3),
        (np.array([2.0, 1.0])[::-1], 3.0),
        (np.array([1.0, 2.0]), torch.tensor(3)),
        (np.array([1, 2], ">f4"), np.int16(3)),
        (unaligned, 3 + 0j),
        (torch.tensor([1, 2]), torch.tensor(3.0, dtype=torch.bfloat16)),
        (torch.tensor([1.0, 2.0], dtype=torch.bfloat16), 3),
        (torch.tensor([1.0, 2.0], requires_grad=True) * 1, 3),
        (torch._neg_view(torch.tensor([-1.0, -2.0])), np.uint8(3)),
    ]:
        row = rb[rb.add(collections.OrderedDict(n=n, x=x))]
        assert (row["x"].tolist(), row["n"].item()) == ([1, 2], 3)


def test_a_lazily_conjugated_tensor_is_stored_by_value():
    rb = ReplayBuffer(4)
    for _ in range(2):
        assert rb[rb.add(torch.tensor([1 + 2j]).conj())].item() == 1 - 2j


INTEGERS = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64"]


@given(st.data(), st.sampled_from([*INTEGERS, "float16", "float32", "float64"]))
def test_a_cast_to_or_from_an_integer_is_taken_exactly_when_it_loses_nothing(data, source):
    target = data.draw(st.sampled_from(INTEGERS + ["float32", "float64"] * (source in INTEGERS)))
    value = data.draw(npst.from_dtype(np.dtype(source)))
    number = value.item()
    if target.startswith("float"):
        fits = np.dtype(target).type(number).item() == number
    else:
        low, high = (0, 1) if target == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
        fits = low <= number <= high and number == int(number)
    for leaf in (value, number, torch.from_numpy(np.array(value))):
        rb = ReplayBuffer(2, schema=Field((), target), output="numpy")
        rb.add(np.zeros((), target))
        if fits:
            assert rb[rb.add(leaf)].item() == number
        else:
            with pytest.raises(SchemaError):
                rb.add(leaf)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 1e300), ("float16", 1e6), ("float8_e4m3fn", 1e4), ("int64", 2**70)],
)
def test_overflow_is_refused(dtype, value):
    rb = ReplayBuffer(2, schema=Field((), dtype))
    rb.add(1)
    with pytest.raises(SchemaError, match="cannot keep"):
        rb.add(value)


def test_bytes_are_not_mistaken_for_a_type_of_their_width():
    rb = ReplayBuffer(4, schema=Field((), "bfloat16"))
    rb.add(1.0)
    assert rb[rb.add(np.uint16(3))].item() == 3


@pytest.mark.resident
def test_a_missing_or_extra_key_is_refused_by_name(make):
    rb = make(4)
    rb.add({"a": 1, "b": 2})
    for row, name in (({"a": 1, "b": 2, "c": 3}, "c"), ({"a": 1}, "b"), ({"a": 1, "z": 2}, "z")):
        with pytest.raises(SchemaError, match=f"field '{name}'") as error:
            rb.add(row)
        assert len(ReplayBuffer(1, schema=suggested_schema(error)).extend([row])) == 1
    assert (len(rb), rb.cursor) == (1, 1)


@pytest.mark.resident
def test_another_shape_is_refused_with_both_shapes(make):
    rb = make(4)
    rb.add({"obs": torch.zeros(3)})
    with pytest.raises(SchemaError, match=r"'obs' with shape \(3,\).*\(1, 3\)"):
        rb.add({"obs": torch.zeros(1, 3)})


def test_a_fraction_for_an_integer_field_shows_the_schema_that_takes_both(make):
    rb = make(4)
    rb.add({"reward": 0})
    with pytest.raises(SchemaError, match=r"'reward' as int64.*0\.5") as error:
        rb.add({"reward": 0.5})
    fixed = ReplayBuffer(4, schema=suggested_schema(error))
    fixed.add({"reward": 0})
    fixed.add({"reward": 0.5})
    assert fixed[:]["reward"].tolist() == [0, 0.5]


def cyclic():
    tree = {}
    tree["task"] = tree
    return tree


def freed():
    tensor = torch.zeros(2, 1)
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk(size):
    tensor = torch.zeros(100_000, 1)
    view = tensor[-2:]
    tensor.untyped_storage().resize_(size)
    return view


OBS = torch.zeros(2, 1)
BAD_ROWS = {
    "bytes": lambda: {"obs": OBS, "task": np.array([b"left", b"right"])},
    "other non-tensor": lambda: TensorDict({"obs": OBS, "task": object()}, [2]),
    "objects": lambda: {"obs": OBS, "task": np.array([None, None])},
    "dates": lambda: {"obs": OBS, "task": np.zeros(2, "datetime64[s]")},
    "masked": lambda: {"obs": OBS, "task": np.ma.zeros((2, 1), "f4")},
    "none": lambda: {"obs": OBS, "task": None},
    "sparse": lambda: {"obs": OBS, "task": OBS.to_sparse()},
    "meta": lambda: {"obs": OBS, "task": OBS.to("meta")},
    "freed": lambda: {"obs": OBS, "task": freed()},
    "view of freed": lambda: {"obs": OBS, "task": shrunk(0)},
    "view of shrunk": lambda: {"obs": OBS, "task": shrunk(8)},
    "lazy zeros": lambda: {"obs": OBS, "task": torch._efficientzerotensor((4, 1))[2:]},
    "functional": lambda: {"obs": OBS, "task": torch._to_functional_tensor(torch.ones(4, 1))[2:]},
    "nested": lambda: {"obs": OBS, "task": torch.nested.nested_tensor([OBS[0], OBS[:, 0]])},
    "uneven": lambda: {"obs": OBS, "task": torch.zeros(3, 1)},
    "no batch axis": lambda: {"obs": OBS, "task": 1.0},
    "lazy stack, partial key": lambda: LazyStackedTensorDict.lazy_stack(
        [TensorDict(obs=OBS[0]), TensorDict(obs=OBS[0], task=OBS[0])]
    ),
    "lazy stack, ragged": lambda: LazyStackedTensorDict.lazy_stack(
        [TensorDict(obs=OBS[0], task=torch.zeros(n)) for n in (1, 2)]
    ),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("first", [True, False], ids=["first", "later"])
@pytest.mark.parametrize("name", BAD_ROWS)
def test_what_a_table_cannot_hold_is_refused_by_name(name, first):
    rb = ReplayBuffer(4)
    if not first:
        rb.extend({"obs": OBS, "task": OBS})
    with pytest.raises(SchemaError, match="task"):
        rb.extend(BAD_ROWS[name]())
    assert (rb.schema is None, rb.cursor) == (first, 0 if first else 2)


@pytest.mark.parametrize(
    "row", [cyclic(), {}, None, b"bytes", {1.5: 1}, {("a",): 1}, 2**64, {1, 2}]
)
def test_a_refused_first_write_fixes_no_schema(row):
    rb = ReplayBuffer(4)
    with pytest.raises(ReplayError):
        rb.add(row)
    assert rb.schema is None


def test_keys_stay_text(make):
    key = "../\x1b[31m\n\udcff'\""
    rb = make(2)
    rb.add({key: 1})
    assert list(rb[0]) == [key]
    with pytest.raises(SchemaError) as error:
        rb.add({"other": 1})
    assert str(error.value).isprintable()


def test_a_declared_schema_takes_dtypes_in_any_spelling():
    schema = {"a": Field(2, torch.uint8), "b": Field([1], np.float64), "c": Field((), bool)}
    assert ReplayBuffer(2, schema=schema).schema == {
        "a": Field((2,), "uint8"),
        "b": Field((1,), "float64"),
        "c": Field((), "bool"),
    }
    with pytest.raises(SchemaError, match="Did you mean 'float32'"):
        Field((), "flaot32")
    with pytest.raises(SchemaError, match=r"'a' is \(4,\)|\('a', 0\) is 4"):
        ReplayBuffer(2, schema={"a": (4,)})


def test_torchs_default_device_and_dtype_change_nothing(cleanup):
    cleanup.callback(torch.set_default_dtype, torch.float32)
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"):
        rb = ReplayBuffer(4)
        index = rb.add({"r": 0.5})
        batch, info = rb.sample(1, return_info=True)
        results = (index, batch["r"], info["index"], rb.length, rb[0]["r"], rb.latest()["r"])
    assert {result.device.type for result in results} == {"cpu"}
    assert batch["r"].dtype == torch.float32


def test_a_batch_is_the_callers_own():
    rb = ReplayBuffer(2)
    rb.add(torch.ones(100_000))
    held = rb.sample(1)
    for _ in range(40):  # Enough to cycle the blocks that are kept for reuse.
        rb.sample(1).zero_()
    rb.add(torch.zeros(100_000))
    assert rb[0].all()
    rb.close()
    assert held.share_memory_().all()


def test_numpy_clients_never_import_torch(serve):
    code = """
        import sys, numpy as np, rbclient
        own = rbclient.ReplayBuffer(4, output="numpy")
        for rb in own, rbclient.connect(sys.argv[1], output="numpy"):
            rb.extend({"x": np.ones((2, 3), "f4")})
            rb.add({"x": np.ones(3, "i2")})
            print(rb.sample(2)["x"].sum(), rb[0]["x"].sum(), rb.latest()["x"].sum(), rb.length)
        print("torch" in sys.modules)
    """
    assert python(code, serve(capacity=4).address).split() == ["6.0", "3.0", "3.0", "3"] * 2 + [
        "False"
    ]


@pytest.mark.slow
def test_a_torch_without_the_dlpack_table_works_through_numpy():
    code = """
        import torch, rbclient
        torch.Tensor.__dlpack_c_exchange_api__ = None
        rb = rbclient.ReplayBuffer(4)
        for _ in range(2):
            index = rb.add(torch.tensor([1.5], dtype=torch.bfloat16))
        batch, info = rb.sample(1, return_info=True)
        print(repr((index, batch, info["index"].dtype, rb[1], rb.latest())).replace("torch.", ""))
    """
    one = "tensor([1.5000], dtype=bfloat16)"
    assert python(code) == f"(tensor(1), tensor([[1.5000]], dtype=bfloat16), int64, {one}, {one})"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_can_be_written():
    rb = ReplayBuffer(4)
    for _ in range(2):
        rb.extend(torch.arange(2, device="cuda"))
    assert rb[:].tolist() == [0, 1, 0, 1]
