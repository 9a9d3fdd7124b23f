"""A million requests through a batcher, a barrier and a map, a tenth of them abandoned.

It fails unless every part is accounted for and memory stays flat.
"""

import asyncio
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
    outcomes = dict.fromkeys(("answered", "abandoned", "unjoined", "unread"), 0)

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

    async def reply():
        async for _, keys, (numbers, doubles) in join.batches(64, linger_ms=0):
            np.add.at(ended[:2].T, keys, 1)
            for key, total in zip(keys, (numbers + doubles).tolist(), strict=True):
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
    replier, blocks = asyncio.create_task(reply()), []
    async with aioflow.Batcher(double, max_batch_size=32, dtypes="int64", shapes=()) as batcher:
        for first in range(0, REQUESTS, REQUESTS // 10):
            numbers = iter(range(first, first + REQUESTS // 10))
            await asyncio.gather(*(client(numbers) for _ in range(CLIENTS)))
            await asyncio.sleep(2 * TTL_MS / 1000)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
            row(*(f"{n:,}" for n in (first + REQUESTS // 10, blocks[-1], *outcomes.values())))
    await join.close()
    await replier
    wrong = np.count_nonzero(given != ended)
    print(f"\n{given.sum():,} parts went in; {wrong} did not come out or expire exactly once")
    assert not wrong and given[0].all() and given.max() == 1
    assert blocks[-1] < 1.05 * blocks[1], "memory grew"


def main(args):
    asyncio.run(soak())
