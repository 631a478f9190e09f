"""Clears up after a process that may be killed together with its server, as Ray's actors are."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from rbserver.errors import ReplayError, WaitTimeout
from rbserver.log import log, to_standard_error
from rbserver.service import handover, launch, spawning
from rbserver.service.config import Config
from rbserver.wire import control

_POLL_S = 0.5


class Sweeper:
    """Once this process has gone, it removes the folder `scratch`. Unless another server takes a
    named one's place within `grace_s`, it then saves the last snapshots and frees the tables."""

    def __init__(self, config: Config, scratch: Path, grace_s: float = 60) -> None:
        self._process = subprocess.Popen(
            spawning.command(__name__, scratch, grace_s),
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        with open(self._process.stdin.fileno(), "wb", closefd=False) as to:
            to.write(handover.encode(config))

    def dismiss(self) -> None:
        """It removes `scratch` at once, and leaves the tables alone."""
        if self._process.stdin and not self._process.stdin.closed:
            self._process.communicate(b"dismissed")


def _sweep(scratch: str, grace_s: float) -> None:
    config = handover.decode(sys.stdin.buffer.readline())
    dismissed = sys.stdin.buffer.read()
    shutil.rmtree(scratch, ignore_errors=True)
    if dismissed or not config.address.name:
        return
    deadline = time.monotonic() + grace_s
    while config.address.folder.exists():
        time.sleep(_POLL_S)
        with contextlib.suppress(WaitTimeout):
            control.ask(config.address, 0, op="describe")
            return
        if time.monotonic() >= deadline:
            try:
                launch.clear_up(config)
            except ReplayError as error:
                to_standard_error(routine=False)
                log.warning(error)
            return


def main(scratch: str, grace_s: str) -> None:
    if not os.fork():  # Ray kills an actor's children, but not theirs.
        _sweep(scratch, float(grace_s))
