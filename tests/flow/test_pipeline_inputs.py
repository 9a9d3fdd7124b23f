"""The kinds of sources, of `flat_map` results and of `on_error`."""

import asyncio
import contextlib
import io
import time

import anyio
import pandas as pd
import pytest
from helpers import drain, everything, start

import aioflow
from aioflow import FIFOQueue, InvalidArgumentError, Pipeline, StagingMap, merge
from aioflow.testing import wait_until_idle

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize("executor", [None, "inline"])
async def test_a_queue_that_a_plain_flat_map_returns_is_read_to_its_end(executor):
    queue = FIFOQueue()
    await queue.enqueue_many(["tea", "cake"])
    await queue.close()
    pipeline = Pipeline([queue]).flat_map(lambda each: each, executor=executor)
    assert await everything(pipeline) == ["tea", "cake"]


@pytest.mark.parametrize(
    "options",
    [{"workers": 3}, {"max_workers": 3, "retries": 1, "retry_on": OSError}, {"serial_by": str}],
)
@pytest.mark.parametrize("reads_of", [lambda q: q, merge], ids=["queue", "merge"])
async def test_nested_runs_that_borrow_from_one_queue_take_turns(options, reads_of):
    async def run_for(delay):
        await asyncio.sleep(delay)
        return Pipeline(reads_of(queue)).map(lambda _: delay, executor="inline")

    queue = await filled(range(200))
    await queue.close()
    pipeline = Pipeline([2, 1, 0]).flat_map(run_for, timeout_ms=2500, **{"workers": 2} | options)
    assert await everything(pipeline) == [2] * 200


async def test_a_nested_run_borrows_nothing_before_its_turn_and_is_not_timed_meanwhile():
    async def slowly():
        for number in range(3):
            await asyncio.sleep(1)
            yield number

    queue = await filled(["tea"])
    await queue.close()
    pipeline = Pipeline([slowly, lambda: Pipeline(queue)]).flat_map(
        lambda make: make(), workers=2, timeout_ms=1500, executor="inline"
    )
    async with pipeline.open() as run:
        assert await anext(run) == 0
        assert (await queue.statistics()).leased == 0
    assert await everything(pipeline) == [0, 1, 2, "tea"]


async def test_unordered_nested_runs_borrow_at_the_same_time():
    silent, queue = FIFOQueue(), await filled(["tea"])
    pipeline = Pipeline([silent, queue]).flat_map(Pipeline, workers=2, ordered=False)
    async with pipeline.open() as run:
        assert await anext(run) == "tea"


class OwnBatches(FIFOQueue):
    async def batches(self, n):
        async for batch in super().batches(n):
            yield batch


@pytest.fixture(params=["in one process", "a subclass", "stored"])
def blocking_queue(request, tmp_path):
    if request.param == "stored":
        with aioflow.connect(f"sqlite:///{tmp_path / 'queues.db'}") as backend:
            yield backend.fifo_queue("q")
    else:
        yield (OwnBatches if request.param == "a subclass" else FIFOQueue)(
            thread_safe=True
        ).blocking


BLOCKING_READS = [(lambda q: q, "tea"), (iter, "tea"), (lambda q: q.batches(1), ["tea"])]


@pytest.mark.parametrize(("reads_of", "first"), BLOCKING_READS)
def test_a_blocking_queue_that_flat_map_returns_is_read_to_its_end(blocking_queue, reads_of, first):
    blocking_queue.enqueue_many(["tea", "tea"])
    blocking_queue.close()
    pipeline = Pipeline([blocking_queue] * 2).flat_map(reads_of, workers=2)
    assert list(pipeline) == [first, first]


@pytest.mark.parametrize(("reads_of", "first"), [*BLOCKING_READS, (Pipeline, "tea")])
def test_flat_map_leaves_no_reader_on_a_blocking_queue(blocking_queue, reads_of, first):
    def until_readers(count):
        deadline = time.monotonic() + 20
        while blocking_queue.statistics().waiting_readers != count:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    blocking_queue.enqueue("tea")
    with Pipeline([blocking_queue]).flat_map(reads_of).open() as run:
        assert next(run) == first
        until_readers(1)
    until_readers(0)
    blocking_queue.enqueue("cake")
    assert blocking_queue.dequeue(timeout_ms=20_000) == "cake"


