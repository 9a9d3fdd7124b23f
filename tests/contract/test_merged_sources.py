"""What a run does to the queues of a `merge`, on every back end."""

import asyncio

import pytest
from helpers import drain, until

from aioflow import DeadlineExceededError, FIFOQueue, OutOfRangeError, Pipeline, merge, pipe

pytestmark = pytest.mark.real_loops


async def test_a_merge_lends(both):
    (a, _), (b, _), sink = await both("fifo_queue", "a"), await both("fifo_queue", "b"), FIFOQueue()
    await a.enqueue_many(range(50))
    await b.enqueue_many(range(50, 100))

    async def work(pair):
        return 1 // (pair[1] - 60) * 0 + pair[1]

    with pytest.raises(ZeroDivisionError):
        await Pipeline(merge(a, b)).map(work, workers=4).run(sink)
    assert sorted(await drain(sink) + await drain(a) + await drain(b)) == list(range(100))


async def test_batches_go_across_them_and_one_remainder_is_cut(both):
    (a, _), (b, _), sink = await both("fifo_queue", "a"), await both("fifo_queue", "b"), FIFOQueue()
    for queue, count in ((a, 3), (b, 14)):
        await queue.enqueue_many(range(count))
        await queue.close()
    await Pipeline(merge(a, b)).batch(4, drop_remainder=True).run(sink)
    assert [len(batch) for batch in await drain(sink)] == [4] * 4
    assert await drain(a) == await drain(b) == []


async def test_a_source_that_was_joined_and_is_closed_later_ends_the_run(both):
    (a, far), (b, _) = await both("fifo_queue", "a"), await both("fifo_queue", "b")
    await a.enqueue(1)
    await b.close()
    run = asyncio.create_task(Pipeline(merge(a, b)).batch(4, drop_remainder=True).run())
    await until(a, leased=1, waiting_readers=1)
    await a.join()
    await far.close()
    assert (await run).steps[0].failed == 1


@pytest.mark.parametrize(("failing", "left"), [("counted", ["job"]), ("plain", [])])
async def test_pipe_follows_the_max_attempts_of_each_source(both, failing, left):
    counted, _ = await both("fifo_queue", "counted", max_attempts=2)
    plain, _ = await both("fifo_queue", "plain")
    q, may_fail = counted if failing == "counted" else plain, asyncio.Event()

    async def fail(item):
        await may_fail.wait()
        raise KeyError

    await q.enqueue("job")
    stage = asyncio.create_task(pipe(merge(counted, plain), fail))
    await until(q, leased=1)
    await q.close()
    with pytest.raises(DeadlineExceededError if left else OutOfRangeError):
        await q.dequeue(timeout_ms=0)
    may_fail.set()
    with pytest.raises(KeyError):
        await stage
    assert await drain(q) == left
