"""The running `map`, `filter`, `flat_map` and `branch`: what workers do with each item."""

import inspect
from collections.abc import AsyncIterable, Iterable
from typing import Any

import anyio

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.pipeline.crew import Crew
from aioflow._flow.pipeline.cursors import Cursor
from aioflow._flow.pipeline.ledger import Ledger
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Job, Stage
from aioflow._flow.pipeline.steps import CallStep
from aioflow._flow.pipeline.trying import Pace, Worker
from aioflow._flow.pipeline.window import END, FLUSH, NOTHING, Item, Room, Turn, Window

_RESULTS_AHEAD = 16
"""How far a `flat_map` reads one item's results ahead of the next stage."""
_QUEUED = 4
"""How many calls a crew is given for each of its threads."""


class CallStage(Stage):
    def __init__(self, step: CallStep, upstream: Window, ledger: Ledger) -> None:
        tally = Tally(step.name, min(step.workers, step.window), len(step.functions))
        super().__init__(upstream, ledger, tally, step.window)
        self._step, self._pace = step, Pace(step.interval)
        self._crew = Crew(step.workers, self.label) if step.calls_may_queue else None
        self._working = min(step.window, step.workers * (_QUEUED if self._crew else 1))
        self._handle = {"filter": self._filter, "flat_map": self._flat_map}.get(
            step.kind, self._map
        )

    def jobs(self) -> list[Job]:
        return [self._work] * self._working

    async def _work(self) -> None:
        worker = Worker(self._step, self.tally, self._pace, self._crew)
        try:
            await self._take_items(worker)
        except BaseException as error:
            self.end_run(error)  # before the window closes, which would look like a clean end
            raise
        finally:
            self._working -= 1
            is_last = not self._working
            if is_last:
                self.window.close()
            with anyio.CancelScope(shield=True):
                await worker.close()
                if is_last and self._crew is not None:
                    await self._crew.close()

    async def _take_items(self, worker: Worker) -> None:
        window, ordered = self.window, self._step.ordered
        while True:
            await window.room.acquire()
            item = await self.upstream.get()
            if item is END:
                window.room.release()
                return
            turn = window.begin()
            if item is FLUSH:
                window.put((FLUSH, window.room), turn)
            else:
                place = turn if ordered else None
                try:
                    last = await self._handle(worker, item, place)
                    self.tally.done += 1
                except Exception as error:
                    last = NOTHING
                    await self._deal_with(item, error)
                window.put((last, window.room), place)
            window.finish(turn)

    # Each of these returns the last, or only, thing to pass on for an item.

    async def _map(self, worker: Worker, item: Item, turn: Turn | None) -> Item:
        return await worker.with_retries(worker.call, item[0]), item[1]

    async def _filter(self, worker: Worker, item: Item, turn: Turn | None) -> Item:
        if await worker.with_retries(worker.call, item[0]):
            return item
        self.ledger.settle(item[1])
        return NOTHING

    async def _flat_map(self, worker: Worker, item: Item, turn: Turn | None) -> Item:
        """Only the way to the first result is retried, so that no result comes twice."""

        async def begin(value: Any) -> tuple[Cursor, list[Any]]:
            results = await worker.call(value)
            if not isinstance(results, Iterable | AsyncIterable):
                raise InvalidArgumentError(f"fn must give an iterable; got {brief(results)}")
            cursor = Cursor(results, worker.lanes[0])
            try:
                return cursor, await cursor.read()
            except BaseException:
                await cursor.close()
                raise

        cursor, values = await worker.with_retries(begin, item[0])
        room = Room(_RESULTS_AHEAD)
        try:
            while values:
                self.ledger.share(item[1])
                self.window.put(((values[0], item[1]), room), turn)
                await room.acquire()
                values = await worker.within_timeout(Cursor.read, cursor)
        finally:
            await cursor.close()
        self.ledger.settle(item[1])
        return NOTHING

    async def _deal_with(self, item: Item, error: Exception) -> None:
        """Apply `on_error`."""
        await anyio.lowlevel.checkpoint_if_cancelled()  # then the run's end may be the cause
        self.tally.failed += 1
        policy = self._step.on_error
        if policy == "release":
            self.ledger.charge(item[1], error)
            return
        try:
            if policy == "raise":
                raise error
            if callable(policy) and inspect.isawaitable(outcome := policy(item[0], error)):
                await outcome
        except Exception as fatal:
            self.blame(item, fatal)
            raise
        self.ledger.settle(item[1])
