import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

ROOT = Path(__file__).resolve().parent.parent
FORK = multiprocessing.get_context("fork")
MODES = ["memory", "file", "served", "tcp"]
OPEN_PORT = {"listen": "tcp://127.0.0.1:0", "insecure": True, "rights": "clear,load,finish"}
# For wheels whose speed does not matter: no optimizer, and nanobind's files compiled as one.
QUICK_BUILD = "CMAKE_CXX_FLAGS_RELEASE=-O0;CMAKE_UNITY_BUILD=ON;CMAKE_UNITY_BUILD_BATCH_SIZE=0"


def python(code, *args, prefix=(), **options):
    """Run code in a fresh interpreter and return what it printed."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def background(*arguments, **options):
    """A Python process that is killed at the end of the block."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def script(code, *args, **options):
    return background("-u", "-c", textwrap.dedent(code), *args, **options)


def in_fork(function):
    """Call a function in a forked child, and return the repr of its result or its error."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            result = function()
        except BaseException as error:
            result = error
        os.write(writer, repr(result).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        result = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0
    return result


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: process_state(process.pid) == "T")


def folder_of(server):
    from rbserver.wire.address import Address

    return Address.parse(server.address).folder


def assert_distribution(draws, weights):
    """A chi-square test of `draws` against {value: weight}. Nothing else may be drawn."""
    values, counts = np.unique(np.asarray(draws), return_counts=True)
    seen = dict(zip(values.tolist(), counts.tolist(), strict=True))
    possible = {value: weight for value, weight in weights.items() if weight > 0}
    assert set(seen) <= set(possible)
    if len(possible) > 1:
        expected = np.array(list(possible.values()), float)
        expected *= counts.sum() / expected.sum()
        assert stats.chisquare([seen.get(value, 0) for value in possible], expected).pvalue > 1e-4


def mounted(folder, size):
    """A command prefix that runs with a small file system of its own on `folder`."""
    mount = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", mount, str(folder)]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


@contextlib.contextmanager
def no_huge_pages():
    set_thp_disable, prctl = 41, ctypes.CDLL(None).prctl
    prctl(set_thp_disable, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(set_thp_disable, 0, 0, 0, 0)


def cli(*arguments, status=0):
    """Run the rbserver command, and return its output."""
    command = [sys.executable, "-m", "rbserver", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@contextlib.contextmanager
def server_command(*arguments, **options):
    """A ready `rbserver serve`, which is killed at the end of the block."""
    with background("-m", "rbserver", "serve", *arguments, **options) as process:
        assert process.stdout.readline().startswith("Ready"), process.stderr.read()
        yield process


def in_thread(function, *args, **kwargs):
    """A future for a call that starts now."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


def worst_schedule():
    """Makes Inductor pick, of the orders that its dependencies allow, the least like the code's."""
    from torch._inductor import config

    def latest_first(nodes):
        made, order, left = set(), [], list(nodes)
        while left:
            *_, last = (n for n in left if all(dep.name in made for dep in n.unmet_dependencies))
            order.append(last)
            left.remove(last)
            made.update(last.get_buffer_names())
        return order

    return config.patch(_post_fusion_custom_pass=latest_first, reorder_for_peak_memory=False)
