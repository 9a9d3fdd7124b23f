import asyncio
import gc
import random
import weakref

import numpy as np
import pytest
from helpers import cancel, drain, ends, start

import aioflow
from aioflow import FIFOQueue, Topic
from aioflow.testing import DeadlockError, assert_no_leaks, run, wait_until_idle

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize("declared", [(), ("int64", ())])
@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
async def test_overflow_follows_a_plain_list(overflow, declared):
    q, model, rng, serial = FIFOQueue(3, *declared, overflow=overflow), [], random.Random(0), 0
    for _ in range(500):
        rows = list(range(serial, serial := serial + rng.choice([0, 1, 1, 2, 7])))
        await (q.enqueue(*rows) if len(rows) == 1 else q.enqueue_many(rows, timeout_ms=0))
        model = (model + rows)[-3:] if overflow == "drop_oldest" else (model + rows)[:3]
        if model and rng.random() < 0.6:
            assert await q == model.pop(0)
    stats = await q.statistics()
    assert stats.total_in == serial == stats.total_out + stats.dropped + stats.size


async def test_reserved_and_leased_rows_are_not_dropped():
    q = FIFOQueue(2, overflow="drop_oldest")
    reader = await start(q.dequeue_many(2))
    await q.enqueue_many(range(6))
    q.enqueue_nowait(6)
    assert await reader == [0, 1]
    with pytest.raises(KeyError):
        async with q.lease():
            await q.enqueue_many([7, 8])
            async with q.lease() as newest:
                await q.enqueue(9)
            raise KeyError
    assert (newest, await drain(q), q.statistics_nowait().dropped) == (8, [5], 6)


async def test_every_subscription_gets_a_value_or_none_does():
    topic = Topic()
    await topic.publish("unheard")
    slow, latest, roomy = topic.subscribe(1), topic.subscribe(1, "drop_oldest"), topic.subscribe()
    await topic.publish(0)
    with pytest.raises(aioflow.WouldBlockError):
        topic.publish_nowait("refused")
    with pytest.raises(aioflow.DeadlineExceededError):
        await topic.publish("late", timeout_ms=5)
    publishers = [await start(topic.publish(n)) for n in (1, "cancelled", 2)]
    await cancel(publishers.pop(1))
    await topic.close()
    assert [row async for row in slow] == [row async for row in roomy] == [0, 1, 2]
    assert [row async for row in latest] == [2] and topic.statistics_nowait().dropped == 2
    assert await ends(topic.subscribe().dequeue())
    with pytest.raises(aioflow.ClosedError):
        await topic.publish(3)


async def test_unsubscribing_frees_a_publisher_and_the_subscription():
    topic = Topic()
    other = topic.subscribe()
    async with topic.subscribe(1) as leaving:
        await topic.publish(0)
        publisher = await start(topic.publish(1))
    await publisher
    assert [row async for row in leaving] == [0] and not hasattr(leaving, "enqueue")
    rules = weakref.ref(leaving._flow_storage)
    del leaving
    gc.collect()
    assert rules() is None and await other.dequeue_many(2) == [0, 1]


async def test_typed_values_are_copied_once_and_shared_read_only():
    topic, frame = Topic({"x": "float32"}, {"x": (2,)}), np.zeros(2, "float32")
    subscriptions = [topic.subscribe() for _ in range(2)]
    await topic.publish({"x": frame})
    frame[:] = 1
    first, second = [await each for each in subscriptions]
    assert first is not second and np.shares_memory(first["x"], second["x"])
    assert first["x"].tolist() == [0, 0] and not first["x"].flags.writeable


async def test_publishers_and_subscribers_at_every_pace():
    topic, rng = Topic(), random.Random(0)

    async def publish(name):
        async with topic.writer(of=3):
            for number in range(200):
                await topic.publish((name, number))

    async def read(subscription, n):
        rows = []
        async for batch in subscription.batches(n, linger_ms=1):
            rows += batch
            assert await subscription.size() <= 4
            await asyncio.sleep(rng.choice([0, 0, 1]))
        return rows

    readers = [read(topic.subscribe(capacity), n) for capacity, n in ((1, 1), (4, 3), (2, 5))]
    first, *others = (await asyncio.gather(*readers, *map(publish, "abc")))[:3]
    assert others == [first] * 2 and sorted(first) == [(c, n) for c in "abc" for n in range(200)]


@pytest.mark.parametrize("make", [FIFOQueue, Topic, aioflow.StagingMap])
async def test_a_writer_that_fails_closes_what_has_no_shared_name(make):
    x, error = make(), KeyError()
    reader = await start(x.subscribe() if make is Topic else x)
    with pytest.raises(KeyError):
        async with x.writer(of=2):
            raise error
    with pytest.raises(aioflow.BrokenError) as caught:
        await reader
    assert caught.value.__cause__ is error


async def test_leased_keys_survive_a_barriers_resizing():
    b = aioflow.Barrier(["int64"], [()])
    await b.insert_many(0, range(5), range(5))
    with pytest.raises(KeyError):
        async with b.lease(2), b.lease():
            await b.insert_many(0, range(5, 5000), range(5, 5000))
            assert (await b.take_many(2)).keys == [3, 4]
            raise KeyError
    batch = await b.take_many(4)
    assert batch.keys == batch.values[0].tolist() == [0, 1, 2, 5]


async def test_remembered_keys_and_retries_hold_memory_only_for_their_time():
    class Key:
        pass

    m, key = aioflow.StagingMap(remember_ms=1000), Key()
    await m.stage(key, 1)
    await m.unstage(key)
    key = weakref.ref(key)
    assert key() is not None
    await asyncio.sleep(1.1)
    assert key() is None


def test_reports_know_the_new_waits():
    async def main():
        q, topic = FIFOQueue(name="jobs"), Topic(name="news")
        subscription = topic.subscribe(1)
        await asyncio.gather(q.enqueue(1), topic.publish(1))
        async with q.writer(of=2):
            pass
        idle = aioflow.select(asyncio.Event(), FIFOQueue(name="idle"))
        await asyncio.gather(q.join(), topic.publish(2), idle, subscription.size())

    with pytest.raises(DeadlockError) as caught:
        run(main())
    for fact in (
        "join() on FIFOQueue 'jobs'",
        "unfinished_writers=1",
        "publish() on Topic 'news'",
        "an asyncio.Event",
        "dequeue() on FIFOQueue 'idle'",
    ):
        assert fact in str(caught.value)


async def test_leak_check_knows_dead_letters_and_subscriptions():
    with (
        pytest.raises(AssertionError, match=r"(?s)'q dead letters'.*Subscription"),
        assert_no_leaks(),
    ):
        q, topic = FIFOQueue(name="q", max_attempts=1), Topic()
        subscription = topic.subscribe()
        await asyncio.gather(q.enqueue(1), topic.publish(1))
        with pytest.raises(KeyError):
            async with q.lease():
                raise KeyError
        await wait_until_idle()
    assert await subscription == 1


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("room", [1, 2])
async def test_a_woken_publisher_that_is_cancelled_passes_its_turn_on(room, thread_safe):
    topic = Topic(thread_safe=thread_safe)
    subscriptions = [topic.subscribe(room) for _ in range(2)]
    for _ in range(room):
        await topic.publish("old")
    first, *others = [await start(topic.publish(number)) for number in range(room + 1)]
    for subscription in subscriptions * room:
        assert subscription.dequeue_nowait() == "old"
    await cancel(first)
    await wait_until_idle()
    assert [each.done() for each in others] == [True] * room
    for subscription in subscriptions:
        assert await drain(subscription) == list(range(1, room + 1))
