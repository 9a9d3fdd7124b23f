import asyncio

from aioflow import OutOfRangeError
from aioflow.testing import wait_until_idle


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
