"""A task's calls into the loop of another thread."""

import asyncio
import threading

import pytest
from helpers import start, turns

from aioflow._flow.pipeline.unblocking import _read_through
from aioflow._workers.portal import PrivateLoop

pytestmark = pytest.mark.real_time


@pytest.fixture
def portal():
    loop = PrivateLoop("other loop", lambda: LookupError("ended"))
    loop.start()
    yield loop
    loop.stop()


async def test_a_cancellation_ends_the_call_before_it_comes_out(portal):
    ended = threading.Event()

    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    call = await start(portal.call_from_a_task(wait))
    await portal.call_from_a_task(lambda: asyncio.sleep(0))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert ended.is_set()


async def test_a_result_that_is_made_outranks_a_cancellation(portal):
    began, may_end = threading.Event(), threading.Event()

    async def make():
        began.set()
        may_end.wait()
        return "made"

    call = await start(portal.call_from_a_task(make))
    began.wait()
    call.cancel()
    may_end.set()
    assert await call == "made"


@pytest.mark.virtual_time
async def test_virtual_time_waits_for_a_call(portal):
    async with asyncio.timeout(1):
        assert await portal.call_from_a_task(lambda: asyncio.sleep(0.05, "late")) == "late"


async def test_a_generator_is_closed_though_its_step_is_cancelled_before_it_begins(portal):
    closed, may_go_on = threading.Event(), threading.Event()

    async def numbers():
        try:
            yield 1
            yield 2
        finally:
            closed.set()

    inner = numbers()
    reads = _read_through(portal, inner)
    assert await anext(reads) == 1
    portal.post(may_go_on.wait)
    step = await start(anext(reads))
    step.cancel()
    await turns(3)
    may_go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await step
    assert closed.is_set()


async def test_a_call_fails_when_the_loop_ends(portal):
    call = await start(portal.call_from_a_task(asyncio.Event().wait))
    portal.stop()
    with pytest.raises(LookupError, match="ended"):
        await call
    with pytest.raises(LookupError, match="ended"):
        await portal.call_from_a_task(asyncio.Event().wait)
