"""A pytest plugin that takes away the kernels, and whatever Windows lacks, before rbclient comes.

`pytest -p variant.laptop` then runs each test until it is told that it needs Linux.
"""

import importlib.util
import os
import select
import signal
import socket
import sys
from unittest import mock

import psutil  # noqa: F401  These choose by the platform too, so they come first.
import pytest
import torch._dynamo  # noqa: F401
import zmq  # noqa: F401

MISSING = {
    os: "O_NONBLOCK O_DIRECTORY O_PATH O_NOFOLLOW register_at_fork fork uname sysconf geteuid "
    "pread pwrite fdatasync posix_fadvise fstatvfs eventfd pidfd_open sched_getaffinity",
    signal: "SIGHUP SIGURG SIGKILL pthread_sigmask",
    socket: "AF_UNIX SO_PEERCRED TCP_INFO",
    select: "poll epoll",
}
MODULES = "fcntl", "resource", "termios", "tty", "pwd"


class Hidden:
    """A module as our code sees it."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name in MISSING[self._module].split():
            raise AttributeError(name)
        return getattr(self._module, name)


class Windows:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def refuse_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith("pathlib"):
            frame = frame.f_back
        assert not frame.f_globals["__name__"].startswith(("rbserver", "rbclient")), arguments


def as_on_windows(name, globals=None, *rest, _import=__import__, **more):
    if (globals or {}).get("__name__", "").startswith(("rbserver", "rbclient")):
        if name in MODULES:
            raise ModuleNotFoundError(name=name)
        if name == "sys":
            return Windows()
        if sys.modules.get(name) in MISSING:
            return Hidden(sys.modules[name])
    return _import(name, globals, *rest, **more)


mock.patch("builtins.__import__", as_on_windows).start()
sys.addaudithook(refuse_proc)
with mock.patch.object(importlib.util, "find_spec", return_value=None):
    from rbserver.table import HAS_KERNELS
assert not HAS_KERNELS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ValueError as error:
        if "needs Linux" not in str(error) or "This call" in str(error):
            raise
        pytest.skip("needs Linux")


pytest_runtest_setup = pytest_runtest_call
