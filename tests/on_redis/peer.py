"""Another process for the fault tests: peer.py URL LEASE_MS ROLE [ARG...]. It prints JSON lines."""

import asyncio
import json
import random
import sys

import numpy as np

import aioflow

ITEMS = 200
TASKS = 4


async def open_object(backend, kind):
    if kind == "queue":
        return await backend.fifo_queue(kind, 8)
    if kind == "barrier":
        return await backend.barrier(kind, [object, object], capacity=8)
    if kind == "map":
        return await backend.staging_map(kind, capacity=8)
    return await backend.broadcast_group(3, kind)


def say(value):
    print(json.dumps(value), flush=True)


def item(number):
    """Every fifth is too large to travel inside a tick."""
    return np.full(1 if number % 5 else 1000, number)


class Storm:
    """Makes each call until it returns, interrupting most tries at a random moment."""

    def __init__(self, seed):
        self.random, self.interrupted = random.Random(seed), 0

    async def __call__(self, call, *args, **options):
        for patience in (0.001, 0.001, 0.003, 0.01, 0.1):
            delay = self.random.uniform(0, patience)
            try:
                if self.random.random() < 0.3:
                    return await call(*args, timeout_ms=1000 * delay, **options)
                async with asyncio.timeout(delay):
                    return await call(*args, **options)
            except TimeoutError:
                self.interrupted += 1
        return await call(*args, **options)


async def produce(x, kind, storm, numbers):
    for n in numbers:
        if kind == "queue":
            await storm(x.enqueue, item(n))
        elif kind == "barrier":
            await storm(x.insert, 0, n, item(n))
            await storm(x.insert_many, 1, [n], [item(n)])
        elif kind == "map":
            await storm(x.stage, n, item(n))
        else:
            await storm(x.send, item(n), n, communication_hint="auto" if n % 3 else "shared")


async def consume(x, kind, storm, numbers):
    for n in numbers:
        if kind == "queue":
            value = await storm(x.dequeue)
        elif kind == "barrier":
            value = np.add(*(await storm(x.take)).values) // 2
        elif kind == "map":
            value = (await storm(x.unstage_no_key))[1]
        else:
            value = await storm(x.recv, n)
        assert np.array_equal(value, item(value[0]))
        say(int(value[0]))


async def main(url, lease_ms, role, kind, seed=0):
    async with aioflow.connect(url, lease_ms=float(lease_ms)) as backend:
        x = await open_object(backend, kind)
        if role in ("produce", "consume"):
            storm, job = Storm(seed), produce if role == "produce" else consume
            share = ITEMS // 2 if role == "consume" and kind != "group" else ITEMS
            say("ready")
            await asyncio.to_thread(sys.stdin.readline)
            await asyncio.gather(
                *(job(x, kind, storm, range(n, share, TASKS)) for n in range(TASKS))
            )
            say({"interrupted": storm.interrupted})
        elif role == "lease":
            async with x.lease(2) as batch:
                say(batch)
                await asyncio.Event().wait()
        elif role == "read":
            await (x.recv(0) if kind == "group" else x)
        else:
            await x.send(np.ones(100_000), 0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
