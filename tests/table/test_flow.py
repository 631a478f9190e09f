"""Waiting, and flow control."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rbserver
from helpers import eventually, in_fork, process_state, script
from rbclient import Empty, Finished, WaitTimeout, connect


def rows(count):
    return np.zeros(count)


def test_sample_waits_for_the_first_rows(serve):
    address = serve(capacity=4).address
    threading.Timer(0.2, lambda: connect(address).add(7)).start()
    assert connect(address).sample(2).tolist() == [7, 7]


def test_min_size_holds_sampling_back(serve):
    rb = connect(serve(capacity=10, min_size=5).address, timeout=0.05)
    rb.extend(rows(3))
    with pytest.raises(Empty, match="collectors are behind by 2 rows"):
        rb.sample(1)
    rb.extend(rows(2))
    assert len(rb.sample(9)) == 9


def test_a_timeout_says_which_side_is_behind_and_by_how_much(serve):
    server = serve(capacity=100, min_size=10, samples_per_insert=2, tolerance=4)
    rb = connect(server.address, timeout=0)
    rb.extend(rows(20))
    with pytest.raises(WaitTimeout, match="learners are behind by 20 samples"):
        rb.add(0.0, timeout=0.05)
    assert (len(rb), rb.cursor) == (20, 20)
    rb.sample(50)
    with pytest.raises(WaitTimeout, match=r"collectors are behind by 15\.0 rows"):
        rb.sample(1)


@settings(max_examples=15)
@given(
    st.sampled_from([0.1, 1, 2.5, 32]),
    st.sampled_from([0, 2, 50]),
    st.lists(st.tuples(st.booleans(), st.integers(1, 16)), min_size=20, max_size=60),
)
def test_the_limiter_follows_its_rule_and_never_blocks_both_sides(ratio, tolerance, calls):
    with rbserver.start(
        capacity=8, min_size=3, samples_per_insert=ratio, tolerance=tolerance
    ) as server:
        rb = connect(server.address, timeout=0, output="numpy")
        inserted, balance = 0, 0.0
        for writing, count in calls:
            may_write = balance <= tolerance
            may_sample = inserted >= 3 and balance >= -tolerance
            assert may_write or may_sample
            if not (may_write if writing else may_sample):
                with pytest.raises(WaitTimeout):
                    rb.extend(rows(count)) if writing else rb.sample(count)
            elif writing:
                rb.extend(rows(count))
                inserted += count
                balance += ratio * min(count, max(inserted - 3, 0))
            else:
                rb.sample(count)
                balance -= count


def test_a_batch_larger_than_the_tolerance_makes_progress_at_the_ratio(serve):
    address = serve(capacity=100, samples_per_insert=1, tolerance=2).address
    collector, learner = (connect(address, output="numpy", timeout=30) for _ in range(2))

    def collect():
        with pytest.raises(Finished):
            while True:
                collector.extend(rows(8))

    with ThreadPoolExecutor() as pool:
        collecting = pool.submit(collect)
        for _ in range(200):
            learner.sample(8)
        learner.finish()
        collecting.result()
    assert abs(learner.write_count - 1600) <= 2 + 8 + 1


def test_rows_written_unthrottled_are_owed_no_samples(serve):
    rb = connect(serve(capacity=1000, min_size=10, samples_per_insert=4, tolerance=0).address)
    with rb.unthrottled():
        for _ in range(5):
            rb.extend(rows(100), timeout=0)
            rb.sample(1000, timeout=0)
    rb.sample(4, timeout=0)
    with pytest.raises(WaitTimeout, match=r"behind by 1\.0 rows"):
        rb.sample(4, timeout=0)
    rb.extend(rows(2), timeout=0)
    with pytest.raises(WaitTimeout, match="behind by 4 samples"):
        rb.extend(rows(2), timeout=0)


def test_a_child_forked_inside_unthrottled_is_throttled(serve):
    rb = connect(serve(capacity=100, samples_per_insert=1, tolerance=0).address, timeout=0)
    with rb.unthrottled():
        assert in_fork(lambda: [rb.extend(rows(9)) for _ in range(2)]).startswith("WaitTimeout")


def test_a_restart_at_another_ratio_forgets_the_balance(serve, tmp_path):
    for ratio in (1000, 1):
        with serve(capacity=100, samples_per_insert=ratio, dir=tmp_path):
            assert len(connect(tmp_path).extend(rows(50), timeout=0)) == 50


def test_clear_releases_a_writer_that_is_held_back(serve):
    rb = connect(serve(capacity=10, samples_per_insert=1, tolerance=0).address)
    rb.extend(rows(5))
    threading.Timer(0.1, rb.clear).start()
    assert rb.add(1.0) == 0


def test_finish_ends_a_wait(serve):
    address = serve(capacity=4).address
    threading.Timer(0.1, connect(address).finish).start()
    with pytest.raises(Finished):
        connect(address).sample(1, timeout=None)


def test_a_wait_sleeps_and_yields_to_ctrl_c(serve):
    code = """
        import sys, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        print("waiting")
        rb.sample(1, timeout=None)
    """
    with script(code, serve(capacity=4).address) as waiter:
        waiter.stdout.readline()
        time.sleep(0.1)
        eventually(lambda: process_state(waiter.pid) == "S")
        waiter.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in waiter.communicate(timeout=30)[1]
