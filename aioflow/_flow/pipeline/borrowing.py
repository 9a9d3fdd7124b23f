"""Borrowing from queues, subscriptions and barriers: from one, or from those of a `merge`."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from aioflow._base.errors import OutOfRangeError
from aioflow._flow.merge import Merge, Turns
from aioflow._flow.pipeline.item import FLUSH, JOINED_FLUSH, PARTIAL_FLUSH, Item
from aioflow._flow.pipeline.ledger import Ledger
from aioflow._flow.select import EventWait, start_of_a_read
from aioflow._objects.front import storage_of
from aioflow._objects.reading import Borrowable, BorrowableStorage, Reads
from aioflow._waiting.race import Race
from aioflow._waiting.seam import Loan, LoanTerms, Operation, RanDry
from aioflow._waiting.task_driver import this_thread
from aioflow._workers.calls import call_on_the_loop


def origin_of(source: object) -> Any:
    """Return the object behind `batches()`, or else the source itself."""
    return source.source if isinstance(source, Reads) else source


def can_borrow_from(source: object) -> bool:
    return storage_of(origin_of(source), BorrowableStorage) is not None


def lenders_of(source: object) -> list[Any]:
    """Return the objects that a run of this source borrows from."""
    sources = source.sources if isinstance(source, Merge) else [source]
    return [origin_of(each) for each in sources if can_borrow_from(each)]


def counts_attempts(source: object) -> bool:
    if isinstance(source, Merge):
        return all(map(counts_attempts, source.sources))
    return can_borrow_from(source) and origin_of(source)._flow_storage.counts_attempts


def _borrow_op(source: Borrowable[Any, Any], terms: LoanTerms) -> Operation[list[Loan[Any]]]:
    storage = source._flow_storage
    if not terms.delays_end and storage.counts_attempts:
        terms = terms._replace(delays_end=True)
    return storage.for_any_task(storage.borrow_op(terms))


class Borrower:
    """With `flushes`, it gives `FLUSH` when the source waits for what the run holds."""

    def __init__(
        self, source: object, ledger: Ledger, *, flushes: bool, delays_end: bool, until_empty: bool
    ) -> None:
        self._origin, self._ledger, self._flushes = origin_of(source), ledger, flushes
        self.lenders = [self._origin]
        terms = source.terms if isinstance(source, Reads) else LoanTerms()
        if until_empty and terms.linger in (None, math.inf):  # a last batch might never fill
            terms = terms._replace(linger=0)
        self._terms = terms._replace(delays_end=delays_end)
        self._holds_items = False
        """Whether it has given an item since the last `FLUSH` that a later step may be keeping."""

    async def next(self, most: int) -> list[Item]:
        """Return up to so many items, or a marker. Raise `OutOfRangeError` at the end."""
        most_loans = 1 if self._terms.rows else most
        terms = self._terms._replace(most_loans=most_loans, flushes=self._holds_items)
        try:
            loans = await this_thread.driver.run(_borrow_op(self._origin, terms), None)
        except RanDry:
            self._holds_items = False
            return [FLUSH]
        self._ledger.add(loans)
        self._holds_items = self._flushes
        return [Item(loan.value, (loan,)) for loan in loans]


class MergedBorrower:
    """The same for a `merge`. Those of its sources that it cannot borrow from are simply read.

    A closed source does not end while the run holds its elements: it only runs dry. So the data has
    ended when each source has ended, or is closed and dry. Only that `FLUSH` cuts a remainder.
    """

    def __init__(
        self,
        merge: Merge,
        ledger: Ledger,
        *,
        flushes: bool,
        delays_end: bool,
        needs_thread_safety: bool,
    ) -> None:
        self._turns = Turns(merge.sources)  # each run has its own
        self._ledger, self._flushes = ledger, flushes
        self._terms = LoanTerms(delays_end=delays_end)
        self.lenders = {
            each
            for each in merge.sources
            if can_borrow_from(each)
            and (each._flow_storage.is_thread_safe or not needs_thread_safety)
        }
        self._dry: dict[Any, bool] = {}
        """The sources that have run dry, and whether each was closed by then or only joined."""
        self._holds_items = False
        """Whether it has given an item since the last `FLUSH` that a later step may be keeping."""

    async def next(self, most: int) -> list[Item]:
        while sources := self._turns.sources.copy():
            if self._holds_items and all(map(self._dry.get, sources)):
                self._holds_items = False
                return [FLUSH]
            reads = [partial(self._read, source, most // len(sources)) for source in sources]
            with self._watching_for_a_close() as closed:
                race = Race([*reads, partial(EventWait, closed)] if self._dry else reads)
                outcome = await this_thread.driver.run(race, None)
            self._turns.remove_all(sources[place] for place in race.ended)
            if outcome is not None and outcome[0] < len(sources):
                return self._items(sources[outcome[0]], outcome[1])
            for place in race.dry:
                self._dry[sources[place]] = sources[place]._flow_storage.closure.closed
            if not all(self._dry[sources[place]] for place in race.dry):
                return [JOINED_FLUSH]
            if race.dry and not all(map(self._dry.get, self._turns.sources)):
                return [PARTIAL_FLUSH]
        raise OutOfRangeError

    @contextlib.contextmanager
    def _watching_for_a_close(self) -> Iterator[asyncio.Event]:
        """A source that ran dry for a `join` is asked again once it closes."""
        closed, closures = asyncio.Event(), []
        watcher = partial(call_on_the_loop, asyncio.get_running_loop(), closed.set)
        for source in [source for source, was_closed in self._dry.items() if not was_closed]:
            closures.append(closure := source._flow_storage.closure)
            closure.watchers.append(watcher)
            if closure.closed:
                del self._dry[source]
        try:
            yield closed
        finally:
            for closure in closures:
                closure.watchers.remove(watcher)

    def _read(self, source: Any, share: int) -> Operation[Any]:
        """Sources take turns element by element, unless that would cost a round trip each."""
        if source not in self.lenders:
            return start_of_a_read(source)()
        flushes = self._holds_items and source not in self._dry
        most_loans = max(1, share) if source._flow_storage.is_remote else 1
        return _borrow_op(source, self._terms._replace(most_loans=most_loans, flushes=flushes))

    def _items(self, source: Any, result: Any) -> list[Item]:
        self._turns.move_past(source)
        self._dry.pop(source, None)
        self._holds_items = self._flushes
        if source not in self.lenders:
            return [Item((source, result))]
        self._ledger.add(result)
        return [Item((source, loan.value), (loan,)) for loan in result]
