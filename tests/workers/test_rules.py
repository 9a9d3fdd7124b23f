"""The rules for users' code, which are the same on the loop, in threads and in processes."""

import asyncio
import contextvars
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import plans
import pytest
from helpers import everything

import aioflow
from aioflow import Pipeline

pytestmark = pytest.mark.real_loops
OPTIONS = [{}, {"retries": 1}, {"timeout_ms": 60_000}, {"rate_per_s": 1e5}, {"ordered": False}]


class Place:
    """Adds steps whose functions are written as generators that yield the seconds to wait."""

    def __init__(self, name, executor):
        self.name = name
        self.executor = {"process": "process", "executor": executor}.get(name)

    def function(self, steps):
        def plain(item):
            running = steps(item)
            while True:
                try:
                    time.sleep(next(running))
                except StopIteration as end:
                    return end.value

        async def on_the_loop(item):
            running = steps(item)
            while True:
                try:
                    seconds = next(running)
                except StopIteration as end:
                    return end.value
                await asyncio.sleep(seconds)

        kinds = {"loop": on_the_loop, "awaitable from a thread": lambda item: on_the_loop(item)}
        return kinds.get(self.name, plain)

    def map(self, items, steps, **options):
        return Pipeline(items).map(self.function(steps), executor=self.executor, **options)


@pytest.fixture(params=["loop", "thread", "awaitable from a thread", "executor", "process"])
def place(request):
    before = set(threading.enumerate())
    with ThreadPoolExecutor(8) as executor:
        yield Place(request.param, executor)
    assert set(threading.enumerate()) <= before


def most_at_once(events):
    return max(itertools.accumulate(1 if event == "start" else -1 for event, _ in events))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
async def test_one_worker_starts_and_ends_its_calls_in_order(place, journal, options):
    def steps(item):
        journal.note("calls", ("start", item))
        yield 0.002 * (item % 2)
        journal.note("calls", ("end", item))
        return item

    assert await everything(place.map(range(12), steps, **options)) == list(range(12))
    assert journal.read("calls") == [(event, n) for n in range(12) for event in ("start", "end")]


async def test_as_many_items_are_in_work_as_there_are_workers(place, journal):
    def steps(item):
        journal.note("calls", ("start", item))
        while len(journal.read("calls")) < 3:
            yield 0.001
        journal.note("calls", ("end", item))

    await place.map(range(30), steps, workers=3).run()
    assert most_at_once(journal.read("calls")) == 3


@pytest.mark.parametrize("failing", [0, 9])
@pytest.mark.parametrize("on_error", ["raise", KeyError, lambda item, error: int("x")])
async def test_no_call_starts_after_the_one_that_ends_the_run(place, journal, on_error, failing):
    def steps(item):
        journal.note("calls", item)
        yield 0
        return int("x" if item == failing else "1")

    with pytest.raises(ValueError, match="invalid literal"):
        await place.map(range(99), steps, on_error=on_error).run()
    assert journal.read("calls") == list(range(failing + 1))


@pytest.mark.parametrize("place", ["thread", "process"], indirect=True)
async def test_other_workers_stop_even_while_the_loop_is_busy(place, journal):
    def steps(item):
        journal.note("calls", item)
        if item >= 20:
            journal.note("waiting", item)
            journal.wait_for("loop is busy")
            if item == 20:
                journal.note("failing", item)
                raise KeyError
            journal.wait_for("failing")
            yield 0.1

    run = asyncio.create_task(place.map(range(99), steps, workers=2, window=50).run())
    await asyncio.to_thread(journal.wait_for, "waiting", 2)
    journal.note("loop is busy", None)
    time.sleep(0.4)
    with pytest.raises(KeyError):
        await run
    assert len(journal.read("waiting")) == 2


async def test_calls_that_queue_in_an_executor_do_not_start_after_a_failure():
    called = []
    with ThreadPoolExecutor(1) as one, pytest.raises(ZeroDivisionError):
        await (
            Pipeline(range(9))
            .map(lambda n: called.append(n) or 1 / n, workers=8, executor=one)
            .run()
        )
    assert called == [0]


async def test_a_worker_starts_nothing_until_a_failure_is_decided(place, journal):
    def steps(item):
        journal.note("calls", item)
        yield 0
        return 1 / (item - 4)

    async def handle(item, error):
        await asyncio.sleep(0.01)
        journal.note("calls", "handled")

    await place.map(range(7), steps, retries=1, on_error=handle).run()
    assert journal.read("calls") == [0, 1, 2, 3, 4, 4, "handled", 5, 6]


