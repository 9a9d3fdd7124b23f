"""Jobs through the options that long jobs use, on each back end, with everything interrupted.

    checkpointed pipeline -> unique queue -> leases -> topic -> two subscriptions -> merge

The pipeline is cancelled and restarted all along, a tenth of the jobs are delayed, leases fail or
hang, and the merge times out. It fails unless each job reaches each subscription, or is a dead
letter, exactly once, and memory and the store stay flat.
"""

import asyncio
import contextlib
import gc
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from servers import Server

import aioflow

from .harness import header, row

ROUNDS, WORKERS, REMEMBER_MS = 10, 8, 5000
SUBSCRIPTIONS = "first", "second"
EVENTS = "Restarts", "Failed leases", "Stuck leases", "Timeouts"


class Soak:
    def __init__(self, jobs, topic, subscriptions, count):
        self.jobs, self.topic, self.subscriptions = jobs, topic, subscriptions
        self.rng = random.Random(0)
        self.received = np.zeros((len(subscriptions), count), "int8")
        self.buried = np.zeros(count, "int8")
        self.events = dict.fromkeys(EVENTS, 0)

    async def produce(self, numbers, checkpoint):
        """A restart writes some jobs again, which the queue drops."""

        async def write(jobs, batch):
            await jobs.enqueue_many(batch, delay_ms=20 * (self.rng.random() < 0.1))

        batches = aioflow.Pipeline(numbers, checkpoint=checkpoint).batch(20)
        pipeline = batches.map(
            write,
            setup=lambda: contextlib.nullcontext(self.jobs),
            workers=4,
            serial_by=lambda batch: batch[0] % 3,
        )
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.rng.uniform(0.05, 0.5)):
                    return await pipeline.run()
            self.events["Restarts"] += 1

    async def work(self):
        while True:
            luck = self.rng.random()
            is_stuck, fails = luck < 0.02, luck > 0.9
            with contextlib.suppress(TimeoutError, ArithmeticError):
                async with self.jobs.lease(8, max_hold_ms=20 if is_stuck else None) as batch:
                    if is_stuck:
                        self.events["Stuck leases"] += 1
                        await asyncio.Event().wait()
                    if fails:
                        self.events["Failed leases"] += 1
                        raise ArithmeticError
                    for number in batch:
                        await self.topic.publish(number)

    async def bury(self):
        async for letter in self.jobs.dead_letters:
            self.buried[letter.value] += 1

    async def receive(self):
        merged = aioflow.merge(*self.subscriptions)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.rng.uniform(0, 0.05)):
                    async for source, number in merged:
                        self.received[self.subscriptions.index(source), number] += 1
            self.events["Timeouts"] += 1

    async def wait_until_all_have_ended(self, count):
        while not (self.received[:, :count] + self.buried[:count]).all():
            await asyncio.sleep(0.05)


async def soak(title, url, count, folder, stored_bytes):
    samples = []
    async with aioflow.connect(url) as backend, contextlib.AsyncExitStack() as stack:
        options = {"unique_by": int, "remember_ms": REMEMBER_MS, "ttl_ms": 3_600_000}
        jobs = await backend.fifo_queue(
            "jobs", 500, max_attempts=3, retry_after_ms=[1, 5], **options
        )
        topic = await backend.topic("done")
        subscriptions = [
            await stack.enter_async_context(topic.subscribe(200, name=name))
            for name in SUBSCRIPTIONS
        ]
        run = Soak(jobs, topic, subscriptions, count)
        async with asyncio.TaskGroup() as tasks:
            stages = [run.bury(), run.receive(), *(run.work() for _ in range(WORKERS))]
            running = [tasks.create_task(stage) for stage in stages]
            for first in range(0, count, count // ROUNDS):
                end = first + count // ROUNDS
                await run.produce(range(first, end), folder / f"{title} {first}.db")
                await asyncio.wait_for(run.wait_until_all_have_ended(end), 60)
                await asyncio.sleep(2 * REMEMBER_MS / 1000)  # until the keys are forgotten
                gc.collect()
                samples.append((sys.getallocatedblocks(), stored_bytes()))
            for task in running:
                task.cancel()
        dropped = (await jobs.statistics()).dropped
        await stack.aclose()
        await backend.reset()
    wrong = np.count_nonzero(run.received + run.buried != 1)
    blocks, stored = zip(*samples[1:], strict=True)
    counts = count, *run.events.values(), dropped, run.buried.sum(), wrong
    ranges = (f"{min(each):,} to {max(each):,}" * any(each) for each in (blocks, stored))
    row(title, *(f"{each:,}" for each in counts), *ranges)
    assert not wrong
    assert all(run.events.values()) and dropped and run.buried.any(), "something was not tried"
    assert blocks[-1] < 1.01 * blocks[0], "memory grew"
    assert url is None or max(stored) < 1.5 * min(stored), "the store grew"


def main(args):
    header(
        *("Back end", "Jobs", *EVENTS, "Repeats dropped"),
        *("Dead letters", "Not exactly once", "Allocated blocks", "Stored bytes"),
    )
    with tempfile.TemporaryDirectory() as name, Server() as server:
        folder = Path(name)
        file = folder / "jobs.db"

        def file_and_log_bytes():
            return sum(each.stat().st_size for each in folder.glob("jobs.db*"))

        for title, url, count, stored_bytes in [
            ("In one process", None, 500_000, lambda: 0),
            ("SQLite", f"sqlite:///{file}?synchronous=normal", 50_000, file_and_log_bytes),
            ("Redis", server.url, 50_000, server.bytes_used),
        ]:
            if args.only in title:
                asyncio.run(soak(title, url, count, folder, stored_bytes))
