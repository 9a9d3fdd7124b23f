"""What is particular to a topic on Redis or SQLite: deaths, slices, and what it stores."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import os
import random
import time

import pytest
import stages
import test_stored_options
from helpers import cancel, drain, eventually, turns, until, waiting
from servers import Proxy, Server

import aioflow
from aioflow import BackendError, DeadlineExceededError

pytestmark = pytest.mark.real_time
spawn = test_stored_options.spawn
KILLS = int(os.environ.get("AIOFLOW_KILL_ROUNDS", 8))
PATIENT = 600_000
ALWAYS_THERE = {b"meta", b"clients", b"calls"}
OF_SUBSCRIPTIONS = {b"subscriptions", b"names", b"visits", b"backlogs", b"limits"}


@pytest.fixture
def key_names(store, aioflow_container):
    def look():
        keys = store.keys(f"*{aioflow_container}*")
        return {key.partition(b"}:")[2].split(b":", 1)[-1] for key in keys}

    return look


async def until_nothing_is_left(key_names):
    async def is_empty():
        return key_names() == ALWAYS_THERE

    await eventually(is_empty)


async def subscribe_many(stack, topic, count, *args, **settings):
    blocks = [topic.subscribe(*args, **settings) for _ in range(count)]
    subscriptions = await asyncio.gather(*(each.__aenter__() for each in blocks))

    async def leave():
        await asyncio.gather(*(each.__aexit__(None, None, None) for each in blocks))

    stack.push_async_callback(leave)
    return subscriptions


async def publish_at_once(topic, values):
    await asyncio.gather(*map(topic.publish, values))


@pytest.mark.slow
async def test_a_ledger_through_cancellations_cuts_and_kills(
    store, connect_to_store, spawn, key_names
):
    topic, rng = await (await connect_to_store(lease_ms=PATIENT)).topic("t"), random.Random(0)
    ledger, processes, listeners = collections.defaultdict(list), {}, []

    async def listen(role, process):
        async for line in process.stdout:
            what, value = line.decode().split()
            ledger[role if what == "got" else what].append(value)

    async def start(role, run):
        program = stages.publisher if role.startswith("publisher") else stages.subscriber
        argument = f"{role[-1]}{run}" if program is stages.publisher else role
        processes[role] = await spawn(program, argument, url=url)
        listeners.append(asyncio.create_task(listen(role, processes[role])))

    async def has_news(since):
        return len(ledger["published"]) > since + 10

    async with contextlib.AsyncExitStack() as stack:
        proxy = isinstance(store, Server) and await stack.enter_async_context(Proxy(store))
        url = (proxy or store).url
        witness = await stack.enter_async_context(topic.subscribe())
        for role in ("a", "b", "publisher p", "publisher q"):
            await start(role, 0)
        for run in range(1, KILLS + 1):
            for cut in range(3):
                await eventually(functools.partial(has_news, since=len(ledger["published"])))
                if proxy and cut:
                    await proxy.cut_connections()
            role = rng.choice(sorted(processes)) if run > 4 else sorted(processes)[run - 1]
            processes[role].kill()
            await start(role, run)
        for role in ("publisher p", "publisher q"):
            processes[role].kill()
        await topic.close(cancel_pending_enqueues=True)
        await asyncio.wait_for(asyncio.gather(*listeners), 60)
        assert [await processes[role].wait() for role in "ab"] == [0, 0]
        arrived = [value.strip() async for value in witness]

    tried, published = set(ledger["tried"]), set(ledger["published"])
    refused = set(ledger["ended"]) - published
    print(f"{KILLS} kills: {len(published)} published, {len(refused)} refused, {len(tried)} tried")
    assert refused and len(arrived) == len(set(arrived))
    assert published <= set(arrived) <= tried - refused
    assert set(ledger["a"]) == set(ledger["b"]) == set(arrived)
    await topic.statistics()
    assert not key_names() & {b"log", b"wanted", b"blobs"}


async def test_a_dead_unnamed_subscription_frees_the_publishers(connect_to_store, spawn, key_names):
    topic = await (await connect_to_store(lease_ms=PATIENT)).topic("t")
    subscriber = await spawn(stages.subscribe_and_idle)
    await publish_at_once(topic, ["leased" * 1000, "queued" * 1000])
    blocked = await waiting(topic, topic.publish("blocked"))
    subscriber.kill()
    await subscriber.wait()
    await asyncio.sleep(stages.LEASE_MS / 1000)
    await topic.publish("a lease later", timeout_ms=0)
    await blocked
    assert key_names() == ALWAYS_THERE


async def test_a_waiting_publisher_notices_the_death_by_itself(connect_to_store, spawn):
    """Its own next tick is after 200 seconds."""
    topic = await (await connect_to_store(lease_ms=PATIENT)).topic("t")
    subscriber = await spawn(stages.subscribe_and_idle)
    await publish_at_once(topic, [1, 2])
    blocked = await waiting(topic, topic.publish("blocked"))
    subscriber.kill()
    assert await asyncio.wait_for(blocked, 30) is None


async def test_a_client_that_was_taken_for_dead_hears_what_it_lost(
    connect_to_store, store, aioflow_container
):
    topic = await (await connect_to_store(lease_ms=200)).topic("t")

    async def publish_meanwhile():
        async with aioflow.connect(store.url, container=aioflow_container) as other:
            time.sleep(0.3)
            await (await other.topic("t")).publish(1)

    async with topic.subscribe() as unnamed, topic.subscribe(name="n") as named:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, publish_meanwhile()).result()  # this loop stands still
        for lost in (unnamed, unnamed, unnamed.dead_letters):
            with pytest.raises(BackendError, match="lease expired"):
                await lost.dequeue()
        assert await named == 1


async def test_a_dead_clients_waiting_lease_costs_no_attempt(server, backend):
    topic = await backend.topic("t")
    async with topic.subscribe(name="n", max_attempts=2) as survivor:
        async with Proxy(server) as proxy:
            block = aioflow.connect(proxy.url, lease_ms=300)
            doomed = (await (await block.__aenter__()).topic("t")).subscribe(
                name="n", max_attempts=2
            )
            await doomed.__aenter__()
            await topic.publish(1)
            await doomed.lease().__aenter__()
            leases = [await waiting(doomed, doomed.lease().__aenter__()) for _ in range(8)]
        await until(survivor, leased=0, waiting_readers=0)
        assert await survivor.dequeue(timeout_ms=0) == 1
    await block.__aexit__(None, None, None)
    await asyncio.gather(*leases, return_exceptions=True)


async def test_a_subscription_begins_with_its_one_block(connect_to_store):
    topic = await (await connect_to_store()).topic("t")
    subscription = topic.subscribe(1)
    await topic.publish(0)
    for call in (subscription.dequeue(), subscription.statistics(), aioflow.select(subscription)):
        with pytest.raises(RuntimeError, match="has not begun"):
            await call
    for call in (aioflow.pipe(subscription, str), subscription.close(error=KeyError())):
        with pytest.raises(RuntimeError, match="has not begun"):
            await call
    async with subscription:
        async with topic.writer():
            await topic.publish(1)
        assert [value async for value in subscription] == [1]
    with pytest.raises(RuntimeError, match="for one block"):
        await subscription.__aenter__()


@pytest.mark.parametrize("turn", range(0, 24, 3))
async def test_a_cancelled_block_leaves_no_subscription(connect_to_store, key_names, turn):
    topic = await (await connect_to_store()).topic("t")

    async def subscribe():
        async with topic.subscribe(1):
            await asyncio.Event().wait()

    task = asyncio.create_task(subscribe())
    await turns(turn)
    await cancel(task)
    for value in range(3):
        await topic.publish(value, timeout_ms=0)
    assert key_names() == ALWAYS_THERE


# What it stores


@pytest.mark.parametrize("size", [100, 2000], ids=["inline", "in blobs"])
@pytest.mark.mostly_slow(quick_one_in=4)
async def test_storage_follows_the_longest_backlog(
    store, connect_to_store, aioflow_container, key_names, size
):
    backend, growth = await connect_to_store(lease_ms=PATIENT), {}

    async def bytes_used():
        for _ in range(2):  # the last reply is kept too
            await topic.statistics()
        return store.bytes_used(f"*{aioflow_container}/{count}}}*")

    for count in (10, 1000):
        topic = await backend.topic(str(count))
        async with contextlib.AsyncExitStack() as stack:
            subscriptions = await subscribe_many(stack, topic, count)
            sizes = []
            for _ in range(3):  # each takes in its backlog bit by bit
                await publish_at_once(topic, [bytes(size)] * 8)
                await asyncio.gather(*(each.size() for each in subscriptions))
                sizes.append(await bytes_used())
            growth[count] = sizes[2] - sizes[0]
            if count * size < 10**6:
                await asyncio.gather(*(each.dequeue_many(24) for each in subscriptions))
                await topic.statistics()
                assert key_names() <= ALWAYS_THERE | OF_SUBSCRIPTIONS
        await until_nothing_is_left(key_names)
    assert 16 * size < growth[10] and growth[1000] < 2 * growth[10]


@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
async def test_an_absent_dropping_subscription_keeps_only_its_capacity(
    store, connect_to_store, aioflow_container, overflow
):
    topic = await (await connect_to_store()).topic("t")
    async with topic.subscribe(3, overflow, name="absent"):
        pass
    await publish_at_once(topic, [bytes(2000)] * 100)
    assert len(store.keys(f"*{aioflow_container}*:blob:*")) == 3


async def test_a_value_from_a_pipeline_keeps_no_other_alive(
    store, connect_to_store, aioflow_container
):
    topic = await (await connect_to_store()).topic("t")
    async with topic.subscribe(10, "drop_newest") as subscription:
        await aioflow.Pipeline([1, 2, bytes(10_000)] * 50).run(topic)
        assert await subscription.dequeue_many(3) == [1, 2, bytes(10_000)]
        assert await subscription.size() == 7
        assert store.bytes_used(f"*{aioflow_container}*:blob:*") < 3 * 10_000


async def test_unsubscribe_frees_all_that_it_held(connect_to_store, key_names):
    topic = await (await connect_to_store(lease_ms=PATIENT)).topic("t")
    retrying = topic.subscribe(name="n", max_attempts=2, retry_after_ms=10**9)
    async with retrying, topic.subscribe(name="m", max_attempts=1) as dying:
        await aioflow.Pipeline([bytes(2000)] * 10 + [1] * 3000 + [bytes(2000)]).run(topic)
        for subscription in (retrying, dying):
            with contextlib.suppress(KeyError):
                async with subscription.lease(1200):
                    raise KeyError
        async with retrying.lease(5), dying.dead_letters.lease(5):
            for name in "nm":
                await topic.unsubscribe(name)
    await until_nothing_is_left(key_names)


@pytest.mark.slow
async def test_freeing_a_long_backlog_holds_nobody_up(connect_to_store, key_names):
    topic = await (await connect_to_store(lease_ms=PATIENT)).topic("t")
    async with topic.subscribe():
        await aioflow.Pipeline(range(30_000)).run(topic)
    async with topic.subscribe() as other:
        await topic.publish("new", timeout_ms=0)
        assert await other.size() == 1 and await other == "new"
    assert b"edges" in key_names()
    await until_nothing_is_left(key_names)


async def test_many_ended_backlogs_are_freed_in_one_pass(connect_to_store, key_names):
    """One after another, they would take minutes."""
    topic = await (await connect_to_store(lease_ms=PATIENT)).topic("t")
    async with topic.subscribe() as staying:
        async with contextlib.AsyncExitStack() as stack:
            for part in range(4):
                subscriptions = await subscribe_many(stack, topic, 150)
                await aioflow.Pipeline(range(2500 * part, 2500 * part + 2500)).run(topic)
                await subscriptions[0].dequeue_many(7)
        assert await staying.dequeue_many(10_000) == list(range(10_000))
    await until_nothing_is_left(key_names)


async def test_large_reads_of_many_subscriptions_do_not_share_a_tick(server, backend):
    topic = await backend.topic("t", "int64", ())
    async with contextlib.AsyncExitStack() as stack:
        subscriptions = await subscribe_many(stack, topic, 8)
        await aioflow.Pipeline(range(1000)).run(topic)
        before = server.scripts_run()
        await asyncio.gather(*(each.dequeue_many(1000) for each in subscriptions))
        assert server.scripts_run() - before >= 8
        with pytest.raises(aioflow.ResourceExhaustedError):
            await subscriptions[0].dequeue_many(100_001)


# More than fit in one slice of a tick


async def test_one_publish_and_one_close_reach_many_waiting_readers(connect_to_store):
    reading, writing = [await (await connect_to_store(lease_ms=PATIENT)).topic("t") for _ in "rw"]

    async def read(subscription):
        return [value async for value in subscription]

    async with contextlib.AsyncExitStack() as stack:
        subscriptions = await subscribe_many(stack, reading, 1100, 1)
        readers = asyncio.gather(*map(read, subscriptions))
        await until(subscriptions[-1], waiting_readers=1)
        await publish_at_once(writing, [1, 2])
        await writing.close()
        assert await asyncio.wait_for(readers, 60) == [[1, 2]] * 1100


async def test_many_dropping_subscriptions_keep_up_and_time_nobody_out(connect_to_store):
    topic = await (await connect_to_store(lease_ms=PATIENT)).topic("t")
    async with contextlib.AsyncExitStack() as stack:
        subscriptions = await subscribe_many(stack, topic, 1100, 2, "drop_oldest")
        await asyncio.gather(*(topic.publish(n, timeout_ms=0) for n in range(40)))
        counts = await topic.statistics()
        assert (counts.size, counts.dropped) == (2, 38 * 1100)
        assert await subscriptions[-1].dequeue_many(2) == [38, 39]
        async with topic.subscribe(1):
            await topic.publish(40)
            with pytest.raises(DeadlineExceededError):
                await topic.publish(41, timeout_ms=0)


async def test_a_stored_topic_opens_whole(own_store):
    test_stored_options.load(own_store, "topics")
    large = "x" * 2000
    async with aioflow.connect(own_store.url, container="app/topics", lease_ms=300) as backend:
        topic = await backend.open("events")
        await until(topic, waiting_writers=0, total_in=6)  # its client is dead
        await topic.close()
        audit = topic.subscribe(5, name="audit", max_attempts=2, retry_after_ms=[0, 1e14])
        gaps = topic.subscribe(2, "drop_newest", name="gaps")
        async with audit, gaps, topic.subscribe(name="later", retry_after_ms=300) as later:
            assert await audit.dequeue_many(5) == ["held", large, 3, 4, 5]
            assert await drain(audit.dead_letters) == [("dead", 2, "KeyError: 'stored'")]
            assert [value async for value in gaps] == ["held", 3]
            assert [value async for value in later] == ["dead", "held", large, 3, 4, 5]
        await topic.statistics()
    assert own_store.keys("*:log") == own_store.keys("*blob*") == []
