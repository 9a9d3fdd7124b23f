"""Interrupt every waiting call, in every way, at every loop turn around the one that frees it.

A case is a generator: it yields the call, is resumed to free it, yields again, and is then sent
the call's result (or RAISED) to check that it happened once or not at all.
"""

import asyncio
import contextlib

import anyio
import pytest
from helpers import drain, start, turns

from aioflow import (
    Barrier,
    Batcher,
    BroadcastGroup,
    DeadlineExceededError,
    FIFOQueue,
    PaddingFIFOQueue,
    PriorityQueue,
    RandomShuffleQueue,
    StagingMap,
)
from aioflow.testing import assert_no_leaks, wait_until_idle

RAISED = object()
CASES = {}
QUEUES = {
    "objects": lambda capacity: FIFOQueue(capacity),
    "typed": lambda capacity: FIFOQueue(capacity, "int64", ()),
    "padding": lambda capacity: PaddingFIFOQueue(capacity, "int64", ()),
    "priority": lambda capacity: PriorityQueue(capacity),
    "shuffle": lambda capacity: RandomShuffleQueue(capacity, seed=1),
}


def case(function):
    CASES[function.__name__] = function


def queue_case(function):
    for name, make in QUEUES.items():
        CASES[f"{function.__name__}-{name}"] = lambda make=make: function(make)


def got(result):
    return [] if result is RAISED else list(result)


@queue_case
async def enqueue(make):
    q = make(1)
    await q.enqueue(0)
    yield lambda **limit: q.enqueue(1, **limit)
    behind = asyncio.create_task(q.enqueue(2))
    q.dequeue_nowait()
    result = yield
    assert await drain(q) == ([2] if result is RAISED else [1, 2])
    await behind


@queue_case
async def enqueue_many(make):
    q = make(3)
    await q.enqueue_many([0, 0])
    yield lambda **limit: q.enqueue_many([1, 2], **limit)
    q.dequeue_nowait()
    result = yield
    assert sorted(await drain(q)) == ([0] if result is RAISED else [0, 1, 2])


@queue_case
async def dequeue(make):
    q = make(None)
    yield q.dequeue
    behind = asyncio.create_task(q.dequeue())
    q.enqueue_nowait(7)
    result = yield
    if result is RAISED:
        assert behind.done(), "the turn was not passed on"
        assert behind.result() == 7
    else:
        assert result == 7
        assert not behind.done()
        q.enqueue_nowait(8)
        assert await behind == 8


def batch_read(read):
    async def scenario(make):
        q = make(None)
        await q.enqueue(1)
        yield lambda **limit: read(q, **limit)
        q.enqueue_nowait(2)
        result = yield
        assert sorted(got(result) + await drain(q)) == [1, 2]

    scenario.__name__ = read.__name__
    queue_case(scenario)


@batch_read
def dequeue_many(q, **limit):
    return q.dequeue_many(2, **limit)


@batch_read
def dequeue_up_to(q, **limit):
    return q.dequeue_up_to(2, **limit)


@batch_read
def lingering(q, **limit):
    return q.dequeue_up_to(2, linger_ms=float("inf"), **limit)


@queue_case
async def lease(make):
    q = make(None)

    async def work(**limit):
        async with q.lease(2, **limit) as batch:
            await turns(2)
            return batch

    yield work
    await q.enqueue_many([1, 2])
    result = yield
    assert sorted(got(result) + await drain(q)) == [1, 2]


@case
async def next_batch():
    q = FIFOQueue()
    batches = q.batches(2)
    yield (
        lambda timeout_ms=None: q.dequeue_up_to(2, timeout_ms=1e6) if timeout_ms else anext(batches)
    )
    await q.enqueue_many([1, 2])
    result = yield
    await q.close()
    assert got(result) + [row async for batch in batches for row in batch] == [1, 2]


def barrier_write(write):
    async def scenario():
        b = Barrier([object], capacity=1)
        await b.insert(0, "old", 0)
        yield lambda **limit: write(b, **limit)
        await b.take()
        result = yield
        assert [row.key for row in await drain(b)] == ([] if result is RAISED else ["new"])

    CASES[write.__name__] = scenario


@barrier_write
def insert(b, **limit):
    return b.insert(0, "new", 1, **limit)


@barrier_write
def insert_many(b, **limit):
    return b.insert_many(0, ["new"], [1], **limit)


def barrier_read(read):
    async def scenario():
        b = Barrier([object, object])
        await b.insert(0, "k", 1)
        yield lambda **limit: read(b, **limit)
        b.insert_nowait(1, "k", 2)
        result = yield
        assert got(result) + [row.key for row in await drain(b)] == ["k"]

    CASES[read.__name__] = scenario


@barrier_read
async def take(b, **limit):
    return [(await b.take(**limit)).key]


