"""The examples and the docs' code, run as people run them."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, background, python
from rbclient import Finished, connect

EXAMPLES = ROOT / "examples"


def leftovers(demo):
    name = f"cartpole-{demo.pid}"
    found = [entry for entry in os.listdir("/dev/shm") if entry.endswith(name)]
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [command] * (name.encode() in command.read_bytes().split(b"\0"))
        except OSError:
            continue
    return found


@pytest.mark.parametrize("options", [[], ["--prioritized", "--n-step", "3"]], ids=["plain", "both"])
@pytest.mark.slow
@pytest.mark.compiles
def test_the_demo_learns_and_leaves_nothing_behind(options):
    # Random play returns about 22. `make demo` goes on to 450.
    with background(EXAMPLES / "demo.py", "--goal", 150, *options) as demo:
        output, errors = demo.communicate(timeout=280)
    # A CUDA build of torch says that much on a machine with no GPU.
    assert (demo.returncode, re.sub(".*No CUDA runtime is found.*\n", "", errors)) == (0, "")
    assert float(re.search(r"Solved: a mean return of ([\d.]+)", output)[1]) >= 150
    assert leftovers(demo) == []


@pytest.mark.slow
def test_impala_solves_cartpole():
    with background(EXAMPLES / "impala.py") as impala:
        output, errors = impala.communicate(timeout=280)
    assert (impala.returncode, errors) == (0, "")
    assert float(re.search(r"Solved: a mean return of ([\d.]+)", output)[1]) >= 475


@pytest.mark.parametrize("ratio", [0.8, 0])
@pytest.mark.slow
def test_bit_flipping_is_solved_only_with_hindsight(ratio):
    with background(EXAMPLES / "bit_flipping.py", "--ratio", ratio, "--rounds", 120) as example:
        output, errors = example.communicate(timeout=280)
    solved = float(re.search(r"([\d.]+)% of new goals", output)[1])
    assert (errors, solved >= 95 if ratio else solved < 1) == ("", True), output


@pytest.mark.slow
def test_two_sac_learners_share_a_table_and_swing_the_pendulum_up():
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--master-port={free.getsockname()[1]}"
    with background(*torchrun, port, EXAMPLES / "sac_ddp.py") as sac:
        output, errors = sac.communicate(timeout=280)
    assert sac.returncode == 0, errors
    assert float(re.search(r"Solved: a mean return of (-[\d.]+)", output)[1]) >= -200


@pytest.mark.long
def test_td3_swings_the_pendulum_up_in_one_graph_with_a_resident_table():
    with background(EXAMPLES / "fast_td3.py") as td3:
        output, errors = td3.communicate(timeout=280)
    assert td3.returncode == 0, errors
    assert float(re.search(r"Solved: a mean return of (-[\d.]+?)\.$", output)[1]) >= -175


@pytest.mark.slow
def test_atari_dqn_runs_and_its_collectors_stay_light():
    options = ("--updates", 3, "--capacity", 2000, "--min-size", 200, "--collectors", 1, "--eager")
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    with background(EXAMPLES / "atari_dqn.py", *options, env=env) as dqn:
        output, imports = dqn.communicate(timeout=280)
    assert dqn.returncode == 0, imports[-2000:]
    assert re.search(r"3 updates .* [12]\d MB", output)
    modules = [line.split("|")[-1].strip() for line in imports.splitlines()]
    assert (modules.count("ale_py"), modules.count("torch._dynamo")) == (1 + 1, 1)


def test_an_interrupted_demo_leaves_nothing_behind():
    with background(EXAMPLES / "demo.py") as demo:
        assert demo.stdout.readline().startswith("Ready")
        assert leftovers(demo)
        demo.send_signal(signal.SIGINT)
        demo.communicate(timeout=60)
    assert leftovers(demo) == []


@pytest.mark.slow
@pytest.mark.compiles
def test_the_collector_and_the_learner_each_run_alone_against_a_plain_server(serve):
    address = serve(capacity=1000).address
    for example, *options in (
        ("collector.py", "--steps", "300"),
        ("learner.py", "--updates", "3", "--goal", "0"),
    ):
        subprocess.run([sys.executable, EXAMPLES / example, address, *options], check=True)
    rb = connect(address)
    assert len(rb) == 300
    with pytest.raises(Finished):
        rb.add(rb[0])


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.wide
def test_the_code_in_the_docs_runs(page, tmp_path):
    assert python(code_of(page) + "\nprint('ran')", cwd=tmp_path).endswith("ran")
