"""torch.compile traces every call whole, and nothing that happens to the table recompiles it."""

import itertools
import threading

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from tensordict import TensorDict
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Interpreter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers import MODES, OPEN_PORT, in_fork, python, worst_schedule
from rbclient import (
    ArgumentError,
    Closed,
    Empty,
    Field,
    Finished,
    Prioritized,
    ReplayBuffer,
    SchemaError,
    connect,
)
from rbclient._compile import ops

BACKENDS = ["eager", "aot_eager", "inductor"]
KINDS = {
    "tensor": lambda x: x,
    "pytree": lambda x: {"a": x, "b": (x + 1, [x + 2])},
    "tensordict": lambda x: TensorDict({"a": x, "next": {"b": x + 1}}, x.shape[:1]),
}


def plain(tree):
    return type(tree), [x.tolist() for x in tree_leaves(tree)]


@pytest.mark.parametrize(
    ("make", "kind", "capacity", "backend"),
    [
        *itertools.product(MODES, KINDS, [1000, 50], ["aot_eager"]),
        # Inductor is slow, and the graph depends on neither the mode nor the capacity.
        *[(mode, kind, 50, "inductor") for mode, kind in zip(MODES, itertools.cycle(KINDS))],
        *[("served", kind, 1000, "inductor") for kind in KINDS],
    ],
    indirect=["make"],
)
@pytest.mark.wide
def test_the_main_loop_makes_two_graphs_and_equals_eager(make, compiler, kind, capacity, backend):
    rb, twin = make(capacity, seed=1), ReplayBuffer(capacity, seed=1)

    def step(data):
        rb.extend(data)
        return rb.sample(2)

    step = compiler(step, backend)
    for i in range(15):
        data = KINDS[kind](torch.randn(i + 1, 1))
        twin.extend(data)
        assert plain(step(data)) == plain(twin.sample(2))
        assert compiler.graphs == min(i + 1, 2)
    assert (compiler.breaks, len(rb)) == (0, min(120, capacity))


def test_one_graph_as_the_table_fills_wraps_clears_and_is_written_by_others(serve, compiler):
    rb = connect(serve(capacity=10).address)

    @compiler
    def step(data):
        index, info = rb.extend(data, return_info=True)
        return index, info["row_id"], rb.sample(3, return_info=True), len(rb), rb.write_count

    for i in range(12):
        index, ids, (batch, info), length, written = step(torch.full((2,), i))
        assert (length, written) == (len(rb), 3 * i + 2)
        assert torch.equal(index, ids % 10)
        assert torch.equal(batch, rb[info["index"]])
        assert in_fork(lambda: rb.add(-1)).startswith("tensor")
        if i == 6:
            rb.clear()
    assert compiler.graphs == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_calls_stay_in_order_and_are_neither_merged_nor_deleted(compiler, backend):
    rb = ReplayBuffer(1000, seed=0)
    weight = torch.ones(1, requires_grad=True)

    def step(data):
        rb.extend(data * weight)
        first = rb.sample(8)
        rb.extend(data + 100)
        rb.sample(8)
        rb.extend(data + 100)
        second, third = rb.sample(8), rb.sample(8)
        return (first * weight).sum(), first, second, third

    data = torch.arange(100.0)
    loss, *compiled = compiler(step, backend)(data)
    loss.backward()
    assert weight.grad == compiled[0].sum()
    assert rb.write_count == 300
    rb = ReplayBuffer(1000, seed=0)
    assert plain(compiled) == plain(list(step(data)[1:]))


def test_inductor_does_not_move_a_sample_before_a_write_to_save_memory(compiler):
    def step(rb, x):
        first = rb.sample(64)
        rb.extend(x.repeat(8, 1) @ x.t() @ x)
        return first, rb.sample(8), x + 1

    results = []
    for function in step, compiler(step, "inductor"):
        rb = ReplayBuffer(100, seed=0)
        rb.extend(torch.zeros(2, 16))
        results.append(plain(function(rb, torch.ones(4, 16))))
    assert results[0] == results[1]


