"""Build the sdist, and from it the wheels, into dist/. It runs on x86-64 Linux.

python release/build.py [aarch64] [3.12] [x86_64-3.14] ...
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from platforms import DIST, ROOT, Target, run, targets, toolchain

PROGRAMS = Path(sys.executable).parent


def uv_build(*arguments, **options):
    run(PROGRAMS / "uv", "build", "--quiet", "--no-create-gitignore", *arguments, **options)


def build(target, sdist):
    """The Python of the same version for this machine drives the build, for either machine."""
    tools = toolchain() / "bin" / target.triple
    env = {
        **os.environ,
        "CXX": f"{tools}-g++",
        # The kernels use more of libstdc++ than old systems have. Its symbols stay private. libgcc
        # must be the system's, whose unwinder ends daemon threads at exit.
        "LDFLAGS": "-static-libstdc++ -Wl,--exclude-libs,ALL",
        "_PYTHON_HOST_PLATFORM": f"linux-{target.machine}",
        "SETUPTOOLS_EXT_SUFFIX": f".cpython-{target.abi}-{target.machine}-linux-gnu.so",
        "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
    }
    defines = {
        "Python_INCLUDE_DIR": target.prefix() / f"include/python{target.python}",
        # libgcc's newer helpers, for float16, still come from the archive.
        "CMAKE_CXX_STANDARD_LIBRARIES": "-lgcc",
        "CMAKE_STRIP": f"{tools}-strip",
    }
    settings = [f"-Ccmake.define.{name}={value}" for name, value in defines.items()]
    driver = Target("x86_64", target.python).prefix() / "bin/python"
    with tempfile.TemporaryDirectory() as scratch:
        uv_build("--wheel", "--python", driver, "--out-dir", scratch, *settings, sdist, env=env)
        (wheel,) = Path(scratch).glob("*.whl")
        run(PROGRAMS / "auditwheel", "repair", "--wheel-dir", DIST, wheel, env=env)
    print(target.wheel().name, flush=True)


def main():
    chosen = targets(sys.argv[1:])
    toolchain()
    for target in chosen:  # One at a time, since they share a cache.
        target.prefix()
        Target("x86_64", target.python).prefix()
    shutil.rmtree(DIST, ignore_errors=True)
    uv_build("--sdist", "--python", sys.executable, "--out-dir", DIST, ROOT)
    (sdist,) = DIST.glob("*.tar.gz")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda target: build(target, sdist), chosen))


if __name__ == "__main__":
    main()
