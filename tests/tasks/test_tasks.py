"""Queues with tasks: late fields, leases, groups, budgets and ranks."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import rbclient
from helpers import OPEN_PORT, eventually, in_thread, script
from rbclient import (
    ArgumentError,
    Empty,
    Field,
    Finished,
    LeaseLost,
    Ragged,
    ReplayBuffer,
    SchemaError,
    Text,
    WaitTimeout,
    connect,
)
from rbserver.snapshots import transfer
from rbserver.snapshots.format import Writer

SCHEMA = {
    "tokens": Ragged(500, "int32", mean=100),
    "prompt": Field((), "int64"),
    "reward": Field((), "float32", late=True),
    "logp": Ragged(500, "float32", mean=100, late=True),
}
TASKS = ["score", "train"]


def rollouts(prompts, lengths=None):
    lengths = lengths or [3 + prompt for prompt in prompts]
    tokens = [np.arange(n) + p for p, n in zip(prompts, lengths, strict=True)]
    return {"tokens": tokens, "prompt": np.array(prompts)}


def prompts_of(queue, count, **options):
    with queue.take(count, keys=["prompt"], **{"timeout": 0} | options) as lease:
        return lease.batch["prompt"].tolist()


def fail(queue, count, **options):
    with pytest.raises(ZeroDivisionError), queue.take(count, timeout=0, **options) as lease:
        raise ZeroDivisionError
    return lease.batch["prompt"].tolist()


def counts(queue, task):
    return queue.stats()["tasks"][task]


def test_a_task_sees_a_row_once_the_fields_that_it_reads_are_there(make):
    queue = make(8, tasks=TASKS, schema=SCHEMA)
    queue.extend(rollouts([1, 2]))
    with queue.take(2, task="score", keys=["tokens"]) as lease:
        assert lease.batch["tokens"]["length"].tolist() == [4, 5]
        lease.fill({"reward": [0.5, 1.5]})
        lease.fill({"logp": [[-1.0] * 4, [-2.0] * 5]})
        with pytest.raises(Empty, match="2 lack the late field 'reward' or field 'logp'"):
            queue.take(1, task="train", timeout=0)
    assert len(queue) == 2
    with queue.take(2, task="train", packed=True) as lease:
        assert lease.batch["reward"].tolist() == [0.5, 1.5]
        assert lease.batch["logp"]["values"].tolist() == [-1.0] * 4 + [-2.0] * 5
        assert lease.batch["tokens"]["values"].tolist() == [1, 2, 3, 4, 2, 3, 4, 5, 6]
        assert lease.info["row_id"].tolist() == [0, 1]
    assert len(queue) == 0
    for task in TASKS:
        assert counts(queue, task)["finished"] == 2
        with pytest.raises(Empty, match="0 are ready"):
            queue.take(1, task=task, timeout=0)


def test_a_waiting_take_wakes_for_a_fill_and_a_waiting_write_for_a_finish(make):
    queue = make(1, tasks=TASKS, schema=SCHEMA)
    queue.extend(rollouts([1]))
    training = in_thread(queue.take, 1, task="train", keys=["reward"], timeout=20)
    writing = in_thread(queue.extend, rollouts([2]), timeout=20)
    with queue.take(1, task="score", keys=["prompt"]) as lease:
        lease.fill({"reward": [3.0]})
    with training.result() as lease:
        assert lease.batch["reward"].tolist() == [3.0]
        assert not writing.done()
    writing.result()
    assert prompts_of(queue, 1, task="score") == [2]


def test_writers_go_round_a_row_that_stays(make):
    queue = make(4, tasks=["train"], schema={k: SCHEMA[k] for k in ("tokens", "prompt")})
    queue.extend(rollouts([0], [90]))
    for prompt in range(1, 60):
        queue.extend(rollouts([prompt] * 2, [100, 70]))
        assert prompts_of(queue, 2, group=("prompt", 2)) == [prompt] * 2
    with queue.take(1, packed=True) as lease:
        assert lease.batch["tokens"]["values"].tolist() == list(range(90))


def test_a_failed_lease_goes_to_another_and_its_fills_never_show(make):
    queue = make(8, tasks=TASKS, schema=SCHEMA)
    queue.extend(rollouts([1]))
    first = queue.take(1, task="score", keys=["prompt"], deadline=0.2)
    first.fill({"reward": [-1.0]})
    with queue.take(1, task="score", keys=["prompt"], timeout=20) as second:
        with pytest.raises(LeaseLost):
            first.fill({"logp": [[1.0]]})
        second.fill({"logp": [[2.0]]})
    with pytest.raises(LeaseLost):
        first.finish()
    with queue.take(1, task="train", keys=["logp"], packed=True) as lease:
        assert lease.batch["logp"]["values"].tolist() == [2.0]
        lease.release()
    with pytest.raises(Empty, match="Rows were dropped, since they lack the late field 'reward'"):
        queue.take(1, task="train", keys=["reward"], timeout=0)
    assert (len(queue), counts(queue, "train")["dropped"]) == (0, 1)


def test_where_and_budget_wait_for_the_late_fields_that_they_name(make):
    queue = make(8, tasks=TASKS, schema=SCHEMA)
    queue.extend(rollouts([1]))
    lease = queue.take(1, task="score", keys=["prompt"])
    lease.fill({"reward": (9.0,), "logp": [[1.0]]})
    lease.release()
    for options in ({"where": {"reward": 9.0}}, {"budget": ("logp", 5)}):
        with pytest.raises(Empty, match="1 lack the late field"):
            prompts_of(queue, 1, task="train", **options)


def test_fills_that_were_given_up_leave_their_room(make):
    queue = make(16, tasks=TASKS, attempts=1, schema=SCHEMA)
    queue.extend(rollouts(list(range(16))))
    lease = queue.take(15, task="score", keys=["prompt"])
    lease.fill({"logp": np.zeros((15, 100), np.float32)})
    with pytest.raises(WaitTimeout, match="fill the late field 'logp'"), lease:
        lease.fill({"logp": np.zeros((15, 100), np.float32)}, timeout=0)
    for value in range(5):
        lease = queue.take(16, task="score", keys=["prompt"], timeout=0)
        lease.fill({"logp": np.full((16, 100), value, np.float32)}, timeout=0)
        lease.release() if value < 4 else lease.finish()
    with queue.take(16, task="train", keys=["logp"], packed=True) as lease:
        assert lease.batch["logp"]["values"].tolist() == [4] * 1600


def test_scored_rows_are_found_behind_a_long_backlog_that_is_not():
    schema = {"prompt": Field((), "int64"), "reward": SCHEMA["reward"]}
    queue, again = (ReplayBuffer(2000, tasks=TASKS, schema=schema) for _ in range(2))
    queue.extend({"prompt": np.arange(2000)})
    with pytest.raises(Empty, match="2,000 lack the late field 'reward'"):
        queue.take(1, task="train")
    for where in ({"prompt": 1500}, {"prompt": 0}):
        with queue.take(1, task="score", keys=["prompt"], where=where) as lease:
            lease.fill({"reward": [1.0]})
    again.load_state_dict(queue.state_dict())
    assert again.take(2, task="train").batch["prompt"].tolist() == [0, 1500]
    queue.remove(where={"prompt": (1, 1499)})
    queue.remove(where={"prompt": (1501, None)})
    queue.extend({"prompt": np.arange(2000, 3998)})  # It goes round both.
    assert queue.take(2, task="train").batch["prompt"].tolist() == [0, 1500]


def test_one_task_fills_each_field(make):
    queue = make(8, tasks=TASKS, schema=SCHEMA)
    queue.extend(rollouts([1]))
    first, second = (queue.take(1, task=task, keys=["prompt"]) for task in TASKS)
    first.fill({"reward": [1.0]})
    with pytest.raises(ArgumentError, match="Another task fills"):
        second.fill({"reward": [2.0]})


def test_a_lease_does_not_outlast_a_clear(make):
    queue = make(8, tasks=["train"])
    queue.add({"prompt": 1})
    with pytest.raises(LeaseLost), queue.take(1):
        queue.clear()


def test_a_lease_outlasts_the_thread_that_took_it(make):
    queue, leases = make(8, tasks=["train"]), []
    queue.extend({"prompt": np.arange(3)})
    for _ in range(3):
        thread = threading.Thread(target=lambda: leases.append(queue.take(1)))
        thread.start()
        thread.join()
    for lease in leases:
        lease.finish()
    assert len(queue) == 0


def test_tasks_that_wait_for_each_other_in_a_full_queue_say_so(make):
    queue = make(4, tasks=TASKS, schema=SCHEMA)
    queue.extend(rollouts([1, 2, 3, 4]))
    with queue.take(3, task="score", keys=["prompt"]) as lease:
        lease.fill({"reward": torch.ones(3)})
    with pytest.raises(Empty, match="too few rows"):
        queue.take(3, task="score", keys=["prompt"], timeout=0)
    with pytest.raises(Empty, match=r"The queue is full.*3 are ready, 1 lack"):
        queue.take(4, task="train", keys=["reward"], timeout=20)


@pytest.mark.parametrize("removed", [1, 2])
def test_the_first_grouped_take_drops_only_the_rest_of_removed_groups(removed):
    queue = ReplayBuffer(8, tasks=["train"])
    queue.extend({"prompt": np.ones(2, int), "version": np.arange(2)})
    queue.remove(where={"version": (None, removed - 1)})
    queue.extend({"prompt": np.ones(2, int), "version": np.full(2, 5)})
    with queue.take(4, group=("prompt", 2), at_least=2) as lease:
        assert lease.batch["version"].tolist() == [5, 5]
    assert len(queue) == 0


def test_a_group_that_is_finished_during_a_save_does_not_come_back_in_part(monkeypatch):
    queue, again = (ReplayBuffer(4, tasks=["train"]) for _ in range(2))
    queue.extend({"prompt": np.array([1, 2, 2, 1])})
    lease, add = queue.take(2, where={"prompt": 1}), Writer.add
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1)
    monkeypatch.setattr(Writer, "add", lambda *given: (add(*given), lease.finish()))
    again.load_state_dict(queue.state_dict())
    assert prompts_of(again, 4, at_least=1) == [2, 2]


def test_a_row_that_keeps_failing_is_dropped_alone_with_its_group(make):
    queue = make(8, tasks=TASKS)
    queue.extend({"prompt": np.array([1, 2, 1, 2]), "bad": np.array([0, 1, 0, 0])})
    done = []
    while counts(queue, "score")["backlog"]:
        try:
            with queue.take(4, task="score", at_least=1, timeout=0) as lease:
                assert not lease.batch["bad"].any()
            done += lease.batch["prompt"].tolist()
        except (AssertionError, Empty):
            pass
    assert sorted(done) == [1, 1, 2]
    assert prompts_of(queue, 4, task="train", group=("prompt", 2), at_least=2) == [1, 1]
    assert [counts(queue, task)["dropped"] for task in TASKS] == [1, 2]
    assert len(queue) == 0


def test_releasing_and_ctrl_c_are_no_failures(make):
    queue = make(2, tasks=["train"], attempts=1)
    queue.add({"prompt": 1})
    queue.take(1).release()
    with pytest.raises(KeyboardInterrupt), queue.take(1, timeout=0):
        raise KeyboardInterrupt
    assert fail(queue, 1) == [1]
    with pytest.raises(Empty):
        queue.take(1, timeout=0)
    assert counts(queue, "train") | {"age_s": 0} == {
        **dict.fromkeys(("backlog", "leased", "age_s", "finished"), 0),
        "failed": 1,
        "dropped": 1,
    }


@pytest.mark.parametrize("remote", [False, True])
def test_a_killed_workers_rows_go_to_another(serve, remote):
    server = serve(capacity=4, tasks=["train"], **OPEN_PORT)
    code = """
        import sys, rbclient
        lease = rbclient.connect(sys.argv[1], output="numpy").take(2)
        print("taken")
        input()
    """
    with connect(server.address) as queue:
        queue.extend({"prompt": np.array([1, 2])})
        with script(code, server.tcp_address if remote else server.address) as worker:
            assert worker.stdout.readline() == "taken\n"
            with pytest.raises(Empty, match="2 are leased"):
                queue.take(1, timeout=0)
        assert prompts_of(queue, 2, timeout=20) == [1, 2]


def test_tasks_go_on_while_the_server_is_dead(serve):
    server = serve(capacity=4, tasks=["train"])
    with connect(server.address) as queue:
        queue.extend({"prompt": np.array([1, 2])})
        with queue.take(1):
            os.kill(server.pid, signal.SIGKILL)
        assert prompts_of(queue, 1) == [2]


def test_stale_rows_leave_with_their_whole_group(make):
    queue = make(8, tasks=["train"])
    queue.extend({"prompt": np.array([1, 2, 1, 3, 2]), "version": np.array([0, 5, 5, 5, 5])})
    fresh = {"group": ("prompt", 2), "where": {"version": (3, None)}}
    with pytest.raises(Empty, match="2 are ready, 1 are in incomplete groups, 2 do not match"):
        queue.take(4, timeout=0, **fresh)
    assert queue.remove(where={"version": (None, 2)}) == 2
    assert prompts_of(queue, 2, **fresh) == [2, 2]
    assert (len(queue), counts(queue, "train")["dropped"]) == (1, 2)


def test_a_queue_that_is_full_of_incomplete_groups_says_so(make):
    queue = make(4, tasks=["train"])
    queue.extend({"prompt": np.arange(4)})
    with pytest.raises(Empty, match=r"queue is full.*4 are in incomplete groups"):
        queue.take(2, group=("prompt", 2), timeout=None)
    with pytest.raises(WaitTimeout, match="incomplete groups"):
        queue.add({"prompt": 0}, timeout=0)


def test_a_take_has_as_many_whole_groups_as_fit_its_budget(make):
    queue = make(16, tasks=["train"], schema={k: SCHEMA[k] for k in ("tokens", "prompt")})
    queue.extend(rollouts([1, 2, 3, 1, 2, 3], [10, 20, 90, 10, 20, 90]))
    options = {"group": ("prompt", 2), "budget": ("tokens", 100)}
    assert prompts_of(queue, 16, **options) == [1, 1, 2, 2]
    with pytest.raises(ArgumentError, match="180 tokens, more than the whole budget of 100"):
        queue.take(16, **options)
    assert queue.remove({"row_id": [2]}) == 2


def test_ranks_share_one_batch_evenly_and_peers_get_the_same_rows(make):
    queue = make(256, tasks=["train"], schema={k: SCHEMA[k] for k in ("tokens", "prompt")})
    lengths = np.random.default_rng(0).integers(1, 180, 192).tolist()
    queue.extend(rollouts([n % 96 for n in range(192)], lengths))
    options = {"group": ("prompt", 2), "world_size": 4, "timeout": 0}
    seen = []
    for _ in range(3):
        leases = [queue.take(64, rank=rank, **options) for rank in range(4)]
        tokens = [int(lease.batch["tokens"]["length"].sum()) for lease in leases]
        assert max(tokens) <= 1.05 * min(tokens)
        for lease in leases:
            prompts = lease.batch["prompt"].tolist()
            assert prompts[::2] == prompts[1::2]
            seen += lease.info["row_id"].tolist()
            lease.finish()
    assert sorted(seen) == list(range(192))


@pytest.mark.parametrize("remote", [False, True])
def test_peers_that_name_one_rank_get_the_same_rows(serve, cleanup, remote):
    server = serve(capacity=16, tasks=["train"], **OPEN_PORT)
    address = server.tcp_address if remote else server.address
    handles = [cleanup.enter_context(connect(address)) for _ in range(4)]
    handles[0].extend({"prompt": np.arange(8)})
    for step in range(2):
        leases = [own.take(4, rank=n % 2, world_size=2) for n, own in enumerate(handles)]
        rows = [lease.batch["prompt"].tolist() for lease in leases]
        assert rows[:2] == rows[2:]
        assert sorted(rows[0] + rows[1]) == list(range(4 * step, 4 * step + 4))
        leases[0].finish()
        with pytest.raises(Empty, match="still at their last batch"):
            handles[0].take(4, rank=0, world_size=2, timeout=0.01)
        for lease in leases:
            lease.finish()


def test_the_end_of_a_run_gives_what_is_left(make):
    queue = make(8, tasks=["train"])
    queue.extend({"prompt": np.arange(3)})
    queue.finish()
    assert prompts_of(queue, 2) == [0, 1]
    assert prompts_of(queue, 2) == [2]
    with pytest.raises(Finished):
        queue.take(2)


def test_a_snapshot_keeps_what_is_unfinished(make, tmp_path):
    queue, again = (make(8, tasks=TASKS, attempts=2, schema=SCHEMA) for _ in range(2))
    queue.extend(rollouts([1, 2, 3, 4]))
    with queue.take(2, task="score", keys=["prompt"]) as lease:
        lease.fill({"reward": [1.0, 2.0], "logp": [[0.5], [0.25, 0.75]]})
    assert prompts_of(queue, 1, task="train") == [1]
    assert fail(queue, 1, task="score", keys=["prompt"]) == [3]
    with queue.take(1, task="train", keys=["prompt"]):
        queue.dumps(tmp_path / "saved")
    again.loads(tmp_path / "saved")
    assert len(again) == 3
    with again.take(3, task="train", at_least=1, packed=True) as lease:
        assert lease.batch["logp"]["values"].tolist() == [0.25, 0.75]
        assert lease.batch["tokens"]["values"].tolist() == [2, 3, 4, 5, 6]
    assert fail(again, 2, task="score", keys=["prompt"]) == [3]  # Its last attempt.
    assert prompts_of(again, 2, task="score", at_least=1) == [4]


def test_a_file_keeps_its_tasks(tmp_path):
    options = {"path": tmp_path / "queue", "tasks": TASKS, "schema": SCHEMA}
    with ReplayBuffer(8, **options) as queue:
        queue.extend(rollouts([1, 2]))
        assert prompts_of(queue, 1, task="score") == [1]
        queue.take(1, task="score", keys=["prompt"])
    with ReplayBuffer(8, **options) as queue:
        assert prompts_of(queue, 1, task="score") == [2]
        assert prompts_of(queue, 2, task="train") == [1, 2]


def test_late_text_and_a_late_group(make):
    queue = make(
        8,
        tasks=TASKS,
        schema={"x": Field((), "int64"), "why": Text(20, late=True), "g": Field(late=True)},
    )
    queue.extend({"x": np.arange(4)})
    with queue.take(4, task="score", keys=["x"]) as lease:
        lease.fill({"why": ["a", "é", "", "d"], "g": [1.0, 2.0, 2.0, 1.0]})
    with queue.take(2, task="train", group=("g", 2)) as lease:
        assert lease.batch["why"] == ["é", ""]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": None}, "Name the task"),
        ({"task": "trian"}, "train"),
        ({"group": "prompt"}, "a key and a number"),
        ({"group": ("prompt", 3)}, "no whole number of groups"),
        ({"group": ("tokens", 2)}, "one number a row"),
        ({"budget": ("reward", 5)}, "or an integer"),
        ({"budget": ("tokens", 0)}, "budget"),
        ({"rank": 0}, "go together"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 5}, "cannot share 4 rows"),
        ({"at_least": 5}, "at_least"),
        ({"deadline": 0}, "above 0"),
    ],
)
def test_a_bad_take_says_why(options, message):
    queue = ReplayBuffer(8, tasks=TASKS, schema=SCHEMA)
    with pytest.raises(ArgumentError, match=message):
        queue.take(4, **{"task": "train"} | options)


def test_a_bad_fill_or_write_changes_nothing(make):
    queue = make(8, tasks=TASKS, schema=SCHEMA)
    with pytest.raises(SchemaError, match="late"):
        queue.extend(rollouts([1]) | {"reward": np.ones(1, np.float32)})
    queue.extend(rollouts([1, 2]))
    with queue.take(2, task="score", keys=["prompt"]) as lease:
        with pytest.raises(SchemaError, match="Only late fields"):
            lease.fill({"prompt": [5, 6]})
        with pytest.raises(SchemaError, match="a value for each row"):
            lease.fill({"reward": [1.0]})
        lease.fill({"reward": [1.0, 2.0]})
    with queue.take(2, task="train", keys=["prompt", "reward"]) as lease:
        with pytest.raises(rbclient.ReplayError, match="Another task fills"):
            lease.fill({"reward": [3.0, 4.0]})
        assert torch.equal(lease.batch["reward"], torch.tensor([1.0, 2.0]))


def test_calls_that_do_not_go_with_tasks_say_so(make):
    queue = make(8, tasks=["train"])
    index = queue.add({"x": 1.0})
    for call in (lambda: queue.sample(1), lambda: queue.update(index, {"x": 2.0})):
        with pytest.raises(ArgumentError, match="task"):
            call()
    with pytest.raises(ArgumentError, match="with tasks"):
        make(8, kind="queue").take(1)
    with pytest.raises(rbclient.ReplayError, match="tasks"):
        make(8, schema=SCHEMA)


def test_stats_give_each_tasks_backlog_and_age(make):
    queue = make(8, tasks=TASKS)
    began = time.time()
    queue.extend({"prompt": np.arange(3)})
    with queue.take(2, task="score"):
        eventually(lambda: counts(queue, "train")["age_s"] > 0.02)
        assert counts(queue, "score")["leased"] == 2
    assert [counts(queue, task)["backlog"] for task in TASKS] == [1, 3]
    assert counts(queue, "train")["age_s"] <= time.time() - began + 0.01
