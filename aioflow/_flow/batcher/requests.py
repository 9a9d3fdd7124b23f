"""A batcher's store of requests, from `submit` to the answer.

Invariants:
- A request waits for a place in `writers`. Once accepted it is in `readers` until its caller has
  the answer, and also in `queued` until its batch starts.
- `queued` holds at most the capacity, and a batch for each worker that is idle.
- A request whose caller has left is never part of a batch afterwards.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aioflow._base.errors import ClosedError, OverloadedError
from aioflow._contract.names import Names
from aioflow._contract.statistics import BatcherStatistics
from aioflow._flow.batcher.choosing import Limits, choose, due_at
from aioflow._waiting.line import NOT_ENLISTED, Line
from aioflow._waiting.rules import Rules, Waiter
from aioflow._waiting.seam import Caller


@dataclass
class Totals:
    """They last from one `async with` block to the next."""

    accepted: int = 0
    answered: int = 0
    rejected: int = 0
    batches: int = 0
    rows: int = 0


class Request(Waiter[Any]):
    """A row of input, and the call that waits for its answer."""

    rules: "Requests"
    arrived = 0.0
    result: Any = None

    def __init__(self, rules: "Requests", value: Any) -> None:
        self.rules = rules
        self.line = rules.writers
        self.value = value

    def call(self) -> str:
        return "submit()"

    def enlist(self, caller: Caller) -> None:
        self.rules.submit(self, caller)

    def is_wanted(self) -> bool:
        return self in self.line.waiting and not self.caller.has_gone()

    def move(self) -> Any:
        self.rules.totals.answered += 1
        return self.result

    def last_chance(self) -> None:
        super().last_chance()
        if self.error is not None:
            self.withdraw()

    def withdraw(self) -> None:
        if self.caller is not NOT_ENLISTED:
            self.rules.queued.pop(self, None)
        super().withdraw()


class Requests(Rules[BatcherStatistics]):
    writers: Line[Request]
    readers: Line[Request]

    def __init__(self, names: Names, limits: Limits, totals: Totals) -> None:
        super().__init__(names, {"capacity": limits.capacity}, Line(), Line())
        self.limits, self.totals = limits, totals
        self.queued: OrderedDict[Request, None] = OrderedDict()
        self.on_change: Callable[[], None] | None = None
        """Tells the workers that the next batch may be due at another time. None until they run."""
        self._places = (limits.capacity or math.inf) + limits.concurrency * limits.max_batch_size

    def submit(self, request: Request, caller: Caller) -> None:
        self.guard()
        if self.closure.closed:
            raise self.closure.refused_write()
        if self.on_change is None:
            raise ClosedError(f"{self.label} is not running: enter it with `async with`")
        if not caller.patient:
            raise caller.out_of_time(f"{self.label}: {request.call()}", self.state())
        fits = len(self.queued) < self._places
        if not fits and self.limits.reject_when_full:
            self.totals.rejected += 1
            raise OverloadedError(f"{self.label} is full ({self.state()})")
        request.caller = caller
        if self.limits.linger and caller.loop:
            request.arrived = caller.loop.time()
        if fits:
            self._accept(request)
            if len(self.queued) in (1, self.limits.max_batch_size):
                self.on_change()
        else:
            self.writers.add(request)

    def _accept(self, request: Request) -> None:
        request.line = self.readers
        self.readers.waiting[request] = self.queued[request] = None
        self.totals.accepted += 1

    def due_at(self) -> float:
        return due_at(self.queued, self.limits, self.closure.closed)

    def start_batch(self, now: float) -> list[Request]:
        """Remove the batch that is due, if any. `end_batch` must follow one that is not empty."""
        while batch := choose(self.queued, self.limits, self.closure.closed, now):
            gone = [request for request in batch if request.caller.has_gone()]
            for request in gone or batch:
                del self.queued[request]
            if not gone:
                self._places -= self.limits.max_batch_size
                self.totals.batches += 1
                self.totals.rows += len(batch)
                break
        self.settle()
        return batch

    def end_batch(self) -> None:
        self._places += self.limits.max_batch_size
        self.settle()

    def answer(self, request: Request, result: Any) -> None:
        if request in self.readers.waiting:
            request.result = result
            self.readers.grant(request, 0)

    def fail(self, request: Request, error: Exception) -> None:
        if request in self.readers.waiting:
            self.readers.fail(request, error)

    def serve(self, line: Line[Any]) -> None:
        while self.writers.waiting and len(self.queued) < self._places:
            self._accept(self.writers.waiting.popitem(last=False)[0])

    def settle(self) -> None:
        self.serve(self.writers)
        if self.on_change is not None:
            self.on_change()

    def after_close(self) -> None:
        if self.closure.cancelled:
            self.queued.clear()
            for request in list(self.readers.waiting):
                self.readers.fail(request, self.closure.cancelled_write())
        self.settle()

    def leftovers(self) -> int:
        return len(self.queued)

    def statistics(self) -> BatcherStatistics:
        totals = self.totals
        return BatcherStatistics(
            *self.counts(len(self.queued), totals.accepted, totals.answered),
            batches=totals.batches,
            mean_batch_size=totals.rows / totals.batches if totals.batches else 0.0,
            rejected=totals.rejected,
        )
