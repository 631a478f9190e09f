"""spin checks every interleaving of the protocol's models, and finds each guard to be needed."""

import os
import shutil
import subprocess

import pytest

from helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("spin") and not os.environ.get("CI"),
        reason="needs spin: apt-get install spin",
    ),
]

GUARDS = {
    "ring": ["RECHECK", "VERSION", "LAP_CHECK", "LIVENESS_CHECK", "PROBE_ORDER", "GENERATION"],
    "tree": ["SECOND_LOOK", "REPAIR"],
    "ring UPDATES": ["UPDATE_SWAP", "UPDATE_VERSION"],
}


def check(model, folder, *defines):
    model, *variants = model.split()
    for command in (
        [
            "spin",
            *defines,
            *(f"-D{variant}" for variant in variants),
            "-a",
            ROOT / "tests/models" / f"{model}.pml",
        ],
        ["gcc", "-O1", "-w", "-DSAFETY", "-DCOLLAPSE", "-o", "pan", "pan.c"],
        ["./pan", "-w24", "-n"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("model", GUARDS)
def test_the_model_holds(model, tmp_path):
    report = check(model, tmp_path)
    assert "errors: 0" in report, report
    assert "too small" not in report
    assert "not completed" not in report


@pytest.mark.parametrize(("model", "guard"), [(m, g) for m in GUARDS for g in GUARDS[m]])
def test_the_model_fails_without_a_guard(model, guard, tmp_path):
    assert "assertion violated" in check(model, tmp_path, f"-DNO_{guard}")
