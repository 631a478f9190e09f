"""Starting a server process from Python."""

import json
import os
import secrets
import select
import subprocess
import weakref
from dataclasses import replace
from typing import Any, BinaryIO

from typing_extensions import Self

from rbserver import errors, values
from rbserver.service import autosave, handover, spawning
from rbserver.service import config as configs
from rbserver.service.hosting import Hosted, own_address
from rbserver.table import system
from rbserver.table.owner import Owner
from rbserver.wire.address import SOCKET

_STOP_S = 60


class Server:
    """A running server process, made by `start`. It stops with this process, however that ends.

    `address` is what `rbclient.connect` takes, and `tcp_address` is the same for other machines if
    the server was told to `listen`. `pid` is its process id.
    """

    def __init__(self, config: configs.Config, timeout: float, *, own_name: bool) -> None:
        self.address = str(config.address)
        with system.explained("start a server"):
            ours, theirs = os.pipe()
            self._reports = open(ours, "rb", buffering=0)  # noqa: SIM115
            with open(theirs, "wb"):
                self._process = subprocess.Popen(
                    spawning.command("rbserver.service.child", theirs),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    pass_fds=[theirs],
                    start_new_session=True,  # Ctrl-C is for the parent, which may have work to do.
                )
        self.tcp_address: str | None = None
        self.pid = self._process.pid
        self._stop = weakref.finalize(
            self, _stop, self._process, self._reports, os.getpid(), config, own_name
        )
        _running.add(self)
        system.watch_forks(self)
        try:
            self._await_ready(config, timeout)
        except BaseException:
            self.stop()
            raise

    def _await_ready(self, config: configs.Config, timeout: float) -> None:
        requests, replies = self._process.stdin, self._reports
        assert requests and replies
        with system.explained("start a server"), open(requests.fileno(), "wb", closefd=False) as to:
            to.write(handover.encode(config))
        poller = select.poll()
        poller.register(replies, select.POLLIN)
        if not poller.poll(min(timeout * 1000, 2**31 - 1)):
            raise errors.WaitTimeout(f"The server was not ready in {timeout:g} s. Raise `timeout`.")
        line = replies.readline()
        if not line:
            raise errors.StorageError("The server exited as it started. See its error output.")
        _raise_failure(line)
        self.tcp_address = json.loads(line)["tcp"]

    def _exit_status(self) -> int | None:
        return self._process.poll()

    def after_fork(self) -> None:
        if self._process.stdin:  # A child's copy would keep the server alive.
            self._process.stdin.close()

    def stop(self) -> None:
        """Stop the server and wait for it. Unless it has a `dir`, its tables are freed.

        Raises if its last snapshot could not be saved.
        """
        _running.discard(self)
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<rbserver.Server at {self.address!r}, pid {self.pid}>"


_running: set[Server] = set()  # So that `connect(start(...).address)` keeps its server.


def _raise_failure(line: bytes) -> None:
    if "message" in (failure := json.loads(line)):
        raise getattr(errors, failure["type"])(failure["message"])


def _stop(
    process: "subprocess.Popen[bytes]",
    reports: BinaryIO,
    parent: int,
    config: configs.Config,
    own_name: bool,
) -> None:
    if os.getpid() != parent:
        return
    with process, reports:
        process.terminate()
        try:
            process.wait(None if config.snapshots else _STOP_S)  # A snapshot takes what it takes.
        except subprocess.TimeoutExpired:
            process.kill()
        last_words = reports.read().splitlines()
    for line in last_words:
        _raise_failure(line)
    if own_name and process.returncode < 0:  # It was killed, and no restart will ask for its name.
        clear_up(config)


def clear_up(config: configs.Config) -> None:
    """Do what a named server that was killed would have done as it stopped."""
    tables = config.address.tables
    with own_address(config.address):  # It refuses if another server has come.
        if config.snapshots and all((tables / name / "header").exists() for name in config.tables):
            with autosave.own_folder(config):
                autosave.save_last(config, Hosted(tables, config.tables))
        for name, settings in config.tables.items():
            Owner(tables / name, replace(settings, schema=None), "replace").remove()
        (config.address.folder / SOCKET).unlink(missing_ok=True)


def start(
    config: str | os.PathLike[str] | None = None, *, timeout: float | None = 60.0, **settings: Any
) -> Server:
    """Start a server process and wait until it is ready.

    Give a config's path, or one table's settings, such as `capacity`, and the server's, such as
    `listen`; docs/configuration.md lists them. `tables` has the settings of several, by name. With
    no `name` or `dir`, it gets a name of its own.

    >>> with rbserver.start(capacity=100_000) as server:
    ...     rb = rbclient.connect(server.address)
    """
    system.require_kernels("A server")
    own_name = f"{os.getpid()}-{secrets.token_hex(4)}"
    loaded = configs.load(config, settings, own_name)
    return Server(loaded, values.seconds(timeout), own_name=loaded.address.name == own_name)
