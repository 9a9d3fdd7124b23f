"""`Batcher`: its settings, its block and its methods."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Generic, Self, TypedDict, Unpack, overload

import anyio

from aioflow._base import arguments
from aioflow._base.variables import In, Out
from aioflow._contract.names import Names
from aioflow._contract.statistics import BatcherStatistics
from aioflow._elements.schema import Schema
from aioflow._flow.batcher.choosing import Limits
from aioflow._flow.batcher.requests import Request, Requests, Totals
from aioflow._flow.batcher.results import split, with_own_errors
from aioflow._flow.batcher.workers import Workers
from aioflow._flow.user_function import UserFunction
from aioflow._waiting.task_driver import TaskDriver
from aioflow._waiting.threads.portal import Portal, PrivateLoop
from aioflow._waiting.tracking import track


class _Settings(TypedDict, total=False):
    linger_ms: float
    capacity: int | None
    concurrency: int
    reject_when_full: bool
    isolate_errors: bool
    name: str | None


class Batcher(Generic[In, Out]):
    """Runs `fn` on batches of the values that callers `submit`, inside a `with` or `async with`.

    `fn` is async, or plain and run in a worker thread. It takes a batch and returns one result
    per row: a list, an array, a data frame, or a tuple or dict of those. An exception in a list
    goes to that row's caller alone. Leaving the block cleanly answers everything accepted; leaving
    it any other way fails those calls with `BrokenError`.
    """

    @overload
    def __init__(
        self,
        fn: Callable[[list[In]], Awaitable[list[Out | Exception]] | list[Out | Exception]],
        *,
        max_batch_size: int,
        **settings: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        fn: Callable[[list[In]], Awaitable[list[Out]] | list[Out]],
        *,
        max_batch_size: int,
        **settings: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self,
        fn: Callable[[Any], Any],
        *,
        max_batch_size: int,
        dtypes: Any = None,
        shapes: Any = None,
        **settings: Unpack[_Settings],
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
        name: str | None = None,
    ) -> None:
        self._names = Names("Batcher", name)
        self._limits = Limits(
            max_batch_size=arguments.count("max_batch_size", max_batch_size, least=1),
            linger=arguments.duration("linger_ms", linger_ms),
            capacity=arguments.limit("capacity", capacity),
            concurrency=arguments.count("concurrency", concurrency, least=1),
            reject_when_full=reject_when_full,
        )
        self._fn = UserFunction(fn, self._limits.concurrency)
        self._schema = Schema(self._names.label, dtypes, shapes, ragged=True)
        self._schema.require_shapes("with None for the dimensions to pad")
        self._isolate_errors = isolate_errors
        self._driver = TaskDriver()
        self._workers: Workers | None = None
        self._portal: Portal | None = None
        self._requests = self._new_requests(Totals())

    def _new_requests(self, totals: Totals) -> Requests:
        requests = Requests(self._names, self._limits, totals)
        track(requests)
        return requests

    async def __aenter__(self) -> Self:
        if self._workers is not None:
            raise RuntimeError(f"{self._names.label} is already running")
        if self.closed:
            self._requests = self._new_requests(self._requests.totals)
            self._fn.forget_loop()
        self._workers = Workers(self._requests, self._compute)
        self._portal = Portal(asyncio.get_running_loop(), self._not_running, may_block_a_loop=False)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        workers = self._workers
        assert workers is not None
        try:
            if error is None:
                self._requests.close(cancel=False, error=None)
                await workers.finish()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._workers = None
            if error is not None:
                workers.abort(error)
                with anyio.CancelScope(shield=True):
                    await workers.finish()

    def __enter__(self) -> "BlockingBatcher[In, Out]":
        """Run on a private loop in a thread, for a program that has none."""
        loop = PrivateLoop(f"aioflow {self._names.label}", self._not_running)
        try:
            loop.call(self.__aenter__)
        except BaseException:
            loop.stop()
            raise
        self._portal = loop
        return BlockingBatcher(self, lambda: loop)

    def __exit__(self, *outcome: Any) -> None:
        loop = self._portal
        assert isinstance(loop, PrivateLoop)
        if loop.process == os.getpid():
            try:
                loop.call(self.__aexit__, *outcome)
            finally:
                loop.stop()

    @cached_property
    def blocking(self) -> "BlockingBatcher[In, Out]":
        """`submit` for plain threads, while the batcher runs."""
        return BlockingBatcher(self, self._running_portal)

    def _running_portal(self) -> Portal:
        if self._portal is None or self.closed:
            raise self._not_running()
        return self._portal

    def _not_running(self) -> Exception:
        return self._requests.not_running()

    async def submit(self, value: In, *, timeout_ms: float | None = None) -> Out:
        """Wait until `value` has been through `fn` in some batch, and return its result.

        Raises:
            InvalidArgumentError: The value does not match `dtypes` and `shapes`.
            OverloadedError: The batcher is full, and has `reject_when_full`.
            ClosedError: The batcher is not running.
            BrokenError: The batcher's block ended with an error.

        Cancellation:
            Before its batch starts, the value is never computed and its place is freed at once.
            After that, the result is dropped and no other caller is harmed.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        row = self._schema.own(value) if self._schema.typed else value
        result: Out = await self._driver.run(Request(self._requests, row), timeout)
        return result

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

    async def _compute(self, requests: Requests, batch: list[Request]) -> None:
        try:
            output = await self._fn(self._schema.stack([request.value for request in batch]))
            results = split(self._names.label, output, len(batch))
        except Exception as error:
            results = [] if self._isolate_errors and len(batch) > 1 else [error] * len(batch)
        if results:
            requests.answer(batch, with_own_errors(results))
            return
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if wanted := [request for request in half if request.is_wanted()]:
                await self._compute(requests, wanted)


class BlockingBatcher(Generic[In, Out]):
    """A batcher's calls, for plain threads."""

    def __init__(self, batcher: Batcher[In, Out], portal: Callable[[], Portal]) -> None:
        self._batcher, self._portal = batcher, portal

    def submit(self, value: In, *, timeout_ms: float | None = None) -> Out:
        return self._portal().call(self._batcher.submit, value, timeout_ms=timeout_ms)

    def statistics(self) -> BatcherStatistics:
        return self._batcher.statistics_nowait()
