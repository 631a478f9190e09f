"""Text and ragged fields."""

import math
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack

from helpers import OPEN_PORT, ROOT, cli
from rbclient import (
    ArgumentError,
    Field,
    NStep,
    Prioritized,
    Ragged,
    ReplayBuffer,
    SchemaError,
    Slice,
    Text,
    Uniform,
    WithoutReplacement,
    connect,
)

WORDS = ["", "left", "naïve \U0001f916", "a\0b\0", "\udcff", "\ud83d\ude00", " x ", "12 bytes ok!"]
SCHEMA = {
    "n": Field((), "int64"),
    "task": Text(12),
    "next": {"tokens": Ragged(4, "int32", pad=-100), "reward": Field(), "done": Field((), "bool")},
}


def tokens(n):
    return torch.arange(n, n + n % 5)


def rows(numbers):
    n = torch.tensor(list(numbers))
    following = {"reward": torch.ones(len(n)), "done": n % 4 == 3}
    return {
        "n": n,
        "task": [WORDS[i % 8] for i in numbers],
        "next": {"tokens": [tokens(i) for i in numbers], **following},
    }


def padded(n):
    return [*tokens(n).tolist(), -100, -100, -100, -100][:4]


def assert_rows(batch, last=None, real=None):
    n = batch["n"].reshape(-1).tolist()
    last = n if last is None else last.tolist()
    real = [True] * len(n) if real is None else real.reshape(-1).tolist()
    words = np.array(batch["task"], object).reshape(-1).tolist()
    assert words == [WORDS[i % 8] if there else "" for i, there in zip(n, real, strict=True)]
    ragged = batch["next"]["tokens"]
    assert ragged["values"].reshape(-1, 4).tolist() == [padded(i) for i in last]
    assert ragged["length"].reshape(-1).tolist() == [i % 5 for i in last]


@pytest.mark.mirror
def test_every_sampler_and_window_gives_each_row_its_own(make):
    for sampler, window in [
        (Uniform(), None),
        (Prioritized(), Slice(6, pad="short")),
        (WithoutReplacement(), NStep(2)),
    ]:
        rb = make(16, schema=SCHEMA, layout="time", sampler=sampler, window=window, seed=0)
        rb.extend(rows(range(8)))
        rb.extend(rows(range(8, 16)))
        batch, info = rb.sample(16, return_info=True)
        last = (
            batch["n"] + batch["next"]["reward"].round().long() - 1 if "discount" in info else None
        )
        assert_rows(batch, last, info.get("mask"))
        assert rb.schema == SCHEMA


def test_reads_updates_queues_and_snapshots(make, tmp_path):
    rb, other, queue = make(9, schema=SCHEMA), make(20), make(9, kind="queue", schema=SCHEMA)
    rb.extend(rows(range(8)))
    rb.add(rb[1])  # What is read can be written.
    assert (rb[2]["task"], rb.latest()["task"], rb[:0]["task"]) == (WORDS[2], "left", [])
    new = rows([14, 15])
    rb.update([0, 3], new)
    rb.dumps(tmp_path / "saved")
    other.loads(tmp_path / "saved")
    assert (other.schema, other[:]["n"].tolist()) == (SCHEMA, [14, 1, 2, 15, 4, 5, 6, 7, 1])
    queue.extend(other[:])
    assert_rows(queue.sample(9))
    assert "'task': Text(12)" in cli("inspect", tmp_path / "saved")


@settings(max_examples=60)
@given(st.lists(st.text(st.characters(), max_size=8), min_size=1, max_size=5))
def test_any_text_comes_back_exactly(words):
    rb = ReplayBuffer(10, schema=Text(32))
    rb.extend(words)
    rb.extend(np.array(words, object))
    assert rb[:] == words * 2
    assert Text.decode(Text(32).encode([words, words])) == [words, words]


