"""Rollouts through write, score and train, beside TransferQueue and Ray's object store; and what
a take costs as the backlog grows.

The same three processes are the stages of every contender, and each gets rows in the form that
suits it. CPU time is that of all processes, servers and Ray's own among them.
"""

import asyncio
import contextlib
import itertools
import os
import statistics
import time
from functools import partial
from unittest import mock

# Ray reads these on import. Without the first, it swaps 127.0.0.1 for the outward address.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_worker_niceness="0", OMP_NUM_THREADS="1", TQ_NUM_THREADS="1")

import numpy as np
import psutil
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict

import rbserver
from rbclient import Empty, Field, Ragged, ReplayBuffer, connect
from timing import Figure, medians, ratio, take_turns

GROUP, BATCH, POOL_ROWS, CAPACITY = 8, 64, 2048, 1024
ROUNDS, TURN_S, POLL_S, PATIENCE_S, BACKLOG = 5, 0.6, 0.025, 60, 10_000
TASKS = ["score", "train"]


def schema(mean):
    tokens, reward = Ragged(32_000, "int32", mean=mean), Field((), "float32", late=True)
    return {"tokens": tokens, "prompt": Field((), "int64"), "reward": reward}


def rollouts():
    """Each begins with the number of its group."""
    random = np.random.default_rng(0)
    lengths = np.exp(random.uniform(np.log(100), np.log(32_000), POOL_ROWS)).astype(int)
    rows = [random.integers(50_000, size=length, dtype=np.int32) for length in lengths]
    for number, row in enumerate(rows):
        row[0] = number // GROUP
    return rows


def packed(rows):
    return np.concatenate(rows), np.cumsum([0, *map(len, rows[:-1])])


def sums(pieces):
    """Reads every token. A piece is some rows end to end, and where each starts."""
    return np.concatenate([np.add.reduceat(*piece, dtype=np.int32) for piece in pieces])


def rewards(pieces):
    return (sums(pieces) % 1000).astype(np.float32)


def checksum(pieces, reward, whole=True):
    groups = np.concatenate([values[starts] for values, starts in pieces]).reshape(-1, GROUP)
    assert not whole or (groups == groups[:, :1]).all(), "a group came in parts"
    return int(sums(pieces) @ (np.asarray(reward, np.int64) + 1))


class Ours:
    def __init__(self, address):
        queue = connect(address, schema=schema(6000))
        self.write, self.take = queue.extend, partial(queue.take, BATCH, packed=True)

    def prepare(self, rows):
        return {"tokens": rows, "prompt": np.array([row[0] for row in rows], np.int64)}

    def pieces(self, lease):
        values, lengths = (lease.batch["tokens"][key].numpy() for key in ("values", "length"))
        return [(values, lengths.cumsum() - lengths)]

    def score(self):
        with self.take(task="score", keys=["tokens"]) as lease:
            lease.fill({"reward": rewards(self.pieces(lease))})

    def train(self):
        with self.take(task="train", keys=["tokens", "reward"], group=("prompt", GROUP)) as lease:
            return checksum(self.pieces(lease), lease.batch["reward"].numpy())


class Transfer:
    """Its native client, which alone has tasks and groups. It polls, or else waits for seconds."""

    def __init__(self):
        tq.init()
        self.client = tq.get_client()
        self.write = partial(self.client.put, partition_id="run")

    def prepare(self, rows):
        tokens = torch.nested.nested_tensor(list(map(torch.from_numpy, rows)), layout=torch.jagged)
        return TensorDict({"tokens": tokens}, [len(rows)])

    def take(self, task, *fields):
        while not (meta := self.client.get_meta(list(fields), BATCH, "run", task_name=task)).size:
            time.sleep(POLL_S)
        batch = self.client.get_data(meta)
        tokens = batch["tokens"]
        return meta, batch, [(tokens.values().numpy(), tokens.offsets()[:-1].numpy())]

    def score(self):
        meta, _, pieces = self.take("score", "tokens")
        self.client.put(TensorDict({"reward": torch.from_numpy(rewards(pieces))}, [BATCH]), meta)

    def train(self):
        meta, batch, pieces = self.take("train", "tokens", "reward")
        self.client.clear_samples(meta)
        return checksum(pieces, batch["reward"].numpy(), whole=False)  # Some groups come in parts.


