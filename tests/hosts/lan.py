"""Hosts on one machine, joined by a switch whose links delay and lose packets.

Each has its own network, name and /dev/shm. Make them inside `ALONE`, which has no other network.
"""

import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

PROGRAMS = "ip", "nsenter", "unshare", "vde_switch", "wirefilter"
#: A command prefix. Whatever the command leaves running ends with it.
ALONE = "unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Host(NamedTuple):
    number: int
    pid: int
    switch: int  # A process in the switch's namespace.

    @property
    def address(self):
        return f"10.77.0.{self.number + 1}"

    def command(self, *arguments):
        enter = "nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", f"--wd={Path.cwd()}"
        return [*enter, *map(str, arguments)]

    def plug(self, is_in):
        """Unplugged, it gets no error: its packets just vanish."""
        port = (
            "ip",
            "link",
            "set",
            f"b{self.number}",
            *(("master", "lan") if is_in else ["nomaster"]),
        )
        run("nsenter", f"--target={self.switch}", "--net", *port)


def make_hosts(count, folder, delay_ms, loss_percent):
    """A packet between two hosts crosses two links, each with half of the delay and the loss."""
    run("ip", "link", "add", "lan", "up", "type", "bridge")
    return [_make_host(n, folder, delay_ms / 2, loss_percent / 2) for n in range(count)]


def _make_host(n, folder, delay_ms, loss_percent):
    begin = f"hostname host-{n} && mount -t tmpfs shm /dev/shm && echo && exec sleep infinity"
    holder = subprocess.Popen(
        ["unshare", "--net", "--mount", "--uts", "sh", "-c", begin], stdout=subprocess.PIPE
    )
    assert holder.stdout.readline()
    host = Host(n, holder.pid, os.getpid())
    # Not every kernel has netem, so packets go out through one tap and back in through another.
    for line in (
        f"link add own{n} up type bridge",
        f"link add v{n} up master own{n} type veth peer eth0 netns {host.pid}",
        f"tuntap add a{n} mode tap",
        f"tuntap add b{n} mode tap",
        f"link set a{n} up master own{n}",
        f"link set b{n} up master lan",
    ):
        run("ip", *line.split())
    hub, quiet = folder / f"hub{n}", dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    run("vde_switch", "--daemon", "--hub", "--tap", f"a{n}", "--sock", hub)
    wait_for((hub / "ctl").exists)
    wire = f"sleep infinity | wirefilter -v {hub}:tap://b{n} -d {delay_ms} -l {loss_percent}"
    subprocess.Popen(["sh", "-c", wire], **quiet)
    for line in f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up":
        run(*host.command("ip", *line.split()))
    return host
