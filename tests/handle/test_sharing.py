"""Many processes and threads on one table."""

import gc
import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers import FORK, eventually, freeze, in_fork, python, script
from rbclient import Closed, NoSuchRow, Prioritized, SchemaError, Slice, connect

COUNTING_WRITER = """
    import itertools, sys, numpy as np, rbclient
    rb = rbclient.connect(sys.argv[1], output="numpy")
    field = np.zeros(int(sys.argv[2]) // 8, np.int64)
    for counter in itertools.count(1):
        field[:] = counter
        rb.add({"a": field, "b": field})
"""


def assert_whole(batch):
    counters = batch["a"][..., :1]
    assert (counters > 0).all()
    assert (batch["a"] == counters).all()
    assert (batch["b"] == counters).all()


@pytest.mark.parametrize("field_bytes", [64, 65536])
def test_no_row_is_torn_under_a_writer_running_flat_out(serve, field_bytes):
    address = serve(capacity=4).address
    rb = connect(address, output="numpy")
    with script(COUNTING_WRITER, address, field_bytes):
        rb.sample(1)
        samples = 0
        while samples < 3000 or rb.write_count < 30_000:
            assert_whole(rb.sample(8))
            if (row := rb.latest()) is not None:
                assert_whole(row)
            samples += 1


def stop_while_holding_a_slot(writer, rb):
    """Returns the slot."""
    for _ in range(200):
        count = rb.write_count
        writer.send_signal(signal.SIGCONT)
        eventually(lambda count=count: rb.write_count > count + 4)
        freeze(writer)
        for slot in range(4):
            try:
                rb[slot]
            except NoSuchRow:
                return slot
    raise AssertionError("the writer was never caught mid-row")


def test_a_stopped_writer_blocks_nobody_and_a_dead_ones_slot_is_reclaimed(serve):
    address = serve(capacity=4).address
    rb = connect(address, output="numpy", timeout=30)
    row = dict.fromkeys("ab", np.full(2**17, 10**9))
    with script(COUNTING_WRITER, address, 2**20) as writer:
        held = stop_while_holding_a_slot(writer, rb)
        assert {int(rb.add(row)) for _ in range(8)} == set(range(4)) - {held}
        assert (rb.sample(16)["b"] == 10**9).all()
    assert {int(rb.add(row)) for _ in range(4)} == set(range(4))
    assert_whole(rb[:])


def write_first(address, width, barrier, results):
    rb = connect(address, output="numpy")
    barrier.wait()
    try:
        rb.add(np.full(width, width))
        results.put(width)
    except SchemaError:
        results.put(None)


@pytest.mark.parametrize("attempt", range(5))
@pytest.mark.wide
def test_of_racing_first_writers_one_schema_wins(serve, attempt):
    address = serve(capacity=100_000).address
    widths = [1, 1, 2, 2, 3, 3]
    barrier, results = FORK.Barrier(len(widths)), FORK.Queue()
    writers = [
        FORK.Process(target=write_first, args=(address, w, barrier, results)) for w in widths
    ]
    for writer in writers:
        writer.start()
    stored = [width for _ in writers if (width := results.get(timeout=60))]
    for writer in writers:
        writer.join()
    assert len(stored) == 2
    assert connect(address)[:].tolist() == [[stored[0]] * stored[0]] * 2


