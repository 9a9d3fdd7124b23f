"""Topics and their subscriptions, on every back end."""

import asyncio
import contextlib
import gc

import numpy as np
import pytest
from helpers import cancel, fail_a_lease, now, until, waiting

import aioflow
from aioflow import (
    BrokenError,
    ClosedError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    Pipeline,
)

pytestmark = pytest.mark.real_time


async def publish(topic, values):
    for value in values:
        await topic.publish(value)


async def rest_of(subscription):
    return [value async for value in subscription]


async def create(topic, name, *args, **settings):
    async with topic.subscribe(*args, name=name, **settings):
        pass


# Publishing


async def test_a_subscription_gets_what_is_published_from_its_start_on(both):
    topic, other = await both("topic", "t")
    assert isinstance(topic, aioflow.abc.Topic)
    await topic.publish("to nobody")
    async with topic.subscribe() as early:
        assert isinstance(early, aioflow.abc.Subscription)
        await other.publish(1)
        async with other.subscribe() as late, topic.writer():
            await topic.publish(2)
            assert await late == 2
        assert await rest_of(early) == [1, 2]
    counts = await other.statistics()
    assert (counts.total_in, counts.total_out, counts.closed) == (3, 3, True)
    with pytest.raises(ClosedError):
        await other.publish(3)


@pytest.mark.parametrize("length", [2, 400, 400_000])
async def test_typed_values_come_singly_and_in_batches(both, length):
    topic, other = await both("topic", "t", "float32", (length,))
    rows = np.arange(4 * length, dtype="float32").reshape(4, length)
    async with topic.subscribe() as singly, other.subscribe() as batched:
        await publish(topic, rows)
        with pytest.raises(InvalidArgumentError):
            await topic.publish([1.0])
        np.testing.assert_array_equal([await singly for _ in rows], rows)
        np.testing.assert_array_equal(await batched.dequeue_many(4), rows)


@pytest.mark.parametrize("how", ["timeout", "cancellation", "close"])
async def test_a_publish_that_fails_reaches_no_subscription(both, how):
    topic, other = await both("topic", "t")
    async with other.subscribe() as roomy, other.subscribe(1) as full:
        await topic.publish(1)
        if how == "timeout":
            with pytest.raises(DeadlineExceededError, match="publish"):
                await topic.publish(2, timeout_ms=20)
        elif how == "cancellation":
            await cancel(await waiting(topic, topic.publish(2)))
        else:
            blocked = await waiting(topic, topic.publish(2))
            await other.close(cancel_pending_enqueues=True)
            with pytest.raises(aioflow.EnqueueCancelledError):
                await blocked
        await topic.close()
        assert await rest_of(roomy) == await rest_of(full) == [1]


async def test_waiting_publishers_go_in_order_and_before_a_plain_close(both):
    topic, other = await both("topic", "t")
    async with other.subscribe(1) as subscription:
        await topic.publish(0)
        tasks = [await waiting(topic, topic.publish(n)) for n in (1, 2, 3)]
        await topic.close()
        assert await rest_of(subscription) == [0, 1, 2, 3]
        await asyncio.gather(*tasks)


async def test_the_end_of_a_block_frees_the_publishers(both):
    topic, other = await both("topic", "t")
    async with other.subscribe(1):
        await topic.publish(1)
        blocked = await waiting(topic, topic.publish(2))
    await asyncio.wait_for(blocked, 30)


async def test_a_reader_may_gather_more_than_the_capacity(both):
    topic, other = await both("topic", "t")
    async with other.subscribe(2) as subscription:
        batch = await waiting(subscription, subscription.dequeue_many(7))
        await publish(topic, range(7))
        assert await batch == list(range(7))


async def test_a_lingering_reader_gets_its_short_batch(both):
    topic, other = await both("topic", "t")
    async with other.subscribe() as subscription:
        batch = await waiting(subscription, subscription.dequeue_up_to(5, linger_ms=100))
        began = now()
        await topic.publish(1)
        assert await batch == [1] and now() - began >= 0.099