@barrier_read
async def take_many(b, **limit):
    return (await b.take_many(1, **limit)).keys


@barrier_read
async def take_lingering(b, **limit):
    return (await b.take_many(5, linger_ms=0, **limit)).keys


@case
async def stage():
    m = StagingMap(capacity=1)
    await m.stage("old", 0)
    yield lambda **limit: m.stage("new", 1, **limit)
    await m.unstage("old")
    result = yield
    assert await drain(m) == ([] if result is RAISED else [("new", 1)])


def map_read(read):
    async def scenario():
        m = StagingMap()
        yield lambda **limit: read(m, **limit)
        m.stage_nowait("k", 1)
        result = yield
        assert got(result) + await drain(m) == [("k", 1)]

    CASES[read.__name__] = scenario


@map_read
async def unstage(m, **limit):
    return [("k", await m.unstage("k", **limit))]


@map_read
async def unstage_no_key(m, **limit):
    return [await m.unstage_no_key(**limit)]


@map_read
async def peek(m, **limit):
    assert await m.peek("k", **limit) == 1
    return []


@case
async def send():
    g = BroadcastGroup(2)
    yield lambda **limit: g.send("first", 0, **limit)
    receiver = asyncio.create_task(g.recv(0))
    result = yield
    if result is RAISED:
        assert not receiver.done()
        await g.send("second", 0)
    assert await receiver == ("second" if result is RAISED else "first")


@case
async def recv():
    g = BroadcastGroup(3)
    yield lambda **limit: g.recv(0, **limit)
    others = asyncio.gather(g.send("value", 0), g.recv(0))
    result = yield
    assert (await g.recv(0) if result is RAISED else result) == "value"
    assert await others == ["value", "value"]


@case
async def submit():
    gate, seen = asyncio.Event(), []

    async def double(batch):
        await gate.wait()
        seen.extend(batch)
        return [2 * value for value in batch]

    async with Batcher(double, max_batch_size=2) as batcher:
        first = await start(batcher.submit(1))
        yield lambda **limit: batcher.submit(2, **limit)
        last = asyncio.create_task(batcher.submit(3))
        gate.set()
        result = yield
        assert (await first, await last) == (2, 6)
    assert seen == [1, 2, 3] or (seen == [1, 3] and result is RAISED)
    assert result in (4, RAISED)


async def by_task_cancel(call, monkeypatch):
    task = await start(call())
    return task, task.cancel


async def by_asyncio_timeout(call, monkeypatch):
    scope = asyncio.timeout(None)

    async def run():
        async with scope:
            return await call()

    task = await start(run())
    return task, lambda: task.done() or scope.reschedule(-1)


async def by_anyio_scope(call, monkeypatch):
    scope = anyio.CancelScope()

    async def run():
        with scope:
            return await call()
        raise TimeoutError

    return await start(run()), scope.cancel


async def by_timeout_ms(call, monkeypatch):
    """Catch the call's timer, so that it can fall due at a chosen turn."""
    loop, timers = asyncio.get_running_loop(), []

    def call_at(when, callback, *args):
        timers.append((asyncio.Handle(callback, args, loop), callback, args))
        return timers[-1][0]

    with monkeypatch.context() as patch:
        patch.setattr(loop, "call_at", call_at, raising=False)
        task = await start(call(timeout_ms=1e6))
    [(handle, callback, args)] = timers
    return task, lambda: handle.cancelled() or callback(*args)


COMES_OUT = {
    by_task_cancel: asyncio.CancelledError,
    by_asyncio_timeout: TimeoutError,
    by_anyio_scope: TimeoutError,
    by_timeout_ms: DeadlineExceededError,
}


@pytest.mark.parametrize("way", COMES_OUT)
@pytest.mark.parametrize("name", CASES)
async def test_interrupted_call_happens_once_or_not_at_all(name, way, monkeypatch):
    outcomes = set()
    for gap in range(-7, 8):  # the interruption comes first if negative; -1 and 0 share a turn
        with assert_no_leaks():
            scenario = CASES[name]()
            task, interrupt = await way(await anext(scenario), monkeypatch)
            assert not task.done()
            if gap < 0:
                interrupt()
                await turns(-gap - 1)
            await anext(scenario)
            if gap >= 0:
                await turns(gap)
                interrupt()
            await wait_until_idle()
            try:
                result = task.result()
            except BaseException as error:
                assert type(error) is COMES_OUT[way]
                result = RAISED
            outcomes.add(result is RAISED)
            with contextlib.suppress(StopAsyncIteration):
                await scenario.asend(result)
    # A lingering read at its deadline takes the row that it has.
    assert outcomes == ({False} if "lingering-" in name and way is by_timeout_ms else {True, False})
