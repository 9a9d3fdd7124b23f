"""The running `map`, `filter` and `branch`: what happens to an item in a step that has workers.

`fill` gives each item a slot, and adds that to the backlog. A worker takes it and makes the call.
If that simply succeeds, the slot comes back through `backlog.done`. If not, the worker's task sees
it through: it awaits the result, tries again, or applies `on_error`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import END, Item, Marker
from aioflow._flow.pipeline.pacing import Pace, back_offs
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import CallStep, as_called
from aioflow._flow.pipeline.window import Slot, UnorderedWindow, Window
from aioflow._workers.branch_worker import BranchWorker
from aioflow._workers.calls import Backlog
from aioflow._workers.functions import is_awaitable, ordinary
from aioflow._workers.pool import Pool, needs_the_loop
from aioflow._workers.worker import Stopped, Worker, WorkerSettings

T = TypeVar("T")


class CallStage(Stage):
    def __init__(self, engine: Engine, step: CallStep, upstream: Stage) -> None:
        self._most_workers = min(step.workers, step.window)
        super().__init__(engine, Tally(step.name, self._most_workers, len(step.functions)))
        self.step, self._upstream = step, upstream
        settings = WorkerSettings(
            self.label,
            engine.context,
            workers=self._most_workers,
            timeout=step.timeout,
            waits_for_threads=step.waits_for_threads,
            abandoned=self.tally.abandoned,
        )
        self._pool = Pool(settings, step.executor, len(step.functions), run=next(step.runs))
        self._workers: list[Worker] = []
        self.backlog = Backlog(
            as_called(step, next(iter(step.functions.values()))), engine.doorbell
        )
        self.window = (Window if step.ordered else UnorderedWindow)(engine.doorbell.ring)
        self._pace = Pace(step.interval)
        self._starts_at_once = step.kind in ("map", "filter") and not step.interval
        """Whether a worker may go from one first try to the next without its task."""
        self._unfinished = 0
        self._has_input_ended = False

    # On the way in and out

    def fill(self) -> bool:
        self.collect()
        window, waiting, added = self.window, self.backlog.waiting, 0
        room = most = self.room()
        while room > 0 and not self._has_input_ended:
            item = self._upstream.take()
            if item is None:
                break
            if item is END:
                self._has_input_ended = True
            elif type(item) is Marker:
                window.add_marker(item)
            else:
                window.add(slot := Slot(item))
                waiting.append(slot)
                added += 1
            room -= 1
        if added:
            self._unfinished += added
            without_a_worker = self.backlog.wake_workers(added)
            for _ in range(min(without_a_worker, self._most_workers - len(self._workers))):
                self._add_worker()
        elif self._has_input_ended and not self._unfinished and not self.backlog.is_closed:
            self._stop_workers()
        return room < most

    def room(self) -> int:
        return self.step.window - len(self.window.slots) - self.handed_ahead

    def collect(self) -> None:
        """Pass on the results that workers have left in the backlog."""
        done = self.backlog.done
        while done:
            slot = done.popleft()
            self._pass_on(slot, slot.result)

    def _pass_on(self, slot: Slot, result: Any) -> None:
        item = slot.item
        if self.step.kind != "filter":
            self.window.give(slot, Item(result, item.loans))
        elif result:
            self.window.give(slot, item)
        else:
            self.ledger.settle(item.loans)
        self.tally.done += 1
        self.finish(slot)

    def finish(self, slot: Slot) -> None:
        self._unfinished -= 1
        self.window.finish(slot)

    def take(self) -> Item | None:
        item = self.window.take()
        if item is None and self._has_input_ended and not self.window.slots:
            return END
        return item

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
            await worker.prepare()
            if self._starts_at_once:
                slot = cast(Slot | None, await worker.work(backlog))
            else:
                slot = cast(Slot, backlog.waiting.popleft()) if backlog.waiting else None
            if slot is not None:
                await self._see_through(worker, slot)
                del slot
            worker.forgive()

    async def _see_through(self, worker: Worker, slot: Slot) -> None:
        try:
            await self.handle(worker, slot)
        except Exception as error:
            await self._apply_on_error(worker, slot.item, error)
            self.finish(slot)
        self.engine.doorbell.ring()
        await worker.recover()

    async def handle(self, worker: Worker, slot: Slot) -> None:
        """Get an item's result, and pass it on."""
        if isinstance(worker, BranchWorker):
            call = partial(worker.call_all, slot.argument)
        else:
            call = partial(worker.call, self.backlog.fn, slot.argument)
        under_way = worker.finish(slot) if self._starts_at_once else None
        self._pass_on(slot, await self.with_retries(worker, call, under_way))

    async def with_retries(
        self,
        worker: Worker,
        try_: Callable[[], Awaitable[T]],
        under_way: Awaitable[T] | None = None,
    ) -> T:
        """Return the result of the first try that succeeds. One may be `under_way` already."""
        pauses = back_offs(self.step.retries)
        while True:
            try:
                if under_way is not None:
                    return await under_way
                await worker.prepare()
                if self.step.interval:
                    await worker.pause(self._pace.wait())
                return await try_()
            except Exception:
                if self.engine.is_ending() or (pause := next(pauses, None)) is None:
                    raise
            under_way = None
            worker.forgive()
            await worker.pause(asyncio.sleep(pause))
            await worker.recover()
            self.tally.retried += 1

    async def _apply_on_error(self, worker: Worker, item: Item, error: Exception) -> None:
        """Return if the run goes on without this item."""
        if self.engine.is_ending():
            raise Stopped
        self.tally.failed += 1
        policy = self.step.on_error
        try:
            if policy == "raise" or (isinstance(policy, tuple) and not isinstance(error, policy)):
                raise error
            if callable(policy):
                await self._call_handler(worker, partial(policy, item.value, error))
        except Exception as fatal:
            if not self.engine.is_ending():
                self.blame(item, fatal)
            raise Stopped from None
        worker.forgive()
        if policy == "release":
            self.ledger.charge(item.loans, error)
        else:
            self.ledger.settle(item.loans)

    async def _call_handler(self, worker: Worker, handler: Callable[[], Any]) -> None:
        context = self.engine.context.copy()
        try:
            outcome = context.run(handler)
        except (StopIteration, asyncio.CancelledError) as error:
            raise ordinary(error) from error
        if is_awaitable(outcome):
            worker.forgive()
            await worker.wait_for(outcome, context)

    def blame(self, item: Item, error: Exception) -> None:
        if self.step.notes_errors:
            super().blame(item, error)
            return
        self.engine.fail(error)
        if self.step.consumes_failed_item:
            self.ledger.settle(item.loans)
        else:
            self.ledger.charge(item.loans, error)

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
