"""The running `flat_map`: a worker stays with an item, and reads its results as they are needed."""

from collections import deque
from collections.abc import AsyncIterable
from functools import partial

from aioflow._flow.pipeline.calling import CallStage
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item, Marker
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import CallStep
from aioflow._flow.pipeline.window import Slot
from aioflow._workers.calls import Doorbell
from aioflow._workers.functions import iterable
from aioflow._workers.reader import Reader, as_iterable
from aioflow._workers.worker import Worker

_RESULTS_AHEAD = 17
"""How far one item's results are read ahead of the next stage."""


class _SlotBell:
    """Also says which slot has new results."""

    def __init__(self, slot: Slot, changed: deque[Slot], doorbell: Doorbell) -> None:
        self._slot, self._changed, self._doorbell = slot, changed, doorbell

    def ring(self) -> None:
        self._changed.append(self._slot)
        self._doorbell.ring()

    def ring_from_a_thread(self) -> None:
        self._changed.append(self._slot)
        self._doorbell.ring_from_a_thread()


class FlatMapStage(CallStage):
    def __init__(self, engine: Engine, step: CallStep, upstream: Stage) -> None:
        super().__init__(engine, step, upstream)
        self._readers: dict[Slot, Reader] = {}
        self._changed: deque[Slot] = deque()
        self._taken_from: deque[Slot] = deque()
        """A slot for each result that was taken, and is yet to be replaced."""

    async def handle(self, worker: Worker, slot: Slot) -> None:
        """Only the way to the first result is retried, so that no result comes twice."""
        reader = await self.with_retries(worker, partial(self._begin, worker, slot))
        self._readers[slot] = reader
        try:
            reader.ask(_RESULTS_AHEAD - 1)
            self._gather(slot)
            self.engine.doorbell.ring()
            if self.engine.is_halted:
                reader.stop()
            await reader.run()
        finally:
            self._gather(slot)
            del self._readers[slot]
            await reader.close()
        if not self.engine.is_halted:  # or it has only been stopped
            self.ledger.settle(slot.item.loans)
            self.tally.done += 1
            self.finish(slot)

    async def _begin(self, worker: Worker, slot: Slot) -> Reader:
        context, began = self.engine.context.copy(), worker.stopwatch.seconds
        results = as_iterable(await worker.call(self.backlog.fn, slot.argument, context=context))
        if not isinstance(results, AsyncIterable):
            results = iterable("what fn gave", results, "fn must give an iterable")
        bell = _SlotBell(slot, self._changed, self.engine.doorbell)
        reader = Reader(results, worker, context, bell)
        try:
            await reader.read_one(spent=worker.stopwatch.seconds - began)
        except BaseException:
            await reader.close()
            raise
        return reader

    def _gather(self, slot: Slot) -> None:
        loans = slot.item.loans
        for value in self._readers[slot].collect():
            self.ledger.share(loans)
            self.window.give(slot, Item(value, loans))

    def collect(self) -> None:
        while len(self._taken_from) > self.handed_ahead:
            slot = self._taken_from.popleft()
            if slot in self._readers:
                self._readers[slot].ask(1)
                self._changed.append(slot)
        while self._changed:
            if (slot := self._changed.popleft()) in self._readers:
                self._gather(slot)

    def room(self) -> int:
        """A slot whose last results were only handed ahead still takes up its place."""
        slots = self.window.slots
        gone = {slot for slot in self._taken_from if slot not in slots}
        return self.step.window - len(slots) - len(gone)

    def take(self) -> Item | None:
        item = super().take()
        if item is not None and type(item) is not Marker:
            assert self.window.last_taken_from is not None
            self._taken_from.append(self.window.last_taken_from)
        return item

    def halt(self) -> None:
        for reader in self._readers.values():
            reader.stop()
        super().halt()
