"""The running `map`, `filter` and `branch`: what happens to an item in a step that has workers.

`fill` adds an item to the window and to the backlog. A worker takes it and makes the call. If that
simply succeeds, the item comes back through `backlog.done`. If not, the worker's task sees it
through: it awaits the result, tries again, or applies `on_error`. Then the window lets it go on.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

from aioflow._base.errors import DeadlineExceededError
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import END, Item, Marker
from aioflow._flow.pipeline.pacing import Pace, back_offs
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import CallStep, as_called
from aioflow._flow.pipeline.window import OrderedWindow, UnorderedWindow
from aioflow._workers.branch_worker import BranchWorker
from aioflow._workers.calls import Backlog
from aioflow._workers.functions import as_the_cause, is_awaitable
from aioflow._workers.pool import Pool, needs_the_loop
from aioflow._workers.worker import Stopped, Worker, WorkerSettings

T = TypeVar("T")


class CallStage(Stage):
    def __init__(self, engine: Engine, step: CallStep, upstream: Stage) -> None:
        self._most_workers = min(step.workers, step.window)
        super().__init__(engine, Tally(step.name, self._most_workers, len(step.functions)))
        self.step, self._input = step, upstream.ready
        settings = WorkerSettings(
            self.label,
            engine.context,
            workers=self._most_workers,
            timeout=step.timeout,
            waits_for_threads=step.waits_for_threads,
            allows_from_thread=step.allows_from_thread,
            abandoned=self.tally.abandoned,
        )
        self._pool = Pool(settings, step.executor, len(step.functions), run=step.runs.next())
        self._workers: list[Worker] = []
        self.backlog = Backlog(
            as_called(step, next(iter(step.functions.values()))), engine.doorbell
        )
        self.window = (OrderedWindow if step.ordered else UnorderedWindow)(self.window_output())
        self._pace = Pace(step.interval)
        self._starts_at_once = step.kind in ("map", "filter") and not step.interval
        """Whether a worker may go from one first try to the next without its task."""
        self._raises_timeouts = step.raises(DeadlineExceededError)
        self._unfinished = 0
        self._has_input_ended = False

    # On the way in and out

    def window_output(self) -> deque[Item]:
        return self.ready

    def room(self) -> int:
        return self.step.window - len(self.window) - len(self.ready)

    def fill(self) -> None:
        items = self._input
        taken: list[Item] = []
        for _ in range(min(self.room(), len(items))):
            item = items.popleft()
            if type(item) is Marker:
                self._start(taken)
                taken = []
                self._add_marker(item)
            else:
                taken.append(item)
        if taken:
            self._start(taken)

    def _start(self, items: list[Item]) -> None:
        self._unfinished += len(items)
        self.window.add(items)
        self.backlog.waiting.extend(items)
        without_a_worker = min(len(items), self.backlog.wake_workers())
        for _ in range(min(without_a_worker, self._most_workers - len(self._workers))):
            self._add_worker()

    def _add_marker(self, marker: Item) -> None:
        self.window.add_marker(marker)
        self._has_input_ended = marker is END
        self.finish([])
        self.engine.doorbell.ring()  # it took no room, so `fill` may take one more

    def collect(self) -> None:
        done = self.backlog.done
        if not done:
            return
        items = [done.popleft() for _ in range(len(done))]
        if self.step.kind == "filter":
            for item in items:
                if not item.result:
                    item.is_dropped = True
                    self.ledger.acknowledge(item.loans)
        else:
            for item in items:
                item.value = item.result
        self.tally.done += len(items)
        self.finish(items)

    def finish(self, items: list[Item]) -> None:
        self._unfinished -= len(items)
        self.window.finish(items)
        if self._has_input_ended and not self._unfinished:
            self._stop_workers()

    def drop(self, item: Item) -> None:
        """Finish with an item that has no result."""
        item.is_dropped = True
        self.finish([item])

    # Its workers

    def _add_worker(self) -> None:
        members = {}
        for place, (key, fn) in enumerate(self.step.functions.items()):
            called = as_called(self.step, fn)
            worker = self._pool.make_worker(called, needs_the_loop(fn))
            self.tally.stopwatches[place].append(worker.stopwatch)
            members[key] = worker, called
        if self.step.kind == "branch":
            worker = BranchWorker(self._pool.settings, members)
            self.tally.stopwatches[0].append(worker.stopwatch)
        self._workers.append(worker)
        self.engine.employ(worker, partial(self._work, worker))

    async def _work(self, worker: Worker) -> None:
        backlog = self.backlog
        while await backlog.wait():
            worker.is_timeout_fatal = self._raises_timeouts and not self.step.retries
            await worker.prepare()
            if self._starts_at_once:
                item = cast(Item | None, await worker.work(backlog))
            else:
                item = cast(Item, backlog.waiting.popleft()) if backlog.waiting else None
            if item is not None:
                await self._see_through(worker, item)
                del item
            worker.open_gate()

    async def _see_through(self, worker: Worker, item: Item) -> None:
        try:
            await self.handle(worker, item)
        except Exception as error:
            await self._apply_on_error(worker, item, error)
            self.drop(item)
        self.engine.doorbell.ring()
        await worker.recover()

    async def handle(self, worker: Worker, item: Item) -> None:
        """Get an item's result, and pass it on."""
        if isinstance(worker, BranchWorker):
            call = partial(worker.call_all, item.value)
        else:
            call = partial(worker.call, self.backlog.fn, item.value)
        under_way = worker.finish(item) if self._starts_at_once else None
        item.result = await self.with_retries(worker, call, under_way)
        self.backlog.done.append(item)

    async def with_retries(
        self,
        worker: Worker,
        try_: Callable[[], Awaitable[T]],
        under_way: Awaitable[T] | None = None,
    ) -> T:
        """Return the result of the first try that succeeds. One may be `under_way` already."""
        pauses, retries_left = back_offs(), self.step.retries
        while True:
            try:
                if under_way is not None:
                    return await under_way
                await worker.prepare()
                if self.step.interval:
                    await worker.pause(self._pace.wait())
                return await try_()
            except Exception:
                if self.engine.is_ending() or not retries_left:
                    raise
            under_way, retries_left = None, retries_left - 1
            worker.is_timeout_fatal = self._raises_timeouts and not retries_left
            worker.open_gate()
            await worker.pause(asyncio.sleep(next(pauses)))
            await worker.recover()
            self.tally.retried += 1

    async def _apply_on_error(self, worker: Worker, item: Item, error: Exception) -> None:
        """Return if the run goes on without this item."""
        if self.engine.is_ending():
            raise Stopped
        self.tally.failed += 1
        policy = self.step.on_error
        try:
            if self.step.raises(type(error)):
                raise error
            if callable(policy):
                await self._call_handler(worker, partial(policy, item.value, error))
        except Exception as fatal:
            if not self.engine.is_ending():
                self.blame(item, fatal)
            raise Stopped from None
        worker.open_gate()
        if policy == "release":
            self.ledger.put_back(item.loans, error)
        else:
            self.ledger.acknowledge(item.loans)

    async def _call_handler(self, worker: Worker, handler: Callable[[], Any]) -> None:
        context = self.engine.context.copy()
        try:
            outcome = context.run(handler)
        except (StopIteration, asyncio.CancelledError) as error:
            raise as_the_cause(error) from error
        if is_awaitable(outcome):
            worker.open_gate()
            await worker.wait_for(outcome, context)

    def blame(self, item: Item, error: Exception) -> None:
        if self.step.notes_errors:
            super().blame(item, error)
            return
        self.engine.fail(error)
        if self.step.consumes_failed_item and self.step.consumes_failed_item(item.value):
            self.ledger.acknowledge(item.loans)
        else:
            self.ledger.put_back(item.loans, error)

    # The end

    def halt(self) -> None:
        self._stop_workers()
        self.collect()

    def _stop_workers(self) -> None:
        self._pool.halt()
        self.backlog.close()
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        self._pool.close()
