"""`select` and `merge`, over in-process objects and those of either back end."""

import asyncio
import random

import pytest
from helpers import drain, ends, until, waiting

import aioflow
from aioflow import FIFOQueue, merge, select

pytestmark = pytest.mark.real_loops


async def test_the_first_named_wins_and_the_others_keep_their_elements(here):
    q, b, m = (
        await here.fifo_queue("q"),
        await here.barrier("b", [int]),
        await here.staging_map("m"),
    )
    local, stop = FIFOQueue(), asyncio.Event()
    await asyncio.gather(q.enqueue(1), b.insert(0, "k", 2), m.stage("k", 3), local.enqueue(4))
    stop.set()
    assert await select(stop, q) == (stop, None)
    got = [await select(m, b, local, q, stop, timeout_ms=limit) for limit in (None, 0) * 2 + (0,)]
    assert got == [(m, ("k", 3)), (b, (0, "k", (2,))), (local, 4), (q, 1), (stop, None)]


async def test_waiting_timeouts_and_ends(both):
    (q, other), local, stop = await both("fifo_queue", "q"), FIFOQueue(), asyncio.Event()
    for limit in (0, 10):
        with pytest.raises(aioflow.DeadlineExceededError, match="select"):
            await select(stop, local, q, timeout_ms=limit)
    waiter = await waiting(q, select(stop, local, q))
    await local.close()
    await other.enqueue(1)
    assert await waiter == (q, 1)
    waiter = await waiting(q, select(q, stop))
    stop.set()
    assert await waiter == (stop, None)
    await until(q, waiting_readers=0)
    stop.clear()
    waiter = await waiting(q, select(stop, local, q))
    await other.close()
    assert await ends(waiter)
    await other.close(error=KeyError())
    with pytest.raises(aioflow.BrokenError):
        await select(FIFOQueue(), q)


async def test_merge_takes_ready_sources_in_turn(here):
    sources = FIFOQueue(), await here.fifo_queue("q"), FIFOQueue()
    for source, text in zip(sources, ("adfg", "be", "c"), strict=True):
        await source.enqueue_many(list(text))
        await source.close()
    assert "".join([value async for _, value in merge(*sources)]) == "abcdefg"


async def test_a_storm_of_deadlines_delivers_each_element_once(both):
    (q, other), local, rng, got = (
        await both("fifo_queue", "q", 4),
        FIFOQueue(4),
        random.Random(0),
        [],
    )

    async def produce(queue, rows):
        async with queue.writer():
            for row in rows:
                await queue.enqueue(row)

    async def consume(*sources):
        while True:
            try:
                async with asyncio.timeout(rng.choice([0, 0.0005, 0.002, 1])):
                    got.append((await select(*sources))[1])
            except TimeoutError:
                continue
            except aioflow.OutOfRangeError:
                return

    producers = produce(q, range(100)), produce(local, range(100, 200))
    await asyncio.gather(*producers, consume(q, local), consume(local, other))
    assert sorted(got) == list(range(200))


async def test_bad_sources_take_nothing(here):
    q = await here.fifo_queue("q")
    await q.enqueue(1)
    for sources in (
        (),
        (q, q),
        (q, [1]),
        (q, aioflow.Topic()),
        (q, await here.broadcast_group(2, 0)),
    ):
        for call in (select, merge):
            with pytest.raises(aioflow.InvalidArgumentError, match="source"):
                await call(*sources)
    with pytest.raises(aioflow.InvalidArgumentError, match="source"):
        merge(q, asyncio.Event())
    assert await drain(q) == [1]
