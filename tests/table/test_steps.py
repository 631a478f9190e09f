"""Stop a client at each step of the protocol while others lap it; then resume it, or kill it."""

import contextlib
import json
import signal

import numpy as np
import pytest

import variants
from chaos import rows
from helpers import ROOT, eventually, folder_of, process_state, script
from rbclient import (
    Hindsight,
    NStep,
    Prioritized,
    Ragged,
    Recent,
    Sampler,
    Slice,
    StorageError,
    Uniform,
    WithoutReplacement,
    connect,
)
from tables import assert_tree_exact, tree_of

pytestmark = pytest.mark.slow

CAPACITY = 80
HINDSIGHT = Hindsight("goal", "next_key", lambda achieved, _: achieved * 0 + 1)
VICTIM = """
    import json, os, sys, rbclient
    from chaos import rows
    address, call, step, after = sys.argv[1:]
    rb = rbclient.connect(address, layout="env_time", output="numpy")
    _, first = rb.extend(rows.make(1, 0, 2), return_info=True)
    os.environ.update(RB_STOP_AT=step, RB_STOP_AFTER=after)
    print(json.dumps(eval(call)))
"""
WRITE = "rb.extend(rows.make(1, 2, 2), priority=5, return_info=True)[1]['row_id'].ravel().tolist()"
WRITE_STEPS = [
    ("ids taken", 0),
    *[
        (step, after)
        for step in ("about to claim", "claimed", "about to publish", "published", "about to link")
        for after in (0, 2)
    ],
    ("field written", 0),
    ("field written", 15),
    ("about to raise head", 0),
    ("head raised", 0),
    *[(step, after) for step in ("parent computed", "parent stored") for after in (0, 1, 2)],
]


@pytest.fixture(scope="module")
def stoppable():
    return variants.stoppable()


