"""The block of `lease`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio.lowlevel

from aioflow._waiting.seam import Loan, held_too_long

T = TypeVar("T")
StartBorrowing = Callable[[], Awaitable[list[Loan[T]]]]
"""It must refer to the front, since a stored object leaves once nobody holds that."""


class Lease(AbstractAsyncContextManager[T]):
    """A class, because `contextlib` assigns to an exception, which a frozen one does not allow."""

    def __init__(self, borrow: StartBorrowing[T]) -> None:
        self._borrow: StartBorrowing[T] | None = borrow

    async def __aenter__(self) -> T:
        borrow, self._borrow = self._borrow, None
        if borrow is None:
            raise RuntimeError("a lease is for one block: call lease() again")
        [self._loan] = await borrow()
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

    def __init__(self, borrow: StartBorrowing[T], label: str, *, cancels_its_task: bool) -> None:
        super().__init__(borrow)
        self._label, self._cancels_its_task = label, cancels_its_task

    async def __aenter__(self) -> T:
        value = await super().__aenter__()
        if self._cancels_its_task:
            self._timeout = await asyncio.timeout(self._loan.time_left()).__aenter__()
        return value

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_our_cancellation = await self._end_timeout(error)
        has_rung = self._timeout is not None and self._timeout.expired()
        if not has_rung and self._loan.time_left() > 0:
            return await super().__aexit__(kind, error, traceback)
        await super().__aexit__(kind, held_too_long(), traceback)
        if error is None or is_our_cancellation:
            raise held_too_long(self._label) from error
        if has_rung and isinstance(error, asyncio.CancelledError):
            # An anyio scope that has run out too would not take our cancellation for its own.
            await anyio.lowlevel.checkpoint_if_cancelled()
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
