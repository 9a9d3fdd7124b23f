"""Programs for tests of stored queues and topics: `stages.py PROGRAM URL CONTAINER ARGUMENTS`."""

import asyncio
import contextlib
import itertools
import math
import os
import random
import sys
import time

import aioflow

LEASE_MS = 500
SUBSCRIPTION_CAPACITY = 50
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


async def publisher(backend, run):
    """Say what is tried, and what is sure to have happened or not. Many calls are cut short."""
    topic, rng = await backend.topic("t"), random.Random(run)

    async def publish(task):
        for number in itertools.count():
            value = f"{run}.{task}.{number}"
            say(f"tried {value}")
            try:
                async with asyncio.timeout(rng.choice([None, 0, 0.001, 0.02])):
                    await topic.publish(padded(value), timeout_ms=rng.choice([None, 0, 5]))
                    say(f"published {value}")
                    await asyncio.sleep(0)  # a cancellation that the write outranked comes here
            except TimeoutError:
                say(f"ended {value}")
            except aioflow.BackendError:
                pass
            await asyncio.sleep(0.01)

    say("ready")
    await asyncio.gather(*map(publish, range(4)))


def padded(value):
    """Some are large enough for a blob."""
    return value.ljust(2000 if value.endswith("3") else 0)


async def subscriber(backend, name):
    topic = await backend.topic("t")
    async with topic.subscribe(SUBSCRIPTION_CAPACITY, name=name) as subscription:
        say("ready")
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                with contextlib.suppress(TimeoutError, aioflow.BackendError):
                    async with asyncio.timeout(0.05), subscription.lease(3) as values:
                        for value in values:
                            say(f"got {value.strip()}")


async def subscribe_and_idle(backend):
    async with (await backend.topic("t")).subscribe(2) as subscription:
        say("ready")
        async with subscription.lease():
            await asyncio.Event().wait()


async def main(program, url, container, *arguments):
    lease_ms = 600_000 if program in ("write_with_a_wrong_clock", "hold_and_block") else LEASE_MS
    async with aioflow.connect(url, container=container, lease_ms=lease_ms) as backend:
        await globals()[program](backend, *arguments)


if __name__ == "__main__":
    if sys.argv[1] == "write_with_a_wrong_clock" and sys.argv[2].startswith("redis"):
        # The processes that share a file also share their clock.
        real_time, real_monotonic = time.time, time.monotonic
        time.time, time.monotonic = lambda: real_time() - 7200, lambda: real_monotonic() + 7200
    asyncio.run(main(*sys.argv[1:]))