@pytest.mark.parametrize("place", ["loop", "thread", "executor"], indirect=True)
async def test_a_branch_holds_its_worker_until_all_its_functions_have_ended(place, journal):
    def slow(item):
        journal.note("calls", ("start", item))
        yield 0.02
        journal.note("calls", ("end", item))

    async def slow_to_cancel(item):
        journal.note("calls", ("start", item))
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.01)
            journal.note("calls", ("end", item))

    def failing(item):
        while ("start", item) not in journal.read("calls"):
            yield 0.001
        raise KeyError

    first = slow_to_cancel if place.name == "loop" else place.function(slow)
    functions = {"slow": first, "failing": place.function(failing)}
    branch = Pipeline(range(5)).branch(functions, executor=place.executor, on_error="skip")
    assert (await branch.run()).steps[0].failed == 5
    assert most_at_once(journal.read("calls")) == 1


@pytest.mark.parametrize("callers", [None, "the caller's"])
async def test_what_one_item_sets_in_a_context_variable_the_next_does_not_see(place, callers):
    def steps(item):
        before = plans.VARIABLE.get(None)
        plans.VARIABLE.set(item)
        yield 0
        return before, plans.VARIABLE.get()

    context = contextvars.Context()
    if callers:
        context.run(plans.VARIABLE.set, callers)
    threads_inherit = (
        getattr(sys.flags, "thread_inherit_context", False) and place.name == "executor"
    )
    seen = callers if place.executor is None or threads_inherit else None
    results = await asyncio.create_task(everything(place.map(range(9), steps)), context=context)
    assert results == [(seen, item) for item in range(9)]


@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt, plans.Odd])
async def test_an_exception_comes_out_as_itself(place, kind):
    def steps(item):
        yield 0
        raise kind(3)

    is_wrapped = place.name == "process" and kind is SystemExit
    with pytest.raises(RuntimeError if is_wrapped else kind) as caught:
        await place.map([1], steps).run()
    error = caught.value.__cause__ if is_wrapped else caught.value
    assert (type(error), error.args) == (kind, (3,))


@pytest.mark.parametrize("place", ["thread", "executor", "process"], indirect=True)
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_what_would_look_like_the_end_is_an_error(place, kind):
    def fail(item):
        raise kind

    with pytest.raises(RuntimeError) as caught:
        await everything(Pipeline([1]).map(fail, executor=place.executor))
    assert type(caught.value.__cause__) is kind


async def test_a_timeout_costs_one_item(place, journal):
    def steps(item):
        while item == 5 and not journal.read("over"):
            yield 0.005
        return item

    errors = {}
    pipeline = place.map(range(12), steps, timeout_ms=700, on_error=errors.__setitem__)
    async with pipeline.open() as run:
        assert [item async for item in run] == [n for n in range(12) if n != 5]
    assert type(errors[5]) is aioflow.DeadlineExceededError and len(errors) == 1
    assert run.report().steps[0].abandoned == (place.name in ("thread", "executor"))
    journal.note("over", None)
    for thread in threading.enumerate():
        if thread.name.startswith("aioflow step"):
            thread.join(30)


# Threads that were given up


@pytest.mark.real_time
async def test_abandoned_threads_warn_once_and_end_the_run_at_a_thousand(caplog):
    released, threads = threading.Event(), []

    def hang(item):
        threads.append(threading.current_thread())
        released.wait()

    pipeline = Pipeline(range(5000)).map(hang, workers=50, timeout_ms=5, on_error="skip")
    try:
        with pytest.raises(aioflow.ResourceExhaustedError, match="'hang': 1,000 calls"):
            async with pipeline.open() as run:
                await anext(run)
    finally:
        released.set()
    for thread in threads:
        thread.join()
    assert 1000 <= run.report().steps[0].abandoned <= 1050
    assert ["51 calls" in record.message for record in caplog.records] == [True]


@pytest.mark.real_time
async def test_abandoned_threads_that_have_ended_do_not_count_against_the_limit(monkeypatch):
    monkeypatch.setattr("aioflow._workers.worker.MOST_ABANDONED", 3)
    gates, threads = [threading.Event() for _ in range(4)], {}

    def hang(item):
        threads[item] = threading.current_thread()
        gates[item].wait()

    async def release(item, error):
        gates[item].set()
        while item - 1 in threads and threads[item - 1].is_alive():
            await asyncio.sleep(0.001)

    report = await Pipeline(range(4)).map(hang, timeout_ms=5, on_error=release).run()
    assert report.steps[0].abandoned == 4


# Sources


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, plans.Odd])
async def test_whatever_a_source_raises_comes_out_as_itself_after_its_items(kind, is_async):
    error, got = kind(), []

    def plain():
        yield from range(3)
        raise error

    async def on_the_loop():
        for item in plain():
            yield item

    with pytest.raises(kind) as caught:
        async with Pipeline(on_the_loop() if is_async else plain()).map(abs).open() as run:
            async for item in run:
                got.append(item)
    assert caught.value is error and got == [0, 1, 2]
    with pytest.raises(kind):
        list(Pipeline(on_the_loop() if is_async else plain()))
    with pytest.raises(kind):
        await aioflow.pipe(plain(), abs)
