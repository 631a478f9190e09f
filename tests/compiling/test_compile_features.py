"""Compiled calls beside torch's other features: its caches, export, checkpoints and `cond`."""

import copy
import gc
import json
import os
import re
import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.utils.checkpoint import checkpoint

from heaps import HEAPED, as_lists, steps
from helpers import ROOT, python
from rbclient import (
    ArgumentError,
    Bytes,
    Mix,
    Prioritized,
    Ragged,
    ReplayBuffer,
    Text,
    WithoutReplacement,
    connect,
)


def counting(**options):
    """A buffer whose batches count upwards, so that a stale or skipped batch shows."""
    rb = ReplayBuffer(100, sampler=WithoutReplacement(shuffle=False), **options)
    rb.extend({"n": torch.arange(100.0)})
    return rb


LEARNER = """
    import json, sys
    import torch
    from torch._dynamo.utils import counters
    from rbclient import ReplayBuffer

    def step(rb, rows):
        rb.extend(rows)
        return rb.sample(2)

    results = []
    for dtype in sys.argv[1:]:
        rb = ReplayBuffer(1)
        rb.add({"x": torch.zeros(3, dtype=getattr(torch, dtype))})
        torch.compiler.reset()
        batch = torch.compile(step, fullgraph=True)(rb, {"x": torch.full((1, 3), 7.0)})["x"]
        hits = counters["inductor"]["fxgraph_cache_hit"]
        results.append([str(batch.dtype), batch.tolist() == [[7] * 3] * 2, hits])
    print(json.dumps(results))
"""


@pytest.mark.slow
def test_a_second_process_takes_its_graph_from_the_cache_unless_the_schema_differs(tmp_path):
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert json.loads(python(LEARNER, "float32", env=env)) == [["torch.float32", True, 0]]
    assert json.loads(python(LEARNER, "int32", "float32", env=env)) == [
        ["torch.int32", True, 0],
        ["torch.float32", True, 1],
    ]


class Learner(nn.Module):
    def __init__(self, rb, log):
        super().__init__()
        self.rb, self.log = rb, log

    def forward(self, x):
        first = self.rb.sample(2)["n"] + x
        self.log.extend({"seen": first})
        return first, self.rb.sample(2)["n"], self.log.length


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_samples_afresh_on_each_call(strict, tmp_path):
    rb, log, x = counting(), ReplayBuffer(100), torch.zeros(2)
    program = torch.export.export(Learner(rb, log), (x,), strict=strict)
    assert len(log) == 0
    torch.export.save(program, tmp_path / "learner.pt2")
    loaded = torch.export.load(tmp_path / "learner.pt2").module()
    for turn, module in enumerate([program.module()] * 2 + [copy.deepcopy(loaded), loaded]):
        first, second, length = module(x)
        assert [*first.tolist(), *second.tolist()] == list(range(4 * turn, 4 * turn + 4))
        assert length == 2 * turn + 2
    assert log[:]["seen"].tolist() == [0, 1, 4, 5, 8, 9, 12, 13]


@pytest.mark.slow
def test_an_exported_module_is_refused_in_another_process(tmp_path):
    learner = Learner(counting(), ReplayBuffer(100))
    torch.export.save(torch.export.export(learner, (torch.zeros(2),)), tmp_path / "learner.pt2")
    code = """
        import sys, torch, rbclient
        module = torch.export.load(sys.argv[1]).module()
        others = [rbclient.ReplayBuffer(4) for _ in range(9)]
        try:
            module(torch.zeros(2))
        except rbclient.ArgumentError as error:
            print(error)
    """
    assert "only in the process that exported it" in python(code, tmp_path / "learner.pt2")


def test_other_threads_stay_eager_during_an_export():
    rb, seen = ReplayBuffer(1), []
    rb.add({"task": "push"})

    class Waiting(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=lambda: seen.append(rb.sample(1)))
            thread.start()
            thread.join()
            return x + 1

    torch.export.export(Waiting(), (torch.zeros(1),), strict=False)
    assert seen == [{"task": ["push"]}]


def test_a_token_never_names_a_later_handle():
    from rbclient._compile import ops

    token = counting()._handle.token
    gc.collect()
    later = [counting() for _ in range(20)]
    with pytest.raises(ArgumentError, match="does not have"):
        torch.ops.rbserver.counter(ops.TURN, token, "length")
    assert len(later[0]) == 100


def compiled_by(backend, compiler, function):
    return compiler(function, backend) if backend else function


