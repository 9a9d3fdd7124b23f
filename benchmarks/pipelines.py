"""`Pipeline` beside its peers. By default: two steps of 4 workers, batches of 64."""

import asyncio
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest import mock

import numpy as np
import training_data

import aioflow
from aioflow._workers.process.launch import MALLOC_VARIABLES

from .functions import large_array, nothing
from .harness import compare, installed, on_loop


async def nothing_on_the_loop(item):
    return item


async def one_turn(item):
    await asyncio.sleep(0)
    return item


async def count(batches):
    return sum([len(batch) async for batch in batches])


async def ours(fn, items, **options):
    pipeline = aioflow.Pipeline(range(items))
    pipeline = pipeline.map(fn, workers=4, **options).map(fn, workers=4, **options).batch(64)
    async with pipeline.open() as run:
        return await count(run)


async def by_hand(fn, items):
    """A chain of `asyncio.Queue`s. It keeps no order, and has no timeouts or error handling."""
    first, second, last = (asyncio.Queue(16) for _ in range(3))

    async def feed():
        for item in range(items):
            await first.put(item)

    async def work(source, sink):
        while True:
            await sink.put(await fn(await source.get()))

    steps = [work(*ends) for ends in [(first, second), (second, last)] for _ in range(4)]
    tasks = list(map(asyncio.create_task, [feed(), *steps]))
    total = 0
    while total < items:
        total += len([await last.get() for _ in range(min(64, items - total))])
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return total


async def with_streamable(fn, items):
    from streamable import stream

    batches = stream(range(items)).map(fn, concurrency=4).map(fn, concurrency=4).group(64)
    return sum(map(len, batches)) if fn is nothing else await count(batches)


def spdl_batches(source, *steps):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(source)
    for fn, options in steps:
        builder = builder.pipe(fn, output_order="input", **options)
    pipeline = builder.aggregate(64).add_sink(2).build(num_threads=8)
    with pipeline.auto_stop():
        yield from pipeline


async def with_spdl(fn, items):
    return sum(map(len, spdl_batches(range(items), *[(fn, {"concurrency": 4})] * 2)))


async def with_aiostream(fn, items):
    from aiostream import pipe, stream

    step = pipe.map(fn, task_limit=4)
    async with (stream.range(items) | step | step | pipe.chunks(64)).stream() as batches:
        return await count(batches)


def per_second(items):
    began = time.perf_counter()
    return sum(1 for _ in items()) / (time.perf_counter() - began)


def our_plain_loop():
    return aioflow.Pipeline(n for n in range(5000)).map(nothing, workers=4)


def streamable_plain_loop():
    from streamable import stream

    return stream(n for n in range(5000)).map(nothing, concurrency=4)


def processes():
    return ProcessPoolExecutor(2, mp_context=get_context("spawn"))


def in_our_processes(fn, items):
    yield from aioflow.Pipeline(range(items)).map(fn, workers=2, executor="process")


def in_a_process_pool(fn, items):
    with processes() as pool:
        yield from pool.map(fn, range(items))


def arrays_per_second(run):
    """The clock runs from the 20th array to the last, to leave the start and the end out."""
    times = [time.perf_counter() for _ in run(large_array, 100)][19:]
    return (len(times) - 1) / (times[-1] - times[0])


# The loader decodes in 2 processes, and stacks batches of 64. Starting the processes is timed.


def stacked(rows):
    return np.stack([row["image"] for row in rows])


def our_images(paths):
    return (batch["image"] for batch in training_data.loader(paths))


def streamable_images(paths):
    from streamable import stream

    with processes() as pool:
        rows = stream(paths).map(training_data.decode, concurrency=pool)
        yield from rows.group(64).map(stacked)


def spdl_images(paths):
    with processes() as pool:
        step = training_data.decode, {"concurrency": 4, "executor": pool}
        yield from map(stacked, spdl_batches(paths, step))


def images_per_second(loader, paths):
    began = time.perf_counter()
    return sum(map(len, loader(paths))) / (time.perf_counter() - began)


def work(run, fn, items, module="aioflow", **options):
    return installed(module) and on_loop(partial(run, fn, items, **options))


def table(paths):
    fn = nothing_on_the_loop
    peers = [
        ("streamable", work(with_streamable, fn, 5000, "streamable"), 1.2),
        ("SPDL", work(with_spdl, fn, 5000, "spdl"), None),
        ("aiostream", work(with_aiostream, fn, 5000, "aiostream"), None),
    ]
    yield "Async steps that do nothing", work(ours, fn, 5000), peers

    chain, title = work(by_hand, one_turn, 10_000), "Async steps that `await asyncio.sleep(0)`"
    yield title, work(ours, one_turn, 10_000), [("a chain of `asyncio.Queue`", chain, 0.9)]
    timed = work(ours, one_turn, 10_000, timeout_ms=10_000)
    yield f"{title}, with `timeout_ms`", timed, [("the chain, with no timeout", chain, 0.8)]

    streamable = "streamable", work(with_streamable, nothing, 5000, "streamable"), 2
    spdl, title = ("SPDL", work(with_spdl, nothing, 5000, "spdl"), None), "Thread steps"
    yield f"{title} that do nothing", work(ours, nothing, 5000), [streamable, spdl]
    careful = work(ours, nothing, 5000, retries=1, timeout_ms=10_000)
    yield f"{title} with `retries` and `timeout_ms`", careful, [streamable]

    peer = installed("streamable") and partial(per_second, streamable_plain_loop)
    title = "A plain `for` over a generator and one thread step"
    yield title, partial(per_second, our_plain_loop), [("streamable", peer, 1)]

    mine, pool = in_our_processes, "`ProcessPoolExecutor.map`"
    yield (
        "One step of 2 processes, 5,000 tiny items, start included",
        partial(per_second, partial(mine, nothing, 5000)),
        [(pool, partial(per_second, partial(in_a_process_pool, nothing, 5000)), 2.5)],
    )
    yield (
        "One step of 2 processes, 8 MB arrays as results, once started",
        partial(arrays_per_second, mine),
        [(pool, partial(arrays_per_second, in_a_process_pool), 4)],
    )

    def load(loader, module="aioflow"):
        return installed(module) and partial(images_per_second, loader, paths)

    peers = [
        ("streamable", load(streamable_images, "streamable"), 1.1),
        ("SPDL", load(spdl_images, "spdl"), 0.95),
    ]
    yield "The image loader, 1,000 files", load(our_images), peers


def main(args):
    # The peers' processes get the settings for glibc's allocator that ours have.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MALLOC_VARIABLES):
        compare(
            table(training_data.make_images(folder, 1000, corrupt_every=1)), args.only, args.rounds
        )
