"""`lease`, as far as it is the same for queues and barriers, and on every back end."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, NamedTuple, TypeVar, overload

from aioflow._base import arguments
from aioflow._elements.schema import Schema

One = TypeVar("One")
Many = TypeVar("Many")


class LoanTerms(NamedTuple):
    """How a pipeline borrows: what it holds takes up no room in the source."""

    rows: int | None = None
    """With a number, a batch, as `batches` reads one."""
    linger: float | None = None
    flushes: bool = False
    """Whether it raises `RanDry` in place of waiting on a source that is closed or being joined."""
    delays_end: bool = True
    """Whether readers of the closed source wait for it, as they do for a lease."""


class RanDry(Exception):
    """The source's end, or a `join`, may be waiting for what the claimant holds."""


class Borrowable(Generic[One, Many]):
    _schema: Schema

    def _lease(self, n: int | None, timeout: float | None) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def _batch_size(self, n: int, least: int) -> int:
        if type(n) is int and n >= least and self._schema.fixed:
            return n
        self._schema.require_shapes()
        return arguments.count("n", n, least)

    @overload
    def lease(
        self, n: None = None, *, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[One]: ...
    @overload
    def lease(
        self, n: int, *, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[Many]: ...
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
