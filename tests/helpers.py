import asyncio
import contextlib
import dataclasses
import os
import socket
import sysconfig
import tracemalloc
from pathlib import Path

import pytest

from aioflow import OutOfRangeError
from aioflow.testing import wait_until_idle

ROOT = Path(__file__).parent.parent
needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python lacks memfd")
frees_at_once = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="this Python puts off freeing memory"
)


async def start(call):
    """Run a call as a task, until it and everything else waits or ends."""
    task = asyncio.ensure_future(call)
    await wait_until_idle()
    return task


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancel(*tasks):
    """Cancel tasks that are still running, and check that the cancellation is what comes out."""
    for task in tasks:
        assert task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(task.cancelled() for task in tasks), outcomes


async def cancel_at_every_turn(task):
    """It may be about to end by itself. If it is not, the cancellation must be what comes out."""
    was_running = task.cancel()
    while not task.done():
        await asyncio.sleep(0)
        task.cancel()
    assert task.cancelled() == was_running


async def drain(readable):
    """Close an object and return everything that is left in it."""
    await readable.close()
    return [item async for item in readable]


async def fail_a_lease(q, n=None, error=None):
    """Lease something, raise in the block, and return what was leased."""
    error = error or KeyError("bad")
    with contextlib.suppress(type(error)):
        async with q.lease(n) as value:
            raise error
    return value


async def everything(pipeline, **options):
    async with pipeline.open(**options) as run:
        return [item async for item in run]


async def ends(call):
    try:
        await call
    except OutOfRangeError:
        return True
    return False


def now():
    return asyncio.get_running_loop().time()


@contextlib.contextmanager
def tracing_memory():
    """Yield a function that, within the block, returns the bytes allocated now and at the peak."""
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


def missing(what):
    """Skip a test for want of something, except where everything must have been installed."""
    if os.environ.get("AIOFLOW_REQUIRE_ALL"):
        pytest.fail(f"{what}, and AIOFLOW_REQUIRE_ALL forbids skipping")
    pytest.skip(what)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def eventually(condition, seconds=30):
    """Wait for something that happens in another process. `condition` is an async function."""
    async with asyncio.timeout(seconds):
        while not await condition():
            await asyncio.sleep(0.005)


async def until(x, **wanted):
    async def reached():
        return wanted.items() <= vars(await x.statistics()).items()

    await eventually(reached)


async def waiting(x, call):
    """Start a call, and return once the object counts it among its waiters."""

    async def count():
        stats = await x.statistics()
        return stats.waiting_readers + stats.waiting_writers

    async def joined():
        return await count() > before

    before, task = await count(), asyncio.ensure_future(call)
    await eventually(joined)
    return task


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int
