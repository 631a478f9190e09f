"""Without the kernels, as on macOS and Windows, resident tables work and the rest says why not."""

import os
import site
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from rbserver.table import _native, portable

PROGRAM = """
import contextlib, io
import torch
import rbclient, rbserver
from rbserver.cli.main import main

rb = rbclient.ReplayBuffer(8, resident=True, layout="time", sampler=rbclient.Prioritized())
rb.extend({"x": torch.tensor([7])})
rb.dumps("saved")
other = rbclient.ReplayBuffer(8, resident=True, layout="time")
other.load_state_dict(rb.state_dict())
other.loads("saved")
assert other.sample(2)["x"].tolist() == [7, 7]

for call in (
    lambda: rbclient.ReplayBuffer(8),
    lambda: rbclient.ReplayBuffer(8, path="table"),
    lambda: rbclient.connect("name"),
    lambda: rbclient.connect("tcp://127.0.0.1:1"),
    lambda: rbserver.start(capacity=8),
):
    try:
        call()
    except rbclient.ArgumentError as error:
        print(error)
with contextlib.redirect_stderr(io.StringIO()) as said:
    assert main(["serve", "--capacity", "8"]) == 1
print(said.getvalue(), end="")
"""


@pytest.mark.slow
def test_a_wheel_with_no_extension(tmp_path):
    build = sys.executable, "-m", "build", "--wheel", "-Cwheel.cmake=false"
    subprocess.run([*build, "-o", tmp_path, ROOT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "installed")
    # Without `site`, torch is found but the checkout's own install is not.
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "installed"), *site.getsitepackages()])}
    command = sys.executable, "-S", "-c", PROGRAM
    said = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()
    assert len(said) == 6 and all("needs Linux" in line for line in said)
    assert not (tmp_path / "table").exists()


@pytest.mark.long
def test_the_resident_tests_pass_without_what_windows_lacks():
    tests = "-m", "pytest", "-q", "-p", "variant.laptop", "resident", "-m", "not slow"
    command = sys.executable, *tests, "-k", "not (mirror or cuda or fork or compile) or uniform-row"
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-3000:]


def test_the_constants_are_the_kernels():
    own = {name: value for name, value in vars(portable).items() if name[0].isupper()}
    own = {name: value for name, value in own.items() if type(value) is int}
    assert own and own == {name: getattr(_native, name) for name in own}


def containers(leaves):
    keys = st.sampled_from(["a", "b", 0])
    return st.lists(leaves, max_size=2) | st.tuples(leaves) | st.dictionaries(keys, leaves)


def outline_of(tree):
    if isinstance(tree, float):
        return None
    parts = tree if isinstance(tree, dict) else dict(enumerate(tree))
    return type(tree).__name__, tuple(parts), tuple(map(outline_of, parts.values()))


TREES = st.recursive(st.floats(0, 1), containers, max_leaves=4)


@given(TREES, TREES)
def test_a_structure_takes_apart_and_builds_what_the_kernels_do(tree, other):
    ours, theirs = (kind.Structure(outline_of(tree)) for kind in (portable, _native))
    assert ours.flatten(other, None) == theirs.flatten(other, None)
    leaves = ours.flatten(tree, None)
    assert ours.build(leaves, None, None) == tree
    assert ours.build(leaves, slice, 3) == theirs.build(leaves, slice, 3)


@pytest.mark.parametrize("runs", [[], [(2, 3, 10)], [(0, 2, 8), (5, 2, 10)]])
def test_a_translation_gives_the_kernels_ids(runs):
    ours, theirs = (kind.Translation(runs, [], 0.0, 0.0) for kind in (portable, _native))
    for old in range(-1, 9):
        assert (ours.new_id(old), ours.next_id(old)) == (theirs.new_id(old), theirs.next_id(old))
