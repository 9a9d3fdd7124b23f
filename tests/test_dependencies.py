"""What aioflow needs of its libraries. CI also runs this on the lowest declared versions."""

import asyncio
import contextlib

import anyio
import pytest

import aioflow


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("last_is_caught", [False, True])
async def test_a_users_cancel_scope_leaves_no_cancellation_behind(times, last_is_caught):
    q = aioflow.FIFOQueue()
    with anyio.CancelScope() as scope:
        scope.cancel()
        for _ in range(times if last_is_caught else times - 1):
            with contextlib.suppress(asyncio.CancelledError):
                await q.dequeue()
        if not last_is_caught:
            await q.dequeue()
    assert asyncio.current_task().cancelling() == 0
