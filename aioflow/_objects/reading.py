"""`await x` and `async for`, for all that can be read; and `lease`, for what can be borrowed."""

import enum
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, overload

from aioflow._base import arguments
from aioflow._base.errors import OutOfRangeError
from aioflow._elements.schema import Schema
from aioflow._objects.front import Storage
from aioflow._objects.lease import Lease, LimitedLease
from aioflow._waiting.line import Line
from aioflow._waiting.seam import Driver, Loan, LoanTerms, Operation
from aioflow._waiting.threads.drivers import ThreadDriver

One = TypeVar("One")
Many = TypeVar("Many")


class Poll(enum.Enum):
    NOTHING = "a read would wait"
    UNSURE = "only an operation can tell"


class ReadableStorage(Storage[Any], Protocol):
    def read_op(self) -> Operation[Any]:
        """The read that `await` makes."""

    def poll(self) -> Any:
        """The fast path of `select`: make that read and return its result, or give a `Poll`."""
        return Poll.UNSURE

    def line_to_stand_in(self) -> Line[Any] | None:
        """Return the line, if that read would wait and may stay between the steps of a `merge`."""
        return None

    def for_any_task(self, operation: Operation[One]) -> Operation[One]:
        """Make an operation fit for a driver that is not this object's, such as `select`'s."""
        return operation


class BorrowableStorage(ReadableStorage, Protocol):
    counts_attempts: bool = False

    def borrow_op(self, terms: LoanTerms) -> Operation[list[Loan[Any]]]: ...


class Readable(Generic[One]):
    _flow_storage: ReadableStorage

    def _read_one(self) -> Coroutine[Any, Any, One]:
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, One]:
        return self._read_one().__await__()

    def __aiter__(self) -> AsyncIterator[One]:
        return Reads(self, self._read_one, LoanTerms())


class Reads(AsyncIterator[One]):
    """Repeats a read until the clean end. Unlike a generator, it survives a cancelled step."""

    def __init__(
        self, source: Readable[Any], read: Callable[[], Awaitable[One]], terms: LoanTerms
    ) -> None:
        self.source, self._read = source, read
        self.terms = terms
        """The same read, for a pipeline."""

    async def __anext__(self) -> One:
        try:
            return await self._read()
        except OutOfRangeError:
            raise StopAsyncIteration from None


class Borrowable(Readable[One], Generic[One, Many]):
    _flow_storage: BorrowableStorage
    _reading: Driver
    _schema: Schema

    def _batch_size(self, n: int, least: int) -> int:
        if type(n) is int and n >= least and self._schema.fixed:
            return n
        self._schema.require_shapes()
        return arguments.count("n", n, least)

    def _batch_reads(
        self, read: Callable[[], Awaitable[Many]], n: int, linger_ms: float | None
    ) -> AsyncIterator[Many]:
        return Reads(self, read, LoanTerms(self._batch_size(n, 1), arguments.linger(linger_ms)))

    @overload
    def lease(
        self, n: None = None, *, timeout_ms: float | None = None, max_hold_ms: float | None = None
    ) -> AbstractAsyncContextManager[One]: ...
    @overload
    def lease(
        self, n: int, *, timeout_ms: float | None = None, max_hold_ms: float | None = None
    ) -> AbstractAsyncContextManager[Many]: ...
    def lease(
        self,
        n: int | None = None,
        *,
        timeout_ms: float | None = None,
        max_hold_ms: float | None = None,
    ) -> AbstractAsyncContextManager[Any]:
        """Borrow one element, or a batch of as many as are there up to `n`, for a block.

        They are gone once the block ends normally. Until then they count against the capacity
        and delay the clean end. After `max_hold_ms` they go back, as a failed attempt, and an
        async block is cancelled.

        Raises:
            DeadlineExceededError: Nothing came within `timeout_ms`, or the block took longer than
                `max_hold_ms` and raised nothing of its own.

        Cancellation:
            If the block raises or is cancelled, the elements go back to their old places.
        """
        rows = None if n is None else self._batch_size(n, 1)
        timeout = arguments.timeout(timeout_ms)
        max_hold = arguments.time_limit("max_hold_ms", max_hold_ms)
        terms = LoanTerms(rows, linger=0, is_lease=True, max_hold=max_hold)
        borrow = partial(self._borrow_for_a_lease, terms, timeout)
        if max_hold is None:
            return Lease(borrow)
        is_async = not isinstance(self._reading, ThreadDriver)
        return LimitedLease(borrow, self._flow_storage.settings.label, cancels_its_task=is_async)

    def _borrow_for_a_lease(
        self, terms: LoanTerms, timeout: float | None
    ) -> Awaitable[list[Loan[Any]]]:
        return self._reading.run(self._flow_storage.borrow_op(terms), timeout)
