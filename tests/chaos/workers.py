"""The writers and learners, and the ledger in which they record what they were promised."""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import traceback

import numpy as np

from chaos import rows
from rbclient import (
    Empty,
    Fresh,
    Hindsight,
    NStep,
    Offsets,
    Prioritized,
    Recent,
    Sampler,
    Slice,
    Uniform,
    WithoutReplacement,
    connect,
)

CAPACITY = 256
ARCHIVE_CAPACITY = 3_000_000
MOST_WRITERS = 1 << 16
KEY_BITS = 20
_PR_SET_PDEATHSIG, _CLONE_NEWUSER, _CLONE_NEWPID = 1, 0x10000000, 0x20000000
_libc = ctypes.CDLL(None, use_errno=True)


def shared(count):
    """Words that forked children share. Each is stored whole, so a kill cannot tear one."""
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


def receipt(row_id, key):
    return (row_id + 1) << KEY_BITS | key % (2**KEY_BITS - 3)


class Seat:
    """A place for one worker at a time. Its records outlive each of them."""

    def __init__(self, role, contained, immortal=False):
        self.role = role
        self.immortal = immortal  # It is stopped, but never killed.
        self.contained = contained  # In a PID namespace of its own.
        self.pid = self.child = 0
        self.stopped = False
        self.beats, self.torn, self.errors, self.checked, self.outer_pid = shared(5)[:, None]
        self.receipts = shared(CAPACITY)  # The newest acknowledged row of each slot.

    def start(self, rig, number):
        self.beats[0] = self.outer_pid[0] = 0
        self.stopped = False
        self.child = os.fork()
        if self.child:
            return
        try:
            die_with_parent()
            if self.contained:
                self._contain()
            else:
                self.outer_pid[0] = os.getpid()
            self.role(self, rig, number)
        except BaseException:
            traceback.print_exc()
            self.errors += 1
        finally:
            os._exit(1)

    def _contain(self):
        if not enter_pid_namespace():
            raise OSError(ctypes.get_errno(), "cannot make a PID namespace")
        if inner := os.fork():
            self.outer_pid[0] = inner
            os.wait()
            os._exit(0)
        die_with_parent()
        assert os.getpid() == 1  # So every contained worker has the same PID.


def die_with_parent():
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def enter_pid_namespace():
    return _libc.unshare(_CLONE_NEWPID | (_CLONE_NEWUSER if os.geteuid() else 0)) == 0


def write(seat, rig, number):
    """Fill the ring, which laps constantly, and now and then the archive, which never does."""
    address, archived = rig.address, rig.archived
    options = {"output": "numpy", "timeout": None}
    ring = connect(address, "ring", layout="env_time", **options)
    archive = connect(address, "archive", **options)
    random = np.random.default_rng(number)
    step = 0
    for turn in itertools.count():
        count = int(random.integers(1, 24))
        batch = rows.make(number, step, count)
        priority = rows.priority_of(batch["key"], False)
        slots, info = ring.extend(batch, priority=priority, return_info=True)
        np.maximum.at(seat.receipts, slots, receipt(info["row_id"], batch["key"]))
        step += count
        if turn % 4 == 0 and len(archive) < ARCHIVE_CAPACITY - 1000:
            archive.extend(number << 32 | archived[number] + np.arange(3))
            archived[number] += 3
        seat.beats += 1


class Any(Sampler):
    def pick(self, table, count, rng):
        return rng.integers(len(table), size=count)


def learn(seat, rig, number):
    samplers = (Uniform(), Prioritized(), WithoutReplacement())
    windows = (None, Slice(4), Slice(16, pad="short"), Slice(6, pad="tail"), NStep(3, 1.0))
    windows += (Hindsight("goal", "next_key", lambda achieved, _: np.ones(len(achieved))),)
    handles = [
        connect(rig.address, "ring", sampler=s, window=w, output="numpy", timeout=None, seed=number)
        for s, w in [
            *itertools.product(samplers, windows),
            (Recent(CAPACITY - 1), NStep(3, 1.0)),
            (Any(), None),
            (Uniform(), Slice(2, before=5)),
            (Uniform(), Slice(3, weight="episode")),
        ]
    ]
    offsets = handles[0].view(window=Offsets({"key": rows.OFFSETS}))
    fresh = handles[0].view(sampler=Fresh(), window=Slice(3))
    for turn, rb in enumerate(itertools.cycle(handles)):
        seat.torn += rows.count_misplaced(*offsets.sample(64, return_info=True))
        seat.torn += int(handles[0].sample(64, where={"done": False})["done"].sum())
        if turn % 64 == 0:  # It waits a moment for each writer that has stopped.
            with contextlib.suppress(Empty):
                seat.torn += rows.count_torn(*fresh.sample(4, return_info=True, timeout=0))
        seat.torn += rows.count_torn(*rb.sample(64, keys=rows.SHORT_KEYS, return_info=True))
        batch, info = rb.sample(16, return_info=True)
        seat.torn += rows.count_torn(batch, info)
        seat.checked += 80
        again, valid = rb.get(info["row_id"], keys=["key"])
        seat.torn += int((again["key"] != batch["key"] * valid).sum())
        keys = batch["key"]
        latent = rows.latent_of(keys, turn % 1000)
        for _ in range(8):  # So that faults often land inside one.
            rb.update(info, {"latent": latent, "echo": latent})
        if "anchor_id" in info:
            keys = keys[info["row_id"] == info["anchor_id"][:, None]]
        rb.update_priority(info, rows.priority_of(keys, True))
        seat.beats += 1
