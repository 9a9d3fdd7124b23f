"""The running `shuffle` and `batch`: the steps that keep items until more have come."""

import asyncio
import random
from itertools import chain

import anyio

from aioflow._flow.pipeline.ledger import Ledger, Loans
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Job, Stage
from aioflow._flow.pipeline.steps import BatchStep, ShuffleStep
from aioflow._flow.pipeline.window import END, FLUSH, Item, Window

_SHUFFLED_AHEAD, _BATCHES_AHEAD = 16, 2


class ShuffleStage(Stage):
    def __init__(self, step: ShuffleStep, upstream: Window, ledger: Ledger) -> None:
        super().__init__(upstream, ledger, Tally(step.name), _SHUFFLED_AHEAD)
        self._size, self._draw = step.size, random.Random(step.seed).randrange
        self._items: list[Item] = []

    def jobs(self) -> list[Job]:
        return [self._shuffle]

    async def _shuffle(self) -> None:
        while (item := await self.upstream.get()) is not END:
            if item is FLUSH:
                await self._send_all_but(0)
                await self.window.send(FLUSH)
            else:
                self._items.append(item)
                await self._send_all_but(self._size - 1)
        await self._send_all_but(0)
        self.window.close()

    async def _send_all_but(self, kept: int) -> None:
        items = self._items
        while len(items) > kept:
            place = self._draw(len(items))
            items[place], items[-1] = items[-1], items[place]
            self.tally.done += 1
            await self.window.send(items.pop())


class BatchStage(Stage):
    def __init__(self, step: BatchStep, upstream: Window, ledger: Ledger) -> None:
        super().__init__(upstream, ledger, Tally(step.name), _BATCHES_AHEAD)
        self._step = step
        self._rows: list[Item] = []
        self._deadline: float | None = None
        self._now = asyncio.get_running_loop().time

    def jobs(self) -> list[Job]:
        return [self._batch]

    async def _batch(self) -> None:
        while (item := await self._next()) is not END:
            if item is FLUSH:
                self.ledger.settle(_loans(await self._send_remainder()))
                await self.window.send(FLUSH)
            else:
                await self._add(item)
        # A source that lends ends with a flush. So what is cut here was drained, and goes back.
        await self._send_remainder()
        self.window.close()

    async def _next(self) -> Item:
        if self._deadline is not None:
            with anyio.CancelScope(deadline=self._deadline):
                return await self.upstream.get()
            await self._send(self._take_rows())
        return await self.upstream.get()

    async def _add(self, item: Item) -> None:
        step = self._step
        if step.schema.typed:
            item = self._checked(item)
        if item[1] and any(loan.failed_before for loan in item[1]):
            await self._send([item])
            return
        if step.linger is not None and not self._rows:
            self._deadline = self._now() + step.linger
        self._rows.append(item)
        if len(self._rows) == step.size:
            await self._send(self._take_rows())

    def _checked(self, item: Item) -> Item:
        schema, began = self._step.schema, self._now()
        try:
            return schema.pack(schema.check(item[0])), item[1]
        except Exception as error:
            self.tally.failed += 1
            self.blame(item, error)
            raise
        finally:
            self.tally.stopwatches[0].seconds += self._now() - began

    def _take_rows(self) -> list[Item]:
        rows, self._rows, self._deadline = self._rows, [], None
        return rows

    async def _send_remainder(self) -> list[Item]:
        """Return the rows that were cut."""
        rows = self._take_rows()
        if self._step.drop_remainder:
            self.tally.failed += len(rows)
            return rows
        if rows:
            await self._send(rows)
        return []

    async def _send(self, rows: list[Item]) -> None:
        began = self._now()
        batch = self._step.schema.stack([value for value, _ in rows])
        self.tally.stopwatches[0].seconds += self._now() - began
        self.tally.done += len(rows)
        await self.window.send((batch, _loans(rows)))


def _loans(rows: list[Item]) -> Loans:
    return tuple(chain.from_iterable(loans for _, loans in rows))
