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
from typing import Any, NoReturn

from aioflow._base.errors import ClosedError, OverloadedError
from aioflow._contract.names import Names
from aioflow._contract.statistics import BatcherStatistics
from aioflow._flow.batcher.choosing import Limits, choose, due_at
from aioflow._waiting.line import Line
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
        self.line = rules.readers
        self.value = value

    def call(self) -> str:
        return "submit()"

    def enlist(self, caller: Caller) -> None:
        rules = self.rules
        if caller.loop is not rules.loop or rules.closure.closed or not caller.patient:
            rules.refuse(self, caller)
        if rules.limits.linger and caller.loop:
            self.arrived = caller.loop.time()
        if len(rules.queued) < rules.places:
            self.caller = caller
            rules.accept(self)
        else:
            rules.hold_back(self, caller)

    def is_wanted(self) -> bool:
        return self in self.line.waiting and not self.caller.has_gone()

    def commit(self) -> Any:
        if self.error is not None:
            raise self.take_error()
        del self.line.woken[self]
        self.rules.totals.answered += 1
        return self.result

    def last_chance(self) -> None:
        super().last_chance()
        if self.error is not None:
            self.withdraw()

    def withdraw(self) -> None:
        if hasattr(self, "caller"):
            self.rules.queued.pop(self, None)
        super().withdraw()


class Requests(Rules[BatcherStatistics]):
    writers: Line[Request]
    readers: Line[Request]

    def __init__(self, names: Names, limits: Limits, totals: Totals) -> None:
        super().__init__(names, {"capacity": limits.capacity}, Line(), Line())
        self.limits, self.totals = limits, totals
        self.queued: OrderedDict[Request, None] = OrderedDict()
        self.on_change: Callable[[], None] = lambda: None
        """Tells the workers that the next batch may be due at another time."""
        self._notable_sizes = 1, limits.max_batch_size
        self.places = (limits.capacity or math.inf) + limits.concurrency * limits.max_batch_size

    def guard(self) -> None:
        """Its loop is that of its block, whoever waits."""

    def not_running(self) -> ClosedError:
        return ClosedError(f"{self.label} is not running: submit inside its `with` or `async with`")

    def refuse(self, request: Request, caller: Caller) -> NoReturn:
        if self.closure.reason is not None:
            raise self.closure.refused_write()
        if self.closure.closed or self.loop is None:
            raise self.not_running()
        if caller.loop is not self.loop:
            raise RuntimeError(
                f"{self.label} runs on another event loop: from a thread, use its .blocking.submit"
            )
        raise caller.out_of_time(f"{self.label}: {request.call()}", self.state())

    def accept(self, request: Request) -> None:
        self.readers.waiting[request] = self.queued[request] = None
        self.totals.accepted += 1
        if len(self.queued) in self._notable_sizes:
            self.on_change()

    def hold_back(self, request: Request, caller: Caller) -> None:
        if self.limits.reject_when_full:
            self.totals.rejected += 1
            raise OverloadedError(f"{self.label} is full ({self.state()})")
        request.caller, request.line = caller, self.writers
        self.writers.add(request)

    def due_at(self) -> float:
        return due_at(self.queued, self.limits, self.closure.closed)

    def start_batch(self, now: float) -> list[Request]:
        """Remove the batch that is due, if any. `end_batch` must follow one that is not empty."""
        while batch := choose(self.queued, self.limits, self.closure.closed, now):
            gone = [request for request in batch if request.caller.has_gone()]
            for request in gone or batch:
                del self.queued[request]
            if not gone:
                self.places -= self.limits.max_batch_size
                self.totals.batches += 1
                self.totals.rows += len(batch)
                break
        self.settle()
        return batch

    def end_batch(self) -> None:
        self.places += self.limits.max_batch_size
        self.settle()

    def answer(self, batch: list[Request], results: list[Any]) -> None:
        """Give each caller that is still there its result, or its exception."""
        readers = self.readers
        for request, result in zip(batch, results, strict=True):
            if request not in readers.waiting:
                continue
            if isinstance(result, Exception):
                readers.fail(request, result)
            else:
                request.result = result
                readers.grant(request, 0)

    def serve(self, line: Line[Any]) -> None:
        while self.writers.waiting and len(self.queued) < self.places:
            request, _ = self.writers.waiting.popitem(last=False)
            request.line = self.readers
            self.accept(request)

    def settle(self) -> None:
        self.serve(self.writers)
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