@pytest.mark.parametrize(
    ("overflow", "kept"), [("drop_oldest", [5, 6, 7]), ("drop_newest", [1, 2, 5])]
)
async def test_a_dropping_subscription_holds_nobody_back(both, overflow, kept):
    topic, other = await both("topic", "t")
    async with other.subscribe(3, overflow) as dropping, other.subscribe() as whole:
        await publish(topic, range(5))
        await dropping.dequeue()
        await until(dropping, leased=0)
        await publish(topic, range(5, 8))
        assert (await topic.statistics()).dropped == (await dropping.statistics()).dropped == 4
        await topic.close()
        assert (await rest_of(dropping), await rest_of(whole)) == (kept, list(range(8)))


async def test_an_error_reaches_the_readers_after_their_backlog(both):
    topic, other = await both("topic", "t")
    async with other.subscribe() as behind, other.subscribe() as ahead:
        await topic.publish(1)
        await ahead.dequeue()
        reader = await waiting(ahead, ahead.dequeue())
        await other.close(error=(cause := OSError("no disk")))
        assert await behind == 1
        for call in (reader, behind.dequeue()):
            with pytest.raises(BrokenError, match="OSError: no disk") as raised:
                await call
            assert raised.value.__cause__ is cause


async def test_a_closed_subscription_keeps_its_backlog_and_gets_no_more(both):
    topic, other = await both("topic", "t")
    async with other.subscribe(1) as subscription:
        await topic.publish(1)
        await subscription.close()
        await topic.publish(2, timeout_ms=0)
        assert await rest_of(subscription) == [1]


async def test_deleting_a_topic_breaks_its_subscriptions(here, there):
    topic = await here.topic("t")
    async with topic.subscribe() as unnamed, topic.subscribe(name="n") as named:
        readers = [await waiting(each, each.dequeue()) for each in (unnamed, named)]
        await there.delete("t")
        for reader in readers:
            with pytest.raises(BrokenError, match="deleted"):
                await reader
    with pytest.raises(NotFoundError):
        await (await here.topic("t")).unsubscribe("n")


async def test_a_topic_is_listed_and_opened_by_its_name(here, there):
    topic = await here.topic("t", "int32", ())
    await create(topic, "n")
    await publish(await there.open("t"), [1, 2])
    [info] = await there.list()
    assert (info.kind, info.statistics.size, info.statistics.total_in) == ("Topic", 2, 2)
    with pytest.raises(InvalidArgumentError, match="already exists"):
        await there.topic("t")
    with pytest.raises(InvalidArgumentError, match="no capacity"):
        await there.resize("t", 3)


# Named subscriptions


@pytest.mark.parametrize("name", ["audit", "", "a/b:{c}* é\ud800"])
async def test_a_named_subscription_collects_while_nobody_reads(both, name):
    topic, other = await both("topic", "t")
    await create(other, name, 2)
    await publish(topic, [1, 2])
    with pytest.raises(DeadlineExceededError):
        await topic.publish(3, timeout_ms=0)
    await topic.close()
    async with topic.subscribe(2, name=name) as subscription:
        assert await rest_of(subscription) == [1, 2]


async def test_each_value_goes_to_one_of_those_who_share_a_name(both):
    topic, other = await both("topic", "t")
    async with topic.subscribe(name="n") as first, other.subscribe(name="n") as second:
        readers = [await waiting(each, rest_of(each)) for each in (first, second)]
        async with topic.writer():
            await publish(topic, range(50))
        shares = await asyncio.gather(*readers)
    assert all(shares) and sorted(shares[0] + shares[1]) == list(range(50))


@pytest.mark.parametrize(
    "other", [{"capacity": 3}, {"overflow": "drop_oldest"}, {"max_attempts": 2}]
)
async def test_a_name_has_one_set_of_settings(here, other):
    topic = await here.topic("t")
    await create(topic, "n", 2, retry_after_ms=5)
    await create(topic, "n", np.int64(2), retry_after_ms=[5.0, 5])
    with pytest.raises(InvalidArgumentError, match=f"'t/n' already exists with {min(other)}="):
        await create(topic, "n", **{"capacity": 2, "retry_after_ms": 5} | other)