REPEATED = ArgumentError, "activation checkpoint"
BACKENDS = [None, "eager", "aot_eager", "inductor"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.wide
def test_a_sample_inside_an_activation_checkpoint_is_refused(compiler, backend, reentrant):
    rb, weight = counting(), torch.ones(2, requires_grad=True)

    def loss(weight):
        inner = lambda weight: (rb.sample(2)["n"] * weight).sin().sum()  # noqa: E731
        return checkpoint(inner, weight, use_reentrant=reentrant)

    # The `eager` backend runs the checkpoint itself, which notices first that the turn has changed.
    error = (RuntimeError, "modified by an inplace") if backend == "eager" else REPEATED
    with pytest.raises(error[0], match=error[1]):
        compiled_by(backend, compiler, loss)(weight).backward()
    assert weight.grad is None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.wide
def test_a_batch_that_is_passed_into_a_checkpoint_gives_the_right_gradient(compiler, backend):
    rb, weight = counting(), torch.ones(2, requires_grad=True)

    def loss():
        batch = rb.sample(2)["n"]
        return checkpoint(lambda n: (n * weight).square().sum(), batch, use_reentrant=False)

    loss = compiled_by(backend, compiler, loss)
    for first in (0, 2, 4):
        weight.grad = None
        loss().backward()
        assert weight.grad.tolist() == [2 * first**2, 2 * (first + 1) ** 2]


def test_a_memory_budget_that_would_repeat_a_sample_is_refused(compiler):
    rb, weight = counting(), torch.ones(2, requires_grad=True)
    loss = compiler(lambda: (rb.sample(2)["n"] * weight).sum())
    with (
        torch._functorch.config.patch(activation_memory_budget=0.0),
        pytest.raises(ArgumentError, match="memory budget"),
    ):
        loss().backward()


def test_backward_hooks_may_call_the_buffer(compiler):
    rb, weight, seen = counting(), torch.ones(2, requires_grad=True), []
    draw = compiler(lambda: rb.sample(1)["n"])
    draw()
    weight.register_hook(lambda _: seen.extend([rb.sample(1)["n"].item(), draw().item()]))
    checkpoint(lambda w: w.sin().sum(), weight, use_reentrant=False).backward()
    assert seen == [1, 2]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.wide
def test_only_the_taken_branch_of_a_cond_calls_the_buffer(compiler, backend):
    rb, log = counting(), ReplayBuffer(100)
    log.add(-1.0)

    def taken(x):
        log.extend(x)
        return rb.sample(2)["n"]

    def step(x):
        batch = torch.cond(x.sum() > 0, taken, lambda x: x * 0 - 1, (x,))
        return [*batch, *rb.sample(1)["n"], log.length]

    step = compiler(step, backend)
    with torch.no_grad():
        results = [list(map(int, step(torch.full((2,), sign)))) for sign in (1.0, -1.0, 1.0)]
    assert results == [[0, 1, 2, 3], [-1, -1, 3, 3], [4, 5, 6, 5]]


def test_a_cond_with_gradients_on_is_refused_by_name(compiler):
    rb = counting()
    step = compiler(
        lambda x: torch.cond(x.sum() > 0, lambda x: rb.sample(2)["n"] * x, torch.neg, (x,))
    )
    with pytest.raises(Exception, match=r"torch\.cond|cond\b"):
        step(torch.ones(2, requires_grad=True))
    assert rb.sample(1)["n"] == 0


def test_threads_share_a_compiled_function(compiler):
    def step(rb, n):
        rb.add(n)
        return rb.sample(1)

    step, wrong = compiler(step, "inductor"), []

    def work(first):
        rb = ReplayBuffer(1)
        rb.add(0)
        wrong.extend(n for n in range(first, first + 300) if step(rb, torch.tensor(n)) != n)

    work(0)
    threads = [threading.Thread(target=work, args=(1000 * n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, compiler.graphs) == ([], 1)


@pytest.mark.slow
def test_inference_mode_and_a_default_device_leave_later_graphs_alone():
    code = """
        import torch
        with torch.inference_mode(), torch.device("meta"):
            from rbclient import ReplayBuffer
            rb = ReplayBuffer(1)
        step = lambda x: (rb.add(x), rb.sample(1))[1]
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
        with torch.inference_mode():
            print(step(torch.tensor(4)).item())
        print(step(torch.tensor(5)).item())
    """
    assert python(code).split() == ["4", "5"]


def test_a_graph_that_was_traced_for_another_buffer_still_notes_a_tensordict(compiler):
    write = compiler(lambda rb, rows: rb.extend(rows))
    for rb in (ReplayBuffer(4), ReplayBuffer(4)):
        write(rb, TensorDict(x=torch.ones(2), batch_size=[2]))
        assert isinstance(rb.sample(1), TensorDict)
    assert compiler.graphs == 1


def test_a_first_write_of_text_may_come_before_a_graph_break(compiler):
    rb = ReplayBuffer(4)
    step = compiler(lambda x: (rb.add({"x": x, "task": "a"}), rb.latest())[1], fullgraph=False)
    assert step(torch.tensor(3)) == {"x": 3, "task": "a"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.wide
def test_the_direct_way_to_the_table_equals_the_eager_one(serve, compiler, backend):
    """Also when the table declines the leaves, and when their keys come in another order."""

    def step(rb, n):
        rb.extend({"a": n, "b": {"c": -n}}, priority=n + 1)
        rb.extend({"b": {"c": -n}, "a": n})
        slots = rb.extend({"a": n.double(), "b": {"c": -n}}, return_info=True)[1]["row_id"]
        batch, info = rb.sample(8, keys=["b"], return_info=True)
        return slots, batch["b"]["c"], *info.values()

    results = []
    for function in step, compiler(step, backend):
        address = serve(capacity=10, alpha=1).address
        rb = connect(address, sampler=Prioritized(), seed=0, layout="time")
        for turn in range(4):
            rb.sampler.beta = turn / 4
            results.append([part.tolist() for part in function(rb, torch.arange(3.0) + turn)])
        assert torch.equal(rb[:]["a"], -rb[:]["b"]["c"])
    assert results[:4] == results[4:]


def test_eager_code_stays_eager_where_dynamo_gives_up_on_its_caller():
    rb = ReplayBuffer(4)
    traced = []

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return rb._handle.writer.write(rb._handle, x.numpy(), True, None, None, False, ...)

    torch.compiler.reset()
    outer = torch.compile(
        lambda x: eager(x), backend=lambda graph, _: traced.append(graph) or graph
    )
    outer(torch.ones(2))
    assert (traced, rb[:].tolist()) == ([], [1, 1])


def test_only_one_file_uses_private_names_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|from torch\b\S* import .*\b_[a-zA-Z]")
    sources = [*(ROOT / "client").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["shortcuts.py"]


@pytest.mark.slow
def test_the_calls_compile_with_the_private_shortcuts_off():
    chosen = (
        "(main_loop and served-tensor) or calls_stay_in_order or every_schedule or behind_a_break "
        "or gives_up or branching or before_torch or show_in_a_profile or activation_checkpoint"
    )
    code = """
        import sys, pytest
        from rbclient._torch import shortcuts
        assert not shortcuts.ENABLED
        sys.exit(pytest.main(sys.argv[1:]))
    """
    files = ["tests/compiling/test_compile.py", "tests/compiling/test_compile_features.py"]
    env = {**os.environ, "RBSERVER_TORCH_SHORTCUTS": "0"}
    assert " passed" in python(code, "-q", "-k", chosen, *files, env=env, cwd=ROOT)


@pytest.mark.slow
def test_a_trace_may_be_the_first_to_load_tensordict():
    code = """
        import sys, torch, rbclient

        rb = rbclient.ReplayBuffer(4, output="tensordict")
        rb.extend({"x": torch.ones(4)})
        assert "tensordict" not in sys.modules
        batch = torch.compile(lambda: rb.sample(2), backend="eager", fullgraph=True)()
        print(type(batch).__name__, batch["x"].tolist())
    """
    assert python(code) == "TensorDict [1.0, 1.0]"


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_heap_compiles_once_whatever_the_lengths(compiler, backend):
    schema = {key: HEAPED[key] for key in ("tokens", "task", "obs")}
    ours, eager = (ReplayBuffer(16, schema=schema, seed=0) for _ in range(2))

    def step(rb, rows):
        rb.extend(rows)
        packed = rb.sample(4, keys=["tokens"], packed=True)["tokens"]
        return rb.sample(3), packed["values"] * 2, packed["length"].cumsum(0)

    compiled = compiler(step, backend)
    for first in range(0, 30, 5):
        model = ReplayBuffer(5, schema={key: own.plain() for key, own in schema.items()})
        model.extend({key: steps(first, first + 5)[key] for key in schema})
        rows = model[:]
        rows["task"] = {
            k: torch.from_numpy(v) for k, v in schema["task"].encode(rows["task"]).items()
        }
        batch, *packed = compiled(ours, rows)
        assert batch["task"]["bytes"].shape == (3, 30)
        batch["task"] = Text.decode(batch["task"])
        assert as_lists((batch, *packed)) == as_lists(step(eager, rows))
    assert (compiler.graphs, compiler.breaks) == (1, 0)


def test_bytes_are_written_and_packed_rows_go_to_a_device_when_compiled(compiler):
    rb = ReplayBuffer(4, schema={"b": Bytes(4), "t": Ragged(6, mean=3)}, device="meta")
    compiler(lambda t: rb.add({"b": b"ab", "t": t}))(torch.ones(2))
    assert rb[0]["b"] == b"ab"
    values = compiler(lambda: rb.sample(3, packed=True)["t"]["values"], "eager")()
    assert (values.shape, values.device.type) == ((6,), "meta")


def test_a_mix_of_heap_and_inline_rows_compiles_packed(compiler):
    members = [ReplayBuffer(4, schema=Ragged(9, "int64", mean=mean)) for mean in (None, 2)]
    members[0].add([1, 2, 3])
    members[1].add([4])
    mix = Mix(dict.fromkeys(members, 1))
    for sample in (mix.sample, compiler(lambda *a, **k: mix.sample(*a, **k))):
        batch = sample(4, packed=True)
        assert batch["values"].tolist() == [1, 2, 3, 1, 2, 3, 4, 4]
