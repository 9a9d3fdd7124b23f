"""The first stage of a run: it borrows from what lends, and iterates over the rest."""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from typing import Any

from aioflow._flow.pipeline.borrowing import (
    Borrower,
    MergedBorrower,
    can_borrow_from,
)
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import END, Item, Marker
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.select import Merge
from aioflow._workers.functions import iterable
from aioflow._workers.pool import Pool
from aioflow._workers.reader import NEVER_BLOCK, Reader
from aioflow._workers.worker import Stopped, WorkerSettings

_READ_AHEAD, _BORROW_AHEAD = 16, 2


def check_source(source: Any) -> Any:
    """Return it, as an iterable of either kind."""
    if isinstance(source, AsyncIterable):
        return source
    return iterable("source", source, "source must be iterable")


@dataclass(frozen=True)
class SourceOptions:
    flushes: bool = False
    """Whether a step keeps items, and so must be told when a queue has run dry."""
    delays_end: bool = True
    """Whether a queue's other readers get their clean end only once the run holds nothing."""
    is_in_another_thread: bool = False
    """Whether the run's loop is not the one that its objects may belong to."""

    # What `pipe` does in its own way

    reads_on_the_loop: bool = False
    closes_generator: bool = True
    most_unconsumed: int | None = None
    """A limit on the items between the source and the end of the run."""


class Source(Stage):
    def __init__(self, engine: Engine, source: Any, options: SourceOptions) -> None:
        super().__init__(engine, Tally("source"))
        self._options = options
        borrower = self._borrower(source)
        self._borrows = borrower is not None
        self._most_ahead = _BORROW_AHEAD if self._borrows else _READ_AHEAD
        values = check_source(source) if borrower is None else borrower
        never_blocks = isinstance(values, AsyncIterable) or type(values) in NEVER_BLOCK
        pool = Pool(WorkerSettings("source", engine.context))
        self._worker = pool.make_worker(next, never_blocks or options.reads_on_the_loop)
        self.tally.stopwatches[0].append(self._worker.stopwatch)
        self._reader = Reader(values, self._worker, engine.context.copy(), engine.doorbell)
        self._asked = self._collected = 0
        self._has_ended = False
        self.error: BaseException | None = None
        """What it raised. That comes out after the items that were read before it."""
        engine.employ(self._worker, self._read)

    def _borrower(self, source: Any) -> AsyncIterable[Item] | None:
        options = self._options
        how = {"flushes": options.flushes, "delays_end": options.delays_end}
        if isinstance(source, Merge):
            return MergedBorrower(
                source, self.ledger, needs_thread_safety=options.is_in_another_thread, **how
            )
        return Borrower(source, self.ledger, **how) if can_borrow_from(source) else None

    async def _read(self) -> None:
        try:
            await self._reader.run()
        except Stopped:
            pass
        except BaseException as error:
            if self.engine.is_ending():
                raise
            self.error = error
        finally:
            self.collect()
            self._has_ended = True
            self.ready.append(END)
            self.engine.doorbell.ring()
            if self._options.closes_generator:
                await self._reader.close()

    def fill(self) -> None:
        if self._has_ended:
            return
        wanted = self._most_ahead - len(self.ready) - (self._asked - self._collected)
        if (most := self._options.most_unconsumed) is not None:
            wanted = min(wanted, most - (self._asked - self.engine.consumer.tally.done))
        if wanted > 0:
            self._asked += wanted
            self._reader.ask(wanted)
            self.collect()

    def collect(self) -> None:
        if self._has_ended or not (values := self._reader.collect()):
            return
        self._collected += len(values)
        if self._borrows:
            self.ready.extend(values)
            self.tally.done += sum(type(item) is not Marker for item in values)
        else:
            self.ready.extend([Item(value) for value in values])
            self.tally.done += len(values)

    def drain(self) -> None:
        """Read no more, and pass on what was read."""
        self._reader.stop()
        self._worker.interrupt()

    def halt(self) -> None:
        self._reader.stop()
        self._worker.stop()
