"""The threads of a step whose calls may queue up, so that no thread waits for the loop.

A trip to a thread and back takes several times as long as a small call. Here a thread makes all the
calls that are queued, and the loop collects all the results that are there.
"""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from aioflow._flow.pipeline.lanes import GRACE_SECONDS, Function, Lane, TimedInAThread
from aioflow._flow.pipeline.report import Stopwatch
from aioflow._flow.pipeline.window import Room

_Call = tuple[asyncio.Future[Any], Callable[[], Any]]


class CrewThread(threading.Thread):
    """Virtual time finds the crews that are at work through these."""

    crew: "Crew"


class Crew:
    def __init__(self, size: int, name: str) -> None:
        self.loop = asyncio.get_running_loop()
        self.unfinished = 0
        self.awaiting = Room(size)
        """Limits the calls whose results must be awaited in their turn."""
        self._size, self._name = size, name
        self._threads: list[CrewThread] = []
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._outcomes: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._loop_is_told = False
        self._idle: asyncio.Event | None = None

    def run(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        if len(self._threads) < self._size:
            thread = CrewThread(target=self._work, name=f"aioflow {self._name}", daemon=True)
            thread.crew = self
            thread.start()
            self._threads.append(thread)
        future = self.loop.create_future()
        self.unfinished += 1
        self._calls.put((future, call))
        return future

    def _work(self) -> None:
        while self._make(self._calls.get()):
            if not self._loop_is_told:
                self._loop_is_told = True
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    self.loop.call_soon_threadsafe(self._collect)

    def _make(self, job: _Call | None) -> bool:
        if job is None:
            return False
        future, call = job
        try:
            self._outcomes.append((future, None if future.cancelled() else call(), None))
        except BaseException as error:
            self._outcomes.append((future, None, error))
        return True

    def _collect(self) -> None:
        self._loop_is_told = False
        while self._outcomes:
            future, result, error = self._outcomes.popleft()
            self.unfinished -= 1
            if future.cancelled():
                _discard(result)
            elif error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
        if self._idle is not None and not self.unfinished:
            self._idle.set()

    async def close(self) -> None:
        for _ in self._threads:
            self._calls.put(None)
        self._idle = asyncio.Event()
        with contextlib.suppress(TimeoutError):
            if self.unfinished:
                await asyncio.wait_for(self._idle.wait(), GRACE_SECONDS)
            for thread in self._threads:
                thread.join()


def _discard(result: Any) -> None:
    if inspect.iscoroutine(result):
        result.close()  # or it would warn that it was never awaited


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
            _discard(result)
            raise
        try:
            return await self.wait_for(result)
        finally:
            self._crew.awaiting.release()
