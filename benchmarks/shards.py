"""Two shards on a Ray cluster of two nodes, beside TorchRL's Ray-backed buffer; and what a row
costs in CPU time and in bytes, for docs/scaling.md.

This process is on the first node. TorchRL's actor is there too, which is its best case.
"""

import contextlib
import os
import time
from pathlib import Path

import ray
import torch
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RayReplayBuffer

from rbclient import Prioritized
from rbclient.integrations.ray import serve
from timing import cpu_s, medians
from workloads import PIXELS, STATE

LINES = [(STATE, 64, 256), (PIXELS, 32, 32)]


def rows_of(workload, count):
    return {name: torch.from_numpy(column) for name, column in workload.rows(count).items()}


def filled(workload, stack, **settings):
    replay = stack.enter_context(serve(shards=2, capacity=workload.capacity // 2, **settings))
    for shard in range(2):
        with replay.connect(shard=shard) as rb:
            rows = rows_of(workload, 500)
            while len(rb) < rb.capacity:
                rb.extend(rows)
    return replay


def compare(workload, written, sampled):
    with contextlib.ExitStack() as stack:
        replay = filled(workload, stack)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
        theirs = RayReplayBuffer(
            storage=lambda size=workload.capacity: LazyTensorStorage(size),
            remote_config={"num_cpus": 1, "scheduling_strategy": here},
        )
        stack.callback(theirs.close)
        for _ in range(workload.capacity // 1000):
            theirs.extend(TensorDict(rows_of(workload, 1000), [1000]))
        rows = TensorDict(rows_of(workload, written), [written])
        both, local, far = (
            replay.connect(output="tensordict", **options)
            for options in ({}, {"local": True}, {"shard": 1})
        )
        lines = {
            f"extend {written}": (written, lambda rb: rb.extend(rows)),
            f"sample {sampled}": (sampled, lambda rb: rb.sample(sampled)),
        }
        for name, (count, call) in lines.items():
            times = medians(
                [lambda rb=rb, call=call: call(rb) for rb in (theirs, both, local, far)]
            )
            cells = [f"{count / own * 1e6:,.0f} ({times[0] / own:.1f}x)" for own in times[1:]]
            print(
                f"| {workload.name}: {name} | {count / times[0] * 1e6:,.0f} | {' | '.join(cells)} |"
            )


def loopback_bytes():
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.strip().startswith("lo:"))


def costs(workload):
    with contextlib.ExitStack() as stack:
        replay = filled(workload, stack, alpha=0.6)
        server = ray.get(replay.actors[1].place.remote()).pid
        near, far = (replay.connect(shard=n, sampler=Prioritized(), layout="time") for n in (0, 1))

        def learn(rb, count):
            rb.update_priority(rb.sample(count, return_info=True)[1], torch.ones(count))

        for count in (8, 512) if workload is STATE else (1, 32):
            rows = rows_of(workload, count)
            lines = {
                "extend, mapped": lambda rows=rows: near.extend(rows),
                "extend, TCP": lambda rows=rows: far.extend(rows),
                "sample and update, mapped": lambda count=count: learn(near, count),
                "sample and update, TCP": lambda count=count: learn(far, count),
            }
            for name, call in lines.items():
                before = time.process_time(), cpu_s(server), loopback_bytes()
                calls, ends = 0, time.monotonic() + 2
                while time.monotonic() < ends:
                    call()
                    calls += 1
                after = time.process_time(), cpu_s(server), loopback_bytes()
                own, its, moved = ((b - a) / calls for a, b in zip(before, after, strict=True))
                print(
                    f"| {workload.name}: {name} | {count} | {own * 1e6:,.0f} | {its * 1e6:,.0f} | "
                    f"{moved:,.0f} |"
                )


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    torch.set_num_threads(1)
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(
                num_cpus=2,
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                object_store_memory=500 << 20,
            )
        ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        print("| Rows a second | TorchRL on Ray | Both shards | local=True | The far shard |")
        for line in LINES:
            compare(*line)
        print("| A call | Rows | Client, us of CPU | Server, us of CPU | Bytes on the wire |")
        for line in LINES:
            costs(line[0])
    finally:
        ray.shutdown()
        cluster.shutdown()
