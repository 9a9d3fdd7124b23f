"""A queue's fast paths must give what its plain path gives."""

import asyncio
import random

import pytest
from helpers import ends

import aioflow
from aioflow._memory.queue import operations
from aioflow._memory.queue.rules import QueueRules
from aioflow.testing import run, wait_until_idle

KINDS = {
    "fifo": aioflow.FIFOQueue,
    "priority": aioflow.PriorityQueue,
    "shuffle": lambda capacity: aioflow.RandomShuffleQueue(capacity, min_after_dequeue=1, seed=0),
}


async def story(make, seed):
    """Make random calls in bursts, and return what each gave and what the queue then held."""
    rng, log, tasks = random.Random(seed), [], []
    q = make(rng.choice([2, 4, None]))

    async def lease(fails):
        async with q.lease(2) as batch:
            await asyncio.sleep(3)
            if fails:
                raise aioflow.FlowError
            return batch

    async def now(call, *args):
        return call(*args)

    async def logged(number, call):
        try:
            log.append((number, await call()))
        except aioflow.FlowError as error:
            log.append((number, type(error)))

    for n in range(60):
        rows, limit = rng.randrange(1, 6), rng.choice([None, None, 0, 2500])
        call = rng.choice(
            [
                lambda n=n, t=limit: q.enqueue(-n, timeout_ms=t),
                lambda n=n: now(q.enqueue_nowait, n),
                lambda n=n, r=rows, t=limit: q.enqueue_many([n] * r, timeout_ms=t),
                lambda t=limit: q.dequeue(timeout_ms=t),
                lambda: now(q.dequeue_nowait),
                lambda r=rows, t=limit: q.dequeue_many(r, timeout_ms=t),
                lambda r=rows: lease(r % 2),
            ]
        )
        tasks.append(asyncio.create_task(logged(n, call)))
        if rng.random() < 0.5:
            await asyncio.sleep(1.01 + n / 1000)
            log.append((n + 0.5, q.statistics_nowait()))
    await wait_until_idle()
    return sorted(log, key=lambda entry: entry[0])


def take_away_the_fast_paths(monkeypatch):
    for name, bound in (("fast_write_below", 0), ("fast_read_above", 1 << 62)):
        never = property(lambda _, bound=bound: bound, lambda *_: None)
        monkeypatch.setattr(QueueRules, name, never, raising=False)
    for name in ("can_put", "can_take"):
        monkeypatch.setattr(QueueRules, name, lambda *_: False)
    for operation in (operations._Writing, operations._Reading):
        monkeypatch.delattr(operation, "enlist")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_without_the_fast_paths_is_the_same(kind, monkeypatch):
    with_them = [run(story(KINDS[kind], seed)) for seed in range(100)]
    take_away_the_fast_paths(monkeypatch)
    for seed, expected in enumerate(with_them):
        assert run(story(KINDS[kind], seed)) == expected, seed


def test_the_end_comes_when_the_last_waiting_writer_died_with_its_loop():
    q, loop = aioflow.FIFOQueue(1), asyncio.new_event_loop()
    q.enqueue_nowait(0)
    writer = loop.create_task(q.enqueue(1))
    loop.run_until_complete(wait_until_idle())
    loop.set_exception_handler(lambda *_: None)
    loop.close()
    q.close_nowait()
    assert run(ends(q.dequeue_many(2)))
    assert not writer.done() and q.dequeue_nowait() == 0
