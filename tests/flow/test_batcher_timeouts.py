"""`batch_timeout_ms`, and requests that submit again and again."""

import asyncio
import contextlib
import logging
import math
import threading

import anyio
import pytest
from helpers import now, start

import aioflow
from aioflow import Batcher, DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError


async def outcomes(*calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [type(each) if isinstance(each, BaseException) else each for each in results]


@pytest.fixture
def release():
    """What the hanging threads wait for."""
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.virtual_time
@pytest.mark.parametrize("isolate_errors", [False, True])
async def test_a_hanging_batch_is_cancelled_and_later_ones_run(isolate_errors):
    log = []

    async def fn(values):
        try:
            await asyncio.sleep(max(values))
        finally:
            await asyncio.sleep(0)
            log.append(values)
        return values

    settings = {"batch_timeout_ms": 2000, "isolate_errors": isolate_errors}
    async with Batcher(fn, max_batch_size=2, **settings) as batcher:
        began, answers = now(), await outcomes(*map(batcher.submit, [0, 99, 1.5, 0, 1.5]))
        assert answers == [DeadlineExceededError] * 2 + [1.5, 0, 1.5]
        assert (now() - began, (await batcher.statistics()).failed) == (5, 2)
    assert log == [[0, 99], [1.5, 0], [1.5]]


@pytest.mark.virtual_time
async def test_the_functions_own_deadline_error_is_still_isolated():
    async def fn(values):
        if "bad" in values:
            raise DeadlineExceededError("its own")
        return values

    async with Batcher(fn, max_batch_size=2, batch_timeout_ms=5, isolate_errors=True) as batcher:
        assert await outcomes(*map(batcher.submit, ["bad", 1])) == [DeadlineExceededError, 1]


@pytest.mark.real_time
@pytest.mark.parametrize("form", ["block", "decorator"])
async def test_a_hanging_thread_is_never_used_again(release, form):
    def fn(values):
        if values == ["hang"]:
            release.wait()
        return values

    async def use(submit):
        with pytest.raises(DeadlineExceededError, match="timed out after 300 ms"):
            await submit("hang")
        await asyncio.sleep(0.01)  # so that the worker rests
        assert await aioflow.batch(max_batch_size=1)(fn)("another's", timeout_ms=30_000)
        assert await outcomes(submit("hang"), submit(1)) == [DeadlineExceededError, 1]

    if form == "decorator":
        await use(aioflow.batch(max_batch_size=1, batch_timeout_ms=300)(fn))
    else:
        async with Batcher(fn, max_batch_size=1, batch_timeout_ms=300) as batcher:
            await use(batcher.submit)


@pytest.mark.real_time
async def test_too_many_hanging_threads_fail_batches_until_some_end(release, monkeypatch, caplog):
    monkeypatch.setattr("aioflow._workers.worker.MOST_ABANDONED", 3)

    def fn(values):
        release.wait()
        return values

    async with Batcher(fn, max_batch_size=1, batch_timeout_ms=20) as batcher:
        with caplog.at_level(logging.WARNING, "aioflow"):
            answers = await outcomes(*map(batcher.submit, range(4)))
        assert answers == [DeadlineExceededError] * 2 + [ResourceExhaustedError] * 2
        assert caplog.messages[0].endswith("give the function a timeout of its own")
        release.set()
        async with asyncio.timeout(30):
            while await outcomes(batcher.submit(1)) != [1]:
                await asyncio.sleep(0.001)


@pytest.mark.real_time
@pytest.mark.parametrize("is_async", [True, False])
async def test_each_step_of_a_stream_has_the_limit(release, is_async):
    closed = threading.Event()

    def plain(values):
        try:
            for step in range(values[0]):
                release.wait(None if step == 3 else 0.2)
                yield [step]
        finally:
            closed.set()

    async def asynchronous(values):
        try:
            for step in range(values[0]):
                await asyncio.sleep(math.inf if step == 3 else 0.2)
                yield [step]
        finally:
            closed.set()

    fn, chunks = asynchronous if is_async else plain, []
    async with Batcher(fn, max_batch_size=1, batch_timeout_ms=500) as batcher:
        with pytest.raises(DeadlineExceededError):
            async with batcher.stream(9) as stream:
                async for chunk in stream:
                    chunks.append(chunk)
        assert chunks == [0, 1, 2] and closed.is_set() == is_async
        release.set()
        assert await asyncio.to_thread(closed.wait, 30)
        async with batcher.stream(1) as stream:
            assert [chunk async for chunk in stream] == [0]


@pytest.mark.real_time
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("last", ["another chunk", aioflow.DONE], ids=["left", "done"])
async def test_a_generators_clean_up_has_the_limit_too(release, caplog, is_async, last):
    def plain(values):
        try:
            yield values
            while True:
                yield [last]
        finally:
            release.wait()

    async def asynchronous(values):
        try:
            yield values
            while True:
                yield [last]
        finally:
            await asyncio.Event().wait()

    fn = asynchronous if is_async else plain
    async with Batcher(fn, max_batch_size=1, batch_timeout_ms=300) as batcher:
        for value in range(2):
            async with batcher.stream(value, timeout_ms=30_000) as stream:
                assert await anext(stream) == value
        assert "clean-up ran out of time" in caplog.text


@pytest.mark.virtual_time
async def test_a_clean_up_that_hangs_again_is_cancelled_again_unless_it_is_shielded():
    ended = []

    async def fn(values):
        try:
            yield ["one too", "many"]
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(2)
                ended.append("shielded")
            for _ in range(2):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
            ended.append("hanging")

    batcher = Batcher(fn, max_batch_size=1, batch_timeout_ms=1000)
    async with batcher, batcher.stream(1) as stream:
        with pytest.raises(InvalidArgumentError):
            await anext(stream)
    assert ended == ["shielded", "hanging"]


@pytest.mark.virtual_time
async def test_a_clean_end_waits_no_longer_than_the_limit():
    async def fn(values):
        await asyncio.Event().wait()

    async with Batcher(fn, max_batch_size=1, batch_timeout_ms=1000) as batcher:
        calls = [await start(batcher.submit(n)) for n in range(2)]
    assert await outcomes(*calls) == [DeadlineExceededError] * 2


@pytest.mark.parametrize("bad", [0, -1, math.nan, "soon", True])
def test_a_bad_limit_is_refused(bad):
    with pytest.raises(InvalidArgumentError, match="batch_timeout_ms"):
        Batcher(list, max_batch_size=1, batch_timeout_ms=bad)


@pytest.mark.virtual_time
async def test_a_late_request_shares_the_next_step_with_those_under_way():
    batches = []

    async def step(values):
        batches.append("".join(sorted(values)))
        await asyncio.sleep(1)
        return values

    async def generate(name, delay, steps):
        await asyncio.sleep(delay)
        for _ in range(steps):
            await batcher.submit(name)

    async with Batcher(step, max_batch_size=8) as batcher:
        await asyncio.gather(generate("a", 0, 5), generate("b", 0.5, 3), generate("c", 2.5, 1))
    assert batches == ["a", "ab", "ab", "abc", "a"]


def test_done_is_the_type_of_its_one_value():
    assert list(aioflow.Done) == [aioflow.DONE]
