"""The rig for a queue with tasks: generators, scorers and trainers, half of them over TCP."""

import contextlib
import re

import numpy as np

from chaos import workers
from chaos.faults import Rig, can_contain, wait_until
from chaos.workers import Seat
from rbclient import Empty, LeaseLost, Unreachable, WaitTimeout, connect

SIZE, TASKS = 4, ("score", "train")
POISON_EVERY = 37  # Of the groups. No scorer gets past one of their members.
_LOG = 1 << 24


class Poison(Exception):
    pass


def tokens_of(key):
    return (key % 1000 + np.arange(1 + key * 7 % 300)).astype(np.int32)


def _connect(seat, rig):
    return connect(rig.tcp_address if seat.remote else rig.address, output="numpy", timeout=None)


def _note(log, keys):
    log[1 + log[0] :][: len(keys)] = keys
    log[0] += len(keys)


def generate(seat, rig, number):
    """Its groups come in parts, so a kill leaves some incomplete."""
    queue, random, written = _connect(seat, rig), np.random.default_rng(number), 0
    while True:
        key = number << 32 | written + np.arange(random.integers(1, 7))
        rows = {"key": key, "group": key // SIZE, "tokens": [tokens_of(own) for own in key]}
        queue.extend(rows, timeout=None)
        rig.acknowledged[number] = written = written + len(key)
        seat.beats += 1


def _work(seat, rig, number, task, work, **options):
    """Logs a lease's keys before it is finished, and again once that is known to have counted."""
    queue, random = _connect(seat, rig), np.random.default_rng(number)
    while True:
        count = int(random.integers(1, 4)) * SIZE
        with contextlib.suppress(Empty, LeaseLost, Poison, Unreachable, WaitTimeout):
            with queue.take(
                count, task=task, at_least=1, packed=True, deadline=0.2, timeout=0.2, **options
            ) as lease:
                keys = lease.batch["key"]
                tokens = np.concatenate([tokens_of(key) for key in keys])
                seat.torn += not np.array_equal(lease.batch["tokens"]["values"], tokens)
                work(lease, keys, tokens)
                _note(seat.tried, keys)
            _note(seat.finished, keys)
            seat.checked += len(keys)
        seat.beats += 1


def score(seat, rig, number):
    def work(lease, keys, _):
        if (keys % 2**32 % (POISON_EVERY * SIZE) == 9).any():
            raise Poison
        lease.fill({"scorer": np.full(len(keys), number)})
        lease.fill({"marks": [tokens_of(key) + number for key in keys]}, timeout=0.2)

    _work(seat, rig, number, "score", work, keys=["key", "tokens"])


def train(seat, rig, number):
    def work(lease, keys, tokens):
        batch, groups = lease.batch, keys.reshape(-1, SIZE)
        scorers = np.repeat(batch["scorer"], batch["tokens"]["length"])
        seat.torn += not np.array_equal(batch["marks"]["values"], tokens + scorers)
        seat.torn += not (np.sort(groups) == groups[:, :1] // SIZE * SIZE + np.arange(SIZE)).all()

    _work(seat, rig, number, "train", work, group=("group", SIZE))


class TasksRig(Rig):
    SERVER_SHARE = 0.2
    CONFIG = """
        [tables.queue]
        capacity = 96
        tasks = ["score", "train"]
        [tables.queue.schema]
        key = "int64"
        group = "int64"
        tokens = { max_len = 300, dtype = "int32", mean = 120 }
        scorer = { dtype = "int64", late = true }
        marks = { max_len = 300, dtype = "int32", mean = 300, late = true }
    """

    def begin(self):
        self.acknowledged, contain = workers.shared(workers.MOST_WRITERS), can_contain()
        self.roles = {
            role: [Seat(role, contain and n == 1) for n in range(3)]
            for role in (generate, score, train)
        }
        self.seats = [seat for seats in self.roles.values() for seat in seats]
        for place, seat in enumerate(self.seats):
            seat.remote, seat.number = place % 3 == 2, 0
            seat.tried, seat.finished = workers.shared(_LOG), workers.shared(_LOG)
        self.flags = ["--insecure", "--listen", "tcp://127.0.0.1:0"]
        self.tcp_address = self.flags[-1] = re.search(r"tcp://[\d.:]+", self.start_server())[0]
        self.queue, self.dead = connect(self.address, output="numpy"), []

    def start(self, seat):
        if seat.role is generate and seat.number:
            self.dead.append(seat.number)
        super().start(seat)
        seat.number = self.started

    def remove_orphans(self):
        """The last groups of dead generators, as an operator would. Others must not be lost."""
        for number in self.dead[-40:]:
            first = (number << 32 | int(self.acknowledged[number])) // SIZE
            self.queue.remove(where={"group": (first, first + 3)})

    def able(self, seat):
        return not seat.stopped and (self.server_up or not seat.remote)

    def check(self):
        """Wherever one of each runs, groups flow."""
        if self.server_up and all(any(map(self.able, seats)) for seats in self.roles.values()):
            goal = sum(seat.checked[0] for seat in self.roles[train]) + 3 * SIZE

            def has_flowed():
                self.remove_orphans()
                return sum(seat.checked[0] for seat in self.roles[train]) > goal

            wait_until(has_flowed, "groups to be trained on")
            self.counts["flows_seen"] += 1

    def end(self):
        for seat in self.roles[generate]:
            self.kill(seat)
            self.dead.append(seat.number)
        wait_until(lambda: self.remove_orphans() or not len(self.queue), "the queue to drain")
        for seat in self.seats:
            self.kill(seat)
        stats = self.queue.stats()
        promised = np.concatenate(
            [n << 32 | np.arange(self.acknowledged[n]) for n in range(self.started + 1)]
        )
        for task, role in zip(TASKS, (score, train), strict=True):
            tried, finished = (
                np.concatenate([log[1:][: log[0]] for log in logs])
                for logs in zip(*[(s.tried, s.finished) for s in self.roles[role]], strict=True)
            )
            counts = stats["tasks"][task]
            self.counts["twice"] += len(finished) - len(np.unique(finished))
            self.counts["twice"] += max(counts["finished"] - len(np.unique(tried)), 0)
            self.counts["lost"] += max(len(np.setdiff1d(promised, tried)) - counts["dropped"], 0)
            self.counts["lost"] += max(len(promised) - counts["finished"] - counts["dropped"], 0)
            self.counts["rows_audited"] += len(finished)
            for name in ("finished", "failed", "dropped"):
                self.counts[f"{task}_{name}"] = counts[name]