@pytest.mark.parametrize("how", ["leave", "close", "fail"])
async def test_a_handle_leaves_alone(here, how):
    topic = await here.topic("t")
    async with topic.subscribe(name="n") as staying:
        with contextlib.suppress(KeyError):
            async with topic.subscribe(name="n") as leaving:
                await topic.publish(0)
                await (lease := leaving.lease()).__aenter__()
                ends = await waiting(leaving, leaving.dequeue())
                stays = await waiting(staying, staying.dequeue())
                if how == "close":
                    await leaving.close()
                elif how == "fail":
                    raise KeyError
        await publish(topic, [1, 2])
        for call in (ends, leaving.dequeue(), aioflow.select(leaving), leaving.dequeue_up_to(1)):
            with pytest.raises(BrokenError if how == "fail" else OutOfRangeError):
                await call
        assert await leaving.is_closed() and not await staying.is_closed()
        await lease.__aexit__(None, None, None)
        await topic.close()
        assert (await stays, await rest_of(staying)) == (1, [2])


async def test_unsubscribe_discards_ends_and_frees(both):
    topic, other = await both("topic", "t")
    async with other.subscribe(2, name="n", max_attempts=1) as subscription:
        await topic.publish("dead")
        await fail_a_lease(subscription)
        await until(subscription, dead=1)
        await publish(topic, ["leased", "leased too"])
        with contextlib.suppress(KeyError):
            async with subscription.lease(2):
                reader = await waiting(subscription, rest_of(subscription))
                blocked = await waiting(topic, topic.publish("late"))
                await topic.unsubscribe("n")
                assert await asyncio.gather(reader, blocked) == [[], None]
                raise KeyError
        assert await rest_of(subscription) == await rest_of(subscription.dead_letters) == []
    with pytest.raises(NotFoundError, match="'t' has no subscription 'n'"):
        await other.unsubscribe("n")
    async with other.subscribe(name="n") as afresh:
        await topic.publish("new")
        assert await afresh == "new"


# Attempts


@pytest.mark.parametrize("name", [None, "n"])
@pytest.mark.parametrize("bad", ["bad", "bad" * 1000], ids=["small", "large"])
async def test_a_bad_value_blocks_no_subscription(both, name, bad):
    topic, other = await both("topic", "t")
    retrying = other.subscribe(name=name, max_attempts=2, retry_after_ms=100)
    async with retrying, other.subscribe() as plain:
        letters = await waiting(retrying.dead_letters, rest_of(retrying.dead_letters))
        async with topic.writer():
            await publish(topic, [bad, "good"])
        assert await rest_of(plain) == [bad, "good"]
        began = now()
        assert await fail_a_lease(retrying) == bad and await retrying == "good"
        assert await fail_a_lease(retrying) == bad and now() - began >= 0.099
        assert await rest_of(retrying) == []
        assert await letters == [(bad, 2, "KeyError: 'bad'")]


async def test_a_value_that_is_held_too_long_goes_to_another(both):
    topic, other = await both("topic", "t")
    async with topic.subscribe(name="n") as slow, other.subscribe(name="n") as quick:
        await topic.publish(1)
        with pytest.raises(DeadlineExceededError, match="max_hold_ms"):
            async with slow.lease(max_hold_ms=50):
                await asyncio.Event().wait()
        assert await quick.dequeue(timeout_ms=30_000) == 1


# With pipelines and select


