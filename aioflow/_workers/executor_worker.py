"""A worker whose calls run in a user's `Executor`."""

import asyncio
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from aioflow._workers.calls import Backlog, Call, Function
from aioflow._workers.functions import call_in_own_context, discard, is_awaitable
from aioflow._workers.resources import bound
from aioflow._workers.worker import Worker, WorkerSettings

_NOT_STARTED = object()


class ExecutorWorker(Worker):
    def __init__(self, settings: WorkerSettings, executor: Executor) -> None:
        super().__init__(settings)
        self._executor = executor
        self._running: Future[Any] | None = None
        self._running_until: float | None = None
        self._wanted: object = None
        """Stands for the call whose outcome it waits for."""

    async def work(self, backlog: Backlog) -> Call | None:
        await self.recover()
        while backlog.waiting and not self.gate.shut_by and not self.is_stopped:
            call, began = backlog.waiting.popleft(), self.loop.time()
            try:
                await self._make(call, backlog)
            finally:
                call.seconds = self.loop.time() - began
                self.stopwatch.seconds += call.seconds
            if call.error is not None or call.is_awaitable:
                return call
            if call.result is _NOT_STARTED:
                backlog.put_back([call])
                break
            backlog.done.append(call)
            if backlog.doorbell is not None:
                backlog.doorbell.ring()
        return None

    async def _make(self, call: Call, backlog: Backlog) -> None:
        try:
            is_in_this_process = isinstance(self._executor, ThreadPoolExecutor)
            self._wanted = wanted = object()
            behind_the_gate = partial(self._call_behind_the_gate, wanted)
            make = behind_the_gate if is_in_this_process else call_in_own_context
            future = self._executor.submit(make, bound(backlog.fn, None), call.value)
        except Exception as error:
            call.error = error
            return
        self._running, timeout = future, self.settings.timeout
        if timeout is not None:
            self._running_until = self.loop.time() + timeout - backlog.spent
        try:
            call.error = await self._wait_until_ended(future)
        except BaseException:
            future.cancel()
            future.add_done_callback(_discard_result)
            raise
        finally:
            self._wanted = None
        if call.error is None:
            call.result = future.result()
            call.is_awaitable = backlog.awaits and is_awaitable(call.result)

    def _call_behind_the_gate(self, wanted: object, fn: Function, value: Any) -> Any:
        """In one of the executor's threads, for which the call may have had to queue."""
        if self.gate.shut_by:
            return _NOT_STARTED
        try:
            return call_in_own_context(fn, value)
        except BaseException:
            if self._wanted is wanted:  # else nobody would open it again
                self.gate.shut(self)
            raise

    async def recover(self) -> None:
        if self._running is not None:
            await self._wait_until_ended(self._running)

    async def _wait_until_ended(self, future: Future[Any]) -> BaseException | None:
        """Return its error, which may be the timeout."""
        await self.wait_for_thread(future, interruptible=True, until=self._running_until)
        self._running = None
        if future.done():
            return asyncio.CancelledError() if future.cancelled() else future.exception()
        if future.cancel():
            return self.timeout_error()
        error = self.abandon(future)
        future.add_done_callback(_discard_result)
        return error


def _discard_result(future: Future[Any]) -> None:
    if not future.cancelled() and future.exception() is None:
        discard(future.result())
