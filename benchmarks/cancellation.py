"""What each queue loses, duplicates and lets overtake, under the same forced cancellations."""

import asyncio
import contextlib

import aioflow

from . import queues
from .harness import header, row

GAPS = range(-6, 7)
"""Loop turns from the event that frees a call to its cancellation."""
REPEATS = 10


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


async def race(call, free, gap):
    """Run `call` until it waits, then free it and cancel it. Return it, once it is done."""
    task = asyncio.create_task(call)
    await turns()

    async def cancel():
        await turns(max(0, gap))
        task.cancel()

    async def release():
        await turns(max(0, -gap))
        await free()

    await asyncio.gather(release(), cancel())
    await asyncio.wait([task])
    return task


async def rest(get):
    items = []

    async def read():
        while True:
            items.append(await get())

    reader = asyncio.create_task(read())
    await turns(40)
    reader.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await reader
    return items


async def cancelled_read(make, gap):
    put, get = make(4)
    task = await race(get(), lambda: put(1), gap)
    return [1], await rest(get) + ([] if task.cancelled() else [task.result()])


async def cancelled_batch(make, gap):
    put, get = make(4)

    async def three():
        if isinstance(get.__self__, aioflow.FIFOQueue):
            return await get.__self__.dequeue_many(3)
        return [await get() for _ in range(3)]

    await put(1)
    await put(2)
    task = await race(three(), lambda: put(3), gap)
    return [1, 2, 3], await rest(get) + ([] if task.cancelled() else task.result())


async def cancelled_write(make, gap):
    """A write that raised is made again."""
    put, get = make(1)
    await put(0)
    task = await race(put(1), get, gap)
    got = await rest(get)
    if task.cancelled():
        await put(1)
    return [1], got + await rest(get)


async def overtaken(make, gap):
    """A writer waits; a slot frees; another writer arrives."""
    put, get = make(1)
    await put(0)
    first = asyncio.create_task(put(1))
    await turns()

    async def newcomer():
        await turns(abs(gap))
        await put(2)

    everyone = asyncio.gather(get(), newcomer(), first)
    await turns()
    order = await rest(get)
    await everyone
    return order != [1, 2]


async def count(make):
    cells = []
    for trial in (cancelled_read, cancelled_batch, cancelled_write):
        lost = duplicated = 0
        for gap in [*GAPS] * REPEATS:
            sent, got = await trial(make, gap)
            lost += len(set(sent) - set(got))
            duplicated += len(got) - len(set(got))
        cells.append(f"{lost} / {duplicated}")
    return *cells, sum([await overtaken(make, gap) for gap in [*GAPS] * REPEATS])


def main(args):
    trials = f"{len(GAPS) * REPEATS} trials each"
    header(trials, "Read: lost / duplicated", "Read of 3", "Write, retried", "Writers overtaken")
    for name, make in queues.EVERY.items():
        row(name, *asyncio.run(count(make)))
