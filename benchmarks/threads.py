"""Objects between threads and loops, beside janus, culsans and `queue.Queue`."""

import asyncio
import importlib
import itertools
import queue
from functools import partial

import aioflow

from .harness import compare, installed, on_loop


def ours(capacity):
    q = aioflow.FIFOQueue(capacity, thread_safe=True)
    return {"thread": (q.blocking.enqueue, q.blocking.dequeue), "loop": (q.enqueue, q.dequeue)}


def two_faced(package, capacity):
    q = importlib.import_module(package).Queue(capacity)
    return {"thread": (q.sync_q.put, q.sync_q.get), "loop": (q.async_q.put, q.async_q.get)}


def standard(capacity):
    q = queue.Queue(capacity)
    return {"thread": (q.put, q.get)}


async def transfer(make, capacity, writer, reader):
    sides, items = make(capacity), 1000 if capacity == 1 else 20_000

    def in_a_thread(call, *args):
        for _ in range(items):
            call(*args)

    async def on_the_loop(call, *args):
        for _ in range(items):
            await call(*args)

    run = {"thread": partial(asyncio.to_thread, in_a_thread), "loop": on_the_loop}
    await asyncio.gather(run[writer](sides[writer][0], None), run[reader](sides[reader][1]))
    return items


def table():
    ends = [("thread", "loop"), ("loop", "thread"), ("thread", "thread")]
    for (writer, reader), capacity in itertools.product(ends, (1024, 1)):

        def work(make, shape=(capacity, writer, reader)):
            return on_loop(partial(transfer, make, *shape))

        peers = [
            (name, installed(name) and work(partial(two_faced, name)), floor)
            for name, floor in (("janus", 1.0 if capacity > 1 else None), ("culsans", None))
        ]
        if writer == reader:
            peers.append(("`queue.Queue`", work(standard), None))
        yield f"From a {writer} to a {reader}, capacity {capacity:,}", work(ours), peers


def main(args):
    compare(table(), args.only, args.rounds)
