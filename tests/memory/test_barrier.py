import asyncio
import random

import numpy as np
import pytest
from helpers import drain, now, start, tracing_memory

import aioflow
from aioflow import Barrier, InvalidArgumentError

pytestmark = pytest.mark.virtual_time


def pair(**settings):
    return Barrier({"a": "int64", "b": "int64"}, {"a": (), "b": ()}, **settings)


@pytest.mark.parametrize("chunks", [(7, 5), (10, 9), (1, 10), (3, 3)])
async def test_two_sources_with_different_chunks_neither_deadlock_nor_pass_the_bound(chunks):
    b = pair(capacity=10)

    async def source(name, chunk):
        for first in range(0, 100, chunk):
            keys = np.arange(first, min(first + chunk, 100))
            await b.insert_many(name, keys, keys)
            assert await b.ready_size() + await b.incomplete_size() <= 10 + 1

    sources = asyncio.gather(*map(source, "ab", chunks))
    assert [(await b).key for _ in range(100)] == list(range(100))
    await sources


async def test_waiting_insert_is_counted_afresh_and_a_fitting_one_passes_it():
    b = pair(capacity=3)
    await b.insert("a", 0, 0)
    large = await start(b.insert_many("a", [1, 2, 3], [1, 2, 3]))
    await b.insert("b", 1, 1, timeout_ms=0)
    assert not large.done()
    assert await b.discard(0) and not await b.discard(0)
    await large
    assert (await b.ready_size(), await b.incomplete_size()) == (1, 2)


async def test_key_starts_afresh_within_one_call():
    b = pair()
    await b.insert("a", "k", 1)
    await b.insert_many("b", ["k", "k"], [2, 3])
    await b.insert("a", "k", 4)
    assert await drain(b) == [(0, "k", {"a": 1, "b": 2}), (1, "k", {"a": 4, "b": 3})]


async def test_bad_insert_changes_nothing():
    b = pair(capacity=2)
    for call, cause in [
        (b.insert(-1, "k", 1), "no component -1"),
        (b.insert("c", "k", 1), "no component 'c'"),
        (b.insert(0, [], 1), "not hashable"),
        (b.insert_many(0, ["k", []], [1, 2]), "not hashable"),
        (b.insert_many(0, "kl", [1, 2]), "keys must be"),
        (b.insert_many(0, ["k", "k"], [1, 2]), "'a' of key 'k' is given twice"),
        (b.take_many(-1), "at least 0"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            await call
    with pytest.raises(aioflow.ResourceExhaustedError):
        await b.insert_many(0, [1, 2, 3], [1, 2, 3])
    assert await b.incomplete_size() == 0


async def test_linger_and_batches():
    b = pair()
    await b.insert_many("a", [1, 2, 3], [1, 2, 3])
    await b.insert("b", 2, 2)
    batches = b.batches(5, linger_ms=1000)
    assert ((await anext(batches)).keys, now()) == ([2], 1)
    await b.close()
    rest = await start(anext(batches))
    await b.insert_many("b", [3, 1], [3, 1])
    assert ((await rest).keys, now()) == ([1, 3], 1)
    assert [batch async for batch in batches] == []


async def test_a_burst_keeps_order_through_resizing_and_gives_memory_back():
    keys, rng = list(range(20_000)), random.Random(0)
    rows = np.repeat(np.arange(20_000, dtype="float32")[:, None], 128, 1)
    with tracing_memory() as memory:
        b = Barrier(["float32", object], [(128,), ()])
        for first in range(0, 20_000, 500):
            await b.insert_many(0, keys[first : first + 500], rows[first : first + 500])
        late = rng.sample(keys[:-3], 19_997)
        await b.insert_many(1, late, late)
        for first in range(0, 19_900, 100):
            _, got, (floats, objects) = await b.take_many(100)
            assert got == floats[:, -1].tolist() == objects.tolist() == keys[first : first + 100]
        left = memory()[0]
    assert left < rows.nbytes / 2
    await b.insert_many(1, keys[-3:], keys[-3:])
    assert [(row.key, row.values[0][0]) for row in await drain(b)] == [(k, k) for k in keys[-100:]]
