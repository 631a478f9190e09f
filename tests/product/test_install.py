"""Each way of installing works outside the checkout, without torch, and brings type information."""

import subprocess
import sys

import pytest

from helpers import QUICK_BUILD, ROOT

PROGRAM = """
import numpy as np

import rbclient
import rbserver

with rbserver.start(capacity=4) as server:
    rb = rbclient.connect(server.address)
    rb.extend(np.array([7]))
    wrong: str = rb.capacity
    print(rb.sample(2).tolist())
try:
    rbclient.ReplayBuffer(4, output="torch").add(1)
except rbclient.ReplayError as error:
    print(error)
"""


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.parametrize("source", ["a wheel built from the sdist", "git"])
def test_install(source, tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", QUICK_BUILD)
    if source == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("needs a git checkout")
        target = f"git+{ROOT.as_uri()}"
    else:
        build_dir = f"-Cbuild-dir={tmp_path / 'build'}"
        run(sys.executable, "-m", "build", build_dir, "-o", tmp_path / "dist", ROOT)
        (target,) = (tmp_path / "dist").glob("*.whl")
    programs = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    run(*pip, "install", "--no-compile", target, cwd=tmp_path)

    (tmp_path / "program.py").write_text(PROGRAM)
    assert run(programs / "python", "program.py", cwd=tmp_path).splitlines() == [
        "[7, 7]",
        'torch is not installed. Install it, or pass output="numpy".',
    ]
    assert run(programs / "rbserver", "--version", cwd=tmp_path).startswith("rbserver 0.")
    mypy = (sys.executable, "-m", "mypy", "--strict", "--python-executable", programs / "python")
    report = run(*mypy, "program.py", cwd=tmp_path, check=False)
    assert 'expression has type "int", variable has type "str"' in report
    assert "Found 1 error" in report
