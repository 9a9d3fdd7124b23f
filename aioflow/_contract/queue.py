"""A queue's batch reads and leases, as far as they are the same on every back end."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, overload

from aioflow._base import arguments
from aioflow._base.variables import B, T
from aioflow._contract.iteration import Readable, Reads
from aioflow._elements.schema import Schema


class ReadableQueue(Readable[T], Generic[T, B]):
    _schema: Schema

    async def dequeue(self, *, timeout_ms: float | None = None) -> T:
        raise NotImplementedError

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> B:
        raise NotImplementedError

    def _lease(self, n: int | None, timeout: float | None) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def _batch_size(self, n: int, least: int) -> int:
        self._schema.require_shapes()
        return n if type(n) is int and n >= least else arguments.count("n", n, least)

    async def dequeue_many(self, n: int, /, *, timeout_ms: float | None = None) -> B:
        """Wait for `n` elements, then remove and return exactly that many, as a batch.

        Raises:
            OutOfRangeError: The queue is closed with fewer than `n`. They stay.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        count, timeout = self._batch_size(n, 0), arguments.timeout(timeout_ms)
        return await self._dequeue_batch("dequeue_many", count, False, None, timeout)

    async def dequeue_up_to(
        self, n: int, /, *, linger_ms: float | None = None, timeout_ms: float | None = None
    ) -> B:
        """As `dequeue_many`, but take a short batch from a closed queue.

        With `linger_ms`, also settle for fewer once that long has passed since the call first
        had a row, or when `timeout_ms` runs out with a row there.

        Raises:
            OutOfRangeError: The queue is closed and empty.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        count, timeout = self._batch_size(n, 0), arguments.timeout(timeout_ms)
        linger = arguments.linger(linger_ms)
        return await self._dequeue_batch("dequeue_up_to", count, True, linger, timeout)

    def batches(self, n: int, *, linger_ms: float | None = None) -> AsyncIterator[B]:
        """Iterate over `dequeue_up_to(n, linger_ms=linger_ms)` until the clean end."""
        self._batch_size(n, 1)
        arguments.linger(linger_ms)
        return Reads(self, lambda: self.dequeue_up_to(n, linger_ms=linger_ms))

    @overload
    def lease(
        self, n: None = None, *, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[T]: ...
    @overload
    def lease(
        self, n: int, *, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[B]: ...
    def lease(
        self, n: int | None = None, *, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[Any]:
        """Borrow one element, or a batch of as many as are there up to `n`, for a block.

        They are gone once the block ends normally. Until then they count against the capacity
        and delay the clean end.

        Cancellation:
            If the block raises or is cancelled, the elements go back to their old places.
        """
        count = None if n is None else self._batch_size(n, 1)
        return self._lease(count, arguments.timeout(timeout_ms))

    def _read_one(self) -> Coroutine[Any, Any, T]:
        return self.dequeue()
