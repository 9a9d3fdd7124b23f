"""What a run does to a queue or a barrier that it reads, on every back end."""

import asyncio
import contextlib

import pytest
from helpers import cancel, drain, eventually, until

import aioflow
from aioflow import FIFOQueue, Pipeline, pipe

pytestmark = pytest.mark.real_loops


async def same(item):
    return item


async def stall(item):
    await asyncio.Event().wait()


async def filled(both, items, **settings):
    q, other = await both("fifo_queue", "q", **settings)
    await other.enqueue_many(items)
    return q, other


async def test_what_a_run_holds_takes_no_room_and_a_close_flushes_it(both):
    (q, other), sink = await both("fifo_queue", "q", 3), FIFOQueue()
    run = asyncio.create_task(Pipeline(q).map(same).shuffle(9).batch(16).run(sink))
    for n in range(20):
        await other.enqueue(n)
    await until(other, leased=20)
    await other.close()
    await run
    first, second = await drain(sink)
    assert len(first) == 16 and sorted(first + second) == list(range(20))
    await until(other, leased=0, total_out=20)


async def test_writes_that_wait_at_the_close_still_fill_whole_batches(both):
    (q, other), sink = await both("fifo_queue", "q", 1), FIFOQueue()
    writes = asyncio.gather(*map(other.enqueue, range(9)))
    await until(other, waiting_writers=8)
    await other.close()
    await Pipeline(q).batch(4).run(sink)
    await writes
    assert await drain(sink) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


async def test_a_join_flushes_every_run_and_they_read_on(both):
    (q, other), sink = await both("fifo_queue", "q"), FIFOQueue()
    runs = asyncio.gather(*(Pipeline(each).batch(99).batch(99).run(sink) for each in (q, other)))
    for first in (0, 5):
        await until(q, waiting_readers=2)
        await q.enqueue_many(range(first, first + 5))
        await until(q, leased=5)
        await q.join()
    await q.close()
    await runs
    assert sorted(n for (batch,) in await drain(sink) for n in batch) == list(range(10))


async def test_a_barrier_lends_too(both):
    (barrier, other), sink = await both("barrier", "b", ["int32"] * 2, capacity=2), FIFOQueue()
    run = asyncio.create_task(Pipeline(barrier).map(lambda taken: taken.key).batch(4).run(sink))
    for key in "abcde":
        for component in (0, 1):
            await other.insert(component, key, 1)
    await other.close()
    await run
    assert await drain(sink) == [[*"abcd"], ["e"]]


@pytest.mark.parametrize(("ending", "left"), [(None, 3), (KeyError, 2)])
async def test_the_last_item_is_taken_only_if_the_block_ends_cleanly(both, ending, left):
    q, _ = await filled(both, range(9))
    with contextlib.suppress(KeyError):
        async with Pipeline(q).map(same, workers=2).open() as run:
            assert [await anext(run) for _ in range(3)] == [0, 1, 2]
            await until(q, size=0)
            if ending:
                raise ending
    assert await drain(q) == list(range(left, 9))


async def test_an_element_stays_until_all_that_was_made_from_it_is_taken(both):
    q, _ = await filled(both, ["ab", "", "xx", "cd"])
    async with Pipeline(q).flat_map(list).filter(lambda c: c != "x").open() as run:
        assert [await anext(run) for _ in range(3)] == [*"abc"]
    assert await drain(q) == ["cd"]


async def test_only_the_failing_item_is_charged(both):
    q, _ = await filled(both, ["1", "x", "2"], max_attempts=1)

    async def parse(text):
        await until(q, leased=3)
        await stall(int(text))

    with pytest.raises(ValueError, match="invalid literal"):
        await Pipeline(q).map(parse, workers=3).run()
    assert await q.dequeue_many(2) == ["1", "2"]
    assert (await q.dead_letters.dequeue()).value == "x"


async def test_a_bad_row_does_not_condemn_its_batch(both):
    (q, _), sink = await filled(both, range(10), max_attempts=2), FIFOQueue()
    await q.close()

    async def model(batch):
        if 3 in batch:
            raise KeyError("bad")
        return batch

    await Pipeline(q).batch(5).map(model, on_error="release").flat_map(same).run(sink)
    assert sorted(await drain(sink)) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert [letter async for letter in q.dead_letters] == [(3, 2, "KeyError: 'bad'")]


