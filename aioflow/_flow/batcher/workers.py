"""Running a batcher's batches: tasks that start when one is due, and end when none is."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

import anyio

from aioflow._flow.batcher.requests import Request, Requests
from aioflow._waiting.measuring import observe, observers
from aioflow._waiting.task_driver import TaskDriver

Compute = Callable[[list[Request]], Awaitable[None]]


class Workers:
    """Starts a task whenever a batch is due and fewer than `concurrency` are running."""

    def __init__(self, requests: Requests, compute: Compute) -> None:
        self._requests, self._compute = requests, compute
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._scopes: set[anyio.CancelScope] = set()
        self._starting: asyncio.Task[None] | None = None
        """The task that has yet to choose its first batch."""
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = self._rang_for = -math.inf
        requests.open(self._loop, self._review)

    def _review(self) -> None:
        if self._starting or len(self._tasks) == self._requests.limits.concurrency:
            return
        due = self._requests.lanes.due_at()
        if self._timer is not None and due != self._timer_due:
            self._timer.cancel()
            self._timer = None
        if due <= self._now():
            self._start()
        elif due < math.inf and self._timer is None:
            self._timer_due = due
            self._timer = self._loop.call_at(due, self._ring, context=Context())

    def _now(self) -> float:
        return max(self._loop.time(), self._rang_for)  # a loop may run a timer a little early

    def _ring(self) -> None:
        self._timer, self._rang_for = None, self._timer_due
        self._review()

    def _start(self) -> None:
        # Not `create_task`: an eager task would choose its batch before the others have submitted.
        name = f"{self._requests.label} worker"
        task = asyncio.Task(self._work(), loop=self._loop, name=name, context=Context())
        self._starting = task
        self._tasks.add(task)
        task.add_done_callback(self._finished, context=Context())

    async def _work(self) -> None:
        requests, pace = self._requests, TaskDriver()
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                while batch := requests.start_batch(self._now()):
                    if self._starting is asyncio.current_task(self._loop):
                        self._starting = None
                        self._review()
                    began = self._loop.time()
                    try:
                        await self._compute(batch)
                    finally:
                        requests.end_batch()
                    if observers and requests.names.name is not None:
                        self._observe(batch, began)
                    await pace.pause()
            finally:
                self._scopes.remove(scope)

    def _observe(self, batch: list[Request], began: float) -> None:
        names = self._requests.names
        observe(names, "batch_size", len(batch))
        observe(names, "batch_run", self._loop.time() - began)
        for request in batch:
            observe(names, "batch_wait", began - (request.arrived or began))

    def is_idle(self) -> bool:
        return not (self._tasks or self._requests.has_waiters())

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if task is self._starting:  # it found no batch, or was cancelled before it ran
            self._starting = None
        if not task.cancelled() and task.exception() is not None:  # such as SystemExit
            self.abort(task.exception())
        self._review()

    def abort(self, error: BaseException | None) -> None:
        """Fail every call that has no answer yet, and cancel the running batches."""
        self._requests.close(cancel=True, error=error)
        for scope in self._scopes:
            scope.cancel()

    async def finish(self) -> None:
        """Wait until the closed batcher has nothing left to run."""
        while self._tasks:
            await asyncio.wait(self._tasks)
