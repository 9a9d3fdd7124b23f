"""Elements that are borrowed from a queue or a barrier."""

import contextlib
import math
from asyncio import get_running_loop
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from aioflow._waiting.counted_line import CountedLine, CountedRead
from aioflow._waiting.deadlines import Clock
from aioflow._waiting.seam import Caller, Loan, LoanTerms, Phase, held_too_long


class PipelineLoans:
    """The rows that pipelines hold, which take up no room."""

    def __init__(self) -> None:
        self.rows = 0
        self.unawaited = 0
        """Those among them that do not delay the clean end."""

    def count(self, change: int, terms: LoanTerms) -> None:
        if not terms.is_lease:
            self.rows += change
            self.unawaited += 0 if terms.delays_end else change


class Lender(Protocol):
    label: str
    pipeline_loans: PipelineLoans

    def acknowledge(self, borrowed: Any) -> None: ...
    def put_back(self, borrowed: Any, failure: Exception | None) -> None: ...
    def run_in_own_thread(self, step: Callable[[], None]) -> None: ...


class LocalLoan:
    value: Any
    failed_before = False
    time_alone = None

    def __init__(self, rules: Lender, borrowed: object, rows: int, terms: LoanTerms) -> None:
        self._rules, self._borrowed, self._rows, self._terms = rules, borrowed, rows, terms

    def time_left(self) -> float:
        return math.inf

    async def set_phase(self, phase: Phase) -> None:
        """These elements cannot outlive their holder, so there is nobody to tell."""

    def acknowledge(self) -> None:
        self._rules.run_in_own_thread(partial(self._end, self._rules.acknowledge))

    def put_back(self, failure: Exception | None = None) -> None:
        self._rules.run_in_own_thread(partial(self._end, self._rules.put_back, failure))

    def _end(self, step: Callable[..., None], *args: object) -> None:
        self._rules.pipeline_loans.count(-self._rows, self._terms)
        step(self._borrowed, *args)


class LimitedLoan:
    """A loan with a `max_hold`. Its holder and its timer may be in two threads, so the first to
    take it out of `_open` ends it.
    """

    time_alone = None

    def __init__(self, loan: Loan[Any], label: str, clock: Clock, max_hold: float) -> None:
        self.value, self.failed_before = loan.value, loan.failed_before
        self._open, self._label, self._clock = [loan], label, clock
        self._deadline = clock.time() + max_hold
        self._timer = clock.call_at(
            self._deadline, self.put_back, held_too_long(), context=Context()
        )

    def time_left(self) -> float:
        return self._deadline - self._clock.time() if self._open else 0

    async def set_phase(self, phase: Phase) -> None:
        """A lease has no phases."""

    def acknowledge(self) -> None:
        if (loan := self._claim()) is None:
            raise held_too_long(self._label)
        loan.acknowledge()

    def put_back(self, failure: Exception | None = None) -> None:
        if (loan := self._claim()) is not None:
            loan.put_back(failure)

    def _claim(self) -> Loan[Any] | None:
        self._timer.cancel()
        try:
            return self._open.pop()
        except IndexError:
            return None


class Borrowing(CountedRead[list[Loan[Any]]]):
    """A subclass supplies `borrow`."""

    line: CountedLine

    def __init__(self, rules: Any, terms: LoanTerms) -> None:
        self.rules, self.line, self.terms = rules, rules.readers, terms
        self._spare: Callable[[], int] = rules.spare
        self.ask_for(terms.rows or 1, small=True, linger=terms.linger if terms.rows else 0)
        self.keeps_room = terms.is_lease

    def call(self) -> str:
        return self.terms.describe()

    def enlist(self, caller: Caller) -> None:
        self.rules.guard()
        if self.terms.flushes:
            self.line.flushers[self] = None
        super().enlist(caller)
        if self.keeps_room and not caller.may_wait:
            # Until then its rows would seem to take no room, and another thread could write.
            self.rules.settle()

    def commit(self) -> list[Loan[Any]]:
        self.line.flushers.pop(self, None)
        loans = super().commit()
        if (max_hold := self.terms.max_hold) is None:
            return loans
        clock = self.rules.lock or get_running_loop()
        return [LimitedLoan(loan, self.rules.label, clock, max_hold) for loan in loans]

    def move(self) -> list[Loan[Any]]:
        spare, line = self._spare(), self.line
        if self.terms.most_loans == 1:
            return [self.borrow(self.rows_to_take(spare))]
        share = 1 if line.waiting else math.ceil(spare / (1 + len(line.woken)))
        loans: list[Loan[Any]] = [self.borrow(self.rows_to_take(spare))]
        with contextlib.suppress(MemoryError):  # that element has gone back, and will be the first
            for _ in range(min(share, self.terms.most_loans) - 1):
                loans.append(self.borrow(1))
        return loans

    def borrow(self, rows: int) -> LocalLoan:
        raise NotImplementedError

    def withdraw(self) -> None:
        self.line.flushers.pop(self, None)
        super().withdraw()
