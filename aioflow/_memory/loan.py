"""Elements that a queue or a barrier has lent."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from aioflow._objects.leases import Claim
from aioflow._waiting.counted_line import CountedLine, CountedRead
from aioflow._waiting.seam import Caller


class Carried:
    """The leased rows that pipelines hold, which take up no room."""

    def __init__(self) -> None:
        self.rows = 0
        self.unawaited = 0
        """Those among them that do not delay the clean end."""

    def count(self, change: int, claim: Claim | None) -> None:
        if claim is not None:
            self.rows += change
            self.unawaited += 0 if claim.delays_end else change


class Lender(Protocol):
    carried: Carried

    def acknowledge(self, lent: Any) -> None: ...
    def put_back(self, lent: Any, failure: Exception | None) -> None: ...
    def run_in_own_thread(self, step: Callable[[], None]) -> None: ...


class LocalLoan:
    value: Any
    failed_before = False

    def __init__(self, rules: Lender, lent: Any, rows: int, claim: Claim | None) -> None:
        self._rules, self._lent, self._rows, self._claim = rules, lent, rows, claim

    def acknowledge(self) -> None:
        self._rules.run_in_own_thread(partial(self._end, self._rules.acknowledge))

    def put_back(self, failure: Exception | None = None) -> None:
        self._rules.run_in_own_thread(partial(self._end, self._rules.put_back, failure))

    def _end(self, step: Callable[..., None], *args: Any) -> None:
        self._rules.carried.count(-self._rows, self._claim)
        step(self._lent, *args)


class Borrowing(CountedRead[LocalLoan]):
    """Takes one element, or with `n` a batch of as many as are there, as a loan."""

    line: CountedLine

    def __init__(self, rules: Any, n: int | None, claim: Claim | None = None) -> None:
        self.rules, self.line = rules, rules.readers
        self.ask_for(n or 1, small=True, linger=claim.linger if claim and n else 0)
        self.as_batch = n is not None
        self.claim = claim
        self.keeps_room = claim is None
        self.flushes = claim is not None and claim.flushes

    def call(self) -> str:
        return f"a pipeline's read of {self.want}" if self.claim else f"lease({self.want})"

    def enlist(self, caller: Caller) -> None:
        self.rules.guard()
        if self.flushes:
            self.line.flushers[self] = None
        super().enlist(caller)
        if self.keeps_room and not caller.patient:
            # Until then its rows would seem to take no room, and another thread could write.
            self.rules.settle()

    def commit(self) -> LocalLoan:
        self.line.flushers.pop(self, None)
        return super().commit()

    def withdraw(self) -> None:
        self.line.flushers.pop(self, None)
        super().withdraw()
