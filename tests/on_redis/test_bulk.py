"""A pipeline borrows, acknowledges and writes many elements in one round trip."""

import asyncio
import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
from helpers import cancel, drain, until
from released import released

import aioflow
from aioflow import FIFOQueue, Pipeline, merge, pipe

pytestmark = pytest.mark.real_time
COUNT = 1000


async def same(item):
    return item


async def stall(item):
    await asyncio.Event().wait()


@pytest.fixture
async def backend(server):
    async with aioflow.connect(server.url) as backend:
        yield backend


async def source_of(backend, kind):
    if kind == "barrier":
        source = await backend.barrier("source", [int, object], [(), ()])
        for place in range(2):
            await source.insert_many(place, range(COUNT), np.arange(COUNT))
    else:
        source = await backend.fifo_queue("source", None, *(("int64", ()) * (kind == "rows")))
        await source.enqueue_many(range(COUNT))
    await source.close()
    return source


JOBS = {
    "batch": lambda q, sink: Pipeline(q).batch(50).flat_map(list).run(sink),
    "map": lambda q, sink: Pipeline(q).map(same, workers=32).run(sink),
    "merge": lambda q, sink: Pipeline(merge(q)).map(lambda pair: pair[1], window=64).run(sink),
    "pipe": lambda q, sink: pipe(q, same, sink, workers=32, ordered=True),
}


@pytest.mark.parametrize("kind", ["objects", "rows"])
@pytest.mark.parametrize("job", JOBS)
async def test_far_fewer_scripts_than_elements(server, backend, job, kind):
    source, sink = await source_of(backend, kind), await backend.fifo_queue("sink")
    before = server.scripts_run()
    await JOBS[job](source, sink)
    assert server.scripts_run() - before < COUNT / 3
    assert await sink.dequeue_many(COUNT, timeout_ms=0) == list(range(COUNT))
    await until(source, leased=0, total_out=COUNT)


async def test_a_borrower_leaves_waiting_readers_their_share(backend):
    q = await backend.fifo_queue("q")
    run = asyncio.create_task(Pipeline(q).map(stall, workers=32).run())
    await until(q, waiting_readers=1)
    reads = asyncio.gather(*(q.dequeue(timeout_ms=5000) for _ in range(3)))
    await until(q, waiting_readers=4)
    await q.enqueue_many(range(8))
    assert await reads == [2, 3, 4]
    await cancel(run)


async def test_a_sink_whose_enqueue_is_patched_gets_each_value_through_it(backend, monkeypatch):
    sink = await backend.fifo_queue("sink")
    enqueue = sink.enqueue
    monkeypatch.setattr(sink, "enqueue", lambda value: enqueue(-value))
    await Pipeline([1, 2, 3]).run(sink)
    assert await drain(sink) == [-1, -2, -3]


async def test_so_does_one_whose_class_is_patched(backend):
    sink = await backend.fifo_queue("sink")
    with mock.patch.object(type(sink), "enqueue", autospec=True) as enqueue:
        await Pipeline([1, 2]).run(sink)
    assert enqueue.await_args_list == [mock.call(sink, 1), mock.call(sink, 2)]
    assert await drain(sink) == []


async def test_a_barrier_too(server, backend):
    source, sink = await source_of(backend, "barrier"), FIFOQueue()
    before = server.scripts_run()
    await Pipeline(source).map(same, workers=32).run(sink)
    assert server.scripts_run() - before < COUNT / 3
    assert await drain(sink) == [(0, n, (n, n)) for n in range(COUNT)]


@pytest.mark.parametrize("width", [0, 1, 300])
@pytest.mark.parametrize("seed", range(3))
async def test_each_element_of_a_grant_ends_by_itself(server, backend, width, seed):
    """Rows share a piece, inline or in a blob, which is cut wherever their fates differ."""
    rng, done = random.Random(seed), []
    fates = [rng.choice(["done", "failed", "held"]) for _ in range(40)]
    dtypes, shapes = ["int64", "float32"], [(), (width,)]
    q = await backend.fifo_queue("q", None, dtypes, shapes, max_attempts=1)
    await q.enqueue_many((np.arange(40), np.zeros((40, width))))

    async def meet_fate(row):
        if fates[row[0]] == "failed":
            raise KeyError(int(row[0]))
        await (stall if fates[row[0]] == "held" else same)(done.append(row[0]))

    pipeline = Pipeline(q).map(meet_fate, workers=40, ordered=False, on_error="release")
    run = asyncio.create_task(pipeline.run())
    await until(q, leased=fates.count("held"), size=0)
    await cancel(run)

    def those(fate):
        return [n for n in range(40) if fates[n] == fate]

    assert [row[0] for row in await drain(q)] == those("held")
    letters = [(each.value[0], each.reason) async for each in q.dead_letters]
    assert sorted(letters) == [(n, f"KeyError: {n}") for n in those("failed")]
    await until(q.dead_letters, leased=0)
    assert server.keys("*blob*") == []


async def test_elements_before_an_unreadable_one_come_out_first(server, backend):
    Unknown = dataclasses.make_dataclass("Unknown", [])
    async with aioflow.connect(server.url, types=[Unknown]) as writer:
        await (await writer.fifo_queue("q")).enqueue_many([0, 1, 2, Unknown(), 4])
    q, sink = await backend.fifo_queue("q"), FIFOQueue()
    with pytest.raises(aioflow.InvalidArgumentError, match="Unknown"):
        await Pipeline(q).map(same, workers=8).run(sink)
    assert await drain(sink) == [0, 1, 2]
    await until(q, size=2, leased=0)


async def test_a_value_that_the_sink_refuses_fails_alone_and_in_its_turn(backend):
    q, sink = await backend.fifo_queue("q", max_attempts=1), await backend.fifo_queue("sink")
    await q.enqueue_many(range(8))
    with pytest.raises(aioflow.InvalidArgumentError, match="would not come back"):
        await Pipeline(q).map(lambda n: same(object() if n == 5 else n), workers=8).run(sink)
    assert await drain(sink) == [0, 1, 2, 3, 4]
    assert await drain(q) == [6, 7]
    assert [each.value async for each in q.dead_letters] == [5]


@pytest.mark.parametrize("size", [1, 5000])
async def test_a_full_sink_takes_what_fits_and_the_rest_goes_back(server, backend, size):
    q, sink = await backend.fifo_queue("q"), await backend.fifo_queue("sink", 3)
    await q.enqueue_many(range(20))
    run = asyncio.create_task(Pipeline(q).map(lambda n: same([n] * size), workers=8).run(sink))
    await until(sink, size=3, waiting_writers=1)
    first = await sink.dequeue_many(2)
    await until(sink, size=3, waiting_writers=1)
    await cancel(run)
    assert [row[0] for row in first + await drain(sink)] == [0, 1, 2, 3, 4]
    assert await drain(q) == list(range(5, 20))
    await until(sink, leased=0)
    assert server.keys("*blob*") == []


async def test_the_released_client_serves_a_bulk_read_and_shares_the_queue(server, backend):
    q, sink = await backend.fifo_queue("q", None, "int64", ()), FIFOQueue()
    run = asyncio.create_task(Pipeline(q).batch(8).run(sink))
    await until(q, waiting_readers=1)
    async with released("0.2").connect(server.url) as old_backend:
        old = await old_backend.open("q")
        await old.enqueue_many(range(13))
        await until(old, leased=5, total_out=8)
        await cancel(run)
        assert await old.dequeue_many(5) == pytest.approx(range(8, 13))
    assert await drain(sink) == [list(range(8))]