@pytest.mark.slow
def test_every_schedule_that_inductor_may_pick_keeps_the_calls_in_order(serve, compiler):
    @torch.compiler.nested_compile_region
    def region(rb, x):
        return rb.extend({"n": x, "m": -x})

    def step(writer, reader, x):
        writer.extend({"n": x, "m": x})
        writer.flush()
        first, info = reader.sample(16, return_info=True)
        reader.update_priority(info, x[0] * 9)
        reader.update(torch.tensor([0, 1]), {"m": x[:2] - 50})
        second, length = reader.sample(16), reader.length
        writer.add({"n": x[0] + 100, "m": x[1]})
        writer.flush()
        third, slots = reader.sample(16), region(reader, x)
        return first, second, length, third, slots, reader.length

    results = []
    for function in step, compiler(step, "inductor"):
        server = serve(capacity=100, alpha=1, **OPEN_PORT)
        writer = connect(server.tcp_address, pipeline=True)
        reader = connect(server.address, sampler=Prioritized(), seed=0, timeout=0)
        with worst_schedule():
            results.append(plain(function(writer, reader, torch.arange(1.0, 41.0))))
    assert results[0] == results[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_counters_are_read_where_the_code_reads_them(compiler, backend):
    rb = ReplayBuffer(5)

    def step(data):
        before = rb.length, rb.cursor, torch.tensor(len(rb))
        rb.extend(data)
        return torch.stack([*before, rb.length, rb.cursor, torch.tensor(len(rb))])

    step = compiler(step, backend)
    assert step(torch.zeros(3)).tolist() == [0, 0, 0, 3, 3, 3]
    assert step(torch.zeros(3)).tolist() == [3, 3, 3, 5, 6, 5]
    assert compiler.graphs == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_never_writes_the_header_back_over_another_process(serve, compiler, backend):
    address = serve(capacity=100, min_size=5).address
    rb = connect(address)

    def step(data):
        rb.extend(data)
        return rb.sample(1)  # Waits, mid-graph, for the other writer.

    def other():
        while rb.write_count == 0:
            threading.Event().wait(0.01)
        connect(address).extend(torch.zeros(9))

    threading.Thread(target=other, daemon=True).start()
    compiler(step, backend)(torch.zeros(1))
    assert (rb.cursor, len(rb)) == (10, 10)
    for name in ("write", "sample", "counter", "update_priority"):
        assert not getattr(torch.ops.rbserver, name).default._schema.is_mutable


@pytest.mark.wide
def test_ten_buffers_of_one_schema_share_a_graph_and_another_schema_gets_its_own(make, compiler):
    @compiler
    def step(rb, data):
        rb.extend(data)
        return rb.sample(2) + 1

    for i in range(10):
        rb = make(4 + i, schema=Field((3,)))
        assert (step(rb, torch.full((2, 3), float(i))) == i + 1).all()
    assert compiler.graphs == 1
    assert step(make(4, schema=Field((3,), "float64")), torch.ones(2, 3)).dtype == torch.float64
    assert compiler.graphs == 2


def test_the_op_checks_the_schema_that_it_was_compiled_for(compiler):
    narrow, wide = ReplayBuffer(2), ReplayBuffer(2)
    wide.add(torch.zeros(9))
    narrow.add(torch.zeros(1))
    compiler(lambda: wide.sample(1))()
    with pytest.raises(SchemaError, match="another schema"):
        torch.ops.rbserver.sample(ops.TURN, narrow._handle.token, wide._handle.key, 1, False, 0.0)


def test_eager_calls_skip_the_ops_and_a_compiled_sample_is_one_op_with_a_list_of_outputs():
    rb = ReplayBuffer(4)
    rb.add({"a": 1, "b": 2.0})
    compiled = torch.compile(lambda: rb.sample(2), fullgraph=True, backend="aot_eager")
    batch = compiled()
    assert not any(leaf._is_view() for leaf in batch.values())

    def ops_in(call):
        with torch.profiler.profile() as profile:
            call()
        return [event.name for event in profile.events() if event.name.startswith("rbserver::")]

    assert ops_in(lambda: (rb.add({"a": 1, "b": 2.0}), rb.sample(2), rb.length)) == []
    assert ops_in(compiled) == ["rbserver::sample"]


def test_a_learner_that_compiles_before_any_row_waits_for_the_schema(serve, compiler):
    address = serve(capacity=4).address
    rb = connect(address)
    threading.Timer(1.5, lambda: connect(address).add({"x": np.ones(3)})).start()
    learn = compiler(lambda: rb.sample(2)["x"].sum())
    assert (learn(), learn(), compiler.graphs) == (6, 6, 1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_branching_on_len_is_right(compiler, backend):
    rb = ReplayBuffer(100)

    def step(data):
        rb.extend(data)
        if len(rb) > 5:
            return rb.sample(2).sum()
        return data.sum() * 0

    step = compiler(step, backend, fullgraph=False)
    assert [step(torch.ones(2)).item() for _ in range(14)] == [0, 0] + [2] * 12
    rb.clear()
    assert step(torch.ones(2)) == 0
    assert compiler.graphs <= 6


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.wide
def test_numbers_numpy_and_lists_of_rows_are_traced(compiler, backend):
    rb = ReplayBuffer(100)

    def step(obs, reward, count):
        row = {"obs": obs, "reward": reward, "count": count, "done": False}
        return rb.add(row), rb.extend([row, row])

    step = compiler(step, backend)
    for i in range(12):
        one, two = step(np.full(2, i, "f4"), i + 0.1, 2**53 + i)
        assert [one.item(), *two.tolist()] == [3 * i, 3 * i + 1, 3 * i + 2]
        row = rb[-1]
        assert (row["obs"][0], row["reward"], row["count"].item()) == (i, i + 0.1, 2**53 + i)
    assert rb.schema["reward"] == Field((), "float32")
    assert compiler.graphs <= 3


def test_numpy_output_and_a_dynamic_batch_size(compiler):
    rb = ReplayBuffer(4, output="numpy")
    rb.add(1.5)
    draw = compiler(lambda n: rb.sample(n))
    for count in range(2, 14):
        batch = draw(count)
        assert (type(batch), batch.shape) == (np.ndarray, (count,))
    assert compiler.graphs == 2


def test_fully_dynamic_shapes_make_one_graph(compiler):
    rb = ReplayBuffer(50)
    step = compiler(lambda data: (rb.extend(data), rb.sample(2))[1], dynamic=True)
    assert [step(torch.ones(n, 7)).shape for n in (3, 4, 5)] == [(2, 7)] * 3
    assert compiler.graphs == 1


def test_errors_keep_their_types(compiler):
    rb = ReplayBuffer(4)
    draw, write = compiler(lambda: rb.sample(1)), compiler(lambda row: rb.add(row))
    with pytest.raises(Empty):
        draw()
    with pytest.raises(SchemaError, match="'task'"):
        write({"x": torch.tensor(1), "task": None})
    assert rb.schema is None
    write({"x": torch.tensor(1)})
    with pytest.raises(ArgumentError, match="batch size"):
        compiler(lambda: rb.sample())()
    with pytest.raises(SchemaError, match=r"0\.5"):
        write({"x": torch.tensor(0.5)})
    rb.finish()
    with pytest.raises(Finished):
        write({"x": torch.tensor(1)})
    draw()
    rb.close()
    with pytest.raises(Closed):
        draw()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_untraced_calls_are_right_behind_a_break(compiler):
    rb = ReplayBuffer(4)

    def step(row):
        rb.add(row)
        return rb.latest() + rb[0]

    step = compiler(step, fullgraph=False)
    assert [step(torch.tensor(i)).item() for i in (1, 2, 3)] == [2, 3, 4]


def test_state_that_ops_read_changes_where_the_code_changes_it(serve, compiler):
    address = serve(capacity=100, alpha=1, samples_per_insert=1, tolerance=0).address
    rb = connect(address, sampler=Prioritized(), timeout=0, seed=0)

    def step(data, beta):
        rb.sampler.beta = beta
        with rb.unthrottled():
            rb.extend(data, priority=data)
            return rb.sample(999, return_info=True)[1]["priority_weight"].min()

    data = torch.tensor([1.0, 4.0])
    with pytest.raises(Exception, match="runs eagerly"):
        compiler(step)(data, 1.0)
    step = compiler(step, fullgraph=False)
    assert [step(data, beta).item() for beta in (1.0, 0.5, 0.0)] == pytest.approx([0.25, 0.5, 1])


# On its first run, aot_eager fails on any op at all that is given a memory-mapped tensor.
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.wide
def test_memory_mapped_and_lazily_stacked_tensordicts_are_traced(compiler, backend):
    rows = TensorDict(obs=torch.arange(3), batch_size=[3])
    for source in (rows.memmap(), dict(rows.memmap()), TensorDict.lazy_stack(list(rows))):
        rb = ReplayBuffer(4, output="tensordict")
        compiler(lambda rb, data: rb.extend(data), backend)(rb, source)
        assert (rb[:] == rows).all()


def test_odd_arguments_do_what_they_do_eagerly(compiler):
    rb = ReplayBuffer(4, sampler=Prioritized())
    with pytest.raises(SchemaError, match="batch sizes differ"):
        compiler(lambda: rb.extend({"a": torch.ones(3, 4), "b": torch.ones(2)}))()
    assert compiler(lambda: rb.extend([]))().shape == (0,)
    assert rb.schema is None
    rb.extend(TensorDict(a=torch.ones(2), batch_size=[2]))
    compiler(lambda: (rb.update_priority([], []), rb.update_priority(range(2), [1.0, 2])))()
    for call in (
        lambda: rb.sample(-1),
        lambda: rb.sample(2.0),
        lambda: rb.update_priority(rb.sample(2), 1.0),
    ):
        with pytest.raises(ArgumentError):
            compiler(call)()


@pytest.mark.slow
def test_a_handle_made_before_torch_was_imported_compiles():
    code = """
        import rbclient
        rb = rbclient.ReplayBuffer(4)
        import torch
        step = lambda x: (rb.add(x), rb.sample(1))[1]
        step = torch.compile(step, fullgraph=True, backend="eager")
        print(step(torch.tensor(5)).item())
    """
    assert python(code) == "5"


def test_the_ops_show_in_a_profile_and_to_a_dispatch_mode(compiler):
    rb, seen = ReplayBuffer(4), []
    rb.add(1.0)
    step = compiler(lambda: rb.sample(2))
    step()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.append(op.name())
            return op(*args)

    with Spy():
        length, _ = torch.ops.rbserver.counter.default(ops.TURN, rb._handle.token, "length")
    assert (length, seen) == (1, ["rbserver::counter"])
    with torch.profiler.profile() as profile:
        assert step().tolist() == [1, 1]
    assert "rbserver::sample" in [event.name for event in profile.events()]


def test_a_backend_that_interprets_the_graph_writes_numbers_and_strings():
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Interpreter(graph).run))
    rb = ReplayBuffer(4)
    step = torch.compile(lambda x: rb.add({"x": x, "t": 1.5, "s": "a"}), backend=backend)
    for n in range(3):  # The first run is checked, and so goes through the dispatcher.
        step(torch.tensor(n))
    assert (rb[:]["x"].tolist(), rb[:]["t"].tolist()) == ([0, 1, 2], [1.5] * 3)
