"""Time per operation with a standing population of waiters, keys or rows; and memory.

A scenario builds the population, and returns a step that leaves its size as it was.
"""

import asyncio
import collections
import gc
import itertools
import statistics
import time
import tracemalloc

import numpy as np

import aioflow

from .harness import header, interleave, row

SIZES = (100, 1000, 10_000, 100_000)
STEPS = 3000
ROW = np.ones(128, "float32")


async def standing(size, call):
    """Start `size` waiting calls. Return a function that replaces the oldest, or a middle one."""
    numbers = itertools.count()
    tasks = collections.deque(asyncio.create_task(call(next(numbers))) for _ in range(size))
    await asyncio.sleep(0)

    async def replace(cancel=False):
        tasks.rotate(-7 * cancel)
        task = tasks.popleft()
        if cancel:
            task.cancel()
        tasks.append(asyncio.create_task(call(next(numbers))))
        while not task.done():
            await asyncio.sleep(0)

    return replace


async def waiting_readers(size):
    queue = aioflow.FIFOQueue()
    replace = await standing(size, lambda _: queue.dequeue())
    return lambda n: (queue.enqueue(n), replace())


async def waiting_writers(size):
    queue = aioflow.FIFOQueue(1)
    await queue.enqueue(0)
    replace = await standing(size, queue.enqueue)
    return lambda n: (queue.dequeue(), replace())


async def requests_over_many_keys(size):
    """Ten requests to a key, at three priorities. Each step lets one batch run."""
    turns = aioflow.FIFOQueue()

    @aioflow.batch(max_batch_size=1, capacity=None, key=lambda n: n % (size // 10))
    async def one(batch):
        await turns
        return batch

    done, numbers, tasks = aioflow.FIFOQueue(), itertools.count(), set()

    def submit(number):
        tasks.add(task := asyncio.create_task(one(number, priority=number % 3)))
        task.add_done_callback(done.enqueue_nowait)

    async def replace():
        tasks.remove(await done)
        submit(next(numbers))

    for _ in range(size):
        submit(next(numbers))
    await asyncio.sleep(0)
    return lambda n: (turns.enqueue(n), replace())


async def cancelling_a_waiter(size):
    queue = aioflow.FIFOQueue()
    replace = await standing(size, lambda _: queue.dequeue())
    return lambda n: (replace(cancel=True),)


async def queued_rows(size):
    queue = aioflow.FIFOQueue(None, "float32", (128,))
    await queue.enqueue_many(np.broadcast_to(ROW, (size, 128)))
    return lambda n: (queue.enqueue(ROW), queue.dequeue())


async def priority_rows(size):
    queue = aioflow.PriorityQueue()
    await queue.enqueue_many(range(size))
    return lambda n: (queue.enqueue(size + n), queue.dequeue())


async def barrier_keys_with_expiry(size):
    barrier = aioflow.Barrier([object, object], ttl_ms=1e9)
    await barrier.insert_many(0, range(size), range(size))
    return lambda n: (barrier.insert(0, size + n, 0), barrier.insert(1, n, 0), barrier.take())


async def blocked_barrier_writers(size):
    barrier = aioflow.Barrier([object, object], capacity=1)
    await barrier.insert(0, -1, 0)
    replace = await standing(size, lambda key: barrier.insert(0, key, 0))
    return lambda n: (barrier.insert(1, n - 1, 0), barrier.take(), replace())


async def ordered_map_keys(size):
    staging = aioflow.StagingMap(ordered=True)
    for key in range(-1, size):
        staging.stage_nowait(key, 0)
    await staging.unstage_no_key()
    return lambda n: (staging.stage(size + n, 0), staging.unstage_no_key())


async def waiting_map_readers(size):
    staging = aioflow.StagingMap()
    replace = await standing(size, staging.unstage)
    return lambda n: (staging.stage(n, 0), replace())


async def blocked_map_writers(size):
    staging = aioflow.StagingMap(capacity=1, memory_limit=1000)
    await staging.stage(-1, b"")
    replace = await standing(size, lambda key: staging.stage(key, bytes(key % 500)))
    return lambda n: (staging.unstage(n - 1), replace())


async def open_broadcast_rounds(size):
    group = aioflow.BroadcastGroup(2)
    replace = await standing(size, group.recv)
    return lambda n: (group.send(0, n), replace())


async def per_step(scenario, size):
    step = await scenario(size)
    gc.collect()
    began = time.perf_counter()
    for number in range(STEPS):
        for call in step(number):
            await call
    return (time.perf_counter() - began) / STEPS * 1e6


async def burst(size):
    """Return the peak over the content, and the bytes left once it is read."""
    tracemalloc.start()
    queue = aioflow.FIFOQueue(None, "float32", (128,))
    for _ in range(size):
        await queue.enqueue(ROW)
    for _ in range(size // 100):
        await queue.dequeue_many(100)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / (size * ROW.nbytes), left


def main(args):
    header("µs per step, with this many", *(f"{size:,}" for size in SIZES), "Largest over smallest")
    for scenario in (
        *(waiting_readers, waiting_writers, cancelling_a_waiter, queued_rows, priority_rows),
        *(barrier_keys_with_expiry, blocked_barrier_writers, ordered_map_keys),
        *(waiting_map_readers, blocked_map_writers, open_broadcast_rounds),
        requests_over_many_keys,
    ):
        title = scenario.__name__.replace("_", " ").capitalize()
        if args.only in title:
            runs = [lambda n=n, s=scenario: asyncio.run(per_step(s, n)) for n in SIZES]
            times = list(map(statistics.median, interleave(runs, rounds=3)))
            row(title, *(f"{each:.1f}" for each in times), f"{max(times) / min(times):.2f}")
    print()
    header("Typed queue, rows of 512 bytes", "Peak over content", "Left after reading, kB")
    for size in SIZES[1:]:
        peak, left = asyncio.run(burst(size))
        row(f"{size:,}", f"{peak:.2f}", f"{left / 1000:.0f}")
