"""The first stage of a run: it borrows where it can, and iterates over anything else."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from aioflow._base.errors import BrokenError, OutOfRangeError
from aioflow._flow.merge import Merge
from aioflow._flow.pipeline.batching import BatchStage
from aioflow._flow.pipeline.borrowing import Borrower, MergedBorrower, can_borrow_from
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import END, ISOLATE, Item, Marker
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Stage
from aioflow._objects.queue import AnyQueue
from aioflow._waiting.seam import Loan
from aioflow._workers.calls import resolve
from aioflow._workers.functions import iterable
from aioflow._workers.pool import Pool
from aioflow._workers.reader import NEVER_BLOCK, Reader
from aioflow._workers.worker import Stopped, Worker, WorkerSettings

_READ_AHEAD, _BORROW_AHEAD = 16, 2
_LEAST_TIME_ALONE = 10.0
"""In seconds. A process that has just started is often slow with its first item."""


def check_source(source: object) -> Any:
    """Return it, as an iterable of either kind."""
    if isinstance(source, AsyncIterable):
        return source
    return iterable("source", source, "source must be iterable")


@dataclass(frozen=True)
class SourceOptions:
    flushes: bool = False
    """Whether a step keeps items, and so must be told when a queue has run dry."""
    delays_end: bool = True
    """Whether a queue's other readers get their clean end only once the run holds nothing.

    Under `max_attempts` they always do, since a failed element must find a reader.
    """
    is_in_another_thread: bool = False
    """Whether the run's loop is not the one that its objects may belong to."""
    until_empty: bool = False

    # What `pipe` does in its own way

    reads_on_the_loop: bool = False
    closes_generator: bool = True
    most_unconsumed: int | None = None
    """A limit on the items between the source and the end of the run."""


class Source(Stage):
    """Reads an iterable."""

    first_step: Stage | None = None

    def __init__(self, engine: Engine, source: object, options: SourceOptions) -> None:
        super().__init__(engine, Tally("source"))
        self._options = options
        values = check_source(source)
        never_blocks = isinstance(values, AsyncIterable) or type(values) in NEVER_BLOCK
        pool = Pool(WorkerSettings("source", engine.context))
        self._worker = pool.make_worker(next, never_blocks or options.reads_on_the_loop)
        self.tally.stopwatches[0].append(self._worker.stopwatch)
        self._reader = Reader(values, self._worker, engine.context.copy(), engine.doorbell)
        self._unanswered = 0
        """How many values it has asked its reader for, and has yet to collect."""
        self._has_ended = False
        self.error: BaseException | None = None
        """What it raised. That comes out after the items that were read before it."""
        engine.employ(self._worker, self._read)

    async def _read(self) -> None:
        try:
            await self._reader.run()
        except Stopped:
            pass
        except BaseException as error:
            if self.engine.is_ending():
                raise
            self.error = error if self.error is None else self.error
        finally:
            self.collect()
            self._has_ended = True
            self.end()
            self.engine.doorbell.ring()
            if self._options.closes_generator:
                await self._reader.close()

    def _room(self, most_ready: int) -> int:
        room = most_ready - len(self.ready)
        if (most := self._options.most_unconsumed) is not None:
            room = min(room, most - (self.tally.done - self.engine.consumer.tally.done))
        return room

    def _wanted(self) -> int:
        return self._room(_READ_AHEAD) - self._unanswered

    def fill(self) -> None:
        if not self._has_ended and (wanted := self._wanted()) > 0:
            self._unanswered += wanted
            self._reader.ask(wanted)
            self.collect()

    def collect(self) -> None:
        if not self._has_ended and (values := self._reader.collect()):
            self._unanswered -= len(values)
            self.pass_on(values)

    def pass_on(self, values: list[Any]) -> None:
        self.ready.extend([Item(value) for value in values])
        self.tally.done += len(values)

    def end(self) -> None:
        """Hear that the last value was given to `pass_on`."""
        self.ready.append(END)

    def drain(self) -> None:
        """Read no more, and pass on what was read."""
        self._reader.stop()
        self._worker.interrupt()

    def halt(self) -> None:
        self._reader.stop()
        self._worker.stop()


