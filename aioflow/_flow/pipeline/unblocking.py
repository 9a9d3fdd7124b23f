"""Reading a blocking object that a `flat_map` function returns, in a task.

A read in a thread cannot be cancelled. It would outlast the run, and drop the element that it got.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from typing import Any

from aioflow._objects.blocking import BlockingReadable, BlockingReads, unblocked
from aioflow._workers.portal import Portal
from aioflow._workers.reader import as_iterable


def read_in_a_task(
    source: object, iterate: Callable[[Any], AsyncIterator[Any]]
) -> AsyncIterator[Any]:
    """Apply `iterate` to the async object behind a source, and read on the loop that it needs."""
    source, home = unblocked(source)
    return iterate(source) if home is None else _read_through(home, iterate(source))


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


@as_iterable.register(BlockingReadable)
def _elements_of(blocking: BlockingReadable[Any]) -> AsyncIterator[Any]:
    return read_in_a_task(blocking, aiter)


@as_iterable.register(BlockingReads)
def _rest_of(reads: BlockingReads[Any]) -> Iterable[Any] | AsyncIterator[Any]:
    return read_in_a_task(reads, aiter) if reads.holds_nothing() else reads