@pytest.mark.parametrize(
    "write",
    [
        lambda obs: {"obs": obs, "task": ["left", "right"]},
        lambda obs: {"obs": obs, "task": np.array(["left", "right"])},
        lambda obs: [{"obs": obs[0], "task": "left"}, {"obs": obs[1], "task": "right"}],
        lambda obs: torch.stack([TensorDict(obs=obs[0], task=w) for w in ("left", "right")]),
    ],
)
def test_undeclared_text_gets_256_bytes(write):
    rb = ReplayBuffer(8)
    for _ in range(2):
        rb.extend(write(torch.zeros(2, 1)))
    assert (list(rb[:]["task"]), rb.schema["task"]) == (["left", "right"] * 2, Text(256))
    rb.add({"obs": torch.zeros(1), "task": "é" * 128})
    with pytest.raises(SchemaError, match=r"'task'.*257 bytes.*Text\(257\)"):
        rb.add({"obs": torch.zeros(1), "task": "é" * 128 + "!"})
    assert len(rb) == 5


def test_tensordicts_hold_text_as_non_tensor_data():
    rb = ReplayBuffer(8, layout="env_time", window=Slice(2, end_key=None))
    rb.extend(TensorDict({"n": torch.arange(4).view(2, 2), "task": "same"}, [2, 2]))
    batch = rb.sample(3)
    assert (batch.shape, batch.get("task").tolist()) == ((3, 2), [["same"] * 2] * 3)
    assert (batch[0, 1]["task"], rb[0]["task"], len(rb[:0])) == ("same", "same", 0)


ITEMS = [torch.ones(2, 3), torch.zeros(0, 3), torch.arange(9.0).view(3, 3)]
DENSE = torch.stack([torch.cat([item, torch.full((5 - len(item), 3), 7)]) for item in ITEMS])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "make_value",
    [
        lambda: ITEMS,
        lambda: tuple(item.double().numpy() for item in ITEMS),
        lambda: [item.tolist() for item in ITEMS],
        lambda: torch.nested.nested_tensor(ITEMS),
        lambda: torch.nested.nested_tensor(ITEMS, layout=torch.jagged),
        lambda: {"values": DENSE, "length": [2, 0, 3]},
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ragged_values_come_in_any_form(make_value, dtype):
    rb = ReplayBuffer(6, schema={"x": Ragged(4, dtype, 3, -math.inf)})
    for _ in range(2):
        rb.extend({"x": make_value()})
    expected = DENSE.masked_fill(
        torch.arange(5)[:, None] >= torch.tensor([[[2]], [[0]], [[3]]]), -math.inf
    )
    assert torch.equal(rb[:]["x"]["values"].float(), expected[:, :4].repeat(2, 1, 1))
    assert rb[:]["x"]["length"].tolist() == [2, 0, 3] * 2


def test_a_lazy_stack_of_rows_is_ragged_and_an_undeclared_one_is_told_so():
    stack = lazy_stack([TensorDict(next={"x": torch.ones(n)}, task=str(n)) for n in (1, 3)])
    rb = ReplayBuffer(4, schema={"next": {"x": Ragged(3)}, "task": Text()})
    rb.extend(stack)
    assert (rb[:]["next"]["x"]["length"].tolist(), rb[:]["task"]) == ([1, 3], ["1", "3"])
    for writes in ([stack], [{"x": ITEMS}], [{"x": torch.ones(2, n)} for n in (3, 4)]):
        with pytest.raises(SchemaError, match="Ragged"):
            list(map(ReplayBuffer(4).extend, writes))


@pytest.mark.parametrize("key", ["task", ("task", "length")])
def test_text_cannot_mark_episodes(key):
    with pytest.raises(ArgumentError, match="traj_key"):
        ReplayBuffer(4, schema=SCHEMA, window=Slice(2, traj_key=key))


def test_two_batch_axes_and_dense_tensors():
    schema = {"x": Ragged(3, "uint8"), "task": Text(4)}
    rb = ReplayBuffer(8, layout="env_time", schema=schema, output="numpy")
    rb.extend({"x": [[[1], []], [[2, 3], [4, 5, 6]]], "task": [["a", "b"], ["c", "d"]]})
    rb.add({"x": torch.tensor([[7, 7], [8, 8]]), "task": ["e", "f"]})
    assert rb[:]["task"] == list("acbdef")
    assert rb[:]["x"]["values"].sum(1).tolist() == [1, 5, 0, 15, 14, 16]
    assert rb[:]["x"]["length"].tolist() == [1, 2, 0, 3, 2, 2]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("task", ["a", "é" * 7], "14 bytes.*bound is 12"),
        ("task", ["a", b"b"], "Expected a str"),
        ("task", ["a", None], "Expected a str"),
        ("task", "ab", "one item for each row"),
        ("task", ["a"], "batch sizes differ"),
        ("task", torch.zeros(2, 12), "one item for each row"),
        ("task", {"bytes": torch.full((2, 1), 255).byte(), "length": [1, 1]}, "not UTF-8"),
        ("task", {"bytes": torch.zeros(2, 1).byte(), "length": [1, 2]}, "from 0 to n"),
        ("task", {"text": 1}, '"bytes" and "length"'),
        ("x", [torch.ones(1), torch.ones(5)], "5 items.*bound is 4"),
        ("x", torch.ones(2, 5), "5 items.*bound is 4"),
        ("x", {"values": torch.ones(2, 9), "length": [1, 5]}, "5 items.*bound is 4"),
        ("x", {"values": torch.ones(2, 2), "length": [1, 3]}, "lie from 0"),
        ("x", {"values": torch.ones(2, 2), "length": [1, -1]}, "lie from 0"),
        ("x", {"values": torch.ones(2, 2)}, '"values" and "length"'),
        ("x", [[1], [0.5]], r"cannot keep 0\.5"),
        ("x", [[1], [[1, 2]]], r"shape \[length\]"),
        ("x", [[1], [1, [2]]], "list of numbers"),
        ("x", [[1], ["a"]], "list of numbers"),
        ("x", [[1], torch.ones(1, device="meta")], "meta"),
        ("x", [1, 2], r"shape \[length\]"),
        ("x", None, "one item for each row"),
        ("n", ["a", "b"], "holds field 'n' as Field"),
    ],
)
def test_what_does_not_fit_is_refused_and_never_cut(key, value, words):
    rb = ReplayBuffer(8, schema={"n": Field(), "task": Text(12), "x": Ragged(4, "int32")})
    good = {"n": torch.ones(2), "task": ["a", "b"], "x": [[1], []]}
    for count in (0, 2):  # Before the fast path is set up, and after.
        with pytest.raises(SchemaError, match=words) as error:
            rb.extend({**good, key: value})
        assert (repr(key) in str(error.value), len(rb)) == (True, count)
        rb.extend(good)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Text(0),
        lambda: Text("8"),
        lambda: Ragged(0),
        lambda: Ragged(2**40, shape=2**20),
        lambda: Ragged(2, "uint8", pad=-1),
        lambda: Ragged(2, "int64", pad=0.5),
        lambda: Ragged(2, "float16", pad=1e9),
        lambda: Ragged(2, "bool", pad=2),
        lambda: Ragged(2, "float8_e5m2", pad=1),
        lambda: Ragged(2, pad="0"),
    ],
)
def test_a_bad_declaration_is_refused(declare):
    with pytest.raises(ArgumentError):
        declare()


