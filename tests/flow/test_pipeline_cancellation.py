"""Wherever a run is cancelled, source plus sink hold every element exactly once."""

import asyncio

import pytest
from helpers import drain

import aioflow
from aioflow import FIFOQueue, Pipeline
from aioflow.testing import explore_cancellation


async def uneven(item):
    await asyncio.sleep(item % 3)
    return [item]


async def joined(lists):
    return [item for each in lists for item in each]


RUNS = {
    "ordered": lambda source, sink: Pipeline(source).map(uneven, workers=3).run(sink),
    "everything": lambda source, sink: (
        Pipeline(source)
        .map(uneven, workers=3, ordered=False)
        .shuffle(3, seed=0)
        .batch(2)
        .map(joined)
        .run(sink)
    ),
    "pipe": lambda source, sink: aioflow.pipe(
        source, uneven, sink, workers=2, ordered=True, close_sink=False, close_source=False
    ),
}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("thread_safe", [False, True])
def test_from_a_queue_to_a_queue(kind, thread_safe):
    async def scenario(interrupt):
        source, sink, written = FIFOQueue(thread_safe=thread_safe), FIFOQueue(1), []
        await source.enqueue_many(range(9))
        await source.close()

        async def consume():
            async for items in sink:
                written.extend(items)
                await asyncio.sleep(0.7)

        consumer = asyncio.create_task(consume())
        task = await interrupt(RUNS[kind](source, sink))
        assert task.cancelled() or task.exception() is None
        await sink.close()
        await consumer
        left = await drain(source)
        assert left == sorted(left) and sorted(written + left) == list(range(9))
        assert kind == "everything" or written + left == list(range(9))
        assert len(asyncio.all_tasks()) == 1

    assert explore_cancellation(scenario) > 10


def test_when_the_loop_shuts_down_under_a_run():
    source = FIFOQueue(max_attempts=1)

    async def main():
        await source.enqueue_many([1, 2])
        run = asyncio.create_task(Pipeline(source).map(uneven, workers=2, on_error="skip").run())
        await asyncio.sleep(0.5)
        return run

    assert aioflow.testing.run(main()).cancelled()
    assert [source.dequeue_nowait() for _ in range(2)] == [1, 2]
