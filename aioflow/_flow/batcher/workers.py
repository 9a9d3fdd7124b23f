"""Running a batcher's batches: tasks that start when one is due, and end when none is."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

from aioflow._flow.batcher.requests import Request, Requests
from aioflow._flow.batcher.results import with_own_errors
from aioflow._waiting.measuring import observe, observers
from aioflow._waiting.task_driver import TaskDriver
from aioflow._workers.worker import Stopped, Worker

Compute = Callable[[Worker, list[Request]], Awaitable[None]]


class Workers:
    """Starts a task whenever a batch is due and fewer than `concurrency` are running."""

    def __init__(
        self, requests: Requests, compute: Compute, make_worker: Callable[[], Worker]
    ) -> None:
        self._requests, self._compute, self._make_worker = requests, compute, make_worker
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[asyncio.Task[None], Worker] = {}
        self._idle: list[Worker] = []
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
        """The task runs a turn later, so it chooses its batch once the others have submitted."""
        worker = self._idle.pop() if self._idle else self._make_worker()
        self._starting = task = worker.start(self._work(worker), f"{self._requests.label} worker")
        self._tasks[task] = worker
        task.add_done_callback(self._finished, context=Context())

    async def _work(self, worker: Worker) -> None:
        requests, pace = self._requests, TaskDriver()
        with contextlib.suppress(Stopped):
            while batch := requests.start_batch(self._now()):
                if self._starting is asyncio.current_task(self._loop):
                    self._starting = None
                    self._review()
                began = self._loop.time()
                try:
                    await self._compute(worker, batch)
                    await worker.recover()
                except BaseException as error:  # the run's end, or Ctrl-C: no caller may wait on
                    requests.answer(batch, with_own_errors([error] * len(batch)))
                    raise
                finally:
                    requests.end_batch()
                if observers and requests.names.name is not None:
                    self._observe(batch, began)
                if 0 < requests.lanes.count < requests.limits.max_batch_size:
                    await asyncio.sleep(0)  # callers that submit again at once join the next batch
                else:
                    await pace.pause()

    def _observe(self, batch: list[Request], began: float) -> None:
        names = self._requests.names
        observe(names, "batch_size", len(batch))
        observe(names, "batch_run", self._loop.time() - began)
        for request in batch:
            observe(names, "batch_wait", began - (request.arrived or began))

    def is_idle(self) -> bool:
        return not (self._tasks or self._requests.has_waiters())

    def _finished(self, task: asyncio.Task[None]) -> None:
        worker = self._tasks.pop(task)
        worker.rest()
        self._idle.append(worker)
        if task is self._starting:  # it found no batch, or was cancelled before it ran
            self._starting = None
        if not task.cancelled():
            task.exception()  # its callers have had it
        self._review()

    def abort(self, error: BaseException | None) -> None:
        """Fail every call that has no answer yet, and cancel the running batches."""
        self._requests.close_nowait(cancel=True, error=error)
        for worker in self._tasks.values():
            worker.stop()

    async def finish(self) -> None:
        """Wait until the closed batcher has nothing left to run, and end its threads."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        while self._idle:
            await self._idle.pop().close()
