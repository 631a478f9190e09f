"""Run by test_ray.py, with a scratch folder. One cluster serves for all, since it starts slowly."""

import doctest
import gc
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import rbclient
from rbclient.integrations.ray import find, serve


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def places(replay):
    return ray.get([actor.place.remote() for actor in replay.actors])


def write(replay, first):
    """Returns the shard that took the rows, and whether they went over TCP."""
    with (find(replay) if isinstance(replay, str) else replay).connect("a", output="numpy") as rb:
        slots = rb.extend(np.arange(first, first + 5))
        writers = [client["name"] for client in rb.stats()["clients"] if client["write_count"]]
        return slots[0] % 3, any(name.startswith("tcp:") for name in writers)


def check(cluster, folder):
    config = folder / "server.toml"
    config.write_text(
        'name = "run"\ntables.a.capacity = 50\ntables.b.capacity = 4\nsnapshots.dir = "saved"'
    )
    for settings, words in (({"shards": 4}, "Ray has 3"), ({"insecure": True}, "own ports")):
        with pytest.raises(rbclient.ArgumentError, match=words):
            serve(config, **settings)
    serve(config)
    gc.collect()
    time.sleep(1)  # For Ray to end any actor that has lost its handles.
    replay = find("run")
    with pytest.raises(rbclient.StorageError, match="already"):
        serve(config)
    with pytest.raises(rbclient.NoSuchTable):
        find("other")
    nodes = [place.node for place in places(replay)]
    assert sorted(nodes) == sorted(node["NodeID"] for node in ray.nodes())
    with pytest.raises(rbclient.NotAllowed):
        rbclient.connect(places(replay)[1].tcp, "a")

    tasks = [
        ray.remote(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))(write).remote(
            given, 5 * number
        )
        for number, (node, given) in enumerate(zip(nodes, (replay, replay, "run"), strict=True))
    ]
    assert ray.get(tasks) == [(0, False), (1, False), (2, False)]
    rb = replay.connect("a", output="numpy")

    def is_whole():
        return set(rb.sample(500).tolist()) == set(range(15))

    assert is_whole() and len(replay.connect("a", local=True, output="numpy")) == 5
    with (
        mock.patch("rbserver.table.system.machine", lambda: "one that runs Ray Client"),
        replay.connect("b", shard=0, output="numpy") as far,
    ):
        assert [client["name"][:4] for client in far.stats()["clients"]] == ["tcp:"]
    replay.connect("b", shard=2, output="numpy").add(7)
    assert replay.connect("b", shard=2, output="numpy").latest() == 7

    def lost_and_back(end_it, number):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            end_it()
            eventually(lambda: rb.sample(500) is not None and seen)
            eventually(is_whole)
        assert [f"Shard {number} " in str(warning.message) for warning in seen] == [True]

    lost_and_back(lambda: os.kill(places(replay)[1].pid, signal.SIGKILL), 1)
    lost_and_back(lambda: ray.kill(replay.actors[1], no_restart=False), 1)
    (doomed,) = (node for node in cluster.list_all_nodes() if node.node_id == nodes[2])
    lost_and_back(lambda: cluster.remove_node(doomed), 2)
    assert places(replay)[2].node != nodes[2]

    folders = [Path(f"/dev/shm/rbserver-{os.geteuid()}-{place.local}") for place in places(replay)]
    assert all(folder.exists() for folder in folders)
    replay.stop()
    assert not any(folder.exists() for folder in folders)
    for number in range(3):
        saved = rbclient.ReplayBuffer(50, output="numpy")
        saved.loads(max((folder / f"saved/shard-{number}/a").iterdir()))
        assert saved[:].tolist() == list(range(5 * number, 5 * number + 5))


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    cluster = Cluster()
    try:
        for _ in range(3):
            cluster.add_node(
                num_cpus=1,
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                object_store_memory=80 << 20,
                wait=False,
            )
        with ray.init(cluster.address, _node_ip_address="127.0.0.1"):
            cluster.wait_for_nodes()
            assert doctest.testmod(sys.modules[serve.__module__], extraglobs={"ray": ray}) == (0, 2)
            check(cluster, Path(sys.argv[1]))
    finally:
        cluster.shutdown()
    print("All of it held.")
