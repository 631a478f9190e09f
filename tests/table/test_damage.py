"""The kernels under sanitizers, the readers under a fuzzer, and the files of every release."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest

import variants
from helpers import OPEN_PORT, ROOT, python
from rbclient import Field, Prioritized, ReplayBuffer, Slice, connect

FIXTURES = ROOT / "tests/fixtures"
FUZZ = ROOT / "tests/fuzz"


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_kernels_are_clean_under_asan_and_ubsan():
    env = variants.sanitized()
    loaded = python("import rbserver.table._native as n; print(n.__file__)", env=env)
    assert loaded == env["RB_KERNELS"]
    files = ["tests/rows", "tests/samplers", "tests/windows"]
    files += [f"tests/handle/test_{name}.py" for name in ("buffer", "sharing", "updates", "lookup")]
    files += [f"tests/table/test_{name}.py" for name in ("snapshots", "queues", "frames")]
    files.append("tests/handle/test_feeding.py::test_threads_change_no_result")
    files.append(
        "tests/table/test_recovery.py::test_a_table_that_was_open_is_not_trusted_until_it_is_recovered"
    )
    skipped = "not served and not tcp and not compile and not racing and not a_kill and not ranks"
    skipped += " and not stopped_writer_holds and not stopped_reader and not dead_writers"
    skipped += " and not overtaken_writers and not come_round and not just_after_it"
    skipped += " and not graph and not stable_baselines"
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k", skipped, *files]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris")
@pytest.mark.parametrize(
    ("target", "runs"),
    [("header", 20_000), ("schema", 10_000), ("snapshot", 2000), ("table", 600), ("", 1200)],
)
@pytest.mark.slow
def test_fuzzed_files_and_messages_give_clear_errors(target, runs, tmp_path):
    program = [FUZZ / "readers.py", target] if target else [FUZZ / "messages.py"]
    # libFuzzer limits the peak of its memory, and a process inherits its parent's peak. So the
    # parent is a small program, and not this worker, which may have run any test before.
    command = ["timeout", "--foreground", "280", sys.executable]
    command += [*program, f"-runs={runs}", "-seed=1"]
    env = {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert f"Done {runs} runs" in done.stderr
    assert "NEW    cov:" in done.stderr


@pytest.mark.parametrize("kind", ["table", "snapshot"])
def test_format_1_opens_whole(kind, tmp_path):
    """The fixtures are never made again. Two envs wrote steps 0 to 7 into a capacity of 12; a row's
    `t` is 100 * env + step, its priority is step + 1, and step 4 ends an episode."""
    path = shutil.copytree(FIXTURES / "format-1" / kind, tmp_path / kind)
    options = {"sampler": Prioritized(0.5, 2, 0), "window": Slice(3), "seed": 0}
    rb = ReplayBuffer(12, path=path if kind == "table" else None, **options)
    if kind == "snapshot":
        assert rb.loads(path) == {"step": 8}
    assert rb.schema == {
        "t": Field((), "int64"),
        "next": {"obs": Field((3,), "uint8"), "reward": Field(), "done": Field((), "bool")},
        "extra": (Field((2,), "float16"), [Field((0,), "float64")]),
    }
    t = np.array([6, 106, 7, 107, 2, 102, 3, 103, 4, 104, 5, 105])
    rows = rb[:]
    assert (rows["t"].tolist(), rb.cursor, rb.write_count) == (t.tolist(), 16, 16)
    assert rows["next"]["obs"].tolist() == (t[:, None] + np.arange(3)).tolist()
    assert rows["next"]["reward"].tolist() == (t / 2).tolist()
    assert rows["extra"][0].tolist() == np.stack([t, -t], 1).tolist()
    batch, info = rb.sample(500, return_info=True)
    assert batch["t"][:, 0].unique().tolist() == [2, 5, 102, 105]
    assert (batch["t"].diff() == 1).all()
    assert np.allclose(info["priority_weight"], 3 / (info["anchor_id"] // 2 + 1))


def test_format_1_queues_frames_and_receipts_open_whole(serve, tmp_path):
    """Written over TCP. The queue got rows 0 to 11 and handed out nine. The other table got steps 0
    to 7, whose frames are each 16 bytes of the step's number, and of the next."""
    shutil.copytree(FIXTURES / "format-1/served", tmp_path / "run")
    (tmp_path / "server.toml").write_text(
        'dir = "run"\ntables.queue = { capacity = 4, kind = "queue" }\n'
        'tables.frames = { capacity = 6, frames = [{ keys = ["obs", "next_obs"] }] }'
    )
    address = serve(tmp_path / "server.toml", **OPEN_PORT).tcp_address
    queue, frames = (connect(address, name, timeout=0) for name in ("queue", "frames"))
    assert (len(queue), queue.sample(3).tolist()) == (3, [9, 10, 11])
    obs = (np.array([6, 7, 2, 3, 4, 5])[:, None, None] + np.arange(2)[:, None]).repeat(16, 2)
    assert np.array_equal(frames[:]["obs"], obs)
    assert np.array_equal(frames[:]["next_obs"], obs + 1)
