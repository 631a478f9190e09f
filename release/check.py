"""Install each wheel in dist/ outside the checkout, with no compiler and no torch, and use it.

    python release/check.py [aarch64] [3.12] [x86_64-3.14] ...

Every wheel runs a collector and a learner. Three also run the tests that need only NumPy, and the
chaos rig. ARM64 runs under qemu-user, which keeps this machine's stronger ordering of memory, and
so cannot show a missing fence.
"""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from platforms import GLIBC, PYTHONS, ROOT, run, targets, toolchain

PROGRAMS = Path(sys.executable).parent
TEST_TOOLS = (
    "filelock",
    "hypothesis",
    "nanobind",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "scipy",
)
NUMPY_TESTS = [
    "samplers/test_passes.py",
    "server/test_shard_agreement.py",
    "table/test_damage.py",
    "table/test_flow.py",
    "table/test_lazy.py",
    "table/test_real_sizes.py",
    "table/test_recovery.py",
    "tasks/test_asyncio.py",
    "tasks/test_task_model.py",
    "windows/test_short_episodes.py",
]
# These start so many processes that emulating them takes too long.
SERVER_TESTS = [
    f"server/test_{name}.py"
    for name in (
        "config",
        "direct",
        "housekeeping",
        "keys",
        "operating",
        "server_snapshots",
        "tcp_faults",
    )
]
THOROUGH = f"x86_64-{PYTHONS[0]}", f"x86_64-{PYTHONS[-1]}", f"aarch64-{PYTHONS[-1]}"
# Those among them that need torch, or the source.
LEFT_OUT = (
    "resident",
    "equally_likely",
    "places_and_neighbours",
    "format_1",
    "however_either",
    "all_their_slots",
    "appended_to_the_path",
)
RIGS = "ring", "heap", "flow", "tasks"


def make_environment(target, folder):
    """Returns its Python. For ARM64 that is a script, so that its children are emulated too."""
    real, python = target.prefix() / "bin/python", folder / "bin/python"
    python.parent.mkdir(parents=True)
    (folder / "pyvenv.cfg").write_text(f"home = {real.parent}\n")
    if target.machine == "x86_64":
        python.symlink_to(real)
        return python
    qemu = shutil.which("qemu-aarch64") or sys.exit("Install qemu-user, to run the ARM64 wheels.")
    # The default CPU signs pointers, which is slow to emulate.
    command = qemu, "-cpu", "cortex-a72", "-L", toolchain() / target.triple / "sysroot"
    command += "-E", f"LD_LIBRARY_PATH={target.prefix() / 'lib'}", "-0", python, real
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    return python


def install(target, folder, *requirements):
    platform = f"{target.machine}-manylinux_{GLIBC.replace('.', '_')}"
    run(
        *(PROGRAMS / "uv", "pip", "install", "--quiet", "--only-binary=:all:"),
        *("--python", sys.executable, "--python-version", target.python),
        *("--python-platform", platform),
        *("--target", folder / f"lib/python{target.python}/site-packages", *requirements),
        env={**os.environ, "PATH": str(folder / "bin")},
    )


def check(target, scratch):
    python = make_environment(target, scratch / "env")
    install(target, scratch / "env", target.wheel())
    run(python, shutil.copy(ROOT / "release/smoke.py", scratch), env={"PATH": str(python.parent)})
    if str(target) not in THOROUGH:
        return
    install(target, scratch / "env", *TEST_TOOLS)
    for folder in "tests", "configs":
        shutil.copytree(ROOT / folder, scratch / folder)
    shutil.copy(ROOT / "pyproject.toml", scratch)
    tests = "-m", "pytest", "-q", "-n", os.cpu_count(), "-m", "not slow and not compiles"
    files = NUMPY_TESTS + SERVER_TESTS * (target.machine == "x86_64")
    run(python, *tests, "-k", f"not ({' or '.join(LEFT_OUT)})", *files, cwd=scratch / "tests")
    for rig in RIGS:
        run(python, "-m", "chaos.rig", rig, "--faults", 15, cwd=scratch / "tests")


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Emulated, each compilation takes seconds.
    for target in targets(sys.argv[1:]):
        print(f"Checking {target.wheel().name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            check(target, Path(scratch))


if __name__ == "__main__":
    main()
