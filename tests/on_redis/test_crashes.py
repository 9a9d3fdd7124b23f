"""What a crashed process held runs alone, so that only the element that kills it dies."""

import asyncio
import contextlib
import signal
import time

import msgpack
import pytest
from helpers import cancel, drain, until
from released import released
from servers import Proxy
from test_process_life import program

import aioflow
from aioflow import FIFOQueue, Pipeline
from aioflow._flow.pipeline.source import BorrowingSource
from aioflow._waiting.seam import LoanTerms
from aioflow._waiting.task_driver import this_thread

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]


@pytest.mark.parametrize("shape", ["map", "pipe", "batches", "shuffle and batch", "merge"])
@pytest.mark.mostly_slow(quick_one_in=3)
async def test_only_the_element_that_kills_becomes_a_dead_letter(server, backend, shape):
    jobs, others = [await backend.fifo_queue(n, max_attempts=2) for n in ("jobs", "other jobs")]
    await jobs.enqueue_many(range(20))
    await others.enqueue_many(range(100, 110 if shape == "merge" else 100))
    for q in (jobs, others):
        await q.close()
    for status in (-signal.SIGKILL, -signal.SIGKILL, 0):
        async with program("die_of_one", server.url, shape) as worker:
            assert await worker.wait() == status, await worker.stderr.read()
        for q in (jobs, others):
            await until(q, leased=0)
    assert [each async for each in jobs.dead_letters] == [(3, 2, "its holder died")]
    assert (await jobs.statistics()).total_out == 19 and (await others.statistics()).dead == 0


async def test_a_crash_among_others_takes_nobodys_last_attempt(server, backend):
    jobs, _ = [await backend.fifo_queue(n, max_attempts=2) for n in ("jobs", "other jobs")]
    await jobs.enqueue_many(range(6))
    with pytest.raises(KeyError):
        async with jobs.lease(6):
            raise KeyError
    await jobs.close()
    for status in (-signal.SIGKILL, -signal.SIGKILL, 0):
        async with program("die_of_one", server.url, "map") as worker:
            assert await worker.wait() == status, await worker.stderr.read()
        await until(jobs, leased=0)
    assert [each async for each in jobs.dead_letters] == [(3, 3, "its holder died")]
    assert (await jobs.statistics()).total_out == 5


@contextlib.asynccontextmanager
async def doomed_client(server, q, connect=aioflow.connect):
    """Give `q` through another client, which dies as the block ends. What it held is then back."""
    leased = (await q.statistics()).leased
    async with Proxy(server) as proxy:
        block = connect(proxy.url, lease_ms=300)
        yield await (await block.__aenter__()).open("q")
    await until(q, leased=leased)
    await block.__aexit__(None, None, None)


@pytest.fixture
def crash_with(server):
    """Returns a function after which a client has died, holding the first `count` elements."""

    async def crash(q, count):
        async with doomed_client(server, q) as doomed:
            await doomed.lease(count).__aenter__()

    return crash


@pytest.mark.parametrize("drop_remainder", [False, True])
async def test_a_running_pipeline_empties_itself_first(backend, crash_with, drop_remainder):
    q, sink, go_on = await backend.fifo_queue("q", max_attempts=3), FIFOQueue(), asyncio.Event()
    held = {}

    async def note(batch):
        held[batch[0]] = (await q.statistics()).leased
        return batch

    async def gate(number):
        await go_on.wait()
        return number

    pipeline = Pipeline(q).map(gate, window=1).batch(4, drop_remainder=drop_remainder).map(note)
    await q.enqueue_many(range(9))
    run = asyncio.create_task(pipeline.run(sink))
    await until(q, leased=3)
    await crash_with(q, 2)
    go_on.set()
    await q.close()
    await run
    assert held[3] == held[4] == 1
    rest = [[3], [4], [0, 1, 2, 5]] if drop_remainder else [[0, 1, 2], [3], [4], [5, 6, 7, 8]]
    assert await drain(sink) == rest


