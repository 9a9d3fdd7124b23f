"""A batcher's function among odd errors, decorators and loops."""

import asyncio
import contextvars
import functools
import inspect
import threading

import anyio
import pytest
from helpers import start

import aioflow
from aioflow import Batcher
from aioflow._flow.batcher.requests import Request

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exit_fails_one_batch(kind, is_async):
    def plain(rows):
        if rows == ["exit"]:
            raise kind
        return rows

    async def on_the_loop(rows):
        return plain(rows)

    fn = aioflow.batch(max_batch_size=1)(on_the_loop if is_async else plain)
    other = aioflow.batch(max_batch_size=1)(list)
    with pytest.raises(RuntimeError) as caught:
        fn.blocking("exit")
    assert type(caught.value.__cause__) is kind
    assert (fn.blocking(1), other.blocking(2)) == (1, 2)


async def test_an_exit_in_a_stream_fails_one_batch():
    def steps(rows):
        yield rows
        raise SystemExit

    async with Batcher(steps, max_batch_size=1) as batcher:
        for value in (1, 2):
            async with batcher.stream(value) as chunks:
                assert await anext(chunks) == value
                with pytest.raises(RuntimeError, match="SystemExit"):
                    await anext(chunks)


async def test_one_batch_does_not_see_the_context_of_another():
    variable = contextvars.ContextVar("variable", default=None)

    async def fn(rows):
        before = variable.get()
        variable.set(rows)
        return [before]

    async with Batcher(fn, max_batch_size=1) as batcher:
        assert await asyncio.gather(*map(batcher.submit, range(3))) == [None] * 3


async def test_a_method_under_another_decorator_or_called_through_its_class():
    def logged(fn):
        @functools.wraps(fn)
        async def wrapper(*args, **options):
            return await fn(*args, **options)

        return wrapper

    class Base:
        @aioflow.batch(max_batch_size=8)
        async def size(self, rows):
            return [(self, len(rows))] * len(rows)

        wrapped = logged(size)

    a, b = Base(), Base()
    calls = a.size(1), Base.size(a, 2), a.wrapped(3), a.wrapped(value=4), Base.size(b, 5)
    assert await asyncio.gather(*calls) == [(a, 4)] * 4 + [(b, 1)]
    assert list(inspect.signature(a.size).parameters) == ["value", "priority", "timeout_ms"]
    with pytest.raises(TypeError, match="takes one value"):
        await a.size(1, 2)


@pytest.mark.parametrize("timeout_ms", [None, 30_000])
def test_a_blocking_call_outlives_the_loop_that_it_joined(timeout_ms):
    loop, results = asyncio.new_event_loop(), []

    @aioflow.batch(max_batch_size=1)
    async def fn(rows):
        if rows == ["stop"] and asyncio.get_running_loop() is loop:
            loop.stop()
            await asyncio.sleep(99)
        return rows

    caller = threading.Thread(
        target=lambda: results.append(fn.blocking("stop", timeout_ms=timeout_ms))
    )
    loop.run_until_complete(fn(1))
    loop.call_soon(caller.start)
    loop.run_forever()
    caller.join(30)
    assert results == ["stop"]
    with asyncio.Runner(loop_factory=lambda: loop):
        pass


def test_a_blocking_submit_times_out_while_its_loop_stands_still():
    batcher = Batcher(list, max_batch_size=1)
    with asyncio.Runner() as runner:
        runner.run(batcher.__aenter__())
        with pytest.raises(aioflow.DeadlineExceededError, match="does not answer"):
            batcher.blocking.submit(1, timeout_ms=1)
        runner.run(batcher.__aexit__(None, None, None))


async def test_callers_that_leave_a_stream_take_linear_time(monkeypatch):
    looks, is_wanted = [], Request.is_wanted
    monkeypatch.setattr(Request, "is_wanted", lambda self: looks.append(1) or is_wanted(self))
    closed = asyncio.Event()

    async def steps(rows):
        try:
            yield rows
            await asyncio.Event().wait()
        finally:
            closed.set()

    async def read(batcher):
        async with batcher.stream(0) as chunks:
            await anext(chunks)

    async with Batcher(steps, max_batch_size=300) as batcher:
        await (await start(asyncio.gather(*(read(batcher) for _ in range(300)))))
        await closed.wait()
    assert len(looks) <= 2 * 300


@pytest.mark.real_time
async def test_a_plain_function_can_call_back_through_anyio():
    def fn(value):
        anyio.from_thread.check_cancelled()
        return anyio.from_thread.run(asyncio.sleep, 0, value)

    sink = aioflow.FIFOQueue()
    await aioflow.pipe([1], fn, sink)
    async with Batcher(fn, max_batch_size=1) as batcher:
        assert (await sink, await batcher.submit(2)) == (1, 2)


def test_instances_and_loops_share_their_threads():
    class Model:
        @aioflow.batch(max_batch_size=1)
        def thread(self, rows):
            return [threading.current_thread()]

    assert len({asyncio.run(Model().thread(0)) for _ in range(20)}) == 1


async def test_a_function_takes_no_instance():
    with pytest.raises(TypeError, match="takes one value"):
        await aioflow.batch(max_batch_size=1)(lambda rows: rows)(1, 2)
