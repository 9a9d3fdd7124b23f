"""The Redis back end against redis-py's lists: on loopback, 1 ms away, and syncing each write."""

import asyncio
import contextlib
import multiprocessing
import pickle
import shutil
import statistics
import time
from functools import partial

import numpy as np
import redis.asyncio
from servers import Server

import aioflow

from .delaying_proxy import delayed
from .harness import compare

SMALL = {"id": 7, "text": "a small item"}
BLOCK = np.ones((256, 128), "float32")


@contextlib.asynccontextmanager
async def ours(url, batches, to="items", source="items"):
    async with aioflow.connect(url) as backend:
        if batches:
            queue = await backend.fifo_queue("rows", None, "float32", (128,))
            yield queue.enqueue_many, partial(queue.dequeue_many, 256)
        else:
            yield (await backend.fifo_queue(to)).enqueue, (await backend.fifo_queue(source)).dequeue


@contextlib.asynccontextmanager
async def lists(url, batches, to="items", source="items"):
    async with redis.asyncio.from_url(url) as client:

        async def put(item):
            await client.rpush(to, pickle.dumps(item, 5))

        async def get():
            return pickle.loads((await client.blpop(source))[1])

        yield put, get


async def round_trips(connect, url, tasks, each, batches=False):
    """Each task writes an item and reads one, again and again."""
    async with connect(url, batches) as (put, get):

        async def work(count):
            for _ in range(count):
                await put(BLOCK if batches else SMALL)
                await get()

        await asyncio.gather(*(work(2) for _ in range(tasks)))
        began = time.perf_counter()
        await asyncio.gather(*(work(each) for _ in range(tasks)))
        return tasks * each / (time.perf_counter() - began)


async def pipelined(url, each):
    async with redis.asyncio.from_url(url) as client:
        await client.ping()
        began = time.perf_counter()
        for _ in range(each):
            pipeline = client.pipeline(transaction=False)
            for _ in range(64):
                pipeline.rpush("list", pickle.dumps(SMALL, 5))
            await pipeline.execute()
            for _ in range(64):
                pipeline.blpop("list")
            for _, data in await pipeline.execute():
                pickle.loads(data)
        return 64 * each / (time.perf_counter() - began)


def respond(connect, url):
    async def serve():
        async with connect(url, False, to="replies", source="requests") as (put, get):
            while request := await get():
                await put(request)

    asyncio.run(serve())


async def request_and_reply(connect, url):
    """Another process answers a request every 2 ms. The rate is 1 over the median latency."""
    responder = multiprocessing.get_context("spawn").Process(target=respond, args=(connect, url))
    responder.start()
    latencies = []
    async with connect(url, False, to="requests", source="replies") as (put, get):
        for _ in range(300):
            began = time.perf_counter()
            await put(SMALL)
            await get()
            latencies.append(time.perf_counter() - began)
            await asyncio.sleep(0.002)
        await put(None)
    responder.join()
    return 1 / statistics.median(latencies)


def work(function, *args):
    return lambda: asyncio.run(function(*args))


def versus(url, title, floor, *shape, others=()):
    peer = "`RPUSH`/`BLPOP` with pickle", work(round_trips, lists, url, *shape), floor
    return title, work(round_trips, ours, url, *shape), [peer, *others]


def queue_rows(url):
    yield versus(url, "Small items, 1 task", 0.8, 1, 1000)
    pipelines = "the same, in pipelines of 64", work(pipelined, url, 60), None
    yield versus(url, "Small items, 64 tasks", 3, 64, 60, others=[pipelines])
    yield versus(url, "Batches of 256 x 128 float32", 0.9, 1, 400, True)


def requests(url, title, floor):
    two_lists = "two lists", work(request_and_reply, lists, url), floor
    return title, work(request_and_reply, ours, url), [two_lists]


def table(url, distant_url, durable_url):
    yield from queue_rows(url)
    yield requests(url, "Request and reply at low load", round(1 / 1.5, 3))
    yield versus(distant_url, "1 ms away: small items, 1 task", 0.85, 1, 200)
    yield versus(distant_url, "1 ms away: batches", 0.85, 1, 150, True)
    yield requests(distant_url, "1 ms away: request and reply", 0.85)
    yield versus(durable_url, "`appendfsync always`: small items, 1 task", None, 1, 300)
    yield versus(durable_url, "`appendfsync always`: small items, 64 tasks", None, 64, 30)
    yield versus(durable_url, "`appendfsync always`: batches", None, 1, 100, True)


def main(args):
    if not shutil.which("redis-server"):
        return print("Skipped: redis-server is not installed.")
    syncing = "--appendonly", "yes", "--appendfsync", "always"
    with Server() as server, delayed(server) as distant_url, Server(*syncing) as durable:
        compare(table(server.url, distant_url, durable.url), args.only, args.rounds)
