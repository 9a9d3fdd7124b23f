"""A row takes up room from the moment that it is held for a lease."""

import asyncio

import pytest
from helpers import cancel, start, turns

from aioflow import FIFOQueue, Topic, WouldBlockError


async def hold(x):
    async with x.lease():
        await asyncio.Event().wait()


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("delay", range(3))
async def test_a_queue_is_full_while_its_lease_wakes(thread_safe, delay):
    q = FIFOQueue(1, thread_safe=thread_safe)
    holder = await start(hold(q))
    q.enqueue_nowait(1)
    await turns(delay)
    with pytest.raises(WouldBlockError):
        q.enqueue_nowait(2)
    await cancel(holder)
    assert q.dequeue_nowait() == 1
    q.enqueue_nowait(3)
    assert await q.size() == 1


async def test_a_lease_that_cannot_wait_makes_no_room():
    q = FIFOQueue(1)
    await q.enqueue(1)
    writer = await start(q.enqueue(2))
    async with q.lease(timeout_ms=0):
        await turns(3)
        assert not writer.done()
    await writer


async def test_a_publisher_waits_for_a_subscriptions_lease():
    topic = Topic()
    subscription = topic.subscribe(1)
    holder = await start(hold(subscription))
    topic.publish_nowait(1)
    with pytest.raises(WouldBlockError):
        topic.publish_nowait(2)
    await cancel(holder)


@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
async def test_a_queue_that_drops_keeps_to_its_capacity(overflow):
    q = FIFOQueue(2, overflow=overflow)
    holder = await start(hold(q))
    await q.enqueue_many([1, 2, 3])
    await cancel(holder)
    assert await q.dequeue_many(await q.size()) == [1, 3 if overflow == "drop_oldest" else 2]
