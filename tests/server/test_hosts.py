"""Shards on hosts of their own, through delay, loss, a partition and a kill."""

import json
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT
from hosts import lan


@pytest.mark.long
@pytest.mark.parametrize("placement", ["hand", "ray"])
def test_no_acknowledged_row_is_lost_or_stored_twice(placement):
    if not all(map(shutil.which, lan.PROGRAMS)) or subprocess.call([*lan.ALONE, "true"]):
        pytest.skip(f"needs root, and {', '.join(lan.PROGRAMS)}")
    command = sys.executable, "-m", "hosts.rig", placement, "--faults", "2"
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1])["acknowledged"] > 0
