"""A worker stage between two queues that carries the end, or the failure, to both."""

import asyncio
import itertools
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Protocol

import anyio

from aioflow._base import arguments
from aioflow._base.errors import BrokenError, InvalidArgumentError, OutOfRangeError
from aioflow._contract.iteration import Readable, Reads
from aioflow._flow.user_function import UserFunction
from aioflow._local.queue.kinds import FIFOQueue
from aioflow._local.registry import untracked
from aioflow._local.staging_map.rules import StagingMap


class Sink(Protocol):
    async def enqueue(self, value: Any, /) -> None: ...


async def pipe(
    source: Iterable[Any] | AsyncIterable[Any],
    fn: Callable[[Any], Any],
    sink: Sink | None = None,
    *,
    workers: int = 1,
    ordered: bool = False,
    close_sink: bool = True,
    close_source: bool = True,
) -> None:
    """Feed each item of `source` through `fn` into `sink`, and close `sink` at the end.

    `fn` is async, or plain and run in a worker thread. At most `2 * workers` items are held at
    a time. If `source` fails, the items already read are finished first. An end that has a
    `shared_name`, or whose flag is false, is never closed.

    Raises:
        Exception: Whatever `source`, `fn` or `sink` raised, as itself. Both ends are then closed
            with that error, so both neighbours wake.

    Cancellation:
        Both ends are closed with the cancellation as their error. The items held are lost.
    """
    workers = arguments.count("workers", workers, least=1)
    if not isinstance(source, AsyncIterable | Iterable):
        raise InvalidArgumentError(f"source must be iterable; got {arguments.brief(source)}")
    if sink is not None and not hasattr(sink, "enqueue"):
        raise InvalidArgumentError(f"sink must be a queue or None; got {arguments.brief(sink)}")
    stage = _Stage(UserFunction(fn, workers), workers, ordered)
    upstream = _closable(source._source if isinstance(source, Reads) else source, close_source)
    downstream = _closable(sink, close_sink)
    await stage.run(source, sink, [end for end in (downstream, upstream) if end is not None])
    if downstream is not None:
        downstream.close_nowait()


def _closable(end: Any, allowed: bool) -> Any:
    ours = isinstance(end, Readable) and getattr(end, "_shared_name", None) is None
    return end if allowed and ours else None


class _Stage:
    """A feeder numbers the items, workers compute them, and an emitter passes the results on."""

    def __init__(self, fn: UserFunction, workers: int, ordered: bool) -> None:
        self._fn, self._workers, self._ordered = fn, workers, ordered
        with untracked():
            self._window: FIFOQueue[None] = FIFOQueue(2 * workers, name="pipe window")
            self._todo: FIFOQueue[tuple[int, Any]] = FIFOQueue(name="pipe input")
            self._done = StagingMap(sizeof=lambda _: 0, name="pipe output")
        self._busy = workers
        self._failure: BaseException | None = None
        self._source_failure: Exception | None = None

    async def run(self, source: Any, sink: Sink | None, ends: list[Any]) -> None:
        def fail(error: BaseException) -> None:
            if self._failure is None:
                self._failure = error
                # Passing the first cause on gives every stage of a chain the same one.
                cause = error.__cause__ if isinstance(error, BrokenError) else None
                for end in ends:
                    end.close_nowait(error=cause or error)

        async def guarded(job: Callable[..., Awaitable[None]], *args: Any) -> None:
            try:
                await job(*args)
            except BaseException as error:
                fail(error)
                tasks.cancel_scope.cancel()
                if not isinstance(error, Exception):
                    raise

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(guarded, self._feed, source, name="pipe feeder")
                for _ in range(self._workers):
                    tasks.start_soon(guarded, self._work, name="pipe worker")
                await guarded(self._emit, sink)
        except asyncio.CancelledError as error:
            fail(error)
            raise
        if self._failure is not None:
            raise self._failure

    async def _feed(self, source: Any) -> None:
        numbers = itertools.count()
        try:
            await self._window.enqueue(None)
            if isinstance(source, AsyncIterable):
                async for item in source:
                    self._todo.enqueue_nowait((next(numbers), item))
                    await self._window.enqueue(None)
            else:
                for item in source:
                    self._todo.enqueue_nowait((next(numbers), item))
                    await self._window.enqueue(None)
        except Exception as error:
            self._source_failure = error
        self._todo.close_nowait()

    async def _work(self) -> None:
        async for number, item in self._todo:
            self._done.stage_nowait(number, await self._fn(item))
        self._busy -= 1
        if not self._busy:
            self._done.close_nowait()

    async def _emit(self, sink: Sink | None) -> None:
        for number in itertools.count():
            try:
                result = (
                    await self._done.unstage(number) if self._ordered else (await self._done)[1]
                )
            except OutOfRangeError:
                break
            if sink is not None:
                await sink.enqueue(result)
            self._window.dequeue_nowait()
        if self._source_failure is not None:
            raise self._source_failure
