import asyncio
import collections
import dataclasses
import random
import weakref

import numpy as np
import pytest
from helpers import cancel, drain, ends, now, start, tracing_memory

import aioflow
from aioflow import (
    FIFOQueue,
    InvalidArgumentError,
    PaddingFIFOQueue,
    PriorityQueue,
    RandomShuffleQueue,
)
from aioflow.testing import wait_until_idle

pytestmark = pytest.mark.virtual_time


async def test_small_reads_do_not_starve_a_large_one():
    q = FIFOQueue()
    large, small = await start(q.dequeue_many(3)), await start(q.dequeue())
    await q.enqueue_many([1, 2])
    with pytest.raises(aioflow.WouldBlockError):
        q.dequeue_nowait()
    await q.enqueue_many([3, 4])
    assert (await large, await small) == ([1, 2, 3], 4)


async def test_small_writes_do_not_starve_a_large_one():
    q = FIFOQueue(3)
    await q.enqueue_many([1, 2])
    large = await start(q.enqueue_many([3, 4]))
    with pytest.raises(aioflow.WouldBlockError):
        q.enqueue_nowait(5)
    assert await drain(q) == [1, 2, 3, 4]
    await large


async def test_batch_that_fits_the_capacity_is_all_or_nothing():
    q = FIFOQueue(3)
    await q.enqueue_many([1, 2])
    with pytest.raises(aioflow.DeadlineExceededError) as caught:
        await q.enqueue_many([3, 4], timeout_ms=5)
    assert (caught.value.enqueued, await drain(q)) == (0, [1, 2])


async def test_oversized_batches_stream_in_unmixed():
    q = FIFOQueue(2)
    writes = asyncio.gather(q.enqueue_many(range(7)), q.enqueue(7), q.enqueue_many(range(8, 13)))
    assert [await q for _ in range(13)] == list(range(13))
    await writes


async def test_stream_that_is_cut_short_says_how_far_it_got():
    q = FIFOQueue(2)
    timed = await start(q.enqueue_many(range(9), timeout_ms=50))
    await asyncio.sleep(0.03)
    assert await q == 0
    with pytest.raises(aioflow.DeadlineExceededError) as caught:
        await timed
    assert (caught.value.enqueued, now()) == (3, pytest.approx(0.05))
    closed = await start(q.enqueue_many(range(9)))
    assert await q == 1
    await wait_until_idle()
    await q.close(cancel_pending_enqueues=True)
    with pytest.raises(aioflow.EnqueueCancelledError) as caught:
        await closed
    assert (caught.value.enqueued, await drain(q)) == (1, [2, 0])


async def test_ten_items_through_two_stages_in_batches_of_four():
    first, second = FIFOQueue(3), FIFOQueue(3)

    async def relay():
        async with second:
            async for batch in first.batches(4):
                await second.enqueue_many(batch)

    stages = asyncio.gather(first.enqueue_many(range(10)), first.close(), relay())
    assert [len(batch) async for batch in second.batches(4)] == [4, 4, 2]
    await stages


async def test_linger_counts_from_the_first_row():
    q = FIFOQueue()
    reader = await start(q.dequeue_up_to(5, linger_ms=1000))
    for delay, row in ((10, "a"), (0.5, "b")):
        await asyncio.sleep(delay)
        await q.enqueue(row)
    assert (await reader, now()) == (["a", "b"], 11)


async def test_deadline_gives_a_short_batch_only_with_linger():
    q = FIFOQueue()
    await q.enqueue(1)
    with pytest.raises(aioflow.DeadlineExceededError, match="gathered=1"):
        await q.dequeue_up_to(2, timeout_ms=10)
    assert await q.dequeue_up_to(2, linger_ms=1e6, timeout_ms=10) == [1]
    await q.enqueue(2)
    assert await q.dequeue_up_to(2, linger_ms=1e6, timeout_ms=0) == [2]
    with pytest.raises(aioflow.DeadlineExceededError):
        await q.dequeue_up_to(2, linger_ms=0, timeout_ms=10)


