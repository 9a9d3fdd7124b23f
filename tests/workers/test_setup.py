"""`setup`: a resource for each worker, on the loop, in threads and in processes."""

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import anyio
import plans
import pytest
from helpers import cancel, cancel_at_every_turn, eventually, everything, turns
from plans import Fault, Resource

from aioflow import DeadlineExceededError, FIFOQueue, InvalidArgumentError, Pipeline

pytestmark = pytest.mark.real_loops


@pytest.fixture(params=["inline", None, "process"], ids=["loop", "thread", "process"])
def executor(request):
    before = set(threading.enumerate())
    yield request.param
    assert set(threading.enumerate()) <= before


@pytest.fixture
def long_grace(monkeypatch):
    for module in ("thread_worker", "process.worker"):
        monkeypatch.setattr(f"aioflow._workers.{module}.GRACE_SECONDS", 30)


def use(resource, item):
    resource.use()
    return item


async def use_on_the_loop(resource, item):
    return resource, item


async def until_noted(journal, topic):
    async def is_noted():
        return journal.read(topic)

    await eventually(is_noted)


@pytest.mark.parametrize("kind", ["map", "filter", "flat_map"])
async def test_a_worker_sets_up_once_where_its_calls_run(executor, journal, kind):
    def fn(resource, item):
        resource.use()
        return [item] if kind == "flat_map" else item

    step = getattr(Pipeline(range(1, 30)), kind)
    pipeline = step(fn, setup=partial(Resource, journal, "life"), executor=executor)
    for runs in (1, 2):
        assert await everything(pipeline) == list(range(1, 30))
        assert journal.read("life") == ["entered", "left"] * runs


@pytest.mark.parametrize("where", [None, "process"])
async def test_each_worker_has_a_resource_of_its_own(journal, where):
    def meet(resource, item):
        journal.note("met", item)
        journal.wait_for("met", 3)
        return resource.place

    setup = partial(Resource, journal, "life")
    places = await everything(Pipeline(range(9)).map(meet, setup=setup, workers=3, executor=where))
    assert len(set(places)) == 3
    assert journal.read("life") == ["entered"] * 3 + ["left"] * 3


async def test_a_threads_resource_is_freed_in_that_thread():
    threads = []

    class Tied:
        def __init__(self):
            threads.append(threading.get_ident())

        def __del__(self):
            threads.append(threading.get_ident())

    for _ in range(10):
        await Pipeline(range(3)).map(lambda _, n: n, setup=Tied).run()
    assert len(threads) == 20
    assert threads[::2] == threads[1::2]


async def test_no_item_means_no_setup(executor, journal):
    setup = partial(Resource, journal, "life")
    await Pipeline([]).map(use, setup=setup, executor=executor).run()
    assert journal.read("life") == []


async def test_setup_is_outside_the_timeout(executor):
    def load():
        time.sleep(0.6)
        return 10

    slow = Pipeline([1, 2]).map(lambda a, b: a + b, setup=load, timeout_ms=500, executor=executor)
    assert await everything(slow) == [11, 12]


class Both:
    """As a database driver's `connect`, it can be awaited or entered in either way."""

    def __await__(self):
        return asyncio.sleep(0, "awaited").__await__()

    def __enter__(self):
        return "entered"

    def __exit__(self, *_):
        pass

    async def __aenter__(self):
        return "entered async"

    async def __aexit__(self, *_):
        pass


async def test_what_is_entered_and_what_is_awaited():
    async def gives_a_manager():
        return both

    both = Both()
    for setup, resource in [
        (Both, "entered async"),
        (partial(contextlib.nullcontext, 1), 1),
        (partial(asyncio.sleep, 0, 2), 2),
        (gives_a_manager, both),
        (list, []),
    ]:
        assert await everything(Pipeline("a").map(use_on_the_loop, setup=setup)) == [
            (resource, "a")
        ]
    assert await everything(Pipeline("a").map(lambda got, _: got, setup=Both)) == ["entered"]


