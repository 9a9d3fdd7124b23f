"""A topic on Redis against Redis Streams with consumer groups, and what it stores."""

import asyncio
import contextlib
import multiprocessing
import pickle
import tempfile
import time
from functools import partial

import redis.asyncio
from servers import Server
from sqlite_files import SqliteFile

import aioflow

from .across_processes import SMALL
from .harness import compare, header, row

SUBSCRIBERS, PUBLISHERS = 8, 32
NAMES = [f"subscriber {number}" for number in range(SUBSCRIBERS)]


class Ours:
    def __init__(self, topic):
        self._topic = topic

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, url):
        async with aioflow.connect(url) as backend:
            yield cls(await backend.topic("events"))

    async def create(self, name):
        async with self._topic.subscribe(name=name):
            pass

    async def publish(self, value):
        await self._topic.publish(value)

    async def consume(self, name, total, at_once):
        async with self._topic.subscribe(name=name) as subscription:
            while total:
                if at_once == 1:
                    values = [await subscription.dequeue()]
                else:
                    values = await subscription.dequeue_up_to(at_once, linger_ms=0)
                total -= len(values)


class Streams:
    """It never trims its stream, which is in its favour."""

    def __init__(self, client):
        self._client = client

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, url):
        async with redis.asyncio.from_url(url) as client:
            yield cls(client)

    async def create(self, name):
        await self._client.xgroup_create("events", name, mkstream=True)

    async def publish(self, value):
        await self._client.xadd("events", {"value": pickle.dumps(value, 5)})

    async def consume(self, name, total, at_once):
        while total:
            reply = await self._client.xreadgroup(name, "one", {"events": ">"}, at_once, block=1000)
            for _, entries in reply:
                values = [pickle.loads(fields[b"value"]) for _, fields in entries]
                await self._client.xack("events", name, *(id_ for id_, _ in entries))
                total -= len(values)


def consume_in_a_process(kind, url, name, total, at_once, together):
    async def consume():
        async with kind.connect(url) as client:
            together.wait()
            await client.consume(name, total, at_once)
        together.wait()

    asyncio.run(consume())


async def fan_out(kind, server, each, at_once, has_processes):
    """Return the values a second that reach all the subscribers."""
    server.admin.flushall()
    total, context = PUBLISHERS * each, multiprocessing.get_context("spawn")
    together = context.Barrier(SUBSCRIBERS + 1)
    async with kind.connect(server.url) as client:

        async def publish():
            for _ in range(each):
                await client.publish(SMALL)

        processes, consumers = [], []
        for name in NAMES:
            await client.create(name)
            if has_processes:
                arguments = kind, server.url, name, total, at_once, together
                processes.append(context.Process(target=consume_in_a_process, args=arguments))
                processes[-1].start()
            else:
                consumers.append(client.consume(name, total, at_once))
        if has_processes:
            await asyncio.to_thread(together.wait)
            consumers.append(asyncio.to_thread(together.wait))
        began = time.perf_counter()
        await asyncio.gather(*consumers, *(publish() for _ in range(PUBLISHERS)))
        seconds = time.perf_counter() - began
    for process in processes:
        process.join()
    return total / seconds


def against_streams(server):
    def run(*arguments):
        return asyncio.run(fan_out(*arguments))

    for where, has_processes in (("in the same process", False), ("in 8 processes", True)):
        for reads, at_once, each in (("one value", 1, 30), ("up to 100 values", 100, 300)):
            ours, streams = (
                partial(run, kind, server, each, at_once, has_processes) for kind in (Ours, Streams)
            )
            title = f"8 subscribers {where}, {reads} a read"
            yield title, ours, [("Redis Streams", streams, 1.0)]


async def stored_bytes(store, subscriptions, backlog):
    """Return what it holds with no value, with the backlog, and once all have read that."""
    async with aioflow.connect(store.url) as backend, contextlib.AsyncExitStack() as stack:
        topic = await backend.topic("stored")
        readers = [await stack.enter_async_context(topic.subscribe()) for _ in range(subscriptions)]

        async def size():
            for _ in range(2):  # the last reply is kept too
                await topic.statistics()
            return store.bytes_used()

        sizes = [await size()]
        await asyncio.gather(*(topic.publish(b"%0100d" % number) for number in range(backlog)))
        sizes.append(await size())
        for reader in readers:
            await reader.dequeue_many(backlog)
        sizes.append(await size())
        await backend.reset()
        return sizes


def main(args):
    with Server() as server, tempfile.TemporaryDirectory() as folder:
        compare(against_streams(server), args.only, args.rounds)
        if args.only not in "storage":
            return
        print()
        server.admin.flushall()
        header("Store", "Subscriptions", "Empty, kB", "2,000 values, kB", "All read, kB")
        for name, store in (("Redis", server), ("SQLite", SqliteFile(f"{folder}/topic.db"))):
            for subscriptions in (10, 1000):
                sizes = asyncio.run(stored_bytes(store, subscriptions, backlog=2000))
                row(name, f"{subscriptions:,}", *(f"{size / 1000:,.0f}" for size in sizes))
