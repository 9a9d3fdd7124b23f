"""Elements that a queue or a barrier has borrowed."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from aioflow._objects.leases import LoanTerms
from aioflow._waiting.counted_line import CountedLine, CountedRead
from aioflow._waiting.seam import Caller


class PipelineLoans:
    """The leased rows that pipelines hold, which take up no room."""

    def __init__(self) -> None:
        self.rows = 0
        self.unawaited = 0
        """Those among them that do not delay the clean end."""

    def count(self, change: int, terms: LoanTerms | None) -> None:
        if terms is not None:
            self.rows += change
            self.unawaited += 0 if terms.delays_end else change


class Lender(Protocol):
    pipeline_loans: PipelineLoans

    def acknowledge(self, borrowed: Any) -> None: ...
    def put_back(self, borrowed: Any, failure: Exception | None) -> None: ...
    def run_in_own_thread(self, step: Callable[[], None]) -> None: ...


class LocalLoan:
    value: Any
    failed_before = False

    def __init__(self, rules: Lender, borrowed: Any, rows: int, terms: LoanTerms | None) -> None:
        self._rules, self._borrowed, self._rows, self._terms = rules, borrowed, rows, terms

    def acknowledge(self) -> None:
        self._rules.run_in_own_thread(partial(self._end, self._rules.acknowledge))

    def put_back(self, failure: Exception | None = None) -> None:
        self._rules.run_in_own_thread(partial(self._end, self._rules.put_back, failure))

    def _end(self, step: Callable[..., None], *args: Any) -> None:
        self._rules.pipeline_loans.count(-self._rows, self._terms)
        step(self._borrowed, *args)


class Borrowing(CountedRead[LocalLoan]):
    """Takes one element, or with `n` a batch of as many as are there, as a loan."""

    line: CountedLine

    def __init__(self, rules: Any, n: int | None, terms: LoanTerms | None = None) -> None:
        self.rules, self.line = rules, rules.readers
        self.ask_for(n or 1, small=True, linger=terms.linger if terms and n else 0)
        self.as_batch = n is not None
        self.terms = terms
        self.keeps_room = terms is None
        self.flushes = terms is not None and terms.flushes

    def call(self) -> str:
        return f"a pipeline's read of {self.want}" if self.terms else f"lease({self.want})"

    def enlist(self, caller: Caller) -> None:
        self.rules.guard()
        if self.flushes:
            self.line.flushers[self] = None
        super().enlist(caller)
        if self.keeps_room and not caller.may_wait:
            # Until then its rows would seem to take no room, and another thread could write.
            self.rules.settle()

    def commit(self) -> LocalLoan:
        self.line.flushers.pop(self, None)
        return super().commit()

    def withdraw(self) -> None:
        self.line.flushers.pop(self, None)
        super().withdraw()
