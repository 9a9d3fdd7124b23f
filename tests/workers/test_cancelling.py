"""Async code is cancelled once, and never inside a shield, wherever aioflow runs it."""

import asyncio

import anyio
import pytest
from helpers import now

import aioflow
from aioflow import Batcher, Pipeline
from aioflow.testing import DeadlockError, run as run_in_virtual_time

pytestmark = pytest.mark.virtual_time


def as_a_generator(code):
    async def generator(*_):
        await code()
        yield [1]

    return generator


async def in_a_batcher(code):
    async with Batcher(lambda _: code(), max_batch_size=1) as batcher:
        await batcher.submit(1)


async def in_a_stream(code):
    async with (
        Batcher(as_a_generator(code), max_batch_size=1) as batcher,
        batcher.stream(1) as each,
    ):
        await anext(each)


def in_a_sink(code):
    class Sink:
        async def enqueue(self, value):
            await code()

    async def source():
        yield 1
        await asyncio.sleep(1)
        yield 0

    return Pipeline(source()).map(lambda n: 1 / n, executor="inline").run(Sink())


def with_timeout(step, fn):
    return getattr(Pipeline([1]), step)(fn, timeout_ms=1000).run()


USES = {
    "step": lambda code: Pipeline([1]).map(lambda _: code(), executor="inline").run(),
    "from a thread": lambda code: Pipeline([1]).map(lambda _: code()).run(),
    "branch": lambda code: Pipeline([1]).branch({"a": lambda _: code(), "b": str}).run(),
    "flat_map": lambda code: Pipeline([1]).flat_map(as_a_generator(code)).run(),
    "source": lambda code: Pipeline(as_a_generator(code)()).run(),
    "on_error": lambda code: Pipeline("x").map(int, on_error=lambda *_: code()).run(),
    "pipe": lambda code: aioflow.pipe([1], lambda _: code()),
    "batcher": in_a_batcher,
    "stream": in_a_stream,
}
ENDING_BY_THEMSELVES = {
    "step's timeout": lambda code: with_timeout("map", lambda _: code()),
    "flat_map's timeout": lambda code: with_timeout("flat_map", as_a_generator(code)),
    "sink": in_a_sink,
}


@pytest.fixture(params=[*ENDING_BY_THEMSELVES, *((u, h) for u in USES for h in ("task", "scope"))])
def cancel_after_a_second(request):
    async def run(code):
        began = now()
        if request.param in ENDING_BY_THEMSELVES:
            expected = ZeroDivisionError if request.param == "sink" else TimeoutError
            with pytest.raises(expected):
                await ENDING_BY_THEMSELVES[request.param](code)
        elif request.param[1] == "task":
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1):
                    await USES[request.param[0]](code)
        else:
            with anyio.move_on_after(1) as scope:
                await USES[request.param[0]](code)
            assert scope.cancelled_caught
        assert len(asyncio.all_tasks()) == 1 and not asyncio.current_task().cancelling()
        return now() - began

    return run


@pytest.mark.parametrize("in_a_child_task", [False, True])
async def test_a_clean_up_that_awaits_finishes(cancel_after_a_second, in_a_child_task):
    closed = []

    async def code():
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(1)
            await asyncio.sleep(1)
            closed.append(True)

    async def through_a_task():
        await asyncio.gather(code())

    seconds = await cancel_after_a_second(through_a_task if in_a_child_task else code)
    assert closed and seconds == pytest.approx(3, abs=0.5)


async def test_code_that_runs_on_is_cancelled_until_it_ends(cancel_after_a_second):
    async def code():
        for _ in range(4):
            try:
                await asyncio.sleep(99)
            except asyncio.CancelledError:
                continue
        await asyncio.sleep(99)

    assert await cancel_after_a_second(code) == pytest.approx(6, abs=0.5)


async def test_nothing_is_cancelled_inside_a_shield(cancel_after_a_second):
    reached = []

    async def code():
        with anyio.CancelScope(shield=True), anyio.CancelScope():
            await asyncio.sleep(20)
            reached.append("the shield's end")
        await asyncio.sleep(0)
        reached.append("beyond")

    assert await cancel_after_a_second(code) == pytest.approx(20)
    assert reached == ["the shield's end"]


async def test_a_shield_around_the_run_does_not_keep_its_sink_waiting():
    with anyio.CancelScope(shield=True), pytest.raises(ZeroDivisionError):
        await in_a_sink(asyncio.Event().wait)


async def test_a_timeout_and_then_the_end_of_the_run_are_one_cancellation():
    closed = []

    async def work(_):
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(2)
            closed.append(True)

    async with Pipeline([1]).map(work, timeout_ms=1000).open():
        await asyncio.sleep(2)
    assert closed


async def test_a_generators_close_is_never_cancelled():
    closed = []

    async def endless(*_):
        try:
            while True:
                yield 1
        finally:
            await asyncio.sleep(60)
            closed.append(True)

    with anyio.move_on_after(1):
        async with Pipeline(endless()).flat_map(endless).open():
            await asyncio.sleep(99)
    assert len(closed) == 2


async def test_a_call_that_swallows_its_timeout_does_not_harm_the_next():
    async def work(item):
        try:
            await asyncio.sleep(item)
        except asyncio.CancelledError:
            return "late"
        return asyncio.current_task().cancelling()

    async with Pipeline([9, 0.9, 0.9]).map(work, timeout_ms=1000).open() as run:
        assert [result async for result in run] == ["late", 0, 0]


def test_a_deadlock_names_the_line_in_the_step():
    async def stuck(_):
        await aioflow.FIFOQueue(name="never").dequeue()

    with pytest.raises(DeadlockError, match=r"(?s)in stuck.*dequeue\(\) on FIFOQueue 'never'"):
        run_in_virtual_time(Pipeline([1]).map(stuck).run())


@pytest.mark.parametrize("retries", [0, 1])
async def test_no_call_starts_while_a_fatal_timeout_cleans_up(retries):
    starts, cancelled = [], []

    async def work(item):
        starts.append(now())
        try:
            await asyncio.sleep(0.3 if item else 99)
        except asyncio.CancelledError:
            cancelled.append(now())
            await asyncio.sleep(2)
            raise

    options = {"workers": 2, "window": 99, "retries": retries, "timeout_ms": 1000}
    with pytest.raises(TimeoutError):
        await Pipeline(range(99)).map(work, **options).run()
    assert cancelled[retries] - 0.3 <= max(starts) <= cancelled[retries]


@pytest.mark.parametrize("use", USES)
def test_the_loops_shutdown_is_the_one_cancellation(use):
    closed = []

    async def code():
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(1)
            closed.append(True)

    async def main():
        jobs = [asyncio.create_task(USES[use](code)) for _ in range(10)]
        await asyncio.sleep(1)
        return jobs

    assert all(job.done() for job in run_in_virtual_time(main())) and len(closed) == 10
