"""Streaming: a generator yields a step at a time, and each caller reads its own row of each."""

import asyncio
import enum
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any, Final

from aioflow._base.errors import DeadlineExceededError, OutOfRangeError, OverloadedError
from aioflow._base.variables import Out
from aioflow._flow.batcher.requests import Request, Requests
from aioflow._flow.batcher.results import is_the_batchs_own, unwrapped, with_own_errors
from aioflow._flow.batching.splitting import split
from aioflow._memory.queue.api import FIFOQueue
from aioflow._waiting.seam import Caller
from aioflow._waiting.tracking import untracked
from aioflow._workers.cancelling import OutOfTime
from aioflow._workers.reader import Reader
from aioflow._workers.worker import Stopped, Worker

MOST_CHUNKS_BEHIND = 1024


class Done(enum.Enum):
    DONE = "DONE"

    def __repr__(self) -> str:
        return "aioflow.DONE"


DONE: Final = Done.DONE
"""A streaming `fn` yields this in place of a caller's result, to end that caller's stream."""


class _Reader(Caller):
    """The request is answered, or fails, when its stream ends."""

    def __init__(self, chunks: FIFOQueue[Any]) -> None:
        self.loop, self._chunks = asyncio.get_running_loop(), chunks

    def wake(self) -> bool:
        self._chunks.close_nowait()
        return True


class StreamRequest(Request):
    chunks: FIFOQueue[Any]
    behind = 0
    on_leaving: Callable[["StreamRequest"], None] | None = None

    def call(self) -> str:
        return "stream()"


class Stream(AbstractAsyncContextManager[AsyncIterator[Out]], AsyncIterator[Out]):
    def __init__(self, make_request: Callable[[], Request], timeout_ms: float | None) -> None:
        self._make_request, self._timeout_ms = make_request, timeout_ms

    async def __aenter__(self) -> AsyncIterator[Out]:
        request = self._make_request()
        assert isinstance(request, StreamRequest)
        with untracked():
            request.chunks = FIFOQueue(name=f"stream of {request.rules.names.name or 'a Batcher'}")
        request.enlist(_Reader(request.chunks))
        self._request = request
        return self

    async def __anext__(self) -> Out:
        request = self._request
        try:
            chunk: Out = await request.chunks.dequeue(timeout_ms=self._timeout_ms)
        except DeadlineExceededError:
            request.rules.timed_out += 1
            raise
        except OutOfRangeError:
            pass
        else:
            request.behind -= 1
            return chunk
        raise StopAsyncIteration if request.error is None else request.take_error()

    async def __aexit__(self, *outcome: object) -> None:
        request = self._request
        request.withdraw()
        request.chunks.close_nowait()
        if request.on_leaving is not None:
            request.on_leaving(request)


async def run_streams(
    requests: Requests,
    batch: list[Any],
    worker: Worker,
    start: Callable[[None], Any],
    context: Context,
) -> BaseException | None:
    """Run the generator that `start` makes, until it ends or every caller has. Return its error."""
    listeners: set[StreamRequest] = set(batch)

    def on_leaving(request: StreamRequest) -> None:
        if request in listeners:
            listeners.remove(request)
            if not listeners:
                worker.interrupt()

    reader, ending = None, None
    for request in batch:
        request.on_leaving = on_leaving
    try:
        reader = Reader(await worker.call(start, None, context=context), worker, context)
        while listeners:
            await reader.read_one()
            if not (steps := reader.collect()):
                break
            rows = split(f"{requests.label}: fn", steps[0], len(batch))
            _deliver(requests, batch, rows, listeners)
            if listeners:  # so that they keep up with a generator that never waits
                await worker.wait_for_ours(asyncio.sleep(0))
    except Stopped:
        pass
    except BaseException as error:
        if not is_the_batchs_own(error):
            raise
        ending = unwrapped(error)
    finally:
        for request in batch:
            request.on_leaving = None
        if reader is not None:
            ending = await _close(reader, worker) or ending
    _end(requests, batch, with_own_errors([ending] * len(batch)))
    return ending


async def _close(reader: Reader, worker: Worker) -> Exception | None:
    """The generator's clean-up has the same limit as a step."""
    try:
        await reader.close(worker.settings.timeout)
    except OutOfTime:  # nobody waits for more of it, or they have an error of their own
        worker.log_late_clean_up()
    except Exception as error:
        return error
    return None


def _deliver(
    requests: Requests, batch: list[StreamRequest], step: list[Any], listeners: set[StreamRequest]
) -> None:
    for request, chunk in zip(batch, with_own_errors(step), strict=True):
        if request not in listeners or not request.is_wanted():
            listeners.discard(request)
            continue
        if chunk is not DONE and not isinstance(chunk, Exception):
            if request.behind < MOST_CHUNKS_BEHIND:
                request.behind += 1
                request.chunks.enqueue_nowait(chunk)
                continue
            text = f"{requests.label}: this stream was left {MOST_CHUNKS_BEHIND} chunks behind"
            chunk = OverloadedError(text)
        listeners.remove(request)
        _end(requests, [request], [chunk])


def _end(requests: Requests, batch: list[Any], outcomes: list[Any]) -> None:
    requests.answer(batch, outcomes)
    for request in batch:
        if request.succeeded():
            request.commit()
