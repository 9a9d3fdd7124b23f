"""The Redis back end against redis-py's lists, and its broadcast against torch's gloo."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import shutil
import statistics
import tempfile
import time
from functools import partial

import numpy as np
import redis.asyncio
from servers import Server

import aioflow
from aioflow._stored import shared_memory

from .harness import compare, installed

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


def member(rank, size, reduces, url, rendezvous, together, pipe):
    """Take part in one round per order. Members read every page of what they get."""
    weights, host = np.ones((4 if reduces else 16) << 20, "float32"), shared_memory.host
    if installed("torch"):
        import torch
        import torch.distributed as distributed

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)

    async def one_round(me, step, way):
        if way == "gloo" and reduces:
            distributed.all_reduce(torch.from_numpy(weights))
        elif way == "gloo":
            distributed.broadcast(torch.from_numpy(weights), 0)
        elif reduces:
            return await me.all_reduce(weights, step)
        else:
            return await (me.recv(step) if rank else me.send(weights, step))
        return weights

    async def serve():
        async with aioflow.connect(url, lease_ms=600_000) as backend:
            group = await backend.broadcast_group(size, size)
            async with group.member(rank) as me:
                for step, way in enumerate(iter(pipe.recv, None)):
                    shared_memory.host = host if way == "memory" else lambda: None
                    together.wait()
                    began = time.perf_counter()
                    got = await one_round(me, step, way)
                    assert got[::1024].all()
                    ended = time.perf_counter()
                    await group.statistics()
                    together.wait()
                    del got
                    pipe.send((began, ended))

    asyncio.run(serve())


@contextlib.contextmanager
def members(url, size, reduces):
    context = multiprocessing.get_context("spawn")
    together, pipes = context.Barrier(size), [context.Pipe() for _ in range(size)]

    def rate(way):
        for pipe, _ in pipes:
            pipe.send(way)
        began, ended = zip(*(pipe.recv() for pipe, _ in pipes), strict=True)
        return 1 / (max(ended) - min(began))

    with tempfile.TemporaryDirectory() as folder:
        shared = size, reduces, url, f"{folder}/rendezvous", together
        processes = [
            context.Process(target=member, args=(n, *shared, end), daemon=True)
            for n, (_, end) in enumerate(pipes)
        ]
        for process in processes:
            process.start()
        for _, end in pipes:
            end.close()
        yield rate
        for (pipe, _), process in zip(pipes, processes, strict=True):
            pipe.send(None)
            process.join()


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


def table(url, durable_url):
    yield from queue_rows(url)
    two_lists = "two lists", work(request_and_reply, lists, url), round(1 / 1.5, 3)
    yield "Request and reply at low load", work(request_and_reply, ours, url), [two_lists]
    yield versus(durable_url, "`appendfsync always`: small items, 1 task", None, 1, 300)
    yield versus(durable_url, "`appendfsync always`: small items, 64 tasks", None, 64, 30)
    yield versus(durable_url, "`appendfsync always`: batches", None, 1, 100, True)
    with members(url, 4, reduces=False) as broadcast:
        gloo = installed("torch") and partial(broadcast, "gloo")
        for way, most in (("memory", 0.75), ("Redis alone", 4.5)):
            peers = [("torch's gloo", gloo, round(1 / most, 3))]
            yield f"Broadcast 64 MB to 3 processes, by {way}", partial(broadcast, way), peers
    with members(url, 3, reduces=True) as reduce:
        gloo = installed("torch") and partial(reduce, "gloo")
        for way, floor in (("memory", 0.7), ("Redis alone", None)):
            peers = [("torch's gloo", gloo, floor)]
            yield f"`all_reduce` of 16 MB on 3 processes, by {way}", partial(reduce, way), peers


def main(args):
    if not shutil.which("redis-server"):
        return print("Skipped: redis-server is not installed.")
    with Server() as server, Server("--appendonly", "yes", "--appendfsync", "always") as durable:
        compare(table(server.url, durable.url), args.only, args.rounds)
