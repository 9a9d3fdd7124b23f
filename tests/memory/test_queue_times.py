"""What the queue options do in one process alone: exact times, no loop, threads and memory."""

import asyncio
import contextlib
import gc
import itertools
import math
import time
import weakref

import anyio
import numpy as np
import pytest
from helpers import drain, now, start, tracing_memory

import aioflow
from aioflow import FIFOQueue, WouldBlockError

pytestmark = pytest.mark.virtual_time
QUEUES = {
    "objects": FIFOQueue,
    "rows": lambda: FIFOQueue(None, "int64", ()),
    "padding": lambda: aioflow.PaddingFIFOQueue(None, "int64", ()),
    "priority": aioflow.PriorityQueue,
    "shuffle": lambda: aioflow.RandomShuffleQueue(None, "int64", ()),
}


@pytest.mark.parametrize("kind", QUEUES)
async def test_every_queue_delays_to_the_moment(kind):
    q, began = QUEUES[kind](), now()
    await q.enqueue(1, delay_ms=3000)
    await q.enqueue_many([2, 2], delay_ms=2000)
    q.enqueue_nowait(3, delay_ms=1000)
    await q.close()
    assert [(value, now() - began) async for value in q] == [(3, 1), (2, 2), (2, 2), (1, 3)]


async def test_a_shuffle_queue_mixes_delayed_elements_in():
    q = aioflow.RandomShuffleQueue(seed=0)
    await q.enqueue_many(range(20), delay_ms=1)
    read = await drain(q)
    assert read != sorted(read) == list(range(20))


@pytest.mark.parametrize("options", [{}, {"ttl_ms": 1e9}])
async def test_a_delayed_array_is_a_copy(options):
    q, block = FIFOQueue(None, "int64", (16,), **options), np.zeros((2, 16), "int64")
    await q.enqueue(block[0], delay_ms=1)
    await q.enqueue_many(block, delay_ms=1)
    block += 1
    assert not (await q.dequeue_many(3)).any()


async def test_pauses_are_exact():
    q, times = FIFOQueue(retry_after_ms=[1000, 0, 4000]), []
    await q.enqueue(1)
    for _ in range(5):
        with pytest.raises(KeyError):
            async with q.lease():
                times.append(now())
                raise KeyError
    assert np.diff(times).tolist() == [1, 0, 4, 4]


async def test_a_batch_reader_loses_the_rows_that_expire():
    q = FIFOQueue(ttl_ms=3000)
    reader = await start(q.dequeue_many(3))
    for n in range(4):
        await q.enqueue(n)
        await asyncio.sleep(2)
    await q.enqueue_many([4, 5])
    assert await reader == [3, 4, 5]


async def test_another_cancellation_wins_over_the_hold_limit():
    q = FIFOQueue()
    await q.enqueue(1)

    async def hold():
        async with q.lease(max_hold_ms=1000):
            await asyncio.Event().wait()

    holder = await start(hold())
    asyncio.get_running_loop().call_later(1, holder.cancel)
    await asyncio.wait([holder])
    assert holder.cancelled() and await drain(q) == [1]


@pytest.mark.parametrize("thread_safe", [False, True])
def test_time_passes_with_no_loop(thread_safe):
    q = FIFOQueue(ttl_ms=500, thread_safe=thread_safe)
    q.enqueue_nowait("stale")
    q.enqueue_nowait("later", delay_ms=500)
    time.sleep(0.55)
    assert q.dequeue_nowait() == "later"
    with pytest.raises(WouldBlockError):
        q.dequeue_nowait()


def test_a_delay_that_began_outside_the_loop_wakes_its_reader():
    q = FIFOQueue()
    with asyncio.Runner() as runner:
        reader = runner.get_loop().create_task(q.dequeue(timeout_ms=10_000))
        runner.run(asyncio.sleep(0.01))
        q.enqueue_nowait(1, delay_ms=10)
        assert runner.get_loop().run_until_complete(reader) == 1


async def test_what_has_expired_is_freed():
    class Job:
        pass

    q, urgent, stale = aioflow.PriorityQueue(ttl_ms=2000), (0, Job()), (1, Job())
    reference = weakref.ref(stale[1])
    await q.enqueue(stale)
    await asyncio.sleep(1)
    await q.enqueue_many([urgent] * 5)
    del stale
    await asyncio.sleep(1.5)
    assert reference() is None and await q.size() == 5