def test_bounds_and_pads_are_part_of_the_schema(tmp_path):
    schema = {"a": Text(3), "b": Ragged(2, "float16", (2,), math.nan), "c": Ragged(1, bool, pad=1)}
    ReplayBuffer(2, path=tmp_path, schema=schema).close()
    for other in ({"a": Text(4)}, {"b": Ragged(2, "float16", (2,))}):
        with pytest.raises(SchemaError, match=re.escape(repr(*other.values()))):
            ReplayBuffer(2, path=tmp_path, schema=schema | other)
    assert eval(repr(ReplayBuffer(2, path=tmp_path).schema)) == schema


def test_a_config_declares_them(serve, tmp_path):
    (tmp_path / "server.toml").write_text(
        '[tables.replay]\ncapacity = 4\n[tables.replay.schema]\ntask = { max_bytes = "1k" }\n'
        'x = { max_len = 8, dtype = "float32", shape = [2], pad = -1.5 }\n'
        'y = { max_len = 8, dtype = "int64", pad = -100 }\nz.max_len = "int64"'
    )
    assert connect(serve(tmp_path / "server.toml").address).schema == {
        "task": Text(1000),
        "x": Ragged(8, "float32", 2, -1.5),
        "y": Ragged(8, "int64", pad=-100),
        "z": {"max_len": Field((), "int64")},
    }


