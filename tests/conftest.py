import contextlib
import gc
import itertools
import os
import secrets
import shutil
import signal

import hypothesis
import pytest

import rbserver
from helpers import MODES, OPEN_PORT
from rbclient import Prioritized, ReplayBuffer, connect
from rbserver.wire.address import Address

SLOW_MODES = ("file", "tcp", "mirror")  # Each has quick tests of its own.
MORE_MODES = {"resident": ["resident", "mirror"], "mirror": ["mirror"]}  # By a test's mark.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
with contextlib.suppress(ModuleNotFoundError):  # The wheels are tested without it.
    import torch

    torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# OpenBLAS's idle threads spin in each process that a test starts.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    begun = set()
    for item in items:
        is_later_case = item.get_closest_marker("wide") and item.function in begun
        begun.add(item.function)
        if is_later_case or item.get_closest_marker("long"):
            item.add_marker("slow")
        if "compiler" in item.fixturenames or item.path.name.startswith("test_compile"):
            item.add_marker("compiles")
    # A long test that came last would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    """Collections would keep walking all that torch and the peers have imported."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(cleanup):
    """Starts servers that stop with the test."""
    return lambda *args, **settings: cleanup.enter_context(rbserver.start(*args, **settings))


@pytest.fixture
def name():
    """A server name that nobody has, whose folder is removed after the test."""
    name = f"test-{secrets.token_hex(4)}"
    yield name
    shutil.rmtree(Address.named(name).folder, ignore_errors=True)


def pytest_generate_tests(metafunc):
    marks = list(metafunc.definition.iter_markers())
    is_given = any(mark.name == "parametrize" and "make" in mark.args[0] for mark in marks)
    if "make" in metafunc.fixturenames and not is_given:
        modes = MODES + [mode for mark in marks for mode in MORE_MODES.get(mark.name, ())]
        cases = [pytest.param(m, marks=[pytest.mark.slow] * (m in SLOW_MODES)) for m in modes]
        metafunc.parametrize("make", cases, indirect=True)


@pytest.fixture
def make(request, tmp_path, serve, cleanup):
    """Makes buffers, in each mode."""
    numbers = itertools.count()

    def make(capacity, **options):
        options["resident"] = request.param in ("resident", "mirror")
        if request.param in ("served", "tcp", "mirror"):
            settings = dict(OPEN_PORT) if request.param == "tcp" else {}
            if isinstance(sampler := options.get("sampler"), Prioritized):
                settings["alpha"] = 0.6 if sampler.alpha is None else sampler.alpha
                settings["eps"] = sampler.eps
            settings |= {
                key: options.pop(key)
                for key in ("kind", "on_full", "frames", "keep", "reserve", "tasks", "attempts")
                if key in options
            }
            server = serve(capacity=capacity, **settings)
            rb = connect(server.tcp_address or server.address, **options)
        else:
            path = tmp_path / f"table{next(numbers)}" if request.param == "file" else None
            rb = ReplayBuffer(capacity, path=path, **options)
        return cleanup.enter_context(rb)

    make.mode = request.param
    return make


@pytest.fixture
def compiler():
    """Compiles whole graphs from a clean slate, and counts them."""
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch._dynamo.utils import counters

    class Compiler:
        def __init__(self):
            self._backends = []

        def __call__(self, function, backend="aot_eager", fullgraph=True, **options):
            self._backends.append(CompileCounterWithBackend(backend))
            return torch.compile(
                function, backend=self._backends[-1], fullgraph=fullgraph, **options
            )

        @property
        def graphs(self):
            return sum(backend.frame_count for backend in self._backends)

        @property
        def breaks(self):
            return sum(counters["graph_break"].values())

    torch.compiler.reset()
    counters.clear()
    return Compiler()


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """For `histories.replay`."""
    config = tmp_path_factory.mktemp("windows") / "server.toml"
    config.write_text(
        "".join(f"tables.t{n} = {{capacity = {n}, alpha = 1}}\n" for n in (5, 12, 40))
    )
    with rbserver.start(config) as server:
        yield server.address
