"""`await x` and `async for`, for everything that can be read."""

import enum
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from aioflow._base.errors import OutOfRangeError
from aioflow._objects.leases import LoanTerms

T = TypeVar("T")


class Reads(AsyncIterator[T]):
    """Repeats a read until the clean end. Unlike a generator, it survives a cancelled step."""

    def __init__(
        self, source: object, read: Callable[[], Awaitable[T]], terms: LoanTerms | None = None
    ) -> None:
        self.source = source
        self.terms = terms or LoanTerms()
        """The same read, for a pipeline."""
        self._read = read

    async def __anext__(self) -> T:
        try:
            return await self._read()
        except OutOfRangeError:
            raise StopAsyncIteration from None


class Poll(enum.Enum):
    NOTHING = "a read would wait"
    UNSURE = "only an operation can tell"


class Readable(Generic[T]):
    def _read_one(self) -> Coroutine[Any, Any, T]:
        raise NotImplementedError

    def __poll__(self) -> Any:
        return Poll.UNSURE

    def __await__(self) -> Generator[Any, None, T]:
        return self._read_one().__await__()

    def __aiter__(self) -> AsyncIterator[T]:
        return Reads(self, self._read_one)
