"""Dynamic batching: many callers submit one row each, and `fn` sees them a batch at a time.

Invariants:
- An accepted request is in the queue, in a running batch, or answered.
- A request whose caller has left is never passed to `fn` afterwards.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import Context
from types import TracebackType
from typing import Any, Self

import anyio
import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import ClosedError, InvalidArgumentError, OverloadedError, WouldBlockError
from aioflow._contract.statistics import BatcherStatistics
from aioflow._elements.schema import Schema
from aioflow._flow.batcher.requests import Request, Requests
from aioflow._flow.user_function import UserFunction, ordinary


class Batcher:
    """Runs `fn` on batches of the values that callers `submit`, inside an `async with` block.

    `fn` is async, or plain and run in a worker thread. It takes a batch and returns one result
    per row: a list, an array, or a tuple or dict of those. An exception in a list goes to that
    row's caller alone. Leaving the block cleanly answers everything accepted; leaving it any
    other way fails those calls with `BrokenError`.
    """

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
        self._max_batch_size = arguments.count("max_batch_size", max_batch_size, least=1)
        self._concurrency = arguments.count("concurrency", concurrency, least=1)
        arguments.duration("linger_ms", linger_ms)
        self._linger_ms = linger_ms
        self._fn = UserFunction(fn, self._concurrency)
        self._name, self._capacity = name, capacity
        self._queue = Requests(name, capacity)
        self._label = self._queue._label
        self._schema = Schema(self._label, dtypes, shapes, ragged=True)
        self._schema.require_shapes("with None for the dimensions to pad")
        self._reject_when_full, self._isolate_errors = reject_when_full, isolate_errors
        self._host: asyncio.Task[None] | None = None
        self._batches = self._rows = self._rejected = self._total_in = self._total_out = 0

    async def __aenter__(self) -> Self:
        if self._host is not None:
            raise RuntimeError(f"{self._label} is already running")
        if self._queue._closure.closed:
            self._queue = Requests(self._name, self._capacity)
            self._fn.forget_loop()
        # The task group lives in a task of its own. Around the user's block, it would wrap the
        # block's exceptions in a group, and pass the block's context variables on to `fn`.
        loop = asyncio.get_running_loop()
        self._host = loop.create_task(self._serve(), name=self._label, context=Context())
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        host = self._host
        assert host is not None
        try:
            if exc is None:
                self._queue.close_nowait()
                await asyncio.wait([host])
        except BaseException as error:
            exc = error
            raise
        finally:
            self._host = None
            if exc is not None:
                self._queue.abort(exc)
                host.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([host])
        if not host.cancelled():
            host.result()

    async def submit(self, value: Any, *, timeout_ms: float | None = None) -> Any:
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
        queue = self._queue
        if self._host is None and not queue._closure.closed:
            raise ClosedError(f"{self._label} is not running: enter it with `async with`")
        request = Request()
        request.value = self._schema.own(value) if self._schema.typed else value
        if timeout is not None or self._linger_ms:
            request.arrived = asyncio.get_running_loop().time()
            if timeout == 0 and not queue._closure.closed:
                raise queue._too_late(request)
        try:
            queue.enqueue_nowait(request)  # no need to yield here: the answer is waited for
            full = False
        except WouldBlockError:
            full = True
        if full and self._reject_when_full:
            self._rejected += 1
            raise OverloadedError(f"{self._label} is full ({queue._state()})")
        if full:
            await queue.enqueue(request, timeout_ms=timeout_ms)
        self._total_in += 1
        if timeout is not None:
            timeout = max(0, request.arrived + timeout - asyncio.get_running_loop().time())
        try:
            await queue._wait(queue.answers, request, timeout)
        except BaseException:
            queue.withdraw(request)
            raise
        self._total_out += 1
        return request.result

    async def statistics(self) -> BatcherStatistics:
        """Return a snapshot. `waiting_readers` counts callers that wait for an answer."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> BatcherStatistics:
        """As `statistics`, for callbacks."""
        queue = self._queue.statistics_nowait()
        return BatcherStatistics(
            size=queue.size,
            capacity=queue.capacity,
            closed=queue.closed,
            waiting_writers=queue.waiting_writers,
            waiting_readers=queue.waiting_readers,
            total_in=self._total_in,
            total_out=self._total_out,
            batches=self._batches,
            mean_batch_size=self._rows / self._batches if self._batches else 0.0,
            rejected=self._rejected,
        )

    def __repr__(self) -> str:
        return f"<{self._label}: {self.statistics_nowait()}>"

    async def _serve(self) -> None:
        queue = self._queue
        try:
            async with anyio.create_task_group() as workers:
                for _ in range(self._concurrency):
                    workers.start_soon(self._work, queue, name=f"{self._label} worker")
        except BaseException as error:
            queue.abort(error)
            raise

    async def _work(self, queue: Requests) -> None:
        async for batch in queue.batches(self._max_batch_size, linger_ms=self._linger_ms):
            batch = queue.still_wanted(batch)
            if batch:
                self._batches += 1
                self._rows += len(batch)
                await self._run(queue, batch)
            del batch  # or an idle worker would keep its last values and results alive

    async def _run(self, queue: Requests, batch: list[Request]) -> None:
        try:
            output = await self._fn(self._schema.stack([request.value for request in batch]))
            results = self._split(output, len(batch))
        except Exception as error:
            results = [error] * len(batch)
            if self._isolate_errors and len(batch) > 1:
                results = []
        if not results:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                if wanted := queue.still_wanted(half):
                    await self._run(queue, wanted)
        answers = queue.answers
        for request, result in zip(batch, results, strict=False):
            if request not in answers.waiting:
                continue
            if isinstance(result, BaseException):
                answers.fail(request, ordinary(result))
            else:
                request.result = result
                answers.grant(request, 0)

    def _split(self, output: Any, rows: int) -> list[Any]:
        """Return one result, or exception, for each row."""
        if isinstance(output, tuple | Mapping) and output:
            named = isinstance(output, Mapping)
            parts = output.values() if isinstance(output, Mapping) else output
            make = getattr(output, "_make", tuple)
            return [
                next((cell for cell in row if isinstance(cell, BaseException)), None)
                or (dict(zip(output, row, strict=True)) if named else make(row))
                for row in zip(*(self._split(part, rows) for part in parts), strict=True)
            ]
        if hasattr(output, "__array__") and np.ndim(output):
            output = [
                row.copy() if isinstance(row, np.ndarray) else row for row in np.asanyarray(output)
            ]
        if not isinstance(output, list) or len(output) != rows:
            got = f"{len(output)} results" if isinstance(output, list) else brief(output)
            raise InvalidArgumentError(
                f"{self._label}: fn returned {got} for a batch of {rows}; it must return a list "
                "or an array with one result per row, or a tuple or dict of those"
            )
        return output
