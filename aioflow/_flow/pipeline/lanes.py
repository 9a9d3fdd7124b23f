"""Where one worker's calls run: on the loop, in a thread of its own, or in a user's executor."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any

from aioflow._flow.daemon_pool import DaemonPool
from aioflow._flow.pipeline.report import Stopwatch
from aioflow._flow.user_function import call_for_a_future

Function = Callable[[Any], Any]
GRACE_SECONDS = 1.0
"""How long the end of a run waits for a call in a thread, which nothing can stop."""


class Lane:
    """Makes one call at a time, on the loop, and times it."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._loop = asyncio.get_running_loop()

    async def prepare(self) -> None:
        """Do what should not count against the timeout of the next try."""

    async def call(self, fn: Function, argument: Any) -> Any:
        """Return the result, awaited if it can be."""
        began = self._loop.time()
        try:
            result = fn(argument)
            return await result if inspect.isawaitable(result) else result
        finally:
            self._stopwatch.seconds += self._loop.time() - began

    def wait_for(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        return Lane.call(self, lambda same: same, awaitable)

    def clean_up(self, step: Callable[[], object]) -> None:
        """Take a step where the calls run, after the last of them."""
        step()

    async def close(self) -> None:
        pass


class ExecutorLane(Lane):
    def __init__(self, stopwatch: Stopwatch, executor: Executor) -> None:
        super().__init__(stopwatch)
        self._executor = executor

    async def call(self, fn: Function, argument: Any) -> Any:
        run = self._loop.run_in_executor
        result = await self.wait_for(run(self._executor, call_for_a_future, fn, argument))
        return await self.wait_for(result) if inspect.isawaitable(result) else result


class TimedInAThread:
    """Times a call where it runs, so that a busy loop does not make it look slow."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        self.seconds = 0.0

    def call(self, fn: Function, argument: Any) -> Any:
        began = time.perf_counter()
        try:
            return self.context.run(call_for_a_future, fn, argument)
        finally:
            self.seconds = time.perf_counter() - began


class ThreadLane(Lane):
    """A thread whose call was given up is left to finish it, and a new one takes its place."""

    def __init__(self, stopwatch: Stopwatch, name: str) -> None:
        super().__init__(stopwatch)
        self._name = name
        self._thread: DaemonPool | None = None
        self._given_up = False

    async def call(self, fn: Function, argument: Any) -> Any:
        if self._thread is None or self._given_up:
            self._replace_thread()
        timed, began = self._timed, self._loop.time()
        try:
            result = await self._loop.run_in_executor(self._thread, timed.call, fn, argument)
        except asyncio.CancelledError:
            self._given_up, timed.seconds = True, self._loop.time() - began
            raise
        finally:
            self._stopwatch.seconds += timed.seconds
        return await self.wait_for(result) if inspect.isawaitable(result) else result

    def _replace_thread(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
        self._thread, self._given_up = DaemonPool(1, f"aioflow {self._name}"), False
        self._timed = TimedInAThread()

    def clean_up(self, step: Callable[[], object]) -> None:
        if self._thread is not None:
            self._thread.submit(self._timed.context.run, step)

    async def close(self) -> None:
        if self._thread is not None:
            await finish_in(self._thread, lambda: None, GRACE_SECONDS)


async def finish_in(thread: DaemonPool, step: Callable[[], object], timeout: float | None) -> None:
    """Give a thread its last step, and wait for it to end."""
    last = asyncio.get_running_loop().run_in_executor(thread, step)
    try:
        await asyncio.wait([last], timeout=timeout)
    finally:
        thread.shutdown(wait=last.done())
        last.cancel()
