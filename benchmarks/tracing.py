"""What `register_tracing` costs, with the SDK recording every span and exporting none."""

import asyncio
from functools import partial

from opentelemetry.sdk.trace import TracerProvider

import aioflow
from aioflow._workers import tracing

from .harness import compare, on_loop

PROVIDER = TracerProvider()


def same(value):
    return value


async def same_async(value):
    return value


async def steps(fn, count=5000):
    await aioflow.Pipeline(range(count)).map(fn, workers=4).run()
    return count


async def batches(callers=256, each=40):
    async def call():
        with PROVIDER.get_tracer("benchmark").start_as_current_span("request"):
            for value in range(each):
                await batcher.submit(value)

    async with aioflow.Batcher(same_async, max_batch_size=32) as batcher:
        await asyncio.gather(*(call() for _ in range(callers)))
    return callers * each


def traced(contender):
    aioflow.metrics.register_tracing(PROVIDER)
    try:
        return contender()
    finally:
        tracing.tracer = None


def main(args):
    works = {
        "An empty async step": on_loop(partial(steps, same_async)),
        "An empty step in threads": on_loop(partial(steps, same)),
        "Empty batches of 32": on_loop(batches),
    }
    table = [
        (title, partial(traced, work), [("Not traced", work, None)])
        for title, work in works.items()
    ]
    compare(table, args.only, args.rounds)
