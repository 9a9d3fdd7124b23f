"""The running `shuffle` and `batch`: the steps that keep items until more have come."""

import asyncio
import random
from itertools import chain

from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import (
    FLUSH,
    ISOLATE,
    JOINED_FLUSH,
    PARTIAL_FLUSH,
    Item,
    Loans,
    Marker,
)
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import BatchStep, ShuffleStep

_SHUFFLED_AHEAD, _BATCHES_AHEAD = 16, 2


class _KeepingStage(Stage):
    """It takes items for as long as no more than `most_ahead` of its results wait."""

    def __init__(self, engine: Engine, name: str, upstream: Stage, most_ahead: int) -> None:
        super().__init__(engine, Tally(name))
        self._input, self._most_ahead = upstream.ready, most_ahead

    def fill(self) -> None:
        items, ready, most_ahead = self._input, self.ready, self._most_ahead
        while len(ready) <= most_ahead:
            if not items:
                self.on_waiting()
                return
            item = items.popleft()
            if type(item) is Marker:
                self.flush(item)
                ready.append(item)
            else:
                self.add(item)

    def room(self) -> int:
        return self.missing() if len(self.ready) <= self._most_ahead else 0

    def missing(self) -> int:
        """Count the items that it can take before it must pass something on."""
        raise NotImplementedError

    def add(self, item: Item) -> None:
        raise NotImplementedError

    def flush(self, marker: Item) -> None:
        """Pass on what it keeps."""
        raise NotImplementedError

    def on_waiting(self) -> None:
        """Hear that it has room, and that no item is there."""


class ShuffleStage(_KeepingStage):
    def __init__(self, engine: Engine, step: ShuffleStep, upstream: Stage) -> None:
        super().__init__(engine, step.name, upstream, _SHUFFLED_AHEAD)
        self._size, self._draw = step.size, random.Random(step.seed).randrange
        self._items: list[Item] = []

    def missing(self) -> int:
        return self._size - len(self._items) + self._most_ahead - len(self.ready)

    def add(self, item: Item) -> None:
        self._items.append(item)
        if len(self._items) == self._size:
            self._pass_one_on()

    def flush(self, marker: Item) -> None:
        while self._items:
            self._pass_one_on()

    def _pass_one_on(self) -> None:
        items = self._items
        place = self._draw(len(items))
        items[place], items[-1] = items[-1], items[place]
        self.tally.done += 1
        self.ready.append(items.pop())


class BatchStage(_KeepingStage):
    def __init__(self, engine: Engine, step: BatchStep, upstream: Stage) -> None:
        super().__init__(engine, step.name, upstream, _BATCHES_AHEAD)
        self._step, self._now = step, engine.loop.time
        self._stopwatch = self.tally.new_stopwatch()
        self._rows: list[Item] = []
        self._timer: asyncio.TimerHandle | None = None
        self._has_lingered = False

    def missing(self) -> int:
        return self._step.size - len(self._rows)

    def add(self, item: Item) -> None:
        step = self._step
        if step.schema.typed:
            item = self._checked(item)
        for loan in item.loans:
            if loan.failed_before:
                self._pass_on([item])
                return
        if step.linger is not None and not self._rows:
            self._timer = self.engine.loop.call_later(step.linger, self._lingered)
        self._rows.append(item)
        if len(self._rows) == step.size:
            self._pass_on(self._take_rows())

    def _lingered(self) -> None:
        self._has_lingered = True
        self.engine.doorbell.ring()

    def on_waiting(self) -> None:
        if self._has_lingered:
            self._pass_on(self._take_rows())

    def flush(self, marker: Item) -> None:
        if not self._step.drop_remainder:
            if self._rows:
                self._pass_on(self._take_rows())
        elif marker is JOINED_FLUSH:  # the join must not wait for other sources to fill the batch
            self.ledger.acknowledge(_loans(self._rows))
            self._rows = [Item(row.value) for row in self._rows]
        elif marker is ISOLATE:
            rows = self._take_rows()
            self.ledger.put_back(_loans(rows), None)
            for row in rows:
                if not row.loans:
                    self.add(row)
        elif marker is not PARTIAL_FLUSH:
            rows = self._take_rows()
            self.tally.failed += len(rows)
            # A source that lends ends with a flush. So what `END` cuts was drained, and goes back.
            if marker is FLUSH:
                self.ledger.acknowledge(_loans(rows))

    def halt(self) -> None:
        self._take_rows()

    def _checked(self, item: Item) -> Item:
        schema, began = self._step.schema, self._now()
        try:
            return Item(schema.pack(schema.check(item.value)), item.loans)
        except Exception as error:
            self.tally.failed += 1
            self.blame(item, error)
            raise
        finally:
            self._stopwatch.seconds += self._now() - began

    def _take_rows(self) -> list[Item]:
        if self._timer is not None:
            self._timer.cancel()
        rows, self._rows, self._timer, self._has_lingered = self._rows, [], None, False
        return rows

    def _pass_on(self, rows: list[Item]) -> None:
        began = self._now()
        batch = self._step.schema.stack([row.value for row in rows])
        self._stopwatch.seconds += self._now() - began
        self.tally.done += len(rows)
        self.ready.append(Item(batch, _loans(rows)))


def _loans(rows: list[Item]) -> Loans:
    return tuple(chain.from_iterable([row.loans for row in rows]))
