"""The rig for tables with `keep`, whose learners also remove rows."""

import itertools
import os
import signal
import time

import numpy as np

from chaos import rows, workers
from chaos.faults import can_contain
from chaos.ring import RingRig
from chaos.workers import CAPACITY, KEY_BITS, Seat
from rbclient import Prioritized, Uniform, WithoutReplacement, connect
from rbserver.table.header import slot_bytes
from rbserver.table.stores import FileStore
from rbserver.wire.address import Address
from tables import assert_tree_exact, section

REMOVABLE = 7  # Learners remove the rows whose key is a multiple of it.


def scored(writer, step, count, spread_ns):
    """Scores rise with time, so that rows keep being replaced; the spread has some turned away."""
    batch = rows.make(writer, step, count)
    behind = np.random.default_rng(step).integers(spread_ns, size=batch["key"].shape)
    return {**batch, "score": time.monotonic_ns() - behind}


def write(seat, rig, number):
    table = connect(rig.address, layout="env_time", output="numpy", timeout=None)
    for step in itertools.count(0, 8):
        batch = scored(number, step, 8, 5_000_000)
        priority = rows.priority_of(batch["key"], False)
        slots, info = table.extend(batch, priority=priority, return_info=True)
        kept = slots >= 0
        np.maximum.at(
            seat.receipts, slots[kept], workers.receipt(info["row_id"], batch["key"])[kept]
        )
        seat.beats += 1


def learn(seat, rig, number):
    samplers = Uniform(), Prioritized(), WithoutReplacement()
    handles = [connect(rig.address, sampler=own, output="numpy", timeout=None) for own in samplers]
    for turn, rb in enumerate(itertools.cycle(handles)):
        batch, info = rb.sample(16, return_info=True)
        seat.torn += rows.count_torn(batch, info)
        seat.checked += 16
        latent = rows.latent_of(batch["key"], turn % 1000)
        rb.update(info, {"latent": latent, "echo": latent})
        rb.update_priority(info, rows.priority_of(batch["key"], True))
        if rig.REMOVES:
            rb.remove({"row_id": info["row_id"][batch["key"] % REMOVABLE == 0]})
        seat.beats += 1


class BestRig(RingRig):
    CONFIG = f'tables.ring = {{ capacity = {CAPACITY}, alpha = 1, eps = 0, keep = "best:score" }}'
    REMOVES = True

    def begin(self):
        self.folder, contain = Address.named(self.address).tables / "ring", can_contain()
        self.seats = [Seat(role, contain and n > 0) for role in (write, learn) for n in range(3)]
        self.writers, self.filled = self.seats[:3], 0
        self.start_server()
        sampler = WithoutReplacement(shuffle=False)
        self.ring = connect(self.address, sampler=sampler, layout="env_time", output="numpy")
        self.fill()
        self.stride = slot_bytes(FileStore(self.folder).read_schema())

    def fill(self):
        batch = scored(0, self.filled, CAPACITY // rows.ENVS, 1)
        self.ring.extend(batch, priority=rows.priority_of(batch["key"], False))
        self.filled += CAPACITY
        return batch["key"]

    def check_ring(self):
        """An acknowledged row is whole until a later one claims its slot, or a learner holds it."""
        running = [seat for seat in self.seats if not seat.stopped]
        self.stop(running)
        found = np.zeros(CAPACITY, np.int64)
        for batch, info in self.ring.batches(CAPACITY, return_info=True):
            self.counts["torn"] += rows.count_torn(batch, info)
            self.counts["twice"] += len(batch["key"]) - len(np.unique(batch["key"]))
            found[info["index"]] = workers.receipt(info["row_id"], batch["key"])
        slots = section(self.folder, "slots")[: CAPACITY * self.stride].view(np.int64)
        stamps, ids = slots.reshape(CAPACITY, -1)[:, :2].T
        promised = np.max([seat.receipts for seat in self.writers], 0)
        taken = (ids > promised >> KEY_BITS) | (stamps & 3 == 1)
        removed = (stamps & 3 == 3) & self.REMOVES
        self.counts["lost"] += int(((found != promised) & ~taken & ~removed).sum())
        self.counts["rows_audited"] += int(((found == promised) & (found > 0)).sum())
        self.counts["slots_found_held"] += int((found == 0).sum())
        for seat in running:
            os.kill(seat.pid, signal.SIGCONT)

    def settle(self):
        """Once everybody is dead, one sample repairs the tree, and no slot is lost."""
        for seat in self.seats:
            self.kill(seat)
        self.revive_server()
        with connect(self.address, sampler=Prioritized(), output="numpy") as rb:
            rb.sample(1)
        try:
            assert_tree_exact(self.folder)
        except AssertionError:
            self.counts["inexact_totals"] += 1
        written = self.refill()
        self.counts["lost"] += len(np.setdiff1d(written, next(self.ring.batches(CAPACITY))["key"]))

    def refill(self):
        return self.fill()

    def end(self):
        pass


class ReservoirRig(BestRig):
    CONFIG = BestRig.CONFIG.replace("best:score", "reservoir")
    REMOVES = False

    def refill(self):
        """Rows would otherwise be kept ever more rarely."""
        self.ring.clear()
        for seat in self.writers:
            seat.receipts[:] = 0
        return self.fill()
