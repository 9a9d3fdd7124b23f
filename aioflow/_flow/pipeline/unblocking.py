"""Reading a blocking object that a `flat_map` function returns, in a task.

A read in a thread cannot be cancelled. It would outlast the run, and drop the element that it got.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Any, cast

from aioflow._objects.blocking import BlockingReadable, BlockingReads, unblocked
from aioflow._workers.portal import Portal
from aioflow._workers.reader import as_iterable


def read_at_home(home: Portal | None, reads: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """Read on the loop that a source needs, if it needs one."""
    return reads if home is None else _read_through(home, reads)


async def _read_through(home: Portal, reads: AsyncIterator[Any]) -> AsyncIterator[Any]:
    try:
        while True:
            yield await home.call_from_a_task(reads.__anext__)
    except StopAsyncIteration:
        return
    except (GeneratorExit, asyncio.CancelledError):  # a cancelled step may not have begun
        if isinstance(reads, AsyncGenerator):
            await home.call_from_a_task(reads.aclose)
        raise


def _unblocked_reads(blocking: object) -> AsyncIterator[Any]:
    source, home = unblocked(blocking)
    return read_at_home(home, aiter(cast(AsyncIterable[Any], source)))


@as_iterable.register(BlockingReadable)
def _elements_of(blocking: BlockingReadable[Any]) -> AsyncIterator[Any]:
    return _unblocked_reads(blocking)


@as_iterable.register(BlockingReads)
def _rest_of(reads: BlockingReads[Any]) -> Iterable[Any] | AsyncIterator[Any]:
    return _unblocked_reads(reads) if reads.holds_nothing() else reads