@pytest.mark.parametrize("error", [Fault("no model"), StopIteration(), SystemExit(3)], ids=repr)
async def test_a_failed_setup_ends_the_run_and_costs_no_attempt(executor, error):
    def setup():
        raise error

    queue = FIFOQueue(max_attempts=1)
    await queue.enqueue_many([1, 2])
    pipeline = Pipeline(queue).map(use, setup=setup, retries=2, on_error="skip", executor=executor)
    is_exit = isinstance(error, SystemExit)
    is_wrapped = isinstance(error, StopIteration) or (is_exit and executor == "process")
    with pytest.raises(RuntimeError if is_wrapped else type(error)) as caught:
        await pipeline.run()
    assert type(caught.value.__cause__ if is_wrapped else caught.value) is type(error)
    assert "In the setup of pipeline step 'use'" in caught.value.__notes__
    assert await queue.dequeue_many(2, timeout_ms=0) == [1, 2]


async def test_a_process_that_dies_in_its_setup_ends_the_run():
    dies = Pipeline([1]).map(use, setup=partial(os._exit, 7), executor="process", on_error="skip")
    with pytest.raises(BrokenProcessPool, match="exited with code 7"):
        await dies.run()


@pytest.mark.parametrize("how", ["thread timeout", "process timeout", "process death"])
async def test_a_replacement_sets_up_again(journal, how):
    def fn(resource, item):
        resource.use()
        if item == 1 and how == "process death":
            os._exit(1)
        if item == 1:
            journal.wait_for("released")
        return item

    where = None if how == "thread timeout" else "process"
    setup = partial(Resource, journal, "life")
    pipeline = Pipeline(range(3)).map(
        fn, setup=setup, timeout_ms=500, on_error="skip", executor=where
    )
    assert await everything(pipeline) == [0, 2]
    assert journal.read("life") == ["entered", "entered", "left"]
    if where is None:  # the thread that was given up keeps its resource until its call ends
        journal.note("released", None)
        journal.wait_for("life", 4)


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.usefixtures("long_grace")
async def test_a_thread_that_was_given_up_and_has_returned_is_left_within_the_run(is_replaced):
    returned, events = threading.Event(), []

    @contextlib.contextmanager
    def setup():
        is_first = not events
        events.append("entered")
        yield
        if is_first:
            time.sleep(0.05)
            raise Fault

    def fn(_, item):
        if item == 0:
            returned.wait(30)

    options = {"timeout_ms": 300, "on_error": lambda *_: returned.set()}
    with pytest.raises(Fault):
        await Pipeline(range(1 + is_replaced)).map(fn, setup=setup, **options).run()
    assert events == ["entered"] * (1 + is_replaced)


@pytest.mark.parametrize("where", ["loop", None, "process"])
@pytest.mark.usefixtures("long_grace")
async def test_a_setup_that_fails_after_its_step_has_ended_is_logged(journal, caplog, where):
    def setup():
        journal.note("began", None)
        journal.wait_for("ended")
        raise Fault

    async def async_setup():
        journal.note("began", None)
        try:
            await asyncio.Event().wait()
        finally:
            raise Fault

    if where == "loop":
        pipeline = Pipeline([1]).map(use_on_the_loop, setup=async_setup)
    else:
        pipeline = Pipeline([1]).map(use, setup=setup, executor=where)
    task = asyncio.create_task(pipeline.run())
    await until_noted(journal, "began")
    task.cancel()
    await turns(20)
    journal.note("ended", None)
    await asyncio.wait([task])
    assert task.cancelled()
    assert [type(record.exc_info[1]) for record in caplog.records] == [Fault]


async def test_a_replaced_threads_failed_exit_ends_a_run_that_would_go_on():
    returned, queue = threading.Event(), FIFOQueue()
    await queue.enqueue_many([0, 1])

    def fn(_, item):
        return returned.set() if item else returned.wait(30)

    with pytest.raises(Fault, match="not flushed"):
        await Pipeline(queue).map(fn, setup=fails_to_leave, timeout_ms=300, on_error="skip").run()


