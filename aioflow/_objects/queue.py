"""A queue's settings and batch reads, as far as they are the same on every back end."""

from collections.abc import AsyncIterator, Coroutine
from typing import Any, Generic, Literal, NamedTuple, get_args

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.variables import B, T
from aioflow._objects.iteration import Readable, Reads
from aioflow._objects.leases import Borrowable, LoanTerms

Overflow = Literal["wait", "drop_oldest", "drop_newest"]


class DeadLetter(NamedTuple, Generic[T]):
    """An element that has used up its queue's `max_attempts`."""

    value: T
    """The element."""
    attempts: int
    """How many of its leases failed."""
    reason: str
    """The type and text of its last error."""


def check_overflow(overflow: Overflow) -> Overflow:
    if not isinstance(overflow, str) or overflow not in get_args(Overflow):
        raise InvalidArgumentError(
            f"overflow must be one of {get_args(Overflow)}; got {arguments.brief(overflow)}"
        )
    return overflow


def retry_settings(max_attempts: int | None, retry_after_ms: float) -> dict[str, Any]:
    """Check them. A default becomes None, which is also what a release without them stored."""
    delay = arguments.amount("retry_after_ms", retry_after_ms)
    if delay >= 10**15:
        raise InvalidArgumentError(f"retry_after_ms must be finite; got {retry_after_ms}")
    if max_attempts is not None:
        max_attempts = arguments.count("max_attempts", max_attempts, least=1)
    return {"max_attempts": max_attempts, "retry_after_ms": delay or None}


class ReadableQueue(Readable[T], Borrowable[T, B]):
    async def dequeue(self, *, timeout_ms: float | None = None) -> T:
        raise NotImplementedError

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> B:
        raise NotImplementedError

    async def dequeue_many(self, n: int, /, *, timeout_ms: float | None = None) -> B:
        """Wait for `n` elements, then remove and return exactly that many, as a batch.

        Raises:
            OutOfRangeError: The queue is closed with fewer than `n`. They stay.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        count = self._batch_size(n, 0)
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        return await self._dequeue_batch("dequeue_many", count, False, None, timeout)

    async def dequeue_up_to(
        self, n: int, /, *, linger_ms: float | None = None, timeout_ms: float | None = None
    ) -> B:
        """As `dequeue_many`, but take a short batch from a closed queue.

        With `linger_ms`, also accept fewer once that long has passed since the call first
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
        terms = LoanTerms(self._batch_size(n, 1), arguments.linger(linger_ms))
        return Reads(self, lambda: self.dequeue_up_to(n, linger_ms=linger_ms), terms)

    def _read_one(self) -> Coroutine[Any, Any, T]:
        return self.dequeue()