@pytest.mark.parametrize("fate", ["read", "expired"])
async def test_forgotten_keys_free_their_memory(fate):
    q = FIFOQueue(unique_by=str, remember_ms=5000, ttl_ms=3000)
    with tracing_memory() as allocated:
        await q.enqueue_many(range(20_000))
        if fate == "read":
            await q.dequeue_many(20_000)
        await asyncio.sleep(6)
        gc.collect()
        left, peak = allocated()
    assert left < peak / 50


async def test_keys_that_are_kept_for_ever_need_no_timer():
    q = FIFOQueue(unique_by=str, remember_ms=math.inf)
    await q.enqueue(1)
    reference = weakref.ref(q._flow_storage)
    del q
    gc.collect()
    assert reference() is None


@pytest.mark.real_time
async def test_a_due_element_has_its_place_before_its_timer_has_rung():
    q = FIFOQueue()
    await q.enqueue("first", delay_ms=1)
    await q.enqueue("second")
    time.sleep(0.005)
    assert await q.dequeue() == "first"


async def test_a_read_between_the_parts_of_a_delayed_stream_keeps_the_order():
    q = FIFOQueue(3)
    await q.enqueue_many([0, 1])
    storage = q._flow_storage
    write = storage.delayed_many_op([2, 3, 4, 5], 1)
    assert await q._writing.run(write, None)  # another thread could now take a step
    assert [await q.dequeue(), await q.dequeue()] == [0, 1]
    write.withdraw()
    assert await drain(q) == [2]


def test_an_element_cannot_expire_between_a_reads_look_and_its_take(monkeypatch):
    for readings_in_time in range(6):
        q = FIFOQueue(ttl_ms=3_600_000, thread_safe=True)
        q.enqueue_nowait(1)
        start, readings = time.monotonic(), itertools.count()

        def clock(start=start, readings=readings, in_time=readings_in_time):
            return start + 7200 * (next(readings) >= in_time)

        monkeypatch.setattr(q._flow_storage.lock, "time", clock)
        with contextlib.suppress(WouldBlockError):
            assert q.dequeue_nowait() == 1
        counts = q.statistics_nowait()
        assert counts.total_out + counts.dropped == 1


@pytest.mark.real_time
async def test_an_element_that_expires_after_it_woke_a_reader_is_not_read():
    q = FIFOQueue(ttl_ms=200)
    reader = await start(q.dequeue())
    await q.enqueue("stale")
    time.sleep(0.21)
    await asyncio.sleep(0)
    await q.enqueue("fresh")
    assert await reader == "fresh"


@pytest.mark.real_time
@pytest.mark.parametrize("call", ["dequeue", "select", "enqueue", "enqueue_many"])
async def test_a_call_that_cannot_wait_sees_a_delay_that_is_over(call):
    q = FIFOQueue(1, overflow="drop_oldest")
    await q.enqueue("due", delay_ms=1)
    time.sleep(0.005)
    if call == "dequeue":
        assert await q.dequeue(timeout_ms=0) == "due"
    elif call == "select":
        assert await aioflow.select(q, timeout_ms=0) == (q, "due")
    else:
        await (q.enqueue("new") if call == "enqueue" else q.enqueue_many(["new"]))
        assert await drain(q) == ["new"]


async def test_an_element_that_was_read_is_not_kept_by_its_timer():
    q, element = FIFOQueue(ttl_ms=1000), {1}
    await q.enqueue_many([element, "another"])
    reference = weakref.ref(element)
    del element
    await q.dequeue()
    assert reference() is None


async def test_an_anyio_scope_that_runs_out_with_the_hold_limit_ends_normally():
    q = FIFOQueue()
    await q.enqueue(1)
    with anyio.CancelScope() as scope:
        async with q.lease(max_hold_ms=1000):
            try:
                await asyncio.Event().wait()
            finally:  # as a stored write does, while it waits for its verdict
                scope.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(1)
    assert scope.cancelled_caught and not asyncio.current_task().cancelling()
    assert await drain(q) == [1]