async def test_a_slow_exit_is_waited_for(executor, journal, monkeypatch):
    for module in ("thread_worker", "process.worker", "process.launch"):
        monkeypatch.setattr(f"aioflow._workers.{module}.GRACE_SECONDS", 0.3)

    @contextlib.contextmanager
    def setup():
        yield
        time.sleep(0.6)
        journal.note("left", None)

    await Pipeline([1]).map(lambda _, n: n, setup=setup, executor=executor).run()
    assert journal.read("left")


@pytest.mark.parametrize("where", [None, "process"])
@pytest.mark.usefixtures("long_grace")
async def test_an_early_end_lets_a_short_call_finish_and_then_leaves(journal, where):
    def fn(resource, item):
        journal.note("called", item)
        journal.wait_for("released")

    setup = partial(Resource, journal, "life")
    task = asyncio.create_task(Pipeline(range(9)).map(fn, setup=setup, executor=where).run())
    await until_noted(journal, "called")
    task.cancel()
    await turns(20)
    journal.note("released", None)
    await asyncio.wait([task])
    assert task.cancelled()
    assert (journal.read("called"), journal.read("life")) == ([0], ["entered", "left"])


@pytest.mark.parametrize("stuck_in", ["setup", "fn"])
async def test_an_early_end_kills_a_process_that_is_stuck(journal, stuck_in):
    def hang(where, *_):
        if where == stuck_in:
            journal.note("stuck", os.getpid())
            time.sleep(1000)

    stuck = Pipeline([1]).map(partial(hang, "fn"), setup=partial(hang, "setup"), executor="process")
    task = asyncio.create_task(stuck.run())
    await until_noted(journal, "stuck")
    await cancel(task)
    with pytest.raises(ProcessLookupError):
        os.kill(journal.read("stuck")[0], 0)


@contextlib.contextmanager
def fails_to_leave():
    yield
    raise Fault("not flushed")


async def test_a_failed_exit_comes_out(executor):
    with pytest.raises(Fault, match="not flushed") as caught:
        await Pipeline([1]).map(lambda _, n: n, setup=fails_to_leave, executor=executor).run()
    assert "In leaving the setup of pipeline step '<lambda>'" in caught.value.__notes__


@pytest.mark.usefixtures("long_grace")
async def test_a_failed_exit_comes_out_after_a_break_and_is_logged_after_an_error(executor, caplog):
    pipeline = Pipeline(range(99)).map(lambda _, n: n, setup=fails_to_leave, executor=executor)
    with pytest.raises(Fault, match="not flushed"):
        async with pipeline.open() as run:
            await anext(run)
    assert not caplog.records
    with pytest.raises(KeyError):
        async with pipeline.open() as run:
            raise KeyError(await anext(run))
    [record] = caplog.records
    assert isinstance(record.exc_info[1], Fault)


@pytest.mark.virtual_time
@pytest.mark.parametrize("after", range(30))
async def test_a_cancellation_at_any_turn_never_cuts_the_exit(after):
    events = []

    @contextlib.asynccontextmanager
    async def setup():
        await turns(2)
        events.append("entered")
        try:
            yield
        finally:
            await turns(3)
            events.append("left")

    task = asyncio.create_task(Pipeline(range(3)).map(use_on_the_loop, setup=setup).run())
    await turns(after)
    await cancel_at_every_turn(task)
    assert events in ([], ["entered", "left"])
    assert len(asyncio.all_tasks()) == 1


@pytest.mark.virtual_time
async def test_an_async_setup_that_hangs_is_cancelled_with_the_run():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await Pipeline([1]).map(use_on_the_loop, setup=asyncio.Event().wait).run()
    assert len(asyncio.all_tasks()) == 1


