"""What a step's `setup` makes for a worker on the loop.

A task of its own holds it. A context manager may contain a task group, which cancels the task that
entered it when a child fails. In the worker's task, that would look like one item's failure.
"""

import asyncio
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from contextvars import Context
from typing import Any

from aioflow._workers.calls import resolve
from aioflow._workers.cancelling import Canceller, run_uncancelled, wait_until_done
from aioflow._workers.functions import is_awaitable
from aioflow._workers.resources import Setup


class LoopResource:
    """It begins to open at once."""

    value: Any

    def __init__(self, setup: Setup, context: Context, name: str) -> None:
        self._setup, self._exits = setup, AsyncExitStack()
        loop = asyncio.get_running_loop()
        self._opening_ended: asyncio.Future[None] = loop.create_future()
        self._opening_error: BaseException | None = None
        self._released: asyncio.Future[None] = loop.create_future()
        self._canceller = Canceller()
        self._task = asyncio.Task(self._run(context), loop=loop, name=name)
        self._canceller.attach(self._task)

    async def wait_for_opening(self) -> None:
        await self._opening_ended

    def take_error(self) -> BaseException | None:
        """Return what the opening raised in place of giving `value`, once."""
        error, self._opening_error = self._opening_error, None
        return error

    async def close(self) -> None:
        """Cancel the set-up if it is still under way. Nothing cancels the exit."""
        self._canceller.stop()
        resolve(self._released)
        await wait_until_done([self._task])

    async def _run(self, context: Context) -> None:
        is_open = False
        try:
            self.value = await self._canceller.run(self._open(), context)
            is_open = True
            resolve(self._opening_ended)
            await run_uncancelled(self._hold(), context)
        except BaseException as error:
            if self._task.get_loop().is_closed():  # the task is being collected
                raise
            if is_open:
                self._setup.on_failure(error)
            else:
                self._opening_error = error
                resolve(self._opening_ended)

    async def _open(self) -> Any:
        made = self._setup.make()
        if isinstance(made, AbstractAsyncContextManager):
            return await self._exits.enter_async_context(made)
        if isinstance(made, AbstractContextManager):
            return self._exits.enter_context(made)
        return await made if is_awaitable(made) else made

    async def _hold(self) -> None:
        async with self._exits:
            await self._released
        if self._released.cancelled():  # by a scope within it, which has swallowed that
            raise RuntimeError("the context manager from setup has ended by itself")
