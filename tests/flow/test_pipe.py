import asyncio

import anyio
import pandas as pd
import pytest
from helpers import FrozenError, cancel, drain, start, turns

import aioflow
from aioflow import FIFOQueue, pipe

pytestmark = pytest.mark.virtual_time


async def same(item):
    return item


@pytest.mark.parametrize("ordered", [True, False])
async def test_one_slow_item_in_a_thousand(ordered):
    sink, read, held = FIFOQueue(), 0, []

    def source():
        nonlocal read
        for read in range(1, 1001):
            held.append(read - sink.statistics_nowait().total_in)
            yield read

    async def work(item):
        await asyncio.sleep(1000 if item == 5 else 0.01)
        return item

    await pipe(source(), work, sink, workers=4, ordered=ordered)
    results = [item async for item in sink]
    assert max(held) == 8
    assert sorted(results) == list(range(1, 1001))
    assert results.index(5) == (4 if ordered else 999)


async def test_worker_error_wakes_both_neighbours_down_a_chain():
    source, middle, sink, boom = FIFOQueue(1), FIFOQueue(1), FIFOQueue(), KeyError("boom")

    def work(item):
        if item == 5:
            raise boom
        return item

    producer, failing, next_stage = await asyncio.gather(
        source.enqueue_many(range(1000)),
        pipe(source, work, middle, ordered=True),
        pipe(middle, same, sink),
        return_exceptions=True,
    )
    assert failing is boom
    assert producer.__cause__ is boom and next_stage.__cause__ is boom
    with pytest.raises(aioflow.BrokenError) as caught:
        await drain(sink)
    assert caught.value.__cause__ is boom


async def test_source_error_comes_after_the_items_already_read():
    async def source():
        yield 1
        yield 2
        raise KeyError

    sink = FIFOQueue()
    with pytest.raises(KeyError):
        await pipe(source(), str, sink, workers=2, ordered=True)
    assert await sink.dequeue_many(2) == ["1", "2"]


async def test_consumer_that_leaves_stops_the_producer_behind_batches():
    source, sink = FIFOQueue(), FIFOQueue(1)
    await source.enqueue_many(range(100))
    stage = await start(pipe(source.batches(2), same, sink))
    await sink.close(cancel_pending_enqueues=True)
    with pytest.raises(aioflow.EnqueueCancelledError):
        await stage
    with pytest.raises(aioflow.BrokenError):
        await source.enqueue(1)


@pytest.mark.parametrize("by_scope", [False, True])
@pytest.mark.parametrize("gap", range(1, 12))
async def test_cancellation_at_any_turn_breaks_both_ends_and_leaves_no_task(gap, by_scope):
    source, sink, scope = FIFOQueue(), FIFOQueue(1), anyio.CancelScope()
    await source.enqueue_many(range(20))

    async def run():
        with scope:
            await pipe(source, same, sink, workers=2)

    stage = asyncio.create_task(run())
    await turns(gap)
    (scope if by_scope else stage).cancel()
    await asyncio.wait([stage])
    assert stage.cancelled() != by_scope and len(asyncio.all_tasks()) == 1
    for end in (source, sink):
        with pytest.raises(aioflow.BrokenError, match="CancelledError"):
            await end.enqueue(0)
    stats = await source.statistics(), await sink.statistics()
    assert stats[0].total_out - stats[1].total_in <= 4


async def test_shared_and_unflagged_ends_stay_open(aioflow_container):
    shared = FIFOQueue(shared_name="q", container=aioflow_container)
    source, sink = FIFOQueue(), FIFOQueue()
    await pipe([1], same, shared)
    await cancel(await start(pipe(shared, same, sink, close_sink=False)))
    await cancel(await start(pipe(source, same, shared, close_source=False)))
    assert [await q.is_closed() for q in (shared, source, sink)] == [False] * 3
    assert await sink == 1


async def test_bad_arguments_close_nothing():
    sink = FIFOQueue()
    for call in (pipe([], same, sink, workers=0), pipe(1, same, sink), pipe([], 1, sink)):
        with pytest.raises(aioflow.InvalidArgumentError):
            await call
    assert not await sink.is_closed()


async def test_whatever_is_awaitable_is_awaited():
    loop, sink = asyncio.get_running_loop(), FIFOQueue()

    def later(item):
        future = loop.create_future()
        loop.call_soon_threadsafe(future.set_result, item * 2)
        return future

    await pipe([1, 2], later, sink)
    assert await drain(sink) == [2, 4]


async def test_what_would_never_run_or_is_not_rows_is_refused():
    async def several(item):
        yield item

    for fn in (several, lambda item: several(item)):
        with pytest.raises(aioflow.InvalidArgumentError, match="return one result"):
            await pipe([1], fn)
    with pytest.raises(aioflow.InvalidArgumentError, match="columns"):
        await pipe(pd.DataFrame({"a": [1]}), same)


@pytest.mark.parametrize("error", [FrozenError(1), SystemExit(3), StopAsyncIteration()], ids=repr)
async def test_what_a_sink_raises_comes_out_as_itself(error):
    class Sink:
        async def enqueue(self, value):
            raise error

    with pytest.raises(type(error)) as caught:
        await pipe([1], same, Sink())
    assert caught.value is error


@pytest.mark.parametrize("item_first", [False, True])
async def test_idle_pipe_ends_with_its_broken_sink_and_takes_no_more(item_first):
    source, sink = FIFOQueue(), FIFOQueue()
    stage = await start(pipe(source, same, sink, close_source=False))
    steps = [lambda: sink.close_nowait(error=KeyError()), lambda: source.enqueue_nowait("next")]
    for step in steps[:: -1 if item_first else 1]:
        step()
    with pytest.raises(aioflow.BrokenError, match="KeyError"):
        await stage
    assert await drain(source) == ["next"]


@pytest.mark.parametrize("how", [{}, {"cancel_pending_enqueues": True}, {"error": KeyError()}])
async def test_busy_pipe_ends_with_its_closed_sink_and_cancels_its_calls(how):
    sink, cancelled = FIFOQueue(), []

    async def work(item):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(item)

    stage = await start(pipe(range(9), work, sink, workers=2))
    await sink.close(**how)
    await asyncio.wait([stage])
    assert type(stage.exception()) is (
        aioflow.BrokenError if "error" in how else aioflow.ClosedError
    )
    assert sorted(cancelled) == [0, 1] and len(asyncio.all_tasks()) == 1


async def test_idle_pipe_whose_source_ends_does_not_mind_a_plainly_closed_sink():
    source, sink = FIFOQueue(), FIFOQueue()
    stage = await start(pipe(source, same, sink))
    await sink.close()
    await turns(5)
    await source.close()
    assert await stage is None