@pytest.mark.virtual_time
@pytest.mark.parametrize("group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_a_failure_in_a_resources_task_group_is_no_items_failure(group):
    async def keep_alive():
        await asyncio.sleep(1)
        raise Fault

    @contextlib.asynccontextmanager
    async def setup():
        async with group() as tasks:
            if group is asyncio.TaskGroup:
                tasks.create_task(keep_alive())
            else:
                tasks.start_soon(keep_alive)
            yield

    async def slow(_, item):
        await asyncio.sleep(10)

    skipped = []
    pipeline = Pipeline(range(5)).map(slow, setup=setup, on_error=lambda *why: skipped.append(why))
    with pytest.raises(ExceptionGroup) as caught:
        await pipeline.run()
    assert [type(each) for each in caught.value.exceptions] == [Fault]
    assert skipped == []


@pytest.mark.virtual_time
async def test_a_resource_whose_own_deadline_passes_ends_the_run():
    @contextlib.asynccontextmanager
    async def setup():
        with anyio.move_on_after(1):
            yield

    async def slow(_, item):
        await asyncio.sleep(10)

    with pytest.raises(RuntimeError, match="ended by itself"):
        await Pipeline([1]).map(slow, setup=setup).run()


@pytest.mark.parametrize("kind", ["map", "flat_map"])
async def test_each_call_starts_with_the_variables_that_setup_has_set(executor, kind):
    @contextlib.contextmanager
    def setup():
        token = plans.VARIABLE.set("from setup")
        yield
        plans.VARIABLE.reset(token)

    def fn(_, item):
        seen = plans.VARIABLE.get()
        plans.VARIABLE.set(item)
        return [seen] if kind == "flat_map" else seen

    pipeline = getattr(Pipeline([1, 2]), kind)(fn, setup=setup, executor=executor)
    later = pipeline.map(lambda seen: (seen, plans.VARIABLE.get(None)), executor="inline")
    assert await everything(later) == [("from setup", None)] * 2


@pytest.mark.virtual_time
async def test_a_timeout_on_the_loop_keeps_the_resource(journal):
    async def hang(resource, item):
        await asyncio.sleep(1)

    errors, setup = [], partial(Resource, journal, "life")
    options = {"timeout_ms": 10, "on_error": lambda _, error: errors.append(type(error))}
    await Pipeline(range(2)).map(hang, setup=setup, **options).run()
    assert errors == [DeadlineExceededError] * 2
    assert journal.read("life") == ["entered", "left"]


class AsyncOnly:
    async def __aenter__(self):
        pass

    async def __aexit__(self, *_):
        pass


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"setup": 3}, "setup must be a function or a class"),
        ({"setup": generator}, "contextlib.contextmanager"),
        ({"setup": partial(asyncio.sleep, 0)}, "fn must be an `async def`"),
        ({"setup": AsyncOnly}, "fn must be an `async def`"),
        ({"setup": contextlib.asynccontextmanager(async_generator)}, "fn must be an `async def`"),
        ({"setup": list, "executor": ThreadPoolExecutor(1)}, "an Executor"),
        ({"setup": partial(list, threading.Lock()), "executor": "process"}, "cannot be sent"),
    ],
)
def test_a_bad_setup_is_refused_when_the_step_is_added(options, complaint):
    with pytest.raises(InvalidArgumentError, match=f"step 'use': .*{complaint}"):
        Pipeline([]).map(use, **options)


@pytest.mark.parametrize("where", [None, "process"])
async def test_a_setup_that_turns_out_to_be_async_is_refused(where):
    with pytest.raises(InvalidArgumentError, match="fn must be an `async def`"):
        await Pipeline([1]).map(use, setup=lambda: asyncio.sleep(0), executor=where).run()


def test_a_branch_takes_no_setup():
    with pytest.raises(TypeError, match="no option 'setup'"):
        Pipeline([]).branch({"a": use}, setup=list)