class Table:
    def __init__(self, server, env, prefilled):
        self.address, self.env = server.address, env
        self.folder = folder_of(server) / "tables/replay"
        self.rb = self.handle(layout="env_time", sampler=WithoutReplacement(shuffle=False))
        self.promised = {}
        self.steps = 0
        self.write(prefilled)

    def handle(self, **options):
        return connect(self.address, output="numpy", timeout=0, **options)

    @contextlib.contextmanager
    def victim(self, call, step, after=0):
        arguments = (self.address, call, step, after)
        with script(VICTIM, *arguments, env=self.env, cwd=ROOT / "tests") as process:
            eventually(lambda: process_state(process.pid) in "TZ")
            assert process_state(process.pid) == "T", process.communicate()
            yield process

    def write(self, count):
        for _ in range(count // rows.ENVS):
            batch = rows.make(2, self.steps, 1)
            _, info = self.rb.extend(batch, priority=1, return_info=True)
            self.promised.update(zip(info["row_id"].flat, batch["key"].flat, strict=True))
            self.steps += 1

    def check(self):
        """Returns the stored rows' keys by id."""
        batch, info = next(self.rb.batches(CAPACITY, return_info=True))
        assert rows.count_torn(batch, info) == 0
        stored = dict(zip(info["row_id"].tolist(), batch["key"].tolist(), strict=True))
        assert len(set(stored.values())) == len(stored)
        oldest = self.rb.cursor - CAPACITY
        assert all(stored.get(i) == key for i, key in self.promised.items() if i >= oldest)
        for sampler in (Uniform(), Prioritized()):
            for window in (None, Slice(2), NStep(3, 1.0), HINDSIGHT):
                with self.handle(sampler=sampler, window=window) as learner:
                    assert rows.count_torn(*learner.sample(300, return_info=True)) == 0
        return stored

    def check_recovered(self):
        self.check()
        assert_tree_exact(self.folder)
        self.write(CAPACITY)
        assert len(self.check()) == assert_tree_exact(self.folder) == CAPACITY


@pytest.fixture
def table(serve, stoppable):
    return lambda prefilled: Table(serve(capacity=CAPACITY, alpha=1, eps=0), stoppable, prefilled)


def end(process, how):
    """Returns what the victim's call returned, if it was resumed."""
    process.send_signal(how)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == (0 if how == signal.SIGCONT else -how), errors
    return json.loads(output or "null")


@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize("others", [6, 2 * CAPACITY + 6], ids=["passed", "lapped"])
@pytest.mark.parametrize(("step", "after"), WRITE_STEPS)
def test_a_writer_stopped_at_any_step(table, step, after, others, how):
    table = table(10)
    with table.victim(WRITE, step, after) as victim:
        table.check()
        table.write(others)
        table.check()
        if ids := end(victim, how):
            table.promised.update(zip(ids, rows.make(1, 2, 2)["key"].flat, strict=True))
    table.check_recovered()


@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize("step", ["about to update", "parent computed", "parent stored"])
def test_an_update_stopped_at_any_step_never_reaches_a_newer_row(table, step, how):
    table = table(10)
    with table.victim("rb.update_priority(first, 100)", step) as victim:
        table.write(2 * CAPACITY)
        end(victim, how)
    assert (tree_of(table.folder).masses[:CAPACITY] == 1).all()
    table.check_recovered()


LATENT = "rows.latent_of(rows.make(1, 0, 2)['key'], 7)"
UPDATE = f"rb.update(first, dict.fromkeys(['latent', 'echo'], {LATENT}))"


@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize("others", [6, 2 * CAPACITY + 6], ids=["passed", "lapped"])
@pytest.mark.parametrize("step", ["about to hold", "held", "field written", "published"])
def test_a_write_back_stopped_at_any_step_risks_only_the_row_that_it_holds(
    table, step, others, how
):
    table = table(10)
    with table.victim(UPDATE, step) as victim:
        table.check()
        table.write(others)
        table.check()
        end(victim, how)
    stored = table.check()
    if others == 6:
        dropped = how == signal.SIGKILL and step in ("held", "field written")
        assert set(range(20)) - set(stored) == ({10} if dropped else set())
    batch = next(table.rb.batches(CAPACITY))
    rewritten = batch["key"][batch["latent"][:, 0] != batch["key"]]
    assert set(rewritten >> 32) <= {3, 4}  # The victim's own rows.
    assert len(rewritten) == 4 or others > 6 or how == signal.SIGKILL
    table.check_recovered()


def test_a_stopped_write_back_makes_another_skip_that_row_alone(table):
    table = table(10)
    with table.victim(UPDATE, "held"):
        for skipped in (1, 2):
            table.rb.update({"row_id": np.arange(14)}, {"reward": np.ones(14)})
            assert table.rb.stale_updates == skipped


@pytest.mark.parametrize("window", ["None", "rbclient.Slice(1)", "rbclient.NStep(3, 1.0)"])
def test_a_pass_copies_a_row_again_that_was_updated_in_mid_copy(table, window):
    table = table(10)
    options = f"window={window}, sampler=rbclient.WithoutReplacement(), output='numpy'"
    batches = f"rbclient.connect(address, {options}).batches(99, return_info=True)"
    call = f"[(len(batch['key']), rows.count_torn(batch, info)) for batch, info in {batches}]"
    with table.victim(call, "field read") as victim:
        latent = rows.latent_of(table.rb[:]["key"], 3)
        table.rb.update(range(14), {"latent": latent, "echo": latent})
        assert end(victim, signal.SIGCONT) == [[14, 0]]


@pytest.mark.parametrize("joins_first", [True, False], ids=["its successor", "a sampler"])
def test_whoever_trips_on_a_half_made_tree_repairs_it(table, joins_first):
    table = table(10)
    learner = table.handle(sampler=Prioritized())
    with table.victim("rb.update_priority(first, 100)", "parent stored") as victim:
        end(victim, signal.SIGKILL)
    assert tree_of(table.folder).sums[-1][0] == 14
    table.handle() if joins_first else learner.sample(1)
    assert assert_tree_exact(table.folder) == 410


def test_a_sampler_takes_the_mass_off_a_dead_writers_slot(table):
    table = table(10)
    with table.victim(WRITE.replace("=5", "=1e9"), "about to publish") as victim:
        end(victim, signal.SIGKILL)
    table.write(2)
    table.check()
    assert assert_tree_exact(table.folder) == 16


@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize("step", ["cursor moved", "floor raised"])
def test_a_clear_stopped_at_any_step_spares_later_rows(table, step, how):
    table = table(10)
    with table.victim("rb.clear()", step) as victim:
        table.promised.clear()
        table.write(6)
        table.check()
        end(victim, how)
    table.check_recovered()


@pytest.mark.parametrize("step", ["ids taken", "claimed", "about to raise head"])
def test_a_write_that_a_clear_overtakes_leaves_only_rows_with_newer_ids(table, step):
    table = table(10)
    with table.victim(WRITE, step) as victim:
        table.rb.clear()
        table.promised.clear()
        table.write(30)
        written = zip(end(victim, signal.SIGCONT), rows.make(1, 2, 2)["key"].flat, strict=True)
    assert table.check() == table.promised | {i: key for i, key in written if i >= CAPACITY}
    table.check_recovered()


@pytest.mark.parametrize("prefilled", [30, CAPACITY])
def test_a_load_goes_round_a_stopped_writer(table, tmp_path, prefilled):
    table = table(prefilled)
    table.rb.dumps(tmp_path)
    saved = [key for _, key in sorted(table.check().items())][1 - CAPACITY :]
    table.rb.clear()
    with table.victim(WRITE, "claimed"):
        table.rb.loads(tmp_path)
        table.promised.clear()
        assert [key for _, key in sorted(table.check().items())] == saved
        assert table.rb.latest()["key"] == saved[-1]
        pairs = table.handle(sampler=WithoutReplacement(), window=Slice(2, end_key=None))
        assert len(next(pairs.batches(CAPACITY))["key"]) == len(saved) - rows.ENVS


@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize(("step", "after"), [("floor raised", 0), ("published", 9)])
def test_a_table_that_is_partly_loaded_is_never_saved(table, tmp_path, step, after, how):
    table = table(30)
    table.rb.dumps(tmp_path)
    with table.victim(f"rb.loads({str(tmp_path)!r})", step, after) as victim:
        table.promised.clear()
        table.write(2)
        with pytest.raises(StorageError, match="partly loaded"):
            table.rb.dumps(tmp_path)
        end(victim, how)
    if how == signal.SIGKILL:
        with pytest.raises(StorageError, match="partly loaded"):
            table.rb.dumps(tmp_path)
        table.write(CAPACITY)
    table.rb.dumps(tmp_path)
    table.check_recovered()


def test_of_two_loads_the_later_wins_and_the_other_says_so(table, tmp_path):
    table = table(34)
    table.rb.dumps(tmp_path)
    with table.victim(f"rb.loads({str(tmp_path)!r})", "published") as victim:
        table.rb.loads(tmp_path)
        victim.send_signal(signal.SIGCONT)
        assert "overtook this load" in victim.communicate(timeout=60)[1]
    table.promised.clear()
    assert len(table.check()) == table.rb.write_count == 34


@pytest.mark.parametrize(
    "call",
    [
        "rows.count_torn(*rb.sample(4, return_info=True))",
        "rows.count_torn(rb[:3], {})",
        "rows.count_torn(rb.latest(), {})",
        *[
            f"rows.count_torn(*rbclient.connect(address, window=rbclient.{window}, output='numpy')"
            ".sample(4, return_info=True))"
            for window in ("Slice(3)", "NStep(3, 1.0)")
        ],
    ],
)
def test_a_reader_lapped_in_mid_copy_returns_whole_rows(table, call):
    table = table(CAPACITY)
    with table.victim(call, "field read") as victim:
        table.write(CAPACITY)
        assert end(victim, signal.SIGCONT) == 0


@pytest.mark.parametrize("window", ["None", "rbclient.Slice(5)"])
@pytest.mark.parametrize("after", [0, 2])
def test_a_reader_of_short_fields_lapped_in_mid_copy_returns_whole_rows(table, window, after):
    table = table(CAPACITY)
    reader = f"rbclient.connect(address, window={window}, output='numpy')"
    call = f"rows.count_torn(*{reader}.sample(8, keys=rows.SHORT_KEYS, return_info=True))"
    with table.victim(call, "field read", after) as victim:
        table.write(CAPACITY)
        assert end(victim, signal.SIGCONT) == 0


@pytest.mark.parametrize("window", [None, NStep(3, 1.0)], ids=["rows", "returns"])
def test_recent_passes_over_the_old_rows_in_a_dead_writers_slots(table, window):
    table = table(CAPACITY)
    with table.victim(WRITE, "ids taken") as victim:
        end(victim, signal.SIGKILL)
    first = table.rb.cursor
    table.write(rows.ENVS)
    learner = table.handle(sampler=Recent(3 * rows.ENVS), window=window)
    drawn = learner.sample(300, return_info=True)[1]["row_id"]
    assert set(drawn.tolist()) == set(range(first, first + rows.ENVS))


def test_an_own_sampler_may_pick_the_rows_that_a_dead_writer_finished(table):
    class Newest(Sampler):
        def pick(self, table, count, rng):
            return [table.row_ids.argmax()] * count

    table = table(CAPACITY)
    with table.victim(WRITE, "about to raise head") as victim:
        end(victim, signal.SIGKILL)
    _, info = table.handle(sampler=Newest()).sample(1, return_info=True)
    assert info["row_id"].tolist() == [table.rb.cursor - 1]


HEAP_VICTIM = """
    import os, sys, warnings, numpy as np, rbclient
    warnings.simplefilter("ignore")
    rb = rbclient.connect(sys.argv[1], output="numpy")
    os.environ.update(RB_STOP_AT=sys.argv[3], RB_STOP_AFTER="0")
    print(eval(sys.argv[2]))
"""


@pytest.mark.filterwarnings("ignore:These rows take more")
@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
@pytest.mark.parametrize(
    ("call", "step"),
    [
        *[("rb.add([-1] * 90)", step) for step in ("rows evicted", "heap reserved", "heap begun")],
        ("rb.update([3], [[-1] * 90])", "heap begun"),
        ("[np.ptp(row[:n]) for row, n in zip(*rb.sample(3).values())]", "about to read the heap"),
    ],
)
def test_a_client_that_the_heap_laps_sees_and_leaves_no_wrong_row(
    serve, stoppable, call, step, how
):
    address = serve(capacity=1000).address
    rb = connect(address, schema=Ragged(100, "int64", mean=4), output="numpy")
    rows = [[n] * (50 + n % 50) for n in range(400)]
    rb.extend(rows[:10])
    with script(HEAP_VICTIM, address, call, step, env=stoppable) as victim:
        eventually(lambda: process_state(victim.pid) == "T")
        _, info = rb.extend(rows[10:200], return_info=True)
        held = len(rb)
        victim.send_signal(how)
        output = victim.communicate(timeout=30)[0]
    assert "sample" not in call or how == signal.SIGKILL or output.count("(0)") == 3
    for more in (rows[200:230], rows[230:]):
        batch, valid = rb.get(info["row_id"])
        assert held - 3 <= valid.sum() and held > 50
        for values, length in zip(batch["values"][valid], batch["length"][valid], strict=True):
            assert values[:length].tolist() == rows[values[0]] and values[0] >= 0
        ids = rb.extend(more, return_info=True)[1]["row_id"]
        info = {"row_id": np.concatenate([info["row_id"], ids])}
        held = len(rb)