@pytest.mark.parametrize("has_started", [False, True])
async def test_a_crash_buries_a_marked_element_only_once_it_has_started(
    server, backend, crash_with, has_started
):
    q, started, go_on = await backend.fifo_queue("q", max_attempts=2), FIFOQueue(), asyncio.Event()

    async def work(name):
        await started.enqueue(name)
        await (go_on if name == "other" else asyncio.Event()).wait()

    await q.enqueue_many(["marked", "other"])
    async with Proxy(server) as first, Proxy(server) as second:
        blocks = [aioflow.connect(proxy.url, lease_ms=300) for proxy in (first, second)]
        holder, worker = [await (await block.__aenter__()).open("q") for block in blocks]
        await holder.lease().__aenter__()
        run = asyncio.create_task(Pipeline(worker).map(work, workers=4).run())
        assert await started.dequeue() == "other"
        await first.__aexit__(None, None, None)
        await until(q, leased=2, waiting_readers=0)
        for _ in range(10):  # more round trips than it takes to start an element
            await worker.statistics()
        assert await started.size() == 0
        if has_started:
            go_on.set()
            assert await started.dequeue() == "marked"
    await until(q, leased=0)
    await cancel(run)
    for block in blocks:
        await block.__aexit__(None, None, None)
    assert await drain(q) == ([] if has_started else ["marked", "other"])
    assert [each.value for each in await drain(q.dead_letters)] == ["marked"] * has_started


@pytest.fixture
def short_time_alone(monkeypatch):
    monkeypatch.setattr("aioflow._flow.pipeline.source._LEAST_TIME_ALONE", 0)


@pytest.mark.parametrize("marked", [1, 3])
async def test_elements_that_wait_for_each_other_all_finish_after_a_crash(
    backend, crash_with, short_time_alone, marked
):
    q, sink, meeting = (
        await backend.fifo_queue("q", max_attempts=2),
        FIFOQueue(),
        asyncio.Barrier(3),
    )

    async def meet(number):
        await meeting.wait()
        return number

    await q.enqueue_many(range(3))
    await crash_with(q, marked)
    await q.close()
    await Pipeline(q).map(meet, workers=3).run(sink)
    assert await drain(sink) == [0, 1, 2] and (await q.statistics()).dead == 0


@pytest.mark.parametrize("ordered", [False, True])
async def test_they_need_no_wider_window_for_it(backend, crash_with, short_time_alone, ordered):
    q, sink = await backend.fifo_queue("q", max_attempts=2), FIFOQueue()
    meeting = asyncio.Barrier(2)

    async def meet(number):
        await meeting.wait()
        return number

    await q.enqueue_many(range(2))
    await crash_with(q, 2)
    await q.close()
    await Pipeline(q).map(meet, workers=2, window=2, ordered=ordered).batch(2).run(sink)
    assert sorted(await drain(sink)) == [[0], [1]]


async def test_a_held_element_may_wait_for_a_marked_one(server, backend, short_time_alone):
    q, sink, meeting = (
        await backend.fifo_queue("q", max_attempts=2),
        FIFOQueue(),
        asyncio.Barrier(2),
    )

    async def meet(name):
        await meeting.wait()
        return name

    await q.enqueue_many(["marked", "other"])
    async with Proxy(server) as proxy:
        block = aioflow.connect(proxy.url, lease_ms=300)
        holder = await (await block.__aenter__()).open("q")
        await holder.lease().__aenter__()
        run = asyncio.create_task(Pipeline(q).map(meet, workers=2).run(sink))
        await until(q, leased=2)
    await q.close()
    await run
    await block.__aexit__(None, None, None)
    assert await drain(sink) == ["other", "marked"] and (await q.statistics()).dead == 0


async def borrow_one(q):
    """As a pipeline does."""
    [loan] = await this_thread.driver.run(q._flow_storage.borrow_op(LoanTerms()), None)
    return loan


async def time_alone(q):
    loan = await borrow_one(q)
    loan.put_back()
    await until(q, leased=0)
    return loan.time_alone


@pytest.mark.parametrize("second_survives", [False, True])
async def test_extra_attempts_end_and_last_longer_for_what_ran_for_its_whole_time(
    server, backend, crash_with, monkeypatch, second_survives
):
    q, started = await backend.fifo_queue("q", max_attempts=2), FIFOQueue()
    until_holding = BorrowingSource._until_holding

    def with_no_patience(source, loans, limit):
        is_the_second = len(source.ledger) == 2 and loans == 0
        return until_holding(source, loans, 3600 if is_the_second and not second_survives else 0)

    async def work(name):
        await started.enqueue(name)
        await asyncio.Event().wait()

    monkeypatch.setattr(BorrowingSource, "_until_holding", with_no_patience)
    await q.enqueue_many(["a", "b"])
    await crash_with(q, 2)
    for _ in range(7 if second_survives else 4):
        async with Proxy(server) as proxy:
            block = aioflow.connect(proxy.url, lease_ms=300)
            worker = await (await block.__aenter__()).open("q")
            run = asyncio.create_task(Pipeline(worker).map(work, workers=2).run())
            assert [await started.dequeue() for _ in range(2)] == ["a", "b"]
            if second_survives:
                await until(q, waiting_readers=1)
        await until(q, leased=0)
        await cancel(run)
        await block.__aexit__(None, None, None)
    assert await drain(q) == ([] if second_survives else ["a"])
    dead = sorted(letter[:2] for letter in await drain(q.dead_letters))
    assert dead == ([("a", 8), ("b", 8)] if second_survives else [("b", 5)])


