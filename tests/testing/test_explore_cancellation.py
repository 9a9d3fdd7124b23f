"""The tool itself, and then everything that composes, under it."""

import asyncio
import contextlib

import pytest
from helpers import drain

import aioflow
from aioflow import FIFOQueue
from aioflow.testing import explore_cancellation


def test_it_runs_twice_for_each_suspension_and_once_undisturbed():
    seen = []

    async def scenario(interrupt):
        async def sleep_twice():
            await asyncio.sleep(1)
            await asyncio.sleep(1)

        task = await interrupt(sleep_twice())
        seen.append((task.cancelled(), asyncio.get_running_loop().time()))

    assert explore_cancellation(scenario) == 5
    assert seen == [(True, 0), (True, 1), (True, 1), (True, 2), (False, 2)]
    with pytest.raises(RuntimeError, match="max_runs=4"):
        explore_cancellation(scenario, max_runs=4)


def test_a_failure_is_itself_and_says_where():
    async def relay(source, sink):
        item = await source.get()
        await asyncio.sleep(1)  # the item is in no queue
        sink.put_nowait(item)

    async def scenario(interrupt):
        source, sink = asyncio.Queue(), asyncio.Queue()
        source.put_nowait(1)
        await interrupt(relay(source, sink))
        if source.qsize() + sink.qsize() != 1:
            raise KeyError

    with pytest.raises(KeyError) as caught:
        explore_cancellation(scenario)
    [note] = caught.value.__notes__
    assert "test_explore_cancellation.py:" in note and "# the item is in no queue" in note


def test_a_scenario_that_interrupts_nothing_is_refused():
    with pytest.raises(aioflow.InvalidArgumentError, match="never awaited interrupt"):
        explore_cancellation(lambda _: asyncio.sleep(0))


async def slowly(write, rows):
    for row in rows:
        await asyncio.sleep(1)
        await write(row)


async def select_and_merge(interrupt):
    a, b, got = FIFOQueue(), FIFOQueue(), []

    async def read():
        got.append((await aioflow.select(asyncio.Event(), a, b))[1])
        async for _, value in aioflow.merge(a, b):
            got.append(value)

    async def write(q, rows):
        async with q.writer():
            await slowly(q.enqueue, rows)

    writers = asyncio.gather(write(a, [0, 1]), write(b, [2, 3]))
    task = await interrupt(read())
    await writers
    assert sorted(got + await drain(a) + await drain(b)) == [0, 1, 2, 3]
    assert task.cancelled() or len(got) == 4


async def retries_and_join(interrupt):
    q, done = FIFOQueue(max_attempts=2, retry_after_ms=500), []
    await q.enqueue_many([0, 1, 2])

    async def work():
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                with contextlib.suppress(ZeroDivisionError):
                    async with q.lease(2) as batch:
                        await asyncio.sleep(1)
                        done.extend([row + 0 // row for row in batch])

    await q.close()
    task = await interrupt(work())
    rest = [row async for row in q]
    joined = await interrupt(q.join())
    assert sorted(done + rest + [letter.value async for letter in q.dead_letters]) == [0, 1, 2]
    assert (task.cancelled() or sorted(done) == [1, 2]) and joined.result() is None


async def barrier_lease_into_a_map(interrupt):
    b, m = aioflow.Barrier([int]), aioflow.StagingMap(capacity=1, remember_ms=1e6)
    await b.insert_many(0, [0, 1, 2], [0, 1, 2])
    await b.close()

    async def move():
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                async with b.lease() as (_, key, values):
                    await m.stage(key, values)
                    await asyncio.sleep(1)  # cancelled here, the key is staged twice

    async def read():
        return [await asyncio.sleep(2, key) async for key, _ in m]

    reader = asyncio.create_task(read())
    await interrupt(move())
    async with m.writer():
        await move()
    assert await reader == [0, 1, 2]


async def publishing_in_a_writer_block(interrupt):
    topic, returned = aioflow.Topic(), []
    slow, roomy, latest = topic.subscribe(1), topic.subscribe(), topic.subscribe(1, "drop_oldest")

    async def publish():
        async with topic.writer():
            for number in range(4):
                await topic.publish(number)
                returned.append(number)

    async def read(subscription):
        rows = []
        with contextlib.suppress(aioflow.BrokenError):
            async for row in subscription:
                rows.append(await asyncio.sleep(1, row))
        return rows

    reader = asyncio.create_task(read(slow))
    task = await interrupt(publish())
    assert await reader == await read(roomy) == returned and await read(latest) == returned[-1:]
    assert task.cancelled() == (len(returned) < 4)


@pytest.mark.parametrize(
    "scenario",
    [select_and_merge, retries_and_join, barrier_lease_into_a_map, publishing_in_a_writer_block],
)
def test_nothing_is_lost_wherever_it_is_cancelled(scenario):
    assert explore_cancellation(scenario) > 4
