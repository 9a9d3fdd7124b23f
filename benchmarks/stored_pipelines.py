"""Pipelines that read and write queues on Redis, against the same work written by hand."""

import asyncio
import contextlib
import shutil
import time

import numpy as np
from servers import Server

import aioflow

from .across_processes import SMALL, work
from .delaying_proxy import delayed
from .harness import compare

WORKERS = 32


async def same(item):
    return item


async def rate(job, url, count, typed=False):
    """Fill a queue and close it, and time the job that empties it."""
    async with aioflow.connect(url, container="pipelines") as backend:
        source = await backend.fifo_queue("source", None, *(("float32", (16,)) if typed else ()))
        sink = await backend.fifo_queue("sink")
        await source.enqueue_many(np.ones((count, 16), "float32") if typed else [SMALL] * count)
        await source.close()
        began = time.perf_counter()
        await job(source, sink)
        seconds = time.perf_counter() - began
        assert (await source.statistics()).total_out == count
        await backend.reset()
    return count / seconds


async def pipeline_batches(source, sink):
    await aioflow.Pipeline(source).batch(100).run()


async def plain_batches(source, sink):
    async for _ in source.batches(100):
        pass


async def pipeline_map(source, sink):
    await aioflow.Pipeline(source).map(same, workers=WORKERS).run(sink)


async def tasks_by_hand(source, sink):
    async def worker():
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                async with source.lease() as item:
                    await sink.enqueue(await same(item))

    await asyncio.gather(*(worker() for _ in range(WORKERS)))


def table(urls):
    for way, url in urls.items():
        for what, typed in (("small dicts", False), ("rows of 16 float32", True)):
            peer = "`q.batches(100)`", work(rate, plain_batches, url, 10_000, typed), 0.5
            ours = work(rate, pipeline_batches, url, 10_000, typed)
            yield f"`Pipeline(q).batch(100)` of {what}, {way}", ours, [peer]
        peer = f"{WORKERS} tasks that lease and enqueue", work(rate, tasks_by_hand, url, 4000), 0.8
        ours = work(rate, pipeline_map, url, 4000)
        yield f"`Pipeline(q).map(f, workers={WORKERS}).run(sink)`, {way}", ours, [peer]


def main(args):
    if not shutil.which("redis-server"):
        return print("Skipped: redis-server is not installed.")
    with Server() as server, delayed(server) as slow_url:
        compare(table({"directly": server.url, "1 ms away": slow_url}), args.only, args.rounds)
