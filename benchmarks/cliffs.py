"""Ordinary inputs that are not exactly what the kernels copy, beside ones that are."""

import contextlib
import time

import numpy as np
import torch

import rbserver
import report
from contenders import as_dict
from rbclient import Field, Prioritized, ReplayBuffer, Slice, connect
from timing import Figure, ratio, take_turns, timed
from workloads import STATE

ROWS, LONG_TABLE = 100_000, 10_000_000


def writes(stack):
    """Each line is a title, the call, and the call to compare it with."""
    rows = as_dict(STATE.rows(64))
    plain, ranked = ReplayBuffer(ROWS), ReplayBuffer(ROWS, sampler=Prioritized())
    envs = ReplayBuffer(ROWS, layout="env")
    open_port = {"listen": "tcp://127.0.0.1:0", "insecure": True}
    far = connect(
        stack.enter_context(rbserver.start(capacity=ROWS, alpha=1, **open_port)).tcp_address
    )
    for rb in (plain, ranked, envs, far):
        rb.extend(rows)
    listed = [{key: column[n] for key, column in rows.items()} for n in range(64)]
    yield (
        "A list of 64 rows, over 64 `add`s",
        lambda: plain.extend(listed),
        lambda: [plain.add(row) for row in listed],
    )
    obs = rows["obs"]
    for title, odd in {
        "strided": obs.repeat(1, 2)[:, ::2],
        "a part of wider rows": obs.repeat(1, 2)[:, :17],
        "transposed": obs.T.contiguous().T,
        "float64": obs.double(),
        "float16": obs.half(),
        "bfloat16": obs.bfloat16(),
        "int64": obs.long(),
        "a transposed NumPy array": np.asfortranarray(obs.numpy()),
    }.items():
        given = {**rows, "obs": odd}
        yield (
            f"One field is {title}",
            lambda given=given: plain.extend(given),
            lambda: plain.extend(rows),
        )
    each, ids = torch.ones(64), list(range(64))
    for title, rb, options in [
        ("`priority=1.0`", ranked, {"priority": 1.0}),
        ("`priority=` a tensor", ranked, {"priority": each}),
        ("`priority=` a list", ranked, {"priority": each.tolist()}),
        ("`priority=1.0`, over TCP", far, {"priority": 1.0}),
        ("`priority=` a tensor, over TCP", far, {"priority": each}),
        ("`streams=` a list", envs, {"streams": ids}),
    ]:
        yield (
            title,
            lambda rb=rb, options=options: rb.extend(rows, **options),
            lambda rb=rb: rb.extend(rows),
        )
    out = plain.sample(256)
    yield "`sample(256, out=)`", lambda: plain.sample(256, out=out), lambda: plain.sample(256)


def short_episodes():
    """A thousandth of the rows are in long episodes, with a millionth of the others' priority."""
    steps, calls = np.arange(LONG_TABLE), []
    for long in (steps % 1_000_000 < 1000, steps >= 0):
        rb = ReplayBuffer(LONG_TABLE, layout="time", sampler=Prioritized(1), window=Slice(64))
        done = np.where(long, steps % 1000 == 999, steps % 20 == 19)
        rb.extend({"t": steps, "done": done}, priority=np.where(long, 1.0, 1e6))
        began = time.perf_counter()
        rb.sample(16)
        print(f"The first batch took {time.perf_counter() - began:.2f} s.")

        def learn(rb=rb):
            rb.update_priority(rb.sample(16, return_info=True)[1], torch.rand(16) + 0.5)

        calls.append(learn)
    return "16 prioritized slices and an update, among short episodes", *calls


def first_selection():
    def turn_for(fields):
        def turn():
            rb = ReplayBuffer(2, schema={f"f{n}": Field() for n in range(fields)})
            rb.add(dict.fromkeys(rb.schema, 0.0))
            keys, began = list(rb.schema)[::2], time.perf_counter()
            rb.sample(1, keys=keys)
            return (time.perf_counter() - began) * 1e6 / fields

        return turn

    times = take_turns([turn_for(10_000), turn_for(1000)], 5)
    return cells("The first `keys=` of 10,000 fields, over 1,000; a field", *times)


def cells(title, these, those):
    times = [report.cell(Figure.of(own)) for own in (these, those)]
    return [title, *times, report.cell(ratio(these, those), "x")]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        lines = [
            cells(title, *take_turns([timed(call, 0.03) for call in calls]))
            for title, *calls in [*writes(stack), short_episodes()]
        ]
    table = report.table(["µs", "This", "Plain", "Ratio"], [*lines, first_selection()])
    report.publish("cliffs", table, name="costs.md")