@pytest.mark.parametrize("name", [None, "n"])
async def test_a_pipeline_borrows_from_a_subscription(both, name):
    topic, other = await both("topic", "t")
    sink = aioflow.FIFOQueue()
    async with other.subscribe(4, name=name, max_attempts=2) as subscription:
        run = Pipeline(subscription).map(lambda n: 10 // n, on_error="release").batch(4).run(sink)
        running = asyncio.create_task(run)
        async with topic.writer():
            await Pipeline([1, 2, 0, 5, 10, 10, 10]).run(topic)
        await running
        await sink.close()
        assert [n for batch in await rest_of(sink) for n in batch] == [10, 5, 2, 1, 1, 1]
        assert [each.value for each in await rest_of(subscription.dead_letters)] == [0]


@pytest.mark.parametrize("name", [None, "n"])
async def test_a_run_that_publishes_to_its_own_source_never_waits(here, name):
    topic, seen = await here.topic("t"), []

    async def children(number):
        seen.append(number)
        return [2 * number, 2 * number + 1] if number < 8 else []

    async with topic.subscribe(1, name=name) as own:
        await topic.publish(1)
        running = asyncio.create_task(Pipeline(own).flat_map(children).run(topic))
        await until(own, total_out=15)
        await cancel(running)
    assert sorted(seen) == list(range(1, 16))


@pytest.mark.parametrize("name", [None, "n"])
async def test_a_failed_pipe_closes_only_an_unnamed_subscription(here, name):
    topic = await here.topic("t")
    async with topic.subscribe(name=name, max_attempts=1) as subscription:
        await topic.publish(0)
        with pytest.raises(ZeroDivisionError):
            await aioflow.pipe(subscription, lambda n: 1 / n)
        with pytest.raises(TypeError):
            await aioflow.pipe(subscription.dead_letters, lambda letter: 1 / letter)
        for each in (subscription, subscription.dead_letters):
            assert await each.is_closed() == (name is None)


async def test_one_handle_cannot_own_a_named_subscriptions_dead_letters(here):
    async with (await here.topic("t")).subscribe(name="n") as subscription:
        with pytest.raises(TypeError, match="for all its users"):
            await subscription.dead_letters.__aenter__()


async def test_the_dead_letters_of_an_unnamed_subscription_end_with_its_block(here):
    topic = await here.topic("t")
    async with topic.subscribe(max_attempts=1) as subscription:
        await topic.publish("unread")
        reader = await waiting(subscription.dead_letters, rest_of(subscription.dead_letters))
    assert await asyncio.wait_for(reader, 30) == []


async def test_select_takes_from_one_subscription_and_merge_from_all(here):
    prices, news = await here.topic("prices"), await here.topic("news")
    async with prices.subscribe() as a, prices.subscribe(name="n") as b, news.subscribe() as c:
        chosen = await waiting(c, aioflow.select(a, b, c))
        await prices.publish(1)
        first, value = await chosen
        await news.publish(2)
        for topic in (prices, news):
            await topic.close()
        merged = Pipeline(aioflow.merge(a, b, c)).batch(5, drop_remainder=False)
        async with merged.open() as run:
            rest = [pair async for batch in run for pair in batch]
    assert value == 1 and len(rest) == 2
    assert set(rest) == {(b if first is a else a, 1), (c, 2)}


# Threads, and handles


@pytest.mark.parametrize("name", [None, "n"])
def test_plain_threads_have_the_same(url, aioflow_container, name):
    with aioflow.connect(url, container=aioflow_container) as backend:
        topic = backend.topic("t")
        with topic.subscribe(name=name, max_attempts=1) as subscription:
            with backend.open("t").writer() as opened:
                for value in range(4):
                    opened.publish(value)
            with contextlib.suppress(KeyError), subscription.lease():
                raise KeyError
            assert subscription.dequeue() == 1
            assert list(Pipeline(subscription).map(str)) == ["2", "3"]
            assert list(subscription.dead_letters) == [(0, 1, "KeyError")]
        with pytest.raises(NotFoundError) if name is None else contextlib.nullcontext():
            topic.unsubscribe("n")
        backend.reset()


def test_a_blocking_subscription_lasts_while_anything_reads_it_and_any_exit_ends_it():
    topic = aioflow.Topic(thread_safe=True).blocking
    with Pipeline(topic.subscribe().batches(2)).open() as run:
        gc.collect()
        with contextlib.ExitStack() as stack:
            pushed, nested = stack.push(topic.subscribe()), topic.subscribe()
            with pytest.raises(KeyError), nested:
                with nested:
                    pass
                raise KeyError
        with topic.writer():
            for value in range(4):
                topic.publish(value)
        assert list(run) == [[0, 1], [2, 3]] and list(pushed) == []
    with pytest.raises(BrokenError, match="KeyError"):
        nested.dequeue()


async def test_a_subscription_outlives_the_handle_of_its_topic(here, there):
    async with (await here.topic("t")).subscribe() as subscription:
        gc.collect()
        await asyncio.sleep(0.4)  # a stored object that nobody holds has left by now
        await (await there.topic("t")).publish(1)
        assert await subscription == 1
