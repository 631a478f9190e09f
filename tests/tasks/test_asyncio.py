"""The awaitable calls, and what is left when they are cancelled."""

import asyncio
import random

import numpy as np
import pytest

from rbclient import Field

SCHEMA = {"n": Field((), "int64"), "twice": Field((), "int64", late=True)}


def test_stages_run_side_by_side_in_one_loop(make):
    queue = make(4, tasks=["score", "train"], schema=SCHEMA, output="numpy", timeout=20)

    async def generate():
        for n in range(0, 20, 2):
            await queue.aextend({"n": np.array([n, n + 1])})

    async def score():
        for _ in range(10):
            async with queue.atake(2, task="score", keys=["n"]) as lease:
                await lease.afill({"twice": 2 * lease.batch["n"]})

    async def train():
        seen = []
        for _ in range(20):
            async with queue.atake(1, task="train") as lease:
                seen += lease.batch["twice"].tolist()
        return seen

    async def run():
        return await asyncio.gather(train(), score(), generate())

    assert sorted(asyncio.run(run())[0]) == list(range(0, 40, 2))


def test_a_cancelled_write_that_was_waiting_stores_nothing(make):
    queue = make(1, tasks=["train"], output="numpy")

    async def write():
        with pytest.raises(asyncio.CancelledError) as cancelled:
            await queue.aadd({"n": 2}, timeout=None)
        return cancelled.value.__notes__

    async def run():
        await queue.aadd({"n": 1})
        writing = asyncio.create_task(write())
        await asyncio.sleep(0.05)
        writing.cancel()
        assert await writing == ["The rows were not stored."]
        (await asyncio.create_task(queue.atake(1))).finish()
        await queue.aadd({"n": 3})

    asyncio.run(run())
    assert queue.take(1).batch["n"].tolist() == [3]


def test_takes_that_are_cancelled_at_any_moment_lose_no_row(make):
    queue = make(64, tasks=["train"], attempts=1, output="numpy")
    moments, seen = random.Random(0), []

    async def take():
        lease = await queue.atake(1, timeout=None)
        seen.extend(lease.batch["n"].tolist())
        lease.finish()

    async def run():
        for n in range(20):
            taking = asyncio.create_task(take())
            await asyncio.sleep(0)
            queue.add({"n": n})
            await asyncio.sleep(moments.random() * 0.0004 * (n % 2))
            taking.cancel()
            await asyncio.wait([taking])

    asyncio.run(run())
    assert len(seen) < 20
    with queue.take(20 - len(seen), timeout=0) as lease:
        assert sorted(seen + lease.batch["n"].tolist()) == list(range(20))
