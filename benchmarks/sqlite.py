"""The SQLite back end against persist-queue, and its wake-ups against ours on Redis.

The files are in the folder for temporary files, so TMPDIR chooses the disk.
"""

import asyncio
import multiprocessing
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from servers import Server

import aioflow

from .across_processes import BLOCK, SMALL, work
from .harness import compare, header, installed, row

_WAKE_UPS = 200
_CLEARED_EVERY = {False: 100, True: 8}
"""By whether it moves batches."""


def url_in(folder, synchronous):
    return f"sqlite:///{folder}/queue.db?synchronous={synchronous}"


async def ours(synchronous, tasks, each, batches):
    """Each task puts an item, leases one and acknowledges it, again and again."""
    with tempfile.TemporaryDirectory() as folder:
        async with aioflow.connect(url_in(folder, synchronous)) as backend:
            queue = await backend.fifo_queue("q", None, *(("float32", (128,)) if batches else ()))

            async def cycles(count):
                for _ in range(count):
                    await (queue.enqueue_many(BLOCK) if batches else queue.enqueue(SMALL))
                    async with queue.lease(len(BLOCK)) if batches else queue.lease():
                        pass

            await cycles(2)
            began = time.perf_counter()
            await asyncio.gather(*(cycles(each) for _ in range(tasks)))
            return tasks * each / (time.perf_counter() - began)


def persist_queue(synchronous, threads, each, batches, clears):
    """It keeps acknowledged rows, and scans past them, unless it is told to clear them."""
    import persistqueue

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        queue = persistqueue.SQLiteAckQueue(folder, multithreading=True)
        for connection in (queue._putter, queue._getter):
            assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
            connection.execute(f"PRAGMA synchronous = {synchronous}")

        def cycles(count):
            for _ in range(count):
                queue.put(BLOCK if batches else SMALL)
                number = queue.ack(id=queue.get(raw=True)["pqid"])
                if clears and number % _CLEARED_EVERY[batches] == 0:
                    queue.clear_acked_data(keep_latest=0)

        cycles(2)
        began = time.perf_counter()
        list(pool.map(cycles, [each] * threads))
        return threads * each / (time.perf_counter() - began)


def read_and_time(url, pipe):
    async def read():
        async with aioflow.connect(url) as backend:
            queue, delays = await backend.fifo_queue("wake-ups"), []
            pipe.send("ready")
            for _ in range(_WAKE_UPS):
                sent = await queue.dequeue()
                delays.append(time.perf_counter() - sent)
        pipe.send(statistics.median(delays))

    asyncio.run(read())


async def wake_ups(url):
    """The rate is 1 over the median time from a write's start to its reader's return."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    reader = context.Process(target=read_and_time, args=(url, far_end))
    reader.start()
    pipe.recv()
    async with aioflow.connect(url) as backend:
        queue = await backend.fifo_queue("wake-ups")
        for _ in range(_WAKE_UPS):
            await asyncio.sleep(0.005)
            await queue.enqueue(time.perf_counter())
    median = pipe.recv()
    reader.join()
    return 1 / median


async def wake_ups_in_a_file(synchronous):
    with tempfile.TemporaryDirectory() as folder:
        return await wake_ups(url_in(folder, synchronous))


def table(redis_url):
    for synchronous, floors in (("FULL", (0.45, 4, 0.8, 2.5)), ("NORMAL", (0.1, 0.8, 0.8, 1.5))):
        shapes = {
            "one task": (1, 1000, False),
            "64 tasks": (64, 40, False),
            "batches of 256 x 128 float32": (1, 200, True),
        }
        for (what, shape), floor in zip(shapes.items(), floors, strict=False):
            peer = installed("persistqueue") and partial(persist_queue, synchronous, *shape)
            peers = [
                ("`SQLiteAckQueue`", peer and partial(peer, clears=False), floor),
                ("the same, clearing as it goes", peer and partial(peer, clears=True), None),
            ]
            yield f"{synchronous}: {what}", work(ours, synchronous, *shape), peers
        on_redis = "aioflow on Redis", work(wake_ups, redis_url), round(1 / floors[-1], 3)
        yield f"{synchronous}: wake-ups", work(wake_ups_in_a_file, synchronous), [on_redis]


async def share_of_a_core_when_idle(objects, seconds=10):
    with tempfile.TemporaryDirectory() as folder:
        async with aioflow.connect(url_in(folder, "FULL")) as backend:
            queues = [await backend.fifo_queue(str(number)) for number in range(objects)]
            readers = [asyncio.create_task(queue.dequeue()) for queue in queues]
            await asyncio.sleep(1)
            began = time.process_time()
            await asyncio.sleep(seconds)
            used = time.process_time() - began
            for reader in readers:
                reader.cancel()
    return used / seconds


def main(args):
    if not shutil.which("redis-server"):
        return print("Skipped: redis-server is not installed.")
    with Server() as server:
        compare(table(server.url), args.only, args.rounds)
    if args.only in "idle":
        print()
        header("Queues with a waiting reader", "Share of a core when idle")
        for objects in (1, 10, 100):
            row(objects, f"{asyncio.run(share_of_a_core_when_idle(objects)):.2%}")