@pytest.mark.parametrize("drop_remainder", [False, True])
async def test_drain_finishes_what_is_held_and_cuts_nothing(both, drop_remainder):
    q, _ = await filled(both, range(3))
    async with Pipeline(q).batch(2, drop_remainder=drop_remainder).open() as run:
        await until(q, leased=3, waiting_readers=1)
        run.drain()
        batches = [batch async for batch in run]
    expected = ([[0, 1]], [2]) if drop_remainder else ([[0, 1], [2]], [])
    assert (batches, await drain(q)) == expected


async def test_rows_cut_at_the_end_are_skipped(both):
    q, _ = await filled(both, range(3))
    await q.close()
    await Pipeline(q).batch(2, drop_remainder=True).run()
    assert await drain(q) == []


@pytest.mark.parametrize("items", [[], [1, 2]])
async def test_a_closed_sink_is_noticed_at_once_and_charges_nothing(both, items):
    q, _ = await filled(both, items, max_attempts=1)
    sink, far = await both("fifo_queue", "sink")
    run = asyncio.create_task(Pipeline(q).map(stall).run(sink))
    await until(q, leased=len(items), waiting_readers=1)
    await far.close()
    with pytest.raises(aioflow.ClosedError):
        await run
    assert not await q.is_closed() and await drain(q) == items


@pytest.mark.parametrize("in_batches", [False, True])
async def test_a_cancelled_pipe_gives_back_what_it_holds(both, in_batches):
    q, _ = await filled(both, range(9))
    stage = asyncio.create_task(pipe(q.batches(2) if in_batches else q, stall))
    await until(q, leased=4 if in_batches else 2)
    await cancel(stage)
    assert await drain(q) == list(range(9))


async def test_pipe_consumes_the_item_that_failed_and_delays_no_other_reader(both):
    (q, other), go = await filled(both, range(3)), asyncio.Event()

    async def fail(item):
        await go.wait()
        raise KeyError

    stage = asyncio.create_task(pipe(q, fail))
    await until(q, leased=2)
    assert await drain(other) == [2]
    go.set()
    with pytest.raises(KeyError):
        await stage
    assert await drain(q) == [1]


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_plain_loop_borrows_from_a_blocking_queue(url, aioflow_container, in_batches):
    with aioflow.connect(url, container=aioflow_container) as backend:
        q = backend.fifo_queue("q")
        q.enqueue_many(range(6))
        q.close()
        pairs = Pipeline(q.batches(2)) if in_batches else Pipeline(q).batch(2)
        for pair in pairs:
            if pair == [2, 3]:
                break
        assert list(q) == [2, 3, 4, 5]
        backend.reset()


@pytest.mark.parametrize(
    ("start", "held"),
    [
        (lambda q: Pipeline(q).map(stall, workers=3).run(), 12 + 2),
        (lambda q: Pipeline(q).map(stall, window=5).run(), 5 + 2),
        (lambda q: pipe(q, stall, workers=3), 2 * 3),
    ],
)
async def test_a_run_borrows_what_its_first_step_has_room_for_and_two_more(both, start, held):
    q, other = await filled(both, range(50))
    run = asyncio.create_task(start(q))
    await until(other, leased=held)
    assert [await other.dequeue() for _ in range(3)] == [held, held + 1, held + 2]
    await cancel(run)


async def test_waiting_runs_each_get_their_share(both):
    seen = [], []

    def run(q, mine):
        return Pipeline(q).map(lambda n: stall(mine.append(n)), workers=50).run()

    queues = await both("fifo_queue", "q")
    runs = [asyncio.create_task(run(*each)) for each in zip(queues, seen, strict=True)]
    await until(queues[0], waiting_readers=2)
    await queues[0].enqueue_many(range(20))

    async def all_started():
        return sum(map(len, seen)) == 20

    await eventually(all_started)
    assert list(map(len, seen)) == [10, 10]
    await cancel(*runs)


async def test_flushes_do_not_pile_up_behind_a_slow_item():
    q, started = FIFOQueue(), FIFOQueue()

    async def work(number):
        await (started.enqueue(number) if number else stall(number))

    await q.enqueue(0)
    join = asyncio.create_task(q.join())
    async with Pipeline(q).map(work, workers=2, ordered=False).batch(1000).open() as run:
        for number in range(1, 100):
            await q.enqueue(number)
            assert await started.dequeue() == number
            await until(q, waiting_readers=1)
        assert 1 <= len(run._engine.stages[1].window._markers) <= 3
    await cancel(join)
