"""A server, a collector and a learner, each in a process of its own. It needs only NumPy."""

import platform
import subprocess
import sys
import threading
import time

import numpy as np

import rbclient
import rbserver

WEIGHTS = np.array([1.0, -2.0, 3.0])


def collect(address):
    random = np.random.default_rng(0)
    with rbclient.connect(address) as rb:
        for _ in range(50):
            obs = random.normal(size=(64, 3))
            rb.extend({"obs": obs, "reward": obs @ WEIGHTS})


def learn(address):
    weights = np.zeros(3)
    with rbclient.connect(address, sampler=rbclient.Prioritized(), timeout=120) as rb:
        for _ in range(300):
            batch, info = rb.sample(64, return_info=True)
            error = batch["obs"] @ weights - batch["reward"]
            weights -= 0.1 * error @ batch["obs"] / len(error)
            rb.update_priority(info, abs(error))
    return weights


def leave_threads_in_the_kernels():
    """A wheel that is linked wrongly aborts when the interpreter ends under them."""

    class Slow(rbclient.Sampler):
        def pick(self, table, count, rng):
            time.sleep(0.0001)
            return [0] * count

    rb = rbclient.ReplayBuffer(4, sampler=Slow(), batch_size=2)
    rb.add(1)
    for _ in range(4):
        threading.Thread(target=lambda: all(batch.all() for batch in rb), daemon=True).start()


def main():
    settings = {"alpha": 0.6, "min_size": 64, "listen": "tcp://127.0.0.1:0", "insecure": True}
    with (
        rbserver.start(capacity=10_000, **settings) as server,
        subprocess.Popen([sys.executable, __file__, server.tcp_address]) as collector,
    ):
        weights = learn(server.address)
    assert collector.returncode == 0 and np.allclose(weights, WEIGHTS, atol=1e-3), weights
    leave_threads_in_the_kernels()
    time.sleep(0.2)
    print(f"It learned on {platform.machine()}, with Python {platform.python_version()}.")


if __name__ == "__main__":
    collect(sys.argv[1]) if sys.argv[1:] else main()
