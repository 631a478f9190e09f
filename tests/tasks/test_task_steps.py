"""Stop a worker at each step of a take, a fill and a finish; then resume it, or kill it."""

import contextlib
import signal

import numpy as np
import pytest

import variants
from helpers import eventually, process_state, script
from rbclient import Empty, Field, Ragged, connect

pytestmark = pytest.mark.slow

SCHEMA = {"n": Field((), "int64"), "marks": Ragged(50, "int64", mean=50, late=True)}
VICTIM = """
    import os, sys, rbclient
    queue = rbclient.connect(sys.argv[1], output="numpy")
    os.environ.update(RB_STOP_AT=sys.argv[2], RB_STOP_AFTER=sys.argv[3])
    try:
        with queue.take(2, task="score", keys=["n"], deadline=0.3, timeout=0) as lease:
            lease.fill({"marks": [[-n] * 50 for n in lease.batch["n"]]})
        print(*lease.batch["n"])
    except (rbclient.LeaseLost, rbclient.Empty):
        pass
"""
STEPS = [
    ("row leased", 0),
    ("about to move a lease", 0),
    ("heap reserved", 1),
    ("heap begun", 1),
    ("about to move a lease", 1),
    ("lease ended", 0),
    ("about to settle a row", 1),
]


def drain(queue, scored, trained):
    with contextlib.suppress(Empty), queue.take(1, task="score", keys=["n"], timeout=0) as lease:
        lease.fill({"marks": [[lease.batch["n"][0]] * 40]})
        scored += lease.batch["n"].tolist()
    with contextlib.suppress(Empty), queue.take(1, task="train", packed=True, timeout=0) as lease:
        n, marks = lease.batch["n"][0], lease.batch["marks"]["values"].tolist()
        assert marks == ([n] * 40 if n in scored else [-n] * 50)
        trained.append(n)
    return not len(queue)


@pytest.mark.parametrize("how", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.parametrize(("step", "after"), STEPS)
def test_each_row_is_finished_once_with_its_finishers_fill(serve, step, after, how):
    address = serve(capacity=4, tasks=["score", "train"]).address
    queue, scored, trained = connect(address, schema=SCHEMA, output="numpy"), [], []
    queue.extend({"n": np.array([1, 2])})
    with script(VICTIM, address, step, after, env=variants.stoppable()) as victim:
        eventually(lambda: process_state(victim.pid) == "T")
        eventually(lambda: not queue.stats()["tasks"]["score"]["leased"])
        for n in range(3, 20):  # The ring and the heap come round.
            queue.add({"n": n}, timeout=0)
            eventually(lambda n=n: drain(queue, scored, trained) or n in trained)
        victim.send_signal(how)
        theirs = [int(n) for n in victim.communicate(timeout=30)[0].split()]
    eventually(lambda: drain(queue, scored, trained))
    assert sorted(trained) == list(range(1, 20))
    assert len({*scored, *theirs}) == len(scored + theirs)
    assert how == signal.SIGKILL or len(scored + theirs) == 19


def test_a_row_whose_writer_leaves_while_a_taker_looks_at_it_is_not_passed_over(serve):
    address = serve(capacity=4, tasks=["score", "train"]).address
    queue, env = connect(address, schema=SCHEMA, output="numpy"), variants.stoppable()
    writing = """
        import os, sys, rbclient
        queue = rbclient.connect(sys.argv[1], output="numpy")
        os.environ.update(RB_STOP_AT="about to publish", RB_STOP_AFTER="0")
        queue.extend([{"n": 1}, {"n": 2}])
    """
    with script(writing, address, env=env) as writer:
        eventually(lambda: process_state(writer.pid) == "T")
        with script(VICTIM, address, "about to probe a holder", 0, env=env) as taker:
            eventually(lambda: process_state(taker.pid) == "T")
            for process in (writer, taker):
                process.send_signal(signal.SIGCONT)
                output = process.communicate(timeout=30)[0]
    assert output.split() == ["1", "2"] and len(queue) == 2
