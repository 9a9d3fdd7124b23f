"""Weights, keys and priorities."""

import asyncio
import dataclasses
import gc
import math
import random
import weakref

import pytest
from helpers import now, start

import aioflow
from aioflow import Batcher
from aioflow._flow.batching.choosing import Limits
from aioflow._flow.batching.lanes import Lanes

pytestmark = pytest.mark.virtual_time


@dataclasses.dataclass(eq=False)
class Waiting:
    key: int
    priority: int
    weight: int
    arrived: float
    serial: int


def by_the_rules(waiting, limits, time):
    def is_due(key):
        same = [each for each in waiting if each.key == key]
        full = (
            len(same) >= limits.max_batch_size
            or sum(e.weight for e in same) >= limits.max_batch_weight
        )
        return full or same[0].arrived + limits.linger <= time

    due = sorted((e for e in waiting if is_due(e.key)), key=lambda e: (e.priority, e.serial))
    batch = [each for each in due if each.key == due[0].key][: limits.max_batch_size]
    while sum(each.weight for each in batch) > limits.max_batch_weight:
        batch.pop()
    return batch


@pytest.mark.parametrize("seed", range(40))
def test_the_next_batch_follows_the_rules_and_nothing_starves(seed):
    rng, waiting, time = random.Random(seed), [], 0
    limits = Limits(
        rng.randint(1, 5), rng.choice([6, math.inf]), rng.choice([0, 3]), None, 1, False
    )
    lanes, priorities = Lanes(limits), rng.choice([1, 3, 50])
    for serial in range(400):
        action = rng.random()
        if action < 0.55:
            waiting.append(
                Waiting(rng.randrange(4), rng.randrange(priorities), rng.randrange(7), time, serial)
            )
            lanes.add(waiting[-1])
        elif action < 0.7 and waiting:
            lanes.remove([waiting.pop(rng.randrange(len(waiting)))])
        else:
            lanes.advance(time := time + rng.randrange(2))
            batch = lanes.next_batch()
            assert batch == by_the_rules(waiting, limits, time)
            if priorities == 1 and waiting and waiting[0].arrived + limits.linger <= time:
                assert batch[0] is waiting[0]  # the oldest, however heavy, and whatever its key
            assert (lanes.due_at() <= time) == bool(batch)
            if batch:
                lanes.remove(batch)
                waiting = [each for each in waiting if each not in batch]
        assert lanes.count == len(waiting)


async def test_budget_keys_and_priorities_together():
    batches = []

    async def fn(texts):
        batches.append((now(), texts))
        return await asyncio.sleep(1, texts)

    settings = {
        "weight": len,
        "max_batch_weight": 5,
        "key": lambda text: text[0],
        "linger_ms": 10_000,
    }
    async with Batcher(fn, max_batch_size=3, **settings) as batcher:
        calls = [batcher.submit(text) for text in ("c", "a1", "a22", "a333", "b", "b", "b")]
        await asyncio.gather(*calls, batcher.submit("b!", priority=-1))
    assert batches == [
        (0, ["b!", "b", "b"]),
        (1, ["a1", "a22"]),
        (10, ["c"]),
        (11, ["a333"]),
        (12, ["b"]),
    ]


async def test_a_bad_weight_key_or_priority_fails_that_caller_alone():
    settings = {"weight": lambda v: v["weight"], "max_batch_weight": 5, "key": lambda v: v["key"]}
    async with Batcher(list, max_batch_size=9, **settings) as batcher:
        good = {"weight": 5, "key": None}
        waiting = asyncio.create_task(batcher.submit(good))
        for value, error in [
            ({"key": 1}, KeyError),
            ({"weight": 1}, KeyError),
            (good | {"weight": -1}, aioflow.InvalidArgumentError),
            (good | {"weight": math.nan}, aioflow.InvalidArgumentError),
            (good | {"key": []}, aioflow.InvalidArgumentError),
            (good | {"weight": 6}, aioflow.ResourceExhaustedError),
        ]:
            with pytest.raises(error):
                await batcher.submit(value)
        for priority in (math.nan, "high", None):
            with pytest.raises(aioflow.InvalidArgumentError, match="priority"):
                await batcher.submit(good, priority=priority)
        assert await waiting is good and batcher.statistics_nowait().total_in == 1
    for bad in ({"weight": len}, {"weight": len, "max_batch_weight": 0}, {"key": 1}):
        with pytest.raises(aioflow.InvalidArgumentError):
            Batcher(list, max_batch_size=1, **bad)


async def test_an_idle_key_costs_no_memory_and_failures_are_counted():
    class Key:
        pass

    async def fn(batch):
        return await asyncio.sleep(1, [KeyError()] * len(batch))

    async with Batcher(fn, max_batch_size=2, key=lambda key: key, linger_ms=5) as batcher:
        keys = [Key(), Key()]
        calls = [
            await start(batcher.submit(key, timeout_ms=limit))
            for key, limit in zip(keys, (None, 1), strict=True)
        ]
        await asyncio.gather(*calls, return_exceptions=True)
        keys, calls = list(map(weakref.ref, keys)), None
        await asyncio.sleep(1)
        gc.collect()
        stats = batcher.statistics_nowait()
        assert ([key() for key in keys], stats.failed, stats.timed_out) == ([None] * 2, 1, 1)
