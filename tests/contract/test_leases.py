"""Leases, on every back end."""

import asyncio
import itertools

import numpy as np
import pytest
from helpers import FrozenError, drain, ends, until, waiting

import aioflow

pytestmark = pytest.mark.real_loops


async def holding(x, n=None):
    """Return a task that holds a lease until it is cancelled."""
    entered = asyncio.Event()

    async def hold():
        async with x.lease(n):
            entered.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(hold())
    await entered.wait()
    return task


async def let_go(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_lease(both):
    q, other = await both("fifo_queue", "q", 3)
    await q.enqueue_many([1, 2, 3])
    with pytest.raises(KeyError):
        async with q.lease(2) as batch:
            with pytest.raises(aioflow.DeadlineExceededError):
                await other.enqueue(4, timeout_ms=0)
            raise KeyError
    await until(other, size=3)
    await q.close()
    async with other.lease(9) as again:
        reader = await waiting(q, q.dequeue())
    assert (batch, again) == ([1, 2], [1, 2, 3])
    assert await ends(reader)


@pytest.mark.parametrize("shape", [None, (), (40,)])
async def test_elements_go_back_to_their_old_places_in_any_order(here, shape):
    q = await here.fifo_queue("q", None, None if shape is None else "int64", shape)
    rows = [np.full(shape, n) if shape else n for n in range(7)]
    for order in itertools.permutations(range(3)):
        await q.enqueue_many(rows)
        holders = [await holding(q, n) for n in (None, 2, 1)]
        await let_go(holders[order[0]])
        again = await holding(q, 3)  # some that came back, and some that had yet to leave
        for holder in (holders[order[1]], again, holders[order[2]]):
            await let_go(holder)
        got = [await q, *await q.dequeue_many(5), await q]
        assert np.array_equal(got, rows)


async def test_an_error_does_not_wait_for_a_lease(both):
    q, other = await both("fifo_queue", "q")
    await q.enqueue(1)
    holder = await holding(q)
    readers = [await waiting(q, read) for read in (other.dequeue(), other.dequeue_up_to(2))]
    await q.close()
    await until(q, waiting_readers=2)
    await q.close(error=OSError("stop"))
    for call in (*readers, other.dequeue()):
        with pytest.raises(aioflow.BrokenError, match="stop"):
            await call
    await let_go(holder)
    assert await q == 1


@pytest.mark.parametrize("error", [FrozenError(1), StopAsyncIteration(), StopIteration()], ids=repr)
async def test_what_leaves_a_lease_or_a_connect_block_is_itself(
    url, aioflow_container, here, error
):
    try:
        async with aioflow.connect(url, container=aioflow_container) as backend:
            q = await backend.fifo_queue("q")
            await q.enqueue(1)
            async with q.lease():
                raise error
    except Exception as caught:
        assert caught is error
    assert await drain(await here.fifo_queue("q")) == [1]


async def test_a_lease_that_times_out_takes_nothing_and_one_serves_one_block(here):
    q = await here.fifo_queue("q")
    with pytest.raises(aioflow.DeadlineExceededError, match=r"lease\(2\)"):
        async with q.lease(2, timeout_ms=5):
            pass
    await q.enqueue_many([1, 2])
    lease = q.lease()
    async with lease:
        pass
    with pytest.raises(RuntimeError, match="one block"):
        async with lease:
            pass
    assert await drain(q) == [2]


async def test_a_lease_left_in_another_thread_is_not_stranded(here):
    q = await here.fifo_queue("q")
    await q.enqueue(1)
    lease = q.lease()
    await lease.__aenter__()
    reader = await waiting(q, q.dequeue())
    await asyncio.to_thread(asyncio.run, lease.__aexit__(KeyError, KeyError(), None))
    assert await reader == 1


def write_to(x, n):
    return x.enqueue(n) if hasattr(x, "enqueue") else x.insert(0, n, n)


@pytest.fixture(params=["queue", "typed queue", "barrier"])
async def has_room_for_one(request, here):
    if request.param == "barrier":
        return await here.barrier("x", ["int64"], [()], capacity=1)
    return await here.fifo_queue("x", 1, *(["int64", ()] if request.param != "queue" else []))


@pytest.mark.parametrize("n", [None, 3])
@pytest.mark.parametrize("lease_waits", [False, True])
async def test_a_lease_makes_no_room_for_a_writer(has_room_for_one, lease_waits, n):
    x = has_room_for_one

    async def write_two():
        await write_to(x, 1)
        await write_to(x, 2)

    holder = await waiting(x, holding(x, n)) if lease_waits else holding(x, n)
    writer = asyncio.create_task(write_two())
    await until(x, total_in=1, waiting_writers=1)
    holder = await holder
    state = await x.statistics()
    assert (state.size, state.leased, state.waiting_writers) == (0, 1, 1)
    await let_go(holder)
    async with x.lease(n, timeout_ms=5000):
        assert (await x.statistics()).total_in == 1
    await writer
    await until(x, size=1, leased=0, total_in=2)


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("left", ["queued", "leased", "retrying", "dead"])
async def test_a_reset_ends_a_join(here, url, left, thread_safe):
    thread_safe = thread_safe and url is None
    attempts = 1 if left == "dead" else 2
    q = await here.fifo_queue(
        "q", max_attempts=attempts, retry_after_ms=3_600_000, thread_safe=thread_safe
    )
    await q.enqueue(1)
    holders = [await holding(q)] if left == "leased" else []
    if left in ("retrying", "dead"):
        with pytest.raises(KeyError):
            async with q.lease():
                raise KeyError
        await until(q, leased=0)
    joined = q.dead_letters if left == "dead" else q
    join = asyncio.create_task(joined.join(timeout_ms=5000))
    with pytest.raises(aioflow.DeadlineExceededError):
        await joined.join(timeout_ms=1)
    await here.reset()
    assert await join is None
    assert await joined.join(timeout_ms=5000) is None
    for holder in holders:
        await let_go(holder)
