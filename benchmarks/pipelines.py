"""`Pipeline` beside its peers: two steps of 4 workers and a batch of 64, and an image loader."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import training_data

import aioflow

from .harness import compare, installed, on_loop


async def nothing_on_the_loop(item):
    return item


def nothing(item):
    return item


async def count(batches):
    return sum([len(batch) async for batch in batches])


async def ours(fn, items):
    pipeline = aioflow.Pipeline(range(items)).map(fn, workers=4).map(fn, workers=4).batch(64)
    async with pipeline.open() as run:
        return await count(run)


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


# The loader decodes in 2 processes, and stacks batches of 64. Starting the processes is timed.


def stacked(rows):
    return np.stack([row["image"] for row in rows])


def our_images(paths):
    return (batch["image"] for batch in training_data.loader(paths))


def processes():
    return ProcessPoolExecutor(2, mp_context=get_context("spawn"))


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


def table(paths):
    for where, fn, items, floor in (
        ("on the loop", nothing_on_the_loop, 5000, 1.2),
        ("in threads", nothing, 2000, 0.8),
    ):

        def work(run, module="aioflow", shape=(fn, items)):
            return installed(module) and on_loop(partial(run, *shape))

        peers = [
            ("streamable", work(with_streamable, "streamable"), floor),
            ("SPDL", work(with_spdl, "spdl"), None),
        ]
        if fn is not nothing:  # aiostream has no threads
            peers.append(("aiostream", work(with_aiostream, "aiostream"), None))
        yield f"Functions that do nothing, {where}", work(ours), peers

    def load(loader, module="aioflow"):
        return installed(module) and partial(images_per_second, loader, paths)

    peers = [
        ("streamable", load(streamable_images, "streamable"), 0.95),
        ("SPDL", load(spdl_images, "spdl"), 0.95),
    ]
    yield "The image loader, 1,000 files", load(our_images), peers


def main(args):
    with tempfile.TemporaryDirectory() as folder:
        compare(table(training_data.make_images(folder, 1000, corrupt_every=1)), args.only)
