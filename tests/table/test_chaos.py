"""The chaos rig finds nothing in the real kernels, and finds what is broken in others."""

import json
import subprocess
import sys

import pytest

import variants
from chaos.faults import FAILURES, can_contain
from helpers import ROOT

pytestmark = pytest.mark.slow


def run_rig(rig, seconds, env=None, faults=2000):
    command = [sys.executable, "-m", "chaos.rig", rig, "--seed", "1", "--seconds", str(seconds)]
    command += ["--faults", str(faults)]
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, stdout=subprocess.PIPE)
    counts = json.loads(done.stdout)
    assert done.returncode == any(counts[name] for name in FAILURES)
    return counts


@pytest.mark.parametrize(
    ("rig", "seconds", "audit"),
    [
        ("ring", 30, "slots_found_held"),
        ("frames", 10, "slots_found_held"),
        ("heap", 10, "slots_found_held"),
        ("heap-flow", 10, "flows_seen"),
        ("tasks", 12, "flows_seen"),
        ("best", 12, "slots_found_held"),
        ("reservoir", 8, "faults"),
        ("flow", 20, "flows_seen"),
    ],
)
def test_faults_break_no_promise(rig, seconds, audit):
    counts = run_rig(rig, seconds)
    assert {name: counts[name] for name in FAILURES} == dict.fromkeys(FAILURES, 0)
    for evidence in ("kills", "stops", "resumes", audit, "rows_audited", "samples_checked"):
        assert counts[evidence] > 0
    assert (counts["in_pid_namespaces"] > 0) == can_contain()
    assert counts.get("server_kills", 0) + counts.get("server_stops", 0) > 0


@pytest.mark.parametrize("failure", variants.BROKEN)
def test_the_rig_fails_without_a_guard(failure):
    assert run_rig("ring", 120, variants.build(edit=variants.BROKEN[failure]))[failure] > 0


def test_an_operators_mistakes_lose_no_row():
    counts = run_rig("operator", 200, faults=4)
    assert {name: counts[name] for name in FAILURES} == dict.fromkeys(FAILURES, 0)
    for evidence in ("second_servers", "changed_configs", "removed_folders", "rows_audited"):
        assert counts[evidence] > 0
