"""docker/, checked by Compose's own parser and run without an engine."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from containers import Engine, Project, compose_config
from helpers import ROOT
from rbclient import ReplayBuffer
from rbserver.service import config as configs


@pytest.fixture
def compose():
    for program in (["docker-compose"], ["docker", "compose"]):
        found = shutil.which(program[0])
        if found and not subprocess.run([*program, "version"], capture_output=True).returncode:
            return program
    pytest.skip("needs Docker Compose")


def test_the_compose_file_asks_for_no_privilege(compose):
    assert set(compose_config(compose)["services"]) == {"keygen", "server", "collector", "learner"}
    for service in compose_config(compose, "--profile", "tcp")["services"].values():
        assert not service.keys() & {"privileged", "ipc", "pid", "cap_add", "ports", "user"}
        assert service["cap_drop"] == ["ALL"]
        assert {mount["type"] for mount in service["volumes"]} == {"volume"}


def test_the_compose_server_has_the_demos_tables():
    paths = (ROOT / "docker/server.toml", ROOT / "configs/cartpole.toml")
    ours, demos = (configs.load(path, {}, "unused").tables for path in paths)
    assert ours == demos


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_the_services_train_through_kills_and_end_by_themselves(compose, cleanup):
    config = compose_config(compose, "--profile", "tcp", GOAL=os.environ.get("GOAL", "100"))
    project = Project(Engine(cleanup), config, {"collector": 4})
    server = project["server"]

    def until(condition):
        deadline = time.monotonic() + 400
        while not condition(project.step()):
            assert time.monotonic() < deadline, [c.log.read_text() for c in project.containers]
            time.sleep(0.5)

    def writers():
        status = server.execute("rbserver", "status", "/tables", "--json", "--interval=0").stdout
        clients = json.loads(status)["tables"]["replay"]["clients"] if status else []
        return [client for client in clients if client["write_count"] or client["blocked_s"]]

    until(lambda _: project["learner"].process and len(writers()) >= 5)
    assert "No module named 'torch'" in server.execute("python", "-c", "import torch").stderr
    assert project["tcp-collector"].execute(
        "ls", "/tables", "/keys", "/snapshots"
    ).stdout.split() == [
        "/keys:",
        "/snapshots:",
        "/tables:",
    ]
    running = [container for container in project.containers if container.name != "keygen"]
    for kind in ("pid", "mnt", "net", "ipc"):
        assert len({os.readlink(f"/proc/{c.inner_pid()}/ns/{kind}") for c in running}) == 7
    for container in running:
        status = Path(f"/proc/{container.inner_pid()}/status").read_text()
        assert "Uid:\t10001\t10001" in status and "CapEff:\t0000000000000000" in status

    until(lambda _: "Waiting for rows" in project["learner"].log.read_text())
    server.kill()
    project["collector"].kill()
    until(
        lambda _: any(
            w["name"].startswith("tcp:collector:") and w["write_count"] for w in writers()
        )
    )
    until(lambda ended: ended)

    assert "Solved" in project["learner"].log.read_text()
    assert sorted(c.name for c in project.containers for _ in range(c.restarts)) == [
        "collector",
        "server",
    ]
    saved = ReplayBuffer(100_000)
    saved.loads(max((project.volumes["snapshots"] / "replay").iterdir()))
    assert len(saved) > 1000