class BorrowingSource(Source):
    """Each value that its reader gives is a list of items, as many as the first step can take."""

    def __init__(
        self, engine: Engine, borrower: Borrower | MergedBorrower, options: SourceOptions
    ) -> None:
        super().__init__(engine, self._borrow(borrower), replace(options, closes_generator=True))
        self._joiner = Worker(WorkerSettings("source", engine.context))
        if options.until_empty:
            [queue] = borrower.lenders
            engine.employ(self._joiner, partial(self._end_once_empty, queue))

    async def _end_once_empty(self, queue: AnyQueue) -> None:
        with contextlib.suppress(BrokenError):  # the reads end with that, after what is left
            await self._joiner.wait_for_ours(queue.join())
            self.drain()

    def halt(self) -> None:
        super().halt()
        self._joiner.stop()

    def _wanted(self) -> int:
        room = self.first_step.room() if self.first_step else 0
        if isinstance(self.first_step, BatchStage):  # a grant that ends with a batch is never split
            return self._room(max(room, _BORROW_AHEAD))
        return self._room(room + _BORROW_AHEAD)

    def fill(self) -> None:
        if not (self._has_ended or self._unanswered) and self._wanted() > 0:
            self._unanswered = 1
            self._reader.ask(1)

    def pass_on(self, values: list[Any]) -> None:
        [items] = values
        self.ready.extend(items)
        self.tally.done += len(items) - sum(type(item) is Marker for item in items[-1:])

    async def _borrow(self, borrower: Borrower | MergedBorrower) -> AsyncIterator[list[Item]]:
        """Run each element that a crash has marked alone, so that a second crash names the culprit.

        Elements may wait for each other, so each wait here has a limit. Whenever one runs out, one
        more element starts beside the others.
        """
        isolate: list[Item] = [ISOLATE] if self._options.flushes else []
        has_timed_out = False
        while True:
            try:
                items = await borrower.next(max(1, self._wanted()))
            except OutOfRangeError:
                return
            loan = cast("Loan[Any]", items[0].loans[0]) if items and items[0].loans else None
            if loan is None or loan.time_alone is None:
                has_timed_out = False
                yield items
                continue
            limit = max(loan.time_alone, _LEAST_TIME_ALONE)
            yield isolate
            if await self._until_holding(1, 0 if has_timed_out else limit):
                for lender in borrower.lenders:  # a crash must not count for what has just ended
                    await lender._flow_storage.catch_up()
                await loan.set_phase("alone")
            yield [*items, *isolate]
            has_timed_out = not await self._until_holding(0, limit)
            if has_timed_out:
                await loan.set_phase("timed_out")

    async def _until_holding(self, loans: int, limit: float) -> bool:
        """Return whether the run came to hold no more than so many, within `limit` seconds."""
        reached = self.engine.loop.create_future()

        def look() -> None:
            if len(self.ledger) <= loans:
                resolve(reached)

        look()
        self.engine.watchers.append(look)
        try:
            await asyncio.wait([reached], timeout=limit)
        finally:
            self.engine.watchers.remove(look)
        return reached.done()


def source_stage(engine: Engine, source: object, options: SourceOptions) -> Source:
    ledger, how = engine.ledger, {"flushes": options.flushes, "delays_end": options.delays_end}
    if isinstance(source, Merge):
        merged = MergedBorrower(
            source, ledger, needs_thread_safety=options.is_in_another_thread, **how
        )
        return BorrowingSource(engine, merged, options)
    if can_borrow_from(source):
        return BorrowingSource(
            engine, Borrower(source, ledger, until_empty=options.until_empty, **how), options
        )
    return Source(engine, source, options)
