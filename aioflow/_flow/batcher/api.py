"""`Batcher`: its settings, its block and its methods."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import cached_property, partial
from typing import Any, Generic, Self, Unpack, overload

import anyio

from aioflow._base import arguments
from aioflow._base.statistics import BatcherStatistics
from aioflow._base.variables import In, Out
from aioflow._flow.batcher.engine import Engine, Settings, Setup
from aioflow._flow.batcher.requests import DEFAULT_PRIORITY, Request
from aioflow._flow.batcher.streams import Done, Stream
from aioflow._flow.batcher.threads import deadline_check
from aioflow._waiting.threads.runner import BlockingIterator, PortalRunner
from aioflow._workers.blocks import PlainWith, PrivateLoopBlock
from aioflow._workers.portal import Portal, PrivateLoop


class Batcher(PlainWith, Generic[In, Out]):
    """Runs `fn` on batches of the values that callers `submit`, inside a `with` or `async with`.

    `fn` is async, or plain and run in a worker thread. It takes a batch and returns one result
    per row: a list, an array, a data frame, or a tuple or dict of those. An exception in a list
    goes to that row's caller alone. Leaving the block cleanly answers everything accepted; leaving
    it any other way fails those calls with `BrokenError`.

    Args:
        fn: The function of a batch. If it is a generator, callers use `stream`.
        max_batch_size: The most requests in one batch.
        linger_ms: How long the oldest request may wait for others.
        capacity: How many requests may be queued, or `None` for no limit.
        concurrency: How many batches may run at once.
        dtypes: The type of a value, if a batch is to be arrays instead of a list.
        shapes: The shape of each component. `None` dimensions are padded.
        reject_when_full: Whether a request that finds no place raises `OverloadedError`.
        isolate_errors: Whether a failed batch is split and run again, to find the bad values.
        weight: A function that gives the cost of a value, such as its number of tokens.
        max_batch_weight: The most that the weights in one batch may add up to.
        key: A function of a value. Only values with equal keys share a batch.
        batch_timeout_ms: The limit for one call of `fn`, or one step of a generator. After it, the
            batch's callers get `DeadlineExceededError`, and later batches run.
        name: A name for messages and metrics.
    """

    @overload
    def __init__(
        self,
        fn: Callable[[list[In]], Awaitable[list[Out | Exception]] | list[Out | Exception]],
        *,
        max_batch_size: int,
        **settings: Unpack[Settings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        fn: Callable[[list[In]], Awaitable[list[Out]] | list[Out]],
        *,
        max_batch_size: int,
        **settings: Unpack[Settings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        fn: Callable[
            [list[In]], AsyncIterator[Sequence[Out | Done]] | Iterator[Sequence[Out | Done]]
        ],
        *,
        max_batch_size: int,
        **settings: Unpack[Settings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        fn: Callable[[Any], Any],
        *,
        max_batch_size: int,
        dtypes: Any = None,
        shapes: Any = None,
        **settings: Unpack[Settings],
    ) -> None: ...
    def __init__(
        self,
        fn: Callable[[Any], Any],
        *,
        max_batch_size: int,
        linger_ms: float = 0,
        capacity: int | None = 1024,
        concurrency: int = 1,
        dtypes: Any = None,
        shapes: Any = None,
        reject_when_full: bool = False,
        isolate_errors: bool = False,
        weight: Callable[[Any], float] | None = None,
        max_batch_weight: float | None = None,
        key: Callable[[Any], Hashable] | None = None,
        batch_timeout_ms: float | None = None,
        name: str | None = None,
    ) -> None:
        setup = Setup(
            fn,
            max_batch_size=max_batch_size,
            linger_ms=linger_ms,
            capacity=capacity,
            concurrency=concurrency,
            dtypes=dtypes,
            shapes=shapes,
            reject_when_full=reject_when_full,
            isolate_errors=isolate_errors,
            weight=weight,
            max_batch_weight=max_batch_weight,
            key=key,
            batch_timeout_ms=batch_timeout_ms,
            name=name,
        )
        self._engine = Engine(setup, fn, has_block=True)
        self._requests = self._engine.requests
        self._is_running = False
        self._portal: Portal | None = None

    async def __aenter__(self) -> Self:
        if self._is_running:
            raise self._already_running()
        self._engine.start()
        self._is_running = True
        self._portal = Portal(asyncio.get_running_loop(), self._not_running, may_block_a_loop=False)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        workers = self._engine.workers
        try:
            if error is None:
                self._requests.close_nowait(cancel=False, error=None)
                await workers.finish()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            try:
                if error is not None:
                    workers.abort(error)
                    with anyio.CancelScope(shield=True):
                        await workers.finish()
            finally:
                self._is_running = False

    def __enter__(self) -> "BlockingBatcher[In, Out]":
        """Run on a private loop in a thread, for a program that has none."""
        if self._is_running:
            raise self._already_running()
        loop = PrivateLoop(f"aioflow {self._requests.label}", self._not_running)
        self._block = PrivateLoopBlock(self, loop, ends_at_exit=False)
        self._block.enter()
        self._portal = loop
        return BlockingBatcher(self, lambda: loop)

    @cached_property
    def blocking(self) -> "BlockingBatcher[In, Out]":
        """`submit` for plain threads, while the batcher runs."""
        return BlockingBatcher(self, self._running_portal)

    def _running_portal(self) -> Portal:
        if self._portal is None or self.closed:
            raise self._not_running()
        return self._portal

    def _already_running(self) -> Exception:
        return RuntimeError(f"{self._requests.label} is already running")

    def _not_running(self) -> Exception:
        return self._requests.not_running()

    async def submit(
        self, value: In, *, priority: float = 0, timeout_ms: float | None = None
    ) -> Out:
        """Wait until `value` has been through `fn` in some batch, and return its result.

        A smaller `priority` is served sooner.

        Raises:
            InvalidArgumentError: The value does not match `dtypes` and `shapes`.
            ResourceExhaustedError: The value alone is over `max_batch_weight`.
            DeadlineExceededError: `timeout_ms` ran out, or its batch's `batch_timeout_ms`.
            OverloadedError: The batcher is full, and has `reject_when_full`.
            ClosedError: The batcher is not running.
            BrokenError: The batcher's block ended with an error.

        Cancellation:
            Before its batch starts, the value is never computed and its place is freed at once.
            After that, the result is dropped and no other caller is harmed.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        engine = self._engine
        if engine.takes_bare_values and priority is DEFAULT_PRIORITY:
            request = Request(self._requests, value)
        else:
            request = engine.request(value, priority)
        result: Out = await engine.driver.run(request, timeout)
        return result

    def stream(
        self, value: In, *, priority: float = 0, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[Out]]:
        """In an `async with` block, iterate over this value's row of each step of `fn`.

        `timeout_ms` bounds the wait for each chunk. Errors come after the chunks made before them.

        Raises:
            OverloadedError: The reader was 1,024 chunks behind, or as for `submit`.

        Cancellation:
            Leaving the block frees the row. The generator is closed once all its callers have left.
        """
        arguments.timeout(timeout_ms)
        request = self._engine.request(value, priority, streams=True)
        return Stream(lambda: request, timeout_ms)

    @property
    def closed(self) -> bool:
        """Whether the last block has ended, or is ending."""
        return self._requests.closure.closed

    async def statistics(self) -> BatcherStatistics:
        """Return a snapshot. `waiting_readers` counts callers that wait for an answer."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> BatcherStatistics:
        """As `statistics`, for callbacks."""
        return self._requests.statistics()

    def __repr__(self) -> str:
        return repr(self._requests)


class BlockingBatcher(Generic[In, Out]):
    """What `with batcher` and `batcher.blocking` give: a batcher's calls, for plain threads."""

    def __init__(self, batcher: Batcher[In, Out], portal: Callable[[], Portal]) -> None:
        self._batcher, self._portal = batcher, portal

    def submit(self, value: In, *, priority: float = 0, timeout_ms: float | None = None) -> Out:
        """As `Batcher.submit`, but it blocks."""
        submit = partial(self._batcher.submit, value, priority=priority, timeout_ms=timeout_ms)
        return self._portal().call(submit, "submit()", deadline_check("submit()", timeout_ms))

    def stream(
        self, value: In, *, priority: float = 0, timeout_ms: float | None = None
    ) -> AbstractContextManager[Iterator[Out]]:
        """As `Batcher.stream`, for a plain `with` and `for`."""
        stream = self._batcher.stream(value, priority=priority, timeout_ms=timeout_ms)
        assert isinstance(stream, Stream)
        runner = PortalRunner(self._portal())
        return runner.block(stream, gives=lambda _: BlockingIterator(runner, stream))

    def statistics(self) -> BatcherStatistics:
        """As `Batcher.statistics`."""
        return self._batcher.statistics_nowait()