@pytest.mark.parametrize("n", [-1, 1.5, "2", None, True])
async def test_bad_count_is_refused_at_once(n):
    q = FIFOQueue()
    await q.enqueue_many([1, 2])
    for call in (q.dequeue_many(n), q.dequeue_up_to(n)):
        with pytest.raises(InvalidArgumentError, match="n must be"):
            await call
    assert await q.size() == 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: FIFOQueue(0), "ambiguous"),
        (lambda: FIFOQueue(1.5), "capacity must be an integer"),
        (lambda: FIFOQueue(name=3), "name must be a str"),
        (lambda: FIFOQueue(None, "float33"), "not a dtype"),
        (lambda: FIFOQueue(None, []), "empty"),
        (lambda: FIFOQueue(None, None, ()), "shapes need dtypes"),
        (lambda: FIFOQueue(None, "int8", (-1,)), "at least 0"),
        (lambda: FIFOQueue(None, "int8", (None,)), "PaddingFIFOQueue"),
        (lambda: FIFOQueue(None, ["int8", "int8"], [()]), "mirror"),
        (lambda: FIFOQueue(None, {"a": "int8"}, {"b": ()}), "mirror"),
        (lambda: PaddingFIFOQueue(None, "int8", None), "no declared shape"),
        (lambda: PriorityQueue(None, ["int8"], [(2,)]), "priority"),
        (lambda: RandomShuffleQueue(4, min_after_dequeue=4), "less than capacity"),
    ],
)
def test_bad_setting_names_its_cause(make, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        make()


async def test_typed_rows_keep_their_order_across_chunks_and_leases():
    q, model, rng = (
        FIFOQueue(None, ("int64", str), ((40,), ())),
        collections.deque(),
        random.Random(0),
    )
    written = 0
    for _ in range(600):
        count, action = rng.choice([1, 1, 2, 30, 700, 5000]), rng.random()
        if action < 0.45:
            ids = np.arange(written, written + count)
            await q.enqueue_many((np.repeat(ids[:, None], 40, 1), ids.astype(str)))
            model.extend(ids.tolist())
            written += count
        elif model and action < 0.65:
            with pytest.raises(KeyError):
                async with q.lease(count) as (rows, _):
                    rows[:] = -1
                    raise KeyError
        elif model and count == 1:
            row, text = await q
            assert row[-1] == int(text) == model.popleft()
        elif model:
            rows, texts = await q.dequeue_up_to(count, linger_ms=0)
            assert rows[:, -1].tolist() == list(map(int, texts)) == [model.popleft() for _ in rows]
    assert await q.size() == len(model)


async def test_memory_follows_the_content_and_returns_after_a_burst():
    block = np.ones((1000, 128), "float32")
    with tracing_memory() as memory:
        q = FIFOQueue(10**9, "float32", (128,))
        for _ in range(20):
            await q.enqueue_many(block)
        for _ in range(20):
            await q.dequeue_many(1000)
        left, peak = memory()
    assert peak < 1.25 * 20 * block.nbytes
    assert left < 100_000


@pytest.mark.parametrize(("rows", "least", "most"), [(1000, 512_000, 600_000), (5000, 0, 100_000)])
async def test_repeated_bursts_keep_only_a_modest_chunk(rows, least, most):
    block = np.ones((rows, 128), "float32")
    with tracing_memory() as memory:
        q = FIFOQueue(None, "float32", (128,))
        for _ in range(20):
            await q.enqueue_many(block)
            await q.dequeue_many(1)  # or the whole chunk would be handed over
            await q.dequeue_many(rows - 1)
        left = memory()[0]
    assert least <= left < most


async def test_a_read_object_is_not_kept_alive():
    q, item = FIFOQueue(None, object), np.zeros(1)
    ref = weakref.ref(item)
    await q.enqueue_many([item, "other"])
    assert await q is item
    del item
    assert ref() is None


async def test_leased_rows_hold_their_room_and_delay_the_end():
    q = FIFOQueue(2)
    await q.enqueue_many([1, 2])
    with pytest.raises(KeyError):
        async with q.lease(5) as batch:
            assert batch == [1, 2]
            with pytest.raises(aioflow.WouldBlockError):
                q.enqueue_nowait(3)
            await q.close()
            reader = await start(q.dequeue())
            assert not reader.done()
            raise KeyError
    assert await reader == 1
    async with q.lease() as value:
        last = await start(q.dequeue())
    assert value == 2
    assert await ends(last)


async def test_padding_is_per_batch_and_takes_ragged_batches():
    q = PaddingFIFOQueue(None, {"ids": "int32", "words": str}, {"ids": [None], "words": [None]})
    await q.enqueue_many({"ids": [[1], [2, 3], [4, 5, 6]], "words": [["a", "b"], [], ["c"]]})
    batch = await q.dequeue_many(2)
    assert batch["ids"].tolist() == [[1, 0], [2, 3]]
    assert batch["words"].tolist() == [["a", "b"], ["", ""]]
    assert (await q)["ids"].tolist() == [4, 5, 6]


async def test_priority_ties_never_compare_payloads():
    q = PriorityQueue()
    await q.enqueue_many([(2, {"c": 0}), (1, {"a": 0}), (1.0, {"b": 0})])
    assert [next(iter(payload)) for _, payload in await drain(q)] == ["a", "b", "c"]


@pytest.mark.parametrize("bad", ["text", None, float("nan"), np.zeros(2), 1j])
async def test_priority_that_cannot_be_ranked_changes_nothing(bad):
    q = PriorityQueue()
    await q.enqueue((1, "a"))
    with pytest.raises(InvalidArgumentError, match="cannot be ranked"):
        await q.enqueue_many([(0, "b"), (bad, "c")])
    assert await drain(q) == [(1, "a")]


async def test_priorities_that_compare_only_in_part_lose_nothing():
    @dataclasses.dataclass(order=True)
    class Job:
        rank: int
        payload: object

    q = PriorityQueue()
    for job in (Job(0, 0), Job(1, "a"), Job(1, 2), Job(1, None)):
        await q.enqueue(job)
    assert [job.payload for job in await drain(q)] == [0, "a", 2, None]


async def test_shuffle_is_seeded_uniform_and_keeps_its_minimum_until_closed():
    async def order(seed):
        q = RandomShuffleQueue(seed=seed)
        await q.enqueue_many(range(3))
        return tuple(await drain(q))

    counts = collections.Counter([await order(seed) for seed in range(1200)])
    assert len(counts) == 6 and min(counts.values()) > 150
    assert [await order(s) for s in range(9)] == [await order(s) for s in range(9)]
    q = RandomShuffleQueue(4, min_after_dequeue=3)
    writer = await start(q.enqueue_many(range(8)))
    first = await q.dequeue_many(5)
    blocked = await start(q.dequeue())
    assert writer.done() and not blocked.done()
    await cancel(blocked)
    assert sorted(first + await drain(q)) == list(range(8))
