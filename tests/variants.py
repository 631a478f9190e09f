"""Other builds of the kernels: stoppable, sanitized, or broken on purpose.

Run as a program, it builds them ahead of the tests.
"""

import hashlib
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import nanobind
from filelock import FileLock

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "rbserver/table/native"
HERE = Path(__file__).resolve().parent / "variant"
BUILDS = ROOT / "build/variants"
SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
# A missing guard, as (file, old, new), and what the chaos rig must then find.
BROKEN = {
    "torn": ("core/ring.h", "at(seen.slot).stamp.load(kRelaxed) == seen.stamp", "true"),
    "lost": ("core/ring.h", "id_plus_one.load(kRelaxed) > static_cast<u64>(id)", "stamp == ~0ul"),
    "wrong_priorities": (
        "core/tree.h",
        "while (leaf::tag(seen) == tag)",
        "for (tag = leaf::tag(seen);;)",
    ),
}


def _compile(output, *arguments):
    library = Path(nanobind.include_dir()).parent
    includes = (
        library / "include",
        library / "ext/robin_map/include",
        sysconfig.get_path("include"),
    )
    command = ["g++", "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    with FileLock(f"{output}.lock"):
        if not output.exists():
            partial = output.with_suffix(".partial")
            subprocess.run(
                [*command, *(f"-I{i}" for i in includes), *arguments, "-o", partial], check=True
            )
            partial.rename(output)
    return output


def build(*flags, edit=None):
    """Returns the environment that makes Python use this build. `edit` is (file, old, new)."""
    sources = [*sorted(SOURCE.glob("*/*")), HERE / "steps.h"]
    identity = repr((flags, edit, nanobind.__version__, [path.read_text() for path in sources]))
    folder = BUILDS / hashlib.sha256(identity.encode()).hexdigest()[:16]
    BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        shutil.copytree(SOURCE, folder, dirs_exist_ok=True)
        if edit:
            name, old, new = edit
            text = (folder / name).read_text()
            assert text.count(old) == 1
            (folder / name).write_text(text.replace(old, new))
        combined = Path(nanobind.source_dir()) / "nb_combined.cpp"
        runtime = _compile(BUILDS / f"nanobind-{nanobind.__version__}.o", "-c", combined)
        module = _compile(
            folder / "_native.so",
            "-shared",
            *flags,
            f"-I{folder}",
            folder / "python/module.cpp",
            runtime,
        )
    return {**os.environ, "PYTHONPATH": str(HERE), "RB_KERNELS": str(module)}


def stoppable():
    return build("-include", str(HERE / "steps.h"))


def sanitized():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32"
    return {**build(*SANITIZE), "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}


if __name__ == "__main__":
    sanitized()
    for edit in BROKEN.values():
        build(edit=edit)
    stoppable()
