"""Kill, stop and resume clients and the server at random, and check the promises after each fault.

cd tests && python -m chaos.rig --faults 2000
"""

import argparse
import collections
import contextlib
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from chaos import rows, workers
from chaos.workers import ARCHIVE_CAPACITY, CAPACITY, KEY_BITS, Seat
from rbclient import Empty, Prioritized, WithoutReplacement, connect
from rbserver.wire.address import Address
from tables import assert_tree_exact, tree_of

HANG_S = 30
SETTLE_EVERY = 20
FAILURES = ("torn", "lost", "hangs", "errors", "inexact_totals", "wrong_priorities")
CONFIG = f"""
tables.ring = {{ capacity = {CAPACITY}, alpha = 1, eps = 0 }}
tables.archive = {{ capacity = {ARCHIVE_CAPACITY} }}
"""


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
    def __init__(self, seed, config):
        self.random = random.Random(seed)
        self.config = config
        self.address = f"chaos-{os.getpid()}"
        self.folder = Address.named(self.address).tables / "ring"
        self.counts = collections.Counter(dict.fromkeys(FAILURES, 0))
        self.archived = workers.shared(workers.MOST_WRITERS)  # Acknowledged, for each writer.
        self.started = 0
        self.server = None
        contain = can_contain()
        roles = (workers.write, workers.learn)
        self.seats = [Seat(role, contain and n > 0) for role in roles for n in range(3)]
        self.writers = self.seats[:3]

    def start_server(self):
        command = [sys.executable, "-m", "rbserver", "serve", self.config, "--name", self.address]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.server.stdout as output:
            assert output.readline().startswith(b"Ready")

    def start(self, seat):
        self.started += 1
        self.counts["in_pid_namespaces"] += seat.contained
        seat.start(self.address, self.started, self.archived)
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
        if self.random.random() < 0.08 and self.server.poll() is None:
            self.server.send_signal(signal.SIGKILL if killing else signal.SIGSTOP)
            if killing:
                self.server.wait()
            self.counts["server_kills" if killing else "server_stops"] += 1
            return
        running = [seat for seat in self.seats if not seat.stopped]
        if killing or not running:
            seat = self.random.choice(self.seats)
            self.kill(seat)
            self.start(seat)
            self.counts["kills"] += 1
        else:
            seat = self.random.choice(running)
            self.stop([seat])
            seat.stopped = True
            self.counts["stops"] += 1

    def check_progress(self):
        """Promise 3: whoever is attached and not stopped goes on, with or without the server."""
        before = {seat: seat.beats[0] for seat in self.seats if seat.beats[0] and not seat.stopped}
        wait_until(lambda: all(seat.beats[0] > n + 1 for seat, n in before.items()), "a worker")

    def check_ring(self):
        """Promises 1, 2 and 4, with the writers frozen wherever they happen to be."""
        running = [seat for seat in self.writers if not seat.stopped]
        self.stop(running)
        found = np.zeros(CAPACITY, np.int64)
        for batch, info in self.ring.batches(CAPACITY, return_info=True):
            self.counts["torn"] += rows.count_torn(batch, info)
            found[info["index"]] = workers.receipt(info["row_id"], batch["key"])
            masses = tree_of(self.folder).masses[info["index"]]
            wrong = np.floor(masses) != rows.priority_of(batch["key"], False)
            self.counts["wrong_priorities"] += int(wrong.sum())
        promised = np.max([seat.receipts for seat in self.writers], 0)
        lapped = (promised >> KEY_BITS) - 1 + CAPACITY < self.ring.cursor
        replaced = (found == 0) | (found >> KEY_BITS > promised >> KEY_BITS)
        kept = (found == promised) | (lapped & replaced) | (promised == 0)
        self.counts["lost"] += int((~kept).sum())
        self.counts["rows_audited"] += int((promised > 0).sum())
        self.counts["slots_found_held"] += int((found == 0).sum())
        for seat in running:
            os.kill(seat.pid, signal.SIGCONT)

    def check_settled(self):
        """Once everybody is dead, one sample repairs the tree and one lap frees every slot."""
        for seat in self.seats:
            self.kill(seat)
        self.revive_server()
        with connect(self.address, "ring", sampler=Prioritized(), output="numpy") as rb:
            rb.sample(1)
        try:
            assert_tree_exact(self.folder)
        except AssertionError:
            self.counts["inexact_totals"] += 1
        self.fill()
        self.counts["lost"] += CAPACITY - len(next(self.ring.batches(CAPACITY))["key"])

    def fill(self):
        self.ring.new_stream()
        batch = rows.make(0, 0, CAPACITY // rows.ENVS)
        self.ring.extend(batch, priority=rows.priority_of(batch["key"], False))

    def check_archive(self):
        """Promise 2 for every row ever acknowledged there, and no row twice."""
        with connect(self.address, "archive", sampler=WithoutReplacement(), output="numpy") as rb:
            try:
                stored = np.concatenate(list(rb.batches(100_000))) if len(rb) else []
            except Empty:
                stored = []
        promised = np.concatenate(
            [n << 32 | np.arange(self.archived[n]) for n in range(self.started + 1)]
        )
        self.counts["lost"] += len(np.setdiff1d(promised, stored))
        self.counts["torn"] += len(stored) - len(np.unique(stored))
        self.counts["rows_audited"] += len(promised)

    def run(self, faults, seconds):
        self.start_server()
        sampler = WithoutReplacement(shuffle=False)
        self.ring = connect(
            self.address, "ring", sampler=sampler, layout="env_time", output="numpy"
        )
        self.fill()
        deadline = time.monotonic() + seconds
        while self.counts["faults"] < faults and time.monotonic() < deadline:
            if self.counts["faults"] % SETTLE_EVERY == 0:
                self.check_settled()
                for seat in self.seats:
                    self.start(seat)
                wait_until(lambda: all(seat.beats[0] for seat in self.seats), "the first call")
            self.fault()
            self.counts["faults"] += 1
            self.check_progress()
            self.check_ring()
            failed = any(seat.torn[0] or seat.errors[0] for seat in self.seats)
            if failed or any(self.counts[name] for name in FAILURES):
                break
        self.check_settled()
        self.check_archive()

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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write(CONFIG)
        config.flush()
        rig = Rig(args.seed, config.name)
        try:
            rig.run(args.faults, args.seconds)
        except Hang as hang:
            print(f"Waited {HANG_S} s for {hang}.", file=sys.stderr)
            rig.counts["hangs"] += 1
        finally:
            rig.finish()
    print(json.dumps(rig.counts, indent=1))
    return any(rig.counts[name] for name in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