@ray.remote
class Keeper:
    def __init__(self):
        self.queues = {task: asyncio.Queue(CAPACITY // BATCH) for task in TASKS}

    async def put(self, task, item):
        await self.queues[task].put(item)

    async def take(self, task):
        return await self.queues[task].get()

    async def pass_on(self, scored):
        await self.put("train", scored)
        return await self.take("score")


class Store:
    """An object a write, read in place. The actor gets three calls a batch, each made ahead of
    need. Nothing is leased, and no batch is put together."""

    def __init__(self, keeper):
        self.keeper, self.prepare = keeper, packed
        self.references, self.sent, self.coming = [], [], None

    def write(self, piece):
        self.references.append(ray.put(piece))
        if len(self.references) * len(piece[1]) == BATCH:
            self.sent.append(self.keeper.put.remote("score", self.references))
            self.references = []
        if len(self.sent) > 4:
            ray.get(self.sent.pop(0))

    def score(self):
        references = ray.get(self.coming or self.keeper.take.remote("score"))
        self.coming = self.keeper.pass_on.remote((references, rewards(ray.get(references))))

    def train(self):
        references, reward = ray.get(self.coming or self.keeper.take.remote("train"))
        self.coming = self.keeper.take.remote("train")
        return checksum(ray.get(references), reward)


@ray.remote
class Stage:
    def __init__(self, makers):
        self.clients = {name: make() for name, make in makers.items()}

    def prepare(self, written):
        rows = rollouts()
        self.writes = {
            name: [client.prepare(rows[n : n + written]) for n in range(0, POOL_ROWS, written)]
            for name, client in self.clients.items()
        }
        self.writes_a_batch = BATCH // written

    def write(self, name, batches):
        client, writes = self.clients[name], itertools.cycle(self.writes[name])
        for rows in itertools.islice(writes, batches * self.writes_a_batch):
            client.write(rows)

    def score(self, name, batches):
        for _ in range(batches):
            self.clients[name].score()

    def train(self, name, batches):
        return sum(self.clients[name].train() for _ in range(batches))


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def turns_of(name, stages, expected):
    """Each turn gives tokens, seconds and CPU seconds, and sizes the next one."""
    batches, calls = 8, (stages[0].write, stages[1].score, stages[2].train)

    def turn():
        nonlocal batches
        tokens, wanted = np.resize(expected, (batches, 2)).sum(0)
        processes = psutil.Process().children(recursive=True)
        used, began = cpu_s(processes), time.perf_counter()
        got = ray.get([call.remote(name, batches) for call in calls], timeout=PATIENCE_S)[-1]
        wall_s, used = time.perf_counter() - began, cpu_s(processes) - used
        assert got == wanted, f"{name}: the trainer's checksum is {got}, not {wanted}"
        batches = max(round(batches * TURN_S / wall_s), 8)
        return tokens, wall_s, used

    turn()
    return turn


def compare(stages, names, written):
    rows = rollouts()
    batches = [[packed(rows[n : n + BATCH])] for n in range(0, POOL_ROWS, BATCH)]
    expected = [(len(own[0][0]), checksum(own, rewards(own))) for own in batches]
    ray.get(stages[0].prepare.remote(written))
    turns = [turns_of(name, stages, expected) for name in names]
    tokens, wall_s, used_s = np.transpose(take_turns(turns, ROUNDS), (2, 0, 1))
    rates, costs = tokens / wall_s / 1e6, used_s / tokens * 1e9
    faster = max((-2, -1), key=lambda peer: statistics.median(rates[peer]))
    print(
        f"| Writes of {written}, takes of {BATCH} | M tokens a second | Times {names[faster]} "
        f"| Times {names[-2]} | Wall s | CPU s | CPU s for 1e9 tokens |"
    )
    for n, name in enumerate(names):
        rate, (best, other) = Figure.of(rates[n]), (ratio(rates[n], rates[m]) for m in (faster, -2))
        print(
            f"| {name} | {rate.median:,.1f} ±{rate.spread:.0%} | {best.median:.2f}x "
            f"| {other.median:.1f}x | {wall_s[n].sum():.1f} | {used_s[n].sum():.1f} "
            f"| {statistics.median(costs[n]):.1f} |",
            flush=True,
        )


def pipelines():
    with contextlib.ExitStack() as stack:
        settings = {"capacity": CAPACITY, "tasks": TASKS}
        port = {"listen": "tcp://127.0.0.1:0", "insecure": True}
        near, far = (stack.enter_context(rbserver.start(**settings, **own)) for own in ({}, port))
        # Even with no dashboard and no statistics, that process asks cloud metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            node = {"num_cpus": 7, "object_store_memory": 500 << 20, "include_dashboard": False}
            stack.enter_context(ray.init("local", _node_ip_address="127.0.0.1", **node))
        controller = {"sampler": tq.GRPOGroupNSampler(GROUP), "polling_mode": True}
        tq.init(OmegaConf.create({"controller": controller}, flags={"allow_objects": True}))
        stack.callback(tq.close)
        makers = {
            "rbserver, one machine": partial(Ours, near.address),
            "rbserver, TCP": partial(Ours, far.tcp_address),
            "TransferQueue": Transfer,
            "Ray's store": partial(Store, Keeper.remote()),
        }
        stages = [Stage.remote(makers) for _ in range(3)]
        for written in (GROUP, BATCH):
            compare(stages, list(makers), written)


def taking(before, scored, after):
    """A trainer's take, with so many rows unscored before and after those that are scored."""
    rows = before + scored + after
    queue = ReplayBuffer(rows, tasks=TASKS, schema=schema(100))
    queue.extend({"tokens": np.ones((rows, 100), np.int32), "prompt": np.arange(rows) // GROUP})
    held = before and queue.take(before, task="score", keys=["prompt"])
    if scored:
        with queue.take(scored, task="score", keys=["prompt"]) as lease:
            lease.fill({"reward": np.ones(scored, np.float32)})
    if held:
        held.release()
    options = {"group": ("prompt", GROUP), "budget": ("tokens", 100 * BATCH), "packed": True}

    def take():
        try:
            queue.take(2 * BATCH, task="train", timeout=0, **options).release()
        except Empty:
            assert not scored

    return take


def backlogs():
    print(f"| A take and its release, us | {BACKLOG:,} rows | {10 * BACKLOG:,} rows | Growth |")
    cases = {
        "all scored": lambda rows: (0, rows, 0),
        "unscored, behind the batch": lambda rows: (0, 2 * BATCH, rows),
        "unscored, ahead of the batch": lambda rows: (rows, 2 * BATCH, 0),
        "none scored, so it finds none": lambda rows: (0, 0, rows),
    }
    for name, case in cases.items():
        few, many = medians([taking(*case(rows)) for rows in (BACKLOG, 10 * BACKLOG)], 9, 0.05)
        print(f"| {name} | {few:,.0f} | {many:,.0f} | {many / few:.2f}x |", flush=True)


if __name__ == "__main__":
    backlogs()
    pipelines()
