"""The running `map`, `filter` and `branch`: what happens to an item in a step that has workers.

`fill` adds an item to the window and to the backlog. A worker takes it and makes the call. If that
simply succeeds, the item comes back through `backlog.done`. If not, the worker's task sees it
through: it awaits the result, tries again, or applies `on_error`. Then the window lets it go on.

With `serial_by` or `max_workers`, a dispatcher stands before the backlog, and takes each item back
after each try.
"""

import asyncio
from collections import deque
from functools import partial
from typing import cast

from aioflow._flow.pipeline.dispatching import Dispatcher
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.failures import apply_on_error
from aioflow._flow.pipeline.item import END, Item, Marker
from aioflow._flow.pipeline.pacing import Hold, Pace
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.retrying import Decision, Retries
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import CallStep, as_called
from aioflow._flow.pipeline.window import OrderedWindow, UnorderedWindow
from aioflow._workers import tracing
from aioflow._workers.branch_worker import BranchWorker
from aioflow._workers.calls import Backlog
from aioflow._workers.functions import ordinary
from aioflow._workers.pool import Pool, needs_the_loop
from aioflow._workers.resources import Setup
from aioflow._workers.worker import Stopped, Worker, WorkerSettings

_FINISHED = Decision()


class CallStage(Stage):
    def __init__(self, engine: Engine, step: CallStep, upstream: Stage) -> None:
        self._most_workers = step.most_workers
        super().__init__(engine, Tally(step.name, step.first_workers, len(step.functions)))
        self.step, self._input = step, upstream.ready
        settings = WorkerSettings(
            self.label,
            engine.context,
            workers=self._most_workers,
            timeout=step.timeout,
            waits_for_threads=step.waits_for_threads,
            allows_from_thread=step.allows_from_thread,
            setup=None if step.setup is None else Setup(step.setup, engine.fail_at_any_time),
            abandoned=self.tally.abandoned,
        )
        self._pool = Pool(settings, step.executor, len(step.functions), run=step.runs.next())
        self._workers: list[Worker] = []
        self._tracer = tracing.tracer
        first_fn = next(iter(step.functions.values()))
        self.backlog = Backlog(as_called(step, first_fn, bool(self._tracer)), engine.doorbell)
        self.window = (OrderedWindow if step.ordered else UnorderedWindow)(self.window_output())
        self._pace, self._hold = Pace(step.interval), Hold(self._pool.settings.gate)
        self.retries = Retries(step)
        self._dispatcher: Dispatcher | None = None
        if step.serial_by is not None or step.max_workers:
            self._dispatcher = Dispatcher(self, step, self._start_dispatched)
        self._starts_at_once = step.kind in ("map", "filter") and not (
            step.interval or self._dispatcher or self._tracer
        )
        """Whether a worker may go from one first try to the next without its task."""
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
        if self._dispatcher is None:
            self._give_to_workers(items, self._most_workers)
        else:
            for item in items:
                self._dispatcher.add(item)

    def _start_dispatched(self, item: Item) -> None:
        assert self._dispatcher is not None
        self._give_to_workers([item], most_workers=len(self._dispatcher.active))

    def _give_to_workers(self, items: list[Item], most_workers: int) -> None:
        self.backlog.waiting.extend(items)
        without_a_worker = min(len(items), self.backlog.wake_workers())
        for _ in range(min(without_a_worker, most_workers - len(self._workers))):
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
        if self.retries.failures:
            self.retries.forget(items)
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
            called = as_called(self.step, fn, bool(self._tracer))
            worker = self._pool.make_worker(called, needs_the_loop(fn))
            self.tally.stopwatches[place].append(worker.stopwatch)
            members[key] = worker, called
        if self.step.kind == "branch":
            worker = BranchWorker(self._pool.settings, members)
            self.tally.stopwatches[0].append(worker.stopwatch)
        self._workers.append(worker)
        self.engine.employ(worker, partial(self._work, worker))

    async def _work(self, worker: Worker) -> None:
        backlog, is_timeout_fatal = self.backlog, self.retries.is_timeout_fatal(failures=0)
        while await backlog.wait():
            worker.is_timeout_fatal = is_timeout_fatal
            if self._hold.is_on:
                await worker.pause(worker.gate.wait())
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
        is_under_way = self._starts_at_once
        while True:
            decision = await self._try(worker, item, is_under_way)
            if decision.pause is None:
                break
            worker.open_gate()
            if self._dispatcher is not None:
                break
            await worker.pause(asyncio.sleep(decision.pause))
            await worker.recover()
            is_under_way = False
        self.engine.doorbell.ring()
        await worker.recover()
        if self._dispatcher is not None:
            if decision.pause is None:
                self._dispatcher.finish(item, decision.servers_wait, worker.take_abandoned())
            else:
                self._dispatcher.retry(item, decision.pause, worker.take_abandoned())

    async def _try(self, worker: Worker, item: Item, is_under_way: bool) -> Decision:
        """Make one try. Unless another is to follow, finish with the item."""
        dispatcher = self._dispatcher
        if dispatcher is not None and item in dispatcher.key_errors:
            await self._give_up(worker, item, dispatcher.key_errors.pop(item))
            return _FINISHED
        if not is_under_way and (self.step.interval or item in self.retries.failures):
            await self._wait_to_start(worker, item)
        if dispatcher is not None:
            dispatcher.begin_try(item)
        try:
            if self._tracer is None:
                await self.handle(worker, item, item.value, is_under_way)
            else:
                number = self.retries.failures.get(item, 0) + 1
                with self._tracer.start_try(self.step.name, number) as span:
                    await self.handle(worker, item, (span.as_parent, item.value), is_under_way)
        except Exception as error:
            decision = self._decide(item, error)
            if dispatcher is not None:
                dispatcher.end_try(item, failure=decision)
            if decision.pause is None:
                await self._give_up(worker, item, error)
            return decision
        if dispatcher is not None:
            dispatcher.end_try(item, failure=None)
        return _FINISHED

    async def _wait_to_start(self, worker: Worker, item: Item) -> None:
        await worker.prepare()
        while self.step.interval:
            await worker.pause(self._pace.wait())
            if not self._hold.is_on:  # else all that have passed would start at its end together
                break
            await worker.pause(worker.gate.wait())
        failures = self.retries.failures.get(item, 0)
        worker.is_timeout_fatal = self.retries.is_timeout_fatal(failures)
        self.tally.retried += failures > 0

    async def handle(
        self, worker: Worker, item: Item, argument: object, is_under_way: bool
    ) -> None:
        """Get an item's result by a call with `argument`, and pass it on."""
        if is_under_way:
            item.result = await worker.finish(item)
        elif isinstance(worker, BranchWorker):
            item.result = await worker.call_all(argument)
        else:
            item.result = await worker.call(self.backlog.fn, argument)
        self.backlog.done.append(item)

    def _decide(self, item: Item, error: Exception) -> Decision:
        if self.engine.is_ending():
            raise Stopped
        if not self.retries.has_a_policy:
            return _FINISHED
        try:
            decision = self.engine.context.copy().run(self.retries.decide, item, error)
        except (Exception, asyncio.CancelledError) as fault:
            self.tally.failed += 1
            self.blame(item, ordinary(fault))
            raise Stopped from None
        if decision.servers_wait and self.step.serial_by is None:
            self._hold.extend(decision.servers_wait)
        return decision

    async def _give_up(self, worker: Worker, item: Item, error: Exception) -> None:
        await apply_on_error(self, self.step.on_error, worker, item, error)
        self.drop(item)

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
        self._hold.halt()
        if self._dispatcher is not None:
            self._dispatcher.halt()
        self.backlog.close()
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        self._pool.close()
