"""Killing, stopping and resuming clients and the server at random."""

import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from chaos import workers
from rbserver.wire.address import Address

HANG_S = 30
SETTLE_EVERY = 20
FAILURES = (
    "torn",
    "lost",
    "twice",
    "out_of_order",
    "hangs",
    "errors",
    "inexact_totals",
    "wrong_priorities",
    "off_ratio",
)


class Hang(Exception):
    pass


def wait_until(condition, what):
    deadline = time.monotonic() + HANG_S
    while not condition():
        if time.monotonic() > deadline:
            raise Hang(what)
        time.sleep(0.0005)


def at_rest(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "TZ"
    except OSError:
        return True


def can_contain():
    if (pid := os.fork()) == 0:
        os._exit(not workers.enter_pid_namespace())
    return os.waitpid(pid, 0)[1] == 0


class Rig:
    """A subclass has a CONFIG and seats, and says what to check."""

    SERVER_SHARE = 0.08  # Of the faults.

    def __init__(self, seed, config):
        self.random = random.Random(seed)
        self.config = config
        self.address = f"chaos-{os.getpid()}"
        self.counts = collections.Counter(dict.fromkeys(FAILURES, 0))
        self.started = 0
        self.server = None
        self.server_up = True
        self.flags = []
        self.seats = []

    def start_server(self):
        command = [
            sys.executable,
            "-m",
            "rbserver",
            "serve",
            self.config,
            "--name",
            self.address,
            *self.flags,
        ]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.server.stdout as output:
            lines = output.read1().decode()
        assert lines.startswith("Ready")
        return lines

    def start(self, seat):
        self.started += 1
        self.counts["in_pid_namespaces"] += seat.contained
        seat.start(self, self.started)
        wait_until(lambda: seat.outer_pid[0], "a worker's start")
        seat.pid = int(seat.outer_pid[0])

    def kill(self, seat):
        if seat.child:
            with contextlib.suppress(ProcessLookupError):
                os.kill(seat.pid or seat.child, signal.SIGKILL)
            os.waitpid(seat.child, 0)
        seat.pid = seat.child = 0

    def stop(self, seats):
        for seat in seats:
            os.kill(seat.pid, signal.SIGSTOP)
        wait_until(lambda: all(at_rest(seat.pid) for seat in seats), "a stop")

    def revive_server(self):
        if self.server.poll() is not None:
            self.counts["errors"] += self.server.returncode != -signal.SIGKILL
            self.start_server()
        self.server.send_signal(signal.SIGCONT)
        self.server_up = True

    def settle(self):
        self.revive_server()
        for seat in self.seats:
            if seat.stopped:
                os.kill(seat.pid, signal.SIGCONT)
                seat.stopped = False

    def fault(self):
        """One SIGKILL or SIGSTOP. Anything that earlier faults left down may come back first."""
        for seat in self.seats:
            if seat.stopped and self.random.random() < 0.3:
                os.kill(seat.pid, signal.SIGCONT)
                seat.stopped = False
                self.counts["resumes"] += 1
        if self.random.random() < 0.5:
            self.revive_server()
        time.sleep(self.random.random() * 0.005)

        killing = self.random.random() < 0.5
        if self.random.random() < self.SERVER_SHARE and self.server.poll() is None:
            self.server.send_signal(signal.SIGKILL if killing else signal.SIGSTOP)
            self.server_up = False
            if killing:
                self.server.wait()
            self.counts["server_kills" if killing else "server_stops"] += 1
            return
        running = [seat for seat in self.seats if not seat.stopped]
        if killing or not running:
            seat = self.random.choice([seat for seat in self.seats if not seat.immortal])
            self.kill(seat)
            self.start(seat)
            self.counts["kills"] += 1
        else:
            seat = self.random.choice(running)
            self.stop([seat])
            seat.stopped = True
            self.counts["stops"] += 1

    def run(self, faults, seconds):
        self.begin()
        deadline = time.monotonic() + seconds
        while self.counts["faults"] < faults and time.monotonic() < deadline:
            if self.counts["faults"] % SETTLE_EVERY == 0:
                self.settle()
                for seat in self.seats:
                    if not seat.child:
                        self.start(seat)
                wait_until(lambda: all(seat.beats[0] for seat in self.seats), "the first call")
            self.fault()
            self.counts["faults"] += 1
            self.check()
            failed = any(seat.torn[0] or seat.errors[0] for seat in self.seats)
            if failed or any(self.counts[name] for name in FAILURES):
                break
        self.settle()
        self.end()

    def finish(self):
        for seat in self.seats:
            self.kill(seat)
            self.counts["torn"] += int(seat.torn[0])
            self.counts["errors"] += int(seat.errors[0])
            self.counts["samples_checked"] += int(seat.checked[0])
        if self.server:
            self.server.kill()
            self.server.wait()
        shutil.rmtree(Address.named(self.address).folder, ignore_errors=True)
