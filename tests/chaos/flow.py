"""The rig for queues, the rate limiter and TCP. Half of the clients come over TCP."""

import collections
import os
import re
import threading
import traceback
import warnings

import numpy as np

from chaos import workers
from chaos.faults import Rig, can_contain, wait_until
from chaos.workers import Seat
from rbclient import StorageError, WaitTimeout, WithoutReplacement, connect
from rbserver.table.stores import FileStore
from rbserver.wire.address import Address

MOST_WRITTEN, MOST_TAKEN = 7, 8  # In a capacity of 10, these cannot always fit together.
RATIO, TOLERANCE = 2, 4
ARCHIVE_CAPACITY = 8_000_000
# Only a client that is never killed takes from "kept", so every row of it must arrive.
QUEUES = ("shared", "kept", "dropping")
TABLES = (*QUEUES, "paced")
_PATTERN = np.arange(1, 4097)


def _each_in_a_thread(seat, rig, work, tables, pipelined=()):
    def run(table, rb):
        try:
            work(table, rb)
        except BaseException:
            traceback.print_exc()
            seat.errors += 1
            os._exit(1)

    address = rig.tcp_address if seat.remote else rig.address
    handles = {
        table: connect(address, table, output="numpy", timeout=None, pipeline=table in pipelined)
        for table in tables
    }
    for pair in handles.items():
        threading.Thread(target=run, args=pair).start()
    threading.Event().wait()


def produce(seat, rig, number):
    """A write that times out is made again, so any row of it that was stored shows up twice."""

    pipelined = ("archive", "kept") if seat.remote and number % 2 else ()

    def work(table, rb):
        random = np.random.default_rng(number)
        acknowledged, written = rig.acknowledged[table], 0
        while table != "archive" or written < ARCHIVE_CAPACITY // 1000:
            key = number << 32 | written + np.arange(random.integers(1, MOST_WRITTEN + 1))
            rows = key if table == "archive" else {"key": key, "obs": key[:, None] * _PATTERN}
            try:
                rb.extend(rows, timeout=None if seat.remote else 0.05)
            except WaitTimeout:
                continue
            except StorageError as error:
                if not rig.WRITES_IN_PART:
                    raise
                key = key[: int(re.match(r"Only the first (\d+) rows were queued", str(error))[1])]
            written += len(key)
            if table not in pipelined or random.random() < 0.05:
                rb.flush()
                acknowledged[number] = written
            seat.beats += 1

    _each_in_a_thread(seat, rig, work, (*TABLES, *["archive"] * seat.remote), pipelined)


def consume(seat, rig, number):
    def work(table, rb):
        random = np.random.default_rng(number)
        log = seat.logs[table]  # A count, and then the keys.
        while True:
            count = int(random.integers(1, MOST_TAKEN + 1))
            try:
                batch = rb.sample(count, timeout=None if seat.remote else 0.05)
            except WaitTimeout:
                continue
            key = batch["key"]
            seat.torn += int(
                ((batch["obs"] != key[:, None] * _PATTERN).any(1) | (key < 2**32)).sum()
            )
            if table in QUEUES:
                log[1 + log[0] :][:count] = key
            log[0] += count
            seat.checked += count
            seat.beats += 1

    _each_in_a_thread(seat, rig, work, seat.logs)


