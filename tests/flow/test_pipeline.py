"""Steps and their options, over plain iterables."""

import asyncio
import contextvars
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import prometheus_client
import pytest
from helpers import FrozenError, everything, frees_at_once, now, start, tracing_memory, turns

import aioflow
from aioflow import FIFOQueue, InvalidArgumentError, Pipeline

pytestmark = pytest.mark.virtual_time


async def same(item):
    return item


async def nap(seconds):
    await asyncio.sleep(seconds)
    return seconds


@pytest.mark.parametrize("executor", [None, "inline", "pool"])
async def test_every_kind_of_step(executor):
    with ThreadPoolExecutor(2) as pool:
        options = {"workers": 3, "executor": pool if executor == "pool" else executor}
        pipeline = (
            Pipeline(range(6))
            .map(lambda n: n + 1, **options)
            .filter(lambda n: n % 2, **options)
            .flat_map(lambda n: (n for _ in range(2)), **options)
            .branch({"text": str, "half": lambda n: n // 2}, **options)
            .batch(4)
        )
        rows = [{"text": str(n), "half": n // 2} for n in (1, 1, 3, 3, 5, 5)]
        assert await everything(pipeline) == await everything(pipeline) == [rows[:4], rows[4:]]


async def test_a_step_leaves_the_shorter_pipeline_as_it_was():
    short = Pipeline([1, 2])
    assert await everything(short.map(str)) == ["1", "2"]
    assert await everything(short) == [1, 2]


@pytest.mark.parametrize(("ordered", "expected"), [(True, [3, 1, 2]), (False, [1, 2, 3])])
async def test_order(ordered, expected):
    began = now()
    assert await everything(Pipeline([3, 1, 2]).map(nap, workers=3, ordered=ordered)) == expected
    assert now() - began == pytest.approx(3)


@pytest.mark.parametrize(("window", "held"), [(None, 8), (3, 3), (1, 1)])
async def test_a_slow_item_holds_up_no_more_than_the_window(window, held):
    started = []

    async def work(item):
        started.append(item)
        await asyncio.sleep(100 if item == 0 else 0)

    async with Pipeline(range(99)).map(work, workers=2, window=window).open():
        await asyncio.sleep(50)
    assert len(started) == held


@pytest.mark.parametrize("options", [{}, {"retries": 1}], ids=["queued", "plain"])
async def test_workers_limits_the_calls_in_threads_and_what_they_return(options):
    together, began = threading.Barrier(2), now()

    def work(item):
        together.wait(30)
        return asyncio.sleep(1, (item, threading.get_ident()))

    results = dict(await everything(Pipeline(range(8)).map(work, workers=2, **options)))
    assert list(results) == list(range(8)) and len(set(results.values())) == 2
    assert now() - began == pytest.approx(4)


async def test_flat_map_keeps_order_and_reads_lazily():
    made = []

    async def count_up(first):
        for n in itertools.count(first):
            made.append(n)
            yield n

    async with Pipeline([0, 1000]).flat_map(count_up, workers=2).open() as run:
        assert [await anext(run) for _ in range(50)] == list(range(50))
        await asyncio.sleep(1)
    assert len(made) == 50 + 2 * 17


async def test_branches_run_at_once_and_the_first_error_comes_out_as_itself():
    began = now()
    assert await everything(Pipeline([2]).branch({"a": nap, "b": nap})) == [{"a": 2, "b": 2}]
    with pytest.raises(ZeroDivisionError):
        await Pipeline([9]).branch({"a": nap, "b": lambda n: n / 0}, executor="inline").run()
    assert now() - began == pytest.approx(2)


async def test_seeded_shuffle_does_not_depend_on_timing():
    async def orders(delay):
        async def work(n):
            await asyncio.sleep(delay(n))
            return n

        return await everything(Pipeline(range(100)).map(work, workers=8).shuffle(20, seed=1))

    first = await orders(lambda n: n % 7)
    assert first == await orders(lambda n: 0) != sorted(first) == list(range(100))


async def test_batches_are_checked_and_padded():
    rows = Pipeline([[1], [1, 2], [3]])
    first, last = await everything(rows.batch(2, dtypes="int32", shapes=[None]))
    assert first.dtype == np.int32 and first.tolist() == [[1, 0], [1, 2]] and last.tolist() == [[3]]
    with pytest.raises(InvalidArgumentError, match=r"(?s)step 'batch'.*on the item \[1, 2\]"):
        await rows.batch(2, dtypes="int32", shapes=[1]).run()


async def test_drop_remainder_and_linger():
    report = await Pipeline(range(5)).batch(2, drop_remainder=True).run()
    assert (report.consumer.done, report.steps[0].failed) == (2, 1)
    slowing = Pipeline([1, 1, 9, 1]).map(nap).batch(3, linger_ms=5000)
    assert await everything(slowing) == [[1, 1], [9, 1]]


async def test_retries_back_off_and_each_try_has_its_timeout():
    starts = []

    async def flaky(item):
        starts.append(now())
        await asyncio.sleep(99 if len(starts) < 4 else 0)

    report = await Pipeline([0]).map(flaky, retries=3, timeout_ms=1000).run()
    assert (report.steps[0].done, report.steps[0].failed, report.steps[0].retried) == (1, 0, 3)
    for doubling, (earlier, later) in enumerate(itertools.pairwise(starts)):
        assert 0.05 * 2**doubling <= later - earlier - 1 <= 0.1 * 2**doubling
    with pytest.raises(aioflow.DeadlineExceededError, match="step 'nap' timed out after 5 ms"):
        await Pipeline([1]).map(nap, timeout_ms=5).run()


async def test_a_generator_that_has_given_results_is_not_retried():
    async def half_way(item):
        yield item
        raise KeyError

    assert await everything(Pipeline("ab").flat_map(half_way, retries=2, on_error="skip")) == [
        *"ab"
    ]


async def test_rate_is_shared_by_the_workers():
    async def when(item):
        return now()

    starts = await everything(Pipeline(range(9)).map(when, workers=4, rate_per_s=2))
    assert np.diff(starts) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "error", [KeyError(1), FrozenError(1), aioflow.OutOfRangeError("x"), SystemExit(3)], ids=repr
)
async def test_an_error_comes_out_as_itself(error):
    async def fail(item):
        raise error

    with pytest.raises(type(error)) as caught:
        await everything(Pipeline([7]).map(fail))
    assert caught.value is error and len(asyncio.all_tasks()) == 1
    if isinstance(error, Exception):
        assert error.__notes__ == ["In pipeline step 'fail', on the item 7"]


@pytest.mark.parametrize("executor", [None, "inline"])
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_what_would_look_like_the_end_is_an_error(kind, executor):
    def fail(item):
        raise kind

    with pytest.raises(RuntimeError) as caught:
        await everything(Pipeline([7]).map(fail, executor=executor))
    assert isinstance(caught.value.__cause__, kind)


async def test_skipping_and_handlers():
    seen = []

    async def remember(item, error):
        seen.append((item, type(error)))

    for policy in ("skip", remember, lambda item, error: seen.append(item)):
        async with Pipeline("1x2").map(int, on_error=policy).open() as run:
            assert [n async for n in run] == [1, 2]
        assert run.report().steps[0].failed == 1
    assert seen == [("x", ValueError), "x"]
    with pytest.raises(ZeroDivisionError):
        await Pipeline("x").map(int, on_error=lambda item, error: 1 / 0).run()


async def test_a_source_that_fails_lets_its_earlier_items_through():
    def source():
        yield from range(3)
        raise KeyError

    sink = FIFOQueue()
    with pytest.raises(KeyError):
        await Pipeline(source()).batch(2).run(sink)
    assert await sink.dequeue_many(2) == [[0, 1], [2]]


async def test_one_thread_opens_reads_and_closes_a_plain_source():
    threads, variable = [], contextvars.ContextVar("variable")

    def source():
        try:
            while True:
                threads.append(threading.current_thread())
                yield variable.get()
        finally:
            threads.append("closed in " + threading.current_thread().name)

    variable.set("the caller's")
    async with Pipeline(source()).open() as run:
        assert await anext(run) == "the caller's"
    assert threads.pop() == "closed in aioflow source"
    assert len(set(threads)) == 1 and not threads[0].is_alive()


async def test_leaving_early_closes_async_generators():
    closed = []

    async def endless(name="source"):
        try:
            while True:
                yield "step"
        finally:
            await asyncio.sleep(1)
            closed.append(name)

    async with Pipeline(endless()).flat_map(endless).open() as run:
        await anext(run)
    assert sorted(closed) == ["source", "step"] and len(asyncio.all_tasks()) == 1
    assert [item async for item in run] == []


async def test_awaitable_items_are_not_awaited():
    queues = [FIFOQueue(), FIFOQueue()]
    assert await everything(Pipeline(queues).batch(2).flat_map(iter)) == queues


@pytest.mark.parametrize("slow", ["source", "first", "second", "consumer"])
async def test_the_report_names_the_bottleneck(slow):
    def pause(name):
        return asyncio.sleep(4 if name == slow else 1)

    async def source():
        for n in range(200):
            await pause("source")
            yield n

    pipeline = Pipeline(source())
    for name in ("first", "second"):
        pipeline = pipeline.map(lambda _, name=name: pause(name), executor="inline", name=name)
    async with pipeline.open() as run:
        async for _ in run:
            await pause("consumer")
    report = run.report()
    assert report.bottleneck == slow and str(report).endswith(f"the bottleneck is {slow}")
    rows = report.source, *report.steps, report.consumer
    assert sorted(row.busy for row in rows) == pytest.approx([0.25, 0.25, 0.25, 1], abs=0.01)


async def test_progress_and_metrics(capsys):
    registry = prometheus_client.CollectorRegistry()
    aioflow.metrics.register_prometheus(registry)
    pipeline = Pipeline("1x2").map(int, on_error="skip", name="parse").map(str).map(str)
    async with pipeline.open(progress=True) as run:
        assert [item async for item in run] == ["1", "2"]
        labels = {"kind": "PipelineStep", "name": "parse", "container": ""}
        assert registry.get_sample_value("aioflow_out_total", labels) == 2
        assert registry.get_sample_value("aioflow_failed_total", labels) == 1
    shown = capsys.readouterr().err
    assert "parse: 100%" in shown and "1 failed" in shown and "str 2: 2it" in shown


@pytest.mark.parametrize("items", [1_000, 10_000])
@frees_at_once
async def test_memory_is_flat_with_an_endless_source_and_a_stalled_consumer(items):
    read = 0

    async def source():
        nonlocal read
        for read in itertools.count(1):  # noqa: B007
            yield bytes(1000)

    pipeline = Pipeline(source()).map(same, workers=4, ordered=False).shuffle(50).batch(10)
    async with pipeline.open() as run:
        with tracing_memory() as allocated:
            for _ in range(items // 10):
                await anext(run)
            await asyncio.sleep(3600)
            gc.collect()
            used, _ = allocated()
    assert read - items == 16 + 16 + 50 + 16 + 30 and used < 200_000


async def test_a_second_consumer_is_refused():
    async with Pipeline(FIFOQueue()).open() as run:
        first = await start(anext(run))
        with pytest.raises(RuntimeError, match="one consumer"):
            await anext(run)
    await turns(2)
    assert isinstance(first.exception(), StopAsyncIteration)


async def several(item):
    yield item


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        (str, {"workers": 0}, "workers"),
        (str, {"window": 1.5}, "window"),
        (str, {"retries": -1}, "retries"),
        (str, {"timeout_ms": "1"}, "timeout_ms"),
        (str, {"rate_per_s": 0}, "rate_per_s"),
        (str, {"executor": "gpu"}, "executor"),
        (str, {"on_error": "ignore"}, "on_error"),
        (str, {"on_error": "release"}, "max_attempts"),
        (3, {}, "callable"),
        (several, {}, "flat_map"),
        (same, {"executor": "process"}, "async"),
        (threading.Lock().acquire, {"executor": "process"}, "cannot be sent"),
    ],
)
def test_a_bad_setting_names_its_step(fn, options, cause):
    with pytest.raises(InvalidArgumentError, match=f"step 'mine': .*{cause}"):
        Pipeline([]).map(fn, name="mine", **options)


async def test_other_misuse():
    empty = Pipeline([])
    for mistake in (
        lambda: Pipeline(3),
        lambda: Pipeline(empty),
        lambda: Pipeline(pd.DataFrame({"a": [1]})),
        lambda: empty.branch([str]),
        lambda: empty.shuffle(0),
        lambda: empty.batch(0),
        lambda: empty.batch(2, dtypes="int32"),
        lambda: empty.batch(2, linger_ms=1, drop_remainder=True),
        lambda: list(Pipeline(FIFOQueue())),
    ):
        with pytest.raises(InvalidArgumentError):
            mistake()
    with pytest.raises(InvalidArgumentError, match="sink"):
        await empty.run([])
    with pytest.raises(InvalidArgumentError, match="must give an iterable"):
        await Pipeline([1]).flat_map(same).run()
    with pytest.raises(TypeError, match="no option 'worker'"):
        empty.map(str, worker=2)
    with pytest.raises(TypeError, match=r"pipeline\.open"):
        aiter(empty)
