"""Reading an iterable of either kind, one value at a time: a source, or a `flat_map`'s result."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator
from itertools import islice
from typing import Any

import anyio
import numpy as np

from aioflow._flow.pipeline.lanes import Lane

_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
NEVER_BLOCK = {list, tuple, range, set, frozenset, dict, deque, str, bytes, np.ndarray, *_VIEWS}


class Cursor:
    """A plain iterable that may block is opened, read and closed in the lane."""

    def __init__(self, iterable: Any, lane: Lane) -> None:
        self._iterable = iterable
        self._iterator: Any = None
        self._is_async = isinstance(iterable, AsyncIterable)
        self._lane = lane

    async def read(self) -> list[Any]:
        """Return a list of the next value, which is empty at the end."""
        if type(self._iterable) in NEVER_BLOCK:
            return self._step(None)
        values: list[Any] = await (
            self._lane.wait_for(self._async_step())
            if self._is_async
            else self._lane.call(self._step, None)
        )
        return values

    def _step(self, _: None) -> list[Any]:
        if self._iterator is None:
            self._iterator = iter(self._iterable)
        return list(islice(self._iterator, 1))

    async def _async_step(self) -> list[Any]:
        if self._iterator is None:
            self._iterator = aiter(self._iterable)
        try:
            return [await anext(self._iterator)]
        except StopAsyncIteration:
            return []

    async def close(self) -> None:
        """Close a generator. Anything else, such as a file, is its owner's to close."""
        if isinstance(self._iterator, AsyncGenerator):
            with anyio.CancelScope(shield=True):
                await self._iterator.aclose()
        elif not self._is_async:
            self._lane.clean_up(self._close)

    def _close(self) -> None:
        if isinstance(self._iterator, Generator):
            self._iterator.close()