def test_text_stays_on_the_host_and_goes_into_out_as_bytes():
    rb = ReplayBuffer(8, schema=SCHEMA, device="meta", prefetch=2)
    rb.extend(rows([1]))
    for batch in (rb.sample(2), rb[[0, 0]]):
        assert (batch["task"], batch["next"]["tokens"]["values"].is_meta) == (["left"] * 2, True)
    with pytest.raises(ArgumentError, match="bytes"):
        rb.sample(2, keys=["task"], out={"task": ["", ""]})
    out = {"task": {k: torch.from_numpy(v) for k, v in Text(12).encode(["", ""]).items()}}
    assert Text.decode(rb.sample(2, keys=["task"], out=out)["task"]) == ["left"] * 2


@pytest.mark.parametrize("form", ["list", "jagged", "padded"])
@pytest.mark.wide
def test_compiled_calls_take_and_give_them_without_recompiling(compiler, serve, form, cleanup):
    cleanup.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))
    tcp = form == "padded"
    rb = (
        connect(serve(capacity=8, **OPEN_PORT).tcp_address, schema=SCHEMA)
        if tcp
        else ReplayBuffer(8, schema=SCHEMA)
    )

    def step(data):
        slots = rb.extend(data)
        rb.update(slots, {"task": data["task"], "next": {"tokens": data["next"]["tokens"]}})
        return slots + 0, rb.sample(5)

    step = compiler(step, "inductor" if tcp else "aot_eager", dynamic=True)
    for turn, numbers in enumerate([(2, 3, 4), (4, 7, 13), (8, 9, 14)]):
        data = rows(numbers)
        data["task"] = Text(12).encode(data["task"])
        if form == "jagged":
            items = data["next"]["tokens"]
            data["next"]["tokens"] = torch.nested.nested_tensor(items, layout=torch.jagged)
        elif form == "padded":
            values = torch.tensor([padded(n) for n in numbers])
            data["next"]["tokens"] = {"values": values, "length": data["n"] % 5}
        slots, batch = step(data)
        assert slots.tolist() == [(3 * turn + n) % 8 for n in range(3)]
        assert (batch["task"]["bytes"].shape, batch["task"]["length"].shape) == ((5, 12), (5,))
        assert_rows({**batch, "task": Text.decode(batch["task"])})
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_a_compiled_write_knows_its_size_from_a_ragged_field_alone(compiler):
    rb = ReplayBuffer(8, schema={"x": Ragged(4)})
    write = compiler(lambda x: torch.ones(rb.extend({"x": x}).shape))
    for x in (
        {"values": torch.ones(2, 4), "length": [1, 2]},
        [torch.ones(1), torch.ones(3)],
        [[], [1.0]],
    ):
        assert write(x).tolist() == [1, 1]


@pytest.mark.parametrize("tensordict", [False, True])
@pytest.mark.wide
def test_a_compiled_first_write_takes_strings(compiler, tensordict):
    rb = ReplayBuffer(8)
    data = {"task": ["left", "left"], "obs": torch.ones(2, 3)}
    data = TensorDict({**data, "task": "left"}, [2]) if tensordict else data
    step = compiler(lambda data: (rb.extend(data), rb.sample(3)["task"]["length"]))
    for first in (0, 2):
        slots, lengths = step(data)
        assert (slots.tolist(), lengths.tolist()) == ([first, first + 1], [4, 4, 4])
    assert (list(rb[:]["task"]), compiler.graphs) == (["left"] * 4, 1)


@pytest.mark.parametrize("kind", ["table", "snapshot"])
def test_format_1_text_and_ragged_fields_open_whole(kind, tmp_path):
    """The fixtures, which hold rows 0 to 7, are never made again."""
    path = shutil.copytree(ROOT / "tests/fixtures/format-1/varying" / kind, tmp_path / kind)
    rb = ReplayBuffer(8, path=path if kind == "table" else None)
    if kind == "snapshot":
        rb.loads(path)
    assert (rb.schema, rb[:]["n"].tolist()) == (SCHEMA, list(range(8)))
    assert_rows(rb[:])


@pytest.mark.parametrize("mean", [None, 2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_packed_values_of_a_dtype_that_numpy_lacks_keep_their_values(dtype, mean):
    rb = ReplayBuffer(4, schema=Ragged(4, dtype, mean=mean))
    rb.extend({"values": torch.tensor([1.0, -2.0, 0.5]), "length": torch.tensor([2, 1])})
    assert rb[:]["values"].float().tolist() == [[1, -2, 0, 0], [0.5, 0, 0, 0]]