async def test_an_element_that_kills_before_it_can_start_dies_after_three_more_attempts(
    server, backend
):
    q = await backend.fifo_queue("q", max_attempts=2)
    await q.enqueue("too large to fetch")
    for _ in range(5):
        assert await q.size() == 1
        async with doomed_client(server, q) as doomed:
            await borrow_one(doomed)
    assert await drain(q.dead_letters) == [("too large to fetch", 5, "its holder died")]


async def test_an_element_behind_two_that_wait_for_each_other_still_runs_alone(
    backend, crash_with, short_time_alone
):
    q, sink = await backend.fifo_queue("q", max_attempts=2), FIFOQueue()
    meeting = asyncio.Barrier(2)

    async def work(name):
        if name in "ab":
            return await meeting.wait()
        await sink.enqueue((name, (await q.statistics()).leased))

    await q.enqueue_many(list("abcd"))
    await crash_with(q, 4)
    await q.close()
    await Pipeline(q).map(work, workers=4).run()
    assert await drain(sink) == [("c", 1), ("d", 1)]


async def test_quick_crashes_do_not_make_the_time_alone_grow(backend, crash_with):
    q = await backend.fifo_queue("q", max_attempts=20)
    await q.enqueue("poison")
    longest_hold = 0
    for _ in range(4):
        began = time.time()
        await crash_with(q, 1)
        longest_hold = max(longest_hold, time.time() - began)
    assert 0 < await time_alone(q) <= 2 * longest_hold + 0.01


async def test_a_holder_that_was_idle_for_days_is_believed_step_by_step(server, backend):
    q = await backend.fifo_queue("q", max_attempts=9)
    await q.enqueue("held")
    for minutes in (10, 40, 160):
        async with doomed_client(server, q) as doomed:
            await borrow_one(doomed)
            [key] = server.admin.keys("*:calls")
            calls = server.admin.hgetall(key)
            [(name, packed)] = [each for each in calls.items() if b"given_at" in each[1]]
            grant = msgpack.unpackb(packed, raw=True)
            grant[b"given_at"] -= 3 * 24 * 3600 * 1000
            server.admin.hset(key, name, msgpack.packb(grant, use_bin_type=False))
        assert await time_alone(q) == 60 * minutes


async def test_a_grant_by_the_released_script_gives_the_shortest_time_alone(server, backend):
    q = await backend.fifo_queue("q", max_attempts=2)
    await q.enqueue("held")
    async with doomed_client(server, q, released("0.2").connect) as doomed:
        await doomed.lease().__aenter__()
    assert await time_alone(q) == 0


async def test_an_ordinary_failure_takes_the_mark_away(backend, crash_with):
    q = await backend.fifo_queue("q", max_attempts=5)
    await q.enqueue_many(range(3))
    await crash_with(q, 2)
    run = asyncio.create_task(Pipeline(q).map(lambda _: asyncio.Event().wait(), workers=3).run())
    await until(q, leased=1, waiting_readers=0)
    await cancel(run)
    with pytest.raises(KeyError):
        async with q.lease(), q.lease():
            raise KeyError
    run = asyncio.create_task(Pipeline(q).map(lambda _: asyncio.Event().wait(), workers=3).run())
    await until(q, leased=3)
    await cancel(run)


async def test_the_released_client_reads_marked_elements_and_keeps_the_marks(
    server, backend, crash_with
):
    q = await backend.fifo_queue("q", None, "int64", (), max_attempts=3)
    await q.enqueue_many(range(4))
    await crash_with(q, 3)
    async with released("0.2").connect(server.url) as old_backend:
        old = await old_backend.open("q")
        assert await old.dequeue() == 0
        lease = old.lease()
        assert await lease.__aenter__() == 1
        await lease.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)
        assert [info.statistics.dead for info in await old_backend.list()] == [0]
    await q.close()

    async def count_held(number):
        return number, (await q.statistics()).leased

    async with Pipeline(q).map(count_held, workers=4).open() as run:
        assert [each async for each in run] == [(1, 1), (2, 1), (3, 1)]
