"""The `async with` block that borrows elements."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from aioflow._waiting.seam import Loan

T = TypeVar("T")


class Lease(AbstractAsyncContextManager[T]):
    """A class, because `contextlib` assigns to an exception, which a frozen one does not allow."""

    def __init__(self, borrow: Callable[[], Awaitable[Loan[T]]]) -> None:
        self._borrow: Callable[[], Awaitable[Loan[T]]] | None = borrow

    async def __aenter__(self) -> T:
        borrow, self._borrow = self._borrow, None
        if borrow is None:
            raise RuntimeError("a lease is for one block: call lease() again")
        self._loan = await borrow()
        return self._loan.value

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loan = self._loan
        del self._loan
        if error is not None:
            loan.put_back(error if isinstance(error, Exception) else None)
        elif (confirmation := loan.acknowledge()) is not None:
            await confirmation
