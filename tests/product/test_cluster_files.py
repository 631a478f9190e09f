"""The files that only other systems run, as far as those systems' own checkers can tell."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT

CHECKS = {
    "actionlint": sorted(ROOT.glob(".github/workflows/*")),
    "shellcheck": [ROOT / "cluster/slurm.sbatch", ROOT / ".ci/run"],
    "kubernetes-validate": ["--strict", ROOT / "cluster/kubernetes.yaml"],
}


@pytest.mark.slow
@pytest.mark.parametrize("checker", CHECKS)
def test_its_checker_accepts_it(checker):
    program = shutil.which(checker, path=Path(sys.executable).parent) or shutil.which(checker)
    if not program:
        pytest.skip(f"needs {checker}")
    done = subprocess.run([program, *CHECKS[checker]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