def test_concurrent_writers_lose_nothing(serve):
    rb = connect(serve(capacity=60_000).address, output="numpy")

    def write(start):
        for first in range(start, start + 20_000, 10):
            rb.extend(np.arange(first, first + 10))

    writers = [FORK.Process(target=write, args=(start,)) for start in (0, 20_000, 40_000)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert np.array_equal(np.sort(rb[:]), np.arange(60_000))


@pytest.mark.parametrize("width", [8, 100_000], ids=["short rows", "GIL released"])
def test_threads_may_share_a_handle(make, width):
    rb = make(16, output="numpy")

    def work(counter):
        for _ in range(100):
            rb.add(dict.fromkeys("ab", np.full(width, counter)))
            assert_whole(rb.sample(2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert rb.write_count == 400


def test_closing_under_a_busy_thread_is_an_error_there_and_no_crash(make):
    rb = make(8, output="numpy")
    row = np.ones(1_000_000)
    rb.add(row)
    threading.Timer(0.1, rb.close).start()
    with pytest.raises(Closed):
        while True:
            rb.add(row)
            assert rb.sample(2).all()


def test_closing_while_the_rows_are_being_mapped_is_an_error_there(serve):
    address = serve(capacity=8).address
    rb = connect(address)
    connect(address).add(1)
    store = rb._handle.table._store
    read = store.read_schema
    store.read_schema = lambda: (read(), rb.close())[0]
    with pytest.raises(Closed):
        rb.sample(1)


@pytest.mark.parametrize("rows", [0, 4], ids=["waiting", "copying"])
def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit(serve, rows):
    code = """
        import sys, threading, time, numpy as np, rbclient
        rb = rbclient.connect(sys.argv[1], output="numpy")
        rb.extend(np.zeros((int(sys.argv[2]), 100_000)))
        def sample():
            while True:
                rb.sample(4)
        class SlowToFinalise:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)
        sys.slow = SlowToFinalise()
        threading.Thread(target=sample, daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert python(code, serve(capacity=4).address, rows) == "done"


def test_a_daemon_thread_that_frees_the_table_does_not_spoil_the_exit(serve):
    code = """
        import atexit, sys, threading, time
        atexit.register(time.sleep, 0.15)  # After the table is closed, and the thread is woken.
        import rbclient, rbserver.table.system
        rb = rbclient.connect(sys.argv[1], output="numpy")
        class SlowToFinalise:
            def __del__(self, sleep=time.sleep):
                sleep(0.4)
        rbserver.table.system.Lock.__del__, sys.slow = SlowToFinalise.__del__, SlowToFinalise()
        threading.Thread(target=rb.sample, args=(4,), daemon=True).start()
        time.sleep(0.15)
        print("done")
    """
    assert python(code, serve(capacity=4).address) == "done"


def test_a_clear_is_never_mistaken_for_priorities_of_zero(serve):
    code = """
        import sys, numpy as np, rbclient
        rb = rbclient.connect(sys.argv[1], layout="time", output="numpy")
        while True:
            rb.extend(np.zeros(64))
            rb.clear()
    """
    address = serve(capacity=64, alpha=1).address
    rb = connect(address, sampler=Prioritized(), window=Slice(8, end_key=None), output="numpy")
    with script(code, address):
        for _ in range(300):
            assert rb.sample(64).shape == (64, 8)


def test_forked_children_draw_differently_and_reproducibly(serve):
    address = serve(capacity=1000).address
    connect(address).extend(torch.arange(1000))

    def family():
        rb = connect(address, seed=3, output="numpy")
        rb.sample(1)

        def draw():
            return rb.sample(8).tolist()

        return [in_fork(draw), in_fork(draw), repr(draw())]

    first = family()
    assert all(draws.startswith("[") for draws in first)
    assert len(set(first)) == 3
    assert family() == first


def test_a_handle_pickles_as_its_address_with_its_options(serve):
    rb = connect(serve(capacity=1000).address, seed=1, batch_size=8, output="numpy")
    rb.extend(np.arange(1000))
    assert len(pickle.dumps(rb)) < 1000
    copies = [pickle.loads(pickle.dumps(rb)) for _ in range(2)]
    assert len({tuple(handle.sample()) for handle in (rb, *copies)}) == 3
    child = multiprocessing.get_context("spawn").Process(target=rb.add, args=(-1,))
    child.start()
    child.join()
    assert rb.latest() == -1


def test_a_client_that_exits_or_is_collected_leaves_the_table_alone(serve):
    address = serve(capacity=8).address
    rb = connect(address)
    python("import sys, rbclient; rbclient.connect(sys.argv[1], output='numpy').add(1)", address)
    connect(address).add(2)
    gc.collect()
    with connect(address) as other:
        other.add(3)
    assert rb[:].tolist() == connect(address)[:].tolist() == [1, 2, 3]
