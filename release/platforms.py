"""The machines and Pythons that get a wheel, and the programs from conda-forge that serve them."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
WORK = ROOT / "build/release"
GLIBC = "2.28"  # As torch's own wheels need.
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def _conda(name, subdir, *packages):
    prefix = WORK / name
    if not (prefix / "installed").exists():
        create = "micromamba", "create", "--yes", "--quiet", "--no-pyc", "--channel=conda-forge"
        env = {**os.environ, "CONDA_OVERRIDE_GLIBC": GLIBC}
        run(*create, "--platform", subdir, "--prefix", prefix, *packages, env=env)
        (prefix / "installed").touch()
    return prefix


def toolchain():
    """GCC for both machines, to run on x86-64, with the headers and libraries of an old glibc."""
    compilers = [f"gxx_impl_{subdir}=14.3" for subdir in SUBDIRS.values()]
    sysroots = [f"sysroot_{subdir}={GLIBC}" for subdir in SUBDIRS.values()]
    return _conda("toolchain", "linux-64", *compilers, *sysroots)


class Target(NamedTuple):
    machine: str
    python: str

    def __str__(self):
        return f"{self.machine}-{self.python}"

    @property
    def abi(self):
        return self.python.replace(".", "")

    @property
    def triple(self):
        return f"{self.machine}-conda-linux-gnu"

    def prefix(self):
        """Of its own Python, with the codecs' libraries."""
        packages = f"python={self.python}", "lz4-c", "zstd"
        return _conda(f"python-{self}", SUBDIRS[self.machine], *packages)

    def wheel(self):
        pattern = f"*-cp{self.abi}-*manylinux_{GLIBC.replace('.', '_')}_{self.machine}.whl"
        for found in DIST.glob(pattern):
            return found
        raise SystemExit(f"dist/ has no {pattern}. Build it, or see why it needs a newer system.")


def targets(names):
    """Those whose names, such as aarch64-3.12, hold one of `names`; or all."""
    every = [Target(machine, python) for machine in SUBDIRS for python in PYTHONS]
    chosen = [one for one in every if not names or any(name in str(one) for name in names)]
    if not chosen:
        raise SystemExit(f"No such wheel. Choose from {', '.join(map(str, every))}.")
    return chosen
