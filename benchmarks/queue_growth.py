"""A queue with many delayed, expiring or remembered elements, on each back end."""

import asyncio
import math
import statistics
import tempfile
import time

from servers import Server

import aioflow

from .harness import header, row
from .sqlite import url_in

SIZES = 1000, 100_000, 1_000_000
BATCH, CYCLES, HOUR_MS = 2000, 500, 3_600_000
FILLINGS = {
    "Delayed": ({}, HOUR_MS),
    "Expiring": ({"ttl_ms": HOUR_MS}, 0),
    "Remembered": ({"unique_by": int, "remember_ms": math.inf}, 0),
}


async def fill(queue, size, delay_ms, keeps_elements):
    for start in range(0, size, BATCH):
        batch = range(start, min(size, start + BATCH))
        await queue.enqueue_many(batch, delay_ms=delay_ms)
        if not keeps_elements:
            await queue.dequeue_many(len(batch))


async def cycle(queue, number):
    began = time.perf_counter()
    await queue.enqueue(-number)
    async with queue.lease():
        pass
    return time.perf_counter() - began


async def cycle_times(url, settings, delay_ms):
    """The queues of all sizes take turns, since the machine's speed drifts."""
    async with aioflow.connect(url) as backend:
        queues = [await backend.fifo_queue(str(size), **settings) for size in SIZES]
        for queue, size in zip(queues, SIZES, strict=True):
            await fill(queue, size, delay_ms, keeps_elements="unique_by" not in settings)
        times = [[await cycle(queue, 1 + n) for queue in queues] for n in range(CYCLES)]
        await backend.reset()
    return [1e6 * statistics.median(column) for column in zip(*times, strict=True)]


def slowest_script_ms(server):
    entries = server.admin.slowlog_get(10_000)
    server.admin.slowlog_reset()
    return max((each["duration"] for each in entries), default=0) / 1000


def megabytes(server):
    return server.admin.info("memory")["used_memory"] / 1e6


async def all_at_once(server, size, settings, delay_ms, keeps_elements):
    """Everything falls due while no client is connected. Time the first client's catching up."""
    wait_ms = max(delay_ms, *(value for name, value in settings.items() if name.endswith("_ms")), 0)
    while server.admin.info("memory")["lazyfree_pending_objects"]:
        await asyncio.sleep(0.1)
    server.admin.slowlog_reset()
    empty = megabytes(server)
    async with aioflow.connect(server.url) as backend:
        await fill(await backend.fifo_queue("q", **settings), size, delay_ms, keeps_elements)
    full = megabytes(server)
    await asyncio.sleep(wait_ms / 1000)
    async with aioflow.connect(server.url) as backend:
        began = time.perf_counter()
        queue = await backend.open("q")
        while server.keys("*:remembered"):
            await asyncio.sleep(0.05)
        assert await queue.size() == (size if delay_ms else 0)
        seconds, left = time.perf_counter() - began, megabytes(server)
        await backend.reset()
    return f"{seconds:.1f}", f"{full - empty:.0f}", f"{left - empty:.1f}"


def main(args):
    with Server("--slowlog-max-len", "10000") as server, tempfile.TemporaryDirectory() as folder:
        stores = {"in one process": None, "Redis": server.url, "SQLite": url_in(folder, "NORMAL")}
        header("µs for a write and a lease, with this many", *(f"{n:,}" for n in SIZES))
        for where, url in stores.items():
            for what, filling in FILLINGS.items():
                if args.only in f"{what}, {where}":
                    times = asyncio.run(cycle_times(url, *filling))
                    row(f"{what}, {where}", *(f"{each:.0f}" for each in times))
        print(f"\nThe slowest script on Redis took {slowest_script_ms(server):.0f} ms.\n")
        header("At once, on Redis", "Seconds", "MB before", "MB after", "Slowest script, ms")
        for size in SIZES[1:]:
            wait_ms = size / 20  # longer than the writes take
            for what, settings, delay_ms, keeps_elements in (
                ("delays end", {}, wait_ms, True),
                ("elements expire", {"ttl_ms": wait_ms, "unique_by": int}, 0, True),
                ("keys are forgotten", {"remember_ms": wait_ms, "unique_by": int}, 0, False),
            ):
                if args.only in (title := f"{size:,} {what}"):
                    cells = asyncio.run(
                        all_at_once(server, size, settings, delay_ms, keeps_elements)
                    )
                    row(title, *cells, f"{slowest_script_ms(server):.0f}")
