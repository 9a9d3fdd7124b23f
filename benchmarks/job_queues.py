"""Jobs that do nothing, from their enqueue to their acknowledgement, against arq and taskiq.

One process on one Redis server has 32 producers and a worker that runs 32 jobs at once. No
contender keeps results. The peers also look up and call a function, which aioflow does not.
"""

import asyncio
import contextlib
import operator
import shutil
import time

from arq.connections import RedisSettings, create_pool
from arq.worker import Worker, func
from servers import Server
from taskiq.receiver import Receiver
from taskiq_redis import RedisStreamBroker

import aioflow

from .harness import compare

AT_ONCE = 32
OPTIONS = {"unique_by": operator.itemgetter("id"), "ttl_ms": 600_000, "max_attempts": 3}


async def produce(enqueue, jobs):
    async def producer(first):
        for number in range(first, jobs, AT_ONCE):
            await enqueue({"id": number, "text": "a small job"})

    await asyncio.gather(*map(producer, range(AT_ONCE)))


async def ours(server, jobs, options):
    async with aioflow.connect(server.url) as backend:
        queue = await backend.fifo_queue("jobs", **options)

        async def worker():
            with contextlib.suppress(aioflow.OutOfRangeError):
                while True:
                    async with queue.lease():
                        pass

        async def producers():
            await produce(queue.enqueue, jobs)
            await queue.close()

        began = time.perf_counter()
        await asyncio.gather(producers(), *(worker() for _ in range(AT_ONCE)))
        seconds = time.perf_counter() - began
        assert (await queue.statistics()).total_out == jobs
    return seconds


async def with_arq(server, jobs):
    """It polls. With its default of half a second between polls, it would be slower."""

    async def nothing(context, job):
        pass

    pool = await create_pool(RedisSettings("127.0.0.1", server.port))
    worker = Worker(
        [func(nothing, name="nothing", keep_result=0)],
        redis_pool=pool,
        max_jobs=AT_ONCE,
        poll_delay=0.001,
        handle_signals=False,
    )
    began, working = time.perf_counter(), asyncio.create_task(worker.main())
    await produce(lambda job: pool.enqueue_job("nothing", job), jobs)
    while worker.jobs_complete < jobs:
        await asyncio.sleep(0.002)
    await asyncio.gather(*worker.tasks.values())
    seconds = time.perf_counter() - began
    worker.burst = True  # it ends once its queue is empty
    await working
    await pool.aclose()
    return seconds


async def with_taskiq(server, jobs):
    broker, finish, done = RedisStreamBroker(server.url, consumer_id="0"), asyncio.Event(), 0

    @broker.task(task_name="nothing")
    async def nothing(job):
        nonlocal done
        done += 1

    await broker.startup()
    receiver = Receiver(broker, max_async_tasks=AT_ONCE, max_prefetch=AT_ONCE, run_startup=False)
    began, working = time.perf_counter(), asyncio.create_task(receiver.listen(finish))
    await produce(nothing.kiq, jobs)
    while done < jobs or server.admin.xpending("taskiq", "taskiq")["pending"]:
        await asyncio.sleep(0.002)
    seconds = time.perf_counter() - began
    finish.set()
    await working
    await broker.shutdown()
    return seconds


def contender(run, server, jobs, *args):
    def rate():
        server.admin.flushall()
        return jobs / asyncio.run(run(server, jobs, *args))

    return rate


def table(server):
    arq, taskiq = contender(with_arq, server, 2000), contender(with_taskiq, server, 4000)
    plain, with_options = (contender(ours, server, 10_000, each) for each in ({}, OPTIONS))
    yield "A plain queue", plain, [("arq", arq, None), ("taskiq", taskiq, None)]
    title = "With `unique_by`, `ttl_ms` and `max_attempts`"
    yield title, with_options, [("arq", arq, 6), ("taskiq", taskiq, 2.5)]


def main(args):
    if not shutil.which("redis-server"):
        return print("Skipped: redis-server is not installed.")
    with Server() as server:
        compare(table(server), args.only, args.rounds)
