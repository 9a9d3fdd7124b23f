"""A million requests, a tenth of them abandoned, through most of what aioflow has.

    batcher -> barrier -> pipeline -> queue -> thread -> two queues -> select -> map

The pipeline is cancelled and restarted all along, and the thread's reads and `select` time out.
It fails unless every part is accounted for and memory stays flat.
"""

import asyncio
import contextlib
import gc
import random
import sys

import numpy as np

import aioflow

from .harness import header, row

REQUESTS, CLIENTS, TTL_MS = 1_000_000, 200, 500


async def soak():
    rng = random.Random(0)
    # Per request: times that each part went in, and times that it came out or was reported.
    given, ended = np.zeros((2, 3, REQUESTS), "int8")
    outcomes = dict.fromkeys(("answered", "abandoned", "unjoined", "unread", "restarts"), 0)

    def unjoined(expired):
        outcomes["unjoined"] += 1
        ended[list(expired.parts), expired.key] += 1

    def unread(expired):
        outcomes["unread"] += 1
        ended[2, expired.key] += 1

    async def double(batch):
        return batch * 2

    join = aioflow.Barrier(
        ["int64"] * 2, [(), ()], capacity=8192, ttl_ms=TTL_MS, on_expire=unjoined
    )
    replies = aioflow.StagingMap(ttl_ms=TTL_MS, on_expire=unread)

    batcher = aioflow.Batcher(
        double, max_batch_size=32, linger_ms=1, batch_timeout_ms=60_000, dtypes="int64", shapes=()
    )
    sums = aioflow.FIFOQueue(4, thread_safe=True)
    lanes = [aioflow.FIFOQueue(64, thread_safe=True) for _ in range(2)]

    def add_up(batch):
        _, keys, (numbers, doubles) = batch
        return list(zip(keys, (numbers + doubles).tolist(), strict=True))

    async def pump():
        pipeline = aioflow.Pipeline(join.batches(64, linger_ms=0)).map(add_up, workers=2)
        async with sums.writer():
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(rng.uniform(0.02, 0.1)):
                        return await pipeline.run(sums)
                outcomes["restarts"] += 1

    def deal():
        with lanes[0].blocking.writer(), lanes[1].blocking.writer():
            while True:
                try:
                    pairs = sums.blocking.dequeue(timeout_ms=1)
                except aioflow.DeadlineExceededError:
                    continue
                except aioflow.OutOfRangeError:
                    return
                for key, total in pairs:
                    lanes[key % 2].blocking.enqueue((key, total))

    async def reply():
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                with contextlib.suppress(aioflow.DeadlineExceededError):
                    _, (key, total) = await aioflow.select(*lanes, timeout_ms=1)
                    ended[:2, key] += 1
                    await replies.stage(key, total)
                    given[2, key] += 1

    async def request(number, leave_at=None):
        def step(stage):
            if stage == leave_at:
                asyncio.current_task().cancel()  # it arrives at the next wait

        await join.insert(0, number, number)
        given[0, number] += 1
        step(0)
        await join.insert(1, number, await batcher.submit(number))
        given[1, number] += 1
        step(1)
        assert await replies.unstage(number) == 3 * number
        ended[2, number] += 1

    async def client(numbers):
        for number in numbers:
            if number % 10:
                await request(number)
                outcomes["answered"] += 1
            else:
                await asyncio.wait([asyncio.create_task(request(number, rng.randrange(2)))])
                outcomes["abandoned"] += 1

    header("Requests", "Allocated blocks", *outcomes)
    stages, blocks = asyncio.gather(pump(), asyncio.to_thread(deal), reply()), []
    async with batcher:
        for first in range(0, REQUESTS, REQUESTS // 10):
            numbers = iter(range(first, first + REQUESTS // 10))
            await asyncio.gather(*(client(numbers) for _ in range(CLIENTS)))
            await asyncio.sleep(2 * TTL_MS / 1000)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
            row(*(f"{n:,}" for n in (first + REQUESTS // 10, blocks[-1], *outcomes.values())))
    await join.close()
    await stages
    wrong = np.count_nonzero(given != ended)
    print(f"\n{given.sum():,} parts went in; {wrong} did not come out or expire exactly once")
    assert not wrong and given[0].all() and given.max() == 1
    assert blocks[-1] < 1.05 * blocks[1], "memory grew"


def main(args):
    asyncio.run(soak())
