"""A worker stage between two queues that carries the end, or the failure, to both."""

import asyncio
import itertools
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Protocol

import anyio

from aioflow._base import arguments
from aioflow._base.errors import BrokenError, InvalidArgumentError, OutOfRangeError
from aioflow._contract.closing import Closure
from aioflow._contract.iteration import Reads
from aioflow._flow.user_function import UserFunction
from aioflow._local.queue.kinds import FIFOQueue
from aioflow._local.staging_map.api import StagingMap
from aioflow._waiting.deadlines import running_loop
from aioflow._waiting.seam import HasPort
from aioflow._waiting.tracking import untracked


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
        ClosedError: Someone else closed `sink`, and there is an item left to write.
        BrokenError: Someone else closed `sink` with an error.

    Cancellation:
        Both ends are closed with the cancellation as their error. The items held are lost.
    """
    workers = arguments.count("workers", workers, least=1)
    if not isinstance(source, AsyncIterable | Iterable):
        raise InvalidArgumentError(f"source must be iterable; got {arguments.brief(source)}")
    arguments.refuse_table("source", source)
    if sink is not None and not hasattr(sink, "enqueue"):
        raise InvalidArgumentError(f"sink must be a queue or None; got {arguments.brief(sink)}")
    origin = source.source if isinstance(source, Reads) else source
    downstream: list[Any] = [sink] if close_sink and _is_ours_alone(sink) else []
    upstream = [origin] if close_source and _is_ours_alone(origin) else []
    stage = _Stage(UserFunction(fn, workers), workers, ordered, sink, [*downstream, *upstream])
    await stage.run(source, origin)
    for end in downstream:
        end.close_nowait()


def _is_ours_alone(end: Any) -> bool:
    return isinstance(end, HasPort) and end.__port__().names.shared_name is None


class _Stage:
    """A feeder numbers the items, workers compute them, and an emitter passes the results on."""

    def __init__(
        self, fn: UserFunction, workers: int, ordered: bool, sink: Sink | None, ends: list[Any]
    ) -> None:
        self._fn, self._workers, self._ordered = fn, workers, ordered
        self._sink, self._ends = sink, ends
        self._sink_closure = sink.__port__().closure if isinstance(sink, HasPort) else Closure("")
        with untracked():
            self._window: FIFOQueue[None] = FIFOQueue(2 * workers, name="pipe window")
            self._todo: FIFOQueue[tuple[int, Any]] = FIFOQueue(name="pipe input")
            self._done = StagingMap(sizeof=lambda _: 0, name="pipe output")
        self._busy = workers
        self._unwritten = 0
        """Items that were read, and whose write has not begun."""
        self._writing = False
        self._loop = asyncio.get_running_loop()
        self._tasks = anyio.create_task_group()
        self._reading: asyncio.Task[Any] | None = None
        """The feeder, while it reads an object of ours."""
        self._failure: BaseException | None = None
        self._source_failure: Exception | None = None

    async def run(self, source: Any, origin: Any) -> None:
        self._sink_closure.watchers.append(self._check_sink)
        try:
            async with self._tasks:
                self._tasks.start_soon(
                    self._guarded, self._feed, source, origin, name="pipe feeder"
                )
                for _ in range(self._workers):
                    self._tasks.start_soon(self._guarded, self._work, name="pipe worker")
                self._check_sink()
                await self._guarded(self._emit)
        except asyncio.CancelledError as error:
            self._fail(error)
            raise
        finally:
            self._sink_closure.watchers.remove(self._check_sink)
        if self._failure is not None:
            raise self._failure

    async def _guarded(self, job: Callable[..., Awaitable[None]], *args: Any) -> None:
        try:
            await job(*args)
        except BaseException as error:
            self._fail(error)
            if isinstance(error, asyncio.CancelledError | GeneratorExit):
                raise

    def _fail(self, error: BaseException) -> None:
        if self._failure is not None:
            return
        self._failure = error
        if self._reading is not None:
            self._reading.cancel()  # anyio would let a read that is already woken take its item
        self._tasks.cancel_scope.cancel()
        # Passing the first cause on gives every stage of a chain the same one.
        cause = error.__cause__ if isinstance(error, BrokenError) else None
        for end in self._ends:
            end.close_nowait(error=error if cause is None else cause)

    def _check_sink(self) -> None:
        """End at once if the sink is broken, or is closed to an item that is on its way."""
        closure = self._sink_closure
        if self._check_sink not in closure.watchers:
            return
        if running_loop() is not self._loop:
            self._loop.call_soon_threadsafe(self._check_sink)
        elif closure.reason is not None or (closure.closed and self._unwritten):
            cut_short = self._writing and closure.cancelled
            self._fail(closure.cancelled_write() if cut_short else closure.refused_write())

    async def _feed(self, source: Any, origin: Any) -> None:
        numbers = itertools.count()

        def pass_on(item: Any) -> Awaitable[None]:
            self._unwritten += 1
            if self._sink_closure.closed:
                self._check_sink()
            self._todo.enqueue_nowait((next(numbers), item))
            return self._window.enqueue(None)

        try:
            await self._window.enqueue(None)
            if self._failure is not None:
                return
            if isinstance(source, AsyncIterable):
                self._reading = asyncio.current_task() if isinstance(origin, HasPort) else None
                async for item in source:
                    await pass_on(item)
            else:
                for item in source:
                    await pass_on(item)
        except Exception as error:
            self._source_failure = error
        self._todo.close_nowait()

    async def _work(self) -> None:
        async for number, item in self._todo:
            self._done.stage_nowait(number, await self._fn(item))
        self._busy -= 1
        if not self._busy:
            self._done.close_nowait()

    async def _emit(self) -> None:
        for number in itertools.count():
            try:
                result = (
                    await self._done.unstage(number) if self._ordered else (await self._done)[1]
                )
            except OutOfRangeError:
                break
            self._unwritten -= 1
            if self._sink is not None:
                self._writing = True
                await self._sink.enqueue(result)
                self._writing = False
            self._window.dequeue_nowait()
        if self._source_failure is not None:
            raise self._source_failure
