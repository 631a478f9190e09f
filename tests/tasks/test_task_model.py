"""Any sequence of calls on a queue with tasks gives what a list of rows would."""

import collections
import itertools
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rbclient import Empty, Field, Ragged, ReplayBuffer, WaitTimeout
from rbserver.table.taking import share_out

CAPACITY, TASKS = 7, ("score", "train")
SCHEMA = {
    "n": Field((), "int64"),
    "group": Field((), "int64"),
    "tokens": Ragged(60, "int32", mean=60),
    "reward": Field((), "int64", late=True),
}
CALLS = st.one_of(
    st.tuples(st.just("write"), st.lists(st.integers(0, 3), min_size=1, max_size=3)),
    st.tuples(st.just("take"), st.sampled_from(TASKS), st.integers(1, 2)),
    st.tuples(st.sampled_from(["finish", "finish", "release"]), st.integers(0, 3)),
)


def tokens_of(n):
    return list(range(n, n + n * 13 % 61))


def ready_for(task, rows, count):
    """Whole pairs for "train", in the order in which their second members are met."""
    waiting = [row for row in rows if row.state[task] == "waiting"]
    if task == "score":
        return waiting[:count] if len(waiting) >= count else None
    pairs, open_pairs = [], collections.defaultdict(list)
    for row in waiting:
        open_pairs[row.group].append(row)
        if len(open_pairs[row.group]) == 2:
            pairs.append(open_pairs.pop(row.group))
    pairs = [pair for pair in pairs if all(row.reward is not None for row in pair)]
    return [row for pair in pairs[:count] for row in pair] if len(pairs) >= count else None


@settings(max_examples=150)
@given(st.lists(CALLS, min_size=20, max_size=80))
def test_calls_match_a_list_of_rows(calls):
    queue = ReplayBuffer(CAPACITY, tasks=TASKS, schema=SCHEMA, output="numpy", timeout=0)
    rows, leases, numbers, members = [], [], itertools.count(), collections.Counter()
    for step, (call, *arguments) in enumerate(calls):
        if call == "write":
            new, counted = [], members.copy()
            for prompt in arguments[0]:  # Each key is that of one pair only.
                group, counted[prompt] = counted[prompt] // 2 * 4 + prompt, counted[prompt] + 1
                state = dict.fromkeys(TASKS, "waiting")
                new.append(
                    types.SimpleNamespace(n=next(numbers), group=group, state=state, reward=None)
                )
            batch = {
                "n": np.array([row.n for row in new]),
                "group": np.array([row.group for row in new]),
                "tokens": [np.array(tokens_of(row.n), np.int32) for row in new],
            }
            if len(rows) + len(new) > CAPACITY:
                with pytest.raises(WaitTimeout):
                    queue.extend(batch, timeout=0)
            else:
                queue.extend(batch, timeout=0)
                rows, members = rows + new, counted
        elif call == "take":
            task, count = arguments
            options = {"task": task, "packed": True, "keys": ["n", "tokens"]}
            if task == "train":
                options |= {"group": ("group", 2), "keys": None}
            size = count * (1 + (task == "train"))
            if not ready_for(task, rows, count):
                with pytest.raises(Empty):
                    queue.take(size, **options)
                continue
            lease = queue.take(size, **options)
            # Once writers have gone round a row, its age no longer decides its turn.
            by_number = {row.n: row for row in rows}
            taken = [by_number[n] for n in lease.batch["n"].tolist()]
            assert len(taken) == size and all(row.state[task] == "waiting" for row in taken)
            if max(row.n for row in rows) < CAPACITY:
                assert {row.n for row in taken} == {row.n for row in ready_for(task, rows, count)}
            tokens = [token for row in taken for token in tokens_of(row.n)]
            assert lease.batch["tokens"]["values"].tolist() == tokens
            if task == "train":
                assert [row.group for row in taken[::2]] == [row.group for row in taken[1::2]]
                assert lease.batch["reward"].tolist() == [row.reward for row in taken]
            else:
                lease.fill({"reward": np.full(size, step)})
            for row in taken:
                row.state[task] = "leased"
            leases.append((lease, task, taken, step))
        elif leases:
            lease, task, taken, reward = leases.pop(arguments[0] % len(leases))
            getattr(lease, call)()
            for row in taken:
                row.state[task] = "done" if call == "finish" else "waiting"
                row.reward = reward if (task, call) == ("score", "finish") else row.reward
            rows = [row for row in rows if set(row.state.values()) != {"done"}]
        assert len(queue) == len(rows)


@given(st.lists(st.integers(0, 30_000), min_size=1, max_size=40), st.integers(1, 8))
def test_each_rank_gets_something_and_no_unit_twice(costs, ranks):
    shares = share_out(costs, min(ranks, len(costs)))
    assert all(shares) and sorted(itertools.chain(*shares)) == list(range(len(costs)))


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_shares_are_within_5_percent_where_the_lengths_allow_it(ranks):
    random = np.random.default_rng(0)
    for _ in range(30):  # Cuts of equal wholes, so that a perfect sharing exists.
        cuts = np.sort(random.integers(1, 30_000, (ranks, 3)))
        costs = random.permutation(np.diff(cuts, prepend=0, append=30_000).ravel()).tolist()
        totals = [sum(costs[unit] for unit in share) for share in share_out(costs, ranks)]
        assert max(totals) <= 1.05 * min(totals)
