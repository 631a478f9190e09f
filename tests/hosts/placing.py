"""Two ways to put shards and workers on hosts. Each is driven from the first host."""

import json
import os
import secrets
import signal
import subprocess
import sys

import rbclient
from hosts import workers
from hosts.lan import run, wait_for

SHARDS = 2
SETTINGS = {"capacity": 4_000_000, "alpha": 0.6, "reserve": "lazy"}
COMMAND = sys.executable, "-m", "rbserver"


class ByHand:
    def __init__(self, hosts, folder):
        self.homes, self._keys = hosts[:SHARDS], folder / "keys"
        subprocess.run([*COMMAND, "keygen", self._keys], check=True, stdout=subprocess.DEVNULL)
        self.addresses = [f"tcp://{host.address}:5555" for host in self.homes]
        self.place = {"addresses": self.addresses, "key": str(self._keys / "client.key")}
        self._servers = [self._serve(number) for number in range(SHARDS)]

    def _serve(self, number):
        flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
        flags += ["--name=shard", f"--listen={self.addresses[number]}", f"--keys={self._keys}"]
        command = self.homes[number].command(*COMMAND, "serve", *flags)
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert server.stdout.readline().startswith(b"Ready")
        return server

    def kill(self, number):
        self._servers[number].kill()
        self._servers[number].wait()
        self._servers[number] = self._serve(number)

    def alone(self, number):
        return workers.connect(self.place | {"addresses": self.addresses[number]})

    def start(self, host, work, *arguments):
        """Returns a function that waits for the result."""
        given = json.dumps([self.place, *arguments])
        command = host.command(sys.executable, "-m", workers.__name__, work.__name__, given)
        worker = subprocess.Popen(command, stdout=subprocess.PIPE)
        return lambda: json.loads(worker.communicate(timeout=90)[0])


class ByRay:
    def __init__(self, hosts, folder):
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.getcwd()}
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        import ray

        from rbclient.integrations.ray import serve

        self._ray, head = ray, f"{hosts[0].address}:6379"
        for host in hosts:
            role = [f"--address={head}"]
            if not host.number:
                role = ["--head", "--include-dashboard=false", f"--temp-dir={folder}/ray"]
            flags = (
                "--num-cpus=0",
                f"--object-store-memory={80 << 20}",
                f'--resources={{"host-{host.number}": 9}}',
            )
            start = sys.executable, "-m", "ray.scripts.scripts", "start", *role, *flags
            run(
                *host.command(
                    "sh", "-c", '"$@" >&2', "sh", *start, f"--node-ip-address={host.address}"
                )
            )
        ray.init(head, _node_ip_address=hosts[0].address, log_to_driver=False)
        wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == len(hosts))
        self._shards = serve(shards=SHARDS, name="shard", **SETTINGS)
        self.place = self._shards.name
        by_address = {host.address: host for host in hosts}
        self.homes = [by_address[self._place(n).tcp[6:].split(":")[0]] for n in range(SHARDS)]

    def _place(self, number):
        return self._ray.get(self._shards.actors[number].place.remote())

    def kill(self, number):
        os.kill(self._place(number).pid, signal.SIGKILL)

    def alone(self, number):
        return self._shards.connect(shard=number, output="numpy", sampler=rbclient.Prioritized())

    def start(self, host, work, *arguments):
        remote = self._ray.remote(num_cpus=0, max_retries=0, resources={f"host-{host.number}": 1})
        result = remote(work).remote(self.place, *arguments)
        return lambda: self._ray.get(result, timeout=90)
