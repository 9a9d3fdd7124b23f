"""A batcher's store of requests, from `submit` to the answer.

Invariants:
- A request waits for a place in `writers`. Once accepted it is in `readers` until its caller has
  the answer, and also in the lanes until its batch starts.
- None is accepted while the lanes hold the capacity, and a batch for each worker that is idle.
- A request whose caller has left is never part of a batch afterwards.
"""

import math
from asyncio import AbstractEventLoop
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from aioflow._base.closing import Closure
from aioflow._base.errors import ClosedError, OverloadedError
from aioflow._base.names import Names
from aioflow._base.statistics import BatcherStatistics
from aioflow._flow.batching.choosing import Limits
from aioflow._flow.batching.lanes import Lanes
from aioflow._waiting.line import Line
from aioflow._waiting.measuring import observers
from aioflow._waiting.rules import Rules, Waiter
from aioflow._waiting.seam import NOT_YET, Caller
from aioflow._workers import tracing

DEFAULT_PRIORITY = 0


class Request(Waiter[Any]):
    """A row of input, and the call that waits for its answer."""

    rules: "Requests"
    __slots__ = (
        "arrived",
        "callers_span",
        "error",
        "held",
        "key",
        "priority",
        "result",
        "serial",
        "value",
        "weight",
    )
    result: Any
    callers_span: object | None
    """Set only while tracing is registered."""

    def __init__(self, rules: "Requests", value: Any) -> None:
        self.rules = rules
        self.line = rules.readers
        self.value = value
        self.key: Hashable = None
        self.error = None
        self.priority: float = DEFAULT_PRIORITY
        self.weight = self.arrived = 0.0
        self.serial = 0
        """Its number in order of acceptance, for as long as it is in the lanes. Else 0."""

    def call(self) -> str:
        return "submit()"

    def enlist(self, caller: Caller) -> Any:
        rules = self.rules
        if caller.loop is not rules.loop or rules.closure.closed or not caller.may_wait:
            rules.refuse(self, caller)
        if (observers or rules.limits.linger) and caller.loop:
            self.arrived = caller.loop.time()
        if tracing.tracer is not None:
            self.callers_span = tracing.tracer.callers_span()
        if rules.lanes.count < rules.places:
            self.caller = caller
            rules.accept(self)
        else:
            rules.hold_back(self, caller)
        return NOT_YET

    def is_wanted(self) -> bool:
        return self in self.line.waiting and not self.caller.has_gone()

    def commit(self) -> Any:
        if self.error is not None:
            raise self.take_error()
        del self.line.woken[self]
        self.rules.answered += 1
        return self.result

    def last_chance(self) -> None:
        if not self.ready():
            self.rules.timed_out += 1
            super().last_chance()
            self.withdraw()

    def withdraw(self) -> None:
        if self.serial:
            self.rules.unqueue([self])
        super().withdraw()


class Accepted(Line[Request]):
    """They are answered a batch at a time, and never by their place in the line."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting = {}  # type: ignore[assignment]  # faster than an OrderedDict

    def answer(self, batch: list[Request], results: list[Any]) -> int:
        """Wake those that still wait, and return how many of them got an exception."""
        waiting, failed = self.waiting, 0
        for request, result in zip(batch, results, strict=True):
            if request not in waiting:
                continue
            if isinstance(result, Exception):
                failed += 1
                self.fail(request, result)
            else:
                request.result = result
                self.grant(request, 0)
        return failed


class Requests(Rules[BatcherStatistics]):
    writers: Line[Request]
    readers: Accepted

    def __init__(self, names: Names, limits: Limits) -> None:
        super().__init__(names, limits.capacity, Line(), Accepted())
        self.limits = limits
        self.lanes: Lanes[Request] = Lanes(limits)
        self.accepted = self.answered = self.failed = self.timed_out = 0
        self._rejected = self._batches = self._rows = 0
        self.on_change: Callable[[], None] = lambda: None
        """Tells the workers that the next batch may be due at another time."""

    def open(self, loop: AbstractEventLoop, on_change: Callable[[], None]) -> None:
        """Begin on a loop. The totals go on from before, and nothing else does."""
        limits = self.limits
        for request in self.readers.waiting:
            request.serial = 0
        self.loop, self.on_change, self.closure = loop, on_change, Closure(self.label)
        self.writers, self.readers, self.lanes = Line(), Accepted(), Lanes(limits)
        self.places = (limits.capacity or math.inf) + limits.concurrency * limits.max_batch_size

    def guard(self) -> None:
        """Its loop is that of its block, whoever waits."""

    # Arriving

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
        self.timed_out += 1
        raise caller.out_of_time(f"{self.label}: {request.call()}", self.state())

    def accept(self, request: Request) -> None:
        self.readers.waiting[request] = None
        request.serial = self.accepted = self.accepted + 1
        if self.lanes.add(request):
            self.on_change()

    def hold_back(self, request: Request, caller: Caller) -> None:
        if self.limits.reject_when_full:
            self._rejected += 1
            raise OverloadedError(f"{self.label} is full ({self.state()})")
        request.caller, request.line = caller, self.writers
        self.writers.add(request)

    # Being computed

    def unqueue(self, requests: list[Request]) -> None:
        self.lanes.remove(requests)
        for request in requests:
            request.serial = 0

    def start_batch(self, now: float) -> list[Request]:
        """Remove the batch that is due, if any. `end_batch` must follow one that is not empty."""
        self.lanes.advance(now)
        while batch := self.lanes.next_batch():
            gone = [request for request in batch if request.caller.has_gone()]
            self.unqueue(gone or batch)
            if not gone:
                self.places -= self.limits.max_batch_size
                self._batches += 1
                self._rows += len(batch)
                break
        self.settle()
        return batch

    def end_batch(self) -> None:
        self.places += self.limits.max_batch_size
        self.settle()

    def answer(self, batch: list[Request], results: list[Any]) -> None:
        """Give each caller that is still there its result, or its exception."""
        self.failed += self.readers.answer(batch, results)

    # Serving

    def serve(self, line: Line[Any]) -> None:
        while self.writers.waiting and self.lanes.count < self.places:
            request, _ = self.writers.waiting.popitem(last=False)
            request.line = self.readers
            self.accept(request)

    def settle(self) -> None:
        self.serve(self.writers)
        self.on_change()

    def after_close(self) -> None:
        self.lanes.advance(math.inf)
        if self.closure.cancelled:
            self.lanes = Lanes(self.limits)
            for request in list(self.readers.waiting):
                request.serial = 0
                self.readers.fail(request, self.closure.cancelled_write())
        self.settle()

    def leftovers(self) -> int:
        return self.lanes.count

    def statistics(self) -> BatcherStatistics:
        return BatcherStatistics(
            *self.counts(self.lanes.count, self.accepted, self.answered),
            batches=self._batches,
            mean_batch_size=self._rows / self._batches if self._batches else 0.0,
            rejected=self._rejected,
            failed=self.failed,
            timed_out=self.timed_out,
        )
