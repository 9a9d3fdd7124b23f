"""How soon a waiting reader runs, and what a timeout that never fires costs."""

import asyncio
import statistics
import time
from functools import partial

from . import queues
from .harness import header, interleave, on_loop, row
from .throughput import objects


async def wake_ups(make):
    put, get = make(1)
    delays = []

    async def read():
        for _ in range(2000):
            sent = await get()
            delays.append((time.perf_counter() - sent) * 1e6)

    reader = asyncio.create_task(read())
    for count in range(2000):
        for _ in range(3):  # until the reader is waiting
            await asyncio.sleep(0)
        await put(time.perf_counter())
        while len(delays) <= count:
            await asyncio.sleep(0)
    await reader
    return delays


def limited(name, timeout):
    def make(capacity):
        put, get = queues.EVERY[name](capacity)

        async def read():
            if not timeout:
                return await get()
            if name == "aioflow":
                return await get(timeout_ms=60_000)
            async with asyncio.timeout(60):
                return await get()

        return put, read

    return make


def main(args):
    header("Wake-up", "Median, µs", "99th percentile, µs")
    runs = interleave([lambda m=make: asyncio.run(wake_ups(m)) for make in queues.EVERY.values()])
    for name, rounds in zip(queues.EVERY, runs, strict=True):
        cuts = statistics.quantiles([delay for delays in rounds for delay in delays], n=100)
        row(name, f"{cuts[49]:.1f}", f"{cuts[98]:.1f}")
    print()
    header("A read's timeout that does not fire", "Capacity 1,024, µs an item", "Capacity 1")
    for name, how in (("aioflow", "`timeout_ms`"), ("`asyncio.Queue`", "`asyncio.timeout`")):
        costs = []
        for capacity in (1024, 1):
            work = (partial(objects, limited(name, t), capacity, items=10_000) for t in (1, 0))
            pairs = zip(*interleave(list(map(on_loop, work))), strict=True)
            costs.append(f"+{statistics.median(1e6 / a - 1e6 / b for a, b in pairs):.2f}")
        row(f"{name} with {how}", *costs)
