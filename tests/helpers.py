import asyncio
import contextlib
import os
import socket
import tracemalloc
from pathlib import Path

import pytest

from aioflow import OutOfRangeError
from aioflow.testing import wait_until_idle

ROOT = Path(__file__).parent.parent


async def start(call):
    """Run a call as a task, until it and everything else waits or ends."""
    task = asyncio.ensure_future(call)
    await wait_until_idle()
    return task


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def drain(readable):
    """Close an object and return everything that is left in it."""
    await readable.close()
    return [item async for item in readable]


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