class FlowRig(Rig):
    SERVER_SHARE = 0.25
    WRITES_IN_PART = False
    CONFIG = f"""
        tables.shared = {{ capacity = 10, kind = "queue" }}
        tables.kept = {{ capacity = 10, kind = "queue" }}
        tables.dropping = {{ capacity = 10, kind = "queue", on_full = "drop_oldest" }}
        tables.paced = {{ capacity = 64, samples_per_insert = {RATIO}, tolerance = {TOLERANCE} }}
        tables.archive = {{ capacity = {ARCHIVE_CAPACITY}, schema = "int64" }}
    """

    def begin(self):
        self.acknowledged = {t: workers.shared(workers.MOST_WRITERS) for t in (*TABLES, "archive")}
        contain = can_contain()
        self.producers = [Seat(produce, contain and n % 2) for n in range(4)]
        self.consumers = [Seat(consume, contain and n == 1, immortal=n == 0) for n in range(3)]
        self.seats = self.producers + self.consumers
        for seats in (self.producers, self.consumers):
            for place, seat in enumerate(seats):
                seat.remote = place >= 2
        for seat in self.consumers:
            tables = [table for table in TABLES if table != "kept" or seat.immortal]
            seat.logs = {table: workers.shared(1 << 24) for table in tables}
        self.flags = ["--insecure", "--listen", "tcp://127.0.0.1:0"]
        self.tcp_address = self.flags[-1] = re.search(r"tcp://[\d.:]+", self.start_server())[0]
        self.paced = FileStore(Address.named(self.address).tables / "paced").words

    def able(self, seat):
        return seat.beats[0] and not seat.stopped and (self.server_up or not seat.remote)

    def check(self):
        """Wherever one writer and one reader run, rows flow: both sides never block together."""
        takers = collections.defaultdict(list)
        for seat in filter(self.able, self.consumers):
            for table, log in seat.logs.items():
                takers[table].append(log)
        for table, logs in takers.items() if any(map(self.able, self.producers)) else ():
            goal = sum(log[0] for log in logs) + 3 * MOST_TAKEN
            wait_until(lambda: sum(log[0] for log in logs) > goal, f"rows from {table}")  # noqa: B023
            self.counts["flows_seen"] += 1
        lowest = -TOLERANCE - len(self.consumers) * MOST_TAKEN
        highest = TOLERANCE + len(self.producers) * MOST_WRITTEN * RATIO
        self.counts["off_ratio"] += not lowest <= self.paced.balance <= highest

    def promised(self, table):
        counts = self.acknowledged[table]
        return np.concatenate([n << 32 | np.arange(counts[n]) for n in range(self.started + 1)])

    def taken(self, table):
        logs = [seat.logs[table] for seat in self.consumers if table in seat.logs]
        return [log[1:][: log[0]] for log in logs]

    def end(self):
        for seat in self.producers:
            self.kill(seat)
        with connect(self.address, "kept", output="numpy") as kept:
            wait_until(lambda: len(kept) == 0, "the queue to drain")
        with connect(
            self.address, "kept", output="numpy", timeout=5
        ) as kept:  # Its last batch is logged then.
            marker = np.array([(self.started + 1) << 32])
            kept.extend({"key": marker, "obs": marker[:, None] * _PATTERN})
            wait_until(lambda: self.taken("kept")[0][-1] == marker[0], "the last row")
        for seat in self.consumers:
            self.kill(seat)

        with connect(
            self.address,
            "archive",
            sampler=WithoutReplacement(shuffle=False),
            output="numpy",
            timeout=5,
        ) as rb:
            archive = [np.concatenate(list(rb.batches(100_000)))]
        for table in (*QUEUES, "archive"):
            logs = archive if table == "archive" else self.taken(table)
            keys = np.concatenate(logs)
            self.counts["twice"] += len(keys) - len(np.unique(keys))
            for log in logs:
                by_writer = log[np.argsort(log >> 32, kind="stable")]
                self.counts["out_of_order"] += int((np.diff(by_writer) < 0).sum())
            if table in ("kept", "archive"):
                self.counts["lost"] += len(np.setdiff1d(self.promised(table), keys))
            self.counts["rows_audited"] += len(keys)


class HeapFlowRig(FlowRig):
    """The queues have room for 16 rows, and their heaps for about 12."""

    WRITES_IN_PART = True
    _OBS = '{ shape = [4096], dtype = "int64", codec = "lz4", ratio = 2.2 }'
    CONFIG = FlowRig.CONFIG.replace(
        "capacity = 10,", f'capacity = 16, schema = {{ key = "int64", obs = {_OBS} }},'
    )

    def begin(self):
        warnings.filterwarnings("ignore", "These rows take more")
        super().begin()
