"""Programs for the tests of the queue options: `stages.py PROGRAM URL CONTAINER ARGUMENTS`."""

import asyncio
import contextlib
import math
import os
import sys
import time

import aioflow

LEASE_MS = 500
UNIQUE = {"unique_by": int, "remember_ms": math.inf}


def say(line):
    os.write(1, f"{line}\n".encode())


async def stage(backend, number):
    """Hand each element of one queue on to the next. The middle stage is a pipeline."""
    source, sink = [await backend.fifo_queue(f"q{int(number) + n}", **UNIQUE) for n in (0, 1)]

    async def work(element):
        await asyncio.sleep(0.02)
        return element

    async def lease_and_write():
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                async with source.lease() as element:
                    await sink.enqueue(element)
                    await work(element)

    say("ready")
    if number == "1":
        await aioflow.Pipeline(source).map(work, workers=8).run(sink)
    else:
        await asyncio.gather(*(lease_and_write() for _ in range(8)))


async def write_with_a_wrong_clock(backend, delay_ms):
    queue = await backend.open("q")
    say("ready")
    sys.stdin.readline()
    await queue.enqueue(1, delay_ms=float(delay_ms))
    os._exit(0)


async def hold_and_block(backend, max_hold_ms):
    async with (await backend.open("q")).lease(max_hold_ms=float(max_hold_ms)):
        say("holding")
        sys.stdin.readline()


async def main(program, url, container, *arguments):
    lease_ms = LEASE_MS if program == "stage" else 600_000
    async with aioflow.connect(url, container=container, lease_ms=lease_ms) as backend:
        await globals()[program](backend, *arguments)


if __name__ == "__main__":
    if sys.argv[1] == "write_with_a_wrong_clock" and sys.argv[2].startswith("redis"):
        # The processes that share a file also share their clock.
        real_time, real_monotonic = time.time, time.monotonic
        time.time, time.monotonic = lambda: real_time() - 7200, lambda: real_monotonic() + 7200
    asyncio.run(main(*sys.argv[1:]))
