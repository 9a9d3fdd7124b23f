"""Reads that settle for less, on every back end."""

import pytest
from helpers import cancel, drain, now, waiting

import aioflow

pytestmark = pytest.mark.real_loops


async def test_linger(both):
    q, other = await both("fifo_queue", "q")
    reader = await waiting(q, other.dequeue_up_to(5, linger_ms=100))
    began = now()
    await q.enqueue_many([1, 2])
    assert await reader == [1, 2] and now() - began > 0.09
    await q.enqueue(3)
    assert await other.dequeue_up_to(5, linger_ms=1e9, timeout_ms=10) == [3]
    b, other = await both("barrier", "b", [int], [()])
    await b.insert(0, "k", 1)
    assert (await anext(other.batches(5, linger_ms=5))).keys == ["k"]


async def test_a_full_batch_or_a_close_ends_the_lingering(both):
    q, other = await both("fifo_queue", "q")
    full = await waiting(q, other.dequeue_up_to(2, linger_ms=1e9))
    short = await waiting(q, other.dequeue_up_to(2, linger_ms=1e9))
    await q.enqueue_many([1, 2, 3])
    assert await full == [1, 2]
    await q.close()
    assert await short == [3]


async def test_a_lingering_read_that_leaves_or_has_no_row_takes_nothing(both):
    q, other = await both("fifo_queue", "q")
    with pytest.raises(aioflow.DeadlineExceededError):
        await q.dequeue_up_to(2, linger_ms=1, timeout_ms=10)
    await q.enqueue(1)
    reader = await waiting(q, other.dequeue_up_to(2, linger_ms=1e9))
    await cancel(reader)
    assert await drain(other) == [1]
