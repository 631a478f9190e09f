"""Run shards, collectors and a learner on four hosts, with partitions and kills. It needs root.

cd tests && python -m hosts.rig hand --faults 20
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rbclient
from hosts import lan, workers
from hosts.placing import SHARDS, ByHand, ByRay

HOSTS = 4
CUT_S, REST_S = 4, 2
FAILURES = "lost", "twice", "wrong", "with_a_lower_priority"


def cause_faults(placed, count):
    for turn in range(count):
        time.sleep(REST_S)
        number = (turn // 2 + 1) % SHARDS
        if turn % 2:
            placed.kill(number)
        else:
            placed.homes[number].plug(False)
            time.sleep(CUT_S)
            placed.homes[number].plug(True)
    time.sleep(2 * REST_S)


def audit(placed, calls):
    """Every row of every shard, against what each collector was told is stored."""
    acknowledged = np.concatenate(
        [n * workers.NAMES + np.arange(count * workers.WRITE) for n, count in enumerate(calls)]
    )
    ids, wrong, retracted = [], 0, 0
    shards = [placed.alone(number) for number in range(SHARDS)]
    for rb in shards:
        retracted += rb.write_count - len(rb)
        for batch in rb.view(sampler=rbclient.WithoutReplacement()).batches(50_000):
            ids.append(batch["id"])
            wrong += workers.count_wrong(batch)
    held, copies = np.unique(np.concatenate(ids), return_counts=True)
    return shards, {
        "acknowledged": len(acknowledged),
        "retracted": retracted,
        "lost": len(np.setdiff1d(acknowledged, held)),
        "twice": int((copies > 1).sum()),
        "wrong": wrong + len(np.setdiff1d(held, acknowledged)),
    }


def count_lower_priorities(placed, shards):
    """One row gets a priority above all, and then each shard is written to alone."""
    with workers.connect(placed.place) as rb:
        rb.update_priority(rb.sample(1, return_info=True)[1], [1000])
    new = [rb.get_priority(rb.extend(workers.rows_of(np.arange(4)))) for rb in shards]
    return int((np.round(new) != 1000).sum())


def run(hosts, folder, args):
    placed = {"hand": ByHand, "ray": ByRay}[args.placement](hosts, folder)
    far, learners = [host for host in hosts if host not in placed.homes]
    homes = [*placed.homes, far, far, far, far]
    jobs = [placed.start(host, workers.collect, str(folder), n) for n, host in enumerate(homes)]
    jobs.append(placed.start(learners, workers.learn, str(folder), len(jobs)))
    lan.wait_for(lambda: len(list(folder.glob("began-*"))) == len(jobs))
    cause_faults(placed, args.faults)
    (folder / "stop").touch()
    *collectors, learner = [job() for job in jobs]
    shards, found = audit(placed, [collector["calls"] for collector in collectors])
    found["wrong"] += learner.pop("wrong")
    found["with_a_lower_priority"] = count_lower_priorities(placed, shards)
    times = {"near": collectors[:SHARDS], "far": collectors[SHARDS:], "learner": learner}
    print(json.dumps(found | times))
    return any(found[name] for name in FAILURES)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("placement", choices=["hand", "ray"])
    parser.add_argument("--faults", type=int, default=20, help="partitions and kills, in turn")
    parser.add_argument("--delay", type=float, default=2, help="ms from one host to another")
    parser.add_argument("--loss", type=float, default=0.5, help="percent of packets")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--hosts", type=json.loads, help=argparse.SUPPRESS)
    args, again = parser.parse_args(), [sys.executable, "-m", "hosts.rig", *sys.argv[1:]]
    if args.hosts:
        return run([lan.Host(*host) for host in args.hosts], args.folder, args)
    if args.folder:
        hosts = lan.make_hosts(HOSTS, args.folder, args.delay, args.loss)
        return subprocess.call(hosts[0].command(*again, "--hosts", json.dumps(hosts)))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A short path, for sockets.
        return subprocess.call([*lan.ALONE, *again, "--folder", folder])


if __name__ == "__main__":
    sys.exit(main())
