"""A write that commits while its task is cancelled returns, and the cancellation is not lost."""

import asyncio
import contextlib
import itertools

import anyio
import pytest
from helpers import turns
from servers import Proxy

import aioflow

pytestmark = pytest.mark.real_loops


@contextlib.asynccontextmanager
async def no_deadline():
    yield lambda: None


@contextlib.asynccontextmanager
async def asyncio_deadline():
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as scope:
            yield lambda: scope.reschedule(-1)


@contextlib.asynccontextmanager
async def anyio_deadline():
    with anyio.CancelScope() as scope:
        yield scope.cancel


async def nothing():
    pass


async def a_wait():
    await asyncio.sleep(0.001)


def expired(deadline, seconds):
    async def step():
        async with deadline() as expire:
            expire()
            await asyncio.sleep(seconds)

    return step


DEADLINES = [no_deadline, asyncio_deadline, anyio_deadline]
NEXT = [nothing, a_wait, *(expired(each, s) for each in DEADLINES[1:] for s in (0, 60))]
ORDERS = [["expire"], ["cancel"], ["cancel", "expire"], ["expire", "cancel"]]


@pytest.mark.parametrize("deadline", DEADLINES)
async def test_task_ends_cancelled_if_and_only_if_it_was(server, deadline):
    async def write(inside, after):
        async with deadline() as acts["expire"]:
            await q.enqueue(None)
            returned.append(1)
            await inside()
        await after()
        await turns(8)

    async with Proxy(server) as proxy, aioflow.connect(proxy.url) as backend:
        q, acts, returned = await backend.fifo_queue("q"), {}, [1]
        await q.enqueue(None)  # so that the server has the script
        # With no write at all, an expired asyncio deadline in an expired anyio one leaks out.
        within = NEXT[1:] if deadline is not anyio_deadline else [a_wait, *NEXT[-2:]]
        steps = [*((nothing, step) for step in NEXT), *((step, nothing) for step in within)]
        cases = list(itertools.product(steps, ORDERS, (0, 3), (None, "shutdown")))
        for case in cases:
            (inside, after), order, gap, message = case
            await q.size()
            proxy.replies_pass.clear()
            task = asyncio.create_task(write(inside, after))
            acts["cancel"] = lambda task=task, message=message: task.cancel(message)
            await proxy.reply_is_held.wait()
            for act in order:
                acts[act]()
                await turns(gap)
            proxy.replies_pass.set()
            await asyncio.wait([task])
            assert task.cancelled() if "cancel" in order else task.result() is None, case
        assert await q.size() == len(returned) == len(cases) + 1
