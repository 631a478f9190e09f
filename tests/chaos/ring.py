"""The rig for a replay table: every sampler and window, beside writers that lap the ring."""

import os
import signal
import warnings

import numpy as np

from chaos import rows, workers
from chaos.faults import Rig, can_contain, wait_until
from chaos.workers import ARCHIVE_CAPACITY, CAPACITY, KEY_BITS, Seat
from rbclient import Empty, Prioritized, WithoutReplacement, connect
from rbserver.table.header import slot_bytes
from rbserver.table.stores import FileStore
from rbserver.wire.address import Address
from tables import assert_tree_exact, section, tree_of


class RingRig(Rig):
    CONFIG = f"""
        tables.ring = {{ capacity = {CAPACITY}, alpha = 1, eps = 0 }}
        tables.archive = {{ capacity = {ARCHIVE_CAPACITY} }}
    """

    FULL = CAPACITY

    def begin(self):
        self.folder = Address.named(self.address).tables / "ring"
        self.archived = workers.shared(workers.MOST_WRITERS)  # Acknowledged, for each writer.
        contain = can_contain()
        roles = (workers.write, workers.learn)
        self.seats = [Seat(role, contain and n > 0) for role in roles for n in range(3)]
        self.writers = self.seats[:3]
        self.start_server()
        sampler = WithoutReplacement(shuffle=False)
        self.ring = connect(
            self.address, "ring", sampler=sampler, layout="env_time", output="numpy"
        )
        self.fill()
        store = FileStore(self.folder)
        self.stride = slot_bytes(store.header.storage(store.read_schema()).schema)

    def check(self):
        self.check_progress()
        self.check_ring()

    def check_progress(self):
        """Promise 3: whoever is attached and not stopped goes on, with or without the server."""
        before = {seat: seat.beats[0] for seat in self.seats if seat.beats[0] and not seat.stopped}
        wait_until(lambda: all(seat.beats[0] > n + 1 for seat, n in before.items()), "a worker")

    def check_ring(self):
        """Promises 1, 2 and 4, with the workers frozen wherever they happen to be."""
        running = [seat for seat in self.seats if not seat.stopped]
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
        lapped |= (promised >> KEY_BITS) - 1 < self.evicted()
        replaced = (found == 0) | (found >> KEY_BITS > promised >> KEY_BITS)
        kept = (found == promised) | (lapped & replaced) | (promised == 0)
        updating = self.being_updated() == promised >> KEY_BITS
        self.counts["rows_found_in_mid_update"] += int(updating.sum())
        self.counts["lost"] += int((~kept & ~updating).sum())
        self.counts["rows_audited"] += int((promised > 0).sum())
        self.counts["slots_found_held"] += int((found == 0).sum())
        for seat in running:
            os.kill(seat.pid, signal.SIGCONT)

    def being_updated(self):
        """For each slot, the id plus one of a row that a frozen or dead learner holds, or -1."""
        slots = section(self.folder, "slots")[: CAPACITY * self.stride].view(np.int64)
        stamps, ids = slots.reshape(CAPACITY, -1)[:, :2].T
        return np.where(stamps & 7 == 5, ids, -1)

    def settle(self):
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
        self.counts["lost"] += max(self.FULL - len(next(self.ring.batches(CAPACITY))["key"]), 0)

    def evicted(self):
        return 0

    def fill(self):
        self.ring.new_stream()
        batch = rows.make(0, 0, CAPACITY // rows.ENVS)
        self.ring.extend(batch, priority=rows.priority_of(batch["key"], False))

    def end(self):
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
        self.counts["twice"] += len(stored) - len(np.unique(stored))
        self.counts["rows_audited"] += len(promised)


class FramesRig(RingRig):
    """Each row brings four new frames, so the frames come round before the rows do."""

    CONFIG = RingRig.CONFIG.replace("eps = 0", 'eps = 0, frames = [{ keys = ["obs", "next_obs"] }]')
    FULL = 180

    def begin(self):
        warnings.filterwarnings("ignore", "These rows share")
        super().begin()

    def evicted(self):
        return section(self.folder, "control").view(np.int64)[896 // 8]


class HeapRig(FramesRig):
    """The same with compressed frames, in a lazy table. The heap comes round before the rows do."""

    _FRAMES = '{ shape = [8, 32], dtype = "int64", codec = "lz4", ratio = 1 }'
    CONFIG = f"""
        tables.archive = {{ capacity = {ARCHIVE_CAPACITY}, reserve = "lazy" }}
        [tables.ring]
        capacity = {CAPACITY}
        alpha = 1
        eps = 0
        reserve = "lazy"
        frames = [{{ keys = ["obs", "next_obs"] }}]
        [tables.ring.schema]
        latent = {{ shape = [64], dtype = "int64" }}
        obs = {_FRAMES}
        key = "int64"
        reward = "float32"
        done = "bool"
        next_key = "int64"
        next_obs = {_FRAMES}
        goal = "int64"
        echo = {{ shape = [64], dtype = "int64" }}
    """

    def begin(self):
        warnings.filterwarnings("ignore", "These rows take more")
        super().begin()
