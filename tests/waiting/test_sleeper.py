"""Tasks that are woken together share a callback, and must not notice."""

import asyncio
import contextvars
import importlib.util
import random
import subprocess
import sys

import pytest
from helpers import missing, start, turns

from aioflow import FIFOQueue
from aioflow.testing import run


async def test_woken_tasks_run_in_order_and_each_in_its_own_context():
    q, name, seen = FIFOQueue(), contextvars.ContextVar("name"), []

    async def read(number):
        name.set(number)
        seen.append((await q, name.get()))

    readers = [await start(read(number)) for number in range(5)]
    await q.enqueue_many(range(5))
    await asyncio.gather(*readers)
    assert seen == [(number, number) for number in range(5)]


@pytest.mark.parametrize("woken", [False, True])
async def test_a_cancellation_keeps_its_message_as_with_a_future(woken):
    q = FIFOQueue()
    readers = [await start(q.dequeue()) for _ in range(2)]
    if woken:
        await q.enqueue_many([1, 2])
    for reader in readers:
        reader.cancel("why")
    for reader in readers:
        with pytest.raises(asyncio.CancelledError, match="why"):
            await reader
    assert await q.size() == 2 * woken


def test_an_exit_in_one_task_strands_none_that_was_woken_with_it():
    q, got = FIFOQueue(), []

    async def read():
        got.append(await q)
        if got[-1] == 1:
            raise SystemExit

    async def main():
        readers = [await start(read()) for _ in range(4)]
        await q.enqueue_many(range(4))
        await asyncio.gather(*readers)

    with pytest.raises(SystemExit):
        run(main())
    assert sorted(got + [q.dequeue_nowait() for _ in range(4 - len(got))]) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(10))
async def test_writes_go_in_as_they_were_called_whether_they_wait_yield_or_neither(
    seed, monkeypatch
):
    monkeypatch.setattr("aioflow._waiting.task_driver.BUDGET", 2)
    rng, q, got, tasks = random.Random(seed), FIFOQueue(4), [], []
    for number in range(300):
        tasks.append(asyncio.create_task(q.enqueue(number)))
        if rng.random() < 0.3:
            await turns(1)
            got += [q.dequeue_nowait() for _ in range(await q.size())]
    got += [await q for _ in range(300 - len(got))]
    await asyncio.gather(*tasks)
    assert sorted(got) == list(range(300))
    assert max(abs(place - number) for place, number in enumerate(got)) < 4


NESTED_RUNS = """
import asyncio, nest_asyncio, aioflow

async def main(nesting, thread_safe):
    q, got, all_have_read = aioflow.FIFOQueue(thread_safe=thread_safe), [], asyncio.Event()

    async def read(number):
        got.append((number, await q))
        if len(got) == 5:
            all_have_read.set()
        if number in nesting:
            asyncio.run(asyncio.wait_for(all_have_read.wait(), 5))

    readers = [asyncio.create_task(read(number)) for number in range(5)]
    await asyncio.sleep(0)
    await q.enqueue_many(range(5))
    await asyncio.gather(*readers)
    assert got == [(number, number) for number in range(5)], got

nest_asyncio.apply()
for nesting in [0], [1], [2], [3], [4], [1, 3], range(5):
    for thread_safe in False, True:
        asyncio.run(main(nesting, thread_safe))
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="nest_asyncio breaks asyncio.timeout there")
def test_a_task_that_runs_the_loop_from_within_strands_none_that_was_woken_with_it():
    if not importlib.util.find_spec("nest_asyncio"):
        missing("nest_asyncio is not installed")
    command = [sys.executable, "-P", "-c", NESTED_RUNS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
