"""A SQLite file with more content, more objects and more processes, and after more traffic."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aioflow

from .across_processes import SMALL
from .harness import header, row
from .sqlite import url_in

_SPAWN = multiprocessing.get_context("spawn")


async def cycle(queue):
    began = time.perf_counter()
    await queue.enqueue(SMALL)
    async with queue.lease():
        pass
    return time.perf_counter() - began


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def with_content(objects, elements):
    """It takes turns with a file that has one empty queue, since the machine's speed drifts."""

    async def measure(folder, other_folder):
        async with (
            aioflow.connect(url_in(folder, "FULL")) as backend,
            aioflow.connect(url_in(other_folder, "FULL")) as other,
        ):
            queues = [await backend.fifo_queue(str(number)) for number in range(objects)]
            for _ in range(elements // 1000):
                await queues[0].enqueue_many([SMALL] * 1000)
            empty, full_times, empty_times = await other.fifo_queue("q"), [], []
            for number in range(1000):
                full_times.append(await cycle(queues[number % objects]))
                empty_times.append(await cycle(empty))
            ratio = statistics.median(full_times) / statistics.median(empty_times)
            return f"{ratio:.2f}", f"{resident_megabytes():.0f}"

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other_folder:
        cells = asyncio.run(measure(folder, other_folder))
        return *cells, f"{Path(folder, 'queue.db').stat().st_size / 1e6:.1f}"


def cycle_for_a_while(url, together, results):
    async def main():
        async with aioflow.connect(url) as backend:
            queue, times = await backend.fifo_queue("q"), []
            await asyncio.to_thread(together.wait)
            end = time.monotonic() + 10
            while time.monotonic() < end:
                times.append(await cycle(queue))
        results.put(times)

    asyncio.run(main())


def with_processes(count):
    together, results = _SPAWN.Barrier(count), _SPAWN.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = url_in(folder, "FULL"), together, results
        processes = [_SPAWN.Process(target=cycle_for_a_while, args=shared) for _ in range(count)]
        for process in processes:
            process.start()
        times = [each for _ in processes for each in results.get()]
        for process in processes:
            process.join()
        size = Path(folder, "queue.db").stat().st_size
    return f"{len(times) / 10:,.0f}", f"{max(times) * 1000:.0f}", f"{size / 1e6:.2f}"


def main(args):
    header("Objects", "Queued elements", "Time of a cycle", "Memory, MB", "File, MB")
    for objects, elements in ((1, 1000), (1, 100_000), (1, 1_000_000), (100, 0), (1000, 0)):
        with ProcessPoolExecutor(1, _SPAWN) as fresh:
            cells = fresh.submit(with_content, objects, elements).result()
        row(f"{objects:,}", f"{elements:,}", *cells)
    print()
    header("Busy processes", "Cycles per s, in all", "Slowest cycle, ms", "File afterwards, MB")
    for count in (1, 4, 40):
        row(count, *with_processes(count))
