"""The threads of a step whose calls may queue up, so that no thread waits for the loop.

A trip to a thread and back takes several times as long as a small call. Here a thread makes all the
calls that are queued, and the loop collects all the results that are there.
"""

import asyncio
import contextlib
import inspect
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from aioflow._flow.daemon_pool import DaemonPool
from aioflow._flow.pipeline.lanes import GRACE_SECONDS, Function, Lane, TimedInAThread
from aioflow._flow.pipeline.report import Stopwatch
from aioflow._flow.pipeline.window import Room


class Crew:
    def __init__(self, size: int, name: str) -> None:
        self._threads = DaemonPool(size, f"aioflow {name}")
        self.awaiting = Room(size)
        """Limits the calls whose results must be awaited in their turn."""
        self._shifts: set[asyncio.Future[None]] = set()
        self._size = size
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[asyncio.Future[Any], Callable[[], Any]]] = deque()
        self._outcomes: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._loop_is_told = False

    def run(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._calls.append((future, call))
        if len(self._shifts) < self._size:
            self._start_shift()
        return future

    def _start_shift(self) -> None:
        shift = self._loop.run_in_executor(self._threads, self._work)
        self._shifts.add(shift)
        shift.add_done_callback(self._shift_ended)

    def _shift_ended(self, shift: asyncio.Future[None]) -> None:
        self._shifts.discard(shift)
        if self._calls:
            self._start_shift()

    def _work(self) -> None:
        while True:
            try:
                future, call = self._calls.popleft()
            except IndexError:
                return
            if not future.cancelled():
                try:
                    self._outcomes.append((future, call(), None))
                except BaseException as error:
                    self._outcomes.append((future, None, error))
                self._tell_the_loop()

    def _tell_the_loop(self) -> None:
        if not self._loop_is_told:
            self._loop_is_told = True
            with contextlib.suppress(RuntimeError):  # it is closed
                self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._loop_is_told = False
        while self._outcomes:
            future, result, error = self._outcomes.popleft()
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)

    async def close(self) -> None:
        self._calls.clear()
        if self._shifts:
            await asyncio.wait(self._shifts, timeout=GRACE_SECONDS)
        self._threads.shutdown(wait=all(shift.done() for shift in self._shifts))


class CrewLane(Lane):
    def __init__(self, stopwatch: Stopwatch, crew: Crew) -> None:
        super().__init__(stopwatch)
        self._crew, self._timed = crew, TimedInAThread()

    async def call(self, fn: Function, argument: Any) -> Any:
        try:
            result = await self._crew.run(partial(self._timed.call, fn, argument))
        finally:
            self._stopwatch.seconds += self._timed.seconds
        if not inspect.isawaitable(result):
            return result
        try:
            await self._crew.awaiting.acquire()
        except asyncio.CancelledError:
            getattr(result, "close", lambda: None)()  # or it would warn that it was never awaited
            raise
        try:
            return await self.wait_for(result)
        finally:
            self._crew.awaiting.release()
