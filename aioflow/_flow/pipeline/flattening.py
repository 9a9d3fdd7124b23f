"""The running `flat_map`: a worker stays with an item, and reads its results as they are needed.

An item keeps its place in the step until its last result has been taken. So the window's output
comes here first: an item's results, and then the item itself, which only frees its place.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from aioflow._flow.pipeline.calling import CallStage
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item, Marker
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import CallStep
from aioflow._workers.calls import Doorbell, resolve
from aioflow._workers.functions import iterable
from aioflow._workers.reader import Reader, as_iterable
from aioflow._workers.worker import Worker

_RESULTS_AHEAD = 17
"""How far one item's results are read ahead of the next stage."""


@dataclass
class BorrowedResults:
    """Those of a nested run that borrows from its source. In an ordered step, it waits its turn.

    If it read ahead, an earlier item that reads the same queue would never see that queue's end.
    """

    results: AsyncIterator[Any]

    def __aiter__(self) -> AsyncIterator[Any]:
        return self.results


class _Result(Item):
    def __init__(self, value: object, origin: Item) -> None:
        super().__init__(value, origin.loans)
        self.origin = origin


class _ItemsBell:
    """Also says which item has new results."""

    def __init__(self, item: Item, changed: deque[Item], doorbell: Doorbell) -> None:
        self._item, self._changed, self._doorbell = item, changed, doorbell

    def ring(self) -> None:
        self._changed.append(self._item)
        self._doorbell.ring()

    def ring_later(self) -> None:
        self._changed.append(self._item)
        self._doorbell.ring_later()

    def ring_from_a_thread(self) -> None:
        self._changed.append(self._item)
        self._doorbell.ring_from_a_thread()


class FlatMapStage(CallStage):
    def __init__(self, engine: Engine, step: CallStep, upstream: Stage) -> None:
        self._in_order: deque[Item] = deque()
        super().__init__(engine, step, upstream)
        self._readers: dict[Item, Reader] = {}
        self._changed: deque[Item] = deque()
        self._origins: deque[Item] = deque()
        """For each entry of `ready`, the item that it was made from."""
        self._leaving: deque[int] = deque()
        """For each finished item whose results are still in `ready`, `_taken` once they are not."""
        self._taken = 0
        self._turns: dict[Item | None, asyncio.Future[None]] = {}
        """By item, for those that wait to be the oldest."""

    def window_output(self) -> deque[Item]:
        return self._in_order

    def room(self) -> int:
        return self.step.window - len(self.window) - len(self._leaving)

    def collect(self) -> None:
        while self._changed:
            if (item := self._changed.popleft()) in self._readers:
                self._gather(item)
        self._pass_on()

    def fill(self) -> None:
        while len(self._origins) > len(self.ready):
            self._taken += 1
            if (origin := self._origins.popleft()) in self._readers:
                self._readers[origin].ask(1)
                self._changed.append(origin)
        while self._leaving and self._leaving[0] <= self._taken:
            self._leaving.popleft()
        super().fill()
        self.collect()

    def finish(self, items: list[Item]) -> None:
        super().finish(items)
        if self._turns and (turn := self._turns.pop(self.window.next_out(), None)):
            resolve(turn)

    def _gather(self, item: Item) -> None:
        if values := self._readers[item].collect():
            self._give(item, values)

    def _give(self, item: Item, values: Sequence[Any]) -> None:
        if item.loans:
            self.ledger.share(item.loans, len(values))
        self.window.give(item, [_Result(value, item) for value in values])

    def _pass_on(self) -> None:
        while self._in_order:
            entry = self._in_order.popleft()
            if type(entry) is _Result:
                self._origins.append(entry.origin)
                self.ready.append(Item(entry.value, entry.loans))
            elif type(entry) is Marker:
                self._origins.append(entry)
                self.ready.append(entry)
            elif self._origins:
                self._leaving.append(self._taken + len(self._origins))

    # In a worker's task

    async def handle(
        self, worker: Worker, item: Item, argument: object, is_under_way: bool
    ) -> None:
        """Only the way to the first result is retried, so that no result comes twice."""
        results = await self._begin(worker, item, argument)
        if item.loans:
            item.loans = self.ledger.bundle(item.loans)
        if isinstance(results, Reader):
            self.retries.allow_no_more(item)
            await self._read(item, results)
        else:
            self._give(item, results)
        if not self.engine.is_halted:  # or it may only have been stopped
            self.ledger.acknowledge(item.loans)
            self.tally.done += 1
            self.finish([item])

    async def _read(self, item: Item, reader: Reader) -> None:
        self._readers[item] = reader
        try:
            if self.engine.is_halted:
                reader.stop()
            reader.ask(_RESULTS_AHEAD - 1)
            self._changed.append(item)
            self.engine.doorbell.ring()
            await reader.run()
        finally:
            self._gather(item)
            del self._readers[item]
            await reader.close()

    async def _begin(self, worker: Worker, item: Item, argument: object) -> Reader | Sequence[Any]:
        """Return a reader that has read the first result, or all the results if they are few."""
        context, began = worker.context.copy(), worker.stopwatch.seconds
        results = await worker.call(self.backlog.fn, argument, context=context)
        if type(results) in (list, tuple) and len(results) < _RESULTS_AHEAD:
            return tuple(results)
        results = as_iterable(results)
        if not isinstance(results, AsyncIterable):
            results = iterable("what fn gave", results, "fn must give an iterable")
        spent = worker.stopwatch.seconds - began
        if isinstance(results, BorrowedResults) and self.window.next_out() not in (item, None):
            self._turns[item] = turn = self.engine.loop.create_future()
            await worker.wait_for_ours(turn)
        bell = _ItemsBell(item, self._changed, self.engine.doorbell)
        reader = Reader(results, worker, context, bell)
        try:
            await reader.read_one(spent)
        except BaseException:
            await reader.close()
            raise
        return reader

    def drop(self, item: Item) -> None:
        self.finish([item])

    def halt(self) -> None:
        for reader in self._readers.values():
            reader.stop()
        super().halt()
