"""In-process throughput, as ratios to peers doing the same work."""

import asyncio
import itertools
import random
from functools import partial

import numpy as np

import aioflow

from . import queues
from .harness import compare, installed, on_loop

RNG = np.random.default_rng(0)
BLOCK = RNG.random((256, 128), "float32")
ROWS = list(BLOCK)
KEYS = 25_600
# Each source gives every 2,048 keys in an order of its own, 256 a call.
CHUNKS = [
    [
        chunk.tolist()
        for window in np.array_split(np.arange(KEYS), range(2048, KEYS, 2048))
        for chunk in RNG.permutation(window).reshape(-1, 256)
    ]
    for _ in range(3)
]
WEIGHTS = np.ones(16 << 20, "float32")


async def objects(make, capacity, writers=1, readers=1, items=51_200):
    put, get = make(capacity)

    async def write():
        for item in range(items // writers):
            await put(item)

    async def read():
        for _ in range(items // readers):
            await get()

    await asyncio.gather(*(write() for _ in range(writers)), *(read() for _ in range(readers)))
    return items


async def rows_ours(chunked, out, blocks=200):
    queue = aioflow.FIFOQueue(1024, "float32", (128,))

    async def write():
        for _ in range(blocks):
            if chunked:
                await queue.enqueue_many(BLOCK)
            else:
                for each in ROWS:
                    await queue.enqueue(each)

    async def read():
        for _ in range(blocks * 256 // out):
            await queue.dequeue_many(out)

    await asyncio.gather(write(), read())
    return blocks * 256


async def rows_standard(chunked, out, blocks=200):
    queue = asyncio.Queue(1024)

    async def write():
        for _ in range(blocks):
            for each in BLOCK if chunked else ROWS:
                await queue.put(each)

    async def read():
        for _ in range(blocks * 256 // out):
            np.array([await queue.get() for _ in range(out)])

    await asyncio.gather(write(), read())
    return blocks * 256


async def shuffle_ours(blocks=200):
    queue = aioflow.RandomShuffleQueue(1024, "float32", (128,), seed=0)

    async def write():
        for _ in range(blocks):
            await queue.enqueue_many(BLOCK)

    async def read():
        for _ in range(blocks * 4):
            await queue.dequeue_many(64)

    await asyncio.gather(write(), read())
    return blocks * 256


async def shuffle_list(blocks=200):
    rows = []
    for _ in range(blocks):
        rows += [row.copy() for row in BLOCK]
        if len(rows) == 1024:
            random.shuffle(rows)
            for start in range(0, 1024, 64):
                np.array(rows[start : start + 64])
            rows.clear()
    return blocks * 256


async def join_ours():
    barrier = aioflow.Barrier(["float32"] * 3, [(128,)] * 3)
    for calls in zip(*CHUNKS, strict=True):
        for component, keys in enumerate(calls):
            await barrier.insert_many(component, keys, BLOCK)
        while await barrier.ready_size() >= 256:
            await barrier.take_many(256)
    return (await barrier.statistics()).total_out


async def join_dict():
    parts, ready, taken = {}, [], 0
    for calls in zip(*CHUNKS, strict=True):
        for component, keys in enumerate(calls):
            for key, value in zip(keys, BLOCK, strict=True):
                entry = parts.get(key)
                if entry is None:
                    entry = parts[key] = [None, None, None, key, 3]
                entry[component] = value
                entry[4] -= 1
                if not entry[4]:
                    ready.append(parts.pop(key))
        while len(ready) >= 256:
            *columns, keys, _ = zip(*ready[:256], strict=True)
            del ready[:256]
            taken += min(map(len, map(np.array, columns)))
    return taken


async def broadcast_ours():
    group = aioflow.BroadcastGroup(9)
    for step in range(4):
        await asyncio.gather(group.send(WEIGHTS, step), *(group.recv(step) for _ in range(8)))
        await asyncio.sleep(0)  # lets the loop drop the results, as the peer drops its copy
    return 4


async def broadcast_copy():
    for _ in range(4):
        WEIGHTS.copy()
    return 4


async def nothing(batch):
    return batch


async def callers(submit, each):
    async def caller():
        for value in range(each):
            await submit(value)

    await asyncio.gather(*(caller() for _ in range(256)))
    return 256 * each


async def batcher_ours(**settings):
    async with aioflow.Batcher(nothing, max_batch_size=32, **settings) as batcher:
        return await callers(batcher.submit, 50)


async def batcher_decorated():
    return await callers(aioflow.batch(max_batch_size=32)(nothing), 50)


async def batcher_batched(**settings):
    import batched

    return await callers(batched.aio.dynamically(nothing, batch_size=32, **settings), 50)


async def replies(stage, unstage, items=20_480):
    """64 readers wait for their keys, and a writer answers 64 at a time."""

    async def read(first):
        for key in range(first, items, 64):
            await unstage(key)

    async def write():
        for key in range(items):
            if not key % 64:
                await asyncio.sleep(0)
            await stage(key, key)

    await asyncio.gather(*map(read, range(64)), write())
    return items


async def map_ours():
    staging = aioflow.StagingMap()
    return await replies(staging.stage, staging.unstage)


async def map_futures():
    futures, loop = {}, asyncio.get_running_loop()

    async def stage(key, value):
        (futures.get(key) or futures.setdefault(key, loop.create_future())).set_result(value)

    async def unstage(key):
        try:
            return await (futures.get(key) or futures.setdefault(key, loop.create_future()))
        finally:
            del futures[key]

    return await replies(stage, unstage)


async def map_rows(items=10_000):
    staging = aioflow.StagingMap("float32", (128,))
    for key in range(items):
        await staging.stage(key, ROWS[0])
        await staging.unstage(key)
    return items


async def by_select(sources, items):
    for _ in range(items):
        await aioflow.select(*sources)


async def by_merge(sources, items):
    merged = aioflow.merge(*sources)
    for _ in range(items):
        await anext(merged)


async def by_wait(sources, items):
    while items:
        reads = [asyncio.create_task(source.get()) for source in sources]
        done, losers = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        items -= len(done)
        for task in losers:
            task.cancel()


async def selecting(count, read, eager, items=2048):
    """A producer feeds the queues in turn: as fast as it can, or an item for each loop turn."""
    ours = read is not by_wait
    sources = [aioflow.FIFOQueue(64) if ours else asyncio.Queue(64) for _ in range(count)]

    async def write():
        for item in range(items):
            source = sources[item % count]
            await (source.enqueue(item) if ours else source.put(item))
            if not eager:
                await asyncio.sleep(0)

    await asyncio.gather(write(), read(sources, items))
    return items


async def fan_out(ours, items=10_000):
    topic = aioflow.Topic()
    outlets = [topic.subscribe(1024) if ours else asyncio.Queue(1024) for _ in range(8)]

    async def write():
        for item in range(items):
            if ours:
                await topic.publish(item)
            else:
                for outlet in outlets:
                    await outlet.put(item)

    async def read(get):
        for _ in range(items):
            await get()

    await asyncio.gather(write(), *(read(each.dequeue if ours else each.get) for each in outlets))
    return items


def work(function, *args, loop=None, **options):
    return on_loop(partial(function, *args, **options), loop)


def composing():
    """The rows of what is built on the primitives."""
    for count, eager in itertools.product((2, 16), (True, False)):
        peer = "a loop on `asyncio.wait`", work(selecting, count, by_wait, eager)
        over = f"over {count} {'full' if eager else 'trickling'} queues"
        yield f"`merge` {over}", work(selecting, count, by_merge, eager), [(*peer, 1)]
        yield f"`select` {over}", work(selecting, count, by_select, eager), [(*peer, 3)]
    yield "`@batch`, 256 callers", work(batcher_decorated), [("`Batcher`", work(batcher_ours), 0.9)]
    peer = "8 of `asyncio.Queue`", work(fan_out, False), 0.8
    yield "Topic with 8 subscribers", work(fan_out, True), [peer]


def table():
    def queue_row(title, floor, *shape, others=(), **options):
        peers = [("`asyncio.Queue`", work(objects, queues.standard, *shape, **options), floor)]
        peers += [
            (n, make and work(objects, make, *shape, items=10_000), f) for n, make, f in others
        ]
        return title, work(objects, queues.ours, *shape, **options), peers

    def tensorflow(name, *args):
        def run():
            from . import tensorflow_peers

            return getattr(tensorflow_peers, name)(*args)

        return run if installed("tensorflow") else None

    others = [("anyio memory stream", queues.anyio_stream, 8)]
    others += [(name, make, None) for name, make in queues.OTHERS.items()]
    yield queue_row(
        "Objects, 1 writer, 1 reader, capacity 1,024", 1.2, 1024, others=others, items=200_000
    )
    if installed("uvloop"):
        import uvloop

        loop = uvloop.new_event_loop
        yield queue_row("Objects, capacity 1,024, on uvloop", None, 1024, loop=loop, items=200_000)
    yield queue_row("Objects, capacity 1", 1.0, 1, items=10_000)
    yield queue_row("16 writers, 16 readers, capacity 64", 1.0, 64, 16, 16)
    yield queue_row("256 writers, 1 reader, capacity 64", 1.0, 64, 256, 1)
    yield (
        "Rows in singly, out by 64",
        work(rows_ours, False, 64),
        [("`asyncio.Queue` and `np.array`", work(rows_standard, False, 64), 1.0)],
    )
    yield (
        "Rows in by 256, out by 100",
        work(rows_ours, True, 100, blocks=4000),
        [
            ("`asyncio.Queue`, row by row", work(rows_standard, True, 100), 12),
            ("TensorFlow's `FIFOQueue`", tensorflow("queue", BLOCK), 10),
        ],
    )
    yield (
        "Shuffle queue: rows in by 256, out by 64",
        work(shuffle_ours),
        [("a list, `random.shuffle` and `np.array`", work(shuffle_list), 2)],
    )
    yield (
        "Join 3 components, 256 keys a call",
        work(join_ours),
        [
            ("a dict join with no checks", work(join_dict), 1.0),
            ("TensorFlow's `Barrier`", tensorflow("barrier", BLOCK, CHUNKS), 5),
        ],
    )
    yield (
        "Broadcast 64 MB to 8 receivers",
        work(broadcast_ours),
        [("one `ndarray.copy()`", work(broadcast_copy), 0.85)],
    )
    yield (
        "`Batcher`, 256 callers, batches of 32",
        work(batcher_ours),
        [
            ("batched", installed("batched") and work(batcher_batched), 3),
            (
                "batched, `timeout_ms=0`",
                installed("batched") and work(batcher_batched, timeout_ms=0),
                3,
            ),
        ],
    )
    yield (
        "`Batcher`, 256 callers, 2 ms linger",
        work(batcher_ours, linger_ms=2),
        [
            (
                "batched, `timeout_ms=2`",
                installed("batched") and work(batcher_batched, timeout_ms=2),
                4,
            )
        ],
    )
    yield (
        "Map: 64 readers await keys",
        work(map_ours),
        [("a dict of futures", work(map_futures), 0.4)],
    )
    yield (
        "Map: stage and unstage a row",
        work(map_rows),
        [("TensorFlow's `MapStage`", tensorflow("staging_map", ROWS[0]), None)],
    )


def main(args):
    results = compare([*table(), *composing()], args.only, args.rounds)
    if args.chart:
        from .chart import draw

        draw(results, args.chart)