def test_flat_map_goes_on_with_an_overriding_iterator_that_has_begun():
    class Words(FIFOQueue):
        async def __aiter__(self):
            async for line in super().__aiter__():
                for word in line.split():
                    yield word

    queue = Words(thread_safe=True).blocking
    queue.enqueue_many(["tea and", "cake"])
    queue.close()
    words = iter(queue)
    assert next(words) == "tea"
    assert list(Pipeline([0]).flat_map(lambda _: words)) == ["and", "cake"]


async def filled(items, **settings):
    q = FIFOQueue(**settings)
    await q.enqueue_many(items)
    return q


async def value_of(pair):
    return pair[1]


class Squares:
    """It has no end of its own."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index**2


@pytest.mark.parametrize("executor", [None, "inline", "process"])
async def test_what_a_flat_map_may_return(executor):
    def flattened(fn):
        return everything(Pipeline([2, 1]).flat_map(fn, executor=executor))

    assert await flattened(lambda n: Pipeline(range(n)).map(str)) == ["0", "1", "0"]
    assert await flattened(lambda n: Squares()) == [0, 1, 4] * 2
    with pytest.raises(InvalidArgumentError, match=r'DataFrame.*to_dict\("records"\)'):
        await flattened(lambda n: pd.DataFrame({"a": [n]}))


async def test_an_inner_pipeline_ends_with_the_outer():
    async with Pipeline([1]).flat_map(lambda _: Pipeline(range(10**9)).map(abs)).open() as run:
        assert await anext(run) == 0
    assert len(asyncio.all_tasks()) == 1


async def test_a_source_with_only_a_length_and_items():
    sink = FIFOQueue()
    await aioflow.pipe(Squares(), abs, sink)
    assert await everything(Pipeline(Squares())) == await drain(sink) == [0, 1, 4]


@pytest.mark.parametrize("classes", [ValueError, (KeyError, ValueError)])
async def test_on_error_skips_the_classes_that_it_names(classes):
    assert await everything(Pipeline("1x2").map(int, on_error=classes)) == [1, 2]
    with pytest.raises(TypeError, match="on the item None"):
        await Pipeline(["x", None]).map(int, on_error=classes).run()
    with pytest.raises(InvalidArgumentError, match="exception class"):
        Pipeline([]).map(int, on_error=(ValueError, "skip"))


@pytest.mark.parametrize("wrap", [lambda m: m, iter])
def test_a_plain_loop_reads_a_blocking_map(url, aioflow_container, wrap):
    with aioflow.connect(url, container=aioflow_container) as backend:
        m = backend.staging_map("m")
        m.stage("k", 1)
        assert next(iter(Pipeline(wrap(m)))) == ("k", 1)
        backend.reset()


def test_a_plain_loop_reads_no_further_ahead_than_an_async_one():
    made = []

    def count_up(first):
        for n in range(first, first + 999):
            made.append(n)
            yield n

    with Pipeline([0]).flat_map(count_up, executor="inline").open() as run:
        for number in range(50):
            assert next(run) == number and len(made) <= number + 1 + 17


async def test_progress_is_drawn_as_often_as_tqdm_is_set_to(monkeypatch):
    import tqdm.auto

    log = io.StringIO()

    class Patient(tqdm.auto.tqdm):
        def __init__(self, **options):
            super().__init__(file=log, mininterval=3600, **options)

    monkeypatch.setattr(tqdm.auto, "tqdm", Patient)
    await Pipeline([1] * 50).map(asyncio.sleep).run(progress=True)
    assert log.getvalue().count("sleep:") == 2 and "50/50" in log.getvalue()


# Merged sources


@pytest.mark.parametrize("last", ["queue", "map"])
async def test_a_remainder_is_cut_only_when_all_have_ended(last):
    a, b, sink = await filled([1, 2]), FIFOQueue() if last == "queue" else StagingMap(), FIFOQueue()
    await a.close()
    run = await start(Pipeline(merge(a, b)).map(value_of).batch(3, drop_remainder=True).run(sink))
    for value in (3, 4):
        await (b.enqueue(value) if last == "queue" else b.stage(value, value))
        await wait_until_idle()
    await b.close()
    assert (await run).steps[1].failed == 1
    assert [len(batch) for batch in await drain(sink)] == [3] and await drain(a) == []


async def test_a_join_of_one_source_flushes_the_batch():
    a, b, sink = await filled([1, 2]), FIFOQueue(), FIFOQueue()
    run = await start(Pipeline(merge(a, b)).map(value_of).batch(9).run(sink))
    await a.join()
    await a.enqueue(3)
    await a.join()
    await a.close()
    await b.close()
    await run
    assert await drain(sink) == [[1, 2], [3]]


async def test_producers_that_join_before_they_close_lose_only_the_last_remainder():
    a, b, sink = FIFOQueue(), FIFOQueue(), FIFOQueue()

    async def produce(q, delay):
        async with q.writer():
            await asyncio.sleep(delay)
            await q.enqueue_many([delay, delay])
            await q.join()

    batches = Pipeline(merge(a, b)).map(value_of).batch(3, drop_remainder=True)
    await asyncio.gather(batches.run(sink), produce(a, 1), produce(b, 2))
    assert await drain(sink) == [[1, 1, 2]]


async def test_a_remainder_from_a_closed_source_goes_back():
    a, b = await filled([1, 2]), FIFOQueue()
    await a.close()
    async with Pipeline(merge(a, b)).batch(3, drop_remainder=True).open():
        await asyncio.sleep(1)
    assert await drain(a) == [1, 2]


async def test_two_runs_on_one_merge_do_not_wait_for_each_other():
    a, b, sink = await filled(range(5)), await filled(range(5, 10)), FIFOQueue()
    both = Pipeline(merge(a, b)).map(value_of).batch(99)
    runs = await start(asyncio.gather(both.run(sink), both.run(sink)))
    await a.close()
    await b.close()
    await runs
    assert sorted(n for batch in await drain(sink) for n in batch) == list(range(10))


async def test_release_works_if_every_source_counts_attempts():
    a, b = await filled(["x"], max_attempts=2), await filled(["1"], max_attempts=2)
    await a.close()
    await b.close()
    parsed = Pipeline(merge(a, b)).map(lambda pair: int(pair[1]), on_error="release")
    assert await everything(parsed) == [1] and (await a.dead_letters.dequeue()).attempts == 2
    with pytest.raises(InvalidArgumentError, match="max_attempts"):
        Pipeline(merge(a, FIFOQueue())).map(str, on_error="release")


async def test_a_pipe_closes_none_of_them_and_gives_back():
    a, b = await filled([1, 2]), await filled([3, 4])
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(1):
            await aioflow.pipe(merge(a, b), lambda pair: asyncio.sleep(9))
    assert not a.closed and not b.closed and (await drain(a), await drain(b)) == ([1, 2], [3, 4])


def test_a_plain_loop_borrows_only_from_what_is_thread_safe():
    safe, unsafe = FIFOQueue(thread_safe=True), FIFOQueue()
    for q in (safe, unsafe):
        q.enqueue_nowait(1)
    with contextlib.suppress(KeyError), Pipeline(merge(safe, unsafe)).batch(2).open() as run:
        assert next(run) == [(safe, 1), (unsafe, 1)]
        raise KeyError
    assert (safe.statistics_nowait().size, unsafe.statistics_nowait().total_out) == (1, 1)


def test_a_plain_loop_cannot_release_what_it_cannot_borrow():
    queues = FIFOQueue(max_attempts=2, thread_safe=True), FIFOQueue(max_attempts=2)
    with pytest.raises(InvalidArgumentError, match="thread_safe=True"):
        list(Pipeline(merge(*queues)).map(str, on_error="release"))


async def test_drain_keeps_what_a_stream_has_just_handed_over():
    send, receive = anyio.create_memory_object_stream()
    async with send, receive, Pipeline(receive).open() as run:
        await wait_until_idle()
        run.drain()
        send.send_nowait(1)
        assert [item async for item in run] == [1]
