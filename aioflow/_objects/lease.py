"""The block of `lease`."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from aioflow._objects.settings import Settings
from aioflow._waiting.seam import Driver, Loan, LoanTerms, Operation, held_too_long
from aioflow._waiting.threads.drivers import ThreadDriver

T = TypeVar("T")


class Lender(Protocol):
    settings: Settings[Any]

    def borrow_op(self, terms: LoanTerms) -> Operation[list[Loan[Any]]]: ...


class Lease(AbstractAsyncContextManager[T]):
    """A class, because `contextlib` assigns to an exception, which a frozen one does not allow."""

    _is_used = False

    def __init__(
        self, lender: Lender, driver: Driver, terms: LoanTerms, timeout: float | None
    ) -> None:
        self._lender, self._driver, self._terms, self._longest_wait = lender, driver, terms, timeout

    async def __aenter__(self) -> T:
        if self._is_used:
            raise RuntimeError("a lease is for one block: call lease() again")
        self._is_used = True
        loans: list[Loan[T]] = await self._driver.run(
            self._lender.borrow_op(self._terms), self._longest_wait
        )
        [self._loan] = loans
        return self._loan.value

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loan = self._loan
        del self._loan
        if error is not None:
            loan.put_back(error if isinstance(error, Exception) else None)
        elif (confirmation := loan.acknowledge()) is not None:
            await confirmation


class LimitedLease(Lease[T]):
    """One with `max_hold_ms`. Its storage takes the elements back, and this tells the block.

    A plain `with` has no task to cancel. On a stored object it enters in a task of its own, which
    has ended by then.
    """

    _timeout: asyncio.Timeout | None = None

    async def __aenter__(self) -> T:
        value = await super().__aenter__()
        if not isinstance(self._driver, ThreadDriver):
            self._timeout = await asyncio.timeout(self._loan.time_left()).__aenter__()
        return value

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_our_cancellation = await self._end_timeout(error)
        has_rung = self._timeout is not None and self._timeout.expired()
        if not has_rung and self._loan.time_left() > 0:
            return await super().__aexit__(kind, error, traceback)
        await super().__aexit__(kind, held_too_long(), traceback)
        if error is None or is_our_cancellation:
            raise held_too_long(self._lender.settings.label) from error
        return None

    async def _end_timeout(self, error: BaseException | None) -> bool:
        """Say whether the error is the timeout's cancellation, and nobody else's."""
        if self._timeout is not None:
            try:
                if isinstance(error, asyncio.CancelledError):
                    await self._timeout.__aexit__(type(error), error, None)
                else:  # given the error, Python 3.13 would change its context
                    await self._timeout.__aexit__(None, None, None)
            except TimeoutError:
                return True
        return False
